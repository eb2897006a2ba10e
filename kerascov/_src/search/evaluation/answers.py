"""How a model did on each input, and the metrics that a report takes of that."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.measure import performance, resampling
from kerascov._src.measure.resampling import Difference, Estimate, KerasMetric
from kerascov._src.problem import data
from kerascov._src.problem.checks import SeveralHeads
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.wrappers import Classifier, Wrapper
from kerascov._src.search.attacks.cascade import CascadeState, Outcome

CLEAN = "clean"
#: Before the name of a built-in metric, if a Keras metric has taken that name.
OWN = "own "
#: A model, or a list with a wrapper for each of its heads.
Models = Any


class Answers(NamedTuple):
    """With a row per input, clean or under one threat."""

    held: np.ndarray  # whether it is right, or the share of variations under which it is
    undecided: Any = None  # None for clean inputs
    rows: np.ndarray | None = None  # for the scorer
    outputs: Any = None  # the model's own, if a Keras metric needs them
    by_part: np.ndarray | None = None  # `rows` with each label or class of a mask at its own worst point

    @property
    def at_best(self) -> np.ndarray:
        """`held`, if the undecided inputs all do."""
        return self.held if self.undecided is None else self.held | self.undecided


class Metrics:
    """Those that the argument `metrics=` asks for, which by default are all that fit the task."""

    def __init__(self, problem: Problem, asked: Any = None) -> None:
        self._problem, self.scorer = problem, performance.scorer_of(problem.objective)
        self.own = list(dict.fromkeys(name.removeprefix(performance.EACH) for name in self.scorer.names))
        self.keras: list[KerasMetric] = []
        listed = list(asked) if isinstance(asked, Iterable) and not isinstance(asked, str) else [asked]
        listed = [name for name in self.own if name in self.scorer.names] if asked is None else listed
        for one, name in zip(listed, names_of(listed), strict=True):
            if one is not name:
                self.keras.append(KerasMetric(one, name))
                self.own = [own for own in self.own if own != name]
        self.chosen = [self.checked(name) for name in names_of(listed)]

    def checked(self, name: Any) -> str:
        known = ["accuracy", *(name for name in self.own if name in self.scorer.names)]
        known += ["worst_class_accuracy"] if self._problem.classes else []
        if name not in known + [one.name for one in self.keras]:
            task = f"{self._problem.classes:,} classes" if self._problem.classes else self._problem.objective.name
            raise InputError(
                f"{name!r} is not a metric for this model ({task}). Choose among {', '.join(known)}. In Python, "
                "metrics= also takes Keras metrics, such as keras.metrics.AUC()."
            )
        return name

    @property
    def of_parts(self) -> list[str]:
        """Those that have a figure for each class, label or output."""
        own = [name.removeprefix(performance.EACH) for name in self.scorer.names if name.startswith(performance.EACH)]
        return ["recall", *own] if self._problem.classes else own

    def fits_attacks(self, name: str) -> bool:
        """Among many classes an attack stops at any wrong one, which is not the worst for every metric."""
        if any(one.name == name for one in self.keras):
            return self._problem.classes <= 2
        return name not in self.scorer.clean_only and (name != "precision" or self._problem.classes == 2)

    def check_fits_attacks(self, name: str) -> None:
        if not self.fits_attacks(name):
            raise InputError(f"No attack looks for the worst {name!r} of this model, so it is only for clean inputs.")

    def given(self, batch: data.Batch) -> Any:
        """An unchecked batch's labels, as a Keras metric takes them."""
        return np.asarray(self._problem.objective.labels_of_head(batch.y)) if self.keras else None

    def outputs(self, x: Any) -> Any:
        return self._problem.head_outputs(x) if self.keras else None

    def clean(self, x: Any, right: np.ndarray, statistics: np.ndarray) -> Answers:
        return Answers(right, None, self.scorer.rows(statistics), self.outputs(x))

    def attacked(self, state: CascadeState, outcome: Outcome) -> Answers:
        """Rows of which the worst is not known are NaN."""
        worst = self._problem.join(state.record.x, state.batch.other_inputs) if self.keras else None
        return self.of_outcome(outcome)._replace(outputs=self.outputs(worst))

    def of_outcome(self, outcome: Outcome) -> Answers:
        """Without what Keras metrics need."""
        by_part = outcome.by_part if self._problem.objective.metric else None
        return Answers(
            outcome.robust, outcome.undecided, self.scorer.rows(outcome.before, outcome.after), None, by_part
        )

    def estimates(self, found: Answers, given: Any, weights: np.ndarray) -> list[Estimate]:
        """All of the task's own, since each class is judged whatever was asked for."""
        if not has_rows(found):
            return []
        own = _of_whole_and_parts(
            lambda rows: resampling.estimates(self.scorer, rows[0], weights, found.undecided), found
        )
        theirs = (one.estimates(given, found.outputs, weights, found.undecided) for one in self._keras_for(found))
        own = [one if one.metric in self.own else one._replace(metric=OWN + one.metric) for one in own]
        return own + [one for some in theirs for one in some]

    def differences(self, old: Answers, new: Answers, given: Any, weights: np.ndarray) -> list[Difference]:
        if not (has_rows(old) and has_rows(new)):
            return []
        undecided = [old.undecided, new.undecided]
        own = _of_whole_and_parts(lambda rows: resampling.differences(self.scorer, rows, weights, undecided), old, new)
        theirs = (one.differences(given, [old.outputs, new.outputs], weights) for one in self._keras_for(new))
        own = [one for one in own if one.metric in self.own and is_shown(one.metric, self.chosen)]
        return own + [one for some in theirs for one in some]

    def _keras_for(self, found: Answers) -> list[KerasMetric]:
        return [one for one in self.keras if found.undecided is None or self.fits_attacks(one.name)]


def names_of(asked: Sequence[Any]) -> list[Any]:
    """A Keras metric or a function has its own name, with a number if that is taken."""
    names: list[Any] = []
    for one in asked:
        if callable(one) and not isinstance(one, type):
            own, taken = getattr(one, "name", None) or getattr(one, "__name__", "metric"), [*names, *asked, "accuracy"]
            one = next(name for at in itertools.count(1) if (name := own + (f"_{at}" if at > 1 else "")) not in taken)
        names.append(one)
    return names


def _of_whole_and_parts(measure: Callable[[list[Any]], list[Any]], *found: Answers) -> list[Any]:
    whole = measure([one.rows for one in found])
    if found[0].by_part is None:
        return whole
    parts = measure([one.by_part for one in found])
    # No one point may reach every part's worst, but attacks that aim at one part at a time do not rule that out.
    bounded = (
        one._replace(low=min(one.low, other.low), high=max(one.high, other.high))
        for one in whole
        for other in parts
        if one.part is None and one[:2] == other[:2]
    )
    return [*bounded, *(one for one in parts if one.part is not None)]


def has_rows(found: Answers) -> bool:
    return found.rows is not None and not np.isnan(found.rows).any()


def is_shown(metric: str, chosen: Sequence[str]) -> bool:
    """A mean brings the figures that it is the mean of."""
    return metric in chosen or {"iou": "miou", "precision": "macro_precision", "f1": "macro_f1"}.get(metric) in chosen


def weights_of(classes: np.ndarray, totals: Any) -> np.ndarray:
    """How many of the data's inputs each one stands for, if the sample was drawn by class."""
    counts = np.bincount(classes, minlength=len(totals))
    if not len(totals) or ((counts == 0) & (np.asarray(totals) > 0)).any():
        return np.ones(len(classes))
    return np.asarray(totals)[classes] / counts[classes]


def first_of(model: Models) -> Any:
    return model[0] if isinstance(model, list | tuple) and model else model


def of_head(class_names: Any, head: str) -> Sequence[str] | None:
    return class_names.get(head) if isinstance(class_names, Mapping) else class_names


def heads_of(model: Models, source: Source) -> dict[str, Any]:
    """A wrapper for each head that has labels, by name. A model with one head to judge has the name ""."""
    if isinstance(model, list | tuple):
        named = {str(getattr(one, "output", None)): one for one in model}
        if "None" in named or len(named) < max(len(model), 1):
            raise InputError("In a list, each wrapper names another head, as kc.Classifier(model, output='kind') does.")
        return named
    if len(keras.tree.flatten(y := source.first.y)) < 2:
        return {"": model}
    try:
        Problem(model, source)
    except SeveralHeads as error:
        names = [name for name in error.names if name in y] if isinstance(y, Mapping) else error.names
        if len(names) != len(y):
            raise
        spec: Any = model if isinstance(model, Wrapper) else Classifier(model)
        return {name: dataclasses.replace(spec, output=name) for name in names}
    return {"": model}
