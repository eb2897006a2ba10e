"""CSV files as people and spreadsheets save them."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kerascov.core.errors import InputError

MOST_BYTES = 2_000_000_000
_DELIMITERS = ",;\t|"
_SUMMARIES = ("total", "totals", "sum", "grand total", "subtotal", "average", "mean")
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?"


@dataclass(frozen=True)
class Table:
    """Cells as text, without blank rows and columns. `lines` has each row's line in the file."""

    path: Path
    header: list[str] | None
    rows: list[list[str]]
    lines: list[int]
    footers: list[int]  # the lines taken for totals or notes

    @property
    def names(self) -> list[str]:
        return self.header or [f"column {number + 1}" for number in range(len(self.rows[0]))]

    def column(self, position: int) -> list[str]:
        return [row[position] for row in self.rows]

    def find(self, *wanted: str) -> list[int]:
        """The columns that have the first of these names to occur, whatever its case and punctuation."""
        keys = [key(name) for name in self.names]
        return next(([i for i, k in enumerate(keys) if k == key(name)] for name in wanted if key(name) in keys), [])

    def numbers(self, positions: list[int]) -> np.ndarray:
        """float32 (rows, columns)."""
        columns = {position: self.column(position) for position in positions}
        plain = {position: _floats(cells) for position, cells in columns.items()}
        mark = "." if all(values is not None for values in plain.values()) else _decimal_mark(columns.values())
        parsed = [
            [self._number(position, row, mark) for row in range(len(self.rows))]
            if values is None or mark == ","
            else values
            for position, values in plain.items()
        ]
        return np.array(parsed, np.float32).T

    def _number(self, position: int, row: int, mark: str) -> float:
        cell = self.rows[row][position]
        where = f"{self.path}, line {self.lines[row]}, column {self.names[position]!r}"
        text = re.sub(r"(?<=\d)[ '’](?=\d{3})", "", unicodedata.normalize("NFKC", cell).replace("−", "-"))
        if mark:
            grouping = "." if mark == "," else ","
            if re.fullmatch(_GROUPED.format(re.escape(grouping), re.escape(mark)), text):
                text = text.replace(grouping, "")
            text = text.replace(mark, ".")
        elif re.fullmatch(r"[+-]?[\d.]*\d,[\d,.]+", text):
            raise InputError(
                f"{where}: the comma in {cell!r} is ambiguous. Write numbers with a point and no grouping."
            )
        value = _floats([{"true": "1", "false": "0"}.get(text.lower(), text)])
        if value is None:
            problem = f"{cell!r} is not a number" if cell else "the value is missing"
            raise InputError(f"{where}: {problem}. Every feature must be a plain number, as the model takes it.")
        return float(value[0])


def key(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _decimal_mark(columns: Iterable[list[str]]) -> str:
    """ "." or ",", or "" if the cells do not settle it: 1,234 may be a little over one, or over a thousand."""
    cells = [cell for column in columns for cell in column if _is_number(cell)]
    marks = [
        mark
        for mark, other in (".,", ",.")
        if any(
            mark in cell and not re.fullmatch(_GROUPED.format(re.escape(mark), re.escape(other)), cell)
            for cell in cells
        )
    ]
    return marks[0] if len(marks) == 1 else ""


def _floats(cells: list[str]) -> np.ndarray | None:
    try:
        values = np.array(cells, dtype=np.float64)
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+\-−]?[\d.,\s'’]*\d[.,]?(?:[eE][+-]?\d+)?", cell))


def text_of(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise InputError(
            f"{path} is over {MOST_BYTES / 1e9:g} GB, the limit for text files. Save it as .npz, or use a part."
        )
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive, not text. Save or unpack it as CSV.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    if b"\0" in raw[:100]:
        return raw.decode("utf-16-le" if raw[1:100:2].count(0) > raw[:100:2].count(0) else "utf-16-be", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def read(path: Path, is_data: Callable[[list[str]], bool] = lambda row: False) -> Table:
    """`is_data(row)` may say that a first row with no number in it is still no header."""
    text = text_of(path).rstrip("\x1a\0")
    stated = re.match(r'"?sep=(.)"?\s*?[\r\n]', text)
    delimiter = stated[1] if stated else _delimiter(text[:200_000])
    numbered = [(line, row) for line, row in _split(path, text, delimiter) if not (stated and line == 1)]
    if not numbered:
        raise InputError(f"{path} is empty.")
    # Titles and notes fill one cell of a wider table.
    wide = Counter(sum(map(bool, row)) > 1 for _, row in numbered)[True] > 1
    inside = [at for at, (_, row) in enumerate(numbered) if not wide or sum(map(bool, row)) > 1]
    width = Counter(len(numbered[at][1]) for at in inside).most_common(1)[0][0]
    filled = Counter(sum(map(bool, numbered[at][1])) for at in inside).most_common(1)[0][0]
    start = next(at for at in inside if sum(map(bool, numbered[at][1])) >= filled - (filled > 2))
    body = numbered[start:]
    firsts, footers = Counter(next(filter(None, row)) for _, row in body), []
    while len(body) > 1 and wide and _is_footer(body[-1][1], firsts):
        footers.append(body.pop()[0])
    used = [at for at in range(width) if any(at < len(row) and row[at] for _, row in body)]
    for line, row in body:
        if any(row[width:]) or len(row) <= used[-1]:
            raise InputError(
                f"{path}, line {line}: it has {len(row)} cells, where other rows have {width}. Check its quotes."
            )
    lines, rows = [line for line, _ in body], [[row[at] for at in used] for _, row in body]
    header = rows[0] if _has_header(rows) and not is_data(rows[0]) else None
    kept = [at for at, row in enumerate(rows) if row != header]
    if not kept:
        raise InputError(f"{path} has a header and no rows.")
    return Table(path, header, [rows[at] for at in kept], [lines[at] for at in kept], footers[::-1])


def _has_header(rows: list[list[str]]) -> bool:
    numbers = [cell for cell in rows[0] if _is_number(cell)]
    below = Counter(sum(map(_is_number, row)) for row in rows[1:20]).most_common(1)
    unnamed = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]  # as pandas numbers its columns
    return not numbers or unnamed or (bool(below) and 2 * len(numbers) < below[0][0])


def _is_footer(row: list[str], firsts: Counter[str]) -> bool:
    """A word that opens several rows is a class, even if it is "average"."""
    first = next(cell for cell in row if cell)
    is_note = sum(map(bool, row)) == 1 and not _is_number(first) and not re.search(r"\.\w{3,4}$", first)
    return is_note or (first.casefold().rstrip(":") in _SUMMARIES and firsts[first] == 1)


def _split(path: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        rows = [(reader.line_num, [cell.strip().strip("\ufeff\u200b") for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from error
    return [(line, row) for line, row in rows if any(row)]


def _delimiter(text: str) -> str:
    """The one that splits most lines into the same number of cells. A decimal comma does that less often."""

    def fit(delimiter: str) -> tuple[int, bool]:
        try:
            widths = Counter(len(row) for row in csv.reader(io.StringIO(text, newline=None), delimiter=delimiter))
        except csv.Error:
            return 0, False
        return max((rows for width, rows in widths.items() if width > 1), default=0), delimiter != ","

    best = max(_DELIMITERS, key=fit)
    return best if fit(best)[0] else " " if fit(" ")[0] > 0.9 * len(text.split("\n")) - 1 else ","
