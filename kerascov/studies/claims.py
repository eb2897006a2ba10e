"""A paper's claims, held against a study's table by rules that are fixed beforehand."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from scipy import stats

from kerascov.plots import studies as plots
from kerascov.studies.correlation import Correlation, correlate

_FEWEST_SEEDS, _FEWEST_POINTS, _ALPHA = 3, 10, 0.05
_KEYS = ["model", "seed", "variant", "amount"]


class Claim(NamedTuple):
    claim: str
    paper: str
    ours: str
    verdict: str  # "reproduced", "not reproduced", "undecided" or "not run"


@dataclass
class Analysis:
    claims: list[Claim] = field(default_factory=list)
    correlations: dict[str, Correlation] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)

    def state(self, claim: str, paper: str, ours: str, holds: bool | None) -> None:
        verdict = "undecided" if holds is None else "reproduced" if holds else "not reproduced"
        self.claims.append(Claim(claim, paper, ours, verdict))

    def skip(self, claim: str, paper: str, reason: str) -> None:
        self.claims.append(Claim(claim, paper, reason, "not run"))

    def rank(
        self, claim: str, paper: str, higher: pd.Series, lower: pd.Series, form: str = ".1%", beside: str = ""
    ) -> None:
        """Reproduced if `higher` leads by a one-sided t-test, paired by seed. Models are averaged within a seed."""
        pairs = pd.concat([by_seed(higher), by_seed(lower)], axis=1).dropna()
        lead, holds = pairs.iloc[:, 0] - pairs.iloc[:, 1], None
        if len(lead) >= _FEWEST_SEEDS:
            holds = lead.mean() > stats.t.isf(_ALPHA, len(lead) - 1) * lead.sem()
        self.state(claim, paper, f"{spread(higher, form)} against {spread(lower, form)}{beside}", holds)

    def link(self, claim: str, paper: str, found: Correlation, signs: dict[tuple[str, str], int]) -> None:
        """Reproduced if most of the pairs are significant, with the paper's sign."""
        cells = found.to_frame().set_index(["row", "column"])
        if not all(pair in cells.index for pair in signs):
            self.skip(claim, paper, "Needs other criteria")
            return
        cells = cells.loc[list(signs)]
        agreeing = (cells["mark"] == "") & (cells["r"] * list(signs.values()) > 0)
        holds = agreeing.mean() > 0.5 if decisive(cells) else None
        if len(cells) == 1:
            self.state(claim, paper, "τ = {r:.2f}, p = {p:.2g}, n = {n}".format(**cells.iloc[0]), holds)
        else:
            self.state(claim, paper, f"{agreeing.sum()} of {len(cells)} pairs; {span(cells)}", holds)

    def no_link(self, claim: str, paper: str, found: Correlation) -> None:
        """Reproduced if most cells are not significant."""
        cells = found.to_frame().dropna()
        significant = cells["mark"] == ""
        ours = f"{significant.sum()} of {len(cells)} cells significant; {span(cells)}"
        self.state(claim, paper, ours, significant.mean() < 0.5 if decisive(cells) else None)

    def relate(self, title: str, frame: pd.DataFrame, rows: list[str], columns: list[str]) -> Correlation:
        self.correlations[title] = correlate(frame, rows, columns)
        return self.correlations[title]

    def draw(self, title: str, frame: pd.DataFrame, metrics: list[str], across: str) -> None:
        """Each variant's mean against its amount, with the standard deviation over seeds."""
        seeds = frame.groupby(["variant", "amount", "seed"])[metrics].mean().groupby(["variant", "amount"])
        means, spreads = seeds.mean(), seeds.std().fillna(0)
        variants = means.index.unique("variant")
        panels = {m: {v: (means.loc[v].index, means.loc[v][m], spreads.loc[v][m]) for v in variants} for m in metrics}
        self.figures[title] = plots.curves(panels, across)


def wide(table: pd.DataFrame, part: str) -> pd.DataFrame:
    """One part of the tidy table with a column per metric, indexed by model, seed, variant and amount."""
    rows = table[table["part"] == part]
    frame = rows.pivot(index=_KEYS, columns="metric", values="value")
    return frame[list(rows["metric"].unique())].rename_axis(columns=None)


def only(frame: pd.DataFrame, **levels: Any) -> pd.DataFrame:
    """The rows whose index has the given value, or one of a list, at each level named."""
    for level, wanted in levels.items():
        frame = frame[frame.index.isin(wanted if isinstance(wanted, list) else [wanted], level)]
    return frame


def by_seed(values: pd.Series) -> pd.Series:
    return values.groupby("seed").mean()


def spread(values: pd.Series, form: str = ".1%") -> str:
    """The mean over seeds, and its standard deviation if there are several."""
    seeds = by_seed(values).dropna()
    if seeds.empty:
        return "n/a"
    return f"{seeds.mean():{form}}" + (f" ± {seeds.std():{form}}".rstrip("%") if len(seeds) > 1 else "")


def decisive(cells: pd.DataFrame) -> bool:
    """With a handful of points nothing is significant, which must not pass for a finding."""
    return bool((cells.dropna()["n"] >= _FEWEST_POINTS).any())


def span(cells: pd.DataFrame) -> str:
    known = cells.dropna()
    return f"τ from {known['r'].min():.2f} to {known['r'].max():.2f}, n = {known['n'].max()}" if len(known) else "no τ"
