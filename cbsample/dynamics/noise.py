"""Random numbers for a step, from one call: on a CPU each call costs as much as a small model."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfinv


def normal_and_uniform(key: Array, shape: tuple[int, ...], num_uniform: int) -> tuple[Array, Array]:
    """Standard normals of shape (N, d), and uniforms on (0, 1) of shape (N, num_uniform)."""
    rows, columns = shape
    uniform = jax.random.uniform(key, (rows, columns + num_uniform))
    uniform += jnp.finfo(uniform.dtype).eps / 2  # centres the grid, so neither end is reached
    return 2**0.5 * erfinv(2 * uniform[:, :columns] - 1), uniform[:, columns:]
