"""Fit a dense linear chart, where correlations are too many for a metric of low rank.

The covariance is E[H²]^(-1/2) for the Hessian H, as in `adaptation.metric_fit`. It is measured
once, by differences of gradients, since a refit in every window would cost d³ each time.
"""

import jax
import numpy as np
from scipy.fft import dct

from cbsample.dynamics.atlas import Whitened
from cbsample.exploration.oracle import Oracle

MAX_DIMENSION = 2048
_NUM_BASES = 4  # each has d directions
_NUM_TRIALS = 256
_DIFFERENCE = 0.05  # sds
_WIDEST = 10  # times the particles' spread; gradients cannot see walls


def needed_gain(dimension: int) -> float:
    """In leapfrog steps saved, for the chart's two products in each to pay."""
    return 1.5 * (1 + dimension / 350)


def most_evaluations(dimension: int) -> int:
    return _NUM_BASES * dimension + 4 * _NUM_TRIALS


def _frequency(white: np.ndarray, changes: np.ndarray) -> float:
    return np.sqrt(np.sum(changes**2) / np.abs(np.vecdot(white, changes)).sum())


def whiten(
    rng: np.random.Generator, oracle: Oracle, position: np.ndarray, factor: np.ndarray
) -> Whitened | None:
    """A chart for these particles' posterior, if it is clearly better than the metric `factor`."""
    dimension, position = oracle.dimension, position[:_NUM_TRIALS]
    gradient = oracle.evaluate(position)[1]

    def curvatures(white: np.ndarray, factor: np.ndarray) -> np.ndarray:
        own = rng.integers(len(position), size=len(white))
        potential, moved = oracle.evaluate(position[own] + _DIFFERENCE * white @ factor.T)
        changes = (moved - gradient[own]) @ factor / _DIFFERENCE
        return np.where(np.isfinite(potential)[:, None], changes, white)

    # Orthogonal directions add no noise of their own, and these have equal parts of every axis.
    signs = rng.choice([-1.0, 1.0], (_NUM_BASES, 1, dimension))
    white = (signs * dct(np.eye(dimension), axis=0, norm="ortho")).reshape(-1, dimension)
    white *= dimension**0.5
    changes = curvatures(white, factor)
    values, vectors = np.linalg.eigh(changes.T @ changes / len(changes))
    periods = np.maximum(values, 1e-12 * values[-1] + 1e-100) ** -0.25
    fitted = factor @ (vectors * periods)

    trials = rng.normal(size=(_NUM_TRIALS, dimension))
    slow_period = np.sqrt(np.sum(periods**4) / np.sum(periods**2))
    gain = slow_period * _frequency(white, changes) / _frequency(trials, curvatures(trials, fitted))
    sd = np.linalg.norm(fitted, axis=1)
    if not (gain > needed_gain(dimension) and np.all(sd < _WIDEST * position.std(axis=0))):
        return None
    whitener = np.linalg.inv(fitted / sd[:, None]) / sd  # so that unlike units cost no precision
    return jax.device_put(Whitened(position.mean(axis=0), fitted, whitener))
