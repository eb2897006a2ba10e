"""`sweep`: accuracy under each variation of a finite threat."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core.context import Advance, Cost, RunContext, ignore, overlapped
from kerascov._src.core.errors import InputError, NotFinite, warn
from kerascov._src.core.results import Result, frame_of
from kerascov._src.core.statistics import clopper_pearson
from kerascov._src.measure import performance
from kerascov._src.problem import data
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import FiniteThreat, check_threat
from kerascov._src.search.attacks.base import AttackBatch, attack_batch

_EXAMPLE_ROWS, _EXAMPLE_COLUMNS = 16, 7
_SHARD = 128


def kind_of(variation: Any) -> str:
    return getattr(variation, "kind", str(variation))


def cell_of(variation: Any) -> tuple[str, Any]:
    """(row, column) of the heat map."""
    return getattr(variation, "cell", (kind_of(variation), getattr(variation, "severity", "")))


class Example(NamedTuple):
    x0: np.ndarray
    correct: bool
    right: np.ndarray  # under each variation
    free: np.ndarray

    def under(self, threat: Any, positions: Any) -> np.ndarray:
        """The input under each of these variations."""
        x0 = np.repeat(self.x0[None], len(positions), axis=0)
        made = threat.confined_to(self.free).apply(ops.convert_to_tensor(x0), np.array(positions, "int32"))
        return np.where(self.free, ops.convert_to_numpy(made), x0)


@dataclass(frozen=True, eq=False)
class Tally:
    """Sums over inputs, so that memory hardly grows with them."""

    right: np.ndarray  # under each variation
    inputs: int = 0
    clean: float = 0
    robust: int = 0
    class_inputs: Counter[int] = field(default_factory=Counter)
    class_right: Counter[int] = field(default_factory=Counter)
    example: Example | None = None
    # The objective's pooled statistics, with a row for the clean inputs and then one for each variation that applies.
    statistics: np.ndarray | None = None
    pooled: Callable[[np.ndarray], np.ndarray] | None = None
    held: tuple[np.ndarray, ...] = ()  # for each block, the share of the variations under which each input is right
    # For each block, each input's statistics under the variation that is worst for it, and a task's mean over all.
    worst: tuple[np.ndarray, ...] = ()
    mean: tuple[np.ndarray, ...] = ()

    @classmethod
    def empty(cls, threat: Any) -> "Tally":
        return cls(np.zeros(len(threat.variations), int))

    @classmethod
    def of(cls, block: AttackBatch, positions: np.ndarray, found: dict[str, np.ndarray]) -> "Tally":
        """What was found has all the inputs under the first of the positions, then under the second, and so on."""
        right, harm = (found[name].reshape(len(positions), len(block)) for name in ("right", "harm"))
        threat: Any = block.problem.threat
        full = np.zeros((len(threat.variations), len(block)), bool)
        full[positions], shown = right, np.argmin(block.wrong)
        classes = block.y.tolist() if block.problem.classes else []
        by_class = Counter(np.repeat(classes, right.sum(axis=0)).tolist() if classes else [])
        free = np.array(True if block.free is None else block.free[shown])
        example = Example(block.x0[shown].copy(), not block.wrong[shown], full[:, shown].copy(), free)
        robust = int((right.all(axis=0) & ~block.wrong).sum())
        objective, statistics = block.problem.objective, np.split(found["statistics"], len(positions))
        pool, clean = performance.scorer_of(objective).pooled, objective.measured(block.outputs, block.y)
        pooled = np.vstack(list(map(pool, (clean, *statistics)))) if objective.metric else np.zeros((1, 0))
        outputs = found["outputs"][np.lexsort((harm, ~right), axis=0)[-1] * len(block) + np.arange(len(block))]
        worst = np.where(block.wrong[:, None], clean, objective.measured(outputs, block.y))
        counts = full.sum(axis=1), len(block), block.right.sum(), robust, Counter(classes), by_class
        return cls(*counts, example, pooled, pool, (right.mean(axis=0).round(6),), (worst,), (np.mean(statistics, 0),))

    def __add__(self, other: "Tally") -> "Tally":
        if self.pooled is None or other.pooled is None:
            return self if self.pooled else other
        apart = ("example", "statistics", "pooled")
        sums = {name: value + vars(other)[name] for name, value in vars(self).items() if name not in apart}
        pairs = np.stack([self.statistics, other.statistics], axis=1)  # type: ignore[list-item]
        example = self.example if self.example and self.example.correct else other.example
        return Tally(**sums, example=example, statistics=np.vstack(list(map(self.pooled, pairs))), pooled=self.pooled)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Result):
    """Accuracy under each variation of a threat. If no input was finished, the figures are NaN.

    Attributes:
        mean_accuracy: The mean over all variations.
        interval: A cautious 95% interval for that mean.
        robust_accuracy: The share of inputs that are right when clean and under every variation.
        seen_accuracy: With `seen=`, the mean over the kinds that training saw.
        unseen_accuracy: With `seen=`, the mean over the other kinds.
        per_class: Mean accuracy by true class.
        variations: The variations that apply to these inputs.
        accuracy: The accuracy under each of them.
        metrics: For one of `kc.tasks`, its own figures as (clean, over all variations). Accuracy is then the share of
            inputs that pass, and `to_frame()` has the metrics under each variation.
    """

    clean_accuracy: float
    mean_accuracy: float
    interval: tuple[float, float]
    robust_accuracy: float
    seen_accuracy: float | None
    unseen_accuracy: float | None
    inputs: int
    threat: FiniteThreat
    per_class: dict[int, float]
    variations: tuple[Any, ...] = field(repr=False)
    accuracy: np.ndarray = field(repr=False)
    warnings: list[str]
    labels: str
    stop_reason: str | None
    cost: Cost
    _seen: frozenset[str] | None = field(repr=False)
    _example: Example | None = field(repr=False)
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)
    _each: tuple[dict[str, float], ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, tally: Tally, batch: AttackBatch, seen: frozenset[str] | None, **of_run: Any) -> "Sweep":
        threat: Any = batch.problem.threat
        positions, inputs = sorted(threat.search_order(batch.problem.shape)), tally.inputs or math.nan
        variations, accuracy = tuple(threat.variations[i] for i in positions), tally.right[positions] / inputs
        known = np.array([kind_of(one) in (seen or ()) for one in variations])
        apart = [float(accuracy[part].mean()) if seen is not None and part.any() else None for part in (known, ~known)]
        objective = batch.problem.objective
        by, pooled = performance.scorer_of(objective), tally.statistics if objective.metric else None
        return cls(
            metrics={} if pooled is None else performance.overall(performance.compared(by, pooled[:1], pooled[1:])),
            _each=() if pooled is None else tuple(by.scores(row[None]) for row in pooled[1:]),
            clean_accuracy=float(tally.clean / inputs),
            mean_accuracy=float(accuracy.mean()),
            interval=clopper_pearson(tally.right.sum() / len(positions), tally.inputs),
            robust_accuracy=tally.robust / inputs,
            seen_accuracy=apart[0],
            unseen_accuracy=apart[1],
            inputs=tally.inputs,
            threat=threat,
            per_class={c: tally.class_right[c] / (n * len(positions)) for c, n in sorted(tally.class_inputs.items())},
            variations=variations,
            accuracy=accuracy,
            labels="given" if batch.labelled else "predicted",
            _seen=seen,
            _example=tally.example,
            **of_run,
        )

    def to_frame(self) -> Any:
        """One row per variation: its name or kind, its severity if it has one, and its accuracy with a 95% interval."""
        held = np.rint(np.nan_to_num(self.accuracy) * self.inputs)
        low, high = zip(*(clopper_pearson(count, self.inputs) for count in held), strict=True)
        kinds = list(map(kind_of, self.variations))
        severity = [getattr(one, "severity", None) for one in self.variations]
        seen = {} if self._seen is None else {"seen": [kind in self._seen for kind in kinds]}
        ways = {"way": [one.way for one in self.variations]} if hasattr(self.variations[0], "way") else {}
        columns = {
            "variation": kinds,
            **ways,
            "severity": severity,
            "accuracy": self.accuracy,
            "low": low,
            "high": high,
        }
        return frame_of(columns | seen | {name: [one[name] for one in self._each] for name in self.metrics}, None)

    def grid(self) -> tuple[list[str], list[Any], np.ndarray]:
        """(the heat map's rows, its columns, the accuracy in each cell)."""
        cells = dict(zip(map(cell_of, self.variations), self.accuracy.tolist(), strict=True))
        rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
        return rows, columns, np.array([[cells.get((row, column), math.nan) for column in columns] for row in rows])

    def plot(self, ax: Any = None) -> Any:
        """Draw the accuracies as a heat map, and return the figure."""
        from kerascov._src.core.plots import heat_map

        title = f"Accuracy on {self.inputs:,} inputs: {self.clean_accuracy:.1%} clean, {self.mean_accuracy:.1%} mean"
        by_severity = all(hasattr(one, "severity") for one in self.variations)
        return heat_map(*self.grid(), title, "Severity" if by_severity else "", ax)

    def plot_examples(self) -> Any:
        """Draw one input under the variations, or under an even choice of them, and mark the wrong answers."""
        from kerascov._src.core.plots import gallery

        if self._example is None:
            raise InputError("The sweep finished no input, so there is none to show. Allow more time.")
        (x0, correct, right, _), threat = self._example, self.threat
        position = {cell_of(one): i for i, one in enumerate(threat.variations)}
        rows, columns, _ = self.grid()
        rows, columns = _spread(rows, _EXAMPLE_ROWS), _spread(columns, _EXAMPLE_COLUMNS)
        images, captions = {}, {}
        for row in rows:
            chosen = np.array([position[row, column] for column in columns], "int32")
            made = np.concatenate([x0[None], self._example.under(threat, chosen)])
            label = row.replace(", ", "\n").replace("_", "\n")
            images[label] = made if threat.signal else threat.space.to_images(made)
            marks = zip(["clean", *columns], [correct, *right[chosen]], strict=True)
            captions[label] = [f"{name}{'' if held else ': wrong'}" for name, held in marks]
        return gallery(images, captions, as_curves=bool(threat.signal))


def _spread(items: list[Any], most: int) -> list[Any]:
    return [items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def sweep(
    model: Any,
    x: Any,
    y: Any = None,
    threat: FiniteThreat | None = None,
    *,
    seen: Any = None,
    batch_size: int | None = None,
    time_limit: float | None = None,
    ray: str | None = None,
    verbose: bool = False,
) -> Sweep:
    """Try every variation of a threat on every input, and report the accuracy under each.

    Args:
        threat: One with a list of variations, such as `kc.threats.Corruptions`, `Spatial` or `Occlusion`.
        seen: The threat that the model was trained under, or the names of its kinds. The result then gives those kinds
            apart from the others.

    Returns:
        A `Sweep`. Inputs that a time limit cuts short are left out of it.

    Example:
        ```python
        table = kc.sweep(model, x, y, kc.threats.Corruptions(["gaussian_blur", "darkness"]))
        print(table.mean_accuracy, table.to_frame())
        ```
    """
    kinds = seen_kinds(seen, check_threat(threat, FiniteThreat, "A sweep"))
    run = RunContext(time_limit, 0, verbose, connected(ray))
    problem = Problem(model, x, y, threat, batch_size=batch_size)
    # In random order, so that a time limit does not favour the start of sorted data.
    return swept(problem, map(problem.checked, problem.source.shuffled()), run, kinds)


def swept(problem: Problem, batches: Iterable[Batch], run: RunContext, kinds: frozenset[str] | None = None) -> Sweep:
    """`sweep` on checked batches."""
    tally, whole = Tally.empty(problem.threat), True
    with run.progress("Sweeping", problem.source.length) as advance:
        for batch in (attack_batch(problem, one, run) for one in batches):
            part = tallied(batch, advance)
            tally += part
            if not (whole := part.inputs == len(batch)):
                break
    problem.objective.check_labels_seen()
    doubts = list(problem.warnings)
    if not whole:
        doubts.append(f"The sweep stopped early ({run.stop_reason}), after {tally.inputs:,} inputs.")
        if problem.source.is_stream:
            doubts[-1] += " They are the dataset's first, so shuffle it if it is sorted by class."
        warn(doubts[-1])
    return Sweep.of(tally, batch, kinds, warnings=doubts, stop_reason=None if whole else run.stop_reason, cost=run.cost)


def tallied(batch: AttackBatch, advance: Advance = ignore) -> Tally:
    threat: Any = batch.problem.threat
    if batch.run.cluster is None:
        tally = _tally_of(batch, advance)
    else:
        tally = Tally.empty(threat)
        for _, part in batch.in_shards(_tally_of, _SHARD):
            tally += part
            advance(part.inputs)
    batch.run.spend(Cost(tally.inputs * len(threat.search_order(batch.problem.shape))))
    return tally


def _tally_of(batch: AttackBatch, advance: Advance = ignore) -> Tally:
    """An input counts once all its variations are done."""
    problem, region, run = batch.problem, batch.problem.region(), batch.run
    threat = region.threat
    positions, tally = np.sort(threat.search_order(problem.shape)).astype(np.int32), Tally.empty(threat)
    own_predict = problem.inspection.behaviour.needs_comparing

    def judged(given: dict[str, Any], arrays: Any) -> dict[str, Any]:
        own, x0 = region.with_arrays(arrays).only(given.get("free")), given["x0"]
        x = own.snap(own.clip(own.apply(x0, given["variation"]), x0), x0)
        with backend.fast_kernels():
            outputs = problem.outputs(x, given["other_inputs"])
        fails, finite = problem.objective.verdict(outputs, given["y"])
        seen = {"right": ~fails, "finite": finite, "statistics": problem.objective.statistics(outputs, given["y"])}
        seen |= {"outputs": outputs, "harm": problem.objective.harm(outputs, given["y"])}
        return seen | ({"x": x} if own_predict else {})

    compiled = backend.compile(judged, problem.model, key=("sweep", problem.key, region.key))

    def batches(block: AttackBatch) -> Iterator[dict[str, Any]]:
        inputs = {"x0": block.x0, "other_inputs": block.other_inputs, "y": block.y, **block.freedom}
        for start in range(0, len(block) * len(positions), problem.batch_size):
            if run.stopped():
                return
            pairs = np.arange(start, min(start + problem.batch_size, len(block) * len(positions)))
            yield data.take(inputs, pairs % len(block)) | {"variation": positions[pairs // len(block)]}

    # A batch of one variation is quickest, but a small block loses less at a time limit.
    size = problem.batch_size if math.isinf(run.limit) else max(1, problem.batch_size // 8)
    with run.interruptible():
        for start in range(0, len(batch), size):
            block = batch.take(slice(start, start + size))
            parts = list(overlapped(lambda given: compiled(given, region.arrays), batches(block), itemgetter("x0")))
            if sum(len(part["right"]) for part in parts) < len(block) * len(positions):
                break
            found = data.concatenate(parts)
            if not found["finite"].all():
                variation = threat.variations[positions[np.argmin(found["finite"]) // len(block)]]
                raise NotFinite(f"The variation {variation}, or the model's output on it, is NaN or infinite.")
            if own_predict:  # holds these passes against the model's own predict
                block.outputs_at(found["x"][-len(block) :])
            tally += Tally.of(block, positions, found)
            advance(len(block))
    return tally


def seen_kinds(seen: Any, threat: FiniteThreat) -> frozenset[str] | None:
    if seen is None:
        return None
    if isinstance(seen, FiniteThreat):
        return frozenset(map(kind_of, seen.variations))
    if not isinstance(seen, Iterable):
        raise InputError(f"seen is a threat such as kc.threats.Corruptions, or the names of its kinds; got {seen!r}.")
    kinds, known = frozenset([seen] if isinstance(seen, str) else seen), set(map(kind_of, threat.variations))
    if not kinds <= known:
        raise InputError(f"seen names {sorted(map(str, kinds - known))}, which the swept threat does not have.")
    return kinds
