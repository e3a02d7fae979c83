"""How warm-up went: the objective, and what was adapted."""

from __future__ import annotations  # `inspect.signature` would look for `Axes`

from typing import TYPE_CHECKING

import numpy as np
from numpyro.infer import MCMC

from cbsample.diagnostics.finished import FinishedRun
from cbsample.plots.canvas import axes_or_new, show_steps

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def objective(mcmc: MCMC, *, ax: Axes | None = None) -> Axes:
    """Each ensemble's objective in warm-up: a functional, the KSD, or the mean potential."""
    run = FinishedRun(mcmc)
    each, ax = run.warmup_history(), axes_or_new(ax)
    for number, own in enumerate(each):
        ax.plot(own.iteration, own.objective, marker=".", label=f"ensemble {number}")
    values = np.concatenate([own.objective for own in each]).astype(float)
    values = values[np.isfinite(values)]
    # The first values may be many orders of magnitude above the last.
    if values.size and np.ptp(values) > 10 * np.abs(values).min() > 0:
        if values.min() > 0:
            ax.set_yscale("log")
        else:
            ax.set_yscale("symlog", linthresh=max(-values.min(), np.abs(values).min()))
    show_steps(ax, 0, max(own.iteration[-1] for own in each))
    ax.set_ylabel("objective" if run.kernel.stops_on_objective else "mean potential")
    ax.legend()
    return ax


def adaptation(mcmc: MCMC, *, ax: Axes | None = None) -> Axes:
    """Each ensemble's step size in warm-up, and its acceptance rate on a second axis.

    For `CBS` the step size is √(1 − α²), and its search has none.
    """
    each, ax = FinishedRun(mcmc).warmup_history(), axes_or_new(ax)
    rates = ax.twinx()
    for number, own in enumerate(each):
        sizes = np.where(own.step_size > 0, own.step_size, np.nan)
        ax.plot(own.iteration, sizes, color=f"C{number}", label=f"ensemble {number}")
        rates.plot(own.iteration[1:], own.accept_prob[1:], ":", color=f"C{number}")
    if any(np.any(own.step_size > 0) for own in each):
        ax.set_yscale("log")
    show_steps(ax, 0, max(own.iteration[-1] for own in each))
    ax.set_ylabel("step size (solid)")
    rates.set(ylabel="acceptance rate (dotted)", ylim=(0, 1.02))
    ax.legend(loc="lower right")
    return ax
