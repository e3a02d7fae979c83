"""Kinetic Langevin dynamics with a Metropolis test: the exact `MFLD`."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from cbsample.adaptation import kinetic, window
from cbsample.adaptation.kinetic import KineticWarmup
from cbsample.dynamics import langevin
from cbsample.dynamics.atlas import Atlas
from cbsample.dynamics.metric import LowRankMetric, Metric
from cbsample.methods.base import Method, Step, parallelism
from cbsample.methods.charted import Charted
from cbsample.particles import Particles
from cbsample.targets.target import Target

NUM_PARTICLES = 32
PATIENCE = 600
_FEWEST_STEPS = 2.5  # in a trajectory, under a perfect metric in many dimensions


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KineticLangevin(Method):
    def default_num_particles(self, dimension: int) -> int:
        return NUM_PARTICLES * parallelism()

    def patience(self, dimension: int) -> int:
        return PATIENCE

    def log_volume(self, warmup: KineticWarmup) -> Array:
        return warmup.tuning.metric.log_determinant()

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        return warmup.tuning.step_size

    def max_cost(self, warmup: KineticWarmup, tuning: bool) -> Array:
        return warmup.tuning.num_steps() if tuning else langevin.max_kinetic_cost(warmup.tuning)

    def scouting_budget(self, dimension: int) -> int:
        return 1500 + 50 * dimension + dimension**2

    def autocorrelation_time(self, warmup: KineticWarmup) -> Array:
        return window.autocorrelation_time(warmup.window) * ~warmup.searching

    def draw_cost(self, warmup: KineticWarmup) -> Array:
        return self.autocorrelation_time(warmup) * warmup.tuning.num_steps(0)

    def tolerable_cost(self, dimension: int) -> float:
        return 60 + dimension

    def rough_metric(self, warmup: KineticWarmup, gain: float) -> Metric | None:
        metric, step_size, duration = warmup.tuning
        if not isinstance(metric, LowRankMetric) or warmup.searching:
            return None
        return metric if float(duration) / float(step_size) > _FEWEST_STEPS * gain else None

    def charted(self, atlas: Atlas) -> Method:
        return Charted(self, atlas)

    def init_white(self, particles: Particles) -> KineticWarmup:
        return kinetic.init(particles)

    def init(self, target: Target, particles: Particles) -> tuple[Particles, KineticWarmup]:
        return particles, kinetic.init(particles)

    def warmup_step(
        self,
        key: Array,
        target: Target,
        particles: Particles,
        warmup: KineticWarmup,
        iteration: Array,
    ) -> Step:
        return kinetic.step(key, target.evaluate, particles, warmup)

    def step(
        self,
        key: Array,
        target: Target,
        particles: Particles,
        warmup: KineticWarmup,
        iteration: Array,
    ) -> Step:
        moved, info = langevin.kinetic_step(key, target, particles, warmup.tuning)
        return moved, warmup, info
