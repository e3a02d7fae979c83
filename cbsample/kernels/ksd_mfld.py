"""Mean-field Langevin dynamics on the kernel Stein discrepancy, as a NumPyro kernel."""

from collections.abc import Callable
from typing import NoReturn

from numpyro.infer import init_to_uniform

from cbsample.errors import check_number
from cbsample.functionals.stein import Kernel, PinnedKernel, get_kernel
from cbsample.kernels.base import EnsembleKernel, differentiation_mode
from cbsample.methods.base import Method
from cbsample.methods.stein import SteinLangevin
from cbsample.targets.smooth import SmoothTarget
from cbsample.targets.target import Target


class KSDMFLD(EnsembleKernel):
    """A small ensemble that represents the posterior far better than as many random draws.

    The result is `get_particles()`. After an exact warm-up, the particles minimise their kernel
    Stein discrepancy, and the error in the moments that an exact run measured.

    :param model: a NumPyro model, which must be twice differentiable.
    :param potential_fn: instead of `model`, minus the log density of a pytree of real arrays.
        It needs `init_params` in `run`.
    :param num_particles: the size of the ensemble. The default is 128.
    :param stein_kernel: "imq" (inverse multiquadric), "gaussian", "light_tailed", a
        `functionals.RadialKernel`, or a symmetric function k(x, y) of two whitened points.
    :param temperature: λ. Errors in the means are about √(λ/6) times those of random draws, until
        the exact run's own error takes over. Time grows as 1/√λ.
    :param init_strategy: a NumPyro initialization strategy.
    :param find_modes: whether to look for other modes, over the prior's range.
        `False` samples whichever mode the start leads to.
    :param forward_mode_differentiation: as in NUTS, for models that use `lax.while_loop`.
    """

    target_type = SmoothTarget

    def __init__(
        self,
        model: Callable | None = None,
        potential_fn: Callable | None = None,
        *,
        num_particles: int | None = None,
        stein_kernel: str | Kernel = "imq",
        temperature: float = 0.005,
        init_strategy: Callable = init_to_uniform,
        find_modes: bool = True,
        forward_mode_differentiation: bool = False,
    ) -> None:
        differentiation = differentiation_mode(forward_mode_differentiation)
        super().__init__(
            model, potential_fn, num_particles, init_strategy, differentiation, find_modes
        )
        self.stein_kernel = get_kernel(stein_kernel)
        self.temperature = check_number("temperature", temperature, allow_zero=False)

    @property
    def stops_on_objective(self) -> bool:
        return True

    def method(self, target: Target) -> Method:
        return SteinLangevin(
            self.temperature, PinnedKernel.of(self.stein_kernel, target.layout.size)
        )

    def wrap_model(self, wrapper: Callable) -> NoReturn:
        raise ValueError(
            "`KSDMFLD` fits its ensemble to one fixed posterior, so it cannot be a Gibbs block. "
            "Use `MFLD`."
        )
