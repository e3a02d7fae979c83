"""NumPyro's `MCMCKernel` contract, written once for every method.

A kernel holds options only. It traces the model from the arguments of each call, so it never
samples stale data, and it pickles as it is.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import MCMC
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import identity, is_prng_key

from cbsample.errors import check_optional_count
from cbsample.kernels import ensemble as life
from cbsample.kernels.ensemble import Ensemble, Method, Trouble
from cbsample.kernels.state import EnsembleState, announce, chain_fields
from cbsample.particles import PyTree, when
from cbsample.targets.model import BoundModel
from cbsample.targets.problem import Problem, is_traced
from cbsample.targets.starts import Start
from cbsample.targets.target import Differentiation, Target

# `postprocess_fn` is given only `z`, so values that the particles carry travel under this key.
_CARRIED = "_carried_sites"
_MAX_ENSEMBLE_VALUES = 2**27


class EnsembleKernel(MCMCKernel):
    """Runs one ensemble, and reports one of its particles for each key that it is given."""

    def __init__(
        self,
        model: Callable | None,
        potential_fn: Callable | None,
        num_particles: int | None,
        init_strategy: Callable,
        differentiation: Differentiation,
    ) -> None:
        if (model is None) == (potential_fn is None):
            raise ValueError("Pass exactly one of `model` and `potential_fn`.")
        given = {"model": model, "potential_fn": potential_fn}
        functions = {name: value for name, value in given.items() if value is not None}
        for name, value in {**functions, "init_strategy": init_strategy}.items():
            if not callable(value):
                raise TypeError(f"`{name}` must be a function, but it is {value!r}.")
        self.model = model
        self.potential_fn = potential_fn
        self.num_particles = check_optional_count("num_particles", num_particles, 2)
        self.init_strategy = init_strategy
        self._differentiation = differentiation

    @abstractmethod
    def method(self) -> Method: ...

    @property
    def _sample_fn(self) -> Callable:
        """NumPyro repeats `init` on resuming unless this is set. `sample` never needs `init`."""
        return self.sample

    @property
    def sample_field(self) -> str:
        return "z"

    def get_diagnostics_str(self, state: EnsembleState) -> str:
        return "" if np.all(np.asarray(state.settled)) else "not settled"

    def bind(self, args: tuple, kwargs: dict | None, point: PyTree, batch_ndim: int) -> Problem:
        model = None if self.model is None else BoundModel(self.model, args, kwargs or {})
        return Problem(model, self.potential_fn, point, batch_ndim, self._differentiation)

    def ensemble_size(self, dimension: int, num_chains: int) -> int:
        method = self.method()
        size = self.num_particles or max(method.default_num_particles(dimension), num_chains)
        needed = max(method.min_num_particles(dimension), num_chains)
        if size < needed:
            raise ValueError(
                f"`num_particles` is {size}, but {num_chains} chain(s) in {dimension} "
                f"dimension(s) need at least {needed}. Raise it, or leave it out."
            )
        if size * dimension > _MAX_ENSEMBLE_VALUES:
            raise ValueError(
                f"{size:,} particles in {dimension:,} dimensions need {size * dimension:,} values "
                f"for each copy, and the limit is {_MAX_ENSEMBLE_VALUES:,}. Lower `num_particles`, "
                "or use `MFLD`, whose memory is linear in the dimension."
            )
        return size

    def start_of(
        self, problem: Problem, init_params: PyTree, chain_shape: tuple[int, ...]
    ) -> Start:
        if init_params is None:
            return problem.start_from(self.init_strategy)
        return problem.flatten(init_params, chain_shape, "`init_params`")

    def start_ensemble(
        self, key: Array, problem: Problem, start: Start, num_warmup: int, num_chains: int
    ) -> Ensemble:
        size = self.ensemble_size(problem.target.layout.size, num_chains)
        ensemble = life.start(key, self.method(), problem.target, start, num_warmup, size)
        if not is_traced(ensemble) and int(ensemble.trouble) & Trouble.NO_START:
            problem.refuse_start(ensemble.particles.position[0])
        return ensemble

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
        if is_traced(rng_key) and init_params is None:
            # Under `pmap` or `vmap` the real start cannot be inspected, so try one outside.
            with jax.core.eval_context():
                problem = self.bind(model_args, model_kwargs, None, 0)
                start = self.start_of(problem, None, chain_shape)
                if not is_traced((problem.target, start)):
                    self.start_ensemble(jax.random.key(0), problem, start, num_warmup, num_chains)
        problem = self.bind(model_args, model_kwargs, init_params, len(chain_shape))
        start = self.start_of(problem, init_params, chain_shape)
        rng_key, key = _split(rng_key)
        ensemble = self.start_ensemble(key, problem, start, num_warmup, num_chains)
        return _pack(problem.target, ensemble, rng_key, self.model is not None)

    def _resume(self, state: EnsembleState, args: tuple, kwargs: dict | None) -> Target:
        chain_shape = jnp.shape(state.potential_energy)
        target = self.bind(args, kwargs, state.z, len(chain_shape)).target
        stored = state.ensemble.particles.position.shape[-1]
        if stored != target.layout.size:
            raise ValueError(
                f"The state has {stored} latent values, but the model now has "
                f"{target.layout.size}. Set `mcmc.post_warmup_state = None` to warm up again."
            )
        return target

    def sample(
        self, state: EnsembleState, model_args: tuple, model_kwargs: dict | None
    ) -> EnsembleState:
        target = self._resume(state, model_args, model_kwargs)
        return _sample(self.method(), target, state, self.model is not None)

    def refresh(
        self, state: EnsembleState, model_args: tuple, model_kwargs: dict | None
    ) -> EnsembleState:
        """Recompute cached values after another Gibbs block has moved."""
        target = self._resume(state, model_args, model_kwargs)
        ensemble = life.refresh(self.method(), target, _unpack(state), state.potential_energy.size)
        return _pack(target, ensemble, state.rng_key, self.model is not None)

    def wrap_model(self, wrapper: Callable) -> Self:
        if self.model is None:
            raise ValueError("A Gibbs block needs a `model`, not a `potential_fn`. Pass one.")
        kernel = copy.copy(self)
        kernel.model = wrapper(self.model)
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


def as_typed_key(key: Array) -> Array:
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)


@jax.jit
def _split(rng_key: Array) -> tuple[Array, Array]:
    """The next value of `state.rng_key`, in the same form, and one key to use now."""
    if is_prng_key(rng_key):
        following, key = jax.random.split(rng_key)
        return following, as_typed_key(key)
    keys = jax.random.split(rng_key[0], len(rng_key) + 1)
    return keys[1:], as_typed_key(keys[0])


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


@partial(jax.jit, static_argnames="has_sites")
def _sample(method: Method, target: Target, state: EnsembleState, has_sites: bool) -> EnsembleState:
    rng_key, key = _split(state.rng_key)
    ensemble = _unpack(state)
    suspect = ensemble.checksum != target.program.checksum()
    ensemble = when(suspect, partial(life.check_data, target), ensemble)
    warming = ensemble.is_warming_up
    ensemble = when(warming, partial(life.warm_up, key, method, target), ensemble)
    advance = partial(life.advance, key, method, target, num_chains=state.potential_energy.size)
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
    return jax.jit(Target.constrain)(target, particles)
