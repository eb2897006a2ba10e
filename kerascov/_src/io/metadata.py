"""The file of --slices, as a frame with a row for each input."""

import contextlib
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from kerascov._src.core.errors import InputError, warn
from kerascov._src.io import tables
from kerascov._src.io.tables import decimal_mark, is_number, value_of

_MISSING = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "-", "?")


def read(path: Path, count: int, names: list[str] | None) -> pd.DataFrame:
    """For `count` inputs, which are matched by name if they are files."""
    table = tables.read(path, prose=True)
    frame = table.frame(text=range(len(table.names)))[0]
    if names is not None:
        frame = _by_name(frame, names, path)
    elif len(frame) < count and len(rows := _every_row(table, count)) == count:
        frame = pd.DataFrame(rows, columns=table.names, dtype=object)
    elif len(frame) != count:
        raise InputError(
            f"{path} has {len(frame):,} rows, but the data has {count:,} inputs. Give a row for each, in order."
        )
    return frame.apply(_typed)


def _every_row(table: tables.CsvFile, wanted: int) -> list[list[str]]:
    """Also those that are blank or look like a footer, since metadata may be missing for any input."""
    rows = [table.in_use(row) for _, row in table.records()]
    return rows if any(map(any, rows[wanted:])) else rows[:wanted]


def _by_name(frame: pd.DataFrame, names: list[str], path: Path) -> pd.DataFrame:
    """By the column that names the most files, each by as much of its path as tells it from the others."""

    def endings(name: str) -> list[str]:
        parts = PurePosixPath(name).parts
        return [*("/".join(parts[start:]) for start in range(len(parts))), PurePosixPath(name).stem]

    owners = pd.Series([ending for name in names for ending in dict.fromkeys(endings(name))]).value_counts()

    def rows_in(column: pd.Series) -> np.ndarray:
        listed: dict[str, set[int]] = {}
        for row, cell in enumerate(column.str.replace("\\", "/")):
            for ending in endings(cell)[:-1]:
                listed.setdefault(ending, set()).add(row)
        told = ([e for e in endings(name) if owners[e] == 1 and len(listed.get(e, ())) == 1] for name in names)
        return np.array([min(listed[some[0]]) if some else -1 for some in told])

    position, rows = max(enumerate(rows_in(column) for _, column in frame.items()), key=lambda one: (one[1] >= 0).sum())
    if (unlisted := rows < 0).all():
        raise InputError(f"No column of {path} names the files. Add one with names such as {names[0]}.")
    if unlisted.any():
        warn(f"{path} has no single row for {unlisted.sum():,} of the files, such as {names[unlisted.argmax()]}.")
    others = frame.iloc[:, [at for at in range(frame.shape[1]) if at != position]]
    return others.iloc[rows].reset_index(drop=True).mask(pd.Series(unlisted), axis=0)


def _typed(column: pd.Series) -> pd.Series:
    """A column holds numbers or dates only if all its known cells do. Among words, "NA" is a word too."""
    known = column.mask(column.str.lower().isin(_MISSING))
    cells = set(known.dropna())
    with contextlib.suppress(ValueError):
        if cells and all(map(is_number, cells)):
            mark = decimal_mark(cells)
            return known.map({cell: value_of(cell, mark) for cell in cells}).astype(float)
        if cells:
            return pd.to_datetime(known, format="ISO8601")
    return column.mask(column == "")
