"""A NumPyro model bound to its arguments: its sites, its density, and why it may be invalid."""

import importlib.util
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import constrain_fn, potential_energy
from numpyro.ops.provenance import eval_provenance

from cbsample.targets import plates
from cbsample.targets.plates import Site
from cbsample.targets.rows import Rows
from cbsample.targets.target import Layout


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _is_continuous_latent(site: Site) -> bool:
    return is_latent(site) and not site["fn"].support.is_discrete


def _placeholder(site: Site) -> Array | None:
    """Any value in a latent site's support. Improper priors cannot be sampled for one."""
    if not _is_continuous_latent(site) or site["value"] is not None:
        return None
    if isinstance(site["fn"], dist.Delta):
        raise ValueError(
            f"Latent site '{site['name']}' has a Delta distribution, so it cannot move. "
            "Record it with `numpyro.deterministic` instead."
        )
    try:
        transform = biject_to(site["fn"].support)
    except NotImplementedError:
        raise ValueError(
            f"Latent site '{site['name']}' has support {site['fn'].support}, which NumPyro cannot "
            "map to unconstrained space. Reparameterize it with `numpyro.handlers.reparam`."
        ) from None
    shape = site["kwargs"].get("sample_shape", ()) + transform.inverse_shape(site["fn"].shape())
    return transform(jnp.zeros(shape))


def _is_improper(prior: Any) -> bool:
    if isinstance(prior, dist.MaskedDistribution | dist.ImproperUniform):
        return True
    return hasattr(prior, "base_dist") and _is_improper(prior.base_dist)


def _is_interval(support: Any) -> bool:
    support = getattr(support, "base_constraint", support)
    return hasattr(support, "lower_bound") and hasattr(support, "upper_bound")


def _check_supported(site: Site) -> None:
    name = site["name"]
    if not is_latent(site) or _is_continuous_latent(site):
        return
    if not site["fn"].has_enumerate_support or site["infer"].get("enumerate") == "sequential":
        raise ValueError(
            f"Latent site '{name}' is discrete and cannot be enumerated in parallel. Pass its "
            "data with `obs=`, sum it out in the model, or give it a finite support."
        )
    if importlib.util.find_spec("funsor") is None:
        raise ImportError(
            f"Latent site '{name}' is discrete, and summing it out needs funsor. "
            "Run `pip install funsor`, or pass the site's data with `obs=`."
        )


def _on_first_batch(model: Callable, args: tuple, kwargs: dict[str, Any]) -> Callable:
    return handlers.substitute(partial(model, *args, **kwargs), substitute_fn=plates.first_batch)


class BoundModel:
    """A model with its arguments left concrete, and only the latent values abstract."""

    def __init__(self, model: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        self._model: Callable = _on_first_batch(model, args, kwargs)
        self._arguments = {f"argument {i + 1}": value for i, value in enumerate(args)}
        self._arguments |= {f"argument '{name}'": value for name, value in kwargs.items()}
        self.latent_shapes: dict[str, tuple[int, ...]] = {}  # unconstrained
        self.value_shapes: dict[str, tuple[int, ...]] = {}  # constrained
        self.improper: set[str] = set()
        self.bounded: set[str] = set()  # on both sides
        self._deterministic: list[str] = []
        self.site_names: set[str] = set()
        self._enumerates = False
        self._plate_depth = 0
        self.subsampled: dict[str, Rows] = {}
        # Abstractly, because a concrete placeholder could fail the model's argument checks.
        jax.eval_shape(lambda: self._inspect())
        if not sum(map(np.prod, self.latent_shapes.values())):
            raise ValueError(
                "The model has no continuous latent site, so there is nothing to sample. "
                "Give it a `numpyro.sample` statement without `obs=`."
            )
        self.layout = Layout.of({name: np.empty(s) for name, s in self.latent_shapes.items()})
        if self.subsampled:
            self._model = _on_first_batch(model, *plates.indexable((args, kwargs)))
            self._drop_batch_deterministics()

    @property
    def reported(self) -> set[str]:
        return {*self.latent_shapes, *self._deterministic}

    def _trace(self, substitute_fn: Callable, key: Array | int = 0) -> dict[str, Site]:
        seeded = handlers.seed(self._model, key)
        return handlers.trace(handlers.substitute(seeded, substitute_fn=substitute_fn)).get_trace()

    def _inspect(self) -> None:
        with plates.RefuseHiddenSubsampling():
            trace = self._trace(_placeholder)
        self.subsampled = plates.find_subsampled(trace)
        for name, site in trace.items():
            _check_supported(site)
            self.site_names.add(name)
            if site["type"] == "sample":
                dims = [-frame.dim for frame in site["cond_indep_stack"] if frame.dim is not None]
                self._plate_depth = max([self._plate_depth, *dims])
            if _is_continuous_latent(site):
                shape = jnp.shape(site["value"])
                self.latent_shapes[name] = biject_to(site["fn"].support).inverse_shape(shape)
                self.value_shapes[name] = shape
                if _is_improper(site["fn"]):
                    self.improper.add(name)
                if _is_interval(site["fn"].support):
                    self.bounded.add(name)
            elif is_latent(site):
                self._enumerates = True
            elif site["type"] == "deterministic":
                self._deterministic.append(name)

    def _drop_batch_deterministics(self) -> None:
        """A deterministic site that depends on the batch is not a function of the draw."""
        batch = tuple(rows.first_batch() for rows in self.subsampled.values())
        try:
            sources = eval_provenance(
                lambda point, batch: self.batch_density(point, batch, 1.0)[1],
                point=self.layout.unflatten(jnp.zeros(self.layout.size)),
                batch=batch,
            )
        except jax.errors.TracerArrayConversionError as error:
            raise ValueError(
                f"The rows of plate '{next(iter(self.subsampled))}' can only index JAX arrays. "
                "Pass the data to the model as arrays, or wrap them in `jnp.asarray`."
            ) from error
        self._deterministic = [
            name
            for name in self._deterministic
            if not any("batch" in used for used in jax.tree.leaves(sources[name]))
        ]

    def density(self, unconstrained: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        """The potential, and the values of the latent and deterministic sites."""
        if self._enumerates:
            return self._enumerated_density(unconstrained)
        return self._density(self._model, unconstrained)

    def batch_density(
        self, unconstrained: dict[str, Array], batch: tuple[Array, ...], num_rows: Array | float
    ) -> tuple[Array, dict[str, Array]]:
        """The same from these rows of each subsampled plate, counted as up to `num_rows`."""
        weights = {n: jnp.minimum(num_rows / rows.size, 1) for n, rows in self.subsampled.items()}
        model = plates.OnBatch(self._model, dict(zip(self.subsampled, batch, strict=True)), weights)
        # What the model computes from all the data is computed now, and not at each step.
        with jax.ensure_compile_time_eval():
            return self._density(model, unconstrained)

    def _density(
        self, model: Callable, unconstrained: dict[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        recorder = handlers.trace(model)
        with handlers.seed(rng_seed=0):  # for `numpyro.param` initializers and `prng_key`
            potential = potential_energy(recorder, (), {}, unconstrained)
        names = [*self.latent_shapes, *self._deterministic]
        return potential, {name: recorder.trace[name]["value"] for name in names}

    def _enumerated_density(
        self, unconstrained: dict[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        from numpyro.contrib.funsor import config_enumerate, enum

        recorder = handlers.trace(self._model)
        model = enum(config_enumerate(recorder), -self._plate_depth - 1)
        with handlers.seed(rng_seed=0):
            potential = potential_energy(model, (), {}, unconstrained, enum=True)
        # A replay draws the discrete sites from their prior, so what depends on them is not a draw.
        sources = eval_provenance(self._replay, unconstrained=unconstrained, key=jax.random.key(0))

        def recorded(name: str, replayed: Array) -> Array:
            """The replay's value would cost a second call of a simulator."""
            value = recorder.trace.get(name, {}).get("value", replayed)
            is_same = jax.tree.map(jnp.shape, value) == jax.tree.map(jnp.shape, replayed)
            return value if is_same and name not in unconstrained else replayed

        return potential, {
            name: recorded(name, value)
            for name, value in self._replay(unconstrained).items()
            if not any("key" in used for used in jax.tree.leaves(sources[name]))
            or name in unconstrained
        }

    def _replay(self, unconstrained: dict[str, Array], key: Array | int = 0) -> dict[str, Array]:
        seeded = handlers.seed(self._model, key)
        return constrain_fn(seeded, (), {}, unconstrained, return_deterministic=True)

    def stand_ins(self, given: dict[str, Array]) -> dict[str, Array]:
        """Values for the other latent sites, when a Gibbs block constrains only its own."""
        others = {n: jnp.zeros(shape) for n, shape in self.latent_shapes.items() if n not in given}
        if others:
            sources = eval_provenance(
                lambda own, others: self._replay(own | others), own=given, others=others
            )
            if dependent := [name for name in given if "others" in sources[name]]:
                raise ValueError(
                    f"The support of {dependent} depends on a site in another Gibbs block. "
                    "Put them in one block."
                )
        return others

    def draw_start(self, strategy: Callable, key: Array) -> Array:
        """One flat, unconstrained point from a NumPyro `init_strategy`."""

        def start_value(site: Site) -> Array | None:
            value = strategy(site) if _is_continuous_latent(site) else None
            if value is None:
                return None
            value, shape = jnp.asarray(value, float), self.value_shapes[site["name"]]
            if "_scan_current_index" in site["infer"]:
                return value  # one step's value, or the whole series
            try:
                return jnp.broadcast_to(value, shape)
            except ValueError:
                raise ValueError(
                    f"`init_strategy` gives site '{site['name']}' a value of shape {value.shape}. "
                    f"Give it one of the site's shape, {shape}."
                ) from None

        trace = self._trace(start_value, key)
        sites = {name: trace[name] for name in self.latent_shapes}
        return self.layout.flatten(
            {name: biject_to(site["fn"].support).inv(site["value"]) for name, site in sites.items()}
        )

    def draw_prior(self, key: Array) -> Array:
        """One flat, unconstrained point. Sites with improper priors are at the origin."""

        def draw(site: Site) -> Array | None:
            if site["name"] not in self.improper:
                with suppress(Exception):  # some priors cannot be drawn from, and it is only a hint
                    return site["fn"](**site["kwargs"])
            self.improper.add(site["name"])
            return _placeholder(site)

        return self.draw_start(draw, key)

    def unconstrain(self, values: dict[str, Array]) -> Array:
        """One draw's latent sites, as a flat unconstrained point."""
        return self.draw_start(lambda site: values[site["name"]], jax.random.key(0))

    def explain_invalid(self, position: Array) -> str | None:
        """Name the site whose density is not finite at `position`, if there is one."""

        @jax.jit
        def check(position: Array) -> OrderedDict[str, tuple]:
            values = self._replay(self.layout.unflatten(position))
            trace = self._trace(lambda site: values.get(site["name"]) if is_latent(site) else None)
            samples = [site for site in trace.values() if site["type"] == "sample"]
            return OrderedDict((site["name"], _site_checks(site)) for site in samples)

        for name, checks in check(position).items():
            finite_value, in_support, finite_density = checks
            is_sampled = name in self.latent_shapes
            if is_sampled and not finite_value:
                return f"The start of site '{name}' is outside its support. Start it inside."
            if finite_density:
                continue
            if not finite_value:
                return (
                    f"The data of site '{name}' contain NaN or infinite values. Drop those rows, "
                    "or replace them and leave them out with `numpyro.handlers.mask`."
                )
            if not (is_sampled or in_support):
                return (
                    f"The data of site '{name}' lie outside the support of its distribution. Check "
                    "the data, or if the support depends on a latent site, start where it covers "
                    "them with `init_strategy=init_to_value(values=...)`."
                )
            return f"The log density of site '{name}' is not finite. {self.remedy()}"
        return None

    def remedy(self) -> str:
        """What to do about a density or gradient that is not finite."""
        for label, value in self._arguments.items():
            if any(map(_has_nan, jax.tree.leaves(value))):
                return f"The model's {label} contains NaN: drop or fill in those values."
        return (
            "Check the data and the distribution's parameters, or start where they are valid "
            "with `init_strategy=init_to_value(values=...)`."
        )


def _site_checks(site: Site) -> tuple[Array, Array, Array]:
    value, distribution = site["value"], site["fn"]
    return (
        jnp.all(jnp.isfinite(value)),
        jnp.all(distribution.support(value)),
        jnp.all(jnp.isfinite(distribution.log_prob(value))),
    )


def _has_nan(value: Any) -> bool:
    array = np.asarray(value)
    return bool(np.any(array != array))  # unlike isnan, this accepts strings and objects
