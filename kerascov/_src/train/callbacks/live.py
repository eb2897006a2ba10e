"""Neuron values from inside the training step, with a subclass for each backend.

A twin of the model's train function reduces each layer's output to neurons and adds them to a buffer on
the device. The criteria then run on many steps' worth at once. The twin takes the model's place for one
call at a time, so that an interrupt or a checkpoint finds the model as the user left it.
"""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops, tree

from kerascov._src.backend.calling import Call
from kerascov._src.core.errors import InputError
from kerascov._src.measure.coverage.state import CoverageState
from kerascov._src.measure.coverage.tracker import Tracker
from kerascov._src.measure.probe import Activations, Probe, checked, reduce_calls
from kerascov._src.measure.taps import Taps, tensors_by_path

# Appending copies the buffer, so it is emptied while it still fits the cache.
_BUFFERED_VALUES = 1 << 17
USE_DATA = "Use Coverage(data), for example Coverage(x_train[:2000])."
UNEVEN = (
    "train_step runs its layers on batches of different sizes. Choose one part with Coverage(model=...) or "
    "layers=[...]."
)
ONE_MACHINE = f"Live coverage runs on the CPUs or GPUs of one machine. {USE_DATA}"


class LiveStep(abc.ABC):
    """Feeds `tracker` with what `measured`, which is `model` or a part of it, computes while `model` trains."""

    dense: type  # of the backend's ordinary tensors

    def __init__(self, model: Any, measured: Any, tracker: Tracker) -> None:
        self._model, self._measured, self._tracker = model, measured, tracker
        self._taps: Taps | None = None
        self._columns: dict[str, int] = {}
        self._original: Any = None
        self._twin: Any = None
        self._problem = ""
        self._calls, self._period = 0, 1  # since the buffer was emptied, and between two emptyings
        self._prepare()

    @abc.abstractmethod
    def _prepare(self) -> None:
        """Make the buffer."""

    @abc.abstractmethod
    def _emptied(self) -> np.ndarray:
        """The values that the buffer held."""

    @abc.abstractmethod
    def _make_twin(self) -> Callable[..., Any]: ...

    @abc.abstractmethod
    def _run(self, *arguments: Any) -> Any:
        """Call the twin as `fit` calls a train function."""

    @abc.abstractmethod
    def _if_even(self, tensors: list[Any]) -> contextlib.AbstractContextManager[Any]:
        """Around work that needs as many rows in each."""

    def begin(self) -> None:
        """Start an epoch."""
        self._tracker.reset()
        self._emptied()
        self._calls, self._problem = 0, ""

    def arm(self) -> None:
        """Have the next call of the model's train function, and only that one, go through the twin."""
        current = self._model.train_function
        # If another callback raised just after `arm`, an earlier fit's stand-in is still there.
        current = getattr(current, "stands_in_for", current)
        if current is not self._original:
            self._original, self._twin = current, self._make_twin()

        def once(*arguments: Any) -> Any:
            vars(self._model)["train_function"] = current
            result = self._run(*arguments)
            self._calls += 1
            if self._calls >= self._period:
                self._period = self._calls * _BUFFERED_VALUES // max(self._drain(), 1)
            return result

        once.stands_in_for = current  # type: ignore[attr-defined]
        vars(self._model)["train_function"] = once

    def finish(self) -> str:
        """End an epoch. Returns why its figures are unusable, if they are."""
        self._drain()
        coverage_state = self._tracker.state
        return self._problem or ("" if coverage_state and coverage_state.inputs else "No batch was trained on.")

    @property
    def _coverage_state(self) -> CoverageState:
        if (state := self._tracker.state) is None:
            raise InputError(f"The model's train function does not call its train_step. {USE_DATA}")
        return state

    def _drain(self) -> int:
        """Move the buffer's rows into the suite. Returns how many values it held."""
        values, self._calls = self._emptied(), 0
        if not values.size or self._problem:
            return values.size
        try:
            self._add(values)
        except Exception as error:  # a diverging run, or one float16 overflow, is no reason to stop training
            self._problem = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return values.size

    def _add(self, values: np.ndarray) -> None:
        ends = np.cumsum(list(self._columns.values()))
        reading = dict(zip(self._columns, np.split(values.reshape(-1, ends[-1]), ends[:-1], axis=1), strict=True))
        if "classes" in reading:
            reading["classes"] = reading["classes"][:, 0].astype("int32")
        checked(reading, self._coverage_state.views, self._coverage_state.inputs)
        self._coverage_state.add(reading)

    def _rows(self, calls: list[Call], data: Any) -> Any:
        """Inside the twin: a row for each input of a step that made these calls."""
        first = next(tensor for tensor in tree.flatten(inputs_in(data)) if tensor is not None)
        tables = [self._table(calls, first) for calls in self._passes(calls)]
        if len(tables) == 1:
            return tables[0]
        # Later passes either continue the batch (micro-batches) or repeat it, and then must not count again.
        sizes = ops.shape(first)[0], ops.shape(tables[0])[0]
        return ops.concatenate(tables)[: ops.maximum(*sizes) if any(map(ops.is_tensor, sizes)) else max(sizes)]

    def _passes(self, calls: list[Call]) -> list[list[Call]]:
        """The training passes among the calls. A step that calls only parts of the model makes one."""
        whole = [call for call in calls if call.layer is self._measured]
        training = [call for call in whole if any(inner.training is True for inner in call.walk())]
        parts = [call for call in calls if call.layer is not self._measured and call.training is not False]
        if training or (whole and not any(call.training is True for call in parts)):
            passes = [[call] for call in training or whole if call.reachable]
        else:
            passes = [parts] if any(call.reachable for call in parts) else []
        if not passes:
            raise InputError(
                "Live coverage cannot see the forward pass: train_step does not make it, or makes it inside a "
                f"loop, a branch or a compiled function of its own. {USE_DATA}"
            )
        return passes

    def _table(self, calls: list[Call], first: Any) -> Any:
        """One pass's reading, as a single float32 row per input."""
        whole = calls[0].layer is self._measured
        if self._taps is None:
            self._taps = self._find_taps(calls, whole, first.shape[0])
        views, tensors = self._coverage_state.views, {} if whole else tensors_by_path(calls)
        with self._if_even([tensors[path][1] for view in views for path in view.layout.paths if path in tensors]):
            reading: Activations = reduce_calls(calls, self._taps, views)
        if any(criterion.needs_classes for criterion in self._coverage_state.criteria.values()):
            classes = self._tracker.probe.classes_of(calls[-1].outputs)
            reading["classes"] = ops.cast(classes, "float32")[:, None]
        self._columns = {name: tensor.shape[1] for name, tensor in reading.items()}
        return ops.concatenate(list(reading.values()), 1)

    def _find_taps(self, calls: list[Call], whole: bool, rows: int | None) -> Taps:
        if self._tracker.state is not None:
            return self._tracker.probe.taps
        if any(criterion.needs_classes for criterion in self._tracker.criteria):
            raise InputError(f"A criterion that reads predicted classes needs reference= to run live. {USE_DATA}")
        taps = Taps(self._measured, calls, rows)
        if whole and all(isinstance(leaf, self.dense) for leaf in tree.flatten(calls[0].argument)):
            # A trace of its own has an odd, fixed batch size, which tells per-input tensors from the others.
            # It fails for a model whose call takes further arguments.
            with contextlib.suppress(InputError):
                taps = Probe(self._measured, calls[0].argument).taps
        self._tracker.start(taps)
        return taps


def inputs_in(data: Any) -> Any:
    return data[0] if isinstance(data, tuple | list) else data
