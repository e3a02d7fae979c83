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
_NOISE_VALUES, _FEWEST_NOISE_PARTICLES = 2**22, 8  # rows × particles, in the pass for the noise


class Pace(NamedTuple):
    metric: Metric
    step_size: Array
    period: Array  # of the slowest coordinate, over 2π
    temperature: Array  # along each whitened axis; batch noise supplies the rest

    @property
    def num_steps(self) -> Array:
        half = jnp.ceil(_TURN / 2 * self.period / self.step_size)
        return 2 * jnp.fmin(half, _MAX_STEPS // 2).astype(jnp.int32)

    def slowed(self, factor: Array) -> "Pace":
        temperature = 1 - factor * (1 - self.temperature)
        return self._replace(step_size=factor * self.step_size, temperature=temperature)


class MinibatchState(NamedTuple):
    settled: Array
    exact: kinetic.KineticWarmup  # on the first rows; its window and pairs serve the later ones
    growing: Array  # whether the exact warm-up is over
    num_rows: Array
    pace: Pace
    motion: underdamped.Motion
    anchor: Anchor
    stiffness: stiffness.Stiffness
    opening: Array  # the positions when the window opened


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
            arrived = exact.settled | (~exact.searching & (exact.window.length > 2 * _FIRST_WINDOW))
            state = warmup._replace(exact=exact, pace=_pace_of(exact), growing=arrived)
            return moved, when(arrived, lambda s: _open_window(moved, s, 1), state), info

        def grow(_: Progress) -> Progress:
            moved, state, info = self._adapt(key, target, particles, warmup)
            return (
                moved,
                when(
                    state.exact.window.is_full,
                    lambda s: _close_window(target, moved, s, self.estimator.period),
                    state,
                ),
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
            pace.metric, pace.step_size, _FRICTION / pace.period, pace.temperature, max_kick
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
    return state._replace(exact=exact, opening=particles.position)


def _noise(target: SubsampledTarget, start: Array, end: Array, metric: Metric) -> Array:
    """The variance of the whitened drift along the whitened axes, and then the model's own.

    It is that of an anchor at `start` for particles at `end`, long enough after to be independent.
    """

    def project(gradient: Array) -> Array:
        whitened = metric.whiten_gradient(gradient)
        return jnp.hstack([whitened, metric.colour(whitened) / jnp.sqrt(metric.variances())])

    count = max(_NOISE_VALUES // target.size, _FEWEST_NOISE_PARTICLES)
    ends = start[:count], end[:count]
    return jnp.nan_to_num(jnp.nanmean(target.batch_variance(*ends, project), axis=0))


def _close_window(
    target: SubsampledTarget, particles: Particles, state: MinibatchState, anchor_every: int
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
    noise = _noise(target, state.opening, particles.position, metric) * growth
    heating = noise * period / (2 * _FRICTION)
    plain = jnp.where(growth > 1, _GROWING_HEAT, _FINAL_HEAT) / jnp.maximum(heating.max(), 0)
    # An anchor that lasts for a time mh below √6 stays near, and leaves (mh)²/6 of the noise.
    nearness = jnp.asarray(anchor_every, float) ** 2 / 6
    quiet = jnp.maximum(plain, jnp.cbrt(plain / nearness))
    step_size = jnp.minimum(quiet, _RADIANS_PER_STEP / jnp.fmax(frequency, 1) / growth**0.5)
    heating *= step_size * jnp.minimum(1, nearness * step_size**2)
    temperature = 1 - heating[: target.layout.size]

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
