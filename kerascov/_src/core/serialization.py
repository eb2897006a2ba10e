"""Nests of dicts, lists, arrays and plain values as JSON plus one block of bytes."""

import math
from typing import Any

import numpy as np

from kerascov._src.core import storage
from kerascov._src.core.errors import InputError

_ARRAY = "__array__"


def save(path: storage.PathLike, kind: str, version: int, nest: Any, **large: np.ndarray) -> None:
    """`large` arrays are written as they are, so one that is mapped from disk is never copied whole."""
    block = bytearray()

    def pack(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            array = item.astype(str) if item.dtype.hasobject else item
            block.extend(array.tobytes())
            return {_ARRAY: [array.dtype.str, array.shape, len(block) - array.nbytes]}
        if isinstance(item, dict):
            return {key: pack(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [pack(value) for value in item]
        return item.item() if isinstance(item, np.generic) else item

    header = {"nest": pack(nest)}
    storage.save_arrays(path, kind, version, header, {**large, "block": np.frombuffer(block, np.uint8)})


def load(path: storage.PathLike, kind: str, version: int) -> tuple[Any, dict[str, np.ndarray]]:
    header, large = storage.load_arrays(path, kind, version)

    def unpack(item: Any) -> Any:
        if isinstance(item, dict) and _ARRAY in item:
            dtype, shape, start = item[_ARRAY]
            return np.frombuffer(large["block"].data, dtype, math.prod(shape), start).reshape(shape).copy()
        if isinstance(item, dict):
            return {key: unpack(value) for key, value in item.items()}
        return [unpack(value) for value in item] if isinstance(item, list) else item

    try:
        return unpack(header["nest"]), large
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged {kind} file.") from error
