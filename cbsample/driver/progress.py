"""All that a run has achieved. It is replaced whole, so that Ctrl-C never finds it half changed."""

from typing import Any, NamedTuple

import jax
import numpy as np

from cbsample.diagnostics.history import Snapshots
from cbsample.exploration.oracle import Paid
from cbsample.kernels.ensemble import Ensemble, Trouble

Block = dict[str, Any]  # every collected field, as (chain, draw, ...) on the host
FIRST_REVIEW = 27  # steps of warm-up before asking whether one consensus is enough
MAX_FITS = 2


class Plan(NamedTuple):
    """Where the stopping rule looks next."""

    target_ess: int = 0
    num_draws: int = 0
    last_step: int = 0  # of the wait for precise sds, once that has begun


class WarmedUp(NamedTuple):
    """How warm-up ended."""

    iterations: list[int]
    num_evaluations: int
    budget: int


def count_draws(block: Block) -> int:
    return jax.tree.leaves(block)[0].shape[1]


def join(blocks: tuple[Block, ...]) -> Block:
    return jax.tree.map(lambda *parts: np.concatenate(parts, 1), *blocks)


class Progress(NamedTuple):
    ensembles: list[Ensemble]
    thinning: int
    attempt: int = 0  # at starting the ensembles that were lost
    objectives: np.ndarray = np.zeros(0)  # of the first ensemble's warm-up steps
    warmed_up: WarmedUp | None = None
    blocks: tuple[Block, ...] = ()
    num_draws: int = 0
    edition: int = 0  # rises when earlier draws change
    plan: Plan = Plan()
    has_scouted: bool = True  # for modes; a new run starts without
    has_whitened: bool = False  # or tried to
    num_fits: int = 0  # of a nonlinear map
    fitted_at: int = -1  # the iteration of the last
    misfit: float = 1.0  # of the map in use
    next_review: int = FIRST_REVIEW
    paid: tuple[Paid, ...] = ()  # by the look or the fit that is under way
    history: tuple[Snapshots, ...] = ()  # of warm-up; it only grows

    def draws_from(self, first: int) -> Block:
        """It joins only the blocks that it needs."""
        needed, start = 0, self.num_draws
        while start > first:
            needed += 1
            start -= count_draws(self.blocks[-needed])
        return jax.tree.map(lambda leaf: leaf[:, first - start :], join(self.blocks[-needed:]))

    def thinned(self) -> Progress:
        """Keep every second draw, from now on too."""
        first = (self.num_draws + 1) % 2
        return self._replace(
            blocks=(jax.tree.map(lambda leaf: leaf[:, first::2].copy(), join(self.blocks)),),
            num_draws=self.num_draws - self.num_draws // 2,
            thinning=2 * self.thinning,
            edition=self.edition + 1,
        )

    def back_in_warmup(self, thinning: int) -> Progress:
        """The draws of ensembles that had not settled become part of their warm-up."""
        ensembles = [
            e._replace(trouble=e.trouble & ~int(Trouble.UNSETTLED)) for e in self.ensembles
        ]
        return self._replace(
            ensembles=ensembles,
            thinning=thinning,
            warmed_up=None,
            blocks=(),
            num_draws=0,
            edition=self.edition + 1,
            plan=Plan(),
        )
