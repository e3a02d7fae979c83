"""The verdict on a run, as text and as a notebook's HTML."""

from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

import numpy as np

from cbsample.diagnostics.statistics import Statistics

_MOST_ROWS = 20
_CAPTION = "The worst element of each site:"
_HEADER = "site", "bulk ESS", "tail ESS", "R-hat", "nested R-hat", "MCSE/sd"


@dataclass(frozen=True)
class Concern:
    """One reason not to believe a run. `site` is None if it bears on all sites alike."""

    kind: str
    site: str | None
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.evidence} {self.remedy}"


def list_concerns(concerns: list[Concern], before_remedy: str = " ") -> list[str]:
    """A bullet for each. A remedy that several share comes with the first."""
    remedies = [concern.remedy for concern in concerns]
    return [
        f"- {concern.evidence}"
        + (before_remedy + concern.remedy) * (remedies.index(concern.remedy) == number)
        for number, concern in enumerate(concerns)
    ]


class Bias(NamedTuple):
    """How far the draws of an unadjusted run are from the posterior, for each site."""

    mean: dict[str, np.ndarray]  # the error of the mean, in posterior sds
    sd: dict[str, np.ndarray]  # the relative error of the sd
    pareto_k: float | None = None  # of the importance weights, without gradients
    ksd: float | None = None  # with gradients
    exact_ksd: float | None = None  # what as many independent, exact draws would score


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What `diagnose` found. `notes` say what was not checked, and do not affect `ok`."""

    run: str
    problems: list[Concern]
    notes: list[str] = field(default_factory=list)
    statistics: dict[str, Statistics] = field(default_factory=dict)
    bias: Bias | None = None

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        count = len(self.problems)
        verdict = f"NOT OK: {count} problem{'s' * (count > 1)}" if count else "OK: no problem found"
        return f"{verdict} in {self.run}."

    def _rows(self) -> list[tuple[str, ...]]:
        """Each site's worst element. Of many sites, those with the lowest ESS."""
        varying = {n: s for n, s in self.statistics.items() if not np.isnan(s.rhat).all()}
        shown = sorted(varying, key=lambda name: np.nanmin(varying[name].bulk_ess))[:_MOST_ROWS]
        return [
            (
                name,
                f"{np.nanmin(found.bulk_ess):.0f}",
                f"{np.nanmin(found.tail_ess):.0f}",
                f"{np.nanmax(found.rhat):.3f}",
                f"{np.fmax.reduce(found.nested_rhat, axis=None):.3f}".replace("nan", "-"),
                f"{np.fmax.reduce(found.mean_error, axis=None):.3f}",
            )
            for name, found in varying.items()
            if name in shown
        ]

    def __repr__(self) -> str:
        lines = [self._headline(), *list_concerns(self.problems, "\n  Next: ")]
        if rows := self._rows():
            widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
            table = [
                "  ".join(map(str.rjust, row, widths, strict=True)) for row in (_HEADER, *rows)
            ]
            lines += ["", _CAPTION, *table, ""]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)]).rstrip()

    def _repr_html_(self) -> str:
        def tag(name: str, *texts: str) -> str:
            return "".join(f"<{name}>{escape(text)}</{name}>" for text in texts)

        problems = "".join(
            f"<li>{escape(problem.evidence)}<br><i>Next:</i> {escape(problem.remedy)}</li>"
            for problem in self.problems
        )
        rows = "".join(f"<tr>{tag('td', *row)}</tr>" for row in self._rows())
        table = rows and f"<p>{_CAPTION}</p><table><tr>{tag('th', *_HEADER)}</tr>{rows}</table>"
        notes = tag("p", *(f"Note: {note}" for note in self.notes))
        # Without these classes, MathJax would typeset whatever lies between two dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{tag("b", self._headline())}</p>'
            f"<ul>{problems}</ul>{table}{notes}</div>"
        )
