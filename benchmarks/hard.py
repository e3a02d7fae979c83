"""Curved, hierarchical and multimodal posteriors: `python -m benchmarks.hard --help`."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro.infer
from arviz_stats.base import array_stats
from scipy import stats

import cbsample
from benchmarks import hard_targets, posteriors
from benchmarks.tables import print_cells, print_header

MIXTURES = (2, 2), (5, 2), (3, 5), (2, 10), (5, 10)  # modes, d


def runs(name, model, data_for, seeds):
    for seed in seeds:
        if name == "NUTS":
            lengths = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
            mcmc = numpyro.infer.MCMC(
                numpyro.infer.NUTS(model), **lengths, chain_method="vectorized", progress_bar=False
            )
        else:
            mcmc = cbsample.MCMC(getattr(cbsample, name)(model), progress_bar=False)
        with warnings.catch_warnings(action="ignore"):
            mcmc.run(jax.random.key(seed), data_for(seed))
        yield mcmc


def quantile_score(draws):
    """The error of the 1% quantile of the funnel's v, in Monte Carlo errors."""
    error = np.quantile(draws["v"], 0.01) - stats.norm(0, 3).ppf(0.01)
    return abs(error) / array_stats.mcse(np.asarray(draws["v"]), method="quantile", prob=0.01)


def print_shapes(options, seeds):
    load = partial(posteriors.load, options.posteriordb, cache=options.cache)
    schools = partial(hard_targets.centred_schools, options.posteriordb, options.cache)
    targets = {
        "banana": (partial(hard_targets.bananas, 2), ["CBS"]),
        "rotated_bananas": (partial(hard_targets.bananas, 10), ["CBS"]),
        "gp_pois_regr": (partial(load, "gp_pois_regr"), ["CBS"]),
        "radon": (partial(load, "radon"), ["CBS"]),
        "centred_schools": (schools, ["MFLD", "NUTS"]),
        "funnel": (partial(hard_targets.funnel, 10), ["MFLD", "NUTS"]),
    }
    columns = "Right", "Warned", "Mean error", "Sd error", "Evaluations", "Divergent", "1% quantile"
    print_header("Posterior", "Sampler", *columns)
    for title in options.shapes or targets:
        make, samplers = targets[title]
        posterior = make()
        for name in samplers:
            rows = []
            for mcmc in runs(name, posterior.model, lambda _, data=posterior.data: data, seeds):
                draws = mcmc.get_samples(group_by_chain=True)
                errors = posterior.errors(draws)
                score = quantile_score(draws) if title == "funnel" else 0
                is_right = posteriors.is_right(*errors) and score < 4
                divergent = np.mean(mcmc.get_extra_fields().get("diverging", 0))
                cost, warned = (
                    getattr(mcmc, "num_evaluations", np.nan),
                    getattr(mcmc, "problems", 0),
                )
                rows.append([is_right, bool(warned), *errors, cost, divergent, score])
            right, warned, mean, sd, cost, divergent, score = np.array(rows, float).T
            print_cells(
                title,
                name,
                f"{right.sum():.0f}/{len(rows)}",
                f"{warned.sum():.0f}",
                f"{mean.max():.2f}",
                f"{sd.max():.0%}",
                f"{np.median(cost):,.0f}",
                f"{divergent.mean():.2%}",
                f"{score.max():.1f}",
            )


def print_mixtures(options, seeds):
    print_header("Modes", "d", *options.kernels)
    for shape in MIXTURES:
        mixture_for, cells = partial(hard_targets.random_mixture, *shape, widest=options.widest), []
        for name in options.kernels:
            errors, costs = [], []
            found = runs(name, hard_targets.mixture_model, mixture_for, seeds)
            for seed, mcmc in zip(seeds, found, strict=True):
                rows = (mcmc.get_particles() if name == "KSDMFLD" else mcmc.get_samples())["x"]
                errors.append(hard_targets.weight_error(rows, mixture_for(seed)))
                costs.append(mcmc.num_evaluations)
            right = np.sum(np.array(errors) < 0.05)
            cells.append(f"{right}/{len(seeds)}, {max(errors):.3f}, {np.median(costs):,.0f}")
            jax.clear_caches()
        print_cells(*shape, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["shapes", "mixtures"])
    parser.add_argument("--posteriordb", type=Path, metavar="DIR")
    parser.add_argument("--shapes", nargs="+")
    parser.add_argument("--kernels", nargs="+", default=["CBS", "MFLD", "KSDMFLD"])
    parser.add_argument(
        "--widest", type=float, default=2.0, help="a mode's sd over the narrowest's"
    )
    parser.add_argument("--seeds", type=int, default=10, help="how many")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("build/references"), metavar="DIR")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", not options.float32)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    (print_shapes if options.part == "shapes" else print_mixtures)(options, seeds)


if __name__ == "__main__":
    main()
