"""Has a functional stopped falling? Judged over growing windows, since it has no ESS.

The objective F alone could be level while the entropy still changes, so the ensemble's means and
sds must be level too. Each is level if it moved less between windows than it varied within one.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cbsample.particles import Particles

_FIRST_WINDOW, _FIRST_NOISY_WINDOW = 32, 128
_RELATIVE_TOLERANCE = 2e-3


class Plateau(NamedTuple):
    length: Array
    steps: Array
    origin: Array  # of the features: the objective, d means and d sds
    total: Array
    squares: Array
    latest: Array  # objective
    jumps: Array  # its squared steps, which measure batch noise
    previous: Array  # the last window's means and variances
    first: Array  # the features at the start of the run

    @property
    def is_full(self) -> Array:
        return self.steps >= self.length


class Verdict(NamedTuple):
    objective: Array  # the window's mean
    has_fallen: Array  # since the last window, by more than noise
    is_level: Array  # the objective, the means and the sds


def _features(particles: Particles) -> Array:
    position = particles.position
    return jnp.hstack([particles.potential[0], position.mean(axis=0), position.std(axis=0)])


def _open(particles: Particles, length: Array, previous: Array, first: Array) -> Plateau:
    origin = _features(particles)
    zeros = jnp.zeros_like(origin)
    return Plateau(length, jnp.int32(0), origin, zeros, zeros, origin[0], zeros[0], previous, first)


def init(particles: Particles, is_noisy: bool) -> Plateau:
    first = _features(particles)
    return _open(
        particles,
        jnp.int32(_FIRST_NOISY_WINDOW if is_noisy else _FIRST_WINDOW),
        jnp.stack([first, first]) * jnp.nan,
        first,
    )


def record(state: Plateau, particles: Particles) -> Plateau:
    features = _features(particles)
    offset = features - state.origin
    return state._replace(
        steps=state.steps + 1,
        total=state.total + offset,
        squares=state.squares + offset**2,
        latest=features[0],
        jumps=state.jumps + (features[0] - state.latest) ** 2,
    )


def close(
    state: Plateau, particles: Particles, temperature: Array | float
) -> tuple[Plateau, Verdict]:
    """The next window, and how this one compares with the one before."""
    num_particles, dimension = particles.position.shape
    offset = state.total / state.steps
    mean, variance = state.origin + offset, jnp.maximum(state.squares / state.steps - offset**2, 0)
    change, summary = (mean - state.previous[0]) ** 2, jnp.stack([mean, variance])
    # Fast growth makes one of the windows vary a lot, so go by the calmer one.
    variance = jnp.minimum(variance, 2 * state.previous[1])

    # Batch noise averages out over a window, so it must not hide a trend.
    white = jnp.minimum(state.jumps / (2 * state.steps), variance[0])
    noise = variance[0] - white + 10 * white / state.steps
    slack = _RELATIVE_TOLERANCE * jnp.abs(mean[0]) + 0.1 * temperature * dimension**0.5
    # Tiny steps change F little too, but then each window brings a large share of its whole fall.
    fall = jnp.abs(state.first[0] - mean[0])
    level = change[0] <= noise + jnp.clip(slack, 1e-9 * fall, 0.05 * fall) ** 2
    has_fallen = ~level & ~(mean[0] > state.previous[0, 0])

    spread = jnp.sum(mean[1 + dimension :] ** 2) / num_particles
    travelled = jnp.sum((mean - state.first)[1:] ** 2)
    level &= jnp.sum(change[1:]) <= jnp.sum(variance[1:]) + spread / 4 + 1e-8 * travelled
    return _open(particles, state.length + state.length // 2, summary, state.first), Verdict(
        mean[0], has_fallen, level
    )
