"""Tracing, gradients and loops on TensorFlow."""

from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf
from keras import tree


def batch_size_for(rows: int, traced: Collection[int | None]) -> int | None:
    """None: one graph serves every batch size."""
    return None


def trace(function: Callable[..., Any], variables: list[Any], rows: Any, shared: Any) -> Callable[..., Any]:
    def spec(array: Any, shape: Any) -> tf.TensorSpec:
        return tf.TensorSpec(shape, tf.string if array.dtype.kind in "OSU" else array.dtype)

    specs = [spec(array, (None, *array.shape[1:])) for array in rows], [spec(a, a.shape) for a in shared]
    # The graph must not keep the function alive, or the cache would keep the model.
    borrowed = [function]
    graph = tf.function(lambda *args: borrowed[0](*args), autograph=False).get_concrete_function(*specs)
    borrowed.clear()

    def run(variables: list[Any], rows: Any, shared: Any) -> Any:
        tensors = [[tf.convert_to_tensor(array) for array in group] for group in (rows, shared)]
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), graph(*tensors))

    return run


def value_and_grad(function: Callable[[Any], tuple[Any, Any]], x: Any) -> tuple[Any, Any, Any]:
    """Return (values, extra, gradient of the sum of values) for `function(x) -> (values, extra)`.

    Calls nest, for higher derivatives. An input that the values do not depend on gets zeros.
    """
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        values, extra = function(x)
    gradient = tape.gradient(values, x)
    return values, extra, tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient)


def vjp(function: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return `function(x)`, and a function from weights on it to their gradient, for many backward passes."""
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(x)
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


def train_step_on(model: Any, step: Callable[..., Any], change: Callable[[Any], Any], *args: Any) -> Any:
    """Run Keras's `step(*args)` on `change(data)`, where `change` sees the current weights."""
    (data,) = args
    return step(change(data))


def gather(variable: Any, rows: Any) -> Any:
    """Rows of a large variable, without a copy of the rest."""
    return variable.value.sparse_read(rows)


def scatter(variable: Any, rows: Any, values: Any) -> None:
    variable.value.scatter_update(tf.IndexedSlices(values, rows))
