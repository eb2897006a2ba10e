"""A model and its guards, as one Keras model that makes one forward pass."""

import contextlib
import copy
import dataclasses
import functools
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kerascov import tasks
from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.adapted import required_token, tokens_counted
from kerascov._src.backend.calling import as_called, as_predict
from kerascov._src.backend.layers import readers_of, take_inputs_unconverted
from kerascov._src.core.errors import InputError
from kerascov._src.core.losses import predicted
from kerascov._src.measure.probe import Columns, Probe, View
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import declared_inputs, keras_model
from kerascov._src.problem.identity import declaration_of
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import Declaration, declare
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.wrappers import Classifier, Task, Wrapper
from kerascov._src.serve.layers.decoding import usual_space
from kerascov._src.serve.layers.guard import HIGHEST_SCORE, Guard, verdict, verdict_spec

_KINDS = {kind.__name__: kind for kind in (getattr(tasks, name) for name in tasks.__all__)}


def head_of(spec: Any) -> dict[str, Any]:
    """A classifier's has no "task". Of a user's own task only the output is kept, since the rest is code."""
    is_known = isinstance(spec, Classifier) or type(spec) in _KINDS.values()
    if not is_known or any(callable(value) for name, value in vars(spec).items() if name != "model"):
        return {"task": "Task", "output": spec.output}
    names = [field.name for field in dataclasses.fields(spec) if field.name not in ("model", "inputs")]
    settings = {name: getattr(spec, name) for name in names}
    settings = {name: value.item() if hasattr(value, "item") else value for name, value in settings.items()}
    return settings if isinstance(spec, Classifier) else {"task": type(spec).__name__, **settings}


def watched(model: Any, head: dict[str, Any]) -> Wrapper:
    """What the guards need: a classifier's classes, and of any other task only which output it is."""
    if "task" not in head:
        return Classifier(model, **head)
    return Task(model, loss=_not_kept, failure=_not_kept, output=head["output"])


def _not_kept(y_true: Any, y_pred: Any) -> Any:
    raise InputError("A guard does not keep its task's functions. Pass the task itself.")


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


def in_guards_order(columns: Columns, x: Any) -> Any:
    """A guard has stored the names of its model's columns, so a request may have them in any order."""
    if isinstance(x, tuple) and x:
        return in_guards_order(columns, x[0]), *x[1:]
    if columns is None or not data.is_frame(x):
        return x
    return frames.with_columns(x.rename(columns=str), columns, "the reference data has")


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


_FORMAT = 4


class ByClass(NamedTuple):
    """For each predicted class: the rows that set the limits, those rejected, and its own limit on the score."""

    rows: list[int]
    rejected: list[int]
    limits: list[float] | None


def is_by_class(guard: Guard) -> np.ndarray:
    """For each of a guard's checks, whether a class may have a limit of its own. What is valid input does not vary."""
    return ~np.isin(guard._reasons, ("not_finite", "input_range", "unknown_tokens", "empty_text"))


def describe(sample: Any) -> Any:
    """A batch's structure, with "dtype side side..." for each array, as JSON can hold it."""

    def form(array: np.ndarray) -> str:
        return " ".join(map(str, ["string" if array.dtype.hasobject else array.dtype.name, *array.shape[1:]]))

    return tree.map_structure(form, sample)


def blank(model: Any, forms: Any, rows: int = 2) -> Any:
    """Made-up inputs for the model, of the forms that `describe` gives."""
    rng, texts = np.random.default_rng(0), tree.flatten(forms)
    tokens = [required_token(tensor) for tensor in declared_inputs(model)] or [None] * len(texts)

    def made_up(form: str, token: Any) -> np.ndarray:
        dtype, *sides = form.split()
        shape = (rows, *map(int, sides))
        if dtype == "string":
            return np.full(shape, "a" if token is None else token, object)
        return rng.random(shape).astype(dtype) if token is None else np.full(shape, token, dtype)

    return tree.pack_sequence_as(forms, [made_up(form, token) for form, token in zip(texts, tokens, strict=True)])


def _plain(structure: Any) -> Any:
    """Without the wrappers that Keras puts round an attribute's lists and dicts."""
    if isinstance(structure, dict):
        return {name: _plain(part) for name, part in structure.items()}
    return [_plain(part) for part in structure] if isinstance(structure, list | tuple) else structure


class _Reader:
    """Knows the model's head and neurons. As a plain object, it stays out of Keras's tracking."""

    by_class: ByClass | None = None  # format version 1 has none

    def __init__(self, model: Any, head: dict[str, Any], forms: Any, paths: Any, columns: Columns) -> None:
        self.head, self.forms, self.paths, self.columns = _plain(head), _plain(forms), paths, _plain(columns)
        self.spec = watched(model, self.head)

    @functools.cached_property
    def problem(self) -> Problem:
        return Problem(self.spec, blank(self.spec.model, self.forms))

    @functools.cached_property
    def probe(self) -> Probe:
        return Probe(self.spec, blank(self.spec.model, self.forms), classes_for="A guard")

    @functools.cached_property
    def view(self) -> View:
        paths = self.paths
        if paths is None:
            taps = self.probe.taps.taps.values()
            hidden = [tap.path for tap in taps if "penultimate" in tap.presets]
            paths = hidden or [tap.path for tap in taps if "default" in tap.presets][-3:]
        elif isinstance(paths, list) and all(isinstance(position, int) for position in paths):
            paths = [list(self.probe.taps.taps)[position] for position in paths]
        return View(self.probe.taps.layout(paths))

    def limit_of_class(self, logits: Tensor) -> Tensor | None:
        """(inputs, 1), or None if all classes have the same limits."""
        if self.by_class is None or self.by_class.limits is None:
            return None
        if not self.problem.classes:
            return ops.full((1, 1), self.by_class.limits[0], "float32")
        finite = _finite(self.problem.objective.decision(logits))  # the argmax of NaN may be no class
        return ops.take(np.array(self.by_class.limits, "float32"), predicted(finite))[:, None]

    def examine(self) -> None:
        """Run the model now, which could not be done inside a trace."""
        _ = self.problem, self.view

    def __call__(self, x: Any) -> tuple[Any, Tensor, Tensor]:
        """(the model's outputs, its neurons, its logits)."""
        with backend.output_activations_recorded() as applied:
            outputs, reading = self.probe.watch(lambda: as_predict(self.spec.model, x), [self.view])
        return outputs, reading["values0"], self.problem.logits_in(x, outputs, applied)


class _AfterLoading(keras.Layer):
    """Keras has no hook for the end of loading, but it fills a model's layers in order, and this one is the last."""

    def __init__(self, reader: _Reader) -> None:
        super().__init__(name="after_loading")
        self._reader, self.built = reader, True

    def load_own_variables(self, store: Any) -> None:
        self._reader.examine()


@keras.saving.register_keras_serializable(package="kerascov")
class Guarded(keras.Model):
    """What `kc.serving.guard` returns. Its outputs are "prediction", "accepted", "reason" and "score".

    Attributes:
        model: The model itself, not a copy.
        false_alarms: A data frame of the clean rows that were rejected in calibration, by predicted class. A task
            has the one class 0.
    """

    def __init__(
        self,
        model: Any,
        guards: dict[str, Guard],
        *,
        forms: Any,
        head: dict[str, Any],
        paths: Any = None,
        by_class: dict[str, Any] | None = None,
        columns: Columns = None,
        version: int = _FORMAT,
        loading: bool = False,
        **kwargs: Any,
    ) -> None:
        if version > _FORMAT:
            raise InputError(f"This guard has format version {version}; upgrade kerascov to read it.")
        super().__init__(**{"name": "guarded", **kwargs, "dtype": "float32", "autocast": False})
        self.model = model
        self._guards = guards  # "input0" and so on by position, "activations", "confidence" and "vocabulary"
        self._reader = _Reader(model, head, forms, paths, columns)
        self._reader.by_class = by_class and ByClass(**_plain(by_class))  # type: ignore[assignment]
        if loading and any(hasattr(layer, "load_assets") for layer in backend.layers_of(model)):
            self._after_loading = _AfterLoading(self._reader)  # the model cannot run until its vocabularies are read
        else:
            self._reader.examine()
        if "threshold" in head and "score" not in head:  # for a wrapper around the guard's own "prediction"
            output = None if head["output"] is None else f"prediction/{head['output']}"
            declare(self, Declaration(head["threshold"], output))
        take_inputs_unconverted(self)
        self.built = True

    @property
    def false_alarms(self) -> Any:
        import pandas as pd

        if (counts := self._reader.by_class) is None:
            raise InputError("This guard was saved without its false alarms. Make it again with kc.serving.guard.")
        table = pd.DataFrame({"rows": counts.rows, "rejected": counts.rejected}).rename_axis("class")
        return table.assign(rate=table.rejected / table.rows)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self._by_name(x), *args, **kwargs)

    @as_called
    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Keras, except that a data frame is read by the names of its columns."""
        return super().predict(self._by_name(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self._by_name(x))

    def call(self, x: Any) -> dict[str, Any]:
        arrays, columns, reasons = self._arrays(x), [], []
        for position, (array, size) in enumerate(zip(arrays, vocabularies(self.model, len(arrays)), strict=True)):
            if size:  # an id out of range would fail the whole batch
                known = (array >= 0) & (array < size)
                arrays[position] = ops.where(known, array, ops.zeros_like(array))
                fine = ops.all(ops.reshape(known, (ops.shape(array)[0], -1)), axis=1, keepdims=True)
                columns.append(ops.where(fine, 0.0, HIGHEST_SCORE))
                reasons.append("input_range")
        vocabulary: Any = self._guards.get("vocabulary")
        with (
            contextlib.nullcontext() if vocabulary is None else tokens_counted(self.model, vocabulary.lookups) as tokens
        ):
            outputs, neurons, logits = self._reader(tree.pack_sequence_as(self._reader.forms, arrays))
        seen = {"activations": neurons, "confidence": logits} | {f"input{i}": a for i, a in enumerate(arrays)}
        limit = self._reader.limit_of_class(logits)
        for name, guard in self._guards.items():
            scores = guard._scores(vocabulary.statistics(tokens) if guard is vocabulary else seen[name])
            columns.append(scores if limit is None else scores / ops.where(is_by_class(guard), limit, 1.0))
            reasons += guard._reasons
        if "confidence" not in self._guards:  # which would have seen an output that is not finite
            columns.append(ops.sum(ops.reshape(logits * 0, (ops.shape(logits)[0], -1)), axis=1, keepdims=True))
            reasons.append("not_finite")
        for column in () if vocabulary is None else vocabulary.replaced(tokens):
            columns.append(column)
            reasons.append("unknown_tokens")
        return {"prediction": tree.map_structure(_finite, outputs), **verdict(ops.concatenate(columns, 1), reasons)}

    def compute_output_spec(self, x: Any) -> dict[str, Any]:
        outputs = tree.map_structure(
            lambda output: keras.KerasTensor(output.shape, served_type(output.dtype)), self.model.compute_output_spec(x)
        )
        return {"prediction": outputs, **verdict_spec(tree.flatten(x)[0].shape[0])}

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "version": _FORMAT,
            "model": keras.saving.serialize_keras_object(self.model),
            "guards": {name: keras.saving.serialize_keras_object(guard) for name, guard in self._guards.items()},
            "forms": self._reader.forms,
            "by_class": self._reader.by_class and self._reader.by_class._asdict(),
            "head": self._reader.head,
            "columns": self._reader.columns,
            # By position, since the unnamed layers of a subclassed model get new names when it is loaded.
            "paths": list(self._reader.view.layout.positions),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Guarded":
        try:
            keras.saving.deserialize_keras_object(copy.deepcopy(config["model"].get("compile_config")))
        except (TypeError, ValueError):  # serving needs no loss, so one that is not at hand must not stop it
            config = {**config, "model": {**config["model"], "compile_config": None}}
        arguments = keras.saving.deserialize_keras_object(config)
        if not arguments["model"].built:  # Keras would build it only later
            arguments["model"].build_from_config(keras.saving.deserialize_keras_object(config["model"]["build_config"]))
        return cls(**arguments, loading=True)

    def _by_name(self, x: Any) -> Any:
        return by_name(self.model, self._reader.forms, self._reader.columns, x)

    def _arrays(self, x: Any) -> list[Tensor]:
        """The inputs as tensors of the types and ranks that the guards were fitted on."""
        forms, given = tree.flatten(self._reader.forms), tree.flatten(x)
        if isinstance(x, dict) and not isinstance(self._reader.forms, dict):
            given = [x[tensor.name] for tensor in declared_inputs(self.model) if tensor.name in x] or given
        if len(given) != len(forms):
            raise InputError(f"The guarded model takes {len(forms)} input(s), but got {len(given)}.")
        arrays = []
        for array, form in zip(given, forms, strict=True):
            dtype, *sides = form.split()
            array = ops.convert_to_tensor(array, "string") if dtype == "string" else ops.cast(array, dtype)
            if len(array.shape) == len(sides) and sides[-1] == "1":
                array = ops.expand_dims(array, -1)
            elif len(array.shape) == len(sides) + 2 and array.shape[-1] == 1:
                array = ops.squeeze(array, -1)
            arrays.append(array)
        return arrays


def task_of(guarded: Guarded) -> Wrapper | None:
    """The wrapper that was guarded, such as a `Classifier`. None for a user's own task, which is not kept."""
    return wrapper_from(guarded._reader.head, guarded.model)


def wrapper_from(head: dict[str, Any], model: Any) -> Wrapper | None:
    """The inverse of `head_of`."""
    settings = dict(head)
    task = settings.pop("task", None)
    return None if task == "Task" else (Classifier if task is None else _KINDS[task])(model, **settings)


def declaration_in(spec: Any) -> Declaration:
    """A guarded model knows its threshold, and the model inside it has the recipe."""
    if isinstance(guarded := keras_model(spec), Guarded):
        inner, own = declaration_of(task_of(guarded) or guarded.model), declaration_of(spec)
        stated = own if own.threshold not in (None, inner.threshold) else inner
        return dataclasses.replace(stated, recipe=own.recipe or inner.recipe)
    return declaration_of(spec)


def decider_of(spec: Any) -> Wrapper | None:
    """What turns the model's outputs into decisions, if it has a threshold of its own."""
    model, stated = keras_model(spec), declaration_in(spec)
    if isinstance(model, Guarded):
        spec, model = task_of(model), model.model
    if isinstance(spec, Wrapper) and declaration_of(spec).threshold == stated.threshold:
        return spec if getattr(spec, "threshold", None) is not None else None
    output = stated.output.removeprefix("prediction/") if isinstance(stated.output, str) else stated.output
    if stated.threshold is None:
        return None if stated.alarm is None else tasks.Anomaly(model, stated.alarm, output=output)
    if isinstance(stated.threshold, list):
        return tasks.MultiLabel(model, stated.threshold, output=output)
    return Classifier(model, output=output, threshold=stated.threshold)


def classifies(guarded: Guarded) -> bool:
    return "task" not in guarded._reader.head


def columns_in(guarded: Guarded) -> Columns:
    return guarded._reader.columns


def example_of(guarded: Guarded) -> Any:
    """Made-up inputs of the forms that the guards were fitted on."""
    return blank(guarded.model, guarded._reader.forms)


def space_of(guarded: Guarded) -> InputSpace | None:
    """The first input's: as stated, or else the usual one for pictures with the range that its guard saw."""
    guard: Any = guarded._guards.get("input0")
    if guard is None:
        return None
    low, high = guard._range.numpy()[:2]
    return guard.space or (usual_space(low.min(), high.max()) if guard.data_format == "channels_last" else None)


def served_type(dtype: Any) -> str:
    """TF Serving cannot send or take half precision."""
    name = keras.backend.standardize_dtype(dtype)
    return "float32" if name.endswith("float16") else name


def _finite(output: Tensor) -> Tensor:
    """One NaN would make a strict JSON parser drop the whole reply."""
    if "float" not in served_type(output.dtype):
        return output
    output = ops.cast(output, served_type(output.dtype))
    return ops.where(ops.isfinite(output), output, ops.zeros((), output.dtype))


def vocabularies(model: Any, count: int) -> list[int]:
    """For each input that goes straight into an Embedding, its number of ids; else 0."""
    sizes = []
    for tensor in declared_inputs(model):
        sizes.append(min((r.input_dim for r in readers_of(tensor) if isinstance(r, keras.layers.Embedding)), default=0))
    return sizes or [0] * count
