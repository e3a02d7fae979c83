"""Consensus-based sampling: the weights, the paper's step, and its Metropolis-adjusted form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from cbsample.dynamics.metric import matmul
from cbsample.dynamics.noise import normal_and_uniform
from cbsample.particles import Evaluate, Particles, StepInfo, select

Scale = Array | float

MAX_DEGREES_OF_FREEDOM = 40
_LOCAL_MOVE_PROBS = 0.02, 0.8


class Consensus(NamedTuple):
    """A mean m, and a lower-triangular factor L of the covariance C = LLᵀ."""

    mean: Array
    factor: Array

    def whiten(self, position: Array) -> Array:
        return solve_triangular(self.factor, (position - self.mean).T, lower=True).T

    def colour(self, white: Array) -> Array:
        return self.mean + matmul(white, self.factor.T)


def triangular_factor(rows: Array) -> Array:
    """The Cholesky factor of rowsᵀrows, without squaring its condition number."""
    upper = jnp.linalg.qr(rows, mode="r")
    return upper.T * jnp.where(jnp.diag(upper) < 0, -1, 1)


def weights(potential: Array, beta: Array | float) -> Array:
    """w ∝ exp(−βV), summing to one. Invalid points get none, unless all are invalid."""
    valid = jnp.isfinite(potential)
    excess = jnp.where(valid, potential - jnp.min(potential), 0)
    return jax.nn.softmax(jnp.where(valid | ~jnp.any(valid), -beta * excess, -jnp.inf))


def effective_size(weights: Array) -> Array:
    return 1 / jnp.sum(weights**2)


def adaptive_beta(potential: Array, fraction: float, max_beta: Scale = 1e30) -> Array:
    """The β ≤ max_beta whose weights' effective size is `fraction` of the valid points."""
    wanted = fraction * jnp.sum(jnp.isfinite(potential))

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        too_sharp = effective_size(weights(potential, jnp.exp(middle))) < wanted
        return jnp.where(too_sharp, low, middle), jnp.where(too_sharp, middle, high)

    # In log space, since a failure may be coded as the largest finite potential.
    bounds = jnp.log(jnp.array([jnp.finfo(potential.dtype).tiny, max_beta], potential.dtype))
    return jnp.exp(lax.fori_loop(0, 20, bisect, (bounds[0], bounds[1]))[1])


def weighted_mean(position: Array, weights: Array) -> Array:
    return position[0] + matmul(weights, position - position[0])


def weighted_consensus(position: Array, weights: Array) -> Consensus:
    mean = weighted_mean(position, weights)
    return Consensus(mean, triangular_factor(jnp.sqrt(weights)[:, None] * (position - mean)))


def _relax(position: Array, mean: Array, alpha: Scale, variance: Scale, noise: Array) -> Array:
    return mean + alpha * (position - mean) + jnp.sqrt((1 - alpha**2) * variance) * noise


def consensus_move(
    position: Array, consensus: Consensus, alpha: Scale, variance: Scale, noise: Array
) -> Array:
    """m + α(x − m) + √((1 − α²)·variance) Lξ. The paper's λ is 1/variance."""
    return _relax(position, consensus.mean, alpha, variance, matmul(noise, consensus.factor.T))


def cbs_move(key: Array, position: Array, weights: Array, alpha: float, variance: Scale) -> Array:
    noise = jax.random.normal(key, position.shape)
    return consensus_move(position, weighted_consensus(position, weights), alpha, variance, noise)


def cbo_move(
    key: Array, position: Array, mean: Array, alpha: float, sigma: float, is_isotropic: bool
) -> Array:
    """dX = −(X − m) dt + σD dW over a time −log α, where D is ‖X − m‖ or diag(X − m)."""
    offset = position - mean
    size = jnp.linalg.norm(offset, axis=1, keepdims=True) if is_isotropic else offset
    return _relax(position, mean, alpha, sigma**2 / 2, size * jax.random.normal(key, offset.shape))


def unadjusted_step(
    key: Array, evaluate: Evaluate, particles: Particles, alpha: float, beta: Array
) -> tuple[Particles, StepInfo]:
    """The sampling step of Carrillo, Hoffmann, Stuart and Vaes, where λ = 1/(1 + β).

    A particle whose move would be invalid stays where it is.
    """
    position, potential, *_ = particles
    moved = evaluate(cbs_move(key, position, weights(potential, beta), alpha, 1 + beta))
    valid = jnp.isfinite(moved.potential)
    info = StepInfo(valid.astype(float), jnp.zeros_like(valid), jnp.int32(1), moved.outcome)
    return select(valid, moved, particles), info


class Proposal(NamedTuple):
    """A frozen consensus with Student-t tails."""

    consensus: Consensus
    innovation: Array  # √(1 − α²): one proposes independently of the current point
    degrees_of_freedom: Array  # ν; d + ν must be even
    heavy_log_weight: Array  # above it, the consensus clearly underweights a point


def student_potential(proposal: Proposal, white: Array) -> Array:
    """Minus the log of the Student-t's density at whitened points, up to a constant."""
    freedom = proposal.degrees_of_freedom
    return (white.shape[1] + freedom) / 2 * jnp.log(freedom + jnp.sum(white**2, axis=1))


def log_weights(proposal: Proposal, particles: Particles) -> Array:
    """The log of the posterior's density over the Student-t's, up to a constant."""
    white = proposal.consensus.whiten(particles.position)
    return student_potential(proposal, white) - particles.potential


def _local_move_prob(proposal: Proposal, log_weight: Array) -> Array:
    low, high = _LOCAL_MOVE_PROBS
    return low + (high - low) * jax.nn.sigmoid(2 * (log_weight - proposal.heavy_log_weight))


class Move(NamedTuple):
    position: Array
    log_weight: Array  # of the points that it starts from
    is_local: Array
    uniform: Array  # for the Metropolis test


def propose(key: Array, particles: Particles, proposal: Proposal) -> Move:
    """The consensus move, made reversible for the Student-t distribution."""
    consensus, innovation, freedom, _ = proposal
    dimension = consensus.mean.size
    num_exponentials = (dimension + MAX_DEGREES_OF_FREEDOM) // 2
    noise, uniform = normal_and_uniform(key, particles.position.shape, 2 + num_exponentials)
    # A sum of exponentials is an exact chi-squared draw, and far quicker than a gamma sampler.
    shape = (dimension + freedom) / 2
    used = jnp.arange(num_exponentials) < shape
    chi_squared = -2 * jnp.sum(jnp.where(used, jnp.log(uniform[:, 2:]), 0), axis=1, keepdims=True)

    # A point with a heavy weight would refuse distant proposals for long, so it tries near ones.
    white = consensus.whiten(particles.position)
    log_weight = student_potential(proposal, white) - particles.potential
    local_prob = _local_move_prob(proposal, log_weight)
    local = uniform[:, 1] < local_prob
    innovation *= jnp.where(local, (0.1 + 0.6 * uniform[:, 1] / local_prob), 1)
    alpha = jnp.sqrt(1 - innovation**2)[:, None]
    variance = (freedom + jnp.sum(white**2, axis=1, keepdims=True)) / chi_squared
    position = consensus_move(particles.position, consensus, alpha, variance, noise)
    return Move(position, log_weight, local, uniform[:, 0])


def log_ratio(proposal: Proposal, move: Move, proposed: Particles) -> Array:
    """The log of the Metropolis-Hastings ratio."""
    new_log_weight = log_weights(proposal, proposed)
    forth, back = (_local_move_prob(proposal, w) for w in (move.log_weight, new_log_weight))
    choice_ratio = jnp.where(move.is_local, back / forth, (1 - back) / (1 - forth))
    return new_log_weight - move.log_weight + jnp.log(choice_ratio)


def accept(
    particles: Particles, proposed: Particles, log_ratio: Array, uniform: Array
) -> tuple[Particles, StepInfo]:
    probability = jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))
    info = StepInfo(probability, jnp.zeros(probability.shape, bool), jnp.int32(1), proposed.outcome)
    return select(uniform < probability, proposed, particles), info


def adjusted_step(
    key: Array, evaluate: Evaluate, particles: Particles, proposal: Proposal
) -> tuple[Particles, StepInfo]:
    """The consensus move as a Metropolis proposal."""
    move = propose(key, particles, proposal)
    proposed = evaluate(move.position)
    return accept(particles, proposed, log_ratio(proposal, move, proposed), move.uniform)
