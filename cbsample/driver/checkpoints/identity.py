"""What tells one run from another: its sites, data and settings."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro

from cbsample.driver.job import Job
from cbsample.kernels.state import USUAL_FIELDS
from cbsample.particles import PyTree
from cbsample.targets.blocks import is_key


def named(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _digest(tree: PyTree) -> str:
    """Of the numbers in a pytree. Whatever else matters shows in the potential."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if is_key(leaf):
            leaf = jax.random.key_data(leaf)
        if hasattr(leaf, "__array__") or isinstance(leaf, int | float):
            array = np.asarray(leaf)
            if array.dtype.kind in "fiubc":
                total.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
    return total.hexdigest()


@cache
def _software() -> str:
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))
    return f"{jax.__version__} {numpyro.__version__} {hashlib.sha256(sources).hexdigest()}"


def identify(job: Job) -> dict[str, Any]:
    """Plain JSON, under names that complete "it has other ..."."""
    kernel, settings, run = job.kernel, job.settings, job.run
    layout = run.target.layout
    sites = named(layout.unflatten(np.empty(layout.size)))
    extra = [name for name in run.collected.fields if name not in USUAL_FIELDS]
    return {
        "sites": {name: list(leaf.shape) for name, leaf in sites.items()},
        "settings": {
            "kernel": type(kernel).__name__,
            **kernel.options,
            "num_particles": kernel.num_particles,
            "num_warmup": settings.num_warmup,
            "num_chains": settings.num_chains,
            "num_ensembles": job.num_ensembles,
            "thinning": settings.thinning,
            "extra_fields": [*extra, *(f"~z.{name}" for name in run.collected.dropped)],
            "rng_key": jax.random.key_data(job.rng_key).tolist(),
            "precision": str(jax.dtypes.canonicalize_dtype(float)),
        },
        "data": _digest(job.arguments),
        # These cover the data that a model closes over, but depend on how it is traced.
        "constants": {_software(): _digest((run.target, run.plain_method, job.starts))},
    }


def describe_difference(stored: dict[str, Any], now: dict[str, Any]) -> str | None:
    if stored["sites"] != now["sites"]:
        return f"is of a model with the latent sites {stored['sites']}, not {now['sites']}"
    for name, value in stored["settings"].items():
        if now["settings"].get(name) != value:
            return f"was run with {name}={value!r}, not {now['settings'].get(name)!r}"
    if stored["data"] != now["data"]:
        return "was run on other data"
    if any(now["constants"].get(key, value) != value for key, value in stored["constants"].items()):
        return "was run on other data, from other starts, or with other numbers in the model"
    return None
