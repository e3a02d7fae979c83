"""What the user gave (a model or a `potential_fn`, data, starts), checked and traced."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import init_to_median, init_to_uniform, init_to_value

from cbsample.keys import EXAMPLE_KEY
from cbsample.particles import PyTree
from cbsample.simulators.failures import FailureLog
from cbsample.targets.model import BoundModel
from cbsample.targets.program import Program
from cbsample.targets.simulated import SimulatedTarget
from cbsample.targets.starts import Start
from cbsample.targets.target import Layout, Target


def is_traced(values: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def layout_of(point: PyTree, batch_ndim: int, source: str) -> Layout:
    layout = Layout.of(point, batch_ndim)
    if layout.size == 0:
        raise ValueError(
            f"With `{source}`, the shape of a point is unknown. Pass one as "
            "`run(..., init_params=...)`."
        )
    return layout


def _unconstrain(model: BoundModel, samples: PyTree) -> Array:
    if not hasattr(samples, "keys") or model.value_shapes.keys() - samples.keys():
        raise ValueError(
            f"`samples` must be a dict with the latent sites {sorted(model.value_shapes)}, as from "
            "`mcmc.get_samples()`."
        )
    latent = {name: np.asarray(samples[name]) for name in model.value_shapes}
    name, shape = next(iter(model.value_shapes.items()))
    leading = latent[name].shape[: max(latent[name].ndim - len(shape), 0)]
    for name, shape in model.value_shapes.items():
        if not leading or latent[name].shape != (*leading, *shape):
            raise ValueError(
                f"Site '{name}' has shape {shape}, but its samples have {latent[name].shape}. Give "
                "every site the same leading axes, for the draws."
            )
    layout = Layout.of(latent, len(leading))
    rows = layout.flatten(latent, leading).reshape(-1, layout.size)
    point = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
    return Program.trace(lambda row: model.unconstrain(layout.unflatten(row)), point).map(rows)


def _plausible_start(
    target: SimulatedTarget, usual: Callable, from_prior: Callable, key: Array
) -> Array:
    """NumPyro's usual start, unless the prior rules it out: a simulator may not run there at all.

    The prior is not the first choice, because a vague one's draws are absurd.
    """
    points = jnp.stack([usual(key), from_prior(key)])
    first, second = target.known(points).prior
    return jnp.where(first > second + 4 + target.layout.size / 2, points[1], points[0])


class Problem:
    """The target of one run, and the model that it came from, if any."""

    def __init__(self, target: Target, model: BoundModel | None = None) -> None:
        self.target, self.model = target, model

    def flatten(self, values: PyTree, batch_shape: tuple[int, ...], name: str) -> Array:
        """Unconstrained values as rows, after checking them against the target's layout."""
        layout = self.target.layout
        expected = layout.unflatten(np.empty((*batch_shape, layout.size)))
        shapes = [jax.tree.map(np.shape, tree) for tree in (values, expected)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{name} has shapes {shapes[0]}, but the unconstrained latent sites have "
                f"{shapes[1]}. To start only some sites, or on the constrained scale, use "
                "`init_strategy=init_to_value(values=...)`."
            )
        if not is_traced(values):
            for path, leaf in jax.tree.leaves_with_path(values):
                if not np.all(np.isfinite(leaf)):
                    where = jax.tree_util.keystr(path)
                    raise ValueError(f"{name}{where} contains NaN or infinity. Give finite values.")
        return layout.flatten(values, batch_shape).reshape(-1, layout.size)

    def unconstrain(self, samples: PyTree) -> Array:
        """Draws as flat rows. Without a model, they have one leading axis."""
        if self.model is not None:
            return _unconstrain(self.model, samples)
        return self.target.layout.flatten(samples, (len(jax.tree.leaves(samples)[0]),))

    def start_from(self, strategy: Callable) -> Start:
        model = self.model
        assert model is not None
        is_default, strategy = strategy is init_to_uniform, partial(strategy)
        if strategy.func is init_to_value:
            unknown = sorted(strategy.keywords.get("values", {}).keys() - model.site_names)
            if unknown:
                raise ValueError(
                    f"`init_to_value` names {unknown}, which the model does not have. "
                    f"Use its latent sites: {sorted(model.latent_shapes)}."
                )
        if strategy.func is init_to_uniform:  # one flat draw compiles faster than one for each site
            radius = strategy.keywords.get("radius", 2)
            draw: Any = partial(
                jax.random.uniform, shape=(model.layout.size,), minval=-radius, maxval=radius
            )
        else:
            draw = partial(model.draw_start, strategy)
        if is_default and isinstance(self.target, SimulatedTarget):
            from_prior = partial(model.draw_start, init_to_median(num_samples=3))
            draw = partial(_plausible_start, self.target, draw, from_prior)
        return Program.trace(draw, EXAMPLE_KEY)

    def refuse_start(self, position: Array, failures: FailureLog) -> NoReturn:
        """Raise the reason why these starts, like all the others, are invalid."""
        if failures.count:
            raise ValueError(
                f"No valid starting point was found, and the simulator failed {failures.count} "
                "times. Mend it, or start where it runs with `init_params` or "
                f"`init_strategy=init_to_value(values=...)`.\n{failures.kept[0]}"
            )
        cause = None if self.model is None else self.model.explain_invalid(position[0])
        if cause is None:
            point = jax.jit(type(self.target).evaluate_as_is)(self.target, position)
            potential, gradient = point.potential[0], point.gradient
            remedy = self.model.remedy() if self.model else "Check it, and `init_params`."
            cause = f"The {self.target.value_name} is {potential}. {remedy}"
            if jnp.isfinite(potential):
                gradients = jax.tree.leaves_with_path(self.target.layout.unflatten(gradient))
                sites = [path for path, leaf in gradients if not jnp.all(jnp.isfinite(leaf))]
                names = ", ".join(f"z{jax.tree_util.keystr(path)}" for path in sites)
                cause = (
                    f"The gradient is not finite in {names}. {remedy} {self.target.gradient_hint}"
                )
        raise ValueError(f"No valid starting point was found. {cause}")
