"""Which methods of proof to try on which inputs, and the checks that hold them against the model."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kerascov._src.backend import running
from kerascov._src.core.context import Advance, ignore
from kerascov._src.core.errors import InputError, Remedy
from kerascov._src.core.rows import rounding
from kerascov._src.problem import data
from kerascov._src.problem.objective import Objective
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.table import Table
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.certification.piecewise import Network, obstacle
from kerascov._src.search.certification.reading import MOST_VARIATIONS, check_trace, read
from kerascov._src.search.certification.verifier import OutOfTime, Rows, Verifier

METHODS = ("auto", "ibp", "crown", "complete")
STAGES = ("ibp", "crown", "slopes", "branching")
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
        self.program, self.method, self.settings = read(problem, bits), method, (method, memory_limit, bits)
        check_trace(problem.model, problem.source.first.x)
        ball: Any = problem.region()
        if problem.inputs.integer_type:  # a fraction within the bounds is cut off, and may then lie outside them
            given = ball.threat.region(problem.shape)
            low, high = np.minimum(ball.low, np.trunc(given.low)), np.maximum(ball.high, np.trunc(given.high))
            ball = ball.with_arrays(ball.arrays | {"low": low, "high": high})
        self.verifier, self.memory_limit = Verifier(self.program, ball, memory_limit), memory_limit
        self.threat: Any = problem.threat
        self.table = problem.threat if isinstance(problem.threat, Table) else None
        self.obstacle = obstacle(self.program, ball.norm)

    def prove(self, batch: AttackBatch, advance: Advance = ignore) -> Proofs:
        """Every bound is held against the model's own outputs on the clean inputs."""
        if batch.run.cluster is not None:
            parts = []
            for _, proofs in batch.in_shards(_prove_shard, _SHARD, *self.settings):
                parts.append(proofs)
                advance(len(proofs.stage))
            return data.concatenate(parts)
        if self.table is None or not self.table.categories:
            return self._bounded(batch, advance)
        parts = []
        for part in parts_of(np.arange(len(batch)), max(1, MOST_VARIATIONS // self.table.choices_per_record)):
            if batch.run.stopped():
                parts.append(
                    Proofs(np.full(len(part), -np.inf, np.float32), np.full(len(part), -1), np.zeros(len(part), bool))
                )
                continue
            found = self._bounded(self.varied(batch.take(part)), ignore)
            margin, stage, finished = (one.reshape(len(part), -1) for one in found)
            stage = np.where((stage >= 0).all(axis=1), stage.max(axis=1), -1)
            parts.append(Proofs(margin.min(axis=1), stage, np.min(finished, axis=1)))
            advance(len(part))
        return data.concatenate(parts)

    def varied(self, batch: AttackBatch) -> AttackBatch:
        """Each record with every choice of categories that the threat allows. Its numbers are left to the bounds."""
        if self.table is None or not self.table.categories:
            return batch
        varied = batch.take(np.repeat(np.arange(len(batch)), self.table.choices_per_record))
        x0 = varied.confined(self.table, self.table.varied(batch.x0))
        other_inputs = batch.problem.split(batch.problem.join(x0, varied.other_inputs))[1]
        return dataclasses.replace(varied, x0=x0, other_inputs=other_inputs, outputs=varied.outputs_at(x0))

    def _bounded(self, batch: AttackBatch, advance: Advance) -> Proofs:
        rows, y, outputs = rows_of(batch), batch.y, batch.outputs
        self.verifier.run, is_frugal = batch.run, self.method in ("auto", "complete")
        objective = self.program.problem.objective
        state = Margins(objective, y, outputs)
        with batch.run.interruptible(), contextlib.suppress(OutOfTime):
            for part in parts_of(np.arange(len(y)), _INTERVAL_INPUTS):
                some = data.take(rows, part)
                state.note(part, slice(None), self.verifier.intervals(some, y[part], state.clean.shape[1]))
                self.confirm("ibp", state, part, some)
                state.finished[part] = self.method == "ibp"
            hopeful = ~objective.failed(outputs, y) & (self.method != "ibp")
            if is_frugal:
                hopeful &= state.stage < 0
            if is_frugal and hopeful.any() and self.table is None:
                hopeful[hopeful] = ~self.verifier.gives_way(data.take(rows, hopeful), y[hopeful])
            state.finished[~hopeful] = True
            advance(int((~hopeful).sum()))
            # The nearest to a proof come first, in case time runs out.
            order = np.flatnonzero(hopeful)[np.argsort(-state.clean[hopeful].min(axis=1), kind="stable")]
            for part in parts_of(order, self.verifier.inputs_at_once()):
                self._tighten(state, part, self.verifier.inner_bounds(data.take(rows, part)))
                state.finished[part] = True
                advance(len(part))
        return Proofs(state.margins.min(axis=1), state.stage, state.finished | (state.stage >= 0))

    def _tighten(self, state: "Margins", part: np.ndarray, rows: Rows) -> None:
        def attempt(stage: str, method: Any, wanted: np.ndarray) -> None:
            owners, which = np.nonzero(wanted)
            state.note(part[owners], which, method(rows, owners, data.take(state.conditions, (part[owners], which))))
            self.confirm(stage, state, part, rows)

        attempt("crown", self.verifier.crown, state.is_open(part) | (self.method == "crown"))
        if self.method == "auto" or (self.method == "complete" and self.obstacle):
            # An input's other conditions are worth the effort only once its worst has been proved.
            worst = np.arange(len(state.margins.T)) == state.margins[part].argmin(axis=1)[:, None]
            attempt("slopes", self.verifier.optimised, state.is_open(part) & worst)
            is_open = state.is_open(part)
            attempt("slopes", self.verifier.optimised, is_open & ~(is_open & worst).any(axis=1, keepdims=True))

    def confirm(self, stage: str, state: "Margins", part: np.ndarray, rows: Rows) -> None:
        """An input counts as proved only once the real model has kept to its bounds at the edge of the threat."""
        new = ~state.is_open(part).any(axis=1) & (state.stage[part] < 0)
        if new.any():
            part = part[new]
            worst = data.take(state.conditions, (part, state.margins[part].argmin(axis=1)))
            for outputs in self.verifier.at_corners(data.take(rows, new), worst):
                state.check(part, outputs)
            state.stage[part] = STAGES.index(stage)

    @functools.cached_property
    def network(self) -> Network:
        return Network(self.program)


def rows_of(batch: AttackBatch) -> Rows:
    rows = {"x0": batch.x0, "other_inputs": batch.problem.inputs.models_own(batch.other_inputs)}
    # Padding that was only inferred is no part of the threat, so a proof lets it change.
    return rows if any(rule.inferred for rule in batch.problem.padding.values()) else rows | batch.freedom


def _prove_shard(batch: AttackBatch, *settings: Any) -> Proofs:
    return Prover(batch.problem, *settings).prove(batch)


class Margins:
    """The best bound so far on each condition of each input."""

    def __init__(self, objective: Objective, y: np.ndarray, outputs: np.ndarray) -> None:
        self._objective, self._outputs = objective, outputs
        self.conditions = tree.map_structure(ops.convert_to_numpy, objective.conditions(y))
        self.clearance = objective.clearance(self.conditions)
        self.clean = objective.margins_at(outputs, self.conditions)
        self.margins = np.full(self.clean.shape, -np.inf, np.float32)
        self.stage, self.finished = np.full(len(y), -1), np.zeros(len(y), bool)

    def is_open(self, rows: np.ndarray) -> np.ndarray:
        return ~(np.minimum(self.margins[rows], self.clean[rows]) > self.clearance[rows])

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


def parts_of(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
