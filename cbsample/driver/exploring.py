"""When a run looks for modes or fits a map, and how its ensembles then start again."""

from typing import Any

import jax
import numpy as np
from jax import Array

from cbsample.driver import loops
from cbsample.driver.progress import FIRST_REVIEW, MAX_FITS
from cbsample.driver.run import Run
from cbsample.dynamics.atlas import Atlas, Modes, atlas_in, draw_from
from cbsample.dynamics.metric import Metric
from cbsample.exploration import scout, straighten, whiten
from cbsample.exploration.oracle import Oracle, Paid
from cbsample.kernels import ensemble as life
from cbsample.kernels.base import EnsembleKernel
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.targets.problem import Problem

_APART = 4.0  # sds
_MANY, _NEARLY_ALL = 0.2, 0.97  # of the particles
_STEPS_TO_SETTLE = 200  # that a warm-up of fixed length must have left
_USUAL_ESS = 2000
_PATIENCE = 3  # with slow draws that are cheap, since a map must be compiled
_VERY_SLOW = 8


class Explorer:
    def __init__(
        self,
        kernel: EnsembleKernel,
        problem: Problem,
        run: Run,
        key: Array,
        num_warmup: int | None,
    ) -> None:
        self._kernel, self._problem, self._run = kernel, problem, run
        self._key, self._num_warmup = key, num_warmup
        self._dimension = problem.target.layout.size

    def _generator(self) -> np.random.Generator:
        """The same on resuming, so that the stored results are asked for again."""
        progress = self._run.progress
        seed = np.asarray(jax.random.key_data(self._key)).tolist()
        return np.random.default_rng([*seed, progress.has_scouted, progress.num_fits])

    def _oracle(self) -> Oracle:
        run = self._run

        def after_batch(batch: Paid) -> None:
            if run.target.simulators:
                run.commit(list(run.ensembles), paid=(*run.progress.paid, batch))
                run.check_time()  # other targets keep no results, so their stage must finish

        return self._kernel.oracle(run.target, run.progress.paid, after_batch)

    def _particles(self) -> tuple[np.ndarray, np.ndarray]:
        """Positions and potentials, with the ensembles in turn."""
        each = [(e.particles.position, e.particles.potential) for e in self._run.ensembles]
        position, potential = (np.stack(part, 1, dtype=float) for part in zip(*each, strict=True))
        return position.reshape(-1, self._dimension), potential.ravel()

    def _astray(self, mode: Modes) -> list[int]:
        """The ensembles to start again, if only one mode has mass."""
        ensembles = self._run.ensembles
        inside = np.array([_share_within(mode, e.particles.position) for e in ensembles])
        is_missed = inside.mean() < _MANY
        if self._num_warmup is not None:
            return list(range(len(ensembles) * is_missed))
        # One that settled elsewhere may be in a better mode. If not, it is found to be lost.
        is_astray = (inside < _NEARLY_ALL) & ~np.array([e.warmup.settled for e in ensembles])
        is_astray[0] |= is_missed
        return np.flatnonzero(is_astray).tolist()

    def _restart(self, atlas: Atlas, iteration: int) -> dict[int, Ensemble]:
        run, restarted = self._run, {}
        if isinstance(atlas, Modes) and len(atlas.means) == 1:
            method, chosen = run.plain_method, self._astray(atlas)
        else:
            method, chosen = run.plain_method.charted(atlas), list(range(len(run.ensembles)))
        limit = self._num_warmup
        if limit is None:
            limit = iteration + method.patience(self._dimension)
        size = self._kernel.ensemble_size(method, self._dimension, run.num_particles)
        for index in chosen:
            key = jax.random.fold_in(run.keys[index], -1 - iteration + 2**32)
            start = draw_from(jax.random.fold_in(key, 0), atlas, run.num_particles)
            new = self._kernel.start_ensemble(key, method, self._problem, start, limit, size)
            new = new._replace(iteration=new.iteration + np.int32(iteration))
            restarted[index] = life.succeed(run.ensembles[index], new)
        return restarted

    def _finish(
        self, oracle: Oracle, atlas: Atlas | None, trouble: int = 0, mended: int = 0, **changes: Any
    ) -> bool:
        """Commit a stage, and say whether warm-up goes on from its atlas."""
        run, iteration = self._run, max(self._run.iterations)
        restarted = {} if atlas is None else self._restart(atlas, iteration)
        ensembles = [restarted.get(index, old) for index, old in enumerate(run.ensembles)]
        ensembles[0] = life.charge(ensembles[0], oracle.cost, trouble, mended)
        progress = run.progress._replace(ensembles=ensembles, paid=(), **changes)
        if restarted:
            if progress.num_draws:
                run.superseded = progress
            progress = progress.back_in_warmup(run.first_thinning)
            progress = progress._replace(next_review=iteration + FIRST_REVIEW)
        run.progress = progress
        run.commit(run.ensembles)
        return bool(restarted)

    def _scout(self, budget: int) -> bool:
        run = self._run
        wanted = run.plain_method.scouting_budget(self._dimension)
        # A warm-up of fixed length has the whole budget, and must leave some for the draws.
        room = (budget - run.num_evaluations) // (1 if self._num_warmup is None else 2)
        if Trouble.NOISY in run.trouble:  # noise would pass for a multitude of modes
            return self._finish(self._oracle(), None, 0, Trouble.UNSCOUTED, has_scouted=True)
        if 2 * room < wanted:
            run.update(has_scouted=True)
            return False
        oracle, (starts, potential) = self._oracle(), self._particles()
        oracle.remember(starts, potential)
        count = len(run.ensembles)
        warm = [(starts[i::count], potential[i::count]) for i in range(count) if run.iterations[i]]
        found = scout.find_modes(
            self._generator(), oracle, self._problem, starts, min(wanted, room), room, warm
        )
        trouble = life.trouble_of(found)
        return self._finish(oracle, found.modes, trouble, Trouble.UNSCOUTED, has_scouted=True)

    def _is_late(self) -> bool:
        limit = self._num_warmup
        return limit is not None and max(self._run.iterations) + _STEPS_TO_SETTLE > limit

    def _rough_metric(self) -> Metric | None:
        run = self._run
        if run.progress.has_whitened or self._dimension > whiten.MAX_DIMENSION or self._is_late():
            return None
        gain = whiten.needed_gain(self._dimension)
        metrics = [run.method.rough_metric(ensemble.warmup, gain) for ensemble in run.ensembles]
        return metrics[0] if all(metrics) else None

    def _whiten(self, budget: int, metric: Metric) -> bool:
        if 1.5 * self._run.num_evaluations + whiten.most_evaluations(self._dimension) > budget:
            return False
        oracle, factor = self._oracle(), np.asarray(loops.dense_factor(metric), float)
        with np.errstate(all="ignore"):
            chart = whiten.whiten(self._generator(), oracle, self._particles()[0], factor)
        return self._finish(oracle, chart, has_whitened=True)

    def _fit(self, budget: int, slowness: float) -> bool:
        """`slowness` is the cost of the draws, over the tolerable one."""
        run, oracle = self._run, self._oracle()
        # Gradients follow a ridge, so the larger maps seldom save the seconds that they take.
        is_thorough = not oracle.has_gradient or slowness > _VERY_SLOW
        if run.progress.num_fits and not is_thorough:
            return False
        has_modes = isinstance(atlas_in(run.ensembles[0].warmup), Modes)
        is_repeat = run.progress.fitted_at == max(run.iterations)  # as on resuming
        if self._is_late() or is_repeat or has_modes or run.progress.num_fits >= MAX_FITS:
            return False
        needed = straighten.most_evaluations(oracle)
        if not needed or 1.5 * run.num_evaluations + needed > budget:
            run.update(num_fits=MAX_FITS)
            return False
        chart, misfit = straighten.straighten(
            self._generator(), oracle, *self._particles(), run.progress.misfit, is_thorough
        )
        return self._finish(
            oracle,
            chart,
            misfit=misfit,
            num_fits=run.progress.num_fits + 1,
            fitted_at=max(run.iterations),
        )

    def begin(self, budget: int) -> None:
        """Scouting is best from settled particles, unless warm-up is too dear to repeat."""
        run = self._run
        if not run.progress.has_scouted and (
            self._num_warmup is not None or run.method.interacting
        ):
            self._scout(budget)

    def review_warmup(self, budget: int, has_ended: bool) -> bool:
        """Whether the ensembles have started again, because one consensus was not enough."""
        run = self._run
        tolerable = run.method.tolerable_cost(self._dimension)
        slowness = 0.0
        if tolerable < np.inf:
            slowness = max(float(loops.draw_cost(run.method, e)) for e in run.ensembles) / tolerable
        is_early = not run.progress.num_fits and all(
            run.method.wants_early_map(ensemble.warmup) for ensemble in run.ensembles
        )
        is_slow, metric = slowness > 1 or is_early, self._rough_metric()
        if (
            not run.progress.has_scouted
            and (is_slow or metric or has_ended)
            and self._scout(budget)
        ):
            return True
        if metric and self._whiten(budget, metric):
            return True
        return is_slow and self._fit(budget, slowness)

    def review_sampling(self, budget: int, evaluations_to_come: float) -> bool:
        tolerable = _USUAL_ESS * self._run.plain_method.tolerable_cost(self._dimension)
        slowness = evaluations_to_come / tolerable
        is_slow = slowness > (1 if self._run.target.simulators else _PATIENCE)
        return is_slow and self._num_warmup is None and self._fit(budget, slowness)


def _share_within(mode: Modes, position: Array) -> float:
    white = (np.asarray(position) - np.asarray(mode.means)[0]) @ np.asarray(mode.whiteners)[0].T
    return float(np.mean(np.mean(white**2, axis=1) < _APART**2))
