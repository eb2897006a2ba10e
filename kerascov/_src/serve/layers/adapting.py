"""The base of layers that learn their state from data and refuse to run without it."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core.errors import InputError
from kerascov._src.problem import data
from kerascov._src.problem.source import Source


class Adapting(keras.layers.Layer):
    """Keeps its statistics in non-trainable float32 weights, whatever the global precision."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.adapted = False

    def check_adapted(self) -> None:
        if not self.adapted:
            raise InputError(
                f"The {type(self).__name__} {self.name!r} has not been adapted, so it knows nothing of your data. "
                "Call its adapt(data) before running or exporting it."
            )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "adapted": self.adapted}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layer = cls(**{name: value for name, value in config.items() if name != "adapted"})
        layer.adapted = config["adapted"]
        return layer

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self.weights:
            self.adapted = not np.isnan(self.weights[0].numpy()).any()

    def _statistic(self, name: str, *shape: int) -> Any:
        # NaN until adapted, so that a clone which never got its weights passes nothing.
        return self.add_weight(shape=shape, initializer=keras.initializers.Constant(np.nan), trainable=False, name=name)

    def _rows(self, x: Any) -> np.ndarray:
        """All of one input's data, checked, as float32."""
        rows = Source(_ANY_INPUT, x).whole().x
        if not isinstance(rows, np.ndarray) or rows.dtype.kind not in "fiu":
            raise InputError(f"{type(self).__name__}.adapt takes one array of numbers, or a dataset of them.")
        return rows.astype(np.float32, copy=False)

    def _build_for(self, shape: tuple[int, ...]) -> None:
        if not self.built:
            self.build((None, *shape[1:]))


_ANY_INPUT = keras.layers.Identity()
_ANY_INPUT.build(None)


def channels_of(shape: Any) -> int:
    channels = shape[-1] if len(shape) > 1 else 1
    if channels is None:
        raise InputError(f"The last axis needs a fixed size; got shape {tuple(shape)}.")
    return channels


def by_channel(x: Tensor, channels: int, name: str) -> Tensor:
    """Channels-last data as float32 (inputs, positions, channels)."""
    if channels_of(x.shape) != channels:
        raise InputError(f"{name!r} was built for {channels} channels, last, but got shape {tuple(x.shape)}.")
    inner = tuple(x.shape)[1:-1]
    shape = (ops.shape(x)[0], -1, channels) if None in inner else (-1, math.prod(inner), channels)
    return ops.reshape(ops.cast(x, "float32"), shape)


def neurons(x: Tensor, channels: int, name: str) -> Tensor:
    """A value per channel, as coverage reads it."""
    grouped = by_channel(x, channels, name)
    return ops.cast(x, "float32") if len(x.shape) == 2 else ops.mean(grouped, axis=1)


def in_batches(function: Any, rows: np.ndarray) -> np.ndarray:
    size = 16 * data.default_batch_size(rows)
    parts = (function(ops.convert_to_tensor(rows[at : at + size])) for at in range(0, len(rows), size))
    return np.concatenate([ops.convert_to_numpy(part) for part in parts])
