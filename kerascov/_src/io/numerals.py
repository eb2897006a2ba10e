"""Numbers as people write them: with decimal commas, grouped digits and typeset signs."""

import math
import re
import unicodedata
from collections.abc import Collection

_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?"


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+\-−]?[\d.,\s'’]*\d[.,]?(?:[eE][+-]?\d+)?", cell))


def decimal_mark(cells: Collection[str]) -> str:
    """ "." or ",", or "" if the cells do not settle it: 1,234 may be a little over one, or over a thousand."""
    marks = [mark for mark, other in (".,", ",.") if any(_is_decimal(cell, mark, other) for cell in cells)]
    return marks[0] if len(marks) == 1 else ""


def value_of(cell: str, mark: str) -> float:
    """Raises a `ValueError` that says what is wrong with the cell, without quoting it: messages reach logs."""
    text = re.sub(r"(?<=\d)[ '’](?=\d{3})", "", unicodedata.normalize("NFKC", cell).replace("−", "-"))
    other = "." if mark == "," else ","
    if mark and _is_grouped(text, other, mark):
        text = text.replace(other, "")
    if other in text and is_number(text):
        sign = "comma" if other == "," else "point"
        raise ValueError(f"the {sign} in the value is ambiguous. Write numbers with a point and no grouping.")
    try:
        value = float({"true": "1", "false": "0"}.get(text.lower(), text.replace(mark or ".", ".")))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        problem = "the value is not a number" if cell else "the value is missing"
        raise ValueError(f"{problem}. This column must hold plain numbers, as the model takes them.")
    return value


def _is_decimal(cell: str, mark: str, other: str) -> bool:
    return mark in cell and is_number(cell) and not _is_grouped(cell, mark, other)


def _is_grouped(cell: str, grouping: str, mark: str) -> bool:
    return bool(re.fullmatch(_GROUPED.format(re.escape(grouping), re.escape(mark)), cell))
