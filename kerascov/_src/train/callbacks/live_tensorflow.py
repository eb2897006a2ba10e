"""Live coverage on TensorFlow, where the twin appends each step's rows to a variable on the device."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from kerascov._src.backend.calling import recording
from kerascov._src.backend.layers import compute_output_spec, train_function_around
from kerascov._src.core.errors import InputError
from kerascov._src.train.callbacks.live import ONE_MACHINE, UNEVEN, LiveStep, inputs_in


class Step(LiveStep):
    dense = tf.Tensor

    def _prepare(self) -> None:
        strategy = self._model.distribute_strategy
        replicas = strategy.num_replicas_in_sync
        local = replicas == 1 or len(strategy.extended.worker_devices) == replicas
        if not local or isinstance(strategy, tf.distribute.TPUStrategy):
            raise InputError(ONE_MACHINE)
        self._nothing = tf.zeros([0])
        with strategy.scope():  # each replica gets a buffer of its own
            own = tf.VariableSynchronization.ON_READ
            self._buffer = tf.Variable(self._nothing, trainable=False, shape=[None], synchronization=own)
        self._buffers = strategy.experimental_local_results(self._buffer)

    def _emptied(self) -> np.ndarray:
        values = np.concatenate([buffer.numpy() for buffer in self._buffers])
        for buffer in self._buffers:
            buffer.assign(self._nothing, read_value=False)
        return values

    def _run(self, *arguments: Any) -> Any:
        try:
            return self._twin(*arguments)
        except tf.errors.InvalidArgumentError as error:
            if UNEVEN not in str(error):
                raise
            raise InputError(UNEVEN) from None

    def _make_twin(self) -> Callable[..., Any]:
        model, step = self._model, _undecorated(self._model)

        def observed(data: Any) -> tuple[Any, Any]:
            if not self._measured.built and self._measured is model:
                # Layers that `build` creates must exist to be hooked. A model with no `call` builds as it trains.
                with contextlib.suppress(NotImplementedError):
                    specs = tree.map_structure(lambda t: keras.KerasTensor(t.shape, t.dtype.name), inputs_in(data))
                    compute_output_spec(model, specs)
            with recording(self._measured) as calls:
                logs = step(data)
            return logs, self._rows(calls, data)

        # XLA cannot grow a variable, so it compiles the step alone and the append stays outside.
        if model.jit_compile and not model.run_eagerly:
            observed = tf.function(observed, jit_compile=True, autograph=False, reduce_retracing=True)

        def train_step(data: Any) -> Any:
            logs, rows = observed(data)
            self._buffer.assign(tf.concat([self._buffer, tf.reshape(rows, [-1])], 0), read_value=False)
            return logs

        return train_function_around(model, train_step)

    def _if_even(self, tensors: list[Any]) -> contextlib.AbstractContextManager[Any]:
        checks = [tf.debugging.Assert(tf.shape(t)[0] == tf.shape(tensors[0])[0], [UNEVEN]) for t in tensors]
        return tf.control_dependencies(checks)


def _undecorated(model: Any) -> Callable[[Any], Any]:
    """The model's train_step, without a `@tf.function` whose finished graph would hide the layers."""
    function = getattr(type(model).train_step, "python_function", None)
    if function is None or "train_step" in vars(model):
        return model.train_step
    # Without its source, `tf.function` could not have converted its control flow either.
    with contextlib.suppress(Exception):
        function = tf.autograph.to_graph(function)
    return types.MethodType(function, model)
