"""Recovering a classifier's logits, wherever its softmax or sigmoid is."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src.backend import OutputActivation, Tensor
from kerascov._src.backend.calling import Call
from kerascov._src.backend.layers import attached_logits
from kerascov._src.core import losses, rows
from kerascov._src.core.errors import First, InputError, Remedy, row_number

OutputActivations = list[OutputActivation]
_TINY = 1e-37
_TASKS = {
    "Regression": Remedy(
        "If the model predicts numbers, pass kc.tasks.Regression(model, tolerance=...).",
        "If the model predicts numbers, pass --task regression with a --tolerance.",
    ),
    "MultiLabel": Remedy(
        "If an input can have several labels, pass kc.tasks.MultiLabel(model).",
        "If an input can have several labels, pass --task multi-label.",
    ),
    "Segmentation": Remedy(
        "If the model gives each pixel a class, pass kc.tasks.Segmentation(model).",
        "If the model gives each pixel a class, pass --task segmentation.",
    ),
}
AS_LOGITS = Remedy("kc.Classifier(model, from_logits=True)", "--from-logits")
AS_PROBABILITIES = Remedy("from_logits=False", "--no-from-logits")


def unrecovered() -> str:
    return (
        "The model's outputs are probabilities whose logits cannot be recovered, so their logarithm is used, and "
        "attacks may be weak on very confident inputs. If you can, end the model in one softmax or sigmoid. If these "
        f"are logits after all, pass {AS_LOGITS}."
    )


def without_classes(method: str, *likely: str) -> str:
    """Advice for a model that does not classify. `method` is the caller, if it can take no other task."""
    advice = " ".join(str(_TASKS[name]) for name in likely)
    advice += str(Remedy(" kc.Task(model, loss=..., failure=...) takes any other.", ""))
    return f"{method} needs classes{Remedy(', but kc.evaluate does not', '')}. {advice}" if method else advice


@dataclass(frozen=True)
class LogitSource:
    """Where the logits are: the "output" itself, the input of an "activation", the tensor that TensorFlow "attached"
    to the output, or only in the "logarithm" of the output."""

    source: str
    # An activation is counted within its own layer, since a recurrent layer makes fewer when it is traced.
    layer: str = ""
    position: int = 0
    warning: str = ""

    def logits(self, output: Tensor, applied: OutputActivations) -> Tensor:
        """(inputs, classes) in float32. One unit becomes the two classes (0, z)."""
        return self.checked(output, applied)[0]

    def checked(self, output: Tensor, applied: OutputActivations) -> tuple[Tensor, Tensor | bool]:
        """(the logits, the rows in which the model's output is the activation's).

        Elsewhere a later step has changed the output, and its logarithm stands in.
        """
        if self.source == "output":
            return _two_sided(_table(output, output)), True
        if self.source == "attached":
            return _two_sided(_table(attached_logits(output), output)), True
        own = [activation for activation in applied if activation.layer == self.layer]
        if self.source == "logarithm" or len(own) < -self.position:
            return _logarithm(output), True
        activation = own[self.position]
        z = _two_sided(_table(activation.input, output))
        rounds_to_ties = "16" in str(activation.output.dtype) or (
            activation.function == "sigmoid" and _units(output) > 1
        )
        if activation.output is output and not rounds_to_ties:
            return z, True
        actual = _logarithm(output)
        unchanged = ops.all(_table(ops.cast(activation.output, output.dtype), output) == _table(output, output), axis=1)
        return rows.where(unchanged & (losses.predicted(z) == losses.predicted(actual)), z, actual), unchanged


def _table(tensor: Tensor, output: Tensor) -> Tensor:
    return ops.reshape(ops.cast(tensor, "float32"), (-1, _units(output)))


def _two_sided(z: Tensor) -> Tensor:
    return ops.concatenate([ops.zeros_like(z), z], axis=1) if z.shape[1] == 1 else z


def logarithm(p: Tensor) -> Tensor:
    return ops.log(ops.maximum(p, _TINY)) + ops.where(p < 0, p, 0.0)  # which keeps the order of negative scores


def _logarithm(output: Tensor) -> Tensor:
    p = _table(output, output)
    return _two_sided(logarithm(p) - logarithm(1 - p) if p.shape[1] == 1 else logarithm(p))


def _units(output: Tensor) -> int:
    return output.shape[-1] if len(output.shape) > 1 else 1


def _values(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def find(
    output: Tensor, applied: OutputActivations, calls: list[Call], from_logits: bool | None, method: str
) -> LogitSource:
    """Decide from one eager pass how to get logits from a head. `method` is as for `without_classes`."""
    shape = (None, *output.shape[1:])
    if any(size != 1 for size in shape[1:-1]) or "float" not in keras.backend.standardize_dtype(output.dtype):
        raise InputError(
            f"This needs a classifier with one score per class, but the output has shape {shape} and type "
            f"{keras.backend.standardize_dtype(output.dtype)}. {without_classes(method, 'Segmentation', 'Regression')}"
        )
    if from_logits:
        return LogitSource("output")
    values, units = _values(output).reshape(-1, _units(output)), _units(output)
    for index, (name, layer, _, activated) in reversed(list(enumerate(applied))):
        if _gives_a_row(activated, output):
            if name == "softmax" and units == 1:
                raise InputError("The model ends in a softmax over one unit, which is always 1. Use a sigmoid.")
            if name == "softmax" and not np.allclose(_values(activated).reshape(-1, units).sum(axis=1), 1, atol=5e-2):
                continue  # over another axis than the classes'
            warning = "The model ends in several sigmoids; the largest is taken as its one predicted class. "
            warning += str(_TASKS["MultiLabel"])
            position = -sum(later.layer == layer for later in applied[index:])
            return LogitSource("activation", layer, position, warning if name == "sigmoid" and units > 1 else "")
    if attached_logits(output) is not None:
        return LogitSource("attached")
    in_range = bool(((values >= 0) & (values <= 1)).all())
    if from_logits is None:
        sums_to_one = units == 1 or np.allclose(values.sum(axis=1), 1, atol=1e-2)
        from_logits = is_unbounded(output, calls) or not (in_range and sums_to_one)
    if from_logits:
        return LogitSource("output")
    if not in_range:
        raise InputError(AS_PROBABILITIES, "was given, but the outputs are not between 0 and 1.")
    return LogitSource("logarithm", warning=unrecovered())


def check_probabilities(output: np.ndarray, first: First) -> None:
    """One unit that passed for a probability on the first inputs may turn out to be a logit."""
    outside = np.flatnonzero((output < -1e-3) | (output > 1 + 1e-3))
    if output.size == len(output) and outside.size:
        raise InputError(
            f"The model's one output lay between 0 and 1 on the first inputs, but is {output.flat[outside[0]]:.3g} for "
            f"input {row_number(first, outside[0])}. Say what it is: "
            f"{AS_LOGITS} if class 1 begins at 0, or {AS_PROBABILITIES} if it begins at 0.5."
        )


def _gives_a_row(activated: Tensor, output: Tensor) -> bool:
    if activated is output:
        return True
    theirs, ours = _values(ops.cast(activated, output.dtype)), _values(output).reshape(-1, _units(output))
    return theirs.size == ours.size and bool((theirs.reshape(ours.shape) == ours).all(axis=1).any())


def same_values(tensor: Tensor, output: Tensor) -> bool:
    """Exact equality sees through casts and reshapes, but not through an average of several heads."""
    return tensor is output or np.array_equal(_values(ops.cast(tensor, output.dtype)).ravel(), _values(output).ravel())


def is_unbounded(output: Tensor, calls: list[Call]) -> bool:
    """Whether it comes straight from a layer whose values lie between 0 and 1 only by chance."""
    unbounded = keras.activations.linear, keras.activations.relu
    return any(
        call.reachable and hasattr(call.layer, "kernel") and getattr(call.layer, "activation", None) in unbounded
        and same_values(call.outputs[0], output)
        for outer in calls
        for call in outer.walk()
    )  # fmt: skip


def check_not_regression(model: Any, logit_source: LogitSource, shape: tuple[Any, ...], method: str) -> None:
    """A linear head is taken for logits, unless the model was compiled to regress."""
    loss = getattr(model, "loss", None)
    name = str(getattr(loss, "name", getattr(loss, "__name__", loss))).lower()
    regression = name in ("mse", "mae", "mape", "msle", "huber", "log_cosh") or name.startswith("mean_")
    if logit_source.source == "output" and regression:
        raise InputError(
            f"This needs a classifier, but the model was compiled with the loss {name!r} and has a linear output "
            f"of shape {shape}. {without_classes(method, 'Regression')} If it does classify, pass {AS_LOGITS}."
        )


@dataclass(frozen=True)
class PlainOutput(LogitSource):
    """A head whose values are judged as they are."""

    source: str = "output"

    def checked(self, output: Tensor, applied: OutputActivations) -> tuple[Tensor, Tensor | bool]:
        return ops.cast(output, "float32"), True


@dataclass(frozen=True)
class Probabilities(LogitSource):
    """A head that ends in this `function`: "sigmoid", or "softmax" over the last axis. Logits keep its shape."""

    source: str = "probabilities"
    function: str = "sigmoid"

    def checked(self, output: Tensor, applied: OutputActivations) -> tuple[Tensor, Tensor | bool]:
        def shaped(tensor: Tensor) -> Tensor:
            return ops.reshape(ops.cast(tensor, "float32"), (-1, *output.shape[1:]))

        p = shaped(output)
        from_output = logarithm(p) - (logarithm(1 - p) if self.function == "sigmoid" else 0)
        own = [activation for activation in applied if activation.layer == self.layer]
        if not self.position or len(own) < -self.position or "16" in str(own[self.position].output.dtype):
            return from_output, True
        activation = own[self.position]
        if activation.output is output:
            return shaped(activation.input), True
        # A later step may change some of the values, and the output is what counts.
        unchanged = shaped(activation.output) == p
        unchanged = ops.all(unchanged, axis=-1, keepdims=True) if self.function == "softmax" else unchanged
        return ops.where(unchanged, shaped(activation.input), from_output), True


def find_scores(output: Tensor, applied: OutputActivations, calls: list[Call], from_logits: bool | None) -> LogitSource:
    """Decide from one eager pass."""
    if from_logits:
        return PlainOutput()
    values = ops.convert_to_numpy(ops.cast(output, "float32"))
    in_range = bool(((values >= 0) & (values <= 1)).all())
    sums_to_one = values.ndim > 1 and values.shape[-1] > 1 and np.allclose(values.sum(axis=-1), 1, atol=2e-2)
    for index, (function, layer, _, activated) in reversed(list(enumerate(applied))):
        if same_values(activated, output):
            if function == "softmax" and (values.shape[-1] == 1 or not sums_to_one):
                raise InputError(
                    f"The model's softmax does not run over the last axis of its output, {values.shape[1:]}. "
                    "Put the classes last, as with keras.layers.Permute, or end a single channel in a sigmoid."
                )
            found = Probabilities(layer=layer, function=function)
            return dataclasses.replace(found, position=-sum(later.layer == layer for later in applied[index:]))
    if from_logits is None and (not in_range or is_unbounded(output, calls)):
        return PlainOutput()
    if not in_range:
        raise InputError(AS_PROBABILITIES, "was given, but the outputs are not between 0 and 1.")
    return Probabilities(function="softmax" if sums_to_one else "sigmoid")
