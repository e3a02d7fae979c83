"""Runs in new processes, beside default NUTS: `python -m benchmarks.fresh --posteriordb DIR`.

`cold` is the time from `import` to ESS 2,000. `stock` is NumPyro's `MCMC` for 1,000 + 1,000 steps.
"""

import argparse
import importlib
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.tables import print_cells, print_header

TARGET_ESS = 2000
_MOST_NUTS_DRAWS = 20_000


def one_run(name, title, seed, lengths, options):
    """Seconds with the imports and without, the ESS, and whether it was right."""
    began = time.perf_counter()
    jax, infer = map(importlib.import_module, ("jax", "numpyro.infer"))
    library = infer if name == "NUTS" else importlib.import_module("cbsample")
    kernel_class, driver = getattr(library, name), (infer if lengths else library).MCMC
    importing = time.perf_counter() - began

    jax.config.update("jax_enable_x64", True)
    posteriors = importlib.import_module("benchmarks.posteriors")
    posterior = posteriors.load(options.posteriordb, title, options.cache)
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        mcmc = driver(kernel_class(posterior.model), **lengths, progress_bar=False)
        mcmc.run(jax.random.key(seed), posterior.data)
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - began
    ess = min(importlib.import_module("benchmarks.samplers").min_ess(draws))
    return importing + seconds, seconds, ess, posteriors.is_right(*posterior.errors(draws))


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(one_run, *arguments).result()


def cold(name, title, seed, options):
    """NUTS is told, free of charge, how many draws it needs. The figure is in seconds."""
    lengths = {}
    if name == "NUTS":
        lengths = {"num_warmup": 1000, "num_samples": 1000}
        ess = in_new_process(name, title, seed, lengths, options)[2]
        lengths["num_samples"] = int(min(1000 * TARGET_ESS / ess, _MOST_NUTS_DRAWS))
    seconds, _, _, is_right = in_new_process(name, title, seed, lengths, options)
    return seconds, "" if is_right else " (wrong)"


def stock(name, title, seed, options):
    """The figure is in milliseconds for each effective draw."""
    lengths = {"num_warmup": 1000, "num_samples": 1000, "num_chains": options.chains}
    _, seconds, ess, _ = in_new_process(name, title, seed, lengths, options)
    return 1000 * seconds / ess, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["cold", "stock"])
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="DIR")
    parser.add_argument("--posteriors", nargs="+")
    parser.add_argument("--kernels", nargs="+", default=["MFLD", "CBS", "KSDMFLD"])
    parser.add_argument("--chains", type=int, default=1, help="for `stock`")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--cache", type=Path, default=Path("build/references"), metavar="DIR")
    options = parser.parse_args()
    measure, names = {"cold": cold, "stock": stock}[options.measure], ["NUTS", *options.kernels]

    print_header("Posterior", *names)
    ratios = []
    for title in options.posteriors or importlib.import_module("benchmarks.posteriors").MODELS:
        runs = [[measure(n, title, seed, options) for seed in range(options.seeds)] for n in names]
        figures = [median(figure for figure, _ in each) for each in runs]
        remarks = [max(remark for _, remark in each) for each in runs]
        print_cells(title, *(f"{x:.1f}{note}" for x, note in zip(figures, remarks, strict=True)))
        ratios.append([figures[0] / figure for figure in figures])
    print_cells("speed-up", *(f"{geometric_mean(each):.2f}" for each in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
