"""The batches that `harden` trains on, and the trainer that takes them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.context import Cost
from kerascov._src.core.errors import InputError, warn
from kerascov._src.problem import data
from kerascov._src.problem.checks import as_tensors
from kerascov._src.problem.data import Batch
from kerascov._src.problem.objective import Objective
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ContinuousThreat, Region, ThreatModel
from kerascov._src.train.adversarial import AdversarialTraining
from kerascov._src.train.balance import ClassLift
from kerascov._src.train.inner import SHARES, InnerAttack, annotated, unannotated

#: Input values. As float32 they are a gigabyte.
MOST_VALUES = 250_000_000
_BUFFER_SHARE = 0.25


def held(name: str, source: Source, seed: int, whole: bool, usual_label: int | None = None) -> tuple[Batch, int]:
    """(all rows in their order, or a random part of data that is too large; the number of all rows).

    With `whole`, the data is held whatever its size.
    """
    if whole or data.is_one_shot(source.x) or not (source.is_stream or _values(source.x) > MOST_VALUES):
        rows = source.whole()
        total = rows.size
    else:
        rows, totals = source.sample(MOST_VALUES, seed, MOST_VALUES)
        rows, total = rows.take(np.argsort(rows.indices)), int(totals.sum())
    if rows.y is None and usual_label is not None and rows.size == total:
        rows = rows._replace(y=np.full(total, usual_label))
    if rows.y is None:
        raise InputError(f"{name} needs labels. Pass (x, y), or a dataset of such pairs.")
    return rows._replace(weights=_sample_weights(rows)), total


def _values(x: Any) -> int:
    return sum(int(np.prod(getattr(part, "shape", ()))) for part in tree.flatten(x))


def _sample_weights(rows: Batch) -> np.ndarray | None:
    if (weights := rows.weights) is None:
        return None
    if not isinstance(weights, np.ndarray) or weights.size != rows.size or weights.dtype.kind not in "biuf":
        warn("The sample weights are not one number for each input, so they are not used. Give each input one weight.")
        return None
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("Sample weights must be finite and not negative.")
    return weights.ravel().astype(np.float64)


def row_weights(labels: np.ndarray, sample_weights: Any, class_weights: Any) -> np.ndarray | None:
    """Their product. Either may be None."""
    if class_weights is None:
        return sample_weights
    return class_weights[labels] * (1 if sample_weights is None else sample_weights)


def drawn(rng: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Rows in random order, each as often as its share of the weights asks, to within one."""
    ends = np.cumsum(weights) * (count / weights.sum())
    return rng.permutation(np.searchsorted(ends[:-1], np.arange(count) + rng.random(), side="right"))


@dataclass(eq=False)
class Stream:
    """Hands out the rows of a source without end, shuffled within a buffer and drawn by their weights."""

    source: Source
    total: int
    objective: Objective
    class_weights: np.ndarray | None
    usual: np.ndarray | None  # the weights of the rows that the source holds
    seed: int
    _rows: Iterator[Any] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._rows = self._endless()

    def take(self, count: int) -> list[Any]:
        """As (x, y) of one row each."""
        return list(itertools.islice(self._rows, count))

    def _endless(self) -> Iterator[Any]:
        rng, owed = np.random.default_rng([self.seed, 2]), 0.0
        while True:
            for x, y, sample_weights in self._buffers():
                weights, order = row_weights(y, sample_weights, self.class_weights), rng.permutation(len(y))
                if weights is not None and self.usual is not None:  # a buffer of light rows gives fewer
                    count, owed = divmod(owed + weights.sum() / self.usual.mean(), 1)
                    order = drawn(rng, weights, int(count)) if count else order[:0]
                yield from (data.take((x, y), slice(row, row + 1)) for row in order)

    def _buffers(self) -> Iterator[list[Any]]:
        waiting: list[Any] = []
        for chunk in self.source.shuffled():
            waiting.append((chunk.x, self.objective.labels(chunk.y, chunk.indices), _sample_weights(chunk)))
            if sum(_values(part[0]) for part in waiting) >= _BUFFER_SHARE * MOST_VALUES:
                full, waiting = [data.concatenate(column) for column in zip(*waiting, strict=True)], []
                yield full
        if waiting:
            yield [data.concatenate(column) for column in zip(*waiting, strict=True)]


# The share of a batch that may be selected cases, when the rest is attacked afresh.
_CASE_SHARE = 0.1
_MOST_REPEATS = 3  # of one case in a round


class TrainingRows(NamedTuple):
    """`weights` says how often to draw each. `mask` is the threat's, if it has a row for each.

    With a `stream`, these are only a part of the data, and batches come from the stream.
    """

    x: Any
    y: np.ndarray
    weights: np.ndarray | None = None
    mask: np.ndarray | None = None
    stream: Stream | None = None


class RoundDataset(keras.utils.PyDataset):
    """One round's batches, from the training data and the cases selected so far.

    In adversarial retraining each batch ends in `case_rows` cases. Otherwise cases are appended to the training data.
    """

    def __init__(self, rows: TrainingRows, updates: int, batch_size: int, retraining: str, seed: int) -> None:
        super().__init__()
        self._weights, self._mask, self.stream = rows.weights, rows.mask, rows.stream
        self.train, self._updates, self.size, self._seed = rows[:2], updates, batch_size, seed
        self.inputs = rows.stream.total if rows.stream else len(rows.y)
        self.retraining, self.attacked, self.numbered = retraining, retraining == "adversarial", False
        self.case_rows = max(1, round(_CASE_SHARE * batch_size)) if self.attacked else 0
        self.cases = data.take(self.train, slice(0))
        self.shares = [1.0]  # of each threat's budget, to train at
        self.start_round(0)

    def start_round(self, number: int, cases: Any = None) -> None:
        """Add cases, and draw the round's order from the seed alone, so that a resumed run draws the same."""
        self.cases = self.cases if cases is None else data.concatenate([self.cases, cases])
        rng = np.random.default_rng([self._seed, number])
        train, cases = self.inputs, len(self.cases[1])

        def rows(start: int, stop: int, width: int) -> np.ndarray:
            if self._weights is not None and self.stream is None and not start:
                weights = np.concatenate([self._weights, np.full(stop - train, self._weights.mean())])
                return drawn(rng, weights, self._updates * width).reshape(self._updates, width)
            passes = -(-self._updates * width // (stop - start))
            order = np.concatenate([start + rng.permutation(stop - start) for _ in range(passes)])
            return order[: self._updates * width].reshape(self._updates, width)

        self._order = rows(0, train if self.attacked else train + cases, self.size)
        if self.attacked:
            # A few cases that returned in every batch would be learnt by heart, so clean inputs take the spare places.
            places = rows(0, train, self.case_rows)
            repeated = rng.permutation(np.repeat(train + np.arange(cases), _MOST_REPEATS))[: places.size]
            places.flat[rng.permutation(places.size)[: len(repeated)]] = repeated
            self._order = np.hstack([self._order, places])

    def __len__(self) -> int:
        return self._updates

    def __getitem__(self, step: int) -> Any:
        rows, train = self._order[step], self.inputs
        fresh = self.stream.take(sum(rows < train)) if self.stream else [data.take(self.train, rows[rows < train])]
        parts = [*fresh, data.take(self.cases, rows[rows >= train] - train)]
        x, y = tree.lists_to_tuples(data.concatenate(parts))
        x = tree.map_structure(lambda a: as_tensors(a) if a.dtype == object else a, x)  # `fit` takes no objects
        free = None if self._mask is None else self._mask[np.minimum(rows, train - 1)]  # cases are not attacked
        shares = np.tile(np.array(self.shares, "float32"), (len(rows), 1)) if self.attacked else None
        return annotated(x, rows.astype(np.int32) if self.numbered else None, free, shares), y


_UPDATE_PASSES = 2.5  # what the weights' own gradients take, in forward passes
_USED = 0.9  # of a round's time; its cases need some too
_STEPS_AMONG_SEVERAL = 2  # at equal cost, the best number from a random start


class Retrainer(AdversarialTraining):
    """Trains on a `RoundDataset` for so many rounds. The threats share the rows of each batch, all but its cases."""

    def __init__(
        self,
        model: Any,
        threats: Sequence[ThreatModel],
        batches: RoundDataset,
        rounds: int,
        optimizer: Any,
        seed: int,
        rate: float | None = None,
        lift: ClassLift | None = None,
    ) -> None:
        super().__init__(model, threats[0], "certified" if batches.retraining == "certified" else "pgd", seed=seed)
        self.batches, self._lift, inputs = batches, lift, batches.inputs
        self._schedule.peak = rate or max(one.training_rate for one in threats)
        self._clean_rows = slice(batches.size)
        in_python = backend.NAME == "tensorflow" and any(one.calls_python for one in threats)
        optimizer = optimizer or (keras.optimizers.Adam() if batches.retraining == "append" and not rate else None)
        self.compile(optimizer, jit_compile=False if in_python else "auto")
        self.optimizer.build(self.trainable_variables)
        self._bind(batches, None)
        self.doubts = self._doubts()
        visits = 0 if batches.stream else rounds * len(batches) * batches.size / inputs / len(threats)
        batches.numbered, batches.shares = batches.attacked and self._remember(inputs, visits), [1.0] * len(threats)
        ends = np.linspace(0, batches.size, len(threats) + 1).round().astype(int).tolist()
        self._parts = tuple(
            _Part(self._problem.region(threat.for_training()), start, stop, self._steps_under(threat, len(threats)))
            for threat, (start, stop) in zip(threats, itertools.pairwise(ends), strict=True)
        )

    def _steps_under(self, threat: ThreatModel, among: int) -> int:
        if threat is self.threat and self._perturbations:
            return self._perturbations.steps
        if isinstance(threat, ContinuousThreat):
            return self.steps if among == 1 else _STEPS_AMONG_SEVERAL
        return threat.training_draws

    @property
    def attack_steps(self) -> int:
        return self._parts[0].steps

    @property
    def update_cost(self) -> Cost:
        rows = self.batches.size + self.batches.case_rows
        if self.method == "certified":
            return Cost(3 * rows, 2 * rows)
        return sum((part.cost for part in self._parts if self.batches.attacked), Cost(2 * rows, rows))

    def updates_within(self, seconds: float, pace: float) -> int:
        """`pace` is the time of an update with no attack and no cases."""
        rows = self.batches.size
        longer = (self.update_cost.passes + _UPDATE_PASSES * rows) / ((3 + _UPDATE_PASSES) * rows)
        return max(1, int(_USED * seconds / (pace * longer)))

    def training_state(self) -> tuple[list[Any], list[Any]]:
        """(the model's variables, the remembered perturbations and the classes' lifts; the optimizer's variables)."""
        return [*self.model.variables, *self._own_variables()], self.optimizer.variables

    def _own_callbacks(self, first: data.Batch, theirs: Any) -> list[Any]:
        return []  # harden judges each round itself

    def _checked_sample(self, x: Any, y: Any, first: int = 0) -> data.Batch:
        return super()._checked_sample(*(data.take(x.train, slice(8)) if isinstance(x, RoundDataset) else (x, y)))

    def _masks(self, *parts: Any) -> list[Any]:
        return [None] * len(parts)  # the feed adds them

    def _count_classes(self, classes: int) -> None:
        """harden judges each class itself."""

    def _trained_on(self, inner: InnerAttack, given: Any, ramped: Tensor, confined: Callable[[Any], Any]) -> Tensor:
        if not self.batches.attacked:
            return inner.x0
        made, numbers = [], unannotated(given)[1]
        for at, part in enumerate(self._parts):
            share, rows = self.overshoot * keras.ops.minimum(ramped, given[SHARES][0, at]), slice(part.start, part.stop)
            own = inner.within(confined(part.region) if at else inner.region, share).rows(rows)
            if not at and numbers is not None:
                made.append(self._perturb(own, numbers[rows]))
            else:
                made.append(own.partly_clean(own.worst(part.steps, min(2 / part.steps, 1.25))))
        return keras.ops.concatenate([*made, inner.x0[-self.batches.case_rows :]])


@dataclass(frozen=True, eq=False)
class _Part:
    """One threat's rows of each batch."""

    region: Region
    start: int
    stop: int
    steps: int

    @property
    def cost(self) -> Cost:
        threat, rows = self.region.threat, self.stop - self.start
        if isinstance(threat, ContinuousThreat):
            starts = threat.training_starts if threat.training_starts > 1 else 0
            return Cost(rows * (self.steps + starts), rows * self.steps)
        return Cost(rows * self.steps if self.steps > 1 else 0)
