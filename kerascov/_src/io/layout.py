"""Where in a CSV file the table is, judged by its first rows: separator, titles, header and blank columns."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from kerascov._src.core.errors import InputError
from kerascov._src.io.numerals import is_number
from kerascov._src.io.text import END_MARKS, TextFile, text_file

INVISIBLE = "\ufeff\u200b"
Record = tuple[int, list[str]]  # the line on which a row ends, and its cells

_DELIMITERS = ",;\t|"
_SUMMARIES = ("total", "totals", "sum", "grand total", "subtotal", "average", "mean")
_HEAD_CHARACTERS, _FEWEST_HEAD_ROWS = 50_000, 30
# As `save_table` writes: a quoted header that ends in CR LF, and a row that ends in LF alone.
_OWN_START = re.compile(r'"(?:[^"]|""|",")*"\r\n(?:"[^"]*"|[^"\r\n])*\n')


class _Untranslated(TextFile):
    def open(self) -> TextIO:
        return self.path.open(encoding=self.encoding, errors="replace", newline="\n")


@dataclass(frozen=True)
class Layout:
    file: TextFile
    delimiter: str
    skipped: int  # the lines before the first row of data
    width: int
    used: list[int]  # the columns that are not blank
    header: list[str] | None
    head: list[list[str]]  # the first rows of data, in the used columns
    wide: bool  # whether a row with one cell filled can only be a title or a note
    marked: bool  # whether it begins as `save_table` writes; in other files, an apostrophe is the user's own

    def reader(self, lines: Iterable[str]) -> Any:
        return _reader(lines, self.delimiter)

    def records(self, lines: Iterable[str], before: int) -> Iterator[Record]:
        """Without blank rows and repeats of the header. `before` counts the lines that precede these."""
        for line, row in _records(self.file.path, lines, self.delimiter, before):
            if not self._is_header(row):
                yield line, row

    def footers(self, rows: list[list[str]], from_start: bool) -> int:
        """How many of these last rows are totals or notes."""
        return _footers(rows, () if from_start else self.head) if self.wide else 0

    def may_be_footer(self, row: list[str]) -> bool:
        return self.wide and _may_be_footer(row)

    def check(self, line: int, row: list[str]) -> None:
        if len(row) != self.width and (len(row) <= self.used[-1] or any(map(trimmed, row[self.width :]))):
            raise InputError(
                f"{self.file.path}, line {line}: it has {len(row)} cells, where other rows have {self.width}. "
                "Check its quotes."
            )

    def _is_header(self, row: list[str]) -> bool:
        if self.header is None or len(row) <= self.used[-1] or trimmed(row[self.used[0]]) != self.header[0]:
            return False
        return [trimmed(row[at]) for at in self.used] == self.header


def trimmed(cell: str) -> str:
    return cell.strip().strip(INVISIBLE)


def layout_of(path: Path, is_data: Callable[[list[str]], bool], prose: bool) -> Layout:
    file = text_file(path)
    with (exact := _Untranslated(path, file.encoding)).open() as stream:
        marked = bool(_OWN_START.match(_start(stream)))
    file = exact if marked else file  # a CR in one of our cells is the user's text
    with file.open() as stream:
        text = _start(stream)
        stated = re.match(r'"?sep=(.)"?\s*?\n', text)
        delimiter = "," if marked else stated[1] if stated else _delimiter(text[:200_000], prose)
        lines = io.StringIO(text).readlines()
        numbered = []
        # The stream is there to finish a cell that spans lines.
        for line, row in _records(path, itertools.chain(lines, stream), delimiter, 0):
            if not (stated and line == 1):
                numbered.append((line, list(map(trimmed, row))))
            if line >= len(lines) and len(numbered) >= _FEWEST_HEAD_ROWS:
                break
    if not numbered:
        raise InputError(f"{path} is empty.")
    rows = [row for _, row in numbered]
    counts = [sum(map(bool, row)) for row in rows]
    # Titles and notes fill one cell of a wider table. Our own files have none, and no totals.
    wide = not marked and sum(count > 1 for count in counts) > 1
    inside = [at for at, count in enumerate(counts) if not wide or count > 1]
    width = Counter(len(rows[at]) for at in inside).most_common(1)[0][0]
    filled = Counter(counts[at] for at in inside).most_common(1)[0][0]
    start = next(at for at in inside if counts[at] >= filled - (filled > 2))
    body = rows[start:]
    body = body[: len(body) - _footers(body) * wide]
    used = [at for at in range(width) if any(at < len(row) and row[at] for row in body)]
    head = [[row[at] if at < len(row) else "" for at in used] for row in body]
    header = head[0] if marked or (_has_header(head) and not is_data(head[0])) else None
    head = [row for row in head if row != header]
    if not head:
        raise InputError(f"{path} has a header and no rows.")
    skipped = numbered[start][0] if header else numbered[start - 1][0] if start else int(bool(stated))
    layout = Layout(file, delimiter, skipped, width, used, header, head, wide, marked)
    layout.check(*numbered[start])
    return layout


def _start(stream: TextIO) -> str:
    return (stream.read(_HEAD_CHARACTERS) + "".join(itertools.islice(stream, _FEWEST_HEAD_ROWS))).rstrip(END_MARKS)


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _records(path: Path, lines: Iterable[str], delimiter: str, before: int) -> Iterator[Record]:
    reader = _reader(lines, delimiter)
    try:
        for row in reader:
            if any(map(trimmed, row)):
                yield before + reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{path}, line {before + reader.line_num}: {error}. Is a quote left open?") from error


def _has_header(rows: list[list[str]]) -> bool:
    numbers = [cell for cell in rows[0] if is_number(cell)]
    below = Counter(sum(map(is_number, row)) for row in rows[1:20]).most_common(1)
    unnamed = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]  # as pandas numbers its columns
    return not numbers or unnamed or (bool(below) and 2 * len(numbers) < below[0][0])


def _footers(rows: list[list[str]], earlier: Iterable[list[str]] = ()) -> int:
    count = 0
    while count < len(rows) - 1 and _may_be_footer(row := rows[-1 - count]):
        # A word that opens several rows is a class, even if it is "average".
        if not _is_note(row) and Counter(map(_first, [*earlier, *rows]))[_first(row)] > 1:
            break
        count += 1
    return count


def _may_be_footer(row: list[str]) -> bool:
    return _is_note(row) or _first(row).casefold().rstrip(":") in _SUMMARIES


def _is_note(row: list[str]) -> bool:
    first = _first(row)
    return (
        sum(bool(trimmed(cell)) for cell in row) == 1 and not is_number(first) and not re.search(r"\.\w{3,4}$", first)
    )


def _first(row: list[str]) -> str:
    return next(filter(None, map(trimmed, row)), "")


def _delimiter(text: str, prose: bool) -> str:
    """The one that splits most lines into the same number of cells. A decimal comma does that less often."""

    def fit(delimiter: str) -> tuple[int, bool]:
        try:
            widths = Counter(map(len, csv.reader(io.StringIO(text), delimiter=delimiter)))
        except csv.Error:
            return 0, False
        return max((rows for width, rows in widths.items() if width > 1), default=0), delimiter != ","

    best = max(_DELIMITERS, key=fit)
    if prose:
        return best if best in text.partition("\n")[0] or fit(best)[0] > 0.8 * len(text.split("\n")) - 1 else ","
    return best if fit(best)[0] else " " if fit(" ")[0] > 0.9 * len(text.split("\n")) - 1 else ","
