"""Order a test suite by coverage, and score an order by how soon it finds the faults."""

from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, warn

_ITEMS_AT_ONCE = 64  # below 256, so that a count fits a byte
_LOWEST_BITS = np.uint64(0x0101010101010101)
_BITS_IN_BYTE = np.unpackbits(np.arange(256, dtype="uint8")[:, None], axis=1).sum(axis=1, dtype="uint8")


def ctm(scores: Any) -> np.ndarray:
    """Order a test suite by the coverage-total method: the inputs that cover most by themselves come first.

    Args:
        scores: A number per input, or boolean profiles shaped (inputs, items), whose sizes are the scores.

    Returns:
        The inputs' indices by falling score. Ties go to the lower index and NaN comes last.

    Example:
        ```python
        order = kc.coverage.ctm(kc.coverage.Tracker(model, "nc").profiles(x))
        ```
    """
    scores = np.asarray(scores)
    if scores.ndim > 1:
        scores = count_bits(pack(scores))
    if scores.ndim != 1 or scores.dtype.kind not in "fiub":
        raise InputError(f"scores must hold one number per input; got {scores.dtype} of shape {scores.shape}.")
    return np.argsort(-scores.astype("float64"), kind="stable")


def cam(profiles: Any, scores: Any = None) -> np.ndarray:
    """Order a test suite by the coverage-additional method: each pick covers the most items still uncovered.

    Args:
        profiles: Booleans shaped (inputs, items), as `Tracker.profiles` returns them.
        scores: Once nothing more can be covered, the rest follow by these, highest first. By default they are the sizes
            of the profiles.

    Returns:
        The inputs' indices, in the order to test them.

    Example:
        ```python
        order = kc.coverage.cam(kc.coverage.Tracker(model, "nc").profiles(x))
        ```
    """
    return cam_packed(pack(profiles), scores)


def cam_packed(words: np.ndarray, scores: Any = None) -> np.ndarray:
    gains = count_bits(words).astype("int32")
    if scores is not None and np.shape(scores) != gains.shape:
        raise InputError(f"There are {len(gains)} profiles, but scores has shape {np.shape(scores)}.")
    fallback = ctm(gains if scores is None else scores)
    # No gain is ever recounted: when an item is covered, the inputs that hold it each lose one.
    # Coverage profiles overlap so much that re-evaluating stale gains lazily does several times more work.
    packed = words.view("uint8")
    columns = _columns(packed)
    uncovered = np.full(packed.shape[1], 255, "uint8")
    picks = []
    while len(gains) and gains[best := gains.argmax()]:
        picks.append(best)
        new = packed[best] & uncovered
        uncovered ^= new
        items = np.unpackbits(new).view(bool).nonzero()[0]
        for at in range(0, len(items), _ITEMS_AT_ONCE):
            gains -= _holders(columns, items[at : at + _ITEMS_AT_ONCE])[: len(gains)]
    return np.concatenate([np.array(picks, "int64"), fallback[~np.isin(fallback, picks)]])


def _columns(packed: np.ndarray) -> np.ndarray:
    """The bytes transposed, so that a word holds the same byte of eight inputs."""
    columns = np.zeros((packed.shape[1], -(-len(packed) // 8) * 8), "uint8")
    for at in range(0, len(packed), 128):  # in strips that fit the cache
        strip = packed[at : at + 128]
        columns[:, at : at + len(strip)] = strip.T
    return columns.view("uint64")


def _holders(columns: np.ndarray, items: np.ndarray) -> np.ndarray:
    """How many of `items` each input holds. Eight inputs are counted at once, in the bytes of one word."""
    lanes = columns.take(items >> 3, axis=0)
    lanes >>= (7 - (items & 7)).astype("uint64")[:, None]
    lanes &= _LOWEST_BITS
    return np.add.reduce(lanes, axis=0).view("uint8")


def apfd(order: Any, faults: Any) -> float:
    """Score an order of tests by how soon it finds the faults: the average percentage of faults detected.

    Args:
        order: A permutation of the inputs' indices.
        faults: A boolean per input, true where the model is wrong.

    Returns:
        A share, which is about 0.5 for a random order and higher for a better one. It is NaN without any fault.

    Example:
        ```python
        order = kc.coverage.Tracker(model, "nc").prioritize(x)
        kc.coverage.apfd(order, model.predict(x).argmax(axis=1) != y)
        ```
    """
    order, faults = np.asarray(order), np.asarray(faults)
    if faults.ndim != 1 or not np.isin(faults, (0, 1)).all():
        raise InputError("faults must hold one boolean per input, such as predicted != labels.")
    count = len(faults)
    if order.shape != faults.shape or not np.array_equal(np.sort(order), np.arange(count)):
        raise InputError(f"order must be a permutation of 0 to {count - 1}, naming each input once.")
    ranks = np.flatnonzero(faults[order.astype("int64")]) + 1
    if not len(ranks):
        warn(f"APFD is NaN: 0 of the {count} inputs are faults.")
        return float("nan")
    return float(1 - ranks.mean() / count + 0.5 / count)


def pack(profiles: Any) -> np.ndarray:
    """Boolean profiles as rows of 64-bit words."""
    profiles = np.asarray(profiles)
    if profiles.dtype != bool or profiles.ndim < 2:
        raise InputError(
            f"profiles must be booleans of shape (inputs, items); got {profiles.dtype} of shape "
            f"{profiles.shape}. Tracker.profiles returns them."
        )
    packed = np.packbits(profiles.reshape(len(profiles), int(np.prod(profiles.shape[1:]))), axis=1)
    words = np.zeros((len(packed), -(-packed.shape[1] // 8)), "uint64")
    words.view("uint8")[:, : packed.shape[1]] = packed
    return words


def count_bits(words: np.ndarray) -> np.ndarray:
    if hasattr(np, "bitwise_count"):
        return np.bitwise_count(words).sum(axis=1, dtype="int64")
    return _BITS_IN_BYTE[np.ascontiguousarray(words).view("uint8")].sum(axis=1, dtype="int64")
