"""Tracing a TensorFlow graph that any server runs: on a CPU, and without XLA."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from kerascov._src.backend.calling import _swapped
from kerascov._src.backend.layers import layers_of
from kerascov._src.backend.patching import shadowed, wrapped

Function = Callable[..., Any]
_NUMPY = next(filter(None, (sys.modules.get(f"keras.src.backend.tensorflow.{at}numpy") for at in ("ops.", ""))), None)
_SPATIAL = ("depthwise_conv", "separable_conv", "conv_transpose", "max_pool", "average_pool")


@contextlib.contextmanager
def portable(model: Any) -> Iterator[None]:
    """Around a trace. Keras would otherwise pick cuDNN and channels-first kernels on a GPU, and XLA on a CPU."""
    swaps: dict[str, Function] = dict.fromkeys(_SPATIAL, _channels_last)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_swapped({**swaps, "conv": lambda conv: _channels_last(_ungrouped(conv))}))
        if _NUMPY is not None:
            stack.enter_context(wrapped(_NUMPY, "mean", _in_float32))
        for layer in layers_of(model):
            if getattr(layer, "use_cudnn", False):
                stack.enter_context(shadowed(layer, use_cudnn=False))
        yield


def _arguments(function: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    problem = inspect.signature(function).bind(*args, **kwargs)
    problem.apply_defaults()
    return problem.arguments


def _channels_last(function: Function) -> Function:
    def transposed(*args: Any, **kwargs: Any) -> Any:
        given = _arguments(function, *args, **kwargs)
        if given["data_format"] != "channels_first":
            return function(**given)
        last = {"inputs": ops.moveaxis(given["inputs"], 1, -1), "data_format": "channels_last"}
        return ops.moveaxis(function(**given | last), -1, 1)

    return transposed


def _ungrouped(conv: Function) -> Function:
    @functools.wraps(conv, updated=())
    def by_groups(**given: Any) -> Any:
        x, kernel = given.pop("inputs"), ops.convert_to_tensor(given.pop("kernel"))
        groups = x.shape[-1] // kernel.shape[-2]
        if groups == 1:
            return conv(x, kernel, **given)
        strides = set(tf.nest.flatten(given["strides"]))
        if kernel.shape[-2] == 1 and len(x.shape) <= 4 and len(strides) == 1:
            given |= {"strides": strides.pop(), "dilation_rate": keras.tree.lists_to_tuples(given["dilation_rate"])}
            return ops.depthwise_conv(x, tf.reshape(kernel, (*kernel.shape[:-2], groups, -1)), **given)
        parts = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
        return tf.concat([conv(part, weights, **given) for part, weights in parts], -1)

    return by_groups


def _in_float32(mean: Function) -> Function:
    def widened(x: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(x, "dtype", None) != tf.float16:
            return mean(x, *args, **kwargs)
        return tf.cast(mean(tf.cast(x, "float32"), *args, **kwargs), "float16")

    return widened
