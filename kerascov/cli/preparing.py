"""From files and flags to what the library takes: a model, arrays, an input space and a threat."""

import dataclasses
import re
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerascov.cli import console
from kerascov.cli.options import DataOptions, numbers
from kerascov.core.classifier import Classifier
from kerascov.core.errors import InputError, warn
from kerascov.core.model import conform, declared_inputs, shape_fits
from kerascov.core.space import InputSpace, check_bounds, show, space_config
from kerascov.core.subject import Subject
from kerascov.core.threat import Threat
from kerascov.fuzzing import Findings
from kerascov.io import arrays, datasets, load_model, tables
from kerascov.layers.guarded import Guarded

TEST_FIRST, TRAIN_FIRST = ("test", "", "train"), ("train", "", "test")
_FILE_VALUES = 100_000_000


@dataclass(frozen=True)
class Data:
    x: np.ndarray
    y: np.ndarray | None
    names: list[str] | None
    files: list[Path]


class Bench:
    """A model, and the preprocessing that the first data read for it settles."""

    def __init__(self, path: Path | None, options: DataOptions, seed: int, shape: Any = None) -> None:
        self._options, self._seed, self._shape = options, seed, shape
        self.loaded: Any = None
        self.model: Any = None
        self._channels_first = False
        if path is not None:
            self.loaded = load_model(path)
            plain = self.loaded.model if isinstance(self.loaded, Guarded) else self.loaded
            self.model = Classifier(plain, output=options.output, threshold=options.threshold)
            if len(inputs := declared_inputs(plain)) > 1:
                raise InputError(
                    f"The model has the inputs {[t.name for t in inputs]}, and files give one. Use it from Python."
                )
            self._shape = tuple(inputs[0].shape[1:]) if inputs else None
            self._channels_first = (
                len(self._shape or ()) == 3 and self._shape[0] in (1, 3) and self._shape[2] not in (1, 3, 4)
            )
        self.class_names = _names(options.classes)
        self._columns = _names(options.columns)
        self.space = InputSpace()
        self._scale: float | None = None
        self._is_pixels = self._bounds_follow_data = False

    def read(
        self,
        path: Path,
        splits: tuple[str, ...] = TEST_FIRST,
        *,
        sampled: bool = False,
        extra: bool = False,
        inputs_only: bool = False,
    ) -> Any:
        """`Data`, or None if the path has none of the splits. `extra` data is not what --labels describes."""
        if cases := findings_in(path):  # these are model inputs already
            self.space, self._is_pixels = cases.space, np.ndim(cases.x) > 2
            return Data(np.array(cases.x), cases.y, None, []) if "" in splits else None
        options, shape = self._options, self._shape
        shape = (*shape[1:], shape[0]) if self._channels_first else shape
        size = int(np.prod([side or 224 for side in shape or (1,)]))
        most = int(np.clip(_FILE_VALUES // size, 500, 10_000)) if sampled else None
        request = datasets.Request(
            shape,
            None if extra else options.labels,
            options.label_column,
            options.resize,
            most,
            self._seed,
            self._columns,
        )
        found = datasets.read(path, request, splits)
        if found is None:
            return None
        console.note(f"Read {len(found.x):,} {'unlabelled ' * (found.y is None)}inputs from {found.source}.")
        self._columns = self._columns or found.columns  # a second table may order them otherwise
        for text in found.notes:
            (warn if text.startswith("Left out") else console.note)(text)
        x = self._scaled(self._shaped(found.x))
        return Data(x, None if inputs_only else self._classes(found, x), found.names, found.files)

    def threat(self, eps: str | None, norm: str, *, exact: bool = False) -> Threat:
        """With `exact`, findings stay on the 256 levels of 8-bit images."""
        if eps is None and (norm != "linf" or not self._is_pixels):
            raise InputError("Give the budget with --eps. The default, 8/255, is only for L∞ on images.")
        text = eps or "8/255"
        budget = np.array(numbers("--eps", text))
        if self._is_pixels and re.fullmatch(r"[^,]+/\s*255(\.0*)?\s*", text):
            budget = budget * np.subtract(*self.space.bounds[::-1])
        return Threat(budget.squeeze(), norm, space=self.space, levels=256 if exact else None)

    def threat_of(self, cases: Findings, eps: str | None, norm: str) -> Threat:
        """In the units that findings were made in. Without `eps`, the threat that they were made under."""
        self.space, self._is_pixels = cases.space, np.ndim(cases.x) > 2
        return cases.threat if cases.threat and eps is None else self.threat(eps, norm)

    def _shaped(self, x: np.ndarray) -> np.ndarray:
        shape = self._shape
        if shape is None:
            return x
        if x.ndim == 4 and len(shape) == 3 and not shape_fits(x.shape[1:], shape):
            x = next((y for y in (np.moveaxis(x, 3, 1), np.moveaxis(x, 1, 3)) if shape_fits(y.shape[1:], shape)), x)
        if None not in shape and np.prod(shape) == x[0].size:
            sides = [[side for side in each if side != 1] for each in (x.shape[1:], shape)]
            # Flat rows fold into grey images in one way only.
            if sides[0] == sides[1] or len(sides[1]) == 1 or list(map(len, sides)) == [1, 2]:
                return x.reshape(-1, *shape)
        return x

    def _scaled(self, raw: np.ndarray) -> np.ndarray:
        arrays.check_size("The data, as float32,", 4 * raw.size)
        if not np.isfinite(raw).all():
            raise InputError(f"Input {np.argwhere(~np.isfinite(raw))[0, 0]} holds NaN or infinity. Remove or fill it.")
        if self._scale is None:
            self._settle(raw)
        elif self._bounds_follow_data:
            ends = [*self.space.bounds, self._scale * float(raw.min()), self._scale * float(raw.max())]
            self.space = InputSpace(**{**space_config(self.space), "bounds": (min(ends), max(ends))})
        if self._options.bgr:
            if raw.ndim != 4 or raw.shape[1 if self._channels_first else 3] != 3:
                raise InputError(f"--bgr needs colour images, but each input has shape {raw.shape[1:]}.")
            raw = np.flip(raw, 1 if self._channels_first else 3)
        x = np.empty(raw.shape, np.float32)
        for start in range(0, len(raw), 1024):
            x[start : start + 1024] = self.space.from_pixels(raw[start : start + 1024] * np.float64(self._scale))
        check_bounds(self.space, x, remedy="State the valid range with --bounds.")
        return x if self.model is None else conform(self.model.model, x)

    def _settle(self, raw: np.ndarray) -> None:
        options, low, high = self._options, float(raw.min()), float(raw.max())
        mean, std = (np.squeeze(numbers(f"--{name}", getattr(options, name))) for name in ("mean", "std"))
        like_pixels = (raw.dtype == np.uint8 and high > 32) or (low, high) in ((0, 1), (0, 255))
        flat_image = raw.ndim == 2 and raw.shape[1] >= 256 and like_pixels
        image = flat_image or (raw.ndim in (3, 4) and sorted(raw.shape[1:])[-2] >= 8)
        eight_bit = image and low >= 0 and (32 < high <= 255 or (raw.dtype == np.uint8 and raw.ndim > 2 and high > 1))
        scale = 1 / 255 if eight_bit and np.max(mean) <= 1 and not self._rescales() else 1.0
        if options.scale is not None:
            scale, *more = numbers("--scale", options.scale)
            if more or not 0 < scale < np.inf:
                raise InputError(f"--scale is one positive number, such as 1/255; got {options.scale!r}.")
            scale = 1 / scale if eight_bit and scale > 1 else scale  # nobody multiplies 8-bit pixels by 255
        usual = (
            [(0, 255)]
            if eight_bit
            else [ends for ends in ((0, 1), (-1, 1)) if image and ends[0] <= low <= high <= ends[1]]
        )
        bounds: Any = np.multiply(usual[0] if usual else (low, high) if image else (-np.inf, np.inf), scale)
        if options.bounds is not None and len(bounds := numbers("--bounds", options.bounds)) != 2:
            raise InputError(f"--bounds is LOW,HIGH, such as 0,1; got {options.bounds!r}.")
        order, layout = "bgr" if options.bgr else "rgb", "channels_first" if self._channels_first else "channels_last"
        self.space, self._scale = InputSpace(tuple(bounds), mean, std, order, layout), scale
        self._bounds_follow_data = image and not usual and options.bounds is None
        self._is_pixels = image and bool(np.isfinite(bounds).all())
        times = "" if scale == 1 else f" / {1 / scale:g}" if scale < 1 else f" × {scale:g}"
        formula = (
            f"value{times}" if not mean.any() and (std == 1).all() else f"(value{times} − {show(mean)}) / {show(std)}"
        )
        console.note(f"The model gets {formula}. Scaled values are valid from {bounds[0]:g} to {bounds[1]:g}.")

    def _rescales(self) -> bool:
        """Whether the model divides pixels down by itself."""
        layers = [] if self.model is None else self.model.model._flatten_layers()
        return any(isinstance(layer, keras.layers.Rescaling) and np.max(layer.scale) < 0.01 for layer in layers)

    def _classes(self, found: datasets.Dataset, x: np.ndarray) -> np.ndarray | None:
        if self.model is None or found.y is None:
            return found.y
        subject = Subject(self.model, x, perturbed=False)
        if self.class_names is not None and len(self.class_names) != subject.classes:
            raise InputError(
                f"--classes has {len(self.class_names):,} names, but the model has {subject.classes:,} classes."
            )
        if found.y.dtype.kind not in "SU":
            return subject.labels(found.y)
        labels = [label.strip() for label in found.y.astype(str).ravel().tolist()]
        if not set(labels) <= set(self.class_names or ()) and all(
            re.fullmatch(r"\d+([.,]0+)?", name) for name in set(labels)
        ):
            return subject.labels(np.array([int(re.split("[.,]", label)[0]) for label in labels]))
        if self.class_names is None:
            self.class_names = _sorted_names(found.classes, labels, subject.classes)
        positions = {name: number for number, name in enumerate(self.class_names)}
        if unknown := sorted(set(labels) - set(positions)):
            raise InputError(
                f"The label {unknown[0]!r} is not among the classes {self.class_names[:12]}. See --classes."
            )
        return np.array([positions[label] for label in labels], np.int32)

    def labelled(self, path: Path, splits: tuple[str, ...], extra: bool = False) -> Data:
        found = self.read(path, splits, extra=extra)
        if found.y is None:
            raise InputError(f"{path} has no labels, which training needs. Give them with --labels.")
        return found

    def described(self, data: Data, rows: np.ndarray) -> list[str]:
        return [f"#{row}" if data.names is None else data.names[row] for row in rows]

    def class_name(self, number: int) -> Any:
        return int(number) if self.class_names is None else self.class_names[number]


def findings_in(path: Path) -> Findings | None:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        return Findings.load(path) if "kerascov.npy" in archive.namelist() else None


def part(data: Data, rows: np.ndarray) -> Data:
    names = data.names and [data.names[row] for row in rows]
    return dataclasses.replace(data, x=data.x[rows], y=None if data.y is None else data.y[rows], names=names)


def _names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    is_file = "," not in text and Path(text).is_file()
    names = [name.strip() for name in (tables.text_of(Path(text)).splitlines() if is_file else text.split(","))]
    return [name for name in names if name]


def _sorted_names(folders: list[str] | None, labels: list[str], classes: int) -> list[str]:
    """Keras and scikit-learn number classes in sorted order, which says nothing unless all are there."""
    names = folders if folders and len(folders) == classes else sorted(set(labels))
    alike = [name for name in names if Counter(map(str.casefold, names))[name.casefold()] > 1]
    if len(names) != classes or alike:
        problem = (
            f"spells a class in several ways, {alike[:4]}"
            if alike
            else f"names {len(names):,} classes, such as {names[:6]}"
        )
        raise InputError(
            f"The data {problem}, and the model has {classes:,}. List the model's classes in its order with --classes."
        )
    console.note(f"Classes are numbered in sorted order: {', '.join(names[:8])}{', …' * (classes > 8)}.")
    return names
