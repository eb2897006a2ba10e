"""Operations rearranged for TensorFlow's CPU kernels, which are slow on few channels. Only rounding differs."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kerascov._src.backend.convolution import with_shortcut
from kerascov._src.backend.on_tensorflow import DIFFERENTIATING, wants_xla

_THIN_INPUTS, _THIN_FILTERS, _WIDTH_PER_TAP = 3, 8, 8
_NARROW = range(8, 17)
_WIDEST_NORMALIZED = 64


def swaps(exact: bool) -> dict[str, Callable[..., Any]]:
    """What to wrap each of Keras's functions in."""
    if tf.config.get_visible_devices("GPU") or wants_xla():
        return {}
    inexact = {} if exact else {"conv": partial(with_shortcut, _faster_convolution)}
    return {"batch_normalization": _faster_normalization, **inexact}


def _uses_onednn() -> bool:
    """TensorFlow turns it on unasked on newer processors, and has no public way to tell."""
    try:
        from tensorflow.python.util._pywrap_util_port import IsMklEnabled
    except ImportError:
        return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
    return IsMklEnabled()


def _faster_normalization(normalize: Callable[..., Any]) -> Callable[..., Any]:
    """Keras's `batch_normalization`, with the same arithmetic on whole image rows."""

    def by_rows(
        x: Any, mean: Any, variance: Any, axis: int, offset: Any = None, scale: Any = None, epsilon: float = 1e-3
    ) -> Any:
        shape = tuple(x.shape)[1:]
        plain = len(shape) == 3 and None not in shape and axis in (-1, 3) and x.dtype == tf.float32
        if not plain or shape[2] > _WIDEST_NORMALIZED:
            return normalize(x, mean, variance, axis, offset, scale, epsilon)
        gain = tf.math.rsqrt(variance + epsilon) * (1.0 if scale is None else scale)
        shift = (0.0 if offset is None else offset) - mean * gain
        rows = tf.reshape(x, (-1, shape[1] * shape[2])) * tf.tile(gain, shape[1:2]) + tf.tile(shift, shape[1:2])
        return tf.reshape(rows, (-1, *shape))

    return by_rows


def _faster_convolution(inputs: Any, kernel: Any, strides: Any, padding: str) -> Any:
    """For passes that are differentiated by their inputs alone. None where TensorFlow's own is as fast."""
    if not np.all(np.equal(strides, 1)) or None in tuple(inputs.shape)[1:]:
        return None
    rows, taps, channels, filters = kernel.shape
    if channels <= _THIN_INPUTS and filters <= _THIN_FILTERS and inputs.shape[2] <= _WIDTH_PER_TAP * taps:
        return _banded(inputs, tf.convert_to_tensor(kernel), padding.upper())
    mirrorable = padding == "same" and rows % 2 and taps % 2 and channels in _NARROW and filters in _NARROW
    # A custom gradient keeps a forward pass from being fused, and oneDNN's own gradient is fast.
    if mirrorable and DIFFERENTIATING.get() and not _uses_onednn():
        return _mirrored(inputs, tf.stop_gradient(kernel))
    return None


def _banded(x: Any, kernel: Any, padding: str) -> Any:
    """Each image row as one wide pixel, and each kernel row as a band matrix: more arithmetic, but vectorised."""
    (rows, taps, channels, filters), (height, width) = kernel.shape, x.shape[1:3]
    columns, before = (width, (taps - 1) // 2) if padding == "SAME" else (width - taps + 1, 0)
    places = np.stack([np.eye(width, columns, before - tap, "float32") for tap in range(taps)])
    band = tf.reshape(tf.einsum("tic,rtnf->rincf", places, kernel), (rows, 1, width * channels, columns * filters))
    wide = tf.nn.conv2d(tf.reshape(x, (-1, height, 1, width * channels)), band, 1, padding)
    return tf.reshape(wide, (-1, wide.shape[1], columns, filters))


def _mirrored(x: Any, kernel: Any) -> Any:
    """With its gradient taken by a forward convolution with the mirrored kernel."""

    @tf.custom_gradient
    def convolved(x: Any) -> Any:
        mirror = tf.transpose(tf.reverse(kernel, (0, 1)), (0, 1, 3, 2))
        return tf.nn.conv2d(x, kernel, 1, "SAME"), lambda upstream: tf.nn.conv2d(upstream, mirror, 1, "SAME")

    return convolved(x)
