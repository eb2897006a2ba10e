"""A data set from whatever files hold it: raw values, with the labels and names found beside them."""

import dataclasses
import re
import unicodedata
from collections import Counter
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.io import arrays, columns, images, signals, tables
from kerascov._src.io.columns import Dataset, Request

_TEXT = (".csv", ".tsv", ".txt", ".data")
_PART_WORDS = {"set", "data", "dataset", "images", "imgs", "split", "dir"}


def read(path: Path, request: Request, splits: tuple[str, ...] = ("test", "", "train")) -> Dataset | None:
    """The first of `splits` that the path has; "" is data that is not split."""
    if not path.exists():
        raise InputError(f"There is no data at {path}.")
    if (request.text or request.fields) and not is_table(path):
        taken = "text" if request.text else f"the columns {', '.join(request.fields or ())}"
        raise InputError(f"The model takes {taken}, so it needs a CSV file, and {path} is none.")
    found = next(filter(None, (_split(path, request, split) for split in splits)), None)
    if found is not None and request.labels is not None and found.names is None:
        y, names = _labels(request.labels, request, found.source, len(found.x))
        found = dataclasses.replace(found, y=y, label_names=names)
    return found


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TEXT and path.is_file() and not arrays.kind_of(path)


def kind_of_signal(path: Path, request: Request) -> str | None:
    """The threat that suits the data, if that is a table of readings or a folder of WAV files."""
    if request.text or request.fields or len(request.shape or ()) not in (1, 2):
        return None
    if is_table(path):
        return "sensor_faults" if signals.channels_in(tables.read(path), request) else None
    return "audio" if path.is_dir() and signals.has_sounds(path) else None


def feature_names(path: Path, request: Request) -> list[str] | None:
    """In the order of a table's header. None if the path is no table of features with one."""
    if not is_table(path) or not (table := tables.read(path)).header:
        return None
    return [table.names[at] for at in signals.channels_in(table, request) or columns.features(table, request)[0]]


def _split(path: Path, request: Request, split: str) -> Dataset | None:
    if path.is_dir():
        return _folder(path, request, split)
    kind = arrays.kind_of(path)
    if kind == "npz":
        found = arrays.read_archive(path, split)
        return found and Dataset(found[0], found[1], f"{path} ({found[2]})", files=[path])
    if split:
        return None
    if kind:
        arrays.check_inputs(path, header := arrays.header_of(path))
        beside = None if request.labels else arrays.labels_beside(path)
        source = f"{path} and {beside.name}" if beside else str(path)
        y = _labels(beside, request, source, header.shape[0])[0] if beside else None
        return Dataset(arrays.read_array(path), y, source, files=[path, beside] if beside else [path])
    if path.suffix.lower() in images.SUFFIXES:
        return _of_files(path.parent, [path], None, request)
    if path.suffix.lower() in _TEXT:
        return _of_table(path, request)
    raise InputError(f"{path} is not .npz, .npy, IDX or CSV data, nor a folder of images. Pickles are never loaded.")


def _folder(folder: Path, request: Request, split: str) -> Dataset | None:
    children = sorted(child for child in folder.iterdir() if not images.is_stray(child.name))
    if request.masks is not None and (pair := _images_and_masks(folder, children, request)):
        return None if split else _masked(*pair, request)
    sheets = [request.labels] if request.labels else [c for c in children if c.suffix.lower() in (".csv", ".tsv")]
    parts = _parts(children)
    if not split:
        return None if parts else _images(folder, sheets, request)
    word = next((word for word in arrays.SPLITS[split] if word in parts), None)
    if word is None or parts[word].is_file():
        return None if word is None else _split(parts[word], request, "")
    own = [sheet for sheet in sheets if len(sheets) == 1 or word in sheet.name.lower()]
    found: Dataset | None
    if own and request.masks is None:
        found = _images(parts[word], own, request)
    else:  # unpacking an archive often puts a part inside a folder of its name
        found = _folder(parts[word], request, "") or _folder(parts[word], request, split)
    trained = next((parts[name] for name in arrays.SPLITS["train"] if name in parts and parts[name].is_dir()), None)
    # The training folders gave the classes their numbers, and a test part may lack some.
    if found and found.by_folder and trained and set(found.classes or ()) < set(_class_folders(trained)):
        return dataclasses.replace(found, classes=_class_folders(trained))
    return found


def _parts(children: list[Path]) -> dict[str, Path]:
    """The training and test parts among a folder's contents, by the word that tells each."""
    folders, every = [child for child in children if child.is_dir()], set(sum(arrays.SPLITS.values(), ()))
    parts: dict[str, Path] = {}
    for child in children:
        words = set(re.findall(r"t10k|[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", child.name).lower()))
        words = {re.sub(r"(?<=.)(set|data)$", "", word) for word in words}
        if len(told := words & every) != 1:
            continue
        if child.is_file():
            is_part = bool(words & {"images", "x"} and arrays.kind_of(child))
        else:  # "test tube" is a class, unless it has class folders of its own
            is_part = words - told <= _PART_WORDS or bool(_class_folders(child))
        if is_part and parts.setdefault(min(told), child) != child and child.is_dir():
            raise InputError(f"Both {parts[min(told)]} and {child} seem to be that part of the data. Name one folder.")
    if sum(part.is_dir() for part in parts.values()) < min(len(folders), 2):  # "train" may be a class, beside "car"
        return {word: part for word, part in parts.items() if part.is_file()}
    return parts


def _images_and_masks(folder: Path, children: list[Path], request: Request) -> tuple[Path, Path] | None:
    if request.labels and request.labels.is_dir():
        if folder.resolve() in request.labels.resolve().parents:
            raise InputError(f"The masks in {request.labels} lie inside {folder}. Name the folder of the images alone.")
        return folder, request.labels
    named = {child.name.lower(): child for child in children if child.is_dir()}
    beside = next((named[name] for name in ("masks", "labels", "annotations") if name in named), None)
    return (named["images"], beside) if beside and "images" in named else None


def _masked(folder: Path, labels: Path, request: Request) -> Dataset:
    found = _of_files(folder, _image_files(folder), None, request)
    y = images.masks_for(found.names or [], labels, request.masks or (), request.upright)
    return dataclasses.replace(found, y=y, source=f"{folder} and {labels}", files=found.files + images.find(labels))


def _image_files(folder: Path) -> list[Path]:
    if not (files := images.find(folder)):
        raise InputError(f"There are no images under {folder}. These are read: {', '.join(images.SUFFIXES)}.")
    return files


def _class_folders(folder: Path) -> list[str]:
    """In the order in which Keras's loader numbers them."""
    return sorted(child.name for child in folder.iterdir() if child.is_dir() and not images.is_stray(child.name))


def _images(folder: Path, sheets: list[Path], request: Request) -> Dataset:
    if not request.labels and len(request.shape or ()) < 3 and signals.has_sounds(folder):
        return signals.as_sounds(folder, request)
    files = _image_files(folder)
    parts = [file.relative_to(folder).parts for file in files]
    classes = sorted({part[0] for part in parts if len(part) > 1})
    if sheets and (request.labels or len(classes) < 2):
        if len(sheets) > 1:
            raise InputError(f"{folder} has several tables, {[s.name for s in sheets]}. Name the labels with --labels.")
        return _listed(folder, files, sheets[0], request)
    if classes and request.targets is not None and request.needs_labels:
        raise InputError(
            f"The folders in {folder} stand for classes, which this task has none of. Give its targets with --labels: "
            "a CSV that names each image, or a folder of masks."
        )
    if not classes:
        return _of_files(folder, files, None, request)
    if not set(classes) <= set(request.classes or ()):
        _check_not_parts(folder, parts)
    inside = [(file, part[0]) for file, part in zip(files, parts, strict=True) if len(part) > 1]
    found = _of_files(folder, [file for file, _ in inside], [label for _, label in inside], request)
    if len(inside) < len(files):
        found.notes.append(f"Left out {len(files) - len(inside):,} images that are in no class's folder.")
    return dataclasses.replace(found, classes=_class_folders(folder), by_folder=True)


def _check_not_parts(folder: Path, paths: list[tuple[str, ...]]) -> None:
    """Folders that hold the same folders may be parts or sources of the data, with the classes inside them."""
    inner: dict[str, set[str]] = {}
    for path in paths:
        if len(path) > 2:
            inner.setdefault(path[0], set()).add(path[1])
    shared = sorted(name for name, count in Counter(chain(*inner.values())).items() if count > 1)
    if len(set(chain(*inner.values()))) > 1 and shared:
        raise InputError(
            f"Several of the folders {', '.join(list(inner)[:6])} in {folder} hold the folder {shared[0]}, so either "
            f"level may be the classes. Name the folder that holds the classes, such as {folder / min(inner)}. If the "
            "outer folders are the classes, list them with --classes."
        )


def _of_files(folder: Path, files: list[Path], labels: Any, request: Request) -> Dataset:
    shape = request.shape or (None, None, None)
    if len(shape) not in (2, 3):
        side = round(float(shape[0] or 0) ** 0.5) if len(shape) == 1 else 0
        if not side or side * side != shape[0]:
            raise InputError(
                f"The model takes inputs of shape {shape}, which are not images. Pass arrays or a CSV table."
            )
        shape = (side, side)
    if (channels := (*shape, 1)[2]) not in (None, 1, 3, 4):
        raise InputError(f"The model takes {channels} channels, which image files do not have. Pass arrays.")
    examined, notes = images.for_each(images.examined, files), []
    whole = [one for one in examined if one]
    if not whole:
        raise InputError(f"None of the {len(files):,} image files can be read, such as {files[0]}.")
    if len(whole) < len(files):
        damaged = files[examined.index(None)]
        notes.append(f"Left out {len(files) - len(whole):,} files that cannot be read, such as {damaged}.")
    x = images.Images(whole, (shape[0], shape[1], channels), upright=request.upright)
    y = None if labels is None else np.array(labels)[[one is not None for one in examined]]
    names = [one.path.relative_to(folder).as_posix() for one in whole]
    classes = None if labels is None or request.targets is not None else sorted(set(labels))
    return Dataset(x, y, str(folder), names, classes, files=files, notes=notes)


def _listed(folder: Path, files: list[Path], sheet: Path, request: Request) -> Dataset:
    """Images with a table that names each one: by its path or its name, with or without the extension."""

    def spelt(name: str) -> PurePosixPath:
        return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").casefold())

    known: dict[tuple[str, ...], set[Path]] = {}
    for file in files:
        path = spelt(file.relative_to(folder).as_posix())
        for parts in (path.parts, path.with_suffix("").parts):
            for start in range(len(parts)):
                known.setdefault(parts[start:], set()).add(file)

    def named(cell: str) -> set[Path]:
        parts = spelt(cell).parts
        return next((known[parts[start:]] for start in range(len(parts)) if parts[start:] in known), set())

    table = tables.read(sheet, lambda row: any(map(named, row)))
    cells = table.cells(text=range(len(table.names))).text
    distinct = [len({file for cell in set(column) for file in named(cell)}) for column in cells]
    # Row numbers match files named 0.png and 1.png too, so a column with extensions comes first.
    column = max(
        range(len(distinct)),
        key=lambda at: (bool(distinct[at]) and table.head[0][at].lower().endswith(images.SUFFIXES), distinct[at]),
    )
    if not distinct[column]:
        raise InputError(f"No column of {sheet} names images under {folder}, such as {files[0].name!r}.")
    labelled: dict[Path, Any] = {}
    positions = columns.label_columns(table, request, [at for at in range(len(cells)) if at != column], only=True)
    labels, label_names = columns.labels(table, positions, request)
    for row, (cell, label) in enumerate(zip(cells[column], labels.tolist(), strict=True)):
        if len(matches := named(cell)) != 1:
            problem = (
                f"fits {len(matches)} images; give its folder and extension" if matches else f"is not under {folder}"
            )
            raise InputError(f"{sheet}, line {table.line(row)}: the file {cell!r} {problem}.")
        if labelled.setdefault(min(matches), label) != label:
            raise InputError(f"{sheet}, line {table.line(row)}: {cell!r} is listed twice, with different labels.")
    listed = [file for file in files if file in labelled]
    found = _of_files(folder, listed, [labelled[file] for file in listed], request)
    if len(listed) < len(files):
        found.notes.append(f"Left out {len(files) - len(listed):,} images that {sheet.name} does not list.")
    source = f"{folder} and {sheet.name}"
    return dataclasses.replace(found, source=source, files=[sheet, *files], label_names=label_names)


def _labels(path: Path, request: Request, source: str, inputs: int) -> tuple[np.ndarray, list[str] | None]:
    if not path.is_file():
        raise InputError(f"There is no labels file at {path}.")
    if arrays.kind_of(path) in ("npy", "idx"):
        arrays.check_labels(source, arrays.header_of(path).shape, inputs)
        return arrays.read_array(path), None
    y, names = columns.labels_file(path, request)
    arrays.check_labels(source, y.shape, inputs)
    return y, names


def _of_table(path: Path, request: Request) -> Dataset:
    def is_data(row: list[str]) -> bool:
        """Texts have no numbers to tell a header by, but no column has a sentence for its name."""
        return request.text and any(len(cell.split()) > 4 for cell in row)

    table = tables.read(path, is_data, prose=request.text, vocabulary=request.vocabulary)
    if request.text:
        return columns.as_text(table, request)
    if request.fields:
        return columns.as_frame(table, request, request.fields)
    if any(cell.lower().endswith(images.SUFFIXES) for cell in table.head[0]):
        return _images(path.parent, [path], dataclasses.replace(request, labels=path))
    if channels := signals.channels_in(table, request):
        if request.labels:
            raise InputError("The labels of readings are a column beside them. Name it with --label-column.")
        return signals.as_windows(table, channels, request)
    if request.forecast or request.stride or request.window:
        raise InputError(
            f"--forecast, --stride and --window are for a table with a column for each channel, and {path} is none for "
            f"inputs of shape {request.shape}. Choose its columns with --columns."
        )
    return columns.as_matrix(table, request)
