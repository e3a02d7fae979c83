"""Where a simulator failed, in its own arguments."""

from __future__ import annotations  # `inspect.signature` would look for `Axes`

import inspect
from annotationlib import Format
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpyro.infer import MCMC

from cbsample.diagnostics.finished import FinishedRun
from cbsample.diagnostics.quantities import by_site
from cbsample.plots.canvas import axes_or_new, choose, label, limits, values_of
from cbsample.simulators.blackbox import recording

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BACKGROUND_DRAWS = 1000
_COLOURS = {"exception": "C3", "nan": "C1", "timeout": "C4", "crash": "k"}


def _named(function: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, np.ndarray]:
    """The numbers in a call, under the names of the function's parameters."""
    try:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        given = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError, ValueError:  # compiled functions may have no signature
        given = {f"argument {i + 1}": value for i, value in enumerate(args)} | kwargs
    leaves = {name: np.asarray(leaf) for name, leaf in by_site(dict(given)).items()}
    return {name: x for name, x in leaves.items() if x.dtype.kind in "fiu"}


def _calls_of_posterior(run: FinishedRun) -> list[tuple[Callable, tuple, dict[str, Any]]]:
    position: Any = np.concatenate(run.ensembles.particles.position)
    if run.has_sampled and run.num_draws and not run.lacks_sites:
        position = run.problem.unconstrain(run.spread_out(_BACKGROUND_DRAWS)["z"])
    with recording() as calls:
        jax.block_until_ready(run.bind().target.program.map(position))
    return calls


def failures(
    mcmc: MCMC, x: str | None = None, y: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """The failed calls by cause, beside those that the posterior's draws would make.

    `x` and `y` name the simulator's own arguments, such as "rate" or "theta[2]". By default they
    are the two that best tell the failures from the posterior. No simulator is called.
    """
    run = FinishedRun(mcmc)
    if not run.problem.target.simulators:
        raise ValueError("The model calls no `blackbox`, so it has no failures to show.")
    calls = _calls_of_posterior(run)
    sizes = Counter(_sizes(failure.args, failure.kwargs) for failure in run.failures)
    usual = sizes.most_common(1)[0][0] if sizes else _sizes(*calls[0][1:])
    calls = [call for call in calls if _sizes(*call[1:]) == usual] or calls
    failed = [failure for failure in run.failures if _sizes(*failure[1:3]) == usual]

    good = jax.tree.map(lambda *rows: np.stack(rows), *(_named(*call) for call in calls))
    rows = [_named(calls[0][0], failure.args, failure.kwargs) for failure in failed]
    bad = {
        name: np.reshape([row[name] for row in rows], (-1, *values.shape[1:]))
        for name, values in good.items()
    }
    shapes = {name: values.shape[1:] for name, values in good.items()}
    named = choose(shapes, *(name for name in (x, y) if name is not None))
    ranked = iter([element for element in _by_separation(good, bad) if element not in named])
    given = iter(named)
    elements = [e for name in (x, y) if (e := next(ranked if name is None else given, None))]

    inside, outside = ([values_of(part, element) for element in elements] for part in (good, bad))
    causes = np.array([failure.cause for failure in failed])
    return _draw(axes_or_new(ax), list(map(label, elements)), inside, outside, causes)


def _draw(ax: Axes, names: list[str], good: list, bad: list, causes: np.ndarray) -> Axes:
    is_shown = np.ones(len(causes), bool)
    for axis, name, inside, outside in zip("xy", names, good, bad, strict=False):
        most = np.quantile(outside, [0.05, 0.95]) if outside.size else inside
        low, high = limits(np.append(most, inside), inside, np.inf)
        ax.set(**{f"{axis}label": name, f"{axis}lim": (low, high)})
        is_shown &= (low <= outside) & (outside <= high)
    if len(names) == 1:  # a strip for each
        good, bad = [*good, np.linspace(0, 1, len(good[0]))], [*bad, np.linspace(2, 3, len(causes))]
        ax.set_yticks([0.5, 2.5], ["posterior", "failed"])
    for cause, count in Counter(causes).items():
        x, y = (values[causes == cause] for values in bad)
        style: Any = {"marker": "x", "linewidths": 0.8, "color": _COLOURS[cause]}
        ax.scatter(x, y, s=14, label=f"{cause} ({count:,})", **style)
    ax.scatter(good[0], good[1], s=8, color="C0", alpha=0.5, linewidths=0, label="posterior")
    hidden = f"{np.sum(~is_shown):,} out of view" if not is_shown.all() else None
    ax.legend(title=hidden if len(causes) else "no call failed")
    return ax


def _sizes(args: tuple, kwargs: dict[str, Any]) -> tuple[int, ...]:
    """What tells the calls of one black box from another's."""
    return tuple(np.size(leaf) for leaf in jax.tree.leaves((args, kwargs)))


def _by_separation(good: dict[str, np.ndarray], bad: dict[str, np.ndarray]) -> list[Any]:
    """The arguments that vary, with those first whose failures lie furthest to one side."""
    scores = {}
    for name, values in good.items():
        middle = np.median(values, axis=0)
        sides = np.abs(np.sum(np.sign(bad[name] - middle), axis=0))
        for index in np.argwhere(np.ptp(values, axis=0) > 0):
            scores[name, tuple(map(int, index))] = sides[tuple(index)]
    return sorted(scores, key=scores.__getitem__, reverse=True)
