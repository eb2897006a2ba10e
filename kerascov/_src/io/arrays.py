"""Arrays from .npz, .npy and IDX files. Sizes are checked before anything is unpacked, and pickles never load."""

import contextlib
import gzip
import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from kerascov._src.core.errors import InputError

MOST_BYTES = 8_000_000_000
_MOST_HEADER_BYTES = 1 << 16
_INPUTS = ("x", "images", "image", "imgs", "inputs", "input", "data", "features")
_LABELS = ("y", "labels", "label", "targets", "target", "classes")
SPLITS = {"test": ("test", "t10k", "testing", "val", "valid", "validation"), "train": ("train", "training")}
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile)


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    def size_as(self, dtype: Any) -> int:
        """In bytes, as stored or converted to `dtype`, whichever is more."""
        return math.prod(self.shape) * max(self.dtype.itemsize, np.dtype(dtype).itemsize)


def check_size(name: Any, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"{name} unpacks to {size / 1e9:,.1f} GB, over the limit of {MOST_BYTES / 1e9:g} GB. Use a part of it."
        )


def kind_of(path: Path) -> str | None:
    """ "npz", "npy" or "idx", by the contents."""
    try:
        with _opened(path) as file:
            start = file.read(6)
    except _DAMAGE:
        return None
    if start.startswith((b"PK", b"\x93NUMPY")) and not isinstance(file, gzip.GzipFile):
        return "npz" if start.startswith(b"PK") else "npy"
    return "idx" if len(start) > 3 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES else None


def header_of(path: Path) -> Header:
    """Of an .npy or IDX file."""
    with _damage_explained(path), _opened(path) as file:
        return _npy_header(file, path) if kind_of(path) == "npy" else _idx_header(file)


def check_inputs(name: Any, header: Header) -> None:
    if not header.shape or not header.shape[0] or header.dtype.kind not in "biuf":
        raise InputError(f"{name} holds no rows of numbers: its shape is {header.shape}, of type {header.dtype}.")
    check_size(f"{name}, as float32,", header.size_as(np.float32))


def check_labels(name: Any, shape: tuple[int, ...], inputs: int) -> None:
    if shape[:1] != (inputs,):
        raise InputError(f"{name} has {inputs:,} inputs, but the labels have shape {shape}.")


def read_array(path: Path) -> np.ndarray:
    header = header_of(path)
    check_size(path, header.size_as(np.float32))
    with _damage_explained(path), _opened(path) as file:
        if kind_of(path) == "npy":
            return np.lib.format.read_array(file, allow_pickle=False)
        _idx_header(file)
        return np.frombuffer(file.read(header.size_as(header.dtype)), header.dtype).reshape(header.shape)


def read_archive(path: Path, split: str) -> tuple[np.ndarray, np.ndarray | None, str] | None:
    """(x, y, their keys) of the "test" or the "train" part, or for "" of the unnamed one."""
    with _damage_explained(path), zipfile.ZipFile(path) as archive:
        members = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
        if not members:
            raise InputError(f"{path} is a zip archive with no arrays in it. If it holds images, unpack it first.")
        keys = _keys(list(members), split)
        if keys is None:
            if not any(_keys(list(members), other) for other in ("", *SPLITS)):
                raise InputError(f"{path} has the keys {list(members)}. Name the inputs 'x' and the labels 'y'.")
            return None
        inputs, *labels = (_npy_header(archive.open(members[key]), f"{path}[{key!r}]") for key in keys)
        check_inputs(f"{path}[{keys[0]!r}]", inputs)
        if labels:
            check_size(path, inputs.size_as(np.float32) + labels[0].size_as(np.float32))
            check_labels(path, labels[0].shape, inputs.shape[0])
        x, *y = (np.lib.format.read_array(archive.open(members[key]), allow_pickle=False) for key in keys)
    return x, y[0] if y else None, ", ".join(keys)


def check_archive(path: Path) -> None:
    """Refuse an .npz whose arrays are too large to be read all together."""
    with _damage_explained(path), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        check_size(path, sum(_npy_header(archive.open(name), path).size_as(np.uint8) for name in names))


def _keys(keys: list[str], split: str) -> list[str] | None:
    plain = {re.sub(r"[\W_]", "", key.lower()): key for key in keys}
    for word in SPLITS.get(split, ("",)):
        x, y = (
            [plain[k] for name in names for k in (name + word, word + name) if k in plain][:1]
            for names in (_INPUTS, _LABELS)
        )
        if x:
            return x + y
    return sorted(keys) if not split and (len(keys) == 1 or sorted(keys) == ["arr_0", "arr_1"]) else None


def _opened(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


@contextlib.contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def _npy_header(file: IO[bytes], name: Any) -> Header:
    # NumPy would read as long a header as the file claims to have, and only then refuse it.
    start, formats = io.BytesIO(file.read(_MOST_HEADER_BYTES)), np.lib.format
    shape, _, dtype = (
        formats.read_array_header_1_0 if formats.read_magic(start) == (1, 0) else formats.read_array_header_2_0
    )(start)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are never loaded. Save it as one array of numbers."
        )
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return Header(shape, dtype)


def _idx_header(file: IO[bytes]) -> Header:
    _, code, rank = struct.unpack(">HBB", file.read(4))
    return Header(struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_IDX_TYPES[code]))


def labels_beside(path: Path) -> Path | None:
    """As y_test.npy lies beside x_test.npy, and t10k-labels-idx1-ubyte beside t10k-images-idx3-ubyte."""
    for inputs in _INPUTS:
        for labels in (*_LABELS, "Y"):
            name = re.sub(rf"(?i)(?<![a-z]){inputs}(?![a-z])", labels, path.name).replace("idx3", "idx1")
            if name != path.name.replace("idx3", "idx1") and path.with_name(name).is_file():
                return path.with_name(name)
    return None
