"""Tracing without running, telling a trace from the loop bodies inside it, and ordering its operations."""

from collections.abc import Callable
from typing import Any

import keras


def current_scope() -> Any:
    """A value that compares equal only within one graph. A tensor cannot leave the scope that made it."""
    if keras.backend.backend() == "jax":
        import jax.core
        import jax.extend.core

        home = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
        return home.get_opaque_trace_state(None)
    import tensorflow as tf

    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def trace_only(function: Callable[[Any], None], sample: Any, rows: int) -> None:
    """Call `function` on placeholders for `rows` inputs shaped like the arrays in `sample`."""
    arrays = keras.tree.flatten(sample)

    def flat(*tensors: Any) -> None:
        function(keras.tree.pack_sequence_as(sample, list(tensors)))

    if keras.backend.backend() == "jax":
        import jax

        jax.eval_shape(flat, *[jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype) for a in arrays])
        return
    import tensorflow as tf

    specs = [tf.TensorSpec((rows, *a.shape[1:]), tf.as_dtype(a.dtype)) for a in arrays]
    tf.function(flat, autograph=False).get_concrete_function(*specs)


def consumers(tensor: Any) -> list[Any]:
    """The operations traced so far that read a tensor. None are listed outside a TensorFlow graph."""
    if keras.backend.backend() == "jax":
        return []
    import tensorflow as tf

    return list(tensor.consumers()) if tf.is_symbolic_tensor(tensor) else []


def hold_back(operations: list[Any], until: list[Any]) -> None:
    """Have operations wait for some tensors. Left alone, TensorFlow runs side branches last, and keeps their inputs."""
    for operation in operations:
        # These cannot overwrite their input anyway, and if they waited they would not be fused with their bias.
        if not operation.type.startswith(("Conv", "DepthwiseConv", "MatMul")):
            operation._add_control_inputs([tensor.op for tensor in until if tensor.graph is operation.graph])
