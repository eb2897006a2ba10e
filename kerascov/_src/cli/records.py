"""What a model takes of a CSV file: columns by name, or one text."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import pandas as pd

from kerascov._src import backend
from kerascov._src.core.errors import InputError, warn
from kerascov._src.problem.checks import declared_inputs, declared_structure

_LOOKUPS = keras.layers.StringLookup, keras.layers.IntegerLookup
_OF_CATEGORIES = (*_LOOKUPS, keras.layers.Hashing, keras.layers.CategoryEncoding, keras.layers.Embedding)


@dataclass(frozen=True)
class Records:
    """All are empty for a model that takes one array of numbers."""

    fields: dict[str, bool] = field(default_factory=dict)  # the columns, each with whether it holds strings
    readers: dict[str, Any] = field(default_factory=dict)  # the layer that looks a column up or splits it into words
    text: bool = False  # whether the model takes one string, without a name

    def __bool__(self) -> bool:
        return self.text or bool(self.fields)

    @property
    def prose(self) -> list[str]:
        return [name for name, layer in self.readers.items() if isinstance(layer, keras.layers.TextVectorization)]

    @property
    def categories(self) -> list[str]:
        """Strings that are no prose, and numbers that are only looked up."""
        found = [name for name, is_text in self.fields.items() if is_text or name in self.readers]
        return [name for name in found if name not in self.prose]

    @property
    def threat(self) -> str | None:
        """The one that suits the model, if that is no norm."""
        return None if not self else "text" if self.prose == list(self.fields) else "table"

    def check(self, frame: pd.DataFrame, source: object, changing: Collection[str] | None = None) -> None:
        """A lookup answers a misspelt category without a word, so that would pass for clean data.

        With `changing`, the frame gives those columns their choices, and other records would take the value too.
        """
        for name, layer in self.readers.items():
            if not isinstance(layer, _LOOKUPS) or (changing is not None and name not in changing):
                continue
            known = np.array(layer.get_vocabulary(include_special_tokens=False)).tolist()
            if len(unknown := np.flatnonzero(~frame[name].isin([*known, layer.mask_token]))):
                message = f"Input {unknown[0]} of {source} has a value of {name!r} that the model's vocabulary lacks."
                if not layer.num_oov_indices:
                    raise InputError(f"{message} Correct or remove such rows.")
                if changing is not None:
                    raise InputError(
                        f"{message} Correct such rows, or if they are valid, give the file as --reference."
                    )
                warn(f"{message} The model takes {len(unknown):,} of {len(frame):,} rows there as unknown.")


def records_of(model: Any) -> Records:
    inputs = declared_inputs(model)
    structure = declared_structure(model) if inputs else None
    named = structure if isinstance(structure, dict) else {tensor.name: tensor for tensor in inputs}
    if len(inputs) == 1 and (inputs[0].dtype != "string" or not isinstance(structure, dict)):
        return Records(text=inputs[0].dtype == "string")
    if wide := [name for name, one in named.items() if tuple(getattr(one, "shape", (0, 0))[1:]) not in ((), (1,))]:
        raise InputError(
            f"The model has the inputs {list(named)}, and files give one array, or a CSV one value for each input. "
            f"{wide[0]!r} takes more. Use the model from Python."
        )
    return Records({name: tensor.dtype == "string" for name, tensor in named.items()}, _readers(model, named))


def _readers(model: Any, named: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    loose, kinds = [], (*_OF_CATEGORIES, keras.layers.TextVectorization)
    columns = {name: name for name in named} | {tensor.name: name for name, tensor in named.items()}
    for layer in backend.layers_of(model) if named else ():
        if isinstance(layer, keras.utils.FeatureSpace):
            found |= {name: feature.preprocessor for name, feature in layer.features.items() if name in named}
        elif isinstance(layer, kinds):
            try:
                found[columns[layer.input.name]] = layer
            except (AttributeError, KeyError, ValueError):  # it does not read an input directly
                loose.append(layer)
    unread = [name for name, tensor in named.items() if tensor.dtype == "string" and name not in found]
    splitting = [layer for layer in loose if isinstance(layer, keras.layers.TextVectorization)]
    if splitting and len(unread) == 1:  # as when the layer is inside a nested model
        found[unread[0]] = splitting[0]
    return {name: found[name] for name in named if isinstance(found.get(name), kinds)}


def frame_of(matrix: np.ndarray, names: list[str] | None) -> pd.DataFrame:
    """For a `Table` on a model of one matrix. Whole numbers become integers, so that findings show them as such."""
    if matrix.ndim != 2:
        raise InputError(f"--threat table needs rows of numbers, but each input has shape {matrix.shape[1:]}.")
    frame = pd.DataFrame(matrix, columns=names or [f"column {at + 1}" for at in range(matrix.shape[1])])
    whole = ((matrix == np.rint(matrix)) & (np.abs(matrix) < 2**31)).all(axis=0)
    return frame.astype(dict.fromkeys(frame.columns[whole], np.int64))
