"""What is true of a problem, by trying its variations on plain `predict`. Nothing here knows of kerascov.

Two ways to compute one output differ by rounding. So each verdict is taken twice, once leaning a little towards the
label and once against it, and a test may rely only on what holds both times.
"""

import dataclasses
import functools
import itertools
import math
import unicodedata

import numpy as np
import pandas as pd
from scipy import special

MIN_IOU = 0.613  # no ratio of small whole numbers, so that no image ties
TOLERANCE = 1.0


def take(rows, which):
    return rows.iloc[which] if isinstance(rows, pd.DataFrame) else rows[which]


def join(parts):
    return pd.concat(parts, ignore_index=True) if isinstance(parts[0], pd.DataFrame) else np.concatenate(parts)


def _flat(values):
    return np.reshape(values, (len(values), math.prod(np.shape(values)[1:])))


def _same(new, old):
    """As `predict` sees them, which reads every float in 32 bits."""
    if old.dtype.kind != "f":
        return new == old
    return (np.float32(new) == np.float32(old)) | (np.isnan(new) & np.isnan(old))


@dataclasses.dataclass
class Rule:
    """What a task counts as right."""

    task: str
    threshold: float = 0.5

    def answers(self, outputs):
        if self.task == "regression":
            return outputs
        if self.task in ("binary", "multi-label"):
            above = (outputs > self.threshold).astype(int)
            return above[:, 0] if self.task == "binary" else above
        return outputs.argmax(-1)

    def leads(self, outputs, y):
        """How far each label, output or pixel is from being wrong, as one row for each input."""
        if self.task == "regression":
            return TOLERANCE - np.abs(outputs - y)
        if self.task in ("binary", "multi-label"):
            return (2 * _flat(y) - 1) * (outputs - self.threshold)
        own = np.arange(outputs.shape[-1]) == y[..., None]
        return _flat(np.where(own, outputs, -np.inf).max(-1) - np.where(own, -np.inf, outputs).max(-1))

    def passes(self, outputs, y, lean=0.0):
        hits = self.leads(outputs, y) + lean > 0
        if self.task != "segmentation":
            return hits.all(1)
        # With two classes, every wrong pixel is in the union of both.
        shared = np.stack([(hits & (_flat(y) == one)).sum(1) for one in (0, 1)])
        union = shared + (~hits).sum(1)
        return (shared / np.maximum(union, 1)).sum(0) / (union > 0).sum(0) >= MIN_IOU


def doubt(outputs, task, by):
    """The scores that the docstrings of kc.selection define."""
    p = special.softmax(outputs, 1) if task == "logits" else outputs
    p = np.sort(np.hstack([1 - p, p]) if task == "binary" else p)
    return {"deep_gini": 1 - (p**2).sum(1), "entropy": special.entr(p).sum(1), "margin": 1 - p[:, -1] + p[:, -2]}[by]


@dataclasses.dataclass
class Ball:
    """Changes of at most `eps`, which has the shape of an input and is 0 where nothing may change."""

    eps: np.ndarray
    norm: str = "linf"
    low: np.ndarray | float = -np.inf
    high: np.ndarray | float = np.inf
    step: np.ndarray | float | None = None
    complete = False

    def variations(self, rows):
        """A grid over the first two free values, drawn in a little so that rounding leaves it inside."""
        free = np.flatnonzero(self.eps)[:2]
        for point in itertools.product(np.linspace(-1, 1, 9), repeat=2):
            change = np.zeros(self.eps.shape)
            change.flat[free] = np.divide(point, max(1, np.linalg.norm(point))) if self.norm == "l2" else point
            change *= 0.999 * self.eps
            if self.step is not None:
                change = np.trunc(change / self.step) * self.step
            yield np.clip(rows + change, self.low, self.high).astype(rows.dtype)

    def allows(self, x, x0):
        untouched = _flat(_same(x, x0) | (self.eps > 0)).all(1)
        x, x0 = (np.nan_to_num(one.astype(float)) for one in (x, x0))
        rounding = 2 * np.spacing(np.float32(np.abs(x0) + self.eps))
        moved = _flat(np.maximum(np.abs(x - x0) - rounding, 0) / np.where(self.eps > 0, self.eps, 1))
        near = np.linalg.norm(moved, np.inf if self.norm == "linf" else 2, axis=1) <= 1.0001
        inside = _flat((x >= self.low - rounding) & (x <= self.high + rounding)).all(1)
        levels = 0 * x if self.step is None else (x - self.low) / self.step
        return untouched & near & inside & _flat(np.abs(levels - levels.round()) < 0.01).all(1)


def darkened(images, factor):
    return factor * images


def striped(images, severity):
    return images * np.where(np.arange(images.shape[1]) % 3, 1, 1 - severity / 5)[:, None, None]


def covered(images, top, left):
    images = images.copy()
    images[:, top : top + 4, left : left + 4] = images.mean((1, 2), keepdims=True)
    return images


def shifted(images, down, right):
    return np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)))[:, 2 - down : 10 - down, 2 - right : 10 - right]


@dataclasses.dataclass
class Pictures:
    """What may happen to images of 8 × 8, whose values run from `black` to `white`."""

    name: str
    black: np.ndarray | float
    white: np.ndarray | float
    complete = True

    def variations(self, rows):
        change, settings = {
            "darkness": (darkened, [(0.8,), (0.2,)]),
            "stripes": (striped, [(1,), (3,)]),
            "occlusion": (covered, itertools.product((0, 2, 4), repeat=2)),
            "shift": (shifted, itertools.product(range(-2, 3), repeat=2)),
        }[self.name]
        span = self.white - self.black
        for setting in settings:
            yield (self.black + span * change((rows - self.black) / span, *setting)).astype(rows.dtype)

    def allows(self, x, x0):
        close = [np.abs(x - one) <= 1e-4 * (self.white - self.black) for one in (x0, *self.variations(x0))]
        return np.any([_flat(one).all(1) for one in close], axis=0)


@dataclasses.dataclass
class Records:
    """One column moves by at most `eps` within its range in `reference`, and "sort" takes any of its values there."""

    reference: pd.DataFrame
    column: str
    eps: float

    @property
    def complete(self):
        return self.reference[self.column].dtype.kind == "i"

    def variations(self, rows):
        known = self.reference[self.column]
        moves = range(-self.eps, self.eps + 1) if self.complete else np.linspace(-0.999, 0.999, 9) * self.eps
        for move, sort in itertools.product(moves, self.reference["sort"].unique()):
            yield rows.assign(**{self.column: (rows[self.column] + move).clip(known.min(), known.max()), "sort": sort})

    def allows(self, x, x0):
        known, new, old = (frame[self.column].to_numpy() for frame in (self.reference, x, x0))
        rounding = 0 if self.complete else 2 * np.spacing(np.float32(np.abs(old) + self.eps))
        near = (np.abs(new - old) <= self.eps + rounding) & (new == new.round() if self.complete else True)
        inside = (new >= known.min() - rounding) & (new <= known.max() + rounding)
        same = [_same(x[name].to_numpy(), x0[name].to_numpy()) for name in x if name not in (self.column, "sort")]
        return near & inside & x["sort"].isin(self.reference["sort"]).to_numpy() & np.all(same, axis=0)


KEYS = {
    key: complex(at + row / 2, row)
    for row, keys in enumerate(["qwertyuiop", "asdfghjkl", "zxcvbnm"])
    for at, key in enumerate(keys)
}


@functools.cache
def _typos(word):
    made, letters = set(), []
    for sign in word:  # a vowel sign belongs to the letter before it
        letters.append(letters.pop() + sign if unicodedata.category(sign)[0] == "M" else sign)
    for at, letter in enumerate(letters):
        before, after = "".join(letters[:at]), "".join(letters[at + 1 :])
        beside = [key for key in KEYS if letter in KEYS and abs(KEYS[key] - KEYS[letter]) < 1.2]
        made |= {before + instead + after for instead in ("", 2 * letter, *beside)}
        if after:
            made |= {before + letters[at + 1] + letter + "".join(letters[at + 2 :]), f"{before}{letter} {after}"}
    return sorted(made)


@dataclasses.dataclass
class Typos:
    """One word gets a typo or a synonym. Digits and Latin words of under three letters stay."""

    synonyms: dict
    complete = True

    def _edits(self, text):
        words = text.split(" ")
        return [
            " ".join([*words[:at], other, *words[at + 1 :]])
            for at, word in enumerate(words)
            if not word.isdigit() and (len(word) >= 3 or not word.isascii())
            for other in (*_typos(word), *self.synonyms.get(word, ()))
        ]

    def variations(self, rows):
        edits = [self._edits(text) for text in rows]
        for number in range(max(map(len, edits))):
            yield np.array([own[number % len(own)] for own in edits], object)

    def allows(self, x, x0):
        return np.array([new == old or new in self._edits(old) for new, old in zip(x, x0, strict=True)], bool)


class Truth:
    """The answers for `rows`. An output within `tie` of changing an answer may be taken either way."""

    def __init__(self, predict, rule, changes, rows, y, tie, outputs=None):
        self.predict, self.rule, self.changes, self.rows, self.y, self.tie = predict, rule, changes, rows, y, tie
        self.outputs = predict(rows) if outputs is None else outputs
        self.correct = rule.passes(self.outputs, y)

    def may_pass(self, x, y):
        return self.rule.passes(self.predict(x), y, self.tie)

    def may_fail(self, x, y):
        return ~self.rule.passes(self.predict(x), y, -self.tie)

    @functools.cached_property
    def _varied(self):
        parts = list(self.changes.variations(self.rows))
        return np.split(self.predict(join(parts)), len(parts))

    def right_under_each(self, lean):
        """One row for each variation."""
        return np.array([self.rule.passes(outputs, self.y, lean) for outputs in self._varied])

    @property
    def broken(self):
        """Right when clean, and beyond doubt wrong under some variation."""
        return self.correct & ~self.right_under_each(self.tie).all(0)

    @property
    def plainly_broken(self):
        """Wrong under a quarter of the variations, so that even a short search should see it."""
        return self.correct & (self.right_under_each(self.tie).mean(0) <= 0.75)

    @property
    def robust(self):
        """Beyond doubt right under all changes. Between the points of a grid, half of what it shows may hide."""
        leads = [self.rule.leads(outputs, self.y) for outputs in self._varied]
        hidden = 0 if self.changes.complete else np.ptp(leads, axis=0) / 2
        return self.correct & self.right_under_each(-self.tie - hidden).all(0)
