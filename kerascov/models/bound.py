"""The model under test, bound to its head, its perturbed inputs and its way of failing."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov import backend
from kerascov.backend import Tensor, predicting
from kerascov.backend.calling import Pass, noise_from
from kerascov.backend.recording import recording
from kerascov.core import losses
from kerascov.core.errors import InputError, NotFinite, warn
from kerascov.models import data, fidelity, logits, padding
from kerascov.models.checks import (
    as_tensors,
    check_stateless,
    computes_in_16_bits,
    declared_inputs,
    explained,
    input_names,
    keras_model,
    position,
)
from kerascov.models.logits import OutputActivations
from kerascov.models.padding import Padding
from kerascov.models.wrappers import Classifier, Task

_SAMPLE = 8
_FLOAT16_LOSS_SCALE = 64.0
_LOOKUPS = keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.CategoryEncoding, keras.layers.Hashing
#: The passes that decide whether a random model fails on an input.
FRESH_PASSES = 32


class BoundModel:
    """What attacks, fuzzers and scores see of a model, a `Classifier` or a `Task`.

    `split` divides a batch into the float32 `values` that may be perturbed and the `other_inputs`, a list of
    the other inputs. `outputs(values, other_inputs)` is then the function to trace and differentiate.

    Args:
        sample: A checked batch, such as `core.data` yields.
        perturbed: If false, nothing will be perturbed, so any inputs do and need no naming.
        classes_for: The name of a method that needs classes; a `Task` is then refused.
        in_fit: See the model as `fit` runs it, without a custom `predict_step`.
    """

    def __init__(
        self, model: Any, sample: Any, *, perturbed: bool = True, classes_for: str = "", in_fit: bool = False
    ) -> None:
        self.spec = model if isinstance(model, Classifier | Task) else Classifier(model)
        self.model = keras_model(model)
        self.task = self.spec if isinstance(self.spec, Task) else None
        given, sample = sample, data.take(sample, slice(_SAMPLE))
        arrays = tree.flatten(sample)
        self._sample, self._classes_for = sample, classes_for
        self._in_fit = in_fit and predicting.overridden(self.model, "predict_step")
        self._template = tree.map_structure(lambda _: 0, sample)
        self._shapes, self._types = [array.shape[1:] for array in arrays], [array.dtype for array in arrays]
        self._chosen = self._choose_inputs(sample) if perturbed else [0]
        chosen = [self._shapes[i] for i in self._chosen]
        #: Of one input's `values`.
        self.shape: tuple[int, ...] = chosen[0] if len(chosen) == 1 else (sum(map(math.prod, chosen)),)
        #: The integer type of the perturbed input, whose values are then whole numbers; else None.
        self.integer_type = self._integer_type() if perturbed else None
        settings = tuple((name, value) for name, value in vars(self.spec).items() if name not in ("model", "inputs"))
        form = tuple(self._chosen), repr(self._template), self.integer_type, self._in_fit, *self._shapes
        #: Identifies the traced function, for `backend.compile`.
        self.key: tuple[Any, ...] = (settings, *form)

        self._known = known = backend.memo(self.model, ("bound", self.key))
        if not known:
            check_stateless(self.model)
            known.update(self._inspect(sample))
        self._head, self.heads = known["head"], known["heads"]
        self._head_name = self.heads[self._head]
        self.logit_source: logits.LogitSource = known["recovery"]
        self.output_shape: tuple[Any, ...] = known["shape"]
        self.loss_scale: float = known["loss_scale"]
        if self.task and classes_for:
            raise InputError(
                f"{classes_for} needs classes, but this is a Task with output shape {self.output_shape}. A Task works "
                "with kc.evaluate, kc.robustness_curve, FGSM, BIM, PGD, APGD, the searches and coverage."
            )
        #: The number of classes; 0 for a `Task`.
        self.classes = 0 if self.task else max(2, math.prod(self.output_shape[1:]))
        self._offset = self._decision_offset()
        #: Doubts about the logits, and about whether this is what `predict` computes, for results to carry.
        self.warnings: list[str] = []
        for message in (self.logit_source.warning, *known["behaviour"].doubts):
            self.doubt(message)
        self._takes_floats = False
        #: How the padding of each perturbed input that has some is told, by the input's position.
        self.padding: dict[int, Padding] = {}
        if perturbed:
            self._check_continuous(sample)
            self.padding = self._find_padding(given)

    def is_same_function(self, other: "BoundModel") -> bool:
        """Whether a trace of one serves for the other, which it does not once the model has been edited."""
        return self._known is other._known and self.padding == other.padding

    def split(self, x: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        arrays = tree.flatten(x)
        if isinstance(arrays[0], np.ndarray) and [array.shape[1:] for array in arrays] != self._shapes:
            raise InputError("The batches differ in shape. Pad or resize the inputs to one shape.")
        values = self._joined([arrays[i] for i in self._chosen])
        if self.integer_type:
            values = values.astype(np.float32) if isinstance(values, np.ndarray) else ops.cast(values, "float32")
        return values, [array for i, array in enumerate(arrays) if i not in self._chosen]

    def _joined(self, chosen: list[Any]) -> Any:
        maths = np if isinstance(chosen[0], np.ndarray) else ops
        if len(chosen) == 1:
            return chosen[0]
        return maths.hstack([maths.reshape(a, (-1, math.prod(a.shape[1:]))) for a in chosen])

    def join(self, values: Any, other_inputs: list[Any]) -> Any:
        """The inverse of `split`, for arrays or tensors."""
        parts, start = {self._chosen[0]: values}, 0
        if len(self._chosen) > 1:
            reshape = np.reshape if isinstance(values, np.ndarray) else ops.reshape
            for i in self._chosen:
                stop = start + math.prod(self._shapes[i])
                parts[i], start = reshape(values[:, start:stop], (-1, *self._shapes[i])), stop
        if self.integer_type and isinstance(values, np.ndarray):
            parts = {i: np.rint(part).astype(self._types[i]) for i, part in parts.items()}
        others = iter(other_inputs)
        arrays = [parts[i] if i in parts else next(others) for i in range(len(self._shapes))]
        return tree.pack_sequence_as(self._template, arrays)

    def logits(self, values: Tensor, other_inputs: list[Tensor]) -> Tensor:
        """The model's own logits, (inputs, classes): their softmax is its probabilities."""
        return self.forward(self.join(values, other_inputs))[1]

    def forward(self, x: Any, training: bool = False) -> tuple[Any, Tensor]:
        """(all of the model's outputs, the head's logits) from one pass."""
        with backend.output_activations_recorded() as applied:
            outputs = self._outputs(x, training)
        return outputs, self.logits_in(outputs, applied)

    def _outputs(self, x: Any, training: bool = False, scope: Pass | None = None, floats: bool = False) -> Any:
        floats = floats or self._takes_floats
        if self.integer_type and not floats:
            arrays = tree.flatten(x)
            for i in self._chosen:
                arrays[i] = ops.cast(ops.round(ops.cast(arrays[i], "float32")), self.integer_type)
            x = tree.pack_sequence_as(x, arrays)
        with predicting.floats_accepted(self.model) if floats else contextlib.nullcontext():
            if training:
                return predicting.as_fit(self.model, x, training=True)
            return backend.call(self.model, x, in_fit=self._in_fit, scope=scope)

    def logits_in(self, outputs: Any, applied: OutputActivations) -> Tensor:
        """The head's logits, from a pass made under `backend.output_activations_recorded`."""
        head = tree.flatten(outputs)[self._head]
        return ops.cast(head, "float32") if self.task else self.logit_source.logits(head, applied)

    def decision(self, logits: Any) -> Any:
        """Logits shifted so that their argmax is the prediction under the classifier's threshold."""
        return logits if self._offset is None else logits - self._offset

    def outputs(self, values: Tensor, other_inputs: list[Tensor]) -> Tensor:
        """Decision logits, or a task's output."""
        return self.decision(self.logits(values, other_inputs))

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """What an untargeted attack raises."""
        if self.task is None:
            return losses.soft_margin(outputs, y)
        return ops.cast(_one_per_input("loss", self.task.loss(y, outputs)), "float32")

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.task is None:
            return losses.predicted(outputs) != y
        return ops.cast(_one_per_input("failure", self.task.failure(y, outputs)), "bool")

    def predict_logits(self, x: Any, batch_size: int | None = None, first: int = 0) -> np.ndarray:
        """`logits` for arrays, in batches. `first` is the index of row 0, for errors."""
        found = self.unchecked_logits(x, batch_size, first)
        if not np.isfinite(found).all():
            raise NotFinite(
                f"The model's output {self._head_name!r} is NaN or infinite for input "
                f"{first + np.argwhere(~np.isfinite(found))[0, 0]}. Check its weights and the data's scale."
            )
        return found

    def unchecked_logits(self, x: Any, batch_size: int | None = None, first: int = 0) -> np.ndarray:
        """`predict_logits`, which may be NaN. Each batch is held against the model's real output."""
        own_predict = predicting.has_own_predict(self.model) and not self._known["behaviour"].may_be_random
        guessed = self.logit_source.source == "logarithm" and getattr(self.spec, "from_logits", True) is None

        def step(rows: Any, _: Any) -> dict[str, Any]:
            with backend.output_activations_recorded() as applied:
                heads = tree.flatten(self._outputs(self.join(*rows)))
            seen = {"logits": self.logits_in(heads, applied)}
            if not self.task and (unchanged := self.logit_source.checked(heads[self._head], applied)[1]) is not True:
                seen["unchanged"] = unchanged
            return seen | ({"heads": heads} if own_predict or guessed else {})

        run = backend.compile(step, self.model, key=("logits", self.key))
        rows, size = self.split(x), data.check_batch_size(batch_size, x)
        seen = data.concatenate([run(data.take(rows, slice(i, i + size))) for i in range(0, data.count(x), size)])
        if not np.all(seen.get("unchanged", True) | ~np.isfinite(seen["logits"].reshape(len(rows[0]), -1)).all(1)):
            self.doubt(logits.UNRECOVERED)
        if guessed:
            logits.check_probabilities(seen["heads"][self._head], first)
        if own_predict:
            self.doubt(fidelity.compare_with_predict(self.model, x, fidelity.as_arrays(seen["heads"])))
        return seen["logits"]

    def doubt(self, message: str) -> None:
        if message and message not in self.warnings:
            self.warnings.append(message)
            warn(message)

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether the head's output changes between passes, as with dropout that stays on in inference."""
        if not self._known["behaviour"].may_be_random:
            return False
        first = self.unchecked_logits(self._sample)
        tolerance = (3e-2 if computes_in_16_bits(self.model) else 1e-4) * np.abs(first).max()
        return any(np.abs(self.unchecked_logits(self._sample) - first).max() > tolerance for _ in range(16))

    def fresh_outputs(self, x: Any, batch_size: int | None = None) -> Iterator[np.ndarray]:
        """`outputs` for arrays, from each of `FRESH_PASSES` passes."""
        return (self.decision(self.unchecked_logits(x, batch_size)) for _ in range(FRESH_PASSES))

    def usual_outputs(self, x: Any, batch_size: int | None = None, first: int = 0) -> np.ndarray:
        """`outputs` for arrays; of a random model, their mean over fresh passes."""
        outputs = self.decision(self.predict_logits(x, batch_size, first))
        return sum(self.fresh_outputs(x, batch_size), 0 * outputs) / FRESH_PASSES if self.is_random else outputs

    def failure_rate(self, x: Any, y: np.ndarray, batch_size: int | None = None, target: Any = None) -> np.ndarray:
        """The share of fresh passes on which a random model fails on each input, or predicts its target."""
        return np.mean([self.failed(outputs, y, target) for outputs in self.fresh_outputs(x, batch_size)], axis=0)

    def failed(self, outputs: np.ndarray, y: np.ndarray, target: np.ndarray | None = None) -> np.ndarray:
        """`fails` for arrays. With targets, whether those are predicted."""
        if self.task:
            return ops.convert_to_numpy(self.fails(outputs, y))
        return outputs.argmax(axis=1) != y if target is None else outputs.argmax(axis=1) == target

    def real_features(self, values: Tensor, other_inputs: list[Tensor]) -> Tensor:
        """Inside a compiled function: False at the padding in `values`."""
        x = self.join(values, other_inputs)
        return self._joined(
            [
                padding.real_features(self.model, x, i, self.padding[i])
                if i in self.padding
                else ops.ones_like(tree.flatten(x)[i], "bool")
                for i in self._chosen
            ]
        )

    def predict(self, x: Any, batch_size: int | None = None) -> np.ndarray:
        """The predicted classes."""
        return self.decision(self.predict_logits(x, batch_size)).argmax(axis=1).astype(np.int32)

    def labels(self, y: Any, first: int = 0) -> np.ndarray:
        """Checked int32 classes from integer or one-hot labels; for a task, float32 targets."""
        y = self.labels_of_head(y)
        try:
            y = np.asarray(y, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"Labels must be class numbers or one-hot rows, not names: {error}.") from error
        if not np.isfinite(y).all():
            raise InputError(f"The label of input {first + np.argwhere(~np.isfinite(y))[0, 0]} is NaN or infinite.")
        if self.task:
            same_size = y[0].size == math.prod(self.output_shape[1:])
            return (y.reshape(-1, *self.output_shape[1:]) if same_size else y).astype(np.float32)
        shape, y = y.shape, y.reshape(len(y), -1)
        if y.shape[1] == self.classes and (y >= 0).all() and np.allclose(y.sum(axis=1), 1, atol=1e-3):
            return y.argmax(axis=1).astype(np.int32)
        if y.shape[1] != 1 or (y != np.round(y)).any():
            raise InputError(
                f"Labels must be class numbers or one-hot rows, but these, of shape {shape}, are neither for an "
                f"output of shape {self.output_shape}. {logits.without_classes(self._classes_for)}"
            )
        outside = np.flatnonzero((y < 0) | (y >= self.classes))
        if outside.size:
            raise InputError(
                f"Input {first + outside[0]} has the label {y[outside[0], 0]:g}, out of range for a model with "
                f"{self.classes} classes. Labels run from 0 to {self.classes - 1}."
            )
        return y[:, 0].astype(np.int32)

    def targets(self, target: Any, own: np.ndarray, first: int) -> np.ndarray:
        """For the inputs from `first` on, whose classes are `own`, their part of one target or of one per input."""
        target = np.asarray(target)
        part = np.full(len(own), target) if target.ndim == 0 else target[first : first + len(own)]
        if len(part) != len(own):
            raise InputError(f"There are more inputs than the {len(target)} targets.")
        targets = self.labels(part, first)
        if (targets == own).any():
            raise InputError(
                f"The target of input {first + np.argmax(targets == own)} is its own class. "
                "Give it another target, or leave that input out."
            )
        return targets

    def labels_of_head(self, y: Any) -> Any:
        if isinstance(y, dict):
            if self._head_name not in y and (len(y) > 1 or set(y) & set(self.heads)):
                raise InputError(f"The labels have the keys {sorted(y)}, but none for {self._head_name!r}.")
            return y.get(self._head_name, next(iter(y.values())))
        if isinstance(y, list | tuple) and len(getattr(y[0], "shape", ())):
            return y[self._head if len(y) > 1 else 0]
        return y

    def _inspect(self, sample: Any) -> dict[str, Any]:
        with noise_from(0):
            scope = Pass()
        with explained(sample), backend.output_activations_recorded() as applied, recording(self.model) as calls:
            outputs = backend.call(self.model, as_tensors(sample), in_fit=self._in_fit, scope=scope)
        behaviour = fidelity.examine(self.model, sample, None if self._in_fit else (outputs, scope))
        paths, heads = zip(*tree.flatten_with_path(outputs), strict=True)
        names = ["/".join(map(str, path)) or "output" for path in paths]
        if not isinstance(outputs, dict) and len(getattr(self.model, "output_names", ())) == len(heads):
            names = list(self.model.output_names)
        head = position("output", self.spec.output, names)
        shape, logit_source = (None, *heads[head].shape[1:]), logits.LogitSource("output")
        if isinstance(self.spec, Classifier):
            logit_source = logits.find(heads[head], applied, calls, self.spec.from_logits, self._classes_for)
            if self.spec.from_logits is None:
                logits.check_not_regression(self.model, logit_source, shape, self._classes_for)
        half = any(layer.compute_dtype == "float16" for layer in self.model._flatten_layers())
        scale = _FLOAT16_LOSS_SCALE if half else 1.0
        return {
            "head": head,
            "heads": names,
            "shape": shape,
            "recovery": logit_source,
            "loss_scale": scale,
            "behaviour": behaviour,
            "padding": {
                i: padding.masked(self.model, sample, calls, i) for i in self._chosen if self._types[i].kind in "fiu"
            },
        }

    def _decision_offset(self) -> np.ndarray | None:
        threshold = getattr(self.spec, "threshold", None)
        if threshold is None:
            return None
        if self.classes != 2:
            raise InputError(f"threshold= is for two classes, but the model has {self.classes}.")
        return np.array([0, math.log(threshold / (1 - threshold))], np.float32)

    def _choose_inputs(self, sample: Any) -> list[int]:
        wanted = self.spec.inputs
        names = input_names(self.model, sample)
        several = wanted if isinstance(wanted, list | tuple) and wanted else [wanted]
        declared = [tensor.name for tensor in declared_inputs(self.model)]
        if sorted(declared) == sorted(names):  # a position counts in the model's order, not in a dict's
            several = [declared[position("inputs", one, declared)] for one in several]
        return list(dict.fromkeys(position("inputs", one, names) for one in several))

    def _integer_type(self) -> str | None:
        names = input_names(self.model, self._sample)
        declared = {tensor.name: str(tensor.dtype) for tensor in declared_inputs(self.model)}
        if len(declared) == 1:
            declared = dict.fromkeys(names, *declared.values())
        types = {names[i]: declared.get(names[i], self._types[i].name) for i in self._chosen}
        for name, kind in types.items():
            if "float" not in kind and "int" not in kind:
                raise self._not_continuous(name)
        if len({kind if "int" in kind else "float" for kind in types.values()}) > 1:
            raise InputError(
                f"Inputs that are perturbed together must have one type, but these have {types}. Attack them in turn, "
                f"as in kc.Classifier(model, inputs={next(iter(types))!r})."
            )
        return next((kind for kind in types.values() if "int" in kind), None)

    def _check_continuous(self, sample: Any) -> None:
        """Refuse ids. Whole numbers that the model computes with, such as pixels, can be perturbed."""
        looks_up = any(isinstance(layer, _LOOKUPS) for layer in backend.layers_of(self.model))
        if not self.integer_type and not looks_up:
            return
        values, other_inputs = as_tensors(self.split(sample))
        if self.integer_type:
            if "takes floats" not in self._known:
                self._known["takes floats"] = self._same_on_floats(self.join(values, other_inputs))
            self._takes_floats = self._known["takes floats"]
        if not self._known.get("has gradient"):
            gradient = backend.value_and_grad(lambda v: (self.logits(v, other_inputs), ()), values)[2]
            self._known["has gradient"] = bool(ops.convert_to_numpy(gradient).any())
        if not self._known["has gradient"] and self._holds_ids(sample):
            raise self._not_continuous(input_names(self.model, sample)[self._chosen[0]])

    def _same_on_floats(self, x: Any) -> bool:
        with noise_from(0):
            expected = fidelity.as_arrays(self._outputs(x))
            try:
                return fidelity.same(self.model, expected, fidelity.as_arrays(self._outputs(x, floats=True)))
            except Exception:  # it does arithmetic that only integers have
                return False

    def _holds_ids(self, sample: Any) -> bool:
        """Whether values without a gradient go into a lookup as they are, or are whole numbers but no image."""
        arrays = [tree.flatten(sample)[i] for i in self._chosen]
        with recording(self.model) as calls:
            backend.call(self.model, as_tensors(sample))
        looked_up = fidelity.as_arrays(
            [call.inputs[:1] for outer in calls for call in outer.walk() if isinstance(call.layer, _LOOKUPS)]
        )
        if any(ids.size == array.size and array.ndim < 4 for ids in looked_up for array in arrays if _whole(array)):
            return True
        return bool(self.integer_type) and self.integer_type not in ("uint8", "uint16") and arrays[0].ndim < 4

    def _not_continuous(self, name: str) -> InputError:
        others = [other for other in input_names(self.model, self._sample) if other != name]
        choose = f" Or choose another input among {others}, with kc.Classifier(model, inputs=...)." * bool(others)
        return InputError(
            f"No gradient reaches the input {name!r}: it holds ids or strings, so it cannot be perturbed and its "
            "robustness is unknown. Build a model of the layers after the lookup, and test that on the lookup's "
            f"outputs.{choose}"
        )

    def _find_padding(self, x: Any) -> dict[int, Padding]:
        found = self._known["padding"]
        for i in self._chosen:
            rows = () if found.get(i) or ("tested", i) in self._known else padding.zero_padded_rows(tree.flatten(x)[i])
            if len(rows) and not self.integer_type:
                found[i] = padding.tested_for_zero(self.model, data.take(x, rows[:_SAMPLE]), i)
                self._known["tested", i] = True
        return {i: rule for i, rule in found.items() if rule}


def _whole(array: np.ndarray) -> bool:
    return bool((array == np.round(array)).all())


def check_target_count(target: Any, inputs: int) -> None:
    if np.ndim(target) and len(target) != inputs:
        raise InputError(f"There are {inputs} inputs but {len(target)} targets.")


def _one_per_input(name: str, values: Tensor) -> Tensor:
    if not len(values.shape) or any(size != 1 for size in values.shape[1:]):
        raise InputError(f"The task's {name} must give one value per input; got shape {tuple(values.shape)}.")
    return ops.reshape(values, (-1,))
