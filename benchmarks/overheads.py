"""The progress bar's cost, and MFLD's growth with dimension: `python -m benchmarks.overheads`."""

import resource
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.samplers import timed
from benchmarks.tables import print_cells, print_header
from cbsample import MCMC, MFLD


def gaussian(scales):
    numpyro.sample("x", dist.Normal(scales, scales))


def progress_bar_cost(target_ess, repeats):
    """Seconds without a bar, and the median ratio over pairs of identical runs."""
    runs = [
        partial(
            MCMC(MFLD(gaussian), target_ess=target_ess, progress_bar=bar).run, jax.random.key(0)
        )
        for bar in (False, True)
    ]
    seconds = np.array([[timed(run, np.ones(3))[1] for run in runs] for _ in range(repeats + 1)])[
        1:
    ]
    return np.median(seconds[:, 0]), np.median(seconds[:, 1] / seconds[:, 0])


def print_bar_cost():
    print_header("Target ESS", "Seconds without a bar", "Cost of the bar")
    for target_ess, repeats in ((2000, 200), (200_000, 20)):
        seconds, ratio = progress_bar_cost(target_ess, repeats)
        print_cells(f"{target_ess:,}", f"{seconds:.3f}", f"{ratio - 1:+.1%}")


def print_growth():
    print_header("d", "Evaluations", "Seconds", "ns / (evaluation × d)", "Peak GB", "Mean error")
    for dimension in (100, 1000, 10_000):
        scales = np.logspace(-2, 2, dimension)
        mcmc = MCMC(MFLD(gaussian), progress_bar=False)
        MCMC(MFLD(gaussian), num_warmup=100, progress_bar=False).warmup(jax.random.key(1), scales)
        seconds = timed(mcmc.run, jax.random.key(0), scales)[1]
        print_cells(
            f"{dimension:,}",
            f"{mcmc.num_evaluations:,}",
            f"{seconds:.1f}",
            f"{1e9 * seconds / (mcmc.num_evaluations * dimension):.0f}",
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f}",
            f"{np.max(np.abs(mcmc.get_samples()['x'].mean(axis=0) / scales - 1)):.2f}",
        )


if __name__ == "__main__":
    print_bar_cost()
    print_growth()
