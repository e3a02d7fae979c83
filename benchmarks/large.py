"""Four larger posteriors. The data are simulated, and the references long NUTS runs or exact."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import factor, plate, sample
from scipy.signal import lfilter
from scipy.special import expit

from benchmarks.posteriors import Posterior, by_name, flat, long_nuts_run


def volatility(data):
    mu = sample("mu", dist.Cauchy(0, 5))
    phi = sample("phi", dist.Uniform(-1, 1))
    sigma = sample("sigma", dist.HalfCauchy(2))
    shocks = sigma * sample("shocks", dist.Normal().expand(data["y"].shape))
    first = shocks[0] / jnp.sqrt(1 - phi**2)
    rest = lax.scan(lambda h, shock: (phi * h + shock,) * 2, first, shocks[1:])[1]
    sample("y", dist.Normal(0, jnp.exp((mu + jnp.append(first, rest)) / 2)), obs=data["y"])


def volatility_data(rng, length=1000):
    log_variance = -1 + lfilter([0.25], [1, -0.95], rng.normal(size=length))
    return {"y": np.exp(log_variance / 2) * rng.normal(size=length)}


def item_response(data):
    num_students, num_items = data["correct"].shape
    mean_difficulty = sample("mean_difficulty", dist.Normal(0, 2))
    spread = sample("spread", dist.HalfNormal(2))
    with plate("item", num_items):
        difficulty = sample("difficulty", dist.Normal(mean_difficulty, spread))
        discrimination = sample("discrimination", dist.LogNormal(0, 0.5))
    ability = sample("ability", dist.Normal().expand([num_students]))
    logits = discrimination * (ability[:, None] - difficulty)
    sample("correct", dist.Bernoulli(logits=logits), obs=data["correct"])


def item_response_data(rng, num_students=200, num_items=20):
    gaps = rng.normal(size=(num_students, 1)) - rng.normal(size=num_items)
    return {"correct": rng.binomial(1, expit(rng.lognormal(0, 0.3, num_items) * gaps))}


def sparse_logistic(data):
    scale = sample("scale", dist.Gamma(0.5, 0.5))
    with plate("feature", data["x"].shape[1]):
        local = sample("local", dist.Gamma(0.5, 0.5))
        weights = scale * local * sample("unscaled", dist.Normal())
    sample("y", dist.Bernoulli(logits=data["x"] @ weights), obs=data["y"])


def sparse_logistic_data(rng, num_rows=1000, num_features=25):
    x = rng.normal(size=(num_rows, num_features)) + 0.5 * rng.normal(size=(num_rows, 1))
    weights = 0.4 * rng.normal(size=num_features) * (np.arange(num_features) % 4 == 0)
    return {"x": x, "y": rng.binomial(1, expit(x @ weights))}


def gaussian(data):
    x = sample("x", flat(shape=data["precision"].shape[:1]))
    factor("density", -x @ data["precision"] @ x / 2)


def gaussian_data(rng, dimension=1000):
    """Randomly rotated, with variances spread evenly over three orders of magnitude."""
    axes = np.linalg.qr(rng.normal(size=(dimension, dimension)))[0]
    return {"precision": axes * np.logspace(-1.5, 1.5, dimension) @ axes.T}


MODELS = {
    "volatility": (volatility, volatility_data),
    "item_response": (item_response, item_response_data),
    "sparse_logistic": (sparse_logistic, sparse_logistic_data),
    "gaussian": (gaussian, gaussian_data),
}


def load(name, cache):
    model, simulate = MODELS[name]
    data = simulate(np.random.default_rng(0))
    if model is gaussian:  # two points carry the exact means and sds
        sd = np.sqrt(np.diag(np.linalg.inv(data["precision"])))
        return Posterior(model, data, by_name({"x": np.array([[-sd, sd]])}))
    kept = Path(cache) / f"{name}.npz"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        np.savez(kept, **long_nuts_run(model, data, num_samples=30_000))
    return Posterior(model, data, dict(np.load(kept)))
