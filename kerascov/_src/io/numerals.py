"""Numbers as people write them: with decimal commas, grouped digits and typeset signs."""

import math
import re
import unicodedata
from collections.abc import Collection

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
