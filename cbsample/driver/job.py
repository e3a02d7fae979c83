"""One call of `MCMC.run` or `MCMC.warmup`: its arguments bound and checked, and its phases."""

import math
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.util import is_prng_key
from tqdm import tqdm

from cbsample.driver.devices import Clock, mesh_of, spread
from cbsample.driver.exploring import Explorer
from cbsample.driver.memory import refuse_if_too_many
from cbsample.driver.progress import MAX_FITS, Progress, WarmedUp
from cbsample.driver.run import MAX_STARTS, Collected, Run
from cbsample.driver.settings import Settings
from cbsample.driver.stopping import Ending, draw_until_converged
from cbsample.dynamics.atlas import Atlas
from cbsample.kernels.base import EnsembleKernel
from cbsample.kernels.ensemble import Ensemble, Trouble, charge
from cbsample.kernels.state import EnsembleState
from cbsample.keys import own_key, usual_key
from cbsample.methods.charted import matching
from cbsample.particles import PyTree
from cbsample.simulators.simulator import watching
from cbsample.targets.starts import Start

_ENSEMBLE_DRAWS = 4  # the fewest that `print_summary` and ArviZ accept


class Job:
    def __init__(
        self,
        kernel: EnsembleKernel,
        settings: Settings,
        rng_key: Array,
        arguments: tuple[tuple, dict[str, Any]],
        init_params: PyTree,
        stored: EnsembleState | None,
        collected: Collected,
        bar: tqdm,
    ) -> None:
        mesh = mesh_of(settings.devices)
        clock = Clock(mesh)
        if not is_prng_key(rng_key):
            raise TypeError(
                f"`rng_key` must be one JAX key, like `jax.random.key(0)`, but it is {rng_key!r}."
            )
        self.kernel, self.settings, self.arguments = kernel, settings, arguments
        self.rng_key, self._stored = rng_key, stored
        self.num_ensembles = count = settings.ensembles(kernel.default_num_ensembles)
        if stored is not None and np.shape(stored.ensemble.iteration) != (count,):
            raise ValueError(
                f"`post_warmup_state` must come from a `cbsample.MCMC` with {count} "
                "ensemble(s). Set it to None to warm up again."
            )
        chain_shape: Any = () if settings.num_chains in (None, 1) else (settings.num_chains,)
        if stored is not None and init_params is None and kernel.model is None:
            init_params, chain_shape = stored.z, np.shape(stored.i)
        self._init_params, self._chain_shape = init_params, chain_shape
        asked = (settings.num_chains or count) // count
        self.problem = kernel.bind(*arguments, init_params, len(chain_shape), asked)
        self.problem.target = target = spread(self.problem.target, mesh)
        if (model := self.problem.model) and model.reported <= {*collected.dropped}:
            raise ValueError("`extra_fields` drops every site. Keep one to judge convergence by.")
        method = kernel.method(target)
        self.num_particles = kernel.ensemble_size(method, target.layout.size, asked)
        num_chains = settings.chains_per_ensemble(
            count, self.num_particles, kernel.stops_on_objective
        )
        self._start_keys, keys, self.spare_key = _derive_keys(rng_key, count)
        limit = settings.max_seconds or math.inf
        self.run = Run(
            method, target, keys, num_chains, settings.thinning, collected, bar, clock, limit
        )
        self._explorer = Explorer(kernel, self.problem, self.run, keys[0], settings.num_warmup)

    def check_room(self) -> None:
        """Refuse a request for more draws than memory holds, before any work is done."""
        run, settings = self.run, self.settings
        if settings.max_seconds is not None:  # the lengths may be meant as "until then"
            return
        num_chains = self.num_ensembles * run.num_chains
        if settings.num_samples:
            count, option = num_chains * (settings.num_samples // settings.thinning), "num_samples"
        elif self.kernel.stops_on_objective:
            count, option = num_chains * _ENSEMBLE_DRAWS, "num_particles"
        else:
            count, option = settings.target_ess, "target_ess"
        default = run.plain_method.default_budget(self.num_particles)
        count = min(count, settings.sampling_budget(default, 0))
        refuse_if_too_many(count, option, run.target, run.collected)

    @cached_property
    def starts(self) -> list[Start]:
        start = self.kernel.start_of(self.problem, self._init_params, self._chain_shape)
        if self._init_params is not None and self._chain_shape:
            return list(map(jax.device_put, np.split(np.asarray(start), self.num_ensembles)))
        return [start] * self.num_ensembles

    def begin(
        self, index: int, attempt: int, start: Start | None = None, atlas: Atlas | None = None
    ) -> Ensemble:
        method, limit = matching(self.run.plain_method, atlas), self.settings.num_warmup
        if limit is None:
            limit = method.patience(self.problem.target.layout.size)
        key = self._start_keys[index][attempt]
        start = self.starts[index] if start is None else start
        return self.kernel.start_ensemble(
            key, method, self.problem, start, limit, self.num_particles
        )

    def watching(self) -> AbstractContextManager:
        return watching(self.run.target.simulators, self.run.failures)

    def _start(self, budget: int) -> None:
        run, thinning = self.run, self.settings.thinning
        if self._stored is not None and run.resume(self._stored.ensemble, self.num_particles):
            if run.is_warming_up:
                run.progress = run.progress.back_in_warmup(thinning)
            return
        needed = 2 * self.num_ensembles * self.num_particles
        if budget < needed:
            raise ValueError(
                f"`max_evaluations` is {self.settings.max_evaluations}, but starting the ensembles "
                f"and taking a few steps needs {2 * needed}. Raise it, or lower `num_particles`."
            )
        ensembles = [self.begin(i, 0) for i in range(self.num_ensembles)]
        if scouts := self.kernel.scouts(run.plain_method, run.target):
            ensembles[0] = charge(ensembles[0], 0, Trouble.UNSCOUTED)
        run.progress = Progress(ensembles, thinning, has_scouted=not scouts)
        run.commit(run.ensembles)

    @property
    def is_short_of_warmup(self) -> bool:
        ended = self.run.progress.warmed_up
        return ended is not None and min(ended.iterations) < (self.settings.num_warmup or 0)

    def warm_up(self) -> None:
        """Go on from the run's progress or the stored state, or else from new ensembles."""
        run, settings = self.run, self.settings
        budget = settings.warmup_budget(run.plain_method.default_budget(self.num_particles))
        if not run.ensembles:
            self._start(budget)
        if (ended := run.progress.warmed_up) is not None:
            is_unscouted = Trouble.UNSCOUTED in run.trouble
            is_unfinished = run.is_warming_up or self.is_short_of_warmup or is_unscouted
            if budget <= ended.budget or not is_unfinished:
                return
            run.progress = run.progress.back_in_warmup(settings.thinning)
            run.update(has_scouted=not is_unscouted)
        limit = budget + run.inherited
        if run.is_warming_up or not (run.inherited and run.progress.has_scouted):
            self._tune(limit)
        if settings.num_warmup is not None:
            run.skip_to(settings.num_warmup, limit)
        run.update(warmed_up=WarmedUp(run.iterations, run.num_evaluations, budget))

    def _tune(self, budget: int) -> None:
        run, explorer = self.run, self._explorer
        explorer.begin(budget)
        while True:
            pause = run.progress.next_review
            has_ended = run.warm_up(budget, pause)
            # Before a lost ensemble is dropped, since scouting weighs its mode more carefully.
            if explorer.review_warmup(budget, has_ended):
                continue
            if (
                has_ended
                and self.settings.num_warmup is None
                and run.restart_lost(self.begin, budget)
            ):
                continue
            if has_ended:
                return
            run.update(next_review=pause + pause // 3)

    def sample(self) -> Ending:
        """Draw. Slow chains may go back to warm-up."""
        while (ending := self._draw()) is None:
            self.warm_up()
        if self.run.progress.num_fits < MAX_FITS:  # so that extending this run keeps its draws
            self.run.update(ensembles=list(self.run.ensembles), num_fits=MAX_FITS)
        return ending

    def _draw(self) -> Ending | None:
        run, settings = self.run, self.settings
        ended = run.progress.warmed_up
        assert ended is not None
        spent, default = ended.num_evaluations, run.plain_method.default_budget(self.num_particles)
        budget = spent + settings.sampling_budget(default, spent - run.inherited)
        run.bar.set_description_str("sample", refresh=False)
        run.bar.unit = "draw"
        run.bar.reset()
        num_draws = settings.num_samples and settings.num_samples // run.progress.thinning
        if self.kernel.stops_on_objective:  # more draws would not lower its error
            num_draws = num_draws or _ENSEMBLE_DRAWS
        if num_draws is None:
            review = partial(self._explorer.review_sampling, ended.budget + run.inherited)
            return draw_until_converged(run, settings.target_ess, budget, review)
        return Ending(run.draw_to(num_draws, budget))


@partial(jax.jit, static_argnums=1)
def _derive_keys(rng_key: Array, num_ensembles: int) -> tuple[list, list[Array], Array]:
    """Each ensemble's keys for starting, its key for stepping, and a key for a later run."""
    *rows, spare = jax.random.split(own_key(rng_key), (num_ensembles + 1, 1 + MAX_STARTS))
    return [list(row[1:]) for row in rows], [row[0] for row in rows], usual_key(spare[0])
