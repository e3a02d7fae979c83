"""Warm-up for a subsampled model, after the exact warm-up on a few of its rows.

The rows grow fourfold with each window, until the likelihood counts them all, so there are only a
few passes over the data. Each window refits the metric, and shortens the step until batch noise
hardly widens any coordinate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import kinetic, metric_fit, stiffness, window
from cbsample.dynamics import underdamped
from cbsample.dynamics.estimators import Anchor
from cbsample.dynamics.metric import Metric
from cbsample.particles import Particles, select
from cbsample.targets.subsampled import SubsampledTarget

_GROWTH = 4.0
_GROWING_WINDOW, FIRST_WINDOW, _LONGEST_WINDOW = 3, 6, 32
FRICTION = 1.0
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

    def slowed(self, factor: Array) -> Pace:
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


def pace_of(exact: kinetic.KineticWarmup) -> Pace:
    """A cautious first pace, before any batch noise is known."""
    metric, step_size, _ = exact.tuning
    return Pace(metric, step_size / 16, exact.period, jnp.ones_like(metric.variances()))


def open_window(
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


def close_window(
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
    complete = (growth == 1) & (closing.length >= FIRST_WINDOW)
    period = jnp.sqrt(jnp.max(summary.variance[:-1] / metric.variances()))
    period = jnp.where(complete, jnp.clip(period, 1, 2 * old.period), 1)
    # Noise of variance σ² heats the ensemble by hσ²/2γ, for step h and friction γ.
    noise = _noise(target, state.opening, particles.position, metric) * growth
    heating = noise * period / (2 * FRICTION)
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
    length = jnp.maximum(window.next_length(closing, _LONGEST_WINDOW), FIRST_WINDOW)
    state = state._replace(
        settled=settled,
        num_rows=num_rows,
        pace=Pace(metric, step_size, period, temperature),
        stiffness=state.stiffness._replace(frequency=frequency),
        anchor=select(settled, state.anchor, state.anchor.expired()),
    )
    return open_window(particles, state, jnp.where(growth > 1, _GROWING_WINDOW, length), summary)
