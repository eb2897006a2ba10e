"""CSV files as people and spreadsheets save them: their columns as numbers, text or a data frame."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kerascov._src.core.errors import InputError
from kerascov._src.core.storage import unmarked
from kerascov._src.io.blocks import Block, blocks
from kerascov._src.io.layout import Layout, layout_of
from kerascov._src.io.numerals import decimal_mark, is_number, value_of

_EXACT = 2.0**53  # float64 holds every whole number below this


class Cells(NamedTuple):
    numbers: np.ndarray  # (rows, columns)
    text: list[np.ndarray]  # an array of str objects for each column
    footers: list[int]  # the lines taken for totals or notes


class _CellError(Exception):
    """Its arguments are the row, the column, the cell and what is wrong with it."""


@dataclass(frozen=True)
class Table:
    """A file of which only the first rows have been read. Blank rows and columns are not counted."""

    layout: Layout

    @property
    def path(self) -> Path:
        return self.layout.file.path

    @property
    def header(self) -> list[str] | None:
        header = self.layout.header
        return list(map(unmarked, header)) if header and self.layout.marked else header

    @property
    def first_row(self) -> list[str]:
        return self.layout.head[0]

    @property
    def names(self) -> list[str]:
        return self.header or [f"column {number + 1}" for number in range(len(self.first_row))]

    def find(self, *wanted: str) -> list[int]:
        """The columns that have the first of these names to occur, whatever its case and punctuation."""
        keys = [key(name) for name in self.names]
        return next(([i for i, k in enumerate(keys) if k == key(name)] for name in wanted if key(name) in keys), [])

    def is_text(self, position: int) -> bool:
        """Judged by the first rows."""
        return not all(is_number(row[position]) for row in self.layout.head if row[position])

    def line(self, row: int) -> int:
        """Where a row is in the file. This reads the file again, so it is for messages."""
        skipped = self.layout.skipped
        with self.layout.file.open() as stream:
            records = self.layout.records(itertools.islice(stream, skipped, None), skipped)
            return next(itertools.islice(records, row, None))[0]

    def cells(self, numbers: Sequence[int] = (), text: Sequence[int] = (), dtype: Any = np.float32) -> Cells:
        """The given columns, in one pass over the file."""
        mark = decimal_mark({row[at] for row in self.layout.head for at in numbers})
        try:
            try:
                return self._cells(numbers, text, dtype, mark)
            except _CellError as error:
                # Only later rows may tell what a comma means.
                if mark or "," not in error.args[2] or not (mark := self._decimal_mark(numbers)):
                    raise
            return self._cells(numbers, text, dtype, mark)
        except _CellError as error:
            row, position, _, problem = error.args
            raise InputError(
                f"{self.path}, line {self.line(row)}, column {self.names[position]!r}: {problem}"
            ) from None

    def frame(
        self, positions: Sequence[int] | None = None, text: Collection[int] | None = None
    ) -> tuple[pd.DataFrame, list[int]]:
        """The columns under their names, and the lines of the footers.

        Those in `text`, by default all that have words in them, are strings as written: "NA" is a word like any
        other. The rest are int64 if they hold whole numbers, and otherwise float64.
        """
        positions = range(len(self.names)) if positions is None else positions
        words = [at for at in positions if (self.is_text(at) if text is None else at in text)]
        figures = [at for at in positions if at not in words]
        cells = self.cells(figures, words, np.float64)
        columns = {
            at: pd.Series(values, dtype=object, copy=False) for at, values in zip(words, cells.text, strict=True)
        }
        columns |= {at: self._typed(at, values) for at, values in zip(figures, cells.numbers.T, strict=True)}
        frame = pd.DataFrame({at: columns[at] for at in positions}, copy=False)
        frame.columns = [self.names[at] for at in positions]
        return frame, cells.footers

    def _typed(self, position: int, values: np.ndarray) -> np.ndarray:
        if (values != np.rint(values)).any() or (largest := np.abs(values).max()) >= 2.0**63:
            return values
        if largest < _EXACT:
            return values.astype(np.int64)
        written = self.cells(text=[position]).text[0]  # long identifiers, which a float has rounded
        return np.array(
            [int(c) if c.lstrip("+-").isdecimal() else int(v) for c, v in zip(written, values, strict=True)]
        )

    def _decimal_mark(self, positions: Sequence[int]) -> str:
        columns = [self.layout.used[at] for at in positions]
        found = blocks(self.layout, columns, "")
        return decimal_mark({cell for block in found for column in columns for cell in block.columns[column]})

    def _cells(self, numbers: Sequence[int], text: Sequence[int], dtype: Any, mark: str) -> Cells:
        used, rows = self.layout.used, 0
        figures: list[np.ndarray] = []
        words: list[list[np.ndarray]] = [[] for _ in text]
        # With a decimal comma between quotes, pandas would take 1.234 for a little over one.
        written = [*text, *numbers] if mark == self.layout.delimiter else text
        for block in blocks(self.layout, {used[at] for at in written}, mark):
            figures.append(self._numbers(block, numbers, dtype, mark, rows))
            for parts, at in zip(words, text, strict=True):
                cells = block.columns[used[at]]
                parts.append(np.array(list(map(unmarked, cells)), object) if self.layout.marked else cells)
            rows += len(block.columns[0])
        if not rows:
            raise InputError(f"{self.path} has a header and no rows.")
        return Cells(np.concatenate(figures, axis=1).T, [np.concatenate(parts) for parts in words], block.footers)

    def _numbers(self, block: Block, positions: Sequence[int], dtype: Any, mark: str, before: int) -> np.ndarray:
        """(columns, rows)."""
        values = np.empty((len(positions), len(block.columns[0])), dtype)
        for at, position in enumerate(positions):
            column = block.columns[self.layout.used[position]]
            if column.dtype.kind in "iu" or (column.dtype.kind == "f" and np.isfinite(column).all()):
                values[at] = column
                continue
            codes, distinct = pd.factorize(column, use_na_sentinel=False)
            parsed = np.empty(len(distinct))
            for code, cell in enumerate(map(str, distinct)):
                try:
                    parsed[code] = value_of(cell, "." if column.dtype.kind == "f" else mark)
                except ValueError as error:
                    raise _CellError(before + int(np.argmax(codes == code)), position, cell, error) from None
            values[at] = parsed[codes]
        return values


def key(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def read(path: Path, is_data: Callable[[list[str]], bool] = lambda row: False, *, prose: bool = False) -> Table:
    """The table in a file.

    Args:
        is_data: May say that a first row with no number in it is still no header.
        prose: Whether the file may be one column of sentences, whose spaces and semicolons separate nothing.
    """
    return Table(layout_of(path, is_data, prose))
