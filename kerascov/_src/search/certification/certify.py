"""`certify`: the share of inputs that provably withstand a threat."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kerascov._src.backend import running
from kerascov._src.core.context import Advance, Cost, RunContext, ignore
from kerascov._src.core.errors import InputError, Remedy, one_of, real_number
from kerascov._src.core.results import Result, frame_of
from kerascov._src.core.rows import rounding
from kerascov._src.problem import data
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.objective import Objective
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks.base import AttackBatch, attack_batch
from kerascov._src.search.certification.reading import check_provable, check_trace, read
from kerascov._src.search.certification.verifier import OutOfTime, Rows, Verifier

METHODS = ("auto", "ibp", "crown")
STAGES = ("ibp", "crown", "slopes")
MEMORY_LIMIT = 2e9
_INTERVAL_INPUTS, _SHARD = 1024, 128


class Proofs(NamedTuple):
    """A row for each input."""

    margin: np.ndarray
    stage: np.ndarray  # the position in `STAGES` of the method that proved it, or -1
    finished: np.ndarray


class Prover:
    """Making one refuses whatever has no bound.

    Args:
        bits: How many bits of an operand's mantissa `predict` multiplies. By default, as on this device now.
    """

    def __init__(
        self, problem: Problem, method: str, memory_limit: float = MEMORY_LIMIT, bits: int | None = None
    ) -> None:
        bits = bits or running.operand_bits()
        self.program, self._method, self._settings = read(problem, bits), method, (method, memory_limit, bits)
        check_trace(problem.model, problem.source.first.x)
        ball: Any = problem.region()
        if problem.inputs.integer_type:  # a fraction within the bounds is cut off, and may then lie outside them
            given = ball.threat.region(problem.shape)
            low, high = np.minimum(ball.low, np.trunc(given.low)), np.maximum(ball.high, np.trunc(given.high))
            ball = ball.with_arrays(ball.arrays | {"low": low, "high": high})
        self._verifier = Verifier(self.program, ball, memory_limit)

    def prove(self, batch: AttackBatch, advance: Advance = ignore) -> Proofs:
        """Every bound is held against the model's own outputs on the clean inputs."""
        if batch.run.cluster is not None:
            parts = []
            for _, proofs in batch.in_shards(_prove_shard, _SHARD, *self._settings):
                parts.append(proofs)
                advance(len(proofs.stage))
            return data.concatenate(parts)
        rows, y, outputs = (
            {"x0": batch.x0, "other_inputs": batch.problem.inputs.models_own(batch.other_inputs)},
            batch.y,
            batch.outputs,
        )
        # Padding that was only inferred is no part of the threat, so a proof lets it change.
        if not any(rule.inferred for rule in batch.problem.padding.values()):
            rows |= batch.freedom
        self._verifier.run = batch.run
        objective = self.program.problem.objective
        state = _State(objective, y, outputs)
        with batch.run.interruptible(), contextlib.suppress(OutOfTime):
            for part in _parts(np.arange(len(y)), _INTERVAL_INPUTS):
                some = data.take(rows, part)
                state.note(part, slice(None), self._verifier.intervals(some, y[part], state.clean.shape[1]))
                self._confirm("ibp", state, part, some)
                state.finished[part] = self._method == "ibp"
            hopeful = ~objective.failed(outputs, y) & (self._method != "ibp")
            if self._method == "auto":
                hopeful &= state.stage < 0
                hopeful[hopeful] = ~self._verifier.gives_way(data.take(rows, hopeful), y[hopeful])
            state.finished[~hopeful] = True
            advance(int((~hopeful).sum()))
            # The nearest to a proof come first, in case time runs out.
            order = np.flatnonzero(hopeful)[np.argsort(-state.clean[hopeful].min(axis=1), kind="stable")]
            for part in _parts(order, self._verifier.inputs_at_once()):
                self._tighten(state, part, self._verifier.inner_bounds(data.take(rows, part)))
                state.finished[part] = True
                advance(len(part))
        return Proofs(state.margins.min(axis=1), state.stage, state.finished | (state.stage >= 0))

    def _tighten(self, state: "_State", part: np.ndarray, rows: Rows) -> None:
        def attempt(stage: str, method: Any, wanted: np.ndarray) -> None:
            owners, which = np.nonzero(wanted)
            state.note(part[owners], which, method(rows, owners, data.take(state.conditions, (part[owners], which))))
            self._confirm(stage, state, part, rows)

        attempt("crown", self._verifier.crown, state.is_open(part) | (self._method == "crown"))
        if self._method == "auto":
            # An input's other conditions are worth the effort only once its worst has been proved.
            worst = np.arange(len(state.margins.T)) == state.margins[part].argmin(axis=1)[:, None]
            attempt("slopes", self._verifier.optimised, state.is_open(part) & worst)
            is_open = state.is_open(part)
            attempt("slopes", self._verifier.optimised, is_open & ~(is_open & worst).any(axis=1, keepdims=True))

    def _confirm(self, stage: str, state: "_State", part: np.ndarray, rows: Rows) -> None:
        """An input counts as proved only once the real model has kept to its bounds at the edge of the threat."""
        new = ~state.is_open(part).any(axis=1) & (state.stage[part] < 0)
        if new.any():
            part = part[new]
            worst = data.take(state.conditions, (part, state.margins[part].argmin(axis=1)))
            for outputs in self._verifier.at_corners(data.take(rows, new), worst):
                state.check(part, outputs)
            state.stage[part] = STAGES.index(stage)


def _prove_shard(batch: AttackBatch, *settings: Any) -> Proofs:
    return Prover(batch.problem, *settings).prove(batch)


class _State:
    def __init__(self, objective: Objective, y: np.ndarray, outputs: np.ndarray) -> None:
        self._objective, self._outputs = objective, outputs
        self.conditions = tree.map_structure(ops.convert_to_numpy, objective.conditions(y))
        self._clearance = objective.clearance(self.conditions)
        self.clean = objective.margins_at(outputs, self.conditions)
        self.margins = np.full(self.clean.shape, -np.inf, np.float32)
        self.stage, self.finished = np.full(len(y), -1), np.zeros(len(y), bool)

    def is_open(self, rows: np.ndarray) -> np.ndarray:
        return ~(np.minimum(self.margins[rows], self.clean[rows]) > self._clearance[rows])

    def note(self, rows: np.ndarray, which: Any, margins: np.ndarray) -> None:
        self.margins[rows, which] = np.fmax(self.margins[rows, which], margins)
        self.check(rows, self._outputs[rows])

    def check(self, rows: np.ndarray, outputs: np.ndarray) -> None:
        """No output of the model within the threat may lie below a bound, but for the rounding of this comparison."""
        conditions = data.take(self.conditions, rows)
        sizes = 1 + np.abs(outputs).max(axis=tuple(range(1, outputs.ndim)))[:, None] + np.abs(conditions.offset)
        if not (self.margins[rows] <= self._objective.margins_at(outputs, conditions) + rounding(16) * sizes).all():
            raise InputError(
                "The rules for bounds do not reproduce the model's outputs, so nothing can be proved. Check any rule "
                "of your own, and look for code that changes what a layer does. Or attack it with",
                Remedy("kc.evaluate.", "kerascov audit."),
            )


def _parts(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(Result):
    """What bounds have proved of a model. An input that is not proved is unknown, and may be robust all the same.

    Attributes:
        certified_accuracy: The share of all inputs that are proved right under every change that the threat allows.
            True robust accuracy is at least this.
        unknown: How many inputs are right when clean, but not proved.
        method: The method that was asked for.
        per_class: Certified accuracy by true class, for the classes present.
        proved_by: How many inputs each method proved first: "ibp", "crown" or "slopes".
        certified: For every input, whether it is proved.
        correct: For every input, whether it is right when clean.
        margin: For every input, the highest lower bound found on its margin: the true class's logit less the best
            other, or for a regression the tolerance less the error. It is −inf if time ran out before any.
    """

    clean_accuracy: float
    certified_accuracy: float
    inputs: int
    unknown: int
    threat: ThreatModel
    method: str
    per_class: dict[int, float]
    proved_by: dict[str, int]
    certified: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)
    margin: np.ndarray = field(repr=False)
    warnings: list[str]
    labels: str
    stop_reason: str | None
    cost: Cost
    files: np.ndarray | None = field(default=None, repr=False)

    def to_frame(self) -> Any:
        """One row per input."""
        return frame_of({"correct": self.correct, "certified": self.certified, "margin": self.margin}, self.files)

    def plot(self) -> Any:
        """Draw the proved margins of the inputs that are right, and return the figure."""
        from kerascov._src.core.plots import margins

        return margins(self.margin[self.correct & np.isfinite(self.margin)])


def certify(
    model: Any,
    x: Any,
    y: Any = None,
    threat: ThreatModel | None = None,
    method: str = "auto",
    *,
    time_limit: float | None = None,
    memory_limit: float = MEMORY_LIMIT,
    ray: str | None = None,
    verbose: bool = False,
) -> Certificate:
    """Prove, for as many inputs as bounds can, that no change within the threat breaks them.

    A proof is about `predict` on the data as given. It allows for all rounding, the model's and its own.

    Args:
        model: A Sequential or Functional classifier, a `kc.Classifier`, or a `kc.tasks.Regression`.
        threat: A `kc.Threat`.
        method: "ibp" is interval bounds, at the cost of two forward passes. "crown" adds linear bounds, which are far
            tighter and cost a backward pass for each undecided neuron. "auto" runs both and then optimises CROWN's
            slopes, each only on the inputs that are neither proved nor broken by a few gradient steps.
        memory_limit: The bytes that bounds may take at a time.

    Returns:
        A `Certificate`. Inputs that a time limit cuts short are unknown.

    Example:
        ```python
        proof = kc.certify(model, x, y, kc.Threat(0.01), method="ibp")
        print(proof.certified_accuracy, proof.unknown)
        ```
    """
    threat = check_provable(model, threat)
    method, memory_limit = one_of("method", method, METHODS), real_number("memory_limit", memory_limit, 0)
    run, parts = RunContext(time_limit, 0, verbose, connected(ray)), []
    problem = Problem(model, x, y, threat)
    prover = Prover(problem, method, memory_limit)
    with run.progress("Certifying", problem.source.length) as advance:
        for batch in (attack_batch(problem, chunk, run) for chunk in problem.chunks()):
            parts.append((prover.prove(batch, advance), ~batch.wrong, problem.objective.groups(batch.y)))
    proofs, correct, classes = data.concatenate(parts)
    certified, present = proofs.stage >= 0, np.unique(classes).tolist() if problem.classes else []
    return Certificate(
        clean_accuracy=float(correct.mean()),
        certified_accuracy=float(certified.mean()),
        inputs=len(correct),
        unknown=int((correct & ~certified).sum()),
        threat=threat,
        method=method,
        per_class={c: float(certified[classes == c].mean()) for c in present},
        proved_by={name: int((proofs.stage == i).sum()) for i, name in enumerate(STAGES)},
        certified=certified,
        correct=correct,
        margin=proofs.margin,
        warnings=[*problem.warnings, *_doubts(proofs, correct, run)],
        labels="given" if batch.labelled else "predicted",
        stop_reason=run.stop_reason,
        cost=run.cost,
        files=problem.source.files,
    )


def _doubts(proofs: Proofs, correct: np.ndarray, run: RunContext) -> list[str]:
    if unfinished := int((correct & ~proofs.finished).sum()):
        return [
            f"The bounds stopped early ({run.stop_reason}), so {unfinished:,} inputs are unknown for lack of time. "
            "Allow more, or certify fewer inputs."
        ]
    if correct.any() and not (proofs.stage >= 0).any():
        training = Remedy(
            "train with kc.AdversarialTraining(model, threat, method='certified')", "run kerascov harden --certified"
        )
        return [
            "Nothing was proved, which is usual for a model that was not trained for it, and does not show that any "
            f"input breaks. Try a smaller eps, or {training}."
        ]
    return []
