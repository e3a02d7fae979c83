"""Mean-field Langevin dynamics as a NumPyro kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer import init_to_uniform

from cbsample.adaptation import burn_in, kinetic
from cbsample.dynamics import langevin
from cbsample.errors import check_flag, check_number, refuse_options
from cbsample.kernels.base import EnsembleKernel
from cbsample.kernels.ensemble import Method
from cbsample.particles import Evaluate, Particles, StepInfo
from cbsample.targets.program import Program

_NUM_PARTICLES = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KineticLangevin(Method):
    def default_num_particles(self, dimension: int) -> int:
        return _NUM_PARTICLES

    def patience(self, dimension: int) -> int:
        return 600

    def log_volume(self, warmup: Any) -> Array:
        return warmup.tuning.metric.log_determinant()

    def max_cost(self, warmup: Any, tuning: bool) -> Array:
        return warmup.tuning.num_steps() if tuning else langevin.max_kinetic_cost(warmup.tuning)

    def init(self, particles: Particles) -> Any:
        return kinetic.init(particles)

    def warmup_step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, Any, StepInfo]:
        return kinetic.step(key, evaluate, particles, warmup)

    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, StepInfo]:
        return langevin.kinetic_step(key, evaluate, particles, warmup.tuning)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OverdampedLangevin(Method):
    schedule: Program
    temperature: float

    interacting = True

    def default_num_particles(self, dimension: int) -> int:
        return _NUM_PARTICLES

    def has_diverged(self, info: StepInfo) -> Array:
        return jnp.mean(info.diverging) > 0.75

    def init(self, particles: Particles) -> Any:
        return burn_in.init(particles)

    def warmup_step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, Any, StepInfo]:
        moved, info = self.step(key, evaluate, particles, warmup, iteration)
        return moved, burn_in.update(warmup, moved), info

    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, StepInfo]:
        step_size = self.schedule(iteration)
        return langevin.overdamped_step(key, evaluate, particles, step_size, self.temperature)


class MFLD(EnsembleKernel):
    """Mean-field Langevin dynamics.

    By default the dynamics are kinetic and Metropolis-adjusted, so the draws are exact, and the
    ensemble supplies the metric, the step size and the trajectory length.

    :param model: a NumPyro model.
    :param potential_fn: instead of `model`, minus the log density of a pytree of real arrays.
        It needs `init_params` in `run`.
    :param num_particles: the size of an ensemble. The default is 32.
    :param adjust: `False` runs the plain overdamped step of Suzuki, Wu and Nitanda, whose bias is
        proportional to `step_size`.
    :param step_size: with `adjust=False`, η: a number, or a JAX function of the step count such as
        an Optax schedule.
    :param temperature: with `adjust=False`, λ. The particles sample exp(−V/λ). The default is 1.
    :param init_strategy: a NumPyro initialization strategy.
    :param forward_mode_differentiation: as in NUTS, for models that use `lax.while_loop`.

    >>> import jax, numpyro, numpyro.distributions as dist
    >>> from cbsample import MCMC, MFLD
    >>> mcmc = MCMC(kernel=MFLD(lambda: numpyro.sample("x", dist.Normal(5.0))), progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> round(float(mcmc.get_samples()["x"].mean()))
    5
    """

    def __init__(
        self,
        model: Callable | None = None,
        potential_fn: Callable | None = None,
        *,
        num_particles: int | None = None,
        adjust: bool = True,
        step_size: float | Callable[[Array], Any] | None = None,
        temperature: float | None = None,
        init_strategy: Callable = init_to_uniform,
        forward_mode_differentiation: bool = False,
    ) -> None:
        forward = check_flag("forward_mode_differentiation", forward_mode_differentiation)
        super().__init__(
            model, potential_fn, num_particles, init_strategy, "forward" if forward else "reverse"
        )
        self.adjust = check_flag("adjust", adjust)
        if adjust:
            reason = "belongs to the overdamped step. Pass `adjust=False`, or leave it out."
            refuse_options(reason, step_size=step_size, temperature=temperature)
        elif step_size is None:
            raise ValueError("`adjust=False` does not tune itself. Pass a `step_size`.")
        else:
            first = step_size(jnp.int32(0)) if callable(step_size) else step_size
            check_number("step_size", first, allow_zero=callable(step_size))
        self.step_size = step_size
        temperature = 1.0 if temperature is None else temperature
        self.temperature = check_number("temperature", temperature, allow_zero=True)

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", "diverging"

    def _schedule(self, iteration: Array) -> Array:
        step_size = self.step_size
        return jnp.asarray(step_size(iteration) if callable(step_size) else step_size, float)

    def method(self) -> Method:
        if self.adjust:
            return KineticLangevin()
        schedule = Program.trace(self._schedule, jax.ShapeDtypeStruct((), jnp.int32))
        return OverdampedLangevin(schedule, self.temperature)
