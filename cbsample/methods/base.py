"""What a sampling method provides, so that both drivers can run it."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.dynamics.atlas import Atlas
from cbsample.dynamics.metric import Metric
from cbsample.particles import Particles, StepInfo

Step = tuple[Particles, Any, StepInfo]  # the moved particles, the method's state, and what happened


def parallelism() -> int:
    """The factor by which an ensemble may grow at little cost, which makes warm-up shorter."""
    return 1 if jax.default_backend() == "cpu" else 8


class Method(ABC):
    """A step and its warm-up. Subclasses are pytrees, so their numbers are not compiled in.

    The state `warmup` is the method's own, and has a boolean `settled`.
    """

    # Whether all particles must go on moving after warm-up, or only the reported ones.
    interacting: ClassVar[bool] = False
    is_exact: ClassVar[bool] = True
    couples_chains: ClassVar[bool] = False  # after warm-up, so that their errors are correlated

    @abstractmethod
    def default_num_particles(self, dimension: int) -> int: ...

    def min_num_particles(self, dimension: int) -> int:
        return 4

    def largest_array(self, num_particles: int, dimension: int) -> int:
        return num_particles * dimension

    def patience(self, dimension: int) -> int:
        """The warm-up steps after which waiting longer is unlikely to help."""
        return 2**30

    def default_budget(self, num_particles: int) -> int:
        """The evaluations that a run may take, unless the user says."""
        return 5_000_000

    def max_cost(self, warmup: Any, tuning: bool) -> Array:
        """The most evaluations per particle that the next `warmup_step`, or `step`, can take."""
        return jnp.int32(1)

    def log_volume(self, warmup: Any) -> Array:
        """Half the log determinant of the posterior's covariance, or NaN if it is unknown."""
        return jnp.array(jnp.nan)

    def scouting_budget(self, dimension: int) -> int:
        """The evaluations for a first look for modes: under a fifth of an easy run's."""
        return 0

    def autocorrelation_time(self, warmup: Any) -> Array:
        """In steps, as far as warm-up has seen it. Zero if it is unknown."""
        return jnp.zeros(())

    def draw_cost(self, warmup: Any) -> Array:
        """A low estimate of the evaluations for each effective draw, from warm-up so far."""
        return jnp.zeros(())

    def tolerable_cost(self, dimension: int) -> float:
        """The `draw_cost` above which a nonlinear map is worth fitting."""
        return math.inf

    def wants_early_map(self, warmup: Any) -> bool:
        """Whether a map would now be cheaper than the rest of warm-up. It is asked on the host."""
        return False

    def rough_metric(self, warmup: Any, gain: float) -> Metric | None:
        """Its metric, if a dense one might save `gain` times the steps. It is asked on the host."""
        return None

    def charted(self, atlas: Atlas) -> Method:
        """The method that runs in this atlas. It is needed if any of the above asks for one."""
        raise NotImplementedError

    def init_white(self, particles: Particles) -> Any:
        """As `init`, for the inner method of `Charted`: the target is nearly a standard normal."""
        raise NotImplementedError

    def has_diverged(self, info: StepInfo, warmup: Any) -> Array:
        return jnp.array(False)

    def step_size(self, particles: Particles, warmup: Any, iteration: Array) -> Array:
        """For the history of warm-up. It is NaN in a phase that has none."""
        return jnp.array(jnp.nan)

    def objective(self, particles: Particles, warmup: Any) -> Array:
        return jnp.mean(particles.potential)

    def anchor(self, warmup: Any) -> Particles | None:
        """Particles whose potentials are exact, if the ensemble's own are estimates."""
        return None

    def forget(self, warmup: Any, changed: Array) -> Any:
        """Drop what was computed from a target that may have, or has, `changed`."""
        return warmup

    @abstractmethod
    def init(self, target: Any, particles: Particles) -> tuple[Particles, Any]: ...

    @abstractmethod
    def warmup_step(
        self, key: Array, target: Any, particles: Particles, warmup: Any, iteration: Array
    ) -> Step: ...

    @abstractmethod
    def step(
        self, key: Array, target: Any, particles: Particles, warmup: Any, iteration: Array
    ) -> Step:
        """Move the ensemble's first particles. In the state, it may return only their rows."""
