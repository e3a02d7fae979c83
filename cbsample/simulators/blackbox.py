"""`cbsample.blackbox`: a NumPy function that a model can call."""

import numbers
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbsample.errors import check_count, check_flag, check_number, refuse_options
from cbsample.particles import PyTree
from cbsample.simulators.failures import Failure
from cbsample.simulators.local import LocalPool
from cbsample.simulators.pools import ExecutorPool, Pool, ThreadPool
from cbsample.simulators.primitive import Signature, simulate_p
from cbsample.simulators.simulator import Simulator

_recorded: ContextVar[list | None] = ContextVar("recorded", default=None)


def blackbox(
    fn: Callable,
    shape: Any = (),
    *,
    executor: Any = None,
    num_workers: int | None = None,
    vectorized: bool = False,
    timeout: float | None = None,
) -> BlackBox:
    """Wrap a function that JAX cannot trace, for use in a model or a `potential_fn` under `CBS`.

    A call that raises, returns any NaN, or twice times out or kills its worker, has zero density.

    :param fn: a deterministic function of any arguments, which may be pytrees. Arrays and floats
        reach it as NumPy values in float64. Integers and other hashable objects pass as they are.
    :param shape: the shape of its output, or a tuple, list or dict of shapes for several.
    :param executor: a `concurrent.futures.Executor` or a Dask `Client` to run the calls on.
    :param num_workers: instead of `executor`, this many local processes; -1 for one a core.
    :param vectorized: whether `fn` takes and returns arrays with a leading axis of points.
    :param timeout: the seconds that one call may take. Alone, it implies one local process.

    >>> import jax, numpyro, numpyro.distributions as dist, scipy.special
    >>> from cbsample import CBS, MCMC, blackbox
    >>> simulate = blackbox(scipy.special.erf)
    >>> def model():
    ...     x = numpyro.sample("x", dist.Normal())
    ...     numpyro.sample("y", dist.Normal(simulate(x), 0.01), obs=0.52)
    >>> mcmc = MCMC(kernel=CBS(model), progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> round(float(mcmc.get_samples()["x"].mean()), 2)
    0.5
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, but it is {fn!r}.")
    if timeout is not None:
        timeout = check_number("timeout", timeout, allow_zero=False)
    shapes, vectorized = _output_shapes(shape), check_flag("vectorized", vectorized)
    return BlackBox(Simulator(fn, shapes, vectorized, _choose_pool(executor, num_workers, timeout)))


def _output_shapes(shape: Any) -> PyTree:
    def is_shape(part: Any) -> bool:
        return isinstance(part, tuple | list) and all(isinstance(n, numbers.Number) for n in part)

    def describe(part: Any) -> jax.ShapeDtypeStruct:
        lengths = part if is_shape(part) else (part,)
        return jax.ShapeDtypeStruct([check_count("shape", n, 0) for n in lengths], np.float32)

    return jax.tree.map(describe, shape, is_leaf=lambda part: part is None or is_shape(part))


def _choose_pool(executor: Any, num_workers: int | None, timeout: float | None) -> Pool | None:
    if executor is None:
        if num_workers is None:  # a call in this process could not be killed
            return None if timeout is None else LocalPool(1, timeout)
        count = -1 if num_workers == -1 else check_count("num_workers", num_workers, 1)
        return LocalPool(count, timeout)
    refuse_options(
        "starts local processes, so leave it out with `executor`.", num_workers=num_workers
    )
    client = getattr(executor, "_client", executor)  # of `client.get_executor()`
    if hasattr(client, "register_plugin"):
        from cbsample.simulators.cluster import DaskPool

        return DaskPool(client, executor, timeout)
    if not isinstance(executor, Executor):
        raise TypeError(
            "`executor` must be a `concurrent.futures.Executor` or a Dask `Client`, but it is "
            f"{executor!r}. For local processes, pass `num_workers=` instead."
        )
    return (ThreadPool if isinstance(executor, ThreadPoolExecutor) else ExecutorPool)(
        executor, timeout
    )


def _is_operand(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | float):
        return True
    remedy = "or bind it to the function with `functools.partial`."
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fiubc":
        narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if leaf.dtype.kind in "iu" and np.any(leaf.astype(narrow) != leaf):
            raise ValueError(
                f"An argument of a black box has integers that overflow {narrow}. Call "
                f"`numpyro.enable_x64()`, {remedy}"
            )
        return True
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"A black box cannot take a {type(leaf).__name__} from the model. Pass arrays of "
            f"numbers, {remedy}"
        ) from None
    return False


@contextmanager
def recording() -> Iterator[list[tuple[Callable, tuple, dict[str, Any]]]]:
    """A model that is traced here only lists its calls, and gets ones for their results."""
    calls: list = []
    token = _recorded.set(calls)
    try:
        yield calls
    finally:
        _recorded.reset(token)


def _recorder(simulator: Simulator, calls: list) -> Simulator:
    ones = simulator.output_tree.unflatten([np.ones(shape) for shape in simulator.shapes])

    def record(*args: Any, **kwargs: Any) -> PyTree:
        calls.append((simulator.function, args, kwargs))
        return ones

    return Simulator(record, jax.eval_shape(lambda: ones), False, None)


class BlackBox:
    """What `blackbox` returns. Its counts cover all the calls since it was made."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        # Each run traces the model, and may follow a change to a global that the function reads.
        self._simulator.may_have_changed = True
        leaves, tree = jax.tree.flatten((args, kwargs))
        operands = [jnp.asarray(leaf) for leaf in leaves if _is_operand(leaf)]
        constants = tuple(None if _is_operand(leaf) else leaf for leaf in leaves)
        signature = Signature(tree, constants, jnp.result_type(float))
        calls = _recorded.get()
        simulator = self._simulator if calls is None else _recorder(self._simulator, calls)
        *outputs, _ = simulate_p.bind(np.True_, *operands, simulator=simulator, signature=signature)
        return self._simulator.output_tree.unflatten(outputs)

    @property
    def num_calls(self) -> int:
        """The points that the function was given, with retries."""
        return self._simulator.num_calls

    @property
    def num_failures(self) -> int:
        return self._simulator.logs[0].count

    @property
    def failures(self) -> list[Failure]:
        return self._simulator.logs[0].kept
