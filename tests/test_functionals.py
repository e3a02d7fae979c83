"""`MFLD(functional=...)`, from the user's side."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from cbsample import MFLD, ConvergenceWarning, get_particles
from cbsample.functionals import KSD, MMD, Functional, Network
from tests.helpers import KEY, Z_LIMIT, chains, driver, fit, model, stock

DATA = np.random.default_rng(0).normal(3, 2, size=100)
TEMPERATURE, SIZE = 0.1, 1000


def pull(x, batch):
    """With r = x²/2, the minimiser is normal with mean 2/3 of the data's, and variance λ."""
    return jnp.mean((x.mean() - batch) ** 2)


def assert_minimiser(particles, data_mean, temperature=TEMPERATURE):
    size = len(particles)
    assert abs(particles.mean() - 2 / 3 * data_mean) < Z_LIMIT * (temperature / size) ** 0.5
    assert abs(particles.var() / temperature - 1) < Z_LIMIT * (2 / size) ** 0.5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 10},
        {"step_size": 0.02},
        {"step_size": 0.02, "estimator": "svrg", "anchor_every": 7},
    ],
    ids=["kinetic", "kinetic svrg", "overdamped", "overdamped svrg"],
)
def test_a_finite_sum_reaches_its_minimiser(options):
    functional = Functional(pull, data=DATA, regularizer=0.5, init=jax.random.normal)
    mcmc = fit(MFLD(functional=functional, temperature=TEMPERATURE, num_particles=SIZE, **options))
    particles = mcmc.get_particles()
    assert_minimiser(particles, DATA.mean())
    with pytest.raises(AssertionError):
        assert_minimiser(particles, DATA.mean(), 1.5 * TEMPERATURE)

    assert chains(mcmc).shape == (SIZE, 4)
    assert len(mcmc.objective_trace) == mcmc.num_warmup
    assert mcmc.objective_trace[-1] < mcmc.objective_trace[0] - 1
    if not {"batch_size", "estimator"} & options.keys():
        objective = mcmc.get_extra_fields(group_by_chain=True)["objective"]
        np.testing.assert_allclose(objective[:, -1], functional(particles), rtol=1e-5)


def test_a_tiny_step_is_not_taken_for_a_plateau():
    functional = Functional(pull, data=DATA, regularizer=0.5, init=jax.random.normal)
    kernel = MFLD(functional=functional, temperature=1e-6, num_particles=SIZE, step_size=1e-6)
    with pytest.warns(ConvergenceWarning, match="before the objective was level"):
        fit(kernel, num_warmup=1000)


def test_a_stream_reaches_its_minimiser():
    def loss(x, batch):
        return pull(x, batch) - batch.var() - 3  # so that the objective is about zero

    functional = Functional(
        loss, stream=lambda key: 3 + jax.random.normal(key, (32,)), regularizer=0.5
    )
    mcmc = driver(MFLD(functional=functional, temperature=TEMPERATURE))
    mcmc.run(KEY, init_params=0.0)
    assert_minimiser(mcmc.get_particles(), 3)


def test_a_plain_function_of_a_pytree_under_stock_mcmc():
    def functional(particles, centre):
        return pull(particles["x"], centre) + jnp.mean(particles["x"] ** 2) / 2

    kernel = MFLD(functional=functional, temperature=TEMPERATURE)
    mcmc = stock(kernel, num_warmup=1000, num_samples=5, num_chains=300, chain_method="vectorized")
    mcmc.warmup(KEY, 3.0, init_params={"x": np.zeros(300)}, collect_warmup=True)
    trace = mcmc.get_extra_fields(group_by_chain=True)["objective"][0]
    assert trace[0] == pytest.approx(9, abs=0.1) and trace[-1] == pytest.approx(3.05, abs=0.1)
    assert_minimiser(get_particles(mcmc)["x"], 3)


def test_units_do_not_matter_and_a_refit_compiles_nothing(compilations):
    def functional(x, centre, unit):
        return jnp.mean(((x - centre) / unit) ** 2) / 2

    mcmc = driver(MFLD(functional=functional))
    for index, (centre, unit) in enumerate([(0.0, 1.0), (1e4, 30.0), (0.0, 1e-5), (0.0, 1e4)]):
        mcmc.run(KEY, centre, unit, init_params=0.0)
        standard = (np.asarray(mcmc.get_particles()) - centre) / unit
        assert stats.kstest(standard, "norm").pvalue > 1e-5
        if index == 0:
            compilations.clear()
    assert not compilations

    mcmc.sampler.temperature = 0.0
    mcmc.run(KEY, 2.0, 1.0, init_params=0.0)
    np.testing.assert_allclose(mcmc.get_particles(), 2, atol=1e-3)

    mcmc.num_warmup = 10
    with pytest.warns(ConvergenceWarning, match="before the objective was level"):
        mcmc.run(KEY, 2.0, 1.0, init_params=0.0)


def test_a_soft_direction_beside_a_stiff_one_still_arrives():
    axes, sds = np.array([[0.6, 0.8], [-0.8, 0.6]]), np.array([1e-4, 1])

    def whiten(x):
        return (x - 3) @ axes / sds

    functional = Functional(
        lambda x: jnp.mean(whiten(x) ** 2), init=lambda key: jax.random.normal(key, (2,))
    )
    standard = whiten(np.asarray(fit(MFLD(functional=functional)).get_particles()))
    assert stats.kstest(standard, "norm").pvalue.min() > 1e-5


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (pull, {"step_size": 1.0}),
        (pull, {"step_size": 1.0, "estimator": "sgd"}),
        (lambda x, batch: -jnp.mean(x**4), {}),
    ],
    ids=["full", "sgd", "no minimum"],
)
def test_a_diverging_run_names_the_step_size(loss, options):
    functional = Functional(loss, data=DATA, regularizer=0.5, init=jax.random.normal)
    with pytest.raises(ValueError, match="`step_size` is too large"):
        fit(MFLD(functional=functional, **options))


def test_the_network_learns_a_curve_in_any_units():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, size=(600, 1))
    curves, units = np.column_stack([np.sin(2 * x), x**2 / 2]), np.array([100, 0.01])
    noisy = curves + 0.1 * rng.normal(size=curves.shape)
    network = Network(1000 * x[:400], (5 + noisy[:400]) * units)
    particles = fit(MFLD(functional=network)).get_particles()
    predicted = pickle.loads(pickle.dumps(network)).predict(particles, 1000 * x[400:])
    errors = predicted / units - 5 - curves[400:]
    assert np.all(np.sqrt(np.mean(errors**2, axis=0)) < 0.15)  # a line leaves 0.6


def test_mmd_fits_a_mixture_better_than_a_kernel_density_estimate():
    rng = np.random.default_rng(0)
    points = 1e4 + 50 * np.where(
        rng.random(4500) < 0.3, rng.normal(-3, 0.5, 4500), rng.normal(2, 1, 4500)
    )
    data, held_out = np.split(points, [500])
    mmd = MMD(data)
    gain = mmd.log_density(fit(MFLD(functional=mmd)).get_particles(), held_out)
    gain -= stats.gaussian_kde(data).logpdf(held_out)
    assert gain.mean() > Z_LIMIT * stats.sem(gain)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MFLD(model, functional=pull), "exactly one of"),
        (lambda: MFLD(MMD(DATA)), "by name"),
        (lambda: MFLD(functional=3), "function of the particles"),
        (lambda: MFLD(functional=pull, adjust=True), "no Metropolis test"),
        (lambda: MFLD(functional=pull, estimator="svrg"), "needs a finite sum"),
        (lambda: MFLD(functional=pull, estimator="adam"), "must be one of"),
        (lambda: MFLD(functional=MMD(DATA), anchor_every=5), "belongs to"),
        (lambda: MFLD(model, batch_size=5), "subsample_size"),
        (lambda: fit(MFLD(model, estimator="svrg")), "needs batches"),
        (lambda: fit(MFLD(functional=jnp.mean)), "init_params"),
        (lambda: fit(MFLD(functional=Functional(jnp.sin, init=jax.random.normal))), "a scalar"),
        (
            lambda: fit(
                MFLD(
                    functional=Functional(lambda x: jnp.log(-jnp.sum(x**2)), init=jax.random.normal)
                )
            ),
            "functional is nan",
        ),
        (lambda: Functional(pull, data=(DATA, DATA[1:])), "same number of rows"),
        (lambda: Functional(pull, stream=iter([DATA])), "function of a random key"),
        (lambda: Network([[np.nan]], [1.0]), "NaN"),
        (lambda: Network(DATA[:3], [0, 1, 2], loss="logistic"), "Recode"),
        (lambda: Network(DATA, DATA).predict(None, np.ones((2, 2))), "as in training"),
        (lambda: MMD(np.ones(5)), "constant"),
        (lambda: MMD(DATA, bandwidth=0), "positive"),
        (lambda: MMD(DATA, component_sd=0).density(DATA, DATA), "Dirac"),
        (lambda: KSD(jnp.sum, stein_kernel="rbf"), "must be one of"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
