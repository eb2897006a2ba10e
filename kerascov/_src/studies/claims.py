"""A paper's claims and our own controls, each with the figures of a run and what `evidence` makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from kerascov._src.core import plots
from kerascov._src.studies import evidence
from kerascov._src.studies.correlation import Correlation, correlate
from kerascov._src.studies.evidence import PARENT, Cell
from kerascov._src.studies.tables import spread

#: What the paper reports: on every data set, or by data set. None marks a control, which the paper did not test.
Paper = str | Mapping[str, str] | None

_VERDICTS = {True: "reproduced", False: "contradicted", None: "undecided"}
_ANSWERS = {True: "yes", False: "no", None: "undecided"}
_HERE = {True: "holds", False: "fails", None: "is undecided"}
_UNMEASURED = "This run has no such figures"


class Claim(NamedTuple):
    claim: str
    paper: str
    ours: str
    verdict: str  # "reproduced", "contradicted", "undecided", "not comparable" or "not run"


class Control(NamedTuple):
    question: str
    ours: str
    answer: str  # "yes", "no" or "undecided"


@dataclass
class Analysis:
    """`caveat` says why this run can give no verdict on the paper, such as data that the paper did not use."""

    dataset: str | None = None
    caveat: str = ""
    claims: list[Claim] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    correlations: dict[str, Correlation] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)

    def state(self, claim: str, paper: Paper, ours: str, holds: bool | None) -> None:
        if paper is None:
            self.controls.append(Control(claim, ours, _ANSWERS[holds]))
        elif self.caveat:
            self.incomparable(claim, paper, f"{ours}. It {_HERE[holds]} here", self.caveat)
        else:
            self.claims.append(Claim(claim, self._quoted(paper), ours, _VERDICTS[holds]))

    def incomparable(self, claim: str, paper: Paper, ours: str, reason: str) -> None:
        self.claims.append(Claim(claim, self._quoted(paper), f"{ours}. {reason}", "not comparable"))

    def skip(self, claim: str, paper: Paper, reason: str) -> None:
        if paper is not None:
            self.claims.append(Claim(claim, self._quoted(paper), reason, "not run"))

    def rank(
        self, claim: str, paper: Paper, higher: pd.Series, lower: pd.Series, form: str = ".1%", beside: str = ""
    ) -> None:
        """The claim that `higher` leads, paired by model and seed."""
        leads = (higher.groupby(PARENT).mean() - lower.groupby(PARENT).mean()).dropna()
        self._judge(claim, paper, leads, f"{spread(higher, form)} against {spread(lower, form)}{beside}")

    def above(self, claim: str, paper: Paper, figures: pd.Series, level: float, ours: str) -> None:
        self._judge(claim, paper, figures.groupby(PARENT).mean().dropna() - level, ours)

    def link(self, claim: str, paper: Paper, frame: pd.DataFrame, signs: dict[Cell, int]) -> None:
        if self.can_relate(claim, paper, frame, list(signs)):
            self.state(claim, paper, taus(frame, list(signs)), evidence.linked(frame, signs))

    def no_link(
        self, claim: str, paper: Paper, frame: pd.DataFrame, cells: Sequence[Cell], limit: float = evidence.WEAK
    ) -> None:
        if self.can_relate(claim, paper, frame, cells):
            self.state(claim, paper, taus(frame, cells), evidence.all_weak(frame, cells, limit))

    def can_relate(self, claim: str, paper: Paper, frame: pd.DataFrame, cells: Sequence[Cell]) -> bool:
        """If not, the claim is entered as not run."""
        missing = sorted({name for cell in cells for name in cell} - set(frame.columns))
        if missing or frame.empty:
            self.skip(claim, paper, _UNMEASURED if frame.empty else f"Needs {', '.join(missing)}")
        return not (missing or frame.empty)

    def relate(self, title: str, frame: pd.DataFrame, rows: Sequence[str], columns: Sequence[str]) -> None:
        rows, columns = ([name for name in names if name in frame] for names in (rows, columns))
        if rows and columns:
            self.correlations[title] = correlate(frame, rows, columns)

    def draw(self, title: str, frame: pd.DataFrame, metrics: Sequence[str], across: str) -> None:
        """Each variant's mean against its amount, with the standard deviation over seeds."""
        metrics = [name for name in metrics if name in frame]
        if frame.empty or not metrics:
            return
        seeds = frame.groupby(["variant", "amount", "seed"])[metrics].mean().groupby(["variant", "amount"])
        means, spreads = seeds.mean(), seeds.std().fillna(0)
        variants = means.index.unique("variant")
        panels = {m: {v: (means.loc[v].index, means.loc[v][m], spreads.loc[v][m]) for v in variants} for m in metrics}
        self.figures[title] = plots.curves(panels, across)

    def _judge(self, claim: str, paper: Paper, leads: pd.Series, ours: str) -> None:
        if leads.empty:
            self.skip(claim, paper, _UNMEASURED)
        else:
            # "Undecided" would suggest that more seeds could tell, when every model scores the same on both sides.
            holds = False if paper is None and evidence.tied(leads) else evidence.positive(leads)
            self.state(claim, paper, f"{ours}; so in {(leads > 0).sum()} of {len(leads)}", holds)

    def _quoted(self, paper: Paper) -> str:
        if not isinstance(paper, Mapping):
            return paper or ""
        if self.dataset and self.dataset in paper:
            return paper[self.dataset]
        name, figure = next(iter(paper.items()))
        return f"On {name}: {figure}"


def taus(frame: pd.DataFrame, cells: Sequence[Cell]) -> str:
    """One cell with its interval; of several, the range and the strongest."""
    found = evidence.intervals(frame, cells).dropna()
    if found.empty:
        return "No τ"
    strongest = found["tau"].abs().idxmax()
    text = "τ = {tau:.2f} [{low:.2f}, {high:.2f}], n = {n:.0f}".format(**found.loc[strongest])
    if len(cells) == 1:
        return text
    span = f"{len(found)} cells from {found['tau'].min():.2f} to {found['tau'].max():.2f}"
    return f"{span}; strongest {' with '.join(strongest)}, {text}"
