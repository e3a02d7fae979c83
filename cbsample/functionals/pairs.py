"""Means over all pairs of particles, in blocks, so that memory is linear in their number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.dynamics.metric import matmul
from cbsample.particles import PyTree

_BLOCK_VALUES = 2**20


def squared_distances(left: Array, right: Array) -> Array:
    """(len(left), len(right)), from one matrix product. Centre the points first."""
    norms = jnp.sum(left**2, axis=1)[:, None] + jnp.sum(right**2, axis=1)
    return jnp.maximum(norms - 2 * matmul(left, right.T), 0)


def pair_mean(
    kernel: Callable[[PyTree, PyTree], Array], points: PyTree, values_per_pair: int = 1
) -> Array:
    """The mean of a symmetric `kernel`, which maps two sets of rows to a matrix.

    Only its first derivative is right: by symmetry that is twice the one in the left argument.
    """
    count = len(jax.tree.leaves(points)[0])
    fixed = lax.stop_gradient(points)

    def row_mean(row: PyTree) -> Array:
        return jnp.mean(kernel(jax.tree.map(lambda leaf: leaf[None], row), fixed))

    block = max(1, _BLOCK_VALUES // (count * values_per_pair))
    if block >= count:
        mean = jnp.mean(kernel(points, fixed))
    else:
        mean = jnp.mean(lax.map(jax.checkpoint(row_mean), points, batch_size=block))
    return 2 * mean - lax.stop_gradient(mean)
