"""The life of one ensemble, whatever its method: start, warm up, freeze, advance.

Stock `MCMC` reaches these functions through `EnsembleKernel.sample`, one step at a time.
`cbsample.MCMC` loops over them directly.
"""

import enum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbsample.exploration.scout import Findings
from cbsample.methods.base import Method
from cbsample.particles import (
    Outcome,
    Particles,
    StepInfo,
    count_evaluations,
    replace_strays,
    when,
)
from cbsample.targets.starts import Start, find_starts
from cbsample.targets.target import Target

_HARMLESS_FAILURE_RATE = 0.01  # cutting this much from a tail moves a mean by 0.03 sd
_TIMES_A_DRAW, _MOST_STEPS_A_DRAW = 2, 128  # warm-up underrates the autocorrelation time


class Trouble(enum.IntFlag):
    """What has gone wrong with an ensemble. The fatal kinds have the highest values.

    Checkpoints store the values of the others.
    """

    UNSETTLED = enum.auto()
    NEW_DATA = enum.auto()
    IMPRECISE = enum.auto()
    NOISY = enum.auto()
    FAILURES = enum.auto()
    MANY_MODES = enum.auto()
    UNSCOUTED = enum.auto()  # from the start, until a look for modes has been finished
    DIVERGED = enum.auto()
    NO_START = enum.auto()


class Health(NamedTuple):
    """How a simulator has behaved."""

    noise: Array  # the largest change in the potential on calling it again at one point
    num_calls: Array  # since the tuning froze, when proposals come from the posterior's bulk
    num_failures: Array


class Ensemble(NamedTuple):
    particles: Particles
    warmup: Any
    info: StepInfo  # of the latest step
    objective: Array
    iteration: Array
    num_warmup: Array
    num_evaluations: Array
    checksum: Array  # of the target that the particles were evaluated on
    trouble: Array
    announced: Array  # the trouble that the user has been told of
    health: Any = None  # if the potential calls a simulator

    @property
    def is_warming_up(self) -> Array:
        return ~self.warmup.settled & (self.iteration < self.num_warmup)


def _note(ensemble: Ensemble, trouble: Trouble, happened: Array) -> Ensemble:
    return ensemble._replace(trouble=ensemble.trouble | happened * int(trouble))


def rounding(target: Target, potential: Any) -> Array:
    """A change in the potential that is no sign of a change in the target."""
    return target.tolerance + 100 * jnp.finfo(potential.dtype).eps * jnp.abs(potential)


def _check_noise(target: Target, ensemble: Ensemble) -> Ensemble:
    position, potential, *_ = ensemble.particles
    best = jnp.argmin(potential)
    # In a batch of the same shape, so that the simulator's arguments round as they did.
    again = target.evaluate(jnp.full_like(position, jnp.nan).at[best].set(position[best]))
    change = jnp.abs(again.potential[best] - potential[best])
    noisy = change > rounding(target, potential[best])
    noise = jnp.maximum(ensemble.health.noise, jnp.where(noisy & jnp.isfinite(change), change, 0))
    return _note(ensemble, Trouble.NOISY, noisy)._replace(
        health=ensemble.health._replace(noise=noise), num_evaluations=ensemble.num_evaluations + 1
    )


def _check_failures(ensemble: Ensemble, outcome: Array) -> Ensemble:
    calls = ensemble.health.num_calls + count_evaluations(outcome, 0)
    failures = ensemble.health.num_failures + jnp.sum(outcome == Outcome.FAILED, dtype=jnp.int32)
    harmless = _HARMLESS_FAILURE_RATE * calls
    ensemble = _note(ensemble, Trouble.FAILURES, failures > harmless + 3 * jnp.sqrt(harmless) + 2)
    return ensemble._replace(
        health=ensemble.health._replace(num_calls=calls, num_failures=failures)
    )


@partial(jax.jit, static_argnames="num_particles")
def start(
    key: Array, method: Method, target: Target, start: Start, num_warmup: int, num_particles: int
) -> Ensemble:
    particles, cost = find_starts(key, target, start, num_particles)
    no_start, zero = jnp.isinf(particles.potential[0]), jnp.int32(0)
    particles, warmup = method.init(target, particles)
    ensemble = Ensemble(
        particles=particles,
        warmup=warmup,
        info=StepInfo.idle(particles),
        objective=method.objective(particles, warmup),
        iteration=zero,
        num_warmup=jnp.int32(num_warmup),
        num_evaluations=cost,
        checksum=target.checksum(),
        trouble=zero,
        announced=zero,
    )
    ensemble = _note(ensemble, Trouble.NO_START, no_start)
    if target.simulators:
        ensemble = ensemble._replace(health=Health(jnp.zeros(()), zero, zero))
        ensemble = when(~no_start, partial(_check_noise, target), ensemble)
    # A weakly typed leaf would turn strong in the first step, and compile the step a second time.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), ensemble)


def succeed(old: Ensemble, new: Ensemble) -> Ensemble:
    """An ensemble that has started again, with its predecessor's cost and lasting trouble."""
    lasting = int(old.trouble) & (Trouble.NOISY | Trouble.MANY_MODES | Trouble.UNSCOUTED)
    return charge(new, int(old.num_evaluations), Trouble(lasting))._replace(
        health=new.health and new.health._replace(noise=old.health.noise)
    )


def trouble_of(findings: Findings) -> int:
    return findings.has_too_many * Trouble.MANY_MODES + findings.was_cut_short * Trouble.UNSCOUTED


def charge(ensemble: Ensemble, cost: int, trouble: int = 0, mended: int = 0) -> Ensemble:
    """Take in the cost and the findings of work on the host."""
    return ensemble._replace(
        num_evaluations=ensemble.num_evaluations + np.int32(cost),
        trouble=ensemble.trouble & ~np.int32(mended) | np.int32(trouble),
    )


def _overwrite[T](old: T, new: T) -> T:
    """Write the rows of `new` over the first rows of `old`."""
    return jax.tree.map(
        lambda a, b: b if a.shape == jnp.shape(b) else a.at[: len(b)].set(b), old, new
    )


def _after_step(
    method: Method, ensemble: Ensemble, moved: Particles, warmup: Any, info: StepInfo
) -> Ensemble:
    cost = count_evaluations(info.outcome, len(moved.position) * info.cost)
    return _note(ensemble, Trouble.DIVERGED, method.has_diverged(info, warmup))._replace(
        particles=_overwrite(ensemble.particles, moved),
        warmup=_overwrite(ensemble.warmup, warmup),
        info=_overwrite(ensemble.info, info),
        objective=method.objective(moved, warmup),
        iteration=ensemble.iteration + 1,
        num_evaluations=ensemble.num_evaluations + cost,
    )


def warm_up(key: Array, method: Method, target: Target, ensemble: Ensemble) -> Ensemble:
    """Move every particle, and tune."""
    step = method.warmup_step(key, target, ensemble.particles, ensemble.warmup, ensemble.iteration)
    ensemble = _after_step(method, ensemble, *step)
    if not target.simulators:
        return ensemble
    # Far from the posterior, noise can hide in a huge potential. So look again, ever more rarely.
    count = ensemble.iteration
    due = ((count >= 16) & (count & (count - 1) == 0)) | ~ensemble.is_warming_up
    return when(due, partial(_check_noise, target), ensemble)


def advance(
    key: Array, method: Method, target: Target, ensemble: Ensemble, num_chains: int
) -> Ensemble:
    """Move the reported particles under frozen tuning. The others rest, unless they interact."""
    moving = ensemble.particles.take(slice(None if method.interacting else num_chains))
    moved, warmup, info = method.step(key, target, moving, ensemble.warmup, ensemble.iteration)
    ensemble = _note(ensemble, Trouble.UNSETTLED, ~ensemble.warmup.settled)
    if target.simulators:
        ensemble = _check_failures(ensemble, info.outcome)
    if method.is_exact:
        # Neighbouring floats this far apart put visible noise into the Metropolis test.
        spacing = jnp.min(jnp.abs(moved.potential)) * jnp.finfo(moved.potential.dtype).eps
        ensemble = _note(ensemble, Trouble.IMPRECISE, spacing > 0.25)
    return _after_step(method, ensemble, moved, warmup, info)


def advance_far(
    key: Array, method: Method, target: Target, ensemble: Ensemble, num_chains: int
) -> Ensemble:
    """One iteration, of enough steps for a draw that is nearly independent of the last."""
    steps = jnp.ceil(_TIMES_A_DRAW * method.autocorrelation_time(ensemble.warmup))
    is_kept = ensemble.warmup.settled & (ensemble.iteration >= ensemble.num_warmup)
    steps = jnp.where(is_kept, jnp.clip(steps, 1, _MOST_STEPS_A_DRAW), 1).astype(jnp.int32)

    def step(index: Array, moved: Ensemble) -> Ensemble:
        moved = moved._replace(iteration=ensemble.iteration)
        return advance(jax.random.fold_in(key, index), method, target, moved, num_chains)

    return lax.fori_loop(0, steps, step, ensemble)


def _reevaluate(target: Target, ensemble: Ensemble, count: int | None) -> Ensemble:
    particles = target.evaluate(ensemble.particles.position[:count])
    invalid = jnp.isinf(particles.potential)
    return _note(ensemble, Trouble.NO_START, jnp.all(invalid))._replace(
        particles=_overwrite(ensemble.particles, replace_strays(particles, invalid)),
        checksum=target.checksum(),
        num_evaluations=ensemble.num_evaluations
        + count_evaluations(particles.outcome, invalid.size),
    )


def refresh(method: Method, target: Target, ensemble: Ensemble, num_chains: int) -> Ensemble:
    """Recompute what is cached at the particles that still move, after an expected change."""
    all_move = ensemble.is_warming_up | method.interacting
    ensemble = when(all_move, partial(_reevaluate, target, count=None), ensemble)
    ensemble = when(~all_move, partial(_reevaluate, target, count=num_chains), ensemble)
    return ensemble._replace(warmup=method.forget(ensemble.warmup, jnp.array(False)))


def check_data(
    method: Method, target: Target, ensemble: Ensemble, count: int | None = None
) -> Ensemble:
    """Recompute what is cached at the first particles, and note it if the potentials changed."""
    new = _reevaluate(target, ensemble, count)
    before, after = ensemble.particles.potential, new.particles.potential
    if (anchor := method.anchor(ensemble.warmup)) is not None:
        before, after = anchor.potential, target.evaluate(anchor.position).potential
    changed = jnp.any(jnp.abs(after - before) > rounding(target, before)) & (ensemble.iteration > 0)
    new = new._replace(warmup=method.forget(new.warmup, changed))
    return _note(new, Trouble.NEW_DATA, changed)
