"""The stopping rule: which quantities have not converged, and how much longer they need."""

from typing import NamedTuple

import jax
import numpy as np

from cbsample.diagnostics.statistics import MIN_DRAWS, Statistics, statistics
from cbsample.particles import PyTree

MAX_RHAT = 1.01
_SD_ERROR_FACTOR = 2.2  # over the error that `target_ess` Gaussian draws have
_MAX_KURTOSIS = 30  # beyond it the sd may not exist, so waiting for it is futile


class Assessment(NamedTuple):
    problems: list[str]
    shortfall: float  # the draws that are probably needed, over those that there are
    min_ess: float = 0.0
    # The same ratio for precise sds. Ranks hide one long visit to a far tail, and the sd does not.
    sd_shortfall: float = 0.0


def _quantity_name(draws: PyTree, column: int) -> str:
    for path, leaf in jax.tree.leaves_with_path(draws):
        size = leaf[0, 0].size
        if column < size:
            site = jax.tree_util.keystr(path, simple=True, separator=".") or "z"
            index = ", ".join(map(str, np.unravel_index(column, leaf.shape[2:])))
            return f"'{site}[{index}]'" if index else f"'{site}'"
        column -= size
    raise IndexError(column)


def _columns(draws: PyTree) -> np.ndarray:
    """The draws as (quantity, chain, draw)."""
    leaves = [leaf.reshape(*leaf.shape[:2], -1) for leaf in jax.tree.leaves(draws) if leaf.size]
    return np.concatenate(leaves, axis=2).transpose(2, 0, 1)


def describe_largest(draws: PyTree) -> str:
    """Point to the quantity that may have run away. Only the user knows what is too large."""
    sizes = np.nan_to_num(np.abs(_columns(draws).astype(float)).max(axis=(1, 2)))
    largest = int(np.argmax(sizes))
    return (
        f"The largest quantity is {_quantity_name(draws, largest)}, which reaches "
        f"{sizes[largest]:.2g}. If that is absurd, give it a proper prior."
    )


def all_statistics(draws: PyTree, ensemble_of_chain: np.ndarray) -> Statistics:
    columns = _columns(draws)
    # A deterministic site may be undefined for some draws, and more draws would not change that.
    defined = ~np.isnan(columns).any(axis=(1, 2))
    return Statistics(
        *(np.where(defined, s, np.nan) for s in statistics(columns, ensemble_of_chain))
    )


def compare_ensembles(particles: PyTree) -> list[str]:
    """Judge independent ensembles of shape (ensemble, particle, ...), by their means."""
    columns = _columns(particles).astype(float)
    with np.errstate(all="ignore"):
        spread = np.sqrt(columns.var(axis=2).mean(axis=1))
        spread += 1e-5 * np.abs(columns).max(axis=(1, 2))  # a constant may differ by rounding
        gaps = np.nan_to_num(np.ptp(columns.mean(axis=2), axis=1) / spread)
    worst = int(np.argmax(gaps))
    if gaps[worst] <= max(0.25, 5 / np.sqrt(columns.shape[2])):
        return []
    return [
        f"Independent ensembles disagree about {_quantity_name(particles, worst)}: their means are "
        f"{gaps[worst]:.2g} sd apart. The target has several modes, or is improper."
    ]


def assess(draws: PyTree, ensemble_of_chain: np.ndarray, target_ess: float) -> Assessment:
    """Judge draws of shape (chain, draw, ...). Constant quantities are ignored."""
    if jax.tree.leaves(draws)[0].shape[1] < MIN_DRAWS:
        return Assessment(["There are too few draws to judge convergence."], 4.0)
    found = all_statistics(draws, ensemble_of_chain)
    if np.isnan(found.rhat).all():
        return Assessment(["No chain has moved. Check the model's density."], 4.0)
    ess = np.minimum(found.bulk_ess, found.tail_ess)

    def describe(shortfall: np.ndarray, finding: str, values: np.ndarray) -> list[str]:
        count = np.sum(shortfall > 1)
        if not count:
            return []
        worst = int(np.nanargmax(shortfall))
        others = f" (and {count - 1} more)" if count > 1 else ""
        return [finding.format(_quantity_name(draws, worst) + others, values[worst])]

    # R-hat's excess over one falls as 1/draws.
    needs = [target_ess / ess, *((r - 1) / (MAX_RHAT - 1) for r in (found.rhat, found.nested_rhat))]
    problems = [
        *describe(needs[0], f"The ESS of {{}} is {{:.0f}}, below the target of {target_ess}.", ess),
        *describe(needs[1], f"The R-hat of {{}} is {{:.3f}}, above {MAX_RHAT}.", found.rhat),
        *describe(
            needs[2],
            "Independent ensembles disagree about {}: nested R-hat is {:.3f}. If more draws do not "
            "lower it, the posterior has several modes, or is improper: check the priors.",
            found.nested_rhat,
        ),
    ]
    sd_error = np.max(found.sd_error, where=found.kurtosis < _MAX_KURTOSIS, initial=0)
    sd_shortfall = 2 * target_ess * (sd_error / _SD_ERROR_FACTOR) ** 2
    return Assessment(problems, np.nanmax(needs), np.nanmin(ess), sd_shortfall)
