"""A paper's claims and our own controls, with the figures of a run and the rules behind their verdicts.

A rule gives True, False, or None where the run cannot tell. An observation is a parent: one model under one seed.
Whatever was retrained from it belongs to that observation. Seeds of one architecture are alike too, which a correlation
must allow for: see `intervals`.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from kerascov._src.core import plots
from kerascov._src.studies.correlation import Correlation, correlate

_KEYS = ["model", "seed", "variant", "amount"]
Cell = tuple[str, str]

PARENT = ["model", "seed"]
WEAK = 0.4  # Guilford's limit, which both Yan et al. and Dong et al. use
_ALPHA, _FEWEST_PARENTS, _FEWEST_POINTS = 0.05, 5, 10
_MOST_ENUMERATED, _SIGN_DRAWS, _RESAMPLES = 14, 20_000, 400
#: What the paper reports: on every data set, or by data set. None marks a control, which the paper did not test.
Paper = str | Mapping[str, str] | None

_VERDICTS = {True: "reproduced", False: "contradicted", None: "undecided"}
_ANSWERS = {True: "yes", False: "no", None: "undecided"}
_HERE = {True: "holds", False: "fails", None: "is undecided"}
_UNMEASURED = "This run has no such figures"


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


def values(table: pd.DataFrame, part: str, metric: str, variant: Any = None, **levels: Any) -> pd.Series:
    """One metric. It is empty if the study did not measure it."""
    rows = table[(table["part"] == part) & (table["metric"] == metric)].set_index(_KEYS)
    return only(rows, **levels, **({} if variant is None else {"variant": variant}))["value"]


def distinct_runs(frames: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Without repeats. A CSV file does not name its data set, but figures that agree give it away."""

    def is_same(one: pd.DataFrame, other: pd.DataFrame) -> bool:
        ours, theirs = one.align(other, join="inner")
        return not ours.empty and np.allclose(ours, theirs, equal_nan=True)

    return [one for at, one in enumerate(frames) if not any(is_same(one, other) for other in frames[:at])]


def spread(figures: pd.Series, form: str = ".1%") -> str:
    """The mean over seeds, and its standard deviation if there are several."""
    seeds = figures.groupby("seed").mean().dropna()
    if seeds.empty:
        return "n/a"
    return f"{seeds.mean():{form}}" + (f" ± {seeds.std():{form}}".rstrip("%") if len(seeds) > 1 else "")


def positive(leads: Sequence[float] | pd.Series) -> bool | None:
    """Fisher's sign-flip test: whether at most 5% of all choices of signs give so large a sum, or so small a one."""
    values = np.asarray(leads, float)
    values = values[np.isfinite(values)]
    if len(values) <= _MOST_ENUMERATED:
        signs = np.array(list(itertools.product((1, -1), repeat=len(values))))
    else:
        signs = np.random.default_rng(0).choice((1, -1), (_SIGN_DRAWS, len(values)))
    excess, rounding = signs @ values - values.sum(), 1e-9 * np.abs(values).sum()
    return _decided(np.mean(excess >= -rounding) <= _ALPHA, np.mean(excess <= rounding) <= _ALPHA)


def tied(leads: pd.Series) -> bool:
    """Whether there are enough leads to decide on, and each is exactly 0."""
    return len(leads) >= _FEWEST_PARENTS and not leads.any()


def intervals(frame: pd.DataFrame, cells: Sequence[Cell], jointly: bool = False) -> pd.DataFrame:
    """Kendall's τ of each pair of columns, with the `low` and `high` ends of a 95% interval, and its `n` points.

    A few architectures can line up by chance, however many seeds each has. So under five of them, the interval also
    spans that of τ within each architecture. With `jointly`, all the intervals hold together.
    """
    (first, second), units = _columns(frame, cells), _units(frame)
    models, alpha = frame.groupby("model").ngroup().to_numpy(), _ALPHA / (len(cells) if jointly else 1)
    low, high = _jackknife(first, second, units, np.zeros_like(models), alpha)
    if 1 < len(np.unique(models)) < _FEWEST_PARENTS:
        within = _jackknife(first, second, units, models, alpha)
        low, high = np.minimum(low, within[0]), np.maximum(high, within[1])
    found = {"tau": _tau(first, second), "low": low, "high": high, "n": np.sum(np.isfinite(first + second), axis=0)}
    return pd.DataFrame(found, pd.MultiIndex.from_tuples(cells))


def linked(frame: pd.DataFrame, signs: dict[Cell, int]) -> bool | None:
    """Whether most of the cells are shown to have the given signs, or most the opposite ones."""
    shown = _signs(intervals(frame, list(signs))) * np.array(list(signs.values()))
    return _decided(np.mean(shown > 0) > 0.5, np.mean(shown < 0) > 0.5)


def all_weak(frame: pd.DataFrame, cells: Sequence[Cell]) -> bool | None:
    """Whether every cell is shown to lie within ±WEAK, or one beyond it. Constant columns are left out."""
    each, joint = (intervals(frame, cells, jointly).dropna() for jointly in (False, True))
    inside = len(each) > 0 and ((each["low"] > -WEAK) & (each["high"] < WEAK)).all()
    return _decided(inside, ((joint["low"] > WEAK) | (joint["high"] < -WEAK)).any())


def mostly_weak(frame: pd.DataFrame, cells: Sequence[Cell]) -> bool | None:
    """Whether most cells are weak, or most are not, in 97.5% of the resamples."""
    (first, second), units, rng = _columns(frame, cells), _units(frame), np.random.default_rng(0)
    members = [np.flatnonzero(units == one) for one in np.unique(units)]
    if len(members) < _FEWEST_PARENTS or len(frame) < _FEWEST_POINTS:
        return None
    margins = []
    for drawn in rng.integers(len(members), size=(_RESAMPLES, len(members))):
        rows = np.concatenate([members[one] for one in drawn])
        size = np.abs(_tau(first[rows], second[rows]))
        margins.append(np.sum(size <= WEAK) - np.sum(size > WEAK))
    low, high = np.quantile(margins, [_ALPHA / 2, 1 - _ALPHA / 2])
    return _decided(low > 0, high < 0)


def opposed(one: pd.DataFrame, other: pd.DataFrame, cells: Sequence[Cell]) -> bool | None:
    """Whether some cell is shown to have opposite signs in two sets of models, or most cells the same sign."""
    each, joint = (
        _signs(intervals(one, cells, jointly)) * _signs(intervals(other, cells, jointly)) for jointly in (False, True)
    )
    return _decided((joint < 0).any(), np.mean(each > 0) > 0.5)


def confirmed(frame: pd.DataFrame, cells: Sequence[Cell]) -> bool | None:
    """Whether Spearman and Pearson have the sign of every τ that is shown to have one, or of under half of them."""
    same = [
        all(np.sign(frame[a].corr(frame[b], method)) == sign for method in ("spearman", "pearson"))
        for (a, b), sign in zip(cells, _signs(intervals(frame, cells, jointly=True)), strict=True)
        if sign
    ]
    return _decided(all(same), np.mean(same) < 0.5) if same else None


def _decided(yes: object, no: object) -> bool | None:
    return True if yes else False if no else None


def _signs(found: pd.DataFrame) -> np.ndarray:
    """1 or −1 where an interval leaves out 0, and otherwise 0."""
    return (found["low"] > 0).to_numpy(int) - (found["high"] < 0).to_numpy(int)


def _units(frame: pd.DataFrame) -> np.ndarray:
    """What is resampled: architectures where there are enough, and otherwise parents."""
    by_model = frame.groupby("model")
    return (by_model if by_model.ngroups >= _FEWEST_PARENTS else frame.groupby(PARENT)).ngroup().to_numpy()


def _jackknife(
    first: np.ndarray, second: np.ndarray, units: np.ndarray, strata: np.ndarray, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of τ's interval. The error is the jackknife's, or that of independent points if this is larger."""
    n, count = np.sum(np.isfinite(first + second), axis=0), len(np.unique(units))
    low, high = np.full(len(n), -1.0), np.ones(len(n))
    if count >= _FEWEST_PARENTS:
        kept = (units != one for one in range(count))
        without = np.array([_fisher(_tau(first[rows], second[rows], strata[rows])) for rows in kept])
        freedom = np.maximum(n - 3 - len(np.unique(strata)), 1)
        variance = np.maximum((count - 1) * without.var(axis=0), 0.437 / freedom)  # Fieller et al.
        reach = stats.t.isf(alpha / 2, count - 1) * np.sqrt(variance)
        known, centre = np.isfinite(reach) & (n >= _FEWEST_POINTS), _fisher(_tau(first, second, strata))
        low[known], high[known] = (np.tanh(centre + side * reach)[known] for side in (-1, 1))
    return low, high


def _columns(frame: pd.DataFrame, cells: Sequence[Cell]) -> tuple[np.ndarray, np.ndarray]:
    """The two sides of each cell, both NaN where either is not finite."""
    first, second = (frame.reindex(columns=list(names)).to_numpy(float) for names in zip(*cells, strict=True))
    known = np.isfinite(first) & np.isfinite(second)
    return np.where(known, first, np.nan), np.where(known, second, np.nan)


def _tau(first: np.ndarray, second: np.ndarray, strata: np.ndarray | None = None) -> np.ndarray:
    """τ-b by column, over the pairs of rows within a stratum. SciPy's is too slow for resampling."""
    i, j = np.triu_indices(len(first), 1)
    if strata is not None:
        i, j = (side[strata[i] == strata[j]] for side in (i, j))
    a, b = ((side[i] > side[j]).astype("int8") - (side[i] < side[j]) for side in (first, second))
    untied = np.count_nonzero(a, axis=0) * np.count_nonzero(b, axis=0)
    return np.sum(a * b, axis=0) / np.sqrt(np.where(untied, untied, np.nan))


def _fisher(tau: np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(tau, -0.999, 0.999))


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
            self.state(claim, paper, taus(frame, list(signs)), linked(frame, signs))

    def no_link(self, claim: str, paper: Paper, frame: pd.DataFrame, cells: Sequence[Cell]) -> None:
        """The papers' own rule is a p-value for each cell, as if all models were independent. It is given beside."""
        if self.can_relate(claim, paper, frame, cells):
            significant = sum(correlate(frame, *cell).p.iloc[0, 0] <= _ALPHA for cell in cells)
            ours = f"{taus(frame, cells)}; p ≤ 0.05 in {significant} of {len(cells)}"
            self.state(claim, paper, ours, all_weak(frame, cells))

    def little_link(self, claim: str, paper: Paper, frame: pd.DataFrame, cells: Sequence[Cell]) -> None:
        if self.can_relate(claim, paper, frame, cells):
            sizes = intervals(frame, cells)["tau"].dropna().abs()
            ours = f"{(sizes > WEAK).sum()} of {len(sizes)} cells above 0.4, n = {len(frame)}"
            self.state(claim, paper, ours, mostly_weak(frame, cells))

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
            holds = False if paper is None and tied(leads) else positive(leads)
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
    found = intervals(frame, cells).dropna()
    if found.empty:
        return "No τ"
    strongest = found["tau"].abs().idxmax()
    text = "τ = {tau:.2f} [{low:.2f}, {high:.2f}], n = {n:.0f}".format(**found.loc[strongest])
    if len(cells) == 1:
        return text
    span = f"{len(found)} cells from {found['tau'].min():.2f} to {found['tau'].max():.2f}"
    return f"{span}; strongest {' with '.join(strongest)}, {text}"
