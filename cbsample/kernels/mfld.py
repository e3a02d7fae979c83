"""Mean-field Langevin dynamics as a NumPyro kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer import init_to_uniform

from cbsample.dynamics.estimators import KINDS, Estimator
from cbsample.errors import check_flag, check_number, check_optional_count, refuse_options
from cbsample.functionals.base import Functional
from cbsample.functionals.objective import Objective
from cbsample.kernels.base import EnsembleKernel, differentiation_mode
from cbsample.keys import EXAMPLE_KEY, usual_key
from cbsample.methods import mean_field
from cbsample.methods.base import Method
from cbsample.methods.kinetic import KineticLangevin
from cbsample.methods.minibatch import MinibatchLangevin
from cbsample.methods.overdamped import OverdampedFunctional, OverdampedLangevin
from cbsample.particles import PyTree
from cbsample.targets.model import BoundModel
from cbsample.targets.problem import Problem, layout_of
from cbsample.targets.program import Program
from cbsample.targets.starts import Start
from cbsample.targets.subsampled import SubsampledTarget
from cbsample.targets.target import Target

_BATCH_SIZE = 64
_FEW_BATCHES = 16  # one draw would read as many, so exact passes are no slower


class MFLD(EnsembleKernel):
    """Mean-field Langevin dynamics, on a posterior or on any functional of the particles.

    For a posterior the draws are exact, and the ensemble supplies the metric, the step size and
    the trajectory length. A model with `plate(..., subsample_size=...)` is sampled from batches,
    **approximately**. A `functional` F is minimised together with λ∫μ log μ.

    :param model: a NumPyro model.
    :param potential_fn: instead of `model`, minus the log density of a pytree of real arrays.
        It needs `init_params` in `run`.
    :param functional: instead of either, F: one of `cbsample.functionals`, or a JAX function of
        all the particles and the arguments of `run`. That needs one particle as `init_params`.
    :param num_particles: the size of an ensemble. The default is 32, or 256 for a functional.
    :param adjust: whether to apply a Metropolis test. By default, wherever the gradient is exact.
        `True` makes a subsampled model use all its rows at each step. `False` needs `step_size`.
    :param step_size: η of the overdamped step of Suzuki, Wu and Nitanda, whose bias is proportional
        to it: a number, or a JAX function of the step count such as an Optax schedule. A posterior
        also needs `adjust=False`. Without it the dynamics are kinetic, and tune themselves.
    :param temperature: λ, for a functional or with `adjust=False`. The default is 1, but the
        functionals that are provided choose their own.
    :param estimator: of the drift: "full", "sgd" or "svrg". By default "svrg" if there are batches
        of a finite sum, "sgd" for a stream, and otherwise "full".
    :param batch_size: rows in a batch of a functional's data. For "sgd" and "svrg", 64 by default.
    :param anchor_every: SVRG's m, the steps between passes over the data. By default rows/batch.
    :param init_strategy: a NumPyro initialization strategy.
    :param find_modes: whether to look for other modes, over the prior's range.
        `False` samples whichever mode the start leads to.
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
        functional: Functional | Callable | None = None,
        num_particles: int | None = None,
        adjust: bool | None = None,
        step_size: float | Callable[[Array], Any] | None = None,
        temperature: float | None = None,
        estimator: str | None = None,
        batch_size: int | None = None,
        anchor_every: int | None = None,
        init_strategy: Callable = init_to_uniform,
        find_modes: bool = True,
        forward_mode_differentiation: bool = False,
    ) -> None:
        if isinstance(model, Functional):
            raise TypeError("Pass a functional by name: `MFLD(functional=...)`.")
        if functional is not None and not isinstance(functional, Functional):
            functional = Functional(functional)
        self.functional = functional
        differentiation = differentiation_mode(forward_mode_differentiation)
        super().__init__(
            model, potential_fn, num_particles, init_strategy, differentiation, find_modes
        )
        self.adjust = None if adjust is None else check_flag("adjust", adjust)
        self.step_size, self.estimator = step_size, estimator
        self.batch_size = check_optional_count("batch_size", batch_size, 1)
        self.anchor_every = check_optional_count("anchor_every", anchor_every, 1)
        if step_size is not None:
            first = step_size(jnp.int32(0)) if callable(step_size) else step_size
            check_number("step_size", first, allow_zero=callable(step_size))
        if estimator not in (None, *KINDS):
            raise ValueError(f"`estimator` must be one of {KINDS}, but it is {estimator!r}.")

        if functional is None:
            self._check_posterior_options(temperature)
        else:
            self._check_functional_options(functional)
        if self.estimator in ("full", "sgd"):
            refuse_options(
                'belongs to `estimator="svrg"`. Leave it out.', anchor_every=anchor_every
            )
        if temperature is None:
            temperature = 1.0 if functional is None else functional.temperature
        self.temperature = check_number("temperature", temperature, allow_zero=True)

    def _sources(self) -> dict[str, Any]:
        return super()._sources() | {"functional": self.functional}

    def _check_posterior_options(self, temperature: float | None) -> None:
        reason = "belongs to a functional. In a model, give the data's plate a `subsample_size`."
        refuse_options(reason, batch_size=self.batch_size)
        if self.adjust is False:
            if self.step_size is None:
                raise ValueError("`adjust=False` does not tune itself. Pass a `step_size`.")
            return
        reason = "belongs to the overdamped step. Pass `adjust=False`, or leave it out."
        refuse_options(reason, step_size=self.step_size, temperature=temperature)
        if self.estimator == "sgd" or (self.adjust and self.estimator == "svrg"):
            raise ValueError(
                f'`estimator="{self.estimator}"` is too noisy for this step. Leave it out, or pass '
                "`adjust=False` and a `step_size`."
            )
        if self.adjust:
            self.estimator = "full"

    def _check_functional_options(self, functional: Functional) -> None:
        if self.adjust:
            raise ValueError("A functional has no Metropolis test. Leave out `adjust`.")
        if self.init_strategy is not init_to_uniform:
            raise ValueError("`init_strategy` needs a model. Give the `Functional` an `init`.")
        if functional.data is None:
            only = "full" if functional.stream is None else "sgd"
            reason = "needs a finite sum. Pass `functional=Functional(loss, data=...)`."
            other = None if self.estimator == only else self.estimator
            refuse_options(reason, estimator=other, batch_size=self.batch_size)
            self.estimator = only
            return
        self.estimator = self.estimator or ("full" if self.batch_size is None else "svrg")
        if self.estimator == "full":
            refuse_options('belongs to "sgd" and "svrg". Leave it out.', batch_size=self.batch_size)
        else:
            self.batch_size = self.batch_size or _BATCH_SIZE

    @property
    def default_fields(self) -> tuple[str, ...]:
        if self.functional is not None:
            return ("z", "objective")
        return (*super().default_fields, "diverging")

    @property
    def stops_on_objective(self) -> bool:
        return self.functional is not None

    @property
    def default_num_ensembles(self) -> int:
        return 2 if self.functional is None else 1

    def bind(
        self, args: tuple, kwargs: dict | None, point: PyTree, batch_ndim: int, num_chains: int = 1
    ) -> Problem:
        if self.functional is None:
            return super().bind(args, kwargs, point, batch_ndim)
        if point is None and (init := self.functional.init) is not None:
            point = jax.eval_shape(lambda key: init(key), jax.random.key(0))
            batch_ndim = 0
        layout = layout_of(point, batch_ndim, "functional")
        size = self.num_particles or max(mean_field.NUM_PARTICLES, num_chains)
        options = layout, size, self.batch_size, self._differentiation
        return Problem(Objective.of(self.functional, args, kwargs or {}, *options))

    def _trace_model(self, model: BoundModel) -> Target:
        if model.subsampled:
            return SubsampledTarget.of(model, self._differentiation)
        return super()._trace_model(model)

    def start_of(
        self, problem: Problem, init_params: PyTree, chain_shape: tuple[int, ...]
    ) -> Start:
        if init_params is None and self.functional is not None:
            init: Any = self.functional.init
            flatten = problem.target.layout.flatten
            return Program.trace(lambda key: flatten(init(usual_key(key))), EXAMPLE_KEY)
        return super().start_of(problem, init_params, chain_shape)

    def _schedule(self, iteration: Array) -> Array:
        step_size = self.step_size
        return jnp.asarray(step_size(iteration) if callable(step_size) else step_size, float)

    def _estimator(self, target: Target) -> Estimator:
        if not isinstance(target, Objective | SubsampledTarget):
            reason = "needs batches. Give the data's plate a `subsample_size`, or leave it out."
            noisy = None if self.estimator == "full" else self.estimator
            refuse_options(reason, estimator=noisy, anchor_every=self.anchor_every)
            return Estimator("full")
        if self.estimator in ("full", "sgd"):
            return Estimator(self.estimator)
        chosen = (self.estimator, self.anchor_every, self.step_size) != (None, None, None)
        if not chosen and target.num_batches <= _FEW_BATCHES:
            return Estimator("full")
        return Estimator("svrg", self.anchor_every or target.num_batches)

    def method(self, target: Target) -> Method:
        estimator = self._estimator(target)
        if self.step_size is not None:
            schedule = Program.trace(self._schedule, jax.ShapeDtypeStruct((), jnp.int32))
            kind = OverdampedLangevin if self.functional is None else OverdampedFunctional
            return kind(schedule, self.temperature, estimator)
        if self.functional is not None:
            return mean_field.MeanFieldLangevin(self.temperature, estimator)
        return MinibatchLangevin(estimator) if estimator.is_noisy else KineticLangevin()
