"""Convolutions whose gradients stay fast inside a loop on a CPU, where XLA only has a kernel for one layout."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax import lax

from kerascov._src.backend.convolution import with_shortcut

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
