"""Recovering logits from a head that makes many choices, such as one for each label or each pixel."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.backend.recording import Call
from kerascov._src.core.errors import InputError
from kerascov._src.problem.logits import (
    AS_PROBABILITIES,
    LogitSource,
    OutputActivations,
    is_unbounded,
    logarithm,
    same_values,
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
