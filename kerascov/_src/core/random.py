"""Randomness that follows an input's index, so that batching does not change a result.

Each input has an int32 key. Numbers are hashes of (key, position), so they need no state, can be drawn
inside a compiled loop, and are the same on both backends.
"""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor, erfinv
from kerascov._src.core.errors import whole_number


def keys(seed: int, index: np.ndarray, purpose: str = "") -> np.ndarray:
    """A key for each input index. Different purposes get unrelated keys from one seed."""
    entropy = [whole_number("seed", seed, 0), *purpose.encode()]
    bits = np.asarray(index).astype(np.uint64) + np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(multiplier)
    return (bits >> np.uint64(32)).astype(np.uint32).view(np.int32)


def _hash(bits: Tensor) -> Tensor:
    # The lowbias32 constants of Chris Wellons; the masks make int32's arithmetic shift a logical one.
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32), (16, 1)):
        bits = (bits ^ (ops.right_shift(bits, shift) & ((1 << (32 - shift)) - 1))) * multiplier
    return bits


def fold(key: Tensor, counter: Tensor) -> Tensor:
    """Fresh keys from keys and a whole number (one, or one per input), such as a step count."""
    return _hash(_hash(ops.convert_to_tensor(key)) + ops.cast(counter, "int32"))


def key_of(x: Tensor) -> Tensor:
    """A key that follows each input's own values. A power of two scales them, so no rounding can change it."""
    count = math.prod(x.shape[1:])
    whole = ops.cast(ops.floor(ops.reshape(x, (-1, count)) * 1024.0), "int32")
    return ops.cast(ops.sum(whole * _hash(ops.arange(1, count + 1, dtype="int32")), axis=1), "int32")


def uniform(key: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Numbers strictly between 0 and 1, shaped (inputs, *shape)."""
    positions = _hash(ops.arange(1, math.prod(shape) + 1, dtype="int32"))
    bits = _hash(ops.expand_dims(key, 1) ^ positions) & (2**23 - 1)
    return ops.reshape((ops.cast(bits, "float32") + 0.5) * 2.0**-23, (-1, *shape))


def normal(key: Tensor, shape: Sequence[int] = ()) -> Tensor:
    return math.sqrt(2) * erfinv(2 * uniform(key, shape) - 1)


def signs(key: Tensor, shape: Sequence[int] = ()) -> Tensor:
    return ops.sign(uniform(key, shape) - 0.5)


def integers(key: Tensor, stop: Tensor) -> Tensor:
    """One whole number per input, from 0 up to but not including `stop`."""
    stop = ops.cast(stop, "int32")
    return ops.minimum(ops.cast(uniform(key) * ops.cast(stop, "float32"), "int32"), stop - 1)


class Draws:
    """Random numbers with a row per input. Each call gives new ones."""

    def __init__(self, key: Tensor) -> None:
        self._key, self._calls = key, 0

    def uniform(self, shape: Sequence[int] = ()) -> Tensor:
        """Between 0 and 1, shaped (inputs, *shape)."""
        return uniform(self._next(), tuple(shape))

    def normal(self, shape: Sequence[int] = ()) -> Tensor:
        return normal(self._next(), tuple(shape))

    def integers(self, stop: Tensor) -> Tensor:
        """One for each input, from 0 up to but not including `stop`."""
        return integers(self._next(), stop)

    def _next(self) -> Tensor:
        self._calls += 1
        return fold(self._key, self._calls)
