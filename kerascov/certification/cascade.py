"""The methods of proof in turn, from cheap to dear, each on the inputs that are still open."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kerascov.certification.program import Program, disagreement
from kerascov.certification.verifier import OutOfTime, Rows, Verifier
from kerascov.models import data
from kerascov.models.objective import Conditions
from kerascov.runtime.context import Advance, RunContext, ignore
from kerascov.threats import limits
from kerascov.threats.base import ThreatModel

METHODS = ("auto", "ibp", "crown")
STAGES = ("ibp", "crown", "slopes")
MEMORY_LIMIT = 2e9
#: A bound proves something only if it clears this share of the numbers that it was worked out from.
CLEARANCE = 1e-5
_INTERVAL_INPUTS = 1024


class Proofs(NamedTuple):
    """A row for each input."""

    margin: np.ndarray
    stage: np.ndarray  # the position in `STAGES` of the method that proved it, or -1
    finished: np.ndarray


class Prover:
    def __init__(
        self, program: Program, threat: ThreatModel, method: str, run: RunContext, memory_limit: float = MEMORY_LIMIT
    ) -> None:
        self.program, self._method, self._run = program, method, run
        self._verifier = Verifier(program, limits.region_of(program.bound, threat), memory_limit, run)  # type: ignore[arg-type]

    def prove(self, rows: Rows, y: np.ndarray, outputs: np.ndarray, advance: Advance = ignore) -> Proofs:
        """`outputs` are the model's own on the clean inputs. Every bound is held against them."""
        objective = self.program.bound.objective
        conditions = tree.map_structure(ops.convert_to_numpy, objective.conditions(y))
        clean = objective.clean_margins(outputs, conditions)
        state = _State(clean, np.abs(outputs).reshape(len(y), -1).max(axis=1), conditions)
        with self._run.interruptible(), contextlib.suppress(OutOfTime):
            for part in _parts(np.arange(len(y)), _INTERVAL_INPUTS):
                margins = self._verifier.intervals(data.take(rows, part), y[part], clean.shape[1])
                state.note("ibp", part, slice(None), margins)
                state.finished[part] = self._method == "ibp"
            hopeful = ~objective.failed(outputs, y) & (self._method != "ibp")
            if self._method == "auto":
                hopeful &= state.stage < 0
                hopeful[hopeful] = ~self._verifier.gives_way(data.take(rows, hopeful), y[hopeful])
            state.finished[~hopeful] = True
            advance(int((~hopeful).sum()))
            # The nearest to a proof come first, in case time runs out.
            order = np.flatnonzero(hopeful)[np.argsort(-clean[hopeful].min(axis=1), kind="stable")]
            for part in _parts(order, self._verifier.inputs_at_once()):
                self._tighten(state, part, self._verifier.inner_bounds(data.take(rows, part)))
                state.finished[part] = True
                advance(len(part))
        return Proofs(state.margins.min(axis=1), state.stage, state.finished | (state.stage >= 0))

    def _tighten(self, state: "_State", part: np.ndarray, rows: Rows) -> None:
        def attempt(stage: str, method: Any, wanted: np.ndarray) -> None:
            owners, which = np.nonzero(wanted)
            state.note(
                stage, part[owners], which, method(rows, owners, data.take(state.conditions, (part[owners], which)))
            )

        attempt("crown", self._verifier.crown, state.is_open(part) | (self._method == "crown"))
        if self._method == "auto":
            # An input's other conditions are worth the effort only once its worst has been proved.
            worst = np.arange(len(state.margins.T)) == state.margins[part].argmin(axis=1)[:, None]
            attempt("slopes", self._verifier.optimised, state.is_open(part) & worst)
            is_open = state.is_open(part)
            attempt("slopes", self._verifier.optimised, is_open & ~(is_open & worst).any(axis=1, keepdims=True))


class _State:
    def __init__(self, clean: np.ndarray, scale: np.ndarray, conditions: Conditions) -> None:
        self._clean, self._scale, self.conditions = clean, np.maximum(scale, 1)[:, None], conditions
        self.margins = np.full(clean.shape, -np.inf, np.float32)
        self.stage, self.finished = np.full(len(clean), -1), np.zeros(len(clean), bool)

    def is_open(self, rows: Any) -> np.ndarray:
        return ~(self.margins[rows] > CLEARANCE * (self._scale[rows] + np.abs(self._clean[rows])))

    def note(self, stage: str, rows: np.ndarray, which: Any, margins: np.ndarray) -> None:
        self.margins[rows, which] = np.fmax(self.margins[rows, which], np.where(np.isfinite(margins), margins, -np.inf))
        rows = np.unique(rows)
        if (self.margins[rows] > self._clean[rows] + 100 * CLEARANCE * self._scale[rows]).any():
            raise disagreement()
        proved = ~self.is_open(rows).any(axis=1) & (self._clean[rows] > 0).all(axis=1)
        self.stage[rows[proved & (self.stage[rows] < 0)]] = STAGES.index(stage)


def _parts(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
