"""Fit a `Transport` to the potential's values, by robust least squares.

A value says far more about the density than a draw's position does, and needs no chain that mixes.
Each round draws from the map, evaluates the draws, and refits by Levenberg-Marquardt.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from cbsample.dynamics.atlas import Straightened
from cbsample.dynamics.transport import Transport
from cbsample.exploration.families import Family, Frame, candidates
from cbsample.exploration.oracle import Oracle

_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUNDS_KEPT = 4, 14, 6
_STEPS_PER_ROUND = 8
_ROUNDS_BEFORE_SPARSE_FIT, _TAIL_RIDGE = 2, 100.0
_OVERDISPERSION = 1.3  # of every second draw, so that the tails are fitted too
_EXCELLENT, _GOOD, _FAIR, _USELESS, _NOISE = 0.02, 0.15, 0.25, 0.8, 0.1  # misfits


class Fit(NamedTuple):
    misfit: float
    transport: Transport | None


@partial(jax.jit, static_argnums=0)
def _energy(family: Family, coefficients: Array, points: Array) -> tuple[Array, Array]:
    """The map's own potential, and the part of it that is the white point's."""
    white, log_volume = family.transport(coefficients).whiten(points)
    height = jnp.sum(white**2, axis=1) / 2
    return height + log_volume, height


@partial(jax.jit, static_argnums=0)
def _jacobian(family: Family, coefficients: Array, points: Array) -> Array:
    slope = jax.grad(lambda found, point: _energy(family, found, point[None])[0][0])
    return jax.vmap(slope, (None, 0))(coefficients, points)


@partial(jax.jit, static_argnums=0)
def _colour(family: Family, coefficients: Array, white: Array) -> Array:
    transport = family.transport(coefficients)
    return transport._replace(unmixer=jnp.linalg.inv(transport.mixer)).colour(white)[0]


def _misfit(residuals: np.ndarray) -> float:
    """The share of independent proposals from the map that would be refused. Walls are ignored."""
    residuals = residuals[np.isfinite(residuals)]
    if residuals.size < 8:
        return 1.0
    weights = np.exp(residuals.min() - residuals)
    return 1 - np.minimum.outer(weights, weights).mean() / weights.mean()


class _Regression:
    """Points are in a frame's coordinates. The first are the particles, and stay."""

    def __init__(
        self, family: Family, frame: Frame, position: np.ndarray, potentials: np.ndarray, batch: int
    ) -> None:
        points = frame.whiten(position)
        self.family, self.num_particles = family, len(points)
        self.batch = batch
        room = _ROUNDS_KEPT * self.batch
        self.points = np.vstack([points, np.zeros((room, family.dimension))])
        self.potentials = np.append(potentials, np.full(room, np.inf))
        self.coefficients, self.damping = family.coefficients(frame.log_scale), 1.0
        self.level = np.median(self._residuals(self.coefficients, 0)[0][: self.num_particles])
        self.guess = np.append(self.coefficients, 0)

    def add(self, round_: int, points: np.ndarray, potentials: np.ndarray) -> np.ndarray:
        """Also gives their residuals."""
        first = self.num_particles + round_ % _ROUNDS_KEPT * self.batch
        rows = slice(first, first + self.batch)
        self.points[rows] = np.where(np.isfinite(potentials)[:, None], points, 0)
        self.potentials[rows] = potentials
        return self._residuals(self.coefficients, self.level)[0][rows]

    def _residuals(self, coefficients: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
        energy, height = map(np.asarray, _energy(self.family, coefficients, self.points))
        return self.potentials - energy - level, height

    def refit(self) -> None:
        residuals, height = self._residuals(self.coefficients, self.level)
        # A point matters if the map or the posterior puts mass there.
        gap = 2 + self.family.dimension**0.5
        excess = np.fmin(height, height + residuals) - (self.family.dimension + gap) / 2
        relevance = np.nan_to_num(1 / (1 + (np.maximum(excess, 0) / gap) ** 2) ** 2)
        relevance[: self.num_particles] = 1
        relevance *= np.isfinite(self.potentials)
        scale = max(2 * np.nanmedian(np.abs(residuals[relevance > 0.5])), 0.3)
        for _ in range(_STEPS_PER_ROUND):
            if not self._improve(relevance, min(scale, 1e6)):
                return

    def _improve(self, relevance: np.ndarray, scale: float) -> bool:
        # Close to an L1 penalty: stray nonlinear terms wreck the tails.
        ridge = np.where(self.family.is_nonlinear, 1 / np.hypot(self.coefficients, 0.02), 1)
        if not self.family.is_dense:  # among so many, some tail would explode by chance
            ridge *= np.where(self.family.is_tail, _TAIL_RIDGE, 1)
        ridge = np.append(ridge, 0)

        def judge(unknowns: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            errors = self._residuals(unknowns[:-1], unknowns[-1])[0] / scale
            errors = np.clip(np.nan_to_num(errors, nan=1e9), -1e9, 1e9)
            # Cauchy's loss, but steeper where the map misses mass, since chains would stick there.
            power = np.where(errors < 0, 0.3, 1e-3)
            losses = np.expm1(power * np.log1p(errors**2)) / power
            weights = relevance * (1 + errors**2) ** (power - 1)
            return relevance @ losses + ridge @ (unknowns - self.guess) ** 2, errors, weights

        unknowns = np.append(self.coefficients, self.level)
        loss, errors, weights = judge(unknowns)
        slopes = np.asarray(_jacobian(self.family, self.coefficients, self.points))
        used = (weights > 1e-9) & np.isfinite(slopes).all(axis=1)
        roots = np.sqrt(weights[used])
        slopes = np.column_stack([slopes[used], np.ones(len(roots))]) * (roots / scale)[:, None]
        normal, pull = (
            slopes.T @ slopes,
            slopes.T @ (roots * errors[used]) - ridge * (unknowns - self.guess),
        )
        for _ in range(8):
            damping = ridge + self.damping * (1e-3 * np.diag(normal) + 1 / scale**2)
            # NumPy's, since SciPy has a BLAS of its own, whose threads would compete.
            factor = np.linalg.cholesky(normal + np.diag(damping + 1e-10 * np.diag(normal)))
            trial = unknowns + scipy.linalg.cho_solve((factor.T, False), pull)
            if (new := judge(trial)[0]) < loss:
                self.coefficients, self.level = trial[:-1], trial[-1]
                self.damping /= 4
                return new < 0.995 * loss
            self.damping = min(5 * self.damping, 1e4)
        return False


def _batch(oracle: Oracle, family: Family) -> int:
    """The draws in a round. More of them reach further down a funnel's neck."""
    return max(oracle.batch, family.size // 2)


def _fit(
    rng: np.random.Generator,
    oracle: Oracle,
    family: Family,
    frame: Frame,
    position: np.ndarray,
    potential: np.ndarray,
) -> Fit:
    data = _Regression(family, frame, position, potential, _batch(oracle, family))
    # In many dimensions, a slight excess in each already leaves the bulk.
    wide = min(_OVERDISPERSION, 1 + 1.2 / family.dimension**0.5)
    widths = np.where(np.arange(data.batch) % 2, wide, 1)[:, None]
    misfits: list[float] = []
    trusted, trusted_spread = data.coefficients, np.inf
    for round_ in range(_MOST_ROUNDS):
        white = widths * rng.normal(size=(data.batch, family.dimension))
        points = np.asarray(_colour(family, data.coefficients, white), float)
        residuals = data.add(round_, points, oracle.potential(frame.colour(points)))
        misfits.append(_misfit(residuals[::2]))
        # A round's misfit is noisy, so it is the last two that count.
        recent = np.mean(misfits[-2:])
        if not family.is_dense:
            if round_ < _ROUNDS_BEFORE_SPARSE_FIT:
                continue
            # The robust loss ignores draws that went far astray, so they cannot mend the map.
            spread = np.nan_to_num(np.ptp(np.quantile(residuals, [0.2, 0.8])), nan=np.inf)
            if spread > 1.5 * trusted_spread + 0.5:
                data.coefficients = (data.coefficients + 2 * trusted) / 3
                continue
            trusted, trusted_spread = data.coefficients, spread
        data.refit()
        stalled = len(misfits) >= 8 and recent > 0.9 * np.mean(misfits[-5:-2])
        if len(misfits) >= _FEWEST_ROUNDS and (recent < _EXCELLENT or (stalled and recent < 0.4)):
            break
    return Fit(float(recent), frame.absorb(family.transport(data.coefficients)))


def most_evaluations(oracle: Oracle) -> int:
    return sum(
        _MOST_ROUNDS * (_batch(oracle, family) + oracle.chunk) + family.size
        for family, _ in candidates(oracle)
    )


def straighten(
    rng: np.random.Generator,
    oracle: Oracle,
    position: np.ndarray,
    potential: np.ndarray,
    present_misfit: float,
    is_thorough: bool,
) -> tuple[Straightened | None, float]:
    """A chart for these particles' posterior, unless the present one is better, and its misfit."""
    best = Fit(min(_USELESS, present_misfit + _NOISE), None)
    tries = candidates(oracle)[: None if is_thorough else 1]
    with np.errstate(all="ignore"):
        for number, (family, make_frame) in enumerate(tries):
            try:
                frame = make_frame(rng, oracle, family, position, potential)
                fit = _fit(rng, oracle, family, frame, position, potential)
            except np.linalg.LinAlgError, ValueError:  # the particles have collapsed or run away
                continue
            best = min(best, fit, key=lambda each: each.misfit)
            if best.transport is not None and best.misfit < (_FAIR if number else _GOOD):
                break
    if best.transport is None:
        return None, present_misfit
    return jax.device_put(Straightened(best.transport)), best.misfit
