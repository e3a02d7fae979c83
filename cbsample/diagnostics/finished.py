"""A finished run of either driver, read in one way. Nothing here calls a simulator."""

from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC

from cbsample.diagnostics import history
from cbsample.diagnostics.quantities import by_site
from cbsample.kernels.base import EnsembleKernel
from cbsample.kernels.ensemble import Trouble
from cbsample.methods.base import Method
from cbsample.particles import Particles, PyTree
from cbsample.simulators.failures import Failure
from cbsample.targets.problem import Problem
from cbsample.targets.target import Target


class FinishedRun:
    def __init__(self, mcmc: MCMC, problem: Problem | None = None) -> None:
        if not isinstance(getattr(mcmc, "sampler", None), EnsembleKernel):
            found = type(getattr(mcmc, "sampler", mcmc)).__name__
            raise TypeError(
                f"This needs the `MCMC` object of a `CBS`, `MFLD` or `KSDMFLD` run, but got a "
                f"{found}. For other samplers, use `arviz.from_numpyro`."
            )
        if mcmc.last_state is None:
            raise ValueError("There is no run to look at yet. Call `mcmc.run(...)` first.")
        self.mcmc, self.kernel, self._problem = mcmc, mcmc.sampler, problem
        self.is_stock = not hasattr(mcmc, "_history")
        stacked = mcmc.last_state.ensemble
        extra_axes = np.ndim(stacked.iteration)
        self.ensembles = jax.tree.map(
            lambda leaf: np.asarray(leaf).reshape(stacked.iteration.size, *leaf.shape[extra_axes:]),
            stacked,
        )
        self.num_ensembles = len(self.ensembles.iteration)
        num_chains = np.size(mcmc.last_state.i)
        self.ensemble_of_chain = np.arange(num_chains) * self.num_ensembles // num_chains
        self.trouble = Trouble(int(np.bitwise_or.reduce(self.ensembles.trouble)))

    @property
    def problem(self) -> Problem:
        if self._problem is None:
            self._problem = self.bind()
        return self._problem

    def bind(self) -> Problem:
        mcmc, size = self.mcmc, self.ensembles.particles.position.shape[1]
        state = mcmc.last_state
        return self.kernel.bind(mcmc._args, mcmc._kwargs, state.z, np.ndim(state.i), size)

    @cached_property
    def method(self) -> Method:
        return self.kernel.method(self.problem.target)

    @property
    def has_sampled(self) -> bool:
        if self.is_stock:  # after `warmup` alone, NumPyro holds an array of zeros
            return bool(np.all(self.ensembles.iteration > self.ensembles.num_warmup))
        return self.mcmc._states is not None

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The draws under "z", and the other fields that were collected: (chain, draw, ...)."""
        if not self.has_sampled:
            raise ValueError(
                "The sampler has only warmed up, and what `collect_warmup` keeps is no sample. "
                "Call `mcmc.run(...)` for draws."
            )
        return jax.tree.map(np.asarray, self.mcmc._states)

    @property
    def draws(self) -> PyTree:
        return self.fields["z"]

    @property
    def num_draws(self) -> int:
        return jax.tree.leaves(self.fields)[0].shape[1]

    def spread_out(self, count: int) -> dict[str, Any]:
        """Up to `count` evenly spaced draws of all the fields, chain after chain."""
        total = len(self.ensemble_of_chain) * self.num_draws
        rows = np.linspace(0, total - 1, min(count, total)).round().astype(int)
        return jax.tree.map(itemgetter(divmod(rows, max(self.num_draws, 1))), self.fields)

    @property
    def lacks_sites(self) -> list[str]:
        """The latent sites that `extra_fields` dropped."""
        model = self.problem.model
        return sorted(model.latent_shapes.keys() - self.draws.keys()) if model else []

    @property
    def failures(self) -> list[Failure]:
        if not self.is_stock:
            return self.mcmc.failures
        return [failure for box in self.problem.target.simulators for failure in box.logs[0].kept]

    @property
    def has_history(self) -> bool:
        return not self.is_stock and bool(self.mcmc._history)

    def warmup_history(self) -> list[history.Snapshots]:
        if self.is_stock:
            raise ValueError(
                "NumPyro's `MCMC` keeps no history of the ensemble's warm-up. "
                "Run the kernel with `cbsample.MCMC`, which does."
            )
        if not self.has_history:
            raise ValueError(
                "This `MCMC` took no step of warm-up. "
                "Leave out `num_warmup` and `post_warmup_state`, or raise `max_seconds`."
            )
        return history.by_ensemble(self.mcmc._history)

    def final_particles(self) -> PyTree:
        """Constrained, as (ensemble, particle, ...)."""
        return jax.device_get(_constrain_each(self.problem.target, self.ensembles.particles))

    def sites_at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """The sites at points with any leading axes. With a simulator, only the latent ones."""
        target, model = self.problem.target, self.problem.model
        if model is None:
            return by_site(target.layout.unflatten(position))
        names = tuple(model.latent_shapes) if target.carries_sites else None
        sites = by_site(_sites(target, position.reshape(-1, position.shape[-1]), names))
        return {
            name: np.asarray(x).reshape(position.shape[:-1] + x.shape[1:])
            for name, x in sites.items()
        }


@jax.jit
def _constrain_each(target: Target, particles: Particles) -> PyTree:
    return jax.lax.map(target.constrain, particles)


@partial(jax.jit, static_argnames="names")
def _sites(target: Target, position: Array, names: tuple[str, ...] | None) -> PyTree:
    if names is None:
        return target.constrain(Particles(position, position[:, 0]))
    sites = target.program.map(position).sites  # XLA drops a call whose result is not used
    return {name: sites[name] for name in names}
