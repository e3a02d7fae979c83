"""A functional as the dynamics see it: every particle's potential is F, and its drift is N∇ᵢF."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.functionals.base import Functional, check_rows
from cbsample.keys import EXAMPLE_KEY, new_key, usual_key
from cbsample.particles import Particles, PyTree
from cbsample.targets.batching import gathered, sharded
from cbsample.targets.program import Program
from cbsample.targets.rows import Rows
from cbsample.targets.target import (
    CHECKED_VALUES,
    Differentiation,
    Layout,
    Target,
    differentiate,
    mark_invalid,
    trace_derivative,
)

_VALUES_AT_ONCE = 2**20  # particles × rows, in a pass over the data
_NOT_DIFFERENTIABLE = (
    "JAX cannot differentiate the functional. Write it with `jax.numpy`, and for a `while_loop` "
    "pass `forward_mode_differentiation=True`."
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective(Target):
    """Each program takes the positions, and row indices or a stream's key."""

    batch_program: Program | None
    scale: Array
    chunks: Rows | None = field(metadata={"static": True})  # of a pass over the data
    batches: Rows | None = field(metadata={"static": True})

    tolerance = 0.0  # a functional has no natural unit
    value_name = "functional"
    gradient_hint = "A norm or a distance has no gradient at zero: add a constant under the root."

    @classmethod
    def of(
        cls,
        functional: Functional,
        args: tuple,
        kwargs: dict[str, Any],
        layout: Layout,
        num_particles: int,
        batch_size: int | None,
        differentiation: Differentiation,
    ) -> Objective:
        def trace(pick: Callable[[Array], tuple], choice: Array) -> Program:
            def value(position: Array, choice: Array) -> tuple[Array, None]:
                particles = layout.unflatten(position)
                loss = functional.loss(particles, *pick(choice), *args, **kwargs)
                if jnp.shape(loss) != ():
                    raise ValueError(
                        f"The functional must be a scalar, but it has shape {jnp.shape(loss)}. "
                        "Take the mean over the particles, and over the batch."
                    )
                return loss + functional.penalty(particles), None

            example = jax.ShapeDtypeStruct((num_particles, layout.size), jnp.result_type(float))
            derivative = differentiate(value, differentiation)
            return trace_derivative(value, derivative, (example, choice), _NOT_DIFFERENTIABLE)

        scale = jnp.broadcast_to(jnp.asarray(functional.scale, float), (layout.size,))
        if functional.data is None:
            stream = functional.stream
            program = trace(lambda key: (stream(usual_key(key)),) if stream else (), EXAMPLE_KEY)
            return cls(program, layout, None, scale, None, None)

        size = check_rows("`data`", functional.data)
        with jax.ensure_compile_time_eval():  # one copy, for both programs
            data = jax.tree.map(jnp.array, functional.data)

        def trace_rows(rows: Rows) -> Program:
            return trace(lambda i: (jax.tree.map(lambda x: x[i], data),), rows.first_batch())

        num_chunks = -(-size * num_particles // _VALUES_AT_ONCE)
        chunks = Rows(size, -(-size // num_chunks))
        batches = None if batch_size is None else Rows(size, min(batch_size, size))
        batch_program = None if batches is None else trace_rows(batches)
        return cls(trace_rows(chunks), layout, batch_program, scale, chunks, batches)

    @property
    def num_batches(self) -> int:
        return 1 if self.batches is None else self.batches.num_batches

    @property
    def carries_sites(self) -> bool:
        return False

    def checksum(self) -> Array:
        return super().checksum() if self.batches is None else self.program.checksum(CHECKED_VALUES)

    def draw_batch(self, key: Array, num_particles: int) -> Array:
        """One for all particles, since each one's drift needs the others' terms on it."""
        return key if self.batches is None else self.batches.draw(key)

    def evaluate_batch(self, position: Array, batch: Array) -> Particles:
        terms = _terms(self.batch_program or self.program, position, batch)
        return _valid_together(_as_particles(position, *terms))

    def evaluate(self, position: Array) -> Particles:
        return _valid_together(self.evaluate_as_is(position))

    def evaluate_as_is(self, position: Array) -> Particles:
        """On all the data. A stream has no end, so it gives one fixed batch."""
        if self.chunks is None:
            return _as_particles(position, *_terms(self.program, position, new_key(0)))
        terms = self.chunks.average(lambda rows: _terms(self.program, position, rows))
        return _as_particles(position, *terms)

    def constrain(self, particles: Particles) -> PyTree:
        return self.layout.unflatten(particles.position)


@jax.jit
def _terms(program: Program, position: Array, choice: Array) -> tuple[Array, Array]:
    found = program((sharded(program.mesh, position), choice))
    return gathered(program.mesh, (found.potential, found.gradient))


def _as_particles(position: Array, value: Array, gradient: Array) -> Particles:
    return Particles(position, jnp.full(len(position), value), len(position) * gradient)


def _valid_together(particles: Particles) -> Particles:
    """Each drift depends on every position, so one invalid particle spoils them all."""
    valid = jnp.all(jnp.isfinite(particles.gradient) & jnp.isfinite(particles.position))
    return mark_invalid(
        particles._replace(potential=jnp.where(valid, particles.potential, jnp.inf))
    )
