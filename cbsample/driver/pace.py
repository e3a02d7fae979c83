"""How the host paces compiled loops: the steps in one call, and which ensembles run together."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from cbsample.driver import loops
from cbsample.particles import T
from cbsample.simulators.simulator import Simulator

_CHUNK_SECONDS = 0.2


def chunk_lengths(simulators: Sequence[Simulator]) -> Iterator[int]:
    """Steps per call, timed to keep the progress bar, Ctrl-C and checkpoints prompt."""
    length, fastest_growth = (1, 4) if simulators else (8, 32)
    while True:
        began = time.perf_counter()
        yield length
        room = _CHUNK_SECONDS / max(time.perf_counter() - began, 1e-6)
        length = int(np.clip(length * min(room, fastest_growth), 1, loops.MAX_CHUNK))


def for_each(step: Callable[[int], T], count: int, simulators: Sequence[Simulator]) -> list[T]:
    """Step each ensemble. They share the workers, since one's chains would not fill them."""
    if count == 1 or not any(simulator.pool for simulator in simulators):
        return [step(index) for index in range(count)]
    is_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64  # perhaps in this thread only

    def in_thread(index: int) -> T:
        with jax.enable_x64(is_x64):
            return jax.block_until_ready(step(index))

    threads = ThreadPoolExecutor(count)
    try:
        return list(threads.map(in_thread, range(count)))
    finally:
        for simulator in simulators:
            simulator.interrupted.set()
        try:
            threads.shutdown()
        finally:
            for simulator in simulators:
                simulator.interrupted.clear()
