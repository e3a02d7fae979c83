"""The life of one ensemble, whatever its method: start, warm up, freeze, advance.

Stock `MCMC` reaches these functions through `EnsembleKernel.sample`, one step at a time.
`cbsample.MCMC` loops over them directly.
"""

import enum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.methods.base import Method
from cbsample.particles import Particles, StepInfo, T, replace_strays, when
from cbsample.targets.starts import Start, find_starts
from cbsample.targets.target import Target


class Trouble(enum.IntFlag):
    """What has gone wrong with an ensemble. The fatal kinds have the highest values."""

    UNSETTLED = enum.auto()
    NEW_DATA = enum.auto()
    IMPRECISE = enum.auto()
    DIVERGED = enum.auto()
    NO_START = enum.auto()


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

    @property
    def is_warming_up(self) -> Array:
        return ~self.warmup.settled & (self.iteration < self.num_warmup)


def _note(ensemble: Ensemble, trouble: Trouble, happened: Array) -> Ensemble:
    return ensemble._replace(trouble=ensemble.trouble | happened * int(trouble))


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
    # A weakly typed leaf would turn strong in the first step, and compile the step a second time.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), ensemble)


def _overwrite(old: T, new: T) -> T:
    """Write the rows of `new` over the first rows of `old`."""
    return jax.tree.map(
        lambda a, b: b if a.shape == jnp.shape(b) else a.at[: len(b)].set(b), old, new
    )


def _after_step(
    method: Method, ensemble: Ensemble, moved: Particles, warmup: Any, info: StepInfo
) -> Ensemble:
    return _note(ensemble, Trouble.DIVERGED, method.has_diverged(info, warmup))._replace(
        particles=_overwrite(ensemble.particles, moved),
        warmup=_overwrite(ensemble.warmup, warmup),
        info=_overwrite(ensemble.info, info),
        objective=method.objective(moved, warmup),
        iteration=ensemble.iteration + 1,
        num_evaluations=ensemble.num_evaluations + len(moved.position) * info.cost,
    )


def warm_up(key: Array, method: Method, target: Target, ensemble: Ensemble) -> Ensemble:
    """Move every particle, and tune."""
    step = method.warmup_step(key, target, ensemble.particles, ensemble.warmup, ensemble.iteration)
    return _after_step(method, ensemble, *step)


def advance(
    key: Array, method: Method, target: Target, ensemble: Ensemble, num_chains: int
) -> Ensemble:
    """Move the reported particles under frozen tuning. The others rest, unless they interact."""
    moving = ensemble.particles.take(slice(None if method.interacting else num_chains))
    moved, warmup, info = method.step(key, target, moving, ensemble.warmup, ensemble.iteration)
    ensemble = _note(ensemble, Trouble.UNSETTLED, ~ensemble.warmup.settled)
    if method.is_exact:
        # Neighbouring floats this far apart put visible noise into the Metropolis test.
        spacing = jnp.min(jnp.abs(moved.potential)) * jnp.finfo(moved.potential.dtype).eps
        ensemble = _note(ensemble, Trouble.IMPRECISE, spacing > 0.25)
    return _after_step(method, ensemble, moved, warmup, info)


def _reevaluate(target: Target, ensemble: Ensemble, count: int | None) -> Ensemble:
    particles = target.evaluate(ensemble.particles.position[:count])
    invalid = jnp.isinf(particles.potential)
    return _note(ensemble, Trouble.NO_START, jnp.all(invalid))._replace(
        particles=_overwrite(ensemble.particles, replace_strays(particles, invalid)),
        checksum=target.checksum(),
        num_evaluations=ensemble.num_evaluations + invalid.size,
    )


def refresh(method: Method, target: Target, ensemble: Ensemble, num_chains: int) -> Ensemble:
    """Recompute what is cached at the particles that still move, after an expected change."""
    all_move = ensemble.is_warming_up | method.interacting
    ensemble = when(all_move, partial(_reevaluate, target, count=None), ensemble)
    ensemble = when(~all_move, partial(_reevaluate, target, count=num_chains), ensemble)
    return ensemble._replace(warmup=method.forget(ensemble.warmup, jnp.array(False)))


def check_data(method: Method, target: Target, ensemble: Ensemble) -> Ensemble:
    """Recompute what is cached at the particles, and note it if the potentials have changed."""
    new = _reevaluate(target, ensemble, None)
    before, after = ensemble.particles.potential, new.particles.potential
    if (anchor := method.anchor(ensemble.warmup)) is not None:
        before, after = anchor.potential, target.evaluate(anchor.position).potential
    rounding = target.tolerance + 100 * jnp.finfo(before.dtype).eps * jnp.abs(before)
    changed = jnp.any(jnp.abs(after - before) > rounding) & (ensemble.iteration > 0)
    new = new._replace(warmup=method.forget(new.warmup, changed))
    return _note(new, Trouble.NEW_DATA, changed)
