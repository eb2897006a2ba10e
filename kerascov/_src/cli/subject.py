"""The model that a command is given: what it takes, how it is judged, and what it carries."""

import contextlib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from kerascov import tasks
from kerascov._src import backend
from kerascov._src.cli.options import DataOptions, TaskOptions, numbers
from kerascov._src.core.errors import InputError, warn
from kerascov._src.io.models import load_model
from kerascov._src.io.text import text_of
from kerascov._src.problem import front
from kerascov._src.problem.checks import declared_inputs, declared_structure
from kerascov._src.problem.recipe import Declaration, Recipe, declared
from kerascov._src.problem.wrappers import Classifier
from kerascov._src.serve.layers.guarded import Guarded, declaration_in, task_of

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


@dataclass(frozen=True)
class Subject:
    """For a command that has no model, only the flags and perhaps a shape.

    Attributes:
        loaded: What the file holds, which may be a guarded model.
        judged: The model, in the wrapper of its task.
        shape: That of one input.
        carried: The recipe that the model's own file holds.
        expected: The recipe of an earlier audit or of an export, which may have been for another model.
    """

    options: DataOptions
    shape: tuple[int | None, ...] | None = None
    loaded: Any = None
    judged: Any = None
    records: Records = field(default_factory=Records)
    carried: Recipe | None = None
    expected: Recipe | None = None
    takes_signals: bool = False  # whether its inputs are series or sound, however much they look like images

    @property
    def model(self) -> Any:
        return self.judged and self.judged.model

    @property
    def channels_first(self) -> bool:
        shape = self.shape or ()
        return len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3, 4)

    def class_names(self, recipe: Recipe | None) -> list[str] | None:
        """A file may number its lines from 0, as Teachable Machine's labels.txt does."""
        names = listed(self.options.classes)
        if names is None:
            usual = ["normal", "anomalous"] if isinstance(self.judged, tasks.Anomaly) else None
            return list(recipe.classes) if recipe and recipe.classes else usual
        numbered = [re.fullmatch(rf"{number}[\s:,]+(\S.*)", name) for number, name in enumerate(names)]
        return [match[1] for match in numbered if match] if all(numbered) else names

    def is_colour(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 3 and shape[0 if self.channels_first else 2] == 3

    @property
    def vocabulary(self) -> list[str]:
        """The words, categories and names of columns that the model knows."""
        known = list(self.records.fields)
        for layer in {*backend.layers_of(self.model), *self.records.readers.values()} if self.records else ():
            if isinstance(layer, keras.layers.StringLookup | keras.layers.TextVectorization):
                with contextlib.suppress(UnicodeError):  # it was adapted to bytes that are no UTF-8
                    known += map(str, layer.get_vocabulary(include_special_tokens=False))
        return known

    @property
    def whole_numbers(self) -> bool:
        return self.judged is not None and any("int" in str(one.dtype) for one in declared_inputs(self.model))

    @property
    def output_sides(self) -> tuple[int, ...]:
        """Of one input's output. Empty unless the model declares one head, of a fixed shape."""
        try:
            (head,) = self.model.outputs
        except (AttributeError, TypeError, ValueError):
            return ()
        return () if None in head.shape[1:] else tuple(head.shape[1:])

    @property
    def targets(self) -> int | None:
        """How many numbers a label has: None for a class, and 0 if the model does not declare it."""
        if self.judged is None or isinstance(self.judged, Classifier | tasks.Anomaly):
            return None
        return math.prod(self.output_sides) if self.output_sides else 0


def listed(text: str | None) -> list[str] | None:
    """Names with commas, or those on the lines of a file."""
    if text is None:
        return None
    is_file = "," not in text and Path(text).is_file()
    names = [name.strip() for name in (text_of(Path(text)).splitlines() if is_file else text.split(","))]
    return [name for name in names if name]


def open_model(
    path: Path, reading: DataOptions, judging: TaskOptions | None = None, earlier: Declaration | None = None
) -> Subject:
    """`earlier` is what a saved audit or an export has declared."""
    loaded, earlier = load_model(path), earlier or Declaration()
    model, own = loaded.model if isinstance(loaded, Guarded) else loaded, declared(loaded)
    threshold = own.threshold_for(reading.output)
    if isinstance(loaded, Guarded):
        threshold = getattr(task_of(loaded), "threshold", None)
    threshold, alarm = threshold or earlier.threshold, declaration_in(loaded).alarm
    if judging and judging.name() == "anomaly":
        threshold = earlier.alarm if alarm is None else alarm
    judged = _judged(model, reading, judging or TaskOptions(), threshold)
    return Subject(reading, front.input_shape(model), loaded, judged, _records_of(model), own.recipe, earlier.recipe)


def _judged(model: Any, reading: DataOptions, judging: TaskOptions, carried: Any) -> Any:
    """`carried` is the threshold that comes with the model."""
    name = judging.name()
    head: dict[str, Any] = {"output": reading.output, "from_logits": reading.from_logits}
    given = None if reading.threshold is None else numbers("--threshold", str(reading.threshold))
    if name == "classification":
        if given and len(given) > 1:
            raise InputError("A classifier has one --threshold. For one for each label, add --task multi-label.")
        if given is None and isinstance(carried, float):
            given = [carried]
        return Classifier(model, threshold=given[0] if given else None, **head)
    if name == "multi-label":
        return tasks.MultiLabel(model, _one_or_all(given or np.ravel(carried or 0.5).tolist()), **head)
    if name == "anomaly":
        if len(given := given or ([] if carried is None else [carried])) != 1:
            raise InputError("--task anomaly needs one --threshold: the highest score that is still normal.")
        return tasks.Anomaly(model, given[0], output=reading.output)
    if given:
        raise InputError(f"--threshold is for a binary classifier, anomaly or multi-label, but this is a {name}.")
    if name == "segmentation":
        least = 0.5 if judging.min_iou is None else judging.min_iou
        return tasks.Segmentation(model, least, ignore_class=judging.ignore_class, **head)
    if judging.tolerance is None:
        raise InputError("--task regression needs --tolerance: the largest error that passes, in the output's units.")
    if reading.from_logits is not None:
        raise InputError("A regression has neither logits nor probabilities. Leave out --from-logits.")
    return tasks.Regression(model, _one_or_all(numbers("--tolerance", judging.tolerance)), output=reading.output)


def _one_or_all(values: list[float]) -> Any:
    return values[0] if len(values) == 1 else values


def _records_of(model: Any) -> Records:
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
