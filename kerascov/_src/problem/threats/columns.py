"""The columns of a `Table` that may change, and their budgets."""

import contextlib
import datetime
import math
import numbers
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.core.errors import InputError, real_number, warn
from kerascov._src.problem.inputs import type_of

_EXACT = 2**24  # the search works in float32, which holds every whole number up to here
_DATE_STEPS = 100  # in a budget, at least, if the dates are finer than that


@dataclass(frozen=True)
class Column:
    """One value that may change: a number, or the position of a category among `choices`.

    The choices of a one-hot group are the names of its columns, and then None if one category has no column.
    """

    name: Any
    budget: float
    low: float
    high: float
    whole: bool = True
    choices: tuple[Any, ...] = ()
    one_hot: bool = False

    @property
    def is_countable(self) -> bool:
        """Whether a search can try each of its values."""
        return bool(self.whole and max(-self.low, self.high) <= _EXACT)

    @property
    def reach(self) -> tuple[float, float, float, float]:
        """How far a value may fall and rise: in its own units, and then as shares of itself."""
        return self.budget, self.budget, 0, 0

    @property
    def span(self) -> float:
        """The most that its lowest and highest allowed values lie apart."""
        down, up, *shares = self.reach
        return min(down + up + sum(shares) * max(-self.low, self.high), self.high - self.low)

    def shown(self, value: np.float32) -> str:
        if not self.choices:
            return np.format_float_positional(value, trim="-")
        return "(all zeros)" if (choice := self.choices[int(value)]) is None else str(choice)

    def __str__(self) -> str:
        return f"{self.name} ±{self.budget:.3g}"


@dataclass(frozen=True)
class Uneven(Column):
    """Its `budget` is the furthest that any value of the reference may move."""

    ends: tuple[float, float, float, float] = (0, 0, 0, 0)
    words: str = ""

    @property
    def reach(self) -> tuple[float, float, float, float]:
        return self.ends

    def __str__(self) -> str:
        return f"{self.name} {self.words}"


@dataclass(frozen=True)
class Date(Uneven):
    """Its value counts steps of `unit` from `origin`, which are both in the ticks that the model gets."""

    origin: int = 0
    unit: int = 1
    ticks: str = "ns"
    is_coarse: bool = False  # whether dates lie between the steps

    @property
    def is_countable(self) -> bool:
        return not self.is_coarse

    def value_of(self, cell: Any) -> Any:
        if "int" in type_of(cell):
            return (cell - self.origin) // self.unit
        return (np if isinstance(cell, np.ndarray) else ops).round((cell - float(self.origin)) / float(self.unit))

    def cell_of(self, value: Any, cell: Any) -> Any:
        cast = np.asarray if isinstance(cell, np.ndarray) else ops.cast
        steps = (np if isinstance(cell, np.ndarray) else ops).round(value - cast(self.value_of(cell), "float32"))
        return cell + cast(steps, type_of(cell)) * (self.unit if "int" in type_of(cell) else float(self.unit))

    def shown(self, value: np.float32) -> str:
        return np.datetime_as_string(np.datetime64(self.origin + int(value) * self.unit, self.ticks), "auto")  # type: ignore[call-overload]


@dataclass(frozen=True)
class Missing(Column):
    """Whether a column has lost its value, which counts as another category."""

    def value_of(self, cell: Any) -> Any:
        return (np if isinstance(cell, np.ndarray) else ops).isnan(cell)

    def cell_of(self, value: Any, cell: Any) -> Any:
        maths: Any = np if isinstance(cell, np.ndarray) else ops
        return maths.where(value > 0.5, maths.full_like(cell, np.nan), cell)


def may_be_missing(values: Any, changes: int) -> Missing:
    if values.dtype.kind not in "iuf":
        raise InputError(
            f"missing= is for columns of numbers, which then hold NaN, and {values.name!r} holds others. Put the value "
            "that stands for a missing one into the reference, and name the column among the categories."
        )
    return Missing(values.name, 2 * bool(changes), 0, 1, True, ("present", "missing"))


def budgeted(values: Any, budget: Any) -> Column:
    """From a column of the reference, and its entry in `eps`."""
    if not len(known := values.dropna()):
        raise InputError(f"The reference's column {values.name!r} has no values. Drop it, or fill it.")
    if values.dtype.kind == "M":
        return _date(known, budget)
    known = known.to_numpy(float)
    whole, largest = bool((known == np.round(known)).all()), float(np.abs(known).max())
    (down, of_down), (up, of_up) = (_amount(values.name, one) for one in _ends(values.name, budget))
    down, up = (math.floor(one + 1e-9) if whole else one for one in _spread(values.name, budget, down, up))
    of_down, of_up = _spread(values.name, budget, of_down, of_up)
    furthest = max(down + of_down * largest, up + of_up * largest)
    fields = values.name, math.floor(furthest + 1e-9) if whole else furthest, known.min(), known.max(), whole
    is_plain = isinstance(budget, numbers.Real)
    column = Column(*fields) if is_plain else Uneven(*fields, ends=(down, up, of_down, of_up), words=_words(budget))
    if column.budget and column.low < column.high and not column.is_countable:
        _check_precision(column, np.abs(known))
    return column


def _is_pair(budget: Any) -> bool:
    return isinstance(budget, tuple | list)


def _ends(name: Any, budget: Any) -> Any:
    if _is_pair(budget) and len(budget) != 2:
        raise InputError(f"The budget of {name!r} must be one amount, or a pair such as (0, 2); got {budget!r}.")
    return budget if _is_pair(budget) else (budget, budget)


def _spread(name: Any, budget: Any, lowest: float, highest: float) -> tuple[float, float]:
    """(how far down, how far up)."""
    down = -lowest if _is_pair(budget) else lowest
    if min(down, highest) < 0:
        raise InputError(
            f"The budget of {name!r} is an amount of at least 0, or the lowest and the highest change, such as (0, 2) "
            f"or (-2, 0); got {budget!r}."
        )
    return down, highest


def _amount(name: Any, given: Any) -> tuple[float, float]:
    """(in the column's units, as a share of each value)."""
    if not isinstance(given, str | datetime.timedelta | np.timedelta64):
        return real_number(f"eps[{name!r}]", given), 0.0
    if isinstance(given, str) and re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+) ?%", given):
        return 0.0, float(given[:-1]) / 100
    raise InputError(
        f"The budget {given!r} does not fit the column {name!r}, which holds numbers. Give an amount in its own units, "
        "or a share such as '10%'. A span of time needs a column of the type datetime64."
    )


def _date(known: Any, budget: Any) -> Date:
    import pandas as pd

    ticks, name = known.dt.unit, known.name
    tick = pd.Timedelta(1, ticks)

    def span(given: Any) -> int:
        has_unit = isinstance(given, datetime.timedelta | np.timedelta64) or str(given)[-1:].isalpha()
        with contextlib.suppress(ValueError):
            if has_unit or given == 0:
                return int(pd.Timedelta(given) / tick)
        raise InputError(
            f"The budget {given!r} does not fit the column {name!r}, which holds dates. Give a span of time, such as "
            "'3 days'."
        )

    down, up = _spread(name, budget, *map(span, _ends(name, budget)))
    counts = np.asarray(known, f"datetime64[{ticks}]").astype(np.int64)
    origin, sizes = int(counts.min()), (max(pd.Timedelta(1, one) // tick, 1) for one in ("D", "h", "min", "s"))
    finest = next((size for size in sizes if not ((counts - origin) % size).any()), 1)
    unit = finest * max(int(max(down, up)) // finest // _DATE_STEPS, 1)
    if 0 < max(down, up) < unit or (high := (int(counts.max()) - origin) // unit) > _EXACT:
        raise InputError(
            f"The budget {budget!r} is too small for the dates of {name!r}, given their spacing and their range. Give "
            "a longer span."
        )
    ends = down // unit, up // unit, 0, 0
    return Date(name, max(ends), 0, high, True, (), False, ends, _words(budget), origin, unit, ticks, unit > finest)


def _words(budget: Any) -> str:
    return f"by {budget[0]} to {budget[1]}" if _is_pair(budget) else f"±{budget}"


def _check_precision(column: Column, sizes: np.ndarray) -> None:
    usual, widest = np.spacing(np.array([np.median(sizes), sizes.max()], np.float32))
    if widest <= column.budget / 100:
        return
    message = (
        f"Numbers are searched in float32, where the values of {column.name!r} lie up to {widest:g} apart. That is too "
        f"coarse for a budget of {column.budget:g}, so changes would be missed. Let the model take it less an offset, "
        f"such as the start of the period, or give it a budget of at least {100 * widest:g}."
    )
    if usual > column.budget:
        raise InputError(message)
    warn(message)
