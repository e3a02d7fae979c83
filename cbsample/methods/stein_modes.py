"""KSD-MFLD on several modes. KSD cannot see their weights, so each gets a quota of particles."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics import atlas, langevin
from cbsample.dynamics.langevin import KineticTuning
from cbsample.dynamics.metric import DenseMetric
from cbsample.methods import charted
from cbsample.methods.base import Step
from cbsample.methods.charted import ChartedState
from cbsample.methods.stein import Progress, SteinLangevin, SteinState
from cbsample.particles import Particles, select, when
from cbsample.targets.smooth import SmoothTarget


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SteinAcrossModes(SteinLangevin):
    def _tuning(self, exact: ChartedState) -> KineticTuning:
        """One metric for all modes, from their mean precision, so that the narrowest is stable."""
        whiteners = exact.atlas.whiteners / len(exact.atlas.whiteners) ** 0.5
        upper = jnp.linalg.qr(whiteners.reshape(-1, whiteners.shape[-1]), mode="r")
        return exact.inner.tuning._replace(metric=DenseMetric(jnp.linalg.inv(upper)))

    def _draw(
        self, key: Array, target: SmoothTarget, particles: Particles, exact: Any, index: Any
    ) -> Step:
        def local(key: Array, view: atlas.View, white: Particles, inner: Any) -> Step:
            retry = self._may_retry(index)
            moved, info = langevin.kinetic_step(key, view, white, inner.tuning, retry)
            return moved, inner, info

        # The survey jumps, and so counts the modes' visits. A stir must keep the quotas.
        return charted.move(key, target, particles, exact, local, index)

    def _survey(
        self, key: Array, target: SmoothTarget, particles: Particles, state: SteinState
    ) -> Progress:
        def stir(progress: Progress) -> Progress:
            moved, state, info = self._stir(jax.random.fold_in(key, 2**30), target, *progress[:2])
            return moved, state, info._replace(cost=info.cost + progress[2].cost)

        progress = super()._survey(key, target, particles, state)
        return when(progress[1].surveyed, stir, progress)

    def _scatter(
        self, key: Array, target: SmoothTarget, position: Array, exact: ChartedState
    ) -> Particles:
        """The same white points, dealt out among the modes."""
        modes: Any = exact.atlas
        label_key, quota_key = jax.random.split(key)
        labels = modes.quotas(quota_key, len(position), exact.census.counts)
        dealt = modes.place(labels, modes.locate(label_key, position)[1])[0]
        valid = jnp.isfinite(target.evaluate(dealt).potential)
        return target.evaluate(select(valid, dealt, position))
