"""How a model takes its images and numbers its classes, by its graph, its statistics and the labels."""

import dataclasses
import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from scipy import special
from scipy.optimize import linear_sum_assignment

from kerascov._src import backend
from kerascov._src.cli import output
from kerascov._src.core.errors import InputError
from kerascov._src.core.statistics import ALPHA, in_turns, sampler, sign_test
from kerascov._src.io.datasets import Dataset
from kerascov._src.io.images import Images
from kerascov._src.problem import front
from kerascov._src.problem.checks import declared_inputs
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import Recipe

RAW, UNIT = Recipe(white=255), Recipe(1 / 255, white=255)
_IMAGENET = Recipe(1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), white=255)
_CAFFE = Recipe(1, (103.939, 116.779, 123.68), bgr=True, white=255)
_CIFAR = Recipe(1, (125.307, 122.95, 113.865), (62.9932, 62.0887, 66.7048), white=255)
_USUAL = {
    "0..1": UNIT,
    "0..255": RAW,
    "-1..1": Recipe(1 / 255, (0.5,), (0.5,), white=255),
    "ImageNet's mean and deviation": _IMAGENET,
    "Caffe's BGR": _CAFFE,
    "CIFAR-10's mean and deviation": _CIFAR,
}
_BLOCK, _MOST_ROWS, _MOST_VALUES = 32, 2048, 40_000_000
_BY_LUCK = 0.005
_MORE_ERRORS = 1.25  # a wrong way that is close to the right one may truly do a little better
_FITS, _APART = 0.25, 0.05  # in the standard deviations that a layer has stored
_SATURATED = 88  # a lead in logits at which every other class has probability 0 in float32
_FEW = 0.05  # of the files


class Question(InputError):
    """The evidence leaves several ways of reading the data."""


class Trial:
    """Runs a model on one sample of the data, read in several ways. No --seed is to change what that shows.

    Args:
        shape: That of all the data, as the model gets it.
        inputs: Gives some rows of the data under a recipe.
        labels: Gives their labels, in each way that those may be meant. None if there are none.
        classes: That of each row of the data, if the labels are classes.
        bgr: The order of the channels, or None if that is open.
    """

    def __init__(
        self,
        judged: Any,
        shape: tuple[int, ...],
        inputs: Callable[[Recipe, np.ndarray], Any],
        labels: Callable[[Recipe, np.ndarray], list[np.ndarray]] | None,
        classes: np.ndarray | None,
        bgr: bool | None,
    ) -> None:
        self.judged, self.model, self.inputs, self._labels, self.bgr = judged, judged.model, inputs, labels, bgr
        most = int(np.clip(_MOST_VALUES // math.prod(shape[1:]), 4 * _BLOCK, _MOST_ROWS))
        self.shape, self.brief, self.labelled = shape[1:], most // 4, labels is not None
        self._classes = np.zeros(shape[0], int) if classes is None else classes
        self.rows = by_class(self._classes, most)
        self.at_random = sampler(0).permutation(shape[0])[: self.brief]  # for the data's statistics
        self._blocks: dict[Recipe, list[tuple[np.ndarray, ...]]] = {}

    def answers(self, recipe: Recipe, rows: np.ndarray) -> np.ndarray:
        problem, outputs = self._run(recipe, rows)
        return problem.objective.predicted(outputs)

    def right(self, recipe: Recipe, count: int) -> np.ndarray:
        return self._scores(recipe, count)[0]

    def accuracy(self, recipe: Recipe, count: int) -> float:
        return self._overall(self.right(recipe, count))

    def beats(self, recipe: Recipe, other: Recipe, count: int, by_luck: float = _BY_LUCK) -> bool:
        if not self.labelled or sign_test(int(np.sum(~self.right(other, count))), 0) >= by_luck:
            return False  # too few errors to be beaten, so the first need not be run
        if self.accuracy(recipe, count) <= self.accuracy(other, count):
            return False  # a wrong way may gain on a rare class what it loses many times over on the others
        return clearly_better(self.right(recipe, count), self.right(other, count), by_luck)

    def in_best_order(self, recipe: Recipe) -> Recipe:
        """With its channels reversed, if that is open and the labels clearly favour it."""
        other = _reversed(recipe)
        is_ahead = self.bgr is None and self.beats(other, recipe, self.brief, by_luck=0.5)
        return other if is_ahead and self.beats(other, recipe, len(self.rows)) else recipe

    def loss(self, recipe: Recipe, count: int) -> float:
        """A classifier's cross-entropy, as a share of that of guessing. It is infinite if its outputs are saturated."""
        _, losses, leads = self._scores(recipe, count)
        return math.inf if np.median(leads) > _SATURATED else self._overall(losses)

    def unbeaten(self, recipes: list[Recipe]) -> list[Recipe]:
        """The sample grows until one is left."""
        count = _BLOCK
        while self.labelled and len(recipes) > 1 and count < 4 * len(self.rows):
            best = max(recipes, key=lambda one: self.accuracy(one, count))
            recipes = [one for one in recipes if not self.beats(best, one, count)]
            # Too high a contrast may keep most answers, but makes a model absurdly sure of them.
            if any(self.loss(one, count) < 0.5 for one in recipes):
                recipes = [one for one in recipes if self.loss(one, count) <= 1]
            count *= 4
        return recipes

    def _overall(self, values: np.ndarray) -> float:
        """The mean over the first rows, with each class weighted back to its share of the data."""
        drawn = self._classes[self.rows[: len(values)]]
        return float(np.average(values, weights=np.bincount(self._classes)[drawn] / np.bincount(drawn)[drawn]))

    def _run(self, recipe: Recipe, rows: np.ndarray) -> tuple[Problem, np.ndarray]:
        problem = Problem(self.judged, x := self.inputs(recipe, rows))
        return problem, problem.objective.decision(problem.unchecked_logits(x))

    def _scores(self, recipe: Recipe, count: int) -> list[np.ndarray]:
        """Whether each row is right, its loss, and its answer's lead, for the meaning of the labels that does best."""
        blocks = self._blocks.setdefault(recipe, [])
        for start in range(_BLOCK * len(blocks), min(count, len(self.rows)), _BLOCK):
            blocks.append(self._scored(recipe, self.rows[start : start + _BLOCK]))
        scores = [np.concatenate(part, axis=1)[:, :count] for part in zip(*blocks, strict=True)]
        return [part[scores[0].sum(axis=1).argmax()] for part in scores]

    def _scored(self, recipe: Recipe, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        problem, outputs = self._run(recipe, rows)
        finite = np.isfinite(outputs).reshape(len(rows), -1).all(axis=1)  # at a wrong scale, a model may overflow
        outputs = np.where(np.isfinite(outputs), outputs, 0)
        meanings = self._labels(recipe, rows) if self._labels else []
        right = np.array([finite & ~problem.objective.failed(outputs, y) for y in meanings])
        if not problem.classes:
            return right, np.ones(right.shape), np.zeros(right.shape)
        surprise = -special.log_softmax(outputs, axis=1) / math.log(problem.classes)
        losses = np.array([surprise[np.arange(len(y)), y] for y in meanings])
        return right, losses, np.tile(np.ptp(np.sort(outputs)[:, -2:], axis=1), (len(right), 1))


def by_class(classes: np.ndarray, most: int) -> np.ndarray:
    """Random rows, among which the classes take turns, so that the rare ones have a say."""
    rows = sampler(0).permutation(len(classes))
    return rows[in_turns(classes[rows])][:most]


def _reversed(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, bgr=not recipe.bgr)


def clearly_better(right: np.ndarray, otherwise: np.ndarray, by_luck: float = _BY_LUCK) -> bool:
    """Whether one way of reading the data gets most inputs right, and more than another by a sign test."""
    won, lost = int((right & ~otherwise).sum()), int((otherwise & ~right).sum())
    by_far = np.sum(~otherwise) >= _MORE_ERRORS * np.sum(~right)
    return bool(right.mean() > 0.5 and by_far and sign_test(won, lost) < by_luck)


def scalings(trial: Trial, start: Recipe, expected: Recipe | None = None) -> tuple[list[Recipe], bool]:
    """`start` under each scaling that the evidence leaves, and whether that was only the labels.

    An `expected` scaling stands, unless it is contradicted.
    """

    def completed(scaling: Recipe) -> Recipe:
        own = scaling.for_white(start.white or 255)
        bgr = own.bgr or start.bgr if trial.bgr is None else trial.bgr
        return dataclasses.replace(start, scale=own.scale, mean=own.mean, std=own.std, bgr=bgr)

    usual = [completed(one) for one in _USUAL.values() if _suits(one, trial.shape)]
    if certain := _by_input(trial.model, start, usual):
        if len(certain) > 1:
            raise question(None, certain, "the range that its input was quantised for does not tell")
        return [completed(certain[0])], False
    shown, fitting = _by_first_layers(trial.model, trial.shape), _by_statistics(trial, usual)
    if start.white == 1 and not (expected or shown):
        expected = UNIT  # floats are most likely the very arrays that it was trained on
    claimed = [completed(one) for one in (expected, shown, fitting) if one]
    if not claimed:
        return trial.unbeaten(list(map(trial.in_best_order, usual))), True
    claimed[0] = trial.in_best_order(claimed[0])
    others = [one for one in [*claimed, *usual] if not any(map(claimed[0].scales_as, (one, _reversed(one))))]
    if rivals := [one for one in others if one in claimed or trial.beats(one, claimed[0], trial.brief)]:
        raise question(trial, [claimed[0], *rivals], "the evidence points in several directions")
    return claimed[:1], False


def shown_by_graph(model: Any, shape: tuple[int, ...]) -> Recipe | None:
    certain = _by_input(model, RAW, list(_USUAL.values()))
    return certain[0] if len(certain) == 1 else _by_first_layers(model, shape)


def _suits(scaling: Recipe, shape: tuple[int, ...]) -> bool:
    if scaling is _CIFAR:
        return shape in ((32, 32, 3), (3, 32, 32))
    return len(scaling.mean) == 1 or (len(shape) == 3 and 3 in (shape[0], shape[2]))


def _ends(recipe: Recipe) -> np.ndarray:
    """(2, channels): what black and white become."""
    return (np.array([[0], [recipe.scale * (recipe.white or 1)]]) - recipe.mean) / recipe.std


def _by_input(model: Any, start: Recipe, usual: list[Recipe]) -> list[Recipe]:
    """What the model's input declares: whole numbers, a KerasHub converter that scales, or a quantised range."""
    if types := [str(tensor.dtype) for tensor in declared_inputs(model) if "int" in str(tensor.dtype)]:
        return [Recipe(white=65535) if start.white == 65535 and types[0] != "uint8" else RAW]
    if getattr(front.hub_converter(model), "scale", None) is not None:
        return [RAW]
    if (held := getattr(model, "input_range", None)) is None:
        return []
    spans = [(_ends(one).min(), _ends(one).max()) for one in usual]
    near = [one for one, span in zip(usual, spans, strict=True) if np.allclose(held, span, 0, 0.1 * np.ptp(span))]
    return near or usual


def _by_first_layers(model: Any, shape: tuple[int, ...]) -> Recipe | None:
    """The range of pixels that the model itself turns into one of the usual scalings."""
    if not any(map(front.has_weights, backend.layers_of(model))):
        return None
    usual, found = [np.median(_ends(one), axis=1) for one in _USUAL.values()], []
    for recipe in (RAW, UNIT):
        given = np.median(_ends(recipe), axis=1)
        x = np.stack([np.full(shape, end, np.float32) for end in given])
        arrived = front.arrivals(model, x, front.has_weights, lambda _: True)
        for made in (np.median(one.input.reshape(2, -1), axis=1) for one in arrived if one.input.shape[:1] == (2,)):
            spans = [np.ptp(ends) for ends in usual if not np.isclose(np.ptp(ends), np.ptp(given))]
            is_caffe = np.allclose(made, np.median(_ends(_CAFFE), axis=1), 0.02)
            if is_caffe or np.isclose(np.ptp(made), spans, 0.02).any():
                found.append(recipe)
    return found[0] if len(set(found)) == 1 else None


def _stores_statistics(layer: Any) -> bool:
    if isinstance(layer, keras.layers.BatchNormalization):
        return bool((ops.convert_to_numpy(layer.moving_variance) != 1).any())
    return isinstance(layer, keras.layers.Normalization) and not layer.invert


def _by_statistics(trial: Trial, recipes: list[Recipe]) -> Recipe | None:
    """The one under which the data alone matches what the first normalising layer saw in training."""
    if not any(map(_stores_statistics, backend.layers_of(trial.model))):
        return None
    distances = np.array([_distance(trial, recipe) for recipe in recipes])
    best, second = np.sort(distances)[:2]
    return recipes[distances.argmin()] if best < _FITS and second > max(1.5 * best, best + _APART) else None


def _distance(trial: Trial, recipe: Recipe) -> float:
    """Between the data's mean and deviation and the stored ones, in the median channel."""
    moments, sample = [], trial.at_random
    for rows in np.array_split(sample, math.ceil(len(sample) / _BLOCK)):
        if (arrival := front.first_arrival(trial.model, trial.inputs(recipe, rows), _stores_statistics)) is None:
            return math.inf
        layer, values = arrival
        if isinstance(layer, keras.layers.BatchNormalization):
            stored, values = (layer.moving_mean, layer.moving_variance), np.moveaxis(values, layer.axis, -1)
        else:
            stored = layer.mean, layer.variance
        mean, variance = (ops.convert_to_numpy(ops.cast(one, "float32")).ravel() for one in stored)
        values = values.reshape(-1, len(mean))
        moments.append([values.mean(axis=0, dtype=float), np.square(values).mean(axis=0, dtype=float)])
    seen_mean, squares = np.mean(moments, axis=0)
    # After brief training, moving statistics have come only part of the way from 0 and 1.
    shares = np.geomspace(max(1 - getattr(layer, "momentum", 0), 1e-3), 1, 60)[:, None]
    deviation = np.sqrt(1 - shares + shares * np.maximum(squares - seen_mean**2, 0))
    gaps = np.hypot(shares * seen_mean - mean, deviation - np.sqrt(variance)) / np.sqrt(np.maximum(variance, 1e-12))
    return float(np.nan_to_num(np.median(gaps, axis=1), nan=math.inf).min())


def settled(trial: Trial, recipes: list[Recipe], files: Images | None, by_labels: bool) -> Recipe:
    """The one recipe that is left once image files have been fitted and turned in each way.

    Args:
        recipes: Those of `scalings`.
        by_labels: Whether only the labels have spoken for their scaling.
    """
    recipes = list(map(trial.in_best_order, recipes))
    ways = _ways(trial, recipes[0], files) if files else [{}]
    left = trial.unbeaten([dataclasses.replace(recipe, **way) for recipe in recipes for way in ways])
    if len(left) > 1:
        raise question(trial, left, "the labels fit several ways" if trial.labelled else "there are no labels")
    # These cannot be ruled out one by one, as there is no end to them. They count if the labels favour them.
    recipe, others = left[0], [_standardised(trial, left[0])] if by_labels else []
    rivals = [one for one in others if trial.loss(one, trial.brief) < trial.loss(recipe, trial.brief) / 2 - 0.02]
    if files and files.resized.any() and not files.by_model:
        if recipes[0].fit is None:
            others.append(dataclasses.replace(recipe, fit="center"))
        if recipe.resize is None:
            others += [dataclasses.replace(recipe, resize=name) for name in ("bilinear", "nearest")]
    rivals += [one for one in others if trial.beats(one, recipe, trial.brief, ALPHA)]
    if rivals:
        raise question(trial, [recipe, *rivals], "the labels favour a way that is not the usual one")
    # Data of other colours than the training data may mislead the statistics, so they only raise the question.
    both = [recipe, other := _reversed(recipe)]
    if trial.bgr is None and _by_statistics(trial, both) == other and not trial.beats(recipe, other, len(trial.rows)):
        raise question(trial, both, "its stored statistics fit the other order of the channels")
    return recipe


def _ways(trial: Trial, recipe: Recipe, files: Images) -> list[dict[str, Any]]:
    """Of the parts that the recipe leaves open, those that matter for these files."""
    open_parts: dict[str, tuple[Any, ...]] = {}
    as_stored = dataclasses.replace(files, upright=False)
    misshapen = files.misshapen | as_stored.misshapen if recipe.upright is None else files.misshapen
    for part, values, affected in (
        ("fit", ("stretch", "crop", "pad"), misshapen & (not files.by_model)),
        ("upright", (True, False), files.tagged),
    ):
        if getattr(recipe, part) is not None or not affected.any():
            continue
        if affected.mean() <= _FEW and len(rows := np.flatnonzero(affected)) <= trial.brief:
            ways: list[dict[str, Any]] = [{part: one} for one in values]
            first, *others = (trial.answers(dataclasses.replace(recipe, **way), rows) for way in ways)
            if all(np.array_equal(first, other) for other in others):
                output.note(
                    f"The model gives the {len(rows):,} images that differ by --{part} the same answers anyway."
                )
                continue
        open_parts[part] = values
    return [dict(zip(open_parts, way, strict=True)) for way in itertools.product(*open_parts.values())]


def _standardised(trial: Trial, recipe: Recipe) -> Recipe:
    """By the data's own mean and deviation."""
    unit = dataclasses.replace(recipe, scale=1 / (recipe.white or 1), mean=(0.0,), std=(1.0,))
    x = trial.inputs(unit, trial.at_random)
    if x.ndim == 4 and x.shape[1] == 3 != x.shape[3]:
        x = np.moveaxis(x, 1, 3)
    pixels = x.reshape(-1, x.shape[3] if x.ndim == 4 else 1).astype(float)
    mean, std = (tuple(one.round(4).tolist()) for one in (pixels.mean(axis=0), pixels.std(axis=0).clip(1e-3)))
    return dataclasses.replace(unit, mean=mean, std=std)


def check_takes(trial: Trial, recipe: Recipe, name: object) -> None:
    """For a further model that is given the very inputs of the tested one."""
    try:
        left = scalings(trial, recipe, recipe)[0]
    except Question:
        left = []
    if left and left[0].bgr != recipe.bgr:
        raise InputError(f"{name} takes its channels in the other order. Save it behind a layer that reverses them.")
    if not left or not left[0].scales_as(recipe):
        raise InputError(
            f"{name} gets the first model's inputs, as with {flags_of(recipe)}, but its layers or the labels show that "
            "it takes another scale. Save it behind a Rescaling layer, so that both take the same inputs."
        )


def question(trial: Trial | None, recipes: Sequence[Recipe], why: str) -> Question:
    lines = []
    for recipe in dict.fromkeys(recipes):
        remarks = [name for name, usual in _USUAL.items() if recipe.white and usual.scales_as(recipe)]
        if trial and trial.labelled:
            remarks.append(f"{trial.accuracy(recipe, trial.brief):.1%} of {len(trial.at_random):,} right")
        order = " --no-bgr" if not recipe.bgr and _reversed(recipe) in recipes else ""
        lines.append(f"  {flags_of(recipe)}{order}  # {', '.join(remarks)}".removesuffix("  # "))
    return Question(
        f"Cannot tell how the model takes its images: {why}. Add the flags of the way that it was trained, "
        "with --classes if the order of its classes is not the sorted one:\n" + "\n".join(lines)
    )


def flags_of(recipe: Recipe) -> str:
    """Those that state it, apart from its classes."""
    flags = [f"--scale={recipe.scale:.7g}" if recipe.scale >= 1 else f"--scale=1/{1 / recipe.scale:.7g}"]
    for name in ("mean", "std"):
        if (values := getattr(recipe, name)) != getattr(RAW, name):
            flags.append(f"--{name}={','.join(f'{value:.7g}' for value in values)}")
    if recipe.bgr:
        flags.append("--bgr")
    flags += [f"--{name}={getattr(recipe, name)}" for name in ("fit", "resize") if getattr(recipe, name)]
    if recipe.upright is not None:
        flags.append("--upright" if recipe.upright else "--no-upright")
    return shlex.join(flags)


_WHOLE = re.compile(r"(-?\d+)(?:[.,]0+)?")
_DECIMAL = re.compile(r"-?\d*\.?\d+(?:[eE][+-]?\d+)?")
_OF_A_CLASS, _FOR_AN_ORDER = 32, (128, 4096)  # rows
_IF_AMOUNTS = "If the model predicts numbers, pass --task regression with a --tolerance."


class Numbering(NamedTuple):
    y: np.ndarray
    names: list[str] | None = None  # in the model's order; None where labels are class numbers
    note: str = ""
    is_sorted: bool = False  # whether the order is only that of the names


def numberings(found: Dataset, problem: Problem, names: list[str] | None) -> list[Numbering]:
    """The usual reading of the labels, and then any others that numbers may have had in training."""
    given, classes = np.asarray(found.y), problem.classes
    if names is not None and len(names) != classes:
        raise InputError(f"--classes has {len(names):,} names, but the model has {classes:,} classes.")
    if given.dtype.kind not in "SU":
        if given.size != len(given) or not np.isfinite(given).all() or (given != np.round(given)).any():
            return [Numbering(problem.objective.labels(given), names)]
        return _of_numbers(given.ravel().astype(np.int64), classes, names)
    labels = [label.strip() for label in given.astype(str).ravel().tolist()]
    if names is not None and set(labels) <= set(names):
        return [_of_names(labels, names)]
    if names is None and _are_amounts(labels, classes):  # the objective takes smoothed labels, and explains others
        return [Numbering(problem.objective.labels(np.array(labels, float)))]
    if (numbers := _numbers(labels)) is None or (min(numbers) < 0 and names is None):
        return [_of_names(labels, names) if names else _sorted(labels, _every_name(found.classes, labels, classes))]
    if names is None and found.by_folder:
        return _of_numbered_folders(labels, numbers, [name.strip() for name in found.classes or ()], classes)
    return _of_numbers(np.array(numbers), classes, names)


def chosen(meanings: list[Numbering], predict: Callable[[np.ndarray], np.ndarray]) -> Numbering:
    """The usual one, unless the model's answers on some rows of each class clearly agree with another."""
    best = meanings[0]
    rows = by_class(best.y, int(np.clip(_OF_A_CLASS * len(np.unique(best.y)), *_FOR_AN_ORDER)))
    rows = rows[np.argsort(best.y[rows], kind="stable")]  # so that every other row is half of each class
    answers = np.concatenate([predict(rows[start : start + _BLOCK]) for start in range(0, len(rows), _BLOCK)])
    for other in meanings[1:]:
        if _agrees_more(answers, other.y[rows], best.y[rows]):
            best = other
    if not best.is_sorted or not best.names or len(rows) < 2:
        return best
    # An order is chosen on half of the rows and tested on the rest, since some order fits any few.
    y, counts = best.y[rows], np.eye(len(best.names)) / 2
    np.add.at(counts, (y[::2], answers[::2]), 1)
    order = linear_sum_assignment(counts, maximize=True)[1]
    if _agrees_more(answers[1::2], order[y[1::2]], y[1::2]):
        orders = [best.names[label] for label in np.argsort(order)], best.names
        flags = [shlex.quote(f"--classes={','.join(names)}") for names in orders]
        raise Question(
            "Cannot tell the order of the model's classes. Add the flag of the order that it was trained on:\n"
            f"  {flags[0]}  # as its answers suggest\n  {flags[1]}  # sorted"
        )
    return best


def _agrees_more(answers: np.ndarray, other: np.ndarray, usual: np.ndarray) -> bool:
    """Where the two differ, since errors on the remaining classes would drown two that are swapped."""
    moved = other != usual
    return bool(moved.any()) and clearly_better((answers == other)[moved], (answers == usual)[moved])


def _numbers(texts: list[str]) -> list[int] | None:
    matches = [_WHOLE.fullmatch(text) for text in texts]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def _are_amounts(texts: list[str], classes: int) -> bool:
    distinct = set(texts)
    return len(distinct) > classes and all(map(_DECIMAL.fullmatch, distinct)) and _numbers(list(distinct)) is None


def _of_numbers(numbers: np.ndarray, classes: int, names: list[str] | None) -> list[Numbering]:
    distinct, named = np.unique(numbers).tolist(), _numbers(names or [""]) or []
    found = [Numbering(numbers.astype(np.int32), names)] if distinct[0] >= 0 and distinct[-1] < classes else []
    if set(distinct) <= set(named):
        y = np.array([named.index(number) for number in distinct], np.int32)[np.searchsorted(distinct, numbers)]
        if (y != numbers).any():
            found.append(Numbering(y, names, "The labels are taken as names among --classes."))
    if found:
        return found
    row = int(np.argmax((numbers < 0) | (numbers >= classes)))
    from_one = distinct[0] >= 1 and distinct[-1] <= classes
    likely = distinct if len(distinct) == classes else list(range(1, classes + 1)) if from_one else []
    example = f", such as --classes={','.join(map(str, likely))}" if 0 < len(likely) <= 30 else ""
    raise InputError(
        f"Input {row} has a label out of range for a model with {classes:,} classes, which run from "
        f"0 to {classes - 1}. List the label of each class, in the model's order, with --classes{example}.",
        _IF_AMOUNTS if len(distinct) > classes else "",
    )


def _of_numbered_folders(labels: list[str], numbers: list[int], folders: list[str], classes: int) -> list[Numbering]:
    counted = [[str(number) for number in range(first, first + classes)] for first in (0, 1)]
    if len(folders) == classes:
        if folders == counted[0]:
            return _of_numbers(np.array(numbers), classes, None)
        usual, orders = _sorted(labels, folders), [sorted(folders, key=lambda name: (len(name), name))]
    else:  # the position of a folder among some of the classes says nothing
        note = f"There are {len(folders):,} folders for {classes:,} classes, so their names are taken as class numbers."
        usual = _of_numbers(np.array(numbers), classes, None)[0]._replace(note=note)
        labels, orders = list(map(str, numbers)), [counted[1], *map(sorted, counted)]
    others = [_of_names(labels, order) for order in orders if set(labels) <= set(order)]
    note = "The folders are taken as the classes {}, since the model clearly agrees with that order."
    return [usual] + [
        other._replace(note=note.format(_some(other.names or []))) for other in others if (other.y != usual.y).any()
    ]


def _of_names(labels: list[str], names: list[str]) -> Numbering:
    positions = {name: number for number, name in enumerate(names)}
    if unknown := [row for row, label in enumerate(labels) if label not in positions]:
        raise InputError(f"The label of input {unknown[0]} is not among the classes {names[:12]}. See --classes.")
    return Numbering(np.array([positions[label] for label in labels], np.int32), names)


def _sorted(labels: list[str], names: list[str]) -> Numbering:
    return _of_names(labels, names)._replace(
        note=f"Classes are numbered in sorted order: {_some(names)}.", is_sorted=True
    )


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 8 else [*names[:8], "…"])


def _every_name(folders: list[str] | None, labels: list[str], classes: int) -> list[str]:
    """Keras and scikit-learn number classes in sorted order, which says nothing unless all are there."""
    names = [name.strip() for name in folders] if folders and len(folders) == classes else sorted(set(labels))
    spellings = Counter(map(str.casefold, names))
    alike = [name for name in names if spellings[name.casefold()] > 1]
    if len(names) != classes or alike:
        problem = f"names {len(names):,} classes"  # far too many may be another column's texts, so none is quoted
        if alike and len(spellings) <= classes:
            problem = f"spells a class in several ways, {alike[:4]}"
        raise InputError(
            f"The data {problem}, and the model has {classes:,}. List the model's classes in its order with --classes.",
            _IF_AMOUNTS if all(map(_DECIMAL.fullmatch, names)) else "",
        )
    return names
