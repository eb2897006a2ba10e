"""Views of a study's tidy table, and its figures in words."""

from typing import Any

import pandas as pd

_KEYS = ["model", "seed", "variant", "amount"]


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


def spread(figures: pd.Series, form: str = ".1%") -> str:
    """The mean over seeds, and its standard deviation if there are several."""
    seeds = figures.groupby("seed").mean().dropna()
    if seeds.empty:
        return "n/a"
    return f"{seeds.mean():{form}}" + (f" ± {seeds.std():{form}}".rstrip("%") if len(seeds) > 1 else "")
