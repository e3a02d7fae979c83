"""Where parallel calls run: the interface, and any `concurrent.futures.Executor` behind it."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import cloudpickle

from cbsample.simulators import worker
from cbsample.simulators.worker import Call


class Parcel(NamedTuple):
    """A function, with the globals that it reads, as they were when it was packed."""

    digest: str
    pickled: bytes

    @classmethod
    def of(cls, function: Callable) -> Parcel:
        try:
            pickled = cloudpickle.dumps(function)
        except Exception as error:
            raise TypeError(
                f"The simulator cannot be sent to other processes: {error}. Open files, locks and "
                "connections inside the function, or pass `executor=ThreadPoolExecutor()`."
            ) from error
        return cls(hashlib.sha256(pickled).hexdigest(), pickled)


class Pool(ABC):
    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout

    def load(self, function: Callable) -> None:
        """Use `function`, as it is now, for the calls that follow."""
        self.parcel = Parcel.of(function)

    @abstractmethod
    def size(self) -> int:
        """How many calls can run at once, now."""

    @abstractmethod
    def submit(self, call: Call, with_function: bool) -> Future: ...

    def outcome(self, future: Future) -> Any:
        """The value or the `Fault` of a finished call. An error is not the simulator's."""
        return future.result()

    def abandon(self, futures: list[Future]) -> None:
        for future in futures:
            future.cancel()


class ExecutorPool(Pool):
    """A worker that lacks the function says so, and gets it with the call's next submission."""

    def __init__(self, executor: Executor, timeout: float | None) -> None:
        super().__init__(timeout)
        self.executor = executor

    def size(self) -> int:
        return getattr(self.executor, "_max_workers", None) or os.cpu_count() or 1

    def submit(self, call: Call, with_function: bool) -> Future:
        digest, pickled = self.parcel
        arguments = digest, pickled if with_function else None, call, self.timeout
        try:
            return self.executor.submit(worker.run_installed, *arguments)
        except BrokenExecutor as error:
            raise _broken() from error

    def outcome(self, future: Future) -> Any:
        try:
            return future.result()
        except BrokenExecutor as error:
            raise _broken() from error


def _broken() -> BrokenExecutor:
    return BrokenExecutor(
        "A worker of the simulator's executor died, and this kind of executor cannot replace one. "
        "Pass `num_workers=` or a Dask client to `blackbox` instead: both go on after a crash."
    )


class ThreadPool(ExecutorPool):
    """Threads share the function, so it need not be picklable."""

    executor: ThreadPoolExecutor

    def load(self, function: Callable) -> None:
        self.function = function

    def submit(self, call: Call, with_function: bool) -> Future:
        return self.executor.submit(worker.attempt_within, self.function, call, self.timeout)
