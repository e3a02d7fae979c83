"""The stopping rule: which quantities have not converged, and how much longer they need."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.special import chdtri, stdtrit

from cbsample.diagnostics.quantities import Quantities
from cbsample.diagnostics.report import Concern
from cbsample.diagnostics.statistics import MIN_DRAWS, Statistics, statistics
from cbsample.particles import PyTree

MAX_RHAT = 1.01
# For a length that the user chose. An error of 0.3 sd is then three Monte Carlo errors.
FIXED_LENGTH_ESS, FIXED_LENGTH_RHAT = 100, 1.05
USUAL_ESS = 400
MORE_DRAWS = "Raise `num_samples`, or let `cbsample.MCMC` choose it."

_FALSE_ALARM_RATE = 1e-3  # of each test of significance, over all quantities together
_HARMLESS_DRIFT = 0.2  # sds
_NUM_SUSPECTS, _SCREENED_DRAWS = 3, 2048
_LONG_STAY = 25  # times the usual one
_SD_ERROR_FACTOR = 2.2  # over the error that `target_ess` Gaussian draws have
_MAX_KURTOSIS = 30  # beyond it the sd may not exist, so waiting for it is futile
_SEVERAL_MODES = (
    "Look at `cbsample.plots.bands`. If the ensembles stay apart, the posterior has several modes "
    "or is improper: check the priors, and leave `find_modes` on. If not, draw more."
)
_STUCK = "Try a non-centred parameterization or a longer warm-up, and lower any `step_size`."
_DRIFT = "Raise `num_warmup`. If the drift goes on, give the site a proper prior."


class Assessment(NamedTuple):
    problems: list[Concern]
    shortfall: float = 4.0  # the draws that are probably needed, over those that there are
    min_ess: float = 0.0
    # The same ratio for precise sds. Ranks hide one long visit to a far tail, and the sd does not.
    sd_shortfall: float = 0.0
    statistics: Statistics | None = None


def all_statistics(
    quantities: Quantities, ensemble_of_chain: np.ndarray, interacting: bool = False
) -> Statistics:
    found = statistics(quantities.columns, ensemble_of_chain, interacting)
    # A deterministic site may be undefined for some draws, and more draws would not change that.
    is_judged = ~np.isnan(quantities.columns).any(axis=(1, 2)) & ~np.isnan(found.rhat)
    return Statistics(*(np.where(is_judged, values, np.nan) for values in found))


def compare_ensembles(particles: PyTree) -> list[Concern]:
    """Judge independent ensembles of shape (ensemble, particle, ...), by means and widths."""
    quantities = Quantities(particles)
    columns, noise = quantities.columns.astype(float), quantities.columns.shape[2] ** -0.5
    # A constant may differ by rounding.
    rounding = 100 * np.finfo(jnp.result_type(float)).eps * np.abs(columns).max(axis=(1, 2))
    with np.errstate(all="ignore"):
        sds = columns.std(axis=2) + rounding[:, None]
        ranges = np.ptp(np.quantile(columns, [0.25, 0.75], axis=2), axis=0) + rounding[:, None]
        gaps = np.ptp(columns.mean(axis=2), axis=1) / np.sqrt(np.mean(sds**2, axis=1))
        # Both must differ, since a heavy tail upsets the one, and a second mode the other.
        ratios = np.exp(np.ptp(np.log([sds, ranges]), axis=2).min(axis=0))
    checks = (
        (gaps, max(0.25, 5 * noise), "their means are {:.2g} sd apart"),
        (ratios, np.exp(max(0.5, 8 * noise)), "one is {:.2g} times as wide as another"),
    )
    for values, limit, finding in checks:
        if values[worst := np.argmax(np.nan_to_num(values))] > limit:
            site, name = quantities.name(worst)
            found = finding.format(values[worst])
            evidence = f"Independent ensembles disagree about {name}: {found}."
            return [Concern("ensembles", site, evidence, _SEVERAL_MODES)]
    return []


def start_is_harmless(draws: PyTree) -> bool:
    """Whether the moments are those of the second half alone. Ranks miss a few far early draws."""
    columns = Quantities(draws).columns.astype(float)
    late = columns[..., columns.shape[2] // 2 :]
    with np.errstate(all="ignore"):
        shifts = (columns.mean(axis=(1, 2)) - late.mean(axis=(1, 2))) / late.std(axis=(1, 2))
        ratios = columns.std(axis=(1, 2)) / late.std(axis=(1, 2))
        varies = np.ptp(columns, axis=(1, 2)) > 0
    return not np.any((np.abs(shifts) > 0.1) | (np.abs(ratios - 1) > 0.15), where=varies)


def _nested_rhat_of_noise(ess: np.ndarray, num_ensembles: int) -> np.ndarray:
    """What ensembles that agree stay below, given the error of their means."""
    freedom = max(num_ensembles - 1, 1)
    quantile = chdtri(freedom, _FALSE_ALARM_RATE / len(ess)) / freedom
    return np.sqrt(1 + quantile * num_ensembles / np.fmax(ess, FIXED_LENGTH_ESS))


def _drift_excess(found: Statistics, num_chains: int) -> np.ndarray:
    quantile = -stdtrit(num_chains - 1, _FALSE_ALARM_RATE / (4 * len(found.drift)))
    return found.drift / np.maximum(_HARMLESS_DRIFT, quantile * found.drift_error)


def _find_stuck(quantities: Quantities, is_judged: np.ndarray) -> list[Concern]:
    """Among many chains, one that stays put far away spoils an sd, but hardly shows in R-hat."""
    columns = quantities.columns
    moved = np.any(columns[..., 1:] != columns[..., :-1], axis=0, where=is_judged[:, None, None])
    steps = np.arange(1, columns.shape[2])
    stays = steps - np.maximum.accumulate(steps * moved, axis=1) + 1
    usual = np.median(len(steps) / (moved.sum(axis=1) + 1))
    count = np.sum(stays.max(axis=1) >= max(len(steps) / 2, _LONG_STAY * usual))
    if not count:
        return []
    chain, end = np.unravel_index(np.argmax(stays), stays.shape)
    judged = columns[is_judged].astype(float)
    lower = np.mean(judged < judged[:, chain, end, None, None], axis=(1, 2))
    upper = np.mean(judged > judged[:, chain, end, None, None], axis=(1, 2))
    site, name = quantities.name(np.flatnonzero(is_judged)[np.argmin(np.minimum(lower, upper))])
    evidence = (
        f"{count} of {len(moved)} chains got stuck. Chain {chain} stayed put for {stays.max()} "
        f"draws, at a point whose most extreme quantity is {name}."
    )
    return [Concern("stuck", site, evidence, _STUCK)]


def suspects(draws: PyTree) -> np.ndarray | None:
    """The draws of the few quantities that move least in a step, if there are many more."""
    columns = Quantities(draws).columns
    if len(columns) <= 3 * _NUM_SUSPECTS or columns.shape[2] < MIN_DRAWS:
        return None
    recent = columns[..., -max(MIN_DRAWS, _SCREENED_DRAWS // columns.shape[1]) :].astype(float)
    with np.errstate(all="ignore"):
        moves = np.mean(np.diff(recent) ** 2, axis=(1, 2)) / recent.var(axis=(1, 2))
    return np.moveaxis(columns[np.argsort(moves)[:_NUM_SUSPECTS]], 0, -1)


def assess(
    draws: PyTree, ensemble_of_chain: np.ndarray, target_ess: int | None, interacting: bool = False
) -> Assessment:
    """Judge draws of shape (chain, draw, ...). Constant quantities are ignored.

    A `target_ess` of None asks only whether a run of fixed length can be believed.
    """
    quantities = Quantities(draws)
    if quantities.columns.shape[2] < MIN_DRAWS:
        evidence = "There are too few draws to judge convergence."
        return Assessment([Concern("ess", None, evidence, MORE_DRAWS)])
    found = all_statistics(quantities, ensemble_of_chain, interacting)
    if np.isnan(found.rhat).all():
        remedy = "Check the model's density, and raise `num_warmup`."
        return Assessment([Concern("stuck", None, "No chain has moved.", remedy)])
    ess = np.minimum(found.bulk_ess, found.tail_ess)
    min_ess, max_rhat, max_nested = target_ess or FIXED_LENGTH_ESS, MAX_RHAT, np.array(MAX_RHAT)
    if target_ess is None:
        noise = _nested_rhat_of_noise(ess, ensemble_of_chain.max() + 1)
        max_rhat, max_nested = FIXED_LENGTH_RHAT, np.maximum(MAX_RHAT, noise)

    # R-hat's excess over one falls as 1/draws.
    checks = {
        "ess": (
            min_ess / ess,
            ess,
            f"The ESS of {{}} is {{:.0f}}, below {min_ess}.",
            MORE_DRAWS,
        ),
        "rhat": (
            (found.rhat - 1) / (max_rhat - 1),
            found.rhat,
            f"The R-hat of {{}} is {{:.3f}}, above {max_rhat}.",
            MORE_DRAWS,
        ),
        "ensembles": (
            (found.nested_rhat - 1) / (max_nested - 1),
            found.nested_rhat,
            "Independent ensembles disagree about {}: nested R-hat is {:.3f}.",
            _SEVERAL_MODES,
        ),
        "drift": (
            _drift_excess(found, len(ensemble_of_chain)),
            found.drift,
            "The chains drift together in {}: their two halves differ by {:.2f} sd.",
            _DRIFT,
        ),
    }
    problems = _find_stuck(quantities, ~np.isnan(found.rhat))
    shortfall = max(2.0 * bool(problems), np.nanmax([check[0] for check in checks.values()]))
    for kind, (excess, values, evidence, remedy) in checks.items():
        if count := np.sum(excess > 1):
            worst = np.nanargmax(excess)
            site, name = quantities.name(worst)
            name += f" (and {count - 1} more)" if count > 1 else ""
            problems.append(Concern(kind, site, evidence.format(name, values[worst]), remedy))
    sd_error = np.max(found.sd_error, where=found.kurtosis < _MAX_KURTOSIS, initial=0)
    sd_shortfall = 2 * min_ess * (sd_error / _SD_ERROR_FACTOR) ** 2
    return Assessment(problems, shortfall, np.nanmin(ess), sd_shortfall, found)
