"""How finely the device multiplies float32 numbers. Recent GPUs keep 10 of an operand's 23 bits, and TPUs 7.

JAX reads its setting while tracing. TensorFlow reads it when an ordinary kernel runs, but under XLA only when a
function is first called. So a trace keeps the arithmetic of its first call, and `compile` holds one for each.
"""

import contextlib
from collections.abc import Iterator

from kerascov._src.backend.native import native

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
