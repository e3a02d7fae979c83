"""Moments of the reported quantities, gathered from exact draws until they are precise."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cbsample.dynamics.metric import matmul
from cbsample.functionals.likeness import Moments

_MAX_CORRELATED = 256  # quantities
_ESS_PER_PARTICLE, _MAX_ESS = 256, 2**17
_LEAST_ESS_PER_PARTICLE = 4
_MAX_DRAWS, _MAX_COST = 1024, 16384  # for each particle


class Survey(NamedTuple):
    draws: Array
    cost: Array
    origin: Array  # the sums are of quantities about it, over `unit`, to suit float32
    unit: Array
    own_sums: Array  # (2, N, Q): each particle's first and second powers
    high_sums: Array  # (2, Q): the ensemble's mean third and fourth powers
    products: Array  # (Q, Q), or empty if Q is large
    stein_sums: Array  # (2, N, d): terms whose mean is zero if Stein's identity holds


def begin(quantities: Array, dimension: int) -> Survey:
    num_particles, count = quantities.shape
    unit = quantities.std(axis=0)
    correlated = count if count <= _MAX_CORRELATED else 0
    return Survey(
        draws=jnp.int32(0),
        cost=jnp.int32(0),
        origin=quantities.mean(axis=0),
        unit=jnp.where(unit > 0, unit, 1),
        own_sums=jnp.zeros((2, num_particles, count)),
        high_sums=jnp.zeros((2, count)),
        products=jnp.zeros((correlated, correlated)),
        stein_sums=jnp.zeros((2, num_particles, dimension)),
    )


def record(survey: Survey, quantities: Array, points: Array, scores: Array, cost: Array) -> Survey:
    """Add one draw of each particle. `points` are centred, and like `scores` whitened."""
    z = (quantities - survey.origin) / survey.unit
    correlated = z[:, : len(survey.products)]
    return survey._replace(
        draws=survey.draws + 1,
        cost=survey.cost + cost,
        own_sums=survey.own_sums + jnp.stack([z, z**2]),
        high_sums=survey.high_sums + jnp.stack([z**3, z**4]).mean(axis=1),
        products=survey.products + matmul(correlated.T, correlated) / len(z),
        stein_sums=survey.stein_sums + jnp.stack([scores, points * scores + 1]),
    )


def is_complete(survey: Survey) -> Array:
    """The particles are independent, so the spread of their own means gives the error."""
    own_means = survey.own_sums / survey.draws
    num_particles = own_means.shape[1]
    first, second = own_means.mean(axis=1)
    variances = jnp.stack([second - first**2, survey.high_sums[1] / survey.draws - second**2])
    ess = jnp.where(
        moments(survey).usable, num_particles * variances / own_means.var(axis=1), jnp.inf
    )
    precise = ~jnp.any(ess < 0.75 * min(_ESS_PER_PARTICLE * num_particles, _MAX_ESS))
    # Means that are hardly better than the particles' own are not worth fitting, at any cost.
    adequate = ~jnp.any(ess[0] < _LEAST_ESS_PER_PARTICLE * num_particles)
    spent = (survey.draws >= _MAX_DRAWS) | (survey.cost >= _MAX_COST)
    return (survey.draws > 0) & (precise | (spent & adequate))


def moments(survey: Survey) -> Moments:
    first, second = survey.own_sums.mean(axis=1) / survey.draws
    third, fourth = survey.high_sums / survey.draws
    variance = second - first**2
    kurtosis = (fourth - 4 * first * third + 6 * first**2 * second - 3 * first**4) / variance**2
    mean, sd = survey.origin + survey.unit * first, survey.unit * jnp.sqrt(variance)
    # A quantity may be undefined for some draws, or constant but for rounding.
    usable = jnp.isfinite(kurtosis) & (sd > 16 * jnp.finfo(sd.dtype).eps * jnp.abs(mean))

    kept = slice(len(survey.products))
    covariance = survey.products / survey.draws - jnp.outer(first[kept], first[kept])
    correlation = covariance / jnp.sqrt(jnp.outer(variance[kept], variance[kept]))

    # Stein's identity fails where the density jumps, as at the edge of a forbidden region.
    terms = survey.stein_sums / survey.draws
    excess = jnp.abs(terms.mean(axis=1)) - 6 * terms.std(axis=1) / terms.shape[1] ** 0.5
    return Moments(
        usable=usable,
        mean=jnp.where(usable, mean, 0),
        sd=jnp.where(usable, sd, 1),
        kurtosis=jnp.where(usable, jnp.maximum(kurtosis, 1.5), 3),
        correlation=jnp.where(jnp.outer(usable[kept], usable[kept]), correlation, 0),
        is_smooth=~jnp.any(excess > 0.01),
    )
