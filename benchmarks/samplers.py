"""What the benchmarks share, and our kernels as functions `run(seed) -> Result`."""

import time
import warnings
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np

import cbsample
from cbsample.diagnostics.convergence import all_statistics
from cbsample.diagnostics.quantities import Quantities
from cbsample.kernels.base import EnsembleKernel
from cbsample.targets.program import Program


class Result(NamedTuple):
    draws: dict  # {site: (chain, draw, ...)}
    sampling_evaluations: int
    seconds: float  # to the target ESS: warm-up and sampling, without tracing or compilation
    warned: bool = False


def min_ess(draws):
    """The bulk and the tail ESS of the worst quantity."""
    found = all_statistics(Quantities(draws), np.zeros(len(next(iter(draws.values()))), int))
    return np.nanmin(found.bulk_ess, initial=np.inf), np.nanmin(found.tail_ess, initial=np.inf)


def timed(function, *args):
    began = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, time.perf_counter() - began


def evaluations_after_warmup(counts):
    """From each ensemble's running count at each draw. The first draw is charged as a mean one."""
    length = counts.shape[1]
    return int(np.sum(counts[:, -1] - counts[:, 0]) * length / (length - 1))


class CompileWatch:
    """Counts XLA's compilations."""

    def __init__(self):
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._note)

    def _note(self, event, *_, **__):
        self.count += event.endswith("backend_compile_duration")


compilations = CompileWatch()


@contextmanager
def tracing():
    """Gives a list of the seconds that each trace of the model, its prior or its start takes."""
    seconds = []

    def watched(function):
        def call(*args, **kwargs):
            count, began = len(seconds), time.perf_counter()
            result = function(*args, **kwargs)
            seconds[count:] = [time.perf_counter() - began]  # in place of any within it
            return result

        return call

    with (
        patch.object(EnsembleKernel, "bind", watched(EnsembleKernel.bind)),
        patch.object(Program, "trace", watched(Program.trace)),
    ):
        yield seconds


def ours(kernel_class, posterior, target_ess):
    """The whole call of `run`, with its checks and any overshoot, less its tracing."""
    kernel = kernel_class(posterior.model)
    mcmc = cbsample.MCMC(kernel, target_ess=target_ess, progress_bar=False)
    sample = partial(mcmc.run, extra_fields=("num_evaluations",))

    def run(seed):
        before = None
        while before != compilations.count:
            before = compilations.count
            quiet = warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning)
            with quiet, tracing() as traces:
                seconds = timed(sample, jax.random.key(seed), posterior.data)[1]
        seconds -= sum(traces)
        counts = mcmc.get_extra_fields(group_by_chain=True)["num_evaluations"]
        cost = evaluations_after_warmup(counts[:: mcmc.num_chains // mcmc.num_ensembles])
        draws = mcmc.get_samples(True)
        if mcmc.problems:  # the budget may have ended first
            seconds *= max(1, target_ess / min(min_ess(draws)))
        return Result(draws, cost, seconds, bool(mcmc.problems))

    return run
