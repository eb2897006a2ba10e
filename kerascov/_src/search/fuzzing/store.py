"""Where cases wait during a run: in memory at first, then in a temporary file."""

import hashlib
import math
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

MEMORY_BYTES = 64 << 20
_SPOOLED_BYTES = 4 << 20
_COLUMNS = {"seed_index": "int64", "predicted": "int32", "l2": "float32", "linf": "float32", "changes": "object"}


def digest(array: np.ndarray) -> int:
    """63 bits that identify an array's values. Adding 0 makes -0.0 equal to 0.0."""
    data = (array + 0).tobytes() if array.dtype.kind == "f" else repr(array.tolist()).encode()
    return int.from_bytes(hashlib.sha1(data, usedforsecurity=False).digest()[:8], "little") >> 1


def salted(values: np.ndarray, salt: int) -> int:
    """The salt may be the digest of these very values, as for a table, so the two must not cancel."""
    return (digest(values) + salt) % 2**63


def stacked(rows: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Rows as one array, which is mapped from a temporary file if it is large."""
    if np.dtype(dtype).hasobject or math.prod(shape) * np.dtype(dtype).itemsize <= MEMORY_BYTES:
        return np.array(list(rows), dtype).reshape(shape)
    with tempfile.TemporaryFile() as file:
        for row in rows:
            file.write(row.tobytes())
        file.flush()
        return np.memmap(file, dtype, "c", shape=shape)


class Store:
    """Distinct cases, each with its seed, prediction, distances and the changes that made it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._row_bytes = shape, 4 * math.prod(shape)
        self._file = tempfile.SpooledTemporaryFile(_SPOOLED_BYTES)  # noqa: SIM115 (the run closes it)
        self._seen: set[int] = set()
        self._facts: list[tuple[Any, ...]] = []

    def __len__(self) -> int:
        return len(self._facts)

    def add(self, x: np.ndarray, *columns: np.ndarray, salts: np.ndarray) -> None:
        """Keep the new rows. Equal rows with different `salts` (their other inputs) are different cases."""
        self._file.seek(len(self) * self._row_bytes)
        for row, salt, *facts in zip(x, salts.tolist(), *(column.tolist() for column in columns), strict=True):
            key = salted(row, salt)
            if key not in self._seen:
                self._seen.add(key)
                self._file.write(row.tobytes())
                self._facts.append(tuple(facts))  # last, so that an interrupt leaves no half row

    def arrays(self) -> dict[str, np.ndarray]:
        """`x` and the columns, by seed and then in the order found, whatever order the seeds ran in."""
        columns = {
            name: np.array([facts[i] for facts in self._facts], dtype)
            for i, (name, dtype) in enumerate(_COLUMNS.items())
        }
        order = np.argsort(columns["seed_index"], kind="stable")
        x = stacked(map(self._row, order.tolist()), (len(self), *self._shape), "float32")
        return {"x": x, **{name: column[order] for name, column in columns.items()}}

    def restore(self, arrays: dict[str, np.ndarray], salts: np.ndarray) -> None:
        arrays = {"changes": np.full(len(arrays["x"]), ""), **arrays}  # format 1 has none
        self.add(arrays["x"], *(arrays[name] for name in _COLUMNS), salts=salts[arrays["seed_index"]])

    def close(self) -> None:
        self._file.close()

    def _row(self, position: int) -> np.ndarray:
        self._file.seek(position * self._row_bytes)
        return np.frombuffer(self._file.read(self._row_bytes), "float32")
