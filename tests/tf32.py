"""A GPU that multiplies in TF32, emulated on the CPU.

Only the device is made up: the backend's real setting decides whether operands are rounded. It is read while tracing,
so a compiled function keeps its arithmetic as it does under XLA. Build or load the model inside the emulation.
"""

import contextlib
import importlib
import sys

import keras
import pytest
from keras import ops

from kerascov._src import backend

_PRODUCTS = {"numpy": ("matmul", "einsum"), "nn": ("conv", "depthwise_conv", "conv_transpose")}


def rounded(x):
    """To the nearest number with 10 bits of mantissa. Gradients pass through."""
    x = ops.convert_to_tensor(x)
    if keras.backend.standardize_dtype(x.dtype) != "float32":
        return x
    if backend.NAME == "jax":
        bitcast = importlib.import_module("jax").lax.bitcast_convert_type
    else:
        bitcast = importlib.import_module("tensorflow").bitcast
    bits = ops.bitwise_and(bitcast(ops.stop_gradient(x), "int32") + 0x1000, ops.array(-0x2000, "int32"))
    return bitcast(bits, "float32") + (x - ops.stop_gradient(x))


def _rounding(product, operands):
    def in_tf32(*args, **kwargs):
        args = list(args)
        if backend.uses_tf32():
            args[operands] = map(rounded, args[operands])
        return product(*args, **kwargs)

    return in_tf32


@contextlib.contextmanager
def emulated():
    """The backend reports TF32, and Keras's products round their operands, except under `full_precision`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.native, "device_bits", lambda: 10)
        patch.setenv("KERASCOV_FAST_KERNELS", "0")  # they are for CPUs
        for part, names in _PRODUCTS.items():
            root = f"keras.src.backend.{backend.NAME}"
            module = sys.modules.get(f"{root}.ops.{part}") or sys.modules[f"{root}.{part}"]
            for name in names:
                operands = slice(1, None) if name == "einsum" else slice(2)
                patch.setattr(module, name, _rounding(getattr(module, name), operands))
        yield


@pytest.fixture
def tf32():
    with emulated():
        yield
