"""Neuron values from inside TensorFlow's training step.

A twin of the model's train function reduces each layer's output to neurons and appends them to a buffer on
the device. The criteria then run on many steps' worth at once. The twin takes the model's place for one
call at a time, so that an interrupt or a checkpoint finds the model as the user left it.
"""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from kerascov._src.backend.calling import Call, recording
from kerascov._src.backend.layers import compute_output_spec, train_function_around
from kerascov._src.core.errors import InputError
from kerascov._src.measure.coverage.state import CoverageState
from kerascov._src.measure.coverage.tracker import Tracker
from kerascov._src.measure.probe import Activations, Probe, checked, reduce_calls
from kerascov._src.measure.taps import Taps, tensors_by_path

# Appending copies the buffer, so it is emptied while it still fits the cache.
_BUFFERED_VALUES = 1 << 17
_USE_DATA = "Use Coverage(data), for example Coverage(x_train[:2000])."
_UNEVEN = "train_step runs its layers on batches of different sizes"


class LiveStep:
    """Feeds `tracker` with what `measured`, which is `model` or a part of it, computes while `model` trains."""

    def __init__(self, model: Any, measured: Any, tracker: Tracker) -> None:
        self._strategy = model.distribute_strategy
        replicas = self._strategy.num_replicas_in_sync
        local = replicas == 1 or len(self._strategy.extended.worker_devices) == replicas
        if not local or isinstance(self._strategy, tf.distribute.TPUStrategy):
            raise InputError(f"Live coverage runs on the CPUs or GPUs of one machine. {_USE_DATA}")
        self._model, self._measured, self._tracker = model, measured, tracker
        self._nothing = tf.zeros([0])
        with self._strategy.scope():  # each replica gets a buffer of its own
            own = tf.VariableSynchronization.ON_READ
            self._buffer = tf.Variable(self._nothing, trainable=False, shape=[None], synchronization=own)
        self._buffers = self._strategy.experimental_local_results(self._buffer)
        self._taps: Taps | None = None
        self._columns: dict[str, int] = {}
        self._original: Any = None
        self._twin: Any = None
        self._problem = ""
        self._calls, self._period = 0, 1  # since the buffer was emptied, and between two emptyings

    def begin(self) -> None:
        """Start an epoch."""
        self._tracker.reset()
        self._clear()
        self._problem = ""

    def arm(self) -> None:
        """Have the next call of the model's train function, and only that one, go through the twin."""
        current = self._model.train_function
        # If another callback raised just after `arm`, an earlier fit's stand-in is still there.
        current = getattr(current, "stands_in_for", current)
        if current is not self._original:
            self._original, self._twin = current, self._make_twin()

        def once(iterator: Any) -> Any:
            vars(self._model)["train_function"] = current
            return self._run(iterator)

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
            raise InputError(f"The model's train function does not call its train_step. {_USE_DATA}")
        return state

    def _run(self, iterator: Any) -> Any:
        try:
            logs = self._twin(iterator)
        except tf.errors.InvalidArgumentError as error:
            if _UNEVEN not in str(error):
                raise
            raise InputError(f"{_UNEVEN}. Choose one part with Coverage(model=...) or layers=[...].") from None
        self._calls += 1
        if self._calls >= self._period:
            self._period = self._calls * _BUFFERED_VALUES // max(self._drain(), 1)
        return logs

    def _drain(self) -> int:
        """Move the buffer's rows into the suite. Returns how many values it held."""
        values = np.concatenate([buffer.numpy() for buffer in self._buffers])
        self._clear()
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

    def _clear(self) -> None:
        for buffer in self._buffers:
            buffer.assign(self._nothing, read_value=False)
        self._calls = 0

    def _make_twin(self) -> Callable[[Any], Any]:
        model, step = self._model, _undecorated(self._model)

        def observed(data: Any) -> tuple[Any, Any]:
            return self._observe(step, data)

        # XLA cannot grow a variable, so it compiles the step alone and the append stays outside.
        if model.jit_compile and not model.run_eagerly:
            observed = tf.function(observed, jit_compile=True, autograph=False, reduce_retracing=True)

        def train_step(data: Any) -> Any:
            logs, rows = observed(data)
            self._buffer.assign(tf.concat([self._buffer, tf.reshape(rows, [-1])], 0), read_value=False)
            return logs

        return train_function_around(model, train_step)

    def _observe(self, step: Callable[[Any], Any], data: Any) -> tuple[Any, Any]:
        x = data[0] if isinstance(data, tuple | list) else data
        if not self._measured.built and self._measured is self._model:
            # Layers that `build` creates must exist to be hooked. A model with no `call` builds as it trains.
            with contextlib.suppress(NotImplementedError):
                specs = tree.map_structure(lambda t: keras.KerasTensor(t.shape, t.dtype.name), x)
                compute_output_spec(self._measured, specs)
        with recording(self._measured) as calls:
            logs = step(data)
        first = next(tensor for tensor in tree.flatten(x) if tensor is not None)
        tables = [self._table(calls, first) for calls in self._passes(calls)]
        if len(tables) == 1:
            return logs, tables[0]
        # Later passes either continue the batch (micro-batches) or repeat it, and then must not count again.
        return logs, tf.concat(tables, 0)[: tf.maximum(tf.shape(first)[0], tf.shape(tables[0])[0])]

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
                f"loop, a branch or a tf.function of its own. {_USE_DATA}"
            )
        return passes

    def _table(self, calls: list[Call], first: Any) -> Any:
        """One pass's reading, as a single float32 row per input."""
        whole = calls[0].layer is self._measured
        if self._taps is None:
            self._taps = self._find_taps(calls, whole, first.shape[0])
        views, checks = self._coverage_state.views, []
        if not whole:
            tensors = tensors_by_path(calls)
            read = [tensors[path][1] for view in views for path in view.layout.paths if path in tensors]
            checks = [tf.debugging.Assert(tf.shape(t)[0] == tf.shape(read[0])[0], [_UNEVEN]) for t in read]
        with tf.control_dependencies(checks):
            reading: Activations = reduce_calls(calls, self._taps, views)
        if any(criterion.needs_classes for criterion in self._coverage_state.criteria.values()):
            classes = self._tracker.probe.classes_of(calls[-1].outputs)
            reading["classes"] = tf.cast(classes, "float32")[:, None]
        self._columns = {name: tensor.shape[1] for name, tensor in reading.items()}
        return tf.concat(list(reading.values()), 1)

    def _find_taps(self, calls: list[Call], whole: bool, rows: int | None) -> Taps:
        if self._tracker.state is not None:
            return self._tracker.probe.taps
        if any(criterion.needs_classes for criterion in self._tracker.criteria):
            raise InputError(f"A criterion that reads predicted classes needs reference= to run live. {_USE_DATA}")
        taps = Taps(self._measured, calls, rows)
        if whole and all(isinstance(leaf, tf.Tensor) for leaf in tree.flatten(calls[0].argument)):
            # A trace of its own has an odd, fixed batch size, which tells per-input tensors from the others.
            # It fails for a model whose call takes further arguments.
            with contextlib.suppress(InputError):
                taps = Probe(self._measured, calls[0].argument).taps
        self._tracker.start(taps)
        return taps


def _undecorated(model: Any) -> Callable[[Any], Any]:
    """The model's train_step, without a `@tf.function` whose finished graph would hide the layers."""
    function = getattr(type(model).train_step, "python_function", None)
    if function is None or "train_step" in vars(model):
        return model.train_step
    # Without its source, `tf.function` could not have converted its control flow either.
    with contextlib.suppress(Exception):
        function = tf.autograph.to_graph(function)
    return types.MethodType(function, model)
