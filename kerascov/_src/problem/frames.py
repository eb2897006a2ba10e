"""Data frames go by the names of their columns. Where a model has no names, two orders are refused."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.core.errors import InputError
from kerascov._src.problem.checks import declared_inputs, declared_structure
from kerascov._src.problem.data import is_frame


def with_columns(frame: Any, names: Iterable[Any], whose: str) -> Any:
    """These columns of a frame, in this order. `whose` ends the sentence about one that is missing."""
    names = list(names)
    if missing := [name for name in names if name not in frame.columns]:
        raise InputError(
            f"The data has no column {', '.join(map(repr, missing[:12]))}, which {whose}. "
            f"It has {', '.join(map(repr, frame.columns[:12]))}{', …' if frame.shape[1] > 12 else ''}."
        )
    if twice := [name for name in frame.columns[frame.columns.duplicated()] if name in names]:
        raise InputError(f"The data has several columns named {twice[0]!r}. Rename or drop one.")
    return frame[names]


def in_order(frame: Any, names: Iterable[Any], whose: str) -> Any:
    """`with_columns` for a model that takes them by position, and so cannot show which of two orders is its own."""
    ordered = with_columns(frame, names, whose)
    theirs, ours = list(ordered.columns), [name for name in frame.columns if name in ordered.columns]
    if theirs != ours:
        at = next(i for i, name in enumerate(ours) if name != theirs[i])
        raise InputError(
            f"The data has the column {ours[at]!r} where the reference has {theirs[at]!r}, and the model takes columns "
            "by position. Put both in the model's order, as with frame[columns]."
        )
    return ordered


def in_order_of(reference: Any, x: Any) -> Any:
    """x with the reference's columns alone, if both are frames."""
    if not (is_frame(reference) and is_frame(x)) or list(reference.columns) == list(x.columns):
        return x
    return in_order(x, reference.columns, "the reference data has")


def check_row_order(x: Any, y: Any, name: str = "y") -> None:
    """Keras matches rows by position and pandas by their index, so the two must not disagree."""
    indexed = [one.index for one in tree.flatten((x, y)) if is_frame(one) or type(one).__name__ == "Series"]
    for other in indexed[1:]:
        if not indexed[0].equals(other) and len(indexed[0]) == len(other) and set(indexed[0]) == set(other):
            raise InputError(
                f"{name} has the index of the inputs in another order, so its rows could be matched in two ways. To "
                f"match them by a unique index, pass {name}.loc[x.index]. If the positions are right, pass "
                f"{name}.set_axis(x.index)."
            )


def refuse_named(name: str, values: Any) -> None:
    """A model's outputs have no names to match those of a Series with."""
    if type(values).__name__ == "Series" and list(values.index) != list(range(len(values))):
        raise InputError(
            f"{name} is a Series for {list(values.index)}, but a model's outputs go by position. Give a list in their "
            f"order, such as {name}[labels.columns].tolist()."
        )


def named_inputs(model: Any) -> list[str]:
    """The inputs of a model that takes a dictionary, or several arrays."""
    if declared := declared_inputs(model):
        structure = declared_structure(model)
        return list(structure) if isinstance(structure, dict) else [one.name for one in declared if len(declared) > 1]
    shapes = (model.get_build_config() or {}).get("input_shape") if hasattr(model, "get_build_config") else None
    return list(shapes) if isinstance(shapes, dict) else []


def takes_columns(model: Any, frame: Any) -> bool:
    names = named_inputs(model)
    return len(names) > 1 or any(name in frame.columns for name in names)


def as_columns(frame: Any) -> dict[Any, np.ndarray]:
    """An empty cell among numbers becomes NaN, which a model may fill in. Text has no such value."""
    for name in frame.columns[frame.isna().any()]:
        if np.asarray(frame[name].dropna().infer_objects()).dtype.kind in "biuf":
            frame = frame.astype({name: float})
            continue
        row = np.argmax(frame[name].isna().to_numpy())
        raise InputError(f"Input {row} has no value in the column {name!r}. Remove or fill those values.")
    return {
        name: np.asarray(column, getattr(column.dtype, "tz", None) and column.dtype.base)
        for name, column in frame.items()
    }


def for_model(model: Any, x: Any) -> Any:
    """A frame as a dictionary of columns, if the model takes those. Anything else stays as it is."""
    if not (is_frame(x) and takes_columns(model, x)):
        return x
    return as_columns(with_columns(x, named_inputs(model), "the model takes"))


def in_order_for(model: Any, reference: Any, x: Any) -> Any:
    """`in_order_of`, unless the model takes the columns by name anyway."""
    return x if is_frame(x) and takes_columns(model, x) else in_order_of(reference, x)
