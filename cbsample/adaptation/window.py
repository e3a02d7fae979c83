"""Has the ensemble settled? Judged over windows of steps, on every coordinate and the potential."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cbsample.particles import Particles


class Summary(NamedTuple):
    """Statistics of a window. Each has the d coordinates, and then the potential."""

    mean: Array
    variance: Array
    between: Array  # variance of the particles' own means

    @property
    def memory(self) -> Array:
        """Each coordinate's share of variance between particles: 1/(effective steps)."""
        return self.between[:-1] / self.variance[:-1]


class Window(NamedTuple):
    length: Array
    steps: Array
    origin: Array  # sums are taken about it, so that float32 keeps the variance
    totals: Array  # (N, d + 1)
    squares: Array
    previous: Summary

    @property
    def is_full(self) -> Array:
        return self.steps >= self.length


def _features(particles: Particles) -> Array:
    return jnp.column_stack([particles.position, particles.potential])


def open_window(
    particles: Particles, length: Array | int, previous: Summary | None = None
) -> Window:
    features = _features(particles)
    zero = jnp.zeros_like(features[0])
    return Window(
        length=jnp.asarray(length, jnp.int32),
        steps=jnp.int32(0),
        origin=features[jnp.argmin(particles.potential)],
        totals=jnp.zeros_like(features),
        squares=zero,
        previous=Summary(zero + jnp.nan, zero, zero) if previous is None else previous,
    )


def record(window: Window, particles: Particles) -> Window:
    offset = _features(particles) - window.origin
    return window._replace(
        steps=window.steps + 1,
        totals=window.totals + offset,
        squares=window.squares + jnp.mean(offset**2, axis=0),
    )


def summarize(window: Window) -> Summary:
    own_means = window.totals / window.steps
    mean = own_means.mean(axis=0)
    variance = jnp.maximum(window.squares / window.steps - mean**2, 0)
    return Summary(window.origin + mean, variance, own_means.var(axis=0))


def has_settled(window: Window, summary: Summary) -> Array:
    """Whether particles mix, and means and sds agree with the previous window's within noise."""
    previous = window.previous
    num_particles, num_features = window.totals.shape
    allowed = math.sqrt(2 * math.log(num_features)) + 1.5  # the largest of that many normals
    noise = jnp.sqrt((summary.between + previous.between) / num_particles)
    sd = jnp.sqrt(summary.variance)
    same_mean = jnp.abs(summary.mean - previous.mean) <= allowed * noise + 0.1 * sd
    same_sd = (
        jnp.abs(jnp.log(summary.variance / previous.variance)) / 2 <= 0.2 + allowed * noise / sd
    )
    return jnp.all(same_mean) & jnp.all(same_sd[:-1]) & jnp.all(summary.memory < 0.5)


def autocorrelation_time(window: Window) -> Array:
    """Of the slowest coordinate in the previous window, whose length it cannot exceed."""
    return jnp.nan_to_num(jnp.max(window.previous.memory)) * window.length / 1.5


def next_length(window: Window, longest: int) -> Array:
    return jnp.minimum(window.length + (window.length + 1) // 2, longest)


def typical_gap(dimension: int) -> float:
    """A difference in potential that two typical points of one posterior rarely exceed."""
    return 8 + 4 * math.sqrt(dimension)


def without_mass(particles: Particles, excess: Array) -> Array:
    """The particles whose `excess` of potential is not made up for by a wider mode.

    A mode is wide where its gradients are small, so they estimate its volume.
    """
    high = ~(excess <= 0)
    if particles.gradient is None:
        return high
    steepness = jnp.log(jnp.abs(particles.gradient) + jnp.finfo(excess.dtype).tiny)
    widths = jnp.mean(steepness, axis=0, where=~high[:, None]) - steepness
    return high & ~(excess <= jnp.sum(jnp.clip(widths, -10, 10), axis=1))


def find_strays(window: Window, particles: Particles) -> Array:
    """Particles that spent the window, and end it, far above the others' potential."""
    own_mean = window.totals[:, -1] / window.steps + window.origin[-1]
    lower, median = jnp.quantile(particles.potential, jnp.array([0.1, 0.5]))
    gap = typical_gap(particles.position.shape[1]) + 3 * (median - lower)
    return without_mass(particles, jnp.minimum(own_mean, particles.potential) - median - gap)
