"""A target that can also carry a function of its scores and sites back to the positions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from cbsample.particles import Particles, PyTree
from cbsample.targets.program import Program
from cbsample.targets.target import (
    Density,
    Differentiation,
    Layout,
    Target,
    differentiate,
    trace_derivative,
)


def _quantities(sites: PyTree, layout: Layout) -> tuple[Array, Array]:
    """One point's reported real values, flat: those of latent sites, then deterministic ones."""
    latent = layout.unflatten(jnp.zeros(layout.size))
    groups: list[PyTree] = [sites, {}]
    if isinstance(sites, dict):
        groups = [{n: x for n, x in sites.items() if (n in latent) == own} for own in (True, False)]

    def flat(group: PyTree) -> Array:
        leaves = map(jnp.ravel, jax.tree.leaves(group))
        real = [leaf.astype(float) for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
        return jnp.concatenate([jnp.zeros(0), *real])

    return flat(groups[0]), flat(groups[1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SmoothTarget(Target):
    pullback: Program

    @classmethod
    def trace(
        cls, density: Density, layout: Layout, differentiation: Differentiation
    ) -> SmoothTarget:
        target = Target.trace(density, layout, differentiation)

        def flat_density(position: Array) -> tuple[Array, PyTree]:
            return density(layout.unflatten(position))

        def pull_back(position: Array, on_gradient: Array, on_quantities: tuple) -> Array:
            def main_part(position: Array) -> Array:
                point = differentiate(flat_density, differentiation)(position)
                latent = _quantities(point.sites, layout)[0]
                return jnp.sum(point.gradient * on_gradient) + jnp.sum(latent * on_quantities[0])

            def derived_part(position: Array) -> Array:
                return jnp.sum(_quantities(flat_density(position)[1], layout)[1] * on_quantities[1])

            derivative = jax.grad if differentiation == "reverse" else jax.jacfwd
            pulled = derivative(main_part)(position)
            if on_quantities[1].size:
                # A deterministic site may be undefined, which must not spoil the rest.
                pulled += jnp.nan_to_num(derivative(derived_part)(position), posinf=0, neginf=0)
            return pulled

        point = jnp.zeros(layout.size)
        quantities = jax.eval_shape(lambda: _quantities(target.program(point).sites, layout))
        program = trace_derivative(
            lambda position, *_: flat_density(position),
            pull_back,
            (point, point, quantities),
            "JAX cannot differentiate the model twice, which `KSDMFLD` needs. Use `MFLD`.",
        )
        return cls(target.program, layout, program)

    def quantities(self, particles: Particles) -> tuple[Array, Array]:
        return jax.vmap(lambda sites: _quantities(sites, self.layout))(self.constrain(particles))

    def pull_back(self, position: Array, on_gradient: Array, on_quantities: tuple) -> Array:
        """Each particle's Hessian × `on_gradient` + (quantities' Jacobian)ᵀ × `on_quantities`."""
        return self.pullback.map((position, on_gradient, on_quantities))
