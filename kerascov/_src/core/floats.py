"""How far float32 arithmetic may stray from exact arithmetic."""

import math

#: Covers the numbers that are too small for float32, which a processor may take for 0.
TINY = 1e-30
_UNIT = 2.0**-24


def rounding(count: float) -> float:
    """The largest relative error of so many roundings in a row. A sum of n terms errs by this share of their sizes."""
    return count * _UNIT / (1 - count * _UNIT) if count * _UNIT < 1 else math.inf
