"""What counts as a failure of a model: its labels, its losses, its test and its own metric."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from scipy import special

from kerascov._src.backend import Tensor
from kerascov._src.core import losses, rows
from kerascov._src.core.errors import First, InputError, Remedy, row_number
from kerascov._src.core.rows import rounding
from kerascov._src.problem.logits import without_classes

#: The most outputs or labels that get runs of their own, for their own metrics.
MOST_PARTS = 32


class Head(NamedTuple):
    """The judged output: the names of all the model's outputs, its position there, and its shape with a batch axis."""

    names: Sequence[str]
    position: int
    shape: tuple[Any, ...]


class Conditions(NamedTuple):
    """An input passes if z[plus] − z[minus] + offset is positive for each of its own. Each is (inputs, conditions).

    z is the head before any final softmax or sigmoid, flattened, and z[−1] stands for 0.
    """

    plus: Tensor
    minus: Tensor
    offset: Tensor


def squashed_clearance(conditions: Conditions) -> np.ndarray:
    """A probability near 0 or 1 may be off by as much as one near a half, which is far more in logits."""
    start = special.expit(-conditions.offset.astype(np.float64))  # where the true class's probability begins to win
    return (
        special.logit(np.minimum(start + rounding(8), 1)) + conditions.offset + rounding(8) * np.abs(conditions.offset)
    )


class Objective(abc.ABC):
    """Judges one head of a model.

    `logits` are what the head gives before any final softmax or sigmoid, and `outputs` have been through `decision`
    too. Both have a row per input, as have the results. The defaults suit outputs that are plain numbers.
    """

    #: How many classes there are; 0 unless each input has exactly one.
    classes = 0
    #: What reports call the task.
    name = "task"
    #: The metric that reports lead with. If there is one, attacks go on after their first success.
    metric = ""
    #: The direction in which that metric improves.
    better = 1
    #: Whether a label lies over the input, as a mask does, and would have to move with its pixels.
    overlays_input = False
    #: Whether a label may be NaN, for unknown.
    ignores_missing = False
    #: Whether each column of `statistics` serves one metric alone, so that it may come from a point of its own.
    columns_apart = False
    #: What the classes are called, if the task says so.
    class_names: Sequence[str] | None = None
    #: The label of training inputs that come without any, if there is an obvious one.
    usual_label: int | None = None

    def __init__(self, head: Head) -> None:
        self._head, self._shape = head, head.shape
        #: How many outputs, labels or classes of a mask have a metric of their own.
        self.parts = (head.shape[1:] or (1,))[-1]

    def decision(self, logits: Any) -> Any:
        return logits

    # Judging.

    @abc.abstractmethod
    def fails(self, outputs: Tensor, y: Tensor) -> Tensor: ...

    def failed(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`fails` for arrays."""
        return ops.convert_to_numpy(self.fails(ops.convert_to_tensor(outputs), ops.convert_to_tensor(y)))

    def verdict(self, outputs: Any, aim: Any, targeted: bool = False) -> tuple[Any, Any]:
        """(whether each output is a failure, or else is the target; whether it is finite), of arrays or tensors."""
        if isinstance(outputs, np.ndarray):
            fails, finite = self.failed(outputs, aim), np.isfinite(outputs.reshape(len(outputs), -1)).all(axis=1)
        else:
            fails, finite = self.fails(outputs, aim), ops.isfinite(rows.total(ops.expand_dims(outputs, -1)))
        return finite & (~fails if targeted else fails), finite

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        """The model's own answers, in the form of checked labels."""
        return outputs

    def groups(self, y: np.ndarray) -> np.ndarray:
        """What figures are broken down by, and samples spread over: each input's class, or else 0."""
        return y if self.classes else np.zeros(len(y), int)

    def in_words(self, answer: np.ndarray, names: Sequence[str]) -> str:
        """One input's label or prediction, for a report."""
        values = answer.ravel()
        return ", ".join(f"{value:.4g}" for value in values[:4]) + (", …" if len(values) > 4 else "")

    # Attacking.

    @abc.abstractmethod
    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """What an untargeted attack raises."""

    def margin(self, outputs: Tensor, y: Tensor) -> Tensor:
        """What a search without gradients raises."""
        return self.loss(outputs, y)

    def harm(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of two points that both fail or both pass, the worse has more."""
        return self.loss(outputs, y)

    def aims(self, outputs: np.ndarray, y: np.ndarray, count: int, measuring: bool = False) -> list[np.ndarray]:
        """Distinct ways to fail, the nearest first, as weights for `aimed`. With `measuring`, each metric's too."""
        return []

    def aimed(self, outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """What a run with one of the `aims` raises."""
        return rows.total(ops.expand_dims(weights * outputs, -1))

    def badness(self, statistics: Any) -> Any:
        """In the shape of a task's `statistics`: of two points, each column is taken from the one with more."""
        return statistics

    def rivals(self, outputs: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
        """A 0/1 mask of the highest wrong classes, which fuzzers push towards."""
        return np.zeros(outputs.shape, "float32")

    def doubt(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The loss as fuzzers add it to their own terms."""
        return self.loss(outputs, y)

    def support(self, outputs: Tensor, y: Tensor) -> Tensor:
        """What speaks for the right answer."""
        return -self.loss(outputs, y)

    # Training and selecting.

    def training_loss(self, logits: Tensor, given: Tensor) -> Tensor:
        """For labels as they were given, which may be smoothed."""
        return self.loss(logits, self.checked_tensor(given))

    def stand_ins(self, values: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, int] | None:
        """(made-up values, their label) for a class that the data lacks, and that training must not forget."""
        return None

    def first_order(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """(a function, a factor): the factor times that function's gradient is the training loss's."""
        loss = self.training_loss(logits, y)
        return loss, ops.ones_like(loss)

    def zero_order(self, logits: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`training_loss` for arrays."""
        loss = self.training_loss(ops.convert_to_tensor(logits), ops.convert_to_tensor(y))
        return ops.convert_to_numpy(loss).astype(np.float64)

    def divergence(self, logits: Tensor, other: Tensor) -> Tensor:
        """How far the other answers are from these, for TRADES."""
        return rows.mean(ops.square(other - logits))

    def choices(self, logits: np.ndarray) -> np.ndarray | None:
        """The logits of each choice that the model makes, as (inputs, choices, alternatives). None if it makes none."""
        return None

    # Proving.

    def conditions(self, y: Tensor) -> Conditions:
        raise NotImplementedError

    def check_provable(self) -> None:
        if type(self).conditions is Objective.conditions:
            raise InputError(
                f"Bounds are for classes, labels, alarms and regressions, and there are none for this {self.name}.",
                Remedy("Attack it with kc.evaluate.", "Attack it with kerascov audit."),
            )

    def clearance(self, conditions: Conditions) -> np.ndarray:
        """What each condition must exceed for the answer to be right after the last activation has rounded it."""
        raise NotImplementedError

    def margins_at(self, outputs: np.ndarray, conditions: Conditions) -> np.ndarray:
        """The values of the conditions at these outputs."""
        z = np.pad(self._units(outputs), [(0, 0), (0, 1)]).astype(np.float64)
        plus, minus = (np.take_along_axis(z, units, axis=1) for units in conditions[:2])
        return plus - minus + conditions.offset

    def _units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.reshape(-1, math.prod(outputs.shape[1:]))

    def bounded_loss(self, margins: Tensor) -> Tensor:
        """The most that `training_loss` can be, given lower bounds on the conditions."""
        raise NotImplementedError

    # The task's own metric.

    @property
    def scoring(self) -> tuple[str, int, float]:
        """(the kind of its statistics, the parts, what it asks of each), for `measure.performance.scorer`."""
        return "classes" if self.classes else "", self.classes or self.parts, 0.0

    def statistics(self, outputs: Tensor, y: Tensor) -> Tensor:
        """(inputs, columns): what its metrics need to know of each input."""
        return ops.zeros((ops.shape(outputs)[0], 0))

    def measured(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`statistics` for arrays."""
        if not self.metric:
            return np.zeros((len(y), 0))
        found = self.statistics(ops.convert_to_tensor(outputs), ops.convert_to_tensor(y))
        return ops.convert_to_numpy(found).astype(np.float64)

    # Labels.

    def labels(self, y: Any, first: First = 0) -> np.ndarray:
        """The user's labels for this head, checked."""
        try:
            y = np.asarray(self.labels_of_head(y))
            y = y if y.dtype.kind in "biu" and not self.classes else y.astype(np.float64)  # masks are large
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            kind = "class numbers or one-hot rows" if self.classes else "numbers"
            how = " With the names in the order of the model's outputs, use [names.index(one) for one in y]."
            raise InputError(f"Labels must be {kind}, not names: {error}.{how * bool(self.classes)}") from error
        if (refused := np.isinf(y) if self.ignores_missing else ~np.isfinite(y)).any():
            row = row_number(first, np.argwhere(refused)[0, 0])
            raise InputError(f"The label of input {row} is NaN or infinite.")
        return self._checked(y, first)

    def check_labels_seen(self) -> None:  # noqa: B027
        """Refuse what only all the labels together show to be wrong."""

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        return (y.reshape(-1, *self._shape[1:]) if self.is_one_per_output(y) else y).astype(np.float32)

    def checked_tensor(self, given: Tensor) -> Tensor:
        """What `labels` makes of labels that have passed its checks."""
        y = ops.cast(given, "float32")
        return ops.reshape(y, (-1, *self._shape[1:])) if self.is_one_per_output(y) else y

    def is_one_per_output(self, y: Any) -> bool:
        return None not in tuple(y.shape[1:]) and math.prod(y.shape[1:]) == math.prod(self._shape[1:])

    def labels_of_head(self, y: Any) -> Any:
        names, position, _ = self._head
        if isinstance(y, dict):
            if names[position] not in y and (len(y) > 1 or set(y) & set(names)):
                raise InputError(f"The labels have the keys {sorted(y)}, but none for {names[position]!r}.")
            return y.get(names[position], next(iter(y.values())))
        if isinstance(y, list | tuple) and len(getattr(y[0], "shape", ())):
            return y[position if len(y) > 1 else 0]
        return y

    def targets(self, target: Any, own: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """For these inputs, whose labels are `own`, their part of one target or of one per input."""
        target = np.asarray(target)
        if target.ndim and indices.max() >= len(target):
            raise InputError(f"There are more inputs than the {len(target)} targets.")
        targets = self.labels(target[indices] if target.ndim else np.full(len(own), target), indices)
        if (targets == own).any():
            raise InputError(
                f"The target of input {indices[np.argmax(targets == own)]} is its own class. "
                "Give it another target, or leave that input out."
            )
        return targets


class TaskObjective(Objective):
    """The loss and the failure test that the user wrote."""

    def __init__(self, head: Head, task: Any) -> None:
        super().__init__(head)
        self._task, self.overlays_input = task, len(head.shape) > 3

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.cast(_one_per_input("loss", self._task.loss(y, outputs)), "float32")

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.cast(_one_per_input("failure", self._task.failure(y, outputs)), "bool")


def is_smoothed(y: np.ndarray) -> bool:
    """Whether values are 0 and 1, or both moved towards a half by one amount."""
    moved = np.minimum(y, 1 - y.astype(np.float32))
    return bool(moved.min() >= 0 and moved.max() < 0.5 and np.ptp(moved) < 1e-3)


def check_target_count(target: Any, inputs: int) -> None:
    if np.ndim(target) and len(target) != inputs:
        raise InputError(f"There are {inputs} inputs but {len(target)} targets.")


def _one_per_input(name: str, values: Tensor) -> Tensor:
    if not len(values.shape) or any(size != 1 for size in values.shape[1:]):
        raise InputError(f"The task's {name} must give one value per input; got shape {tuple(values.shape)}.")
    return ops.reshape(values, (-1,))


class Classification(Objective):
    """`method` names the caller, if it can take no other task."""

    name = "classification"

    def __init__(self, head: Head, threshold: float | None, method: str) -> None:
        super().__init__(head)
        self.classes, self._method = max(2, math.prod(head.shape[1:])), method
        if threshold is not None and self.classes != 2:
            raise InputError(f"threshold= is for two classes, but the model has {self.classes}.")
        self._offset = None if threshold is None else np.array([0, math.log(threshold / (1 - threshold))], np.float32)

    def decision(self, logits: Any) -> Any:
        """Logits shifted so that their argmax is the prediction under the classifier's threshold."""
        return logits if self._offset is None else logits - self._offset

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.predicted(outputs) != y

    def failed(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.predicted(outputs) != y

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(axis=1).astype(np.int32)

    def in_words(self, answer: np.ndarray, names: Sequence[str]) -> str:
        return names[int(answer)]

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.soft_margin(outputs, y)

    def margin(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.margin(outputs, y)

    def rivals(self, outputs: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
        others = np.where(np.arange(self.classes) == y[:, None], -np.inf, outputs)
        best = np.argsort(-others, axis=1, kind="stable")[:, : min(count, self.classes - 1)]
        mask = np.zeros(outputs.shape, "float32")
        np.put_along_axis(mask, best, 1, axis=1)
        return mask

    def doubt(self, outputs: Tensor, y: Tensor) -> Tensor:
        """1 − p(y), from the margin, so that it does not round to 0 on a confident input."""
        return ops.sigmoid(losses.soft_margin(outputs, y))

    def support(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.pick(outputs, y)

    def training_loss(self, logits: Tensor, given: Tensor) -> Tensor:
        return -ops.sum(self._probabilities(given) * ops.log_softmax(logits), axis=1)

    def first_order(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        margin = losses.soft_margin(logits, y)
        return margin, ops.sigmoid(margin)

    def zero_order(self, logits: np.ndarray, y: np.ndarray) -> np.ndarray:
        logits, own = logits.astype(np.float64), np.arange(self.classes) == y[:, None]
        return np.logaddexp(0, special.logsumexp(np.where(own, -np.inf, logits), axis=1) - logits[own])

    def divergence(self, logits: Tensor, other: Tensor) -> Tensor:
        return losses.divergence(logits, other)

    def choices(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, None]

    def measured(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The label, the answer, and the probability of that answer, or with two classes that of class 1."""
        chances = special.softmax(outputs if self._offset is None else outputs + self._offset, axis=1)
        score = chances[:, 1] if self.classes == 2 else chances.max(axis=1)
        return np.column_stack([y, self.predicted(outputs), score]).astype(np.float64)

    def conditions(self, y: Tensor) -> Conditions:
        """The true class against each other. With one unit, class 0 has the logit 0."""
        own, others = ops.cast(y, "int32")[:, None], np.arange(self.classes - 1, dtype=np.int32)
        rivals = others + ops.cast(own <= others, "int32")
        own, first = own + 0 * rivals, self.classes - math.prod(self._shape[1:])
        threshold = 0.0 if self._offset is None else float(self._offset[1])
        return Conditions(own - first, rivals - first, threshold * ops.cast(rivals - own, "float32"))

    def clearance(self, conditions: Conditions) -> np.ndarray:
        return squashed_clearance(conditions)

    def _units(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs if self._offset is None else outputs + self._offset)[:, -math.prod(self._shape[1:]) :]

    def bounded_loss(self, margins: Tensor) -> Tensor:
        return ops.softplus(ops.logsumexp(-margins, axis=1))

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        shape, y = y.shape, y.reshape(len(y), -1)
        if y.shape[1] == self.classes and (y >= 0).all() and np.allclose(y.sum(axis=1), 1, atol=1e-3):
            return self.predicted(y)
        if self.classes == 2 and y.shape[1] == 1 and is_smoothed(y):
            y = np.round(y)
        if y.shape[1] != 1 or (y != np.round(y)).any():
            raise InputError(
                f"Labels must be class numbers or one-hot rows, but these, of shape {shape}, are neither for an "
                f"output of shape {self._shape}. {without_classes(self._method, self._task_like(y))}"
            )
        outside = np.flatnonzero((y < 0) | (y >= self.classes))
        if outside.size:
            advice = f" {without_classes(self._method, 'Regression')}" if math.prod(self._shape[1:]) == 1 else ""
            raise InputError(
                f"Input {row_number(first, outside[0])} has the label {y[outside[0], 0]:g}, out of range for a model "
                f"with {self.classes} classes. Labels run from 0 to {self.classes - 1}.{advice}"
            )
        return y[:, 0].astype(np.int32)

    def _task_like(self, y: np.ndarray) -> str:
        return "MultiLabel" if y.shape[1] > 1 and is_smoothed(y) else "Regression"

    def checked_tensor(self, given: Tensor) -> Tensor:
        return losses.predicted(self._probabilities(given))

    def _probabilities(self, given: Tensor) -> Tensor:
        if len(given.shape) > 1 and given.shape[-1] == self.classes:
            return ops.reshape(ops.cast(given, "float32"), (-1, self.classes))
        y = ops.reshape(ops.cast(given, "float32"), (-1,))
        if self.classes == 2:
            return ops.stack([1 - y, y], axis=1)
        return ops.one_hot(ops.cast(y, "int32"), self.classes, dtype="float32")
