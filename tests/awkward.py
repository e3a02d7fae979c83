"""Awkward shapes behind one model, so that each kernel compiles once for all of them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax

MEANS, SDS, LIGHT_WEIGHT = np.array([[0.0, 1.0], [30.0, -20.0]]), np.array([1.0, 0.4]), 0.3
UNITS = np.array([1e-9, 1e9])


def normal(x):
    return jnp.sum(x**2) / 2


def two_modes(x, log_weights=np.log([LIGHT_WEIGHT, 1 - LIGHT_WEIGHT])):  # noqa: B008
    """The heavier is far outside NumPyro's usual starts."""
    densities = dist.Normal(MEANS, SDS[:, None]).log_prob(x).sum(axis=1) + log_weights
    return -jnp.logaddexp(*densities)


POTENTIALS = {
    "normal": normal,
    "nan": lambda x: normal(x) + 0 * jnp.sqrt(x[0]),
    "forbidden": lambda x: jnp.where(x[0] > 0, normal(x), jnp.inf),
    "sentinel": lambda x: jnp.where(x[0] > 0, normal(x), 1e30),
    "units": lambda x: normal(x / UNITS - 3),
    "islands": lambda x: jnp.minimum(normal((x - 2) / 0.1), 25 + normal((x + 1) / 0.3)),
    "two_modes": two_modes,
    "decoy": lambda x: two_modes(x, np.array([-40.0, 0.0])),
    "banana": lambda x: x[0] ** 2 / 2 + (x[1] - x[0] ** 2) ** 2 / (2 * 0.1**2),
    "funnel": lambda x: x[0] ** 2 / 18 + x[0] + x[1] ** 2 * jnp.exp(-2 * x[0]) / 2,
    "lattice": lambda x: normal(x / 8) + 4 * jnp.sum(jnp.cos(2 * np.pi * x)),
}


def model(shape, direction=0.0):
    numpyro.sample("angle", dist.VonMises(direction, 20.0))
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    index = jnp.asarray(list(POTENTIALS).index(shape))
    numpyro.factor("shape", -lax.switch(index, [*POTENTIALS.values()], x))
