"""The averaged weights of an optimizer with `use_ema=True`, which are the ones that `fit` leaves in the model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops


def averaged_updates(model: Any) -> int | None:
    """How many updates the model's optimizer has averaged; None if it keeps no averages."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # of a LossScaleOptimizer
    averaging = [one for one in getattr(optimizer, "optimizers", [optimizer]) if getattr(one, "use_ema", False)]
    return sum(int(ops.convert_to_numpy(one.iterations)) for one in averaging) if averaging else None


def swapped_by(callbacks: list[Any]) -> bool:
    """Whether one of these puts the averages in the model at the end of each epoch."""
    kinds = keras.callbacks.SwapEMAWeights, AveragesBetweenEpochs
    return any(isinstance(one, kinds) and one.swap_on_epoch for one in callbacks)


def keeps_weights(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.ModelCheckpoint) or getattr(callback, "restore_best_weights", False)


@contextlib.contextmanager
def averages_in(model: Any) -> Iterator[None]:
    """Do for a while what `fit` does at its end. The optimizer is only read, and the weights return bit for bit."""
    trained = _put_averages_in(model)
    try:
        yield
    finally:
        _put_back(model, trained)


class AveragesBetweenEpochs(keras.callbacks.Callback):
    """Holds the averages in the model from validation to the next epoch, so that checkpoints are what was validated."""

    swap_on_epoch = True

    def on_train_begin(self, logs: Any = None) -> None:
        self._trained: list[np.ndarray] | None = None

    def on_test_begin(self, logs: Any = None) -> None:
        if self._trained is None and averaged_updates(self.model):
            self._trained = _put_averages_in(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._trained is not None:
            _put_back(self.model, self._trained)
            self._trained = None


def _put_averages_in(model: Any) -> list[np.ndarray]:
    """Returns the weights that they replace."""
    variables = model.trainable_weights
    trained = [ops.convert_to_numpy(variable).copy() for variable in variables]
    model.optimizer.finalize_variable_values(variables)
    for variable in variables:  # on JAX each now shares its average's buffer, which `evaluate` would free
        variable.assign(ops.convert_to_numpy(variable).copy())
    return trained


def _put_back(model: Any, trained: list[np.ndarray]) -> None:
    for variable, value in zip(model.trainable_weights, trained, strict=True):
        variable.assign(value)
