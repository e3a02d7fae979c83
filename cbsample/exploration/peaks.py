"""A mode's Laplace approximation, and whether a ridge of potential parts two of them."""

from typing import NamedTuple

import numpy as np

from cbsample.exploration.oracle import Oracle

_RISE = 0.125  # of the potential over a difference: half an sd
_MOST_PASSES, _MOST_TURNS = 12, 2
_BARRIER = 1.5  # a lower one is crossed by ordinary steps


class Peak(NamedTuple):
    position: np.ndarray
    potential: float
    factor: np.ndarray  # of the covariance
    whitener: np.ndarray  # its inverse
    log_volume: float

    @property
    def log_mass(self) -> float:
        return self.log_volume - self.potential

    def rise(self, points: np.ndarray) -> np.ndarray:
        """How far above the peak the potential would be, were it quadratic."""
        return np.sum(((points - self.position) @ self.whitener.T) ** 2, axis=1) / 2


def measure(oracle: Oracle, position: np.ndarray, level: float, guess: np.ndarray) -> Peak | None:
    """None if this is no minimum. Only differences along the true axes show a ridge's slope."""
    wanted = _RISE + 100 * np.finfo(oracle.dtype).eps * abs(level)
    first, second = np.triu_indices(len(guess), 1)

    def rises(offsets: np.ndarray) -> np.ndarray:
        found = oracle.potential(position + offsets) - level
        return np.where(found < 1e6, found, 4 * wanted)  # a wall confines as a slope would

    axes, num_turns = guess.T * np.sqrt(2 * wanted), 0
    for _ in range(_MOST_PASSES):
        ahead, behind = rises(np.stack([axes, -axes]))
        if min(ahead.min(), behind.min()) < -wanted / 2:
            return None
        stretch = np.sqrt(2 * wanted / np.maximum(ahead + behind, wanted / 100))
        if np.any(np.abs(np.log(stretch)) > 0.5):
            axes = axes * stretch[:, None] ** 0.8  # damped, since the rise may be quartic
            continue
        hessian = np.diag(ahead + behind)
        mixed = rises(axes[first] + axes[second]) - ahead[first] - ahead[second]
        hessian[first, second] = hessian[second, first] = mixed
        values, vectors = np.linalg.eigh(hessian)
        # Skew can push a small curvature below zero.
        factor = axes.T @ (vectors / np.sqrt(np.maximum(np.abs(values), wanted / 50)))
        if values[0] > wanted / 4:
            return Peak(
                position, level, factor, np.linalg.inv(factor), np.linalg.slogdet(factor)[1]
            )
        if (num_turns := num_turns + 1) > _MOST_TURNS:
            break
        axes = factor.T * np.sqrt(2 * wanted)
    return None


def are_apart(oracle: Oracle, peak: Peak, position: np.ndarray, level: float) -> bool:
    # Closer towards the ends, since a narrow mode's ridge is near it.
    shares = np.array([0.03, 0.12, 0.3, 0.5, 0.7, 0.88, 0.97])[:, None]
    between = oracle.potential(peak.position + shares * (position - peak.position))
    return bool(between.max() > max(level, peak.potential) + _BARRIER)
