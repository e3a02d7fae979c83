"""Running a block, with control over the simulator calls in it."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cbsample.particles import Outcome
from cbsample.simulators.primitive import simulate_p
from cbsample.targets.blocks import CALLS, Block, Slot, Step

Constants = dict[str, Any]
# The outputs, and the worst `Outcome` of the calls so far. With None, calls are made as traced.
Result = tuple[list[Array], Any]


def _read(slot: Slot, local: list, constants: Constants) -> Any:
    if slot.store == "local":
        return local[slot.place]
    if slot.store == "array":
        return constants["array"][slot.place]
    return lax.index_in_dim(constants[slot.store], slot.place, keepdims=False)


def run(
    block: Block,
    constants: Constants,
    arguments: Sequence[Array],
    outcome: Any = None,
    allowed: Array | bool = True,
    harmless: Container[int] = (),
) -> Result:
    """Given an `outcome`, a simulator is called only if `allowed`, and while none has failed.

    A failure in the steps whose indices are `harmless` only gives NaN.
    """
    local = list(arguments)
    for index, step in enumerate(block.steps):
        inputs = [_read(slot, local, constants) for slot in step.inputs]
        outputs, new = _run_step(step, constants, inputs, outcome, allowed)
        outcome = outcome if index in harmless else new
        local += outputs
    return [_read(slot, local, constants) for slot in block.outputs], outcome


def _run_step(
    step: Step, constants: Constants, inputs: list[Array], outcome: Any, allowed: Array | bool
) -> Result:
    if step.primitive.name in CALLS:
        return run(step.bodies[0], constants, inputs, outcome, allowed)
    if step.bodies:
        return _run_control_flow(step, constants, inputs, outcome, allowed)
    if step.primitive is simulate_p and outcome is not None:
        wanted = allowed & (outcome != Outcome.FAILED)
        results = simulate_p.bind(inputs[0] & wanted, *inputs[1:], **step.params)
        new = jnp.where(jnp.any(results[-1]), Outcome.FAILED, Outcome.RETURNED)
        return results, jnp.where(wanted, new, outcome).astype(outcome.dtype)
    result = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
    return list(result) if step.primitive.multiple_results else [result], outcome


def _run_control_flow(
    step: Step, constants: Constants, inputs: list[Array], outcome: Any, allowed: Array | bool
) -> Result:
    params = step.params

    def body(index: int, fixed: Sequence[Array], taken: Any = True) -> Callable[[Result], Result]:
        return lambda given: run(
            step.bodies[index], constants, [*fixed, *given[0]], given[1], allowed & taken
        )

    if step.primitive.name == "cond":  # under `jax.vmap`, every branch runs
        branches = [body(i, (), inputs[0] == i) for i in range(len(step.bodies))]
        return lax.switch(inputs[0], branches, (inputs[1:], outcome))
    if step.primitive.name == "while":
        a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def goes_on(carry: Result) -> Array:
            test = body(0, inputs[:a])(carry)[0][0]
            # On the NaN of a call that failed or was skipped, the loop might never end.
            return test if outcome is None else test & allowed & (carry[1] != Outcome.FAILED)

        return lax.while_loop(goes_on, body(1, inputs[a:b]), (inputs[b:], outcome))

    num_fixed, num_carry, _ = map(len, params["ft_in"].unpack())

    def scan_body(carry: Result, row: list[Array]) -> tuple[Result, list[Array]]:
        outputs, outcome = body(0, inputs[:num_fixed])((carry[0] + row, carry[1]))
        return (outputs[:num_carry], outcome), outputs[num_carry:]

    varying = inputs[num_fixed:]
    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    start = varying[:num_carry], outcome
    (carry, outcome), rows = lax.scan(scan_body, start, varying[num_carry:], **options)
    return carry + rows, outcome


class _Partial(NamedTuple):
    """A value that depends on a simulator. If its `known` terms are not finite, nor is it."""

    known: Array


_ADDITIVE = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type", "copy", "copy_p"),
    *("reshape", "broadcast_in_dim", "squeeze", "concatenate", "stack", "transpose"),
}


def _keeps_terms(name: str, is_partial: list[bool]) -> bool:
    """Whether a step is linear in its partial inputs, and so maps known terms to known terms."""
    return (
        name in _ADDITIVE
        or (name == "mul" and not all(is_partial))
        or (name == "div" and not is_partial[1])
        or (name == "select_n" and not is_partial[0])
    )


def _known(value: Any) -> Array:
    return value.known if isinstance(value, _Partial) else value


def _run_partly(block: Block, constants: Constants, arguments: Sequence[Any]) -> list[Any]:
    local = list(arguments)
    for step in block.steps:
        inputs = [_read(slot, local, constants) for slot in step.inputs]
        if step.primitive.name in CALLS:
            local += _run_partly(step.bodies[0], constants, inputs)
            continue
        # What is replaced by zeros is never computed, since XLA drops it.
        outputs = _run_step(step, constants, list(map(_known, inputs)), None, True)[0]
        is_partial = [isinstance(value, _Partial) for value in inputs]
        if not (any(is_partial) or step.simulates):
            local += outputs
        elif _keeps_terms(step.primitive.name, is_partial):
            local += map(_Partial, outputs)
        else:
            local += [_Partial(jnp.zeros_like(output)) for output in outputs]
    return [_read(slot, local, constants) for slot in block.outputs]


def known_terms(block: Block, constants: Constants, arguments: Sequence[Array]) -> list[Array]:
    """Of each output, the additive terms that need no simulator. It must run under `jax.jit`."""
    return list(map(_known, _run_partly(block, constants, arguments)))
