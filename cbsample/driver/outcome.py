"""The verdict on a job, with what only the driver knows: why it ended, and what to raise."""

from dataclasses import replace

from numpyro.infer import MCMC

from cbsample.diagnostics.convergence import MORE_DRAWS
from cbsample.diagnostics.finished import FinishedRun
from cbsample.diagnostics.health import find_runaway
from cbsample.diagnostics.report import Concern, Report
from cbsample.diagnostics.verdict import judge
from cbsample.driver.job import Job
from cbsample.driver.stopping import Ending
from cbsample.methods.charted import Charted
from cbsample.methods.minibatch import MinibatchLangevin

ERROR = Report(
    "an unfinished run",
    [Concern("stopped", None, "The run ended with an error.", "Mend that, and run it again.")],
)
_SHORT_WARMUP = Concern(
    "stopped", None, "Warm-up stopped short of `num_warmup`.", "Raise `max_evaluations`."
)
_NOISY_BATCHES = Concern(
    "batches",
    None,
    "The batches may be too noisy for this model.",
    "Raise `subsample_size`, or use all the rows at each step with `MFLD(model, adjust=True)`.",
)


def _describe_stop(cause: str, job: Job) -> Concern:
    count = job.run.reported.num_draws
    when = f"after {count} draws a chain" if count else "in warm-up, so there are no draws"
    remedy = "Run it again to go on from the checkpoint."
    if job.settings.checkpoint is None:
        remedy = "Set `mcmc.post_warmup_state = mcmc.last_state` for a run that starts here."
    return Concern("stopped", None, f"{cause} stopped the run {when}.", remedy)


def _describe_budget(job: Job, ending: Ending) -> Concern:
    spent, ended, found = job.run.num_evaluations, job.run.progress.warmed_up, ending.assessment
    evidence = f"The budget ended first, after {spent:,} evaluations."
    if ended and found and found.min_ess:
        needed = spent + (spent - ended.num_evaluations) * (found.shortfall - 1)
        evidence += f" At this rate the run needs about {float(f'{needed:.2g}'):,.0f}."
    default = ", or leave it out" * (job.settings.max_evaluations is not None)
    return Concern("stopped", None, evidence, f"Raise `max_evaluations`{default}.")


def report(mcmc: MCMC, job: Job, ending: Ending, stopped_by: str | None) -> Report:
    finished, method = FinishedRun(mcmc, job.problem), job.run.method
    found = judge(finished, ending.assessment, chose_warmup=job.settings.num_warmup is None)
    stops = [_describe_stop(stopped_by, job)] if stopped_by else []
    stops += [] if ending.within_budget else [_describe_budget(job, ending)]
    more_draws = stops[0].remedy if stops else "Raise `num_samples`, or leave it out."
    problems = [
        replace(problem, remedy=more_draws) if problem.remedy == MORE_DRAWS else problem
        for problem in found.problems
    ]
    # A map can follow a site that runs away, and so let its ensemble settle.
    if problems and isinstance(method, Charted) and all(p.kind != "runaway" for p in problems):
        problems += find_runaway(finished)
    if problems and isinstance(method, MinibatchLangevin):
        problems.append(_NOISY_BATCHES)
    return replace(found, problems=[*stops, *[_SHORT_WARMUP] * job.is_short_of_warmup, *problems])
