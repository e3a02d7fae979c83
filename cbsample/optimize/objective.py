"""What is minimised: a function within bounds, or minus a model's log joint density."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.primitives import Messenger
from scipy.optimize import Bounds

from cbsample.particles import Particles, PyTree
from cbsample.targets.model import BoundModel
from cbsample.targets.problem import Problem
from cbsample.targets.simulated import SimulatedTarget
from cbsample.targets.target import Layout, Target


class Objective(NamedTuple):
    target: Target
    lower: Array
    upper: Array

    def reflect(self, position: Array) -> Array:
        """Mirror the box all over space, so that the swarm needs no walls."""
        lower, upper = self.lower, self.upper
        width = upper - lower
        folded = lower + width - jnp.abs((position - lower) % (2 * width) - width)
        once = jnp.where(position < lower, 2 * lower - position, 2 * upper - position)
        is_near = (lower <= once) & (once <= upper)  # folding a wide box rounds coarsely
        mirrored = jnp.clip(jnp.where(is_near | ~jnp.isfinite(folded), once, folded), lower, upper)
        return jnp.where((position < lower) | (position > upper), mirrored, position)

    def evaluate(self, position: Array) -> Particles:
        return self.target.evaluate(self.reflect(position))._replace(position=position)

    @jax.jit
    def report(self, particles: Particles) -> PyTree:
        return self.target.constrain(particles._replace(position=self.reflect(particles.position)))


class _WithoutJacobians(Messenger):
    """NumPyro adds each transform's Jacobian as a factor named like this."""

    def process_message(self, msg: dict[str, Any]) -> None:
        name = msg.get("name") or ""
        if msg["type"] == "sample" and name.startswith("_") and name.endswith("_log_det"):
            msg["fn"] = msg["fn"].mask(False)


class _RefuseSites(Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            raise ValueError(
                f"`fn` has the sample site '{msg['name']}', so it is a model. Leave out `x0`, and "
                "pass the model's data as `args` and any start as `init_strategy`."
            )


def of_model(model: Callable, args: tuple, kwargs: dict[str, Any]) -> Problem:
    try:
        inspect.signature(model, annotation_format=Format.FORWARDREF).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"Without `x0`, `fn` is a NumPyro model, but it cannot be called: {error}. Pass a "
            "function's `x0`, or a model's `args`."
        ) from None
    bound = BoundModel(_WithoutJacobians(model), args, kwargs)
    for name in bound.subsampled:
        raise ValueError(
            f"Plate '{name}' subsamples its data, but `minimize` needs the full likelihood. Remove "
            "its `subsample_size`."
        )
    return Problem(SimulatedTarget.trace(bound.density, bound.layout, None), bound)


def of_function(fn: Callable, layout: Layout, args: tuple, kwargs: dict[str, Any]) -> Problem:
    def density(x: PyTree) -> tuple[Array, PyTree]:
        try:
            value = _RefuseSites(fn)(x, *args, **kwargs)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError("JAX cannot trace `fn`. Pass `cbsample.blackbox(fn)`.") from error
        if value is None or jnp.shape(value) != ():
            raise ValueError(f"`fn` must return one number for one point, but it gave {value!r}.")
        return value, x

    return Problem(SimulatedTarget.trace(density, layout, None))


def per_coordinate(name: str, value: PyTree, layout: Layout) -> np.ndarray:
    """A flat vector, from one number, or from values that broadcast to the point's leaves."""
    is_tree = jax.tree.structure(value) == layout.tree
    try:
        leaves = jax.tree.leaves(value) if is_tree else [value] * len(layout.shapes)
        pairs = zip(leaves, layout.shapes, strict=True)
        return np.concatenate([np.broadcast_to(np.asarray(x, float), s).ravel() for x, s in pairs])
    except TypeError, ValueError:
        raise ValueError(
            f"`{name}` must be a number, or have the point's shapes {layout.shapes}, but it is "
            f"{value!r}."
        ) from None


def box(bounds: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """From SciPy's two forms, or from one (low, high) pair of numbers or of arrays."""
    try:
        if isinstance(bounds, Bounds):
            bounds = np.asarray(bounds.lb), np.asarray(bounds.ub)
        is_pair = isinstance(bounds, tuple) and len(bounds) == 2
        if is_pair and any(isinstance(side, np.ndarray | Array) for side in bounds):
            bounds = np.column_stack(np.broadcast_arrays(*bounds))
        pairs = np.array((None, None) if bounds is None else bounds, float)  # None becomes NaN
        lower, upper = np.broadcast_to(pairs, (layout.size, 2)).T
    except TypeError, ValueError:
        raise ValueError(
            f"`bounds` must be one (low, high) pair, {layout.size} of them, or a "
            f"`scipy.optimize.Bounds`, but it is {bounds!r}."
        ) from None
    if np.any(lower > upper):
        raise ValueError(f"`bounds` has a low above its high: {bounds!r}. Swap them.")
    return _rounded_up(lower), -_rounded_up(-upper)


def _rounded_up(lower: np.ndarray) -> np.ndarray:
    """To JAX's precision, so that a black box in float64 stays inside. NaN is no limit."""
    near = np.where(np.isnan(lower), -np.inf, lower).astype(jax.dtypes.canonicalize_dtype(float))
    return np.where(near < lower, np.nextafter(near, np.inf), near)
