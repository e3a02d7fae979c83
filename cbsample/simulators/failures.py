"""The record of a simulator's failures."""

import sys
from typing import Any, NamedTuple

import jax
import numpy as np

_MOST_KEPT_VALUES = 10**5


class Failure(NamedTuple):
    """A call that counted as zero density. `fn(*args, **kwargs)` repeats it."""

    cause: str  # "exception", "nan", "timeout" or "crash"
    args: tuple
    kwargs: dict[str, Any]
    traceback: str

    def __str__(self) -> str:
        with np.printoptions(threshold=50):
            given = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"The call with arguments ({', '.join(given)}) failed: {self.traceback.strip()}"


class FailureLog:
    """Counts all failures, and keeps the first ones, up to 100,000 values of arguments."""

    def __init__(self) -> None:
        self.count = 0
        self.kept: list[Failure] = []
        self._num_values = 0

    def add(self, failure: Failure) -> None:
        self.count += 1
        if self._num_values < _MOST_KEPT_VALUES:
            self._num_values += sum(getattr(x, "size", 1) for x in jax.tree.leaves(failure))
            self.kept.append(failure._replace(traceback=sys.intern(failure.traceback)))
