"""The life of one ensemble, whatever its method: start, warm up, freeze, advance.

Stock `MCMC` reaches these functions through `EnsembleKernel.sample`, one step at a time.
`cbsample.MCMC` loops over them directly.
"""

import enum
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.particles import Evaluate, Particles, StepInfo, T, replace_strays, when
from cbsample.targets.starts import Start, find_starts
from cbsample.targets.target import Target


class Method(ABC):
    """A step and its warm-up. Subclasses are pytrees, so their numbers are not compiled in.

    The warm-up state is the method's own, and has a boolean `settled`.
    """

    # Whether all particles must go on moving after warm-up, or only the reported ones.
    interacting: ClassVar[bool] = False

    @abstractmethod
    def default_num_particles(self, dimension: int) -> int: ...

    def min_num_particles(self, dimension: int) -> int:
        return 4

    def patience(self, dimension: int) -> int:
        """The warm-up steps after which waiting longer is unlikely to help."""
        return 2**30

    def max_cost(self, warmup: Any, tuning: bool) -> Array:
        """The most evaluations per particle that the next `warmup_step`, or `step`, can take."""
        return jnp.int32(1)

    def log_volume(self, warmup: Any) -> Array:
        """Half the log determinant of the posterior's covariance, or NaN if it is unknown."""
        return jnp.array(jnp.nan)

    def has_diverged(self, info: StepInfo) -> Array:
        return jnp.array(False)

    @abstractmethod
    def init(self, particles: Particles) -> Any: ...

    @abstractmethod
    def warmup_step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, Any, StepInfo]: ...

    @abstractmethod
    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, StepInfo]: ...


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
    zero = jnp.int32(0)
    ensemble = Ensemble(
        particles=particles,
        warmup=method.init(particles),
        info=StepInfo(jnp.ones(num_particles), jnp.zeros(num_particles, bool), zero),
        iteration=zero,
        num_warmup=jnp.int32(num_warmup),
        num_evaluations=cost,
        checksum=target.program.checksum(),
        trouble=zero,
        announced=zero,
    )
    ensemble = _note(ensemble, Trouble.NO_START, jnp.isinf(particles.potential[0]))
    # A weakly typed leaf would turn strong in the first step, and compile the step a second time.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), ensemble)


def _overwrite(old: T, new: T) -> T:
    """Write the rows of `new` over the first rows of `old`."""
    return jax.tree.map(
        lambda a, b: b if a.shape == jnp.shape(b) else a.at[: len(b)].set(b), old, new
    )


def _after_step(method: Method, ensemble: Ensemble, moved: Particles, info: StepInfo) -> Ensemble:
    return _note(ensemble, Trouble.DIVERGED, method.has_diverged(info))._replace(
        particles=_overwrite(ensemble.particles, moved),
        info=_overwrite(ensemble.info, info),
        iteration=ensemble.iteration + 1,
        num_evaluations=ensemble.num_evaluations + len(moved.position) * info.cost,
    )


def warm_up(key: Array, method: Method, target: Target, ensemble: Ensemble) -> Ensemble:
    """Move every particle, and tune."""
    moved, warmup, info = method.warmup_step(
        key, target.evaluate, ensemble.particles, ensemble.warmup, ensemble.iteration
    )
    return _after_step(method, ensemble._replace(warmup=warmup), moved, info)


def advance(
    key: Array, method: Method, target: Target, ensemble: Ensemble, num_chains: int
) -> Ensemble:
    """Move the reported particles under frozen tuning. The others rest, unless they interact."""
    moving = ensemble.particles.take(slice(None if method.interacting else num_chains))
    moved, info = method.step(key, target.evaluate, moving, ensemble.warmup, ensemble.iteration)
    ensemble = _note(ensemble, Trouble.UNSETTLED, ~ensemble.warmup.settled)
    # Neighbouring floats this far apart put visible noise into the Metropolis test.
    spacing = jnp.min(jnp.abs(moved.potential)) * jnp.finfo(moved.potential.dtype).eps
    ensemble = _note(ensemble, Trouble.IMPRECISE, spacing > 0.25)
    return _after_step(method, ensemble, moved, info)


def _reevaluate(target: Target, ensemble: Ensemble, count: int | None) -> Ensemble:
    particles = target.evaluate(ensemble.particles.position[:count])
    invalid = jnp.isinf(particles.potential)
    return _note(ensemble, Trouble.NO_START, jnp.all(invalid))._replace(
        particles=_overwrite(ensemble.particles, replace_strays(particles, invalid)),
        checksum=target.program.checksum(),
        num_evaluations=ensemble.num_evaluations + invalid.size,
    )


def refresh(method: Method, target: Target, ensemble: Ensemble, num_chains: int) -> Ensemble:
    """Recompute what is cached at the particles that still move, after an expected change."""
    all_move = ensemble.is_warming_up | method.interacting
    ensemble = when(all_move, partial(_reevaluate, target, count=None), ensemble)
    return when(~all_move, partial(_reevaluate, target, count=num_chains), ensemble)


def check_data(target: Target, ensemble: Ensemble) -> Ensemble:
    """Recompute what is cached at the particles, and note it if the potentials have changed."""
    new = _reevaluate(target, ensemble, None)
    before, after = ensemble.particles.potential, new.particles.potential
    rounding = 1e-3 + 100 * jnp.finfo(before.dtype).eps * jnp.abs(before)
    changed = jnp.any(jnp.abs(after - before) > rounding) & (ensemble.iteration > 0)
    return _note(new, Trouble.NEW_DATA, changed)
