"""One data set of the user's, and the recipe by which it becomes model inputs."""

import dataclasses
import functools
import math
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kerascov._src.cli import evidence, output
from kerascov._src.cli.options import DataOptions, numbers
from kerascov._src.cli.subject import Subject, listed
from kerascov._src.core.errors import InputError, warn
from kerascov._src.io import arrays, datasets
from kerascov._src.io.datasets import Dataset, Request
from kerascov._src.io.images import Images, Masks
from kerascov._src.io.resizing import checked_fit
from kerascov._src.problem import front
from kerascov._src.problem.checks import conform, shape_fits
from kerascov._src.problem.data import is_frame, take
from kerascov._src.problem.frames import for_model
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import Recipe
from kerascov._src.problem.tasks.anomaly import Anomaly
from kerascov._src.problem.tasks.segmentation import Segmentation
from kerascov._src.problem.threats.space import InputSpace, check_bounds
from kerascov._src.search.fuzzing.findings import Findings

_HELD_VALUES, _BLOCK_VALUES = 100_000_000, 8_000_000


@dataclass(frozen=True)
class Data:
    """Some rows of the user's data, which become model inputs when they are asked for.

    Attributes:
        rows: Where they stand in the whole.
        all_names: Those of the whole's files, if it is files.
        values: How many numbers one image has, if it is files.
    """

    rows: np.ndarray
    inputs_at: Callable[[np.ndarray], Any]
    labels_at: Callable[[np.ndarray], np.ndarray] | None
    all_names: list[str] | None = None
    values: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def x(self) -> Any:
        """An array, or a frame of records."""
        return self.inputs_at(self.rows)

    @functools.cached_property
    def y(self) -> Any:
        return self.labels_at and self.labels_at(self.rows)

    @property
    def names(self) -> list[str]:
        return [self.all_names[row] if self.all_names else f"#{row}" for row in self.rows]

    def need_labels(self, path: Path, why: str) -> None:
        if self.labels_at is None:
            raise InputError(f"{path} has no labels, {why}. Give them with --labels.")

    def part(self, chosen: Any) -> "Data":
        return dataclasses.replace(self, rows=self.rows[chosen])

    def sample(self, most: int | None, seed: int) -> "Data":
        return self.part(np.sort(np.random.default_rng(seed).permutation(len(self))[:most]))

    def blocks(self, size: int) -> Iterator["Data"]:
        return (self.part(slice(start, start + size)) for start in range(0, len(self), size))

    def fed(self) -> tuple[Any, Any]:
        """The library's (x, y). More files than memory should hold are a stream, which has the labels in it."""
        return (self.x, self.y) if len(self) * self.values <= _HELD_VALUES else (_Stream(self), None)

    def packed(self) -> Any:
        """As one argument."""
        x, y = self.fed()
        return x if y is None else (x, y)


class _Stream:
    def __init__(self, data: Data) -> None:
        self._data, self._size = data, max(_BLOCK_VALUES // data.values, 1)

    def __len__(self) -> int:
        return math.ceil(len(self._data) / self._size)

    def __iter__(self) -> Iterator[Any]:
        return (block.x if block.y is None else (block.x, block.y) for block in self._data.blocks(self._size))


def findings_in(path: Path) -> Findings | None:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        if "kerascov.npy" not in archive.namelist():
            return None
    arrays.check_archive(path)
    return Findings.load(path)


def request_of(subject: Subject, needs_labels: bool) -> Request:
    options, shape = subject.options, subject.shape
    return Request(
        shape=(*shape[1:], shape[0]) if shape and subject.channels_first else shape,
        labels=options.labels,
        label_column=options.label_column,
        columns=listed(options.columns),
        classes=(classes := subject.class_names(subject.carried or subject.expected)),
        upright=options.upright is not False,
        fields=subject.records.fields or None,
        text=subject.records.text,
        vocabulary=subject.vocabulary,
        targets=subject.targets,
        masks=subject.output_sides[:2] if isinstance(subject.judged, Segmentation) else None,
        needs_labels=needs_labels,
        window=options.window,
        stride=options.stride,
        forecast=listed(options.forecast),
        states=classes if len(classes or ()) == 2 and isinstance(subject.judged, Anomaly) else None,
        sample_rate=options.sample_rate,
    )


def source_at(
    subject: Subject, path: Path, splits: tuple[str, ...], request: Request, rounded: bool
) -> "Source | None":
    if cases := findings_in(path):
        x = cases.x
        if subject.records and isinstance(x, dict):  # in the form that a CSV file gives
            x = pd.DataFrame({name: np.ravel(cells) for name, cells in x.items()})
        columns = request.columns or (list(x.columns) if is_frame(x) else None)
        stored = Dataset(x if subject.records else np.array(x), cases.y, str(path), columns=columns)
        return Source(subject, stored, request.needs_labels, cases=cases) if "" in splits else None
    for folder in filter(Path.is_dir, filter(None, (path, request.labels))):
        output.reads_folder(folder)
    if (found := datasets.read(path, dataclasses.replace(request, for_training=splits[0] == "train"), splits)) is None:
        return None
    output.reads(found.files)
    output.note(f"Read {len(found.x):,} {'unlabelled inputs' if found.y is None else 'inputs'} from {found.source}.")
    for text in found.notes:
        (warn if text.startswith("Left out") else output.note)(text)
    if isinstance(found.x, Images) and subject.judged:
        found = dataclasses.replace(found, x=dataclasses.replace(found.x, layer=front.own_resizing(subject.model)))
    if subject.records.fields:
        subject.records.check(found.x, found.source)
    return Source(subject, found, request.needs_labels, rounded)


@dataclass(frozen=True)
class Source:
    """One data set, which can be read by any recipe."""

    subject: Subject
    found: Dataset
    needs_labels: bool
    rounded: bool = False
    cases: Findings | None = None
    is_literal: bool = False  # whether its values are scaled as they are, whatever their range

    @property
    def files(self) -> Images | None:
        return self.found.x if isinstance(self.found.x, Images) else None

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        return (0, 255) if self.files else (float(np.nanmin(self.found.x)), float(np.nanmax(self.found.x)))

    @functools.cached_property
    def is_image(self) -> bool:
        if self.found.signal or (self.subject.takes_signals and not self.files):
            return False
        if self.files or self.subject.records or self.cases:
            return not self.subject.records and len(self.found.x.shape) > 2
        shape = _shaped(self.found.x[:1], self.subject).shape[1:]
        if len(shape) > 1:
            return len(shape) < 4 and sorted(shape)[-2] >= 8
        of_bytes = self.found.x.dtype == np.uint8 and self.extremes[1] > 32
        return math.prod(shape) >= 256 and (of_bytes or self.extremes in ((0, 1), (0, 255)))

    @functools.cached_property
    def white(self) -> int | None:
        """None unless the values are pixels of one of the usual ranges."""
        if self.is_literal or not self.is_image or self.extremes[0] < 0:
            return None
        x, high = self.found.x, self.extremes[1]
        if 32 < high <= 255 or (x.dtype == np.uint8 and high > 1 and len(x.shape) > 2):
            return 255
        if x.dtype == np.uint16 and high > 255:
            return 65535
        return 1 if high <= 1 else None

    def shape(self, recipe: Recipe | None) -> tuple[int, ...]:
        return () if self.subject.records else self.inputs(recipe, np.arange(1)).shape[1:]

    def read_by(self, recipe: Recipe) -> Images:
        way = {"fit": recipe.fit, "resize": recipe.resize, "decoder": recipe.decoder}
        return dataclasses.replace(self.found.x, upright=recipe.upright is not False, **way)

    def inputs(self, recipe: Recipe | None, rows: np.ndarray) -> Any:
        subject = self.subject
        if subject.records or self.cases or recipe is None:
            return take(self.found.x, rows)
        raw = _shaped(self.read_by(recipe)[rows] if self.files else self.found.x[rows], subject)
        if self.files and (self.rounded or subject.whole_numbers):
            raw = np.trunc(raw) if subject.whole_numbers else np.rint(raw)  # Keras casts by cutting off
        if recipe.bgr:
            if not subject.is_colour(raw.shape[1:]):
                raise InputError(f"--bgr needs colour images, but each input has shape {raw.shape[1:]}.")
            raw = np.flip(raw, 1 if subject.channels_first else 3)
        scale = recipe.for_white(self.white).scale if self.white else recipe.scale
        if (scale, recipe.mean, recipe.std) != (1, (0,), (1,)) or subject.judged is None:
            space, x = space_of(recipe, subject, (0, 1)), np.empty(raw.shape, np.float32)
            for start in range(0, len(raw), 1024):
                x[start : start + 1024] = space.from_pixels(raw[start : start + 1024] * np.float64(scale))
            raw = np.rint(x) if subject.whole_numbers and scale == 255 else x  # k / 255 × 255 may fall short of k
        return raw if subject.judged is None else conform(subject.model, raw, rows)

    def settled(self, earlier: Recipe | None, scaled_by_graph: bool) -> Recipe | None:
        """The recipe. `earlier` is that of other data for the same model, of which only the open parts may change."""
        if self.cases:
            return earlier
        subject, options = self.subject, self.subject.options
        recipe, is_scaled = (earlier, True) if earlier else declared_recipe(subject, self.white)
        if self.white and not is_scaled:
            recipe = dataclasses.replace(recipe, scale=1 / self.white)
            if self.white == 1 and (subject.whole_numbers or self.found.x.dtype.kind != "f"):
                is_scaled = bool(np.isin(self.found.x, (0, 1)).all())  # these say yes or no, and are no grey levels
        if subject.judged is None or not self.is_image:
            return recipe
        stated, has_order = recipe, options.bgr is not None or (subject.carried and not options.states_scaling)
        if scaled_by_graph and self.white and graph_scaling(subject):
            recipe, is_scaled, has_order = dataclasses.replace(recipe, bgr=False), False, options.bgr is False
        is_open = self.white and not (earlier or has_order) and subject.is_colour(self.shape(recipe))
        trial, recipes, by_labels = self._trial(recipe, None if is_open else recipe.bgr), [recipe], False
        if self.white and not is_scaled:
            expected = subject.expected if subject.expected and subject.expected.white else None
            recipes, by_labels = evidence.scalings(trial, recipe, expected)
        files = self.files and self.read_by(recipe)
        recipe = evidence.settled(trial, recipes, files, by_labels)
        if files and (files := self.read_by(recipe)).resized.any():
            how = "as the model itself does" if files.by_model else f"by --fit {recipe.fit or 'stretch'}"
            output.note(f"Resized {files.resized.sum():,} images to {files.shape[1]}×{files.shape[2]}, {how}.")
            recipe = recipe if files.by_model else dataclasses.replace(recipe, resize=recipe.resize or "keras")
        if files and files.lack_tensorflow:
            output.note("TensorFlow is not installed, so Pillow decodes the images. Its pixels differ slightly.")
            recipe = dataclasses.replace(recipe, decoder="pillow")
        if not earlier and self.white and (not options.states_scaling or recipe.bgr != stated.bgr):
            output.note(f"The images are read as with {evidence.flags_of(recipe)}.")
        return recipe

    def problem(self, recipe: Recipe | None) -> Problem:
        return Problem(self.subject.judged, self._taken(recipe, np.arange(min(len(self.found.x), 8))))

    def _taken(self, recipe: Recipe | None, rows: np.ndarray) -> Any:
        return conform(self.subject.model, for_model(self.subject.model, self.inputs(recipe, rows)), rows)

    def _trial(self, recipe: Recipe, bgr: bool | None) -> evidence.Trial:
        """`recipe` is the likeliest so far."""
        shape, problem = (len(self.found.x), *self.shape(recipe)), self.problem(recipe)
        meanings: list[evidence.Numbering] = []

        def labels_at(recipe: Recipe, rows: np.ndarray) -> list[np.ndarray]:
            return [one.y[rows] for one in meanings] or [self._targets(problem, recipe, rows)]

        usable = self.found.y is not None
        try:
            if usable and problem.classes:
                meanings += evidence.numberings(self.found, problem, self.subject.class_names(recipe))
                if meanings[0].is_sorted and problem.classes == 2:  # or a wrong order would speak for a wrong scale
                    meanings.append(evidence.Numbering(1 - meanings[0].y))
            elif usable:
                labels_at(recipe, np.arange(1))
        except InputError:
            if self.needs_labels:
                raise
            usable = False
        classes = meanings[0].y if meanings else None
        return evidence.Trial(self.subject.judged, shape, self.inputs, labels_at if usable else None, classes, bgr)

    def _targets(self, problem: Problem, recipe: Recipe | None, rows: np.ndarray) -> np.ndarray:
        """The labels of a task. Masks of two classes are often saved as 0 and 255, so that they can be seen."""
        given, judged = self.found.y, self.subject.judged
        y = given.read(rows, self.read_by(recipe or Recipe())) if isinstance(given, Masks) else given[rows]
        if recipe and self.found.predicted:  # the future of a channel is scaled as its past is
            mean, std = (
                np.broadcast_to(one, self.found.x.shape[2])[self.found.predicted] for one in (recipe.mean, recipe.std)
            )
            y = _as_forecast((y * recipe.scale - mean) / std, self.subject.output_sides)
        if isinstance(judged, Segmentation) and problem.objective.parts == 2 and judged.ignore_class != 255:
            y = y // 255 if self._mask_values <= {0, 255} else y
        return problem.objective.labels(y, rows)

    @functools.cached_property
    def _mask_values(self) -> frozenset[Any]:
        y = self.found.y
        return y.values if isinstance(y, Masks) else frozenset(np.unique(y).tolist())

    def data(self, recipe: Recipe | None, space: InputSpace, as_frame: bool) -> tuple[Data, list[str] | None]:
        """With the names of the classes, or of a task's outputs."""

        def inputs_at(rows: np.ndarray) -> Any:
            x = self.inputs(recipe, rows)
            if self.subject.records:
                return x
            check_bounds(space, x, rows, remedy="State the valid range with --bounds.")
            return _frame_of(x, self.found.columns) if as_frame else x

        labels_at, names = self._labels(recipe)
        values = math.prod(self.shape(recipe)) if self.files else 0
        return Data(np.arange(len(self.found.x)), inputs_at, labels_at, self.found.names, values), names

    def _labels(self, recipe: Recipe | None) -> tuple[Any, list[str] | None]:
        subject, found, names = self.subject, self.found, self.subject.class_names(recipe)
        if not self.needs_labels:
            return None, names
        if subject.judged is None or self.cases or (found.y is None and subject.targets is None):
            return None if found.y is None else found.y.__getitem__, names
        problem = self.problem(recipe)
        if subject.targets is not None:
            if names is not None and len(names) != problem.objective.parts:
                raise InputError(f"--classes has {len(names):,} names, but the task needs {problem.objective.parts:,}.")
            if names is None and len(found.label_names or ()) == problem.objective.parts:
                names = found.label_names
            if isinstance(found.y, np.ndarray):
                return self._targets(problem, recipe, np.arange(len(found.y))).__getitem__, names
            return found.y and functools.partial(self._targets, problem, recipe), names
        meanings = evidence.numberings(found, problem, names)
        if len(meanings) > 1 or meanings[0].is_sorted:
            meanings = [evidence.chosen(meanings, lambda rows: problem.predict(self._taken(recipe, rows)))]
        if meanings[0].note:
            output.note(meanings[0].note)
        return meanings[0].y.__getitem__, meanings[0].names


def _as_forecast(y: np.ndarray, sides: tuple[int, ...]) -> np.ndarray:
    """From (inputs, steps, columns), in the layout of the model's output. A flat one goes step by step."""
    given, wanted = ([side for side in one if side != 1] for one in (y.shape[1:], sides))
    if len(wanted) > 1 and sorted(given) != sorted(wanted):
        raise InputError(f"The model's output has shape {sides}, which is not that of {y.shape[2]} --forecast columns.")
    return y.swapaxes(1, 2) if len(wanted) > 1 and given != wanted else y


def declared_recipe(subject: Subject, white: int | None) -> tuple[Recipe, bool]:
    """What the flags state, over what the model or an earlier audit carries; and whether that includes a scaling."""
    options, recipe = subject.options, subject.carried or subject.expected or Recipe()
    stated: dict[str, Any] = {
        "fit": options.fit and checked_fit("--fit", options.fit),
        "resize": None if options.resize == "auto" else options.resize,
        "upright": options.upright,
        "bgr": options.bgr,
    }
    recipe = dataclasses.replace(recipe, **{part: value for part, value in stated.items() if value is not None})
    if stated["resize"]:  # which names a decoder too
        recipe = dataclasses.replace(recipe, decoder=None)
    # The scaling of pixels says nothing about values that are none, or are preprocessed already.
    applies = (recipe.white is None) == (white is None) and not options.states_scaling
    if applies and (subject.carried or (subject.expected and white is None)):
        return recipe.for_white(white) if white else recipe, True
    mean, std = tuple(numbers("--mean", options.mean or "0")), tuple(numbers("--std", options.std or "1"))
    scale = _scale(options, white) if options.scale else 1 / 255 if white == 255 and max(*mean, *std) <= 1 else 1.0
    scaling: dict[str, Any] = {"scale": scale, "mean": mean, "std": std, "bgr": bool(options.bgr), "white": white}
    return dataclasses.replace(recipe, **scaling), options.states_scaling


def _scale(options: DataOptions, white: int | None) -> float:
    scale, *more = numbers("--scale", str(options.scale))
    if more or not 0 < scale < math.inf:
        raise InputError(f"--scale is one positive number, such as 1/255; got {options.scale!r}.")
    if white == 255 and scale in (127.5, 128, 255, 256):
        raise InputError(f"--scale multiplies, and these pixels run to 255 already. To divide, give 1/{scale:g}.")
    return scale


def space_of(recipe: Recipe, subject: Subject, bounds: Any = None) -> InputSpace:
    """By default its values run from black to white."""
    bounds = bounds or (0, recipe.scale * (recipe.white or 1))
    order, layout = "bgr" if recipe.bgr else "rgb", "channels_first" if subject.channels_first else "channels_last"
    return InputSpace(tuple(bounds), np.squeeze(recipe.mean), np.squeeze(recipe.std), order, layout)


def graph_scaling(subject: Subject) -> Recipe | None:
    """The scaling that the model's graph shows, if it takes images."""
    if subject.records or len(subject.shape or ()) < 2:
        return None
    return evidence.shown_by_graph(subject.model, tuple(side or 67 for side in subject.shape or ()))


def _shaped(x: np.ndarray, subject: Subject) -> np.ndarray:
    """With the axes that the model takes, where only one arrangement gives those."""
    shape = subject.shape
    if shape is None:
        return x
    if x.ndim == 4 and len(shape) == 3 and not shape_fits(x.shape[1:], shape):
        x = next((y for y in (np.moveaxis(x, 3, 1), np.moveaxis(x, 1, 3)) if shape_fits(y.shape[1:], shape)), x)
    if None not in shape and math.prod(filter(None, shape)) == math.prod(x.shape[1:]):
        sides = [[side for side in each if side != 1] for each in (x.shape[1:], shape)]
        # Flat rows fold into grey images in one way only.
        if sides[0] == sides[1] or len(sides[1]) == 1 or list(map(len, sides)) == [1, 2]:
            return x.reshape(len(x), *filter(None, shape))
    return x


def _frame_of(matrix: np.ndarray, names: list[str] | None) -> pd.DataFrame:
    """For a `Table` on a model of one matrix. Whole numbers become integers, so that findings show them as such."""
    if matrix.ndim != 2:
        raise InputError(f"--threat table needs rows of numbers, but each input has shape {matrix.shape[1:]}.")
    frame = pd.DataFrame(matrix, columns=names or [f"column {at + 1}" for at in range(matrix.shape[1])])
    whole = ((matrix == np.rint(matrix)) & (np.abs(matrix) < 2**31)).all(axis=0)
    return frame.astype(dict.fromkeys(frame.columns[whole], np.int64))
