"""Subsampled `MFLD` beside full-data NUTS: `python -m benchmarks.big_data`."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit

import cbsample
from benchmarks import peers, samplers
from benchmarks.posteriors import Posterior, is_right
from benchmarks.tables import print_cells, print_header

TARGET_ESS = 1000
DIMENSION = 10
PRIOR_SD = 10.0


def model(data):
    x, y = jnp.asarray(data["x"]), jnp.asarray(data["y"])
    beta = numpyro.sample("beta", dist.Normal(0, PRIOR_SD).expand([DIMENSION]).to_event(1))
    with numpyro.plate("rows", len(y), subsample_size=data["batch_size"]) as rows:
        if data["batch_size"]:
            x, y = x[rows], y[rows]
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def logistic_regression(num_rows):
    """Correlated, uncentred features whose units span 10⁵, with the rows sorted by outcome.

    With this many rows, Laplace's approximation is far closer to the posterior than 1,000 draws.
    """
    rng = np.random.default_rng(1)
    lags = np.abs(np.subtract.outer(np.arange(DIMENSION), np.arange(DIMENSION)))
    x = rng.multivariate_normal(rng.normal(size=DIMENSION), 0.7**lags, num_rows)
    units = np.append(1, np.logspace(-2, 3, DIMENSION - 1))
    x = np.column_stack([np.ones(num_rows), x[:, 1:]]) * units
    beta = rng.normal(size=DIMENSION) / units / DIMENSION**0.5
    y = rng.random(num_rows) < expit(x @ beta)
    for _ in range(10):
        p = expit(x @ beta)
        precision = (x.T * p * (1 - p)) @ x + np.eye(DIMENSION) / PRIOR_SD**2
        beta += np.linalg.solve(precision, x.T @ (y - p) - beta / PRIOR_SD**2)
    draws = rng.multivariate_normal(beta, np.linalg.inv(precision), 1_000_000, method="cholesky")
    data = {"x": x[np.argsort(y)], "y": np.sort(y).astype(int), "batch_size": None}
    return Posterior(model, data, {f"beta[{i + 1}]": column for i, column in enumerate(draws.T)})


def report(name, posterior, results):
    """`results` are (draws, seconds), of which the first includes compilation."""
    errors = np.array([posterior.errors(draws) for draws, _ in results])
    print_cells(
        name,
        f"{sum(is_right(*pair) for pair in errors)}/{len(results)}",
        f"{errors[:, 0].max():.2f}",
        f"{errors[:, 1].max():.0%}",
        f"{min(min(samplers.min_ess(draws)) for draws, _ in results):,.0f}",
        f"{results[0][1]:.1f}",
        f"{np.median([seconds for _, seconds in results[1:]]):.1f}" if results[1:] else "-",
    )


def subsampled(posterior, batch_size, num_seeds):
    """All defaults, so it runs on to an ESS of 2,000."""
    jax.clear_caches()
    mcmc = cbsample.MCMC(cbsample.MFLD(model), progress_bar=False)
    for seed in range(num_seeds):
        data = posterior.data | {"batch_size": batch_size}
        seconds = samplers.timed(mcmc.run, jax.random.key(seed), data)[1]
        yield mcmc.get_samples(group_by_chain=True), seconds


def default_nuts_progress(posterior, seconds):
    """How many of its 1,000 warm-up steps NumPyro's NUTS takes in this time."""
    kernel = numpyro.infer.NUTS(model)
    state = kernel.init(jax.random.key(0), 1000, None, (posterior.data,), {})
    step = jax.jit(lambda state: kernel.sample(state, (posterior.data,), {}))
    began = time.perf_counter()
    while time.perf_counter() - began < seconds and state.i < 1000:
        state = jax.block_until_ready(step(state))
    return int(state.i), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument("--nuts-seconds", type=float, default=300, help="0 skips the peers")
    options = parser.parse_args()
    posterior = logistic_regression(options.rows)

    print_header("Sampler", "Right", "Mean error", "Sd error", "ESS", "First run, s", "Later, s")
    for x64, batch_size in ((False, 100), (True, 1000)):
        jax.config.update("jax_enable_x64", x64)
        results = list(subsampled(posterior, batch_size, options.seeds))
        report(f"MFLD, batches of {batch_size:,}, float{64 if x64 else 32}", posterior, results)
    if options.nuts_seconds:
        nuts = peers.peer(posterior, TARGET_ESS, peers.low_rank_nuts, num_copies=1)
        result = nuts(0, options.nuts_seconds)
        report("Low-rank NUTS, float64", posterior, [(result.draws, result.seconds)])
        steps, seconds = default_nuts_progress(posterior, options.nuts_seconds)
        print(f"\nDefault NUTS took {steps} of its 1,000 warm-up steps in {seconds:.0f} s.")


if __name__ == "__main__":
    main()
