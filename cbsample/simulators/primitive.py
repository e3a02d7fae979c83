"""The JAX primitive that calls a simulator. `jax.vmap` turns it into one call for the whole batch.

Its operands are `wanted`, which has the batch's shape, and then the arguments. Its results are the
outputs, NaN where a call failed or was not wanted, and then `failed`. It costs a tenth of what
`jax.pure_callback` does, which copies each argument into a JAX array.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cbsample.errors import NoGradientError
from cbsample.simulators.simulator import Simulator
from cbsample.simulators.worker import Call


class Signature(NamedTuple):
    """How a call is made from the operands. A constant is None in the place of each operand."""

    tree: Any
    constants: tuple
    dtype: np.dtype  # of the outputs


simulate_p = Primitive("blackbox")
simulate_p.multiple_results = True


def _call_host(*operands: Any, simulator: Simulator, signature: Signature) -> list[np.ndarray]:
    wanted, *arguments = map(np.asarray, operands)
    count, rows = wanted.size, np.flatnonzero(wanted)

    def as_rows(argument: np.ndarray) -> np.ndarray:
        # SciPy would compute in float32 if it were given that.
        shape, dtype = argument.shape[wanted.ndim :], argument.dtype
        argument = argument.astype(float if dtype.kind == "f" else dtype)
        if argument.shape[: wanted.ndim] != wanted.shape:
            argument = np.broadcast_to(argument, wanted.shape + shape)
        return argument.reshape(count, *shape)

    def call_for(task: Any) -> Call:
        # Copies, so that a function which overwrites its arguments harms no retry and no record.
        columns = iter(tables)
        leaves = [next(columns)[task].copy() if x is None else x for x in signature.constants]
        return signature.tree.unflatten(leaves)

    outputs = [np.full((count, *shape), np.nan) for shape in simulator.shapes]
    failed = np.zeros(count, bool)
    try:
        if rows.size:
            tables = [as_rows(argument) for argument in arguments]
            simulator.evaluate(call_for, rows, outputs, failed)
    except BaseException as error:
        simulator.error = simulator.error or error
        raise
    with np.errstate(over="ignore"):
        results = [*(output.astype(signature.dtype, copy=False) for output in outputs), failed]
    return [result.reshape(wanted.shape + result.shape[1:]) for result in results]


@simulate_p.def_impl
def _call_eagerly(*operands: Array, **params: Any) -> list[Array]:
    return [jnp.asarray(result) for result in _call_host(*operands, **params)]


@simulate_p.def_abstract_eval
def _shapes(wanted: Any, *_: Any, simulator: Simulator, signature: Signature) -> list[Any]:
    outputs = [jax.core.ShapedArray(wanted.shape + s, signature.dtype) for s in simulator.shapes]
    return [*outputs, jax.core.ShapedArray(wanted.shape, np.dtype(bool))]


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    return mlir.emit_python_callback(
        context,
        partial(_call_host, **params),
        None,
        operands,
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
    )[0]


def _batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[list, list[int]]:
    """An argument that all rows share gets an axis of length one, rather than copies."""
    pairs = zip(operands, axes, strict=True)
    moved = [jnp.asarray(x)[None] if a is None else jnp.moveaxis(x, a, 0) for x, a in pairs]
    size = next(len(x) for x, axis in zip(moved, axes, strict=True) if axis is not None)
    wanted = jnp.broadcast_to(moved[0], (size, *moved[0].shape[1:]))
    results = simulate_p.bind(wanted, *moved[1:], **params)
    return results, [0] * len(results)


def _refuse_gradient(*_: Any, **__: Any) -> NoReturn:
    raise NoGradientError(
        "The model calls a `blackbox`, which has no gradient. Use `cbsample.CBS`, which needs none."
    )


mlir.register_lowering(simulate_p, _lower, cacheable=False)
batching.primitive_batchers[simulate_p] = _batch
ad.primitive_jvps[simulate_p] = _refuse_gradient
