"""An ensemble of evaluated points, and the array helpers that every layer uses on it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

type PyTree = Any


class Outcome:
    """What became of the simulator calls for a point."""

    SKIPPED, RETURNED, FAILED = range(3)


class Particles(NamedTuple):
    """N points in d unconstrained dimensions. The potential is +inf where a point is invalid."""

    position: Array  # (N, d)
    potential: Array  # (N,)
    gradient: Any = None  # (N, d), for methods that differentiate
    sites: PyTree = None  # constrained values, carried only when recomputing them calls the host
    outcome: Any = None  # (N,), if the potential calls a simulator

    def take(self, rows: Array | slice) -> Particles:
        return jax.tree.map(lambda leaf: leaf[rows], self)


# Maps all positions at once, so a particle's drift may depend on the others.
Evaluate = Callable[[Array], Particles]


class Separable(Protocol):
    """A potential that each particle has alone, so that some can be evaluated without the rest."""

    def evaluate(self, position: Array, /) -> Particles: ...

    def of_rows(self, rows: Array) -> Separable: ...


class Known(NamedTuple):
    """What can be said of points without calling a simulator."""

    prior: Array  # (N,) the potential's terms that need none; where it is +inf, so is the whole
    natural: Array  # (N, d) the points on the constrained scale


Inspect = Callable[[Array], Known]


class StepInfo(NamedTuple):
    """What one step did to each particle."""

    accept_prob: Array  # (N,)
    diverging: Array  # (N,)
    cost: Array  # evaluations per particle, a scalar
    outcome: Any = None  # of each proposal, if the potential calls a simulator

    @classmethod
    def idle(cls, particles: Particles) -> StepInfo:
        ones = jnp.ones_like(particles.potential)
        return cls(ones, ones < 0, jnp.int32(0), jax.tree.map(jnp.zeros_like, particles.outcome))


def count_evaluations(outcome: Any, otherwise: Array | int) -> Array | int:
    """With a simulator, only the points that it was called on count."""
    return otherwise if outcome is None else jnp.sum(outcome != Outcome.SKIPPED, dtype=jnp.int32)


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over a pytree. The condition is a scalar or indexes the leading axis."""

    def choose(a: Array, b: Array) -> Array:
        trailing = (1,) * (jnp.ndim(a) - jnp.ndim(condition))
        return jnp.where(jnp.reshape(condition, jnp.shape(condition) + trailing), a, b)

    return jax.tree.map(choose, if_true, if_false)


def when[T](condition: Array, update: Callable[[T], T], state: T) -> T:
    """Apply `update` only if `condition` holds.

    Under `jax.vmap`, `lax.cond` runs both branches always. A loop of at most one trip does not.
    """
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.array(False), update(carry[1])),
        (condition, state),
    )[1]


def replace_strays[T](particles: T, stray: Array) -> T:
    """Overwrite each stray with a copy of a kept particle, using the kept ones in turn."""
    rows = jnp.arange(stray.size)
    kept = jnp.nonzero(~stray, size=stray.size)[0]
    donor = kept[(jnp.cumsum(stray) - 1) % jnp.maximum(jnp.sum(~stray), 1)]
    return jax.tree.map(lambda leaf: leaf[jnp.where(stray, donor, rows)], particles)
