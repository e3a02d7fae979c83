"""`jax.jit` with XLA's options for a CPU, for functions that only the host calls."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax


def _is_debugging() -> bool:
    return jax.config.values["jax_disable_most_optimizations"]


def _options() -> dict[str, int] | None:
    if jax.default_backend() != "cpu" or _is_debugging():
        return None
    # The lower level compiles a quarter faster, and AVX-512 more than makes up for it.
    return {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}


def compiled(function: Callable, static_argnames: str | tuple[str, ...] = ()) -> Callable:
    @cache  # not on import, which must not start a backend
    def jitted() -> Callable:
        return jax.jit(function, static_argnames=static_argnames, compiler_options=_options())

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return jitted()(*arguments)

    return call
