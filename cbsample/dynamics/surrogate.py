"""A cheap estimate of the potential, and delayed acceptance (Christen and Fox) on top of it.

Several consensus steps on the estimate make one proposal. A Metropolis test on the true potential
then corrects for the estimate, so a poor one costs time and never accuracy.
"""

from functools import reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbsample.dynamics import consensus
from cbsample.dynamics.consensus import Consensus, Proposal
from cbsample.dynamics.metric import matmul
from cbsample.particles import Evaluate, Inspect, Particles, StepInfo, select

_MAX_CUBIC_DIMENSION = 12
_PLAIN_STEP_PROBS = 0.15, 0.4  # the lower one bounds how fast a chain can come back from a tail
_LARGE_ERROR = 3.0


def _monomials(points: Array, degree: int) -> Array:
    factors = np.array([*combinations_with_replacement(range(points.shape[1]), degree)]).T
    return reduce(jnp.multiply, (points[:, columns] for columns in factors))


def quadratic_features(white: Array) -> Array:
    return jnp.column_stack([jnp.ones(len(white)), white, _monomials(white, 2)])


def cubic_features(white: Array) -> Array:
    """They level off far out, where a cubic would overwhelm the quadratic. Their norm is near 1."""
    dimension = white.shape[1]
    radius = jnp.sum(white**2, axis=1, keepdims=True) / dimension
    damped = white * lax.rsqrt(1 + radius / 4)
    if dimension <= _MAX_CUBIC_DIMENSION:
        terms = _monomials(damped, 3)
    else:
        terms = jnp.hstack([damped**3, damped * radius / (1 + radius / 4)])
    return terms / terms.shape[1] ** 0.5


class Surrogate(NamedTuple):
    """The prior, plus a polynomial in the natural or the unconstrained coordinates."""

    frame: Proposal
    is_natural: Array
    basis: Consensus  # whitens those coordinates
    quadratic: Array
    cubic: Array
    bounds: Array  # on the log weight against `frame`, so that no false peak or wall is steep
    is_fitted: Array

    def estimate(self, inspect: Inspect, position: Array) -> Array:
        prior, natural = inspect(position)
        white = self.basis.whiten(jnp.where(self.is_natural, natural, position))
        fitted = matmul(quadratic_features(white), self.quadratic)
        fitted += prior + matmul(cubic_features(white), self.cubic)
        student = consensus.student_potential(self.frame, self.frame.consensus.whiten(position))
        bounded = jnp.clip(fitted, student - self.bounds[1], student - self.bounds[0])
        return jnp.where(jnp.isfinite(prior) & ~jnp.isnan(bounded), bounded, jnp.inf)


class Rates(NamedTuple):
    """Mean acceptance probabilities."""

    inner: Array  # of the steps on the surrogate
    outer: Array  # of the points that they led to


def _plain_step_prob(surrogate: Surrogate, excess: Array) -> Array:
    """A point that the surrogate underrates would refuse its proposals for long."""
    low, high = _PLAIN_STEP_PROBS
    prob = low + (high - low) * jax.nn.sigmoid(2 * (excess - _LARGE_ERROR))
    return jnp.where(surrogate.is_fitted, prob, 1)


def _with_heavier_tails(proposal: Proposal) -> Proposal:
    """The way back from a tail that warm-up never saw, and that the surrogate knows nothing of."""
    dimension = proposal.consensus.mean.size
    # In many dimensions, very heavy tails would only be refused.
    freedom = jnp.minimum(proposal.degrees_of_freedom, dimension)
    heavy = proposal._replace(degrees_of_freedom=freedom)
    typical = jnp.ones((1, dimension))
    old, new = (consensus.student_potential(p, typical)[0] for p in (proposal, heavy))
    return heavy._replace(heavy_log_weight=proposal.heavy_log_weight + new - old)


def delayed_step(
    key: Array,
    evaluate: Evaluate,
    inspect: Inspect,
    particles: Particles,
    proposal: Proposal,
    surrogate: Surrogate,
    num_inner: Array,
) -> tuple[Particles, Particles, StepInfo, Rates]:
    """Also gives the points that were proposed. Some particles take a plain step instead."""

    def guess(position: Array) -> Particles:
        return Particles(position, surrogate.estimate(inspect, position))

    def inner_step(index: Array, carry: tuple[Particles, Array]) -> tuple[Particles, Array]:
        step_key = jax.random.fold_in(inner_key, index)
        moved, info = consensus.adjusted_step(step_key, guess, carry[0], proposal)
        return moved, carry[1] + jnp.mean(info.accept_prob) / num_inner

    inner_key, plain_key, choice_key = jax.random.split(key, 3)
    start = guess(particles.position)
    end, inner_rate = lax.fori_loop(0, num_inner, inner_step, (start, jnp.zeros(())))
    fallback = select(surrogate.is_fitted, _with_heavier_tails(proposal), proposal)
    plain_move = consensus.propose(plain_key, particles, fallback)

    excess = start.potential - particles.potential
    plain_prob = _plain_step_prob(surrogate, excess)
    plain = jax.random.uniform(choice_key, plain_prob.shape) < plain_prob
    position = select(plain, plain_move.position, end.position)
    stays = jnp.all(position == particles.position, axis=1)
    proposed = evaluate(jnp.where(stays[:, None], jnp.nan, position))

    new_excess = guess(position).potential - proposed.potential
    back_prob = _plain_step_prob(surrogate, new_excess)
    log_ratio = jnp.where(
        plain,
        consensus.log_ratio(fallback, plain_move, proposed) + jnp.log(back_prob / plain_prob),
        new_excess - excess + jnp.log((1 - back_prob) / (1 - plain_prob)),
    )
    moved, info = consensus.accept(particles, proposed, log_ratio, plain_move.uniform)
    tested = ~(plain | stays)
    outer_rate = jnp.sum(info.accept_prob * tested) / jnp.maximum(jnp.sum(tested), 1)
    return moved, proposed, info, Rates(inner_rate, outer_rate)
