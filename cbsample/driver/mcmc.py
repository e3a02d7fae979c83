"""`cbsample.MCMC`: NumPyro's `MCMC`, with run lengths that choose themselves."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.infer
from jax import Array
from numpyro.util import is_prng_key
from tqdm import tqdm

from cbsample.driver import loops
from cbsample.driver.run import UNLIMITED, Run
from cbsample.driver.stopping import draw_exactly, draw_until_converged
from cbsample.errors import ConvergenceWarning, check_count, check_optional_count
from cbsample.kernels.base import EnsembleKernel, as_typed_key, get_particles
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.kernels.state import CHAIN_FIELDS, MESSAGES, EnsembleState
from cbsample.particles import PyTree
from cbsample.targets.problem import Problem
from cbsample.targets.starts import Start

DEFAULT_MAX_EVALUATIONS = 5_000_000
_NUM_STARTS = 4  # for an ensemble that keeps ending in a mode without mass
_ESS_PER_CHAIN = 125  # ordinary R-hat needs about this many to fall to 1.01

_NEVER_SETTLED = (
    "Warm-up ended before the ensembles had settled. Raise `max_evaluations` or set a longer "
    "`num_warmup`. If that fails, the posterior may have several modes, a funnel, or no finite "
    "mass: check the priors, or try a non-centred parameterization."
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
    :param num_ensembles: how many ensembles warm up independently. By default two, or the
        smallest factor of an odd `num_chains`.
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
        num_ensembles: int | None = None,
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
        if num_ensembles is None:
            chains = self._num_chains or 2
            num_ensembles = next((n for n in range(2, chains) if chains % n == 0), chains)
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
        fields = _collected_fields(self.sampler, extra_fields)
        with self._progress_bar() as bar:
            run = self._warm_up(rng_key, args, kwargs, init_params, self._warmup_state, bar)
            run.begin_sampling(fields, self._thinning)
            if self._num_samples is not None:
                budget = self._budget(self._num_samples)
                problems = draw_exactly(run, self._num_samples // self._thinning, budget)
            else:
                # A warm-up of the user's own length does not use up the default budget.
                own = self.max_evaluations is None and (self._num_warmup or self._warmup_state)
                budget = min(self._budget(None) + (run.num_evaluations if own else 0), UNLIMITED)
                problems = draw_until_converged(run, self.target_ess, budget)
        self._keep(run, rng_key, args, kwargs)
        self._states, self._states_flat = dict(run.draws()), None
        dropped = {name.removeprefix("~z.") for name in extra_fields if name.startswith("~z.")}
        if dropped:
            self._states["z"] = {k: v for k, v in self._states["z"].items() if k not in dropped}
        self.thinning = run.thinning
        self.num_samples = run.num_draws * run.thinning
        messages = MESSAGES | (
            {} if self._num_warmup is not None else {Trouble.UNSETTLED: _NEVER_SETTLED}
        )
        self.problems = [messages[kind] for kind in run.trouble] + problems
        if self.problems:
            lines = ["The run has not converged. Its draws are kept.", *self.problems]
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
        if stored is not None and np.shape(stored.ensemble.iteration) != (self.num_ensembles,):
            raise ValueError(
                f"`post_warmup_state` must come from a `cbsample.MCMC` with {self.num_ensembles} "
                "ensemble(s). Set it to None to warm up again."
            )
        kernel = self.sampler
        chain_shape: tuple[int, ...] = (self.num_chains,) if (self._num_chains or 1) > 1 else ()
        if stored is not None and init_params is None and kernel.model is None:
            init_params, chain_shape = stored.z, np.shape(stored.i)
        problem = kernel.bind(args, kwargs, init_params, len(chain_shape))
        num_chains = self._chains_per_ensemble(problem.target.layout.size)
        start_keys, keys, _ = _derive_keys(rng_key, self.num_ensembles)
        new_run = partial(Run, kernel.method(), problem.target, keys, num_chains, bar)
        if stored is not None and (ensembles := _unstack_if_current(stored.ensemble, problem)):
            return new_run(ensembles)

        start = kernel.start_of(problem, init_params, chain_shape)
        starts = [start] * self.num_ensembles
        if init_params is not None and chain_shape:
            starts = list(np.split(np.asarray(start), self.num_ensembles))
        begin = partial(self._start_ensemble, problem, num_chains)
        run = new_run([begin(own[0], start) for own, start in zip(start_keys, starts, strict=True)])
        budget = self._budget(self._num_warmup) // 2
        run.warm_up(budget)
        if self._num_warmup is not None:
            run.skip_to(self._num_warmup, budget)
        else:
            for attempt in range(1, _NUM_STARTS):
                lost = run.find_lost()
                if not lost or 2 * run.num_evaluations > budget:
                    break
                for index in lost:
                    run.replace(index, begin(start_keys[index][attempt], starts[index]))
                run.warm_up(budget)
        self.num_warmup = run.iteration
        return run

    def _start_ensemble(
        self, problem: Problem, num_chains: int, key: Array, start: Start
    ) -> Ensemble:
        kernel, dimension = self.sampler, problem.target.layout.size
        needed = 4 * self.num_ensembles * kernel.ensemble_size(dimension, num_chains)
        if self._budget(None) < needed:
            raise ValueError(
                f"`max_evaluations` is {self._budget(None)}, but starting the ensembles and "
                f"taking a few steps needs {needed}. Raise it, or lower `num_particles`."
            )
        limit = (
            kernel.method().patience(dimension) if self._num_warmup is None else self._num_warmup
        )
        return kernel.start_ensemble(key, problem, start, limit, num_chains)

    def _keep(self, run: Run, rng_key: Array, args: tuple, kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._last_state = run.state(_derive_keys(rng_key, self.num_ensembles)[2])
        self.num_chains = len(run.ensemble_of_chain)
        self.num_evaluations = run.num_evaluations


@partial(jax.jit, static_argnums=1)
def _derive_keys(rng_key: Array, num_ensembles: int) -> tuple[list, list[Array], Array]:
    """Each ensemble's keys for starting, its key for stepping, and a key for a later run."""
    *rows, spare = jax.random.split(as_typed_key(rng_key), (num_ensembles + 1, 1 + _NUM_STARTS))
    return [list(row[1:]) for row in rows], [row[0] for row in rows], spare[0]


def _collected_fields(kernel: EnsembleKernel, extra_fields: tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(extra_fields, str):
        raise TypeError(f"`extra_fields` must be a tuple of names, such as ({extra_fields!r},).")
    names = {*kernel.default_fields, *extra_fields}
    names = {name for name in names if not name.startswith("~z.")}
    if unknown := sorted(names - {"z", *CHAIN_FIELDS}):
        raise ValueError(f"`extra_fields` cannot collect {unknown}. Choose from {CHAIN_FIELDS}.")
    return tuple(sorted(names))


def _unstack_if_current(stacked: Ensemble, problem: Problem) -> list[Ensemble] | None:
    """The ensembles of a stored state, unless they were tuned for another posterior."""
    target = problem.target
    if stacked.particles.position.shape[-1] != target.layout.size:
        return None
    ensembles = [
        loops.notice_new_data(target, jax.tree.map(lambda leaf, i=i: leaf[i], stacked))
        for i in range(len(stacked.iteration))
    ]
    changed = any(int(e.trouble) & (Trouble.NEW_DATA | Trouble.NO_START) for e in ensembles)
    return None if changed else ensembles
