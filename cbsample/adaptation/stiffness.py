"""A drift's curvature, by finite differences: it sets the unadjusted dynamics' step and metric."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.adaptation import metric_fit
from cbsample.dynamics.metric import Metric
from cbsample.keys import new_key
from cbsample.particles import Evaluate, Particles

_MOST_PAIRS = 256
_LEAST_CURVATURE = 1e-10  # over the largest
_WORTH_REBALANCING = 1.5
_RELAXATION = 0.9  # how fast the estimate may fall, for each probe


class Stiffness(NamedTuple):
    frequency: Array  # the root of the largest curvature, whitened
    direction: Array  # (N, d), of norm one


def _unit(direction: Array) -> Array:
    return jnp.nan_to_num(direction / jnp.linalg.norm(direction), posinf=0, neginf=0)


def guess(frequency: Array | float, particles: Particles) -> Stiffness:
    direction = jax.random.normal(new_key(0), particles.position.shape)
    return Stiffness(jnp.asarray(frequency, float), _unit(direction))


def _probe_length(particles: Particles, metric: Metric, move: Array) -> Array:
    """A particle's typical move, unless rounding would swamp that."""
    resolution = (
        jnp.finfo(move.dtype).eps ** 0.5 * particles.position / jnp.sqrt(metric.variances())
    )
    return jnp.maximum(jnp.linalg.norm(move), jnp.linalg.norm(resolution)) / len(move) ** 0.5


def probe(
    state: Stiffness, evaluate: Evaluate, particles: Particles, metric: Metric, move: Array
) -> Stiffness:
    """One step of power iteration, by a finite difference as long as the whitened `move`.

    `particles` must come from this `evaluate`. Mixing in the move finds a mode that is new.
    """
    length = _probe_length(particles, metric, move)
    direction = _unit(state.direction + 0.2 * _unit(move))
    shifted = evaluate(particles.position + length * metric.colour(direction))
    usable = jnp.isfinite(shifted.potential + particles.potential)[:, None]
    change = jnp.where(usable, metric.whiten_gradient(shifted.gradient - particles.gradient), 0)
    found = jnp.sqrt(jnp.linalg.norm(change) / length)
    direction = jnp.where(found > 0, _unit(change), direction)
    return Stiffness(jnp.fmax(found, _RELAXATION * state.frequency), direction)


def rebalance(
    key: Array,
    evaluate: Evaluate,
    particles: Particles,
    metric: Metric,
    move: Array,
    temperature: Array | float,
) -> tuple[Metric, Array]:
    """A metric that evens out the curvature, and whether it differs enough to be worth a change."""
    position = particles.position
    noise = jax.random.normal(key, position.shape)
    shifts = metric.colour(noise * _probe_length(particles, metric, move) / len(noise.T) ** 0.5)
    before, after = lax.map(evaluate, jnp.stack([position, position + shifts])).gradient
    # Without curvature, a direction is as wide as the ensemble, or wider than any other by far.
    stiffest = jnp.max(jnp.linalg.norm(after - before, axis=0) / jnp.linalg.norm(shifts, axis=0))
    floor = temperature / (4 * jnp.mean(position**2, axis=0)) + _LEAST_CURVATURE * stiffest
    changes = after - before + floor * shifts
    fitted = metric_fit.refit(metric, metric_fit.Pairs(shifts[:_MOST_PAIRS], changes[:_MOST_PAIRS]))

    def gain(a: Metric, b: Metric) -> Array:
        return jnp.linalg.norm(a.whitener()(b.colour(noise))) / jnp.linalg.norm(noise)

    unevenness = gain(metric, fitted) * gain(fitted, metric)
    return fitted, jnp.isfinite(unevenness) & (unevenness > _WORTH_REBALANCING)
