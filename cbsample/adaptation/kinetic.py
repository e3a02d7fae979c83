"""Warm-up for the kinetic step.

*Search*: each particle descends with its own step size, since curvature differs by orders of
magnitude between starts. *Settle*: those left behind are replaced, and one step size is shared.
Both refit the metric at the end of each window.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import metric_fit, window
from cbsample.adaptation.metric_fit import Pairs
from cbsample.dynamics import langevin
from cbsample.dynamics.langevin import KineticTuning, Trajectory
from cbsample.particles import Evaluate, Particles, StepInfo, replace_strays, select, when

_SEARCH_WINDOW = 3
_SEARCH_LEAPFROG_STEPS = 2.9
_FIRST_WINDOW, _LONGEST_WINDOW = 4, 64
_TARGET_REJECTION = 0.09  # low, since rejections gather in the tails
_TARGET_BLOCKED = 0.4
_FAILURE_PENALTY = 8.0
_PATIENCE = 4
_TURN = 1.5  # radians of the slowest oscillation per trajectory; noise overstates its period


class KineticWarmup(NamedTuple):
    tuning: KineticTuning
    searching: Array
    settled: Array
    step_scales: Array  # each particle's step size, over the shared one
    period: Array  # of the slowest coordinate, over 2π
    reach: Array  # the share of the wanted duration that forbidden regions allow
    blocked: Array  # the recent share of trajectories that met one
    stalled: Array  # search windows since the best potential last fell
    leaders: Array  # low quantiles of the potential, when the window opened
    pairs: Pairs
    window: window.Window


def _leaders(particles: Particles) -> Array:
    return jnp.quantile(particles.potential, jnp.array([0.0, 0.25, 0.5]), method="lower")


def init(particles: Particles) -> KineticWarmup:
    num_particles, dimension = particles.position.shape
    steps = 0.5 / jnp.sqrt(1 + jnp.max(jnp.abs(particles.gradient), axis=1))
    step_size, one = jnp.median(steps), jnp.ones(())
    return KineticWarmup(
        tuning=KineticTuning(metric_fit.identity_metric(dimension), step_size, step_size),
        searching=jnp.array(True),
        settled=jnp.array(False),
        step_scales=steps / step_size,
        period=one,
        reach=one,
        blocked=0 * one,
        stalled=jnp.int32(0),
        leaders=_leaders(particles),
        pairs=metric_fit.no_pairs(num_particles, dimension),
        window=window.open_window(particles, _SEARCH_WINDOW),
    )


def step(
    key: Array, evaluate: Evaluate, particles: Particles, state: KineticWarmup
) -> tuple[Particles, KineticWarmup, StepInfo]:
    plan = langevin.draw_plan(key, state.tuning, particles.position.shape)
    step_sizes = plan.step_sizes * state.step_scales
    path = langevin.integrate(
        evaluate,
        state.tuning.metric,
        particles,
        plan.velocity,
        step_sizes,
        plan.num_steps,
        is_whitened=~state.searching,
    )
    # Far from the posterior, a long fall is worth having even if it was integrated roughly.
    fall = jnp.maximum(
        particles.potential - path.end.potential - window.typical_gap(particles.position.shape[1]),
        0,
    )
    path = path._replace(energy_error=path.energy_error - 0.5 * fall)
    moved, info = langevin.metropolis_test(particles, path, plan)

    pairs = _weighted_pairs(particles, path, info, state)
    state = _adapt_steps(state, path, info)._replace(
        pairs=metric_fit.record_pairs(state.pairs, state.window.steps, pairs),
        window=window.record(state.window, moved),
    )
    moved, state = when(state.window.is_full, lambda both: _close_window(*both), (moved, state))
    step_size = state.tuning.step_size
    duration = jnp.where(
        state.searching, _SEARCH_LEAPFROG_STEPS * step_size, _TURN * state.period * state.reach
    )
    tuning = state.tuning._replace(
        duration=duration, step_size=jnp.minimum(step_size, 2 * duration)
    )
    return moved, state._replace(tuning=tuning), info


def _weighted_pairs(
    start: Particles, path: Trajectory, info: StepInfo, state: KineticWarmup
) -> Pairs:
    """Pairs in units of each particle's own step, with no one particle allowed to dominate."""
    scales = state.step_scales[:, None]
    moves = (path.end.position - start.position) / scales
    changes = (path.end.gradient - start.gradient) * scales
    usable = info.accept_prob > 1e-3
    size = jnp.linalg.norm(state.tuning.metric.whiten_gradient(changes), axis=1)
    size = jnp.where(usable, jnp.sqrt(size**2 + jnp.sum(path.velocity**2, axis=1)), jnp.inf)
    typical = 2 * math.sqrt(moves.shape[1]) + 3
    weight = (jnp.sqrt(info.accept_prob) * jnp.minimum(1, typical / size))[:, None]
    return Pairs(*(jnp.where(weight > 0, weight * rows, 0) for rows in (moves, changes)))


def _adapt_steps(state: KineticWarmup, path: Trajectory, info: StepInfo) -> KineticWarmup:
    own_change = jnp.exp(2 * (info.accept_prob - 0.7))
    # While settling, a particle only departs from the shared step to get out of trouble.
    relief = jnp.minimum(state.step_scales * jnp.where(info.accept_prob < 0.01, 0.6, 2), 1)
    scales = jnp.where(state.searching, state.step_scales * own_change, relief)

    # A forbidden region calls for shorter trajectories; smaller steps would not avoid it.
    rejected = jnp.mean(1 - langevin.accept_prob(path.energy_error))
    # After warm-up, one failed trajectory costs a whole batch of chains a retry.
    rejected += _FAILURE_PENALTY * jnp.mean(path.energy_error > langevin.FAILED_ENERGY_ERROR)
    # Rejections grow as the step squared, which says how far too small a small step is.
    slack = jnp.log(_TARGET_REJECTION / (4 * rejected + 1e-3)) / 2
    gain = jnp.where(state.searching, 0, 1.5 / jnp.sqrt(1.0 + state.window.steps))
    change = jnp.maximum(_TARGET_REJECTION - rejected, -0.6) + jnp.clip(slack, 0, 1)
    blocked = jnp.mean(path.blocked)
    return state._replace(
        tuning=state.tuning._replace(step_size=state.tuning.step_size * jnp.exp(gain * change)),
        step_scales=scales,
        reach=jnp.clip(state.reach * jnp.exp(gain * (_TARGET_BLOCKED - blocked)), 0.01, 1),
        blocked=(state.blocked + blocked) / 2,
    )


def _refit(state: KineticWarmup, summary: window.Summary) -> KineticTuning:
    old = state.tuning
    metric = metric_fit.refit(old.metric, state.pairs)
    # Gradients cannot see walls, so between walls the ensemble's width bounds the metric.
    fit = jnp.minimum(1, 1.5 * jnp.sqrt(summary.variance[:-1] / metric.variances()))
    metric = metric.rescaled(jnp.where(state.blocked > _TARGET_BLOCKED / 2, fit, 1))
    # Keep the step the same fraction of the fastest oscillation.
    before, after = (metric_fit.frequency(each, state.pairs) for each in (old.metric, metric))
    ratio = jnp.where(jnp.isfinite(jnp.log(before / after)), before / after, 1)
    usable = jnp.all(jnp.isfinite(jnp.log(metric.variances())))
    return select(usable, old._replace(metric=metric, step_size=old.step_size * ratio), old)


def _close_window(particles: Particles, state: KineticWarmup) -> tuple[Particles, KineticWarmup]:
    dimension = particles.position.shape[1]
    summary = window.summarize(state.window)
    tuning = _refit(state, summary)

    leaders = _leaders(particles)
    resting = state.leaders - leaders < 1 + math.sqrt(dimension)
    stalled = jnp.where(resting[0], state.stalled + 1, 0)
    arrived = state.searching & (jnp.all(resting) | (stalled >= _PATIENCE))
    lag = particles.potential - leaders[0] - window.typical_gap(dimension) - dimension / 2
    left_behind = arrived & window.without_mass(particles, lag)
    stray = jnp.where(state.searching, left_behind, window.find_strays(state.window, particles))
    particles, scales = replace_strays((particles, state.step_scales), stray)
    # The metric takes its overall scale from the better half of the particles.
    ahead = particles.potential <= jnp.median(particles.potential)
    typical_scale = jnp.where(state.searching, jnp.exp(jnp.mean(jnp.log(scales), where=ahead)), 1)
    metric = tuning.metric.rescaled(jnp.full(dimension, typical_scale))

    period = jnp.sqrt(jnp.max(summary.variance[:-1] / metric.variances()))
    period = jnp.where(
        state.searching | jnp.any(stray), 1, jnp.fmin(jnp.maximum(period, 0.5), 2 * state.period)
    )
    settled = (
        ~state.searching
        & ~jnp.any(stray)
        & window.has_settled(state.window, summary)
        & (metric_fit.change(state.tuning.metric, metric) < 0.5)
    )
    # Own step sizes end with warm-up, so a particle that needs one would be stuck.
    particles = replace_strays(particles, settled & (scales < 0.5))
    length = jnp.where(arrived, _FIRST_WINDOW, window.next_length(state.window, _LONGEST_WINDOW))
    searching = state.searching & ~arrived
    return particles, KineticWarmup(
        tuning=tuning._replace(metric=metric),
        searching=searching,
        settled=settled,
        step_scales=jnp.where(arrived, 1, scales / typical_scale),
        period=period,
        reach=state.reach,
        blocked=state.blocked,
        stalled=stalled,
        leaders=leaders,
        pairs=jax.tree.map(jnp.zeros_like, state.pairs),
        window=window.open_window(particles, jnp.where(searching, _SEARCH_WINDOW, length), summary),
    )
