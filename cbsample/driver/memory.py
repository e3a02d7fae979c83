"""Whether the draws will fit the host's memory."""

import jax
import jax.numpy as jnp
import psutil

from cbsample.driver.run import Collected
from cbsample.particles import Particles, PyTree
from cbsample.targets.target import Target

_COPIES = 3  # the blocks, their join, and the columns that are checked


@jax.jit  # `eval_shape` would add an entry to a cache at each call of a plain function
def _one_draw(target: Target) -> PyTree:
    position = jnp.zeros((1, target.layout.size))
    plain = Particles(position, position[:, 0])
    return target.constrain(target.evaluate(position) if target.carries_sites else plain)


def refuse_if_too_many(num_draws: int, option: str, target: Target, collected: Collected) -> None:
    kept = collected._replace(fields=("z",)).of({"z": jax.eval_shape(_one_draw, target)})
    size = num_draws * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept))
    if _COPIES * size > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"{num_draws:,} draws take {size / 1e9:,.1f} GB, and {_COPIES} times that while they "
            f"are checked, but this machine has {memory / 1e9:,.1f} GB. Lower `{option}`, or drop "
            'large sites with `extra_fields=("~z.name",)`.'
        )
