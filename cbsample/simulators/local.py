"""Worker processes on this machine.

A loky pool breaks whole when one of its processes dies, so each worker is a pool of one.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from queue import LifoQueue
from typing import Any

import loky

from cbsample.simulators import worker
from cbsample.simulators.pools import Pool
from cbsample.simulators.worker import Call, Fault

_THREAD_LIMITS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


class _Process:
    """One worker, which starts when it is first needed and again after it is killed."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._executor: Any = None
        self._lock = threading.Lock()
        self._surroundings: tuple = ()
        self.busy_for: LocalPool | None = None

    def _running(self) -> Any:
        with self._lock:
            if self._executor is None:
                self._executor = loky.ProcessPoolExecutor(
                    1, initializer=worker.serve, initargs=(os.getpid(),), env=self._environment
                )
                self._installed: set[str] = set()
                self._started = time.time()
            return self._executor

    def kill(self) -> None:
        """Also kills the processes that the simulator started."""
        with self._lock:
            executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown(kill_workers=True)

    def _is_outdated(self) -> bool:
        executor = self._running()
        try:
            return executor.submit(worker.has_code_older_than_its_files, self._started).result()
        except BrokenExecutor:
            return True

    def run(self, pool: LocalPool, call: Call) -> Any:
        parcel, timeout = pool.parcel, pool.timeout
        if self._surroundings is not pool.surroundings:  # the first call of a run
            if self._surroundings != pool.surroundings or self._is_outdated():
                self.kill()
            self._surroundings = pool.surroundings
        executor = self._running()
        try:
            if parcel.digest not in self._installed:  # start-up and imports are not timed
                executor.submit(worker.install, *parcel).result()
                self._installed.add(parcel.digest)
            future = executor.submit(worker.run_installed, parcel.digest, None, call, None)
            outcome = future.result(timeout)
        except TimeoutError:
            self.kill()
            return worker.timed_out(timeout)
        except BrokenExecutor as error:
            self.kill()
            return Fault("crash", str(error))
        if isinstance(outcome, Fault) and outcome.cause == "missing":
            self._installed.clear()
        return outcome


class _Workers:
    def __init__(self, count: int) -> None:
        threads = str(max(1, loky.cpu_count() // count))
        environment = {name: os.environ.get(name, threads) for name in _THREAD_LIMITS}
        self.processes = [_Process(environment) for _ in range(count)]
        self.threads = ThreadPoolExecutor(count, thread_name_prefix="cbsample-worker")
        self._idle: LifoQueue[_Process] = LifoQueue()
        for process in self.processes:
            self._idle.put(process)

    def run(self, pool: LocalPool, call: Call) -> Any:
        process = self._idle.get()
        process.busy_for = pool
        try:
            return process.run(pool, call)
        finally:
            process.busy_for = None
            self._idle.put(process)


# Shared, so that a notebook cell which makes a new black box does not start new processes.
_shared_workers = cache(_Workers)


class LocalPool(Pool):
    def __init__(self, num_workers: int, timeout: float | None) -> None:
        super().__init__(timeout)
        self._workers = _shared_workers(loky.cpu_count() if num_workers == -1 else num_workers)

    def size(self) -> int:
        return len(self._workers.processes)

    def load(self, function: Callable) -> None:
        super().load(function)
        # A worker inherits these when it starts, so it starts again if they change.
        self.surroundings = os.getcwd(), dict(os.environ), list(sys.path)

    def submit(self, call: Call, with_function: bool) -> Future:
        return self._workers.threads.submit(self._workers.run, self, call)

    def abandon(self, futures: list[Future]) -> None:
        super().abandon(futures)
        for process in self._workers.processes:
            if process.busy_for is self:
                with suppress(OSError):  # it may have just ended
                    process.kill()
