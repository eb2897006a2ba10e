"""CSV files as people and spreadsheets save them: their columns as numbers, text or a data frame.

pandas pads a short row, keeps totals, and merges the rows between stray quotes. So a block of rows that shows any sign
of such things is read row by row, and the others cost no more than pandas does.
"""

import contextlib
import csv
import functools
import io
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kerascov._src.core.errors import InputError
from kerascov._src.core.storage import unmarked
from kerascov._src.io.text import as_utf8

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?")
_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?"
_BY_MARK = {
    mark: re.compile(_NUMBER.format(mark=re.escape(mark), group=f"[{other} '’]")) for mark, other in (".,", ",.")
}


def is_missing(cell: str) -> bool:
    """Among numbers. Among words, "NA" is a word too."""
    return cell.casefold() in _MISSING


def is_number(cell: str) -> bool:
    return bool(_marks(cell))


def decimal_mark(cells: Collection[str]) -> str:
    """ "." or ",", or "" if the cells do not settle it: 1,234 may be a little over one, or over a thousand."""
    shown = {marks for marks in map(_marks, cells) if len(marks) == 1}
    return shown.pop() if len(shown) == 1 else ""


def value_of(cell: str, mark: str) -> float:
    """NaN if it is missing. A `ValueError` says what is wrong, and quotes no words, since messages reach logs."""
    if is_missing(cell):
        return math.nan
    if cell.casefold() in ("true", "false"):
        return float(cell.casefold() == "true")
    if not (marks := _marks(cell)):
        raise ValueError("the value is not a number. This column must hold plain numbers, as the model takes them.")
    if (mark and mark not in marks) or (not mark and len(marks) == 2 and re.search("[.,]", _plain(cell))):
        raise ValueError(
            f"{cell} is ambiguous, since a point or a comma may mark decimals or thousands. Save the file with commas "
            "between its cells, decimal points, and no grouping."
        )
    mark = mark or marks[0]
    return float(re.sub(rf"[^\d{mark}eE+-]", "", _plain(cell)).replace(",", "."))


def _plain(cell: str) -> str:
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-")


def _marks(cell: str) -> str:
    """The decimal marks under which the cell is a number."""
    return "".join(mark for mark, number in _BY_MARK.items() if number.fullmatch(_plain(cell)))


INVISIBLE = "\ufeff\u200b"
LABEL_COLUMNS = ("label", "class", "target", "y", "labels", "class_name", "class_id", "category")
Row = list[str]
Columns = list[np.ndarray]
Record = tuple[int, Row]  # the line on which a row ends, and its cells

_TOTALS, _SUMMARIES = ("total", "totals", "grand total", "subtotal"), ("sum", "average", "mean")
_HEAD_BYTES, _FEWEST_HEAD_ROWS = 50_000, 30
# As `save_table` writes: a quoted header that ends in CR LF, and a row that ends in LF alone.
_OWN_START = re.compile(rb'"(?:[^"]|""|",")*"\r\n(?:"[^"]*"|[^"\r\n])*\n')


class Cells(NamedTuple):
    numbers: np.ndarray  # (rows, columns), with NaN where a value is missing
    text: Columns  # of str objects
    footers: list[int]  # the lines taken for totals or notes


@dataclass(frozen=True)
class CsvFile:
    """A table of which only the first rows have been parsed. Blank rows and columns are not counted."""

    path: Path
    contents: bytes  # in UTF-8
    delimiter: str
    skipped: int  # the lines before the first row of data
    width: int
    used: list[int]  # the columns that are not blank
    header: Row | None
    head: list[Row]  # the first rows of data, in the used columns
    wide: bool  # whether a row with one cell filled can only be a title or a note
    marked: bool  # whether it begins as `save_table` writes; in other files, an apostrophe is the user's own
    prose: bool

    @functools.cached_property
    def names(self) -> list[str]:
        if self.header is None:
            return [f"column {number + 1}" for number in range(len(self.used))]
        return list(map(unmarked, self.header)) if self.marked else self.header

    def records(self, after: int = 0, offset: int = 0) -> Iterator[Record]:
        """Blank rows too. They follow the header, or the line `after`, which ends at the byte `offset`."""
        lines = itertools.islice(_lines(self.contents, offset), 0 if offset else self.skipped, None)
        return _records(self.path, lines, self.delimiter, after or self.skipped)

    def in_use(self, row: Row) -> Row:
        return [row[at] if at < len(row) else "" for at in self.used]

    def is_data(self, row: Row) -> bool:
        return any(row) and self.in_use(row) != self.header

    def footers(self, last_rows: list[Row], whole: bool) -> int:
        """How many of these rows are totals or notes. `whole` says that they are all the file's."""
        rows = list(map(self.in_use, last_rows))
        if not whole and any(_first(row) in _SUMMARIES for row in itertools.takewhile(may_be_footer, rows[::-1])):
            return self.footers([row for _, row in self.records() if self.is_data(row)], whole=True)
        return _footers(rows if whole else self.head + rows, self.prose) if self.wide else 0

    def check(self, line: int, row: Row) -> None:
        if len(row) <= self.used[-1] or any(row[self.width :]):
            raise InputError(
                f"{self.path}, line {line}: it has {len(row)} cells, where other rows have {self.width}. "
                "Check its quotes."
            )

    def find(self, *wanted: str) -> list[int]:
        """The columns that have the first of these names to occur, whatever its case and punctuation."""
        keys = [key(name) for name in self.names]
        return next(([i for i, k in enumerate(keys) if k == key(name)] for name in wanted if key(name) in keys), [])

    def is_text(self, position: int) -> bool:
        """Judged by the first rows."""
        cells = [row[position] for row in self.head]
        return any(cells) and not are_numbers(cells)

    def line(self, row: int) -> int:
        """Where a row is in the file. This parses the file again, so it is for messages."""
        lines = (line for line, cells in self.records() if self.is_data(cells))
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
        mark = decimal_mark({row[at] for row in self.head for at in numbers})
        # Between commas, a point is a decimal point unless some cell shows otherwise.
        usual = "." if self.delimiter in ", " else ""
        if not mark and b'"' not in self.contents and self.delimiter == ",":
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
        for columns, left_out in _blocks(self, text, mark):
            figures.append(_numbers(columns, numbers, dtype, mark, rows))
            words.append([columns[at] for at in text])
            footers += left_out
            rows += len(columns[0])
        found = [np.concatenate(parts) for parts in zip(*words, strict=True)]
        if self.marked:
            found = [np.array(list(map(unmarked, cells)), object) for cells in found]
        return Cells(np.concatenate(figures, axis=1).T, found, footers)


def trimmed(cell: str) -> str:
    return cell.strip().strip(INVISIBLE)


def read(
    path: Path, is_data: Callable[[Row], bool] = lambda _: False, prose: bool = False, vocabulary: Collection[str] = ()
) -> CsvFile:
    """The table in a file.

    Args:
        is_data: May say that a first row with no number in it is still no header.
        prose: Whether the file may be one column of sentences, whose spaces and semicolons separate nothing.
    """
    contents = as_utf8(path, vocabulary).replace(b"\0", "\ufffd".encode())  # pandas would end a cell at a zero byte
    if not (marked := bool(_OWN_START.match(contents))) and b"\r" in contents:  # in our files, a CR is the user's text
        contents = contents.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    first_lines = contents.count(b"\n", 0, _HEAD_BYTES) + _FEWEST_HEAD_ROWS
    text = "".join(itertools.islice(_lines(contents), first_lines))
    stated = re.match(r'"?sep=(.)"?\s*?\n', text)
    delimiter = "," if marked else stated[1] if stated else _delimiter(text[:200_000], prose)
    skipped = 1 if stated else 0
    records = _records(path, itertools.islice(_lines(contents), skipped, None), delimiter, skipped)
    if not (numbered := list(itertools.islice((one for one in records if any(one[1])), first_lines))):
        raise InputError(f"{path} is empty.")
    rows = [row for _, row in numbered]
    counts = [sum(map(bool, row)) for row in rows]
    # Titles and notes fill one cell of a wider table. Our own files have none, and no totals.
    wide = not marked and sum(count > 1 for count in counts) > 1
    inside = [at for at, count in enumerate(counts) if not wide or count > 1]
    width = Counter(len(rows[at]) for at in inside).most_common(1)[0][0]
    filled = Counter(counts[at] for at in inside).most_common(1)[0][0]
    with_gaps = (at for at, row in enumerate(rows) if len(row) == width and 2 * sum(map(is_number, row)) > counts[at])
    start = min(next(at for at in inside if counts[at] >= filled - (filled > 2)), next(with_gaps, len(rows)))
    body = [(row + [""] * width)[:width] for row in rows[start:]]
    body = body[: len(body) - (_footers(body, prose) if wide else 0)]
    used = [at for at in range(width) if any(row[at] for row in body)]
    head = [[row[at] for at in used] for row in body]
    header = head[0] if marked or (_has_header(head) and not is_data(head[0])) else None
    if not (head := [row for row in head if row != header]):
        raise InputError(f"{path} has a header and no rows.")
    skipped = numbered[start][0] if header else numbered[start - 1][0] if start else skipped
    table = CsvFile(path, contents, delimiter, skipped, width, used, header, head, wide, marked, prose)
    table.check(*numbered[start])
    return table


def _lines(contents: bytes, offset: int = 0) -> Iterator[str]:
    (stream := io.BytesIO(contents)).seek(offset)
    return map(bytes.decode, stream)


def _records(path: Path, lines: Iterator[str], delimiter: str, number: int) -> Iterator[Record]:
    """The rows after the line `number`. Stray quotes in a file with no quoting must not merge the rows between them."""
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": delimiter != "\t"}
    taken: list[str] = []  # the lines of one row
    ahead: list[str] = []  # those that a stray quote had swallowed, last first

    def feed() -> Iterator[str]:
        while line := ahead.pop() if ahead else next(lines, ""):
            taken.append(line)
            yield line

    reader = csv.reader(feed(), strict=True, **options)
    while True:
        taken.clear()
        try:
            if (row := next(reader, None)) is None:
                return
            stray = len(taken) > 1 and _are_rows(taken, delimiter, len(row))
        except csv.Error as error:
            reader, stray = csv.reader(feed(), strict=True, **options), delimiter == "\t"
            if not stray:
                row = _loosely(taken, options, f"{path}, line {number + 1}: a quote is left open ({error}).")
        if stray:
            ahead += reversed(taken[1:])
            row, taken[1:] = taken[0].split(delimiter), []
        number += len(taken)
        yield number, list(map(trimmed, row or ()))


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines between two quotes are each a whole row. In prose, a comma on each of a few lines is chance."""
    rows = [line.split(delimiter) for line in lines]
    if width < 2 or any(len(row) != width for row in rows):
        return False
    columns = ([trimmed(cell) for cell in column] for column in zip(*rows, strict=True))
    return delimiter not in ", " or len(rows) > 5 or any(all(map(is_number, column)) for column in columns)


def _loosely(lines: list[str], options: dict[str, Any], problem: str) -> Row:
    """One line with more after a closing quote, as in: "Yes" she said."""
    with contextlib.suppress(csv.Error):
        if len(lines) == 1:
            return next(csv.reader(lines, **options))
    raise InputError(f'{problem} Put the cell in quotes, and write each quote inside it as "".')


def _has_header(rows: list[Row]) -> bool:
    numbers = [cell for cell in rows[0] if is_number(cell)]
    below = Counter(sum(map(is_number, row)) for row in rows[1:20]).most_common(1)
    known = sum(not is_number(cell) and not is_missing(cell) for cell in rows[0])
    if not numbers or (known and below and 2 * len(numbers) < below[0][0]):
        return True
    # Columns may be named by numbers: as pandas counts them, by years, or by wavelengths beside a label.
    if len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]:
        return True
    if len(numbers) > 1 and _are_years(numbers) and not any(_are_years(list(filter(is_number, r))) for r in rows[1:]):
        return True
    return any(_names(cell, below) for cell, *below in zip(*rows, strict=True))


def _are_years(cells: Row) -> bool:
    return all(re.fullmatch(r"(19|20)\d\d", cell) for cell in cells) and cells == sorted(set(cells))


def _names(cell: str, below: Row) -> bool:
    is_word = re.fullmatch(r"[^\W\d]\D+", cell) and not is_missing(cell) and cell.casefold() != "inf"
    return bool(is_word) and cell not in below and (cell.casefold() in LABEL_COLUMNS or are_numbers(below))


def are_numbers(cells: Sequence[str]) -> bool:
    return any(map(is_number, cells)) and all(is_number(cell) or is_missing(cell) for cell in cells)


def _footers(rows: list[Row], prose: bool) -> int:
    """How many of the last rows are totals or notes."""
    ends = list(itertools.takewhile(may_be_footer, reversed(rows[1:])))
    columns = list(zip(*rows[: len(rows) - len(ends)], strict=True)) if ends else []

    def is_footer(row: Row) -> bool:
        at, word = next((at, cell) for at, cell in enumerate(row) if cell)
        if word in columns[at] or (not _is_note(row) and [end[at] for end in ends].count(word) > 1):
            return False  # a word that opens several rows is a class
        if _is_note(row) or (_first(row) in _TOTALS and not prose) or are_numbers(columns[at][1:]):
            return True
        figures = [(cell, column) for cell, column in zip(row, columns, strict=True) if is_number(cell)]
        return bool(figures) and not prose and all(itertools.starmap(_sums_up, figures))

    return len(list(itertools.takewhile(is_footer, ends)))


def _sums_up(cell: str, column: Sequence[str]) -> bool:
    """Whether it is the column's sum or mean, give or take some rounding."""
    cells = list(filter(is_number, column))
    try:
        mark = decimal_mark({cell, *cells}) or "."
        shown, total = value_of(cell, mark), sum(value_of(one, mark) for one in cells)
    except ValueError:
        return False
    return any(math.isclose(shown, total / count, rel_tol=0.02, abs_tol=0.005) for count in (1, len(cells) or 1))


def may_be_footer(row: Row) -> bool:
    return _is_note(row) or _first(row) in (*_TOTALS, *_SUMMARIES)


def _first(row: Row) -> str:
    return next(filter(None, row), "").casefold().rstrip(":")


def _is_note(row: Row) -> bool:
    cells = list(filter(None, row))
    return len(cells) == 1 and not is_number(cells[0]) and not re.search(r"\.\w{3,4}$", cells[0])


def _delimiter(text: str, prose: bool) -> str:
    """The one that splits most lines into the same number of cells. A decimal comma does that less often."""

    def fit(delimiter: str) -> tuple[int, bool]:
        widths: Counter[int] = Counter()
        with contextlib.suppress(InputError):  # the text may end inside a cell
            widths.update(len(row) for _, row in _records(Path(), io.StringIO(text), delimiter, 0))
        return max((rows for width, rows in widths.items() if width > 1), default=0), delimiter != ","

    best, lines = max(",;\t|", key=fit), text.count("\n") + 1
    if prose:
        return best if best in text.partition("\n")[0] or fit(best)[0] > 0.8 * lines - 1 else ","
    return best if fit(best)[0] else " " if fit(" ")[0] > 0.9 * lines - 1 else ","


# In bytes. pandas pays for each column of each block, so a wide table has larger ones.
_BLOCK, _PER_COLUMN, _LARGEST_BLOCK = 1_500_000, 7_000, 16_000_000


class _CellError(Exception):
    """Its arguments are the row, the column, the cell and what is wrong with it."""


def _reach(values: np.ndarray, limit: int) -> bool:
    return bool((values >= float(limit)).any() or (values <= -float(limit)).any())


def _blocks(table: CsvFile, text: Collection[int], mark: str) -> Iterator[tuple[Columns, list[int]]]:
    """The used columns of some rows at a time, and the lines of the footers."""
    stream, line = io.BytesIO(table.contents), table.skipped
    size = min(max(_BLOCK, _PER_COLUMN * table.width), _LARGEST_BLOCK)
    _skip(stream, line)
    while (start := stream.tell()) < len(table.contents):
        piece = stream.read(size) + stream.readline()
        if is_last := len(table.contents) - stream.tell() < size // 8:  # so that it has all the footers
            piece += stream.read()
        end = line + piece.count(b"\n") + (not piece.endswith(b"\n"))
        columns = _parsed(piece, end - line, table, text, mark)
        if columns is not None and not (is_last and may_be_footer([str(column[-1]) for column in columns])):
            yield columns, []
            line = end
            continue
        records, before = [], line
        for line, row in table.records(before, start):
            if table.is_data(row):
                records.append((line, row))
            if line >= end:  # or later, if the piece ends inside a cell
                break
        kept = len(records)
        if is_last:
            kept -= table.footers([row for _, row in records], whole=before == table.skipped)
        for record in records[:kept]:
            table.check(*record)
        cells = np.array([table.in_use(row) for _, row in records[:kept]], object).reshape(-1, len(table.used))
        yield list(cells.T), [footer for footer, _ in records[kept:]]
        stream.seek(start)
        _skip(stream, line - before)


def _skip(stream: io.BytesIO, lines: int) -> None:
    for _ in range(lines):
        stream.readline()


def _parsed(piece: bytes, lines: int, table: CsvFile, text: Collection[int], mark: str) -> Columns | None:
    """None if pandas may have misread it. The columns `text` are kept as written, and others may be numbers."""
    delimiter, written = table.delimiter, {table.used[at] for at in text}
    if delimiter == "\t" and b'"' in piece:
        return None
    # pandas checks every row's length against that of the first, which it takes on trust. A word there
    # keeps a column as text, at far less cost than `dtype=` in a wide table.
    first = delimiter.join("x" if column in written else "0" for column in range(table.width))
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
    columns = [_trimmed(every[at], trim) for at in table.used]
    repeats_header = table.header and all(map(_may_hold, columns, table.header))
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
