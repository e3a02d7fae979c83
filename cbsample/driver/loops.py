"""The compiled loops. Their lengths are arguments, so a run of any length reuses them.

Each step's key depends on its iteration alone, so draws do not depend on how a run is chunked.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.kernels import ensemble as life
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.kernels.state import chain_fields
from cbsample.methods.base import Method
from cbsample.targets.target import Target

MAX_CHUNK = 4096  # steps
_BLOCK_DRAWS, _BLOCK_VALUES = 256, 2**21


@jax.jit
def warm_up(
    key: Array,
    method: Method,
    target: Target,
    ensemble: Ensemble,
    num_steps: int,
    pause: int,
    budget: int,
) -> tuple[Ensemble, Array, Array]:
    """Take up to `num_steps`, not past the iteration `pause` or `budget` evaluations in all.

    Also gives the objective after each step, padded, and says whether warm-up is over.
    """
    first = ensemble.iteration
    last = jnp.minimum(first + num_steps, pause)

    def unfinished(ensemble: Ensemble) -> Array:
        room = (budget - ensemble.num_evaluations) // len(ensemble.particles.position)
        affordable = method.max_cost(ensemble.warmup, tuning=True) <= room
        return ensemble.is_warming_up & affordable & (ensemble.trouble < Trouble.DIVERGED)

    def step(carry: tuple[Ensemble, Array]) -> tuple[Ensemble, Array]:
        iteration = carry[0].iteration
        ensemble = life.warm_up(jax.random.fold_in(key, iteration), method, target, carry[0])
        return ensemble, carry[1].at[iteration - first].set(ensemble.objective)

    ensemble, objectives = lax.while_loop(
        lambda carry: unfinished(carry[0]) & (carry[0].iteration < last),
        step,
        (ensemble, jnp.zeros(MAX_CHUNK)),
    )
    return ensemble, objectives, ~unfinished(ensemble)


def report(target: Target, ensemble: Ensemble, num_chains: int) -> dict[str, Any]:
    """One draw of every field that can be collected."""
    sites = target.constrain(ensemble.particles.take(slice(num_chains)))
    return {"z": sites, **chain_fields(ensemble, num_chains)}


@partial(jax.jit, static_argnames="num_chains")
def draw(
    key: Array,
    method: Method,
    target: Target,
    ensemble: Ensemble,
    num_draws: int,
    thinning: int,
    num_chains: int,
) -> tuple[Ensemble, dict[str, Any], Array]:
    """Take up to `num_draws`, as many as fit a block: the ensemble, the block, and the count."""

    def step(_: Array, ensemble: Ensemble) -> Ensemble:
        step_key = jax.random.fold_in(key, ensemble.iteration)
        return life.advance(step_key, method, target, ensemble, num_chains)

    def take_draw(index: Array, carry: tuple) -> tuple:
        ensemble = lax.fori_loop(0, thinning, step, carry[0])
        new = report(target, ensemble, num_chains)
        return ensemble, jax.tree.map(lambda b, x: b.at[index].set(x), carry[1], new)

    shapes = jax.eval_shape(lambda: report(target, ensemble, num_chains))
    capacity = _BLOCK_VALUES // sum(leaf.size for leaf in jax.tree.leaves(shapes))
    capacity = max(1, min(capacity, _BLOCK_DRAWS))
    block = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), shapes)
    count = jnp.minimum(num_draws, capacity)
    ensemble, block = lax.fori_loop(0, count, take_draw, (ensemble, block))
    return ensemble, block, count


check_data = jax.jit(life.check_data, static_argnames="count")
potential = jax.jit(lambda target, position: target.evaluate(position).potential)
constrain = jax.jit(lambda target, particles: target.constrain(particles))


@jax.jit
def log_mass(method: Method, ensemble: Ensemble) -> Array:
    """The posterior mass around an ensemble, up to a constant, were it Gaussian there."""
    return method.log_volume(ensemble.warmup) - jnp.median(ensemble.particles.potential)


@jax.jit
def draw_cost(method: Method, ensemble: Ensemble) -> Array:
    return method.draw_cost(ensemble.warmup)


@jax.jit
def max_cost(method: Method, ensemble: Ensemble) -> Array:
    return method.max_cost(ensemble.warmup, tuning=False)
