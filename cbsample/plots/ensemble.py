"""Where the particles were, over the course of a run."""

from __future__ import annotations  # `inspect.signature` would look for `Axes`

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpyro.infer import MCMC

from cbsample.diagnostics.finished import FinishedRun
from cbsample.diagnostics.history import latest
from cbsample.diagnostics.quantities import by_site
from cbsample.plots.canvas import (
    Element,
    axes_or_new,
    choose,
    label,
    limits,
    quantiles,
    show_steps,
    values_of,
)

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes

_QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95
_MOST_BINS, _DRAWS_IN_A_BIN = 30, 200
_MOMENTS = 5
_BACKGROUND_DRAWS = 2000


class _Path(NamedTuple):
    steps: np.ndarray
    sites: dict[str, np.ndarray]  # (snapshot, particle, ...)

    def at(self, step: int, elements: list[Element]) -> list[np.ndarray]:
        return [values_of(self.sites, element)[latest(self.steps, step)] for element in elements]


def _warmup_paths(run: FinishedRun) -> list[_Path]:
    each = run.warmup_history()
    sites = run.sites_at(np.concatenate([own.position for own in each]))
    ends = np.cumsum([len(own.iteration) for own in each])
    return [
        _Path(own.iteration, {name: x[end - len(own.iteration) : end] for name, x in sites.items()})
        for own, end in zip(each, ends, strict=True)
    ]


def _shapes(sites: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: values.shape[2:] for name, values in sites.items()}


def _draws(run: FinishedRun) -> dict[str, np.ndarray]:
    return by_site(run.draws) if run.has_sampled and run.num_draws else {}


def bands(mcmc: MCMC, quantity: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Each ensemble's median, and its central 50% and 90%, through warm-up and then the draws.

    The bands of a good run are level and overlap. Under NumPyro's `MCMC`, it shows the draws alone.
    """
    run = FinishedRun(mcmc)
    draws = by_site(run.draws) if run.is_stock else _draws(run)
    paths = _warmup_paths(run) if run.has_history or not draws else []
    (element,) = choose(_shapes((paths[0].sites if paths else {}) | draws), quantity)
    ax, shown = axes_or_new(ax), []
    for number, last in enumerate(run.ensembles.iteration):
        steps, values = [], []
        if paths and element[0] in paths[number].sites:
            steps, values = [*paths[number].steps], [*values_of(paths[number].sites, element)]
        if element[0] in draws:
            chains = values_of(draws, element)[run.ensemble_of_chain == number]
            at = last - mcmc.thinning * np.arange(run.num_draws)[::-1]
            count = np.clip(chains.size // _DRAWS_IN_A_BIN, 2, _MOST_BINS)
            for columns in np.array_split(np.arange(run.num_draws), min(count, run.num_draws)):
                steps.append(at[columns].mean())
                values.append(chains[:, columns].ravel())
        low, lower, median, upper, high = np.transpose([quantiles(x, _QUANTILES) for x in values])
        colour = f"C{number}"
        ax.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        ax.fill_between(steps, lower, upper, color=colour, alpha=0.3, linewidth=0)
        ax.plot(steps, median, color=colour, label=f"ensemble {number}")
        shown.append(np.stack([low, high]))
    if paths and draws:
        ax.axvline(
            max(p.steps[-1] for p in paths), color="0.3", linestyle=":", label="warm-up ends"
        )
    first = 0 if paths else run.ensembles.iteration.min() - mcmc.thinning * run.num_draws
    show_steps(ax, first, run.ensembles.iteration.max())
    ax.set_ylim(limits(np.hstack(shown), np.stack([both[:, -1] for both in shown]), 3))
    ax.set_ylabel(f"{label(element)}: median, 50% and 90%")
    ax.legend(ncols=1 + run.num_ensembles // 6)
    return ax


class _Plane:
    """The particles of all ensembles in two quantities, over the draws as a background."""

    def __init__(self, mcmc: MCMC, x: str | None, y: str | None, ax: Axes | None) -> None:
        run = FinishedRun(mcmc)
        self._paths = _warmup_paths(run)
        self._elements: list[Element] = choose(_shapes(self._paths[0].sites), x, y)
        if len(self._elements) < 2:
            raise ValueError("The model has a single quantity. Use `cbsample.plots.bands`.")
        self.steps = np.unique(np.concatenate([path.steps for path in self._paths]))
        self.ax, settled = axes_or_new(ax), self.at(self.steps[-1])
        if all(name in _draws(run) for name, _ in self._elements):
            draws = by_site(run.spread_out(_BACKGROUND_DRAWS)["z"])
            settled = np.stack([values_of(draws, element) for element in self._elements])
            self.ax.scatter(settled[0], settled[1], s=6, color="0.8", linewidths=0, label="draws")
        everything = np.hstack([self.at(step) for step in self.steps])
        xlim, ylim = (limits(*pair, 2) for pair in zip(everything, settled, strict=True))
        xlabel, ylabel = map(label, self._elements)
        self.ax.set(xlim=xlim, ylim=ylim, xlabel=xlabel, ylabel=ylabel)
        self.marker_size = np.clip(3000 / self.at(0).shape[1], 3, 18)

    def at(self, step: int) -> np.ndarray:
        return np.hstack([path.at(step, self._elements) for path in self._paths])

    def describe(self, step: int) -> str:
        x, y = self.at(step)
        (left, right), (bottom, top) = self.ax.get_xlim(), self.ax.get_ylim()
        hidden = np.mean(~((left <= x) & (x <= right) & (bottom <= y) & (y <= top)))
        return f"step {step}" + (f" ({hidden:.0%} out of view)" if hidden >= 0.05 else "")


def particles(
    mcmc: MCMC, x: str | None = None, y: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """The particles in two quantities, at a few moments from the start to the end of warm-up."""
    from matplotlib import colormaps

    plane = _Plane(mcmc, x, y, ax)
    wanted = np.linspace(0, 1, _MOMENTS) ** 3 * plane.steps[-1]
    steps = np.unique(plane.steps[plane.steps.searchsorted(wanted)])
    colours = colormaps["plasma"](np.linspace(0.88, 0, len(steps)))
    for step, colour in zip(steps, colours, strict=True):
        style = {"s": plane.marker_size, "color": colour, "linewidths": 0}
        plane.ax.scatter(*plane.at(step), label=plane.describe(step), **style)
    plane.ax.legend(fontsize="small", markerscale=(18 / plane.marker_size) ** 0.5)
    return plane.ax


def animate(
    mcmc: MCMC, x: str | None = None, y: str | None = None, *, ax: Axes | None = None
) -> FuncAnimation:
    """As `particles`, with a frame for each snapshot. Use its `save("a.gif")` or `to_jshtml()`."""
    from matplotlib.animation import FuncAnimation

    plane = _Plane(mcmc, x, y, ax)
    points = plane.ax.scatter([], [], s=plane.marker_size, color="C0", linewidths=0)

    def show(step: int) -> list:
        points.set_offsets(plane.at(step).T)
        return [points, plane.ax.set_title(plane.describe(step))]

    figure: Any = plane.ax.get_figure(root=True)
    return FuncAnimation(figure, show, list(plane.steps), interval=150)
