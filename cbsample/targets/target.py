"""The potential as the dynamics see it: flat, batched, and +inf wherever it is invalid."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbsample.particles import Particles, PyTree
from cbsample.targets import trace_cache
from cbsample.targets.program import Program

Differentiation = Literal["reverse", "forward"] | None
# Maps unconstrained values to the potential, and to the values that are reported as a draw.
Density = Callable[[PyTree], tuple[Array, PyTree]]


@dataclass(frozen=True)
class Layout:
    """How a pytree of unconstrained values lies in a flat vector. Leading axes pass through."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, values: PyTree, batch_ndim: int = 0) -> "Layout":
        leaves, tree = jax.tree.flatten(values)
        return cls(tree, tuple(np.shape(leaf)[batch_ndim:] for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def flatten(self, values: PyTree, batch_shape: tuple[int, ...] = ()) -> Array:
        pieces = [
            jnp.reshape(jnp.asarray(leaf, float), (*batch_shape, math.prod(shape)))
            for leaf, shape in zip(self.tree.flatten_up_to(values), self.shapes, strict=True)
        ]
        return jnp.concatenate(pieces, axis=-1)

    def unflatten(self, flat: Any) -> PyTree:
        leaves, start = [], 0
        for shape in self.shapes:
            end = start + math.prod(shape)
            leaves.append(flat[..., start:end].reshape(flat.shape[:-1] + shape))
            start = end
        return self.tree.unflatten(leaves)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    """A density traced on its data. Passing it to a jitted function passes the data."""

    program: Program
    layout: Layout = field(metadata={"static": True})

    @classmethod
    def trace(cls, density: Density, layout: Layout, differentiation: Differentiation) -> "Target":
        def flat_density(position: Array) -> tuple[Array, tuple[Array, PyTree]]:
            potential, sites = density(layout.unflatten(position))
            if jnp.shape(potential) != ():
                raise ValueError(
                    f"The potential must be a scalar, but it has shape {jnp.shape(potential)}. "
                    "Write `potential_fn` for one point, and sum its terms."
                )
            potential = jnp.asarray(potential, position.dtype)
            return potential, (potential, sites)

        def evaluate(position: Array) -> Particles:
            if differentiation is None:
                gradient, (potential, sites) = None, flat_density(position)[1]
            else:
                derivative = jax.grad if differentiation == "reverse" else jax.jacfwd
                gradient, (potential, sites) = derivative(flat_density, has_aux=True)(position)
            return Particles(position, potential, gradient, sites)

        point = jax.ShapeDtypeStruct((layout.size,), jnp.result_type(float))
        # This trace also raises the model's own errors, so any later one is the derivative's.
        may_be_stale = trace_cache.may_be_stale(flat_density, point)
        try:
            with trace_cache.bypassed() if may_be_stale else nullcontext():
                return cls(Program.trace(evaluate, point), layout)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ValueError(
                "JAX cannot differentiate the model. Use `CBS`, which needs no gradient, or for a "
                "`while_loop` pass `forward_mode_differentiation=True`."
            ) from error

    @property
    def carries_sites(self) -> bool:
        """Whether reported values travel with the particles, to spare a second host call."""
        return self.program.structure.calls_host

    def evaluate(self, position: Array) -> Particles:
        _, potential, gradient, sites = _map(self.program, position)
        valid = jnp.isfinite(potential) & jnp.all(jnp.isfinite(position), axis=1)
        if gradient is not None:
            valid &= jnp.all(jnp.isfinite(gradient), axis=1)
            gradient = jnp.where(valid[:, None], gradient, 0)
        potential = jnp.where(valid, potential, jnp.inf)
        return Particles(position, potential, gradient, sites if self.carries_sites else None)

    def constrain(self, particles: Particles) -> PyTree:
        """The values that are reported: latent sites on their supports, and deterministic ones."""
        if self.carries_sites:
            return particles.sites
        return _map(self.program, particles.position).sites


# Jitted so that each batch shape is traced once, however many loops evaluate it.
_map = jax.jit(Program.map)
