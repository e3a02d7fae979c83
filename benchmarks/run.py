"""Time to a target ESS, beside the peers: `python -m benchmarks.run --posteriordb DIR`."""

import argparse
import json
from functools import lru_cache, partial
from pathlib import Path

import jax
import numpy as np
from loky import BrokenProcessPool, get_reusable_executor

import cbsample
from benchmarks import large, posteriors, race_report
from benchmarks.peers import ENSEMBLE_PEERS, GRADIENT_PEERS, ON_CPU
from benchmarks.samplers import min_ess, ours

SAMPLERS = {
    "MFLD": partial(ours, cbsample.MFLD),
    "CBS": partial(ours, cbsample.CBS),
    **GRADIENT_PEERS,
    **ENSEMBLE_PEERS,
}
ON_GPU = ["MFLD", "NUTS-vectorized", "ChEES"]
_MAX_GRADIENT_FREE_DIMENSION = 30
_OUTCLASSED = 3  # a peer this many times slower than another gets no more seeds
_FEWEST_EFFECTIVE = 50
_KEEP_WORKER = {"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}  # a new one would compile again


@lru_cache(1)
def load(title, root, cache):
    if title in large.MODELS:
        return large.load(title, cache)
    return posteriors.load(root, title, cache)


@lru_cache(1)
def prepare(name, target_ess, *source):
    return SAMPLERS[name](load(*source), target_ess)


def measure(name, title, seed, limits, options):
    """One run. It is made in a worker, since compiled code cannot be interrupted."""
    jax.config.update("jax_enable_x64", not options.float32)
    source = title, options.posteriordb, options.cache
    result = prepare(name, options.target_ess, *source)(seed, **limits)
    errors, ess = load(*source).errors(result.draws), min(min_ess(result.draws))
    # A peer that was stopped early is allowed the errors that go with its ESS.
    allowance = max(1, options.target_ess / ess) ** 0.5 if name not in race_report.OURS else 1
    return {
        "seconds": float(result.seconds),
        "right": bool(ess >= _FEWEST_EFFECTIVE)
        and posteriors.is_right(*np.divide(errors, allowance)),
        "warned": result.warned,
        "cost": result.sampling_evaluations / float(ess),
        "errors": [float(error) for error in errors],
    }


def most_seconds(name, title, found):
    """Of sampling. A peer that matters only if it is the best is stopped soon after that."""
    most = 15 if title in large.MODELS else 3
    return np.fmin(most, 2 * race_report.best_peer(found)[1]) if is_optional(name) else most


def is_optional(name):
    return name in GRADIENT_PEERS and name != "NUTS"


def race(title, options):
    """Each sampler's runs on one posterior."""
    posterior, found = load(title, options.posteriordb, options.cache), {}
    dimension = (
        cbsample.MFLD(posterior.model).bind((posterior.data,), {}, None, 0).target.layout.size
    )
    for name in options.samplers:
        is_beyond = name in ("CBS", *ENSEMBLE_PEERS) and dimension > options.gradient_free_limit
        for seed in range(options.first_seed, options.first_seed + options.seeds * (not is_beyond)):
            worker = get_reusable_executor(1, timeout=3600, env=_KEEP_WORKER)
            patience, limits = None, {}
            if name not in race_report.OURS:
                patience, limits = (
                    options.patience,
                    {"most_seconds": most_seconds(name, title, found)},
                )
            try:
                run = worker.submit(measure, name, title, seed, limits, options).result(patience)
            except TimeoutError, BrokenProcessPool:  # too slow, or out of memory
                if name in race_report.OURS:  # a missing loss would flatter the mean
                    raise
                worker.shutdown(kill_workers=True)
                found.setdefault(name, []).append({"unfinished": True})
                break
            found.setdefault(name, []).append(run)
            print(title, name, seed, run, flush=True)
            best = race_report.best_peer(found)[1]
            may_skip = is_optional(name) and not options.all_seeds
            if may_skip and run["right"] and run["seconds"] > _OUTCLASSED * best:
                break
    return {"dimension": dimension, "runs": found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="DIR")
    names = [*posteriors.MODELS, *large.MODELS]
    usual = [name for name in SAMPLERS if name != "NUTS-vectorized"] if ON_CPU else ON_GPU
    parser.add_argument("--posteriors", nargs="*", choices=names, default=names)
    parser.add_argument("--samplers", nargs="+", choices=list(SAMPLERS), default=usual)
    parser.add_argument("--target-ess", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--all-seeds", action="store_true", help="also for outclassed peers")
    parser.add_argument("--patience", type=float, default=120, help="seconds for a peer's run")
    parser.add_argument("--gradient-free-limit", type=int, default=_MAX_GRADIENT_FREE_DIMENSION)
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("build/references"), metavar="DIR")
    parser.add_argument("--keep", type=Path, metavar="JSON", help="add to these results")
    parser.add_argument("--plot", type=Path, metavar="PNG")
    options = parser.parse_args()
    if not (options.posteriordb / "posterior_database").is_dir():
        parser.error(
            f"{options.posteriordb} has no posterior_database folder. Pass a clone of posteriordb."
        )
    jax.config.update("jax_enable_x64", not options.float32)
    results = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    for title in options.posteriors:
        results[title] = race(title, options)
        if options.keep:
            options.keep.write_text(json.dumps(results))
    race_report.print_tables(results)
    if options.plot:
        race_report.plot(results, options.plot)


if __name__ == "__main__":
    from benchmarks.run import main

    main()
