"""`minimize` beside CBXpy and CMA-ES: `python -m benchmarks.optimization`.

The protocol is that of Carrillo, Hoffmann, Stuart and Vaes: start from 3·N(0, I), and succeed
within 0.25 of the minimiser in the max norm.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import cbsample
from benchmarks.tables import print_cells, print_header

SCALE, BUDGET = 3.0, 100_000


def ackley(xp, x):
    ripples = xp.exp(xp.cos(2 * np.pi * x).mean(-1))
    return 20 + np.e - 20 * xp.exp(-0.2 * xp.sqrt((x**2).mean(-1))) - ripples


def rastrigin(xp, x):
    return (x**2 + 10 - 10 * xp.cos(2 * np.pi * x)).sum(-1)


def rotated_rastrigin(xp, x):
    return rastrigin(xp, x @ stats.ortho_group.rvs(x.shape[-1], random_state=0))


def levy(xp, x):
    w = 1 + x / 4
    head, last = w[..., :-1], w[..., -1]
    middle = ((head - 1) ** 2 * (1 + 10 * xp.sin(np.pi * head + 1) ** 2)).sum(-1)
    ends = xp.sin(np.pi * w[..., 0]) ** 2 + (last - 1) ** 2 * (1 + xp.sin(2 * np.pi * last) ** 2)
    return middle + ends


def rosenbrock(xp, x):
    return (100 * (x[..., 1:] + 1 - (x[..., :-1] + 1) ** 2) ** 2 + x[..., :-1] ** 2).sum(-1)


def ellipsoid(xp, x):
    rotated = x @ stats.ortho_group.rvs(x.shape[-1], random_state=0)
    return (np.geomspace(1, 1e6, x.shape[-1]) * rotated**2).sum(-1)


def ours(**options):
    def run(function, dimension, shift, seed):
        result = cbsample.minimize(
            lambda x: function(jnp, x - shift),
            np.zeros(dimension),
            key=jax.random.key(seed),
            scale=SCALE,
            **options,
        )
        return result.x, result.nfev

    return run


def run_cbx(function, dimension, shift, seed):
    """Anisotropic CBO with 200 particles."""
    from cbx.dynamics import CBO
    from cbx.scheduler import multiply

    np.random.seed(seed)
    dynamics = CBO(
        lambda x: function(np, x - shift),
        x=SCALE * np.random.randn(1, 200, dimension),
        f_dim="3D",
        noise="anisotropic",
        dt=0.01,
        sigma=10.0,
        alpha=30.0,
        max_it=BUDGET // 200 - 1,
        verbosity=0,
        seed=seed,
    )
    dynamics.optimize(sched=multiply(factor=1.05, maximum=1e8))
    return dynamics.best_particle[0], int(dynamics.num_f_eval[0])


def run_cma(function, dimension, shift, seed):
    """IPOP restarts, which double the population, until the budget ends."""
    import cma

    best = [np.inf, None]  # of all the restarts

    def evaluate(rows):
        values = function(np, np.array(rows) - shift)
        if values.min() < best[0]:
            best[:] = values.min(), rows[values.argmin()].copy()
        return values.tolist()

    options = {"seed": seed + 1, "maxfevals": BUDGET, "verbose": -9}
    with warnings.catch_warnings(action="ignore"):
        start = np.zeros(dimension)
        _, strategy = cma.fmin2(
            None, start, SCALE, options, restarts=20, parallel_objective=evaluate
        )
    return best[1], strategy.countevals


OPTIMISERS = {
    "default": ours(),
    "cbo": ours(method="cbo"),
    "cbo-isotropic": ours(method="cbo", noise="isotropic"),
    "plain-cbs": ours(alpha=0),
    "CBXpy": run_cbx,
    "CMA-ES": run_cma,
}
PROTOCOL = [(f, d, shift) for f in (ackley, rastrigin) for d in (2, 10) for shift in (0, 1, 2)]
OTHERS = [(f, 10, 2) for f in (rotated_rastrigin, levy, rosenbrock, ellipsoid)]
CELLS = {"protocol": PROTOCOL, "others": OTHERS, "hardest": [PROTOCOL[5], PROTOCOL[-1], *OTHERS]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimisers", nargs="+", choices=OPTIMISERS, default=list(OPTIMISERS))
    parser.add_argument("--cells", choices=CELLS, default="protocol")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--float32", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", not options.float32)

    print_header("Function", "d", "Shift", *options.optimisers)
    seeds = range(options.first_seed, options.first_seed + options.runs)
    for function, dimension, shift in CELLS[options.cells]:
        cells = []
        for name in options.optimisers:
            runs = [OPTIMISERS[name](function, dimension, float(shift), seed) for seed in seeds]
            share = np.mean([np.abs(x - shift).max() < 0.25 for x, _ in runs])
            cells.append(f"{share:.0%}, {np.median([calls for _, calls in runs]):,.0f}")
        print_cells(function.__name__, dimension, shift, *cells)


if __name__ == "__main__":
    main()
