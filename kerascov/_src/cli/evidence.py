"""How a model takes its images, by what its graph, its stored statistics and the labels show. Otherwise, a question."""

import dataclasses
import itertools
import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import special

from kerascov._src import backend
from kerascov._src.cli import output
from kerascov._src.core.errors import InputError
from kerascov._src.core.statistics import ALPHA, in_turns, sign_test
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
        self.at_random = np.random.default_rng(0).permutation(shape[0])[: self.brief]  # for the data's statistics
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
    rows = np.random.default_rng(0).permutation(len(classes))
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
