"""Many quasi-Newton descents in lockstep, on gradients or on finite differences.

SciPy's would ask for one point at a time, which neither a compiled batch nor workers can use.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cbsample.exploration.oracle import Oracle

_DIFFERENCE = 0.01  # in the units of the estimated sds
_LEVEL = 0.003  # a fall that is not worth another step
_MOST_REFUSALS = 8
_RESERVED_STEPS = 16


class Ends(NamedTuple):
    position: np.ndarray
    potential: np.ndarray
    factor: np.ndarray  # of the estimated inverse Hessian


def _gradient(
    oracle: Oracle, position: np.ndarray, potential: np.ndarray, factor: np.ndarray
) -> np.ndarray:
    """By forward differences along each factor's columns, and so in its white coordinates."""
    step = _DIFFERENCE * np.sqrt(1 + 1e3 * np.finfo(oracle.dtype).eps * np.abs(potential))[:, None]
    ahead = oracle.potential(position[:, None] + step[..., None] * factor.swapaxes(1, 2))
    # A wall so near cannot be differenced, and the way along it is still open.
    return np.where(np.isfinite(ahead), (ahead - potential[:, None]) / step, 0)


def _whiten(gradient: np.ndarray, factor: np.ndarray) -> np.ndarray:
    return np.einsum("ni,nij->nj", gradient, factor)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sum(a * b, axis=1)


def _update(move: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The BFGS update in product form: the new factor is the old one times this."""
    length, curvature = _dot(move, move), _dot(move, change)
    # Where the slope did not rise, all that is known is that longer steps would do.
    flat = ~(curvature > 1e-4 * length)
    change = np.where(flat[:, None], move / 9, change)
    curvature = np.where(flat, length / 9, curvature)
    right = move / np.sqrt(length * curvature)[:, None] - change / curvature[:, None]
    return np.eye(move.shape[1]) + move[:, :, None] * right[:, None]


def descend(
    oracle: Oracle,
    position: np.ndarray,
    factor: np.ndarray,
    limit: float,
    is_known: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Ends:
    """The ends of the descents that came to rest before the oracle's cost reached `limit`.

    Those that come to where `is_known(position, potential)` are given up.
    """
    position, factor = position.copy(), factor.copy()
    potential, slope = oracle.evaluate(position)
    active, rested = np.isfinite(potential), np.zeros(len(position), bool)
    if oracle.has_gradient:
        slope = _whiten(slope, factor)
    else:
        slope[active] = _gradient(oracle, position[active], potential[active], factor[active])
    reach, refusals = np.ones(len(position)), np.zeros(len(position), int)
    is_first = np.ones(len(position), bool)
    step_cost, fewest = (1, oracle.chunk) if oracle.has_gradient else (oracle.dimension + 1, 1)

    while (rows := np.flatnonzero(active)).size and oracle.cost < limit:
        # One that arrives is worth more than many that do not.
        affordable = max(fewest, int((limit - oracle.cost) / (step_cost * _RESERVED_STEPS)))
        rows, dropped = np.split(rows[np.argsort(potential[rows])], [affordable])
        active[dropped] = False
        steepness = np.linalg.norm(slope[rows], axis=1) + 1e-30
        length = np.minimum(steepness, reach[rows])
        move = -slope[rows] * (length / steepness)[:, None]
        trial = position[rows] + np.einsum("nij,nj->ni", factor[rows], move)
        new, new_slope = oracle.evaluate(trial)
        falls = new < potential[rows]
        reach[rows] = length * np.where(falls, 1, 0.2)
        refusals[rows] = np.where(falls, 0, refusals[rows] + 1)
        known = falls & is_known(trial, new)
        active[rows[known]] = False

        goes_on = falls & ~known
        moved, move, trial, new = rows[goes_on], move[goes_on], trial[goes_on], new[goes_on]
        if oracle.has_gradient:
            new_slope = _whiten(new_slope[goes_on], factor[moved])
        else:
            new_slope = _gradient(oracle, trial, new, factor[moved])
        change = new_slope - slope[moved]
        # The first step says what the overall scale is.
        scale = np.sqrt(np.abs(_dot(move, change)) / (_dot(change, change) + 1e-300))
        scale = np.where(is_first[moved], np.clip(scale, 1e-12, 3), 1)[:, None]
        update = scale[..., None] * _update(move / scale, change * scale)
        fall = potential[moved] - new
        position[moved], potential[moved], is_first[moved] = trial, new, False
        factor[moved], slope[moved] = factor[moved] @ update, _whiten(new_slope, update)
        reach[moved] = 4 * np.sqrt(np.abs(_dot(move, change)) + fall) + 0.1

        level = _LEVEL + 4 * np.finfo(oracle.dtype).eps * np.abs(potential)
        is_level = _dot(slope, slope) < 2 * level
        is_level[moved] &= fall < 10 * level[moved]
        rested |= active & ((is_level & ~is_first) | (refusals >= _MOST_REFUSALS))
        active &= ~rested & np.isfinite(slope).all(axis=1)
    return Ends(position[rested], potential[rested], factor[rested])
