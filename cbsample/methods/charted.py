"""Any exact method, run in the charts of an atlas, with jumps between its modes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from cbsample.adaptation import charts
from cbsample.dynamics.atlas import Atlas, Modes, View, atlas_in, enter, jump
from cbsample.keys import new_key
from cbsample.methods.base import Method, Step
from cbsample.particles import Particles, StepInfo, when
from cbsample.targets.target import Target

LocalStep = Callable[[Array, View, Particles, Any], Step]


class ChartedState(NamedTuple):
    atlas: Any
    inner: Any
    census: Any  # if the atlas is of modes

    @property
    def settled(self) -> Array:
        return self.inner.settled & (self.census is None or self.census.fits)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Charted(Method):
    inner: Method
    first_atlas: Atlas

    def default_num_particles(self, dimension: int) -> int:
        return self.inner.default_num_particles(dimension)

    def patience(self, dimension: int) -> int:
        return self.inner.patience(dimension)

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        return self.inner.step_size(particles, warmup.inner, iteration)

    def autocorrelation_time(self, warmup: ChartedState) -> Array:
        return self.inner.autocorrelation_time(warmup.inner)

    def max_cost(self, warmup: ChartedState, tuning: bool) -> Array:
        return self.inner.max_cost(warmup.inner, tuning) + isinstance(warmup.atlas, Modes)

    def init(self, target: Target, particles: Particles) -> tuple[Particles, ChartedState]:
        atlas = self.first_atlas
        census = charts.begin(atlas) if isinstance(atlas, Modes) else None
        return particles, self._begin(target, particles, atlas, census)

    def _begin(
        self, target: Target, particles: Particles, atlas: Atlas, census: Any
    ) -> ChartedState:
        charted = enter(new_key(0), target.evaluate, atlas, particles)[1]
        return ChartedState(atlas, self.inner.init_white(charted), census)

    def warmup_step(
        self, key: Array, target: Target, particles: Particles, warmup: Any, iteration: Array
    ) -> Step:
        local = partial(self.inner.warmup_step, iteration=iteration)
        moved, state, info = move(key, target, particles, warmup, local, iteration)
        if state.census is None:
            return moved, state, info

        def close(state: ChartedState) -> ChartedState:
            modes, census = charts.refit(state.atlas, state.census)
            again = self._begin(target, moved, modes, census)
            return when(~census.fits, lambda _: again, state._replace(census=census))

        return moved, when(state.census.is_full, close, state), info

    def step(
        self, key: Array, target: Target, particles: Particles, warmup: Any, iteration: Array
    ) -> Step:
        local = partial(self.inner.step, iteration=iteration)
        moved, _, info = move(key, target, particles, warmup, local, iteration)
        return moved, warmup, info


def move(
    key: Array,
    target: Target,
    particles: Particles,
    state: ChartedState,
    local: LocalStep,
    iteration: Array | None,
) -> Step:
    """A step within the charts, and a jump between them unless `iteration` is None."""
    label_key, local_key, jump_key = jax.random.split(key, 3)
    view, charted = enter(label_key, target.evaluate, state.atlas, particles)
    if state.census is None or iteration is None:
        charted, inner, info = local(local_key, view, charted, state.inner)
        return charted.sites.particles, state._replace(inner=inner), info

    def leap(step: Step) -> Step:
        moved, info = jump(jump_key, target.evaluate, state.atlas, step[0])
        return moved, step[1], step[2]._replace(cost=step[2].cost + 1, outcome=info.outcome)

    if target.simulators:  # in turns, since a step has one outcome for each particle
        stays = iteration % 2 == 0
        step = charted, state.inner, StepInfo.idle(charted)
        step = when(stays, lambda s: local(local_key, view, s[0], s[1]), step)
        charted, inner, info = when(~stays, leap, step)
    else:
        charted, inner, info = leap(local(local_key, view, charted, state.inner))
    census = charts.record(state.census, charted.sites.label, charted.position)
    return charted.sites.particles, ChartedState(state.atlas, inner, census), info


def matching(method: Method, warmup: Any) -> Method:
    """The method that goes with this state of warm-up, given the kernel's own."""
    atlas = atlas_in(warmup)
    return method if atlas is None else method.charted(atlas)
