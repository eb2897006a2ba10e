"""How a check reports."""

from typing import Any

import numpy as np
from keras import tree


def expect(subject: Any, holds: Any, otherwise: str) -> None:
    if not np.all(holds):
        raise AssertionError(f"{subject!r} {otherwise}")


def alike(a: Any, b: Any, share: float = 1.0) -> bool:
    """Whether at least this share of the values in two nests of arrays agree up to rounding."""

    def agree(u: np.ndarray, v: np.ndarray) -> bool:
        if u.shape != v.shape or not u.size:
            return u.shape == v.shape
        return np.mean(np.isclose(u, v, 1e-4, 1e-4, True) if u.dtype.kind == "f" else u == v) >= share

    return all(agree(np.asarray(u), np.asarray(v)) for u, v in zip(tree.flatten(a), tree.flatten(b), strict=True))
