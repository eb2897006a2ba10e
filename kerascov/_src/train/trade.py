"""Whether what a round has gained is beyond chance, and worth what it has lost."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from kerascov._src.core.statistics import ALPHA, class_means, fisher_test, holm
from kerascov._src.report import changes, terms
from kerascov._src.report.changes import Change, Judgement
from kerascov._src.report.weak_classes import ClassRow
from kerascov._src.search.evaluation.answers import CLEAN, Answers, Metrics
from kerascov._src.train.balance import fallen_classes
from kerascov._src.train.judging import Judge, Standing
from kerascov._src.train.monitors import is_one_answer

_PRICE = 1.5  # the points of gain that pay for one point of loss
_SMALL_LOSS = 0.03  # gains at smaller budgets alone can pay for this much
_COARSER = 1000  # than `compare`, so an error may rise by a tenth of its tolerance before that counts
_FULL_PRICE = 2  # of the rest, in points at the full budgets


class Trade(NamedTuple):
    """A round against the given model. `objection` says why it cannot be returned, and is empty if it can."""

    gain: float = 0.0
    loss: float = 0.0
    clean_loss: float = 0.0
    collapsed: bool = False
    admissible: bool = True
    fallen_classes: Sequence[int] = ()
    objection: str = ""


@dataclass(frozen=True)
class Terms:
    """What a run is to gain, and what it may lose.

    Attributes:
        aims: The threats that it trains against, and `CLEAN` if it is to raise clean accuracy.
        weak: The classes whose clean accuracy that is, or none for all.
        accepted: The loss that the user has stated, which needs no gain to pay for it.
        audited: The classes of an audit, by number.
    """

    aims: Sequence[str]
    weak: Sequence[int]
    max_clean_drop: float
    max_class_drop: float
    accepted: float
    audited: dict[int, ClassRow]

    def merit(self, gain: float, loss: float) -> float:
        return gain - _PRICE * max(loss - self.accepted, 0)

    def allowed(self, gain: float) -> float:
        """The clean accuracy that may be lost for this gain under the threats as they were stated."""
        return min(self.max_clean_drop, max(self.accepted, _SMALL_LOSS + max(gain, 0) / _FULL_PRICE))

    def weigh(self, judge: Judge, old: Standing, new: Standing, tries: int = 1) -> Trade:
        """`tries` is the number of rounds that get this chance."""
        classes, was, now = judge.problem.classes, old.clean[""].held, new.clean[""].held
        rows = measured = judge.changes(old, new)
        if (learnt := self._learnt(judge, was)).any():
            fair = old.clean[""]._replace(held=was * (1 - learnt[judge.groups]))
            rows = judge.changes(old := dataclasses.replace(old, clean=old.clean | {"": fair}), new)
        rows = [dataclasses.replace(row, grain=_COARSER * row.grain) for row in rows]
        excused = float(learnt.max())
        limits = {"accuracy": self.max_clean_drop, "recall": self.max_class_drop}
        worse = Judgement(rows, limits | {"": min(max(limits.values()) + excused, 1)}).fallen
        fallen = fallen_classes(was, now, judge.groups, self.max_class_drop + excused) if classes else []
        of_classes = [row for row in rows if (row.kind, row.under, row.head) == ("class", CLEAN, "")]
        by_class = dict(zip(np.unique(judge.groups).tolist(), of_classes, strict=False))
        fallen += [c for c, row in by_class.items() if c not in fallen and _is_among(row, worse)]
        clean_loss, collapsed = rows[0].old - rows[0].new, is_one_answer(new.predicted, judge.every.y)
        worse = [rows[0]] if clean_loss > self.max_clean_drop + 1e-9 else [by_class[c] for c in fallen] + worse

        gains = [list(self._gains(judge, aim, old, new)) for aim in self.aims]
        gain = fmean(max(_worth(row) for row in (own[0], *own[2:])) for own in gains)
        chance = holm([row.p_value for own in gains for row in own]).min() * tries
        loss = max(0, *_losses(rows, excused), float(np.mean([row.old - row.new for row in of_classes] or 0)))
        stated = {judge.curves[aim][0] if aim != CLEAN else CLEAN for aim in self.aims}
        at_full = fmean(row.new - row.old for row in rows if row.kind == "overall" and row.under in stated)

        objection = ""
        if collapsed:
            objection = "It gave one answer to every input."
        elif worse:
            objection = changes.sentence(next(row for row in measured if _is_among(row, worse[:1])))
        elif gain <= 0:
            objection = "It gained nothing."
        elif chance > ALPHA:
            objection = f"Its gain of {_points(gain)} may be chance."
        elif self.merit(gain, loss) <= 0:
            objection = f"Its gain of {_points(gain)} is not worth its loss of {_points(loss)}."
        elif clean_loss > self.allowed(at_full) + 1e-9:
            objection = f"It lost {_points(clean_loss)} clean, for {_points(at_full)} at the full budget."
        return Trade(gain, loss, clean_loss, collapsed, not (collapsed or worse), fallen, objection)

    def _gains(self, judge: Judge, aim: str, old: Standing, new: Standing) -> Iterator[Change]:
        """With all classes alike, as the data has them, and in a task's own metric.

        The models change places, since the test is of a loss.
        """
        if aim == CLEAN:
            rows = np.isin(judge.groups, self.weak) if np.isin(judge.groups, self.weak).any() else slice(None)
            was, now = old.clean[""].held[rows], new.clean[""].held[rows]
        else:
            rows, curve = slice(None), judge.curves[aim]
            was = np.mean([old.answers[under].at_best for under in curve], axis=0)
            now = np.mean([new.answers[under].held for under in curve], axis=0)
        for balanced in (True, False):
            yield changes.paired(aim, Answers(now), Answers(was), None, (), judge.weights(aim, balanced)[rows])[0]
        if (metric := judge.problem.objective.metric) and aim != CLEAN:
            after, before = (one.answers[judge.curves[aim][0]] for one in (new, old))
            for found in Metrics(judge.problem, [metric]).differences(after, before, None, judge.weights(aim)):
                if (found.metric, found.part) == (metric, None) and not math.isnan(found.new - found.old):
                    yield changes.of_metric(aim, found, (), 0)

    def _learnt(self, judge: Judge, right: np.ndarray) -> np.ndarray:
        """For each class, the share of its right answers that will be lost only because the model was trained on them.

        Rows that are held out of the training data do better than the audit's. Retraining forgets a part of that lead,
        and half of it is excused.
        """
        shares = np.nan_to_num(class_means(right, judge.groups, max(judge.problem.classes, 1)))
        counts, audited = np.bincount(judge.groups, minlength=len(shares)), shares.copy()
        for number, row in self.audited.items():
            audited[number] = row.clean
        inputs, expected = sum(row.inputs for row in self.audited.values()), counts @ audited / counts.sum()
        if not inputs or fisher_test(round(expected * inputs), inputs, right.sum(), len(right)) > ALPHA / 5:
            return np.zeros(len(shares))
        return np.maximum(shares - audited, 0) / 2 / np.maximum(shares, 1e-9)


def _worth(reversed_: Change) -> float:
    """A metric counts half, as it does in a loss."""
    gain = reversed_.loss(reversed_.new - reversed_.old)
    return (
        gain if reversed_.kind == "overall" else gain / (1 if terms.is_share(reversed_.metric) else 1 + abs(gain)) / 2
    )


def _is_among(row: Change, judged: list[Change]) -> bool:
    return any(one.subject == row.subject for one in judged)


def _losses(rows: list[Change], excused: float) -> Iterator[float]:
    """A metric counts half, as the recall of one of two classes does. Under a threat, only a sure loss counts.

    So it is with a regression's share within the tolerance, since its errors show a loss with far less noise.
    """
    has_errors = any(row.metric == "mae" and not row.head for row in rows)
    for row in rows:
        if row.kind == "overall":
            yield row.old - row.new if row.under == CLEAN and (row.head or not has_errors) else -row.high
        elif row.kind == "metric" and row.under == CLEAN and row.metric not in ("calibration_error", "alerts_per_1000"):
            yield (row.loss(row.new - row.old) - excused) / 2


def _points(share: float) -> str:
    return f"{100 * share:.1f} points"
