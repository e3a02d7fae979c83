"""The step of Suzuki, Wu and Nitanda as written, for a posterior or a functional."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import burn_in, plateau
from cbsample.dynamics import langevin
from cbsample.dynamics.estimators import Anchor, Estimator
from cbsample.methods import mean_field
from cbsample.methods.base import Method, Step
from cbsample.methods.kinetic import NUM_PARTICLES
from cbsample.particles import Particles, StepInfo, when
from cbsample.targets.program import Program

_RUNAWAY = 100  # times the first potential's size; batch noise alone does not reach it


class OverdampedState(NamedTuple):
    settled: Array
    progress: Any  # a `BurnIn` for a posterior, and a `Plateau` for a functional
    anchor: Anchor
    ceiling: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OverdampedLangevin(Method):
    schedule: Program
    temperature: float
    estimator: Estimator

    interacting = True
    is_exact = False

    def default_num_particles(self, dimension: int) -> int:
        return NUM_PARTICLES

    def max_cost(self, warmup: OverdampedState, tuning: bool) -> Array:
        return jnp.int32(self.estimator.cost)

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        return self.schedule(iteration)

    def has_diverged(self, info: StepInfo, warmup: OverdampedState) -> Array:
        return jnp.mean(info.diverging) > 0.75

    def anchor(self, warmup: OverdampedState) -> Particles | None:
        return warmup.anchor.particles if self.estimator.is_noisy else None

    def forget(self, warmup: OverdampedState, changed: Array) -> OverdampedState:
        return warmup._replace(anchor=warmup.anchor.expired())

    def init(self, target: Any, particles: Particles) -> tuple[Particles, OverdampedState]:
        progress = self._open(particles)
        size = jnp.max(jnp.abs(particles.potential))
        ceiling = _RUNAWAY * size if self.estimator.is_noisy else jnp.array(-jnp.inf)
        return particles, OverdampedState(jnp.array(False), progress, Anchor.at(particles), ceiling)

    def warmup_step(
        self,
        key: Array,
        target: Any,
        particles: Particles,
        warmup: OverdampedState,
        iteration: Array,
    ) -> Step:
        moved, state, info = self.step(key, target, particles, warmup, iteration)
        progress, settled = self._record(state.progress, moved)
        return moved, state._replace(progress=progress, settled=settled), info

    def _open(self, particles: Particles) -> Any:
        return burn_in.init(particles)

    def _record(self, progress: Any, particles: Particles) -> tuple[Any, Array]:
        progress = burn_in.update(progress, particles)
        return progress, progress.settled

    def step(
        self,
        key: Array,
        target: Any,
        particles: Particles,
        warmup: OverdampedState,
        iteration: Array,
    ) -> Step:
        particles, anchor = self.estimator.renew(target, particles, warmup.anchor)
        evaluate = self.estimator.on_new_batch(jax.random.fold_in(key, 1), target, anchor)
        step_size = self.schedule(iteration)
        moved, info = langevin.overdamped_step(
            key, evaluate, particles, step_size, self.temperature
        )
        far = (moved.potential > warmup.ceiling) | (info.accept_prob == 0)
        info = info._replace(diverging=info.diverging & far, cost=jnp.int32(self.estimator.cost))
        return moved, warmup._replace(anchor=anchor), info


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OverdampedFunctional(OverdampedLangevin):
    def default_num_particles(self, dimension: int) -> int:
        return mean_field.NUM_PARTICLES

    def default_budget(self, num_particles: int) -> int:
        return num_particles * 8 * mean_field.PATIENCE

    def _open(self, particles: Particles) -> Any:
        return plateau.init(particles, self.estimator.is_noisy)

    def _record(self, progress: Any, particles: Particles) -> tuple[Any, Array]:
        def close(both: tuple) -> tuple[Any, Array]:
            following, verdict = plateau.close(both[0], particles, self.temperature)
            return following, verdict.is_level

        progress = plateau.record(progress, particles)
        return when(progress.is_full, close, (progress, jnp.array(False)))
