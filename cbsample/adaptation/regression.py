"""The points that have been paid for, and least-squares fits to their potentials."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from cbsample.dynamics import consensus
from cbsample.dynamics.consensus import Consensus, Proposal
from cbsample.dynamics.metric import matmul
from cbsample.dynamics.surrogate import Surrogate, cubic_features, quadratic_features
from cbsample.particles import Inspect, Particles

_QUADRATIC_RIDGE, _CUBIC_RIDGE = 1e-2, 0.1
_LARGEST_SURPRISE = 8.0
_HEADROOM = 3.0  # above the heaviest log weight that was seen
LOWEST_LOG_WEIGHT = -7.0  # below the median


class Archive(NamedTuple):
    """The latest points first. Unused rows have potential +inf."""

    position: Array
    potential: Array
    expected: Array  # the surrogate's estimate, if it proposed the point, and otherwise +inf

    @classmethod
    def of(cls, particles: Particles, capacity: int) -> Archive:
        unused = jnp.full(capacity, jnp.inf)
        return cls(jnp.zeros((capacity, particles.position.shape[1])), unused, unused).add(
            particles
        )

    def add(self, points: Particles, expected: Array | float = jnp.inf) -> Archive:
        valid = jnp.isfinite(points.potential)
        position = jnp.where(valid[:, None], points.position, 0)
        new = Archive(position, points.potential, jnp.where(valid, expected, jnp.inf))
        return jax.tree.map(lambda a, b: jnp.concatenate([a, b])[: len(b)], new, self)


def num_quadratic_terms(dimension: int) -> int:
    return (dimension + 1) * (dimension + 2) // 2


def nearness(white: Array) -> Array:
    """Weights that keep a distant point from levering a fit."""
    return 1 / (1 + (jnp.mean(white**2, axis=1) / 4) ** 2) ** 2


def fit(features: Array, values: Array, weights: Array, num_cubic: int = 0) -> Array:
    """Ridge regression of each column of `values`. The last features may be cubic ones."""
    is_cubic = jnp.arange(features.shape[1]) >= features.shape[1] - num_cubic
    ridge = jnp.where(is_cubic, _CUBIC_RIDGE, _QUADRATIC_RIDGE)
    used = weights[:, None] > 1e-6  # the others may be infinite
    root = jnp.sqrt(weights)[:, None]
    features, values = (jnp.where(used, root * x, 0) for x in (features, values))
    normal = matmul(features.T, features)
    ridge += 100 * jnp.finfo(normal.dtype).eps * jnp.diag(normal)
    return cho_solve(cho_factor(normal + jnp.diag(ridge)), matmul(features.T, values))


def no_surrogate(frame: Proposal) -> Surrogate:
    white = frame.consensus.mean[None]
    quadratic, cubic = (jnp.zeros_like(f(white)[0]) for f in (quadratic_features, cubic_features))
    no = jnp.array(False)
    return Surrogate(frame, no, frame.consensus, quadratic, cubic, jnp.zeros(2), no)


def fit_surrogate(
    archive: Archive, inspect: Inspect, particles: Particles, frame: Proposal
) -> Surrogate:
    """Fit where the posterior has mass, or where an earlier fit wrongly put some."""
    white = frame.consensus.whiten(archive.position)
    typical, (prior, natural) = jnp.median(particles.potential), inspect(archive.position)
    level = jnp.minimum(archive.potential, archive.expected)
    excess = jnp.maximum(level - typical, 0) / (2 + white.shape[1] ** 0.5)
    weights = jnp.where(jnp.isfinite(level + prior), nearness(white) / (1 + excess**2) ** 2, 0)
    capped = jnp.minimum(archive.potential, jnp.maximum(level, typical) + _LARGEST_SURPRISE)
    offset = jnp.median(particles.potential - inspect(particles.position).prior)
    values = capped - prior - offset

    def fit_in(coordinates: Array) -> tuple[Consensus, Array, Array, Array]:
        coordinates = jnp.where(weights[:, None] > 1e-6, coordinates, 0)
        basis = consensus.weighted_consensus(coordinates, weights**2 / jnp.sum(weights**2))
        quadratic, cubic = (
            f(basis.whiten(coordinates)) for f in (quadratic_features, cubic_features)
        )
        features = jnp.hstack([quadratic, cubic])
        found = fit(features, values[:, None], weights, cubic.shape[1])[:, 0]
        error = jnp.sum(weights * jnp.abs(matmul(features, found) - values), where=weights > 1e-6)
        on_quadratic, on_cubic = jnp.split(found, [quadratic.shape[1]])
        return basis, on_quadratic.at[0].add(offset), on_cubic, jnp.nan_to_num(error, nan=jnp.inf)

    # A likelihood levels off towards a bound, as a polynomial in the natural values does.
    fits = lax.map(fit_in, jnp.stack([archive.position, natural]))
    is_natural = fits[3][1] < fits[3][0]
    basis, quadratic, cubic, error = jax.tree.map(lambda both: both[is_natural.astype(int)], fits)

    log_weights = consensus.student_potential(frame, white) - archive.potential
    lowest = jnp.median(consensus.log_weights(frame, particles)) + LOWEST_LOG_WEIGHT
    bounds = jnp.stack(
        [lowest, jnp.max(log_weights, where=weights > 0.01, initial=lowest) + _HEADROOM]
    )
    is_fitted = (error < 1e30) & jnp.all(jnp.isfinite(bounds))
    return Surrogate(frame, is_natural, basis, quadratic, cubic, bounds, is_fitted)
