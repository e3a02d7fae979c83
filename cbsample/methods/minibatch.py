"""A posterior from batches of its data, by unadjusted kinetic steps on SVRG's drift.

The exact warm-up finds the posterior of a few rows. The rows then grow fourfold with each window,
until the likelihood counts them all, so warm-up makes only a few passes over the data. Each window
refits the metric, and shortens the step until batch noise hardly widens any coordinate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.adaptation import kinetic, metric_fit, stiffness, window
from cbsample.dynamics import underdamped
from cbsample.dynamics.estimators import Anchor, Estimator
from cbsample.dynamics.metric import Metric
from cbsample.methods.base import Method, Step
from cbsample.methods.kinetic import NUM_PARTICLES, PATIENCE
from cbsample.particles import Particles, StepInfo, select, when
from cbsample.targets.subsampled import SubsampledTarget

_FIRST_ROWS, _FIRST_ROWS_PER_DIMENSION = 1024, 32
_GROWTH = 4.0
_GROWING_WINDOW, _FIRST_WINDOW, _LONGEST_WINDOW = 3, 6, 32
_FRICTION = 1.0
_TURN = 2.0  # radians of the slowest oscillation in one draw
_MAX_STEPS = 2048  # in one draw
_RADIANS_PER_STEP = 0.7  # of the fastest oscillation
_GROWING_HEAT, _FINAL_HEAT = 0.25, 0.04  # the variance that batch noise may add, relatively
_NOISE_PARTICLES = 8


class Pace(NamedTuple):
    metric: Metric
    step_size: Array
    period: Array  # of the slowest coordinate, over 2π
    temperature: Array  # along each whitened axis; batch noise supplies the rest

    @property
    def num_steps(self) -> Array:
        return jnp.fmin(jnp.ceil(_TURN * self.period / self.step_size), _MAX_STEPS).astype(
            jnp.int32
        )


class MinibatchState(NamedTuple):
    settled: Array
    exact: kinetic.KineticWarmup  # on the first rows; its window and pairs serve the later ones
    growing: Array  # whether the exact warm-up is over
    num_rows: Array
    pace: Pace
    motion: underdamped.Motion
    anchor: Anchor
    stiffness: stiffness.Stiffness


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
            pace=_pace_of(exact),
            motion=underdamped.at_rest(start),
            anchor=Anchor.at(particles).expired(),
            stiffness=stiffness.guess(1.0, start),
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
            arrived = exact.settled | (~exact.searching & (exact.window.length > 2 * _FIRST_WINDOW))
            state = warmup._replace(exact=exact, pace=_pace_of(exact), growing=arrived)
            return moved, when(arrived, lambda s: _open_window(moved, s, 1), state), info

        def grow(_: Progress) -> Progress:
            moved, state, info = self._adapt(key, target, particles, warmup)
            return (
                moved,
                when(state.exact.window.is_full, lambda s: _close_window(target, moved, s), state),
                info,
            )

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
        pace = warmup.pace._replace(step_size=warmup.pace.step_size / jnp.sqrt(missing))
        state = warmup._replace(motion=motion, anchor=anchor, pace=pace, num_rows=target.num_rows)
        return self._follow(key, target, particles, state)

    def _follow(
        self, key: Array, target: SubsampledTarget, particles: Particles, state: MinibatchState
    ) -> Progress:
        """One draw: enough steps, each on new batches, to cross the posterior."""
        pace, max_kick = state.pace, 4 * target.layout.size**0.5 + 12
        tuning = underdamped.UnderdampedTuning(
            pace.metric, pace.step_size, _FRICTION / pace.period, pace.temperature, max_kick
        )

        def one_step(index: Array, carry: tuple) -> tuple:
            particles, motion, anchor, num_valid, fastest = carry
            batch_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
            particles, anchor = self.estimator.renew(target, particles, anchor)
            evaluate = self.estimator.on_new_batch(batch_key, target, anchor)
            particles, motion, valid = underdamped.step(
                noise_key, evaluate, particles, motion, tuning
            )
            speed = jnp.linalg.norm(motion.velocity, axis=1)
            return particles, motion, anchor, num_valid + valid, jnp.maximum(fastest, speed)

        zeros = jnp.zeros_like(particles.potential)
        start = particles, state.motion, state.anchor, zeros, zeros
        moved, motion, anchor, num_valid, fastest = lax.fori_loop(
            0, pace.num_steps, one_step, start
        )
        cost = self.estimator.cost * pace.num_steps
        info = StepInfo(num_valid / pace.num_steps, fastest > max_kick / 2, cost)
        return moved, state._replace(motion=motion, anchor=anchor), info

    def _adapt(
        self, key: Array, target: SubsampledTarget, particles: Particles, state: MinibatchState
    ) -> Progress:
        batch_key, key = jax.random.split(key)
        moved, state, info = self._follow(key, target, particles, state)
        exact, anchor = state.exact, state.anchor.particles
        evaluate = self.estimator.on_new_batch(batch_key, target, state.anchor)
        here = evaluate(moved.position)
        usable = jnp.isfinite(here.potential)[:, None]
        pairs = metric_fit.Pairs(
            usable * (here.position - anchor.position), usable * (here.gradient - anchor.gradient)
        )
        move = state.pace.step_size * state.motion.heading
        exact = exact._replace(
            pairs=metric_fit.record_pairs(exact.pairs, exact.window.steps, pairs),
            window=window.record(exact.window, moved),
        )
        probed = stiffness.probe(state.stiffness, evaluate, here, state.pace.metric, move)
        return (
            moved,
            state._replace(exact=exact, stiffness=probed),
            info._replace(cost=info.cost + 3),
        )


def _pace_of(exact: kinetic.KineticWarmup) -> Pace:
    """A cautious first pace, before any batch noise is known."""
    metric, step_size, _ = exact.tuning
    return Pace(metric, step_size / 16, exact.period, jnp.ones_like(metric.variances()))


def _open_window(
    particles: Particles,
    state: MinibatchState,
    length: Array | int,
    previous: window.Summary | None = None,
) -> MinibatchState:
    exact = state.exact._replace(
        window=window.open_window(particles, length, previous),
        pairs=jax.tree.map(jnp.zeros_like, state.exact.pairs),
    )
    return state._replace(exact=exact)


def _noise(target: SubsampledTarget, particles: Particles, anchor: Anchor, metric: Metric) -> Array:
    """The variance of the whitened drift along the whitened axes, and then the model's own."""

    def project(gradient: Array) -> Array:
        whitened = metric.whiten_gradient(gradient)
        return jnp.hstack([whitened, metric.colour(whitened) / jnp.sqrt(metric.variances())])

    ends = anchor.particles.position[:_NOISE_PARTICLES], particles.position[:_NOISE_PARTICLES]
    return jnp.nan_to_num(jnp.nanmean(target.batch_variance(*ends, project), axis=0))


def _close_window(
    target: SubsampledTarget, particles: Particles, state: MinibatchState
) -> MinibatchState:
    old, closing = state.pace, state.exact.window
    summary = window.summarize(closing)
    fitted = metric_fit.refit(old.metric, state.exact.pairs)
    metric = select(jnp.all(jnp.isfinite(jnp.log(fitted.variances()))), fitted, old.metric)
    before, after = (metric_fit.frequency(each, state.exact.pairs) for each in (old.metric, metric))
    frequency = state.stiffness.frequency * jnp.nan_to_num(after / before, nan=1.0)

    num_rows = jnp.minimum(_GROWTH * state.num_rows, target.size)
    growth = num_rows / state.num_rows
    complete = (growth == 1) & (closing.length >= _FIRST_WINDOW)
    period = jnp.sqrt(jnp.max(summary.variance[:-1] / metric.variances()))
    period = jnp.where(complete, jnp.clip(period, 1, 2 * old.period), 1)
    # Noise of variance σ² heats the ensemble by hσ²/2γ, for step h and friction γ.
    heating = _noise(target, particles, state.anchor, metric) * growth * period / (2 * _FRICTION)
    stable = _RADIANS_PER_STEP / jnp.fmax(frequency, 1) / growth**0.5
    heat = jnp.where(growth > 1, _GROWING_HEAT, _FINAL_HEAT)
    step_size = jnp.minimum(stable, heat / jnp.maximum(heating.max(), 0))
    temperature = 1 - step_size * heating[: target.layout.size]

    settled = (
        complete
        & window.has_settled(closing, summary)
        & (metric_fit.change(old.metric, metric) < 0.5)
    )
    length = jnp.maximum(window.next_length(closing, _LONGEST_WINDOW), _FIRST_WINDOW)
    state = state._replace(
        settled=settled,
        num_rows=num_rows,
        pace=Pace(metric, step_size, period, temperature),
        stiffness=state.stiffness._replace(frequency=frequency),
        anchor=select(settled, state.anchor, state.anchor.expired()),
    )
    return _open_window(particles, state, jnp.where(growth > 1, _GROWING_WINDOW, length), summary)
