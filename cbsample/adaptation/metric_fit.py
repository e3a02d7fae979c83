"""Fit a metric to pairs of changes in position and gradient.

The fit is the matrix geometric mean of Cov(Δx) and Cov(Δ∇V)⁻¹. It is exact for a Gaussian from
any d pairs, wherever they were taken, so it works before the ensemble has arrived.
"""

from collections.abc import Callable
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


def _spectral(matrix: Array) -> Callable[[float], Array]:
    """Powers of a positive definite matrix, from one eigendecomposition."""
    values, vectors = jnp.linalg.eigh(matrix)
    values = jnp.maximum(values, jnp.finfo(values.dtype).eps * values[-1])
    return lambda power: matmul(vectors * values**power, vectors.T)


def geometric_mean_factor(moves: Array, gradient_changes: Array, ridge: Array | float) -> Array:
    """A factor F of the M = FFᵀ that solves M Cov(Δ∇V) M = Cov(Δx)."""
    identity = jnp.eye(moves.shape[1])
    root = jnp.linalg.cholesky(matmul(moves.T, moves) + ridge * identity)
    stiffness = matmul(gradient_changes.T, gradient_changes) + ridge * identity
    return matmul(root, _spectral(matmul(root.T, matmul(stiffness, root)))(-0.25))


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
    size = jnp.sqrt(jnp.linalg.norm(moves, axis=0) * jnp.linalg.norm(changes, axis=0)).mean()
    count = jnp.sum(jnp.any(moves != 0, axis=1))
    ridge = 1e-4 + 0.3 * (moves.shape[1] / count) ** 2
    correction = geometric_mean_factor(moves / size, changes / size, ridge)
    return DenseMetric(matmul(metric.factor * scale, correction))


def _limited(correction: Array) -> Array:
    return jnp.clip(correction, 1e-3, 1e2)


def _refit_low_rank(metric: LowRankMetric, pairs: Pairs) -> LowRankMetric:
    old = jnp.sqrt(metric.variances())
    scale = old * _limited(_balancing_scale(pairs.moves / old, pairs.gradient_changes * old))
    for _ in range(2):
        moves, changes = pairs.moves / scale, pairs.gradient_changes * scale
        # Δx − Δ∇V is zero under a perfect metric, so its main directions need the correction most.
        misfit = moves - changes
        mixtures = jnp.linalg.eigh(matmul(misfit, misfit.T))[1][:, -_RANK:]
        basis = jnp.linalg.qr(matmul(misfit.T, mixtures[:, ::-1]))[0]
        inside = matmul(moves, basis), matmul(changes, basis)
        fitted = scale
        scale *= _limited(
            _balancing_scale(
                moves - matmul(inside[0], basis.T), changes - matmul(inside[1], basis.T)
            )
        )
    size = jnp.sqrt(jnp.linalg.norm(inside[0], axis=0) * jnp.linalg.norm(inside[1], axis=0)).min()
    count = jnp.sum(jnp.any(moves != 0, axis=1))
    ridge = 1e-4 + 0.3 * (_RANK / count) ** 2
    factor = geometric_mean_factor(inside[0] / size, inside[1] / size, ridge)
    rotation, stretch, _ = jnp.linalg.svd(factor)
    return LowRankMetric(fitted, matmul(basis, rotation), stretch)


def refit(metric: Metric, pairs: Pairs) -> Metric:
    """The fitted metric. It is not finite if the pairs say nothing."""
    if isinstance(metric, DenseMetric):
        return _refit_dense(metric, pairs)
    return _refit_low_rank(metric, pairs)
