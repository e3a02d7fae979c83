"""Run cbsample and its peers side by side: `python -m benchmarks.run --posteriordb DIR`."""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import posteriors
from benchmarks.samplers import SAMPLERS, min_ess
from benchmarks.tables import print_cells, print_header

DEFAULT_SAMPLERS = [name for name in SAMPLERS if not name.endswith("stock")]


class Row(NamedTuple):
    """One sampler on one posterior. Errors are the worst over seeds, and the rest are medians."""

    right: int
    warned: int
    silently_wrong: int
    mean_error: float
    sd_error: float
    bulk_cost: float  # evaluations per effective draw, after warm-up
    tail_cost: float
    cold_rate: float  # bulk ESS per second
    compiled_rate: float


def measure(name, posterior, seeds):
    jax.clear_caches()
    began = time.perf_counter()
    run = SAMPLERS[name](posterior)
    setup_seconds = time.perf_counter() - began
    cold = run(seeds[0])
    records = []
    for result in map(run, seeds):
        errors, (bulk, tail) = posterior.errors(result.draws), min_ess(result.draws)
        right, cost = posteriors.is_right(*errors), result.sampling_evaluations
        rate = bulk / (result.seconds - result.tracing_seconds)
        flags = right, result.warned, not (right or result.warned)
        records.append((*flags, *errors, cost / bulk, cost / tail, rate))
    table = np.array(records, float)
    # A run that went wrong is usually slow too, and would flatter the others.
    rated = table[table[:, 0] == 1] if table[:, 0].any() else table
    bulk_cost, tail_cost, rate = np.median(rated[:, 5:], axis=0)
    cold_rate = min_ess(cold.draws)[0] / (setup_seconds + cold.seconds)
    counts, errors = table[:, :3].sum(axis=0).astype(int), table[:, 3:5].max(axis=0)
    if name.endswith("stock"):  # stock MCMC compiles on every run
        rate = np.nan
    return Row(*counts, *errors, bulk_cost, tail_cost, cold_rate, rate)


def print_summary(results, samplers, num_seeds):
    nuts = [name for name in samplers if name.startswith("NUTS")]
    print_header(
        "Sampler",
        "Right",
        "Wrong without a warning",
        "Median evaluations per effective draw",
        "Cold speed / best NUTS",
        "Compiled speed / best NUTS",
    )
    for name in samplers:
        rows = [by_sampler[name] for by_sampler in results.values()]

        def ratio(field, name=name):
            ratios = [
                getattr(found[name], field) / max(getattr(found[peer], field) for peer in nuts)
                for found in (results.values() if nuts else ())
            ]
            return (
                f"{geometric_mean(ratios):.2f}" if ratios and np.all(np.isfinite(ratios)) else "-"
            )

        print_cells(
            name,
            f"{sum(row.right for row in rows)}/{num_seeds * len(rows)}",
            sum(row.silently_wrong for row in rows),
            f"{np.median([row.bulk_cost for row in rows]):.1f}",
            ratio("cold_rate"),
            ratio("compiled_rate"),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="DIR")
    names = list(posteriors.MODELS)
    parser.add_argument("--posteriors", nargs="+", choices=names, default=names)
    parser.add_argument("--samplers", nargs="+", choices=list(SAMPLERS), default=DEFAULT_SAMPLERS)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("build/references"), metavar="DIR")
    options = parser.parse_args()
    if not (options.posteriordb / "posterior_database").is_dir():
        parser.error(
            f"{options.posteriordb} has no posterior_database folder. Pass a clone of posteriordb."
        )
    jax.config.update("jax_enable_x64", not options.float32)
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    print_header(
        "Posterior",
        "Sampler",
        "Right",
        "Warned",
        "Mean error",
        "Sd error",
        "Evaluations / bulk ESS",
        "Evaluations / tail ESS",
        "ESS/s cold",
        "ESS/s compiled",
    )
    results = {}
    for title in options.posteriors:
        posterior = posteriors.load(options.posteriordb, title, options.cache)
        for name in options.samplers:
            row = results.setdefault(title, {})[name] = measure(name, posterior, seeds)
            print_cells(
                title,
                name,
                f"{row.right}/{len(seeds)}",
                row.warned,
                f"{row.mean_error:.2f}",
                f"{row.sd_error:.0%}",
                *(f"{cost:,.1f}" for cost in (row.bulk_cost, row.tail_cost)),
                *(f"{rate:,.0f}" for rate in (row.cold_rate, row.compiled_rate)),
            )
    print_summary(results, options.samplers, len(seeds))


if __name__ == "__main__":
    main()
