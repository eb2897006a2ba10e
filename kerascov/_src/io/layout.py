"""Where in a CSV file the table is: its separator, titles, header, blank columns and totals."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kerascov._src.core.errors import InputError
from kerascov._src.io.numerals import decimal_mark, is_missing, is_number, value_of

INVISIBLE = "\ufeff\u200b"
LABEL_COLUMNS = ("label", "class", "target", "y", "labels", "class_name", "class_id", "category")
Row = list[str]
Record = tuple[int, Row]  # the line on which a row ends, and its cells

_TOTALS, _SUMMARIES = ("total", "totals", "grand total", "subtotal"), ("sum", "average", "mean")
_HEAD_BYTES, _FEWEST_HEAD_ROWS = 50_000, 30
# As `save_table` writes: a quoted header that ends in CR LF, and a row that ends in LF alone.
_OWN_START = re.compile(rb'"(?:[^"]|""|",")*"\r\n(?:"[^"]*"|[^"\r\n])*\n')


@dataclass(frozen=True)
class Structure:
    """As the first rows show it."""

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


def trimmed(cell: str) -> str:
    return cell.strip().strip(INVISIBLE)


def structure_of(path: Path, contents: bytes, is_data: Callable[[Row], bool], prose: bool) -> Structure:
    contents = contents.replace(b"\0", "\ufffd".encode())  # pandas would end a cell at a zero byte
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
    structure = Structure(path, contents, delimiter, skipped, width, used, header, head, wide, marked, prose)
    structure.check(*numbered[start])
    return structure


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
