"""`cbsample.MCMC`: NumPyro's `MCMC`, with run lengths that choose themselves."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpyro.infer
from jax import Array
from tqdm import tqdm

from cbsample.diagnostics.history import Snapshots
from cbsample.diagnostics.report import Concern, Report, list_concerns
from cbsample.driver import outcome
from cbsample.driver.checkpoints.checkpoint import keeping
from cbsample.driver.job import Job
from cbsample.driver.run import Collected, OutOfTime
from cbsample.driver.settings import Settings
from cbsample.driver.stopping import Ending
from cbsample.errors import ConvergenceWarning
from cbsample.kernels.base import EnsembleKernel, get_particles
from cbsample.kernels.state import CHAIN_FIELDS, EnsembleState
from cbsample.particles import PyTree
from cbsample.simulators.failures import Failure
from cbsample.targets.plates import indexable
from cbsample.targets.subsampled import SubsampledTarget

_ONE_RUN = (
    "A checkpoint covers one whole run, with its warm-up. Call `run` alone, without `warmup` or "
    "`post_warmup_state`, or leave `checkpoint` out."
)


class MCMC(numpyro.infer.MCMC):
    """Warms up independent ensembles until they settle, and draws until the chains converge.

    Sampling ends when every reported quantity has bulk and tail ESS of at least `target_ess`, and
    R-hat and the nested R-hat across ensembles are at most 1.01. Otherwise the draws are kept, and
    a `ConvergenceWarning` lists the `problems`. Compiled code is reused between runs.

    `KSDMFLD` and functionals stop when their objective is level instead. Every particle is then a
    chain, of four draws, and the result is `get_particles()`.

    :param kernel: a `CBS`, `MFLD` or `KSDMFLD` kernel.
    :param num_warmup: exactly this many warm-up steps.
    :param num_samples: exactly this many steps for each chain, whatever the ESS.
    :param target_ess: the effective sample size to reach.
    :param max_evaluations: the most evaluations of the potential in one call, of which an
        automatic warm-up may take half. By default, five million for the automatic phases, and
        more for methods whose evaluations are cheap or whose particles must all move.
    :param max_seconds: a wall-clock limit on one call. Like Ctrl-C, it keeps the draws so far.
    :param checkpoint: a file to save the run in as it goes. The same call resumes from it, and
        extends it if `target_ess`, `num_samples` or a budget was raised.
    :param num_chains: the reported particles, of all ensembles together. By default, one for each
        125 of `target_ess`.
    :param num_ensembles: how many ensembles warm up independently. By default two, or the
        smallest factor of an odd `num_chains`. For a functional, one.
    :param thinning: keep one draw in this many.
    :param devices: devices to shard the particles over, such as `jax.devices()`. If they are of
        several processes, each must make the same call.
    :param progress_bar: whether to show one.

    After a run, `num_warmup`, `num_samples`, `num_chains` and `thinning` show what was used,
    `num_evaluations` the cost with warm-up included, and `problems` what is wrong.
    `objective_trace` has the first ensemble's objective after each step of tuning.
    `failures` has the calls of black boxes that failed, and `num_failures` counts them.
    Assigning to any option's attribute sets it for later runs.
    """

    def __init__(
        self,
        kernel: EnsembleKernel,
        *,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        target_ess: int = 2000,
        max_evaluations: int | None = None,
        max_seconds: float | None = None,
        checkpoint: str | os.PathLike | None = None,
        num_chains: int | None = None,
        num_ensembles: int | None = None,
        thinning: int = 1,
        devices: Sequence[Any] | None = None,
        progress_bar: bool = True,
    ) -> None:
        if not isinstance(kernel, EnsembleKernel):
            raise TypeError(
                f"`kernel` must be `CBS(model)`, `MFLD(model)` or `KSDMFLD(model)`, but it is "
                f"{kernel!r}. Run other kernels with `numpyro.infer.MCMC`."
            )
        settings = Settings(
            num_warmup,
            num_samples,
            target_ess,
            max_evaluations,
            num_chains,
            num_ensembles,
            thinning,
            max_seconds,
            checkpoint,
            devices,
        )
        super().__init__(
            kernel,
            num_warmup=0,
            num_samples=1,
            chain_method="vectorized",
            progress_bar=progress_bar,
        )
        self.__dict__.update(vars(settings), _settings=settings)
        self.num_evaluations = 0
        self._report: Report | None = None
        self._history: tuple[Snapshots, ...] = ()
        self.objective_trace = np.zeros(0)
        self.failures: list[Failure] = []
        self.num_failures = 0

    def __setattr__(self, name: str, value: Any) -> None:
        # A run reports the lengths that it chose through `self.__dict__`, so they stay automatic.
        if "_settings" in self.__dict__ and name in vars(self._settings):
            self._settings: Settings = dataclasses.replace(self._settings, **{name: value})
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Devices belong to a process, so a copy runs on the default one."""
        settings = dataclasses.replace(self._settings, devices=None)
        return super().__getstate__() | {"devices": None, "_settings": settings}

    @property
    def problems(self) -> list[Concern]:
        """What is wrong with the last run. `cbsample.diagnose` adds any bias."""
        return [] if self._report is None else self._report.problems

    def get_particles(self) -> PyTree:
        """The first ensemble's final particles, constrained: `{site: (num_particles, ...)}`."""
        return get_particles(self)

    def warmup(
        self,
        rng_key: Array,
        *args: Any,
        extra_fields: tuple[str, ...] = (),
        collect_warmup: bool = False,
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> None:
        """Warm up only. Later runs on the same data start from `post_warmup_state`."""
        if collect_warmup:
            raise ValueError(
                "The ensembles' warm-ups differ in length, so they do not form chains. "
                "Use `numpyro.infer.MCMC` for `collect_warmup=True`."
            )
        if self._settings.checkpoint is not None:
            raise ValueError(_ONE_RUN)
        try:
            with self._job(rng_key, (args, kwargs), (), init_params, None) as job, job.watching():
                job.warm_up()
        except OutOfTime:
            message = "`max_seconds` ended warm-up early. `run` will go on with it."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self._warmup_state = self._last_state

    def run(
        self,
        rng_key: Array,
        *args: Any,
        extra_fields: tuple[str, ...] = (),
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> None:
        """Sample. `init_params` is one unconstrained point, or one for each of `num_chains`."""
        stored, ending, stopped_by = self._warmup_state, Ending(), None
        if stored is not None and self._settings.checkpoint is not None:
            raise ValueError(_ONE_RUN)
        with self._job(rng_key, (args, kwargs), extra_fields, init_params, stored, True) as job:
            try:
                with job.watching():
                    job.warm_up()
                    ending = job.sample()
            except OutOfTime:
                stopped_by = "`max_seconds`"
            except KeyboardInterrupt:
                if not job.run.reported.num_draws:
                    raise
                stopped_by = "Ctrl-C"
        self._report = outcome.report(self, job, ending, stopped_by)
        if self.problems:
            lines = [
                "The run has not converged. Its draws are kept.",
                *list_concerns(self.problems),
            ]
            warnings.warn("\n".join(lines), ConvergenceWarning, stacklevel=2)

    @contextmanager
    def _job(
        self,
        rng_key: Array,
        arguments: tuple[tuple, dict[str, Any]],
        extra_fields: tuple[str, ...],
        init_params: PyTree,
        stored: EnsembleState | None,
        samples: bool = False,
    ) -> Iterator[Job]:
        """However the job ends, what it has achieved is kept, here and in the checkpoint."""
        settings, collected = self._settings, _collected(self.sampler, extra_fields)
        total, hidden = settings.num_warmup, not self.progress_bar
        with tqdm(desc="warmup", total=total, unit="step", disable=hidden) as bar:
            job = Job(
                self.sampler, settings, rng_key, arguments, init_params, stored, collected, bar
            )
            if samples:
                job.check_room()
            try:
                with keeping(job):
                    yield job
            finally:
                if job.run.ensembles:
                    self._keep(job, samples)

    def _keep(self, job: Job, samples: bool) -> None:
        run, progress = job.run, job.run.progress
        subsampled = isinstance(run.target, SubsampledTarget)  # ArviZ calls the model on these
        args, kwargs = indexable(job.arguments) if subsampled else job.arguments
        self._args: tuple = args
        self._kwargs: dict[str, Any] = kwargs
        self._last_state = run.state(job.spare_key)
        self.num_evaluations = run.num_evaluations + sum(batch.cost for batch in progress.paid)
        self.failures, self.num_failures = run.failures.kept, run.failures.count
        used = {"num_chains": len(run.ensemble_of_chain), "num_ensembles": len(run.ensembles)}
        self._history = (*(self._history if run.inherited else ()), *progress.history)
        if not run.inherited:
            self.objective_trace = progress.objectives
            used["num_warmup"] = max((progress.warmed_up or run).iterations)
        self._states = self._states_flat = self._report = None  # they were of other data, perhaps
        if samples:
            self._states = run.draws()
            self._report = outcome.ERROR  # unless it goes on to say otherwise
            used |= {
                "thinning": run.reported.thinning,
                "num_samples": run.reported.num_draws * run.reported.thinning,
            }
        self.__dict__.update(used)


def _collected(kernel: EnsembleKernel, extra_fields: tuple[str, ...]) -> Collected:
    if isinstance(extra_fields, str):
        raise TypeError(f"`extra_fields` must be a tuple of names, such as ({extra_fields!r},).")
    names = {*kernel.default_fields, *extra_fields}
    dropped = {name for name in names if name.startswith("~z.")}
    if unknown := sorted(names - dropped - {"z", *CHAIN_FIELDS}):
        raise ValueError(f"`extra_fields` cannot collect {unknown}. Choose from {CHAIN_FIELDS}.")
    return Collected(tuple(sorted(names - dropped)), tuple(sorted(name[3:] for name in dropped)))
