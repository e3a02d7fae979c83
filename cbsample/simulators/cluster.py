"""The workers of a Dask cluster. Only a black box that is given a client imports this module."""

import asyncio
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import distributed

from cbsample.simulators.pools import Pool
from cbsample.simulators.worker import Call, Fault, install, run_installed


class _Install(distributed.WorkerPlugin):
    """Dask sends a plugin once to each worker, also to those that join or restart later."""

    idempotent = True

    def __init__(self, digest: str, pickled: bytes) -> None:
        self.name, self.parcel = f"cbsample-{digest}", (digest, pickled)

    def setup(self, worker: Any) -> None:
        install(*self.parcel)


class DaskPool(Pool):
    def __init__(self, client: distributed.Client, given: Any, timeout: float | None) -> None:
        """`given` is the client, or an executor of it, whose options then apply."""
        super().__init__(timeout)
        self._client = client
        self._options = {} if given is client else given._kwargs
        self._restarting = threading.Lock()

    def load(self, function: Callable) -> None:
        super().load(function)
        self._client.register_plugin(_Install(*self.parcel))

    def size(self) -> int:
        return max(1, sum(self._client.nthreads().values()))

    def submit(self, call: Call, with_function: bool) -> Future:
        digest, pickled = self.parcel
        task = _Task(digest, pickled if with_function else None, call, self.timeout)
        submitted = self._client.submit(task, **self._options)

        # Dask's own executor raises if a worker dies just as one of its results arrives.
        async def result() -> Any:
            try:
                return await submitted
            finally:
                submitted.release()  # which drops a cancelled call from the queue

        loop: Any = self._client.loop
        return asyncio.run_coroutine_threadsafe(result(), loop.asyncio_loop)

    def outcome(self, future: Future) -> Any:
        try:
            outcome = future.result()
        except distributed.KilledWorker as error:
            return Fault("crash", str(error))
        if isinstance(outcome, Fault) and outcome.worker is not None:
            self._restart(outcome.worker)
        return outcome

    def _restart(self, address: str) -> None:
        """End a hung call. Only a worker with a nanny can be restarted."""
        with self._restarting:
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
            if workers.get(address, {}).get("nanny"):
                self._client.restart_workers([address], raise_for_error=False)


class _Task:
    """Opaque, since Dask searches arguments for tasks, and unique, since it reuses results."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self._token = arguments, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token

    def __call__(self) -> Any:
        digest, pickled, call, timeout = self.arguments
        return run_installed(digest, pickled, call, timeout, distributed.get_worker().address)
