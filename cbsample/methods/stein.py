"""KSD-MFLD: an exact warm-up, an exact survey of the moments, and then the descent."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.adaptation import stiffness, survey
from cbsample.dynamics import langevin, underdamped
from cbsample.dynamics.atlas import Atlas
from cbsample.functionals import likeness
from cbsample.functionals.stein import PinnedKernel
from cbsample.methods.base import Method, Step
from cbsample.methods.kinetic import PATIENCE, KineticLangevin
from cbsample.particles import Particles, StepInfo, select, when
from cbsample.targets.smooth import SmoothTarget

_SURVEY_DRAWS = 32  # in one step
_RETRY_EVERY = 8  # draws; in a large ensemble some particle always wants one, and a batch pays
_STEP_DURATION = 0.4  # in radians of a whitened Gaussian's oscillation
_STEP_LENGTHS = 16, 64
_PROBE_EVERY = 8
_FALLING_FRICTION, _MIXING_FRICTION = 5.0, 1.5
_FEWEST_STEPS = 5
_STEPS_BETWEEN_STIRS, _STIRRING_DRAWS, _MOST_STEPS_AFTER_STIR = 4, 3, 16


class Descent(NamedTuple):
    steps: Array
    settled: Array
    level_steps: Array  # since it settled
    discrepancy: Array
    motion: underdamped.Motion
    stiffness: stiffness.Stiffness


class SteinState(NamedTuple):
    exact: Any  # the exact method's
    frame: likeness.Frame
    survey: survey.Survey
    surveyed: Array
    descent: Descent

    @property
    def settled(self) -> Array:
        return self.exact.settled & self.descent.settled


Progress = tuple[Particles, SteinState, StepInfo]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SteinLangevin(Method):
    temperature: float
    kernel: PinnedKernel = field(metadata={"static": True})
    exact: Method = field(default_factory=KineticLangevin)

    interacting = True

    def default_num_particles(self, dimension: int) -> int:
        return 128

    def patience(self, dimension: int) -> int:
        return PATIENCE + 100

    def log_volume(self, warmup: SteinState) -> Array:
        return self.exact.log_volume(warmup.exact)

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        exact = self.exact.step_size(particles, warmup.exact, iteration)
        return jnp.where(warmup.surveyed, jnp.nan, exact)

    def scouting_budget(self, dimension: int) -> int:
        return 10 * self.exact.scouting_budget(dimension)

    def charted(self, atlas: Atlas) -> Method:
        from cbsample.methods.stein_modes import SteinAcrossModes  # it subclasses this

        return SteinAcrossModes(self.temperature, self.kernel, self.exact.charted(atlas))

    def _tuning(self, exact: Any) -> langevin.KineticTuning:
        return exact.tuning

    def _may_retry(self, index: Array | None) -> Array | bool:
        return index is None or index % _RETRY_EVERY == 0

    def _draw(
        self, key: Array, target: SmoothTarget, particles: Particles, exact: Any, index: Any
    ) -> Step:
        """An exact step. `index` counts those of a survey, and is None in a stir."""
        retry = self._may_retry(index)
        moved, info = langevin.kinetic_step(key, target, particles, exact.tuning, retry)
        return moved, exact, info

    def _scatter(self, key: Array, target: SmoothTarget, position: Array, exact: Any) -> Particles:
        """Where a stir starts."""
        return target.evaluate(position)

    def default_budget(self, num_particles: int) -> int:
        return max(num_particles, 128) * 200_000

    def max_cost(self, warmup: SteinState, tuning: bool) -> Array:
        descending: Any = 2 * (_STEP_LENGTHS[1] + _STEP_LENGTHS[1] // _PROBE_EVERY) + 1
        surveying = _SURVEY_DRAWS * self.exact.max_cost(warmup.exact, tuning=False)
        if not tuning:  # a stir costs less than a survey's step
            descending = _MOST_STEPS_AFTER_STIR * descending + surveying
        cost = jnp.where(warmup.surveyed, descending, jnp.maximum(surveying, descending))
        exact_cost = self.exact.max_cost(warmup.exact, tuning=True)
        return jnp.where(tuning & ~warmup.exact.settled, exact_cost, cost)

    def objective(self, particles: Particles, warmup: SteinState) -> Array:
        return warmup.descent.discrepancy

    def forget(self, warmup: SteinState, changed: Array) -> SteinState:
        """The old moments would hold the particles on the old posterior, so survey again."""
        reset = warmup._replace(
            survey=warmup.survey._replace(draws=jnp.int32(0)), surveyed=jnp.array(False)
        )
        return select(changed, reset, warmup)

    def init(self, target: SmoothTarget, particles: Particles) -> tuple[Particles, SteinState]:
        return particles, self._begin(target, *self.exact.init(target, particles))

    def _begin(self, target: SmoothTarget, particles: Particles, exact: Any) -> SteinState:
        tuning = self._tuning(exact)
        # A first guess, on the high side.
        frequency = 12 / (self.temperature**0.5 * jnp.minimum(tuning.step_size, 1))
        return SteinState(
            exact=exact,
            frame=likeness.Frame.around(particles, tuning.metric),
            survey=survey.begin(jnp.hstack(target.quantities(particles)), target.layout.size),
            surveyed=jnp.array(False),
            descent=Descent(
                steps=jnp.int32(0),
                settled=jnp.array(False),
                level_steps=jnp.int32(0),
                discrepancy=jnp.array(jnp.nan),
                motion=underdamped.at_rest(particles),
                stiffness=stiffness.guess(frequency, particles),
            ),
        )

    def warmup_step(
        self,
        key: Array,
        target: SmoothTarget,
        particles: Particles,
        warmup: SteinState,
        iteration: Array,
    ) -> Step:
        def tune(_: Progress) -> Progress:
            moved, exact, info = self.exact.warmup_step(
                key, target, particles, warmup.exact, iteration
            )
            return moved, warmup._replace(exact=exact), info

        progress = when(~warmup.exact.settled, tune, (particles, warmup, StepInfo.idle(particles)))
        progress = when(
            warmup.exact.settled & ~warmup.surveyed,
            lambda p: self._survey(key, target, *p[:2]),
            progress,
        )
        descends = warmup.exact.settled & warmup.surveyed
        return when(descends, lambda p: self._descend(key, target, *p[:2]), progress)

    def step(
        self,
        key: Array,
        target: SmoothTarget,
        particles: Particles,
        warmup: SteinState,
        iteration: Array,
    ) -> Step:
        """If warm-up ended early, its later phases go on here. Their draws are no worse."""
        progress = particles, warmup, StepInfo.idle(particles)
        progress = when(~warmup.surveyed, lambda p: self._survey(key, target, *p[:2]), progress)
        stirs = warmup.surveyed & (warmup.descent.level_steps >= _STEPS_BETWEEN_STIRS)
        progress = when(stirs, lambda p: self._stir(key, target, *p[:2]), progress)

        def descend(carry: tuple[Array, Progress]) -> tuple[Array, Progress]:
            moved, state, info = carry[1]
            step_key = jax.random.fold_in(key, _STIRRING_DRAWS + state.descent.steps)
            moved, state, more = self._descend(step_key, target, moved, state)
            again = stirs & ~state.descent.settled & (state.descent.steps < _MOST_STEPS_AFTER_STIR)
            return again, (moved, state, more._replace(cost=info.cost + more.cost))

        moved, state, info = lax.while_loop(lambda c: c[0], descend, (warmup.surveyed, progress))[1]
        descent = state.descent._replace(settled=state.descent.settled | stirs)
        return moved, state._replace(descent=descent), info

    def _stir(
        self, key: Array, target: SmoothTarget, particles: Particles, state: SteinState
    ) -> Progress:
        """Exact steps, to descend from again.

        In a fitted ensemble the particles hem each other in, so a path would miss the tails.
        """

        def draw(index: Array, carry: tuple[Particles, Array]) -> tuple[Particles, Array]:
            step_key = jax.random.fold_in(key, index)
            moved, _, info = self._draw(step_key, target, carry[0], state.exact, None)
            return moved, carry[1] + info.cost

        start = self._scatter(
            jax.random.fold_in(key, 2**31), target, particles.position, state.exact
        )
        moved, cost = lax.fori_loop(0, _STIRRING_DRAWS, draw, (start, jnp.int32(1)))
        state = state._replace(descent=self._begin(target, moved, state.exact).descent)
        return moved, state, StepInfo.idle(particles)._replace(cost=cost)

    def _survey(
        self, key: Array, target: SmoothTarget, particles: Particles, state: SteinState
    ) -> Progress:
        state = when(
            state.survey.draws == 0, lambda s: self._begin(target, particles, s.exact), state
        )
        whitened = state.frame.points_and_scores()

        def draw(index: Array, carry: tuple) -> tuple:
            step_key = jax.random.fold_in(key, index)
            moved, exact, info = self._draw(step_key, target, carry[0], carry[1], index)
            quantities = jnp.hstack(target.quantities(moved))
            points, scores = whitened(moved.position, moved.gradient)
            found = survey.record(carry[2], quantities, points, scores, info.cost)
            return moved, exact, found, info

        start = particles, state.exact, state.survey, StepInfo.idle(particles)
        moved, exact, found, info = lax.fori_loop(0, _SURVEY_DRAWS, draw, start)
        info = info._replace(cost=found.cost - state.survey.cost)
        surveyed = survey.is_complete(found)
        return moved, state._replace(exact=exact, survey=found, surveyed=surveyed), info

    def _descend(
        self, key: Array, target: SmoothTarget, particles: Particles, state: SteinState
    ) -> Progress:
        moments, metric, descent = survey.moments(state.survey), state.frame.metric, state.descent
        evaluate, measure = likeness.evaluator(
            target, self.kernel.function, state.frame, moments, self.temperature
        )
        friction = jnp.where(descent.settled, _MIXING_FRICTION, _FALLING_FRICTION)
        max_kick = 2 * target.layout.size**0.5 + 6

        def stretch(index: Array, carry: tuple) -> tuple:
            tuning = underdamped.UnderdampedTuning(
                metric, 1 / carry[2].frequency, friction, 1.0, max_kick
            )
            keys = jax.random.split(jax.random.fold_in(key, index), _PROBE_EVERY)
            moved, motion = lax.fori_loop(
                0,
                _PROBE_EVERY,
                lambda i, c: underdamped.step(keys[i], evaluate, c[0], c[1], tuning)[:2],
                carry[:2],
            )
            move = tuning.step_size * motion.heading
            return moved, motion, stiffness.probe(carry[2], evaluate, moved, metric, move)

        length = jnp.clip(_STEP_DURATION * descent.stiffness.frequency, *_STEP_LENGTHS)
        stretches = (length / _PROBE_EVERY).astype(jnp.int32)
        start = particles, descent.motion, descent.stiffness
        moved, motion, probed = lax.fori_loop(0, stretches, stretch, start)

        # What the discrepancy loses turns into motion, so a cool ensemble has stopped falling.
        discrepancy = measure(moved.position)
        cool = jnp.mean(motion.velocity**2) < 1.03 + 2 * (2 / motion.velocity.size) ** 0.5
        level = cool & (discrepancy > 0.97 * descent.discrepancy) & (descent.steps >= _FEWEST_STEPS)
        settled, level_steps = descent.settled | level, descent.level_steps + descent.settled
        descent = Descent(descent.steps + 1, settled, level_steps, discrepancy, motion, probed)
        # A gradient and a Hessian-vector product count as two evaluations.
        info = StepInfo.idle(particles)._replace(cost=2 * stretches * (_PROBE_EVERY + 1) + 1)
        return moved, state._replace(descent=descent), info
