"""From files and flags to what the library takes: the data as the model gets it, and the space that it lies in."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kerascov._src.cli import evidence, output
from kerascov._src.cli.options import SIGNAL_THREATS, numbers
from kerascov._src.cli.sources import Data, Source, request_of, source_at, space_of
from kerascov._src.cli.subject import Subject
from kerascov._src.core.errors import InputError
from kerascov._src.io import datasets
from kerascov._src.io.datasets import Request
from kerascov._src.problem.checks import conform
from kerascov._src.problem.identity import declaration_of
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import Recipe, declare
from kerascov._src.problem.threats.base import Signal
from kerascov._src.problem.threats.space import InputSpace, show
from kerascov._src.problem.wrappers import Classifier
from kerascov._src.serve.layers.guarded import Guarded

TEST_FIRST, TRAIN_FIRST = ("test", "", "train"), ("train", "", "test")


@dataclass(frozen=True)
class Inputs:
    """What `open_inputs` gives.

    Attributes:
        reference: The second data that was asked for, if it is there.
        recipe: None for a fuzzer's findings, which are model inputs already.
        shape: That of one input.
        open_bounds: Whether the space's bounds are only the extremes of the data.
        gives_masks: Whether the model's output lies over its input, so that pixels must not move.
        files: The data's image files.
        signal: Its channels or its sample rate, if the files show that it is readings or sound.
        columns: Those of a table that the model takes by position.
        spacing: As in `Dataset`, for windows of readings.
    """

    subject: Subject
    data: Data
    reference: Data | None
    recipe: Recipe | None
    space: InputSpace
    shape: tuple[int, ...]
    class_names: list[str] | None
    is_pixels: bool
    open_bounds: bool
    gives_masks: bool
    files: list[Path]
    signal: Signal | None
    spacing: tuple[int, int] | None
    columns: list[str] | None

    def label_columns(self, y: np.ndarray, title: str = "label") -> dict[str, list[Any]]:
        """Labels or answers for a CSV file: a class by its name, a column for each output, and nothing for a mask."""
        if self.subject.targets is None:
            return {title: [int(one) if self.class_names is None else self.class_names[one] for one in y]}
        if any(side > 1 for side in y.shape[1:-1]) or self.gives_masks:
            return {}
        values = y.reshape(len(y), int(np.prod(y.shape[1:]))).astype(str).astype(float)  # float32's shortest decimals
        names = self.class_names or ([""] if values.shape[1] == 1 else list(map(str, range(values.shape[1]))))
        prefix = "" if self.class_names and title == "label" else title
        return {f"{prefix} {name}".strip(): column.tolist() for name, column in zip(names, values.T, strict=True)}


def open_inputs(
    subject: Subject,
    path: Path,
    splits: tuple[str, ...] = TEST_FIRST,
    *,
    reference: tuple[Path, tuple[str, ...]] | None = None,
    labelled: tuple[bool, bool] = (True, False),
    under: Collection[str | None] = (),
    rounded: bool = False,
    scaled_by_graph: bool = False,
) -> Inputs:
    """Read the first of `splits` that the path has, settle the recipe, and declare it on the model.

    Args:
        reference: A second path and its splits, which get the same recipe.
        labelled: Whether the labels of each are wanted. Those that are not may still serve as evidence.
        under: The names of the threats. A table's needs a frame, and those on series and sound take no pixels.
        rounded: Keep resized images to 8-bit levels.
        scaled_by_graph: The flags of the scaling are for another model, if this one's graph shows its own.
    """
    request, as_frame = request_of(subject, labelled[0]), "table" in under
    subject = dataclasses.replace(subject, takes_signals=bool(SIGNAL_THREATS.keys() & under))
    of_reference = dataclasses.replace(request, labels=None, needs_labels=labelled[1])
    if reference and not (request.columns or subject.records):
        columns = _shared_columns({path: request, reference[0]: of_reference})
        request, of_reference = (dataclasses.replace(one, columns=columns) for one in (request, of_reference))
    first = source_at(subject, path, splits, request, rounded)
    if first is None:
        raise InputError(f"{path} has no {splits[0]} part, such as x_{splits[0]} and y_{splits[0]}.")
    second = reference and source_at(subject, *reference, of_reference, rounded)
    sources, recipe = [one for one in (first, second) if one], None
    for source in sources:
        recipe = source.settled(recipe, scaled_by_graph)
    if (subject.records or as_frame) and recipe and (subject.options.bounds or not recipe.scales_as(Recipe())):
        why = "The model takes its columns or its text as they are written"
        raise InputError(
            f"{why if subject.records else '--threat table counts in the units of the columns'}, so --scale, --mean, "
            "--std and --bounds cannot apply. Put any scaling in the model, as a layer."
        )
    space, open_bounds = (first.cases.space, False) if first.cases else _space(sources, recipe or Recipe())
    data, names = first.data(recipe, space, as_frame)
    if recipe:
        recipe = dataclasses.replace(recipe, classes=tuple(names) if names else None)
    if recipe and subject.judged:
        declare(subject.model, dataclasses.replace(declaration_of(subject.judged), recipe=recipe))
    other = second.data(recipe, space, as_frame)[0] if second else None
    is_pixels = first.is_image and bool(np.isfinite(space.bounds[0]).all() and np.isfinite(space.bounds[1]).all())
    files = [one.path for one in first.files.files] if first.files else []
    masks = subject.targets is not None and first.problem(recipe).objective.overlays_input
    about = first.shape(recipe), names, is_pixels, open_bounds, masks, files, first.found.signal, first.found.spacing
    return Inputs(subject, data, other, recipe, space, *about, None if subject.records else first.found.columns)


def usual_threat(subject: Subject, path: Path, eps: str | None, norm: str) -> str:
    """The one that suits the model and its data. A budget is for a norm or a table."""
    return subject.records.threat or (not eps and datasets.kind_of_signal(path, request_of(subject, False))) or norm


def training_part(data: Path, given: Path | None) -> tuple[Path, tuple[str, ...]]:
    """For a reference: the data that is given, or the training part of DATA if it has one."""
    return (given, TRAIN_FIRST) if given else (data, ("train",))


def trial_of(model: Any, inputs: Inputs, prepared: Callable[[np.ndarray, InputSpace], np.ndarray]) -> evidence.Trial:
    """For a further model, which gets the tested one's images as `prepared` puts them into a space."""
    data, judged = inputs.data, Classifier(model.model if isinstance(model, Guarded) else model)

    def inputs_at(recipe: Recipe, rows: np.ndarray) -> np.ndarray:
        return conform(judged.model, prepared(data.part(rows).x, space_of(recipe, inputs.subject)))

    def labels_at(_: Recipe, rows: np.ndarray) -> list[np.ndarray]:
        return [data.part(rows).y]

    first, same_classes = np.arange(min(len(data), 8)), False
    x = inputs_at(evidence.UNIT, first)
    with contextlib.suppress(InputError):  # it need not be a classifier
        classes = Problem(inputs.subject.judged, data.part(first).x).classes
        same_classes = bool(classes) and Problem(judged, x).classes == classes
    y, bgr = data.y if same_classes else None, None if inputs.subject.is_colour(inputs.shape) else False
    return evidence.Trial(judged, (len(data), *x.shape[1:]), inputs_at, None if y is None else labels_at, y, bgr)


def check_same_scale(path: Path, model: Any, inputs: Inputs) -> None:
    """For a further model that is given the very arrays of the tested one."""

    def prepared(x: np.ndarray, space: InputSpace) -> np.ndarray:
        return space.from_images(inputs.space.to_images(x)).reshape(x.shape)

    if inputs.recipe and inputs.recipe.white and len(inputs.shape) > 1:
        evidence.check_takes(trial_of(model, inputs, prepared), inputs.recipe, path)


def _shared_columns(requests: dict[Path, Request]) -> list[str] | None:
    """A model of one matrix has no names that would tell which of two orders is its own."""
    orders: list[list[str]] = []
    for path, request in requests.items():
        with contextlib.suppress(InputError):  # the other table may say which columns count
            orders += filter(None, [datasets.feature_names(path, request)])
    if len(orders) == 2 and orders[0] != orders[1] and set(orders[0]) == set(orders[1]):
        raise InputError(
            f"{' and '.join(map(str, requests))} have the same columns in different orders, and the model has no names "
            "for them. List them in the model's order with --columns."
        )
    return orders[0] if orders else None


def _space(sources: list[Source], recipe: Recipe) -> tuple[InputSpace, bool]:
    """With whether its bounds are only the extremes of the data."""
    subject, first, is_open = sources[0].subject, sources[0], False
    if subject.records:
        return InputSpace(), False
    if subject.options.bounds is not None:
        if len(bounds := numbers("--bounds", subject.options.bounds)) != 2:
            raise InputError(f"--bounds is LOW,HIGH, such as 0,1; got {subject.options.bounds!r}.")
    else:
        ends: Any = (0, first.white) if first.white else (-math.inf, math.inf)
        if first.is_image and not first.white:
            is_open = max(np.abs(first.extremes)) > 1
            every = [end for source in sources if not source.cases for end in source.extremes]
            ends = (min(every), max(every)) if is_open else (-1, 1)
        bounds = [recipe.scale * end for end in ends]
    space, formula = space_of(recipe, subject, bounds), "value"
    if recipe.scale != 1:
        formula += f" / {1 / recipe.scale:g}" if recipe.scale < 1 else f" × {recipe.scale:g}"
    if (recipe.mean, recipe.std) != ((0,), (1,)):
        formula = f"({formula} − {show(space.mean)}) / {show(space.std)}"
    if formula != "value" or np.isfinite(bounds).any():
        output.note(f"The model gets {formula}. Scaled values are valid from {bounds[0]:g} to {bounds[1]:g}.")
    return space, bool(is_open)
