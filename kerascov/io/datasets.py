"""A data set from whatever files hold it: raw values, with the labels and names found beside them."""

import dataclasses
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from kerascov.core.errors import InputError
from kerascov.io import arrays, images, tables

_LABEL_COLUMNS = ("label", "class", "target", "y", "labels", "class_name", "class_id", "category")
_INDEX_COLUMNS = ("", "id", "index", "unnamed0", "row", "no")
_TEXT = (".csv", ".tsv", ".txt", ".data")


@dataclass(frozen=True)
class Request:
    """How to read. `shape` is that of one model input, channels last, if there is a model."""

    shape: tuple[int | None, ...] | None = None
    labels: Path | None = None
    label_column: str | None = None
    resize: images.Resize = "keras"
    most_files: int | None = None
    seed: int = 0
    columns: list[str] | None = None  # of a table, in the order that the model takes them
    upright: bool = True  # whether images are turned by their EXIF tag
    own_size: tuple[int, int] | None = None  # what a model that takes images of any size resizes them to


@dataclass(frozen=True)
class Dataset:
    x: np.ndarray
    y: np.ndarray | None  # numbers, one-hot rows, or names
    source: str
    names: list[str] | None = None
    classes: list[str] | None = None  # every class, also those that gave no image
    by_folder: bool = False  # whether the labels are the names of folders
    columns: list[str] | None = None
    files: list[Path] = field(default_factory=list)  # read besides the path given
    notes: list[str] = field(default_factory=list)
    root: Path | None = None  # the folder that `names` start from


def read(path: Path, request: Request, splits: tuple[str, ...] = ("test", "", "train")) -> Dataset | None:
    """The first of `splits` that the path has; "" is data that is not split."""
    if not path.exists():
        raise InputError(f"There is no data at {path}.")
    found = next(filter(None, (_split(path, request, split) for split in splits)), None)
    if found is not None and request.labels is not None and found.names is None:
        found = dataclasses.replace(found, y=_labels(request.labels, request, found.source, len(found.x)))
    return found


def _split(path: Path, request: Request, split: str) -> Dataset | None:
    if path.is_dir():
        return _folder(path, request, split)
    kind = arrays.kind_of(path)
    if kind == "npz":
        found = arrays.read_archive(path, split)
        return found and Dataset(found[0], found[1], f"{path} ({found[2]})")
    if split:
        return None
    if kind:
        arrays.check_inputs(path, header := arrays.header_of(path))
        beside = None if request.labels else arrays.labels_beside(path)
        source = f"{path} and {beside.name}" if beside else str(path)
        y = _labels(beside, request, source, header.shape[0]) if beside else None
        return Dataset(arrays.read_array(path), y, source, files=[beside] if beside else [])
    if path.suffix.lower() in images.SUFFIXES:
        return _of_files(path.parent, [path], None, request)
    if path.suffix.lower() in _TEXT:
        return _of_table(path, request)
    raise InputError(f"{path} is not .npz, .npy, IDX or CSV data, nor a folder of images. Pickles are never loaded.")


def _folder(folder: Path, request: Request, split: str) -> Dataset | None:
    children = sorted(child for child in folder.iterdir() if not images.is_stray(child.name))
    sheets = [request.labels] if request.labels else [c for c in children if c.suffix.lower() in (".csv", ".tsv")]
    folders, every = [child for child in children if child.is_dir()], sum(arrays.SPLITS.values(), ())
    parts = {child.name.lower(): child for child in folders if child.name.lower() in every}
    if len(parts) < min(len(folders), 2):  # "train" alone may be a class, beside "car" and "ship"
        parts = {}
    for child in children:
        words = set(re.split(r"[\W_]+", child.name.lower()))
        if words & set(every) and words & {"images", "x"} and child.is_file() and arrays.kind_of(child):
            parts[min(words & set(every))] = child
    if not split:
        return None if parts else _images(folder, sheets, request)
    word = next((word for word in arrays.SPLITS[split] if word in parts), None)
    if word is None or parts[word].is_file():
        return None if word is None else _split(parts[word], request, "")
    own = [sheet for sheet in sheets if len(sheets) == 1 or word in sheet.name.lower()]
    found = _images(parts[word], own, request) if own else _folder(parts[word], request, "")
    trained = next((parts[name] for name in arrays.SPLITS["train"] if name in parts and parts[name].is_dir()), None)
    # The training folders gave the classes their numbers, and a test part may lack some.
    if found and found.by_folder and trained and set(found.classes or ()) < set(_class_folders(trained)):
        return dataclasses.replace(found, classes=_class_folders(trained))
    return found


def _class_folders(folder: Path) -> list[str]:
    """In the order in which Keras's loader numbers them."""
    return sorted(child.name for child in folder.iterdir() if child.is_dir() and not images.is_stray(child.name))


def _images(folder: Path, sheets: list[Path], request: Request) -> Dataset:
    files = images.find(folder)
    if not files:
        raise InputError(f"There are no images under {folder}. These are read: {', '.join(images.SUFFIXES)}.")
    parts = [file.relative_to(folder).parts for file in files]
    classes = sorted({part[0] for part in parts if len(part) > 1})
    if sheets and (request.labels or len(classes) < 2):
        if len(sheets) > 1:
            raise InputError(f"{folder} has several tables, {[s.name for s in sheets]}. Name the labels with --labels.")
        return _listed(folder, files, sheets[0], request)
    if not classes:
        return _of_files(folder, files, None, request)
    inside = [(file, part[0]) for file, part in zip(files, parts, strict=True) if len(part) > 1]
    found = _of_files(folder, [file for file, _ in inside], [label for _, label in inside], request)
    loose = [f"Left out {len(files) - len(inside):,} images that are in no class's folder."] * (
        len(inside) < len(files)
    )
    return dataclasses.replace(found, classes=_class_folders(folder), by_folder=True, notes=found.notes + loose)


def _of_files(folder: Path, files: list[Path], labels: list[str] | None, request: Request) -> Dataset:
    shape = request.shape or (None, None, None)
    if len(shape) not in (2, 3):
        side = round(float(shape[0] or 0) ** 0.5) if len(shape) == 1 else 0
        if not side or side * side != shape[0]:
            raise InputError(
                f"The model takes inputs of shape {shape}, which are not images. Pass arrays or a CSV table."
            )
        shape = (side, side)
    rows = np.sort(np.random.default_rng(request.seed).permutation(len(files))[: request.most_files])
    notes = [f"Read a random {len(rows):,} of the {len(files):,} images."] * (len(rows) < len(files))
    chosen, sides = [files[row] for row in rows], (shape[0], shape[1], (*shape, 1)[2])
    x, loaded, more = images.read(chosen, sides, request.resize, request.upright, request.own_size)
    names = [files[row].relative_to(folder).as_posix() for row in rows[loaded]]
    y = None if labels is None else np.array(labels)[rows[loaded]]
    return Dataset(x, y, str(folder), names, sorted(set(labels)) if labels else None, notes=notes + more, root=folder)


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
    distinct = [len({file for cell in table.column(at) for file in named(cell)}) for at in range(len(table.names))]
    # Row numbers match files named 0.png and 1.png too, so a column with extensions comes first.
    column = max(
        range(len(distinct)),
        key=lambda at: (bool(distinct[at]) and table.rows[0][at].lower().endswith(images.SUFFIXES), distinct[at]),
    )
    if not distinct[column]:
        raise InputError(f"No column of {sheet} names images under {folder}, such as {files[0].name!r}.")
    labelled: dict[Path, str] = {}
    position = _label_column(table, request, [at for at in range(len(table.names)) if at != column], only=True)
    for line, cell, label in zip(table.lines, table.column(column), _cells(table, position), strict=True):
        if len(matches := named(cell)) != 1:
            problem = (
                f"fits {len(matches)} images; give its folder and extension" if matches else f"is not under {folder}"
            )
            raise InputError(f"{sheet}, line {line}: the file {cell!r} {problem}.")
        if labelled.setdefault(min(matches), label) != label:
            raise InputError(f"{sheet}, line {line}: {cell!r} is listed twice, with different labels.")
    listed = [file for file in files if file in labelled]
    found = _of_files(folder, listed, [labelled[file] for file in listed], request)
    unlisted = [f"Left out {len(files) - len(listed):,} images that {sheet.name} does not list."] * (
        len(listed) < len(files)
    )
    return dataclasses.replace(found, source=f"{folder} and {sheet.name}", files=[sheet], notes=found.notes + unlisted)


def _column(table: tables.Table, wanted: str) -> int:
    exact = [at for at, name in enumerate(table.names) if name == wanted]
    numbered = [int(wanted) - 1] if wanted.isdecimal() and 0 < int(wanted) <= len(table.names) else []
    found = exact or table.find(wanted) or numbered
    if len(found) != 1:
        raise InputError(f"{table.path} has {len(found) or 'no'} columns named {wanted!r}. It has {_listing(table)}.")
    return found[0]


def _label_column(table: tables.Table, request: Request, among: list[int], only: bool = False) -> int | None:
    """With `only`, there must be one, and a lone candidate is it."""
    if request.label_column:
        return _column(table, request.label_column)
    # In a table of features, "y" may as well be a coordinate.
    usual = [name for name in _LABEL_COLUMNS if name != "y" or not table.find("x")]
    found = [at for at in table.find(*usual) if at in among]
    if only and not found:
        found = [at for at in among if tables.key(table.names[at]) not in _INDEX_COLUMNS]
    if len(found) > 1 or (only and not found):
        raise InputError(
            f"Which column of {table.path} holds the labels? Name it with --label-column. It has {_listing(table)}."
        )
    return found[0] if found else None


def _cells(table: tables.Table, position: int | None) -> list[str]:
    cells = table.column(position or 0)
    if "" in cells:
        raise InputError(
            f"{table.path}, line {table.lines[cells.index('')]}: the label is missing. Fill it in, or remove the row."
        )
    return cells


def _listing(table: tables.Table) -> str:
    return ", ".join(map(repr, table.names[:12])) + f" and {len(table.names) - 12:,} more" * (len(table.names) > 12)


def _labels(path: Path, request: Request, source: str, inputs: int) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"There is no labels file at {path}.")
    if arrays.kind_of(path) in ("npy", "idx"):
        arrays.check_labels(source, arrays.header_of(path).shape, inputs)
        return arrays.read_array(path)
    # A column of class names has no numbers to tell its header by.
    table = tables.read(
        path,
        lambda row: (
            len(row) == 1 and tables.key(row[0]) not in map(tables.key, _LABEL_COLUMNS) and not request.label_column
        ),
    )
    labels = _cells(table, _label_column(table, request, list(range(len(table.names))), only=True))
    arrays.check_labels(source, (len(labels),), inputs)
    return np.array(labels)


def _of_table(path: Path, request: Request) -> Dataset:
    table = tables.read(path)
    notes = [f"Took line {line} for a total or a note." for line in table.footers]
    columns = list(range(len(table.names)))
    label = None if request.labels else _label_column(table, request, columns)
    columns = [at for at in columns if at != label]
    if any(cell.lower().endswith(images.SUFFIXES) for cell in table.rows[0]):
        return _images(path.parent, [path], dataclasses.replace(request, labels=path))
    if request.columns and table.header:
        columns = [_column(table, name) for name in request.columns]
    wanted = None if request.shape is None or None in request.shape else int(np.prod(request.shape))  # type: ignore[arg-type]
    if wanted is not None and len(columns) > wanted and tables.key(table.names[columns[0]]) in _INDEX_COLUMNS:
        notes.append(f"Took the column {table.names[columns.pop(0)]!r} for row numbers.")
    if wanted not in (None, len(columns)):
        advice = "Name the label's column with --label-column" if label is None else "Choose them with --columns"
        raise InputError(
            f"{path} has {len(columns):,} columns of features, but the model takes {wanted:,}. {advice}. "
            f"It has {_listing(table)}."
        )
    if not columns:
        raise InputError(f"{path} has no columns of features. It has {_listing(table)}.")
    y = None if label is None else np.array(_cells(table, label))
    names = [table.names[at] for at in columns]
    notes.append(f"The features, in order: {', '.join(names[:12])}{', …' * (len(names) > 12)}.")
    return Dataset(table.numbers(columns), y, str(path), columns=table.header and names, notes=notes)
