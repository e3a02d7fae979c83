"""A model with subsampled plates, evaluated on batches or by a pass over its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.particles import Particles, PyTree
from cbsample.targets.model import BoundModel
from cbsample.targets.rows import Rows
from cbsample.targets.target import (
    CHECKED_VALUES,
    Differentiation,
    Target,
    differentiate,
    mark_invalid,
    trace_derivative,
)

Batch = tuple[Array, ...]  # row indices, for each plate


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SubsampledTarget(Target):
    """The likelihood counts as `num_rows` rows of each plate, if it has that many."""

    num_rows: Array
    plates: tuple[Rows, ...] = field(metadata={"static": True})

    gradient_hint = "Without `subsample_size`, `CBS` could sample it."

    @classmethod
    def of(cls, model: BoundModel, differentiation: Differentiation) -> SubsampledTarget:
        layout, plates = model.layout, tuple(model.subsampled.values())

        def density(position: Array, batch: Batch, num_rows: Array) -> tuple[Array, PyTree]:
            return model.batch_density(layout.unflatten(position), batch, num_rows)

        num_rows = jnp.asarray(max(rows.size for rows in plates), float)
        example = jnp.zeros(layout.size), tuple(rows.first_batch() for rows in plates), num_rows
        program = trace_derivative(density, differentiate(density, differentiation), example)
        return cls(program, layout, num_rows, plates)

    @property
    def size(self) -> int:
        return max(rows.size for rows in self.plates)

    @property
    def num_batches(self) -> int:
        return max(rows.num_batches for rows in self.plates)

    @property
    def carries_sites(self) -> bool:
        return False

    def tempered(self, num_rows: Array) -> SubsampledTarget:
        return replace(self, num_rows=jnp.minimum(num_rows, self.size))

    def checksum(self) -> Array:
        return self.program.checksum(CHECKED_VALUES)

    def draw_batch(self, key: Array, num_particles: int) -> Batch:
        """Each particle gets its own, so that batch noise does not move them all together."""
        keys = jax.random.split(key, len(self.plates))
        return tuple(
            rows.draw(k, (num_particles,)) for rows, k in zip(self.plates, keys, strict=True)
        )

    def evaluate_batch(self, position: Array, batch: Batch) -> Particles:
        return mark_invalid(self._on_batch(position, batch)._replace(sites=None))

    def evaluate_as_is(self, position: Array) -> Particles:
        """From a fixed subset of as many rows as the likelihood counts."""

        def terms(batch: Batch) -> Array:
            found = self._on_batch(position, batch)
            return jnp.column_stack([found.potential, found.gradient])

        total = jnp.stack(self._passes(terms, whole_batches=False)).sum(axis=0)
        if others := len(self.plates) - 1:  # each pass held them at their first batches
            total -= others * terms(self._first_batch())
        return Particles(position, total[:, 0], total[:, 1:])

    def batch_variance(self, start: Array, end: Array, project: Callable[[Array], Array]) -> Array:
        """How much the change in gradient from `start` to `end`, projected, varies by batch.

        It takes a pass, because a few rows may cause most of it.
        """
        both = jnp.concatenate([start, end])

        def moments(batch: Batch) -> tuple[Array, Array]:
            gradient = self._on_batch(both, batch).gradient
            change = project(gradient[len(start) :] - gradient[: len(start)])
            return change, change**2

        passes = self._passes(moments, whole_batches=True)
        return jnp.stack([square - mean**2 for mean, square in passes]).sum(axis=0)

    def constrain(self, particles: Particles) -> PyTree:
        return self._on_batch(particles.position, self._first_batch()).sites

    def _first_batch(self) -> Batch:
        return tuple(rows.first_batch() for rows in self.plates)

    def _on_batch(self, position: Array, batch: Batch) -> Particles:
        batch_axis = 0 if batch[0].ndim > 1 else None
        return self.program.map((position, batch, self.num_rows), (0, batch_axis, None))

    def _passes[T](self, function: Callable[[Batch], T], whole_batches: bool) -> list[T]:
        """For each plate, the mean of `function` over its batches."""
        first = self._first_batch()

        def varying(plate: int, indices: Array) -> T:
            return function((*first[:plate], indices, *first[plate + 1 :]))

        return [
            rows.average(partial(varying, plate), self.num_rows, whole_batches)
            for plate, rows in enumerate(self.plates)
        ]
