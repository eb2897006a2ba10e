"""The metrics that users decide by, from the statistics that an objective takes of each input.

Each metric is a function of sums over the inputs. So it can be weighted, and resampled by one product of matrices.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from kerascov._src.problem.objective import Objective

#: Before the name of a metric that has a value for each class, label or output.
EACH = "each "
#: Those that are better when lower.
ERRORS = ("mae", "rmse", "calibration_error", "alerts_per_1000", "miss_rate", "false_alarm_rate")
_BINS = 15

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Scorer:
    """This one has no metrics, as for a user's own task.

    Attributes:
        parts: The number of classes, labels or outputs.
        limit: What the task asks of each part: the least IoU or F1, or the smallest tolerance.
    """

    parts: int
    limit: float

    #: The keys of `values`.
    names: ClassVar[tuple[str, ...]] = ()
    #: The metrics that no attack looks for the worst case of, so that they are given only for clean inputs.
    clean_only: ClassVar[tuple[str, ...]] = ("calibration_error", "macro_precision", f"{EACH}precision")

    def rows(self, clean: np.ndarray, attacked: np.ndarray | None = None) -> np.ndarray:
        """What the other methods take, from the objective's statistics."""
        return clean if attacked is None else attacked

    def columns(self, rows: np.ndarray, weights: np.ndarray) -> Any:
        """What is summed over the inputs."""
        return rows

    def values(self, sums: np.ndarray) -> Values:
        """For each row of sums."""
        return {}

    def spoilt(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        """These rows with answers as bad as can be, or where nothing bounds that, as the worst `among` all."""
        return rows

    def perfect(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def typical(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(rows that stand for the inputs that were not seen, their weights)."""
        present = np.maximum((rows > 0).sum(axis=0), 1)
        return (rows.sum(axis=0) / present)[None], weights[:1]

    def support(self, rows: np.ndarray) -> np.ndarray:
        """How many inputs bear on each part."""
        return np.full(self.parts, len(rows))

    def pooled(self, rows: np.ndarray) -> np.ndarray:
        """A task's rows as one row with the same metrics."""
        return rows.sum(axis=0, keepdims=True, dtype=np.float64)

    def scores(self, rows: np.ndarray, weights: np.ndarray | None = None) -> dict[str, Any]:
        """Each metric as a number, or as an array over the parts."""
        weights = np.ones(len(rows)) if weights is None else weights
        found = self.values(np.asarray(self.columns(rows, weights).T @ weights)[None])
        return {name: value[0] if name.startswith(EACH) else float(value[0]) for name, value in found.items()}


def _ratio(part: np.ndarray, whole: np.ndarray, otherwise: float = np.nan) -> np.ndarray:
    return np.where(whole > 0, part / np.where(whole > 0, whole, 1), otherwise)


def _mean_of_known(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=1), np.isfinite(values).sum(axis=1))


def _one_hot(places: np.ndarray, values: Any, width: int) -> Any:
    where = np.arange(len(places)), places.astype(int)
    return sparse.csr_array((np.ones(len(places)) * values, where), (len(places), width))


def _calibration(chance: np.ndarray, happened: np.ndarray) -> Any:
    """For the expected calibration error, in bins of equal width (Guo et al.)."""
    return _one_hot(np.clip(np.ceil(chance * _BINS) - 1, 0, _BINS - 1), happened - chance, _BINS)


class _Classes(Scorer):
    """A row has the label, the answer and its probability."""

    names: ClassVar[tuple[str, ...]] = ("balanced_accuracy", "macro_f1", *Scorer.clean_only)

    def columns(self, rows: np.ndarray, weights: np.ndarray) -> Any:
        label, said, chance = rows.T
        counts = (_one_hot(at, count, self.parts) for at, count in ((label, label == said), (label, 1), (said, 1)))
        return sparse.hstack([*counts, _calibration(chance, label == said)])

    def values(self, sums: np.ndarray) -> Values:
        right, true, said, gaps = np.split(sums, self.parts * np.arange(1, 4), axis=1)
        precision = np.where(true + said > 0, _ratio(right, said, 0), np.nan)
        return {
            "balanced_accuracy": _mean_of_known(_ratio(right, true)),
            "macro_f1": _mean_of_known(_ratio(2 * right, true + said)),
            "macro_precision": _mean_of_known(precision),
            "calibration_error": np.abs(gaps).sum(axis=1) / true.sum(axis=1),
            f"{EACH}precision": precision,
        }

    def spoilt(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        present = np.unique(among[:, 0])
        rival = np.roll(present, -1)[np.searchsorted(present, rows[:, 0])]
        rival = rival if len(present) > 1 else (rival + 1) % self.parts
        return np.column_stack([rows[:, 0], rival, np.ones(len(rows))])

    def perfect(self, rows: np.ndarray) -> np.ndarray:
        return np.column_stack([rows[:, 0], rows[:, 0], np.ones(len(rows))])

    def typical(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts = np.unique(rows[:, 0], return_index=True)[1]
        return rows[firsts], weights[firsts]

    def support(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(rows[:, 0].astype(int), minlength=self.parts)


class _TwoClasses(_Classes):
    """A row has the label, the answer, the probability of class 1, and whether it can raise an alert."""

    names = ("precision", "recall", "f1", "auc", "pr_auc", "alerts_per_1000", "balanced_accuracy", "calibration_error")

    def rows(self, clean: np.ndarray, attacked: np.ndarray | None = None) -> np.ndarray:
        worst = super().rows(clean, attacked)
        return np.column_stack([worst, np.maximum(clean[:, 1], worst[:, 1])])

    def columns(self, rows: np.ndarray, weights: np.ndarray) -> Any:
        label, said, chance, alert = rows.T
        counts = [label * said, label, said, alert, np.ones(len(rows))]
        dense = sparse.csr_array(np.column_stack([*counts, *_ranking(label, chance, weights)]))
        return sparse.hstack([dense, _calibration(chance, label)])

    def values(self, sums: np.ndarray) -> Values:
        hits, positives, said, alerts, inputs, above, below, precisions = sums.T[:8]
        negatives = np.where(inputs - positives > 1e-9 * inputs, inputs - positives, 0)
        recalls = _ratio(hits, positives), _ratio(negatives - (said - hits), negatives)
        return {
            "precision": _ratio(hits, said, 0),
            "recall": recalls[0],
            "f1": _ratio(2 * hits, positives + said, 0),
            "auc": np.clip(_ratio(above, positives) + _ratio(below, negatives), 0, 1),
            "pr_auc": np.clip(_ratio(precisions, positives), 0, 1),
            "alerts_per_1000": 1000 * alerts / inputs,
            "balanced_accuracy": _mean_of_known(np.column_stack(recalls)),
            "calibration_error": np.abs(sums[:, 8:]).sum(axis=1) / inputs,
        }

    def spoilt(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.column_stack([rows[:, 0], 1 - rows[:, 0], 1 - rows[:, 0], np.ones(len(rows))])

    def perfect(self, rows: np.ndarray) -> np.ndarray:
        return np.column_stack([rows[:, 0], rows[:, 0], rows[:, 0], np.zeros(len(rows))])


class _Alarms(_TwoClasses):
    """A score is no probability, so it has no calibration."""

    names = ("miss_rate", "false_alarm_rate", *_TwoClasses.names[:-1])  # type: ignore[assignment]

    def values(self, sums: np.ndarray) -> Values:
        (hits, positives, said, _, inputs), found = sums.T[:5], super().values(sums)
        negatives = np.where(inputs - positives > 1e-9 * inputs, inputs - positives, 0)
        found |= {"miss_rate": 1 - found["recall"], "false_alarm_rate": _ratio(said - hits, negatives)}
        return {name: found[name] for name in self.names}


def _ranking(label: np.ndarray, chance: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Each input's part in the ROC AUC, as a positive and as a negative (DeLong et al.), and in the average precision.

    Their sums give both exactly under these weights, and to first order under any others.
    """
    place = np.unique(-chance, return_inverse=True)[1]
    positives, negatives = (np.bincount(place, weights * side) for side in (label, 1 - label))
    caught, raised = np.cumsum(positives), np.cumsum(positives + negatives)
    beats = 1 - _ratio(np.cumsum(negatives) - negatives / 2, negatives.sum(), 0)
    beaten = _ratio(caught - positives / 2, caught[-1], 0)
    auc = _ratio(positives @ beats, caught[-1], 0)
    precision, pull = _ratio(caught, raised, 1), _ratio(positives, raised, 0)
    gains, losses = (np.cumsum(one[::-1])[::-1][place] for one in (pull, pull * precision))
    return [label * beats[place], (1 - label) * (beaten[place] - auc), label * (precision[place] + gains) - losses]


class _Errors(Scorer):
    """A row has the largest error, a count, the mean errors and the mean squared errors, each first of all outputs."""

    names = ("mae", "rmse", f"{EACH}mae", f"{EACH}rmse")

    def values(self, sums: np.ndarray) -> Values:
        absolute, squared = np.split(sums[:, 2:] / sums[:, 1:2], 2, axis=1)
        found = {"mae": absolute, "rmse": np.sqrt(squared)}
        return {name: one[:, 0] for name, one in found.items()} | {
            EACH + name: one[:, 1:] for name, one in found.items()
        }

    def spoilt(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.broadcast_to(among.max(axis=0), rows.shape)

    def perfect(self, rows: np.ndarray) -> np.ndarray:
        return rows * (np.arange(rows.shape[1]) == 1)

    def pooled(self, rows: np.ndarray) -> np.ndarray:
        total = super().pooled(rows)
        total[0, 0] = rows[:, 0].max()
        return total

    def scores(self, rows: np.ndarray, weights: np.ndarray | None = None) -> dict[str, Any]:
        return super().scores(rows, weights) | {"max_error": float(rows[:, 0].max())}


class _Labels(Scorer):
    """A row has each label's true positives, and then its mistakes."""

    names = ("f1", "macro_f1", f"{EACH}f1")

    def values(self, sums: np.ndarray) -> Values:
        hits, mistakes = np.split(sums, 2, axis=1)
        each = _ratio(2 * hits, 2 * hits + mistakes)
        together = _ratio(2 * hits.sum(axis=1), (2 * hits + mistakes).sum(axis=1))
        return {"f1": together, "macro_f1": _mean_of_known(each), f"{EACH}f1": each}

    def spoilt(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.roll(self.perfect(rows), self.parts, axis=1)

    def perfect(self, rows: np.ndarray) -> np.ndarray:
        involved = np.maximum(*np.split(rows, 2, axis=1))
        return np.hstack([involved, 0 * involved])

    def support(self, rows: np.ndarray) -> np.ndarray:
        return (self.perfect(rows)[:, : self.parts] > 0).sum(axis=0)


class _Objects(Scorer):
    """A row has each class's intersection, then its union, and last the counts of right and of labelled pixels."""

    names: ClassVar[tuple[str, ...]] = ("miou", "pixel_accuracy", f"{EACH}iou")

    def values(self, sums: np.ndarray) -> Values:
        each = _ratio(sums[:, : self.parts], sums[:, self.parts : -2])
        return {"miou": _mean_of_known(each), "pixel_accuracy": _ratio(*sums.T[-2:]), f"{EACH}iou": each}

    def spoilt(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        return rows * np.r_[np.zeros(self.parts), np.ones(self.parts), 0, 1]

    def perfect(self, rows: np.ndarray) -> np.ndarray:
        unions = rows[:, self.parts : -2]
        return np.hstack([unions, unions, rows[:, -1:], rows[:, -1:]])

    def support(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, self.parts : -2] > 0).sum(axis=0)


class _Masks(_Objects):
    """Class 0 is the background."""

    names = (*_Objects.names, "foreground_iou")

    def values(self, sums: np.ndarray) -> Values:
        found = super().values(sums)
        return found | {"foreground_iou": _mean_of_known(found[f"{EACH}iou"][:, 1:])}


_SCORERS = {
    "classes": _Classes,
    "alarms": _Alarms,
    "errors": _Errors,
    "labels": _Labels,
    "masks": _Masks,
    "objects": _Objects,
}


def scorer(kind: str, parts: int, limit: float) -> Scorer:
    """From an objective's `scoring`, which a saved audit has too."""
    return (_TwoClasses if (kind, parts) == ("classes", 2) else _SCORERS.get(kind, Scorer))(parts, limit)


def scorer_of(objective: Objective) -> Scorer:
    return scorer(*objective.scoring)


def decided(by: Scorer, rows: np.ndarray, undecided: np.ndarray) -> np.ndarray:
    """With the undecided inputs as failures, since they do not count as robust."""
    return np.where(undecided[:, None], by.spoilt(rows, rows), rows) if undecided.any() else rows


def compared(by: Scorer, clean: np.ndarray, changed: np.ndarray | None) -> dict[str, tuple[Any, Any]]:
    """Each metric as (clean, changed), from rows. Without the second, it is NaN."""
    after = {} if changed is None else by.scores(changed)
    known = ((name, value) for name, value in by.scores(clean).items() if name not in by.clean_only)
    return {name: (value, after.get(name, np.nan * value)) for name, value in known}


def overall(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not name.startswith(EACH)}
