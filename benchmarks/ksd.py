"""How well 128 particles represent a posterior: `python -m benchmarks.ksd TABLE`."""

import argparse
import resource
import time
import warnings
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np
from scipy.spatial.distance import cdist, pdist

import cbsample
from benchmarks import point_sets, posteriors
from benchmarks.known_targets import TARGETS
from benchmarks.point_sets import METHODS, NUM_POINTS
from benchmarks.samplers import timed
from benchmarks.tables import print_cells, print_header

_BASELINE_SETS = 200
_REFERENCE_DRAWS = 10_000


def moment_errors(point_sets, mean, sd):
    """Errors of the means, in sds, and relative errors of the sds: each (set, coordinate)."""
    point_sets = np.asarray(point_sets)
    return (point_sets.mean(axis=1) - mean) / sd, point_sets.std(axis=1) / sd - 1


def gains(ours, random):
    """How many times lower our RMS errors are, in the means and in the sds."""
    return [np.sqrt(np.mean(b**2) / np.mean(a**2)) for a, b in zip(ours, random, strict=True)]


def accuracy(options):
    print_header("Target, d", "Gain in means", "Gain in sds", "Worst bias of an sd")
    rated = []
    for name, build in TARGETS.items():
        target = build()
        ours = list(map(point_sets.ksd_mfld(target), range(options.seeds)))
        random = point_sets.draws(target, 0, _BASELINE_SETS * NUM_POINTS)
        random = random.reshape(_BASELINE_SETS, NUM_POINTS, -1)
        errors = [moment_errors(sets, target.mean, target.sd) for sets in (ours, random)]
        bias = max(errors[0][1].mean(axis=0), key=abs)
        print_cells(name, *(f"{gain:.1f}" for gain in gains(*errors)), f"{bias:+.1%}")
        rated += [] if target.is_gaussian else [gains(*errors)]
    means = (f"{geometric_mean(column):.1f}" for column in zip(*rated, strict=True))
    print_cells("Geometric mean, without the Gaussians", *means, "")


def peers(options):
    print_header("Target, d", *METHODS)
    table = []
    for name in options.targets:
        target, row = TARGETS[name](), []
        for method in METHODS.values():
            run = method(target)
            first = timed(run, 0)[1]
            sets, seconds = zip(*(timed(run, seed) for seed in range(options.seeds)), strict=True)
            worst = np.max(np.abs(moment_errors(sets, target.mean, target.sd)), axis=(0, 2))
            row.append((np.median(worst), np.median(seconds), first))
        print_cells(name, *(f"{error:.3f} in {seconds:.2f} s" for error, seconds, _ in row))
        table.append(row)
    means = np.exp(np.log(table).mean(axis=0))
    print_cells("Geometric mean", *(f"{error:.3f} in {time:.2f} s" for error, time, _ in means))
    print_cells("First call, with compilation", *(f"{first:.1f} s" for first in means[:, 2]))


def rescaled(points, reference):
    """The points, mapped linearly to have the reference's mean and covariance."""

    def power(rows, exponent):
        values, vectors = np.linalg.eigh(np.cov(rows.T, bias=True))
        kept = values > 1e-12 * values[-1]
        return vectors[:, kept] * values[kept] ** exponent @ vectors[:, kept].T

    centred = points - points.mean(axis=0)
    return reference.mean(axis=0) + centred @ power(points, -0.5) @ power(reference, 0.5)


def energy_distances(sets, reference):
    """Each set's energy distance from the distribution that `reference` was drawn from."""
    reference = reference[:: -(-len(reference) // _REFERENCE_DRAWS)]
    within = pdist(reference).mean()
    return [
        2 * cdist(x, reference).mean() - 2 * pdist(x).sum() / len(x) ** 2 - within for x in sets
    ]


def posteriordb(options):
    print_header(
        "Posterior",
        "Right",
        "Warned",
        "Mean error",
        "Sd error",
        "Gain in means",
        "Gain in sds",
        "Energy distance / rescaled draws'",
    )
    rng, ratios = np.random.default_rng(0), []
    for name in options.posteriors:
        posterior = posteriors.load(options.posteriordb, name, options.cache)
        mcmc = cbsample.MCMC(cbsample.KSDMFLD(posterior.model), progress_bar=False)
        particles, warned = [], 0
        for seed in range(options.seeds):
            with warnings.catch_warnings(action="ignore", category=cbsample.ConvergenceWarning):
                mcmc.run(jax.random.key(seed), posterior.data)
            particles.append({site: x[None] for site, x in mcmc.get_particles().items()})
            warned += bool(mcmc.problems)

        truth = np.column_stack([*posterior.reference.values()])
        mean, sd = truth.mean(axis=0), truth.std(axis=0)
        reference = (truth - mean) / sd
        ours = [(posterior.columns(each) - mean) / sd for each in particles]
        random = [rng.choice(reference, NUM_POINTS) for _ in range(_BASELINE_SETS)]
        matched = [rescaled(points, reference) for points in random[:40]]
        distances = energy_distances(ours + matched, reference)
        ratios.append(np.mean(distances[: len(ours)]) / np.mean(distances[len(ours) :]))
        errors = np.array([posterior.errors(each) for each in particles])
        print_cells(
            name,
            f"{sum(posteriors.is_right(*pair) for pair in errors)}/{options.seeds}",
            warned,
            f"{errors[:, 0].max():.3f}",
            f"{errors[:, 1].max():.1%}",
            *(f"{g:.1f}" for g in gains(moment_errors(ours, 0, 1), moment_errors(random, 0, 1))),
            f"{ratios[-1]:.3f}",
        )
    print_cells("Geometric mean", *[""] * 6, f"{geometric_mean(ratios):.3f}")


def memory(options):
    target = TARGETS["log-gamma(4), correlated, 50"]()
    # A high temperature makes a step fewer drifts, and does not change the memory.
    kernel = cbsample.KSDMFLD(target.model, num_particles=10_000, temperature=0.5)
    state = kernel.init(jax.random.key(0), 1000)
    step = jax.jit(lambda state: kernel.sample(state, (), {}))
    while np.isnan(state.objective):  # until the first step of the descent
        before, began = int(state.num_evaluations), time.perf_counter()
        state = jax.block_until_ready(step(state))
    drifts = (int(state.num_evaluations) - before) // (2 * kernel.num_particles)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"N = 10,000, d = 50: {seconds / drifts:.1f} s a drift, peak {peak / 1e6:.2f} GB")


def main():
    tables = {table.__name__: table for table in (accuracy, peers, posteriordb, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--seeds", type=int, default=20, help="how many")
    parser.add_argument("--posteriordb", type=Path, metavar="DIR")
    names = list(posteriors.MODELS)
    parser.add_argument("--posteriors", nargs="+", choices=names, default=names)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS, help="of peers")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("build/references"), metavar="DIR")
    options = parser.parse_args()
    if options.table == "posteriordb" and options.posteriordb is None:
        parser.error("This table needs --posteriordb DIR, a clone of posteriordb.")
    jax.config.update("jax_enable_x64", not options.float32)
    tables[options.table](options)


if __name__ == "__main__":
    main()
