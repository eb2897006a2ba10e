"""What is asked of a reader of data, and what it finds."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Request:
    """How to read. `shape` is that of one model input, channels last, if there is a model."""

    shape: tuple[int | None, ...] | None = None
    labels: Path | None = None
    label_column: str | None = None
    columns: list[str] | None = None  # of a table, in the order that the model takes them
    classes: list[str] | None = None  # their names, if those are stated
    upright: bool = True  # whether images may be turned by their EXIF tag
    fields: dict[str, bool] | None = None  # the columns that a model takes by name, each with whether it is text
    text: bool = False  # whether the model takes one string
    vocabulary: Collection[str] = ()  # the model's, which may show a file's code page
    targets: int | None = None  # if labels are no classes, how many numbers each has; 0 if that is not known
    masks: tuple[int, ...] | None = None  # if labels are masks, their height and width; empty for the images' own
    needs_labels: bool = True  # whether a table must have the label column that was named


@dataclass(frozen=True)
class Dataset:
    x: Any  # an array, `Images`, or for `fields` a data frame
    y: Any  # None, `Masks`, or an array of numbers, one-hot rows or names
    source: str
    names: list[str] | None = None
    classes: list[str] | None = None  # every class, also those that gave no image
    by_folder: bool = False  # whether the labels are the names of folders
    columns: list[str] | None = None
    files: list[Path] = field(default_factory=list)  # those that the data consists of
    notes: list[str] = field(default_factory=list)
    label_names: list[str] | None = None  # of the columns that hold targets
