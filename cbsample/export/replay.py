"""A model run again on all its rows: for its plates, its data, likelihoods and predictions."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.primitives import Messenger

from cbsample.precision import full_precision
from cbsample.targets.model import BoundModel, is_latent
from cbsample.targets.plates import Site

Values = dict[str, Any]
_VALUES_AT_ONCE, _MOST_DRAWS_AT_ONCE = 2**22, 256


class _AllRows(Messenger):
    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            msg["args"] = msg["args"][0], None
            with jax.ensure_compile_time_eval():
                msg["value"] = jnp.arange(msg["args"][0])


def _plate_axes(site: Site, shape: tuple[int, ...], events: int) -> dict[int, str]:
    """The axes, counted from the last, that the site's plates name, to the left of `events`."""
    return {
        axis: frame.name
        for frame in site.get("cond_indep_stack", ())
        if frame.dim is not None and -(axis := frame.dim - events) <= len(shape)
        if shape[axis] == frame.size
    }


def _named_axes(site: Site) -> dict[int, str]:
    shape = jnp.shape(site["value"])
    if site["type"] == "sample":
        events, names = site["fn"].event_dim, site.get("infer", {}).get("event_dims", ())
        return _plate_axes(site, shape, events) | dict(zip(range(-events, 0), names, strict=False))
    # A deterministic site does not say where its plates lie, so name them only if that is clear.
    options = [_plate_axes(site, shape, events) for events in range(len(shape))]
    best = [axes for axes in options if len(axes) == max(map(len, options))]
    return best[0] if len(best) == 1 else {}


def _mask(site: Site) -> Any:
    """Which of the site's rows count, or None if all do."""
    distribution = site["fn"]
    while isinstance(distribution, dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution._mask if isinstance(distribution, dist.MaskedDistribution) else None


def _data(site: Site) -> Any:
    if (mask := _mask(site)) is None:
        return site["value"]
    events = tuple(range(-site["fn"].event_dim, 0))
    return jnp.where(jnp.expand_dims(jnp.asarray(mask), events), site["value"], jnp.nan)


def _is_factor(site: Site) -> bool:
    distribution = site["fn"]
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return isinstance(distribution, dist.Unit)


def _draw_again(site: Site, key: Array) -> Array:
    """As many values as were observed, even if no plate says so."""
    distribution, shape = site["fn"], jnp.shape(site["value"])
    rows = shape[: len(shape) - distribution.event_dim]
    try:
        return distribution.expand(jnp.broadcast_shapes(rows, distribution.batch_shape)).sample(key)
    except NotImplementedError:
        raise ValueError(
            f"Site '{site['name']}' has no way to draw from its distribution. Give that a `sample` "
            "method, or leave out `prior` and `posterior_predictive`."
        ) from None


class Replay:
    def __init__(self, bound: BoundModel, model: Callable, args: tuple, kwargs: dict) -> None:
        self._bound, self._model = bound, _AllRows(lambda: model(*args, **kwargs))
        self.axes: dict[str, dict[int, str]] = {}
        self.likelihood_axes: dict[str, dict[int, str]] = {}
        self._masked: set[str] = set()
        self._data: Values = {}  # None where only JAX can compute it
        self._factors: list[str] = []
        self._discrete: list[str] = []
        self._size = 1
        self._point = {name: np.ones(shape) for name, shape in bound.value_shapes.items()}
        jax.eval_shape(lambda point: self._inspect(point), self._point)

    def _trace(self, values: Values, key: Array | int = 0) -> dict[str, Site]:
        return handlers.trace(
            handlers.substitute(handlers.seed(self._model, key), values)
        ).get_trace()

    def _inspect(self, point: Values) -> None:
        for name, site in self._trace(point).items():
            if site["type"] not in ("sample", "deterministic"):
                continue
            value = site["value"]
            self._size += sum(map(np.size, jax.tree.leaves(value)))
            if hasattr(value, "shape"):
                self.axes[name] = _named_axes(site)
            if is_latent(site) and name not in point:
                self._discrete.append(name)
            elif site["type"] == "sample" and site["is_observed"]:
                self._inspect_observed(name, site)

    def _inspect_observed(self, name: str, site: Site) -> None:
        shape, events = jnp.shape(site["value"]), site["fn"].event_dim
        rows = jnp.broadcast_shapes(shape[: len(shape) - events], site["fn"].batch_shape)
        self.likelihood_axes[name] = _plate_axes(site, rows, 0)
        if _mask(site) is not None:
            self._masked.add(name)
        if _is_factor(site):
            self._factors.append(name)
        else:
            value = _data(site)
            self._data[name] = None if isinstance(value, jax.core.Tracer) else value

    def observed(self) -> Values:
        """The observed values, but for any that the model computes from latent ones."""
        found = {name: value for name, value in self._data.items() if value is not None}
        if len(found) == len(self._data):
            return found

        def values(names: Iterable[str], point: Values) -> Values:
            trace = self._trace(point)
            return {name: _data(trace[name]) for name in names}

        computed = sorted(self._data.keys() - found.keys())
        traced = jax.make_jaxpr(lambda point: values(computed, point))(self._point)
        # Unlike NumPyro's provenance, this sees into a scan.
        uses = {n: dce_jaxpr(traced, [other == n for other in computed])[1] for n in computed}
        fixed = [name for name in computed if not any(uses[name])]
        return found | jax.jit(lambda point: values(fixed, point))(self._point)

    def _map(self, function: Callable, draws: Values, key: Array, shape: tuple[int, int]) -> Any:
        """Over (chain, draw), in batches that bound memory and fill a simulator's workers."""
        count = shape[0] * shape[1]
        rows = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), draws)
        size = int(np.clip(_VALUES_AT_ONCE // self._size, 1, _MOST_DRAWS_AT_ONCE))

        @jax.jit
        def each(rows: Values, key: Array) -> Any:
            pairs = rows, jax.random.split(key, count)
            return jax.lax.map(lambda pair: function(*pair), pairs, batch_size=size)

        with full_precision():
            found = each(rows, key)
        return jax.tree.map(lambda x: np.asarray(x).reshape(shape + x.shape[1:]), found)

    def _predict(self, trace: dict[str, Site], key: Array) -> Values:
        return {
            name: _draw_again(trace[name], jax.random.fold_in(key, number))
            for number, name in enumerate(self._data)
        }

    def at_draws(self, draws: Values, key: Array, groups: list[str]) -> dict[str, Values]:
        """Any of "log_likelihood" and "posterior_predictive", from one pass."""
        if self._discrete:
            raise ValueError(
                f"Site '{self._discrete[0]}' is summed out, so the draws cannot give "
                f"`{groups[0]}`. Use a `Mixture` distribution, or leave that out."
            )
        needs_data = "posterior_predictive" in groups
        if not self._data and (needs_data or not self._factors):
            raise ValueError(f"The model has no site with `obs=`. Leave out `{groups[-1]}`.")

        def one(draw: Values, key: Array) -> dict[str, Values]:
            trace_key, key = jax.random.split(key)
            # Stored deterministic values take the place of the calls that gave them.
            trace, found = self._trace(draw, trace_key), {}
            if "log_likelihood" in groups:  # beside data, a factor is taken as part of the prior
                sites = [trace[name] for name in self._data or self._factors]
                found["log_likelihood"] = {s["name"]: s["fn"].log_prob(s["value"]) for s in sites}
            if needs_data:
                found["posterior_predictive"] = self._predict(trace, key)
            return found

        found = self._map(one, draws, key, jax.tree.leaves(draws)[0].shape[:2])
        likelihoods = found.get("log_likelihood", {})
        for name in self._masked & likelihoods.keys():  # LOO would count masked rows as data
            if not (counts := likelihoods[name].any(axis=(0, 1))).all():
                likelihoods[name] = likelihoods[name][:, :, counts]
                self.likelihood_axes[name] = {-1: f"{name}_unmasked"}
        return found

    def prior(self, key: Array, count: int) -> dict[str, Values]:
        # `obs_mask` makes a masked site for the missing values, whose prior is proper.
        if improper := sorted(n for n in self._bound.improper if not n.endswith("_unobserved")):
            raise ValueError(
                f"Site '{improper[0]}' has an improper prior, which cannot be drawn from. Give it "
                "a proper one, or leave out `prior`."
            )

        def one(_: Values, key: Array) -> dict[str, Values]:
            trace_key, key = jax.random.split(key)
            trace = self._trace({}, trace_key)
            sites = [s for s in trace.values() if is_latent(s) or s["type"] == "deterministic"]
            return {
                "prior": {site["name"]: site["value"] for site in sites},
                "prior_predictive": self._predict(trace, key),
            }

        return self._map(one, {}, key, (1, count))
