"""A target whose potential calls a simulator, so that each evaluation is dear and may fail."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.particles import Known, Outcome, Particles
from cbsample.targets.target import Density, Differentiation, Layout, Target, mark_invalid


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SimulatedTarget(Target):
    @classmethod
    def trace(cls, density: Density, layout: Layout, differentiation: Differentiation) -> Target:
        """A plain `Target`, if the density turns out to call no simulator."""
        target = Target.trace(density, layout, differentiation)
        return cls(target.program, layout) if target.simulators else target

    @jax.jit
    def known(self, position: Array) -> Known:
        found = self.program.map(position, mode="known_terms")
        prior = mark_invalid(Particles(position, found.potential)).potential
        natural = self.layout.unflatten(position)
        if isinstance(natural, dict):  # a simplex has more values than dimensions, so it stays
            natural |= {
                name: found.sites[name]
                for name, free in natural.items()
                if jax.tree.map(jnp.shape, found.sites[name]) == jax.tree.map(jnp.shape, free)
            }
        return Known(prior, self.layout.flatten(natural, position.shape[:1]))

    def evaluate_as_is(self, position: Array) -> Particles:
        """A position of NaN costs no call."""
        is_real = jnp.all(jnp.isfinite(position), axis=1)
        # On NaN, a loop in the model might never end.
        real = jnp.where(is_real[:, None], position, jnp.nan_to_num(position[jnp.argmax(is_real)]))
        allowed = is_real & jnp.isfinite(self.known(real).prior)
        found, outcome = self.program.map((real, allowed), mode="simulate")
        # The model may have hidden the NaN that a failed or skipped call gives.
        potential = jnp.where(allowed & (outcome != Outcome.FAILED), found.potential, jnp.inf)
        return found._replace(position=position, potential=potential, outcome=outcome)
