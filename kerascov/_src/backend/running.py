"""The implementation for the running Keras backend, and what is written once over it."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

Tensor: TypeAlias = Any

NAME: str = keras.backend.backend()
if NAME not in ("tensorflow", "jax"):
    raise RuntimeError(
        f"kerascov runs on Keras's tensorflow and jax backends, not on {NAME!r}. Set KERAS_BACKEND=tensorflow "
        "before importing keras; a .keras file loads on any backend."
    )

native: Any = importlib.import_module(f"{__package__}.on_{NAME}")


# Recent GPUs keep 10 of a float32 operand's 23 bits, and TPUs 7. JAX reads its setting while tracing, and TensorFlow
# under XLA at a function's first call. So a trace keeps its first arithmetic, and `compile` holds one for each.
FLOAT32_BITS, TF32_BITS = 23, 10


def operand_bits() -> int:
    """The bits of mantissa that matrix products and convolutions would keep now."""
    return native.device_bits() if native.may_round() else FLOAT32_BITS


def uses_tf32() -> bool:
    """Whether they run in TF32, or in anything else that is coarser than float32."""
    return operand_bits() < FLOAT32_BITS


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Multiply in float32 meanwhile. On TensorFlow this holds for all threads, and on JAX for the calling one."""
    with native.unrounded() if native.device_bits() < FLOAT32_BITS else contextlib.nullcontext():
        yield


def by_case(case: Tensor, functions: Sequence[Callable[..., Tensor]], x: Tensor, *others: Tensor) -> Tensor:
    """For each row, `functions[case](x, *others)`, which has the shape of x. A function without rows is not run."""
    if len(functions) == 1:
        return functions[0](x, *others)
    if not native.wants_xla():
        return native.partitioned(case, functions, x, *others)

    # XLA needs fixed shapes, so a function that has any row runs on all of them.
    def with_case(number: int, result: Tensor) -> Tensor:
        chosen = ops.reshape(case == number, (-1,) + (1,) * (len(x.shape) - 1))
        return ops.where(chosen, functions[number](x, *others), result)

    result = x
    for number in range(len(functions)):
        run, skip = functools.partial(with_case, number, result), functools.partial(ops.convert_to_tensor, result)
        result = native.cond(ops.any(case == number), run, skip)
    return result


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
