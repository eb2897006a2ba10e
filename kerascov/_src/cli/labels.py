"""Which of a model's classes each label in the data stands for."""

import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from kerascov._src.cli.evidence import Question, by_class, clearly_better
from kerascov._src.core.errors import InputError
from kerascov._src.io.datasets import Dataset
from kerascov._src.io.text import text_of
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import Recipe

_WHOLE = re.compile(r"(-?\d+)(?:[.,]0+)?")
_DECIMAL = re.compile(r"-?\d*\.?\d+(?:[eE][+-]?\d+)?")
_OF_A_CLASS, _FEWEST_ROWS, _MOST_ROWS, _BLOCK = 32, 128, 4096, 128
_IF_AMOUNTS = "If the model predicts numbers, pass --task regression with a --tolerance."


class Numbering(NamedTuple):
    y: np.ndarray
    names: list[str] | None = None  # in the model's order; None where labels are class numbers
    note: str = ""
    is_sorted: bool = False  # whether the order is only that of the names


def listed(text: str | None) -> list[str] | None:
    """Names with commas, or those on the lines of a file."""
    if text is None:
        return None
    is_file = "," not in text and Path(text).is_file()
    names = [name.strip() for name in (text_of(Path(text)).splitlines() if is_file else text.split(","))]
    return [name for name in names if name]


def class_names(flag: str | None, recipe: Recipe | None) -> list[str] | None:
    """A file may number its lines from 0, as Teachable Machine's labels.txt does."""
    names = listed(flag)
    if names is None:
        return list(recipe.classes) if recipe and recipe.classes else None
    numbered = [re.fullmatch(rf"{number}[\s:,]+(\S.*)", name) for number, name in enumerate(names)]
    return [match[1] for match in numbered if match] if all(numbered) else names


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
    rows = by_class(best.y, int(np.clip(_OF_A_CLASS * len(np.unique(best.y)), _FEWEST_ROWS, _MOST_ROWS)))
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
