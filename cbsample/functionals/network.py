"""The two-layer network in the mean-field regime (Suzuki, Wu and Nitanda, example 1)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbsample.functionals.base import Functional, Regularizer, check_rows
from cbsample.particles import PyTree

_WEAKEST_DECAY = 1e-4  # weaker ones fit no better, and settle slowly


class Network(Functional):
    """f(z) = ∫h_x(z) dμ(x): each particle is one neuron, and the network is their mean.

    :param inputs: the training inputs, with a row for each example.
    :param targets: their targets. For the logistic loss, 0 and 1, or −1 and 1.
    :param neuron: h, as `neuron(particle, input)` for one of each. It may return a vector. By
        default it is a·tanh(w·z + b), with the inputs and a regression's targets standardised.
    :param init: with `neuron`, a function from a random key to one starting particle.
    :param loss: "squared" or "logistic".
    :param regularizer: r, or λ₁ in r(x) = λ₁‖x‖². By default it is 1/rows, and at least 10⁻⁴. The
        default temperature is a tenth of that.
    """

    def __init__(
        self,
        inputs: Any,
        targets: Any,
        *,
        neuron: Callable[[PyTree, Array], Array] | None = None,
        init: Callable[[Array], PyTree] | None = None,
        loss: str = "squared",
        regularizer: Regularizer | None = None,
    ) -> None:
        inputs, targets = np.asarray(inputs), np.asarray(targets)
        num_rows = check_rows("`inputs` and `targets`", (inputs, targets))
        inputs, targets = inputs.astype(float), targets.astype(float)
        if loss not in ("squared", "logistic"):
            raise ValueError(f'`loss` must be "squared" or "logistic", but it is {loss!r}.')
        self.is_logistic = loss == "logistic"
        self._output = targets.mean(axis=0), _positive(targets.std(axis=0))
        if self.is_logistic:
            labels = set(np.unique(targets).tolist())
            if not (labels <= {0, 1} or labels <= {-1, 1}):
                raise ValueError(
                    "The logistic loss needs `targets` of 0 and 1, or −1 and 1, but they include "
                    f"{sorted(labels)[:5]}. Recode them."
                )
            targets = np.where(targets > 0, 1.0, -1.0)
            self._output = np.zeros(targets.shape[1:]), np.ones(targets.shape[1:])
        self._input = inputs.mean(axis=0), _positive(inputs.std(axis=0))
        self.neuron = neuron

        decay = max(1 / num_rows, _WEAKEST_DECAY)
        if neuron is not None:  # its loss is in the targets' units, which may be small
            decay *= min(float(np.mean(self._output[1] ** 2)), 1)
        self.temperature = decay / 10
        super().__init__(
            self._loss,
            data=(inputs, targets),
            regularizer=decay if regularizer is None else regularizer,
            init=self._draw_neuron if neuron is None and init is None else init,
        )

    def predict(self, particles: PyTree, inputs: Any) -> Array:
        """f at each row of `inputs`. With the logistic loss it is the log odds."""
        inputs = jnp.asarray(inputs, float)
        if inputs.shape[1:] != self._input[0].shape or not inputs.ndim:
            raise ValueError(
                f"`inputs` has shape {inputs.shape}. Give it rows of shape {self._input[0].shape}, "
                "as in training."
            )
        if self.neuron is not None:
            outputs = jax.vmap(jax.vmap(self.neuron, (0, None)), (None, 0))(particles, inputs)
            return outputs.mean(axis=1)
        standard = ((inputs - self._input[0]) / self._input[1]).reshape(len(inputs), -1)
        hidden = jnp.tanh(standard @ particles["w"].T + particles["b"])
        mean = jnp.tensordot(hidden, particles["a"], 1) / hidden.shape[1]
        return self._output[0] + self._output[1] * mean

    def _draw_neuron(self, key: Array) -> dict[str, Array]:
        keys, size = jax.random.split(key, 3), self._input[0].size
        return {
            "a": jax.random.normal(keys[0], self._output[0].shape),
            "b": jax.random.normal(keys[1]),
            "w": jax.random.normal(keys[2], (size,)) / size**0.5,
        }

    def _loss(self, particles: PyTree, batch: tuple[Array, Array]) -> Array:
        outputs, targets = self.predict(particles, batch[0]), batch[1]
        if outputs.shape != targets.shape:
            raise ValueError(
                f"`neuron` returns shape {outputs.shape[1:]}, but a target has shape "
                f"{targets.shape[1:]}. Make them the same."
            )
        if self.is_logistic:
            return jnp.mean(jax.nn.softplus(-targets * outputs))
        unit = self._output[1] if self.neuron is None else 1
        return jnp.mean(((outputs - targets) / unit) ** 2)


def _positive(sd: np.ndarray) -> np.ndarray:
    return np.where(sd > 0, sd, 1.0)
