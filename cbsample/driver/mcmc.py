"""`cbsample.MCMC`: NumPyro's `MCMC`, with run lengths that choose themselves."""

import math
import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.infer
from jax import Array
from numpyro.util import is_prng_key
from tqdm.auto import tqdm

from cbsample.diagnostics.convergence import assess
from cbsample.diagnostics.statistics import MIN_DRAWS
from cbsample.driver import loops
from cbsample.driver.run import UNLIMITED, Run
from cbsample.errors import ConvergenceWarning, check_count, check_optional_count
from cbsample.kernels.base import EnsembleKernel, as_typed_key, get_particles
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.kernels.state import CHAIN_FIELDS, MESSAGES
from cbsample.particles import PyTree
from cbsample.targets.target import Target

DEFAULT_MAX_EVALUATIONS = 5_000_000
_ESS_PER_CHAIN = 125  # ordinary R-hat needs about this many to fall to 1.01
_MAX_DRAWS_PER_ESS = 32
_MAX_DRAW_BYTES = 2**30

_UNSETTLED = (
    "Warm-up ended before the ensembles had settled. The posterior may have several modes, a "
    "funnel, or no finite mass: check the priors, or try a non-centred parameterization."
)


class MCMC(numpyro.infer.MCMC):
    """Warms up independent ensembles until they settle, and draws until the chains converge.

    Sampling ends when every reported quantity has bulk and tail ESS of at least `target_ess`, and
    R-hat and the nested R-hat across ensembles are at most 1.01. Otherwise the draws are kept, and
    a `ConvergenceWarning` lists the `problems`. Compiled code is reused between runs.

    :param kernel: a `CBS` or `MFLD` kernel.
    :param num_warmup: exactly this many warm-up steps.
    :param num_samples: exactly this many steps for each chain, whatever the ESS.
    :param target_ess: the effective sample size to reach.
    :param max_evaluations: the most evaluations of the potential, of which warm-up may take half.
        By default, five million for the phases whose length is not given.
    :param num_chains: the reported particles, of all ensembles together. By default, one for each
        125 of `target_ess`.
    :param num_ensembles: how many ensembles warm up independently.
    :param thinning: keep one draw in this many.
    :param progress_bar: whether to show one.

    After a run, `num_warmup`, `num_samples`, `num_chains` and `thinning` hold what was used,
    `num_evaluations` the cost with warm-up included, and `problems` what has not converged.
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
        num_ensembles: int = 2,
        thinning: int = 1,
        progress_bar: bool = True,
    ) -> None:
        if not isinstance(kernel, EnsembleKernel):
            raise TypeError(
                f"`kernel` must be `CBS(model)` or `MFLD(model)`, but it is {kernel!r}. "
                "Run other kernels with `numpyro.infer.MCMC`."
            )
        self._thinning = check_count("thinning", thinning, 1)
        self._num_warmup = check_optional_count("num_warmup", num_warmup, 0)
        self._num_samples = check_optional_count("num_samples", num_samples, self._thinning)
        self._num_chains = check_optional_count("num_chains", num_chains, 1)
        self.target_ess = check_count("target_ess", target_ess, 1)
        self.max_evaluations = check_optional_count("max_evaluations", max_evaluations, 1)
        self.num_ensembles = check_count("num_ensembles", num_ensembles, 1)
        if self._num_chains and self._num_chains % self.num_ensembles:
            raise ValueError(
                f"{num_chains} chain(s) cannot be shared among {num_ensembles} ensembles. Make "
                "`num_chains` a multiple of `num_ensembles`, or leave it out."
            )
        super().__init__(
            kernel,
            num_warmup=self._num_warmup or 0,
            num_samples=self._num_samples or self._thinning,
            num_chains=self._num_chains or self.num_ensembles,
            thinning=self._thinning,
            chain_method="vectorized",
            progress_bar=progress_bar,
        )
        self.num_evaluations = 0
        self.problems: list[str] = []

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
            run = self._warm_run(rng_key, args, kwargs, init_params, extra_fields, None, bar)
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
        with self._progress_bar() as bar:
            resumed = self._warmup_state
            run = self._warm_run(rng_key, args, kwargs, init_params, extra_fields, resumed, bar)
            bar.set_description("sample", refresh=False)
            bar.update(-bar.n)
            problems = self._sample(run)
        self._keep(run, rng_key, args, kwargs)
        self._states, self._states_flat = dict(run.draws()), None
        dropped = {name.removeprefix("~z.") for name in extra_fields if name.startswith("~z.")}
        if dropped:
            self._states["z"] = {k: v for k, v in self._states["z"].items() if k not in dropped}
        self.thinning = run.thinning
        self.num_samples = run.num_draws * run.thinning
        if run.trouble:
            automatic = run.trouble == Trouble.UNSETTLED and self._num_warmup is None
            problems.insert(0, _UNSETTLED if automatic else MESSAGES[Trouble(run.trouble)])
        self.problems = problems
        if problems:
            lines = ["The run has not converged. Its draws are kept.", *problems]
            warnings.warn("\n- ".join(lines), ConvergenceWarning, stacklevel=2)

    def _progress_bar(self) -> tqdm:
        return tqdm(
            desc="warmup", total=self._num_warmup, unit="step", disable=not self.progress_bar
        )

    def _budget(self, length: int | None) -> int:
        """The evaluation budget of a phase, given the length that the user fixed for it."""
        default = DEFAULT_MAX_EVALUATIONS if length is None else UNLIMITED
        return min(self.max_evaluations or default, UNLIMITED)

    def _chains_per_ensemble(self, dimension: int) -> int:
        if self._num_chains is not None:
            return self._num_chains // self.num_ensembles
        wanted = max(2, self.target_ess // (_ESS_PER_CHAIN * self.num_ensembles))
        return min(wanted, self.sampler.ensemble_size(dimension, 1))

    def _warm_run(
        self,
        rng_key: Array,
        args: tuple,
        kwargs: dict[str, Any],
        init_params: PyTree,
        extra_fields: tuple[str, ...],
        resumed: Any,
        bar: tqdm,
    ) -> Run:
        if not is_prng_key(rng_key):
            raise TypeError(
                f"`rng_key` must be one JAX key, such as `jax.random.key(0)`, but it is {rng_key!r}."
            )
        kernel, method = self.sampler, self.sampler.method()
        fields = _collected_fields(kernel, extra_fields)
        per_chain = init_params is not None and (self._num_chains or 1) > 1
        chain_shape = (self._num_chains,) if per_chain else ()
        if init_params is None and resumed is not None:
            problem = kernel.bind(args, kwargs, resumed.z, 1)
        else:
            problem = kernel.bind(args, kwargs, init_params, len(chain_shape))
        target, dimension = problem.target, problem.target.layout.size
        num_chains = self._chains_per_ensemble(dimension)
        start_keys, keys, _ = _derive_keys(rng_key, self.num_ensembles)
        new_run = partial(
            Run,
            method,
            target,
            keys=keys,
            num_chains=num_chains,
            fields=fields,
            thinning=self._thinning,
            bar=bar,
        )

        ensembles = None if resumed is None else _unstack_if_current(resumed.ensemble, target)
        if ensembles:
            return new_run(ensembles)

        budget = self._budget(self._num_warmup) // 2
        needed = 4 * self.num_ensembles * kernel.ensemble_size(dimension, num_chains)
        if 2 * budget < needed:
            raise ValueError(
                f"`max_evaluations` is {self.max_evaluations}, but starting the ensembles and "
                f"taking a few steps needs {needed}. Raise it, or lower `num_particles`."
            )
        if init_params is None and kernel.model is None:
            start = resumed.ensemble.particles.position[0]
        else:
            start = kernel.start_of(problem, init_params, chain_shape)
        starts = (
            np.split(np.asarray(start), self.num_ensembles)
            if per_chain
            else [start] * self.num_ensembles
        )
        limit = method.patience(dimension) if self._num_warmup is None else self._num_warmup
        run = new_run(
            [
                kernel.start_ensemble(key, problem, start, limit, num_chains)
                for key, start in zip(start_keys, starts, strict=True)
            ]
        )
        run.warm_up(budget)
        if self._num_warmup is not None:
            run.skip_to(self._num_warmup, budget)
        self.num_warmup = max(int(ensemble.iteration) for ensemble in run.ensembles)
        return run

    def _sample(self, run: Run) -> list[str]:
        """Draw until converged or out of budget, and return what has not converged."""
        budget = self._budget(self._num_samples)
        if self.max_evaluations is None and (self._num_warmup or self._warmup_state) is not None:
            budget = min(budget + run.num_evaluations, UNLIMITED)
        out_of_budget = (
            f"The budget of {budget:,} evaluations ended first. Raise `max_evaluations`"
            f"{'' if self._num_samples else ', or lower `target_ess`'}."
        )
        if self._num_samples is not None:
            complete = run.draw_to(self._num_samples // self._thinning, budget)
            problems = assess(run.draws()["z"], run.ensemble_of_chain, 0).problems
            if not complete:
                return [*problems, out_of_budget]
            return problems and [*problems, "Raise `num_samples`, or leave it out."]

        total_chains = len(run.ensemble_of_chain)
        wanted = max(4 * MIN_DRAWS, math.ceil(1.6 * self.target_ess / total_chains))
        while True:
            complete = run.draw_to(wanted, budget)
            draws = run.draws()["z"]
            problems, shortfall, min_ess = assess(draws, run.ensemble_of_chain, self.target_ess)
            run.bar.set_postfix_str(f"ESS {min_ess:.0f}/{self.target_ess}", refresh=False)
            if not problems or not complete:
                return problems and [*problems, out_of_budget]
            # Draws this correlated lose almost nothing by thinning, which bounds time and memory.
            draws_per_ess = run.num_draws * total_chains / max(self.target_ess, 100 * total_chains)
            large = sum(leaf.nbytes for leaf in jax.tree.leaves(draws)) > _MAX_DRAW_BYTES
            if draws_per_ess > (4 if large else _MAX_DRAWS_PER_ESS):
                run.thin()
            wanted = math.ceil(run.num_draws * np.clip(1.1 * shortfall, 1.15, 2.5))

    def _keep(self, run: Run, rng_key: Array, args: tuple, kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._last_state = run.state(_derive_keys(rng_key, self.num_ensembles)[2])
        self.num_chains = len(run.ensemble_of_chain)
        self.num_evaluations = run.num_evaluations


@partial(jax.jit, static_argnums=1)
def _derive_keys(rng_key: Array, num_ensembles: int) -> tuple[list[Array], list[Array], Array]:
    """Each ensemble's key for starting, its key for stepping, and a key for a later run."""
    *keys, following = jax.random.split(as_typed_key(rng_key), 2 * num_ensembles + 1)
    return keys[:num_ensembles], keys[num_ensembles:], following


def _collected_fields(kernel: EnsembleKernel, extra_fields: tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(extra_fields, str):
        raise TypeError(f"`extra_fields` must be a tuple of names, such as ({extra_fields!r},).")
    names = {*kernel.default_fields, *extra_fields} - {"z"}
    names = {name for name in names if not name.startswith("~z.")}
    if unknown := sorted(names - set(CHAIN_FIELDS)):
        raise ValueError(f"`extra_fields` cannot collect {unknown}. Choose from {CHAIN_FIELDS}.")
    return tuple(sorted(names))


def _unstack_if_current(stacked: Ensemble, target: Target) -> list[Ensemble] | None:
    """The ensembles of a stored state, unless they were tuned for another posterior."""
    if stacked.particles.position.shape[-1] != target.layout.size:
        return None
    ensembles = [
        loops.notice_new_data(target, jax.tree.map(lambda leaf, i=i: leaf[i], stacked))
        for i in range(len(stacked.iteration))
    ]
    changed = any(int(e.trouble) in (Trouble.NEW_DATA, Trouble.NO_START) for e in ensembles)
    return None if changed else ensembles
