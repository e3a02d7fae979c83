"""A jaxpr as blocks of steps, which hold no constants and compare by what they compute."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal

from cbsample.simulators.primitive import simulate_p

# Inner functions inline the numbers and arrays that they close over, and those may be data.
CONTROL_FLOW = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}
# Only the bodies of these matter, since a Program is never differentiated.
CALLS = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}


class Slot(NamedTuple):
    """Where a value is: "local" to the block, an "array" constant, or packed by dtype."""

    store: str
    place: int


@dataclass(frozen=True)
class Step:
    primitive: Any
    inputs: tuple[Slot, ...]
    num_outputs: int
    bodies: tuple[Block, ...]
    signature: Hashable
    params: dict[str, Any] = field(compare=False)

    @property
    def simulates(self) -> bool:
        return any(step.primitive is simulate_p for step in all_steps(self))


class Block(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[Slot, ...]


def _as_tuple(value: Any) -> tuple:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _signature(value: Any) -> Hashable:
    """A key that is equal only for primitive parameters that compute the same thing."""
    if isinstance(value, Jaxpr):
        constants: dict[str, list] = {}
        block = split(value, constants)
        shapes = tuple(variable.aval for variable in value.invars)
        return block, shapes, _signature(list(constants.values()))
    if isinstance(value, tuple | list):
        return tuple(map(_signature, value))
    if isinstance(value, Hashable):
        return value
    if hasattr(value, "__array__") and not is_key(value):
        array = np.asarray(value)
        return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
    return object()  # equal to nothing, so the worst case is a needless compilation


def fingerprint(function: Callable, *arguments: Any) -> Hashable:
    """A key for what `function` computes now, with the values that it closes over."""
    return _signature(jax.make_jaxpr(lambda *given: function(*given))(*arguments))


def is_key(value: Any) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def split(jaxpr: Jaxpr, constants: dict[str, list]) -> Block:
    """Describe a jaxpr, moving its constants into `constants`."""

    def keep(store: str, value: Any) -> Slot:
        constants.setdefault(store, []).append(value)
        return Slot(store, len(constants[store]) - 1)

    def locate(atom: Any) -> Slot:
        if not isinstance(atom, Literal):
            return slots[atom]
        aval: Any = atom.aval
        if aval.shape or is_key(atom.val):
            return keep("array", atom.val)
        return keep(aval.dtype.name, np.asarray(atom.val, aval.dtype))

    values = zip(jaxpr.constvars, jaxpr.consts, strict=True)
    slots = {variable: keep("array", value) for variable, value in values}
    slots |= {variable: Slot("local", i) for i, variable in enumerate(jaxpr.invars)}
    steps, num_locals = [], len(jaxpr.invars)
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        lifted = CALLS.get(name) or CONTROL_FLOW.get(name, ())
        bodies = tuple(split(body, constants) for key in lifted for body in _as_tuple(params[key]))
        compared = [] if name in CALLS else sorted(params.keys() - lifted)
        signature = tuple(_signature(params[key]) for key in compared)
        inputs = tuple(map(locate, equation.invars))
        kept = {key: params[key] for key in compared}
        steps.append(
            Step(equation.primitive, inputs, len(equation.outvars), bodies, signature, kept)
        )
        for variable in equation.outvars:
            slots[variable] = Slot("local", num_locals)
            num_locals += 1
    return Block(tuple(steps), tuple(map(locate, jaxpr.outvars)))


def unused_steps(block: Block, num_arguments: int, output: int) -> set[int]:
    """The indices of the steps that one output does not depend on."""
    needed, unused = {block.outputs[output]}, set()
    end = num_arguments + sum(step.num_outputs for step in block.steps)
    for index, step in reversed(list(enumerate(block.steps))):
        if needed.isdisjoint(Slot("local", end - 1 - k) for k in range(step.num_outputs)):
            unused.add(index)
        else:
            needed.update(step.inputs)
        end -= step.num_outputs
    return unused


def all_steps(structure: Any) -> Iterator[Step]:
    if isinstance(structure, Step):
        yield structure
        yield from all_steps((structure.bodies, structure.signature))
    elif isinstance(structure, tuple):
        for part in structure:
            yield from all_steps(part)
