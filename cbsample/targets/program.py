"""A traced function, split into its structure and its constants.

A `Program` is a pytree whose leaves are the constants and whose static part compares by
structure. So `jax.jit` reuses compiled code when a model is traced again on new data, and
cannot reuse it when the computation has changed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from cbsample.particles import Outcome, PyTree
from cbsample.precision import full_precision
from cbsample.simulators.primitive import simulate_p
from cbsample.targets import interpreter
from cbsample.targets.batching import in_chunks, largest_array
from cbsample.targets.blocks import Block, all_steps, is_key, split, unused_steps


class _Structure:
    """The static part of a Program. Every jitted call compares it, so that has to be quick."""

    def __init__(self, block: Block, output_tree: Any) -> None:
        self.block, self.output_tree = block, output_tree
        self._hash = hash((block, output_tree))
        self._identity = object()
        steps = list(all_steps(block))
        callbacks = [s for s in steps if s.primitive.name in ("pure_callback", "io_callback")]
        calls = [step for step in steps if step.primitive is simulate_p]
        self.simulators = tuple({step.params["simulator"]: None for step in calls})
        self.calls_host = bool(callbacks or calls)
        self.loops_freely = any(step.primitive.name == "while" for step in steps)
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
    row_values: int = field(metadata={"static": True})  # in the largest array that a call computes
    mesh: Mesh | None = field(default=None, metadata={"static": True})

    @classmethod
    def trace(cls, function: Callable[[PyTree], PyTree], argument: Any) -> Program:
        with full_precision():
            # A new lambda, because JAX caches traces by function.
            traced, output = jax.make_jaxpr(lambda x: function(x), return_shape=True)(argument)
        found: dict[str, list] = {}
        structure = _Structure(split(traced, found), jax.tree.structure(output))
        # np.array copies, so later changes to the user's arrays cannot reach a running sampler.
        arrays = [
            x if isinstance(x, Array) else jax.device_put(np.array(x))
            for x in found.pop("array", [])
        ]
        packed = {dtype: jax.device_put(np.stack(values)) for dtype, values in found.items()}
        return cls({"array": arrays, **packed}, structure, largest_array(traced))

    def __call__(self, argument: PyTree) -> PyTree:
        outputs, _ = interpreter.run(*self._bound(argument))
        return jax.tree.unflatten(self.structure.output_tree, outputs)

    def known_terms(self, argument: PyTree) -> PyTree:
        """Of each output, the additive terms that need no simulator."""
        outputs = interpreter.known_terms(*self._bound(argument))
        return jax.tree.unflatten(self.structure.output_tree, outputs)

    def simulate(self, argument_and_allowed: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        """For a function that returns `Particles`: call simulators only if allowed.

        Also gives the `Outcome` of the calls that the potential depends on.
        """
        argument, allowed = argument_and_allowed
        block, constants, arguments = self._bound(argument)
        tree = self.structure.output_tree
        harmless = unused_steps(
            block, len(arguments), tree.unflatten(range(tree.num_leaves)).potential
        )
        start = jnp.where(allowed, Outcome.RETURNED, Outcome.SKIPPED).astype(jnp.int32)
        outputs, outcome = interpreter.run(block, constants, arguments, start, allowed, harmless)
        return tree.unflatten(outputs), outcome

    def _bound(self, argument: PyTree) -> tuple[Block, dict[str, Any], list[Array]]:
        return self.structure.block, self.constants, jax.tree.leaves(argument)

    # Jitted so that each batch shape is traced once, however many loops evaluate it.
    @partial(jax.jit, static_argnames=("axes", "mode"))
    def map(self, arguments: PyTree, axes: Any = 0, mode: str = "__call__") -> PyTree:
        """Apply the method `mode` to each row. A tuple of `axes` has None for each shared part."""
        function = getattr(self, mode)
        if not self.structure.vectorizes:
            return lax.map(function, jax.vmap(lambda row: row, (axes,))(arguments))
        batched = jax.vmap(function, (axes,))
        if self.structure.calls_host:  # its workers want the whole batch
            return batched(arguments)
        if axes == 0:
            return in_chunks(batched, arguments, self.row_values, self.mesh)

        def on_rows(rows: list) -> PyTree:
            parts = zip(rows, arguments, axes, strict=True)
            return batched(tuple(shared if axis is None else own for own, shared, axis in parts))

        rows = [None if axis is None else part for part, axis in zip(arguments, axes, strict=True)]
        return in_chunks(on_rows, rows, self.row_values, self.mesh)

    def checksum(self, most_values: int = 2**62) -> Array:
        """A number that changes with the structure and the constants, and between processes.

        It reads up to `most_values` of each array, evenly spaced.
        """
        # Processes that share devices wait for ever unless they compile the very same code.
        is_shared = self.mesh is not None and self.mesh.is_multi_process
        total = jnp.uint32(0 if is_shared else hash(self.structure) % 2**32)
        for leaf in jax.tree.leaves(self.constants):
            leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
            stride = max(1, -(-leaf.size // most_values)) | 1  # odd, so as to visit more columns
            leaf = leaf.ravel()[::stride]
            parts = jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf
            floats = parts if parts.dtype.itemsize >= 4 else parts.astype(jnp.float32)
            words = lax.bitcast_convert_type(floats, jnp.uint32).ravel()
            # Folding the high bits down keeps sign and exponent changes from cancelling.
            weights = 2 * jnp.arange(words.size, dtype=jnp.uint32) + 1
            total = 31 * total + jnp.sum((words ^ (words >> 15)) * weights, dtype=jnp.uint32)
        return total
