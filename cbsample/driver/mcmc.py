"""`cbsample.MCMC`: NumPyro's `MCMC`, with run lengths that choose themselves."""

import dataclasses
import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.infer
from jax import Array
from numpyro.util import is_prng_key
from tqdm import tqdm

from cbsample.diagnostics.convergence import describe_largest
from cbsample.driver.run import MAX_STARTS, Run
from cbsample.driver.settings import Settings
from cbsample.driver.stopping import draw_ensembles, draw_exactly, draw_until_converged
from cbsample.errors import ConvergenceWarning
from cbsample.functionals.objective import Objective
from cbsample.kernels.base import EnsembleKernel, as_typed_key, get_particles
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.kernels.state import CHAIN_FIELDS, MESSAGES, EnsembleState
from cbsample.methods.minibatch import MinibatchLangevin
from cbsample.particles import PyTree
from cbsample.targets.plates import indexable
from cbsample.targets.subsampled import SubsampledTarget

_NEVER_SETTLED = (
    "Warm-up ended before the ensembles had settled. Raise `max_evaluations` or set a longer "
    "`num_warmup`. If that fails, the posterior may have several modes, a funnel, or no finite "
    "mass: check the priors, or try a non-centred parameterization."
)
_BATCHES_TOO_NOISY = (
    "The batches may be too noisy for this model. Raise `subsample_size`, or use all the rows at "
    "each step with `MFLD(model, adjust=True)`."
)
_STILL_FALLING = (
    "Warm-up ended before the objective was level: see `objective_trace`. Raise `num_warmup` or "
    "`max_evaluations`. If that fails, check that the functional has a minimum, or give it a "
    "stronger `regularizer`."
)


class MCMC(numpyro.infer.MCMC):
    """Warms up independent ensembles until they settle, and draws until the chains converge.

    Sampling ends when every reported quantity has bulk and tail ESS of at least `target_ess`, and
    R-hat and the nested R-hat across ensembles are at most 1.01. Otherwise the draws are kept, and
    a `ConvergenceWarning` lists the `problems`. Compiled code is reused between runs.

    `KSDMFLD` and functionals stop when their objective is level instead. Every particle is then a
    chain, of four draws, and the result is `get_particles()`.

    :param kernel: a `CBS`, `MFLD` or `KSDMFLD` kernel.
    :param num_warmup: exactly this many warm-up steps.
    :param num_samples: exactly this many steps for each chain, whatever the ESS.
    :param target_ess: the effective sample size to reach.
    :param max_evaluations: the most evaluations of the potential in one call, of which an
        automatic warm-up may take half. By default, five million for the automatic phases, and
        more for methods whose evaluations are cheap or whose particles must all move.
    :param num_chains: the reported particles, of all ensembles together. By default, one for each
        125 of `target_ess`.
    :param num_ensembles: how many ensembles warm up independently. By default two, or the
        smallest factor of an odd `num_chains`. For a functional, one.
    :param thinning: keep one draw in this many.
    :param progress_bar: whether to show one.

    After a run, `num_warmup`, `num_samples`, `num_chains` and `thinning` show what was used,
    `num_evaluations` the cost with warm-up included, and `problems` what has not converged.
    `objective_trace` has the first ensemble's objective after each step of tuning.
    Assigning to any option's attribute sets it for later runs.
    """

    def __init__(
        self,
        kernel: EnsembleKernel,
        *,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        target_ess: int = 2000,
        max_evaluations: int | None = None,
        num_chains: int | None = None,
        num_ensembles: int | None = None,
        thinning: int = 1,
        progress_bar: bool = True,
    ) -> None:
        if not isinstance(kernel, EnsembleKernel):
            raise TypeError(
                f"`kernel` must be `CBS(model)`, `MFLD(model)` or `KSDMFLD(model)`, but it is "
                f"{kernel!r}. Run other kernels with `numpyro.infer.MCMC`."
            )
        settings = Settings(
            num_warmup,
            num_samples,
            target_ess,
            max_evaluations,
            num_chains,
            num_ensembles,
            thinning,
        )
        super().__init__(
            kernel,
            num_warmup=0,
            num_samples=1,
            chain_method="vectorized",
            progress_bar=progress_bar,
        )
        self.__dict__.update(vars(settings), _settings=settings)
        self.num_evaluations = 0
        self.problems: list[str] = []
        self.objective_trace = np.zeros(0)

    def __setattr__(self, name: str, value: Any) -> None:
        # A run reports the lengths that it chose through `self.__dict__`, so they stay automatic.
        if "_settings" in self.__dict__ and name in vars(self._settings):
            self._settings: Settings = dataclasses.replace(self._settings, **{name: value})
        super().__setattr__(name, value)

    def get_particles(self) -> PyTree:
        """The first ensemble's final particles, constrained: `{site: (num_particles, ...)}`."""
        return get_particles(self)

    def warmup(
        self,
        rng_key: Array,
        *args: Any,
        extra_fields: tuple[str, ...] = (),
        collect_warmup: bool = False,
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> None:
        """Warm up only. Later runs on the same data start from `post_warmup_state`."""
        if collect_warmup:
            raise ValueError(
                "The ensembles' warm-ups differ in length, so they do not form chains. "
                "Use `numpyro.infer.MCMC` for `collect_warmup=True`."
            )
        with self._progress_bar() as bar:
            run = self._warm_up(rng_key, args, kwargs, init_params, None, bar)
        self._keep(run, rng_key, args, kwargs)
        self._warmup_state = self._last_state

    def run(
        self,
        rng_key: Array,
        *args: Any,
        extra_fields: tuple[str, ...] = (),
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> None:
        """Sample. `init_params` is one unconstrained point, or one for each of `num_chains`."""
        settings, fields = self._settings, _collected_fields(self.sampler, extra_fields)
        dropped = {name.removeprefix("~z.") for name in extra_fields if name.startswith("~z.")}
        with self._progress_bar() as bar:
            run = self._warm_up(rng_key, args, kwargs, init_params, self._warmup_state, bar)
            problems = []
            if not run.inherited and min(run.iterations) < (settings.num_warmup or 0):
                problems.append("Warm-up stopped short of `num_warmup`. Raise `max_evaluations`.")
            spent, default = run.num_evaluations, run.method.default_budget(run.num_particles)
            budget = spent + settings.sampling_budget(default, spent - run.inherited)
            run.begin_sampling(fields, dropped, settings.thinning)
            num_draws = settings.num_samples and settings.num_samples // settings.thinning
            if self.sampler.stops_on_objective:
                problems += draw_ensembles(run, num_draws, budget)
            elif num_draws is None:
                problems += draw_until_converged(run, settings.target_ess, budget)
            else:
                problems += draw_exactly(run, num_draws, budget)
        self._keep(run, rng_key, args, kwargs)
        self._states, self._states_flat = run.draws(), None
        self.__dict__.update(thinning=run.thinning, num_samples=run.num_draws * run.thinning)
        messages = dict(MESSAGES)
        if isinstance(run.target, Objective):
            messages[Trouble.UNSETTLED] = _STILL_FALLING
        elif settings.num_warmup is None and Trouble.UNSETTLED in run.trouble:
            messages[Trouble.UNSETTLED] = f"{_NEVER_SETTLED} {describe_largest(self._states['z'])}"
        if isinstance(run.method, MinibatchLangevin) and (run.trouble or problems):
            problems.append(_BATCHES_TOO_NOISY)
        self.problems = [messages[kind] for kind in run.trouble] + problems
        if self.problems:
            lines = ["The run has not converged. Its draws are kept.", *self.problems]
            warnings.warn("\n- ".join(lines), ConvergenceWarning, stacklevel=2)

    def _progress_bar(self) -> tqdm:
        total = self._settings.num_warmup
        return tqdm(desc="warmup", total=total, unit="step", disable=not self.progress_bar)

    def _warm_up(
        self,
        rng_key: Array,
        args: tuple,
        kwargs: dict[str, Any],
        init_params: PyTree,
        stored: EnsembleState | None,
        bar: tqdm,
    ) -> Run:
        """A run that is ready to sample: the stored one if it fits these data, or a new one."""
        if not is_prng_key(rng_key):
            raise TypeError(
                f"`rng_key` must be one JAX key, like `jax.random.key(0)`, but it is {rng_key!r}."
            )
        kernel, settings = self.sampler, self._settings
        num_ensembles = settings.ensembles(kernel.default_num_ensembles)
        if stored is not None and np.shape(stored.ensemble.iteration) != (num_ensembles,):
            raise ValueError(
                f"`post_warmup_state` must come from a `cbsample.MCMC` with {num_ensembles} "
                "ensemble(s). Set it to None to warm up again."
            )
        chain_shape: Any = () if settings.num_chains in (None, 1) else (settings.num_chains,)
        if stored is not None and init_params is None and kernel.model is None:
            init_params, chain_shape = stored.z, np.shape(stored.i)
        asked = (settings.num_chains or num_ensembles) // num_ensembles
        problem = kernel.bind(args, kwargs, init_params, len(chain_shape), asked)
        method, dimension = kernel.method(problem.target), problem.target.layout.size
        size = kernel.ensemble_size(method, dimension, asked)
        num_chains = settings.chains_per_ensemble(num_ensembles, size, kernel.stops_on_objective)
        start_keys, keys, _ = _derive_keys(rng_key, num_ensembles)
        run = Run(method, problem.target, keys, num_chains, bar)
        if stored is not None and run.resume(stored.ensemble, size):
            return run

        budget = settings.warmup_budget(method.default_budget(size))
        needed = 2 * num_ensembles * size
        if budget < needed:
            raise ValueError(
                f"`max_evaluations` is {settings.max_evaluations}, but starting the ensembles and "
                f"taking a few steps needs {2 * needed}. Raise it, or lower `num_particles`."
            )
        start = kernel.start_of(problem, init_params, chain_shape)
        starts = [start] * num_ensembles
        if init_params is not None and chain_shape:
            starts = list(np.split(np.asarray(start), num_ensembles))
        limit = method.patience(dimension) if settings.num_warmup is None else settings.num_warmup

        def begin(index: int, attempt: int) -> Ensemble:
            key = start_keys[index][attempt]
            return kernel.start_ensemble(key, method, problem, starts[index], limit, num_chains)

        run.ensembles = [begin(index, 0) for index in range(num_ensembles)]
        run.warm_up(budget)
        if settings.num_warmup is None:
            run.restart_lost(begin, budget)
        else:
            run.skip_to(settings.num_warmup, budget)
        self.__dict__["num_warmup"] = max(run.iterations)
        self.objective_trace = np.concatenate(run.objectives)
        return run

    def _keep(self, run: Run, rng_key: Array, args: tuple, kwargs: dict[str, Any]) -> None:
        if isinstance(run.target, SubsampledTarget):  # ArviZ calls the model on these
            args, kwargs = indexable((args, kwargs))
        self._args, self._kwargs = args, kwargs
        self._last_state = run.state(_derive_keys(rng_key, len(run.ensembles))[2])
        self.num_evaluations = run.num_evaluations
        self.__dict__.update(
            num_chains=len(run.ensemble_of_chain), num_ensembles=len(run.ensembles)
        )


@partial(jax.jit, static_argnums=1)
def _derive_keys(rng_key: Array, num_ensembles: int) -> tuple[list, list[Array], Array]:
    """Each ensemble's keys for starting, its key for stepping, and a key for a later run."""
    *rows, spare = jax.random.split(as_typed_key(rng_key), (num_ensembles + 1, 1 + MAX_STARTS))
    return [list(row[1:]) for row in rows], [row[0] for row in rows], spare[0]


def _collected_fields(kernel: EnsembleKernel, extra_fields: tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(extra_fields, str):
        raise TypeError(f"`extra_fields` must be a tuple of names, such as ({extra_fields!r},).")
    names = {*kernel.default_fields, *extra_fields}
    names = {name for name in names if not name.startswith("~z.")}
    if unknown := sorted(names - {"z", *CHAIN_FIELDS}):
        raise ValueError(f"`extra_fields` cannot collect {unknown}. Choose from {CHAIN_FIELDS}.")
    return tuple(sorted(names))
