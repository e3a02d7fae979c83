"""Consensus-based sampling as a NumPyro kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer import init_to_uniform

from cbsample.adaptation import burn_in
from cbsample.adaptation import consensus as adaptation
from cbsample.dynamics import consensus as dynamics
from cbsample.errors import check_flag, check_number, refuse_options
from cbsample.kernels.base import EnsembleKernel
from cbsample.kernels.ensemble import Method
from cbsample.particles import Evaluate, Particles, StepInfo

_EFFECTIVE_FRACTION = 0.5
_MAX_ADAPTIVE_BETA = 1e4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AdjustedConsensus(Method):
    def default_num_particles(self, dimension: int) -> int:
        return max(64, 8 * dimension)

    def patience(self, dimension: int) -> int:
        return 1500 + 20 * dimension

    def log_volume(self, warmup: Any) -> Array:
        return jnp.sum(jnp.log(jnp.diag(warmup.settling.proposal.consensus.factor)))

    def init(self, particles: Particles) -> Any:
        return adaptation.init(particles, adaptation.start_fit)

    def warmup_step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, Any, StepInfo]:
        settle = partial(adaptation.fit_step, key, evaluate)
        moved, warmup, info = adaptation.step(
            key, evaluate, particles, warmup, adaptation.start_fit, settle
        )
        return moved, adaptation.resume_search_if_adrift(warmup), info

    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, StepInfo]:
        return dynamics.adjusted_step(key, evaluate, particles, warmup.settling.proposal)


def _start_burn_in(particles: Particles, _: dynamics.Consensus) -> burn_in.BurnIn:
    return burn_in.init(particles)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnadjustedConsensus(Method):
    alpha: float
    beta: float | None

    interacting = True

    def default_num_particles(self, dimension: int) -> int:
        # A finite ensemble's covariance shrinks by a multiple of d/N.
        return max(512, 64 * dimension)

    def min_num_particles(self, dimension: int) -> int:
        return 2 * dimension + 2

    def init(self, particles: Particles) -> Any:
        return adaptation.init(particles, _start_burn_in)

    def warmup_step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, Any, StepInfo]:
        def settle(particles: Particles, state: burn_in.BurnIn) -> tuple:
            moved, info = self.step(key, evaluate, particles, warmup, iteration)
            return moved, burn_in.update(state, moved), info

        return adaptation.step(key, evaluate, particles, warmup, _start_burn_in, settle)

    def step(
        self, key: Array, evaluate: Evaluate, particles: Particles, warmup: Any, iteration: Array
    ) -> tuple[Particles, StepInfo]:
        beta: Any = self.beta
        if beta is None:
            beta = dynamics.adaptive_beta(
                particles.potential, _EFFECTIVE_FRACTION, _MAX_ADAPTIVE_BETA
            )
        return dynamics.unadjusted_step(key, evaluate, particles, self.alpha, beta)


class CBS(EnsembleKernel):
    """Consensus-based sampling. It never differentiates the model.

    By default the consensus step is a Metropolis proposal, so the draws are exact, and warm-up
    chooses every setting.

    :param model: a NumPyro model.
    :param potential_fn: instead of `model`, minus the log density of a pytree of real arrays.
        It needs `init_params` in `run`.
    :param num_particles: the size of an ensemble. The default grows with the dimension.
    :param adjust: `False` runs the unadjusted dynamics of Carrillo, Hoffmann, Stuart and Vaes.
        They converge to a **Gaussian approximation** of the posterior, not to the posterior.
    :param alpha: with `adjust=False`, the memory α in [0, 1). The default is 0.
    :param beta: with `adjust=False`, a fixed inverse temperature β. By default β adapts at each
        step, so that the weights' effective size is half the ensemble.
    :param init_strategy: a NumPyro initialization strategy.

    >>> import jax, numpyro, numpyro.distributions as dist
    >>> from cbsample import CBS, MCMC
    >>> mcmc = MCMC(kernel=CBS(lambda: numpyro.sample("x", dist.Gamma(3.0))), progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> round(float(mcmc.get_samples()["x"].mean()))
    3
    """

    def __init__(
        self,
        model: Callable | None = None,
        potential_fn: Callable | None = None,
        *,
        num_particles: int | None = None,
        adjust: bool = True,
        alpha: float | None = None,
        beta: float | None = None,
        init_strategy: Callable = init_to_uniform,
    ) -> None:
        super().__init__(model, potential_fn, num_particles, init_strategy, differentiation=None)
        self.adjust = check_flag("adjust", adjust)
        if adjust:
            reason = "belongs to the unadjusted dynamics. Pass `adjust=False`, or leave it out."
            refuse_options(reason, alpha=alpha, beta=beta)
        self.alpha = (
            0.0 if alpha is None else check_number("alpha", alpha, allow_zero=True, below=1)
        )
        self.beta = None if beta is None else check_number("beta", beta, allow_zero=False)

    def method(self) -> Method:
        return AdjustedConsensus() if self.adjust else UnadjustedConsensus(self.alpha, self.beta)
