"""A functional, minimised by unadjusted kinetic steps that choose their own size and friction."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import metric_fit, plateau, stiffness
from cbsample.dynamics import underdamped
from cbsample.dynamics.estimators import Anchor, Estimator
from cbsample.dynamics.metric import Metric
from cbsample.functionals.objective import Objective
from cbsample.methods.base import Method, Step
from cbsample.particles import Particles, StepInfo, select, when

NUM_PARTICLES = 256
PATIENCE = 50_000
_RADIANS_PER_STEP = 0.8  # of the fastest oscillation; 2 is unstable
_RAMP_STEPS = 16  # while the estimate of that oscillation is still poor
_PROBE_EVERY = 8
_DAMPING_PER_STEP = 0.01, 0.5
_NOISY_DAMPING = 0.05  # at least; less would let batch noise build up
_TOLERATED_HEAT = 1.15
_TOLERATED_EXCESS = 0.02  # of the objective, from batch noise
_SMALLEST_SHRINK = 1e-3
_MAX_FAILURES = 50


class MeanFieldState(NamedTuple):
    settled: Array
    motion: underdamped.Motion
    anchor: Anchor
    metric: Metric
    age: Array  # of the metric, in steps
    move: Array  # the latest, whitened
    stiffness: stiffness.Stiffness
    shrink: Array  # of the step, so that batch noise does not heat the ensemble
    failures: Array  # invalid steps in a row
    plateau: plateau.Plateau
    heat: Array  # the window's sum of kinetic temperatures
    hottest: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MeanFieldLangevin(Method):
    temperature: float
    estimator: Estimator

    interacting = True
    is_exact = False

    def default_num_particles(self, dimension: int) -> int:
        return NUM_PARTICLES

    def patience(self, dimension: int) -> int:
        return PATIENCE * (4 if self.estimator.is_noisy else 1)

    def default_budget(self, num_particles: int) -> int:
        return num_particles * 24 * PATIENCE

    def max_cost(self, warmup: MeanFieldState, tuning: bool) -> Array:
        return jnp.int32(self.estimator.cost + 1)

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        return self._tuning(particles, warmup).step_size

    def has_diverged(self, info: StepInfo, warmup: MeanFieldState) -> Array:
        return warmup.failures > _MAX_FAILURES

    def anchor(self, warmup: MeanFieldState) -> Particles | None:
        return warmup.anchor.particles if self.estimator.is_noisy else None

    def forget(self, warmup: MeanFieldState, changed: Array) -> MeanFieldState:
        return warmup._replace(anchor=warmup.anchor.expired())

    def init(self, target: Objective, particles: Particles) -> tuple[Particles, MeanFieldState]:
        return particles, MeanFieldState(
            settled=jnp.array(False),
            motion=underdamped.at_rest(particles),
            anchor=Anchor.at(particles),
            metric=metric_fit.identity_metric(target.layout.size).rescaled(target.scale),
            age=jnp.int32(0),
            move=jnp.zeros_like(particles.position),
            stiffness=stiffness.guess(0.0, particles),
            shrink=jnp.ones(()),
            failures=jnp.int32(0),
            plateau=plateau.init(particles, self.estimator.is_noisy),
            heat=jnp.zeros(()),
            hottest=jnp.zeros(()),
        )

    def _tuning(self, particles: Particles, state: MeanFieldState) -> underdamped.UnderdampedTuning:
        position = state.metric.whitener()(particles.position)
        # Where there is no curvature, a step must still be short beside the ensemble's extent.
        extent = jnp.mean(position**2) + jnp.finfo(position.dtype).tiny
        force = jnp.sqrt(jnp.mean(state.metric.whiten_gradient(particles.gradient) ** 2))
        floor = 2 * jnp.sqrt(force / jnp.sqrt(extent) + self.temperature / extent)
        frequency = jnp.maximum(state.stiffness.frequency, floor)
        step_size = jnp.where(frequency > 0, _RADIANS_PER_STEP / frequency, 1)
        # The rate at which particles cross the ensemble: fast while it falls, slow once it is cold.
        crossing = jnp.sqrt(jnp.mean(state.motion.velocity**2) / jnp.max(position.var(axis=0)))
        damping = jnp.clip(jnp.nan_to_num(2 * crossing * step_size), *_DAMPING_PER_STEP)
        damping = jnp.maximum(damping, _NOISY_DAMPING * self.estimator.is_noisy)
        step_size *= state.shrink * 0.5**state.failures
        ramp = jnp.minimum(state.age / _RAMP_STEPS, 1) ** 2
        return underdamped.UnderdampedTuning(
            state.metric, ramp * step_size, damping / step_size, self.temperature
        )

    def step(
        self,
        key: Array,
        target: Objective,
        particles: Particles,
        warmup: MeanFieldState,
        iteration: Array,
    ) -> Step:
        """Nothing here is exact, so the step size goes on adapting after warm-up."""
        batch_key, key = jax.random.split(key)
        particles, anchor = self.estimator.renew(target, particles, warmup.anchor)
        evaluate = self.estimator.on_new_batch(batch_key, target, anchor)
        tuning = self._tuning(particles, warmup)
        moved, motion, valid = underdamped.step(key, evaluate, particles, warmup.motion, tuning)

        move = tuning.step_size * motion.heading
        probing = valid[0] & ((warmup.age < 4 * _RAMP_STEPS) | (iteration % _PROBE_EVERY == 0))
        probed = when(
            probing,
            lambda state: stiffness.probe(state, evaluate, moved, tuning.metric, move),
            warmup.stiffness,
        )
        state = warmup._replace(
            motion=motion,
            anchor=anchor,
            age=warmup.age + 1,
            move=move,
            stiffness=probed,
            failures=jnp.where(valid[0], jnp.maximum(warmup.failures - 1, 0), warmup.failures + 1),
        )
        cost = self.estimator.cost + jnp.int32(probing)
        return moved, state, StepInfo(valid.astype(float), ~valid, cost)

    def warmup_step(
        self,
        key: Array,
        target: Objective,
        particles: Particles,
        warmup: MeanFieldState,
        iteration: Array,
    ) -> Step:
        moved, state, info = self.step(key, target, particles, warmup, iteration)
        state = state._replace(
            plateau=plateau.record(state.plateau, moved),
            heat=state.heat + jnp.mean(state.motion.velocity**2),
        )

        def close(state: MeanFieldState) -> MeanFieldState:
            return self._rebalance(
                jax.random.fold_in(key, 2), target, moved, self._close(moved, state)
            )

        return moved, when(state.plateau.is_full, close, state), info

    def _rebalance(
        self, key: Array, target: Objective, particles: Particles, state: MeanFieldState
    ) -> MeanFieldState:
        """A direction far softer than the stiffest would hardly move, and so would look level."""
        batch_key, key = jax.random.split(key)
        evaluate = self.estimator.on_new_batch(batch_key, target, state.anchor)
        metric, is_new = stiffness.rebalance(
            key, evaluate, particles, state.metric, state.move, self.temperature
        )
        restarted = state._replace(
            settled=jnp.array(False),
            metric=metric,
            age=jnp.int32(0),
            stiffness=state.stiffness._replace(frequency=jnp.zeros(())),
        )
        return select(is_new, restarted, state)

    def _close(self, particles: Particles, state: MeanFieldState) -> MeanFieldState:
        heat = state.heat / state.plateau.steps
        hottest = jnp.maximum(state.hottest, heat)
        cool = heat <= _TOLERATED_HEAT * self.temperature + 1e-8 * hottest
        following, verdict = plateau.close(state.plateau, particles, self.temperature)
        shrink, done = state.shrink, verdict.is_level & cool
        if self.estimator.is_noisy:
            # Batch noise heats as the step squared, and each coordinate takes half of that heat.
            excess = (heat - self.temperature) * particles.position.shape[1] / 2
            harmless = cool | (shrink < _SMALLEST_SHRINK)
            if self.estimator.kind == "sgd":  # unlike SVRG's, its noise stays as the steps shorten
                harmless |= excess <= _TOLERATED_EXCESS * jnp.abs(verdict.objective)
            shrink, length = select(
                ~harmless & ~verdict.has_fallen,
                (shrink / 2, state.plateau.length),
                (shrink, following.length),
            )
            following = following._replace(length=length)
            done = verdict.is_level & harmless
        return state._replace(
            settled=done, shrink=shrink, plateau=following, heat=0 * heat, hottest=hottest
        )
