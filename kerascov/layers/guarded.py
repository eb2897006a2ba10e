"""A classifier and its guards, as one Keras model that makes one forward pass."""

import copy
import functools
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov import backend
from kerascov.backend import Tensor
from kerascov.backend.layers import readers_of, take_inputs_unconverted
from kerascov.backend.predicting import as_predict
from kerascov.core.errors import InputError
from kerascov.layers.decoding import usual_space
from kerascov.layers.guard import HIGHEST_SCORE, Guard, verdict, verdict_spec
from kerascov.models.bound import BoundModel
from kerascov.models.checks import declared_inputs
from kerascov.models.wrappers import Classifier
from kerascov.probe.reader import Probe, View
from kerascov.threats.space import InputSpace

_FORMAT = 1


def describe(sample: Any) -> Any:
    """A batch's structure, with "dtype side side..." for each array, as JSON can hold it."""

    def form(array: np.ndarray) -> str:
        return " ".join(map(str, ["string" if array.dtype.hasobject else array.dtype.name, *array.shape[1:]]))

    return tree.map_structure(form, sample)


def blank(forms: Any, rows: int = 2) -> Any:
    """Made-up inputs of the forms that `describe` gives."""
    rng = np.random.default_rng(0)

    def made_up(form: str) -> np.ndarray:
        dtype, *sides = form.split()
        shape = (rows, *map(int, sides))
        return np.full(shape, "a", object) if dtype == "string" else rng.random(shape).astype(dtype)

    return tree.map_structure(made_up, forms)


def _plain(structure: Any) -> Any:
    """Without the wrappers that Keras puts round an attribute's lists and dicts."""
    if isinstance(structure, dict):
        return {name: _plain(part) for name, part in structure.items()}
    return [_plain(part) for part in structure] if isinstance(structure, list | tuple) else structure


class _Reader:
    """Knows the model's head and neurons. As a plain object, it stays out of Keras's tracking."""

    def __init__(self, spec: Classifier, forms: Any, paths: Any) -> None:
        self.spec, self.forms, self.paths = spec, _plain(forms), paths

    @functools.cached_property
    def bound(self) -> BoundModel:
        return BoundModel(self.spec, blank(self.forms), perturbed=False, classes_for="A guard")

    @functools.cached_property
    def probe(self) -> Probe:
        return Probe(self.spec, blank(self.forms), classes_for="A guard")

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

    def examine(self) -> None:
        """Run the model now, which could not be done inside a trace."""
        _ = self.bound, self.view

    def __call__(self, x: Any) -> tuple[Any, Tensor, Tensor]:
        """(the model's outputs, its neurons, its logits)."""
        with backend.output_activations_recorded() as applied:
            outputs, reading = self.probe.watch(lambda: as_predict(self.spec.model, x), [self.view])
        return outputs, reading["values0"], self.bound.logits_in(outputs, applied)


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
        model: The classifier itself, not a copy.
    """

    def __init__(
        self,
        model: Any,
        guards: dict[str, Guard],
        *,
        forms: Any,
        head: dict[str, Any],
        paths: Any = None,
        version: int = _FORMAT,
        loading: bool = False,
        **kwargs: Any,
    ) -> None:
        if version > _FORMAT:
            raise InputError(f"This guard has format version {version}; upgrade kerascov to read it.")
        super().__init__(**{"name": "guarded", **kwargs, "dtype": "float32", "autocast": False})
        self.model = model
        self._guards = guards  # "input0" and so on by position, "activations" and "confidence"
        self._reader = _Reader(Classifier(model, **head), forms, paths)
        if loading and any(hasattr(layer, "load_assets") for layer in backend.layers_of(model)):
            self._after_loading = _AfterLoading(self._reader)  # the model cannot run until its vocabularies are read
        else:
            self._reader.examine()
        take_inputs_unconverted(self)
        self.built = True

    def call(self, x: Any) -> dict[str, Any]:
        arrays, columns, reasons = self._arrays(x), [], []
        for position, (array, size) in enumerate(zip(arrays, vocabularies(self.model, len(arrays)), strict=True)):
            if size:  # an id out of range would fail the whole batch
                known = (array >= 0) & (array < size)
                arrays[position] = ops.where(known, array, ops.zeros_like(array))
                fine = ops.all(ops.reshape(known, (ops.shape(array)[0], -1)), axis=1, keepdims=True)
                columns.append(ops.where(fine, 0.0, HIGHEST_SCORE))
                reasons.append("input_range")
        outputs, neurons, logits = self._reader(tree.pack_sequence_as(self._reader.forms, arrays))
        seen = {"activations": neurons, "confidence": logits} | {f"input{i}": a for i, a in enumerate(arrays)}
        for name, guard in self._guards.items():
            columns.append(guard._scores(seen[name]))
            reasons += guard._reasons
        return {"prediction": tree.map_structure(_finite, outputs), **verdict(ops.concatenate(columns, 1), reasons)}

    def compute_output_spec(self, x: Any) -> dict[str, Any]:
        outputs = tree.map_structure(
            lambda output: keras.KerasTensor(output.shape, served_type(output.dtype)), self.model.compute_output_spec(x)
        )
        return {"prediction": outputs, **verdict_spec(tree.flatten(x)[0].shape[0])}

    def get_config(self) -> dict[str, Any]:
        spec = self._reader.spec
        return {
            "name": self.name,
            "version": _FORMAT,
            "model": keras.saving.serialize_keras_object(self.model),
            "guards": {name: keras.saving.serialize_keras_object(guard) for name, guard in self._guards.items()},
            "forms": self._reader.forms,
            "head": {"output": spec.output, "threshold": spec.threshold, "from_logits": spec.from_logits},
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


def classifier_of(guarded: Guarded) -> Classifier:
    return guarded._reader.spec


def example_of(guarded: Guarded) -> Any:
    """Made-up inputs of the forms that the guards were fitted on."""
    return blank(guarded._reader.forms)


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
