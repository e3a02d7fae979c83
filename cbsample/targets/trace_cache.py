"""JAX caches the traces of loop bodies and jitted functions, with the globals that they first saw.

Bypassing that cache also retraces all of `jax.numpy`, so it is done only for models that need it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpyro
from jax.extend.core import jaxprs_in_params

_LIBRARIES = str(Path(jax.__file__).parent / "_src"), str(Path(numpyro.__file__).parent)
_context = jax.make_user_context(default_value=None)
_numbers = itertools.count()


def bypassed() -> AbstractContextManager:
    return _context(next(_numbers))


def _inner_functions(jaxpr: Any) -> Iterator[tuple[str, Any]]:
    """Each nested jaxpr that may hold the user's code, after the name of its primitive."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            if name != "jit" or not any(
                path in str(inner.debug_info.func_src_info) for path in _LIBRARIES
            ):
                yield name, inner
                yield from _inner_functions(inner)


def may_be_stale(function: Callable, argument: Any) -> bool:
    """Whether a trace of `function` may take some of the user's code from the cache."""

    def trace() -> list[tuple[str, Any]]:
        return list(_inner_functions(jax.make_jaxpr(lambda x: function(x))(argument)))

    def variables(functions: list[tuple[str, Any]]) -> set:
        return {v for _, jaxpr in functions for equation in jaxpr.eqns for v in equation.outvars}

    first = trace()
    if any(name == "jit" for name, _ in first):  # `odeint` has a cache that leaves no sign
        return True
    return bool(first) and not variables(first).isdisjoint(variables(trace()))
