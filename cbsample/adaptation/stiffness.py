"""The fastest oscillation of a drift, which bounds the step size of the unadjusted dynamics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics.metric import Metric
from cbsample.particles import Evaluate, Particles

_RELAXATION = 0.9  # how fast the estimate may fall, for each probe


class Stiffness(NamedTuple):
    frequency: Array  # the root of the largest curvature, whitened
    direction: Array  # (N, d), of norm one


def _unit(direction: Array) -> Array:
    return jnp.nan_to_num(direction / jnp.linalg.norm(direction), posinf=0, neginf=0)


def guess(frequency: Array | float, particles: Particles) -> Stiffness:
    direction = jax.random.normal(jax.random.key(0), particles.position.shape)
    return Stiffness(jnp.asarray(frequency, float), _unit(direction))


def probe(
    state: Stiffness, evaluate: Evaluate, particles: Particles, metric: Metric, move: Array
) -> Stiffness:
    """One step of power iteration, by a finite difference as long as the whitened `move`.

    `particles` must come from this `evaluate`. Mixing in the move finds a mode that is new.
    """
    resolution = jnp.finfo(move.dtype).eps ** 0.5 * particles.position
    length = jnp.maximum(
        jnp.linalg.norm(move) / len(move) ** 0.5,
        jnp.linalg.norm(resolution / jnp.sqrt(metric.variances())) / len(move) ** 0.5,
    )
    direction = _unit(state.direction + 0.2 * _unit(move))
    shifted = evaluate(particles.position + length * metric.colour(direction))
    usable = jnp.isfinite(shifted.potential + particles.potential)[:, None]
    change = jnp.where(usable, metric.whiten_gradient(shifted.gradient - particles.gradient), 0)
    found = jnp.sqrt(jnp.linalg.norm(change) / length)
    direction = jnp.where(found > 0, _unit(change), direction)
    return Stiffness(jnp.fmax(found, _RELAXATION * state.frequency), direction)
