"""Files that are whole or absent, carry a format version, and hold no pickle."""

import contextlib
import csv
import json
import math
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from kerascov._src.core.errors import InputError, warn

PathLike: TypeAlias = str | os.PathLike[str]
_HEADER = "kerascov"
# Apostrophes count too, or a cell that begins with '= could not be told from a marked one.
_FORMULA = re.compile(r"^(?='*[\s\ufeff\u200b=+\-@＝＋－＠])")
_SPACE_AT_END = re.compile(r"([\s\ufeff\u200b]'*)\Z")  # which a reader would trim


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` once the block succeeds."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give the name of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        yield draft
        publish(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, target: Path) -> Path:
    """Rename finished work, and return where it is: beside the target, if a folder has taken that place."""
    try:
        os.replace(draft, target)
    except OSError:
        if not os.path.lexists(target):
            raise
        beside = draft.rename(target.with_stem(f"{target.stem}-{uuid.uuid4().hex[:8]}"))
        warn(f"{target} could not be replaced, so the result is in {beside}.")
        return beside
    return target


def changed_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def save_table(path: PathLike, columns: Mapping[str, Any]) -> None:
    """Write a CSV file in which text stays text: it is quoted, and what a spreadsheet would run is marked."""

    def cell(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        return _SPACE_AT_END.sub(r"\1'", _FORMULA.sub("'", value)) if isinstance(value, str) else value

    with atomic(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="replace") as file:
        # Only the header ends in CR LF. No other writer mixes line ends, so that tells our marks from a user's text.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerow(cell(str(name)) for name in columns)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(cell, row) for row in zip(*columns.values(), strict=True))


def unmarked(cell: str) -> str:
    """A text of `save_table`'s file, as it was given."""
    cell = cell[:-1] if cell.endswith("'") and _SPACE_AT_END.search(cell) else cell
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def save_arrays(path: PathLike, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write arrays and a JSON header as one `.npz` file."""
    text = json.dumps({"kind": kind, "version": version, "header": header})
    contents: dict[str, Any] = {name: np.asarray(array) for name, array in {**arrays, _HEADER: text}.items()}
    for name, array in contents.items():
        if array.dtype.hasobject:
            raise InputError(f"{name!r} holds Python objects, which cannot be saved. Use a numeric array.")
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **contents)


def load_arrays(
    path: PathLike, kind: str, version: int, arrays: bool = True
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Read (header, arrays) from a file of `save_arrays`, of format `version` or older. The arrays are optional."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            contents = {name: archive[name] for name in (archive if arrays else [_HEADER])}
        stored = json.loads(str(contents.pop(_HEADER)))
        found_kind, found_version, header = stored["kind"], stored["version"], stored["header"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not a {kind} file saved by kerascov.") from error
    if found_kind != kind:
        raise InputError(f"{path} is a {found_kind} file, not a {kind} file.")
    if found_version > version:
        raise InputError(
            f"{path} has format version {found_version}; this kerascov reads up to {version}. Upgrade kerascov."
        )
    return header, contents


_ARRAY = "__array__"


def save_nest(path: PathLike, kind: str, version: int, nest: Any, **large: np.ndarray) -> None:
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
    save_arrays(path, kind, version, header, {**large, "block": np.frombuffer(block, np.uint8)})


def load_nest(path: PathLike, kind: str, version: int) -> tuple[Any, dict[str, np.ndarray]]:
    header, large = load_arrays(path, kind, version)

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
