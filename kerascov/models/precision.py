"""How far two correct passes may differ, given the model and the arithmetic in use."""

from typing import Any

from kerascov.backend import arithmetic
from kerascov.models.checks import computes_in_16_bits

#: On an output, relative above 1.
TF32_TOLERANCE = 2e-2


def tolerance(model: Any, in_float32: float = 1e-3, in_16_bits: float = 3e-2) -> float:
    """What a comparison should allow for rounding. Under `backend.full_precision`, TF32 is not in use."""
    bits = arithmetic.operand_bits()
    half = in_16_bits if computes_in_16_bits(model) else 0.0
    # Each bit that an operand loses doubles the error.
    rounded = TF32_TOLERANCE * 2.0 ** (arithmetic.TF32_BITS - bits) if bits < arithmetic.FLOAT32_BITS else 0.0
    return max(in_float32, half, rounded)


def output_tolerance(model: Any) -> float:
    """What to allow on an output of the model, relative for values above 1."""
    return tolerance(model, in_16_bits=2e-2)
