"""Workers, the overhead of a call, and checkpoints: `python -m benchmarks.throughput`."""

import argparse
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import distributed
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.overheads import gaussian
from benchmarks.samplers import timed
from benchmarks.tables import print_cells, print_header
from cbsample import CBS, MCMC, MFLD, ConvergenceWarning, blackbox

KEY = jax.random.key(0)


def simulated(box, dimension):
    numpyro.factor("y", box(numpyro.sample("x", dist.Normal(0, 3).expand([dimension]))))


def simulator(seconds):
    """A skewed log-likelihood, as a closure so that workers do not import this module."""

    def log_likelihood(x):
        if seconds:
            time.sleep(seconds)
        return np.sum(x - np.exp(x))

    return log_likelihood


def calls_per_second(dimension, max_seconds, **options):
    """Of a whole default run, or of its first `max_seconds`, once the workers have started."""
    box = blackbox(simulator(0.05), **options)
    first = MCMC(CBS(simulated), num_warmup=1, num_samples=1, progress_bar=False)
    mcmc = MCMC(CBS(simulated), max_seconds=max_seconds, progress_bar=False)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        first.run(KEY, box, dimension)
        seconds = timed(mcmc.run, KEY, box, dimension)[1]
    return mcmc.num_evaluations / seconds


def print_workers():
    print_header("Workers", "d", "Calls a second", "Over one worker")
    one = calls_per_second(8, 20, num_workers=1)
    print_cells("1 local", 8, f"{one:.1f}", "")
    with ExitStack() as stack:
        for title, dimension in (("16 local", 2), ("16 local", 8), ("16 of Dask", 8)):
            options = {"num_workers": 16}
            if "Dask" in title:
                shape = {"n_workers": 16, "threads_per_worker": 1, "dashboard_address": None}
                options = {"executor": stack.enter_context(distributed.Client(**shape))}
            rate = calls_per_second(dimension, None, **options)
            print_cells(title, dimension, f"{rate:.0f}", f"{rate / one:.1f}×")


def print_overhead():
    """All of a compiled run's time but the simulator's own, with tracing and diagnostics."""
    print_header("d", "Calls", "µs of overhead a call", "With a checkpoint")
    function = simulator(0)
    box = blackbox(function)
    for dimension in (2, 5, 10, 16, 30):
        own = timed(lambda rows: list(map(function, rows)), np.zeros((10_000, dimension)))[1] / 1e4
        mcmc, overheads = MCMC(CBS(simulated), progress_bar=False), []
        for seed in range(6):
            pair = seconds_without_and_with_checkpoint(mcmc, jax.random.key(seed), box, dimension)
            overheads.append([mcmc.num_evaluations, *(1e6 * (pair / mcmc.num_evaluations - own))])
        print_cells(dimension, *(f"{x:,.0f}" for x in np.median(overheads[1:], axis=0)))


def seconds_without_and_with_checkpoint(mcmc, *arguments):
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for mcmc.checkpoint in (None, Path(folder) / "run.ckpt"):
            seconds.append(timed(partial(mcmc.run, *arguments))[1])
    return np.array(seconds)


def print_checkpoint_cost():
    print_header("Kernel", "d", "Target ESS", "Seconds without", "Cost of a checkpoint")
    for kernel, dimension, target_ess, repeats in (
        (MFLD, 10, 2000, 50),
        (MFLD, 10, 200_000, 9),
        (CBS, 10, 200_000, 9),
        (MFLD, 1000, 2000, 9),
    ):
        mcmc = MCMC(kernel(gaussian), target_ess=target_ess, progress_bar=False)
        pairs = [
            seconds_without_and_with_checkpoint(mcmc, KEY, np.ones(dimension))
            for _ in range(repeats + 1)
        ]
        without, with_one = np.transpose(pairs[1:])
        print_cells(
            kernel.__name__,
            f"{dimension:,}",
            f"{target_ess:,}",
            f"{np.median(without):.2f}",
            f"{np.median(with_one / without) - 1:+.1%}",
        )


PARTS = {"overhead": print_overhead, "checkpoints": print_checkpoint_cost, "workers": print_workers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
