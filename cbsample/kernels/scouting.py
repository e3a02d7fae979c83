"""The look for modes under NumPyro's own `MCMC`, which stacks the states of its chains.

All must find as many modes, so the look depends on neither a chain's key nor its `init_params`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro.infer import init_to_uniform

from cbsample.exploration.oracle import Oracle
from cbsample.exploration.probes import draw_points
from cbsample.exploration.scout import Findings, find_modes
from cbsample.simulators.failures import FailureLog
from cbsample.simulators.simulator import watching
from cbsample.targets.problem import Problem, is_traced

_NUM_STARTS = 32


def scout_for_any_chain(
    oracle: Oracle, problem: Problem, strategy: Callable, budget: int
) -> Findings:
    target, rng = problem.target, np.random.default_rng(0)
    is_blind = problem.model is None and target.program.structure.calls_host
    if is_traced(target) or is_blind:
        return Findings()
    starts: Any = rng.uniform(-2, 2, (_NUM_STARTS, oracle.dimension))
    if problem.model is not None and (target.simulators or strategy is not init_to_uniform):
        draw: Any = problem.start_from(strategy)
        if is_traced(draw):
            return Findings()
        starts = np.asarray(draw_points(draw, 0), float)[:_NUM_STARTS]
    with watching(target.simulators, FailureLog()):
        return find_modes(rng, oracle, problem, starts, budget)
