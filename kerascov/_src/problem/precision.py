"""How far two correct passes may differ, given the model and the arithmetic in use."""

from typing import Any

from kerascov._src.backend import arithmetic
from kerascov._src.problem.checks import computes_in_16_bits

#: On an output, relative above 1. Emulated TF32 moves a ResNet-20's probabilities by up to 0.008, its logits by 0.021.
TF32_TOLERANCE = 3e-2
_TF32_MARGIN = 1e-2  # it moves the lead of that model's first class by up to 0.005 of the largest logit


def tolerance(model: Any, in_float32: float = 1e-3, in_16_bits: float = 3e-2) -> float:
    """What a comparison should allow for rounding. Under `backend.full_precision`, TF32 is not in use."""
    return max(in_16_bits if computes_in_16_bits(model) else in_float32, TF32_TOLERANCE * _coarseness())


def output_tolerance(model: Any) -> float:
    """What to allow on an output of the model, relative for values above 1."""
    return tolerance(model, in_16_bits=2e-2)


def margin() -> float:
    """The share of the largest logit by which a class must lead for the device's rounding to leave it first."""
    return _TF32_MARGIN * _coarseness()


def _coarseness() -> float:
    """0 in float32 and 1 in TF32. Each further bit that an operand loses doubles the error."""
    return 2.0 ** (arithmetic.TF32_BITS - arithmetic.operand_bits()) if arithmetic.uses_tf32() else 0.0
