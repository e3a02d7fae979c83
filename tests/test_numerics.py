"""Properties of the building blocks, on generated inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from cbsample.adaptation import metric_fit, search
from cbsample.diagnostics.statistics import statistics
from cbsample.dynamics import consensus, langevin
from cbsample.dynamics.metric import DenseMetric, LowRankMetric
from cbsample.particles import Particles, replace_strays

pytestmark = pytest.mark.usefixtures("x64")
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@given(arrays(float, 12, elements=st.floats(-1e300, 1e300) | st.just(np.inf)), st.floats(1e-9, 1e4))
def test_weights_sum_to_one_and_skip_invalid_points(potential, beta):
    weights = np.asarray(jax.jit(consensus.weights)(potential, beta))
    assert weights.sum() == pytest.approx(1)
    assert weights[np.argmin(potential)] == weights.max()
    assert np.isinf(potential).all() or not weights[np.isinf(potential)].any()


@given(generators, st.floats(-1, 200), st.floats(0.2, 0.8))
def test_adaptive_beta_meets_its_effective_size(rng, log_scale, fraction):
    potential = rng.normal(size=100) * 10**log_scale
    beta = jax.jit(consensus.adaptive_beta)(potential, fraction, 1e4)
    size = consensus.effective_size(consensus.weights(potential, beta))
    assert size == pytest.approx(100 * fraction, rel=0.01)


@given(generators, st.floats(0, 9))
def test_consensus_has_the_weighted_moments_in_any_units(rng, decades):
    units = 10 ** np.array([-decades, 0, decades])
    position, weights = rng.normal(size=(30, 3)), rng.dirichlet(np.ones(30))
    mean, factor = jax.jit(consensus.weighted_consensus)(position * units, weights)
    factor = factor / units[:, None]
    np.testing.assert_allclose(mean / units, weights @ position, atol=1e-10)
    covariance = np.cov(position.T, aweights=weights, ddof=0)
    np.testing.assert_allclose(factor @ factor.T, covariance, atol=1e-10)


def random_low_rank(rng, dimension=6, rank=2):
    basis = np.linalg.qr(rng.normal(size=(dimension, rank)))[0]
    return LowRankMetric(np.exp(rng.normal(size=dimension)), basis, np.exp(rng.normal(size=rank)))


@given(generators)
def test_low_rank_metric_acts_as_its_dense_form(rng):
    metric, rows = random_low_rank(rng), rng.normal(size=(4, 6))
    dense = DenseMetric(metric.colour(np.eye(6)).T)
    np.testing.assert_allclose(metric.whiten_gradient(rows), dense.whiten_gradient(rows))
    np.testing.assert_allclose(metric.variances(), dense.variances())
    assert metric.log_determinant() == pytest.approx(dense.log_determinant())


@jax.jit
def leapfrog(metric, position, velocity, step_size):
    def evaluate(position):
        return Particles(
            position, *jax.vmap(jax.value_and_grad(lambda x: jnp.cosh(x).sum()))(position)
        )

    steps = jnp.full(len(position), step_size)
    return langevin.integrate(
        evaluate, metric, evaluate(position), velocity, steps, jnp.int32(jnp.round(0.1 / step_size))
    )


@given(generators)
def test_leapfrog_is_reversible_and_second_order(rng):
    metric, (position, velocity) = random_low_rank(rng), rng.normal(size=(2, 4, 6))
    path = leapfrog(metric, position, velocity, 1e-3)
    back = leapfrog(metric, path.end.position, -path.velocity, 1e-3)
    np.testing.assert_allclose(back.end.position, position, atol=1e-8)
    finer = leapfrog(metric, position, velocity, 5e-4)
    ratio = np.linalg.norm(path.energy_error) / np.linalg.norm(finer.energy_error)
    assert ratio == pytest.approx(4, rel=0.05)


def condition_after_refits(rng, root, num_refits):
    """The spread of a Gaussian's scales under a metric fitted from its own short moves."""
    dimension = len(root)
    precision, metric = np.linalg.inv(root @ root.T), metric_fit.identity_metric(dimension)
    for _ in range(num_refits):
        moves = metric.colour(rng.normal(size=(256, dimension)))
        metric = jax.jit(metric_fit.refit)(metric, metric_fit.Pairs(moves, moves @ precision))
    return np.linalg.cond(np.linalg.solve(root, metric.colour(np.eye(dimension)).T))


@given(generators)
def test_dense_metric_recovers_a_gaussian(rng):
    root = np.exp(2 * rng.normal(size=(5, 1))) * rng.normal(size=(5, 5))
    assert condition_after_refits(rng, root, 4) < 1.01


def test_low_rank_metric_tames_long_and_stiff_directions():
    rng = np.random.default_rng(0)
    truth = random_low_rank(rng, 100, 4)._replace(stretch=np.array([20, 10, 0.1, 0.05]))
    assert condition_after_refits(rng, np.asarray(truth.colour(np.eye(100))).T, 12) < 4


@given(arrays(bool, 9))
def test_strays_become_copies_of_kept_particles(stray):
    result = np.asarray(jax.jit(replace_strays)(np.arange(9), stray))
    np.testing.assert_array_equal(result[~stray], np.flatnonzero(~stray))
    assert stray.all() or not stray[result].any()


@given(generators, st.integers(8, 200), st.floats(-0.9, 0.99), st.floats(0, 0.8))
def test_statistics_equal_arviz(rng, length, memory, rejection):
    draws = rng.normal(size=(3, 4, length))
    for t in range(1, length):
        moved = memory * draws[..., t - 1] + draws[..., t]
        draws[..., t] = np.where(rng.random((3, 4)) < rejection, draws[..., t - 1], moved)
    ensembles = np.array([0, 0, 1, 1])
    squares = (draws - draws.mean(axis=(1, 2), keepdims=True)) ** 2
    ddof_factor = (1 - 1 / draws[0].size) ** 0.5
    expected = (
        array_stats.ess(draws, method="bulk"),
        array_stats.ess(draws, method="tail", prob=(0.05, 0.95)),
        array_stats.rhat(draws),
        array_stats.rhat_nested(draws, ensembles),
        array_stats.mcse(squares, method="mean") / squares.mean(axis=(1, 2)) / 2 * ddof_factor,
        stats.kurtosis(draws, axis=(1, 2), fisher=False),
        array_stats.mcse(draws, method="mean") / draws.std(axis=(1, 2), ddof=1),
    )
    np.testing.assert_allclose(statistics(draws, ensembles)[:7], expected, rtol=1e-9)


def test_the_search_finds_a_precise_covariance_in_many_dimensions():
    def evaluate(position):
        return Particles(position, jnp.sum((position / scales) ** 2, axis=1) / 2)

    def step(state, key):
        return search.step(key, evaluate, *state)[:2], None

    scales, start = np.logspace(-1, 1, 40), np.random.default_rng(0).uniform(-2, 2, (320, 40))
    state = evaluate(jnp.asarray(start)), search.init(evaluate(jnp.asarray(start)))
    found = jax.lax.scan(step, state, jax.random.split(jax.random.key(0), 250))[0][1]
    variances = np.linalg.svd(found.factor / scales[:, None], compute_uv=False) ** 2
    # Better than the covariance of 3,200 exact draws, whose squared error is d(d + 1)/n.
    assert np.sum((variances - 1) ** 2) < 40 * 41 / 3200


@settings(max_examples=5)
@given(generators, st.floats(0.05, 2.2))
def test_the_integrator_is_exact_on_a_whitened_gaussian(rng, step):
    def evaluate(position):
        return Particles(position, jnp.sum((position - mean) ** 2, axis=1) / 2, position - mean)

    (mean, start, velocity), metric = rng.normal(size=(3, 1, 4)), DenseMetric(np.eye(4))
    path = langevin.integrate(evaluate, metric, evaluate(start), velocity, np.array([step]), 3)
    expected = mean + np.cos(3 * step) * (start - mean) + np.sin(3 * step) * velocity
    np.testing.assert_allclose(path.end.position, expected, atol=1e-9)
    assert abs(path.energy_error[0]) < 1e-9
