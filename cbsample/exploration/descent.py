"""Many quasi-Newton descents in lockstep, on gradients or on finite differences.

SciPy's would ask for one point at a time, which neither a compiled batch nor workers can use.
A step works on NumPy's arrays and on JAX's, so it can be looped on the host or compiled.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from cbsample.compiling import compiled
from cbsample.exploration.oracle import Oracle, evaluate_traced
from cbsample.exploration.peaks import Peak, is_known, stack
from cbsample.targets.target import Target

MOST_COMPILED, _MOST_COMPILED_PEAKS = 16, 4
_DIFFERENCE = 0.01  # in the units of the estimated sds
_LEVEL = 0.003  # a fall that is not worth another step
_MOST_REFUSALS = 8
_RESERVED_STEPS = 16

# Points, of which those with NaN are skipped, give potentials, gradients and their cost.
Evaluate = Callable[[Any], tuple[Any, Any, Any]]


class Ends(NamedTuple):
    position: np.ndarray
    potential: np.ndarray
    factor: np.ndarray  # of the estimated inverse Hessian


class _Descents(NamedTuple):
    position: Any
    potential: Any
    factor: Any
    slope: Any  # in the factor's white coordinates
    reach: Any
    refusals: Any
    is_first: Any
    active: Any
    rested: Any

    def take(self, rows: Any) -> _Descents:
        return _Descents(*(np.asarray(part)[rows] for part in self))


class _Rules(NamedTuple):
    has_gradient: bool
    eps: float  # of the potential's precision
    fewest: int  # descents that cost no more than one


def _dot(a: Any, b: Any) -> Any:
    return (a * b).sum(axis=-1)


def _slope(
    evaluate: Evaluate, rules: _Rules, position: Any, potential: Any, gradient: Any, factor: Any
) -> tuple[Any, Any]:
    """And its cost. Without a gradient, by forward differences along each factor's columns."""
    xp = position.__array_namespace__()
    if rules.has_gradient:
        return (gradient[:, None] @ factor)[:, 0], 0
    step = _DIFFERENCE * xp.sqrt(1 + 1e3 * rules.eps * xp.abs(potential))[:, None]
    points = position[:, None] + step[..., None] * factor.swapaxes(1, 2)
    ahead, _, cost = evaluate(points.reshape(-1, position.shape[1]))
    ahead = ahead.reshape(position.shape)
    # A wall so near cannot be differenced, and the way along it is still open.
    return xp.where(xp.isfinite(ahead), (ahead - potential[:, None]) / step, 0), cost


def _update(move: Any, change: Any) -> Any:
    """The BFGS update in product form: the factor is multiplied by I + move ⊗ this."""
    xp = move.__array_namespace__()
    length, curvature = _dot(move, move), _dot(move, change)
    # Where the slope did not rise, all that is known is that longer steps would do.
    flat = ~(curvature > 1e-4 * length)
    change = xp.where(flat[:, None], move / 9, change)
    curvature = xp.where(flat, length / 9, curvature)
    return move / xp.sqrt(length * curvature)[:, None] - change / curvature[:, None]


def _step(
    evaluate: Evaluate, rules: _Rules, peaks: Peak, old: _Descents, room: Any
) -> tuple[_Descents, Any]:
    """Also gives the evaluations that are left of `room`."""
    xp = old.position.__array_namespace__()
    # One that arrives is worth more than many that do not.
    step_cost = 1 if rules.has_gradient else old.position.shape[1] + 1
    affordable = xp.maximum(rules.fewest, room // (step_cost * _RESERVED_STEPS))
    rank = xp.argsort(xp.argsort(xp.where(old.active, old.potential, xp.inf), stable=True))
    active = old.active & (rank < affordable)

    steepness = xp.sqrt(_dot(old.slope, old.slope)) + 1e-30
    length = xp.minimum(steepness, old.reach)
    move = -old.slope * (length / steepness)[:, None]
    shift = (old.factor @ move[..., None])[..., 0]
    trial = xp.where(active[:, None], old.position + shift, xp.nan)
    new, gradient, cost = evaluate(trial)
    falls = new < old.potential
    known = falls & is_known(peaks, trial, new)
    moved = falls & ~known

    reached = xp.where(moved[:, None], trial, xp.nan)
    slope, more_cost = _slope(evaluate, rules, reached, new, gradient, old.factor)
    change, fall = slope - old.slope, old.potential - new
    work = xp.abs(_dot(move, change))
    # The first step says what the overall scale is.
    scale = xp.sqrt(work / (_dot(change, change) + 1e-300))
    scale = xp.where(old.is_first & moved, xp.clip(scale, 1e-12, 3), 1)[:, None]
    update = xp.where(moved[:, None], _update(move / scale, change * scale), 0)
    shift = xp.where(moved[:, None], shift, 0)
    factor = scale[..., None] * old.factor + shift[..., None] * update[:, None]
    slope = xp.where(moved[:, None], scale * slope + _dot(slope, move)[:, None] * update, old.slope)

    potential, is_first = xp.where(moved, new, old.potential), old.is_first & ~moved
    refusals = xp.where(falls, 0, old.refusals + 1)
    level = _LEVEL + 4 * rules.eps * xp.abs(potential)
    is_level = (_dot(slope, slope) < 2 * level) & (~moved | (fall < 10 * level)) & ~is_first
    rested = old.rested | active & ~known & (is_level | (refusals >= _MOST_REFUSALS))
    return _Descents(
        position=xp.where(moved[:, None], trial, old.position),
        potential=potential,
        factor=factor,
        slope=slope,
        reach=xp.where(moved, 4 * xp.sqrt(work + xp.abs(fall)) + 0.1, 0.2 * length),
        refusals=refusals,
        is_first=is_first,
        active=active & ~known & ~rested & xp.isfinite(slope).all(axis=1),
        rested=rested,
    ), room - cost - more_cost


@partial(compiled, static_argnames=("rules", "dtype"))
def _compiled_steps(
    target: Target, rules: _Rules, dtype: Any, peaks: Peak, descents: _Descents, room: Any
) -> tuple[_Descents, Any]:
    step = partial(_step, partial(evaluate_traced, target, dtype), rules, peaks)
    return lax.while_loop(
        lambda carry: carry[0].active.any() & (carry[1] > 0),
        lambda carry: step(*carry),
        (descents, room),
    )


def descend(
    oracle: Oracle,
    position: np.ndarray,
    factor: np.ndarray,
    limit: float,
    peaks: Sequence[Peak],
    may_compile: bool = False,
) -> Ends:
    """The ends of the descents that came to rest before the oracle's cost reached `limit`.

    Those that come to one of `peaks` are given up.
    """

    def evaluate(points: np.ndarray) -> tuple:
        before = oracle.cost
        return *oracle.evaluate(points), oracle.cost - before

    fewest = oracle.chunk if oracle.has_gradient else 1
    rules = _Rules(oracle.has_gradient, float(np.finfo(oracle.dtype).eps), fewest)
    potential, gradient = oracle.evaluate(position)
    slope = _slope(evaluate, rules, position, potential, gradient, factor)[0]
    count, active = len(position), np.isfinite(potential)
    flags = np.zeros(count, int), np.ones(count, bool), active, np.zeros(count, bool)
    now = _Descents(position, potential, factor, slope, np.ones(count), *flags)
    room = float(limit - oracle.cost)

    if may_compile and count <= MOST_COMPILED and len(peaks) <= _MOST_COMPILED_PEAKS:
        rows = np.arange(MOST_COMPILED)
        now = now.take(rows % count)._replace(active=np.append(active, rows[count:] < 0))
        known = stack(peaks, oracle.dimension, _MOST_COMPILED_PEAKS)
        with jax.enable_x64():  # as on the host, whatever the target's precision
            now, left = _compiled_steps(oracle.target, rules, oracle.dtype, known, now, room)
        oracle.cost += round(room - float(left))
        return Ends(*now.take(np.asarray(now.rested))[:3])

    ends, known = [now.take(now.rested)], stack(peaks, oracle.dimension, len(peaks))
    while now.active.any() and room > 0:
        now, room = _step(evaluate, rules, known, now, room)
        if not now.active.all():
            ends.append(now.take(now.rested))
            now = now.take(now.active)
    return Ends(*map(np.concatenate, list(zip(*ends, strict=True))[:3]))
