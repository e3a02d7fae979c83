"""`diagnose` and `to_arviz`, timed on 256 × 200 × 100 draws: `python -m benchmarks.results`."""

import importlib
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import cbsample
from benchmarks.samplers import timed
from benchmarks.tables import print_cells, print_header

LENGTHS = {"num_warmup": 200, "num_samples": 200, "num_chains": 256, "progress_bar": False}
BOX = cbsample.blackbox(lambda x: x.mean(axis=1), vectorized=True)


def simulated(y):
    with numpyro.plate("parameter", 100):
        x = numpyro.sample("x", dist.Normal())
    numpyro.sample("y", dist.Normal(BOX(x)), obs=y)


def differentiable(y):
    with numpyro.plate("parameter", 100):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)


def stock(kernel):
    return numpyro.infer.MCMC(kernel, chain_method="vectorized", **LENGTHS)


RUNS = {
    "`CBS`, a simulator, NumPyro's `MCMC`": stock(cbsample.CBS(simulated, find_modes=False)),
    "`MFLD`, `cbsample.MCMC`": cbsample.MCMC(cbsample.MFLD(differentiable), **LENGTHS),
    "unadjusted `MFLD`, `cbsample.MCMC`": cbsample.MCMC(
        cbsample.MFLD(differentiable, adjust=False, step_size=0.1), **LENGTHS
    ),
    "unadjusted `MFLD`, NumPyro's `MCMC`": stock(
        cbsample.MFLD(differentiable, adjust=False, step_size=0.1)
    ),
}


def main():
    print(f"`import arviz` takes {timed(importlib.import_module, 'arviz')[1]:.2f} s.")
    print_header("Run", "`diagnose`, s", "again", "`to_arviz`, s", "again", "Simulator calls")
    for title, mcmc in RUNS.items():
        with warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning):
            mcmc.run(jax.random.key(0), np.zeros(100))
            jax.block_until_ready(mcmc.last_state)
        before, functions = BOX.num_calls, (cbsample.diagnose, cbsample.to_arviz)
        seconds = [timed(function, mcmc)[1] for function in functions for _ in range(2)]
        print_cells(title, *(f"{x:.2f}" for x in seconds), BOX.num_calls - before)


if __name__ == "__main__":
    main()
