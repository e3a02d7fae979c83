"""A mode's Laplace approximation, and whether a ridge of potential parts two of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cbsample.exploration.oracle import Oracle

_RISE = 0.125  # of the potential over a difference: half an sd
_MOST_PASSES = 8
_BARRIER = 1.5  # a lower one is crossed by ordinary steps


class Peak(NamedTuple):
    position: np.ndarray
    potential: float
    factor: np.ndarray  # of the covariance
    whitener: np.ndarray  # its inverse
    log_volume: float

    @classmethod
    def of(cls, position: np.ndarray, potential: float, factor: np.ndarray) -> Peak:
        return cls(position, potential, factor, _inverse(factor), np.linalg.slogdet(factor)[1])

    @property
    def log_mass(self) -> float:
        return self.log_volume - self.potential

    def rise(self, points: np.ndarray) -> np.ndarray:
        """How far above the peak the potential would be, were it quadratic."""
        white = (points - self.position[..., None, :]) @ self.whitener.mT
        return (white**2).sum(axis=-1) / 2


def stack(peaks: Sequence[Peak], dimension: int, count: int) -> Peak:
    """With a leading axis of `count`. The padding is NaN, which is like no point."""
    blank = np.full((dimension, dimension), np.nan)
    rows = [*peaks, *[Peak(blank[0], np.nan, blank, blank, np.nan)] * (count + 1 - len(peaks))]
    return jax.tree.map(lambda *parts: np.array(parts)[:count], *rows)


def is_known(peaks: Any, points: Any, potentials: Any) -> Any:
    """Whether each point is in the bulk of one of the stacked peaks, or on its quadratic."""
    rise, found = peaks.rise(points), potentials - peaks.potential[:, None]
    is_in_bulk = (rise < 2 + points.shape[1]) & (found > rise / 3)
    return ((abs(found - rise) < 0.005 * rise) | is_in_bulk).any(axis=0)


def _inverse(factor: np.ndarray) -> np.ndarray:
    units = np.linalg.norm(factor, axis=1)  # so that unlike ones cost no precision
    return np.linalg.inv(factor / units[:, None]) / units


def measure(
    oracle: Oracle, position: np.ndarray, level: float, guess: np.ndarray
) -> tuple[Peak, bool]:
    """Difference along the columns of `guess`. Also says whether this is surely a minimum.

    A ridge's slope shows only along the true axes, so a poor guess leaves that in doubt.
    """
    wanted = _RISE + 100 * np.finfo(oracle.dtype).eps * abs(level)

    def rises(offsets: np.ndarray) -> np.ndarray:
        found = oracle.potential(position + offsets) - level
        return np.where(found < np.inf, np.minimum(found, 1e4), 4 * wanted)  # a wall confines too

    def fit_lengths(axes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        for number in range(_MOST_PASSES):
            ahead, behind = rises(np.stack([axes, -axes]))
            size = np.maximum(np.abs(ahead) + np.abs(behind), wanted / 1e3)
            stretch = (2 * wanted / size) ** 0.4  # damped, since the rise may be quartic
            if np.all(np.abs(np.log(stretch)) < 0.4) or number == _MOST_PASSES - 1:
                break
            axes = axes * stretch[:, None]
        return axes, ahead, behind, number

    axes, ahead, behind, _ = fit_lengths(guess.T * np.sqrt(2 * wanted))
    hessian, (first, second) = np.diag(ahead + behind), np.triu_indices(len(axes), 1)
    mixed = rises(axes[first] + axes[second]) - ahead[first] - ahead[second]
    hessian[first, second] = hessian[second, first] = mixed
    values, vectors = np.linalg.eigh(hessian)
    # Skew can push a small curvature below zero.
    axes = (vectors * np.sqrt(2 * wanted / np.maximum(np.abs(values), wanted / 1e3))).T @ axes
    axes, ahead, behind, num_changes = fit_lengths(axes)
    is_sure = not num_changes and min(ahead.min(), behind.min()) > -wanted / 2

    # Nearly parallel axes pass those tests too, but fail this one along the coordinates.
    expected = 1 / np.linalg.norm(_inverse(axes.T), axis=0)
    found, _, _, num_changes = fit_lengths(np.diag(expected))
    factor = (np.diag(found) / expected)[:, None] * axes.T / np.sqrt(2 * wanted)
    peak = Peak.of(position, level, factor)
    return peak, bool(is_sure and np.isfinite(peak.log_mass)) and num_changes < 2


def are_apart(oracle: Oracle, peak: Peak, position: np.ndarray, level: float) -> bool:
    # Closer towards the ends, since a narrow mode's ridge is near it.
    shares = np.array([0.03, 0.12, 0.3, 0.5, 0.7, 0.88, 0.97])[:, None]
    between = oracle.potential(peak.position + shares * (position - peak.position))
    return bool(between.max() > max(level, peak.potential) + _BARRIER)
