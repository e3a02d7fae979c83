"""The package's warning and errors, and checks on options."""

import math
import numbers
from typing import Any


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


class NoGradientError(TypeError):
    """A method that needs gradients met a black box."""


class CheckpointError(RuntimeError):
    """A checkpoint was refused, or could not be written. Its file is as it was."""


def check_count(name: str, value: Any, minimum: int) -> int:
    whole = isinstance(value, numbers.Real) and math.isfinite(value) and value == math.floor(value)
    if isinstance(value, bool) or not whole or value < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, but it is {value!r}.")
    return int(value)


def check_optional_count(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else check_count(name, value, minimum)


def check_number(name: str, value: Any, *, allow_zero: bool, below: float = math.inf) -> float:
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not (is_scalar and (value >= 0 if allow_zero else value > 0) and value < below):
        interval = f"{'[' if allow_zero else '('}0, {below})"
        raise ValueError(f"`{name}` must be a number in {interval}, but it is {value!r}.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False, but it is {value!r}.")
    return bool(value)


def refuse_options(reason: str, **options: Any) -> None:
    """Refuse any of these options that was given, rather than ignore it."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"`{name}` {reason}")
