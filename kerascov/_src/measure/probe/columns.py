"""The order of a reference frame's columns, remembered so that later frames are read by name."""

from typing import Any

from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import keras_model

#: As text, which files can hold. None where there is no order to keep.
Columns = list[str] | None


def columns_of(model: Any, reference: Any) -> Columns:
    """None for anything but a frame, and where the model picks columns by their names."""
    if not data.is_frame(frame := data.unpack(reference)[0]):
        return None
    return None if frames.takes_columns(keras_model(model), frame) else list(map(str, frame.columns))


def in_order(columns: Columns, x: Any) -> Any:
    """A frame, alone or with its labels, with these columns alone. Other data stays as it is."""
    if isinstance(x, tuple) and x:
        return in_order(columns, x[0]), *x[1:]
    if columns is None or not data.is_frame(x) or list(map(str, x.columns)) == columns:
        return x
    return frames.in_order(x.rename(columns=str), columns, "the reference data has")
