"""Simulation-based calibration: `python -m benchmarks.calibration`.

Data are drawn from the model, and the true values are ranked among the draws. The ranks of an exact
sampler are uniform. The log-likelihood is ranked too, since a sampler that ignored the data would
otherwise pass.
"""

import argparse
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, handlers, plate, sample
from scipy import stats

import cbsample
from benchmarks.tables import print_cells, print_header

NUM_RANKED, NUM_BINS = 99, 20
TIMES = np.linspace(0, 4, 12)
FEATURES = np.random.default_rng(0).normal(size=(30, 4)) + np.linspace(-1, 1, 30)[:, None]


def observe(distribution, y):
    y = sample("y", distribution, obs=y)
    deterministic("log_likelihood", jnp.sum(distribution.log_prob(y)))


def logistic(y=None):
    beta = sample("beta", dist.Normal(0, 1.5).expand([FEATURES.shape[1]]))
    observe(dist.Bernoulli(logits=sample("alpha", dist.Normal()) + FEATURES @ beta), y)


def hierarchical(y=None):
    mu, tau = sample("mu", dist.Normal(0, 3)), sample("tau", dist.HalfNormal(2))
    with plate("group", 6):
        offset = sample("offset", dist.Normal())
    observe(dist.Normal(mu + tau * offset, np.linspace(1, 3, 6)), y)


def decay(y=None):
    size, rate = sample("size", dist.LogNormal(1, 0.5)), sample("rate", dist.LogNormal(0, 0.7))
    noise = sample("noise", dist.HalfNormal(0.5))
    observe(dist.StudentT(5, size * jnp.exp(-rate * TIMES), noise), y)


MODELS = {"logistic": logistic, "hierarchical": hierarchical, "decay": decay}
KERNELS = {
    "CBS": cbsample.CBS,
    "MFLD": cbsample.MFLD,
    "unadjusted": partial(cbsample.MFLD, adjust=False, step_size=0.1),  # it should fail
}


def ranks(model, kernel, keys):
    """The ranks as (fit, quantity), and how many fits had a problem. All fits count."""

    @jax.jit
    def simulate(key):
        trace = handlers.trace(handlers.seed(model, key)).get_trace()
        return {name: site["value"] for name, site in trace.items()}

    mcmc, rows, warned = cbsample.MCMC(kernel(model), progress_bar=False), [], 0
    for data_key, key in keys:
        truth = jax.device_get(simulate(data_key))
        with warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning):
            mcmc.run(key, truth["y"])
        warned += bool(mcmc.problems)
        draws = mcmc.get_samples(group_by_chain=True)
        flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in draws.items()}
        spread = np.linspace(0, len(flat["log_likelihood"]) - 1, NUM_RANKED).astype(int)
        rows.append(np.hstack([np.sum(x[spread] < truth[n], axis=0) for n, x in flat.items()]))
    return np.array(rows), warned


def p_values(ranks):
    """Of uniformity, for each quantity: by chi-squared, and by Kolmogorov and Smirnov."""
    bins = ranks * NUM_BINS // (NUM_RANKED + 1)
    counts = np.array([np.bincount(column, minlength=NUM_BINS) for column in bins.T])
    uniform = (ranks + np.random.default_rng(0).random(ranks.shape)) / (NUM_RANKED + 1)
    return stats.chisquare(counts, axis=1).pvalue, stats.kstest(uniform, "uniform").pvalue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--kernels", nargs="+", choices=list(KERNELS), default=["CBS", "MFLD"])
    parser.add_argument("--fits", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_header("Model", "Kernel", "Quantities", "Smallest p, χ²", "Smallest p, KS", "Warned")
    for title in options.models:
        for name in options.kernels:
            seed = [options.seed, list(MODELS).index(title), list(KERNELS).index(name)]
            key = jax.random.key(np.random.default_rng(seed).integers(2**31))
            found, warned = ranks(
                MODELS[title], KERNELS[name], jax.random.split(key, (options.fits, 2))
            )
            smallest = (f"{p.min():.2g}" for p in p_values(found))
            print_cells(title, name, found.shape[1], *smallest, f"{warned}/{options.fits}")


if __name__ == "__main__":
    main()
