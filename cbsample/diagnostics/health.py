"""What the kernel itself recorded: its trouble, its divergences, and its ensembles' spread."""

from dataclasses import replace

import numpy as np

from cbsample.diagnostics.convergence import Assessment
from cbsample.diagnostics.finished import FinishedRun
from cbsample.diagnostics.quantities import Quantities
from cbsample.diagnostics.report import Concern
from cbsample.functionals.objective import Objective
from cbsample.kernels.ensemble import Trouble
from cbsample.kernels.state import MESSAGES

_HARMLESS_DIVERGENCES = 0.002  # of the steps
_MAX_SUBSPACE_DIMENSION = 200
_ORDINARY_SIZE = 1e4
_NEVER_SETTLED = (
    "If a budget ended, raise `max_evaluations`. Otherwise set a longer `num_warmup`. If that "
    "fails, the posterior may have several modes, a funnel, or no finite mass: check the priors, "
    "or try a non-centred parameterization."
)
_STILL_FALLING = Concern(
    "unsettled",
    None,
    "Warm-up ended before the objective was level: see `cbsample.plots.objective`.",
    "Raise `num_warmup` or `max_evaluations`. If that fails, check that the functional has a "
    "minimum, or give it a stronger `regularizer`.",
)


def find_runaway(run: FinishedRun) -> list[Concern]:
    """Point to the quantity that may have run away. Only the user knows what is too large."""
    if not run.num_draws:
        return []
    quantities = Quantities(run.draws)
    sizes = np.nan_to_num(np.abs(quantities.columns.astype(float)).max(axis=(1, 2)))
    if sizes.max() < _ORDINARY_SIZE:
        return []
    site, name = quantities.name(np.argmax(sizes))
    evidence = f"The largest quantity is {name}, which reaches {sizes.max():.2g}."
    return [Concern("runaway", site, evidence, "If that is absurd, give it a proper prior.")]


def describe_trouble(run: FinishedRun, assessment: Assessment, chose_warmup: bool) -> list[Concern]:
    found = {kind: Concern(str(kind.name).lower(), None, *MESSAGES[kind]) for kind in run.trouble}

    def add_evidence(kind: Trouble, more: str, site: str | None = None) -> None:
        found[kind] = replace(found[kind], site=site, evidence=f"{found[kind].evidence} {more}")

    if Trouble.FAILURES in found:
        health = run.ensembles.health
        counts = f"{health.num_failures.sum():,} of {health.num_calls.sum():,}"
        add_evidence(Trouble.FAILURES, f"{counts} calls failed after warm-up.")
        if run.failures:
            last = run.failures[-1]
            brief = last._replace(traceback=last.traceback.strip().splitlines()[-1])
            add_evidence(Trouble.FAILURES, f"{str(brief).rstrip('.')}.")
    if Trouble.UNSETTLED not in found:
        return list(found.values())
    if isinstance(run.problem.target, Objective):
        return list((found | {Trouble.UNSETTLED: _STILL_FALLING}).values())
    if assessment.statistics is not None:
        site, name = Quantities(run.draws).name(np.nanargmin(assessment.statistics.bulk_ess))
        add_evidence(Trouble.UNSETTLED, f"The slowest quantity is {name}.", site)
    if not chose_warmup:
        return list(found.values())
    found[Trouble.UNSETTLED] = replace(found[Trouble.UNSETTLED], remedy=_NEVER_SETTLED)
    return [*found.values(), *find_runaway(run)]


def has_many(diverging: np.ndarray) -> bool:
    return diverging.sum() > 1 + _HARMLESS_DIVERGENCES * diverging.size


def find_divergences(run: FinishedRun) -> list[Concern]:
    diverging = run.fields.get("diverging", np.zeros(0, bool))
    if not has_many(diverging):
        return []
    quantities = Quantities(run.draws)
    columns = quantities.columns.astype(float)
    typical = np.median(columns[:, diverging], axis=1)[:, None, None]
    below, above = (np.mean(side, axis=(1, 2)) for side in (columns < typical, columns > typical))
    worst = np.argmax(np.abs(below - above))
    site, name = quantities.name(worst)
    evidence = (
        f"{diverging.sum()} of {diverging.size:,} steps diverged, mostly where {name} is "
        f"{'high' if below[worst] > above[worst] else 'low'}, so that region may be missing."
    )
    remedy = "Try a non-centred parameterization, or a prior that keeps a scale away from zero."
    if not run.method.is_exact:
        remedy = "Lower `step_size` if you gave one, or pass `adjust=True`."
    elif run.is_stock:
        remedy += " `cbsample.MCMC` can straighten a funnel by itself."
    return [Concern("divergences", site, evidence, remedy)]


def _flat_coordinate(position: np.ndarray) -> int | None:
    """The main coordinate of a direction in which the particles differ by rounding alone."""
    num_particles, dimension = position.shape
    spacing = np.spacing(np.abs(position).max(axis=0)).astype(float)
    offsets = (position - position.mean(axis=0, dtype=float)) / spacing
    if (spread := offsets.std(axis=0)).min() < 1:
        return int(np.argmin(spread))
    if 2 * dimension + 2 <= num_particles and 1 < dimension <= _MAX_SUBSPACE_DIMENSION:
        _, sizes, directions = np.linalg.svd(offsets, full_matrices=False)
        if sizes[-1] ** 2 < num_particles:
            return int(np.argmax(np.abs(directions[-1])))
    return None


def find_collapse(run: FinishedRun) -> list[Concern]:
    for number, position in enumerate(run.ensembles.particles.position):
        if np.isfinite(position).all() and (column := _flat_coordinate(position)) is not None:
            layout = run.problem.target.layout
            site, name = Quantities(layout.unflatten(position[None])).name(column)
            evidence = (
                f"Ensemble {number} has collapsed: along a direction that is mostly {name} "
                "(unconstrained), its particles differ only by rounding."
            )
            remedy = "Call `numpyro.enable_x64()`, or centre and rescale that site."
            if not run.method.is_exact:
                remedy = "Raise `num_particles`, or use `adjust=True`."
            return [Concern("collapse", site, evidence, remedy)]
    return []
