"""The consensus paper's dynamics: `python -m benchmarks.consensus`.

It times one step beside CBXpy's, and measures how fast N particles approach the mean field.
"""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.tables import print_cells, print_header
from cbsample.dynamics import consensus
from cbsample.particles import Particles

ALPHA, BETA, SIGMA = float(np.exp(-0.1)), 1.0, 0.7
SIZES, LIMIT_SIZE, NUM_STEPS, NUM_RUNS = (32, 128, 512, 2048, 8192), 2**21, 20, 100


def evaluate(position):
    return Particles(position, jnp.sum(position**2, axis=1) / 2)


def median_seconds(step, repeats):
    step()
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    return np.median(seconds)


def print_step_times():
    from cbx.dynamics import CBS

    ours = jax.jit(lambda key, p: consensus.unadjusted_step(key, evaluate, p, ALPHA, 0.05)[0])
    print_header("N", "d", "Ours, ms", "CBXpy, ms", "Ratio")
    for size, dimension, repeats in ((1000, 20, 300), (10_000, 100, 9)):
        x = np.random.default_rng(0).normal(size=(size, dimension))
        peer = CBS(
            lambda x: np.sum(x**2, axis=-1) / 2,
            x=x[None],
            f_dim="3D",
            alpha=0.05,
            dt=0.1,
            verbosity=0,
        )
        step = partial(ours, jax.random.key(0), evaluate(jnp.asarray(x)))
        own = median_seconds(lambda step=step: jax.block_until_ready(step()), repeats)
        other = median_seconds(peer.step, repeats)
        print_cells(
            f"{size:,}", dimension, f"{1e3 * own:.2f}", f"{1e3 * other:.2f}", f"{other / own:.1f}"
        )


def potential(x):
    """Skewed, so that the mean field has no closed form."""
    return jnp.sum(x**2 / 2 + jnp.logaddexp(0, 3 * x), axis=1)


def consensus_of(x):
    return consensus.weighted_consensus(x, consensus.weights(potential(x), BETA))


def move(method, key, x, about):
    if method == "CBS":
        return consensus.consensus_move(x, about, ALPHA, 1 + BETA, jax.random.normal(key, x.shape))
    return consensus.cbo_move(key, x, about.mean, ALPHA, SIGMA, method == "isotropic CBO")


def start(key, size):
    return 1 + jax.random.normal(key, (size, 2))


@partial(jax.jit, static_argnums=0)
def mean_field(method, key):
    """The consensus at each step, from so many particles that its own error does not show."""

    def step(x, key):
        about = consensus_of(x)
        return move(method, key, x, about), about

    start_key, *keys = jax.random.split(key, NUM_STEPS + 1)
    return lax.scan(step, start(start_key, LIMIT_SIZE), jnp.stack(keys))[1]


@partial(jax.jit, static_argnums=(0, 1))
def squared_distance(method, size, limit, key):
    """Between interacting particles and mean-field ones with the same starts and noise."""

    def step(pair, given):
        key, about = given
        x, y = pair
        return (move(method, key, x, consensus_of(x)), move(method, key, y, about)), None

    start_key, *keys = jax.random.split(key, NUM_STEPS + 1)
    x, y = lax.scan(step, (start(start_key, size),) * 2, (jnp.stack(keys), limit))[0]
    return jnp.mean(jnp.sum((x - y) ** 2, axis=1))


def print_convergence():
    print_header("Dynamics", *(f"N = {size:,}" for size in SIZES), "Slope")
    for method in ("CBS", "anisotropic CBO", "isotropic CBO"):
        limit, keys = (
            mean_field(method, jax.random.key(0)),
            jax.random.split(jax.random.key(1), NUM_RUNS),
        )
        distances = [
            np.mean([squared_distance(method, size, limit, key) for key in keys]) ** 0.5
            for size in SIZES
        ]
        slope = np.polyfit(np.log(SIZES), np.log(distances), 1)[0]
        print_cells(method, *(f"{x:.4f}" for x in distances), f"{slope:.2f}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_step_times()
    print_convergence()
