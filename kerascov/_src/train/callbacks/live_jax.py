"""Live coverage on JAX, where the twin rehearses each step, and the model's own train function then takes it.

A step that also returned its neurons would be fused otherwise by XLA, and so train to other weights in the last bit.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from kerascov._src.backend import on_jax
from kerascov._src.backend.calling import overridden, recording
from kerascov._src.backend.layers import train_function_around
from kerascov._src.core.errors import InputError
from kerascov._src.train.callbacks.live import ONE_MACHINE, UNEVEN, USE_DATA, LiveStep
from kerascov._src.train.callbacks.periodic import randomness_kept


class Step(LiveStep):
    dense = jax.Array

    def _prepare(self) -> None:
        if jax.process_count() > 1:
            raise InputError(ONE_MACHINE)
        if keras.config.is_nnx_enabled() or overridden(self._model, "make_train_function"):
            raise InputError(f"Live coverage on JAX needs Keras's own make_train_function, without NNX. {USE_DATA}")
        self._buffer: list[Any] = []

    def _emptied(self) -> np.ndarray:
        held, self._buffer = self._buffer, []
        return np.concatenate([np.asarray(rows) for rows in held] or [np.zeros(0)])

    def _run(self, *arguments: Any) -> Any:
        state, (ours, theirs) = arguments[0], itertools.tee(arguments[1])
        try:
            self._twin(state, ours)
        except (InputError, KeyboardInterrupt):  # before its first step, `fit` would not put the weights back
            for variable, value in on_jax.paired(self._model, state):
                variable.assign(value)
            raise
        return self._original(state, theirs)

    def _make_twin(self) -> Callable[..., Any]:
        model, step = self._model, self._model.train_step

        def observed(state: Any, data: Any) -> tuple[Any, Any]:
            with randomness_kept(), recording(self._measured) as calls:
                later = step(state, data)[1]
            on_jax.out_of_gradients([inner for call in calls for inner in call.walk()], state)
            with keras.StatelessScope(on_jax.paired(model, state)):
                # Unless a further step needs the new state, XLA leaves out all but the forward pass.
                return self._rows(calls, data), later if model.steps_per_execution > 1 else None

        if model.jit_compile and not model.run_eagerly:
            observed = jax.jit(observed)

        def train_step(state: Any, data: Any) -> tuple[Any, Any]:
            rows, later = observed(state, data)
            self._buffer.append(rows)
            return {}, later

        return train_function_around(model, train_step)

    def _if_even(self, tensors: list[Any]) -> contextlib.AbstractContextManager[Any]:
        if len({len(tensor) for tensor in tensors}) > 1:
            raise InputError(UNEVEN)
        return contextlib.nullcontext()
