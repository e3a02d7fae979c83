"""Kinds of model and start that break samplers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from numpyro.contrib.control_flow import scan
from scipy import stats

from cbsample import CBS, MFLD, ConvergenceWarning
from tests.helpers import (
    KEY,
    Y,
    assert_moments,
    assert_posterior,
    chains,
    driver,
    fit,
    model,
    stock,
)


@pytest.mark.parametrize(
    "strategy",
    [
        infer.init_to_feasible,
        infer.init_to_mean,
        infer.init_to_median(num_samples=3),
        infer.init_to_sample,
        infer.init_to_uniform(radius=5),
        infer.init_to_value(values={"mu": 3, "rate": 2}),
        infer.init_to_value(values={"rate": 0.1}),
    ],
)
def test_init_strategies(kernel, strategy):
    assert_posterior(fit(kernel(model, init_strategy=strategy), Y))


def test_starts_by_name_are_on_the_constrained_scale_and_spread():
    kernel = CBS(model, init_strategy=infer.init_to_value(values={"mu": 3, "rate": 2}))
    state = kernel.init(KEY, 10, None, (Y,), {})
    assert (state.z["mu"], state.z["rate"]) == pytest.approx((3, np.log(2)))
    assert np.all(np.std(state.ensemble.particles.position, axis=0) > 0)


def test_support_that_depends_on_another_site():
    def nested():
        top = numpyro.sample("top", dist.Uniform(0, 10))
        numpyro.sample("below", dist.Uniform(0, top * jnp.ones(2)).to_event(1))

    for mcmc in (driver(MFLD(nested)), stock(CBS(nested), num_samples=5000)):
        mcmc.run(KEY)
        draws = chains(mcmc)
        assert np.all(draws["below"] <= draws["top"][..., None])
        assert_moments(draws["below"][..., 0] / draws["top"], 0.5, 12**-0.5)


def test_a_density_that_is_nan_at_most_starts(kernel):
    def root():
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.sqrt(mu - 1.5), 1), obs=1.0)

    grid = np.linspace(1.5, 8, 100_000)
    weights = stats.norm.pdf(grid) * stats.norm.pdf(1 - np.sqrt(grid - 1.5))
    mean, variance = np.average(grid, weights=weights), np.cov(grid, aweights=weights)
    assert_moments(chains(fit(kernel(root)))["mu"], mean, variance**0.5)


def test_discrete_sites_are_enumerated(kernel):
    def mixture():
        x = numpyro.sample("x", dist.Normal())
        numpyro.deterministic("twice", 2 * x)
        coin = numpyro.sample("coin", dist.Bernoulli(0.5))
        numpyro.deterministic("count", coin.sum())
        centre = numpyro.deterministic("centre", x + 2 * coin)
        numpyro.sample("y", dist.Normal(centre, 1), obs=1.0)

    draws = chains(fit(kernel(mixture)))
    assert set(draws) == {"x", "twice"}
    assert_moments(draws["x"], 0, 0.75**0.5)


def test_scan_params_and_matrix_sites():
    def series():
        def step(last, _):
            value = numpyro.sample("walk", dist.Normal(last, numpyro.param("scale", 2.0)))
            return value, None

        scan(step, 0.0, None, length=3)
        numpyro.sample("root", dist.LKJCholesky(2, 2.0))

    draws = chains(fit(MFLD(series, init_strategy=infer.init_to_median)))
    assert_moments(draws["walk"][..., 2], 0, 2 * 3**0.5)
    assert_moments(draws["root"][..., 1, 0], 0, 5**-0.5)


@pytest.mark.parametrize("make", [driver, stock])
def test_a_callback_is_called_once_for_each_evaluation(make):
    calls = []

    def simulate(x):
        calls.append(x)
        return 2 * np.asarray(x)

    def simulator():
        x = numpyro.sample("x", dist.Normal())
        output = numpyro.deterministic("output", jax.pure_callback(simulate, x, x))
        numpyro.sample("y", dist.Normal(output, 1), obs=1.0)

    mcmc = make(CBS(simulator))  # pure_callback has no derivative, so CBS takes none
    mcmc.run(KEY)
    draws = chains(mcmc)
    assert set(draws) == {"x", "output"}
    assert_moments(draws["x"], 0.4, 0.2**0.5)
    np.testing.assert_allclose(draws["output"], 2 * draws["x"], atol=1e-5)
    assert len(calls) == np.sum(mcmc.last_state.ensemble.num_evaluations)


def test_forward_mode_differentiates_a_while_loop():
    def potential(x):
        return (
            jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] ** 2), (0, x))[1] / 2
        )

    mcmc = driver(MFLD(potential_fn=potential, forward_mode_differentiation=True))
    mcmc.run(KEY, init_params=1.0)
    assert_moments(chains(mcmc), 0, 1)


@pytest.mark.parametrize(
    ("mean", "sd"),
    [([3e-9, 3, 3e9], [1e-9, 1, 1e9]), ([1e4, -300, 5], [1, 0.1, 1e-3])],
    ids=["units", "far"],
)
def test_distant_and_badly_scaled_posteriors_on_many_seeds(kernel, mean, sd):
    mcmc = driver(kernel(lambda: numpyro.sample("x", dist.Normal(np.array(mean), np.array(sd)))))
    for seed in range(10):
        mcmc.run(jax.random.key(seed))
        for i in range(3):
            assert_moments(chains(mcmc)["x"][..., i], mean[i], sd[i])


def test_a_collinear_regression_on_many_seeds(kernel):
    """Its long ridge collapses during the search, and must be found again."""
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(200), rng.normal(170, 5, 200)])
    y = design @ [-60_000, 500] + 5000 * rng.normal(size=200)

    def regression():
        beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        log_sigma = numpyro.sample("log_sigma", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(design @ beta, jnp.exp(log_sigma)), obs=y)

    estimate, squares = np.linalg.lstsq(design, y)[:2]
    variance = squares[0] / (200 - 4) * np.linalg.inv(design.T @ design)[0, 0]
    mcmc = driver(kernel(regression))
    for seed in range(20):
        mcmc.run(jax.random.key(seed))
        assert_moments(chains(mcmc)["beta"][..., 0], estimate[0], variance**0.5)
        assert mcmc.num_evaluations < 40_000


def test_a_flat_density_between_walls(kernel):
    mcmc = driver(kernel(potential_fn=lambda x: jnp.where(jnp.all(abs(x - 1) < 1), 0 * x[0], 1e30)))
    mcmc.run(KEY, init_params=np.ones(2))
    assert_moments(chains(mcmc)[..., 0], 1, 3**-0.5)


def test_an_improper_posterior_is_reported_by_name(kernel):
    def improper():
        numpyro.sample("fine", dist.Normal())
        numpyro.sample("loose", dist.ImproperUniform(dist.constraints.real, (), ()))

    mcmc = driver(kernel(improper), max_evaluations=100_000)
    for seed in range(5):
        with pytest.warns(ConvergenceWarning, match="largest quantity is 'loose'"):
            mcmc.run(jax.random.key(seed))


def test_mfld_in_high_dimension_holds_no_square_matrix():
    scales = np.logspace(-2, 2, 300)

    def correlated():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (300,))) / scales
        numpyro.factor("density", -jnp.sum((x - 0.9 * x.mean()) ** 2) / 2)

    mcmc = fit(MFLD(correlated), target_ess=500)
    standard = chains(mcmc)["x"] / scales
    assert_moments(standard.mean(axis=2), 0, 10 / 300**0.5)
    assert_moments(standard[..., 0], 0, (1 + 99 / 300) ** 0.5)
    assert max(np.size(leaf[0]) for leaf in jax.tree.leaves(mcmc.last_state.ensemble)) < 300**2
