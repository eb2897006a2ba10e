"""Tracing, gradients, loops and faster CPU kernels on JAX."""

import contextlib
import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import keras
import numpy as np
from jax import lax

from kerascov._src.backend.patching import with_shortcut

XLA_REFUSALS = ()

_STEPWISE = ContextVar("stepwise", default=False)
_UNROUNDED = ("highest", "float32", "F32_F32_F32", "F64_F64_F64")


def wants_xla() -> bool:
    return True


def accelerators() -> int:
    """The GPUs or TPUs that this process can compute on."""
    return 0 if jax.default_backend() == "cpu" else jax.local_device_count()


def share_gpu() -> bool:
    """Take GPU memory only as it is needed. False if this process has taken three quarters of it already."""
    from jax._src.xla_bridge import backends_are_initialized

    if not backends_are_initialized():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        return True
    grows = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() in ("false", "0")
    limited = {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_ALLOCATOR"}
    return grows or not limited.isdisjoint(os.environ) or not accelerators()


@functools.cache
def device_bits() -> int:
    """The bits of a float32 operand's mantissa that the device keeps where it may round."""
    device = jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    older = major.isdigit() and int(major) < 8
    return {"tpu": 7, "gpu": 23 if older else 10}.get(device.platform, 23)


def may_round() -> bool:
    return jax.config.jax_default_matmul_precision not in _UNROUNDED


def unrounded() -> contextlib.AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def placement(variables: list[Any]) -> Any:
    """An executable holds only for the devices that it was compiled for, which `fit` may change."""
    return tuple(getattr(variable.value, "sharding", None) for variable in variables)


def trace(function: Callable[..., Any], variables: list[Any], rows: Any, shared: Any, xla: bool) -> Callable[..., Any]:
    # The executable must not keep these alive, or the cache would keep the model.
    borrowed: list[Any] = [function, variables]

    def stateless(values: list[Any], rows: Any, shared: Any) -> Any:
        with keras.StatelessScope(list(zip(borrowed[1], values, strict=True))):
            return borrowed[0](rows, shared)

    executable = jax.jit(stateless).lower([v.value for v in variables], rows, shared).compile()
    borrowed.clear()

    def run(variables: list[Any], rows: Any, shared: Any) -> Any:
        return jax.tree.map(np.array, executable([v.value for v in variables], rows, shared))

    return run


def stepwise(function: Callable[..., Any], rows: Any, shared: Any) -> Any:
    """Run a step one operation at a time, with its loops in Python."""
    token = _STEPWISE.set(True)
    try:
        return jax.tree.map(np.array, function(*jax.tree.map(jax.numpy.asarray, (rows, shared))))
    finally:
        _STEPWISE.reset(token)


def value_and_grad(function: Callable[[Any], tuple[Any, Any]], x: Any) -> tuple[Any, Any, Any]:
    """Return (values, extra, gradient of the sum of values) for `function(x) -> (values, extra)`."""
    values, pull_back, extra = jax.vjp(function, x, has_aux=True)
    return values, extra, pull_back(jax.numpy.ones_like(values))[0]


def vjp(function: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return `function(x)`, and a function from weights on it to their gradient, for many backward passes."""
    values, pull_back = jax.vjp(function, x)
    return values, lambda weights: pull_back(weights)[0]


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """Apply `body` to a structure of tensors while `condition` holds."""
    if not _STEPWISE.get():
        return jax.lax.while_loop(condition, body, state)
    state = jax.tree.map(jax.numpy.asarray, state)
    while condition(state):
        state = body(state)
    return state


def cond(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if _STEPWISE.get():  # it would be compiled anew each time
        return if_true() if test else if_false()
    return jax.lax.cond(test, if_true, if_false)


def erfinv(x: Any) -> Any:
    return keras.ops.erfinv(x)


def take_rows(x: Any, rows: Any) -> Any:
    return keras.ops.take(x, rows, axis=0)


def on_host(function: Callable[..., Any], x: Any, *others: Any) -> Any:
    """`function` on NumPy arrays, from inside a compiled step. It returns one like x."""
    if not any(isinstance(array, jax.core.Tracer) for array in (x, *others)):
        return jax.numpy.asarray(function(*map(np.asarray, (x, *others))))
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(lambda *arrays: function(*map(np.asarray, arrays)), like, x, *others)


def train_step_on(model: Any, step: Callable[..., Any], change: Callable[[Any], Any], *args: Any) -> Any:
    """Run Keras's `step(*args)` on `change(data)`, where `change` sees the current weights."""
    state, data = args
    with keras.StatelessScope(paired(model, state)) as scope:
        data = change(data)
    return step((state[0], [scope.get_current_value(one) for one in model.non_trainable_variables], *state[2:]), data)


def paired(model: Any, state: Any) -> list[tuple[Any, Any]]:
    """The variables, each with its value in the state of a training step or a test step."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    if len(state) == 4:
        groups.append(model.optimizer.variables if model.optimizer else [])
    groups.append(model.metrics_variables)
    return [pair for group, held in zip(groups, state, strict=True) for pair in zip(group, held, strict=True)]


def out_of_gradients(calls: list[Any], state: Any) -> None:
    """Make recorded calls readable in the step that has this state, though `jax.grad` made them.

    That traces nothing by itself: its tracers wrap the step's own values. Those of a loop or a `jit` stay out of reach.
    """
    own = {getattr(value, "_trace", None) for value in jax.tree.leaves(state)} | {None}

    def plain(value: Any) -> Any:
        return plain(value.primal) if isinstance(value, jax.core.Tracer) and hasattr(value, "primal") else value

    for call in calls:
        call.inputs, call.outputs = list(map(plain, call.inputs)), list(map(plain, call.outputs))
        call.reachable = all(getattr(value, "_trace", None) in own for value in call.inputs + call.outputs)


def predict_step(model: Any, x: Any) -> Any:
    state = tuple([v.value for v in group] for group in (model.trainable_variables, model.non_trainable_variables))
    return model.predict_step(state, keras.utils.pack_x_y_sample_weight(x))[0]


def gather(variable: Any, rows: Any) -> Any:
    """Rows of a large variable, without a copy of the rest."""
    return variable.value[rows]


def scatter(variable: Any, rows: Any, values: Any) -> None:
    variable.assign(variable.value.at[rows].set(values))


def scope_of(model: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def prompt_epochs() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def unreplicated(make: Callable[[], Any]) -> Any:
    return make()


def place_in_batch(rows: Any) -> tuple[Any, Any]:
    """A step sees the whole batch here, however it is spread over devices."""
    return 0, 1.0


def replicas() -> int:
    return 1


_LAYOUT = ("NHWC", "HWIO", "NHWC")
Pairs = tuple[tuple[int, int], ...]


def swaps(exact: bool) -> dict[str, Callable[..., Any]]:
    """What to wrap each of Keras's functions in. Values are always exact."""
    return {} if jax.default_backend() != "cpu" else {"conv": functools.partial(with_shortcut, _faster_convolution)}


def _faster_convolution(inputs: Any, kernel: Any, strides: Any, padding: str) -> Any:
    steps = tuple(np.broadcast_to(strides, 2).tolist())
    pads = tuple(lax.padtype_to_pads(inputs.shape[1:3], kernel.shape[:2], steps, padding.upper()))
    kernel = lax.stop_gradient(keras.ops.convert_to_tensor(kernel))
    return _convolved(inputs, kernel, inputs.shape[1:3], steps, pads, (1, 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4, 5))
def _convolved(x: Any, kernel: Any, sides: Any, steps: Any, pads: Pairs, spread: Any) -> Any:
    return lax.conv_general_dilated(x, kernel, steps, pads, spread, dimension_numbers=_LAYOUT)


def _forward(x: Any, kernel: Any, *settings: Any) -> tuple[Any, Any]:
    return _convolved(x, kernel, *settings), kernel


def _backward(sides: Any, steps: Any, pads: Pairs, spread: Any, kernel: Any, upstream: Any) -> tuple[Any, None]:
    """A convolution of the same kind, with the kernel mirrored, and the steps and the spread exchanged."""
    # The barrier keeps XLA from folding the transposition back into the layout.
    mirror = lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    mirrored_pads = tuple(
        (taps - 1 - before, (side - 1) * gap - (reached - 1) * step + before)
        for side, reached, taps, step, gap, (before, _) in zip(
            sides, upstream.shape[1:3], kernel.shape[:2], steps, spread, pads, strict=True
        )
    )
    return _convolved(upstream, mirror, upstream.shape[1:3], spread, mirrored_pads, steps), None


_convolved.defvjp(_forward, _backward)
