"""Runs to consensus, and the choice of where and how slowly to run again."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbsample.adaptation.regression import num_quadratic_terms
from cbsample.exploration.quadratic import fit_quadratic
from cbsample.optimize.objective import Objective
from cbsample.optimize.swarms import Swarm
from cbsample.particles import Particles, count_evaluations, replace_strays, select

_CHUNK = 32  # steps
_LOCAL_SPREAD = 0.03  # of the scale; below it a slow run speeds up again
_PATIENCE = 3  # rounds without a better minimum
_MAX_TREND_DIMENSION, _MAX_TREND_POINTS = 40, 20_000


class _Run(NamedTuple):
    particles: Particles
    swarm: Any
    best: Particles  # one row
    steps: Array
    cost: Array
    first_gap: Array  # between the best and the median value
    has_agreed: Array


def _gap(particles: Particles) -> Array:
    return jnp.median(particles.potential) - jnp.min(particles.potential)


def _best(particles: Particles) -> Particles:
    return particles.take(jnp.argmin(particles.potential)[None])


@partial(jax.jit, static_argnames="size")
def _begin(
    key: Array, swarm: Swarm, objective: Objective, mean: Array, scale: Array, size: int
) -> _Run:
    noise = jax.random.normal(key, (size, mean.size)).at[0].set(0)
    drawn = objective.evaluate(mean + scale * noise)
    particles = replace_strays(drawn, jnp.isinf(drawn.potential))
    cost = jnp.int32(count_evaluations(drawn.outcome, size))
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), swarm.init(mean, scale))
    return _Run(particles, state, _best(drawn), jnp.int32(0), cost, _gap(particles), cost < 0)


@jax.jit
def _advance(
    key: Array,
    swarm: Swarm,
    objective: Objective,
    run: _Run,
    scale: Array,
    rate: float,
    tolerance: float,
    budget: int,
) -> tuple[_Run, Array, Array]:
    """A chunk of steps, and the points and values that it saw."""
    size, eps, first = len(run.particles.position), jnp.finfo(scale.dtype).eps, run.steps

    def step(carry: tuple) -> tuple:
        run, points, values = carry
        spread = jnp.max(run.particles.position.std(axis=0) / scale)
        pace = jnp.clip(rate * _LOCAL_SPREAD / spread, rate, 1)
        step_key = jax.random.fold_in(key, run.steps)
        moved, state, drawn = swarm.step(
            step_key, objective.evaluate, run.particles, run.swarm, pace
        )
        best = select(jnp.min(drawn.potential) < run.best.potential, _best(drawn), run.best)

        magnitude = jnp.abs(best.position[0])
        resolution = tolerance * jnp.minimum(scale, magnitude + 1) + 4 * eps * magnitude
        is_point = jnp.all(jnp.median(jnp.abs(moved.position - best.position), 0) < resolution)
        flat = tolerance**2 * jnp.fmin(run.first_gap, 1) + eps * jnp.abs(best.potential[0])
        is_tight = jnp.all(jnp.ptp(moved.position, axis=0) < resolution)
        has_agreed = (is_point | is_tight | (_gap(moved) <= flat)) & jnp.isfinite(best.potential[0])
        cost = run.cost + count_evaluations(drawn.outcome, size)
        row = run.steps - first
        run = _Run(moved, state, best, run.steps + 1, cost, run.first_gap, has_agreed)
        return run, points.at[row].set(drawn.position), values.at[row].set(drawn.potential)

    def goes_on(carry: tuple) -> Array:
        run = carry[0]
        return ~run.has_agreed & (run.steps < first + _CHUNK) & (run.cost + size <= budget)

    points = jnp.zeros((_CHUNK, size, scale.size))
    return lax.while_loop(goes_on, step, (run, points, jnp.full((_CHUNK, size), jnp.inf)))


def _trend_minimum(points: np.ndarray, values: np.ndarray) -> np.ndarray | None:
    """Of a quadratic fit, which averages away ripples that would trap a swarm."""
    if len(points) < 3 * num_quadratic_terms(points.shape[1]):
        return None
    hessian, gradient = fit_quadratic(points, values)
    return None if np.linalg.eigvalsh(hessian)[0] <= 0 else np.linalg.solve(hessian, -gradient)


def _is_sparse(run: _Run) -> bool:
    position = np.asarray(run.particles.position)
    is_valid = np.isfinite(float(run.best.potential[0]))
    return bool(is_valid and len(np.unique(position, axis=0)) < max(3, len(position) / 8))


class Restarts:
    """Each round is a run at the user's scale, twice as slow as the last, and one at the trend."""

    def __init__(
        self,
        key: Array,
        swarm: Swarm,
        objective: Objective,
        scale: np.ndarray,
        size: int,
        tolerance: float,
        budget: int,
    ) -> None:
        self._key, self._swarm, self._objective = key, swarm, objective
        self._scale, self._size, self._tolerance, self._budget = scale, size, tolerance, budget
        self._seen: list[np.ndarray] = []  # rows of a point over the scale, and its value
        self.num_evaluations = self.num_steps = self.num_runs = 0
        self.best: Any = None
        self.has_agreed = False  # the run that found `best`
        self._times_found = 0

    @property
    def value(self) -> float:
        return np.inf if self.best is None else float(self.best.potential[0])

    @property
    def has_run_away(self) -> bool:
        """At the edge of overflow, particles agree because they can go no further."""
        position = self.best.position
        return max(np.abs(position).max(), -self.value) > np.finfo(position.dtype).max / 1e6

    def _run(self, mean: np.ndarray, scale: np.ndarray, rate: float, is_wide: bool) -> None:
        budget = self._budget - self.num_evaluations
        if budget < self._size:
            return
        start_key, key = jax.random.split(jax.random.fold_in(self._key, self.num_runs))
        run = _begin(start_key, self._swarm, self._objective, mean, scale, self._size)
        try:
            # Copies of a few valid points would agree at once, so look closer.
            while _is_sparse(run) and run.cost + self._size <= budget and scale.max() > 1e-30:
                scale, start_key = scale / 4, jax.random.fold_in(start_key, 1)
                mean = np.asarray(run.best.position[0], float)
                closer = _begin(start_key, self._swarm, self._objective, mean, scale, self._size)
                run = closer._replace(cost=closer.cost + run.cost)
            # With no valid point there is nothing to gather about.
            while np.isfinite(run.best.potential[0]) and not run.has_agreed:
                arguments = self._scale, rate, self._tolerance, budget
                new, *seen = _advance(key, self._swarm, self._objective, run, *arguments)
                if int(new.steps) == int(run.steps) or int(new.steps) > budget:
                    break
                run = new
                if is_wide:
                    self._remember(*map(np.asarray, seen))
        finally:
            self._take_in(jax.tree.map(np.asarray, run))

    def _remember(self, points: np.ndarray, values: np.ndarray) -> None:
        """Only steps that are still wide say anything of the trend."""
        if len(self._scale) > _MAX_TREND_DIMENSION:
            return
        points = points / self._scale
        is_wide = points.std(axis=1).mean(axis=1, keepdims=True) > 0.2
        self._seen.append(np.dstack([points, values])[is_wide & np.isfinite(values)])

    def _take_in(self, run: _Run) -> None:
        self.num_evaluations += int(run.cost)
        self.num_steps += int(run.steps)
        self.num_runs += 1
        old, new = self.value, float(run.best.potential[0])
        eps = np.finfo(run.best.potential.dtype).eps
        is_same = abs(new - old) <= 100 * (
            self._tolerance * np.fmin(run.first_gap, 1) + eps * abs(new)
        )
        if is_same:
            self._times_found += 1
            self.has_agreed |= bool(run.has_agreed)
        elif new < old:
            self._times_found, self.has_agreed = 1, bool(run.has_agreed)
        if new < old or self.best is None:
            self.best = run.best

    def _follow_trend(self) -> None:
        if not self._seen:
            return
        rows = np.vstack(self._seen, dtype=float)[-_MAX_TREND_POINTS:]
        centre = self.best.position[0] / self._scale
        if len(rows) < 8:
            return
        # Steps come in turn, so each half has all of them. Their difference is the fit's error.
        halves = [
            _trend_minimum(half[:, :-1] - centre, half[:, -1]) for half in (rows[::2], rows[1::2])
        ]
        if halves[0] is None or halves[1] is None:
            return
        shift, error = (halves[0] + halves[1]) / 2, np.std(halves[0] - halves[1])
        width = np.clip(error / 2, 0.01, 0.5) * self._scale
        self._run((centre + shift) * self._scale, width, 1.0, is_wide=False)

    def minimize(self, start: np.ndarray, max_restarts: int | None) -> None:
        idle, rounds = 0, 0
        while self._budget - self.num_evaluations >= self._size:
            before = self.value
            if np.isfinite(before):
                self._run(self.best.position[0], self._scale, 0.5**rounds, is_wide=True)
                rounds += 1
            else:  # nothing is known, so look nearer and further in turn
                width = 4.0 ** ((self.num_runs + 1) // 2 * (-1) ** self.num_runs)
                self._run(start, width * self._scale, 1.0, is_wide=True)
                rounds = 1
                if not np.isfinite(self.value):
                    if self.num_runs > 6:
                        return
                    continue
            if self.has_run_away or (max_restarts is not None and self.num_runs > max_restarts):
                return
            self._follow_trend()
            idle = 0 if self._times_found == 1 and self.value < before else idle + 1
            is_spent = max_restarts is not None and self.num_runs > max_restarts
            if is_spent or idle >= _PATIENCE or (rounds > 1 and self._times_found > rounds):
                return
