"""Density estimation by maximum mean discrepancy (Suzuki, Wu and Nitanda, example 2)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from scipy.spatial.distance import pdist

from cbsample.functionals.base import Functional, Regularizer, check_rows
from cbsample.functionals.pairs import pair_mean, squared_distances

_TYPICAL_ROWS = 512


class MMD(Functional):
    """Fits the mixture ∫N(x, σ²) dμ(x) to data, under the kernel exp(−‖z − z'‖²/2ℓ²).

    The loss is MMD², without the term of the data alone, which is constant.

    :param data: the observations, of shape (rows,) or (rows, d). A particle has a row's shape.
    :param component_sd: σ, a number or one for each coordinate. Zero is the Dirac form, in which
        the particles themselves match the data. The default is half of Scott's rule,
        sd × rows^(−1/(d + 4)).
    :param bandwidth: ℓ, likewise. The default is √d times Scott's rule.
    :param regularizer: r, or λ₁ in r(x) = λ₁‖x‖². The default is weak, and centred on the data.
    """

    def __init__(
        self,
        data: Any,
        *,
        component_sd: Any = None,
        bandwidth: Any = None,
        regularizer: Regularizer | None = None,
    ) -> None:
        data = np.asarray(data)
        num_rows = check_rows("`data`", data)
        data = data.astype(float)
        rows = data.reshape(num_rows, -1)
        dimension = rows.shape[1]
        self._centre, self.scale = rows.mean(axis=0), rows.std(axis=0)
        if not np.all(self.scale > 0):
            raise ValueError(
                f"Column {np.argmin(self.scale)} of `data` is constant, so it has no density. "
                "Drop it."
            )
        scott = self.scale * num_rows ** (-1 / (dimension + 4))
        self.component_sd = _lengths("component_sd", component_sd, scott / 2, allow_zero=True)
        self.bandwidth = _lengths("bandwidth", bandwidth, scott * dimension**0.5, allow_zero=False)

        # The loss is about as large as the kernel's mean on the data, and the entropy must be less.
        typical = rows[:: -(-num_rows // _TYPICAL_ROWS)] / self.bandwidth
        overlap = np.mean(np.exp(-pdist(typical, "sqeuclidean") / 2))
        self.temperature = 1e-3 * max(float(overlap), 1 / num_rows)
        super().__init__(
            self._loss,
            data=data,
            regularizer=self._stay_near_data if regularizer is None else regularizer,
            init=self._draw_row,
        )

    def log_density(self, particles: Any, points: Any) -> Array:
        """The fitted mixture's, at each row of `points`."""
        if not np.all(self.component_sd > 0):
            raise ValueError("The Dirac form has no density. Fit with a positive `component_sd`.")
        x, z = (self._centred(rows) / self.component_sd for rows in (particles, points))
        constant = np.sum(np.log(2 * np.pi * self.component_sd**2)) / 2 + np.log(len(x))
        return logsumexp(-squared_distances(z, x) / 2, axis=1) - constant

    def density(self, particles: Any, points: Any) -> Array:
        return jnp.exp(self.log_density(particles, points))

    def _centred(self, rows: Any) -> Array:
        rows = jnp.asarray(rows, float)
        if rows.shape[1:] != self.data.shape[1:] or not rows.ndim:
            raise ValueError(
                f"Got an array of shape {rows.shape}. Give it rows of shape "
                f"{self.data.shape[1:]}, like the data."
            )
        return rows.reshape(len(rows), -1) - self._centre

    def _smoothed_kernel(self, times: int, left: Array, right: Array) -> Array:
        """The kernel, after `times` convolutions with a component."""
        width = np.sqrt(self.bandwidth**2 + times * self.component_sd**2)
        distances = squared_distances(left / width, right / width)
        return np.prod(self.bandwidth / width) * jnp.exp(-distances / 2)

    def _loss(self, particles: Array, batch: Array) -> Array:
        x, z = self._centred(particles), self._centred(batch)
        within = pair_mean(partial(self._smoothed_kernel, 2), x)
        return within - 2 * jnp.mean(self._smoothed_kernel(1, x, z))

    def _stay_near_data(self, particle: Array) -> Array:
        return self.temperature / 2 * jnp.sum(((particle.ravel() - self._centre) / self.scale) ** 2)

    def _draw_row(self, key: Array) -> Array:
        row_key, key = jax.random.split(key)
        row = jax.random.choice(row_key, jnp.asarray(self.data))
        # Particles that start on one row would never part at temperature zero.
        return row + (self.bandwidth / 100).reshape(row.shape) * jax.random.normal(key, row.shape)


def _lengths(name: str, given: Any, default: np.ndarray, allow_zero: bool) -> np.ndarray:
    lengths = default if given is None else np.asarray(given, float)
    large_enough = lengths >= 0 if allow_zero else lengths > 0
    if lengths.shape not in ((), default.shape) or not np.all(large_enough & np.isfinite(lengths)):
        raise ValueError(
            f"`{name}` must be a {'non-negative' if allow_zero else 'positive'} number, or "
            f"{default.size} of them, but it is {given!r}."
        )
    return np.broadcast_to(lengths, default.shape)
