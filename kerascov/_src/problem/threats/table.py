"""Changes to the records of a table, by column name."""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core import random
from kerascov._src.core.errors import InputError, Remedy, real_number, whole_number
from kerascov._src.problem.threats import table_layout
from kerascov._src.problem.threats.base import QUICK, AttackSpec, ContinuousThreat, box
from kerascov._src.problem.threats.columns import Column, Missing, budgeted, may_be_missing
from kerascov._src.problem.threats.lp import LpBall, moved
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.threats.table_layout import TableEncoding, sampled_records

_QUERIES = 1000, 2000, 10_000, 30_000, 120_000


class Table(ContinuousThreat):
    """The threat that a record's numbers move within a budget, and some of its categories take another known value.

    Numbers stay within the reference's range, and stay whole if the reference's all are. It serves a model that takes
    one matrix and a model that takes a dictionary of columns. Give it data frames, and failures come back as frames.

    Args:
        reference_frame: Typical records, such as the training inputs. For a model that takes a matrix, it has exactly
            the model's columns, in the model's order.
        eps: The budget of each column; the others stay fixed. A budget is an amount in the column's units, a share of
            each value such as "10%", a span of time such as "3 days" for dates, or the lowest and the highest change,
            such as `(0, 2)`. One number alone is that many standard deviations for every numeric column.
        categories: The columns that may take another of their values in the reference.
        changes: How many of those may do so at once.
        one_hot: Groups of 0/1 columns that stand for one category each, as `{"purpose": ["purpose_car", ...]}`. A group
            stays one-hot, and changes only if its name is in `categories`. Add `None` to the list if one category has
            no column and is all zeros, as with `pd.get_dummies(drop_first=True)`.
        missing: The columns of numbers that may lose their value and hold NaN. Each loss counts as one of `changes`.
        classes: The numbers of the classes whose records may change, such as `[1]` for fraud that is to pass as honest.
            By default all may.

    Example:
        ```python
        threat = kc.threats.Table(records, eps={"amount": 100, "age": 2}, categories=["purpose"])
        print(threat.sample(records))
        ```
    """

    space = InputSpace((-np.inf, np.inf))
    follows_gradients = False
    training_rate = 1e-3

    def __init__(
        self,
        reference_frame: Any,
        eps: Mapping[Any, Any] | float | str | None = None,
        categories: Iterable[Any] = (),
        changes: int = 1,
        *,
        one_hot: Mapping[Any, Iterable[Any]] | None = None,
        missing: Iterable[Any] = (),
        classes: int | Iterable[int] | None = None,
    ) -> None:
        import pandas as pd

        frame = reference_frame
        if not isinstance(frame, pd.DataFrame) or frame.empty:
            raise InputError(
                f"Table needs a data frame with rows as its reference; got {type(frame).__name__}. For an array, pass "
                "pd.DataFrame(x, columns=names)."
            )
        if frame.columns.has_duplicates:
            raise InputError(
                f"The reference has several columns named {frame.columns[frame.columns.duplicated()][0]!r}."
            )
        self._order = tuple(frame.columns)
        self._one_hot = {
            name: tuple(sorted(_names(columns), key=lambda one: one is None))
            for name, columns in (one_hot or {}).items()
        }
        self.categories = _names(categories)
        missing = _names(missing)
        if classes is not None:  # set only if given, which keeps the identity that stored files hold
            listed = _names(classes) if isinstance(classes, Iterable) else [classes]
            self.classes = sorted(whole_number("Each of classes", one, 0) for one in listed or [None])
        self.changes = whole_number("changes", changes, 0)
        self.eps = dict(eps) if isinstance(eps, Mapping | pd.Series) else eps
        grouped = [column for columns in self._one_hot.values() for column in columns if column is not None]
        named = [*(self.eps if isinstance(self.eps, dict) else ()), *grouped, *missing]
        for name in (*named, *(name for name in self.categories if name not in self._one_hot)):
            if name not in self._order:
                group = table_layout.dummies(frame, name)
                raise InputError(
                    f"The reference has no column {name!r}. It has {', '.join(map(repr, self._order))}."
                    + (f" For a one-hot group, also pass one_hot={{{name!r}: {group}}}." if group else "")
                )
        for name, columns in self._one_hot.items():
            table_layout.check_group(frame, name, columns)
        budgets = self._budgets(frame, {*self.categories, *grouped})
        numbers = [budgeted(frame[name], budgets[name]) for name in self._order if name in budgets]
        choices = [self._category(frame, name) for name in self.categories]
        choices += [may_be_missing(frame[name], self.changes) for name in missing]
        self._columns = tuple(column for column in numbers + choices if column.low <= column.high)
        moving = [one for one in self._columns if one.budget and one.low < one.high]
        if not moving:
            self._refuse_unless_zero(frame, budgets)
        table_layout.warn_of_loose_columns(
            frame, [one.name for one in moving if not one.one_hot and not isinstance(one, Missing)]
        )
        if choices:
            self.training_starts = 5

    def _refuse_unless_zero(self, frame: Any, budgets: dict[Any, float]) -> None:
        """No column can change. That is a slip, unless the budgets were given as 0."""
        asked = [name for name, budget in budgets.items() if budget] + self.categories * bool(self.changes)
        if asked and asked[0] in budgets and frame[asked[0]].nunique() > 1:
            remedy = f"{asked[0]!r} holds only whole numbers, so it needs a budget of at least 1 in its own units."
        elif asked:
            remedy = f"{asked[0]!r} has only one value in the reference. Name other columns, or give more records."
        elif not self._columns:
            remedy = "Give eps={'column': budget}, categories=[...], or both."
        else:
            return
        raise InputError(f"This Table lets no column change, so every model would seem robust. {remedy}")

    def _budgets(self, frame: Any, taken: set[Any]) -> dict[Any, Any]:
        numeric = [name for name in self._order if frame[name].dtype.kind in "iuf" and name not in taken]
        if self.eps is None:
            return {}
        if isinstance(self.eps, str) and self.eps.endswith("%"):
            return dict.fromkeys(numeric, self.eps)
        if not isinstance(self.eps, dict):
            if np.ndim(self.eps):
                raise InputError(
                    "eps goes by column name. Give a dict such as {'age': 2}, or one number of deviations."
                )
            deviations = real_number("eps", self.eps, 0)
            return {name: deviations * float(np.nan_to_num(frame[name].astype(float).std(ddof=0))) for name in numeric}
        if others := [name for name in self.eps if name in taken or frame[name].dtype.kind not in "iufM"]:
            raise InputError(
                f"The column {others[0]!r} holds categories, not amounts, so it can have no budget in",
                Remedy(
                    "eps. Name it in categories= alone, or its group if it is one-hot.",
                    "--eps. Name it in --categories alone.",
                ),
            )
        return self.eps

    def _category(self, frame: Any, name: Any) -> Column:
        choices = self._one_hot.get(name) or tuple(sorted(frame[name].dropna().unique().tolist(), key=str))
        return Column(
            name, len(choices) * bool(self.changes), 0, len(choices) - 1, True, choices, name in self._one_hot
        )

    @property
    def columns(self) -> tuple[Column, ...]:
        """What may change, in the order of the values that attacks work on."""
        return self._columns

    @property
    def missing(self) -> list[Any]:
        return [one.name for one in self._columns if isinstance(one, Missing)]

    @property
    def choices_per_record(self) -> int:
        """How many rows `varied` gives for each record."""
        return int(count_records(tuple(one for one in self._columns if one.choices), self.changes))

    def varied(self, values: np.ndarray) -> np.ndarray:
        """Each record's values with every allowed choice of categories, its own among them."""
        choices = np.full((self.choices_per_record, len(self._columns)), np.nan, np.float32)
        rows = (
            (list(chosen), picks)
            for chosen in category_sets(self._columns, self.changes)
            for picks in itertools.product(*(range(len(self._columns[i].choices)) for i in chosen))
        )
        for row, (chosen, picks) in zip(choices, rows, strict=True):
            row[chosen] = picks
        return np.where(np.isnan(choices), values[:, None], choices).reshape(-1, len(self._columns))

    @property
    def encoding(self) -> Any:
        named = [*(self.eps if isinstance(self.eps, dict) else ()), *self.categories, *self.missing]
        return TableEncoding(self._order, self._columns, tuple(named))

    def features(self) -> dict[str, np.ndarray]:
        names = np.array([str(one.name) for one in self._columns])
        return {str(one.name): names == str(one.name) for one in self._columns if one.budget}

    @property
    def budget(self) -> float:
        return float(any(column.budget for column in self._columns))

    def region(self, shape: tuple[int, ...]) -> Any:
        return TableRegion.of(self, (len(self._columns),))

    def draw(self, x0: Any, random: Any) -> Any:
        return self.region(()).draw(x0, random.integers(2**23))

    def project(self, x: Any, x0: Any) -> Any:
        return self.region(()).project(x, x0)

    def direction(self, gradient: Any) -> Any:
        return self.region(()).ascent(gradient)

    def sample(self, x: Any, seed: int = 0) -> Any:
        """One random variation of each record of a frame."""
        return sampled_records(self, x, seed)

    def default_attacks(self, effort: int, shape: tuple[int, ...], classes: int) -> list[AttackSpec]:
        """A search, which is exhaustive where that is within its queries. Otherwise gradients refine the numbers."""
        if (records := count_records(self._columns, self.changes)) <= _QUERIES[effort]:
            return [AttackSpec("TableSearch", {"queries": int(records)})]
        needed = (5 * len(self._columns) + sum(len(column.choices) for column in self._columns)) * 4
        search = AttackSpec("TableSearch", {"queries": max(needed, _QUERIES[effort] // (1 if effort == QUICK else 4))})
        numbers = any(column.budget and not column.whole for column in self._columns)
        return [search, *([AttackSpec("APGD", {"steps": (20, 30, 50, 100, 100)[effort]})] if numbers else [])]

    def attacked_classes(self, classes: int) -> np.ndarray | None:
        if (chosen := vars(self).get("classes")) is None:
            return None
        if max(chosen) >= classes:
            has = f"has {classes:,}, numbered from 0" if classes else "gives no single class. Leave that out"
            raise InputError(f"The Table attacks only the classes {chosen}, but the model {has}.")
        return np.isin(np.arange(classes), chosen)

    def describe(self) -> str:
        def brief(budget: Any) -> Any:
            return float(f"{budget:g}") if isinstance(budget, int | float | np.floating) else budget

        eps = {name: brief(budget) for name, budget in self.eps.items()} if isinstance(self.eps, dict) else self.eps
        stated = {"eps": eps, "categories": self.categories, "one_hot": list(self._one_hot), "missing": self.missing}
        stated |= {"changes": (self.categories or self.missing) and self.changes, "classes": vars(self).get("classes")}
        return f"Table(reference, {', '.join(f'{name}={value!r}' for name, value in stated.items() if value)})"

    def __str__(self) -> str:
        moving = [str(one) for one in self._columns if one.budget and not one.choices]
        ways = {"to another of its values": self.categories, "left empty": self.missing}
        if self.changes and (count := len(self.categories + self.missing)):
            listed = (f"{', '.join(map(str, names))} {way}" for way, names in ways.items() if names)
            moving.append(f"{min(self.changes, count)} of {', or '.join(listed)}")
        whose = f" of the classes {', '.join(map(str, self.classes))}" if "classes" in vars(self) else ""
        return f"changes to a record{whose} ({'; '.join(moving) or 'none'})"


def _names(given: Any) -> list[Any]:
    return list(dict.fromkeys([given] if isinstance(given, str) else () if given is None else given))


def category_sets(columns: Iterable[Column], changes: int) -> list[tuple[int, ...]]:
    """The positions of each largest set of categories that may change together. A choice may be the record's own."""
    positions = [i for i, column in enumerate(columns) if column.choices and column.budget]
    return list(itertools.combinations(positions, min(changes, len(positions))))


def count_records(columns: tuple[Column, ...], changes: int) -> float:
    """How many variations an exhaustive search tries. It is infinite if a number cannot be counted through."""
    numbers = math.prod(
        math.floor(one.span + 1e-6) + 1 if one.is_countable else math.inf
        for one in columns
        if one.budget and not one.choices
    )
    # The elementary symmetric sum over `category_sets`, which may be too many to list.
    sums = [1.0]
    for size in (len(one.choices) for one in columns if one.choices and one.budget):
        sums = [held + size * fewer for held, fewer in zip([*sums, 0], [0, *sums], strict=True)]
    return numbers * sums[min(changes, len(sums) - 1)]


@dataclass(frozen=True, eq=False)
class TableRegion(LpBall):
    """A category's radius spans all its choices, and no gradient moves it."""

    @classmethod
    def of(cls, threat: Any, shape: tuple[int, ...]) -> "TableRegion":
        fields = {"radius": "budget", "least": "low", "most": "high", "whole": "whole", "full": "budget"}
        arrays = {name: [getattr(column, field) for column in threat.columns] for name, field in fields.items()}
        ways = np.reshape([column.reach for column in threat.columns], (-1, 4)).T
        arrays |= dict(zip(("down", "up", "share down", "share up"), ways, strict=True))
        arrays |= {"category": [bool(column.choices) for column in threat.columns], "changes": threat.changes}
        return cls(
            threat, box(threat.space, shape) | {name: np.array(a, "float32") for name, a in arrays.items()}, "linf"
        )

    @property
    def key(self) -> Hashable:
        return "table"

    def ends(self, x0: Any, add: Callable[[Any, Any], Any] = operator.add) -> tuple[Any, Any]:
        """The lowest and highest allowed values. A record outside the reference's range may only move towards it.

        A search, which must keep within them, adds with `moved`.
        """
        maths: Any = np if isinstance(x0, np.ndarray) else ops
        arrays, size = self.arrays, maths.abs(x0) * (1 + 2**-22)  # or 10% of 50 might fall short of 5
        share = maths.where(self.radius == arrays["full"], 1.0, self.radius / maths.maximum(arrays["full"], 1e-30))
        down, up = (share * (arrays[way] + arrays[f"share {way}"] * size) for way in ("down", "up"))
        down = maths.minimum(maths.maximum(x0 - arrays["least"], 0.0), down)
        up = maths.minimum(maths.maximum(arrays["most"] - x0, 0.0), up)
        down, up = (maths.where(arrays["whole"] > 0, maths.floor(way), way) for way in (down, up))
        # x0 + (most − x0) may round to beyond it.
        least, most = maths.minimum(self.arrays["least"], x0), maths.maximum(self.arrays["most"], x0)
        return maths.maximum(add(x0, -down), least), maths.minimum(add(x0, up), most)

    def farthest(self, x0: Tensor) -> Tensor:
        lowest, highest = self.ends(x0)
        return highest - lowest

    def projector(self, x0: Tensor) -> Callable[[Tensor], Tensor]:
        (lowest, highest), category = self.ends(ops.convert_to_tensor(x0), moved), self.arrays["category"] > 0

        def project(x: Tensor) -> Tensor:
            x = ops.minimum(ops.maximum(ops.where(category, ops.round(x), x), lowest), highest)
            changed = ops.cumsum(ops.cast((x != x0) & category, "float32"), axis=1)
            return ops.where((changed > self.arrays["changes"]) & category, x0, x)

        return project

    def snap(self, x: Tensor, x0: Tensor, *, projected: bool = True) -> Tensor:
        return ops.where(self.arrays["whole"] > 0, x0 + ops.round(x - x0), x)

    def clip(self, x: Tensor, x0: Tensor) -> Tensor:
        return self.project(x, x0)

    def extent(self, x: Tensor, x0: Tensor) -> Tensor:
        return ops.where(self.contains(x, x0), ops.minimum(self.size(x - x0), 1.0), math.inf)

    def ascent(self, gradient: Tensor) -> Tensor:
        return super().ascent(gradient) * (1 - self.arrays["category"])

    def draw(self, x0: Tensor, key: Tensor) -> Tensor:
        count, category = x0.shape[1], (self.arrays["category"] > 0) & (self.radius > 0)
        lowest, highest = self.ends(ops.convert_to_tensor(x0), moved)
        whole = self.arrays["whole"]
        step = random.uniform(key, (count,)) * (highest - lowest + whole)
        x = ops.minimum(lowest + ops.where(whole > 0, ops.floor(step), step), highest)
        lots = ops.where(category, random.uniform(random.fold(key, 1), (count,)), 2.0)
        last = ops.take(
            ops.sort(lots, axis=1), ops.cast(ops.clip(self.arrays["changes"], 1, count), "int32") - 1, axis=1
        )
        return ops.where((lots > last[:, None]) & category, x0, x)

    def draw_far(self, x0: Tensor, key: Tensor) -> Tensor:
        return self.draw(x0, key)
