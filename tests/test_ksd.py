"""`KSDMFLD` and `cbsample.ksd`."""

import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from cbsample import KSDMFLD, ConvergenceWarning, get_particles, ksd
from cbsample.diagnostics.convergence import compare_ensembles
from cbsample.functionals.likeness import Moments, moment_mismatch
from tests.helpers import KEY, Z_LIMIT, Y, assert_moments, chains, driver, fit, model, stock


def assert_close(points, truth):
    # The error of a mean from the survey's effective draws and from the temperature, in sds.
    error = ((1 / (0.75 * 256) + 0.005 / 6) / len(points)) ** 0.5
    mean, variance, excess = truth.stats("mvk")
    assert np.all(np.abs(points.mean(axis=0) - mean) < Z_LIMIT * error * variance**0.5)
    assert np.all(np.abs(points.var(axis=0) / variance - 1) < Z_LIMIT * error * (excess + 2) ** 0.5)


def assert_particles(particles, y=Y):
    precision = len(y) + 1 / 100
    assert_close(particles["mu"], stats.norm(np.sum(y) / precision, precision**-0.5))
    assert_close(particles["rate"], stats.gamma(5, scale=0.5))


def test_defaults_beat_random_draws_and_a_refit_compiles_nothing(compilations):
    mcmc = fit(KSDMFLD(model), Y)
    particles = mcmc.get_particles()
    assert_particles(particles)
    assert chains(mcmc)["mu"].shape == (256, 4)
    # The shape is right too, and not only the two moments.
    assert stats.kstest(particles["rate"], stats.gamma(5, scale=0.5).cdf).statistic < 0.08

    # Each draw is a fitted ensemble, in which a particle soon forgets its place.
    compilations.clear()
    paths = chains(fit(KSDMFLD(model), Y, num_samples=12))
    for draw in range(12):
        assert_particles({site: values[:128, draw] for site, values in paths.items()})
    assert abs(stats.spearmanr(*paths["rate"][:, [0, -1]].T).statistic) < Z_LIMIT / 256**0.5

    mcmc.warmup(KEY, Y + 3)
    mcmc.run(KEY, Y + 100)
    assert_particles(mcmc.get_particles(), Y + 100)
    assert [event for event in compilations if "check_data" not in event] == []

    rng = np.random.default_rng(0)
    random = {"mu": rng.normal(Y.sum() / 5.01, 5.01**-0.5, 128), "rate": rng.gamma(5, 0.5, 128)}
    with pytest.raises(AssertionError):
        assert_particles(random)
    assert ksd(model, particles, Y) < ksd(model, random, Y) / 3


def test_awkward_sites_and_a_forbidden_region():
    def awkward():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("wall", jnp.where(x > 0, 0, -jnp.inf))  # Stein's identity fails here
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.full(3, 2.0)))
        numpyro.deterministic("constant", weights.sum())
        numpyro.deterministic("undefined", jnp.sqrt(x - 1))
        numpyro.deterministic("count", jnp.sum(weights > 0.3))
        numpyro.deterministic("indicator", jnp.where(x > 1, 1.0, 0.0))

    particles = fit(KSDMFLD(awkward)).get_particles()
    assert particles["x"].min() > 0
    assert_close(particles["x"], stats.halfnorm())
    assert_close(particles["weights"], stats.beta(2, 4))


def test_strong_correlations_do_not_stiffen_the_objective():
    def curvature(correlation):
        count = len(correlation)
        moments = Moments(np.ones(count, bool), 0.0, 1.0, 3.0, correlation, True)
        factor = np.linalg.cholesky(correlation)

        def slope(y):
            return jax.grad(lambda y: moment_mismatch(moments, y @ factor.T, y[:, :0]))(y)

        points = np.linalg.qr(np.random.default_rng(0).normal(size=(128, count)))[0] * 128**0.5

        def iterate(_, v):
            return jax.jvp(slope, (points,), (v / jnp.linalg.norm(v),))[1]

        return jnp.linalg.norm(jax.lax.fori_loop(0, 30, iterate, points[::-1]))

    lags = np.abs(np.subtract.outer(np.arange(50), np.arange(50)))
    assert curvature(0.9**lags) < 15 * curvature(np.eye(50))


def test_a_potential_fn_and_the_users_kernel():
    def laplace_like(x, y):
        return jnp.exp(-jnp.sqrt(1 + jnp.sum((x - y) ** 2)))

    kernel = KSDMFLD(potential_fn=lambda z: jnp.sum(jnp.exp(z) - 3 * z), stein_kernel=laplace_like)
    mcmc = driver(kernel, num_ensembles=1)
    mcmc.run(KEY, init_params=np.zeros(2))
    assert_close(mcmc.get_particles(), stats.loggamma(3))


def test_stock_mcmc_with_one_chain_and_resuming():
    mcmc = stock(
        KSDMFLD(model, num_particles=32), num_warmup=100, num_samples=800, jit_model_args=True
    )
    mcmc.progress_bar = True  # so that later runs reuse the compiled step
    mcmc.run(KEY, Y, extra_fields=("objective", "settled"))
    assert_particles(get_particles(mcmc))
    assert chains(mcmc)["rate"][0, -1] == pytest.approx(get_particles(mcmc)["rate"][0])
    assert_moments(chains(mcmc)["rate"], 2.5, 5**0.5 / 2)
    assert_moments(chains(mcmc)["mu"], np.sum(Y) / 5.01, 5.01**-0.5)
    assert mcmc.get_extra_fields()["settled"].all()
    assert az.from_numpyro(mcmc).posterior["mu"].shape == (1, 800)
    assert_particles(get_particles(pickle.loads(pickle.dumps(mcmc))))

    mcmc.post_warmup_state, mcmc.num_samples = mcmc.last_state, 100
    with pytest.warns(ConvergenceWarning, match="data or the model changed|before the ensemble"):
        mcmc.run(KEY, Y + 1, extra_fields=("objective", "settled"))
        jax.block_until_ready(mcmc.last_state)
    assert_particles(get_particles(mcmc), Y + 1)


@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_stock_mcmc_with_several_chains(chain_method):
    options = {"num_chains": 2, "chain_method": chain_method, "thinning": 2}
    mcmc = stock(KSDMFLD(model), num_warmup=100, num_samples=8, **options)
    mcmc.run(KEY, Y)
    assert chains(mcmc)["mu"].shape == (2, 4)
    assert_particles(get_particles(mcmc))


def test_ensembles_in_different_modes_are_reported():
    points = np.random.default_rng(0).normal(size=(2, 128, 3))
    assert compare_ensembles({"x": points, "constant": np.ones((2, 128))}) == []
    points[1, :, 0] *= 5
    assert "times as wide" in compare_ensembles({"x": points})[0].evidence
    points[1, :, 2] += 2
    assert "disagree about 'x[2]'" in compare_ensembles({"x": points})[0].evidence


def scaled(unit):
    numpyro.sample("x", dist.LogNormal(0, unit * jnp.array([1.0, 0.01])).to_event(1))


def test_the_score_falls_only_for_a_right_sampler_and_has_no_units():
    normal = np.random.default_rng(0).normal(size=(4, 1000, 2))

    def score(draws, unit=1.0):
        return ksd(scaled, {"x": np.exp(draws * unit * np.array([1, 0.01]))}, unit)

    right = score(normal)
    assert right == pytest.approx(score(normal.reshape(-1, 2)))
    assert right == pytest.approx(score(normal, 0.1), rel=0.05)
    assert right < Z_LIMIT * (3 / 4000) ** 0.5 < score(normal + np.array([0, 0.3]))
    assert score(normal * 0.6) > 5 * right


def test_the_score_of_one_point_by_hand():
    """W(x, x) is ‖s‖² + 1 for the inverse multiquadric of length √d."""
    found = ksd(None, np.array([[3.0, 4.0]]), potential_fn=lambda x: x @ x / 2, whiten=False)
    assert found == pytest.approx(26**0.5)


def test_the_score_sees_a_changed_kernel_and_ignores_a_shift():
    draws, length = np.random.default_rng(0).normal(size=(200, 2)), 1.0

    def kernel(x, y):
        return jnp.exp(-jnp.sum((x - y) ** 2) / (4 * length**2))

    def score(shift, stein_kernel):
        options = {"stein_kernel": stein_kernel, "whiten": False}
        return ksd(
            None, draws + shift, potential_fn=lambda x: (x - shift) @ (x - shift) / 2, **options
        )

    assert score(0.0, kernel) == pytest.approx(score(1e4, "gaussian"), rel=0.01)
    length = 0.1
    assert score(0.0, kernel) > 2 * score(0.0, "gaussian")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ksd(model, {"mu": np.ones(3)}), r"latent sites \['mu', 'rate'\]"),
        (lambda: ksd(model, {"mu": np.ones(3), "rate": np.ones(4)}), "same leading axes"),
        (lambda: ksd(model, {"mu": np.ones(2), "rate": np.array([1.0, -1])}), "Draw 1 has no"),
        (lambda: KSDMFLD(model, temperature=0), "`temperature` must be"),
        (lambda: KSDMFLD(model).wrap_model(lambda model: model), "cannot be a Gibbs block"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
