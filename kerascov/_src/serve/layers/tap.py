"""Coverage counted inside a model, on whatever passes through it."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.errors import whole_number
from kerascov._src.serve.layers.guard import Adapting, channels_of, in_batches, neurons


@keras.saving.register_keras_serializable(package="kerascov")
class CoverageTap(Adapting):
    """Returns its input, and counts where each neuron's values fall against the range that `adapt` saw.

    A neuron is a channel, last. Every call counts, in `fit` and `predict` and in an export, but kerascov's own attacks
    and measurements do not. Rows that are not finite are left out.

    Args:
        sections: How many equal parts each range has, as for `kc.coverage.KMNC`.

    Example:
        ```python
        hidden = keras.Model(model.inputs[0], model.layers[1].output)
        tap = kc.layers.CoverageTap().adapt(hidden(x_train))
        keras.Sequential([hidden, tap, model.layers[2]]).predict(x)
        print(tap.result())
        ```
    """

    def __init__(self, sections: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sections = whole_number("sections", sections)
        self.supports_masking = True

    def build(self, shape: Any) -> None:
        self._channels = channels_of(shape)
        self._range = self._statistic("range", 2, self._channels)
        self._counts = self.add_weight(
            shape=(self._channels, self.sections + 2),
            initializer="zeros",
            dtype="int64" if backend.NAME == "tensorflow" else "int32",
            trainable=False,
            aggregation="sum",
            name="counts",
        )

    def adapt(self, activations: Any) -> "CoverageTap":
        """Learn the ranges from what this layer would be given for reference inputs, and clear the counts."""
        rows = self._rows(activations)
        self._build_for(rows.shape)
        values = in_batches(lambda part: neurons(part, self._channels, self.name), rows)
        self._range.assign(np.array([values.min(axis=0), values.max(axis=0)]))
        self.adapted = True
        self.reset()
        return self

    @property
    def counts(self) -> np.ndarray:
        """(neurons, sections + 2): the rows below the range, in each section, and above it."""
        self.check_adapted()
        return np.array(self._counts.numpy())

    def result(self) -> dict[str, float]:
        """The number of "inputs" since the last reset, and their "kmnc", "nbc" and "snac"."""
        self.check_adapted()
        return {name: ops.convert_to_numpy(value).item() for name, value in self._figures().items()}

    def reset(self) -> None:
        self._counts.assign(np.zeros(self._counts.shape, self._counts.dtype))

    def call(self, x: Tensor) -> Tensor:
        self.check_adapted()
        if not backend.MEASURING.get():
            values = ops.stop_gradient(neurons(x, self._channels, self.name))
            low, high = ops.unstack(ops.convert_to_tensor(self._range))
            inside = ops.floor((values - low) * self.sections / ops.where(high > low, high - low, 1.0))
            place = ops.where(values > high, self.sections + 1.0, 1 + ops.clip(inside, 0, self.sections - 1))
            place = ops.where(
                ops.all(ops.isfinite(values), 1, keepdims=True), ops.where(values < low, 0.0, place), -1.0
            )
            hits = ops.cast(place[:, :, None] == np.arange(self.sections + 2, dtype="float32"), "int32")
            self._counts.assign_add(ops.cast(ops.sum(hits, axis=0), self._counts.dtype))
        return x

    def compute_output_spec(self, x: Any) -> Any:
        return keras.KerasTensor(x.shape, x.dtype)

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sections": self.sections}

    def _figures(self) -> dict[str, Tensor]:
        counts = ops.convert_to_tensor(self._counts)
        hit = ops.cast(counts > 0, "float32")
        return {
            "inputs": ops.sum(counts[0]),
            "kmnc": ops.mean(hit[:, 1:-1]),
            "nbc": ops.mean(hit[:, 0] + hit[:, -1]) / 2,
            "snac": ops.mean(hit[:, -1]),
        }


def read_taps(taps: list[CoverageTap], reset: Tensor) -> dict[str, Tensor]:
    """Inside a TensorFlow graph: the taps' figures. Their counts start again if `reset` is true."""
    figures = {f"{tap.name}_{name}": value for tap in taps for name, value in tap._figures().items()}
    for tap in taps:
        # Subtracting what was read keeps the rows that other requests count meanwhile.
        tap._counts.assign_sub(tap._counts * ops.cast(reset, tap._counts.dtype))
    return figures
