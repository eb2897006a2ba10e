"""Data frames go by the names of their columns, never by position."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, warn
from kerascov._src.problem.checks import declared_inputs, declared_structure


def is_frame(x: Any) -> bool:
    return "pandas" in sys.modules and isinstance(x, sys.modules["pandas"].DataFrame)


def with_columns(frame: Any, names: Iterable[Any], whose: str) -> Any:
    """These columns of a frame, in this order. `whose` ends the sentence about one that is missing."""
    names = list(names)
    if missing := [name for name in names if name not in frame.columns]:
        raise InputError(
            f"The data has no column {', '.join(map(repr, missing[:12]))}, which {whose}. "
            f"It has {', '.join(map(repr, frame.columns[:12]))}{', …' * (frame.shape[1] > 12)}."
        )
    if twice := [name for name in frame.columns[frame.columns.duplicated()] if name in names]:
        raise InputError(f"The data has several columns named {twice[0]!r}. Rename or drop one.")
    return frame[names]


def in_order_of(reference: Any, x: Any) -> Any:
    """x with the reference's columns in their order, if both are frames."""
    if not (is_frame(reference) and is_frame(x)) or list(reference.columns) == list(x.columns):
        return x
    return with_columns(x, reference.columns, "the reference data has")


def check_row_order(x: Any, y: Any, name: str = "y") -> None:
    """Rows go by position, as in Keras, whereas pandas would match them by their index."""
    labelled = is_frame(x) and (is_frame(y) or type(y).__name__ == "Series")
    if labelled and not x.index.equals(y.index) and set(x.index) == set(y.index) and len(x) == len(y):
        by_index = f"pass {name}.loc[x.index]" if x.index.is_unique else "give both an index without duplicates first"
        warn(
            f"{name} has the index of the inputs in another order, and its rows are matched by position. To match them "
            f"by index, {by_index}. If the positions are right, pass {name}.set_axis(x.index)."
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
    for name in frame.columns[frame.isna().any()]:
        row = np.argmax(frame[name].isna().to_numpy())
        raise InputError(f"Input {row} has no value in the column {name!r}. Remove or fill those values.")
    return {name: np.asarray(column) for name, column in frame.items()}


def for_model(model: Any, x: Any) -> Any:
    """A frame as a dictionary of columns, if the model takes those. Anything else stays as it is."""
    if not (is_frame(x) and takes_columns(model, x)):
        return x
    return as_columns(with_columns(x, named_inputs(model), "the model takes"))


def in_order_for(model: Any, reference: Any, x: Any) -> Any:
    """`in_order_of`, unless the model takes the columns by name anyway."""
    return x if is_frame(x) and takes_columns(model, x) else in_order_of(reference, x)
