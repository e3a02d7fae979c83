"""What the benchmarks share, and our kernels as functions `run(seed) -> Result`."""

import time
import warnings
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import cbsample
from cbsample.diagnostics.convergence import all_statistics
from cbsample.diagnostics.quantities import Quantities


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


def ours(kernel_class, posterior, target_ess):
    """The whole call of `run`, with its checks and any overshoot, less the model's trace."""
    kernel = kernel_class(posterior.model)
    mcmc = cbsample.MCMC(kernel, target_ess=target_ess, progress_bar=False)
    sample = partial(mcmc.run, extra_fields=("num_evaluations",))

    def run(seed):
        before = None
        while before != compilations.count:
            before = compilations.count
            with warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning):
                seconds = timed(sample, jax.random.key(seed), posterior.data)[1]
        seconds -= min(timed(kernel.bind, (posterior.data,), {}, None, 0)[1] for _ in range(2))
        counts = mcmc.get_extra_fields(group_by_chain=True)["num_evaluations"]
        cost = evaluations_after_warmup(counts[:: mcmc.num_chains // mcmc.num_ensembles])
        draws = mcmc.get_samples(True)
        if mcmc.problems:  # the budget may have ended first
            seconds *= max(1, target_ess / min(min_ess(draws)))
        return Result(draws, cost, seconds, bool(mcmc.problems))

    return run
