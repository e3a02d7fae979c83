"""Curved, hierarchical and multimodal posteriors whose truth is known."""

from itertools import count

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro import factor, plate, sample
from scipy import stats

from benchmarks import posteriors
from benchmarks.posteriors import Posterior, by_name

NUM_DRAWS = 400_000
PRIOR_SD = 10.0


def banana_log_likelihood(x, rotation):
    """For NumPy and JAX. Each pair (a, b) of rotated coordinates has b near a²."""
    a, b = (rotation @ x).reshape(2, -1)
    return -(a**2).sum() / 2 - ((b - a**2) ** 2).sum() / (2 * 0.5**2)


def banana_model(rotation):
    x = sample("x", dist.Normal(0, PRIOR_SD).expand([len(rotation)]))
    factor("y", banana_log_likelihood(x, rotation))


def bananas(dimension):
    """One upright banana, or a product of several under a random rotation."""
    rng = np.random.default_rng(0)
    rotation = stats.ortho_group.rvs(dimension, random_state=rng) if dimension > 2 else np.eye(2)
    a = rng.normal(size=2 * NUM_DRAWS * dimension)
    pairs = np.stack([a, rng.normal(a**2, 0.5)])
    pairs = pairs[:, rng.random(a.size) < np.exp(-np.sum(pairs**2, axis=0) / (2 * PRIOR_SD**2))]
    rows = pairs[:, : NUM_DRAWS * dimension // 2].reshape(dimension, -1).T @ rotation
    return Posterior(banana_model, rotation, by_name({"x": rows[None]}))


def funnel_model(spare):
    log_variance = sample("v", dist.Normal(0, 3))
    sample("x", dist.Normal(0, jnp.exp(log_variance / 2)).expand(spare.shape))


def funnel(dimension):
    """Neal's. It is judged by v, since no run of any length could estimate the sd of x."""
    v = stats.norm(0, 3).ppf((np.arange(NUM_DRAWS) + 0.5) / NUM_DRAWS)
    return Posterior(funnel_model, np.zeros(dimension - 1), {"v": v})


def centred_model(data):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    with plate("school", data["J"]):
        sample(
            "y", dist.Normal(sample("theta", dist.Normal(mu, tau)), data["sigma"]), obs=data["y"]
        )


def centred_schools(root, cache):
    return posteriors.load(root, "eight_schools", cache)._replace(model=centred_model)


def component_log_densities(x, mixture):
    distance = jnp.sum((x[..., None, :] - mixture["means"]) ** 2, axis=-1) / mixture["sds"] ** 2
    return jnp.log(mixture["weights"]) - x.shape[-1] * jnp.log(mixture["sds"]) - distance / 2


def mixture_model(mixture):
    """The prior is flat, so it gives no hint of where the modes are."""
    x = sample("x", posteriors.flat(shape=mixture["means"].shape[1:]))
    factor("y", logsumexp(component_log_densities(x, mixture)))


def random_mixture(num_modes, dimension, seed, widest=2.0):
    """Unequal weights, sds from 0.5 to `widest` times that, and means 12 of the widest apart."""
    rng = np.random.default_rng([num_modes, dimension, seed])
    sds = 0.5 * rng.permutation(np.geomspace(1, widest, num_modes))
    for attempt in count():
        means = rng.uniform(-10, 10, (num_modes, dimension)) * (1 + attempt / 100)
        gaps = np.linalg.norm(means[:, None] - means, axis=2)
        if gaps[np.triu_indices(num_modes, 1)].min() > 12 * sds.max():
            weights = rng.permutation(np.geomspace(1, 4, num_modes))
            return {"means": means, "sds": sds, "weights": weights / weights.sum()}


def weight_error(rows, mixture):
    nearest = np.argmax(component_log_densities(np.asarray(rows), mixture), axis=1)
    shares = np.bincount(nearest, minlength=len(mixture["weights"])) / len(rows)
    return np.abs(shares - mixture["weights"]).max()
