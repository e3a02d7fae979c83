"""A skewed posterior behind a black box, with its moments by quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from cbsample import blackbox
from tests.helpers import assert_moments, chains

OBSERVED, NOISE, LOWEST = np.array([1.5, 0.4]), 0.4, -1.5


def solve(x):
    return np.stack([np.exp(x[..., 0]), x[..., 0] * 0.5 + x[..., 1]], axis=-1)


BOX = blackbox(solve, 2)


def model(y=OBSERVED):
    x = numpyro.sample("x", dist.Normal().expand([2]))
    predicted = numpyro.deterministic("predicted", BOX(x))
    # After the call, and `nan_to_num` would hide a failure from a sampler that looked for NaN.
    numpyro.factor("wall", jnp.where(x[1] > LOWEST, 0, -jnp.inf))
    numpyro.sample("y", dist.Normal(jnp.nan_to_num(predicted, nan=1.0), NOISE), obs=y)


def assert_posterior(mcmc, allowed=lambda x: True):
    grid = np.mgrid[-5:5:1000j, -5:5:1000j].reshape(2, -1).T
    energy = np.sum(grid**2 + ((solve(grid) - OBSERVED) / NOISE) ** 2, axis=1) / 2
    weights = np.exp(-energy) * (grid[:, 1] > LOWEST) * allowed(grid)
    mean = np.average(grid, 0, weights)
    sd = np.average((grid - mean) ** 2, 0, weights) ** 0.5
    for column in range(2):
        assert_moments(chains(mcmc)["x"][..., column], mean[column], sd[column])


def assert_same_draws(first, second):
    jax.tree.map(np.testing.assert_array_equal, chains(first), chains(second))
