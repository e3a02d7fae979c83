"""When a run looks for modes or fits a nonlinear map, and how its ensembles then start again."""

from typing import Any

import jax
import numpy as np
from jax import Array

from cbsample.driver import loops
from cbsample.driver.progress import FIRST_REVIEW, MAX_FITS
from cbsample.driver.run import Run
from cbsample.dynamics.atlas import Atlas, Modes, atlas_in, draw_from
from cbsample.exploration import scout, straighten
from cbsample.exploration.oracle import Oracle, Paid
from cbsample.kernels import ensemble as life
from cbsample.kernels.base import EnsembleKernel
from cbsample.kernels.ensemble import Trouble
from cbsample.targets.problem import Problem

_APART = 4.0  # sds
_STEPS_TO_SETTLE = 200  # that a warm-up of fixed length must have left
_USUAL_ESS = 2000
_PATIENCE = 3  # with slow draws that are cheap, since a map must be compiled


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

    def _finish(
        self, oracle: Oracle, atlas: Atlas | None, trouble: int = 0, mended: int = 0, **changes: Any
    ) -> bool:
        """Commit a stage, and say whether warm-up goes on in its atlas."""
        run, ensembles = self._run, list(self._run.ensembles)
        iteration = max(run.iterations)
        is_lone = isinstance(atlas, Modes) and len(atlas.means) == 1
        method = run.plain_method if is_lone or atlas is None else run.plain_method.charted(atlas)
        limit = self._num_warmup
        if limit is None:
            limit = iteration + method.patience(self._dimension)
        # The others may be in a better mode than a lone one. If not, they are found to be lost.
        count = 1 if is_lone and self._num_warmup is None else len(ensembles)
        for index in range(0 if atlas is None else count):
            key = jax.random.fold_in(run.keys[index], -1 - iteration + 2**32)
            start = draw_from(jax.random.fold_in(key, 0), atlas, run.num_particles)
            new = self._kernel.start_ensemble(
                key, method, self._problem, start, limit, run.num_particles
            )
            new = new._replace(iteration=new.iteration + np.int32(iteration))
            ensembles[index] = life.succeed(ensembles[index], new)
        ensembles[0] = life.charge(ensembles[0], oracle.cost, trouble, mended)
        progress = run.progress._replace(ensembles=ensembles, paid=(), **changes)
        if atlas is not None:
            if progress.num_draws:
                run.superseded = progress
            progress = progress.back_in_warmup(run.first_thinning)
            progress = progress._replace(next_review=iteration + FIRST_REVIEW)
        run.progress = progress
        run.commit(run.ensembles)
        return atlas is not None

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
        modes = found.modes
        if modes is not None and not found.is_multimodal and _holds(modes, starts):
            modes = None
        trouble = life.trouble_of(found)
        return self._finish(oracle, modes, trouble, Trouble.UNSCOUTED, has_scouted=True)

    def _fit(self, budget: int) -> bool:
        run, oracle = self._run, self._oracle()
        is_late = self._num_warmup is not None and (
            max(run.iterations) + _STEPS_TO_SETTLE > self._num_warmup
        )
        has_modes = isinstance(atlas_in(run.ensembles[0].warmup), Modes)
        is_repeat = run.progress.fitted_at == max(run.iterations)  # as on resuming
        if is_late or is_repeat or has_modes or run.progress.num_fits >= MAX_FITS:
            return False
        needed = straighten.most_evaluations(oracle)
        if not needed or 1.5 * run.num_evaluations + needed > budget:
            run.update(num_fits=MAX_FITS)
            return False
        chart, misfit = straighten.straighten(
            self._generator(), oracle, *self._particles(), run.progress.misfit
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
        is_slow = tolerable < np.inf and any(
            loops.draw_cost(run.method, ensemble) > tolerable for ensemble in run.ensembles
        )
        if not run.progress.has_scouted and (is_slow or has_ended) and self._scout(budget):
            return True
        return is_slow and self._fit(budget)

    def review_sampling(self, budget: int, evaluations_to_come: float) -> bool:
        tolerable = _USUAL_ESS * self._run.plain_method.tolerable_cost(self._dimension)
        if not self._run.target.simulators:
            tolerable *= _PATIENCE
        is_slow = evaluations_to_come > tolerable and self._num_warmup is None
        return is_slow and self._fit(budget)


def _holds(modes: Modes, position: np.ndarray) -> bool:
    """Whether many of the particles are in the first mode."""
    white = (position - np.asarray(modes.means)[0]) @ np.asarray(modes.whiteners)[0].T
    return bool(np.quantile(np.mean(white**2, axis=1), 0.2) < _APART**2)
