"""What counts as a failure of a model: its labels, its loss and its test."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from kerascov.backend import Tensor
from kerascov.core import losses
from kerascov.core.errors import First, InputError, row_number
from kerascov.models.logits import without_classes
from kerascov.models.wrappers import Task


class Objective(abc.ABC):
    """Judges one head of a model. `outputs` have a row per input, and have been through `decision`.

    Args:
        heads, head: The names of all the model's outputs, and the position of the judged one.
        shape: That head's, with the batch axis.
    """

    #: How many classes there are; 0 if the model does not classify.
    classes = 0

    def __init__(self, heads: Sequence[str], head: int, shape: tuple[Any, ...]) -> None:
        self._heads, self._head, self._shape = heads, head, shape

    def decision(self, outputs: Any) -> Any:
        """The head's outputs in the form that the other methods take."""
        return outputs

    @abc.abstractmethod
    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """What an untargeted attack raises."""

    def margin(self, outputs: Tensor, y: Tensor) -> Tensor:
        """What a search without gradients raises."""
        return self.loss(outputs, y)

    @abc.abstractmethod
    def fails(self, outputs: Tensor, y: Tensor) -> Tensor: ...

    def failed(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`fails` for arrays."""
        return ops.convert_to_numpy(self.fails(outputs, y))

    @abc.abstractmethod
    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        """The model's own answers, in the form of checked labels."""

    def labels(self, y: Any, first: First = 0) -> np.ndarray:
        """The user's labels for this head, checked."""
        try:
            y = np.asarray(self.labels_of_head(y), dtype=np.float64)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"Labels must be class numbers or one-hot rows, not names: {error}.") from error
        if not np.isfinite(y).all():
            row = row_number(first, np.argwhere(~np.isfinite(y))[0, 0])
            raise InputError(f"The label of input {row} is NaN or infinite.")
        return self._checked(y, first)

    @abc.abstractmethod
    def _checked(self, y: np.ndarray, first: First) -> np.ndarray: ...

    def labels_of_head(self, y: Any) -> Any:
        name = self._heads[self._head]
        if isinstance(y, dict):
            if name not in y and (len(y) > 1 or set(y) & set(self._heads)):
                raise InputError(f"The labels have the keys {sorted(y)}, but none for {name!r}.")
            return y.get(name, next(iter(y.values())))
        if isinstance(y, list | tuple) and len(getattr(y[0], "shape", ())):
            return y[self._head if len(y) > 1 else 0]
        return y

    def targets(self, target: Any, own: np.ndarray, first: int) -> np.ndarray:
        """For the inputs from `first` on, whose labels are `own`, their part of one target or of one per input."""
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


class Classification(Objective):
    """One class per input. `method` names the caller, if it cannot take a `Task`."""

    def __init__(
        self, heads: Sequence[str], head: int, shape: tuple[Any, ...], threshold: float | None, method: str
    ) -> None:
        super().__init__(heads, head, shape)
        self.classes, self._method = max(2, math.prod(shape[1:])), method
        if threshold is not None and self.classes != 2:
            raise InputError(f"threshold= is for two classes, but the model has {self.classes}.")
        self._offset = None if threshold is None else np.array([0, math.log(threshold / (1 - threshold))], np.float32)

    def decision(self, outputs: Any) -> Any:
        """Logits shifted so that their argmax is the prediction under the classifier's threshold."""
        return outputs if self._offset is None else outputs - self._offset

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.soft_margin(outputs, y)

    def margin(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.margin(outputs, y)

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.predicted(outputs) != y

    def failed(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.predicted(outputs) != y

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(axis=1).astype(np.int32)

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        shape, y = y.shape, y.reshape(len(y), -1)
        if y.shape[1] == self.classes and (y >= 0).all() and np.allclose(y.sum(axis=1), 1, atol=1e-3):
            return self.predicted(y)
        if y.shape[1] != 1 or (y != np.round(y)).any():
            raise InputError(
                f"Labels must be class numbers or one-hot rows, but these, of shape {shape}, are neither for an "
                f"output of shape {self._shape}. {without_classes(self._method)}"
            )
        outside = np.flatnonzero((y < 0) | (y >= self.classes))
        if outside.size:
            raise InputError(
                f"Input {row_number(first, outside[0])} has the label {y[outside[0], 0]:g}, out of range for a model "
                f"with {self.classes} classes. Labels run from 0 to {self.classes - 1}."
            )
        return y[:, 0].astype(np.int32)


class TaskObjective(Objective):
    """The loss and the failure test that the user wrote."""

    def __init__(self, heads: Sequence[str], head: int, shape: tuple[Any, ...], task: Task) -> None:
        super().__init__(heads, head, shape)
        self._task = task

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.cast(_one_per_input("loss", self._task.loss(y, outputs)), "float32")

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.cast(_one_per_input("failure", self._task.failure(y, outputs)), "bool")

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        same_size = y[0].size == math.prod(self._shape[1:])
        return (y.reshape(-1, *self._shape[1:]) if same_size else y).astype(np.float32)


def check_target_count(target: Any, inputs: int) -> None:
    if np.ndim(target) and len(target) != inputs:
        raise InputError(f"There are {inputs} inputs but {len(target)} targets.")


def _one_per_input(name: str, values: Tensor) -> Tensor:
    if not len(values.shape) or any(size != 1 for size in values.shape[1:]):
        raise InputError(f"The task's {name} must give one value per input; got shape {tuple(values.shape)}.")
    return ops.reshape(values, (-1,))
