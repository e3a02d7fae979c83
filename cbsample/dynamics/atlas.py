"""Charts in which the posterior looks like a standard normal, so that one step suits all of it.

`Modes` has a chart for each mode. A particle holds a label k and white coordinates u, whose joint
density is the posterior's times mode k's share of the point (Pompe, Holmes and Łatuszyński).
`Straightened` has one nonlinear chart, and `Whitened` a linear one.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics import consensus
from cbsample.dynamics.metric import matmul
from cbsample.dynamics.transport import Transport
from cbsample.particles import Evaluate, Particles, PyTree, StepInfo

_SHARE_FREEDOM = 8.0
_UNIFORM_JUMPS = 0.1  # so that a mode whose weight was underrated is still visited


class Modes(NamedTuple):
    means: Array  # (K, d)
    factors: Array  # (K, d, d): of the covariances
    whiteners: Array  # their inverses
    log_volumes: Array  # their log determinants
    log_weights: Array

    def _whiten(self, position: Array) -> tuple[Array, Array]:
        """In every chart, with the log of each mode's share of the point."""
        offsets = position[:, None] - self.means
        white = jnp.einsum("kij,nkj->nki", self.whiteners, offsets, precision="highest")
        tails = jnp.log1p(jnp.sum(white**2, axis=2) / _SHARE_FREEDOM)
        scores = self.log_weights - self.log_volumes
        return white, jax.nn.log_softmax(scores - (white.shape[2] + _SHARE_FREEDOM) / 2 * tails)

    def locate(self, key: Array, position: Array) -> tuple[Array, Array]:
        white, log_shares = self._whiten(position)
        label = jax.random.categorical(key, log_shares)
        return label, white[jnp.arange(len(label)), label]

    def place(self, label: Array, white: Array) -> tuple[Array, Array]:
        """The positions, and what the chart adds to the potential. That levels all the modes."""
        spread = jnp.einsum("nij,nj->ni", self.factors[label], white, precision="highest")
        position = self.means[label] + spread
        log_share = self._whiten(position)[1][jnp.arange(len(label)), label]
        return position, (self.log_weights - self.log_volumes)[label] - log_share

    def quotas(self, key: Array, count: int, weights: Array) -> Array:
        """Labels in random order, as near to `weights` in number as rounding allows."""
        offset_key, order_key = jax.random.split(key)
        grid = (jnp.arange(count) + jax.random.uniform(offset_key)) / count
        edges = jnp.cumsum(weights / weights.sum())[:-1]
        return jax.random.permutation(order_key, jnp.sum(grid[:, None] > edges, axis=1))

    def draw(self, key: Array, count: int) -> Array:
        label_key, key = jax.random.split(key)
        label = self.quotas(label_key, count, jnp.exp(self.log_weights))
        return self.place(label, jax.random.normal(key, (count, self.means.shape[1])))[0]

    def moved(self, means: Array, factors: Array) -> Modes:
        """With these means and lower-triangular factors, given in each chart's own coordinates."""
        diagonals = jnp.diagonal(factors, axis1=1, axis2=2)
        return self._replace(
            means=self.means + matmul(self.factors, means[..., None])[..., 0],
            factors=matmul(self.factors, factors),
            whiteners=jax.scipy.linalg.solve_triangular(factors, self.whiteners, lower=True),
            log_volumes=self.log_volumes + jnp.sum(jnp.log(diagonals), axis=1),
        )


class Straightened(NamedTuple):
    transport: Transport

    def locate(self, key: Array, position: Array) -> tuple[Array, Array]:
        return jnp.zeros(len(position), int), self.transport.whiten(position)[0]

    def place(self, label: Array, white: Array) -> tuple[Array, Array]:
        position, log_volume = self.transport.colour(white)
        return position, -log_volume

    def draw(self, key: Array, count: int) -> Array:
        return self.transport.colour(jax.random.normal(key, (count, self.transport.centre.size)))[0]


class Whitened(NamedTuple):
    centre: Array
    factor: Array  # of the covariance
    whitener: Array  # its inverse

    def locate(self, key: Array, position: Array) -> tuple[Array, Array]:
        return jnp.zeros(len(position), int), matmul(position - self.centre, self.whitener.T)

    def place(self, label: Array, white: Array) -> tuple[Array, Array]:
        return self.centre + matmul(white, self.factor.T), jnp.zeros_like(white[:, 0])

    def draw(self, key: Array, count: int) -> Array:
        return self.centre + matmul(
            jax.random.normal(key, (count, self.centre.size)), self.factor.T
        )


Atlas = Modes | Straightened | Whitened


@partial(jax.jit, static_argnames="count")
def draw_from(key: Array, atlas: Atlas, count: int) -> Array:
    return atlas.draw(key, count)


def atlas_in(state: PyTree) -> Any:
    leaves = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, Atlas))
    return next((leaf for leaf in leaves if isinstance(leaf, Atlas)), None)


class Carried(NamedTuple):
    """What a particle in a chart keeps in `sites`, so that a step's choices apply to it too."""

    particles: Particles
    label: Array


class View(NamedTuple):
    """The target as a step sees it, from each particle's chart."""

    outer: Evaluate
    atlas: Atlas
    label: Array

    def of_rows(self, rows: Array) -> View:
        return self._replace(label=self.label[rows])

    def evaluate(self, white: Array, outer: Particles | None = None) -> Particles:
        (position, extra), pull_back = jax.vjp(lambda u: self.atlas.place(self.label, u), white)
        outer = self.outer(position) if outer is None else outer
        potential, gradient = outer.potential + extra, None
        valid = jnp.isfinite(potential)
        if outer.gradient is not None:
            (gradient,) = pull_back((outer.gradient, jnp.ones_like(extra)))
            valid &= jnp.all(jnp.isfinite(gradient), axis=1)
            gradient = jnp.where(valid[:, None], gradient, 0)
        potential = jnp.where(valid, potential, jnp.inf)
        return Particles(white, potential, gradient, Carried(outer, self.label), outer.outcome)


def enter(
    key: Array, evaluate: Evaluate, atlas: Atlas, particles: Particles
) -> tuple[View, Particles]:
    """The particles in their charts. It costs no evaluation."""
    label, white = atlas.locate(key, particles.position)
    view = View(evaluate, atlas, label)
    return view, view.evaluate(white, particles)


def jump(
    key: Array, evaluate: Evaluate, modes: Modes, charted: Particles
) -> tuple[Particles, StepInfo]:
    """Propose the same white point in another chart."""
    label_key, test_key = jax.random.split(key)
    weights = jnp.exp(modes.log_weights)
    log_choice = jnp.log((1 - _UNIFORM_JUMPS) * weights + _UNIFORM_JUMPS / weights.size)
    old = charted.sites.label
    new = jax.random.categorical(label_key, log_choice, shape=old.shape)
    white = charted.position
    if charted.outcome is not None:  # staying must not cost a simulator's call
        white = jnp.where((new == old)[:, None], jnp.nan, white)
    proposed = View(evaluate, modes, new).evaluate(white)
    surplus = modes.log_weights - log_choice
    log_ratio = charted.potential - proposed.potential + surplus[new] - surplus[old]
    return consensus.accept(charted, proposed, log_ratio, jax.random.uniform(test_key, old.shape))
