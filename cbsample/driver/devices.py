"""A run on several devices. Each evaluates its share of the particles, and all keep the state."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from cbsample.targets.batching import everywhere
from cbsample.targets.program import Program
from cbsample.targets.target import Target


def mesh_of(devices: Sequence[Any] | None) -> Mesh | None:
    if devices is None:
        return None
    is_list = isinstance(devices, list | tuple) and all(isinstance(d, jax.Device) for d in devices)
    if not (is_list and 0 < len(devices) == len(set(devices))):
        raise TypeError(
            f"`devices` must be a list of different devices, like `jax.devices()`, but it is "
            f"{devices!r}."
        )
    mesh = Mesh(np.array(devices), ("particles",))
    if mesh.is_multi_process and len({d.process_index for d in devices}) < jax.process_count():
        raise ValueError("`devices` must be of one process, or of all. Pass `jax.devices()`.")
    return mesh


def spread(target: Target, mesh: Mesh | None) -> Target:
    """The target with its data on every device."""
    if mesh is None:
        return target
    if target.program.structure.calls_host:
        raise ValueError(
            "The model calls Python, which `devices` cannot share out. Leave it out, and give the "
            "`blackbox` an `executor`."
        )

    def place(part: Any) -> Any:
        is_program = isinstance(part, Program)
        return replace(part, mesh=mesh) if is_program else part

    placed = jax.tree.map(place, target, is_leaf=lambda part: isinstance(part, Program))
    # From the host, so that JAX checks that every process has the same data.
    return jax.device_put(jax.device_get(placed), everywhere(mesh))


class Clock:
    """Seconds since it was made. Processes must decide alike, so they read the first one's."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._began = time.monotonic()
        self._is_shared = mesh is not None and mesh.is_multi_process

    def __call__(self) -> float:
        elapsed = time.monotonic() - self._began
        return float(multihost_utils.broadcast_one_to_all(elapsed)) if self._is_shared else elapsed
