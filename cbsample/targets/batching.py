"""How a program meets many particles: in chunks that fit memory, each shared among devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cbsample.particles import PyTree

# In the largest array that a device computes. A gradient keeps several such arrays alive.
CPU_VALUES, _ACCELERATOR_VALUES = 2**24, 2**27


def largest_array(jaxpr: Any, varies: Sequence[bool] | None = None) -> int:
    """The most values in an array that depends on the inputs, and so is needed for each row."""
    flags = [True] * len(jaxpr.invars) if varies is None else varies
    varying, largest = {v for v, flag in zip(jaxpr.invars, flags, strict=True) if flag}, 1
    for equation in jaxpr.eqns:
        inputs = [not isinstance(v, Literal) and v in varying for v in equation.invars]
        if any(inputs):
            varying.update(equation.outvars)
            known = inputs if equation.primitive.name == "jit" else None
            largest = max(
                largest,
                *(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars),
                *(largest_array(inner, known) for inner in jaxprs_in_params(equation.params)),
                1,
            )
    return largest


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def sharded(mesh: Mesh | None, rows: PyTree) -> PyTree:
    """Give each device its share of the rows."""
    if mesh is None:
        return rows
    by_row = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
    return lax.with_sharding_constraint(gathered(mesh, rows), by_row)


def gathered(mesh: Mesh | None, values: PyTree) -> PyTree:
    """Give each device all the values, so that every process can read them."""
    return values if mesh is None else lax.with_sharding_constraint(values, everywhere(mesh))


def in_chunks(
    function: Callable[[PyTree], PyTree], rows: PyTree, row_values: int, mesh: Mesh | None
) -> PyTree:
    """`function(rows)`, where one row needs arrays of `row_values`."""
    count, num_devices = len(jax.tree.leaves(rows)[0]), 1 if mesh is None else mesh.size
    room = CPU_VALUES if jax.default_backend() == "cpu" else _ACCELERATOR_VALUES
    num_chunks = -(-count // (num_devices * max(1, room // row_values)))
    if num_chunks <= 1 and mesh is None:
        return function(rows)
    # Equal chunks compile once. The padding repeats the first rows, which are valid input.
    size = num_devices * -(-count // (num_chunks * num_devices))
    order = (jnp.arange(num_chunks * size) % count).reshape(num_chunks, size)
    results = lax.map(
        lambda chunk: gathered(mesh, function(sharded(mesh, chunk))),
        jax.tree.map(lambda leaf: leaf[order], rows),
    )
    return jax.tree.map(lambda x: x.reshape(order.size, *x.shape[2:])[:count], results)
