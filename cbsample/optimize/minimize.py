"""`cbsample.minimize`: its options checked, and its result in SciPy's form."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import init_to_uniform
from numpyro.util import is_prng_key
from scipy.optimize import OptimizeResult

from cbsample.errors import check_count, check_number, check_optional_count, refuse_options
from cbsample.exploration.probes import draw_points
from cbsample.keys import own_key
from cbsample.optimize import objective, swarms
from cbsample.optimize.restarts import Restarts
from cbsample.particles import PyTree
from cbsample.simulators.failures import FailureLog
from cbsample.simulators.simulator import watching
from cbsample.targets.problem import Problem
from cbsample.targets.target import Layout

_NOISES = "anisotropic", "isotropic"
_MAX_COVARIANCE_DIMENSION = 2000
_MESSAGES = (
    "The particles reached consensus.",
    "The budget ended before consensus. Raise `max_evaluations`, or check that `fn` has a minimum.",
    "Ctrl-C stopped the search. This is the best point so far.",
    "The particles ran away, so `fn` seems to have no minimum. Check it, or give `bounds`.",
)


def minimize(
    fn: Callable,
    x0: PyTree = None,
    *,
    key: Array,
    scale: PyTree = None,
    method: str = "cbs",
    args: tuple = (),
    kwargs: dict[str, Any] | None = None,
    bounds: Any = None,
    max_evaluations: int | None = None,
    max_restarts: int | None = None,
    tol: float = 1e-6,
    num_particles: int | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    sigma: float | None = None,
    noise: str | None = None,
    init_strategy: Callable | None = None,
) -> OptimizeResult:
    """Find a global minimum without gradients, or the posterior mode of a NumPyro model.

    The result has `x`, `fun`, `nfev`, `nit`, `success`, `status` and `message`, as SciPy's does,
    and `num_restarts`, `failures` and `num_failures`. NaN and failed calls count as +inf.

    :param fn: a JAX function or a `blackbox`, called as `fn(x, *args, **kwargs)`. Without `x0`, a
        model, whose mode is found on the constrained scale, without Jacobian terms.
    :param x0: the centre of the first ensemble: an array, or a pytree of them.
    :param key: a JAX key.
    :param scale: the sd of the first ensemble, for all coordinates or for each. It should cover
        the region worth searching. By default 1, or a quarter of the width of finite bounds.
    :param method: "cbs" adapts to correlations. "cbo" needs no d × d matrix.
    :param bounds: (low, high) as numbers or arrays, a list of such pairs, or SciPy's `Bounds`.
        None means no limit.
    :param max_evaluations: by default 10,000 for each dimension, and at least 20,000.
    :param max_restarts: by default, as many as go on helping.
    :param tol: the ensemble's size at consensus, over the smaller of `scale` and 1 + |x|.
    :param num_particles: the default grows with the dimension.
    :param alpha: the memory α = exp(−dt) in [0, 1). With "cbs", it selects the paper's plain step.
    :param beta: a fixed inverse temperature β. With "cbs", it selects that step too.
    :param sigma: with "cbo", the noise σ.
    :param noise: with "cbo", "anisotropic" (the default) or "isotropic".
    :param init_strategy: for a model, a NumPyro initialization strategy.

    >>> import jax, numpyro, numpyro.distributions as dist
    >>> from cbsample import minimize
    >>> result = minimize(lambda: numpyro.sample("x", dist.Gamma(3.0)), key=jax.random.key(0))
    >>> round(float(result.x["x"]), 2)
    2.0
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, but it is {fn!r}.")
    if not is_prng_key(key):
        raise TypeError(f"`key` must be one JAX key, like `jax.random.key(0)`, but it is {key!r}.")
    if not isinstance(args, tuple):
        args = (args,)
    if x0 is None:
        refuse_options("needs `x0`. A model's bounds are its priors' supports.", bounds=bounds)
        problem = objective.of_model(fn, args, kwargs or {})
        start, spread = _start_of_model(problem, init_strategy)
    else:
        refuse_options("belongs to a model, which takes no `x0`.", init_strategy=init_strategy)
        x0 = np.asarray(x0) if _is_flat_sequence(x0) else x0
        if not (layout := Layout.of(x0)).size:
            raise ValueError(f"`x0` must hold at least one number, but it is {x0!r}.")
        problem = objective.of_function(fn, layout, args, kwargs or {})
        start, spread = np.asarray(problem.flatten(x0, (), "`x0`"))[0], np.ones(layout.size)
    target, dimension = problem.target, start.size

    lower, upper = objective.box(bounds, target.layout)
    if scale is None:
        spread = np.where(np.isfinite(upper - lower) & (upper > lower), (upper - lower) / 4, spread)
    else:
        spread = objective.per_coordinate("scale", scale, target.layout)
    if not np.all(np.isfinite(spread) & (spread > 0)):
        raise ValueError(f"`scale` must be positive and finite, but it is {scale!r}.")
    swarm = _choose_swarm(method, dimension, alpha, beta, sigma, noise)
    size = check_optional_count("num_particles", num_particles, 4)
    size = size or swarm.default_num_particles(dimension)
    budget = 10_000 * max(dimension, 2) if max_evaluations is None else max_evaluations
    bounded = objective.Objective(target, *jax.device_put((lower, upper)))
    restarts = Restarts(
        own_key(key),
        swarm,
        bounded,
        spread,
        size,
        check_number("tol", tol, allow_zero=True),
        min(check_count("max_evaluations", budget, size), 2**30),
    )

    try:
        with watching(target.simulators, failures := FailureLog()):
            limit = check_optional_count("max_restarts", max_restarts, 0)
            restarts.minimize(np.clip(start, lower, upper), limit)
        status = 3 if restarts.has_run_away else 0 if restarts.has_agreed else 1
    except KeyboardInterrupt:
        if math.isinf(restarts.value):
            raise
        status = 2
    if math.isinf(restarts.value):
        _refuse(problem, restarts, failures)
    return OptimizeResult(
        x=jax.tree.map(lambda leaf: np.asarray(leaf)[0], bounded.report(restarts.best)),
        fun=restarts.value,
        nfev=restarts.num_evaluations,
        nit=restarts.num_steps,
        success=status == 0,
        status=status,
        message=_MESSAGES[status],
        num_restarts=restarts.num_runs - 1,
        failures=failures.kept,
        num_failures=failures.count,
    )


def _is_flat_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) and all(map(np.isscalar, value))


def _start_of_model(problem: Problem, strategy: Callable | None) -> tuple[np.ndarray, np.ndarray]:
    draw: Any = problem.start_from(strategy or init_to_uniform)
    points = np.asarray(draw_points(draw, 0), float)
    low, middle, high = np.quantile(points, [0.16, 0.5, 0.84], axis=0)
    return middle, np.where(high > low, (high - low) / 2, 1)


def _refuse(problem: Problem, restarts: Restarts, failures: FailureLog) -> None:
    if problem.model is not None:
        problem.refuse_start(restarts.best.position, failures)
    raise ValueError(
        f"`fn` was not finite at any of {restarts.num_evaluations} points about `x0`. Check it, "
        "`x0` and `scale`.\n" + "".join(map(str, failures.kept[:1]))
    )


def _choose_swarm(
    method: str,
    dimension: int,
    alpha: float | None,
    beta: float | None,
    sigma: float | None,
    noise: str | None,
) -> swarms.Swarm:
    if alpha is not None:
        alpha = check_number("alpha", alpha, allow_zero=True, below=1)
    if beta is not None:
        beta = check_number("beta", beta, allow_zero=False)
    if method == "cbs":
        refuse_options('belongs to `method="cbo"`. Leave it out.', sigma=sigma, noise=noise)
        if dimension > _MAX_COVARIANCE_DIMENSION:
            raise ValueError(
                f'`method="cbs"` keeps a {dimension:,} × {dimension:,} covariance, and its limit '
                f'is {_MAX_COVARIANCE_DIMENSION:,} dimensions. Pass `method="cbo"`.'
            )
        is_plain = alpha is not None or beta is not None
        return swarms.PlainCBS(alpha or 0.0, beta) if is_plain else swarms.Search()
    if method != "cbo":
        raise ValueError(f'`method` must be "cbs" or "cbo", but it is {method!r}.')
    if noise not in (None, *_NOISES):
        raise ValueError(f"`noise` must be one of {_NOISES}, but it is {noise!r}.")
    is_isotropic = noise == "isotropic"
    if sigma is None:  # about the most that still lets the swarm contract
        sigma = 1.3 / dimension**0.5 if is_isotropic else 3.6
    sigma = check_number("sigma", sigma, allow_zero=True)
    return swarms.CBO(0.9 if alpha is None else alpha, beta, sigma, is_isotropic)
