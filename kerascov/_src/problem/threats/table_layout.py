"""Records as the values that a `Table` changes, and back."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import random
from kerascov._src.core.errors import InputError, Remedy, warn
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import conform, declared_inputs, input_names, position
from kerascov._src.problem.inputs import GAP, Encoding, Layout, stepped, type_of
from kerascov._src.problem.threats.columns import Column, Date, Missing


def dummies(frame: Any, prefix: Any) -> list[str | None]:
    """The one-hot group that `pd.get_dummies` would have made of a column of this name, if the frame has one."""
    names = [name for name in frame.columns if str(name).startswith(f"{prefix}_") and frame[name].isin([0, 1]).all()]
    if len(names) < 2:
        return []
    ones = frame[names].astype(int).sum(axis=1)
    return [] if ones.max() > 1 else names + ([None] if ones.min() == 0 else [])


def warn_of_loose_columns(frame: Any, moving: list[Any]) -> None:
    """`moving` are the columns that may change by themselves."""
    group_of = functools.cache(functools.partial(dummies, frame))
    for name in moving:
        if prefix := _prefix(name, group_of):
            return warn(
                f"{name!r} seems to be one of a one-hot group, and changing it alone gives records that cannot "
                f"exist. If so, pass one_hot={{{prefix!r}: {group_of(prefix)}}} and categories=[{prefix!r}]."
            )


def _prefix(name: Any, group_of: Any) -> str | None:
    """Of the largest group that has this column."""
    prefixes = [name[:at] for at, letter in enumerate(str(name)) if letter == "_" and isinstance(name, str)]
    fitting = [prefix for prefix in reversed(prefixes) if name in group_of(prefix)]
    return max(fitting, key=lambda prefix: len(set(group_of(prefix)) - {None}), default=None)


def check_group(frame: Any, name: Any, columns: tuple[Any, ...]) -> None:
    listed = [one for one in columns if one is not None]
    if not listed:
        raise InputError(f"The one-hot group {name!r} has no columns. List them, or leave the group out.")
    group_of, block = functools.partial(dummies, frame), frame[listed].to_numpy()
    seen = group_of(prefix) if (prefix := _prefix(listed[0], group_of)) else []
    if set(listed) <= set(seen) and (lacking := [one for one in seen if one is not None and one not in listed]):
        warn(
            f"{lacking} seem to belong to the one-hot group {name!r} too. If so, add them to its list, or a changed "
            "record may have two categories at once."
        )
    positions = one_hot_positions(name, block, None in columns, "The reference's row")
    if None in columns and positions.max() < len(listed):
        warn(
            f"The one-hot group {name!r} lists None, but no record of the reference is all zeros there. Unless a "
            "category has no column, remove None, or a changed record may have no category."
        )


def one_hot_positions(name: Any, block: np.ndarray, dropped: bool, row: str = "Input") -> np.ndarray:
    """With `dropped`, a row of zeros is the last category."""
    whole = np.column_stack([block, ~block.any(axis=1)]) if dropped else block
    binary = np.isin(whole, (0, 1))
    if len(bad := np.flatnonzero(~(binary.all(axis=1) & (whole.sum(axis=1) == 1)))):
        raise InputError(
            f"{row} {bad[0]} is not one-hot in the group {name!r}: it has {block[bad[0]].tolist()}. "
            + (
                "A group needs a column for every category, and exactly one 1. If one category has no column, as with "
                "drop_first=True, add None to the group's list."
                if binary[bad[0]].all()
                else "Its columns must hold only 0 and 1. If you scale them, move that into the model, as a "
                "Normalization layer."
            )
        )
    return whole.argmax(axis=1)


@dataclass(frozen=True)
class TableEncoding(Encoding):
    order: tuple[Any, ...]  # of all the reference's columns
    columns: tuple[Column, ...]
    named: tuple[Any, ...]  # those that the user named, which the model must take

    def layout(self, model: Any, sample: Any, wanted: Any) -> Layout:
        return TableLayout(model, sample, wanted, self)

    def arranged(self, model: Any, x: Any) -> Any:
        if isinstance(x, dict | list | tuple) and any(map(data.is_frame, tree.flatten(x))):
            return tree.map_structure(lambda part: self._matrix(None, part) if data.is_frame(part) else part, x)
        if not data.is_frame(x):
            return x
        for column in self.columns:
            if (
                isinstance(column, Date)
                and column.name in x
                and getattr(x[column.name].array, "unit", "") != column.ticks
            ):
                raise InputError(
                    f"The column {column.name!r} must be datetime64[{column.ticks}], as the reference's is."
                )
        if frames.takes_columns(model, x):
            return frames.for_model(model, x)
        known = self._known(x, by_name=True)
        if not declared_inputs(model) and any(kind.kind not in "biuf" for kind in known.dtypes):
            return frames.as_columns(known)
        return self._matrix(model, x)

    def _known(self, frame: Any, by_name: bool) -> Any:
        whose = "the Table's reference has. If the model does not take it, as with a label, drop it from the reference"
        return frames.with_columns(frame, self.order, whose) if by_name else frames.in_order(frame, self.order, whose)

    def _matrix(self, model: Any, frame: Any) -> np.ndarray:
        columns = frames.as_columns(self._known(frame, by_name=False))
        if words := [name for name, values in columns.items() if values.dtype.kind not in "biuf"]:
            raise InputError(
                f"The model takes a matrix of numbers, but the column {words[0]!r} holds text. Give the Table and the "
                "data as the model takes them, with one_hot= for columns made by pd.get_dummies."
            )
        if (declared := declared_inputs(model)) and declared[0].shape[1:] and declared[0].shape[-1]:
            self.check_width(declared[0].shape[1:])
        return np.stack(list(columns.values()), axis=1)

    def check_width(self, shape: tuple[int, ...]) -> None:
        if tuple(shape) != (len(self.order),):
            raise InputError(
                f"The Table's reference has {len(self.order)} columns, but the model takes inputs of shape {shape}. "
                "Give it exactly the model's columns, in the model's order and without the label."
            )

    def presented(self, model: Any, x: Any, source: Any, rows: Any) -> Any:
        """The user's own rows, so that the index, the types and every unchanged cell are exactly theirs."""
        if not data.is_frame(source):
            return x
        taken = [name for name in frames.named_inputs(model) if name not in self.order and name in source.columns]
        frame = source[[*(name for name in self.order if name in source.columns), *taken]].iloc[rows].copy()
        cells = x if isinstance(x, dict) else dict(zip(self.order, x.T, strict=True))
        changed = {name: column for column in self.columns[::-1] for name in _cells(column) if name in cells}
        # Setting a wide frame's columns one by one takes quadratic time.
        new = {
            name: _updated(old, cells[name].ravel(), changed[name]) if name in changed else old
            for name, old in frame.items()
        }
        return type(frame)(new, frame.index, frame.columns)


def _updated(old: Any, new: np.ndarray, column: Column) -> Any:
    import pandas as pd

    if isinstance(column, Date):
        steps = column.value_of(new) - column.value_of(np.asarray(old, old.dtype.base).astype(new.dtype))
        return old + (steps.astype(np.int64) * column.unit).astype(f"timedelta64[{column.ticks}]")
    if (lost := pd.isna(new) & ~old.isna().to_numpy()).any():
        return _updated(old.mask(lost), new, column)
    values = np.asarray(old).astype(object)
    kept = ~pd.isna(values)
    changed = np.zeros(len(new), bool)
    changed[kept] = _as_taken(values[kept], new.dtype) != new[kept]
    if not changed.any() or isinstance(column, Missing):
        return old
    if column.choices and not column.one_hot:
        values[changed] = np.array(column.choices, object)[_positions(column, new[changed])]
    elif column.one_hot:
        values[changed] = new[changed].astype(int)
    else:
        # The shortest decimal that the model reads as the same number, so that 0.1 does not come back as 0.10000000149.
        numbers = new[changed].astype(str).astype(float)
        for end in (column.low, column.high):
            numbers[numbers.astype(np.float32) == np.float32(end)] = end
        values[changed] = numbers
    if isinstance(old.dtype, pd.CategoricalDtype):
        old = old.cat.add_categories([one for one in pd.unique(values[changed]) if one not in old.cat.categories])
    # The data's integers may be narrower than the reference's numbers.
    fits = (
        old.dtype.kind not in "iu"
        or (np.array(values[changed].tolist()).astype(np.asarray(old.dropna()).dtype) == values[changed]).all()
    )
    return pd.Series(values, old.index).astype(old.dtype if fits else float)


def _as_taken(values: Any, dtype: np.dtype) -> np.ndarray:
    """Categories in the type that the model takes them in."""
    if dtype.hasobject:
        return np.array([one.decode() if isinstance(one, bytes) else one for one in values], object)
    return np.array(values, object).astype(dtype)


def _positions(column: Column, cells: np.ndarray) -> np.ndarray:
    known = {choice: i for i, choice in enumerate(_as_taken(column.choices, cells.dtype).tolist())}
    positions = np.array([known.get(cell, -1) for cell in _as_taken(cells, cells.dtype).tolist()], int)
    if (positions < 0).any():
        raise InputError(
            f"The column {column.name!r} holds a value which the reference does not have. Correct that record, or",
            Remedy("give the Table a reference with this value.", "give a --reference with this value."),
        )
    return positions


def _position_of(column: Column, cells: list[np.ndarray]) -> np.ndarray:
    if column.one_hot:
        return one_hot_positions(column.name, np.stack(cells, axis=1), None in column.choices)
    known, positions = cells[0] == cells[0], np.full(len(cells[0]), np.nan)  # NaN differs from itself
    positions[known] = _positions(column, cells[0][known])
    return positions


class _Block(NamedTuple):
    """The cells of one kind in one of the model's arrays."""

    which: int
    category: bool
    one_hot: bool
    values: np.ndarray  # the value that sets each
    at: np.ndarray  # its column in the array
    number: np.ndarray  # and in its one-hot group


def _picked(array: Any, at: np.ndarray) -> Any:
    """These columns. An array that is no matrix has one."""
    maths: Any = np if isinstance(array, np.ndarray) else ops
    matrix = array if len(array.shape) == 2 else maths.reshape(array, (-1, 1))
    if (np.diff(at) != 1).any():
        return maths.take(matrix, at, axis=1)
    return matrix if len(at) == matrix.shape[1] else matrix[:, int(at[0]) : int(at[-1]) + 1]


def _replaced(array: Any, places: list[Any], parts: list[Any]) -> Any:
    """A copy with these matrices in those columns."""
    maths: Any = np if isinstance(array, np.ndarray) else ops
    if len(array.shape) != 2:
        return maths.reshape(parts[0], (-1, *array.shape[1:]))
    at = np.concatenate([np.zeros(0, int), *places])
    if len(kept := np.setdiff1d(np.arange(array.shape[1]), at)):
        parts, at = [*parts, _picked(array, kept)], np.concatenate([at, kept])
    return _picked(maths.concatenate(parts, axis=1) if len(parts) > 1 else parts[0], np.argsort(at))


class TableLayout(Layout):
    """The values are the Table's `columns`. The other inputs are all of the model's, as they were."""

    def __init__(self, model: Any, sample: Any, wanted: Any, encoding: TableEncoding) -> None:
        super().__init__(model, sample)
        self._columns, self.shape = encoding.columns, (len(encoding.columns),)
        # Where each cell of a record is: in which of the model's arrays, and in which column if that is a matrix.
        self._places: dict[Any, tuple[int, int | None]]
        if set(self.names) & set(map(str, encoding.order)) and (isinstance(sample, dict) or len(self.names) > 1):
            names = {str(name): name for name in encoding.order}
            self._places = {names[name]: (i, None) for i, name in enumerate(self.names) if name in names}
        else:
            matrix = position("inputs", wanted, input_names(model, sample))
            encoding.check_width(self.shapes[matrix])
            self._places = {name: (matrix, i) for i, name in enumerate(encoding.order)}
        self.unused = np.array([not all(name in self._places for name in _cells(one)) for one in self._columns])
        for column, unused in zip(self._columns, self.unused, strict=True):
            if unused and column.name in encoding.named:
                raise InputError(f"The Table may change {column.name!r}, but the model takes only {self.names}.")
        moving = [one.name for one in self._columns if one.budget]
        if moving and not any(one.budget for _, one in self._used()):
            raise InputError(
                f"The Table may change only {moving}, and the model takes {self.names}. A column of whole numbers "
                "needs a budget of at least 1: give eps={'column': budget}, or name categories=[...]."
            )
        self.key = encoding, repr(self.template), tuple(self._places.values()), *self.shapes, *self.types
        # The cells of one kind in one array are handled together, or a wide table would take minutes to trace.
        blocks: dict[tuple[int, bool, bool], list[tuple[int, int, int]]] = {}
        self._apart = {i: column for i, column in self._used() if isinstance(column, Date | Missing)}
        for i, column in (one for one in self._used() if one[0] not in self._apart):
            for number, (which, at) in enumerate(map(self._places.__getitem__, _cells(column))):
                blocks.setdefault((which, bool(column.choices), column.one_hot), []).append((i, at or 0, number))
        self._blocks = [_Block(*kind, *np.array(cells, np.int32).T) for kind, cells in sorted(blocks.items())]
        for i, column in self._apart.items():
            if isinstance(column, Missing):
                self._check_can_be_missing(model, sample, i)

    def _check_can_be_missing(self, model: Any, sample: Any, at: int) -> None:
        name, (values, arrays) = self._columns[at].name, self.split(data.take(sample, slice(1)))
        values[:, at], why = 1, f"The Table lets {name!r} go missing, but the model"
        if self.types[self._places[name][0]].kind != "f":
            raise InputError(f"{why} takes it as {self.types[self._places[name][0]]}, which has no NaN. Leave it out.")
        try:
            if model is not None:
                conform(model, self.join(values, arrays))
        except InputError:
            raise InputError(f"{why} then gives NaN. Have the model fill the value in, or leave it out.") from None

    def numbers_in(self, which: int) -> tuple[np.ndarray, np.ndarray]:
        """(the values that are amounts in one of the model's arrays, their columns there)."""
        found = [(block.values, block.at) for block in self._blocks if block.which == which and not block.category]
        values, at = found[0] if found else np.zeros((2, 0), int)
        moves = np.array([any(self._columns[i].reach) for i in values], bool)  # a share may exceed the budget
        return values[moves], at[moves]

    def _used(self) -> list[tuple[int, Column]]:
        return [(i, column) for i, column in enumerate(self._columns) if not self.unused[i]]  # type: ignore[index]

    def _cell(self, arrays: list[Any], name: Any) -> Any:
        which, at = self._places[name]
        if at is not None:
            return arrays[which][:, at]
        return arrays[which][(slice(None), *[0] * (len(arrays[which].shape) - 1))]

    def _choices(self, column: Column) -> np.ndarray:
        return _as_taken(column.choices, self.types[self._places[column.name][0]])

    def split(self, x: Any) -> tuple[Any, list[Any]]:
        arrays, numbers = tree.flatten(x), [block for block in self._blocks if not block.category]
        on_host = isinstance(arrays[0], np.ndarray)
        categories = [(i, column) for i, column in self._used() if column.choices and i not in self._apart]
        maths: Any = np if on_host else ops
        parts = [_picked(arrays[block.which], block.at) for block in numbers]
        for _, column in categories:
            cells = [self._cell(arrays, name) for name in _cells(column)]
            parts.append((_position_of if on_host else self._value_of)(column, cells)[:, None])
        parts += [column.value_of(self._cell(arrays, column.name))[:, None] for column in self._apart.values()]
        parts = [part.astype(np.float32) if on_host else ops.cast(part, "float32") for part in parts]
        places = [*(block.values for block in numbers), *([i] for i, _ in categories), *([i] for i in self._apart)]
        blank = maths.zeros((maths.shape(arrays[0])[0], *self.shape), "float32")
        return self._with_gaps_marked(_replaced(blank, places, parts)), arrays

    def _value_of(self, column: Column, cells: list[Tensor]) -> Tensor:
        if not column.one_hot:
            return ops.argmax(ops.cast(cells[0][:, None] == _constant(self._choices(column), cells[0]), "float32"), 1)
        if None in column.choices:  # it wins where every column is 0
            cells = [*cells, 0.5 * ops.ones_like(cells[0], "float32")]
        return ops.argmax(ops.stack([ops.cast(cell, "float32") for cell in cells], axis=1), axis=1)

    def join(self, values: Any, other_inputs: list[Any]) -> Any:
        maths: Any = np if isinstance(values, np.ndarray) else ops
        arrays = list(other_inputs)
        for which, blocks in itertools.groupby(self._blocks, lambda block: block.which):
            places, parts = [], []
            for block in blocks:
                old = _picked(arrays[which], block.at)
                new = self._cells_of(block, _picked(values, block.values), old)
                places.append(block.at)
                parts.append(
                    maths.where(maths.isnan(old), old, new) if self.has_gaps and "float" in type_of(old) else new
                )
            arrays[which] = _replaced(arrays[which], places, parts)
        for i, column in self._apart.items():
            which, at = self._places[column.name]
            cell = column.cell_of(values[:, i], self._cell(arrays, column.name))
            arrays[which] = _replaced(arrays[which], [[at or 0]], [cell[:, None]])
        return tree.pack_sequence_as(self.template, arrays)

    def _cells_of(self, block: _Block, value: Any, old: Any) -> Any:
        on_host = isinstance(value, np.ndarray)
        if block.one_hot:
            value = value == block.number.astype(np.float32)
        elif block.category:
            lists = [self._choices(self._columns[i]) for i in block.values]
            choices, first = np.concatenate(lists), np.cumsum([0, *map(len, lists[:-1])], dtype=np.int32)
            if on_host:
                return choices[first + value.astype(int)].astype(old.dtype)
            return backend.take_rows(_constant(choices, old), ops.cast(ops.stop_gradient(value), "int32") + first)
        if "int" in type_of(old) or type_of(old) == "float64":
            return stepped(old, value)
        return value.astype(old.dtype) if on_host else ops.cast(value, old.dtype)

    def delta(self, values: np.ndarray, clean: np.ndarray) -> np.ndarray:
        """Another category counts as 1."""
        return np.where([bool(column.choices) for column in self._columns], values != clean, values - clean)

    def cells(self, x: Any) -> list[list[tuple[str, Any]]]:
        arrays = tree.flatten(x)
        columns = [[(str(name), cell) for cell in self._cell(arrays, name)] for name in self._places]
        return list(map(list, zip(*columns, strict=True)))

    def changes(self, x: Any, x0: Any) -> list[list[tuple[str, str, str]]]:
        return [
            [
                (str(column.name), column.shown(was), column.shown(now))
                for column, was, now in zip(self._columns, before, after, strict=True)
                if was != now != GAP  # a lost value has a column of its own
            ]
            for before, after in zip(self.split(x0)[0], self.split(x)[0], strict=True)
        ]


def _cells(column: Column) -> tuple[Any, ...]:
    return tuple(name for name in column.choices if name is not None) if column.one_hot else (column.name,)


def _constant(choices: np.ndarray, like: Tensor) -> Tensor:
    return ops.convert_to_tensor(choices, type_of(like))


def sampled_records(threat: Any, frame: Any, seed: int) -> Any:
    encoding = threat.encoding
    if data.is_frame(frame):
        needed = dict.fromkeys(name for column in threat.columns for name in _cells(column))
        x: Any = frames.as_columns(frames.with_columns(frame, needed, "the Table may change"))
        types = {"f": np.float32, "M": np.int64}
        x = {
            name: cells.astype(types.get("f" if name in threat.missing else cells.dtype.kind, cells.dtype))
            for name, cells in x.items()
        }
    else:
        x = frame if isinstance(frame, dict) else np.asarray(frame, np.float32)
    layout, region = encoding.layout(None, x, None), threat.region(())
    values, others = layout.split(x)
    drawn = region.draw(ops.convert_to_tensor(values), random.keys(seed, np.arange(len(values)), "sample"))
    found = encoding.presented(None, layout.join(ops.convert_to_numpy(drawn), others), frame, slice(None))
    if not data.is_frame(frame):
        return found
    frame = frame.copy()
    frame[found.columns] = found
    return frame
