"""The optimisers' steps: the sampler's search, the paper's CBS with λ = 1, and CBO."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import search
from cbsample.dynamics import consensus
from cbsample.particles import Evaluate, Particles, select

_CBS_FRACTION = 0.5  # of the particles that the weights keep effective
_CBO_EFFECTIVE_SIZE = 1.15  # CBO needs no covariance, and does best with a greedy consensus


class Swarm(ABC):
    @abstractmethod
    def default_num_particles(self, dimension: int) -> int: ...

    def init(self, mean: Array, scale: Array) -> Any:
        return None

    @abstractmethod
    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, state: Any, rate: Array
    ) -> tuple[Particles, Any, Particles]:
        """Also gives all the points that were evaluated. A `rate` below one settles more slowly."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Search(Swarm):
    def default_num_particles(self, dimension: int) -> int:
        return 16 * (1 + dimension // 4)

    def init(self, mean: Array, scale: Array) -> search.Search:
        return search.around(mean, scale)

    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, state: Any, rate: Array
    ) -> tuple[Particles, Any, Particles]:
        return search.step(key, evaluate, particles, state, optimizing_rate=rate)


def _weights(particles: Particles, beta: float | None, fraction: float) -> Array:
    found = consensus.adaptive_beta(particles.potential, fraction) if beta is None else beta
    return consensus.weights(particles.potential, found)


def _take_valid(particles: Particles, moved: Particles) -> tuple[Particles, None, Particles]:
    return select(jnp.isfinite(moved.potential), moved, particles), None, moved


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlainCBS(Swarm):
    alpha: float
    beta: float | None

    def default_num_particles(self, dimension: int) -> int:
        return 50 * (dimension + 1)

    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, state: None, rate: Array
    ) -> tuple[Particles, None, Particles]:
        weights = _weights(particles, self.beta, _CBS_FRACTION)
        position = consensus.cbs_move(key, particles.position, weights, self.alpha, 1.0)
        return _take_valid(particles, evaluate(position))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CBO(Swarm):
    alpha: float
    beta: float | None
    sigma: float
    is_isotropic: bool = field(metadata={"static": True})

    def default_num_particles(self, dimension: int) -> int:
        return 16 * (4 + dimension // 2)

    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, state: None, rate: Array
    ) -> tuple[Particles, None, Particles]:
        weights = _weights(particles, self.beta, _CBO_EFFECTIVE_SIZE / len(particles.position))
        mean = consensus.weighted_mean(particles.position, weights)
        position = consensus.cbo_move(
            key, particles.position, mean, self.alpha, self.sigma, self.is_isotropic
        )
        return _take_valid(particles, evaluate(position))
