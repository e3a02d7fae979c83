"""The scalar quantities in a pytree of draws, and their names."""

import math
from functools import cached_property
from typing import Any

import jax
import numpy as np

from cbsample.particles import PyTree


def by_site(values: PyTree) -> dict[str, Any]:
    """The leaves under their paths. A `potential_fn`'s bare array is called z."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "z": leaf
        for path, leaf in jax.tree.leaves_with_path(values)
    }


class Quantities:
    """Draws of shape (chain, draw, ...) as `columns` of shape (quantity, chain, draw)."""

    def __init__(self, draws: PyTree) -> None:
        self._sites = {name: np.asarray(leaf) for name, leaf in by_site(draws).items()}
        self.shapes = {name: leaf.shape[2:] for name, leaf in self._sites.items()}
        self._ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])

    @cached_property
    def columns(self) -> np.ndarray:
        """A copy of all the draws, which naming a quantity does not need."""
        flat = [x.reshape(*x.shape[:2], math.prod(x.shape[2:])) for x in self._sites.values()]
        return np.concatenate(flat, axis=2).transpose(2, 0, 1)

    def name(self, column: Any) -> tuple[str, str]:
        """The site of a column, and its element in quotes."""
        number = int(np.searchsorted(self._ends, column, side="right"))
        site, shape = list(self.shapes.items())[number]
        offset = column - self._ends[number] + math.prod(shape)
        index = ", ".join(map(str, np.unravel_index(offset, shape)))
        return site, f"'{site}[{index}]'" if index else f"'{site}'"

    def per_site(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """One value for each column, in the sites' shapes."""
        parts = zip(self.shapes.items(), np.split(values, self._ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}
