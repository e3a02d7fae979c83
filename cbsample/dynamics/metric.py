"""Linear maps L from whitened to unconstrained coordinates. The inverse mass matrix is LLᵀ."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


def matmul(a: Array, b: Array) -> Array:
    """Accelerators round float32 products to fewer bits by default, which breaks reversibility."""
    return jnp.matmul(a, b, precision="highest")


class DenseMetric(NamedTuple):
    factor: Array  # (d, d)

    def colour(self, velocity: Array) -> Array:
        """Lv for each row v."""
        return matmul(velocity, self.factor.T)

    def whiten_gradient(self, gradient: Array) -> Array:
        """Lᵀg for each row g."""
        return matmul(gradient, self.factor)

    def whitener(self) -> Callable[[Array], Array]:
        """The function that gives L⁻¹x for each row x."""
        scale = jnp.sqrt(self.variances())  # so that unlike units cost no precision
        return DenseMetric(jnp.linalg.inv(self.factor / scale[:, None]) / scale).colour

    def variances(self) -> Array:
        """The diagonal of LLᵀ."""
        return jnp.sum(self.factor**2, axis=1)

    def log_determinant(self) -> Array:
        return jnp.linalg.slogdet(self.factor)[1]

    def rescaled(self, scale: Array) -> DenseMetric:
        """diag(scale) L."""
        return DenseMetric(scale[:, None] * self.factor)


class LowRankMetric(NamedTuple):
    """L = diag(scale) (I + U diag(stretch − 1) Uᵀ), where the basis U is orthonormal."""

    scale: Array  # (d,)
    basis: Array  # (d, rank)
    stretch: Array  # (rank,)

    def _stretched(self, rows: Array) -> Array:
        return rows + matmul(matmul(rows, self.basis) * (self.stretch - 1), self.basis.T)

    def colour(self, velocity: Array) -> Array:
        return self._stretched(velocity) * self.scale

    def whiten_gradient(self, gradient: Array) -> Array:
        return self._stretched(gradient * self.scale)

    def whitener(self) -> Callable[[Array], Array]:
        return LowRankMetric(1 / self.scale, self.basis, 1 / self.stretch).whiten_gradient

    def variances(self) -> Array:
        inside = self.basis**2
        outside = jnp.maximum(1 - inside.sum(axis=1), 0)
        return self.scale**2 * (outside + matmul(inside, self.stretch**2))

    def log_determinant(self) -> Array:
        return jnp.sum(jnp.log(self.scale)) + jnp.sum(jnp.log(self.stretch))

    def rescaled(self, scale: Array) -> LowRankMetric:
        return self._replace(scale=scale * self.scale)


Metric = DenseMetric | LowRankMetric
