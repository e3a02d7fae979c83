"""Starting points: valid, and spread out even when the user gives just one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.particles import Outcome, Particles, count_evaluations, replace_strays, select
from cbsample.targets.program import Program
from cbsample.targets.target import Target

# The posterior's scale is unknown, so successive attempts try narrower and wider jitters.
_JITTERS = (1e-2, 1e-3, 1e-1, 1e-4, 1.0, 1e-6, 1e-9, 1e-12, 3.0)
_ATTEMPTS_FOR_HALF = len(_JITTERS)
_ATTEMPTS_FOR_ANY = 100
_FAILURES_TO_GIVE_UP = 64

# A function from a key to one flat point, or given points of shape (K, d).
Start = Program | Array


class _Attempt(NamedTuple):
    number: Array
    particles: Particles
    cost: Array
    num_failures: Array  # of a simulator


def find_starts(
    key: Array, target: Target, start: Start, num_particles: int
) -> tuple[Particles, Array]:
    """Valid particles and their cost in evaluations. If none is valid, the first candidates."""
    rows = jnp.arange(num_particles)[:, None]

    def candidates(attempt: Array) -> Array:
        keys = jax.random.split(jax.random.fold_in(key, attempt), num_particles + 1)
        if isinstance(start, Program):
            points, repeated = start.map(keys[1:]), jnp.array(False)
        else:
            points, repeated = start[rows[:, 0] % len(start)], (rows >= len(start)) | (attempt > 0)
        repeated |= jnp.all(points == points[0], axis=0) & ((rows > 0) | (attempt > 0))
        width = jnp.array(_JITTERS)[attempt % len(_JITTERS)] * jnp.maximum(jnp.abs(points), 1)
        noise = jax.random.uniform(keys[0], points.shape, minval=-1, maxval=1)
        return jnp.where(repeated, points + width * noise, points)

    def too_few(attempt: _Attempt) -> Array:
        valid = jnp.mean(jnp.isfinite(attempt.particles.potential))
        limit = jnp.where(valid > 0, _ATTEMPTS_FOR_HALF, _ATTEMPTS_FOR_ANY)
        hopeless = (valid == 0) & (attempt.num_failures >= _FAILURES_TO_GIVE_UP)
        return (valid < 0.5) & (attempt.number < limit) & ~hopeless

    def redraw(attempt: _Attempt) -> _Attempt:
        old, points = attempt.particles, candidates(attempt.number)
        wanted = jnp.isinf(old.potential)
        if target.simulators:  # NaN costs no call
            points = jnp.where(wanted[:, None], points, jnp.nan)
        new = target.evaluate(points)
        better = (attempt.number == 0) | (wanted & jnp.isfinite(new.potential))
        return _Attempt(
            attempt.number + 1,
            select(better, new, old),
            attempt.cost + count_evaluations(new.outcome, num_particles),
            attempt.num_failures + jnp.sum(new.outcome == Outcome.FAILED, dtype=jnp.int32),
        )

    shapes = jax.eval_shape(target.evaluate, jnp.zeros((num_particles, target.layout.size)))
    empty = jax.tree.map(jnp.zeros_like, shapes)
    empty = empty._replace(potential=empty.potential + jnp.inf)
    zero = jnp.int32(0)
    _, particles, cost, _ = lax.while_loop(too_few, redraw, _Attempt(zero, empty, zero, zero))
    return replace_strays(particles, jnp.isinf(particles.potential)), cost
