"""What the plots share: their axes, their limits, and picking quantities by name."""

from __future__ import annotations  # `inspect.signature` would look for `Axes`

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Element = tuple[str, tuple[int, ...]]
Shapes = dict[str, tuple[int, ...]]


def axes_or_new(ax: Axes | None) -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def label(element: Element) -> str:
    """For Matplotlib, to which dollar signs would mean mathematics."""
    name, index = element
    return (f"{name}[{', '.join(map(str, index))}]" if index else name).replace("$", r"\$")


def _elements(shapes: Shapes) -> Iterator[Element]:
    return ((name, index) for name, shape in shapes.items() for index in np.ndindex(shape))


def _find(shapes: Shapes, wanted: Any) -> Element:
    text = str(wanted)
    name = text if text in shapes else text.rpartition("[")[0]
    if name in shapes and 0 not in shapes[name]:
        parts = text[len(name) + 1 : -1].split(",") if name != text else ["0"] * len(shapes[name])
        index = tuple(int(part) for part in parts if part.strip().isdecimal())
        if len(index) == len(parts) == len(shapes[name]) and np.all(np.less(index, shapes[name])):
            return name, index
    raise ValueError(
        f"There is no quantity {wanted!r}. Name one like 'site' or 'site[0]', from those of these "
        f"shapes: {shapes}."
    )


def choose(shapes: Shapes, *wanted: str | None) -> list[Element]:
    """The quantities that were named. Each None takes the next of the others, if any is left."""
    named = [None if name is None else _find(shapes, name) for name in wanted]
    others = islice((element for element in _elements(shapes) if element not in named), len(wanted))
    return [chosen for element in named if (chosen := element or next(others, None))]


def values_of(sites: dict[str, np.ndarray], element: Element) -> np.ndarray:
    index: Any = ..., *element[1]
    return sites[element[0]][index].astype(float)


def quantiles(values: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Of the finite values, since a deterministic site may be undefined for some draws."""
    finite = values[np.isfinite(values)]
    return np.quantile(finite, levels) if finite.size else np.full(len(levels), np.nan)


def limits(everything: np.ndarray, settled: np.ndarray, most_widths: float) -> tuple[float, float]:
    """A start may be so far away that showing it would hide the posterior."""
    low, high = np.nan_to_num(quantiles(settled, (0.005, 0.995)))
    reach = most_widths * (high - low or 1.0)
    finite = everything[np.isfinite(everything)]
    low = np.clip(finite.min(initial=low), low - reach, low)
    high = np.clip(finite.max(initial=high), high, high + reach)
    margin = 0.05 * (high - low) or 1.0
    return low - margin, high + margin


def show_steps(ax: Axes, first: float, last: float) -> None:
    """A long run from its start gets a square-root scale, since most happens in the first steps."""
    if first or last < 100:
        ax.set(xlim=(first, max(last, first + 1)), xlabel="step")
        ax.locator_params(axis="x", integer=True)
        return
    ax.set_xscale("function", functions=(lambda x: np.sqrt(np.abs(x)), np.square))
    ticks = {float(f"{x:.1g}") for x in np.linspace(0, last**0.5, 7) ** 2}
    ax.set_xticks(sorted({round(x) for x in ticks if x <= last}))
    ax.set(xlim=(0, last), xlabel="step (square-root scale)")
