"""Exact consensus-based sampling for a simulator: arithmetic is spent in order to save calls."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import consensus as adaptation
from cbsample.adaptation import regression, rehearsal, search
from cbsample.dynamics.surrogate import Rates, Surrogate, delayed_step
from cbsample.methods.base import Step
from cbsample.methods.consensus import AdjustedConsensus
from cbsample.particles import Particles, StepInfo, when
from cbsample.targets.simulated import SimulatedTarget

MAX_DIMENSION = 40  # a fit takes O(d⁶) arithmetic
_FEWEST_ARCHIVED = 1024
_INNER_STEPS = 6, 20
_LOW_OUTER_RATE, _GOOD_OUTER_RATE = 0.35, 0.6
_LENIENCY = 4.0


class SurrogateState(NamedTuple):
    tuning: adaptation.ConsensusWarmup
    archive: regression.Archive
    forecast: rehearsal.Forecast
    surrogate: Surrogate
    num_inner: Array  # steps on the surrogate for each call

    @property
    def settled(self) -> Array:
        return self.tuning.settled


Progress = tuple[Particles, SurrogateState, StepInfo]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SurrogateConsensus(AdjustedConsensus):
    def default_num_particles(self, dimension: int) -> int:
        # A multiple of the usual counts of workers.
        return 16 if dimension < 4 else 16 * max(2, dimension // 4)

    def log_volume(self, warmup: SurrogateState) -> Array:
        return super().log_volume(warmup.tuning)

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        return super().step_size(particles, warmup.tuning, iteration)

    def scouting_budget(self, dimension: int) -> int:
        return 350 + 50 * dimension

    def autocorrelation_time(self, warmup: SurrogateState) -> Array:
        return super().autocorrelation_time(warmup.tuning)

    def draw_cost(self, warmup: SurrogateState) -> Array:
        return AdjustedConsensus().draw_cost(warmup.tuning)

    def tolerable_cost(self, dimension: int) -> float:
        return 3 + dimension / 4

    def init(self, target: Any, particles: Particles) -> tuple[Particles, SurrogateState]:
        tuning = adaptation.init(particles, adaptation.start_fit)
        frame, terms = tuning.settling.proposal, regression.num_quadratic_terms(target.layout.size)
        return particles, SurrogateState(
            tuning,
            regression.Archive.of(particles, max(_FEWEST_ARCHIVED, 4 * terms)),
            rehearsal.no_forecast(frame.consensus),
            regression.no_surrogate(frame),
            jnp.array(float(_INNER_STEPS[0])),
        )

    def warmup_step(
        self,
        key: Array,
        target: Any,
        particles: Particles,
        warmup: SurrogateState,
        iteration: Array,
    ) -> Step:
        progress = particles, warmup, StepInfo.idle(particles)
        arrived = warmup.tuning.search.arrived
        progress = when(~arrived, lambda p: _search(key, target, *p[:2]), progress)
        moved, state, info = when(arrived, lambda p: _settle(key, target, *p[:2]), progress)

        def refit(_: Surrogate) -> Surrogate:
            frame = state.tuning.settling.proposal
            return regression.fit_surrogate(state.archive, target.known, moved, frame)

        due = state.tuning.search.arrived & (state.tuning.settling.window.steps == 0)
        surrogate = when(due, refit, state.surrogate)
        tuning = adaptation.resume_search_if_adrift(state.tuning)
        return moved, state._replace(tuning=tuning, surrogate=surrogate), info

    def step(
        self,
        key: Array,
        target: Any,
        particles: Particles,
        warmup: SurrogateState,
        iteration: Array,
    ) -> Step:
        moved, _, info, _ = _move(key, target, particles, warmup)
        return moved, warmup, info


def _move(
    key: Array, target: SimulatedTarget, particles: Particles, state: SurrogateState
) -> tuple[Particles, Particles, StepInfo, Rates]:
    proposal, num_inner = state.tuning.settling.proposal, jnp.round(state.num_inner).astype(int)
    return delayed_step(
        key, target.evaluate, target.known, particles, proposal, state.surrogate, num_inner
    )


def _search(
    key: Array, target: SimulatedTarget, particles: Particles, state: SurrogateState
) -> Progress:
    paid_key, free_key = jax.random.split(key)
    particles, found, drawn = search.step(paid_key, target.evaluate, particles, state.tuning.search)
    archive = state.archive.add(drawn)
    forecast = rehearsal.update(state.forecast, archive, drawn, found.consensus)
    found = rehearsal.rehearse(free_key, target.known, particles, found, forecast)
    settling = adaptation.start_fit(particles, found.consensus)
    state = state._replace(
        tuning=state.tuning._replace(search=found, settling=settling),
        archive=archive,
        forecast=forecast,
        surrogate=state.surrogate._replace(is_fitted=jnp.array(False)),
    )
    return (
        particles,
        state,
        StepInfo.idle(particles)._replace(cost=jnp.int32(1), outcome=drawn.outcome),
    )


def _settle(
    key: Array, target: SimulatedTarget, particles: Particles, state: SurrogateState
) -> Progress:
    moved, proposed, info, rates = _move(key, target, particles, state)
    fit, surrogate = state.tuning.settling, state.surrogate

    # Enough inner steps to leave the heaviest point, unless the surrogate is right only nearby.
    heaviest = jnp.exp(surrogate.bounds[1] - surrogate.bounds[0] + regression.LOWEST_LOG_WEIGHT)
    enough = jnp.clip(heaviest / fit.proposal.innovation**2, *_INNER_STEPS)
    num_inner = jnp.clip(state.num_inner * jnp.exp(2 * (rates.outer - _LOW_OUTER_RATE)), 1, enough)
    rate = rates.inner * jnp.minimum(rates.outer / _LOW_OUTER_RATE, 1)
    rate = jnp.where(surrogate.is_fitted, rate, jnp.mean(info.accept_prob))
    # Rejections on a good surrogate cost no calls, so a rough consensus will do.
    leniency = jnp.where(rates.outer > _GOOD_OUTER_RATE, _LENIENCY, 1.0)
    moved, fit = adaptation.learn(fit, moved, rate, leniency)
    expected = surrogate.estimate(target.known, proposed.position)
    state = state._replace(
        tuning=state.tuning._replace(settling=fit),
        archive=state.archive.add(proposed, jnp.where(surrogate.is_fitted, expected, jnp.inf)),
        num_inner=num_inner,
    )
    return moved, state, info
