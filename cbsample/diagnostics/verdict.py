"""One verdict on a run: `cbsample.MCMC` warns with it, and `diagnose` returns it."""

from dataclasses import replace

import numpy as np
from numpyro.infer import MCMC

from cbsample.diagnostics import health
from cbsample.diagnostics.bias import estimate_bias
from cbsample.diagnostics.convergence import (
    MAX_RHAT,
    USUAL_ESS,
    Assessment,
    assess,
    compare_ensembles,
    start_is_harmless,
)
from cbsample.diagnostics.finished import FinishedRun
from cbsample.diagnostics.quantities import Quantities
from cbsample.diagnostics.report import Report
from cbsample.diagnostics.statistics import Statistics
from cbsample.functionals.objective import Objective


def diagnose(mcmc: MCMC) -> Report:
    """Say whether to believe a run of `CBS`, `MFLD` or `KSDMFLD`, under either driver.

    The report's `ok` is the verdict. Each of its `problems` has a `kind`, a `site`, the `evidence`
    and a `remedy`. For an unadjusted run it also estimates the `bias`. No simulator is called.

    >>> import jax, numpyro, numpyro.distributions as dist
    >>> from cbsample import MCMC, MFLD
    >>> mcmc = MCMC(kernel=MFLD(lambda: numpyro.sample("x", dist.Normal(5.0))), progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> diagnose(mcmc).ok
    True
    """
    run = FinishedRun(mcmc)
    report = judge(run) if run.is_stock or mcmc._report is None else mcmc._report
    if run.method.is_exact or isinstance(run.problem.target, Objective):
        return report
    bias, problems, note = estimate_bias(run)
    return replace(
        report, problems=[*report.problems, *problems], notes=[*report.notes, note], bias=bias
    )


def judge(
    run: FinishedRun, assessment: Assessment | None = None, chose_warmup: bool = False
) -> Report:
    """All but the bias, which costs evaluations. `assessment` is the stopping rule's last."""
    count = len(run.ensemble_of_chain)
    if run.kernel.stops_on_objective:
        size = f"{run.ensembles.particles.position.shape[1]:,} particles an ensemble"
        is_alone = run.num_ensembles == 1
        assessment = Assessment([] if is_alone else compare_ensembles(run.final_particles()))
    else:
        size = f"{count:,} chain{'s' * (count > 1)} of {run.num_draws:,} draws"
    if assessment is None:
        assessment = assess(run.draws, run.ensemble_of_chain, None, run.method.couples_chains)
    problems = health.describe_trouble(run, assessment, chose_warmup)
    if not isinstance(run.problem.target, Objective):  # whose minimum may well be a point
        problems += [*health.find_collapse(run), *health.find_divergences(run)]
    problems, notes = problems + assessment.problems, _notes(run, assessment)
    if (
        [p.kind for p in problems] == ["unsettled"]
        and not chose_warmup
        and _is_vouched_for(run, assessment)
    ):
        problems = []
        notes.append(
            "Warm-up ended before the tuning had settled, but the kernel is exact and its "
            "ensembles agree. A longer `num_warmup` may make it faster."
        )
    return Report(
        f"{type(run.kernel).__name__}'s {size}",
        problems,
        notes,
        _per_site(run, assessment.statistics),
    )


def _is_vouched_for(run: FinishedRun, assessment: Assessment) -> bool:
    """Poor tuning slows an exact kernel, and does not bias it."""
    is_checked = not run.is_stock and run.num_ensembles > 1 and assessment.min_ess >= USUAL_ESS
    return is_checked and run.method.is_exact and start_is_harmless(run.draws)


def _per_site(run: FinishedRun, found: Statistics | None) -> dict[str, Statistics]:
    if found is None:
        return {}
    quantities = Quantities(run.draws)
    each = [quantities.per_site(values) for values in found]
    return {site: Statistics(*(values[site] for values in each)) for site in quantities.shapes}


def _notes(run: FinishedRun, assessment: Assessment) -> list[str]:
    notes, found = [], assessment.statistics
    if run.num_ensembles == 1:
        option = "`cbsample.MCMC`" if run.is_stock else "`num_ensembles=2`"
        notes.append(f"There is a single ensemble, so modes are unchecked. {option} compares two.")
    if run.lacks_sites:
        notes.append(f"The draws of {run.lacks_sites} were dropped, so they are unchecked.")
    if run.kernel.stops_on_objective:
        notes.append(
            "The result is `get_particles()`. The particles are not random draws, so ESS and R-hat "
            "do not apply."
        )
    if found is not None and not assessment.problems and np.nanmax(found.rhat) > MAX_RHAT:
        notes.append(
            f"R-hat reaches {np.nanmax(found.rhat):.3f}, as it may in short chains that agree. "
            f"More draws would bring it to {MAX_RHAT}."
        )
    if not assessment.problems and 0 < assessment.min_ess < USUAL_ESS:
        notes.append(
            f"The ESS is only {assessment.min_ess:.0f}, so estimates are rough. Draw more before "
            f"you report them: {USUAL_ESS} is the usual minimum."
        )
    diverging = run.fields.get("diverging", np.zeros(0))
    if diverging.any() and not health.has_many(diverging):
        notes.append(
            f"{diverging.sum()} of {diverging.size:,} steps diverged, which is within the limit."
        )
    if run.failures and not run.is_stock:
        notes.append(
            f"{run.mcmc.num_failures:,} calls of the simulator failed, with those of warm-up. "
            "`cbsample.plots.failures` shows where."
        )
    return notes
