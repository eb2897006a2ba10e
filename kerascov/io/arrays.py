"""Arrays from .npz, .npy and IDX files. Sizes are checked before anything is unpacked, and pickles never load."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from kerascov.core.errors import InputError

MOST_BYTES = 8_000_000_000
_INPUTS = ("x", "images", "image", "imgs", "inputs", "input", "data", "features")
_LABELS = ("y", "labels", "label", "targets", "target", "classes")
SPLITS = {"test": ("test", "t10k", "testing", "val", "valid", "validation"), "train": ("train", "training")}
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile)


def check_size(name: Any, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"{name} unpacks to {size / 1e9:,.1f} GB, over the limit of {MOST_BYTES / 1e9:g} GB. Use a part of it."
        )


def kind_of(path: Path) -> str | None:
    """ "npz", "npy" or "idx", by the contents."""
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(path) as file:
                start = file.read(4)
        except _DAMAGE:
            return None
    elif start.startswith((b"PK", b"\x93NUMPY")):
        return "npz" if start.startswith(b"PK") else "npy"
    return "idx" if len(start) > 3 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES else None


def read_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            return (_npy if kind_of(path) == "npy" else _idx)(file, path)  # type: ignore[arg-type]
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def read_archive(path: Path, split: str) -> tuple[np.ndarray, np.ndarray | None, str] | None:
    """(x, y, their keys) of the "test" or the "train" part, or for "" of the unnamed one."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
            if not members:
                raise InputError(f"{path} is a zip archive with no arrays in it. If it holds images, unpack it first.")
            keys = _keys(list(members), split)
            if keys is None:
                if not any(_keys(list(members), other) for other in ("", *SPLITS)):
                    raise InputError(f"{path} has the keys {list(members)}. Name the inputs 'x' and the labels 'y'.")
                return None
            x, *y = (_npy(archive.open(members[key]), f"{path}[{key!r}]") for key in keys)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error
    return x, y[0] if y else None, ", ".join(keys)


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


def _npy(file: IO[bytes], name: Any) -> np.ndarray:
    formats = np.lib.format
    shape, _, dtype = (
        formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    )(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are never loaded. Save it as one array of numbers."
        )
    check_size(name, math.prod(shape) * dtype.itemsize)
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


def _idx(file: IO[bytes], name: Any) -> np.ndarray:
    _, code, rank = struct.unpack(">HBB", file.read(4))
    shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_IDX_TYPES[code])
    check_size(name, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def labels_beside(path: Path) -> Path | None:
    """As y_test.npy lies beside x_test.npy, and t10k-labels-idx1-ubyte beside t10k-images-idx3-ubyte."""
    for inputs in _INPUTS:
        for labels in (*_LABELS, "Y"):
            name = re.sub(rf"(?i)(?<![a-z]){inputs}(?![a-z])", labels, path.name).replace("idx3", "idx1")
            if name != path.name.replace("idx3", "idx1") and path.with_name(name).is_file():
                return path.with_name(name)
    return None
