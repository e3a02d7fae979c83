"""The kernel Stein discrepancy (KSD) of points, given the target's score at each."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics.metric import matmul
from cbsample.functionals.pairs import pair_mean, squared_distances
from cbsample.targets.blocks import fingerprint

Scored = tuple[Array, Array]  # points and scores, each (N, d)


def _slope(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of a function that acts on each element."""
    return lambda u: jax.jvp(function, (u,), (jnp.ones_like(u),))[1]


@dataclass(frozen=True)
class RadialKernel:
    """k(x, y) = tilt(‖x‖²/d) profile(‖x − y‖²/d) tilt(‖y‖²/d), in d dimensions.

    Both functions act on each element of an array, and `tilt` is positive. The Stein kernel of
    this form needs only matrix products, so it is much faster than a plain function k(x, y).
    """

    profile: Callable[[Array], Array]
    tilt: Callable[[Array], Array] = jnp.ones_like

    def __call__(self, x: Array, y: Array) -> Array:
        tilts = self.tilt(jnp.mean(x**2)) * self.tilt(jnp.mean(y**2))
        return tilts * self.profile(jnp.mean((x - y) ** 2))

    def stein_block(self, left: Scored, right: Scored) -> Array:
        dimension = left[0].shape[1]

        def tilted(points: Array, scores: Array) -> tuple[Array, Array, Array]:
            radius = jnp.mean(points**2, axis=1)
            log_slope = _slope(lambda u: jnp.log(self.tilt(u)))(radius)
            return points, scores + 2 / dimension * log_slope[:, None] * points, self.tilt(radius)

        (x, s, a), (y, t, b) = tilted(*left), tilted(*right)
        centre = jax.lax.stop_gradient(y.mean(axis=0))  # or float32 loses the differences
        x, y = x - centre, y - centre
        u = squared_distances(x, y) / dimension
        # (s − t)·(x − y)
        work = jnp.sum(s * x, axis=1)[:, None] + jnp.sum(t * y, axis=1)
        work -= matmul(jnp.hstack([s, x]), jnp.hstack([y, t]).T)
        slope = _slope(self.profile)
        block = matmul(s, t.T) * self.profile(u) - 2 * slope(u) * (work / dimension + 1)
        return a[:, None] * b * (block - 4 / dimension * u * _slope(slope)(u))


Kernel = Callable[[Array, Array], Array]


def _inverse_root(u: Array) -> Array:
    return jax.lax.rsqrt(1 + u)


def _gaussian(u: Array, width: float = 1.0) -> Array:
    return jnp.exp(-u / (2 * width**2))


_KERNELS = {
    "imq": RadialKernel(_inverse_root),
    "gaussian": RadialKernel(_gaussian),
    "light_tailed": RadialKernel(_gaussian, partial(_gaussian, width=2.0)),
}


def get_kernel(kernel: str | Kernel) -> Kernel:
    if callable(kernel):
        return kernel
    if not isinstance(kernel, str) or kernel not in _KERNELS:
        raise ValueError(
            f"`stein_kernel` must be one of {list(_KERNELS)}, a `RadialKernel`, or a function "
            f"k(x, y) of two vectors, but it is {kernel!r}."
        )
    return _KERNELS[kernel]


@dataclass(frozen=True)
class PinnedKernel:
    """A kernel as a key for compiled code, which changes if a global that it reads has changed."""

    function: Kernel = field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, kernel: Kernel, dimension: int) -> PinnedKernel:
        point = jax.ShapeDtypeStruct((dimension,), jnp.result_type(float))
        return cls(kernel, (isinstance(kernel, RadialKernel), fingerprint(kernel, point, point)))


def _stein_pair(kernel: Kernel, left: Scored, right: Scored) -> Array:
    (x, s), (y, t) = left, right
    if jnp.shape(kernel(x, y)) != ():
        raise ValueError("`stein_kernel` must map two vectors to one number. Sum over coordinates.")
    in_x, in_y = jax.grad(kernel, (0, 1))(x, y)
    mixed = jnp.trace(jax.jacfwd(jax.grad(kernel), 1)(x, y))
    return jnp.sum(s * t * kernel(x, y) + s * in_y + t * in_x) + mixed


def stein_block(kernel: Kernel, left: Scored, right: Scored) -> Array:
    """The Stein kernel W(x, y) of Suzuki, Wu and Nitanda's example 3, for each x and each y."""
    if isinstance(kernel, RadialKernel):
        return kernel.stein_block(left, right)
    return jax.vmap(jax.vmap(partial(_stein_pair, kernel), (None, 0)), (0, None))(left, right)


def squared_ksd(kernel: Kernel, points: Array, scores: Array) -> Array:
    values_per_pair = 1 if isinstance(kernel, RadialKernel) else points.shape[1] ** 2
    return pair_mean(partial(stein_block, kernel), (points, scores), values_per_pair)
