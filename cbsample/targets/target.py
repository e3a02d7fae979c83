"""The potential as the dynamics see it: flat, batched, and +inf wherever it is invalid."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbsample.errors import NoGradientError
from cbsample.particles import Particles, PyTree, when
from cbsample.simulators.simulator import Simulator
from cbsample.targets import trace_cache
from cbsample.targets.program import Program

Differentiation = Literal["reverse", "forward"] | None
# Maps unconstrained values to the potential, and to the values that are reported as a draw.
Density = Callable[[PyTree], tuple[Array, PyTree]]

# Stock MCMC takes a checksum at each step, which with batches must not cost O(rows).
CHECKED_VALUES = 4096
_POINTS_AT_ONCE = 256
_NOT_DIFFERENTIABLE = (
    "JAX cannot differentiate the model. Use `CBS`, which needs no gradient, or for a "
    "`while_loop` pass `forward_mode_differentiation=True`."
)


@dataclass(frozen=True)
class Layout:
    """How a pytree of unconstrained values lies in a flat vector. Leading axes pass through."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, values: PyTree, batch_ndim: int = 0) -> Layout:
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


def differentiate(
    density: Callable[..., tuple[Array, PyTree]], differentiation: Differentiation
) -> Callable[..., Particles]:
    """Evaluate a density of a flat position, and perhaps more arguments, with its gradient."""

    def checked(position: Array, *rest: Any) -> tuple[Array, tuple[Array, PyTree]]:
        potential, sites = density(position, *rest)
        potential = jnp.asarray(potential, position.dtype)
        return potential, (potential, sites)

    def evaluate(position: Array, *rest: Any) -> Particles:
        if differentiation is None:
            gradient, (potential, sites) = None, checked(position, *rest)[1]
        else:
            derivative = jax.grad if differentiation == "reverse" else jax.jacfwd
            gradient, (potential, sites) = derivative(checked, has_aux=True)(position, *rest)
        return Particles(position, potential, gradient, sites)

    return evaluate


def trace_derivative(
    function: Callable, derivative: Callable, arguments: Any, failure: str = _NOT_DIFFERENTIABLE
) -> Program:
    """Trace `derivative`, which calls the user's `function`. A tuple holds several `arguments`."""

    def spread(call: Callable) -> Callable:
        return (lambda given: call(*given)) if isinstance(arguments, tuple) else call

    # This trace also raises the function's own errors, so any later one is the derivative's.
    may_be_stale = trace_cache.may_be_stale(spread(function), arguments)
    try:
        with trace_cache.bypassed() if may_be_stale else nullcontext():
            return Program.trace(spread(derivative), arguments)
    except NoGradientError:
        raise
    except (ValueError, TypeError, NotImplementedError) as error:
        raise ValueError(failure) from error


def mark_invalid(particles: Particles) -> Particles:
    """Give potential +inf and gradient zero to each point where anything is not finite."""
    position, potential, gradient, *_ = particles
    valid = jnp.isfinite(potential) & jnp.all(jnp.isfinite(position), axis=1)
    if gradient is not None:
        valid &= jnp.all(jnp.isfinite(gradient), axis=1)
        gradient = jnp.where(valid[:, None], gradient, 0)
    return particles._replace(potential=jnp.where(valid, potential, jnp.inf), gradient=gradient)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    """A density traced on its data. Passing it to a jitted function passes the data."""

    program: Program
    layout: Layout = field(metadata={"static": True})

    tolerance: ClassVar[float] = 1e-3  # a change in the potential that does not matter
    # For error messages.
    value_name: ClassVar[str] = "potential"
    gradient_hint: ClassVar[str] = "`CBS` needs no gradient."

    @classmethod
    def trace(cls, density: Density, layout: Layout, differentiation: Differentiation) -> Target:
        def flat_density(position: Array) -> tuple[Array, PyTree]:
            potential, sites = density(layout.unflatten(position))
            if jnp.shape(potential) != ():
                raise ValueError(
                    f"The potential must be a scalar, but it has shape {jnp.shape(potential)}. "
                    "Write `potential_fn` for one point, and sum its terms."
                )
            return potential, sites

        point = jax.ShapeDtypeStruct((layout.size,), jnp.result_type(float))
        evaluate = differentiate(flat_density, differentiation)
        return Target(trace_derivative(flat_density, evaluate, point), layout)

    @property
    def carries_sites(self) -> bool:
        """Whether reported values travel with the particles, to spare a second host call."""
        return self.program.structure.calls_host

    @property
    def simulators(self) -> tuple[Simulator, ...]:
        return self.program.structure.simulators

    def checksum(self) -> Array:
        return self.program.checksum()

    def evaluate_as_is(self, position: Array) -> Particles:
        return self.program.map(position)

    def evaluate(self, position: Array) -> Particles:
        particles = mark_invalid(self.evaluate_as_is(position))
        if not self.carries_sites:
            return particles._replace(sites=None)
        # XLA would compute the whole potential again for each site that a Metropolis test selects.
        # A loop of one trip prevents that, and `optimization_barrier` does not.
        potential = particles.potential
        is_true = ~jnp.isnan(potential[0])
        return particles._replace(
            potential=when(is_true, lambda _: potential, jnp.zeros_like(potential))
        )

    def of_rows(self, rows: Array) -> Target:
        return self

    def constrain(self, particles: Particles) -> PyTree:
        """The values that are reported: latent sites on their supports, and deterministic ones."""
        if self.carries_sites:
            return particles.sites
        return self.program.map(particles.position).sites


@jax.jit
def evaluate_in_chunks(target: Target, position: Array) -> tuple[Array, Array]:
    """The potential and the gradient at any number of points."""

    def one(point: Array) -> tuple[Array, Array]:
        found = target.evaluate(point[None])
        return found.potential[0], found.gradient[0]

    return jax.lax.map(one, position, batch_size=_POINTS_AT_ONCE)
