"""Snapshots of warm-up: every step at first, and then eight each time that its length doubles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbsample.kernels.ensemble import Ensemble
from cbsample.methods.base import Method

_MOST_VALUES = 2**15  # in a snapshot; of a larger ensemble it has the first particles


class Snapshots(NamedTuple):
    """One snapshot, or several along a leading axis."""

    iteration: Any
    position: Any
    objective: Any
    accept_prob: Any  # the mean
    step_size: Any  # NaN where the method has none
    ensemble: Any = None  # its number, on the host

    def take(self, rows: Any) -> Snapshots:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], self)


def is_due(iteration: Array) -> Array:
    spacing = 1 << jnp.maximum(28 - lax.clz(iteration), 0)
    return iteration % spacing == 0


def snapshot(method: Method, ensemble: Ensemble) -> Snapshots:
    position = ensemble.particles.position
    return Snapshots(
        ensemble.iteration,
        position[: max(2, _MOST_VALUES // position.shape[1])],
        ensemble.objective,
        jnp.mean(ensemble.info.accept_prob),
        method.step_size(ensemble.particles, ensemble.warmup, ensemble.iteration),
    )


def latest(iterations: np.ndarray, steps: Any) -> Any:
    """The snapshot that holds at each step. A settled ensemble rests while the others go on."""
    return np.maximum(iterations.searchsorted(steps, "right") - 1, 0)


def join(parts: Sequence[Snapshots]) -> Snapshots:
    """An ensemble may have grown on starting again, and then its first particles are kept."""
    count = min(part.position.shape[1] for part in parts)
    parts = [part._replace(position=part.position[:, :count]) for part in parts]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def by_ensemble(parts: Sequence[Snapshots]) -> list[Snapshots]:
    """Where an ensemble started again, only the later snapshots of those steps remain."""
    whole, result = join(parts), []
    for number in np.unique(whole.ensemble):
        own = whole.take(whole.ensemble == number)
        earliest_to_come = np.minimum.accumulate(own.iteration[::-1])[::-1]
        result.append(own.take(own.iteration < np.append(earliest_to_come[1:], np.inf)))
    return result
