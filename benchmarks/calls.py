"""Simulator calls to ESS 2,000, beside the peers: `python -m benchmarks.calls --posteriordb DIR`.

Each result is kept in the cache, so an interrupted comparison goes on where it stopped.
"""

import argparse
import json
import sys
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

import cbsample
from benchmarks.posteriors import is_right
from benchmarks.simulator_peers import PEERS, Result
from benchmarks.simulators import PROBLEMS
from benchmarks.tables import print_cells, print_header

USUAL = ["eight_schools", "arK", "lotka_volterra", "elliptic", "darcy"]


@cache
def black_box(log_likelihood):
    """One for all seeds, since a new one compiles the sampler again."""
    return cbsample.blackbox(np.errstate(all="ignore")(log_likelihood))


def run_cbs(simulator, seed, cap):
    box = black_box(simulator.log_likelihood)
    before = box.num_calls
    kernel = cbsample.CBS(partial(simulator.model, box))
    mcmc = cbsample.MCMC(kernel=kernel, max_evaluations=cap, progress_bar=False)
    mcmc.run(jax.random.key(seed))
    return Result(simulator.rows(mcmc.get_samples()), box.num_calls - before, not mcmc.problems)


SAMPLERS = {"CBS": run_cbs, **PEERS}


def measure(title, simulator, name, seed, options):
    kept = options.cache / f"calls-{title}-{name}-{seed}.json"
    if name == "CBS" or not kept.exists():
        try:
            result = SAMPLERS[name](simulator, seed, options.cap)
        except np.linalg.LinAlgError as error:
            print(f"{name} raised on {title}: {error!r}", file=sys.stderr)
            return [np.nan, False, np.nan, np.nan]
        errors = [float(error) for error in simulator.errors(result.rows)]
        kept.write_text(json.dumps([result.calls, bool(result.complete), *errors]))
    return json.loads(kept.read_text())


def print_ratios(costs):
    """A peer counts on the problems where it was right. A capped run counts as its cap."""
    print_header("Peer", "Problems", "Its calls / CBS's, geometric mean")
    for peers in (("pocoMC", "nautilus"), ("emcee",), ("zeus",), ("emcee", "zeus")):
        ratios = [
            min(found[peer] for peer in peers if peer in found) / found["CBS"]
            for found in costs.values()
            if "CBS" in found and found.keys() & set(peers)
        ]
        if ratios:
            print_cells(" or ".join(peers), len(ratios), f"{geometric_mean(ratios):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="DIR")
    parser.add_argument("--problems", nargs="+", choices=list(PROBLEMS), default=USUAL)
    parser.add_argument("--samplers", nargs="+", choices=list(SAMPLERS), default=list(SAMPLERS))
    parser.add_argument("--seeds", type=int, default=10, help="how many, for CBS")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--peer-seeds", type=int, default=1, help="how many")
    parser.add_argument("--cap", type=int, default=300_000, help="on the calls of one run")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("build/references"), metavar="DIR")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_enable_x64", not options.float32)

    print_header(
        "Problem", "Sampler", "Calls", "Most", "Finished", "Right", "Mean error", "Sd error"
    )
    costs = {}
    for title in options.problems:
        simulator = PROBLEMS[title](options.posteriordb, options.cache)
        for name in options.samplers:
            first = options.first_seed
            seeds = (
                range(first, first + options.seeds) if name == "CBS" else range(options.peer_seeds)
            )
            runs = np.array([measure(title, simulator, name, seed, options) for seed in seeds])
            right = sum(is_right(*errors) for errors in runs[:, 2:])
            calls = np.exp(np.log(runs[:, 0]).mean())
            # These two give no posterior until they end, so their cap is a lower bound.
            is_bound = (
                name in ("pocoMC", "nautilus") and not runs[:, 1].any() and calls >= options.cap
            )
            if right == len(runs) or is_bound:
                costs.setdefault(title, {})[name] = calls
            print_cells(
                title,
                name,
                f"{calls:,.0f}",
                f"{runs[:, 0].max():,.0f}",
                f"{runs[:, 1].sum():.0f}/{len(runs)}",
                f"{right}/{len(runs)}",
                f"{runs[:, 2].max():.2f}",
                f"{runs[:, 3].max():.0%}",
            )
    print_ratios(costs)


if __name__ == "__main__":
    main()
