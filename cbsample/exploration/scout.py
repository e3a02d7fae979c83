"""Look for the posterior's modes, since no ensemble would notice one that it missed.

Descents find peaks. Probes then test the peaks' Laplace approximations far and wide, at one
evaluation each, and new descents start where the potential is lower than they explain.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import log_softmax

from cbsample.dynamics.atlas import Modes
from cbsample.exploration.descent import MOST_COMPILED, descend
from cbsample.exploration.oracle import Oracle
from cbsample.exploration.peaks import Peak, are_apart, is_known, measure, stack
from cbsample.exploration.probes import Range
from cbsample.targets.problem import Problem

MAX_DIMENSION = 100
MAX_MODES = 64
_NEGLIGIBLE_LOG_MASS = 7.0
_ERROR, _BOUNDED_ERROR = 0.015, 0.07  # of a Laplace approximation, over the rise it predicts
_SAME_PEAK = 4.5  # three sds
_MOST_MEASUREMENTS = 6
_QUIET_ROUNDS = 3  # without a new mode, once there are several
_MAX_PROBED_DIMENSION = 16  # above it no affordable number of probes would hit a small basin


class Findings(NamedTuple):
    """`modes` has those that hold mass. It is None if no second peak was seen, however slight."""

    modes: Modes | None = None
    has_too_many: bool = False
    was_cut_short: bool = False

    @property
    def is_multimodal(self) -> bool:
        return self.modes is not None and len(self.modes.means) > 1


def _effort(dimension: int) -> float:
    """The evaluations of a round, once there are several modes."""
    return min(4000 * 1.4**dimension, 100_000)


class _Scout:
    def __init__(
        self, rng: np.random.Generator, oracle: Oracle, where: Range, may_compile: bool
    ) -> None:
        self.rng, self.oracle, self.where = rng, oracle, where
        self._descend = partial(descend, oracle, may_compile=may_compile)
        self.peaks: list[Peak] = []
        self.probes, self.potentials = np.zeros((0, oracle.dimension)), np.zeros(0)

    @property
    def massive(self) -> list[Peak]:
        """The heaviest first. The margin is wide, since Laplace's approximation is rough."""
        ranked = sorted(self.peaks, key=lambda peak: -peak.log_mass)
        margin = _NEGLIGIBLE_LOG_MASS + self.oracle.dimension**0.5
        return [peak for peak in ranked if peak.log_mass > ranked[0].log_mass - margin]

    def num_descents(self, budget: float) -> int:
        if self.oracle.has_gradient:
            return self.oracle.chunk * int(np.clip(budget / 50 / self.oracle.chunk, 1, 16))
        dimension = self.oracle.dimension
        return int(np.clip(budget / ((dimension + 1) * (20 + dimension)), 2, 64))

    def probe(self, count: float, is_focused: bool = False) -> None:
        points = self.where.draw(self.rng, int(count), self.massive, is_focused)
        potentials = self.oracle.potential(points)
        valid = np.isfinite(potentials)
        self.probes = np.vstack([self.probes, points[valid]])
        self.potentials = np.append(self.potentials, potentials[valid])

    def _expect(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each point, the peak that predicts the lowest potential, and the rise from there."""
        rises = np.array(
            [peak.rise(self.where.unbent(points, peak.position)) for peak in self.peaks]
        )
        own = np.argmin(rises + self._levels[:, None], axis=0)
        return own, rises[own, np.arange(len(points))]

    @property
    def _levels(self) -> np.ndarray:
        return np.array([peak.potential for peak in self.peaks])

    def is_known(self, points: np.ndarray, potentials: np.ndarray) -> np.ndarray:
        stacked = stack(self.peaks, self.oracle.dimension, len(self.peaks))
        return is_known(stacked, points, potentials)

    def _keep(self, rows: np.ndarray) -> None:
        self.probes, self.potentials = self.probes[rows], self.potentials[rows]

    def forget_explained(self) -> None:
        if self.peaks:
            own, rise = self._expect(self.probes)
            error = _BOUNDED_ERROR if self.where.is_bounded.any() else _ERROR
            self._keep(self._levels[own] + rise - self.potentials > error * (rise + 20))

    def _humps(self, points: np.ndarray, potentials: np.ndarray) -> np.ndarray:
        """The share of the rise from a peak that is reached halfway. Above one lies a ridge."""
        own = self._expect(points)[0]
        halfway = (points + np.array([peak.position for peak in self.peaks])[own]) / 2
        level = self._levels[own]
        return (self.oracle.potential(halfway) - level) / np.maximum(potentials - level, 1)

    def take_promising(self, budget: float) -> np.ndarray:
        """Unexplained probes: those behind the highest humps, and a third at random."""
        self.forget_explained()
        count = self.num_descents(0.7 * budget)
        at_random = ranked = self.rng.permutation(len(self.probes))
        if self.peaks and len(ranked) > count:
            ranked = np.argsort(self.potentials)[: int(0.3 * budget)]
            ranked = ranked[np.argsort(-self._humps(self.probes[ranked], self.potentials[ranked]))]
        elif not self.peaks:
            ranked = np.argsort(self.potentials)
        chosen = list(dict.fromkeys([*ranked[: count - count // 3], *at_random[:count]]))[:count]
        points = self.probes[chosen]
        self._keep(np.delete(np.arange(len(self.probes)), chosen))
        return points

    def descend_from(self, points: np.ndarray, guess: np.ndarray, budget: float) -> None:
        if not len(points):
            return
        factors, limit = np.tile(guess, (len(points), 1, 1)), self.oracle.cost + budget
        ends = self._descend(points, factors, limit - budget / 4, self.peaks)
        for end in sorted(zip(*ends, strict=True), key=lambda end: end[1]):
            if self.oracle.cost < limit:
                with suppress(np.linalg.LinAlgError):  # a degenerate point is no peak
                    self._confirm(*end, limit)

    def _confirm(
        self, position: np.ndarray, level: float, factor: np.ndarray, limit: float
    ) -> None:
        """A descent rests too soon if it underrates a direction, so it goes on once measured."""
        for _ in range(_MOST_MEASUREMENTS):
            nearest = sorted(self.peaks, key=lambda peak: peak.rise(position[None])[0])[:2]
            if self.is_known(position[None], np.array([level]))[0] or not all(
                are_apart(self.oracle, peak, position, level) for peak in nearest
            ):
                return
            peak, is_sure = measure(self.oracle, position, level, factor)
            if is_sure:
                if all(peak.rise(other.position[None])[0] > _SAME_PEAK for other in self.peaks):
                    self.peaks.append(peak)
                return
            ends = self._descend(position[None], peak.factor[None], limit, self.peaks)
            if not len(ends.position):
                return
            position, level, factor = (part[0] for part in ends)

    def include(self, position: np.ndarray, potential: np.ndarray) -> None:
        """A warmed-up ensemble is a mode even if no descent found its peak, or it has none."""
        best = np.argsort(potential)[:3]
        if self.is_known(position[best], potential[best]).any():
            return
        nearest = min(self.peaks, key=lambda peak: peak.rise(position[best]).min())
        if all(are_apart(self.oracle, nearest, position[i], potential[i]) for i in best):
            level = np.median(potential) - self.oracle.dimension / 2
            self.peaks.append(Peak.of(position.mean(axis=0), level, _spread(position)))

    def look_further(self, budget: float, guess: np.ndarray, most: float = 0) -> None:
        end = self.oracle.cost + budget
        self.probe(0.4 * budget)
        self.forget_explained()
        if self.peaks and len(self.probes) < 0.002 * budget:
            # Tails this light leave a narrower mode a basin that is exponentially small in d.
            dimension = self.oracle.dimension
            may_hit = dimension <= _MAX_PROBED_DIMENSION and not self.oracle.target.simulators
            self.probe(max(0.55 * budget, may_hit * min(_effort(dimension) / 4, most)), True)
            end = self.oracle.cost + 0.5 * budget
        count = -1
        while len(self.peaks) > count and (left := end - self.oracle.cost) > 0:
            count = len(self.peaks)
            points = self.take_promising(left)
            self.descend_from(points, self.massive[0].factor if self.peaks else guess, left)


def find_modes(
    rng: np.random.Generator,
    oracle: Oracle,
    problem: Problem,
    starts: np.ndarray,
    budget: float,
    limit: float = 2e6,
    ensembles: Sequence[tuple[np.ndarray, np.ndarray]] = (),
) -> Findings:
    """Spend about `budget` evaluations, and up to `limit` if there are several modes.

    `ensembles` has the positions and potentials of any that have warmed up.
    """
    may_compile = bool(ensembles) and not oracle.target.program.structure.calls_host
    scout = _Scout(rng, oracle, Range.of(problem), may_compile)
    first = starts[: scout.num_descents(0.3 * budget)]
    first = first[:MOST_COMPILED] if ensembles else first  # warm particles lead to few peaks
    with np.errstate(all="ignore"):
        guess = _spread(starts)
        scout.descend_from(first, guess, 0.7 * budget)
        scout.look_further(max(budget - oracle.cost, 0.3 * budget), guess, limit / 4)

        effort = max(budget, _effort(oracle.dimension))
        effort = min(budget if oracle.target.simulators else effort, limit / 8)
        quiet = 0
        while 1 < (count := len(scout.massive)) <= MAX_MODES and quiet < _QUIET_ROUNDS:
            if oracle.cost + 1.5 * effort > limit:
                break
            scout.look_further(effort, guess)
            quiet = 0 if len(scout.massive) > count else quiet + 1
        if len(scout.peaks) < 2:
            return Findings()
        for ensemble in ensembles:
            with suppress(np.linalg.LinAlgError):
                scout.include(*ensemble)
    has_too_many = count > MAX_MODES
    was_cut_short = not quiet and 1 < count <= MAX_MODES
    return Findings(_as_modes(scout.massive[:MAX_MODES]), has_too_many, was_cut_short)


def _spread(points: np.ndarray) -> np.ndarray:
    """A factor of their covariance, or of its diagonal if they are too few."""
    count, dimension = points.shape
    sd = np.nan_to_num(points.std(axis=0))
    standard = np.nan_to_num((points - points.mean(axis=0)) / sd)
    if count <= 2 * dimension or not sd.all():
        return np.diag(np.where(sd > 0, sd, 1))
    return sd[:, None] * np.linalg.cholesky(
        standard.T @ standard / count + 1e-9 * np.eye(dimension)
    )


def _as_modes(peaks: list[Peak]) -> Modes:
    means, levels, factors, whiteners, volumes = map(np.array, zip(*peaks, strict=True))
    parts: Any = means, factors, whiteners, volumes, log_softmax(volumes - levels)
    return Modes(*jax.device_put(parts))
