"""A data frame as the arrays that a guarded model takes."""

from typing import Any

import numpy as np
from keras import tree

from kerascov._src.core.errors import InputError
from kerascov._src.measure.probe.columns import Columns
from kerascov._src.problem import data, frames


def by_name(model: Any, forms: Any, columns: Columns, x: Any) -> Any:
    """Other data stays as it is. A missing value stays in too, for the guards to reject its row alone."""
    if not data.is_frame(x):
        return x
    if not frames.takes_columns(model, x):
        return _values(in_guards_order(columns, x), tree.flatten(forms)[0])
    names = frames.named_inputs(model)
    x = frames.with_columns(x, names, "the model takes")
    forms = forms if isinstance(forms, dict) else dict(zip(names, forms, strict=True))
    return {name: _values(x[name], forms[name]) for name in names}


def in_guards_order(columns: Columns, frame: Any) -> Any:
    """A guard has stored the names of its model's columns, so a request may have them in any order."""
    return (
        frame if columns is None else frames.with_columns(frame.rename(columns=str), columns, "the reference data has")
    )


def _values(columns: Any, form: str) -> np.ndarray:
    dtype = form.split()[0]
    if dtype == "string":
        return columns.astype(object).fillna("").to_numpy(object)
    if columns.isna().to_numpy().any():
        # Whole numbers have no NaN, and no lookup holds the lowest of them.
        missing = np.nan if "float" in dtype else np.iinfo(dtype).min if "int" in dtype else False
        columns = columns.astype(object).where(columns.notna(), missing)
    try:
        return columns.to_numpy(dtype)
    except (TypeError, ValueError):  # whose message quotes the cell
        which = f"the column {columns.name!r}" if columns.ndim == 1 else "every column"
        raise InputError(f"The model takes numbers in {which}, but the data holds others.") from None
