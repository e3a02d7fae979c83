"""Batches of data rows: drawing one in O(B), and passing over all of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROUNDS = 8
_ROWS_AT_ONCE = 1024  # in a pass, so that small batches do not make a long loop
_PASS_ORDER = np.random.default_rng(0).integers(2**32, size=_ROUNDS, dtype=np.uint32)


def _shuffle(round_keys: Array | np.ndarray, places: Array, size: int) -> Array:
    """Where a pseudo-random permutation of range(size) sends `places`, without building it.

    A Feistel network permutes a square that holds the range, and is repeated on values outside it.
    """
    side = math.isqrt(size - 1) + 1

    def scramble(values: Array) -> Array:
        left, right = jnp.divmod(values, side)
        for round_key in round_keys:
            mixed = (right + round_key) * np.uint32(0x9E3779B1)
            mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
            left, right = right, left + (((mixed >> 16) * side) >> 16)
            right = jnp.where(right < side, right, right - side)
        return left * side + right

    def walk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values = jnp.where(carry[1], scramble(carry[0]), carry[0])
        return values, values >= size

    start = places.astype(jnp.uint32), jnp.ones(places.shape, bool)
    return lax.while_loop(lambda carry: jnp.any(carry[1]), walk, start)[0]


@dataclass(frozen=True)
class Rows:
    size: int
    batch_size: int

    @property
    def num_batches(self) -> int:
        return -(-self.size // self.batch_size)

    def first_batch(self) -> Array:
        return jnp.asarray(np.arange(self.batch_size, dtype=np.int32))

    def draw(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """Independent batches, each a random subset without repeats: (*shape, batch_size)."""
        round_keys = jax.random.bits(key, (_ROUNDS + 1, *shape, 1), jnp.uint32)
        places = jnp.broadcast_to(self.first_batch(), (*shape, self.batch_size))
        # The rotation makes all rows equally likely, however good the permutation is.
        turn = jax.random.randint(jax.random.fold_in(key, 1), (*shape, 1), 0, self.size, jnp.uint32)
        return ((_shuffle(round_keys[1:], places, self.size) + turn) % self.size).astype(jnp.int32)

    def average[T](
        self,
        function: Callable[[Array], T],
        num_rows: Array | None = None,
        whole_batches: bool = False,
    ) -> T:
        """The mean over the rows, from a `function` that gives the mean over one batch.

        With `num_rows`, over a fixed random subset of about that many. With `whole_batches`, the
        rows that do not fill a batch are left out, and `function` need not be a mean.
        """
        whole, remainder = divmod(self.size, self.batch_size)
        # A short last batch is padded with one row, and a batch of only that row cancels it.
        padding = self.batch_size - remainder if remainder and not whole_batches else 0
        count = whole + 2 * bool(padding)
        group = min(count, max(1, _ROWS_AT_ONCE // self.batch_size))
        num_groups: Array | int = -(-count // group)
        if num_rows is not None:
            wanted = jnp.ceil(num_rows / (group * self.batch_size)).astype(jnp.int32)
            num_groups = jnp.where(wanted * group < whole, wanted, num_groups)

        def group_sums(number: Array) -> tuple[T, Array]:
            batches = number * group + jnp.arange(group)
            places = batches[:, None] * self.batch_size + jnp.arange(self.batch_size)
            places = jnp.minimum(places, self.size - 1)
            if num_rows is not None:
                places = _shuffle(_PASS_ORDER, places, self.size)
            weights = jnp.where(batches > whole, -padding / self.batch_size, 1.0) * (
                batches < count
            )
            values = jax.vmap(function)(places.astype(jnp.int32))
            sums = jax.tree.map(lambda x: jnp.tensordot(weights, x, 1, precision="highest"), values)
            return sums, weights.sum()

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(group_sums, 0))
        sums, weight = lax.fori_loop(
            0, num_groups, lambda i, total: jax.tree.map(jnp.add, total, group_sums(i)), zeros
        )
        return jax.tree.map(lambda total: total / weight, sums)
