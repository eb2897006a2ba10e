"""The averaged weights of an optimizer with `use_ema=True`, which are the ones that `fit` leaves in the model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops


def averaged_updates(model: Any) -> int | None:
    """How many updates the model's optimizer has averaged; None if it keeps no averages."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # of a LossScaleOptimizer
    averaging = [one for one in getattr(optimizer, "optimizers", [optimizer]) if getattr(one, "use_ema", False)]
    return sum(int(ops.convert_to_numpy(one.iterations)) for one in averaging) if averaging else None


def swapped_by(callbacks: list[Any]) -> bool:
    """Whether one of these puts the averages in the model at the end of each epoch."""
    return any(isinstance(one, keras.callbacks.SwapEMAWeights) and one.swap_on_epoch for one in callbacks)


def keeps_weights(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.ModelCheckpoint) or getattr(callback, "restore_best_weights", False)


@contextlib.contextmanager
def averages_in(model: Any) -> Iterator[None]:
    """Do for a while what `fit` does at its end. The optimizer is only read, and the weights return bit for bit."""
    variables = model.trainable_weights
    trained = [ops.convert_to_numpy(variable).copy() for variable in variables]
    try:
        model.optimizer.finalize_variable_values(variables)
        for variable in variables:  # on JAX each now shares its average's buffer, which `evaluate` would free
            variable.assign(ops.convert_to_numpy(variable).copy())
        yield
    finally:
        for variable, value in zip(variables, trained, strict=True):
            variable.assign(value)
