"""CSV files as people and spreadsheets save them: their columns as numbers, text or a data frame.

pandas pads a short row, keeps totals, and merges the rows between stray quotes. So a block of rows that shows any sign
of such things is read row by row, and the others cost no more than pandas does.
"""

import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kerascov._src.core.errors import InputError
from kerascov._src.core.storage import unmarked
from kerascov._src.io.layout import INVISIBLE, Structure, are_numbers, may_be_footer, structure_of, trimmed
from kerascov._src.io.numerals import decimal_mark, is_missing, value_of
from kerascov._src.io.text import as_utf8

Columns = list[np.ndarray]

# In bytes. pandas pays for each column of each block, so a wide table has larger ones.
_BLOCK, _PER_COLUMN, _LARGEST_BLOCK = 1_500_000, 7_000, 16_000_000


class Cells(NamedTuple):
    numbers: np.ndarray  # (rows, columns), with NaN where a value is missing
    text: Columns  # of str objects
    footers: list[int]  # the lines taken for totals or notes


class _CellError(Exception):
    """Its arguments are the row, the column, the cell and what is wrong with it."""


class CsvFile:
    """A table of which only the first rows have been parsed. Blank rows and columns are not counted."""

    def __init__(self, structure: Structure) -> None:
        self.structure, self.path, self.first_row = structure, structure.path, structure.head[0]
        header = structure.header
        self.header = list(map(unmarked, header)) if header and structure.marked else header
        self.names = self.header or [f"column {number + 1}" for number in range(len(self.first_row))]

    def find(self, *wanted: str) -> list[int]:
        """The columns that have the first of these names to occur, whatever its case and punctuation."""
        keys = [key(name) for name in self.names]
        return next(([i for i, k in enumerate(keys) if k == key(name)] for name in wanted if key(name) in keys), [])

    def is_text(self, position: int) -> bool:
        """Judged by the first rows."""
        cells = [row[position] for row in self.structure.head]
        return any(cells) and not are_numbers(cells)

    def line(self, row: int) -> int:
        """Where a row is in the file. This parses the file again, so it is for messages."""
        lines = (line for line, cells in self.structure.records() if self.structure.is_data(cells))
        return next(itertools.islice(lines, row, None))

    def cells(self, numbers: Sequence[int] = (), text: Sequence[int] = ()) -> Cells:
        """The given columns. Numbers are float32, unless that would round whole numbers, as it does long ids."""
        cells = self._cells(numbers, text, np.float32)
        if not _reach(cells.numbers, 2**24):
            return cells
        cells = self._cells(numbers, text, np.float64)
        if not _reach(cells.numbers, 2**53):
            return cells
        exact = [self._typed(at, values) for at, values in zip(numbers, cells.numbers.T, strict=True)]
        return cells._replace(numbers=np.column_stack(exact)) if all(c.dtype == np.int64 for c in exact) else cells

    def frame(
        self, positions: Sequence[int] | None = None, text: Collection[int] | None = None
    ) -> tuple[pd.DataFrame, list[int]]:
        """The columns under their names, and the lines of the footers.

        Those in `text`, by default all that have words or dates in them, are strings as written. The rest are int64 if
        they hold whole numbers, and otherwise float64, with NaN where a value is missing.
        """
        positions = range(len(self.names)) if positions is None else positions
        words = [at for at in positions if (self.is_text(at) if text is None else at in text)]
        figures = [at for at in positions if at not in words]
        cells = self._cells(figures, words, np.float64)
        columns = {at: pd.Series(one, dtype=object, copy=False) for at, one in zip(words, cells.text, strict=True)}
        columns |= {at: self._typed(at, values) for at, values in zip(figures, cells.numbers.T, strict=True)}
        frame = pd.DataFrame({at: columns[at] for at in positions}, copy=False)
        frame.columns = [self.names[at] for at in positions]
        return frame, cells.footers

    def _typed(self, position: int, values: np.ndarray) -> Any:
        known = values[~np.isnan(values)]
        if (known != np.rint(known)).any() or _reach(known, 2**64):
            return values
        if not _reach(known, 2**53):
            return values.astype(np.int64) if len(known) == len(values) else values
        written = zip(self._cells([], [position], np.float64).text[0], values, strict=True)  # a float has rounded them
        whole = [None if is_missing(c) else int(c) if c.lstrip("+-").isdecimal() else int(v) for c, v in written]
        column = pd.array(whole, "Int64" if max(filter(None, whole)) < 2**63 else "UInt64")
        return column if None in whole else column.to_numpy(column.dtype.numpy_dtype)

    def _cells(self, numbers: Sequence[int], text: Sequence[int], dtype: Any) -> Cells:
        mark = decimal_mark({row[at] for row in self.structure.head for at in numbers})
        # Between commas, a point is a decimal point unless some cell shows otherwise.
        usual = "." if self.structure.delimiter in ", " else ""
        if not mark and b'"' not in self.structure.contents and self.structure.delimiter == ",":
            mark = usual
        try:
            try:
                return self._converted(numbers, text, dtype, mark)
            except _CellError as error:
                if mark or not re.search("[.,]", error.args[2]):
                    raise
            written = set(itertools.chain(*self._converted([], numbers, dtype, "").text))  # later rows may settle it
            mark = decimal_mark(written) or ("" if any("," in cell for cell in written) else usual)
            return self._converted(numbers, text, dtype, mark)
        except _CellError as error:
            row, at, _, problem = error.args
            raise InputError(f"{self.path}, line {self.line(row)}, column {self.names[at]!r}: {problem}") from None

    def _converted(self, numbers: Sequence[int], text: Sequence[int], dtype: Any, mark: str) -> Cells:
        figures, words, footers, rows = [], [], [], 0
        for columns, left_out in _blocks(self.structure, text, mark):
            figures.append(_numbers(columns, numbers, dtype, mark, rows))
            words.append([columns[at] for at in text])
            footers += left_out
            rows += len(columns[0])
        found = [np.concatenate(parts) for parts in zip(*words, strict=True)]
        if self.structure.marked:
            found = [np.array(list(map(unmarked, cells)), object) for cells in found]
        return Cells(np.concatenate(figures, axis=1).T, found, footers)


def _reach(values: np.ndarray, limit: int) -> bool:
    return bool((values >= float(limit)).any() or (values <= -float(limit)).any())


def _blocks(structure: Structure, text: Collection[int], mark: str) -> Iterator[tuple[Columns, list[int]]]:
    """The used columns of some rows at a time, and the lines of the footers."""
    stream, line = io.BytesIO(structure.contents), structure.skipped
    size = min(max(_BLOCK, _PER_COLUMN * structure.width), _LARGEST_BLOCK)
    _skip(stream, line)
    while (start := stream.tell()) < len(structure.contents):
        piece = stream.read(size) + stream.readline()
        if is_last := len(structure.contents) - stream.tell() < size // 8:  # so that it has all the footers
            piece += stream.read()
        end = line + piece.count(b"\n") + (not piece.endswith(b"\n"))
        columns = _parsed(piece, end - line, structure, text, mark)
        if columns is not None and not (is_last and may_be_footer([str(column[-1]) for column in columns])):
            yield columns, []
            line = end
            continue
        records, before = [], line
        for line, row in structure.records(before, start):
            if structure.is_data(row):
                records.append((line, row))
            if line >= end:  # or later, if the piece ends inside a cell
                break
        kept = len(records)
        if is_last:
            kept -= structure.footers([row for _, row in records], whole=before == structure.skipped)
        for record in records[:kept]:
            structure.check(*record)
        cells = np.array([structure.in_use(row) for _, row in records[:kept]], object).reshape(-1, len(structure.used))
        yield list(cells.T), [footer for footer, _ in records[kept:]]
        stream.seek(start)
        _skip(stream, line - before)


def _skip(stream: io.BytesIO, lines: int) -> None:
    for _ in range(lines):
        stream.readline()


def _parsed(piece: bytes, lines: int, structure: Structure, text: Collection[int], mark: str) -> Columns | None:
    """None if pandas may have misread it. The columns `text` are kept as written, and others may be numbers."""
    delimiter, written = structure.delimiter, {structure.used[at] for at in text}
    if delimiter == "\t" and b'"' in piece:
        return None
    # pandas checks every row's length against that of the first, which it takes on trust. A word there
    # keeps a column as text, at far less cost than `dtype=` in a wide table.
    first = delimiter.join("x" if column in written else "0" for column in range(structure.width))
    try:
        frame = pd.read_csv(
            io.BytesIO(f"{first}\n".encode() + piece),
            sep=delimiter,
            header=None,
            na_filter=False,
            decimal=mark if mark not in ("", delimiter) else "\x01",  # which leaves a cell with either mark as text
            skipinitialspace=delimiter != "\t" and b" " in piece,  # it slows pandas down
            low_memory=False,
        )
    except pd.errors.ParserError:
        return None
    hides = any(sign[0] in piece and sign in piece for sign in map(str.encode, INVISIBLE))
    trim = trimmed if hides else str.strip  # which is several times faster
    every = [np.asarray(column.values)[1:] for _, column in frame.items()]
    columns = [_trimmed(every[at], trim) for at in structure.used]
    repeats_header = structure.header and all(map(_may_hold, columns, structure.header))
    # A short row lacks its last cell, as a blank one does.
    return None if len(columns[0]) != lines or repeats_header or _may_hold(columns[-1], "") else columns


def _may_hold(values: np.ndarray, cell: str) -> bool:
    if values.dtype.kind != "O":
        return cell.isdecimal() and bool((values == float(cell)).any())  # a header may be of numbers
    return cell in values.tolist()


def _trimmed(values: np.ndarray, trim: Callable[[str], str]) -> np.ndarray:
    if values.dtype.kind != "O":
        return values
    cells = values.tolist()
    try:
        tidy = list(map(trim, cells))
    except (TypeError, AttributeError):  # whole numbers of over 64 bits
        tidy = [trim(str(cell)) for cell in cells]
    return values if tidy == cells else np.array(tidy, object)


def _numbers(columns: Columns, positions: Sequence[int], dtype: Any, mark: str, before: int) -> np.ndarray:
    """(columns, rows). `before` counts the rows of earlier blocks."""
    values = np.empty((len(positions), len(columns[0])), dtype)
    for at, position in enumerate(positions):
        column = columns[position]
        if column.dtype.kind in "iu" or (column.dtype.kind == "f" and np.isfinite(column).all()):
            values[at] = column
            continue
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        cells, known = list(map(str, distinct)), "." if column.dtype.kind == "f" else mark
        other = {".": ",", ",": "."}.get(known, ".,")
        plain = ["" if other[0] in cell or other[-1] in cell else cell.replace(",", ".") for cell in cells]
        parsed = np.array(pd.to_numeric(plain, errors="coerce"), float)  # which is far faster
        for code in np.flatnonzero(~np.isfinite(parsed)):
            try:
                parsed[code] = value_of(cell := cells[code], known)
            except ValueError as error:
                raise _CellError(before + int(np.argmax(codes == code)), position, cell, error) from None
        values[at] = parsed[codes]
    return values


def key(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def read(
    path: Path,
    is_data: Callable[[list[str]], bool] = lambda row: False,
    *,
    prose: bool = False,
    vocabulary: Collection[str] = (),
) -> CsvFile:
    """The table in a file.

    Args:
        is_data: May say that a first row with no number in it is still no header.
        prose: Whether the file may be one column of sentences, whose spaces and semicolons separate nothing.
    """
    return CsvFile(structure_of(path, as_utf8(path, vocabulary), is_data, prose))
