"""A batch of calls to the user's function: sent out, retried, checked and counted."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np

from cbsample.simulators.failures import Failure, FailureLog
from cbsample.simulators.pools import Pool
from cbsample.simulators.worker import NAN, Call, Fault, attempt

# Gives the call for one row of a batch, or with a leading axis for several.
CallFor = Callable[[Any], Call]

_POLL_SECONDS = 0.1
# Stock MCMC's parallel chains are threads, and a function need not be safe to call from several.
_serial = threading.RLock()


class _Turns:
    """Batches run side by side, but a retry waits until the workers have nothing else to do."""

    def __init__(self) -> None:
        self._changed, self._entry, self._running = threading.Condition(), threading.RLock(), 0

    @contextmanager
    def take(self, alone: bool) -> Iterator[None]:
        with self._entry if alone else nullcontext():
            with self._entry, self._changed:
                self._changed.wait_for(lambda: not (alone and self._running))
                self._running += 1
            try:
                yield
            finally:
                with self._changed:
                    self._running -= 1
                    self._changed.notify_all()


class Simulator:
    """The function, and how to run it. `shapes` is a pytree of its outputs' shapes and dtypes."""

    def __init__(
        self, function: Callable, shapes: Any, vectorized: bool, pool: Pool | None
    ) -> None:
        self.function, self.vectorized, self.pool = function, vectorized, pool
        self.output_tree: Any = jax.tree.structure(shapes)
        self.shapes: list[tuple[int, ...]] = [leaf.shape for leaf in jax.tree.leaves(shapes)]
        self._is_one_array = isinstance(shapes, jax.ShapeDtypeStruct)
        self.num_calls = self.failures_in_a_row = 0
        self.logs = [FailureLog()]  # its own, and then those of the runs in progress
        self.may_have_changed = True
        self.interrupted = threading.Event()
        self.error: BaseException | None = None  # which XLA will reduce to text
        self._lock, self._turns = threading.Lock(), _Turns()

    def __reduce__(self) -> tuple:
        """A copy in another process makes its calls there, with the same results."""
        shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in self.shapes]
        return Simulator, (self.function, self.output_tree.unflatten(shapes), self.vectorized, None)

    def evaluate(
        self, call_for: CallFor, rows: np.ndarray, outputs: list[np.ndarray], failed: np.ndarray
    ) -> None:
        """Fill these rows of `outputs` and `failed`."""
        with self._lock:
            if self.pool is not None and self.may_have_changed:
                self.pool.load(self.function)
                self.may_have_changed = False
        if self.vectorized:
            size = 1 if self.pool is None else self.pool.size()
            faults = self._run(call_for, np.array_split(rows, min(size, len(rows))), outputs)
        else:
            faults = self._run(call_for, rows.tolist(), outputs)
        has_nan = np.any([np.isnan(x[rows]).reshape(len(rows), -1).any(1) for x in outputs], 0)
        with self._lock:
            self.failures_in_a_row = self.failures_in_a_row + len(rows) if has_nan.all() else 0
        for row in rows[has_nan].tolist():
            failed[row] = True
            fault, call = faults.get(row, NAN), call_for([row] if self.vectorized else row)
            with self._lock:
                for log in self.logs:
                    log.add(Failure(fault.cause, *call, fault.details))

    def _run(self, call_for: CallFor, tasks: list, outputs: list[np.ndarray]) -> dict[int, Fault]:
        """Run each task, which is a row or an array of rows, and say which rows failed."""
        faults: dict[int, Fault] = {}
        retries: dict[str, list] = {"timeout": [], "crash": []}
        parts = []
        for task, outcome in zip(tasks, self._attempt(call_for, tasks), strict=True):
            if not isinstance(outcome, Fault):
                self._store(outcome, task, outputs)
            elif np.size(task) > 1:  # to find the rows that are to blame
                parts += np.array_split(task, 2)
            elif outcome.cause in retries:
                retries[outcome.cause].append(task)
            else:
                faults[np.asarray(task).item()] = outcome
        # Calls may have killed each other, through memory or a shared worker, so these go singly.
        for group in filter(None, [retries["timeout"], *([task] for task in retries["crash"])]):
            again = self._attempt(call_for, group, alone=True)
            for task, outcome in zip(group, again, strict=True):
                if isinstance(outcome, Fault):
                    faults[np.asarray(task).item()] = outcome
                else:
                    self._store(outcome, task, outputs)
        return faults | self._run(call_for, parts, outputs) if parts else faults

    def _attempt(self, call_for: CallFor, tasks: list, alone: bool = False) -> list[Any]:
        with self._lock:
            self.num_calls += sum(map(len, tasks)) if self.vectorized else len(tasks)
        if self.pool is not None:
            with self._turns.take(alone):
                return self._attempt_in_parallel(self.pool, [call_for(task) for task in tasks])
        with _serial:
            return [attempt(self.function, call_for(task)) for task in tasks]

    def _attempt_in_parallel(self, pool: Pool, calls: list[Call]) -> list[Any]:
        outcomes: list[Any] = [None] * len(calls)
        pending: dict[Future, int] = {}
        try:
            for index, call in enumerate(calls):
                pending[pool.submit(call, with_function=False)] = index
            while pending:
                done = wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done
                if self.interrupted.is_set():
                    raise KeyboardInterrupt
                for future in done:
                    index = pending.pop(future)
                    outcomes[index] = outcome = pool.outcome(future)
                    if isinstance(outcome, Fault) and outcome.cause == "missing":
                        pending[pool.submit(calls[index], with_function=True)] = index
        except BaseException:
            pool.abandon(list(pending))
            raise
        return outcomes

    def _store(self, value: Any, task: Any, outputs: list[np.ndarray]) -> None:
        leading = (len(task),) if self.vectorized else ()
        try:
            leaves = [value] if self._is_one_array else self.output_tree.flatten_up_to(value)
            arrays = [np.asarray(leaf) for leaf in leaves]
        except ValueError as error:
            raise ValueError(self._wrong_output(f"{value!r:.200}", leading)) from error
        for array, shape, output in zip(arrays, self.shapes, outputs, strict=True):
            if array.dtype.kind not in "fiub":
                raise TypeError(self._wrong_output(f"{value!r:.200}", leading))
            if array.shape != leading + shape:
                raise ValueError(self._wrong_output(f"shape {array.shape}", leading))
            output[task] = array

    def _wrong_output(self, found: str, leading: tuple[int, ...]) -> str:
        expected = self.output_tree.unflatten([leading + shape for shape in self.shapes])
        batch = " With `vectorized=True`, it returns a row for each of the arguments' rows."
        return (
            f"The simulator returned {found}, but real numbers of shape {expected} were expected. "
            "Give `blackbox` the output's `shape`. To mark a failure, raise an exception or return "
            f"NaN.{batch if self.vectorized else ''}"
        )


@contextmanager
def watching(simulators: Sequence[Simulator], log: FailureLog) -> Iterator[None]:
    """Record failures in `log`, and raise the errors of calls from compiled code as they were."""
    for simulator in simulators:
        simulator.error = None
        simulator.logs.append(log)
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as wrapped:  # XLA raises either
        for simulator in simulators:
            if simulator.error is not None:
                raise simulator.error from simulator.error.__cause__
        if "KeyboardInterrupt" in str(wrapped):  # it arrived in JAX's part of the callback
            raise KeyboardInterrupt from None
        raise
    finally:
        for simulator in simulators:
            simulator.logs.remove(log)
