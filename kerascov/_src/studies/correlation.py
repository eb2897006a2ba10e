"""Correlations between the columns of a table, with the papers' marks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from kerascov._src.core import statistics
from kerascov._src.core.errors import InputError, one_of, real_number

_METHODS = {"kendall": stats.kendalltau, "spearman": stats.spearmanr, "pearson": stats.pearsonr}
_FEWEST_PAIRS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Correlation:
    """Correlations as data frames, with a cell for each pair of columns.

    Attributes:
        r: The coefficients; NaN for a constant column, or fewer than three pairs.
        p: Two-sided p-values, adjusted if `holm`.
        n: The finite pairs behind each cell.
        method: "kendall", "spearman" or "pearson".
        alpha: The level of significance.
        holm: Whether the p-values are adjusted by Holm's method.
    """

    r: pd.DataFrame
    p: pd.DataFrame
    n: pd.DataFrame
    method: str
    alpha: float
    holm: bool

    @property
    def marks(self) -> pd.DataFrame:
        """ "X" where p is above alpha, "?" where there is no coefficient, and "" where it is significant."""
        return self._like(np.where(self.r.isna(), "?", np.where(self.p > self.alpha, "X", "")))

    @property
    def strength(self) -> pd.DataFrame:
        """Guilford's scale: "low" below 0.4, "moderate" up to 0.7, "high" up to 0.9, then "very high"."""
        size = self.r.abs().round(12).to_numpy()
        grades = [size < 0.4, size <= 0.7, size <= 0.9, size > 0.9]
        return self._like(np.select(grades, ["low", "moderate", "high", "very high"], "?"))

    def to_frame(self) -> pd.DataFrame:
        """A row per cell."""
        parts = {"r": self.r, "p": self.p, "n": self.n, "mark": self.marks, "strength": self.strength}
        cells = pd.MultiIndex.from_product([self.r.index, self.r.columns], names=["row", "column"])
        return pd.DataFrame({name: part.to_numpy().ravel() for name, part in parts.items()}, cells).reset_index()

    def plot(self) -> Any:
        """A heat map, with the marks."""
        from kerascov._src.core.plots import study_heat_map

        rows, columns = ([str(name) for name in axis] for axis in self.r.axes)
        return study_heat_map(self.r.to_numpy(), self.marks.to_numpy(), rows, columns, self.method.capitalize())

    def __repr__(self) -> str:
        cells = self._like(np.char.mod("%.2f", self.r.to_numpy())).replace("nan", "") + self.marks
        return f"{self.method.capitalize()}; X: p > {self.alpha:g}{' after Holm' * self.holm}; ?: undefined\n{cells}"

    def _like(self, cells: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(cells, self.r.index, self.r.columns)


def correlate(
    table: Any,
    rows: Sequence[str] | str | None = None,
    columns: Sequence[str] | str | None = None,
    method: str = "kendall",
    *,
    alpha: float = 0.05,
    holm: bool = False,
) -> Correlation:
    """Correlate some columns of a table with others.

    The p-values assume independent observations, so they are optimistic for nested suites or sibling models.

    Args:
        table: A data frame, or a dict of columns, with a row per observation.
        rows: The names of the columns that become the result's rows; by default all numeric ones.
        columns: The names of those to correlate them with; by default the same as `rows`.
        method: "kendall" (τ-b), "spearman" or "pearson".
        alpha: A p-value above this is marked as not significant.
        holm: Adjust the p-values for the number of distinct pairs.

    Returns:
        A `Correlation`.

    Example:
        ```python
        table = {"nc": [0.61, 0.64, 0.70, 0.72, 0.75], "clever": [1, 3, 2, 4, 4]}
        print(kc.studies.correlate(table, "nc", "clever"))
        ```
    """
    frame, test = _frame(table), _METHODS[one_of("method", method, _METHODS)]
    alpha, rows = real_number("alpha", alpha, 0, 1), _numeric(frame, rows)
    columns = rows if columns is None else _numeric(frame, columns)
    cells = {frozenset((a, b)): _cell(frame[a], frame[b], test) for a in rows for b in columns}
    if holm:
        tested = [pair for pair, cell in cells.items() if len(pair) == 2 and not math.isnan(cell[1])]
        for pair, p in zip(tested, statistics.holm([cells[pair][1] for pair in tested]), strict=True):
            cells[pair] = cells[pair][0], float(p), cells[pair][2]
    frames = (
        pd.DataFrame([[cells[frozenset((a, b))][part] for b in columns] for a in rows], rows, columns)
        for part in range(3)
    )
    return Correlation(*frames, method=method, alpha=alpha, holm=bool(holm))  # type: ignore[misc]


def differences(table: Any, by: Sequence[str] | str, column: str, baseline: Any) -> pd.DataFrame:
    """After minus before: subtract each group's baseline row from its other rows.

    Args:
        table: A data frame, or a dict of columns.
        by: The column or columns that tell the groups apart.
        column: The column that marks the baseline.
        baseline: Its value in the one baseline row of each group.

    Returns:
        A data frame of the other rows, whose numbers are the differences.

    Example:
        ```python
        table = {"model": ["a", "a"], "retraining": ["none", "pgd"], "accuracy": [0.9, 0.85]}
        kc.studies.differences(table, by="model", column="retraining", baseline="none")
        ```
    """
    frame, keys = _frame(table), [by] if isinstance(by, str) else list(by)
    _check_present(frame, [*keys, column])
    is_baseline = frame[column] == baseline
    before, after = frame[is_baseline].set_index(keys), frame[~is_baseline].set_index(keys)
    if before.index.has_duplicates or not after.index.isin(before.index).all():
        raise InputError(f"Each group of {keys} needs exactly one row with {column} = {baseline!r}.")
    measured = [name for name in _numeric(after, None) if name != column]
    after[measured] = after[measured].astype(float) - before.loc[after.index, measured].to_numpy(float)
    return after.reset_index()


def _frame(table: Any) -> pd.DataFrame:
    try:
        frame = pd.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise InputError(f"table must be a data frame, or a dict of equally long columns: {error}") from error
    if frame.columns.has_duplicates:
        raise InputError(f"The table has several columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    return frame


def _check_present(frame: pd.DataFrame, names: list[str]) -> None:
    if missing := [name for name in names if name not in frame]:
        raise InputError(f"The table has no column {missing[0]!r}. It has {list(frame)}.")


def _numeric(frame: pd.DataFrame, names: Sequence[str] | str | None) -> list[str]:
    numeric = list(frame.select_dtypes(["number", "bool"]))
    chosen = numeric if names is None else [names] if isinstance(names, str) else list(names)
    _check_present(frame, chosen)
    if not chosen or not set(chosen) <= set(numeric):
        raise InputError(f"Only columns of numbers will do; got {chosen}. The table's numeric columns are {numeric}.")
    return chosen


def _cell(first: pd.Series, second: pd.Series, test: Any) -> tuple[float, float, int]:
    pairs = np.stack([column.to_numpy(float, na_value=np.nan) for column in (first, second)])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    if pairs.shape[1] < _FEWEST_PAIRS or not np.ptp(pairs, axis=1).all():
        return math.nan, math.nan, pairs.shape[1]
    r, p = test(*pairs)
    return float(r), float(p), pairs.shape[1]
