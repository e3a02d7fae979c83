"""What runs beside the user's function. Workers import this module, so it must not import JAX."""

import os
import pickle
import signal
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Call = tuple[tuple, dict[str, Any]]  # positional and keyword arguments

_MOST_FUNCTIONS = 16  # a long-lived cluster sees a new one at each edit
_functions: OrderedDict[str, Callable] = OrderedDict()


class Fault(NamedTuple):
    """Why a call gave no value. "missing" means that the worker lacks the function."""

    cause: Literal["exception", "nan", "timeout", "crash", "missing"]
    details: str = ""
    worker: str | None = None  # the address of one that still runs a hung call


def timed_out(timeout: float | None, worker: str | None = None) -> Fault:
    return Fault("timeout", f"The call took more than {timeout} s.", worker)


def attempt(function: Callable, call: Call) -> Any:
    try:
        return function(*call[0], **call[1])
    except (Exception, SystemExit):
        return Fault("exception", traceback.format_exc())


def attempt_within(
    function: Callable, call: Call, timeout: float | None, worker: str | None = None
) -> Any:
    """Timing here leaves out the wait in a queue. A hung call is abandoned, not stopped."""
    if timeout is None:
        return attempt(function, call)
    results: list[Any] = []
    thread = threading.Thread(target=lambda: results.append(attempt(function, call)), daemon=True)
    thread.start()
    thread.join(timeout)
    return results[0] if results else timed_out(timeout, worker)


def install(digest: str, pickled: bytes) -> None:
    if digest not in _functions:
        _functions[digest] = pickle.loads(pickled)
        if len(_functions) > _MOST_FUNCTIONS:
            _functions.popitem(last=False)


def run_installed(
    digest: str,
    pickled: bytes | None,
    call: Call,
    timeout: float | None,
    worker: str | None = None,
) -> Any:
    if pickled is not None:
        install(digest, pickled)
    if digest not in _functions:
        return Fault("missing")
    return attempt_within(_functions[digest], call, timeout, worker)


def serve(parent: int) -> None:
    """Prepare a local worker. Ctrl-C must not fail its call, and it must not outlive `parent`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
