"""How often `diagnose` flags wrong runs, and right ones: `python -m benchmarks.verdicts`.

Each run has its own random target with known moments, which label the run by its actual errors.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import cbsample
from benchmarks.posteriors import flat, is_right
from benchmarks.tables import print_cells, print_header
from cbsample import CBS, MFLD


class Case(NamedTuple):
    model: Callable  # whose site "x" is judged
    mean: np.ndarray
    sd: np.ndarray
    curvature: float = np.nan  # the largest, at the mode
    modes: np.ndarray | None = None


def log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def of(distribution, curvature=np.nan):
    moments = np.asarray(distribution.mean), np.sqrt(distribution.variance)
    return Case(lambda: numpyro.sample("x", distribution), *moments, curvature)


def gaussian(rng, spread=30.0, distance=20.0, dimension=8):
    scales = log_uniform(rng, 1 / spread, spread, dimension)
    lags = np.abs(np.subtract.outer(*[np.arange(dimension)] * 2))
    covariance = rng.uniform(0, 0.9) ** lags * np.outer(scales, scales)
    mean = distance * scales * rng.normal(size=dimension)
    return of(dist.MultivariateNormal(mean, covariance), 1 / np.linalg.eigvalsh(covariance)[0])


def gamma(rng, lowest=0.7):
    shape = log_uniform(rng, lowest, 100) * rng.uniform(1, 1.5, 3)
    return of(dist.Gamma(shape, shape), shape.max())


def student(rng):
    freedom = np.full(5, rng.uniform(6, 20))
    return of(dist.StudentT(freedom, 10 * rng.normal(size=5), log_uniform(rng, 0.1, 10, 5)))


def banana(rng):
    width = rng.uniform(0.5, 2)

    def model():
        a, b = numpyro.sample("x", flat(shape=(2,)))
        numpyro.factor("ridge", -(a**2) / 2 - ((b - a**2) / width) ** 2 / 2)

    return Case(model, np.array([0, 1]), np.sqrt([1, 2 + width**2]))


def funnel(rng):
    sd = rng.uniform(1, 3)

    def model():
        log_variance = numpyro.sample("x", dist.Normal(0, sd))
        numpyro.sample("rest", dist.Normal(0, jnp.exp(log_variance / 2)).expand([5]))

    return Case(model, np.zeros(()), np.array(sd))


def two_modes(rng):
    modes, share = np.outer([-1, 1], rng.uniform(3, 10, 3)), rng.uniform(0.1, 0.3)
    components = dist.Normal(modes, 0.5).to_event(1)
    mixture = dist.MixtureSameFamily(dist.Categorical(np.array([share, 1 - share])), components)
    return of(mixture)._replace(modes=modes)


TARGETS = gaussian, gamma, student, banana
KERNELS = CBS, MFLD


def driver(kernel, **options):
    return cbsample.MCMC(kernel, progress_bar=False, **options)


def stock(kernel, num_chains=4, **options):
    options = {"num_warmup": 500, "num_samples": 1000, "chain_method": "vectorized"} | options
    return numpyro.infer.MCMC(kernel, num_chains=num_chains, progress_bar=False, **options)


# Each takes a generator and the run's number, and gives a case, its sampler and its starts.


def defaults(rng, n):
    case = TARGETS[n // 2 % 4](rng)
    return case, driver(KERNELS[n % 2](case.model)), None


def stock_run(rng, n):
    case = (*TARGETS, funnel)[n // 2 % 5](rng)
    return case, stock(KERNELS[n % 2](case.model), num_chains=(4, 1)[n // 10 % 2]), None


def cut_short(rng, n):
    case, lengths = gaussian(rng), {"num_warmup": int(rng.integers(9)), "num_samples": 500}
    return case, (driver if n % 8 < 6 else stock)(KERNELS[n % 2](case.model), **lengths), None


def unadjusted_cbs(rng, n):
    case = gamma(rng, lowest=0.3)
    return case, driver(CBS(case.model, adjust=False)), None


def different_modes(rng, n):
    case, starts = two_modes(rng), np.array([0, 0, 1, 1])
    kernel = KERNELS[n % 2](case.model, find_modes=False)
    run = partial(driver, num_samples=1000) if n % 8 < 6 else partial(stock, chain_method=jax.vmap)
    return case, run(kernel, num_chains=4), {"x": case.modes[starts]}


def unadjusted_step(rng, n):
    """A step of 2 over the curvature is unstable."""
    case = gamma(rng, lowest=3) if n % 2 else gaussian(rng, spread=1.3, distance=1, dimension=4)
    size = rng.uniform(0.02, 1.95) / case.curvature
    start = numpyro.infer.init_to_median
    kernel = MFLD(case.model, adjust=False, step_size=size, init_strategy=start)
    return case, driver(kernel, max_evaluations=1_000_000), None


KINDS = {
    "defaults": (defaults, 80),
    "stock `MCMC`": (stock_run, 60),
    "cut-short warm-up": (cut_short, 40),
    "unadjusted `CBS`, skewed": (unadjusted_cbs, 40),
    "ensembles in different modes": (different_modes, 24),
    "unadjusted step": (unadjusted_step, 56),
}


def label(case, draws):
    draws = np.asarray(draws, float)
    mean_error = np.max(np.abs(draws.mean(axis=0) - case.mean) / case.sd)
    sd_error = np.max(np.abs(draws.std(axis=0) / case.sd - 1))
    if is_right(mean_error, sd_error):
        return "right", mean_error, sd_error
    return "between" if mean_error < 0.3 and sd_error < 0.3 else "wrong", mean_error, sd_error


def one_run(make, seed, number):
    case, mcmc, starts = make(np.random.default_rng([seed, number]), number)
    try:
        with warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning):
            mcmc.run(jax.random.key(1000 * seed + number), init_params=starts)
    except ValueError as error:
        if "diverged" not in str(error):
            raise
        return "raised", [], ()
    truth, *errors = label(case, mcmc.get_samples()["x"])
    return truth, cbsample.diagnose(mcmc).problems, errors


def print_row(title, total, flagged):
    cells = (f"{flagged[truth]}/{total[truth]}" for truth in ("wrong", "between", "right"))
    print_cells(title, total.total(), *cells, total["raised"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    options = parser.parse_args()
    print_header("Kind", "Runs", "Wrong, flagged", "Between, flagged", "Right, flagged", "Raised")
    totals, flags, mistakes = Counter(), Counter(), []
    for title in options.kinds:
        (make, count), total, flagged = KINDS[title], Counter(), Counter()
        for number in range(count):
            truth, problems, errors = one_run(make, options.seed, number)
            total[truth] += 1
            flagged[truth] += bool(problems)
            if truth == ("right" if problems else "wrong"):
                found = " ".join(problem.evidence for problem in problems) or "Not flagged."
                mistakes.append(f"- {title} {number}: errors {np.round(errors, 2)}. {found}")
        print_row(title, total, flagged)
        totals, flags = totals + total, flags + flagged
        jax.clear_caches()
    print_row("all", totals, flags)
    print("", *mistakes, sep="\n")


if __name__ == "__main__":
    main()
