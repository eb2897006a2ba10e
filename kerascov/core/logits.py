"""Recovering a classifier's logits, wherever its softmax or sigmoid is."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov.backend import Squash, Tensor
from kerascov.core.errors import InputError
from kerascov.core.probe_hooks import Call

Squashes = list[Squash]
_TINY = 1e-37
TO_TASK = "For a regression or a per-pixel output, attack kc.Task(model, loss=..., failure=...)."


@dataclass(frozen=True)
class Recovery:
    """Where the logits are: the "output" itself, the input of a "squash", the tensor that TensorFlow "attached"
    to the output, or only in the "logarithm" of the output."""

    source: str
    # A squash is counted within its own layer, since a recurrent layer makes fewer when it is traced.
    layer: str = ""
    position: int = 0
    warning: str = ""

    def logits(self, output: Tensor, squashes: Squashes) -> Tensor:
        """(inputs, classes) in float32. One unit becomes the two classes (0, z)."""
        units = _units(output)
        if self.source == "squash":
            output = [squash for squash in squashes if squash.layer == self.layer][self.position].input
        elif self.source == "attached":
            output = output._keras_logits
        z = ops.reshape(ops.cast(output, "float32"), (-1, units))
        if self.source == "logarithm":
            rest = ops.log(ops.maximum(1 - z, _TINY)) if units == 1 else 0.0
            z = ops.log(ops.maximum(z, _TINY)) - rest
        return ops.concatenate([ops.zeros_like(z), z], axis=1) if units == 1 else z


def _units(output: Tensor) -> int:
    return output.shape[-1] if len(output.shape) > 1 else 1


def _values(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def find(output: Tensor, squashes: Squashes, calls: list[Call], from_logits: bool | None) -> Recovery:
    """Decide from one eager pass how to get logits from a head."""
    shape = (None, *output.shape[1:])
    if any(size != 1 for size in shape[1:-1]) or "float" not in keras.backend.standardize_dtype(output.dtype):
        raise InputError(
            f"This needs a classifier with one score per class, but the output has shape {shape} and type "
            f"{keras.backend.standardize_dtype(output.dtype)}. {TO_TASK}"
        )
    if from_logits:
        return Recovery("output")
    values, units = _values(output).reshape(-1, _units(output)), _units(output)
    for index, (name, layer, _, squashed) in reversed(list(enumerate(squashes))):
        if _same(squashed, output):
            if name == "softmax" and units == 1:
                raise InputError("The model ends in a softmax over one unit, which is always 1. Use a sigmoid.")
            warning = "The model ends in several sigmoids; the largest is taken as its one predicted class."
            position = -sum(later.layer == layer for later in squashes[index:])
            return Recovery("squash", layer, position, warning if name == "sigmoid" and units > 1 else "")
    if getattr(output, "_keras_logits", None) is not None:
        return Recovery("attached")
    in_range = bool(((values >= 0) & (values <= 1)).all())
    if from_logits is None:
        if units > 1:
            from_logits = not (in_range and np.allclose(values.sum(axis=1), 1, atol=1e-2))
        else:
            from_logits = not in_range or _is_unbounded(output, calls)
    if from_logits:
        return Recovery("output")
    if not in_range:
        raise InputError("from_logits=False, but the outputs are not between 0 and 1.")
    return Recovery(
        "logarithm",
        warning="The model's outputs are probabilities whose logits cannot be recovered, so their logarithm is "
        "used, and attacks may be weak on very confident inputs. If you can, end the model in one softmax or "
        "sigmoid. If these are logits after all, pass kc.Classifier(model, from_logits=True).",
    )


def _same(tensor: Tensor, output: Tensor) -> bool:
    """Exact equality sees through casts and reshapes, but not through an average of several heads."""
    return tensor is output or np.array_equal(_values(ops.cast(tensor, output.dtype)).ravel(), _values(output).ravel())


def _is_unbounded(output: Tensor, calls: list[Call]) -> bool:
    """Whether it comes straight from a layer whose values lie between 0 and 1 only by chance."""
    unbounded = keras.activations.linear, keras.activations.relu
    return any(
        call.reachable and hasattr(call.layer, "kernel") and getattr(call.layer, "activation", None) in unbounded
        and _same(call.outputs[0], output)
        for outer in calls
        for call in outer.walk()
    )  # fmt: skip


def check_not_regression(model: Any, recovery: Recovery, shape: tuple[Any, ...]) -> None:
    """A linear head is taken for logits, unless the model was compiled to regress."""
    loss = getattr(model, "loss", None)
    name = str(getattr(loss, "name", getattr(loss, "__name__", loss))).lower()
    regression = name in ("mse", "mae", "mape", "msle", "huber", "log_cosh") or name.startswith("mean_")
    if recovery.source == "output" and regression:
        raise InputError(
            f"This needs a classifier, but the model was compiled with the loss {name!r} and has a linear output "
            f"of shape {shape}. {TO_TASK} If it does classify, pass kc.Classifier(model, from_logits=True)."
        )
