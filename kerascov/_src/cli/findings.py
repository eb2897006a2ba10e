"""A fuzzer's findings in files that people open: PNG files, or a CSV of records or texts."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kerascov._src.cli.inputs import Data, Preprocessor
from kerascov._src.core.storage import publish, save_table, unmarked
from kerascov._src.search.fuzzing.findings import Findings


def save_images(cases: Findings, folder: Path, preprocessor: Preprocessor, found: Data) -> Path:
    """Returns the folder that holds them, which is another if this one was filled meanwhile."""
    place = folder.resolve()
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=place.parent) as scratch:
        index = cases.to_png(Path(scratch, "draft"))
        names = {"seed": preprocessor.described(found, cases.seed_index), **preprocessor.label_columns(cases.y)}
        listed = pd.read_csv(index, converters={"changes": unmarked})
        if cases.y.size != len(cases):  # a mask or a row of labels is no cell
            listed = listed.drop(columns=["y", "predicted"])
        save_table(index, listed.to_dict("list") | names)
        published = publish(index.parent, place)
    return folder if published == place else published


def save_records(cases: Findings, path: Path, preprocessor: Preprocessor, found: Data) -> None:
    """The inputs come first and under their own names, so that the file serves as data again."""
    columns: dict[str, Any]
    if isinstance(cases.x, pd.DataFrame | dict):
        columns = {name: _cells(np.ravel(values)) for name, values in cases.x.items()}
    else:
        columns = {"text": np.ravel(cases.x).tolist()}
    about = {
        **preprocessor.label_columns(cases.y),
        **preprocessor.label_columns(cases.predicted, "predicted"),
        "seed": preprocessor.described(found, cases.seed_index),
        "changes": cases.changes,
    }
    for name, cells in about.items():
        columns[f"{name} (kerascov)" if name in columns else name] = cells
    save_table(path, columns)


def _cells(values: np.ndarray) -> list[Any]:
    """A float32 is written as the shortest decimal that gives it back."""
    return (values.astype(str).astype(float) if values.dtype == np.float32 else values).tolist()
