"""The rows of a CSV file, parsed by pandas a block at a time.

pandas pads a short row, keeps totals, and cannot tell a row's line. So a block that shows any sign of such things is
tidied row by row and parsed again, and the others cost no more than pandas does.
"""

import csv
import io
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from kerascov._src.core.errors import InputError
from kerascov._src.io.layout import INVISIBLE, Layout, Record, trimmed
from kerascov._src.io.text import END_MARKS

# In characters. pandas pays for each column of each block, so a wide table has larger ones.
_BLOCK, _PER_COLUMN, _LARGEST_BLOCK = 1_500_000, 7_000, 16_000_000
_MOST_LINES_IN_A_CELL = 200


Columns = list[np.ndarray]


class Block(NamedTuple):
    columns: Columns  # numbered as in the file
    footers: list[int]  # the lines taken for totals or notes


def blocks(layout: Layout, text: Collection[int], mark: str) -> Iterator[Block]:
    """The columns `text` are kept as written. The others are numbers wherever pandas can read them as such."""
    before, carried, previous = layout.skipped, "", 0
    for piece, is_last in _pieces(layout):
        piece, carried, footers = carried + piece, "", []
        columns = _parsed(piece, layout, text, mark)
        if columns is None or not _is_regular(columns, piece, layout, is_last):
            lines = io.StringIO(piece).readlines()
            records = list(layout.records(lines, before))
            if columns is None and (start := _open_quote(lines, layout)) is not None:
                if not is_last:  # the block ended inside a cell
                    piece, carried = "".join(lines[:start]), "".join(lines[start:])
                    records = [record for record in records if record[0] <= before + start]
                elif "".join(lines[start + 1 :]).strip():
                    raise InputError(f"{layout.file.path}, line {before + start + 1}: a quote is left open.")
            if is_last:
                kept = len(records) - layout.footers([row for _, row in records], from_start=not previous)
                records, footers = records[:kept], [line for line, _ in records[kept:]]
            columns = _read(_tidied(records, layout), layout, text, mark)
        yield Block(columns, footers)
        before, previous = before + piece.count("\n"), previous + len(columns[0])


def _pieces(layout: Layout) -> Iterator[tuple[str, bool]]:
    """Each with whether it is the last, which is never so short that it could lack some of the footers."""
    size = min(max(_BLOCK, _PER_COLUMN * layout.width), _LARGEST_BLOCK)
    with layout.file.open() as stream:
        for _ in range(layout.skipped):
            stream.readline()
        piece = _whole_rows(stream, size, layout)
        while len(following := _whole_rows(stream, size, layout)) >= size // 8:
            yield piece.replace("\0", "\ufffd"), False  # pandas would end a cell at a zero byte
            piece = following
        yield (piece + following).rstrip(END_MARKS).replace("\0", "\ufffd"), True


def _whole_rows(stream: TextIO, size: int, layout: Layout) -> str:
    """Mostly: a piece that does end inside a cell is mended by `blocks`, which is only slower."""
    parts = [stream.read(size), stream.readline(), last := stream.readline()]
    if not last.count('"') % 2 and last.count(layout.delimiter) >= layout.width - 1 > 2:  # it looks like a whole row
        return "".join(parts)
    quotes = sum(part.count('"') for part in parts if '"' in part)
    while quotes % 2 and len(parts) < _MOST_LINES_IN_A_CELL:
        parts.append(stream.readline())
        quotes += parts[-1].count('"')
    return "".join(parts)


def _read(piece: str, layout: Layout, text: Collection[int], mark: str) -> Columns:
    # pandas checks every row's length against that of the first, which it takes on trust. A word there
    # keeps a column as text, at far less cost than `dtype=` in a wide table.
    first = layout.delimiter.join("x" if column in text else "0" for column in range(layout.width))
    frame = pd.read_csv(
        io.BytesIO(f"{first}\n{piece}".encode()),
        sep=layout.delimiter,
        header=None,
        na_filter=False,
        decimal=mark if mark and mark != layout.delimiter else ".",
        skipinitialspace=layout.delimiter != "\t" and " " in piece,  # it slows pandas down
        low_memory=False,
    )
    trim = trimmed if any(sign in piece for sign in INVISIBLE) else str.strip  # which is several times faster
    columns = (np.asarray(column.values)[1:] for _, column in frame.items())
    return [_trimmed(values, trim) if values.dtype.kind == "O" else values for values in columns]


def _parsed(piece: str, layout: Layout, text: Collection[int], mark: str) -> Columns | None:
    try:
        return _read(piece, layout, text, mark)
    except pd.errors.ParserError:
        return None


def _is_regular(columns: Columns, piece: str, layout: Layout, is_last: bool) -> bool:
    if not len(columns[0]) or (is_last and layout.may_be_footer([str(column[-1]) for column in columns])):
        return False
    if layout.header and all(_may_hold(columns[at], name) for at, name in zip(layout.used, layout.header, strict=True)):
        return False
    # A short row lacks its last cell, and a blank one has nothing in any.
    if not _may_hold(columns[layout.used[-1]], ""):
        return True
    if all(_may_hold(columns[at], "") for at in layout.used):
        return False
    try:
        return all(not 0 < cells <= layout.used[-1] for cells in set(map(len, layout.reader(io.StringIO(piece)))))
    except csv.Error:
        return False


def _may_hold(values: np.ndarray, cell: str) -> bool:
    if values.dtype.kind != "O":
        return cell.isdecimal() and bool((values == float(cell)).any())  # pandas's own header is of numbers
    return cell in values.tolist()


def _trimmed(values: np.ndarray, trim: Callable[[str], str]) -> np.ndarray:
    cells = values.tolist()
    try:
        tidy = list(map(trim, cells))
    except (TypeError, AttributeError):  # whole numbers of over 64 bits
        tidy = [trim(str(cell)) for cell in cells]
    return values if tidy == cells else np.array(tidy, object)


def _open_quote(lines: list[str], layout: Layout) -> int | None:
    """Among the lines, where the last row starts, if it ends inside quotes."""
    reader = layout.reader([*lines, "\n", "\n"])
    start = [0, *(reader.line_num for _ in reader)][-2]
    return start if start < len(lines) else None


def _tidied(records: list[Record], layout: Layout) -> str:
    for line, row in records:
        layout.check(line, row)
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=layout.delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerows(row[: layout.width] for _, row in records)
    return stream.getvalue()
