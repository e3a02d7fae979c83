"""The functional that `KSDMFLD` minimises: F(μ) = D(μ) + λ∫V dμ.

D is the squared KSD plus the mismatch in the reported quantities' moments. Every term of D is zero
at the posterior, and the rest of F with the entropy is λ KL(μ‖posterior).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics.metric import Metric, matmul
from cbsample.functionals.stein import Kernel, squared_ksd
from cbsample.particles import Particles
from cbsample.targets.smooth import SmoothTarget

_KSD_WEIGHT = 1.0
_FULL_WEIGHT_SIZE = 128  # the KSD shrinks an ensemble in proportion to its weight over N
_MOMENT_WEIGHT = 3.0
_CORRELATION_WEIGHT = 1.0
_STIFFEST = 25.0  # that term's curvature grows as the correlation matrix's squared norm


class Moments(NamedTuple):
    """What is known about the posterior's reported quantities."""

    usable: Array
    mean: Array
    sd: Array
    kurtosis: Array
    correlation: Array  # empty if there are too many
    is_smooth: Array  # whether Stein's identity holds


class Frame(NamedTuple):
    """Whitened coordinates."""

    metric: Metric
    centre: Array
    score_variance: Array  # one for a Gaussian, and more for a curved posterior

    @classmethod
    def around(cls, particles: Particles, metric: Metric) -> Frame:
        size = jnp.mean(metric.whiten_gradient(particles.gradient) ** 2)
        return cls(metric, particles.position.mean(axis=0), jnp.maximum(size, 0.5))

    def points_and_scores(self) -> Callable[[Array, Array], tuple[Array, Array]]:
        """The function that whitens positions and gradients."""
        whiten = self.metric.whitener()
        return lambda x, gradient: (whiten(x - self.centre), -self.metric.whiten_gradient(gradient))


def _squared_norm(matrix: Array) -> Array:
    """Roughly the square of the largest eigenvalue."""
    square = matmul(matrix, matrix)
    return jnp.linalg.norm(matmul(square, square)) / jnp.linalg.norm(square)


def moment_mismatch(moments: Moments, latent: Array, derived: Array) -> Array:
    """Squared errors, each over the variance that it has for one random draw."""
    # Many deterministic quantities say the same few things, and would stiffen the dynamics.
    share = min(1, 2 * latent.shape[1] / max(derived.shape[1], 1))
    weights = jnp.hstack([jnp.ones(latent.shape[1]), jnp.full(derived.shape[1], share)])
    weights *= moments.usable
    z = (jnp.hstack([latent, derived]) - moments.mean) / moments.sd
    z = jnp.where(moments.usable & jnp.isfinite(z), z, 0)
    variance_errors = (jnp.mean(z**2, axis=0) - 1) ** 2 / (moments.kurtosis - 1)
    total = jnp.sum(weights * (z.mean(axis=0) ** 2 + variance_errors)) * _MOMENT_WEIGHT

    kept = slice(len(moments.correlation))
    unit = (z - z.mean(axis=0))[:, kept] * jax.lax.rsqrt(z[:, kept].var(axis=0) + 1e-6)
    errors = (matmul(unit.T, unit) / len(z) - moments.correlation) ** 2
    weight = _CORRELATION_WEIGHT * jnp.fmin(1, _STIFFEST / _squared_norm(moments.correlation))
    return total + weight * jnp.sum(jnp.outer(weights[kept], weights[kept]) * errors)


def evaluator(
    target: SmoothTarget, kernel: Kernel, frame: Frame, moments: Moments, temperature: float
) -> tuple[Callable[[Array], Particles], Callable[[Array], Array]]:
    """Two functions of the positions: particles whose gradient is the drift over λ, and D."""
    whitened = frame.points_and_scores()

    def discrepancy(position: Array, gradient: Array, quantities: tuple[Array, Array]) -> Array:
        weight = _KSD_WEIGHT * min(1, len(position) / _FULL_WEIGHT_SIZE) / frame.score_variance
        ksd = squared_ksd(kernel, *whitened(position, gradient))
        return weight * moments.is_smooth * ksd + moment_mismatch(moments, *quantities)

    def evaluate(position: Array) -> Particles:
        particles = target.evaluate(position)
        inputs = position, particles.gradient, target.quantities(particles)
        direct, *indirect = jax.grad(discrepancy, (0, 1, 2))(*inputs)
        pull = (direct + target.pull_back(position, *indirect)) * len(position) / temperature
        return particles._replace(
            gradient=particles.gradient + jnp.nan_to_num(pull, posinf=0, neginf=0)
        )

    def value(position: Array) -> Array:
        particles = target.evaluate(position)
        return discrepancy(position, particles.gradient, target.quantities(particles))

    return evaluate, value
