"""Fit a metric to pairs of changes in position and gradient.

The fit is the matrix geometric mean of Cov(Δx) and Cov(Δ∇V)⁻¹. It is exact for a Gaussian from
any d pairs, wherever they were taken, so it works before the ensemble has arrived.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cbsample.dynamics.metric import DenseMetric, LowRankMetric, Metric, matmul

MAX_DENSE_DIMENSION = 64
_RANK = 32
_NUM_PAIRS = 256


class Pairs(NamedTuple):
    """The latest pairs of a window, in a ring buffer. Unused rows are zero."""

    moves: Array
    gradient_changes: Array


def identity_metric(dimension: int) -> Metric:
    if dimension <= MAX_DENSE_DIMENSION:
        return DenseMetric(jnp.eye(dimension))
    return LowRankMetric(jnp.ones(dimension), jnp.eye(dimension, _RANK), jnp.ones(_RANK))


def no_pairs(num_particles: int, dimension: int) -> Pairs:
    wanted = max(_NUM_PAIRS, 8 * dimension) if dimension <= MAX_DENSE_DIMENSION else _NUM_PAIRS
    zeros = jnp.zeros((num_particles * -(-wanted // num_particles), dimension))
    return Pairs(zeros, zeros)


def record_pairs(pairs: Pairs, step: Array, new: Pairs) -> Pairs:
    row = (step * len(new.moves)) % len(pairs.moves)
    return Pairs(
        *(lax.dynamic_update_slice_in_dim(a, b, row, 0) for a, b in zip(pairs, new, strict=True))
    )


def frequency(metric: Metric, pairs: Pairs) -> Array:
    """A typical rate of oscillation under `metric`, weighted towards the stiff directions."""
    force = jnp.sum(metric.whiten_gradient(pairs.gradient_changes) ** 2)
    work = jnp.sum(jnp.abs(jnp.sum(pairs.moves * pairs.gradient_changes, axis=1)))
    return jnp.sqrt(force / work)


def change(old: Metric, new: Metric) -> Array:
    """How far a refit moved the metric, as the log of a ratio of lengths."""
    largest = jnp.max(jnp.abs(jnp.log(new.variances() / old.variances()))) / 2
    if isinstance(old, LowRankMetric) and isinstance(new, LowRankMetric):
        # One long direction among thousands hardly shows in the variances, and grows slowly.
        return jnp.maximum(largest, 3 * jnp.log(new.stretch.max() / old.stretch.max()))
    return largest


def _geometric_mean_factor(moves: Array, changes: Array) -> Array:
    """A factor F of the M = FFᵀ that solves M Cov(Δ∇V) M = Cov(Δx), for columns of size one."""
    dimension, count = moves.shape[1], jnp.sum(jnp.any(moves != 0, axis=1))
    # Directions that few pairs reach stay as they are.
    ridge = (1e-4 + 0.3 * (dimension / count) ** 2) * jnp.eye(dimension)
    root = jnp.linalg.cholesky(matmul(moves.T, moves) + ridge)
    stiffness = matmul(changes.T, changes) + ridge
    values, vectors = jnp.linalg.eigh(matmul(root.T, matmul(stiffness, root)))
    values = jnp.maximum(values, jnp.finfo(values.dtype).eps * values[-1])
    return matmul(root, matmul(vectors * values**-0.25, vectors.T))


def _column_sizes(moves: Array, changes: Array) -> Array:
    return jnp.sqrt(jnp.linalg.norm(moves, axis=0) * jnp.linalg.norm(changes, axis=0))


def _balancing_scale(moves: Array, gradient_changes: Array) -> Array:
    """The diagonal fit. Where the gradient never changes, it can only say "larger"."""
    scale = jnp.sqrt(jnp.linalg.norm(moves, axis=0) / jnp.linalg.norm(gradient_changes, axis=0))
    return jnp.where(jnp.isnan(scale), 1, scale)


def _refit_dense(metric: DenseMetric, pairs: Pairs) -> DenseMetric:
    # In the old metric's coordinates, so that float32 only has to resolve the correction.
    moves = jnp.linalg.solve(metric.factor, pairs.moves.T).T
    changes = metric.whiten_gradient(pairs.gradient_changes)
    scale = _limited(_balancing_scale(moves, changes))
    moves, changes = moves / scale, changes * scale
    size = _column_sizes(moves, changes).mean()
    correction = _geometric_mean_factor(moves / size, changes / size)
    return DenseMetric(matmul(metric.factor * scale, correction))


def _limited(correction: Array) -> Array:
    return jnp.clip(correction, 1e-3, 1e2)


def _worst_directions(moves: Array, changes: Array) -> Array:
    """An orthonormal basis for the largest part of Δx − Δ∇V, which a perfect metric makes zero."""
    misfit = moves - changes
    mixtures = jnp.linalg.eigh(matmul(misfit, misfit.T))[1][:, ::-1][:, :_RANK]
    return jnp.linalg.qr(matmul(misfit.T, mixtures))[0]


def _refit_low_rank(metric: LowRankMetric, pairs: Pairs) -> LowRankMetric:
    def scaled(scale: Array) -> tuple[Array, Array]:
        return pairs.moves / scale, pairs.gradient_changes * scale

    scale = jnp.sqrt(metric.variances())
    scale *= _limited(_balancing_scale(*scaled(scale)))
    # A few long or stiff directions distort the diagonal, so fit it again without them.
    basis = _worst_directions(*scaled(scale))
    outside = (rows - matmul(matmul(rows, basis), basis.T) for rows in scaled(scale))
    scale *= _limited(_balancing_scale(*outside))

    basis = _worst_directions(*scaled(scale))
    moves, changes = (matmul(rows, basis) for rows in scaled(scale))
    size = _column_sizes(moves, changes).min()
    rotation, stretch, _ = jnp.linalg.svd(_geometric_mean_factor(moves / size, changes / size))
    return LowRankMetric(scale, matmul(basis, rotation), stretch)


def refit(metric: Metric, pairs: Pairs) -> Metric:
    """The fitted metric. It is not finite if the pairs say nothing."""
    if isinstance(metric, DenseMetric):
        return _refit_dense(metric, pairs)
    return _refit_low_rank(metric, pairs)
