"""How the host paces compiled loops: the steps in one call, and which ensembles run together."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from cbsample.driver import loops
from cbsample.targets.target import Target
from cbsample.threads import side_by_side

_CHUNK_SECONDS = 0.2
_VALUES_IN_FIRST_CHUNK = 2**22  # of the potential's largest array, for each particle


def chunk_lengths(target: Target, clock: Callable[[], float]) -> Iterator[int]:
    """Steps per call, timed to keep the progress bar, Ctrl-C and checkpoints prompt."""
    length = int(np.clip(_VALUES_IN_FIRST_CHUNK // (64 * target.program.row_values), 1, 32))
    length, fastest_growth = (1, 4) if target.program.structure.calls_host else (length, 32)
    while True:
        began = clock()
        yield length
        room = _CHUNK_SECONDS / max(clock() - began, 1e-6)
        length = int(np.clip(length * min(room, fastest_growth), 1, loops.MAX_CHUNK))


def for_each[T](step: Callable[[int], T], count: int, target: Target) -> list[T]:
    """Step each ensemble, side by side if they have cores or a simulator's workers to share."""
    simulators, program = target.simulators, target.program
    if any(simulator.pool for simulator in simulators):

        def interrupt() -> None:
            for simulator in simulators:
                simulator.interrupted.set()

        try:
            return side_by_side(step, range(count), count, interrupt)
        finally:
            for simulator in simulators:
                simulator.interrupted.clear()
    if program.mesh is not None:  # collectives of different calls must not interleave
        return [jax.block_until_ready(step(index)) for index in range(count)]
    # The user's Python may not be safe in threads.
    if program.structure.calls_host or jax.default_backend() != "cpu":
        return [step(index) for index in range(count)]
    return side_by_side(step, range(count))
