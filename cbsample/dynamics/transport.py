"""A smooth map that straightens a curved posterior, or opens the neck of a funnel.

It is autoregressive. After a linear map, each coordinate is shifted by a quadratic in the earlier
ones, scaled by their exponential, shifted again, and given its own skew and tails.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbsample.dynamics.metric import matmul

_LARGEST_LOG_SCALE = 15.0
_REACH = 8.0  # of a leader, since squares of squares would explode


class Transport(NamedTuple):
    """Rows are coordinates. Only the first few, the *leaders*, act on later ones nonlinearly."""

    centre: Any
    mixer: Any
    unmixer: Any  # its inverse
    bend: Any  # on products of two leaders
    log_scale: Any  # on the leaders and their squares
    offset: Any  # on the same
    shape: Any  # (d, 4): a log scale and an offset, then the skew and tails of sinh-arcsinh

    @property
    def num_leaders(self) -> int:
        return self.log_scale.shape[1] // 2

    def _terms(self, mixed: Array, rows: Array | slice) -> tuple[Array, Array, Array]:
        leaders = jnp.clip(mixed[:, : self.num_leaders], -_REACH, _REACH)
        first, second = np.tril_indices(self.num_leaders)
        powers = jnp.hstack([leaders, leaders**2 / 4])
        log_scale = matmul(powers, self.log_scale[rows].T) + self.shape[rows, 0]
        return (
            matmul(leaders[:, first] * leaders[:, second], self.bend[rows].T),
            jnp.clip(log_scale, -_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE),
            matmul(powers, self.offset[rows].T) + self.shape[rows, 1],
        )

    def whiten(self, position: Array) -> tuple[Array, Array]:
        """Also gives the log of the volume that a unit of white space covers, less a constant."""
        mixed = matmul(position - self.centre, self.mixer.T)
        bend, log_scale, offset = self._terms(mixed, slice(None))
        plain = (mixed - bend) * jnp.exp(-log_scale) - offset
        white = jnp.sinh(jnp.exp(self.shape[:, 3]) * jnp.arcsinh(plain) + self.shape[:, 2])
        return white, _log_volume(log_scale, plain, white)

    def colour(self, white: Array) -> tuple[Array, Array]:
        """The inverse of `whiten`, with the same log volume."""
        plain = jnp.sinh((jnp.arcsinh(white) - self.shape[:, 2]) * jnp.exp(-self.shape[:, 3]))

        def place(mixed: Array, row: Array) -> tuple[Array, None]:
            bend, log_scale, offset = self._terms(mixed, row)
            return mixed.at[:, row].set((plain[:, row] + offset) * jnp.exp(log_scale) + bend), None

        leaders = jnp.zeros_like(white[:, : self.num_leaders])
        leaders = lax.scan(place, leaders, jnp.arange(self.num_leaders))[0]
        bend, log_scale, offset = self._terms(leaders, slice(None))
        mixed = (plain + offset) * jnp.exp(log_scale) + bend
        return self.centre + matmul(mixed, self.unmixer.T), _log_volume(log_scale, plain, white)


def _log_volume(log_scale: Array, plain: Array, white: Array) -> Array:
    return jnp.sum(log_scale + (jnp.log1p(plain**2) - jnp.log1p(white**2)) / 2, axis=1)
