"""What an attack is given and gives back, and what every attack does: check the inputs, stream them, and report."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core import random
from kerascov._src.core.context import Advance, Cost, RunContext, ignore
from kerascov._src.core.errors import InputError, warn
from kerascov._src.core.results import Result, frame_of
from kerascov._src.core.statistics import in_turns
from kerascov._src.problem import data
from kerascov._src.problem.checks import refuse_black_box
from kerascov._src.problem.cluster import check_travels
from kerascov._src.problem.data import Batch
from kerascov._src.problem.objective import check_target_count
from kerascov._src.problem.problem import FRESH_PASSES, Problem
from kerascov._src.problem.threats.base import ThreatModel, check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace

SAMPLES_OF_A_RANDOM_MODEL = 20
_PER_INPUT = ("x0", "other_inputs", "y", "target", "indices", "outputs", "wrong", "right", "free")


@dataclass(frozen=True, eq=False)
class AttackBatch:
    """Checked inputs to attack, and how to go about it."""

    problem: Problem
    x0: np.ndarray
    other_inputs: list[np.ndarray]
    y: np.ndarray
    target: np.ndarray | None
    indices: np.ndarray
    outputs: np.ndarray  # on x0
    wrong: np.ndarray  # whether x0 already fails
    right: np.ndarray  # the share of passes on which it does not, which is 0 or 1 unless the model is random
    free: np.ndarray | None  # the values that may change, where that differs from input to input
    seed: int
    run: RunContext
    labelled: bool  # if not, y are the model's own answers
    stop_early: bool = False  # any success will do, so leave an input at its first
    measuring: bool = False  # the worst point is wanted for a task's metric, so go on after a success
    samples: int = 1  # passes to average each step over, for a random model

    def __len__(self) -> int:
        return len(self.x0)

    @property
    def per_input(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PER_INPUT}

    @property
    def freedom(self) -> dict[str, np.ndarray]:
        """`free` as rows for a compiled function."""
        return {} if self.free is None else {"free": self.free}

    @property
    def aim(self) -> np.ndarray:
        """The targets, if there are any, and else the labels."""
        return self.y if self.target is None else self.target

    @property
    def has_statistics(self) -> bool:
        """Whether attacks keep the worst of a task's statistics. Those of a random model would be its worst luck."""
        return bool(self.problem.objective.metric) and self.samples == 1

    def statistics(self) -> np.ndarray:
        """Those on x0."""
        found = (
            self.problem.objective.measured(self.outputs, self.y) if self.has_statistics else np.zeros((len(self), 0))
        )
        return found.astype(np.float32)

    def keep_worst(self, worst: np.ndarray, rows: np.ndarray, statistics: np.ndarray) -> None:
        """Take into `worst` the statistics of further points. A row may have several."""
        if self.has_statistics:
            top, theirs = (np.array(self.problem.objective.badness(one)) for one in (worst, statistics))
            np.maximum.at(top, rows, theirs)
            points, columns = np.nonzero(theirs == top[rows])
            worst[rows[points], columns] = statistics[points, columns]

    def movable(self, threat: ThreatModel) -> np.ndarray:
        """The inputs that the threat allows any change to."""
        allowed = self.problem.region(threat).radius > 0
        if self.free is None:
            return np.full(len(self), allowed.any())
        return (self.free & allowed).reshape(len(self), -1).any(axis=1)

    def confined(self, threat: ThreatModel, x: np.ndarray) -> np.ndarray:
        """The valid points nearest to x."""
        region = self.problem.region(threat)

        def confine(rows: dict[str, Any], arrays: Any) -> Any:
            own = region.with_arrays(arrays).only(rows.get("free"))
            return own.snap(own.project(rows["x"], rows["x0"]), rows["x0"])

        run = backend.compile(confine, key=("confine", region.key))
        return run({"x": x, "x0": self.x0, **self.freedom}, region.arrays)

    def outputs_at(self, x: np.ndarray) -> np.ndarray:
        """The model's outputs at other values of the inputs. They may be NaN."""
        joined = self.problem.join(x, self.other_inputs)
        return self.problem.objective.decision(self.problem.unchecked_logits(joined))

    def reached(self, outputs: np.ndarray) -> np.ndarray:
        """Whether outputs meet the goal of an attack."""
        return self.problem.objective.verdict(outputs, self.aim, self.target is not None)[0]

    def harm(self, outputs: np.ndarray) -> np.ndarray:
        """Of two points that both fail or both pass, the worse has more."""
        return ops.convert_to_numpy(self.problem.objective.harm(*map(ops.convert_to_tensor, (outputs, self.y))))

    def success_rate(self, x: np.ndarray) -> np.ndarray:
        """The share of a random model's fresh passes that meet it."""
        rate = self.problem.failure_rate(self.problem.join(x, self.other_inputs), self.aim)
        return rate if self.target is None else 1 - rate

    def some(self, among: np.ndarray, count: int) -> np.ndarray:
        """A seeded choice of the flagged rows, with as many of each class as can be."""
        rows = np.flatnonzero(among)
        rows = rows[np.argsort(random.keys(self.seed, self.indices[rows], "sample"))]
        return np.sort(rows[in_turns(self.problem.objective.groups(self.y[rows]))][:count])

    def control(self, among: np.ndarray, count: int) -> np.ndarray:
        """A plain seeded sample of the flagged rows, and half as many again from the rare classes, if there are any."""
        rows, groups = np.flatnonzero(among), self.problem.objective.groups(self.y)
        sizes = np.bincount(groups)
        is_rare = sizes[groups] < sizes[sizes > 0].mean() / 2
        plain = rows[np.argsort(random.keys(self.seed, self.indices[rows], "control"))][:count]
        return np.union1d(plain, self.some(among & is_rare, count // 2))

    def take(self, rows: Any, **changes: Any) -> "AttackBatch":
        taken = {name: data.take(part, rows) for name, part in self.per_input.items()}
        return dataclasses.replace(self, **taken | changes)

    def clean(self) -> Batch:
        """The inputs as the model takes them, with their labels."""
        return Batch(self.problem.join(self.x0, self.other_inputs), self.y, self.indices, self.free)

    def in_shards(
        self, work: Callable[..., Any], size: int, *settings: Any, per_input: tuple[Any, ...] = ()
    ) -> Iterator[tuple[slice, Any]]:
        """(rows, `work(those rows, *theirs of per_input, *settings)`) for each shard, on the run's cluster."""
        problem, run = self.problem, self.run
        check_travels(problem.model, problem.sample)
        parts = [slice(start, start + size) for start in range(0, len(self), size)]
        shards = (
            (work, self.take(rows, problem=None, run=run.for_worker()), data.take(per_input, rows), settings)
            for rows in parts
        )

        def stopped(shard: tuple[Any, ...]) -> tuple[Any, RunContext]:
            shard[1].run.stop_reason = "interrupted"
            return _on_shard(problem, shard)

        for rows, (result, theirs) in zip(parts, run.cluster.map(_on_shard, problem, shards, stopped), strict=True):
            run.spend(theirs.cost)
            run.stop_reason = run.stop_reason or theirs.stop_reason
            run.gradient_seconds = min(run.gradient_seconds, theirs.gradient_seconds)
            yield rows, result


def _on_shard(problem: Problem, shard: tuple[Any, ...]) -> tuple[Any, RunContext]:
    work, batch, per_input, settings = shard
    # Ray's arrays are read-only.
    return work(dataclasses.replace(batch, problem=problem), *copy.deepcopy(per_input), *settings), batch.run


def attack_batch(problem: Problem, batch: Batch, run: RunContext, target: Any = None) -> AttackBatch:
    """Predict checked inputs."""
    objective, noisy = problem.objective, problem.is_random
    outputs = problem.usual_outputs(batch.x, batch.indices)
    labels = problem.labels(batch, outputs)
    rate = problem.failure_rate(batch.x, labels) if noisy else objective.failed(outputs, labels)
    run.spend(Cost(batch.size * (1 + 2 * FRESH_PASSES * noisy)))
    targets = None if target is None else objective.targets(target, labels, batch.indices)
    x0, other_inputs = problem.split(batch.x)
    rows = x0, other_inputs, labels, targets, batch.indices, outputs, rate > 0.5, 1.0 - rate, batch.free
    samples = SAMPLES_OF_A_RANDOM_MODEL if noisy else 1
    return AttackBatch(problem, *rows, run.seed, run, labelled=batch.y is not None, samples=samples)


@dataclass(eq=False)
class BestSoFar:
    """The best point so far for each input of a batch."""

    x: np.ndarray
    success: np.ndarray
    score: np.ndarray  # among equal success, higher is better
    variation: np.ndarray  # its position in a finite threat's list, or -1
    worst: np.ndarray  # a task's statistics, each from the point that was worst for it
    finished: np.ndarray  # the attack ran to its end, or to a success
    had_gradient: np.ndarray  # some gradient was finite and not zero, or a search had something to follow
    bad_gradient: np.ndarray  # some gradient or output was NaN or infinite
    attacked: np.ndarray  # the attack took a step on it
    cost: Cost = dataclasses.field(default_factory=Cost)

    @classmethod
    def untouched(cls, batch: AttackBatch) -> "BestSoFar":
        success = batch.wrong.copy() if batch.target is None else batch.reached(batch.outputs)
        score, variation = np.full(len(batch), -np.inf, np.float32), np.full(len(batch), -1, np.int32)
        return cls(batch.x0.copy(), success, score, variation, batch.statistics(), *np.zeros((4, len(batch)), bool))


@dataclass(frozen=True, eq=False, repr=False)
class AttackResult(Result):
    """One row per input, in order.

    Attributes:
        x: The inputs found, in the structure that the model takes. Under a `Table`, a frame gives a frame.
        success: The model fails on that row of `x` (or predicts the target), within the threat. A random model
            must do so on most fresh passes.
        x0: The clean inputs.
        y: Their classes.
        target: The classes aimed at, for a targeted attack.
        clean_error: The model already failed on `x0`.
        zero_gradient: The attack needs gradients and got none that was finite and not zero.
        undecided: No success, but the time limit or Ctrl-C cut the attack short.
        attack: The attack and its settings, in words.
    """

    x: Any
    success: np.ndarray
    x0: Any = field(repr=False)
    y: np.ndarray = field(repr=False)
    target: np.ndarray | None = field(repr=False)
    clean_error: np.ndarray
    zero_gradient: np.ndarray
    undecided: np.ndarray
    labels: str
    attack: str
    threat: Any
    space: InputSpace = field(repr=False)
    stop_reason: str | None
    cost: Cost
    files: np.ndarray | None = field(default=None, repr=False, kw_only=True)

    @property
    def flipped(self) -> np.ndarray:
        """The successes that are not clean errors."""
        return self.success & ~self.clean_error

    def to_frame(self) -> Any:
        names = ("success", "flipped", "clean_error", "zero_gradient", "undecided")
        return frame_of({name: getattr(self, name) for name in names}, self.files)


class Attack(abc.ABC):
    """The type of all attacks. To write your own, derive from `StepAttack` or use `from_function`.

    Args:
        space: The bounds, for an attack that has no threat.
        optional: Whether the threat may be None.

    Example:
        ```python
        isinstance(kc.attacks.FGSM(threat), kc.attacks.Attack)
        ```
    """

    #: The kind of threat that the attack can work under.
    threat_kind: ClassVar[type] = ThreatModel
    #: Whether an input that it had power on counts as attacked, although no gradient reaches that input.
    decides: ClassVar[bool] = False
    #: Whether it tries every variation that the threat allows.
    is_exhaustive = False
    #: Whether it is a search that climbs by comparing outputs, so that saturated ones blind it.
    compares_outputs: ClassVar[bool] = False
    uses_gradients = True
    needs_classes = False
    _result: ClassVar[type[AttackResult]] = AttackResult

    def __init__(self, threat: Any, space: InputSpace | None = None, *, optional: bool = False) -> None:
        name = type(self).__name__
        self.threat = None if threat is None and optional else check_threat(threat, self.threat_kind, name)
        if self.threat is not None and space is not None:
            raise InputError("Give a threat or space=, not both: a threat has a space of its own.")
        # Without a threat only the bounds hold, and this one's budget is just a unit of distance.
        self._bounds = Threat(1.0, "l2", space=space)

    @property
    def limits(self) -> Any:
        return self.threat or self._bounds

    @abc.abstractmethod
    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        """Attack the inputs of a batch, advancing by 1 for each in all."""

    def _further_rows(self, batch: AttackBatch, found: BestSoFar) -> dict[str, np.ndarray]:
        """The fields that `_result` adds."""
        return {}

    def attack_batch(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        """`_run`, with what it found held against the model as the user runs it."""
        guide = batch.problem.unsaturated if self.compares_outputs and not self.is_exhaustive else None
        found = self._run(batch, advance) if guide is None else self._guided(batch, guide, advance)
        found.had_gradient |= ~batch.movable(self.limits) | self.is_exhaustive
        rows = np.flatnonzero(found.attacked)
        if len(rows) and batch.samples > 1:
            found.success[rows] = batch.take(rows).success_rate(found.x[rows]) > 0.5
            found.cost += Cost(FRESH_PASSES * len(rows))
        elif len(rows) and batch.problem.inspection.behaviour.needs_comparing:
            batch.outputs_at(found.x)
            found.cost += Cost(2 * len(batch))
        return found

    def _guided(self, batch: AttackBatch, guide: Problem, advance: Advance) -> BestSoFar:
        """`_run` on another form of the model. That only proposes, and the model itself judges."""
        twin = dataclasses.replace(batch, problem=guide)
        twin = dataclasses.replace(twin, outputs=twin.outputs_at(batch.x0))
        found, clean = self._run(twin, advance), BestSoFar.untouched(batch)
        outputs = batch.outputs_at(found.x)
        # The two may round a point at the boundary differently, so the search goes on beyond it.
        if len(rows := np.flatnonzero(found.success & ~clean.success & ~batch.reached(outputs))):
            further = self._run(twin.take(rows, measuring=True), ignore)
            found.x[rows], found.finished[rows], found.cost = further.x, further.finished, found.cost + further.cost
            outputs[rows] = batch.take(rows).outputs_at(further.x)
        if (lost := clean.success & ~batch.reached(outputs)).any():
            found.x[lost], outputs[lost] = batch.x0[lost], batch.outputs[lost]
        judged = dataclasses.replace(batch, outputs=outputs)
        batch.keep_worst(clean.worst, np.arange(len(batch)), judged.statistics())
        figures = {"success": batch.reached(outputs), "score": batch.harm(outputs), "worst": clean.worst}
        return dataclasses.replace(found, **figures, cost=found.cost + Cost(2 * len(batch) + len(rows)))

    def check(self, batch: AttackBatch) -> None:
        """Refuse inputs or a model that the attack cannot work on."""
        if self.uses_gradients:
            refuse_black_box(batch.problem.model, repr(self))
        if self.needs_classes:
            batch.problem.check_classes(repr(self))

    def __call__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        target: Any = None,
        batch_size: int | None = None,
        seed: int = 0,
        time_limit: float | None = None,
        verbose: bool = False,
    ) -> AttackResult:
        """Attack each input.

        Args:
            target: A class, or one per input, for the model to predict. By default any wrong one will do.
        """
        run, method = RunContext(time_limit, seed, verbose), "" if target is None else "A targeted attack"
        problem = self.problem(model, x, y, classes_for=method, batch_size=batch_size)
        if np.ndim(target):
            problem.source.check_joinable("target=")
        found = self.attack_all(problem, problem.chunks(), run, target)
        check_target_count(target, len(found.y))
        shown = {name: problem.source.presented(getattr(found, name), slice(None)) for name in ("x", "x0")}
        return dataclasses.replace(found, **shown, files=problem.source.files)

    def problem(self, model: Any, x: Any, y: Any = None, **options: Any) -> Problem:
        return Problem(model, x, y, self.limits, gradients=self.uses_gradients, **options)

    def attack_all(
        self, problem: Problem, batches: Iterable[data.Batch], run: RunContext, target: Any = None
    ) -> AttackResult:
        """The call, on checked batches. Inputs come back as the model takes them."""
        parts = []
        with run.progress(type(self).__name__, problem.source.length) as advance:
            for batch in (attack_batch(problem, one, run, target) for one in batches):
                self.check(batch)
                found = self.attack_batch(batch, advance)
                run.spend(found.cost)
                unbroken = ~found.success
                part = {
                    "x": problem.join(found.x, [array.copy() for array in batch.other_inputs]),
                    "success": found.success,
                    "x0": problem.join(batch.x0.copy(), [array.copy() for array in batch.other_inputs]),
                    "y": batch.y,
                    "target": batch.target,
                    "clean_error": batch.wrong,
                    "zero_gradient": unbroken & found.finished & ~found.had_gradient & self.uses_gradients,
                    "undecided": unbroken & ~found.finished,
                }
                parts.append(part | self._further_rows(batch, found))
        rows = {name: data.concatenate([part[name] for part in parts]) for name in parts[0]}
        if rows["zero_gradient"].any():
            warn(
                f"No gradient reaches {rows['zero_gradient'].sum()} of the {len(rows['y'])} inputs, so the attack's "
                "failure on them says nothing about robustness. Look for rounding, a cast or stop_gradient in "
                "the model, or try kc.attacks.Square, which needs no gradients."
            )
        if rows["undecided"].any():
            warn(f"The attack stopped early ({run.stop_reason}); {rows['undecided'].sum()} inputs are undecided.")
        return self._result(
            **rows,
            labels="given" if batch.labelled else "predicted",
            attack=repr(self),
            threat=self.threat,
            space=self.limits.space,
            stop_reason=run.stop_reason,
            cost=run.cost,
        )

    def __repr__(self) -> str:
        settings = {k: v for k, v in vars(self).items() if k != "threat" and k[0] != "_" and v is not None}
        if not settings.get("give_up"):
            settings.pop("give_up", None)
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"
