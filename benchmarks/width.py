"""Every feature through every interface, as inputs grow: `python -m benchmarks.width`.

Each cell is a new process. It gives the seconds of the first call and of a second, and peak GB.
"""

import argparse
import itertools
import resource
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from loky import get_reusable_executor

import cbsample
from benchmarks.overheads import logistic, logistic_data
from benchmarks.samplers import timed
from benchmarks.tables import print_cells, print_header
from cbsample import CBS, KSDMFLD, MFLD, functionals

KEY = jax.random.key(0)


class Size(NamedTuple):
    dimension: int
    particles: int  # times the kernel's default
    draws: int  # effective ones
    rows: int


LARGE = Size(20, 1, 2000, 2000)
SIZES = {
    "small": Size(3, 1, 2000, 100),
    "large": LARGE,
    **{f"{name} × 10": LARGE._replace(**{name: 10 * n}) for name, n in LARGE._asdict().items()},
}


def particles(size, default):
    return {"num_particles": size.particles * default} if size.particles > 1 else {}


def data(size):
    return logistic_data(size.rows, size.dimension)


def driver(kernel_class, default, size, **options):
    kernel = kernel_class(logistic, **particles(size, default))
    mcmc = cbsample.MCMC(kernel, target_ess=size.draws, **{"progress_bar": False} | options)
    return partial(mcmc.run, KEY, *data(size))


def stock(kernel_class, default, size, progress_bar=False):
    def run():
        kernel = kernel_class(logistic, **particles(size, default))
        lengths = {"num_warmup": 500, "num_samples": size.draws}
        mcmc = numpyro.infer.MCMC(kernel, **lengths, progress_bar=progress_bar)
        mcmc.run(KEY, *data(size))
        return mcmc.get_samples()

    return run


def potential(size, xp=jnp):
    x, y = data(size)

    def value(slopes):
        logits = slopes @ x.T
        return xp.sum(xp.logaddexp(0, logits) - y * logits, -1) + xp.sum(slopes**2, -1) / 2

    return value


def run_kernel(kernel, size, *args, **kwargs):
    mcmc = cbsample.MCMC(kernel, target_ess=size.draws, progress_bar=False)
    return partial(mcmc.run, KEY, *args, **kwargs)


def from_potential(size):
    kernel = MFLD(potential_fn=potential(size), **particles(size, 32))
    return run_kernel(kernel, size, init_params=np.zeros(size.dimension))


def black_box(size):
    box = cbsample.blackbox(potential(size, np), vectorized=True)
    kernel = CBS(potential_fn=box, **particles(size, 80))
    return run_kernel(kernel, size, init_params=np.zeros(size.dimension))


def minibatches(size):
    def model(x, y):
        slopes = numpyro.sample("slopes", dist.Normal().expand([x.shape[1]]))
        with numpyro.plate("rows", len(y), subsample_size=min(len(y), 500)) as rows:
            numpyro.sample("y", dist.Bernoulli(logits=x[rows] @ slopes), obs=y[rows])

    kernel = MFLD(model, **particles(size, 32))
    return run_kernel(kernel, size, *data(size._replace(rows=50 * size.rows)))


def functional(make, size):
    """A fixed number of steps, since the number that it takes to settle depends on the problem."""
    kernel = MFLD(functional=make(size), **particles(size, 256))
    return partial(cbsample.MCMC(kernel, num_warmup=300, progress_bar=False).run, KEY)


def stein_functional(size):
    return functionals.KSD(potential(size), init=lambda k: jax.random.normal(k, size[:1]))


def with_checkpoint(size):
    folder, numbers = Path(tempfile.mkdtemp()), itertools.count()
    return lambda: driver(MFLD, 32, size, checkpoint=folder / f"{next(numbers)}.ckpt")()


def minimize(size):
    start, options = np.zeros(size.dimension), particles(size, 32)
    return partial(cbsample.minimize, potential(size), start, key=KEY, **options)


def afterwards(function, size):
    run = driver(MFLD, 32, size)
    run()
    return partial(function, run.func.__self__, *run.args[1:])


FUNCTIONALS = {
    "Network": lambda size: functionals.Network(*data(size)),
    "MMD": lambda size: functionals.MMD(data(size)[0]),
    "KSD": stein_functional,
}
FEATURES = {
    "MFLD": partial(driver, MFLD, 32),
    "CBS": partial(driver, CBS, 160),
    "KSDMFLD": partial(driver, KSDMFLD, 128),
    "bar": partial(driver, MFLD, 32, progress_bar=True),
    "stock-NUTS": lambda size: stock(numpyro.infer.NUTS, None, size._replace(particles=1)),
    "stock-MFLD": partial(stock, MFLD, 32),
    "stock-CBS": partial(stock, CBS, 160),
    "stock-bar": partial(stock, MFLD, 32, progress_bar=True),
    "potential_fn": from_potential,
    "blackbox": black_box,
    "minibatches": minibatches,
    **{name: partial(functional, make) for name, make in FUNCTIONALS.items()},
    "checkpoint": with_checkpoint,
    "minimize": minimize,
    "ksd": partial(afterwards, lambda m, *data: cbsample.ksd(logistic, m.get_samples(), *data)),
    "to_arviz": partial(afterwards, lambda mcmc, *_: cbsample.to_arviz(mcmc)),
    "diagnose": partial(afterwards, lambda mcmc, *_: cbsample.diagnose(mcmc)),
}


NOT_APPLICABLE = {
    ("stock-NUTS", "particles × 10"),
    *((feature, "draws × 10") for feature in (*FUNCTIONALS, "KSDMFLD", "minimize")),
}


def measure(feature, size):
    with warnings.catch_warnings(record=True) as caught:
        call = FEATURES[feature](SIZES[size])
        first, second = (timed(call)[1] for _ in range(2))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    warned = any(each.category is cbsample.ConvergenceWarning for each in caught)
    is_cut_short = feature in FUNCTIONALS
    return f"{first:.1f}, {second:.2f}, {peak:.1f}" + " (warned)" * (warned and not is_cut_short)


def cell(feature, size, patience):
    if (feature, size) in NOT_APPLICABLE:
        return "-"
    worker = get_reusable_executor(1, reuse=False, kill_workers=True)
    try:
        return worker.submit(measure, feature, size).result(patience)
    except TimeoutError:
        return f"over {patience:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", choices=list(FEATURES), default=list(FEATURES))
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--patience", type=float, default=120, help="seconds for a cell")
    options = parser.parse_args()
    print_header("Feature", *options.sizes)
    for feature in options.features:
        print_cells(feature, *(cell(feature, size, options.patience) for size in options.sizes))
    get_reusable_executor(1).shutdown(kill_workers=True)


if __name__ == "__main__":
    main()
