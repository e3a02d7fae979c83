"""The adjusted steps leave their targets invariant, and their reported precision is real."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from scipy import stats

from cbsample import CBS, MFLD
from cbsample.dynamics import atlas, langevin
from cbsample.dynamics.metric import DenseMetric
from tests.helpers import KEY, Z_LIMIT, assert_moments, chains, driver, fit, model

NUM_DRAWS = 40_000
FALSE_ALARM = 1e-5


def skewed():
    numpyro.sample("x", dist.Gumbel(0, np.array([1.0, 5.0])))


def heavy_tailed():
    numpyro.sample("x", dist.StudentT(3.0, 0, np.array([1.0, 5.0])))


def constrained():
    numpyro.sample("x", dist.Beta(np.array([0.7, 2.0]), np.array([2.0, 0.9])))


def funnel():
    log_scale = numpyro.sample("a", dist.Normal())
    numpyro.sample("b", dist.Normal(0, jnp.exp(log_scale)))


def walled():
    x = numpyro.sample("x", dist.Normal().expand([2]))
    numpyro.factor("wall", jnp.where(jnp.all(x > 0), 0, -jnp.inf))


# Each model, with the law of its site and the map from there to unconstrained space.
TARGETS = {
    skewed: (stats.gumbel_r(0, [1, 5]), np.asarray),
    heavy_tailed: (stats.t(3, 0, [1, 5]), np.asarray),
    constrained: (stats.beta([0.7, 2], [2, 0.9]), lambda x: np.log(x) - np.log1p(-x)),
    walled: (stats.halfnorm([0, 0]), np.asarray),
}


def take_steps(step, particles, num_steps=10):
    keys = jax.random.split(jax.random.key(1), num_steps)
    return jax.jit(lambda p: jax.lax.scan(lambda p, key: step(key, p), p, keys))(particles)


def smallest_p_value(uniforms):
    """Particles started independently stay independent, so Kolmogorov-Smirnov applies."""
    return min(stats.kstest(column, "uniform").pvalue for column in np.asarray(uniforms).T)


def invariance_p_value(kernel):
    law, unconstrain = TARGETS[kernel.model]
    mcmc = driver(kernel)
    mcmc.warmup(KEY)
    warmup = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), mcmc.last_state.ensemble.warmup)
    target = kernel.bind((), {}, None, 0).target
    method = kernel.method(target)
    exact = law.rvs((3 * NUM_DRAWS, 2), random_state=0)  # the integrator's own bias is slight
    start = target.evaluate(jnp.asarray(unconstrain(exact), float))
    end, _ = take_steps(lambda key, p: method.step(key, target, p, warmup, 0)[::2], start)
    assert stats.spearmanr(start.position[:, 0], end.position[:, 0]).statistic < 0.5, "barely moved"
    return smallest_p_value(law.cdf(target.constrain(end)["x"]))


@pytest.mark.parametrize("target", TARGETS)
def test_adjusted_kernels_leave_the_target_invariant(kernel, target):
    assert invariance_p_value(kernel(target)) > FALSE_ALARM


@pytest.mark.parametrize("target", [skewed, heavy_tailed, constrained])
def test_unadjusted_cbs_fails_the_same_test(target):
    assert invariance_p_value(CBS(target, adjust=False)) < FALSE_ALARM


def test_mfld_without_its_metropolis_test_fails_the_same_test(monkeypatch):
    def accept_everything(energy_error):
        return jnp.ones_like(energy_error)

    kernel = MFLD(skewed)
    driver(kernel).warmup(KEY)  # compiles the tuning with the real test
    monkeypatch.setattr(langevin, "accept_prob", accept_everything)
    assert invariance_p_value(kernel) < FALSE_ALARM


@pytest.mark.parametrize("check_reverse", [True, False])
def test_retries_are_exact_only_with_the_reverse_trajectory(check_reverse, monkeypatch):
    if not check_reverse:
        real, seen = langevin._retry_prob, []

        def only_forward(path):
            seen.append(path)
            return real(path) if len(seen) == 1 else 1.0

        monkeypatch.setattr(langevin, "_retry_prob", only_forward)
    target = MFLD(funnel).bind((), {}, None, 0).target
    a, b = np.random.default_rng(0).normal(size=(2, NUM_DRAWS))
    start = target.evaluate(jnp.stack([a, b * np.exp(a)], axis=1))
    coarse = langevin.KineticTuning(DenseMetric(jnp.eye(2)), jnp.array(0.9), jnp.array(2.5))
    end, info = take_steps(lambda k, p: langevin.kinetic_step(k, target, p, coarse), start)
    assert np.all(info.cost > coarse.num_steps()), "every step should have retried"
    a, b = end.position.T
    p_value = smallest_p_value(stats.norm.cdf(np.column_stack([a, b / np.exp(a)])))
    assert (p_value > FALSE_ALARM) == check_reverse


def test_retries_in_batches_end_as_they_would_all_at_once_and_cost_less(monkeypatch):
    target = MFLD(funnel).bind((), {}, None, 0).target
    a, b = np.random.default_rng(0).normal(size=(2, 400))
    # Two charts, so that each retry must keep its own particle's label.
    scales = jnp.array([1.0, 0.8])
    factors, whiteners = (each[:, None, None] * jnp.eye(2) for each in (scales, 1 / scales))
    modes = atlas.Modes(jnp.eye(2), factors, whiteners, 2 * jnp.log(scales), jnp.zeros(2))
    coarse = langevin.KineticTuning(DenseMetric(jnp.eye(2)), jnp.array(1.2), jnp.array(2.5))

    def step(num_batches, may_retry=True):
        def take(position):
            view, start = atlas.enter(KEY, target.evaluate, modes, target.evaluate(position))
            return langevin.kinetic_step(KEY, view, start, coarse, may_retry)

        monkeypatch.setattr(langevin, "_RETRY_BATCHES", num_batches)
        return jax.jit(take)(np.column_stack([a, b * np.exp(a)]))

    (whole, whole_info), (batched, info), (never, plain) = step(1), step(4), step(1, False)
    assert np.any(whole.position != never.position), "some retry should have been accepted"
    np.testing.assert_allclose(batched.position, whole.position, atol=1e-3)
    np.testing.assert_array_equal(info.diverging, whole_info.diverging)
    rounds = 4 * (info.cost - plain.cost) / (whole_info.cost - plain.cost)
    assert rounds in (2, 3)


def test_reported_ess_agrees_with_the_spread_over_runs(kernel):
    mcmc, runs = driver(kernel(skewed), num_samples=200), []
    for seed in range(100):
        with warnings.catch_warnings(action="ignore"):  # so short a run may miss R-hat 1.01
            mcmc.run(jax.random.key(seed))
        runs.append(chains(mcmc)["x"][..., 0])
    truth = stats.gumbel_r()

    def chi_squared(runs):
        ess = array_stats.ess(runs, method="mean")
        return np.sum(ess * (runs.mean(axis=(1, 2)) - truth.mean()) ** 2 / truth.var())

    low, high = stats.chi2(len(runs)).ppf([FALSE_ALARM, 1 - FALSE_ALARM])
    assert low < chi_squared(np.array(runs)) < high
    assert chi_squared(np.array(runs)[:, :4].repeat(4, axis=1)) > high, "copied chains must fail"


def test_particles_do_not_share_noise(kernel):
    draws = chains(fit(kernel(model), num_samples=2000))["mu"].astype(float)
    centred = draws - draws.mean()
    for first, second in ((0, 1), (2, 7), (0, 8)):
        product = (centred[first] * centred[second])[None]
        assert abs(product.mean()) < Z_LIMIT * array_stats.mcse(product, method="mean")


@pytest.mark.parametrize(("mean", "sd"), [(0.15, 1), (0, 1.1)])
def test_the_moment_check_fails_a_wrong_sampler(mean, sd):
    with pytest.raises(AssertionError):
        assert_moments(np.random.default_rng(0).normal(mean, sd, (4, 1000)), 0, 1)
