"""NumPyro's `MCMCKernel` contract, written once for every method.

A kernel holds options only. It traces the model from the arguments of each call, so it never
samples stale data, and it pickles as it is.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import MCMC, init_to_uniform
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import identity, is_prng_key

from cbsample.dynamics.atlas import draw_from
from cbsample.errors import check_flag, check_optional_count
from cbsample.exploration import scout
from cbsample.exploration.oracle import Oracle
from cbsample.kernels import ensemble as life
from cbsample.kernels.ensemble import Ensemble, Trouble
from cbsample.kernels.scouting import scout_for_any_chain
from cbsample.kernels.state import USUAL_FIELDS, EnsembleState, announce, chain_fields
from cbsample.keys import new_key, own_key
from cbsample.methods.base import Method
from cbsample.methods.charted import matching
from cbsample.particles import PyTree, when
from cbsample.simulators.failures import FailureLog
from cbsample.simulators.simulator import watching
from cbsample.targets.model import BoundModel
from cbsample.targets.problem import Problem, is_traced, layout_of
from cbsample.targets.starts import Start
from cbsample.targets.target import Differentiation, Target

# `postprocess_fn` is given only `z`, so values that the particles carry travel under this key.
_CARRIED = "_carried_sites"
_MAX_ENSEMBLE_VALUES = 2**27


def differentiation_mode(forward_mode_differentiation: bool) -> Differentiation:
    forward = check_flag("forward_mode_differentiation", forward_mode_differentiation)
    return "forward" if forward else "reverse"


class EnsembleKernel(MCMCKernel):
    """Runs one ensemble, and reports one of its particles for each key that it is given."""

    target_type: ClassVar[type[Target]] = Target

    def __init__(
        self,
        model: Callable | None,
        potential_fn: Callable | None,
        num_particles: int | None,
        init_strategy: Callable,
        differentiation: Differentiation,
        find_modes: bool,
    ) -> None:
        self.model = model
        self.potential_fn = potential_fn
        functions = {name: value for name, value in self._sources().items() if value is not None}
        if len(functions) != 1:
            *others, last = (f"`{name}`" for name in self._sources())
            raise ValueError(f"Pass exactly one of {', '.join(others)} and {last}.")
        for name, value in {**functions, "init_strategy": init_strategy}.items():
            if not callable(value):
                raise TypeError(f"`{name}` must be a function, but it is {value!r}.")
        self.num_particles = check_optional_count("num_particles", num_particles, 2)
        self.init_strategy = init_strategy
        self.find_modes = check_flag("find_modes", find_modes)
        self._differentiation, self._is_block = differentiation, False

    def _sources(self) -> dict[str, Any]:
        return {"model": self.model, "potential_fn": self.potential_fn}

    @property
    def options(self) -> dict[str, int | float | str]:
        """Those that are plain values."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, int | float | str) and not name.startswith("_")
        }

    @abstractmethod
    def method(self, target: Target) -> Method: ...

    @property
    def stops_on_objective(self) -> bool:
        """Whether the result is the settled ensemble, which more draws would not improve."""
        return False

    @property
    def default_num_ensembles(self) -> int:
        return 2

    @property
    def _sample_fn(self) -> Callable:
        """NumPyro repeats `init` on resuming unless this is set. `sample` never needs `init`."""
        return self.sample

    @property
    def sample_field(self) -> str:
        return "z"

    @property
    def default_fields(self) -> tuple[str, ...]:
        return ("z", *USUAL_FIELDS)

    def get_diagnostics_str(self, state: EnsembleState) -> str:
        return "" if np.all(np.asarray(state.settled)) else "not settled"

    def bind(
        self, args: tuple, kwargs: dict | None, point: PyTree, batch_ndim: int, num_chains: int = 1
    ) -> Problem:
        """Trace the target. Without a model, `point` gives the structure and shapes of a point."""
        if self.model is not None:
            model = BoundModel(self.model, args, kwargs or {})
            return Problem(self._trace_model(model), model)
        potential_fn: Any = self.potential_fn
        layout = layout_of(point, batch_ndim, "potential_fn")
        return Problem(
            self.target_type.trace(lambda z: (potential_fn(z), z), layout, self._differentiation)
        )

    def _trace_model(self, model: BoundModel) -> Target:
        for name in model.subsampled:
            raise ValueError(
                f"Plate '{name}' subsamples its data, but `{type(self).__name__}` needs the full "
                "likelihood. Remove its `subsample_size`, or use `MFLD`."
            )
        return self.target_type.trace(model.density, model.layout, self._differentiation)

    def ensemble_size(self, method: Method, dimension: int, num_chains: int) -> int:
        size = self.num_particles or max(method.default_num_particles(dimension), num_chains)
        needed = max(method.min_num_particles(dimension), num_chains)
        if size < needed:
            raise ValueError(
                f"`num_particles` is {size}, but {num_chains} chain(s) in {dimension} "
                f"dimension(s) need at least {needed}. Raise it, or leave it out."
            )
        if (values := method.largest_array(size, dimension)) > _MAX_ENSEMBLE_VALUES:
            raise ValueError(
                f"{size:,} particles in {dimension:,} dimensions need {values:,} values for each "
                f"copy of their state, and the limit is {_MAX_ENSEMBLE_VALUES:,}. Lower "
                "`num_particles`, or use `MFLD`, whose memory is linear in the dimension."
            )
        return size

    def start_of(
        self, problem: Problem, init_params: PyTree, chain_shape: tuple[int, ...]
    ) -> Start:
        if init_params is None:
            return problem.start_from(self.init_strategy)
        return problem.flatten(init_params, chain_shape, "`init_params`")

    def start_ensemble(
        self,
        key: Array,
        method: Method,
        problem: Problem,
        start: Start,
        num_warmup: int,
        size: int,
    ) -> Ensemble:
        with watching(problem.target.simulators, failures := FailureLog()):
            ensemble = life.start(key, method, problem.target, start, num_warmup, size)
            if not is_traced(ensemble) and int(ensemble.trouble) & Trouble.NO_START:
                problem.refuse_start(ensemble.particles.position, failures)
        return ensemble

    def scouts(self, method: Method, target: Target) -> bool:
        size = target.layout.size
        return self.find_modes and size <= scout.MAX_DIMENSION and method.scouting_budget(size) > 0

    def oracle(self, target: Target, *memory: Any) -> Oracle:
        return Oracle(target, self._differentiation is not None, *memory)

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: PyTree = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> EnsembleState:
        chain_shape = () if is_prng_key(rng_key) else (len(rng_key),)
        num_chains = int(np.prod(chain_shape))
        # Under `pmap` or `vmap` nothing can be inspected, so that is done outside.
        with jax.core.eval_context():
            problem = self.bind(model_args, model_kwargs, init_params, len(chain_shape), num_chains)
            method = self.method(problem.target)
            size = self.ensemble_size(method, problem.target.layout.size, num_chains)
            if is_traced(rng_key) and init_params is None:
                start = self.start_of(problem, None, chain_shape)
                if not (is_traced((problem.target, start)) or problem.target.simulators):
                    self.start_ensemble(new_key(0), method, problem, start, num_warmup, size)
            found, oracle = scout.Findings(), self.oracle(problem.target)
            if self.scouts(method, problem.target):
                budget = method.scouting_budget(oracle.dimension)
                found = scout_for_any_chain(oracle, problem, self.init_strategy, budget)
        start = self.start_of(problem, init_params, chain_shape)
        rng_key, key = _split(rng_key)
        may_move = found.is_multimodal or self.init_strategy is init_to_uniform
        if found.modes is not None and init_params is None and may_move:
            start = draw_from(jax.random.fold_in(key, 1), found.modes, size)
        if found.modes is not None and found.is_multimodal:
            method = method.charted(found.modes)
            size = self.ensemble_size(method, problem.target.layout.size, size)
        ensemble = self.start_ensemble(key, method, problem, start, num_warmup, size)
        ensemble = life.charge(ensemble, oracle.cost, life.trouble_of(found))
        return _pack(problem.target, ensemble, rng_key, self.model is not None)

    def _resume(self, state: EnsembleState, args: tuple, kwargs: dict | None) -> Target:
        chain_ndim = jnp.ndim(state.potential_energy)
        num_particles, stored = state.ensemble.particles.position.shape[-2:]
        target = self.bind(args, kwargs, state.z, chain_ndim, num_particles).target
        if stored != target.layout.size:
            raise ValueError(
                f"The state has {stored} latent values, but the model now has "
                f"{target.layout.size}. Set `mcmc.post_warmup_state = None` to warm up again."
            )
        return target

    def _method_for(self, target: Target, state: EnsembleState) -> Method:
        return matching(self.method(target), state.ensemble.warmup)

    def sample(
        self, state: EnsembleState, model_args: tuple, model_kwargs: dict | None
    ) -> EnsembleState:
        target = self._resume(state, model_args, model_kwargs)
        # A simulator's user counts its calls, and a Gibbs block's target moves in any case.
        goes_far = not (target.program.structure.calls_host or self._is_block)
        method = self._method_for(target, state)
        return _sample(method, target, state, self.model is not None, goes_far)

    def refresh(
        self, state: EnsembleState, model_args: tuple, model_kwargs: dict | None
    ) -> EnsembleState:
        """Recompute cached values after another Gibbs block has moved."""
        target = self._resume(state, model_args, model_kwargs)
        method = self._method_for(target, state)
        ensemble = life.refresh(method, target, _unpack(state), state.potential_energy.size)
        return _pack(target, ensemble, state.rng_key, self.model is not None)

    def wrap_model(self, wrapper: Callable) -> Self:
        if self.model is None:
            raise ValueError("A Gibbs block needs a `model`, not a `potential_fn`. Pass one.")
        kernel = copy.copy(self)
        kernel.model = wrapper(self.model)
        kernel.find_modes = False  # they would move with the other blocks
        kernel._is_block = True
        return kernel

    def postprocess_fn(self, model_args: tuple, model_kwargs: dict | None) -> Callable:
        if (model_fn := self.model) is None:
            return identity

        @jax.jit
        def constrain(z: dict[str, Any]) -> dict[str, Array]:
            if _CARRIED in z:
                return z[_CARRIED]
            model = BoundModel(model_fn, model_args, model_kwargs or {})
            missing = model.stand_ins(z)
            target = Target.trace(model.density, model.layout, differentiation=None)
            return target.program(target.layout.flatten(z | missing)).sites

        return constrain


@jax.jit
def _split(rng_key: Array) -> tuple[Array, Array]:
    """The next value of `state.rng_key`, in the same form, and one key to use now."""
    if is_prng_key(rng_key):
        following, key = jax.random.split(rng_key)
        return following, own_key(key)
    keys = jax.random.split(rng_key[0], len(rng_key) + 1)
    return keys[1:], own_key(keys[0])


@partial(jax.jit, static_argnames="has_sites")
def _pack(target: Target, ensemble: Ensemble, rng_key: Array, has_sites: bool) -> EnsembleState:
    vectorized = not is_prng_key(rng_key)
    num_chains = len(rng_key) if vectorized else 1
    chains = ensemble.particles.take(slice(num_chains))
    z = target.layout.unflatten(chains.position)
    if has_sites and target.carries_sites:
        z[_CARRIED] = chains.sites
    fields = {"z": z, **chain_fields(ensemble, num_chains)}
    if vectorized:  # NumPyro swaps the first two axes of whatever it collects
        ensemble = jax.tree.map(lambda leaf: leaf[None], ensemble)
    else:
        fields = jax.tree.map(lambda leaf: leaf[0], fields)
    return EnsembleState(**fields, rng_key=rng_key, ensemble=ensemble)


def _unpack(state: EnsembleState) -> Ensemble:
    vectorized = jnp.ndim(state.potential_energy) > 0
    return jax.tree.map(lambda leaf: leaf[0], state.ensemble) if vectorized else state.ensemble


@partial(jax.jit, static_argnames=("has_sites", "goes_far"))
def _sample(
    method: Method, target: Target, state: EnsembleState, has_sites: bool, goes_far: bool
) -> EnsembleState:
    rng_key, key = _split(state.rng_key)
    ensemble = _unpack(state)
    suspect = ensemble.checksum != target.checksum()
    ensemble = when(suspect, partial(life.check_data, method, target), ensemble)
    warming = ensemble.is_warming_up
    ensemble = when(warming, partial(life.warm_up, key, method, target), ensemble)
    move = life.advance_far if goes_far and method.is_exact else life.advance
    advance = partial(move, key, method, target, num_chains=state.potential_energy.size)
    return _pack(target, announce(when(~warming, advance, ensemble)), rng_key, has_sites)


def get_particles(mcmc: MCMC) -> PyTree:
    """One final ensemble of a run, constrained: `{site: (num_particles, ...)}`.

    If the run had several ensembles, this is the first. Particles that were not reported as chains
    are where they were when warm-up settled.
    """
    kernel, state = mcmc.sampler, mcmc.last_state
    if not isinstance(kernel, EnsembleKernel):
        raise TypeError(f"{type(kernel).__name__} has no particles. Use `mcmc.get_samples()`.")
    if state is None:
        raise ValueError("There are no particles yet. Call `mcmc.run(...)` first.")
    first = (0,) * jnp.ndim(state.ensemble.iteration)
    particles = jax.tree.map(lambda leaf: np.asarray(leaf)[first], state.ensemble.particles)
    target = kernel.bind(mcmc._args, mcmc._kwargs, state.z, jnp.ndim(state.potential_energy)).target
    return jax.jit(type(target).constrain)(target, particles)
