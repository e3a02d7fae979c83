"""A mean-field objective as the user writes it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbsample.errors import check_number
from cbsample.particles import PyTree

Regularizer = float | Callable[[PyTree], Array]


def check_rows(name: str, data: PyTree) -> int:
    """The number of rows in a pytree of arrays, which must agree and be finite."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(data)]
    if not arrays or any(array.dtype.kind not in "biuf" for array in arrays):
        raise TypeError(f"{name} must be numeric arrays, with a row for each observation.")
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(
            f"{name} must be arrays with the same number of rows, but the shapes are "
            f"{[array.shape for array in arrays][:8]}."
        )
    if not all(np.isfinite(array).all() for array in arrays):
        raise ValueError(f"{name} contain NaN or infinite values. Drop or fill in those rows.")
    return lengths.pop()


class Functional:
    """F(μ) = U(μ) + ∫r dμ, where μ is the particles' empirical measure.

    :param loss: U, as a JAX function of all the particles: an array, or a pytree of arrays, with
        the particles on the first axis. With `data` or `stream` it is `loss(particles, batch)`,
        and gives the **mean** over the batch's rows. The arguments of `run` follow.
    :param data: an array, or a tuple or dict of arrays, with a row for each term of a finite sum.
    :param stream: instead of `data`, a JAX function from a random key to a batch.
    :param regularizer: r, as a function of one particle, or the number λ₁ in r(x) = λ₁‖x‖².
    :param init: a function from a random key to one starting particle. Without it, `run` needs
        `init_params`.

    >>> import jax, jax.numpy as jnp
    >>> from cbsample import MCMC, MFLD
    >>> pull = Functional(lambda x: (x.mean() - 3) ** 2, regularizer=0.5, init=jax.random.normal)
    >>> mcmc = MCMC(MFLD(functional=pull, temperature=0.01), progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> round(float(mcmc.get_particles().mean()), 1)
    2.0
    """

    #: λ, unless `MFLD` is given one.
    temperature: float = 1.0
    #: The natural unit of each coordinate of a flat particle, for the automatic step.
    scale: Any = 1.0

    def __init__(
        self,
        loss: Callable[..., Array],
        *,
        data: PyTree = None,
        stream: Callable[[Array], PyTree] | None = None,
        regularizer: Regularizer = 0.0,
        init: Callable[[Array], PyTree] | None = None,
    ) -> None:
        if not callable(loss):
            raise TypeError(
                f"A functional must be a function of the particles, but it is {loss!r}."
            )
        for name, function in {"stream": stream, "init": init}.items():
            if function is not None and not callable(function):
                raise TypeError(
                    f"`{name}` must be a JAX function of a random key, but it is {function!r}."
                )
        if data is not None:
            if stream is not None:
                raise ValueError("Pass at most one of `data` and `stream`.")
            check_rows("`data`", data)
        if not callable(regularizer):
            regularizer = check_number("regularizer", regularizer, allow_zero=True)
        self.loss, self.data, self.stream = loss, data, stream
        self.regularizer, self.init = regularizer, init

    def penalty(self, particles: PyTree) -> Array:
        """∫r dμ."""
        if callable(self.regularizer):
            return jnp.mean(jax.vmap(self.regularizer)(particles))
        squares = (jnp.sum(leaf**2) / len(leaf) for leaf in jax.tree.leaves(particles))
        return self.regularizer * jnp.asarray(sum(squares))

    def __call__(self, particles: PyTree, *args: Any, **kwargs: Any) -> Array:
        """F on all the data. With a `stream`, pass a batch as the first of `args`."""
        batch = () if self.data is None else (jax.tree.map(jnp.asarray, self.data),)
        return self.loss(particles, *batch, *args, **kwargs) + self.penalty(particles)
