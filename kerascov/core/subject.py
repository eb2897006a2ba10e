"""The model under test, bound to its head, its perturbed inputs and its way of failing."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov import backend
from kerascov.backend import Tensor
from kerascov.core import data, logits, losses
from kerascov.core.classifier import Classifier, Task
from kerascov.core.errors import InputError, warn
from kerascov.core.logits import Squashes
from kerascov.core.model import (
    as_tensors,
    check_stateless,
    declared_inputs,
    explained,
    input_names,
    keras_model,
    position,
)
from kerascov.core.probe_hooks import recording

_SAMPLE = 8
_FLOAT16_LOSS_SCALE = 64.0


class Subject:
    """What attacks, fuzzers and scores see of a model, a `Classifier` or a `Task`.

    `split` divides a batch into the float32 `values` that may be perturbed and the `context`, a list of
    the other inputs. `outputs(values, context)` is then the function to trace and differentiate.

    Args:
        sample: A checked batch, such as `core.data` yields.
        perturbed: If false, nothing will be perturbed, so any inputs do and need no naming.
        classes_for: The name of a method that needs classes; a `Task` is then refused.
    """

    def __init__(self, model: Any, sample: Any, *, perturbed: bool = True, classes_for: str = "") -> None:
        self.spec = model if isinstance(model, Classifier | Task) else Classifier(model)
        self.model = keras_model(model)
        self.task = self.spec if isinstance(self.spec, Task) else None
        sample = data.take(sample, slice(_SAMPLE))
        arrays = tree.flatten(sample)
        self._template = tree.map_structure(lambda _: 0, sample)
        self._shapes = [array.shape[1:] for array in arrays]
        self._chosen = self._choose_inputs(sample) if perturbed else [0]
        settings = tuple((name, value) for name, value in vars(self.spec).items() if name not in ("model", "inputs"))
        #: Identifies the traced function, for `backend.compile`.
        self.key = (settings, tuple(self._chosen), repr(self._template), *self._shapes)

        known = backend.memo(self.model, ("subject", self.key))
        if not known:
            check_stateless(self.model)
            known.update(self._inspect(sample))
        self._head, self.heads = known["head"], known["heads"]
        self._head_name = self.heads[self._head]
        self._recovery: logits.Recovery = known["recovery"]
        self.output_shape: tuple[Any, ...] = known["shape"]
        self.loss_scale: float = known["loss_scale"]
        if self.task and classes_for:
            raise InputError(f"{classes_for} needs classes, but this is a Task with output shape {self.output_shape}.")
        #: The number of classes; 0 for a `Task`.
        self.classes = 0 if self.task else max(2, math.prod(self.output_shape[1:]))
        self._offset = self._decision_offset()
        #: Doubts about the logits, for results to carry.
        self.warnings = [self._recovery.warning] if self._recovery.warning else []
        for message in self.warnings:
            warn(message)
        if perturbed:
            self._check_differentiable(sample)

    def split(self, x: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        arrays = tree.flatten(x)
        if isinstance(arrays[0], np.ndarray) and [array.shape[1:] for array in arrays] != self._shapes:
            raise InputError("The batches differ in shape. Pad or resize the inputs to one shape.")
        chosen = [arrays[i] for i in self._chosen]
        values, maths = chosen[0], np if isinstance(chosen[0], np.ndarray) else ops
        if len(chosen) > 1:
            values = maths.hstack([maths.reshape(a, (-1, math.prod(a.shape[1:]))) for a in chosen])
        return values, [array for i, array in enumerate(arrays) if i not in self._chosen]

    def join(self, values: Any, context: list[Any]) -> Any:
        """The inverse of `split`, for arrays or tensors."""
        parts, start = {self._chosen[0]: values}, 0
        if len(self._chosen) > 1:
            reshape = np.reshape if isinstance(values, np.ndarray) else ops.reshape
            for i in self._chosen:
                stop = start + math.prod(self._shapes[i])
                parts[i], start = reshape(values[:, start:stop], (-1, *self._shapes[i])), stop
        others = iter(context)
        arrays = [parts[i] if i in parts else next(others) for i in range(len(self._shapes))]
        return tree.pack_sequence_as(self._template, arrays)

    def logits(self, values: Tensor, context: list[Tensor]) -> Tensor:
        """The model's own logits, (inputs, classes): their softmax is its probabilities."""
        return self.forward(self.join(values, context))[1]

    def forward(self, x: Any, training: bool = False) -> tuple[Any, Tensor]:
        """(all of the model's outputs, the head's logits) from one pass."""
        with backend.squashing_recorded() as squashes:
            outputs = self.model(x, training=True) if training else backend.call(self.model, x)
        return outputs, self.logits_in(outputs, squashes)

    def logits_in(self, outputs: Any, squashes: Squashes) -> Tensor:
        """The head's logits, from a pass made under `backend.squashing_recorded`."""
        head = tree.flatten(outputs)[self._head]
        return ops.cast(head, "float32") if self.task else self._recovery.logits(head, squashes)

    def decision(self, logits: Any) -> Any:
        """Logits shifted so that their argmax is the prediction under the classifier's threshold."""
        return logits if self._offset is None else logits - self._offset

    def outputs(self, values: Tensor, context: list[Tensor]) -> Tensor:
        """Decision logits, or a task's output."""
        return self.decision(self.logits(values, context))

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
        run = backend.compile(lambda rows, _: self.logits(*rows), self.model, key=("logits", self.key))
        rows, size = self.split(x), data.check_batch_size(batch_size, x)
        found = np.concatenate([run(data.take(rows, slice(i, i + size))) for i in range(0, data.count(x), size)])
        if not np.isfinite(found).all():
            raise InputError(
                f"The model's output {self._head_name!r} is NaN or infinite for input "
                f"{first + np.argwhere(~np.isfinite(found))[0, 0]}. Check its weights and the data's scale."
            )
        return found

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
                f"output of shape {self.output_shape}. {logits.TO_TASK}"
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
        with explained(sample), backend.squashing_recorded() as squashes, recording(self.model) as calls:
            outputs = backend.call(self.model, as_tensors(sample))
        paths, heads = zip(*tree.flatten_with_path(outputs), strict=True)
        names = ["/".join(map(str, path)) or "output" for path in paths]
        if not isinstance(outputs, dict) and len(getattr(self.model, "output_names", ())) == len(heads):
            names = list(self.model.output_names)
        head = position("output", self.spec.output, names)
        shape, recovery = (None, *heads[head].shape[1:]), logits.Recovery("output")
        if isinstance(self.spec, Classifier):
            recovery = logits.find(heads[head], squashes, calls, self.spec.from_logits)
            if self.spec.from_logits is None:
                logits.check_not_regression(self.model, recovery, shape)
        half = any(layer.compute_dtype == "float16" for layer in self.model._flatten_layers())
        scale = _FLOAT16_LOSS_SCALE if half else 1.0
        return {
            "head": head,
            "heads": names,
            "shape": shape,
            "recovery": recovery,
            "loss_scale": scale,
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

    def _check_differentiable(self, sample: Any) -> None:
        names, arrays = input_names(self.model, sample), tree.flatten(sample)
        types = {tensor.name: str(tensor.dtype) for tensor in declared_inputs(self.model)}
        discrete = [
            i for i in self._chosen if arrays[i].dtype.kind != "f" or "float" not in types.get(names[i], "float")
        ]
        if not discrete and any(isinstance(layer, keras.layers.Embedding) for layer in self.model._flatten_layers()):
            values, context = as_tensors(self.split(sample))
            gradient = backend.value_and_grad(lambda v: (self.logits(v, context), ()), values)[2]
            discrete = [] if ops.convert_to_numpy(gradient).any() else self._chosen
        if discrete:
            raise InputError(
                f"No gradient reaches the input {names[discrete[0]]!r}: it holds ids, whole numbers or strings, so it "
                "cannot be perturbed and its robustness is unknown. Pass it as floats if it is continuous, choose "
                "another with kc.Classifier(model, inputs=...), or test the part of the model after the lookup."
            )


def check_target_count(target: Any, inputs: int) -> None:
    if np.ndim(target) and len(target) != inputs:
        raise InputError(f"There are {inputs} inputs but {len(target)} targets.")


def _one_per_input(name: str, values: Tensor) -> Tensor:
    if not len(values.shape) or any(size != 1 for size in values.shape[1:]):
        raise InputError(f"The task's {name} must give one value per input; got shape {tuple(values.shape)}.")
    return ops.reshape(values, (-1,))
