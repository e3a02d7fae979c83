"""The compiled loops. Their lengths are arguments, so a run of any length reuses them.

Each step's key depends on its iteration alone, so draws do not depend on how a run is chunked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbsample.compiling import compiled
from cbsample.diagnostics import history
from cbsample.dynamics.metric import Metric
from cbsample.kernels import ensemble as life
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.kernels.state import chain_fields
from cbsample.methods.base import Method
from cbsample.particles import when
from cbsample.targets.target import Target

MAX_CHUNK = 4096  # steps
_BLOCK_DRAWS, _BLOCK_VALUES = 256, 2**21
_BLOCK_SNAPSHOTS = 32


class Tuned(NamedTuple):
    ensemble: Ensemble
    objectives: Array  # after each step, padded
    snapshots: history.Snapshots  # padded
    num_snapshots: Array
    is_over: Array


def _empty_block(one: Callable[[], Any], most: int, fewest: int) -> tuple[Any, int]:
    """Room for several results of `one`, and their number."""
    shapes = jax.eval_shape(one)
    capacity = _BLOCK_VALUES // sum(leaf.size for leaf in jax.tree.leaves(shapes))
    capacity = max(fewest, min(capacity, most))
    return jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), shapes), capacity


def _write(block: Any, index: Array, new: Any) -> Any:
    return jax.tree.map(lambda rows, row: rows.at[index].set(row), block, new)


@compiled
def warm_up(
    key: Array,
    method: Method,
    target: Target,
    ensemble: Ensemble,
    num_steps: int,
    pause: int,
    budget: int,
) -> Tuned:
    """Take up to `num_steps`, not past the iteration `pause` or `budget` evaluations in all."""
    first = ensemble.iteration
    last = jnp.minimum(first + num_steps, pause)

    def unfinished(ensemble: Ensemble) -> Array:
        room = (budget - ensemble.num_evaluations) // len(ensemble.particles.position)
        affordable = method.max_cost(ensemble.warmup, tuning=True) <= room
        return ensemble.is_warming_up & affordable & (ensemble.trouble < Trouble.DIVERGED)

    def keep_snapshot(is_due: Array, tuned: Tuned) -> Tuned:
        def write(block: history.Snapshots) -> history.Snapshots:
            return _write(block, tuned.num_snapshots, history.snapshot(method, tuned.ensemble))

        snapshots = when(is_due, write, tuned.snapshots)
        return tuned._replace(snapshots=snapshots, num_snapshots=tuned.num_snapshots + is_due)

    def step(tuned: Tuned) -> Tuned:
        iteration = tuned.ensemble.iteration
        new = life.warm_up(jax.random.fold_in(key, iteration), method, target, tuned.ensemble)
        objectives = tuned.objectives.at[iteration - first].set(new.objective)
        tuned = keep_snapshot(history.is_due(iteration), tuned)
        return tuned._replace(ensemble=new, objectives=objectives, is_over=~unfinished(new))

    def goes_on(tuned: Tuned) -> Array:
        has_room = tuned.num_snapshots < capacity - 1
        return ~tuned.is_over & (tuned.ensemble.iteration < last) & has_room

    block, capacity = _empty_block(lambda: history.snapshot(method, ensemble), _BLOCK_SNAPSHOTS, 2)
    start = Tuned(ensemble, jnp.zeros(MAX_CHUNK), block, jnp.int32(0), ~unfinished(ensemble))
    tuned = lax.while_loop(goes_on, step, start)
    return keep_snapshot(tuned.is_over & ~start.is_over, tuned)


def report(target: Target, ensemble: Ensemble, num_chains: int) -> dict[str, Any]:
    """One draw of every field that can be collected."""
    sites = target.constrain(ensemble.particles.take(slice(num_chains)))
    return {"z": sites, **chain_fields(ensemble, num_chains)}


@partial(compiled, static_argnames="num_chains")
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
        return ensemble, _write(carry[1], index, new)

    block, capacity = _empty_block(lambda: report(target, ensemble, num_chains), _BLOCK_DRAWS, 1)
    count = jnp.minimum(num_draws, capacity)
    ensemble, block = lax.fori_loop(0, count, take_draw, (ensemble, block))
    return ensemble, block, count


check_data = jax.jit(life.check_data, static_argnames="count")
potential = jax.jit(lambda target, position: target.evaluate(position).potential)


@jax.jit
def dense_factor(metric: Metric) -> Array:
    return metric.colour(jnp.eye(metric.variances().size)).T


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
