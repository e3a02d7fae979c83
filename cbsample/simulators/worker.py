"""What runs beside the user's function. Workers import this module, so it must not import JAX."""

import copy
import os
import pickle
import signal
import sys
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


NAN = Fault("nan", "It returned NaN.")


def timed_out(timeout: float | None, worker: str | None = None) -> Fault:
    return Fault("timeout", f"The call took more than {timeout} s.", worker)


def attempt(function: Callable, call: Call) -> Any:
    try:
        value = function(*call[0], **call[1])
        if isinstance(value, float):  # NaN is a failure whatever the shape, of a batch too
            return value if value == value else NAN
        return copy.deepcopy(value)  # compiled code often writes each result into the same array
    except Exception, SystemExit:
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


def has_code_older_than_its_files(started: float) -> bool:
    """Whether a module of the user's was edited after this worker `started`."""
    files = [vars(m).get("__file__") for m in list(sys.modules.values()) if type(m) is type(sys)]
    own = [file for file in files if file and not file.startswith((sys.prefix, sys.base_prefix))]
    return any(os.path.exists(file) and os.path.getmtime(file) > started for file in own)


def serve(parent: int) -> None:
    """Prepare a local worker. Ctrl-C must not fail its call, and it must not outlive `parent`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
