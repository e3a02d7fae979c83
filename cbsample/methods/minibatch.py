"""A posterior from batches of its data, by unadjusted kinetic steps on SVRG's drift."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.adaptation import kinetic, metric_fit, pacing, stiffness, window
from cbsample.adaptation.pacing import MinibatchState
from cbsample.dynamics import underdamped
from cbsample.dynamics.estimators import Anchor, Estimator
from cbsample.methods.base import Method, Step
from cbsample.methods.kinetic import NUM_PARTICLES, PATIENCE
from cbsample.particles import Particles, StepInfo, select, when
from cbsample.targets.subsampled import SubsampledTarget

_FIRST_ROWS, _FIRST_ROWS_PER_DIMENSION = 1024, 32


class _Path(NamedTuple):
    end: Particles
    motion: underdamped.Motion
    anchor: Anchor
    pairs: metric_fit.Pairs
    num_valid: Array
    fastest: Array


Progress = tuple[Particles, MinibatchState, StepInfo]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MinibatchLangevin(Method):
    estimator: Estimator

    is_exact = False

    def default_num_particles(self, dimension: int) -> int:
        return NUM_PARTICLES

    def patience(self, dimension: int) -> int:
        return PATIENCE

    def default_budget(self, num_particles: int) -> int:
        return 100_000_000  # of batches

    def max_cost(self, warmup: MinibatchState, tuning: bool) -> Array:
        on_batches = self.estimator.cost * warmup.pace.num_steps + 3
        return jnp.where(tuning & ~warmup.growing, warmup.exact.tuning.num_steps(), on_batches)

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        return warmup.pace.step_size

    def anchor(self, warmup: MinibatchState) -> Particles:
        return warmup.anchor.particles

    def forget(self, warmup: MinibatchState, changed: Array) -> MinibatchState:
        return warmup._replace(anchor=warmup.anchor.expired())

    def init(
        self, target: SubsampledTarget, particles: Particles
    ) -> tuple[Particles, MinibatchState]:
        rows = max(_FIRST_ROWS, _FIRST_ROWS_PER_DIMENSION * target.layout.size)
        few = target.tempered(jnp.asarray(rows, float))
        start = few.evaluate(particles.position)
        exact = kinetic.init(start)
        return start, MinibatchState(
            settled=jnp.array(False),
            exact=exact,
            growing=jnp.array(False),
            num_rows=few.num_rows,
            pace=pacing.pace_of(exact),
            motion=underdamped.at_rest(start),
            anchor=Anchor.at(particles).expired(),
            stiffness=stiffness.guess(1.0, start),
            opening=start.position,
        )

    def warmup_step(
        self,
        key: Array,
        target: SubsampledTarget,
        particles: Particles,
        warmup: MinibatchState,
        iteration: Array,
    ) -> Step:
        target = target.tempered(warmup.num_rows)

        def search(_: Progress) -> Progress:
            moved, exact, info = kinetic.step(key, target.evaluate, particles, warmup.exact)
            # A few rows may leave a funnel that more rows close, so do not wait long for them.
            arrived = exact.settled | (
                ~exact.searching & (exact.window.length > 2 * pacing.FIRST_WINDOW)
            )
            state = warmup._replace(exact=exact, pace=pacing.pace_of(exact), growing=arrived)
            return moved, when(arrived, lambda s: pacing.open_window(moved, s, 1), state), info

        def grow(_: Progress) -> Progress:
            moved, state, info = self._adapt(key, target, particles, warmup)
            close = partial(pacing.close_window, target, moved, anchor_every=self.estimator.period)
            return moved, when(state.exact.window.is_full, close, state), info

        progress = when(~warmup.growing, search, (particles, warmup, StepInfo.idle(particles)))
        return when(warmup.growing, grow, progress)

    def step(
        self,
        key: Array,
        target: SubsampledTarget,
        particles: Particles,
        warmup: MinibatchState,
        iteration: Array,
    ) -> Step:
        def first_rows(leaf: Array) -> Array:
            return leaf[: len(particles.position)]

        motion, anchor = jax.tree.map(first_rows, (warmup.motion, warmup.anchor))
        # If warm-up ended early, the rest of the rows come at once, and the step shrinks to suit.
        missing = target.size / warmup.num_rows
        anchor = select(missing > 1, anchor.expired(), anchor)
        pace = warmup.pace.slowed(missing**-0.5)
        state = warmup._replace(motion=motion, anchor=anchor, pace=pace, num_rows=target.num_rows)
        moved, state, info, _ = self._follow(key, target, particles, state)
        # A divergence shows a stiff or noisy place that warm-up did not see.
        pace = pace.slowed(jnp.where(jnp.any(info.diverging), 0.8, 1))
        return moved, state._replace(pace=pace), info

    def _follow(
        self, key: Array, target: SubsampledTarget, particles: Particles, state: MinibatchState
    ) -> tuple[Particles, MinibatchState, StepInfo, metric_fit.Pairs]:
        """One draw: enough steps, each on new batches, to cross the posterior.

        The pairs are differences between its two halves' means, in which batch noise averages out.
        """
        pace, max_kick = state.pace, 4 * target.layout.size**0.5 + 12
        tuning = underdamped.UnderdampedTuning(
            pace.metric, pace.step_size, pacing.FRICTION / pace.period, pace.temperature, max_kick
        )

        def one_step(index: Array, path: _Path) -> _Path:
            batch_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
            moved, anchor = self.estimator.renew(target, path.end, path.anchor)
            evaluate = self.estimator.on_new_batch(batch_key, target, anchor)
            moved, motion, valid = underdamped.step(noise_key, evaluate, moved, path.motion, tuning)
            weight = jnp.where(2 * index < pace.num_steps, -2, 2) / pace.num_steps
            pairs = metric_fit.Pairs(
                path.pairs.moves + weight * (moved.position - particles.position),
                path.pairs.gradient_changes + weight * moved.gradient,
            )
            fastest = jnp.maximum(path.fastest, jnp.linalg.norm(motion.velocity, axis=1))
            return _Path(moved, motion, anchor, pairs, path.num_valid + valid, fastest)

        zeros = jnp.zeros_like(particles.position)
        no_pairs = metric_fit.Pairs(zeros, zeros)
        start = _Path(particles, state.motion, state.anchor, no_pairs, zeros[:, 0], zeros[:, 0])
        path = lax.fori_loop(0, pace.num_steps, one_step, start)
        cost = self.estimator.cost * pace.num_steps
        info = StepInfo(path.num_valid / pace.num_steps, path.fastest > max_kick / 2, cost)
        return path.end, state._replace(motion=path.motion, anchor=path.anchor), info, path.pairs

    def _adapt(
        self, key: Array, target: SubsampledTarget, particles: Particles, state: MinibatchState
    ) -> Progress:
        batch_key, key = jax.random.split(key)
        moved, state, info, pairs = self._follow(key, target, particles, state)
        exact = state.exact
        evaluate = self.estimator.on_new_batch(batch_key, target, state.anchor)
        here = evaluate(moved.position)
        move = state.pace.step_size * state.motion.heading
        exact = exact._replace(
            pairs=metric_fit.record_pairs(exact.pairs, exact.window.steps, pairs),
            window=window.record(exact.window, moved),
        )
        probed = stiffness.probe(state.stiffness, evaluate, here, state.pace.metric, move)
        info = info._replace(cost=info.cost + 3)
        return moved, state._replace(exact=exact, stiffness=probed), info
