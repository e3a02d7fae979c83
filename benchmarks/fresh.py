"""Runs in new processes, beside default NUTS: `python -m benchmarks.fresh --posteriordb DIR`.

It times `import` to ESS 2,000, and NumPyro's `MCMC` for 1,000 + 1,000 steps of 1 and 4 chains.
"""

import argparse
import importlib
import json
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.tables import print_cells, print_header

TARGET_ESS = 2000
_MOST_NUTS_DRAWS, _LONG_PILOT_SECONDS = 10_000, 60
_DEPENDENT_SUPPORTS = {"garch"}  # NumPyro's own `postprocess_fn` gets these draws wrong
_LIBRARIES = ["numpyro", "cbsample.kernels.cbs", "cbsample.kernels.mfld", "benchmarks.samplers"]


class Timing(NamedTuple):
    importing: float
    running: float
    ess: float
    is_right: bool


def one_run(source, name, title, seed, num_samples, num_chains):
    """Under `cbsample.MCMC` if `num_samples` is None."""
    began = time.perf_counter()
    jax, numpyro = map(importlib.import_module, ("jax", "numpyro"))
    library = numpyro.infer if name == "NUTS" else importlib.import_module("cbsample")
    kernel_class = getattr(library, name)
    lengths = {"num_warmup": 1000, "num_samples": num_samples, "num_chains": num_chains}
    driver = partial(numpyro.infer.MCMC, **lengths) if num_samples else library.MCMC
    importing = time.perf_counter() - began

    numpyro.set_host_device_count(num_chains)
    jax.config.update("jax_enable_x64", True)
    posteriors = importlib.import_module("benchmarks.posteriors")
    posterior = posteriors.load(source[0], title, source[1])
    if name == "NUTS" and title in _DEPENDENT_SUPPORTS:
        replay = partial(numpyro.infer.util.constrain_fn, posterior.model, (posterior.data,), {})
        driver = partial(driver, postprocess_fn=replay)
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        mcmc = driver(kernel_class(posterior.model), progress_bar=False)
        mcmc.run(jax.random.key(seed), posterior.data)
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    running = time.perf_counter() - began
    min_ess = importlib.import_module("benchmarks.samplers").min_ess
    ess = float(min(min_ess(draws))) if num_samples else None
    return Timing(importing, running, ess, posteriors.is_right(*posterior.errors(draws)))


class NewProcesses:
    """Makes each run once, and keeps its timing in the file `kept`, if there is one."""

    def __init__(self, source, kept):
        self.source, self.kept = source, kept
        self.timings = json.loads(kept.read_text()) if kept and kept.exists() else {}

    def __call__(self, *arguments, times_imports=False):
        if (key := repr((*arguments, times_imports))) not in self.timings:
            context = multiprocessing.get_context("spawn" if times_imports else "forkserver")
            with ProcessPoolExecutor(1, context) as process:
                self.timings[key] = process.submit(one_run, self.source, *arguments).result()
            if self.kept:
                self.kept.write_text(json.dumps(self.timings))
        return Timing(*self.timings[key])


def cold(in_new_process, name, title, seed):
    """Seconds. NUTS is told, free of charge, how many draws it needs, and is let off long runs."""
    num_samples, is_let_off = None, False
    if name == "NUTS":
        pilot = in_new_process(name, title, seed, 1000, 1)
        needed = int(1000 * TARGET_ESS / pilot.ess)
        if needed > 1000 and pilot.running > _LONG_PILOT_SECONDS:
            return pilot.running, " or more"
        num_samples, is_let_off = min(needed, _MOST_NUTS_DRAWS), needed > _MOST_NUTS_DRAWS
    found = in_new_process(name, title, seed, num_samples, 1, times_imports=True)
    remark = " or more" if is_let_off else "" if found.is_right else " (wrong)"
    return found.importing + found.running, remark


def stock(num_chains, in_new_process, *arguments):
    """Milliseconds for each effective draw."""
    found = in_new_process(*arguments, 1000, num_chains)
    return 1000 * found.running / found.ess, ""


MEASURES = {
    "cold": (cold, ["NUTS", "MFLD", "CBS", "KSDMFLD"]),
    "1-chain": (partial(stock, 1), ["NUTS", "MFLD", "CBS"]),
    "4-chains": (partial(stock, 4), ["NUTS", "MFLD", "CBS"]),
}


def print_table(measure, names, titles, seeds):
    print_header("Posterior", *names)
    ratios = []
    for title in titles:
        runs = [[measure(name, title, seed) for seed in seeds] for name in names]
        figures = [median(figure for figure, _ in each) for each in runs]
        remarks = [max(remark for _, remark in each) for each in runs]
        print_cells(title, *(f"{x:.1f}{note}" for x, note in zip(figures, remarks, strict=True)))
        ratios.append([figures[0] / figure for figure in figures])
    print_cells("speed-up", *(f"{geometric_mean(each):.2f}" for each in zip(*ratios, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="DIR")
    parser.add_argument("--measures", nargs="+", choices=list(MEASURES), default=list(MEASURES))
    parser.add_argument("--posteriors", nargs="+")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path("build/references"), metavar="DIR")
    parser.add_argument("--keep", type=Path, metavar="JSON", help="add to these results")
    options = parser.parse_args()
    titles = options.posteriors or importlib.import_module("benchmarks.posteriors").MODELS
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    in_new_process = NewProcesses((options.posteriordb, options.cache), options.keep)
    multiprocessing.set_forkserver_preload(_LIBRARIES)
    measures = [MEASURES[name] for name in options.measures]
    # Runs that are compared come together, since the machine's speed drifts.
    for seed, title, (measure, names) in product(seeds, titles, measures):
        print(title, seed, {name: measure(in_new_process, name, title, seed) for name in names})
    for measure, names in measures:
        print_table(partial(measure, in_new_process), names, titles, seeds)


if __name__ == "__main__":
    main()
