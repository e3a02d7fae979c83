"""Consensus-based sampling, with and without a Metropolis test."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.adaptation import burn_in, window
from cbsample.adaptation import consensus as adaptation
from cbsample.dynamics import consensus as dynamics
from cbsample.dynamics.atlas import Atlas
from cbsample.methods.base import Method, Step, parallelism
from cbsample.methods.charted import Charted
from cbsample.particles import Particles
from cbsample.targets.target import Target

_EFFECTIVE_FRACTION = 0.5
_MAX_ADAPTIVE_BETA = 1e4
_MATRICES = 8  # of d × d, in the state of warm-up
_LONG_SEARCH = 30.0
_NEAR = 0.5  # the search's time passes only once it is near the posterior


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AdjustedConsensus(Method):
    def default_num_particles(self, dimension: int) -> int:
        return max(64 * parallelism(), 8 * dimension)

    def largest_array(self, num_particles: int, dimension: int) -> int:
        return max(num_particles, _MATRICES * dimension) * dimension

    def patience(self, dimension: int) -> int:
        return 1500 + 20 * dimension

    def log_volume(self, warmup: Any) -> Array:
        return jnp.sum(jnp.log(jnp.diag(warmup.settling.proposal.consensus.factor)))

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        return jnp.where(warmup.search.arrived, warmup.settling.proposal.innovation, jnp.nan)

    def scouting_budget(self, dimension: int) -> int:
        return 900 + 170 * dimension + 6 * dimension**2

    def autocorrelation_time(self, warmup: Any) -> Array:
        return window.autocorrelation_time(warmup.settling.window)

    def draw_cost(self, warmup: Any) -> Array:
        # No Gaussian is at rest on a curved posterior, so a search that goes on is a sign of one.
        searching = jnp.where(warmup.search.now.time > _LONG_SEARCH, jnp.inf, 0)
        return jnp.where(warmup.search.arrived, self.autocorrelation_time(warmup), searching)

    def tolerable_cost(self, dimension: int) -> float:
        return 25 + dimension

    def charted(self, atlas: Atlas) -> Method:
        return Charted(AdjustedConsensus(), atlas)

    def init_white(self, particles: Particles) -> Any:
        return adaptation.init_white(particles)

    def init(self, target: Target, particles: Particles) -> tuple[Particles, Any]:
        return particles, adaptation.init(particles, adaptation.start_fit)

    def warmup_step(
        self, key: Array, target: Target, particles: Particles, warmup: Any, iteration: Array
    ) -> Step:
        settle = partial(adaptation.fit_step, key, target.evaluate)
        moved, warmup, info = adaptation.step(
            key, target.evaluate, particles, warmup, adaptation.start_fit, settle
        )
        return moved, adaptation.resume_search_if_adrift(warmup), info

    def step(
        self, key: Array, target: Target, particles: Particles, warmup: Any, iteration: Array
    ) -> Step:
        proposal = warmup.settling.proposal
        moved, info = dynamics.adjusted_step(key, target.evaluate, particles, proposal)
        return moved, warmup, info


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MappedConsensus(AdjustedConsensus):
    """For a simulator with too many dimensions for a surrogate.

    Particles need many times d² calls to learn a covariance, and a sparse map far fewer.
    """

    def default_num_particles(self, dimension: int) -> int:
        return 4 * dimension

    def scouting_budget(self, dimension: int) -> int:
        return 350 + 50 * dimension + dimension**2

    def wants_early_map(self, warmup: Any) -> bool:
        return float(warmup.search.now.time) > _NEAR

    def charted(self, atlas: Atlas) -> Method:
        return Charted(self, atlas)


def _start_burn_in(particles: Particles, _: dynamics.Consensus) -> burn_in.BurnIn:
    return burn_in.init(particles)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnadjustedConsensus(Method):
    alpha: float
    beta: float | None

    interacting = True
    is_exact = False
    couples_chains = True

    def default_num_particles(self, dimension: int) -> int:
        # A finite ensemble's covariance shrinks by a multiple of d/N.
        return max(512, 64 * dimension)

    def min_num_particles(self, dimension: int) -> int:
        return 2 * dimension + 2

    def init(self, target: Target, particles: Particles) -> tuple[Particles, Any]:
        return particles, adaptation.init(particles, _start_burn_in)

    def warmup_step(
        self, key: Array, target: Target, particles: Particles, warmup: Any, iteration: Array
    ) -> Step:
        def settle(particles: Particles, state: burn_in.BurnIn) -> tuple:
            moved, _, info = self.step(key, target, particles, warmup, iteration)
            return moved, burn_in.update(state, moved), info

        return adaptation.step(key, target.evaluate, particles, warmup, _start_burn_in, settle)

    def step(
        self, key: Array, target: Target, particles: Particles, warmup: Any, iteration: Array
    ) -> Step:
        beta: Any = self.beta
        if beta is None:
            beta = dynamics.adaptive_beta(
                particles.potential, _EFFECTIVE_FRACTION, _MAX_ADAPTIVE_BETA
            )
        moved, info = dynamics.unadjusted_step(key, target.evaluate, particles, self.alpha, beta)
        return moved, warmup, info
