"""From files and flags to what the library takes: a model, arrays, an input space and a threat."""

import contextlib
import dataclasses
import functools
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kerascov._src.cli import console, paths, probing, scaling, tasks, units
from kerascov._src.cli.numbering import numberings
from kerascov._src.cli.options import DataOptions, TaskOptions, numbers
from kerascov._src.cli.records import Records, frame_of, records_of
from kerascov._src.core.errors import InputError, warn
from kerascov._src.io import arrays, datasets
from kerascov._src.io.models import load_model
from kerascov._src.io.text import text_of
from kerascov._src.problem.bound import BoundModel
from kerascov._src.problem.checks import conform, declared_inputs, shape_fits
from kerascov._src.problem.data import take
from kerascov._src.problem.frames import for_model, is_frame
from kerascov._src.problem.tasks.segmentation import Segmentation
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace, check_bounds, space_config
from kerascov._src.report.data_checks import clearly_better
from kerascov._src.search.fuzzing.findings import Findings
from kerascov._src.serve.layers.guarded import Guarded

TEST_FIRST, TRAIN_FIRST = ("test", "", "train"), ("train", "", "test")
_FILE_VALUES = 100_000_000


@dataclass(frozen=True)
class Data:
    x: Any  # an array, or a frame of records
    y: np.ndarray | None
    names: list[str] | None
    root: Path | None = None  # the folder that names start from


class Preprocessor:
    """A model, and the preprocessing that the first data read for it settles.

    Attributes:
        doubts: The warnings about that preprocessing, which belong beside any figure.
        by_name: Set it to get the rows of a matrix as a frame, for a `Table`.
        gives_masks: Whether the model's output lies over its input, so that pixels must not move.
    """

    def __init__(
        self, path: Path | None, options: DataOptions, seed: int, shape: Any = None, task: TaskOptions | None = None
    ) -> None:
        self.records, self.by_name, self.gives_masks = Records(), False, False
        self._options, self._seed, self._shape = options, seed, shape
        self.loaded: Any = None
        self.model: Any = None
        self._channels_first = self._whole_numbers = False
        self._file_shape, self._resizing = shape, None
        if path is not None:
            self.loaded = load_model(path)
            plain = self.loaded.model if isinstance(self.loaded, Guarded) else self.loaded
            self.model = tasks.wrapped(plain, options, task or TaskOptions())
            self.records, inputs = records_of(plain), declared_inputs(plain)
            self._shape = tuple(inputs[0].shape[1:]) if inputs else None
            self._whole_numbers = any("int" in str(tensor.dtype) for tensor in inputs)
            self._file_shape = sides = self._shape if inputs else _built_shape(plain)
            if sides and len(sides) == 3:
                self._channels_first = sides[0] in (1, 3) and sides[2] not in (1, 3, 4)
                self._resizing = probing.own_resizing(plain, sides) if None in sides else None
        self._targets = tasks.target_count(self.model)
        self.doubts: list[str] = []
        self.class_names = _names(options.classes)
        self._columns = _names(options.columns)
        self.space = InputSpace()
        self.scale: float | None = None
        self.is_pixels = self.bounds_follow_data = False

    #: The reference of a table threat, which has the columns in the model's order.
    ordered_by: Path | None = None

    def read(
        self,
        path: Path,
        splits: tuple[str, ...] = TEST_FIRST,
        *,
        sampled: bool = False,
        extra: bool = False,
        inputs_only: bool = False,
        rounded: bool = False,
    ) -> Any:
        """`Data`, or None if the path has none of the splits.

        `extra` data is not what --labels describes. With `rounded`, resized images keep to 8-bit levels.
        """
        if cases := findings_in(path):  # these are model inputs already
            self.space, self.is_pixels = cases.space, np.ndim(cases.x) > 2
            named = list(cases.x.columns) if is_frame(cases.x) else None
            x = _as_read(cases.x) if self.records else self._as_asked(np.array(cases.x), self._columns or named)
            return Data(x, cases.y, None) if "" in splits else None
        options, shape, resizing = self._options, self._file_shape, self._resizing
        shape = (*shape[1:], shape[0]) if self._channels_first else shape
        size = int(np.prod([side or 224 for side in shape or (1,)]))
        most = int(np.clip(_FILE_VALUES // size, 500, 10_000)) if sampled else None
        resize: Any = options.resize
        if resize == "auto":
            resize = "keras" if resizing is None else functools.partial(probing.resized_by, resizing)
        request = datasets.Request(
            shape,
            None if extra else options.labels,
            options.label_column,
            resize,
            most,
            self._seed,
            self._columns,
            options.upright,
            None if resizing is None else (resizing.height, resizing.width),
            fields=self.records.fields or None,
            text=self.records.text,
            targets=self._targets,
            masks=tasks.output_sides(self.model)[:2] if isinstance(self.model, Segmentation) else None,
            needs_labels=not inputs_only,
        )
        if self.by_name and self.ordered_by and not (self._columns or self.records):
            of_reference = dataclasses.replace(request, labels=None, needs_labels=False)
            request = dataclasses.replace(request, columns=datasets.feature_names(self.ordered_by, of_reference))
            self._columns = request.columns
        for folder in filter(Path.is_dir, filter(None, (path, request.labels))):
            paths.reads_folder(folder)
        found = datasets.read(path, request, splits)
        if found is None:
            return None
        paths.reads(found.files)
        console.note(f"Read {len(found.x):,} {'unlabelled ' * (found.y is None)}inputs from {found.source}.")
        self._columns = self._columns or found.columns  # a second table may order them otherwise
        for text in found.notes:
            (warn if text.startswith("Left out") else console.note)(text)
        x = self._records(found) if self.records else self._numbers(found, rounded)
        y = None if inputs_only else self._labels(found, x)
        return Data(self._as_asked(x, self._columns), y, found.names, found.root)

    def _as_asked(self, x: Any, columns: list[str] | None) -> Any:
        if not self.by_name or self.records:
            return x
        self._check_unscaled("--threat table counts in the columns' own units")
        return frame_of(x, columns)

    def _records(self, found: datasets.Dataset) -> Any:
        self._check_unscaled("The model takes its columns or its text as they are written")
        if self.records.fields:
            self.records.check(found.x, found.source)
        return found.x

    def _check_unscaled(self, why: str) -> None:
        for name in ("scale", "mean", "std", "bounds", "bgr"):
            if getattr(self._options, name) != getattr(DataOptions, name):
                raise InputError(f"{why}, so --{name} cannot apply. Put any scaling in the model, as a layer.")

    def _numbers(self, found: datasets.Dataset, rounded: bool) -> np.ndarray:
        raw = self._shaped(found.x)
        if found.names is not None:
            if raw.ndim == 4:  # further files must match these, also if the model takes any size
                raw = np.moveaxis(raw, 3, 1) if self._channels_first and self._shape is None else raw
                self._file_shape = raw.shape[1:]
            if raw.dtype.kind == "f" and (rounded or self._whole_numbers):
                (np.trunc if self._whole_numbers else np.rint)(raw, out=raw)  # Keras casts by cutting off
        return self._scaled(raw, found)

    def threat(self, eps: str | None, norm: str, *, exact: bool = False) -> Threat:
        """With `exact`, findings stay on the 256 levels of 8-bit images."""
        if eps is None and (norm != "linf" or not self.is_pixels):
            raise InputError("Give the budget with --eps. The default, 8/255, is only for L∞ on images.")
        text = eps or "8/255"
        budget = np.array(numbers("--eps", text))
        if self.is_pixels and re.fullmatch(r"[^,]+/\s*255(\.0*)?\s*", text):
            budget = budget * np.subtract(*self.space.bounds[::-1])
        return Threat(budget.squeeze(), norm, space=self.space, levels=256 if exact else None)

    def threat_of(self, cases: Findings, eps: str | None, norm: str) -> Threat:
        """In the units that findings were made in. Without `eps`, the threat that they were made under."""
        self.space, self.is_pixels = cases.space, np.ndim(cases.x) > 2
        return cases.threat if cases.threat and eps is None else self.threat(eps, norm)

    def decoder_options(self, x: np.ndarray) -> dict[str, Any]:
        """For a `DecodeImage` that resizes files as those of x were resized."""
        method, own = self._options.resize, self._resizing
        if method not in ("auto", "keras"):
            return {"interpolation": "lanczos3" if method == "lanczos" else method, "antialias": True}
        sides = x.shape[2:] if self._channels_first else x.shape[1:3]
        if method == "keras" or own is None or sides != (own.height, own.width):
            return {"interpolation": "bilinear", "antialias": False}
        if own.crop_to_aspect_ratio or own.pad_to_aspect_ratio:
            warn(
                "The model keeps an image's aspect ratio, but the export's signature for files stretches it. "
                f"Send files in the proportions of {own.height}×{own.width}."
            )
        own_method = "lanczos3" if own.interpolation.startswith("lanczos") else own.interpolation
        return {"interpolation": own_method, "antialias": getattr(own, "antialias", False)}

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

    def _scaled(self, raw: np.ndarray, found: datasets.Dataset) -> np.ndarray:
        if not np.isfinite(raw).all():
            raise InputError(f"Input {np.argwhere(~np.isfinite(raw))[0, 0]} holds NaN or infinity. Remove or fill it.")
        if self._options.bgr:
            if raw.ndim != 4 or raw.shape[1 if self._channels_first else 3] != 3:
                raise InputError(f"--bgr needs colour images, but each input has shape {raw.shape[1:]}.")
            raw = np.flip(raw, 1 if self._channels_first else 3)
        if self.scale is None:
            infer = None if self.model is None else functools.partial(self._inferred_scale, raw, found)
            settled = units.settled(raw, self._options, found.names is not None, self._channels_first, infer)
            self.space, self.scale, self.is_pixels, self.bounds_follow_data = settled
        elif self.bounds_follow_data:
            ends = [*self.space.bounds, self.scale * float(raw.min()), self.scale * float(raw.max())]
            self.space = InputSpace(**{**space_config(self.space), "bounds": (min(ends), max(ends))})
        x = np.empty(raw.shape, np.float32)
        for start in range(0, len(raw), 1024):
            x[start : start + 1024] = self.space.from_pixels(raw[start : start + 1024] * np.float64(self.scale))
        if self._whole_numbers and self.scale == 255:  # k / 255 × 255 may fall just short of k
            np.rint(x, out=x)
        check_bounds(self.space, x, remedy="State the valid range with --bounds.")
        return x if self.model is None else conform(self.model.model, x)

    def _inferred_scale(self, raw: np.ndarray, found: datasets.Dataset, space: InputSpace, top: int) -> float:
        """For images whose white is `top`, 255 or 1."""
        model, rows = self.model.model, scaling.evidence_rows(len(raw))

        def inputs(wants_raw: bool) -> np.ndarray:
            return conform(model, space.from_pixels(raw[rows] * np.float64((255 if wants_raw else 1) / top)))

        guess = scaling.probed(model, inputs(False).shape[1:])
        if top == 1 and not guess.raw:
            return 1.0
        if top == 1:  # floats may as well be the very arrays that it was trained on
            guess = guess._replace(sure=False, why=f"{guess.why}, but the data runs only from 0 to 1")
        judge = None
        with contextlib.suppress(InputError):  # what is wrong with labels is told where they are needed
            if found.y is not None and self._targets is None:
                bound = BoundModel(self.model, inputs(guess.raw), perturbed=False)
                judge = bound, numberings(found, bound, self.class_names)

        def right(x: np.ndarray) -> np.ndarray | None:
            if judge is None:
                return None
            predicted = _predicted(judge[0], x)
            return max((predicted == one.y[rows] for one in judge[1]), key=np.sum)

        stated = np.any(space.mean != 0) or np.any(space.std != 1)  # in units that the data is not to overrule
        taken = guess if stated and guess.sure else scaling.weighed(guess, model, inputs, right)
        flags = ("--scale 1", "--scale 1/255") if top == 255 else ("--scale 255", "--scale 1")
        span = "0..255" if taken.raw else "0..1"
        if not taken.sure:
            self._doubt(
                f"Cannot tell whether the model takes pixels as 0..255 or as 0..1: {taken.why}. It was given {span}, "
                f"and if training used another scale the figures mean nothing. State it with {flags[0]} for 0..255, "
                f"or {flags[1]} for 0..1, with --mean and --std if training used those."
            )
        elif taken.why:
            console.note(f"The model takes pixels as {span}: {taken.why}.")
        return (255 if taken.raw else 1) / top

    def _doubt(self, message: str) -> None:
        self.doubts.append(message)
        warn(message)

    def _labels(self, found: datasets.Dataset, x: Any) -> np.ndarray | None:
        if self.model is None or (found.y is None and self._targets is None):
            return found.y
        if self.records:
            x = conform(self.model.model, for_model(self.model.model, x))
        bound = BoundModel(self.model, x, perturbed=False)
        if self._targets is None:
            return self._classes(found, bound, x)
        self.gives_masks, parts = bound.objective.overlays_input, bound.objective.parts
        if self.class_names is not None and len(self.class_names) != parts:
            raise InputError(f"--classes has {len(self.class_names):,} names, but the task needs {parts:,}.")
        if self.class_names is None and len(found.label_names or ()) == parts:
            self.class_names = found.label_names
        return None if found.y is None else bound.objective.labels(found.y)

    def _classes(self, found: datasets.Dataset, bound: BoundModel, x: Any) -> np.ndarray:
        chosen, *others = numberings(found, bound, self.class_names)
        if others:
            rows = scaling.evidence_rows(len(found.x))
            predicted = _predicted(bound, take(x, rows))
            for other in others:
                chosen = other if clearly_better(predicted == other.y[rows], predicted == chosen.y[rows]) else chosen
        if chosen.note:
            console.note(chosen.note)
        self.class_names = chosen.names
        return chosen.y

    def reference(self, data: Path, given: Path | None) -> Any:
        """Training inputs: those given, or the training part of the data if it has one."""
        found = self.read(
            given or data, TRAIN_FIRST if given else ("train",), sampled=True, extra=True, inputs_only=True
        )
        return found and found.x

    def labelled(self, path: Path, splits: tuple[str, ...], extra: bool = False) -> Data:
        found = self.read(path, splits, extra=extra)
        if found.y is None:
            raise InputError(f"{path} has no labels, which training needs. Give them with --labels.")
        return found

    def described(self, data: Data, rows: np.ndarray) -> list[str]:
        return [f"#{row}" if data.names is None else data.names[row] for row in rows]

    def label_columns(self, y: np.ndarray, title: str = "label") -> dict[str, list[Any]]:
        """Labels or answers for a CSV file: a class by its name, a column for each output, and nothing for a mask."""
        if self._targets is None:
            return {title: [int(one) if self.class_names is None else self.class_names[one] for one in y]}
        if any(side > 1 for side in y.shape[1:-1]) or self.gives_masks:
            return {}
        values = y.reshape(len(y), int(np.prod(y.shape[1:]))).astype(str).astype(float)  # float32's shortest decimals
        names = self.class_names or ([""] if values.shape[1] == 1 else list(map(str, range(values.shape[1]))))
        prefix = "" if self.class_names and title == "label" else title
        return {f"{prefix} {name}".strip(): column.tolist() for name, column in zip(names, values.T, strict=True)}


def findings_in(path: Path) -> Findings | None:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        if "kerascov.npy" not in archive.namelist():
            return None
    arrays.check_archive(path)
    return Findings.load(path)


def part(data: Data, rows: np.ndarray) -> Data:
    names = data.names and [data.names[row] for row in rows]
    return dataclasses.replace(data, x=take(data.x, rows), y=take(data.y, rows), names=names)


def _as_read(x: Any) -> Any:
    """Findings on columns, in the form that a CSV file gives."""
    return pd.DataFrame({name: np.ravel(cells) for name, cells in x.items()}) if isinstance(x, dict) else x


def _names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    is_file = "," not in text and Path(text).is_file()
    names = [name.strip() for name in (text_of(Path(text)).splitlines() if is_file else text.split(","))]
    return [name for name in names if name]


def _predicted(bound: BoundModel, x: np.ndarray) -> np.ndarray:
    try:
        return bound.predict(x)
    except InputError:  # at the wrong scale, a model may overflow
        return np.full(len(x), -1)


def _built_shape(model: Any) -> tuple[int | None, ...] | None:
    """Of one input of a subclassed model, if it was built on images."""
    shape = (model.get_build_config() or {}).get("input_shape") or ()
    is_image = len(shape) == 4 and all(isinstance(side, int | None) for side in shape)
    return tuple(shape[1:]) if is_image else None
