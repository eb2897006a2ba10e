"""The threats of an audit beside its first. Each gets as many inputs as its share of the time allows."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.statistics import clopper_pearson
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import QUICK, ThreatModel, is_averaged
from kerascov._src.report import gallery
from kerascov._src.report.gallery import Case, Names
from kerascov._src.report.schedule import FORWARD, Planner
from kerascov._src.search.attacks.batch import AttackBatch
from kerascov._src.search.evaluation.cascade import CascadeState, most_passes
from kerascov._src.search.evaluation.evaluate import Evaluation, summary
from kerascov._src.search.evaluation.evaluator import Evaluator
from kerascov._src.search.evaluation.sweep import Sweep, Tally, kind_of, tallied

#: The fewest inputs that are worth a figure, and the most that are taken unasked.
_LEAST, _MOST = 10, 500
_SHOWN = 4
_USED = 0.85  # of the time that is left; the page needs some too


@dataclass(frozen=True)
class Worst:
    variation: str
    accuracy: float


@dataclass(frozen=True)
class FurtherThreat:
    """Only a sweep, which tries every variation, has a mean, a worst variation and a grid."""

    name: str
    text: str
    identity: str
    inputs: int
    clean_accuracy: float
    robust_accuracy: Any  # None if no input was decided
    interval: Any
    gallery: list[Case]
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    held: Any = None  # for each input, a digit for whether it held, or the share of variations under which it did
    mean_accuracy: Any = None
    worst: Worst | None = None
    grid: dict[str, Any] | None = None


def task_metrics(verdict: Evaluation) -> dict[str, Any]:
    """A classifier's classes have a section of their own."""
    return {} if verdict.per_class else verdict.metrics


def digits(flags: np.ndarray) -> str:
    return "".join(map(str, flags.astype(int)))


@dataclass(eq=False)
class OtherThreats:
    problems: dict[str, Problem]
    samples: dict[str, data.Batch]  # the same rows, as each problem has checked them
    names: Names
    run: RunContext
    schedule: Planner
    warnings: list[str] = dataclasses.field(default_factory=list)

    def measure(self, threats: dict[str, ThreatModel]) -> list[FurtherThreat]:
        # A sweep drops no input early, so it gets twice the time.
        weights, found = {name: 2 if is_averaged(threat) else 1 for name, threat in threats.items()}, []
        for name, threat in threats.items():
            left = math.inf if self.run.left is None else _USED * self.run.left
            end = self.run.seconds + left * weights[name] / sum(weights.values())
            del weights[name]
            evaluator = Evaluator(self.problems[name], self.run)
            blocks = self._blocks(evaluator, self.samples[name], self.schedule.fixed(name), end)
            measure: Any = self._swept if is_averaged(threat) else self._attacked
            entry = measure(name, evaluator, blocks)
            self.schedule.chosen[name] = entry.inputs if entry else 0
            if entry:
                found.append(entry)
            elif self.schedule.fixed(name) != 0:
                self.warnings.append(f"There was too little time for the threat {name!r}. Allow more time to see it.")
        return found

    def _blocks(
        self, evaluator: Evaluator, sample: data.Batch, fixed: int | None, end: float
    ) -> Iterator[CascadeState]:
        """Growing parts of the sample, each sized by the speed of the one before, until the time `end`."""
        run, done = self.run, 0
        most = min(_MOST if fixed is None else fixed, sample.size)
        count = min(_LEAST, most) if fixed is None and math.isfinite(end) else most
        while count and not run.stopped():
            state, started = evaluator.predict(sample.take(slice(done, done + count)), done), run.seconds
            at_worst = self._seconds_at_worst(evaluator.threat, state.batch)
            if not done:
                if fixed is None and run.left is not None and count * at_worst > 2 * run.left:
                    return
                run.say(f"Trying {evaluator.threat!r}")
            yield state
            each = (run.seconds - started) / count
            each = each if done else min(each, at_worst)  # the first block's time is mostly that of compiling
            done += count
            fitting = min(max(end - run.seconds, 0) / max(each, 1e-9), 4 * done)
            count = min(most - done, int(fitting) // _LEAST * _LEAST)

    def _seconds_at_worst(self, threat: ThreatModel, batch: AttackBatch) -> float:
        gradients, queries = most_passes(threat, QUICK, batch)
        return self.schedule.seconds(gradients + FORWARD * queries)

    def _swept(self, name: str, evaluator: Evaluator, blocks: Iterator[CascadeState]) -> FurtherThreat | None:
        threat: Any = evaluator.threat
        tally = Tally.empty(threat)
        for state in blocks:
            tally += tallied(state.batch)
        if tally.example is None:
            return None
        table = Sweep.of(tally, threat, state.batch, None, [], None, Cost())
        # One input is shown under the worst variation of each of the worst kinds.
        order = np.argsort(table.accuracy, kind="stable")
        firsts = np.unique([kind_of(table.variations[at]) for at in order], return_index=True)[1]
        worst = [table.variations[at] for at in order[np.sort(firsts)[:_SHOWN]]]
        clean = np.repeat(tally.example.x0[None], len(worst), axis=0)
        positions = np.array([list(threat.variations).index(one) for one in worst], "int32")
        changed = ops.convert_to_numpy(threat.apply(ops.convert_to_tensor(clean), positions))
        pictures = gallery.pictured(state.batch.problem, threat.space, clean, changed)
        shown = [{"variation": str(one), **picture} for one, picture in zip(worst, pictures, strict=True)]
        interval = clopper_pearson(round(table.robust_accuracy * table.inputs), table.inputs)
        return dataclasses.replace(
            _entry(name, threat, table, interval, shown, table.metrics, np.concatenate(tally.held)),
            mean_accuracy=table.mean_accuracy,
            worst=Worst(str(worst[0]), table.accuracy[order[0]]),
            grid=dict(zip(("rows", "columns", "accuracy"), table.grid(), strict=True)),
        )

    def _attacked(self, name: str, evaluator: Evaluator, blocks: Iterator[CascadeState]) -> FurtherThreat | None:
        states = []
        for state in blocks:
            evaluator.attack(state, "quick")
            if state.undecided.any() and self.run.stop_reason:  # its broken inputs alone would bias the figure
                break
            states.append(state)
        if not states:
            return None
        state = CascadeState.joined(states)
        verdict = summary(evaluator, state.outcome(), state.examples(slice(None)), state.batch.labelled)
        self.warnings += verdict.warnings
        shown = gallery.gallery(state, evaluator.threat, self.names, *gallery.confirmed(state, 8 * _SHOWN), _SHOWN)
        return _entry(
            name, evaluator.threat, verdict, verdict.interval, shown, task_metrics(verdict), digits(verdict.robust)
        )


def _entry(name: str, threat: ThreatModel, found: Any, *rest: Any) -> FurtherThreat:
    figures = found.inputs, found.clean_accuracy, found.robust_accuracy
    return FurtherThreat(name, repr(threat), threat.identity(), *figures, *rest)
