"""Kernel Stein discrepancy as the paper's functional (Suzuki, Wu and Nitanda, example 3)."""

from collections.abc import Callable

import jax
from jax import Array

from cbsample.functionals.base import Functional, Regularizer
from cbsample.functionals.stein import Kernel, get_kernel, squared_ksd
from cbsample.particles import PyTree
from cbsample.targets.target import Layout


class KSD(Functional):
    """KSD² to the density exp(−V), in the coordinates given. Start it near the target.

    For a posterior, `KSDMFLD` is better: it whitens, and finds its own start.

    :param potential_fn: V, of one particle.
    :param stein_kernel: "imq", "gaussian", "light_tailed", a `RadialKernel`, or a function k(x, y).
    :param regularizer: r, or λ₁ in r(x) = λ₁‖x‖².
    :param init: a function from a random key to one starting particle.
    """

    temperature = 1e-3

    def __init__(
        self,
        potential_fn: Callable[[PyTree], Array],
        *,
        stein_kernel: str | Kernel = "imq",
        regularizer: Regularizer = 1e-4,
        init: Callable[[Array], PyTree] | None = None,
    ) -> None:
        if not callable(potential_fn):
            raise TypeError(f"`potential_fn` must be a function, but it is {potential_fn!r}.")
        self.potential_fn, self.stein_kernel = potential_fn, get_kernel(stein_kernel)
        super().__init__(self._loss, regularizer=regularizer, init=init)

    def _loss(self, particles: PyTree) -> Array:
        layout = Layout.of(particles, 1)
        points = layout.flatten(particles, (len(jax.tree.leaves(particles)[0]),))
        gradients = jax.vmap(jax.grad(lambda x: self.potential_fn(layout.unflatten(x))))(points)
        return squared_ksd(self.stein_kernel, points, -gradients)
