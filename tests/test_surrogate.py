"""The surrogate saves calls, and can never change the posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from cbsample import CBS, blackbox
from cbsample.adaptation import regression
from cbsample.dynamics.atlas import Straightened, atlas_in
from cbsample.dynamics.consensus import Consensus, Proposal
from cbsample.dynamics.surrogate import delayed_step
from cbsample.particles import Known, Particles, select
from cbsample.targets.target import mark_invalid
from tests.helpers import KEY, assert_moments, chains, driver
from tests.test_exactness import FALSE_ALARM, NUM_DRAWS, smallest_p_value

LAW = stats.gumbel_r(0, [1, 2])
FRAME = Proposal(Consensus(jnp.ones(2), 1.5 * jnp.eye(2)), 0.9, jnp.array(6.0), 2.0)


def evaluate(position):
    z = position / jnp.array([1, 2])
    return mark_invalid(Particles(position, jnp.sum(z + jnp.exp(-z), axis=1)))


def inspect(position):
    return Known(jnp.sum(position**2, axis=1) / 200, jnp.exp(position / 4))


@jax.jit
def fit(points, frame=FRAME):
    return regression.fit_surrogate(regression.Archive.of(points, 256), inspect, points, frame)


def test_delayed_acceptance_is_exact_with_a_wrong_surrogate_and_its_test_is_needed():
    start = evaluate(jnp.asarray(LAW.rvs((NUM_DRAWS, 2), random_state=0), float))
    points = start.take(slice(200))
    wrong = fit(points._replace(potential=evaluate(1.5 * points.position - 1).potential))

    @jax.jit
    def step(key, particles):
        moved, proposed, *_ = delayed_step(key, evaluate, inspect, particles, FRAME, wrong, 3)
        return moved, select(jnp.isfinite(proposed.potential), proposed, particles)

    end = start
    for key in jax.random.split(KEY, 10):
        end, untested = step(key, end)
    assert stats.spearmanr(start.position[:, 0], end.position[:, 0]).statistic < 0.7
    assert smallest_p_value(LAW.cdf(end.position)) > FALSE_ALARM
    assert smallest_p_value(LAW.cdf(untested.position)) < FALSE_ALARM


def test_a_chain_comes_back_from_a_plateau_that_the_surrogate_never_saw():
    def plateau(position):
        potential = jnp.minimum(position[:, 0] ** 2 / 2, 7) + position[:, 1] ** 2 / 2
        return Particles(position, potential + position[:, 0] ** 2 / 200)

    frame = Proposal(Consensus(jnp.zeros(2), jnp.eye(2)), 1.0, jnp.array(10.0), 16.0)
    surrogate = fit(plateau(jax.random.normal(KEY, (200, 2))), frame)
    step = jax.jit(lambda key, p: delayed_step(key, plateau, inspect, p, frame, surrogate, 6)[0])
    particles = plateau(jnp.tile(jnp.array([8.0, 0.0]), (1000, 1)))
    for key in jax.random.split(KEY, 30):
        particles = step(key, particles)
    assert np.mean(np.abs(particles.position[:, 0]) < 4) > 0.5


@given(st.integers(0, 2**32 - 1), st.booleans(), st.floats(-1e3, 1e3))
def test_a_quadratic_likelihood_is_recovered_in_either_coordinates(seed, is_natural, constant):
    rng = np.random.default_rng(seed)
    factor, position = rng.uniform(-0.5, 0.5, (2, 2)) + np.eye(2), rng.normal(1, 1, (200, 2))
    prior, natural = inspect(position)
    centred = 3 * (natural - 1.3) if is_natural else position - 1
    potential = constant + prior + np.sum((centred @ factor) ** 2, axis=1) / 2
    failed = rng.random(200) < 0.2
    surrogate = fit(Particles(position, jnp.where(failed, jnp.inf, potential)))
    assert surrogate.is_fitted
    assert surrogate.is_natural == is_natural
    assert np.median(np.abs(surrogate.estimate(inspect, position) - potential)) < 0.01


@pytest.mark.parametrize("distance", [10.0, 1e4, 1e15])
def test_the_surrogate_has_no_false_peak_far_away(distance):
    surrogate = fit(evaluate(jnp.asarray(LAW.rvs((200, 2), random_state=0), float)))
    ring = distance * np.random.default_rng(0).normal(size=(100, 2)) + 30
    centre = surrogate.estimate(inspect, jnp.zeros((1, 2)))
    far = np.linalg.norm(ring, axis=1) > 20
    assert np.all(surrogate.estimate(inspect, ring)[far] > centre)


def test_a_simulator_of_many_dimensions_is_mapped_early(x64):
    def skewed():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (41,)))
        numpyro.factor("y", box(x))

    box = blackbox(lambda x: np.sum(3 * x - np.exp(np.minimum(x, 99)), axis=1), vectorized=True)
    mcmc = driver(CBS(skewed, find_modes=False), target_ess=500)
    mcmc.run(KEY)
    total = chains(mcmc)["x"].sum(axis=2)
    assert_moments(total, 41 * special.digamma(3), (41 * special.polygamma(1, 3)) ** 0.5)
    assert isinstance(atlas_in(mcmc.last_state.ensemble.warmup), Straightened)
    assert box.num_calls < 100_000
