"""The potential for code on the host: at any number of points, from one compiled function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbsample.compiling import compiled
from cbsample.particles import count_evaluations
from cbsample.targets.target import Target

# Small chunks waste little on padding. A simulator's padding is free, and its workers want more.
_BATCH, _CHUNK, _SIMULATOR_BATCH = 256, 8, 64


class Paid(NamedTuple):
    """A batch of a simulator's results, kept so that a resumed run need not pay again."""

    position: np.ndarray
    potential: np.ndarray
    cost: int


def _evaluate(target: Target, chunks: Array, count: Any) -> tuple[Array, Array | None, Array]:
    """Potentials, gradients and the cost, of the first `count` chunks."""

    def evaluate(position: Array) -> tuple:
        found = target.evaluate(position)
        return found.potential, found.gradient, count_evaluations(found.outcome, len(position))

    def fill(index: Array, results: tuple) -> tuple:
        return jax.tree.map(lambda a, b: a.at[index].set(b), results, evaluate(chunks[index]))

    shapes = jax.eval_shape(evaluate, chunks[0])
    empty = jax.tree.map(lambda x: jnp.zeros((len(chunks), *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, count, fill, empty)


_evaluate_compiled = compiled(_evaluate)


def evaluate_traced(target: Target, dtype: Any, points: Array) -> tuple[Array, Any, Array]:
    """As `Oracle.evaluate`, with the cost, inside compiled code. The points fill whole chunks."""
    cast = points.astype(dtype)
    is_real = jnp.isfinite(cast).all(axis=1)
    order = jnp.argsort(~is_real)
    chunks = cast[jnp.where(is_real[order], order, order[0])].reshape(-1, _CHUNK, cast.shape[1])
    potential, gradient, cost = _evaluate(target, chunks, -(-is_real.sum() // _CHUNK))
    rows = jnp.cumsum(is_real) - 1
    potential = jnp.where(is_real, potential.ravel()[rows], jnp.inf).astype(points.dtype)
    if gradient is not None:
        gradient = gradient.reshape(points.shape)[rows].astype(points.dtype)
    return potential, gradient, cost.sum()


class Oracle:
    def __init__(
        self,
        target: Target,
        has_gradient: bool,
        paid: tuple[Paid, ...] = (),
        after_batch: Callable[[Paid], None] = lambda _: None,
    ) -> None:
        self.target, self.has_gradient, self.dimension = target, has_gradient, target.layout.size
        self.dtype = jax.dtypes.canonicalize_dtype(float)
        self.cost = 0
        self.batch, self.chunk = (_SIMULATOR_BATCH,) * 2 if target.simulators else (_BATCH, _CHUNK)
        self._paid = {batch.position.tobytes(): batch for batch in paid}
        self._known: dict[bytes, float] = {}
        self._after_batch = after_batch

    def potential(self, points: np.ndarray) -> np.ndarray:
        """At points with any leading shape."""
        return self.evaluate(points.reshape(-1, self.dimension))[0].reshape(points.shape[:-1])

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Potentials, and gradients if there are any. A point that is not finite costs nothing."""
        with np.errstate(over="ignore"):
            points = points.astype(self.dtype)
        potential, gradient = np.full(len(points), np.inf), np.zeros(points.shape)
        is_wanted = np.isfinite(points).all(axis=1)
        for row in np.flatnonzero(is_wanted) if self._known else ():
            if (known := self._known.get(points[row].tobytes())) is not None:
                potential[row], is_wanted[row] = known, False
        real = np.flatnonzero(is_wanted)
        for start in range(0, len(real), self.batch):
            rows = real[start : start + self.batch]
            values, slopes = self._evaluate_batch(points[rows])
            potential[rows] = values[: len(rows)]
            if self.has_gradient:
                gradient[rows] = np.asarray(slopes).reshape(self.batch, -1)[: len(rows)]
        self.remember(points[real], potential[real])
        return potential, gradient

    def remember(self, points: np.ndarray, potential: np.ndarray) -> None:
        """So that a simulator is not called twice at one point."""
        if self.target.simulators:
            keys = map(np.ndarray.tobytes, points.astype(self.dtype))
            self._known.update(zip(keys, potential.tolist(), strict=True))

    def _evaluate_batch(self, points: np.ndarray) -> tuple[np.ndarray, Any]:
        padded = np.empty((self.batch, self.dimension), self.dtype)
        padded[:] = np.nan if self.target.simulators else points[0]
        padded[: len(points)] = points
        if self._paid and (known := self._paid.get(padded.tobytes())) is not None:
            self.cost += known.cost
            return known.potential, None
        chunks = padded.reshape(-1, self.chunk, self.dimension)
        count = -(-len(points) // self.chunk)
        potential, gradient, cost = _evaluate_compiled(self.target, chunks, count)
        batch = Paid(padded, np.asarray(potential).ravel(), int(np.asarray(cost).sum()))
        self.cost += batch.cost
        self._after_batch(batch)
        return batch.potential, gradient
