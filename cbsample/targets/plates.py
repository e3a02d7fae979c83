"""Subsampled plates in a NumPyro model: finding them, and choosing their rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.ops.pytree import PytreeTrace
from numpyro.primitives import Messenger

from cbsample.targets.rows import Rows

Site = dict[str, Any]


def _rows(site: Site) -> Rows | None:
    if site["type"] != "plate" or site["args"][1] in (None, site["args"][0]):
        return None
    size, batch_size = map(int, site["args"])
    if not 0 < batch_size <= size:
        raise ValueError(
            f"Plate '{site['name']}' has {size} rows and `subsample_size` {batch_size}. "
            "Choose one between 1 and the number of rows."
        )
    return Rows(size, batch_size)


def first_batch(site: Site) -> Array | None:
    """For `handlers.substitute`. The indices are concrete, so they can index any array."""
    with jax.ensure_compile_time_eval():
        rows = _rows(site)
        return None if rows is None else rows.first_batch()


def find_subsampled(trace: dict[str, Site]) -> dict[str, Rows]:
    """The subsampled plates, after checking that a batch gives an unbiased log density."""
    plates = {name: rows for name, site in trace.items() if (rows := _rows(site))}
    for name, site in trace.items():
        if site["type"] != "sample" or not plates:
            continue
        around = [frame.name for frame in site["cond_indep_stack"] if frame.name in plates]
        if around and not site["is_observed"]:
            raise ValueError(
                f"Latent site '{name}' is inside the subsampled plate '{around[0]}', so most of it "
                "would have no value. Declare it outside and index it by the plate's rows, or "
                "remove `subsample_size`."
            )
        if not site["is_observed"] and site["fn"].support.is_discrete:
            raise ValueError(
                f"Latent site '{name}' is discrete, and cannot be summed out from a batch. Sum it "
                "out in the model, or remove `subsample_size`."
            )
        if len(around) > 1:
            raise ValueError(
                f"Site '{name}' is inside the subsampled plates {around}. Subsample only one."
            )
    return plates


class RefuseHiddenSubsampling(Messenger):
    """No handler reaches a plate inside `scan` or `cond`, so it would keep one batch for ever."""

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] != "control_flow":
            return
        for inner in jax.tree.leaves(msg["value"], is_leaf=lambda x: isinstance(x, PytreeTrace)):
            sites = inner.trace if isinstance(inner, PytreeTrace) else {}
            scaled = [s for s in sites.values() if s["type"] == "sample" and s["scale"] is not None]
            for frame in (frame for site in scaled for frame in site["cond_indep_stack"]):
                if frame.name in sites and sites[frame.name]["args"][1] is not None:
                    raise ValueError(
                        f"Plate '{frame.name}' subsamples inside `scan` or `cond`, where its rows "
                        "cannot be redrawn. Move it outside, or remove its `subsample_size`."
                    )


class _Indexable(np.ndarray):
    def __getitem__(self, index: Any) -> Any:
        if any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(index)):
            return jnp.array(np.asarray(self))[index]
        return super().__getitem__(index)


def indexable(value: Any) -> Any:
    """A model's argument, with NumPy arrays that traced rows can index."""
    if type(value) is np.ndarray:
        return value.view(_Indexable)
    # Unlike `jax.tree.map`, this keeps a dict's order.
    if type(value) is dict:
        return {key: indexable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(indexable, value))
    return value


class OnBatch(Messenger):
    """Gives each subsampled plate its rows, and multiplies its likelihood by a weight."""

    def __init__(self, fn: Callable, rows: dict[str, Array], weights: dict[str, Array]) -> None:
        self.rows, self.weights = rows, weights
        super().__init__(fn)

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate" and msg["name"] in self.rows:
            msg["value"] = self.rows[msg["name"]]
        elif msg["type"] == "sample":
            for frame in msg["cond_indep_stack"]:
                if frame.name in self.weights:
                    msg["scale"] = msg["scale"] * self.weights[frame.name]
