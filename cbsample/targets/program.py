"""A traced function, split into its structure and its constants.

A `Program` is a pytree whose leaves are the constants and whose static part compares by
structure. So `jax.jit` reuses compiled code when a model is traced again on new data, and
cannot reuse it when the computation has changed.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from cbsample.particles import PyTree

# Inner functions inline the numbers and arrays that they close over, and those may be data.
_CONTROL_FLOW = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}
# Only the bodies of these matter, since a Program is never differentiated.
_CALLS = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}


class _Slot(NamedTuple):
    """Where a value is: "local" to the block, an "array" constant, or packed by dtype."""

    store: str
    place: int


@dataclass(frozen=True)
class _Step:
    primitive: Any
    inputs: tuple[_Slot, ...]
    bodies: tuple["_Block", ...]
    signature: Hashable
    params: dict[str, Any] = field(compare=False)


class _Block(NamedTuple):
    steps: tuple[_Step, ...]
    outputs: tuple[_Slot, ...]


def _as_tuple(value: Any) -> tuple:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _signature(value: Any) -> Hashable:
    """A key that is equal only for primitive parameters that compute the same thing."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        constants: dict[str, list] = {}
        block = _split(value, constants)
        shapes = tuple(variable.aval for variable in getattr(value, "jaxpr", value).invars)
        return block, shapes, _signature(list(constants.values()))
    if isinstance(value, tuple | list):
        return tuple(map(_signature, value))
    if isinstance(value, Hashable):
        return value
    if hasattr(value, "__array__") and not _is_key(value):
        array = np.asarray(value)
        return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
    return object()  # equal to nothing, so the worst case is a needless compilation


def fingerprint(function: Callable, *arguments: Any) -> Hashable:
    """A key for what `function` computes now, with the values that it closes over."""
    return _signature(jax.make_jaxpr(lambda *given: function(*given))(*arguments))


def _is_key(value: Any) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _split(traced: Any, constants: dict[str, list]) -> _Block:
    """Describe a jaxpr, moving its constants into `constants`."""
    jaxpr = getattr(traced, "jaxpr", traced)

    def keep(store: str, value: Any) -> _Slot:
        constants.setdefault(store, []).append(value)
        return _Slot(store, len(constants[store]) - 1)

    def locate(atom: Any) -> _Slot:
        if not isinstance(atom, Literal):
            return slots[atom]
        aval: Any = atom.aval
        if aval.shape or _is_key(atom.val):
            return keep("array", atom.val)
        return keep(aval.dtype.name, np.asarray(atom.val, aval.dtype))

    values = zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True)
    slots = {variable: keep("array", value) for variable, value in values}
    slots |= {variable: _Slot("local", i) for i, variable in enumerate(jaxpr.invars)}
    steps, num_locals = [], len(jaxpr.invars)
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        lifted = _CALLS.get(name) or _CONTROL_FLOW.get(name, ())
        bodies = tuple(_split(body, constants) for key in lifted for body in _as_tuple(params[key]))
        compared = [] if name in _CALLS else sorted(params.keys() - lifted)
        signature = tuple(_signature(params[key]) for key in compared)
        inputs = tuple(map(locate, equation.invars))
        kept = {key: params[key] for key in compared}
        steps.append(_Step(equation.primitive, inputs, bodies, signature, kept))
        for variable in equation.outvars:
            slots[variable] = _Slot("local", num_locals)
            num_locals += 1
    return _Block(tuple(steps), tuple(map(locate, jaxpr.outvars)))


def _run(block: _Block, constants: dict[str, Any], arguments: Sequence[Array]) -> list[Array]:
    local = list(arguments)

    def read(slot: _Slot) -> Array:
        if slot.store == "local":
            return local[slot.place]
        if slot.store == "array":
            return constants["array"][slot.place]
        return lax.index_in_dim(constants[slot.store], slot.place, keepdims=False)

    for step in block.steps:
        inputs = [read(slot) for slot in step.inputs]
        if step.primitive.name in _CALLS:
            local += _run(step.bodies[0], constants, inputs)
        elif step.bodies:
            local += _run_control_flow(step, constants, inputs)
        else:
            result = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
            local += result if step.primitive.multiple_results else [result]
    return [read(slot) for slot in block.outputs]


def _run_control_flow(step: _Step, constants: dict[str, Any], inputs: list[Array]) -> list[Array]:
    params = step.params

    def body(index: int, fixed: Sequence[Array]) -> Callable[[list[Array]], list[Array]]:
        return lambda varying: _run(step.bodies[index], constants, [*fixed, *varying])

    if step.primitive.name == "cond":
        return lax.switch(inputs[0], [body(i, ()) for i in range(len(step.bodies))], inputs[1:])
    if step.primitive.name == "while":
        a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(lambda c: body(0, inputs[:a])(c)[0], body(1, inputs[a:b]), inputs[b:])

    if "ft_in" in params:  # the one place where JAX 0.10 and 0.12 differ for us
        num_fixed, num_carry, _ = map(len, params["ft_in"].unpack())
    else:
        num_fixed, num_carry = params["num_consts"], params["num_carry"]

    def scan_body(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        outputs = body(0, inputs[:num_fixed])(carry + row)
        return outputs[:num_carry], outputs[num_carry:]

    varying = inputs[num_fixed:]
    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carry, rows = lax.scan(scan_body, varying[:num_carry], varying[num_carry:], **options)
    return carry + rows


def _all_steps(structure: Any) -> Iterator[_Step]:
    if isinstance(structure, _Step):
        yield structure
        yield from _all_steps((structure.bodies, structure.signature))
    elif isinstance(structure, tuple):
        for part in structure:
            yield from _all_steps(part)


class _Structure:
    """The static part of a Program. Every jitted call compares it, so that has to be quick."""

    def __init__(self, block: _Block, output_tree: Any) -> None:
        self.block, self.output_tree = block, output_tree
        self._hash = hash((block, output_tree))
        self._identity = object()
        callbacks = [
            step
            for step in _all_steps(block)
            if step.primitive.name in ("pure_callback", "io_callback")
        ]
        self.calls_host = bool(callbacks)
        self.vectorizes = not any(
            step.params.get("vmap_method", "") is None or step.params.get("ordered")
            for step in callbacks
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Structure):
            return False
        if self._identity is not other._identity:
            if (self.block, self.output_tree) != (other.block, other.output_tree):
                return False
            self._identity = other._identity
        return True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A function of one array, or of one pytree of arrays."""

    constants: dict[str, Any]
    structure: _Structure = field(metadata={"static": True})

    @classmethod
    def trace(cls, function: Callable[[PyTree], PyTree], argument: Any) -> "Program":
        # A new lambda, because JAX caches traces by function.
        traced, output = jax.make_jaxpr(lambda x: function(x), return_shape=True)(argument)
        found: dict[str, list] = {}
        structure = _Structure(_split(traced, found), jax.tree.structure(output))
        # np.array copies, so later changes to the user's arrays cannot reach a running sampler.
        arrays = [
            x if isinstance(x, Array) else jax.device_put(np.array(x))
            for x in found.pop("array", [])
        ]
        packed = {dtype: jax.device_put(np.stack(values)) for dtype, values in found.items()}
        return cls({"array": arrays, **packed}, structure)

    def __call__(self, argument: PyTree) -> PyTree:
        outputs = _run(self.structure.block, self.constants, jax.tree.leaves(argument))
        return jax.tree.unflatten(self.structure.output_tree, outputs)

    # Jitted so that each batch shape is traced once, however many loops evaluate it.
    @partial(jax.jit, static_argnames="axes")
    def map(self, arguments: PyTree, axes: Any = 0) -> PyTree:
        """Apply the function to each row. `axes` is 0, or None for a part that all rows share."""
        if self.structure.vectorizes:
            return jax.vmap(self.__call__, (axes,))(arguments)
        spread = jax.vmap(lambda row: row, (axes,))(arguments)
        return lax.map(self.__call__, spread)

    def checksum(self, most_values: int = 2**62) -> Array:
        """A number that changes with the structure and the constants, and between processes.

        It reads up to `most_values` of each array, evenly spaced.
        """
        total = jnp.uint32(hash(self.structure) % 2**32)
        for leaf in jax.tree.leaves(self.constants):
            leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
            stride = max(1, -(-leaf.size // most_values)) | 1  # odd, so as to visit more columns
            leaf = leaf.ravel()[::stride]
            parts = jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf
            floats = parts if parts.dtype.itemsize >= 4 else parts.astype(jnp.float32)
            words = lax.bitcast_convert_type(floats, jnp.uint32).ravel()
            # Folding the high bits down keeps sign and exponent changes from cancelling.
            weights = 2 * jnp.arange(words.size, dtype=jnp.uint32) + 1
            total = 31 * total + jnp.sum((words ^ (words >> 15)) * weights, dtype=jnp.uint32)
        return total
