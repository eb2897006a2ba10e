"""`Monitor`: how accurate a served model is today, without labels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.core import judgement, storage
from kerascov._src.core.errors import InputError, real_number, whole_number
from kerascov._src.core.judgement import FAILED, INCONCLUSIVE, Ruling
from kerascov._src.core.results import Result
from kerascov._src.core.statistics import FEWEST, sampler
from kerascov._src.problem import data
from kerascov._src.problem.checks import is_black_box, keras_model
from kerascov._src.problem.identity import weights_checksum
from kerascov._src.problem.objective import Classification, Head
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.wrappers import Classifier, Wrapper
from kerascov._src.serve import shifts
from kerascov._src.serve.estimating import Baseline, Read, Reader, Trials, figures_of
from kerascov._src.serve.layers.guarded import Guarded, task_of
from kerascov._src.serve.weighing import NAMES, Period, Weighed, weigh

_KIND, _VERSION = "monitor", 1
_FEWEST_VALIDATION, _FEWEST_NEW = 100, 30
_MOST_VALIDATION, _SHIFTED, _OF_A_CLASS = 50_000, 1000, 100
_CHUNK_VALUES = 1_000_000
#: By default, how far each figure may fall below the validation data's.
_LOSSES = {"accuracy": 0.05, "precision": 0.2, "recall": 0.2}
_LABELS = 100, 1000
_WITHOUT_A_MODEL = 1.6  # damage is then only imitated, and real damage leaves larger errors
_MOST_WINDOWS = 2000
_BEYOND = 0.25  # of the validation data's range, outside which a value is strange


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Result):
    """How accurate a model is on new inputs.

    Attributes:
        accuracy: The estimate.
        interval: Where the true accuracy lies, by the monitor's own errors in its trials and by any labels.
        metrics: Each figure as (estimate, low, high): "accuracy", and for two classes "precision" and "recall".
        required: The least that each may be.
        status: "passed" if every interval is above that, "failed" if one is below it, and otherwise "inconclusive".
        reasons: Why it has not passed.
        unusable: How many rows of outputs held NaN or infinity. They count as wrong.
        labelled: How many rows had a label.
        to_label: If it is inconclusive, the positions of random rows whose labels should settle it.
        windows: With `window=`, a data frame with the figures and the status of each. Otherwise None.
    """

    accuracy: float
    interval: tuple[float, float]
    metrics: dict[str, tuple[float, float, float]]
    required: dict[str, float]
    status: str
    reasons: list[str]
    inputs: int
    unusable: int
    labelled: int
    to_label: np.ndarray
    windows: Any = field(repr=False)

    @property
    def precision(self) -> float | None:
        """The estimate for class 1 of two."""
        return self.metrics.get("precision", (None,))[0]

    @property
    def recall(self) -> float | None:
        """The estimate for class 1 of two."""
        return self.metrics.get("recall", (None,))[0]

    def to_frame(self) -> Any:
        """One row for each figure."""
        import pandas as pd

        table = pd.DataFrame.from_dict(self.metrics, "index", columns=["estimate", "low", "high"])
        return table.assign(required=pd.Series(self.required)).rename_axis("metric")


class Monitor:
    """Estimates a classifier's accuracy on inputs that have no labels, from how its outputs have changed.

    It measures its own error on shifted copies of the validation data, and makes its intervals from that. No such
    estimate can see a change in what the labels mean, or a shift that leaves the model as sure as it was.

    Args:
        model: A classifier, a `kc.Classifier` or a `kc.BlackBox`. Or None if there are only logged outputs.
        x: Validation inputs that the model was not trained on: at least 100, and better 2,000. Without a model, its
            outputs for them, as probabilities or logits.
        y: Their labels.
        threat: One or a list of those that new inputs may suffer. By default corruptions for images, sensor faults for
            series and typos for text. The values of any other data are moved at random.
        threshold: Without a model, the probability above which class 1 of two is predicted.

    Attributes:
        validation: The figures of the validation data, by name.

    Example:
        ```python
        monitor = kc.serving.Monitor(model, x_val, y_val, kc.threats.Corruptions(["gaussian_noise", "darkness"]))
        estimate = monitor.estimate(0.4 * x_train)
        print(estimate.accuracy, estimate.interval, estimate.status)
        ```
    """

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        threat: Any = None,
        *,
        threshold: float | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self._model, self._batch_size, rng = _classifier(model), batch_size, sampler(whole_number("seed", seed, 0))
        if (threshold if model is not None else threat) is not None:
            raise InputError("threat= needs a model, and a model states its threshold by kc.Classifier(model, ...).")
        problem = None if model is None else Problem(self._model, x, y, classes_for="A monitor", batch_size=batch_size)
        self._reader, logits, y, x = _validation(problem, x, y, threshold, seed)
        self._reader = reader = self._reader.fitted(logits, y)
        self._baseline = Baseline.of(read := reader.read(logits), y, reader.classes)
        self._weights, self._ranges = _checksum(self._model), [] if x is None else _ranges(x)
        truth = figures_of(*(np.bincount(read.said, one, reader.classes) for one in (None, read.said == y)))
        self.validation = dict(zip(NAMES, truth.tolist(), strict=False))
        # A rare class is taken whole, and weighted back.
        rows = np.arange(min(len(y), _SHIFTED))
        rows = np.union1d(rows, np.flatnonzero(y == np.bincount(y).argmin())[: _OF_A_CLASS * (reader.classes == 2)])
        weights = (np.bincount(y) / np.maximum(np.bincount(y[rows], minlength=y.max() + 1), 1))[y[rows]]
        tried = list(map(reader.read, shifts.blurred(logits[rows], rng)))
        if problem is not None:
            varied = (_outputs(problem, one) for one in shifts.damaged(problem, data.take(x, rows), threat, rng))
            tried = tried[1::4] + [
                reader.read(reader.logits(one, check=False)) for one in varied if np.isfinite(one).all()
            ]
        self._trials = self._tried(read, y, tried, y[rows], weights / weights.mean(), rng)

    def _tried(self, clean: Read, y: Any, shifted: list[Read], labels: Any, weights: Any, rng: Any) -> Trials:
        classes, rows = self._reader.classes, []
        cases = [(clean, y, np.ones(len(y)), 10.0)]
        cases += [(clean, y, skew, 0.5) for skew in shifts.reweighted(y, classes, rng, 60)]
        for read in shifted:
            cases.append((read, labels, weights, 1.0))
            cases += [(read, labels, weights * skew, 0.1) for skew in shifts.reweighted(labels, classes, rng)]
        for read, own, each, weight in cases:
            guesses, signs = self._baseline.signs(sums := self._baseline.sums(read, each))
            truth = figures_of(sums.said, np.bincount(read.said, each * (read.said == own), classes))
            rows.append((signs, truth - guesses, weight))
        signs, errors, importance = map(np.array, zip(*rows, strict=True))
        return Trials(signs, errors, importance, 1.0 if self._model is not None else _WITHOUT_A_MODEL)

    def estimate(
        self,
        x: Any = None,
        y: Any = None,
        *,
        outputs: Any = None,
        times: Any = None,
        window: str | int | None = None,
        require: Mapping[str, float] | None = None,
        seed: int = 0,
    ) -> Estimate:
        """Estimate the figures on new inputs, or on the outputs that were logged for them.

        Args:
            x: At least 30 new inputs, or a dataset of them. For a monitor without a model, these are outputs.
            y: A class number for each row, with NaN or -1 where none is known. Labels of random rows narrow the
                intervals, and overrule an estimate that they contradict.
            outputs: In place of `x`, what the model gave: an array, or an iterable of arrays.
            times: The time of each row, for a `window` that is a span.
            window: Also estimate each span of this length, such as "1D" or "6h", or each run of this many rows.
            require: The least that each figure may be, such as `{"recall": 0.8}`. By default accuracy may fall 5 points
                below the validation data's, and precision and recall 20.
            seed: Draws the rows `to_label`.

        Returns:
            An `Estimate`. It has failed if any window has, and passed only if the latest one has too.
        """
        if (x is None) == (outputs is None):
            raise InputError("Give either the new inputs, or outputs= that the model gave for them.")
        required, (names, codes) = self._required(require), _windows(times, window)
        labels, empty = None if y is None else self._labels(y), self._baseline.sums(Read(*np.zeros((2, 0), int)))
        periods: dict[int, Period] = {}
        count = 0
        for found, is_strange, own in self._chunks(x, outputs):
            rows, count = count + np.arange(len(found)), count + len(found)
            for name, given in (("y", labels), ("times", codes)):
                if given is not None and len(given) < count:
                    raise InputError(f"{name} has {len(given):,} rows, and there are more inputs. Give one for each.")
            known = labels[rows] if labels is not None else np.full(len(rows), -1) if own is None else self._labels(own)
            groups = codes[rows] if codes is not None else rows // int(window or 2**62)
            usable = np.isfinite(found).all(axis=1)
            read = self._reader.read(self._reader.logits(found[usable], check=x is None or self._model is None))
            for group in np.unique(groups).tolist():
                part = periods.setdefault(group, Period(empty))
                inside = groups == group
                part.add(self._baseline, Read(*(one[inside[usable]] for one in read)), known[inside & usable])
                part.unusable += int((inside & ~usable).sum())
                part.strange += int((inside & is_strange).sum())
                part.closed.append(rows[inside & (~usable | (known >= 0))])
            if len(periods) > _MOST_WINDOWS:
                raise InputError(f"There are over {_MOST_WINDOWS:,} windows. Choose a longer window.")
        for name, given in (("y", labels), ("times", codes)):
            if given is not None and len(given) != count:
                raise InputError(f"{name} has {len(given):,} rows, but there are {count:,} inputs. Give one for each.")
        whole = sum(periods.values(), Period(empty))
        if whole.inputs - whole.unusable < _FEWEST_NEW:
            raise InputError(
                f"An estimate needs at least {_FEWEST_NEW} inputs with finite outputs, and better 500; got "
                f"{whole.inputs - whole.unusable} of {whole.inputs}."
            )
        each = {names(group): self._weighed(part, required) for group, part in sorted(periods.items()) if window}
        return _estimate(self._weighed(whole, required), whole, each, required, seed)

    def _weighed(self, part: Period, required: dict[str, float]) -> Weighed:
        if (usable := part.inputs - part.unusable) < _FEWEST_NEW:
            has_failed = part.inputs >= _FEWEST_NEW and usable < required.get("accuracy", 0) * part.inputs
            reason = f"{part.unusable:,} of {part.inputs:,} rows hold NaN or infinity."
            rulings = [Ruling(FAILED if has_failed else INCONCLUSIVE, reason)] if part.unusable else []
            return Weighed({}, rulings, part.inputs)
        return weigh(part, self._baseline, self._trials, required)

    @property
    def required(self) -> dict[str, float]:
        """The least that each figure may be, unless `estimate` is given other limits."""
        return {name: max(value - _LOSSES[name], 0) for name, value in self.validation.items()}

    def _required(self, require: Mapping[str, float] | None) -> dict[str, float]:
        if require is None:
            return self.required
        if not require or not set(require) <= set(self.validation):
            raise InputError(f"require gives the least of any of {', '.join(self.validation)}; got {require!r}.")
        return {name: real_number(f"The limit of {name}", least, 0, 1) for name, least in require.items()}

    def _labels(self, y: Any) -> np.ndarray:
        """With -1 where none is known."""
        try:
            given = np.array(data.as_arrays(y), float)
        except (TypeError, ValueError):
            raise InputError("Labels must be class numbers, with NaN or -1 where none is known.") from None
        flat, labels = given.reshape(len(given), -1), np.full(len(given), -1)
        if len(known := np.flatnonzero(~(np.isnan(flat) | (flat == -1)).all(axis=1))):
            labels[known] = _objective(self._reader.width).labels(given[known], known)
        return labels

    def _chunks(self, x: Any, outputs: Any) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
        """(outputs, which inputs lie far outside the validation data's range, a dataset's own labels)."""
        if x is not None and self._model is not None:
            problem = Problem(self._model, x, classes_for="A monitor", batch_size=self._batch_size)
            for chunk in problem.source.chunks():
                labels = None if chunk.y is None else problem.objective.labels_of_head(chunk.y)
                yield _outputs(problem, chunk.x), _is_strange(chunk.x, self._ranges), labels
            return
        if x is not None and self._ranges:
            raise InputError("This monitor was loaded without its model. Pass outputs=, or the model to Monitor.load.")
        logged, size = x if outputs is None else outputs, max(_CHUNK_VALUES // self._reader.width, 1)
        for matrix in _gathered(logged, self._reader.width):
            for found in np.split(matrix, range(size, len(matrix), size)):
                yield found.astype(np.float32), np.zeros(len(found), bool), None

    def save(self, path: storage.PathLike) -> None:
        """Write an `.npz` file. It holds no input, but has the lowest and highest value of each array or column."""
        parts = {"reader": self._reader, "baseline": self._baseline, "trials": self._trials}
        nest: dict[str, Any] = {name: vars(part) for name, part in parts.items()}
        storage.save_nest(
            path,
            _KIND,
            _VERSION,
            nest | {"validation": self.validation, "weights": self._weights, "ranges": self._ranges},
        )

    @classmethod
    def load(cls, path: storage.PathLike, model: Any = None) -> "Monitor":
        """Open a saved monitor. Without the model that it was made for, it takes only `outputs=`."""
        nest, monitor = storage.load_nest(path, _KIND, _VERSION)[0], cls.__new__(cls)
        monitor._model, monitor._batch_size = _classifier(model), None
        monitor._reader, monitor._baseline = Reader(**nest["reader"]), Baseline(**nest["baseline"])
        monitor._trials, monitor.validation = Trials(**nest["trials"]), nest["validation"]
        monitor._weights, monitor._ranges = nest["weights"], nest["ranges"]
        if None not in (monitor._weights, own := _checksum(monitor._model)) and monitor._weights != own:
            raise InputError(f"{path} was made for a model with other weights. Make a new monitor for this one.")
        if (stated := getattr(monitor._model, "threshold", None)) not in (None, monitor._reader.threshold):
            raise InputError(f"{path} was made at the threshold {monitor._reader.threshold:g}, not at {stated:g}.")
        return monitor


def _classifier(model: Any) -> Any:
    spec = task_of(model) if isinstance(model, Guarded) else model
    if model is not None and not isinstance(spec, Classifier) and (spec is None or isinstance(spec, Wrapper)):
        raise InputError("A monitor needs a classifier with one class for each input, whose outputs show its doubt.")
    return spec if spec is None or isinstance(spec, Classifier) else Classifier(spec)


def _checksum(spec: Any) -> int | None:
    return None if spec is None or is_black_box(model := keras_model(spec)) else weights_checksum(model)


def _objective(width: int) -> Classification:
    return Classification(Head(["output"], 0, (None, width)), None, "A monitor")


def _outputs(problem: Problem, x: Any) -> np.ndarray:
    return problem.head_outputs(x).reshape(data.count(x), -1)


def _matrix(outputs: Any, width: int | None = None) -> np.ndarray:
    matrix = data.as_arrays(outputs, 1)
    if not isinstance(matrix, np.ndarray) or matrix.dtype.kind not in "fO" or matrix.ndim > 2:
        raise InputError("Outputs must be one array of probabilities or logits, with a row for each input.")
    if width not in (None, math.prod(matrix.shape[1:])):
        raise InputError(
            f"The model gives {width:,} numbers for each input, but the outputs have shape {matrix.shape}."
        )
    return matrix if matrix.ndim == 2 else matrix[:, None]


def _validation(problem: Any, x: Any, y: Any, threshold: Any, seed: int) -> tuple[Reader, np.ndarray, np.ndarray, Any]:
    """(how to read outputs, the logits, the labels, the inputs), in random order."""
    if problem is None:
        x, y = (x, y) if y is not None else data.unpack(x)
        outputs, x = _matrix(x).astype(np.float32), None
        y = y if y is None else _objective(outputs.shape[1]).labels(data.as_arrays(y))
        if y is not None and len(y) != len(outputs):
            raise InputError(f"There are {len(outputs):,} outputs and {len(y):,} labels. Give one for each.")
        outputs, y = data.take((outputs, y), sampler(seed).permutation(len(outputs))[:_MOST_VALIDATION])
    else:
        rows = problem.checked(problem.source.sample(_MOST_VALIDATION, seed)[0])
        outputs, x, y, threshold = _outputs(problem, rows.x), rows.x, rows.y, problem.spec.threshold
    if y is None or len(y) < _FEWEST_VALIDATION:
        got = "no labels" if y is None else len(y)
        raise InputError(f"A monitor needs at least {_FEWEST_VALIDATION} labelled inputs, and better 2,000; got {got}.")
    if broken := int((~np.isfinite(outputs).all(axis=1)).sum()):
        raise InputError(f"{broken:,} of the validation outputs are NaN or infinite. Leave those rows out.")
    width, in_range = outputs.shape[1], bool(((outputs >= 0) & (outputs <= 1)).all())
    if width <= 2 and np.bincount(y, minlength=2).min() < FEWEST:
        raise InputError(f"A monitor of two classes needs at least {FEWEST} validation inputs of each.")
    if threshold is not None and (width > 2 or not 0 < real_number("threshold", threshold) < 1):
        raise InputError(f"threshold is a probability strictly between 0 and 1, for two classes; got {threshold}.")
    sum_to_one = width > 1 and in_range and bool(np.allclose(outputs.sum(axis=1), 1, atol=0.05))
    are_logits = not (sum_to_one or (width == 1 and in_range))
    if problem is not None and not sum_to_one:
        are_logits = problem.inspection.logit_source.source == "output"
    reader = Reader(width, are_logits, sum_to_one, threshold or 0.5)
    return reader, reader.logits(outputs, check=False), y, x


def _ranges(x: Any) -> list[Any]:
    """The ends of each array, or of each column of a table. Its signed integers may be ids or dates, which grow."""
    return [
        [end(part, 0 if part.ndim == 2 else None).astype(float).tolist() for end in (np.fmin.reduce, np.fmax.reduce)]
        if part.dtype.kind in ("fu" if part.ndim <= 2 else "fui")
        else None
        for part in tree.flatten(x)
    ]


def _is_strange(x: Any, ranges: list[Any]) -> np.ndarray:
    """A model is often surer than ever of inputs on another scale, so its outputs would not show those."""
    strange = np.zeros(data.count(x), bool)
    for part, ends in zip(tree.flatten(x), ranges, strict=False):
        if ends is not None:
            beyond = np.abs(part - np.mean(ends, axis=0)) > (0.5 + _BEYOND) * np.ptp(ends, axis=0)
            strange |= beyond.reshape(len(part), -1).any(axis=1)
    return strange


def _gathered(logged: Any, width: int) -> Iterator[np.ndarray]:
    """Matrices with enough rows to show what kind of outputs they hold."""
    is_listed = isinstance(logged, list) and all(isinstance(part, np.ndarray) and part.ndim == 2 for part in logged)
    parts, rows = [], 0
    for part in logged if is_listed or data.is_stream(logged) else [logged]:
        parts.append(_matrix(part, width))
        if (rows := rows + len(parts[-1])) >= _SHIFTED:
            yield data.concatenate(parts)
            parts, rows = [], 0
    if parts:
        yield data.concatenate(parts)


def _windows(times: Any, window: Any) -> tuple[Any, np.ndarray | None]:
    """(from the number of a window to its name; the number of each row's, if that goes by time)."""
    import pandas as pd

    if times is None and not isinstance(window, str):
        size = 0 if window is None else whole_number("window", window, _FEWEST_NEW)
        return (lambda group: group * size), None
    if times is None or not isinstance(window, str):
        raise InputError("times= and a window that is a span, such as '1D', go together.")
    try:
        if np.asarray(times).dtype.kind in "iuf":
            raise ValueError("numbers have no unit")
        codes, starts = pd.factorize(pd.DatetimeIndex(times).floor(window), sort=True)
    except (ValueError, TypeError) as error:
        raise InputError(f"times must be dates, and window a fixed span such as '1D' or '6h': {error}.") from None
    if (codes < 0).any():
        raise InputError(f"Row {np.argmin(codes)} has no time. Give it one, or leave it out.")
    return starts.__getitem__, codes


def _estimate(whole: Weighed, part: Period, each: dict[Any, Weighed], required: Any, seed: int) -> Estimate:
    import pandas as pd

    rulings, judged = list(whole.rulings), [name for name, one in each.items() if one.rulings]
    for name in judged:
        own = (one for one in each[name].rulings if one.status == FAILED or name == judged[-1])
        rulings += [Ruling(one.status, f"In the window from {name}: {one.reason}") for one in own]
    status, to_label = judgement.status_of(rulings), np.zeros(0, int)
    if status == INCONCLUSIVE:
        value, least = whole.figures["accuracy"][0], required.get("accuracy", 0)
        wanted = int(
            np.clip(4 * max(value * (1 - value), 0.05) / np.clip(abs(value - least), 0.01, 0.04) ** 2, *_LABELS)
        )
        open_ = np.setdiff1d(np.arange(part.inputs), np.concatenate(part.closed))
        to_label = np.sort(sampler(seed).permutation(open_)[:wanted])
    rows = [
        {"window": name, "inputs": one.inputs, "status": judgement.status_of(one.rulings)}
        | {
            column: figure
            for metric in whole.figures
            for column, figure in zip(
                (metric, f"{metric}_low", f"{metric}_high"), one.figures.get(metric, [math.nan] * 3), strict=True
            )
        }
        for name, one in each.items()
    ]
    accuracy, low, high = whole.figures["accuracy"]
    counts = part.inputs, part.unusable, len(part.labelled)
    verdict = required, status, judgement.reasons(rulings)
    return Estimate(
        accuracy, (low, high), whole.figures, *verdict, *counts, to_label, pd.DataFrame(rows) if each else None
    )
