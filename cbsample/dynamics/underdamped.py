"""The kinetic step without a Metropolis test, for drifts that are noisy or couple the particles.

It is the "middle" splitting of Langevin dynamics, whose positions are those of BAOAB: exact for a
Gaussian at any stable step size, and otherwise biased in proportion to its square.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics.metric import Metric
from cbsample.particles import Evaluate, Particles, select


class Motion(NamedTuple):
    """Whitened, with a row for each particle."""

    velocity: Array
    heading: Array  # the mean velocity of the next move


class UnderdampedTuning(NamedTuple):
    metric: Metric
    step_size: Array
    friction: Array  # γ
    temperature: Array | float = 1.0  # λ
    max_kick: Array | float = jnp.inf  # keeps a brief visit to a stiff place from blowing up


def at_rest(particles: Particles) -> Motion:
    zeros = jnp.zeros_like(particles.position)
    return Motion(zeros, zeros)


def step(
    key: Array, evaluate: Evaluate, particles: Particles, motion: Motion, tuning: UnderdampedTuning
) -> tuple[Particles, Motion, Array]:
    """One evaluation's step, and which moves were valid. The other particles turn back."""
    metric, step_size = tuning.metric, tuning.step_size
    moved = evaluate(particles.position + step_size * metric.colour(motion.heading))
    valid = jnp.isfinite(moved.potential)
    kick = -step_size * metric.whiten_gradient(moved.gradient)
    kick *= jnp.fmin(1, tuning.max_kick / jnp.linalg.norm(kick, axis=1, keepdims=True))
    velocity = select(valid, motion.velocity + kick, -motion.velocity)

    decay = tuning.friction * step_size
    noise = jax.random.normal(key, velocity.shape)
    refreshed = jnp.exp(-decay) * velocity
    refreshed += jnp.sqrt(-tuning.temperature * jnp.expm1(-2 * decay)) * noise
    return select(valid, moved, particles), Motion(refreshed, (velocity + refreshed) / 2), valid
