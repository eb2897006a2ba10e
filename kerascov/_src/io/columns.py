"""Which columns of a table are inputs and which are labels, for a model of a matrix, of named columns or of text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kerascov._src.core.errors import InputError
from kerascov._src.io import tables
from kerascov._src.io.tables import LABEL_COLUMNS, CsvFile
from kerascov._src.problem.threats.base import Signal


@dataclass(frozen=True)
class Request:
    """How to read. `shape` is that of one model input, channels last, if there is a model."""

    shape: tuple[int | None, ...] | None = None
    labels: Path | None = None
    label_column: str | None = None
    columns: list[str] | None = None  # of a table, in the order that the model takes them
    classes: list[str] | None = None  # their names, if those are stated
    upright: bool = True  # whether images may be turned by their EXIF tag
    fields: dict[str, bool] | None = None  # the columns that a model takes by name, each with whether it is text
    text: bool = False  # whether the model takes one string
    vocabulary: Collection[str] = ()  # the model's, which may show a file's code page
    targets: int | None = None  # if labels are no classes, how many numbers each has; 0 if that is not known
    masks: tuple[int, ...] | None = None  # if labels are masks, their height and width; empty for the images' own
    needs_labels: bool = True  # whether a table must have the label column that was named
    window: int | None = None  # this and the next four are for a table of readings
    stride: int | None = None
    forecast: list[str] | None = None
    for_training: bool = False
    states: list[str] | None = None  # a detector's classes; a window is normal only if all its readings are
    sample_rate: int | None = None


@dataclass(frozen=True)
class Dataset:
    x: Any  # an array, `Images`, or for `fields` a data frame
    y: Any  # None, `Masks`, or an array of numbers, one-hot rows or names
    source: str
    names: list[str] | None = None
    classes: list[str] | None = None  # every class, also those that gave no image
    by_folder: bool = False  # whether the labels are the names of folders
    columns: list[str] | None = None
    files: list[Path] = field(default_factory=list)  # those that the data consists of
    notes: list[str] = field(default_factory=list)
    label_names: list[str] | None = None  # of the columns that hold targets
    signal: Signal | None = None  # if the inputs are windows of readings, or sound
    predicted: Sequence[int] = ()  # the channels whose next readings are the labels
    spacing: tuple[int, int] | None = None  # how many windows apart two share no reading, and two are independent


_INDEX_COLUMNS = ("", "id", "index", "unnamed0", "row", "no")
_TEXT_COLUMNS = ("text", "message", "sentence", "review", "comment", "body")


def as_matrix(table: CsvFile, request: Request) -> Dataset:
    columns, labelled, notes = features(table, request)
    names = [table.names[at] for at in columns]
    y: np.ndarray | None = None
    if request.targets is None:
        cells = table.cells(columns, labelled)
        y = _classes(table, cells.text[0]) if labelled else None
    else:  # read together, so that all columns settle what a comma means
        cells = table.cells(columns + labelled)
        y = cells.numbers[:, len(columns) :] if labelled else None
    notes = [*_footers(cells.footers), *notes, f"The features, in order: {_some(names)}."]
    x, label_names = cells.numbers[:, : len(columns)], _label_names(table, labelled, request)
    return Dataset(x, y, str(table.path), columns=table.header and names, notes=notes, label_names=label_names)


def features(table: CsvFile, request: Request) -> tuple[list[int], list[int], list[str]]:
    """For a model of one matrix: the columns of features in its order, those of labels, and notes."""
    every, notes = list(range(len(table.names))), []
    labelled = [] if request.labels else label_columns(table, request, every)
    columns = [at for at in every if at not in labelled]
    if request.columns and table.header:
        columns = [column(table, name, request) for name in request.columns]
    wanted = None if request.shape is None or None in request.shape else int(np.prod(request.shape))  # type: ignore[arg-type]
    if wanted is not None and len(columns) > wanted and is_index(table, columns[0]):
        notes.append(f"Took the column {table.names[columns.pop(0)]!r} for row numbers.")
    if wanted not in (None, len(columns)):
        advice = "Choose them with --columns" if labelled else "Name the label's column with --label-column"
        raise InputError(
            f"{table.path} has {len(columns):,} columns of features, but the model takes {wanted:,}. {advice}. "
            f"It has {_listing(table, request)}."
            + (f" A table of readings needs {request.shape[1]} columns." if len(request.shape or ()) == 2 else "")  # type: ignore[index]
        )
    if not columns:
        raise InputError(f"{table.path} has no columns of features. It has {_listing(table, request)}.")
    return columns, labelled, notes


def as_frame(table: CsvFile, request: Request, fields: dict[str, bool]) -> Dataset:
    """The frame has the model's names for the columns, in the file's order."""
    if table.header is None:
        raise InputError(f"The model takes columns by name, so {table.path} needs a header: {_some(list(fields))}.")
    if missing := [name for name in fields if name not in table.names and not table.find(name)]:
        raise InputError(
            f"{table.path} has no column {', '.join(map(repr, missing[:12]))}, which the model takes. "
            f"It has {_listing(table, request)}."
        )
    named = dict(sorted((column(table, name, request), name) for name in fields))
    others = [at for at in range(len(table.names)) if at not in named]
    frame, footers = table.frame(list(named), [at for at, name in named.items() if fields[name]])
    frame.columns = list(named.values())
    labelled = [] if request.labels else label_columns(table, request, others)
    y, label_names = labels(table, labelled, request) if labelled else (None, None)
    unused = [table.names[at] for at in others if at not in labelled]
    notes = _footers(footers)
    if unused:
        notes.append(f"The model does not take the columns {_some(unused)}.")
    return Dataset(frame, y, str(table.path), columns=list(frame.columns), notes=notes, label_names=label_names)


def as_text(table: CsvFile, request: Request) -> Dataset:
    among = [at for at in range(len(table.names)) if not is_index(table, at)]
    labelled = [] if request.labels else label_columns(table, request, among)
    among = [at for at in among if at not in labelled]
    if request.columns:
        found = [column(table, name, request) for name in request.columns]
    else:
        found = [at for at in table.find(*_TEXT_COLUMNS) if at in among] or [at for at in among if table.is_text(at)]
    if len(found) != 1:
        raise InputError(
            f"Which column of {table.path} holds the text? Name that one with --columns. "
            f"It has {_listing(table, request)}."
        )
    name, others = table.names[found[0]], [at for at in among if at != found[0]]
    cells = table.cells(text=found)
    shown = list(map(repr, table.names)) if _names_are_sure(table, request) else range(1, len(table.names) + 1)
    notes = [*_footers(cells.footers), f"The text is the column {shown[found[0]]}."]
    if len(others) == 1 and not (labelled or request.labels or request.label_column) and request.needs_labels:
        labelled = others
        notes.append(f"Took the column {shown[others[0]]} for the labels.")
    y, label_names = labels(table, labelled, request) if labelled else (None, None)
    return Dataset(cells.text[0], y, str(table.path), columns=[name], notes=notes, label_names=label_names)


def labels_file(path: Path, request: Request) -> tuple[np.ndarray, list[str] | None]:
    def is_data(row: list[str]) -> bool:
        """A column of class names has no numbers to tell its header by."""
        named = request.label_column or tables.key(row[0]) in map(tables.key, LABEL_COLUMNS)
        return len(row) == 1 and request.targets is None and not named

    table = tables.read(path, is_data)
    return labels(table, label_columns(table, request, list(range(len(table.names))), only=True), request)


def labels(table: CsvFile, positions: list[int], request: Request) -> tuple[np.ndarray, list[str] | None]:
    """Classes as they are written, or targets as numbers with the names of their columns."""
    if request.targets is None:
        return _classes(table, table.cells(text=positions).text[0]), None
    return table.cells(positions).numbers, _label_names(table, positions, request)


def label_columns(table: CsvFile, request: Request, among: list[int], only: bool = False) -> list[int]:
    """With `only`, there must be labels, and they are all the candidates if that count fits."""
    if request.label_column:
        return _named_labels(table, request.label_column, request, only)
    # In a table of features, "y" may as well be a coordinate.
    usual = [name for name in LABEL_COLUMNS if name != "y" or not table.find("x")]
    found, count = [at for at in table.find(*usual) if at in among], request.targets or 1
    if only and len(found) != count:
        found = found if len(found) > count else [at for at in among if not is_index(table, at)]
    if len(found) != count and (found or only):
        question = (
            f"Which column of {table.path} holds the labels? Name it"
            if count == 1
            else f"Which {count:,} columns of {table.path} hold the labels? List them in the model's order"
        )
        raise InputError(f"{question} with --label-column. It has {_listing(table, request)}.")
    return found


def _named_labels(table: CsvFile, text: str, request: Request, only: bool) -> list[int]:
    names = [text] if text in table.names else [name.strip() for name in text.split(",")]
    if len(names) > 1 and request.targets is None and request.needs_labels:
        raise InputError(
            f"--label-column names {len(names)} columns, but a classifier's labels are one. "
            "For a column per label add --task multi-label, and for several amounts --tolerance."
        )
    if request.targets and len(names) != request.targets:
        raise InputError(
            f"The model has {request.targets:,} outputs, but --label-column names {len(names):,}. "
            "List a column for each output, with commas."
        )
    if not (only or request.needs_labels):
        names = [name for name in names if _matches(table, name)]
    return [column(table, name, request) for name in names]


def _matches(table: CsvFile, wanted: str) -> list[int]:
    exact = [at for at, name in enumerate(table.names) if name == wanted]
    numbered = [int(wanted) - 1] if wanted.isdecimal() and 0 < int(wanted) <= len(table.names) else []
    return exact or table.find(wanted) or numbered


def column(table: CsvFile, wanted: str, request: Request) -> int:
    if len(found := _matches(table, wanted)) != 1:
        raise InputError(
            f"{table.path} has {len(found) or 'no'} columns named {wanted!r}. It has {_listing(table, request)}."
        )
    return found[0]


def is_index(table: CsvFile, position: int) -> bool:
    return tables.key(table.names[position]) in _INDEX_COLUMNS


def _classes(table: CsvFile, cells: np.ndarray) -> np.ndarray:
    codes, distinct = pd.factorize(cells)
    names = distinct.astype(str)[codes]
    if (missing := names == "").any():
        line = table.line(int(missing.argmax()))
        raise InputError(f"{table.path}, line {line}: the label is missing. Fill it in, or remove the row.")
    return names


def _label_names(table: CsvFile, positions: list[int], request: Request) -> list[str] | None:
    return [table.names[at] for at in positions] if positions and table.header and request.targets else None


def _footers(lines: list[int]) -> list[str]:
    return [f"Took line {line} for a total or a note." for line in lines]


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:12], "…"])


def _names_are_sure(table: CsvFile, request: Request) -> bool:
    """In a table of words alone, what was taken for the header may be the first record, which no message may quote."""
    given = [*(request.fields or ()), *(request.columns or ()), *(request.label_column or "").split(",")]
    known = set(map(tables.key, [*given, *LABEL_COLUMNS, *_TEXT_COLUMNS])) - {"", "y"}  # "y" may mean yes
    for at, name in enumerate(table.header or ()):
        below = {row[at] for row in table.head} - {""}
        if name and below and name not in below and (tables.key(name) in known or not table.is_text(at)):
            return True
    return table.header is None or table.marked


def _listing(table: CsvFile, request: Request) -> str:
    if not _names_are_sure(table, request):
        return f"{len(table.names):,} column{'s' if len(table.names) > 1 else ''}, and perhaps no header"
    listed = ", ".join(map(repr, table.names[:12]))
    return listed if len(table.names) <= 12 else f"{listed} and {len(table.names) - 12:,} more"
