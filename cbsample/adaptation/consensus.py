"""Warm-up for the consensus steps: the search, and then a phase that settles.

For the adjusted step, each window of Metropolis steps refits the consensus and its tails. The
consensus is frozen within a window, since one that included the moving particles would bias them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import search, window
from cbsample.dynamics import consensus as dynamics
from cbsample.dynamics.consensus import Consensus, Proposal
from cbsample.dynamics.metric import matmul
from cbsample.particles import Evaluate, Particles, StepInfo, replace_strays, select, when

_FIRST_WINDOW, _LATE_WINDOW, _LONGEST_WINDOW = 6, 20, 200
_MAX_RESUMES = 2
_TARGET_ACCEPT_PROB = 0.25
_HEAVY_LOG_WEIGHT = 2.0  # above the median


class Moments(NamedTuple):
    """Sums over a window, in the coordinates that its consensus whitens."""

    first: Array
    second: Array
    fourth: Array  # of the distance from the mean


class ProposalFit(NamedTuple):
    proposal: Proposal
    settled: Array
    adrift: Array  # the consensus was still growing or moving in a late window
    moments: Moments
    window: window.Window


class ConsensusWarmup(NamedTuple):
    search: search.Search
    settling: Any  # a ProposalFit, or a BurnIn for the unadjusted step
    num_resumes: Array

    @property
    def settled(self) -> Array:
        return self.settling.settled


def init(
    particles: Particles, start_settling: Callable[[Particles, Consensus], Any]
) -> ConsensusWarmup:
    start = search.init(particles)
    return ConsensusWarmup(
        start, start_settling(particles, Consensus(start.now.mean, start.factor)), jnp.int32(0)
    )


def init_white(particles: Particles) -> ConsensusWarmup:
    found = search.arrived_at_standard_normal(particles.position.shape[1])
    fit = start_fit(particles, Consensus(found.now.mean, found.factor))
    return ConsensusWarmup(found, fit, jnp.int32(0))


def step(
    key: Array,
    evaluate: Evaluate,
    particles: Particles,
    state: ConsensusWarmup,
    start_settling: Callable[[Particles, Consensus], Any],
    settle: Callable[[Particles, Any], tuple[Particles, Any, StepInfo]],
) -> tuple[Particles, ConsensusWarmup, StepInfo]:
    def search_step(carry: tuple) -> tuple:
        particles, found, drawn = search.step(key, evaluate, carry[0], state.search)
        # Ready at every step, because warm-up may be cut short at any.
        settling = start_settling(particles, found.consensus)
        info = carry[2]._replace(cost=jnp.int32(1), outcome=drawn.outcome)
        return particles, state._replace(search=found, settling=settling), info

    def settle_step(carry: tuple) -> tuple:
        particles, settling, info = settle(carry[0], carry[1].settling)
        return particles, carry[1]._replace(settling=settling), info

    carry = particles, state, StepInfo.idle(particles)
    arrived = state.search.arrived
    return when(arrived, settle_step, when(~arrived, search_step, carry))


def resume_search_if_adrift(state: ConsensusWarmup) -> ConsensusWarmup:
    """Metropolis steps widen a consensus slowly, so a search that ended too soon goes on."""
    again = state.settling.adrift & state.search.arrived & (state.num_resumes < _MAX_RESUMES)
    resumed = search.resume(state.search, state.settling.proposal.consensus)
    return state._replace(
        search=select(again, resumed, state.search), num_resumes=state.num_resumes + again
    )


def _no_moments(dimension: int) -> Moments:
    return Moments(jnp.zeros(dimension), jnp.zeros((dimension, dimension)), jnp.zeros(()))


def _even_freedom(freedom: Array, dimension: int) -> Array:
    return 2 * jnp.floor((freedom + dimension) / 2) - dimension


def start_fit(particles: Particles, consensus: Consensus) -> ProposalFit:
    dimension, one = consensus.mean.size, jnp.ones(())
    proposal = Proposal(consensus, one, _even_freedom(8 * one, dimension), jnp.inf * one)
    opened = window.open_window(particles, _FIRST_WINDOW)
    return ProposalFit(proposal, jnp.array(False), jnp.array(False), _no_moments(dimension), opened)


def fit_step(
    key: Array, evaluate: Evaluate, particles: Particles, fit: ProposalFit
) -> tuple[Particles, ProposalFit, StepInfo]:
    moved, info = dynamics.adjusted_step(key, evaluate, particles, fit.proposal)
    return *learn(fit, moved, jnp.mean(info.accept_prob)), info


def learn(
    fit: ProposalFit, moved: Particles, accept_rate: Array, leniency: Array | float = 1.0
) -> tuple[Particles, ProposalFit]:
    """Take in one Metropolis step. `leniency` multiplies the error that a consensus may keep."""
    white = fit.proposal.consensus.whiten(moved.position)
    change = jnp.exp(2 * (accept_rate - _TARGET_ACCEPT_PROB))
    innovation = jnp.clip(fit.proposal.innovation * change, 1e-3, 1)
    fit = fit._replace(
        proposal=fit.proposal._replace(innovation=innovation),
        moments=Moments(
            fit.moments.first + white.sum(axis=0),
            fit.moments.second + matmul(white.T, white),
            fit.moments.fourth + jnp.sum(jnp.sum(white**2, axis=1) ** 2),
        ),
        window=window.record(fit.window, moved),
    )
    return when(fit.window.is_full, lambda both: _close_window(*both, leniency), (moved, fit))


def _refit(old: Proposal, moments: Moments, noise: Array) -> tuple[Proposal, Array, Array]:
    """The proposal that fits the moments, and the squared sizes of the change and of its error."""
    mean, second, fourth = moments
    dimension = mean.size
    identity = jnp.eye(dimension)
    excess = second - jnp.outer(mean, mean) - identity
    change = jnp.sum(excess**2)
    # Follow less of the change, the more of it noise would explain.
    trust = jnp.clip(1 - 0.5 * noise / change, 0.3, 0.98)
    if dimension > search.FEW_DIMENSIONS:  # so many terms say well how much is noise
        trust = jnp.clip(1 - noise / change, 0.02, 0.98)
    factor = matmul(old.consensus.factor, jnp.linalg.cholesky(identity + trust * excess))
    # A Student-t's kurtosis is (ν − 2)/(ν − 4) of a Gaussian's. The cap keeps some tail in reserve.
    kurtosis = fourth / (jnp.trace(second) ** 2 + 2 * jnp.sum(second**2))
    cap = min(dynamics.MAX_DEGREES_OF_FREEDOM, 8 + dimension)
    freedom = jnp.clip(4 + 2 / jnp.maximum(kurtosis - 1, 1e-3), 5, cap)
    new = old._replace(
        consensus=Consensus(old.consensus.colour(mean), factor),
        degrees_of_freedom=_even_freedom(freedom, dimension),
    )
    error = noise
    if dimension > search.FEW_DIMENSIONS:  # the search is then precise, so the old fit counts too
        error = jnp.minimum(trust**2 * noise + (1 - trust) ** 2 * jnp.abs(change - noise), noise)
    return select(jnp.all(jnp.isfinite(factor)), new, old), change + 2 * jnp.sum(mean**2), error


def _close_window(
    particles: Particles, fit: ProposalFit, leniency: Array | float
) -> tuple[Particles, ProposalFit]:
    num_particles, dimension = particles.position.shape
    summary = window.summarize(fit.window)
    # The expected squared error of the whitened covariance, from its effective sample size.
    noise = dimension * (dimension + 1) * jnp.mean(summary.memory) / num_particles
    means = Moments(*(total / (num_particles * fit.window.steps) for total in fit.moments))
    proposal, change, error = _refit(fit.proposal, means, noise)
    heavy = jnp.median(dynamics.log_weights(proposal, particles)) + _HEAVY_LOG_WEIGHT

    stray = window.find_strays(fit.window, particles)
    particles = replace_strays(particles, stray)
    # The error shows up as rejections, so it is worth pooling until it is small, if that is cheap.
    at_longest = fit.window.length == _LONGEST_WINDOW
    precise = (error < leniency * (0.12 + dimension / 100)) | at_longest
    if dimension > search.FEW_DIMENSIONS:  # a better fit would cost more than it saves
        precise |= fit.proposal.innovation == 1
    settled = window.has_settled(fit.window, summary) & ~jnp.any(stray) & precise
    settled &= (change < 0.3 + 6 * noise) | at_longest
    length = window.next_length(fit.window, _LONGEST_WINDOW)
    return particles, ProposalFit(
        proposal._replace(heavy_log_weight=heavy),
        settled,
        (fit.window.length >= _LATE_WINDOW) & (change > 1.5 + 10 * noise),
        _no_moments(dimension),
        window.open_window(particles, length, summary),
    )
