"""The promises of a threat."""

from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats import base
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.problem.threats.promises import broken_promise


def check_threat(threat: ThreatModel, x: Any) -> None:
    """Check on a few clean inputs that a threat compiles, treats each input by itself, and agrees with itself.

    A broken promise raises an `AssertionError` that names it. The threat must be one on arrays of numbers.

    Example:
        ```python
        kc.testing.check_threat(threat, x)
        ```
    """
    if base.check_threat(threat).encoding is not None:
        raise InputError(f"check_threat takes threats on arrays of numbers. To try {threat!r}, look at its sample(x).")
    x0 = np.asarray(x, np.float32)
    threat.check_inputs(x0)
    if fault := broken_promise(threat, x0, strict=True):
        raise AssertionError(f"{threat!r} {fault}")
