"""The progress bar, refits, and our share of the time: `python -m benchmarks.overheads`."""

import time
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import psutil

from benchmarks.samplers import compilations, timed
from benchmarks.tables import print_cells, print_header
from cbsample import CBS, MCMC, MFLD


def gaussian(scales):
    numpyro.sample("x", dist.Normal(scales, scales))


def logistic(x, y):
    slopes = numpyro.sample("slopes", dist.Normal().expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ slopes), obs=y)


def logistic_data(num_rows, dimension, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(num_rows, dimension)).astype(np.float32) / dimension**0.5
    return x, (x @ rng.normal(size=dimension) > rng.logistic(size=num_rows)).astype(np.float32)


def progress_bar_cost(target_ess, repeats):
    """Seconds without a bar, and the median ratio over pairs of identical runs."""
    runs = [
        partial(
            MCMC(MFLD(gaussian), target_ess=target_ess, progress_bar=bar).run, jax.random.key(0)
        )
        for bar in (False, True)
    ]
    pairs = [[timed(run, np.ones(3))[1] for run in runs] for _ in range(repeats + 1)]
    seconds = np.array(pairs[1:])
    return np.median(seconds[:, 0]), np.median(seconds[:, 1] / seconds[:, 0])


def print_bar_cost():
    print_header("Target ESS", "Seconds without a bar", "Cost of the bar")
    for target_ess, repeats in ((2000, 100), (200_000, 10)):
        seconds, ratio = progress_bar_cost(target_ess, repeats)
        print_cells(f"{target_ess:,}", f"{seconds:.3f}", f"{ratio - 1:+.1%}")


def print_refits(count=500):
    print_header("Kernel", "ms a refit", "Compilations", "MB after 50", f"MB after {count}")
    for kernel in (MFLD, CBS):
        mcmc, memory, seconds = MCMC(kernel(logistic), progress_bar=False), [], []
        mcmc.run(jax.random.key(0), *logistic_data(200, 5))
        before = compilations.count
        for seed in range(1, count + 1):
            seconds.append(timed(mcmc.run, jax.random.key(seed), *logistic_data(200, 5, seed))[1])
            memory.append(psutil.Process().memory_info().rss // 10**6)
        figures = f"{1000 * np.median(seconds):.0f}", compilations.count - before
        print_cells(kernel.__name__, *figures, memory[49], memory[-1])


def cpu_seconds(function, repeats=5):
    function()
    readings = [time.process_time()]
    for _ in range(repeats):
        jax.block_until_ready(function())
        readings.append(time.process_time())
    return np.median(np.diff(readings))


def print_own_share():
    """The potential here is next to free, so the whole run counts as ours, with its tracing."""
    print_header("Kernel", "Target ESS", "Our CPU time, ms", "Our share at 20 µs an evaluation")
    for kernel in (MFLD, CBS):
        for target_ess in (2000, 20_000):
            mcmc = MCMC(kernel(gaussian), target_ess=target_ess, progress_bar=False)
            own = cpu_seconds(partial(mcmc.run, jax.random.key(0), np.ones(10)))
            share = own / (own + 20e-6 * mcmc.num_evaluations)
            print_cells(kernel.__name__, f"{target_ess:,}", f"{1000 * own:.0f}", f"{share:.0%}")


if __name__ == "__main__":
    print_bar_cost()
    print_refits()
    print_own_share()
