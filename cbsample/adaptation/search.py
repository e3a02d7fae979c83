"""Find the posterior without gradients, from however far away and at whatever scale.

The paper's dynamics shrink the ensemble before it arrives. Here the consensus takes its moments
about the *previous* mean, so it stretches along its direction of travel, and it subtracts the
unweighted moments, whose noise would otherwise make it collapse.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics import consensus as dynamics
from cbsample.dynamics.consensus import Consensus
from cbsample.dynamics.metric import matmul
from cbsample.particles import Evaluate, Particles, select

_EFFECTIVE_FRACTION = 0.35
_MOMENTUM = 0.75
_LARGEST_LOG_CHANGE = 1.5
_STEADY_TIME = 3.0
_TRAVEL_GROWTH = 0.2
FEW_DIMENSIONS = 16
_STABLE_BETA = 1.5  # times N/d²


class Landmarks(NamedTuple):
    """Time is the log of the factor by which a flat direction would have stretched.

    A collapsed direction is invisible in the coordinates' spreads, so the search has arrived only
    once the volume has stayed put for a time in which that direction would have shown.
    """

    time: Array
    log_volume: Array
    mean: Array
    spread: Array
    level: Array  # the median potential


class Search(NamedTuple):
    factor: Array  # not triangular: `travel` needs whitened axes that do not turn between steps
    travel: Array  # running mean of the whitened steps, with unit variance when they are noise
    now: Landmarks
    steady_since: Landmarks

    @property
    def consensus(self) -> Consensus:
        return Consensus(self.now.mean, dynamics.triangular_factor(self.factor.T))

    @property
    def arrived(self) -> Array:
        return self.now.time - self.steady_since.time >= _STEADY_TIME


def init(particles: Particles) -> Search:
    offsets = particles.position - particles.position[0]
    mean = particles.position[0] + offsets.mean(axis=0)
    spread = offsets.std(axis=0)
    spread = jnp.where(spread > 0, spread, 0.01 * jnp.maximum(jnp.abs(mean), 1))
    return around(mean, spread)


def around(mean: Array, spread: Array) -> Search:
    zero = jnp.zeros(())
    marks = Landmarks(zero, zero, mean, spread, zero + jnp.inf)
    return Search(jnp.diag(spread), jnp.zeros_like(mean), marks, marks)


def arrived_at_standard_normal(dimension: int) -> Search:
    found = around(jnp.zeros(dimension), jnp.ones(dimension))
    return found._replace(now=found.now._replace(time=found.now.time + _STEADY_TIME))


def resume(search: Search, consensus: Consensus) -> Search:
    """Search on from `consensus`."""
    now = search.now._replace(mean=consensus.mean, spread=jnp.linalg.norm(consensus.factor, axis=1))
    return Search(consensus.factor, jnp.zeros_like(search.travel), now, now)


def _is_steady(old: Landmarks, new: Landmarks) -> Array:
    # No Gaussian is at rest on a curved posterior, so all but expansion is forgiven in time.
    leniency = 1 + new.time / 30
    expansion = new.log_volume - old.log_volume
    return (
        (-2 * leniency < expansion)
        & (expansion < 1.3)
        & (jnp.abs(new.level - old.level) < leniency * (1 + 0.5 * math.sqrt(new.mean.size)))
        & jnp.all(jnp.abs(jnp.log(new.spread / old.spread)) < leniency * 0.8)
        & jnp.all(jnp.abs(new.mean - old.mean) < leniency * 1.5 * new.spread)
    )


def _weigh_for_sampling(white: Array, potential: Array) -> tuple[Array, Array, Array]:
    """The weights, β, and the factor on the variance that leaves a Gaussian target at rest.

    Most of the potential's spread comes from the points' radii, and says nothing of the shape. In
    many dimensions that noise would wreck the covariance, so it is taken out.
    """
    num_particles, dimension = white.shape
    curvature, max_beta = jnp.zeros(()), jnp.ones(())
    if dimension > FEW_DIMENSIONS:
        height, valid = jnp.sum(white**2, axis=1) / 2, jnp.isfinite(potential)
        middle = jnp.nanmedian(jnp.where(valid, potential, jnp.nan))
        rise = jnp.where(valid, jnp.clip(potential - middle, -dimension, dimension), 0)
        offset = jnp.where(valid, height - jnp.mean(height, where=valid), 0)
        curvature = jnp.clip(jnp.nan_to_num(jnp.sum(offset * rise) / jnp.sum(offset**2)), 0, 1)
        potential = potential - curvature * height
        # What is left is the shape's own error, which a larger step would feed.
        max_beta = jnp.minimum(1, _STABLE_BETA * num_particles / (dimension**2 * curvature))
    beta = dynamics.adaptive_beta(potential, _EFFECTIVE_FRACTION, max_beta)
    return dynamics.weights(potential, beta), beta, 1 + beta * (1 - curvature)


def step(
    key: Array,
    evaluate: Evaluate,
    particles: Particles,
    search: Search,
    optimizing_rate: Array | None = None,
) -> tuple[Particles, Search, Particles]:
    """Also gives the points that were drawn, with the invalid ones.

    With `optimizing_rate`, λ is 1 and β has no limit, so the ensemble closes in on a minimum. A
    rate of 1/k averages over k steps, much as k times the particles would.
    """
    num_particles, dimension = particles.position.shape
    half = jax.random.normal(key, ((num_particles + 1) // 2, dimension))
    white = jnp.concatenate([half, -half])[:num_particles]
    drawn = evaluate(search.now.mean + matmul(white, search.factor.T))
    valid = jnp.isfinite(drawn.potential)
    particles = select(valid, drawn, particles)

    if optimizing_rate is None:
        (weights, beta, variance), rate = _weigh_for_sampling(white, drawn.potential), jnp.ones(())
    else:
        beta = dynamics.adaptive_beta(drawn.potential, _EFFECTIVE_FRACTION)
        weights, variance, rate = (
            dynamics.weights(drawn.potential, beta),
            jnp.ones(()),
            optimizing_rate,
        )
    size = dynamics.effective_size(weights)
    shift = matmul(weights, white)
    travel = _MOMENTUM * search.travel + jnp.sqrt((1 - _MOMENTUM**2) * size) * shift
    growth = matmul(white.T * (variance * weights - 1 / num_particles), white)
    growth += (jnp.outer(travel, travel) - jnp.eye(dimension)) / size
    rates, axes = jnp.linalg.eigh(growth)
    if optimizing_rate is not None:
        # Nothing holds the shape in place, so it learns slowly. Steady travel keeps up the size.
        rates = (rates + rates.mean()) / 2 + _TRAVEL_GROWTH * (jnp.mean(travel**2) - 1)
    gain = rate * jnp.minimum(0.4, 0.6 * size / (size + 3 * dimension))
    log_stretch = gain * jnp.clip(rates, -_LARGEST_LOG_CHANGE, _LARGEST_LOG_CHANGE)

    # If nothing was valid, go back to a point that is, and look closer.
    lost = ~jnp.any(valid)
    best = particles.position[jnp.argmin(particles.potential)]
    mean = jnp.where(lost, best, search.now.mean + rate * matmul(search.factor, shift))
    log_stretch = jnp.where(lost, -1, log_stretch)
    factor = matmul(search.factor, matmul(axes * jnp.exp(log_stretch), axes.T))

    now = Landmarks(
        time=search.now.time + gain * beta,
        log_volume=search.now.log_volume + jnp.sum(log_stretch),
        mean=mean,
        spread=jnp.linalg.norm(factor, axis=1),
        level=jnp.median(particles.potential),
    )
    steady_since = select(_is_steady(search.steady_since, now), search.steady_since, now)
    return particles, Search(factor, travel, now, steady_since), drawn
