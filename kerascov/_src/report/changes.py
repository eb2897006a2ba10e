"""Whether a new model is worse than an old one: the rows of a comparison, their tests, and their words."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from kerascov._src.core import judgement
from kerascov._src.core.errors import InputError, Remedy, real_number
from kerascov._src.core.judgement import FAILED, INCONCLUSIVE, PASSED, Ruling
from kerascov._src.core.statistics import ALPHA, fisher_test, holm, sign_flip_test, sign_test
from kerascov._src.measure.resampling import Difference
from kerascov._src.report import terms, weak_classes
from kerascov._src.search.evaluation.answers import Answers

#: One number for all metrics, or one for each by name. None leaves the defaults.
LeastLoss = float | Mapping[str, float] | None

# The least loss that matters: half a point or a quarter of the error, and for an error a twentieth of itself.
_LEAST, _OF_THE_ERROR, _LEAST_RISE, _LEAST_CALIBRATION = 0.005, 0.25, 0.05, 0.02
# A pass must rule out such a loss: of overall accuracy, and of anything else.
_LARGE_OVERALL, _LARGE = 0.05, 0.2
_SHARES = {"overall": 0.35, "class": 0.45, "metric": 0.15, "part": 0.05}  # of the error rate
_FEWEST = 15  # with fewer inputs, not even the same answers rule out a large loss
_FEWEST_CHANGED = 5  # with fewer, no outcome is significant, so the test takes no share
_NAMED = 3


@dataclass(frozen=True)
class Change:
    """One test of whether a figure got worse."""

    under: str  # "clean", or a threat's name
    class_: str | None  # None for all inputs together
    inputs: int
    old: float
    new: float
    low: float
    high: float
    lost: Any  # None, as is `gained`, for a metric or if the inputs could not be paired
    gained: Any
    p_value: float
    adjusted: float = 1.0
    verdict: str = ""
    metric: str = "accuracy"
    better: int = 1
    grain: float = 0.0  # a change that rounding may cause
    undecided: int = 0
    head: str = ""

    @property
    def kind(self) -> str:
        kinds = ("overall", "class") if self.metric == "accuracy" else ("metric", "part")
        return kinds[self.class_ is not None]

    @property
    def key(self) -> str:
        """Its name in `least_loss`."""
        return "recall" if self.kind == "class" else self.metric

    @property
    def subject(self) -> str:
        return terms.subject(self.metric, self.class_, self.under) + (
            f" of the head {self.head!r}" if self.head else ""
        )

    def loss(self, change: float) -> float:
        """In points for a share, and otherwise relative to the old figure."""
        lost = -self.better * change
        return lost if terms.is_share(self.metric) else (lost - self.grain) / max(abs(self.old), 1e-30)

    @property
    def possible_loss(self) -> float:
        return max(self.loss(self.low), self.loss(self.high))


def on_average(threat: str) -> str:
    return f"{threat} on average"


def paired(under: str, old: Answers, new: Answers, labels: Any, names: Sequence[str], weights: Any) -> list[Change]:
    """The accuracies. `labels` is None for a task without classes."""
    open_ = [np.zeros(len(one.held), bool) if one.undecided is None else one.undecided for one in (old, new)]

    def row(name: str | None, rows: Any) -> Change:
        was, now, share = old.held[rows], new.held[rows], weights[rows] / weights[rows].mean()
        change = now.astype(float) - was
        # An undecided input shows neither a loss nor that there is none.
        at_best, at_worst = change + open_[1][rows], change - open_[0][rows]
        lost, gained = int((at_best < 0).sum()), int((at_best > 0).sum())
        exact = was.dtype == bool and not np.ptp(share)
        p = sign_test(lost, gained) if exact else max(sign_flip_test(share * at_best), 0.5**lost)
        means = float(np.mean(share * was)), float(np.mean(share * now))
        ends = _ends(at_worst, share)[0], _ends(at_best, share)[1]
        undecided = int((open_[0] | open_[1])[rows].sum())
        return Change(under, name, len(was), *means, *ends, lost, gained, p, undecided=undecided)

    classes: Any = [] if labels is None else np.unique(labels)
    return [row(None, slice(None)), *(row(names[c], labels == c) for c in classes)]


def _ends(change: np.ndarray, share: np.ndarray) -> tuple[float, float]:
    """Agresti and Min's interval, but wide enough for a change so rare that no input showed it."""
    count, mean = share.sum() ** 2 / (share @ share), float(np.mean(share * change))
    middle, square = count * mean / (count + 2), count * np.mean(np.square(share * change)) / np.mean(share**2)
    error = 1.96 * math.sqrt(max((square + 1) / (count + 2) - middle**2, 0) / (count + 2))
    unseen = 1 - ALPHA ** (1 / count)
    return max(min(middle - error, mean - unseen), -1), min(max(middle + error, mean + unseen), 1)


def unpaired(under: str, name: str | None, old: weak_classes.Count, new: weak_classes.Count) -> Change:
    """From each model's counts alone, which needs a larger loss to be sure."""
    shares = [(one.held + 1) / (one.inputs + 2) for one in (old, new)]  # Agresti and Caffo's interval
    error = 1.96 * math.sqrt(sum(p * (1 - p) / (one.inputs + 2) for p, one in zip(shares, (old, new), strict=True)))
    low = max(shares[1] - shares[0] - error - old.undecided / old.inputs, -1)
    high = min(shares[1] - shares[0] + error + new.undecided / new.inputs, 1)
    p = float(fisher_test(new.held + new.undecided, new.inputs, old.held, old.inputs))
    figures = old.held / old.inputs, new.held / new.inputs, low, high, None, None, p
    return Change(under, name, min(old.inputs, new.inputs), *figures, undecided=old.undecided + new.undecided)


def of_metric(under: str, found: Difference, names: Sequence[str], limit: float) -> Change:
    """`limit` is the task's tolerance, if the metric is an error."""
    figures = terms.part_name(found.part, names), found.inputs, found.old, found.new, found.low, found.high
    return Change(
        under, *figures, None, None, found.p_value, metric=found.metric, better=found.better, grain=1e-4 * limit
    )


def checked_loss(least_loss: LeastLoss, metrics: Sequence[str] | None = None) -> dict[str, float]:
    """By the name of each metric, and under "" for all."""
    stated = least_loss if isinstance(least_loss, Mapping) else {} if least_loss is None else {"": least_loss}
    known = list(dict.fromkeys(["accuracy", "recall", *(metrics or ())]))
    for name in () if metrics is None else set(stated) - {"", *known}:
        raise InputError(f"least_loss names {name!r}, which is not compared. Choose among {', '.join(known)}.")
    for name, loss in stated.items():
        if real_number("least_loss", loss, 0) > 1 and (not name or terms.is_share(name)):
            raise InputError(f"An accepted loss is a share from 0 to 1, such as 0.02 for two points; got {loss!r}.")
    return {name: float(loss) for name, loss in stated.items()}


class Judgement:
    """All the tests of one comparison. They share one error rate, so equally good models fail at most that often.

    Args:
        absent: The classes of each head that the data lacks.
        doubts: What else stands in the way of a pass.
    """

    def __init__(
        self, rows: list[Change], least_loss: LeastLoss = None, absent: Any = None, doubts: Sequence[str] = ()
    ) -> None:
        rows = [row for row in rows if not math.isnan(row.new - row.old)]
        self.accepted = checked_loss(least_loss, [row.metric for row in rows])
        judged = zip(rows, _adjusted(rows), strict=True)
        self.rows = [dataclasses.replace(row, adjusted=float(p), verdict=self._verdict(row, p)) for row, p in judged]
        self._pooled: list[str] = []
        self.rulings = [Ruling(FAILED, sentence(row)) for row in self.fallen]
        self.rulings += [Ruling(INCONCLUSIVE, one) for one in (*doubts, *self._open_questions(absent or {}))]
        self.rulings += [Ruling(PASSED)] if rows else []
        self.status = judgement.status_of(self.rulings)

    def _stated(self, row: Change) -> float | None:
        return self.accepted.get(row.key, self.accepted.get(""))

    def _least(self, row: Change) -> float:
        if (stated := self._stated(row)) is not None:
            return stated
        if row.metric == "calibration_error":
            return _LEAST_CALIBRATION
        if terms.is_share(row.metric):
            return min(_LEAST, _OF_THE_ERROR * (1 - row.old))
        return _LEAST_RISE if row.better < 0 else _LEAST

    def _large(self, row: Change) -> float:
        return (_LARGE_OVERALL if row.kind == "overall" else _LARGE) + (self._stated(row) or 0)

    def _verdict(self, row: Change, adjusted: float) -> str:
        if row.metric == "alerts_per_1000":  # fewer are not better if they are the true ones
            return "not judged"
        if adjusted <= ALPHA and row.loss(row.new - row.old) > self._least(row) + 1e-12:
            return "worse"
        if row.inputs < _FEWEST:
            return "too few"
        return "not worse" if row.possible_loss <= self._large(row) + 1e-12 else "unsure"

    def _open_questions(self, absent: dict[str, list[str]]) -> Iterator[str]:
        groups: dict[tuple[str, str, str], list[Change]] = {}
        for row in self.rows:
            # A class's precision only restates the other classes' losses.
            if row.verdict != "not judged" and (row.kind, row.metric) != ("part", "precision"):
                groups.setdefault((row.head, row.under, row.metric), []).append(row)
        for rows in groups.values():
            small = _small([row for row in rows if row.class_ is not None])
            # A small class is not pooled if luck would hardly make any of them look as bad.
            apart = [row for row in small if row.p_value * len(small) <= weak_classes.UNLIKELY]
            for row in rows:
                if (row not in small or row in apart) and not row.possible_loss <= self._large(row) + 1e-12:
                    yield _doubt(row, self._large(row))
            if pool := [row for row in small if row not in apart]:
                yield from self._judge_pool(pool)
        yield from (weak_classes.lacking(names) for names in absent.values() if names)

    def _judge_pool(self, pool: list[Change]) -> Iterator[str]:
        names, sizes = [str(row.class_) for row in pool], np.array([row.inputs for row in pool])
        if sizes.sum() < _FEWEST:
            where = terms.where(pool[0].under)
            yield f"{_FEWEST} inputs or more are needed to judge {weak_classes.in_words(names)}{where}."
            return
        losses = np.array([(row.loss(row.new - row.old), row.possible_loss) for row in pool])
        possible = (sizes @ losses[:, 0] + np.linalg.norm(sizes * (losses[:, 1] - losses[:, 0]))) / sizes.sum()
        if possible > self._large(pool[0]):
            yield f"More inputs are needed to rule out a large loss in {weak_classes.in_words(names)}."
        self._pooled = self._pooled or names

    @property
    def fallen(self) -> list[Change]:
        """Overall figures first, then the largest losses."""
        worse = (row for row in self.rows if row.verdict == "worse")
        return sorted(worse, key=lambda row: (row.kind != "overall", row.kind == "part", -row.loss(row.new - row.old)))

    @property
    def gains(self) -> list[Change]:
        risen = (row for row in self.rows if row.kind == "overall" and row.low > 0 and row.new - row.old > _LEAST)
        return sorted(risen, key=lambda row: row.old - row.new)

    @property
    def is_trade(self) -> bool:
        return bool(self.fallen and self.gains)

    @property
    def acceptance(self) -> str:
        """How to state that the losses are accepted."""
        losses = {row.key: 0.0 for row in self.fallen}
        for row in self.fallen:
            losses[row.key] = max(losses[row.key], math.ceil(100 * row.loss(row.new - row.old)) / 100)
        if len(losses) > _NAMED:
            overall = {"accuracy": losses.pop("accuracy")} if "accuracy" in losses else {}
            losses = overall | {"": max(losses.values())} | {key: losses[key] for key in self.accepted if key in losses}
        losses = self.accepted | losses
        flag = ",".join(f"{name}={loss:g}".removeprefix("=") for name, loss in losses.items())
        return (
            f"If the gain is worth the loss, accept it with {Remedy(f'least_loss={losses}', f'--least-loss {flag}')}."
        )

    @property
    def words(self) -> tuple[str, str, str]:
        """(tone, headline, what changed or what would decide it)."""
        worse, gains = self.fallen, [sentence(row, "rose") for row in self.gains[:_NAMED]]
        fell = [*map(sentence, worse[:_NAMED])]
        fell += [f"In all, {len(worse):,} figures got worse."] if len(worse) > _NAMED else []
        if self.is_trade:
            return (
                "mixed",
                "A trade: better in one way and worse in another",
                " ".join([*gains, *fell, self.acceptance]),
            )
        if worse:
            return "bad", "Worse than before", " ".join(fell)
        text = [sentence(row, "went") for row in self.rows if row.kind == "overall"]
        if self.status == INCONCLUSIVE:
            doubts = judgement.reasons(self.rulings)[:_NAMED]
            return "unsure", "No verdict: a large loss is not ruled out", " ".join([*doubts, *text])
        if self._pooled:
            text.append(f"For want of inputs, {weak_classes.in_words(self._pooled)} could not be judged alone.")
        accepted = any(row.adjusted <= ALPHA and self._stated(row) for row in self.rows)
        return "good", "No worse than before" + (", within the accepted loss" if accepted else ""), " ".join(text)

    def shown(self, most: int = 12) -> list[Change]:
        """The figures of all inputs, and the classes that lost most."""
        classes = (row for row in self.rows if row.class_ is not None and row.verdict != "too few")
        ranked = sorted(classes, key=lambda row: (row.verdict != "worse", -row.loss(row.new - row.old)))
        losing = [row for row in ranked[:most] if row.loss(row.new - row.old) > 0]
        return [row for row in self.rows if row.class_ is None] + losing

    def frame(self, metrics: bool) -> Any:
        """Of the accuracies, or of the other metrics."""
        rows = [row for row in self.rows if (row.metric != "accuracy") == metrics]
        columns = ["metric", "under", "class", "inputs", "old", "new", "low", "high", "lost", "gained"]
        columns = (columns[:-2] if metrics else columns[1:]) + ["p_value", "adjusted", "verdict"]
        listed = [vars(row) | {"class": "all" if row.class_ is None else row.class_} for row in rows]
        return pd.DataFrame(listed, columns=columns + (["head"] if any(row.head for row in self.rows) else []))


def _adjusted(rows: list[Change]) -> np.ndarray:
    changed = np.array([row.inputs if row.lost is None else row.lost + row.gained for row in rows])
    tested = [at for at in np.flatnonzero(changed >= _FEWEST_CHANGED) if rows[at].metric != "alerts_per_1000"]
    kinds = [rows[at].kind for at in tested]
    weights = {kind: _SHARES[kind] / kinds.count(kind) for kind in set(kinds)}
    adjusted = np.ones(len(rows))
    adjusted[tested] = holm([rows[at].p_value for at in tested], [weights[kind] for kind in kinds])
    return adjusted


def _small(classes: list[Change]) -> list[Change]:
    """Those in which luck alone, at the rate at which these two models differ, would leave a large loss open."""
    differ = sum((row.lost or 0) + (row.gained or 0) for row in classes) / max(sum(row.inputs for row in classes), 1)
    luck = 1.96 + special.ndtri(1 - ALPHA / max(len(classes), 1))
    return [row for row in classes if row.inputs < max(_FEWEST, differ * (luck / _LARGE) ** 2)]


def sentence(row: Change, verb: str = "") -> str:
    verb = verb or ("fell" if row.new < row.old else "rose")
    counts = "" if row.lost is None else f": {row.lost:,} were lost and {row.gained:,} gained"
    old, new = (terms.figure(row.metric, value) for value in (row.old, row.new))
    return f"{row.subject} {verb} from {old} to {new} on {row.inputs:,} inputs{counts}."


def _doubt(row: Change, large: float) -> str:
    unit = " points" if terms.is_share(row.metric) else "%"
    text = f"{row.subject} may be {100 * row.possible_loss:.0f}{unit} worse, on {row.inputs:,} inputs."
    if row.undecided > large * row.inputs / 2:
        return f"{text} The attacks left {row.undecided:,} of them undecided, so allow them more time or effort."
    return f"{text} {terms.more_inputs(row.inputs, row.loss(row.new - row.old), row.possible_loss, large)}"
