"""A fuzzer's findings in files that people open: PNG files, or a CSV of records or texts."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kerascov.cli.inputs import Data, Preprocessor
from kerascov.core.errors import warn
from kerascov.core.storage import save_table
from kerascov.fuzzing import Findings


def save_images(cases: Findings, folder: Path, preprocessor: Preprocessor, found: Data) -> None:
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.absolute().parent) as scratch:
        index = cases.to_png(Path(scratch, "draft"))
        names = {"seed": preprocessor.described(found, cases.seed_index), **preprocessor.label_columns(cases.y)}
        listed = pd.read_csv(index)
        if cases.y.size != len(cases):  # a mask or a row of labels is no cell
            listed = listed.drop(columns=["y", "predicted"])
        save_table(index, listed.to_dict("list") | names)
        index.parent.replace(folder)


def save_records(cases: Findings, path: Path, preprocessor: Preprocessor, found: Data) -> None:
    """The inputs come first and under their own names, so that the file serves as data again."""
    columns: dict[str, Any]
    if isinstance(cases.x, pd.DataFrame | dict):
        columns = {name: _cells(np.ravel(values)) for name, values in cases.x.items()}
    else:
        columns = {"text": np.ravel(cases.x).tolist()}
    formulas = sum(
        isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        for cells in columns.values()
        for cell in cells
    )
    about = {
        **preprocessor.label_columns(cases.y),
        **preprocessor.label_columns(cases.predicted, "predicted"),
        "seed": preprocessor.described(found, cases.seed_index),
        "changes": cases.changes,
    }
    for name, cells in about.items():
        columns[f"{name} (kerascov)" if name in columns else name] = cells
    save_table(path, columns)
    if formulas:
        warn(
            f"{formulas:,} cells of {path} begin like a formula, and got a leading ' so that no spreadsheet runs them. "
            "Remove it before you give them to the model, or write an .npz file."
        )


def _cells(values: np.ndarray) -> list[Any]:
    """A float32 is written as the shortest decimal that gives it back."""
    return (values.astype(str).astype(float) if values.dtype == np.float32 else values).tolist()
