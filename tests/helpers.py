"""A conjugate model, and comparisons whose tolerance is the Monte Carlo error."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import numpyro.infer
from arviz_stats.base import array_stats

import cbsample

KEY = jax.random.key(0)
Y = np.array([1.2, 0.3, 2.5, 1.9, 0.8])
Z_LIMIT = 4.5  # a right sampler exceeds it once in 150,000 comparisons


def model(y=Y):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    numpyro.sample("rate", dist.Gamma(5.0, 2.0))
    numpyro.deterministic("twice", 2 * mu)
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def assert_moments(draws, mean, sd):
    """Check draws of shape (chain, draw) against a true mean and sd."""
    standard = (np.asarray(draws, float) - mean) / sd
    for values, expected in ((standard, 0), (standard**2, 1)):
        error = array_stats.mcse(values, method="mean")
        assert error < 0.2, "too noisy to tell a right sampler from a wrong one"
        assert abs(values.mean() - expected) < Z_LIMIT * error, (values.mean(), expected, error)


def assert_posterior(mcmc, y=Y):
    draws = mcmc.get_samples(group_by_chain=True)
    precision = len(y) + 1 / 100
    assert_moments(draws["mu"], np.sum(y) / precision, precision**-0.5)
    assert_moments(draws["rate"], 2.5, 5**0.5 / 2)
    np.testing.assert_allclose(draws["twice"], 2 * draws["mu"], rtol=1e-6)


def stock(kernel, **options):
    defaults = {"num_warmup": 300, "num_samples": 2000, "progress_bar": False}
    return numpyro.infer.MCMC(kernel, **defaults | options)


def driver(kernel, **options):
    return cbsample.MCMC(kernel=kernel, **{"progress_bar": False} | options)


def fit(kernel, *args, **options):
    mcmc = driver(kernel, **options)
    mcmc.run(KEY, *args)
    return mcmc


def chains(mcmc):
    return mcmc.get_samples(group_by_chain=True)
