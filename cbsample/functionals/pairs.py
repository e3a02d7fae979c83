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

    def total(rows: PyTree) -> Array:
        return jnp.sum(kernel(rows, fixed))

    block = max(1, _BLOCK_VALUES // (count * values_per_pair))
    split = (count - 1) // block * block  # the last block may be short
    result = total(jax.tree.map(lambda leaf: leaf[split:], points))
    if split:
        blocks = jax.tree.map(lambda x: x[:split].reshape(-1, block, *x.shape[1:]), points)
        result += jnp.sum(lax.map(jax.checkpoint(total), blocks))
    return (2 * result - lax.stop_gradient(result)) / count / count
