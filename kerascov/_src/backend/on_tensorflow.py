"""Tracing, gradients, loops and faster CPU kernels on TensorFlow."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops, tree, utils

from kerascov._src.backend.patching import with_shortcut, wrapped

DIFFERENTIATING = ContextVar("differentiating", default=False)
XLA_REFUSALS = tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.InternalError

_TF32_LOCK = threading.Lock()
_tf32_before: list[bool] = []  # the caller's setting, and then a False for each further holder


def wants_xla() -> bool:
    """On GPUs. On a CPU it makes convolutions several times slower. KERASCOV_XLA=1 or 0 overrides that."""
    forced = os.environ.get("KERASCOV_XLA")
    return forced == "1" if forced else bool(tf.config.get_visible_devices("GPU"))


def accelerators() -> int:
    """The GPUs that this process can compute on."""
    return len(tf.config.get_visible_devices("GPU"))


def share_gpu() -> bool:
    """Take GPU memory only as it is needed. False if this process has taken nearly all of it already."""
    if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true":
        return True
    try:
        for gpu in tf.config.get_visible_devices("GPU"):
            if not tf.config.get_logical_device_configuration(gpu):  # which would be the user's own limit
                tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError:  # the devices are in use, and were set up without growth
        return False
    return True


@functools.cache
def _has_tf32(gpu: Any) -> bool:
    return tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0)) >= (8, 0)


def device_bits() -> int:
    """The bits of a float32 operand's mantissa that the device keeps where it may round."""
    return 10 if any(map(_has_tf32, tf.config.get_visible_devices("GPU"))) else 23


def may_round() -> bool:
    return tf.config.experimental.tensor_float_32_execution_enabled()


@contextlib.contextmanager
def unrounded() -> Iterator[None]:
    """The setting is the whole process's, so the last thread to leave restores it."""
    with _TF32_LOCK:
        _tf32_before.append(may_round())
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _TF32_LOCK:
            tf.config.experimental.enable_tensor_float_32_execution(_tf32_before.pop())


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, tf.errors.ResourceExhaustedError)


def placement(variables: list[Any]) -> Any:
    return None


def trace(function: Callable[..., Any], variables: list[Any], rows: Any, shared: Any, xla: bool) -> Callable[..., Any]:
    def spec(array: Any, shape: Any) -> tf.TensorSpec:
        return tf.TensorSpec(shape, tf.string if array.dtype.kind in "OSU" else array.dtype)

    specs = [spec(a, a.shape if xla else (None, *a.shape[1:])) for a in rows], [spec(a, a.shape) for a in shared]
    # The graph must not keep the function alive, or the cache would keep the model.
    borrowed = [function]
    graph = tf.function(
        lambda *args: borrowed[0](*args), autograph=False, jit_compile=xla or None
    ).get_concrete_function(*specs)
    borrowed.clear()

    def run(variables: list[Any], rows: Any, shared: Any) -> Any:
        # A trace is chosen by its arrays' shapes and types, and TensorFlow's own check of them can outlast the step.
        outputs = graph._call_flat([tf.convert_to_tensor(array) for array in (*rows, *shared)], graph.captured_inputs)
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), outputs)

    return run


@contextlib.contextmanager
def _taped(x: Any, persistent: bool = False) -> Iterator[tf.GradientTape]:
    token = DIFFERENTIATING.set(True)
    try:
        with tf.GradientTape(persistent, watch_accessed_variables=False) as tape:
            tape.watch(x)
            yield tape
    finally:
        DIFFERENTIATING.reset(token)


def value_and_grad(function: Callable[[Any], tuple[Any, Any]], x: Any) -> tuple[Any, Any, Any]:
    """Return (values, extra, gradient of the sum of values) for `function(x) -> (values, extra)`.

    Calls nest, for higher derivatives. An input that the values do not depend on gets zeros.
    """
    with _taped(x) as tape:
        values, extra = function(x)
    gradient = tape.gradient(values, x)
    return values, extra, tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient)


def vjp(function: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return `function(x)`, and a function from weights on it to their gradient, for many backward passes."""
    with _taped(x, persistent=True) as tape:
        values = function(x)

    def pull_back(weights: Any) -> Any:
        gradient = tape.gradient(values, x, output_gradients=weights)
        return tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient)

    return values, pull_back


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """Apply `body` to a structure of tensors while `condition` holds."""
    state = tree.map_structure(tf.convert_to_tensor, state)

    def step(old: Any) -> Any:
        return [tree.map_structure(lambda new, was: tf.ensure_shape(new, was.shape), body(old), old)]

    return tf.while_loop(condition, step, [state])[0]


def cond(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return ops.cond(test, if_true, if_false)


def partitioned(case: Any, functions: Any, x: Any, *others: Any) -> Any:
    """`by_case`, with each function run on its own rows alone."""
    rows = tf.dynamic_partition(tf.range(tf.shape(x)[0]), case, len(functions))

    def run(function: Callable[..., Any], own: Any) -> Any:
        def taken() -> Any:
            return function(*(tf.gather(tensor, own) for tensor in (x, *others)))

        return tf.cond(tf.size(own) > 0, taken, lambda: x[:0])

    return tf.ensure_shape(tf.dynamic_stitch(rows, list(map(run, functions, rows))), x.shape)


def erfinv(x: Any) -> Any:
    """For x strictly between -1 and 1. Keras's guards against the ends take longer than the function."""
    return tf.math.erfinv(x)


def take_rows(x: Any, rows: Any) -> Any:
    """`ops.take` along the first axis, without its slow support for negative numbers."""
    return tf.gather(x, rows)


def on_host(function: Callable[..., Any], x: Any, *others: Any) -> Any:
    """`function` on NumPy arrays, from inside a compiled step. It returns one like x. TensorFlow's XLA refuses it."""
    return tf.ensure_shape(tf.numpy_function(function, [x, *others], x.dtype, stateful=False), x.shape)


def train_step_on(model: Any, step: Callable[..., Any], change: Callable[[Any], Any], *args: Any) -> Any:
    """Run Keras's `step(*args)` on `change(data)`, where `change` sees the current weights."""
    (data,) = args
    return step(change(data))


def predict_step(model: Any, x: Any) -> Any:
    return model.predict_step(utils.pack_x_y_sample_weight(x))


def gather(variable: Any, rows: Any) -> Any:
    """Rows of a large variable, without a copy of the rest."""
    return variable.value.sparse_read(rows)


def scatter(variable: Any, rows: Any, values: Any) -> None:
    variable.value.scatter_update(tf.IndexedSlices(values, rows))


def scope_of(model: Any) -> contextlib.AbstractContextManager[Any]:
    """That of the strategy under which the model was built, unless one has been entered."""
    strategy = getattr(model, "_distribute_strategy", None)
    return contextlib.nullcontext() if strategy is None or tf.distribute.has_strategy() else strategy.scope()


def prompt_epochs() -> contextlib.AbstractContextManager[None]:
    """Turn off the autotuner of the pipelines that Keras makes for `fit`. A user's own `tf.data` keeps it.

    Each epoch's end waits for that autotuner, which by then sleeps about as long as the epoch has run.
    """
    options = tf.data.Options()
    options.autotune.enabled = False

    def untuned(get_adapter: Callable[..., Any]) -> Callable[..., Any]:
        def get(x: Any, *args: Any, **kwargs: Any) -> Any:
            adapter = get_adapter(x, *args, **kwargs)
            if type(adapter).__name__ != "TFDatasetAdapter":
                made, own = type(adapter).get_tf_dataset, weakref.ref(adapter)
                adapter.get_tf_dataset = lambda: made(own()).with_options(options)
            return adapter

        return get

    adapters = sys.modules.get("keras.src.trainers.data_adapters")
    if not hasattr(adapters, "get_data_adapter"):  # if Keras has moved it, epochs only end later
        return contextlib.nullcontext()
    return wrapped(adapters, "get_data_adapter", untuned)


def unreplicated(make: Callable[[], Any]) -> Any:
    """Create variables that all replicas share. A strategy's scope does not reach into another thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


def place_in_batch(rows: Any) -> tuple[Any, Any]:
    """For a replica that has so many rows of a step's batch: (the position of its first, its share of them all)."""
    if replicas() == 1:
        return 0, 1.0
    context = tf.distribute.get_replica_context()
    number = context.replica_id_in_sync_group
    sizes = context.all_reduce("SUM", tf.one_hot(number, replicas(), tf.cast(rows, "float32")))
    return tf.cast(tf.reduce_sum(sizes[:number]), "int32"), sizes[number] / tf.reduce_sum(sizes)


def replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


_THIN_INPUTS, _THIN_FILTERS, _WIDTH_PER_TAP = 3, 8, 8
_NARROW = range(8, 17)
_WIDEST_NORMALIZED = 64
#: By the output of a convolution, the same one with a gain on each filter.
Convolutions = dict[Any, Callable[[Any], Any]]


def swaps(exact: bool) -> dict[str, Callable[..., Any]]:
    """What to wrap Keras's functions in, since the CPU kernels are slow on few channels. Only rounding differs."""
    if tf.config.get_visible_devices("GPU") or wants_xla():
        return {}
    made: Convolutions = {}

    def convolve(inputs: Any, kernel: Any, strides: Any, padding: str) -> Any:
        outputs = _faster_convolution(inputs, kernel, strides, padding)
        if outputs is None:
            outputs = tf.nn.conv2d(inputs, kernel, np.broadcast_to(strides, 2).tolist(), padding.upper())
        made[outputs.ref()] = lambda gain: convolve(inputs, kernel * gain, strides, padding)
        return outputs

    inexact = {} if exact else {"conv": partial(with_shortcut, convolve)}
    return {"batch_normalization": partial(_faster_normalization, made), **inexact}


def _uses_onednn() -> bool:
    """TensorFlow turns it on unasked on newer processors, and has no public way to tell."""
    try:
        from tensorflow.python.util._pywrap_util_port import IsMklEnabled
    except ImportError:
        return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
    return IsMklEnabled()


def _faster_normalization(made: Convolutions, normalize: Callable[..., Any]) -> Callable[..., Any]:
    """Keras's `batch_normalization`, folded into the convolution before it, or else on whole image rows.

    The weights are folded inside the graph, so that no trace can hold old ones.
    """

    def by_rows(
        x: Any, mean: Any, variance: Any, axis: int, offset: Any = None, scale: Any = None, epsilon: float = 1e-3
    ) -> Any:
        shape = tuple(x.shape)[1:]
        plain = len(shape) == 3 and None not in shape and axis in (-1, 3) and x.dtype == tf.float32
        biased = tf.is_symbolic_tensor(x) and x.op.type == "BiasAdd"
        convolved, bias = x.op.inputs if biased else (x, 0.0)
        scaled = made.get(convolved.ref()) if plain and len(mean.shape) == 1 else None
        if not scaled and (not plain or shape[2] > _WIDEST_NORMALIZED):
            return normalize(x, mean, variance, axis, offset, scale, epsilon)
        gain = tf.math.rsqrt(variance + epsilon) * (1.0 if scale is None else scale)
        shift = (0.0 if offset is None else offset) - mean * gain
        if scaled:  # the first convolution drops out of the graph unless something else reads it
            return tf.nn.bias_add(scaled(gain), bias * gain + shift)
        rows = tf.reshape(x, (-1, shape[1] * shape[2])) * tf.tile(gain, shape[1:2]) + tf.tile(shift, shape[1:2])
        return tf.reshape(rows, (-1, *shape))

    return by_rows


def _faster_convolution(inputs: Any, kernel: Any, strides: Any, padding: str) -> Any:
    """For passes that are differentiated by their inputs alone. None where TensorFlow's own is as fast."""
    if not np.all(np.equal(strides, 1)) or None in tuple(inputs.shape)[1:]:
        return None
    rows, taps, channels, filters = kernel.shape
    most_filters = _THIN_FILTERS * (2 if channels == 1 and not _uses_onednn() else 1)
    if channels <= _THIN_INPUTS and filters <= most_filters and inputs.shape[2] <= _WIDTH_PER_TAP * taps:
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
