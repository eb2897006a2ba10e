"""All that differs between TensorFlow and JAX. Internal."""

from kerascov._src.backend.cache import memo
from kerascov._src.backend.calling import (
    MEASURING,
    OutputActivation,
    call,
    fast_kernels,
    output_activations_recorded,
    rounds_otherwise,
    without_cudnn,
)
from kerascov._src.backend.compiled import Compiled, compile, narrowed
from kerascov._src.backend.layers import layers_of
from kerascov._src.backend.running import NAME, Tensor, by_case, full_precision, native, uses_tf32

value_and_grad = native.value_and_grad
vjp = native.vjp
while_loop = native.while_loop
on_host = native.on_host
erfinv = native.erfinv
take_rows = native.take_rows
train_step_on = native.train_step_on
accelerators = native.accelerators
share_gpu = native.share_gpu

__all__ = [
    "MEASURING",
    "NAME",
    "Compiled",
    "OutputActivation",
    "Tensor",
    "accelerators",
    "by_case",
    "call",
    "compile",
    "erfinv",
    "fast_kernels",
    "full_precision",
    "layers_of",
    "memo",
    "narrowed",
    "on_host",
    "output_activations_recorded",
    "rounds_otherwise",
    "share_gpu",
    "take_rows",
    "train_step_on",
    "uses_tf32",
    "value_and_grad",
    "vjp",
    "while_loop",
    "without_cudnn",
]
