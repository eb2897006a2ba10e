"""Which of Keras's convolutions a backend may compute in its own way."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def with_shortcut(shortcut: Callable[..., Any], convolve: Callable[..., Any]) -> Callable[..., Any]:
    """Keras's `conv`, which offers plain 2-D convolutions to `shortcut` first. That declines by returning None."""

    def conv(
        inputs: Any,
        kernel: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: Any = None,
        dilation_rate: Any = 1,
    ) -> Any:
        plain = (
            isinstance(kernel, keras.Variable)  # a computed one may depend on the input, and needs its gradient
            and len(kernel.shape) == 4
            and (data_format or keras.config.image_data_format()) == "channels_last"
            and np.all(np.equal(dilation_rate, 1))
            and inputs.dtype == np.float32
            and inputs.shape[3] == kernel.shape[2]
        )
        outputs = shortcut(inputs, kernel, strides, padding) if plain else None
        return convolve(inputs, kernel, strides, padding, data_format, dilation_rate) if outputs is None else outputs

    return conv
