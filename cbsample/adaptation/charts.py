"""Refit each mode's chart and weight to the particles that visit it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics.atlas import Modes
from cbsample.dynamics.metric import matmul

_FIRST_WINDOW = 16
_MAX_REFITS = 5
_STEPS_PER_DRAW = 4  # a guess at the autocorrelation time


class Census(NamedTuple):
    """Sums over a window, for each mode in its own chart."""

    counts: Array
    first: Array
    second: Array
    steps: Array
    length: Array
    num_refits: Array
    fits: Array  # whether the last window left the charts as they were

    @property
    def is_full(self) -> Array:
        return self.steps >= self.length


def begin(modes: Modes) -> Census:
    sums = (jnp.zeros_like(x) for x in (modes.log_weights, modes.means, modes.factors))
    counts, first, second = sums
    zero = jnp.int32(0)
    return Census(counts, first, second, zero, zero + _FIRST_WINDOW, zero, jnp.array(False))


def record(census: Census, label: Array, white: Array) -> Census:
    member = jax.nn.one_hot(label, len(census.counts), dtype=white.dtype).T
    return census._replace(
        counts=census.counts + member.sum(axis=1),
        first=census.first + matmul(member, white),
        second=census.second + matmul(white.T * member[:, None], white),
        steps=census.steps + 1,
    )


def refit(modes: Modes, census: Census) -> tuple[Modes, Census]:
    """The new modes, and the next window. They change only if the old ones are clearly off."""
    dimension = modes.means.shape[1]
    # The old chart counts as this many draws, so that a mode with few visits keeps it.
    prior = 2.0 * dimension + 4
    total = census.counts + prior
    mean = census.first / total[:, None]
    covariance = (census.second + prior * jnp.eye(dimension)) / total[:, None, None]
    covariance -= mean[:, :, None] * mean[:, None]
    change = jnp.sum((covariance - jnp.eye(dimension)) ** 2, (1, 2)) + 2 * jnp.sum(mean**2, 1)
    noise = _STEPS_PER_DRAW * dimension * (dimension + 3) / total
    factor = jnp.linalg.cholesky(covariance)
    off = (change > 0.4 + 2 * noise) & jnp.all(jnp.isfinite(factor), (1, 2))

    weights = census.counts + jnp.exp(modes.log_weights)
    weights /= weights.sum()
    weights_off = jnp.sum(jnp.abs(weights - jnp.exp(modes.log_weights))) > 0.2
    fits = ~(jnp.any(off) | weights_off) | (census.num_refits >= _MAX_REFITS)
    off &= ~fits
    moved = modes.moved(
        jnp.where(off[:, None], mean, 0), jnp.where(off[:, None, None], factor, jnp.eye(dimension))
    )
    following = begin(modes)._replace(
        length=census.length + census.length // 2 * ~fits,
        num_refits=census.num_refits + ~fits,
        fits=fits,
    )
    log_weights = jnp.where(fits, modes.log_weights, jnp.log(weights + 1e-12))
    return moved._replace(log_weights=log_weights), following
