"""How long to draw. The rule is `assess`, which also gives `diagnose` its findings."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from cbsample.diagnostics.convergence import Assessment, assess, suspects
from cbsample.driver.progress import Plan
from cbsample.driver.run import Run
from cbsample.particles import PyTree

# The first draws for each effective one, the least and most by which a look extends the run, and
# the most draws that are kept for each effective one.
_BOLD_LOOKS, _FRUGAL_LOOKS = (1.6, 1.15, 2.5, 7), (1.2, 1.1, 1.3, 40)
_FEWEST_KEPT = 4
_FEWEST_DRAWS = 32
_MAX_SD_EXTENSION = 3
_MAX_DRAW_BYTES = 2**30


class Ending(NamedTuple):
    within_budget: bool = True
    assessment: Assessment | None = None  # of all the draws


def draw_until_converged(
    run: Run, target_ess: int, budget: int, starts_again: Callable[[float], bool]
) -> Ending | None:
    """None if the run `starts_again`, on being told how many more evaluations it would need."""
    assert run.progress.warmed_up is not None
    warmup_cost = run.progress.warmed_up.num_evaluations
    num_chains = len(run.ensemble_of_chain)
    # A look costs as much as many evaluations of a JAX model, and less than few of a simulator.
    first, least, most, most_kept = _FRUGAL_LOOKS if run.target.simulators else _BOLD_LOOKS
    if run.progress.plan.target_ess != target_ess:
        wanted = max(_FEWEST_DRAWS, math.ceil(first * target_ess / num_chains))
        run.update(plan=Plan(target_ess, wanted))

    def judge(draws: PyTree) -> Assessment:
        return assess(draws, run.ensemble_of_chain, target_ess, run.method.couples_chains)

    while True:
        _, wanted, last_step = run.progress.plan
        complete = run.draw_to(wanted, budget)
        draws = run.draws()["z"]
        # If a few slow quantities fall short, that is enough to know.
        slowest = suspects(draws) if complete else None
        found = None if slowest is None else judge(slowest)
        if found is None or not any(p.kind in ("ess", "rhat") for p in found.problems):
            found = judge(draws)
        run.bar.set_postfix_str(f"ESS {found.min_ess:.0f}/{target_ess}", refresh=False)
        if not complete:
            return Ending(not found.problems, found)
        shortfall = found.shortfall
        if not found.problems:
            steps = run.progress.num_draws * run.progress.thinning
            last_step = last_step or _MAX_SD_EXTENSION * steps
            if found.sd_shortfall <= 1 or steps >= last_step:
                return Ending(True, found)
            # One visit's weight falls as 1/draws, so its error falls faster than usual.
            shortfall = min(found.sd_shortfall**0.5, last_step / steps)
        if starts_again((run.num_evaluations - warmup_cost) * (shortfall - 1)):
            return None

        # Draws this correlated lose almost nothing by thinning, which bounds time and memory.
        growth = np.clip(1.1 * shortfall, least, most)
        draws_per_ess = growth * run.progress.num_draws / max(target_ess / num_chains, 100)
        large = growth * sum(leaf.nbytes for leaf in jax.tree.leaves(draws)) > _MAX_DRAW_BYTES
        thins = draws_per_ess > (_FEWEST_KEPT if large else most_kept)
        progress = run.progress.thinned() if thins else run.progress
        wanted = math.ceil(progress.num_draws * growth)
        run.progress = progress._replace(plan=Plan(target_ess, wanted, last_step))
