"""Consensus-based sampling as a NumPyro kernel."""

from collections.abc import Callable

from numpyro.infer import init_to_uniform

from cbsample.errors import check_flag, check_number, refuse_options
from cbsample.kernels.base import EnsembleKernel
from cbsample.methods import surrogate
from cbsample.methods.base import Method
from cbsample.methods.consensus import AdjustedConsensus, MappedConsensus, UnadjustedConsensus
from cbsample.targets.simulated import SimulatedTarget
from cbsample.targets.target import Target


class CBS(EnsembleKernel):
    """Consensus-based sampling. It never differentiates the model.

    By default the consensus step is a Metropolis proposal, so the draws are exact, and warm-up
    chooses every setting. If the model calls a `blackbox`, a surrogate screens the proposals, which
    saves calls and keeps the draws exact.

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
    :param find_modes: whether to look for other modes, over the prior's range.
        `False` samples whichever mode the start leads to.

    >>> import jax, numpyro, numpyro.distributions as dist
    >>> from cbsample import CBS, MCMC
    >>> mcmc = MCMC(kernel=CBS(lambda: numpyro.sample("x", dist.Gamma(3.0))), progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> round(float(mcmc.get_samples()["x"].mean()))
    3
    """

    target_type = SimulatedTarget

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
        find_modes: bool = True,
    ) -> None:
        super().__init__(model, potential_fn, num_particles, init_strategy, None, find_modes)
        self.adjust = check_flag("adjust", adjust)
        if adjust:
            reason = "belongs to the unadjusted dynamics. Pass `adjust=False`, or leave it out."
            refuse_options(reason, alpha=alpha, beta=beta)
        self.alpha = (
            0.0 if alpha is None else check_number("alpha", alpha, allow_zero=True, below=1)
        )
        self.beta = None if beta is None else check_number("beta", beta, allow_zero=False)

    def method(self, target: Target) -> Method:
        if not self.adjust:
            return UnadjustedConsensus(self.alpha, self.beta)
        if not isinstance(target, SimulatedTarget):
            return AdjustedConsensus()
        is_small = target.layout.size <= surrogate.MAX_DIMENSION
        return surrogate.SurrogateConsensus() if is_small else MappedConsensus()
