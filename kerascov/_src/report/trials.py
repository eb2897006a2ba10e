"""A model's figures under one threat, on a sample that is weighted back to the data, and an audit's further threats."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.statistics import FEWEST, weighted_share
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import QUICK, ThreatModel, is_averaged
from kerascov._src.report import gallery, terms, weak_classes
from kerascov._src.report.gallery import Case, Names
from kerascov._src.report.planner import FORWARD, Planner
from kerascov._src.report.weak_classes import ClassRow
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.attacks.cascade import CascadeState, most_passes
from kerascov._src.search.evaluation.answers import CLEAN, Answers, Metrics, has_rows, is_shown, weights_of
from kerascov._src.search.evaluation.evaluate import Evaluation, Evaluator, summary
from kerascov._src.search.evaluation.sweep import Sweep, Tally, kind_of, tallied

#: The fewest inputs that are worth a figure, and the most that are taken unasked.
_LEAST, _MOST = FEWEST, 500
_SHOWN = 4
_USED = 0.85  # of the time that is left; the page needs some too
_GROUPS, _IN_A_GROUP = 100, 3


@dataclass(frozen=True)
class Requirement:
    under: str
    metric: str
    part: str | None
    limit: float


@dataclass(frozen=True)
class Metric:
    """With its 95% interval. Under a threat, `clean` is that of the same inputs."""

    under: str
    metric: str
    part: str | None
    inputs: int
    better: int
    value: Any  # None, as the ends are, if the inputs do not define it
    low: Any
    high: Any
    clean: Any = None
    of_keras: bool = False

    @property
    def figures(self) -> tuple[Any, Any, Any]:
        return self.value, self.low, self.high


@dataclass(frozen=True)
class Worst:
    variation: str
    accuracy: float


@dataclass(frozen=True)
class Trial:
    """The figures under one threat, or on clean inputs. Only a sweep has a mean, a worst variation and a grid."""

    name: str
    text: str
    identity: str
    inputs: int
    clean_accuracy: float
    robust_accuracy: Any  # None if no input was decided
    interval: Any
    gallery: list[Case] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    held: Any = None  # for each input, a digit for whether it held, or the share of variations under which it did
    mean_accuracy: Any = None
    worst: Worst | None = None
    grid: dict[str, Any] | None = None
    words: str = ""
    kept: Any = None  # the share of its right answers, and the ends of that interval
    undecided: int = 0
    open: str = ""  # a digit for each input, if any is undecided
    classes: list[ClassRow] = field(default_factory=list)
    statistics: Any = None  # for the paired tests of a later audit

    @property
    def counts(self) -> list[weak_classes.Count]:
        return [weak_classes.count_of(row, self.name != CLEAN) for row in self.classes]


def digits(flags: np.ndarray) -> str:
    return "".join(map(str, flags.astype(int)))


def doubts_of(checks: Any) -> list[str]:
    """The warnings which say that the attacks may have missed failures that no undecided input stands for."""
    return [
        one.message for one in checks if one.status == "warn" and one.name not in ("deterministic", "gradients_exist")
    ]


@dataclass(eq=False)
class Sample:
    """The inputs of an audit. Each part takes the first ones.

    Attributes:
        total: The inputs that it was drawn from.
        totals: Those of each class, if it was drawn by class.
        given: The labels as the user gave them, for Keras metrics.
        estimates: The metrics of each trial so far.
    """

    rows: data.Batch
    total: int
    totals: Any
    given: Any
    names: Names
    metrics: Metrics
    estimates: list[Metric] = field(default_factory=list)

    def weights(self, count: int) -> np.ndarray:
        weights = weights_of(self.rows.y[:count], self.totals) if len(self.totals) else np.ones(count)
        return weights * (self.total / weights.sum())  # for a metric that counts

    def trial(self, name: str, threat: Any, labels: Any, clean: Answers, found: Answers) -> Trial:
        """`labels` is None for a task without classes. For clean inputs, `found` is `clean`."""
        count, right = len(found.held), clean.held.astype(bool)
        weights, undecided = self.weights(count), np.zeros(count, bool) if found is clean else found.undecided
        value, *interval = weighted_share(found.held, undecided, weights)
        is_new = all(one.under != name for one in self.estimates) and (labels is None or self.rows.y is not None)
        estimates = self._estimates(name, clean, found, weights) if is_new else []
        self.estimates += estimates
        shown = (one for one in estimates if one.part is None and is_shown(one.metric, self.metrics.chosen))
        return Trial(
            name=name,
            text=repr(threat),
            identity=threat and threat.identity(),
            inputs=count,
            clean_accuracy=float(np.average(clean.held, weights=weights)),
            robust_accuracy=None if undecided.any() and undecided[right].all() else value,
            interval=interval,
            metrics={one.metric: (one.clean, one.value) for one in shown},
            held=digits(found.held > 0.5),
            words=str(threat),
            kept=weighted_share(found.held[right], undecided[right], weights[right]),
            undecided=int(undecided.sum()),
            open=digits(undecided) if undecided.any() else "",
            classes=[] if labels is None else self.classes(labels, right, found._replace(undecided=undecided)),
            statistics=_stored(found.rows, labels is None) if estimates else None,
        )

    def classes(self, labels: np.ndarray, right: np.ndarray, found: Answers) -> list[ClassRow]:
        return weak_classes.class_rows(
            self.names.classes, labels, right, found._replace(held=found.held > 0.5), self.totals
        )

    def _estimates(self, name: str, clean: Answers, found: Answers, weights: np.ndarray) -> list[Metric]:
        given, theirs = data.take(self.given, slice(len(weights))), [one.name for one in self.metrics.keras]
        listed = self.metrics.estimates(found, given, weights)
        same = listed if found is clean or not has_rows(found) else self.metrics.estimates(clean, given, weights)
        before = {one[:2]: one.value for one in same}
        return [
            Metric(
                name,
                one.metric,
                terms.part_name(one.part, self.names.classes),
                *one[2:],
                clean=before.get(one[:2]),
                of_keras=one.metric in theirs,
            )
            for one in listed
        ]


def _stored(rows: Any, of_a_task: bool) -> Any:
    """A task's rows tell of its labels, which a file withholds, so they are summed in groups."""
    if of_a_task:
        if (groups := min(len(rows) // _IN_A_GROUP, _GROUPS)) < FEWEST:
            return None
        rows = np.array([rows[start::groups].sum(axis=0) for start in range(groups)])
    return np.char.mod("%.7g", rows).astype(float)


def attacked(sample: Sample, name: str, evaluator: Evaluator, state: CascadeState) -> tuple[Trial, Evaluation]:
    batch, outcome = state.batch, state.outcome()
    verdict = summary(evaluator, outcome, state.examples(slice(None)), batch.labelled)
    clean = sample.metrics.clean(verdict.x0, outcome.right, outcome.before)
    found = sample.metrics.attacked(state, outcome)._replace(held=outcome.held)
    trial = sample.trial(name, evaluator.threat, batch.y if batch.problem.classes else None, clean, found)
    if not batch.problem.classes:  # a task also has figures without an interval
        trial = dataclasses.replace(trial, metrics=verdict.metrics | trial.metrics)
    return trial, verdict


@dataclass(eq=False)
class OtherThreats:
    problems: dict[str, Problem]
    checked: dict[str, data.Batch]  # the sample's rows, as each problem has checked them
    sample: Sample
    run: RunContext
    schedule: Planner
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def measure(self, threats: dict[str, ThreatModel]) -> list[Trial]:
        # A sweep drops no input early, so it gets twice the time.
        weights, found = {name: 2 if is_averaged(threat) else 1 for name, threat in threats.items()}, []
        for name, threat in threats.items():
            left = math.inf if self.run.left is None else _USED * self.run.left
            end = self.run.seconds + left * weights[name] / sum(weights.values())
            del weights[name]
            evaluator = Evaluator(self.problems[name], self.run)
            blocks = self._blocks(evaluator, self.checked[name], self.schedule.fixed(name), end)
            entry = (self._swept if is_averaged(threat) else self._attacked)(name, evaluator, blocks)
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

    def _swept(self, name: str, evaluator: Evaluator, blocks: Iterator[CascadeState]) -> Trial | None:
        threat: Any = evaluator.threat
        tally, states = Tally.empty(threat), []
        for state in blocks:
            tally += tallied(state.batch)
            states.append(state)
        if tally.example is None:
            return None
        batch = CascadeState.joined(states).batch.take(slice(tally.inputs))
        table = Sweep.of(tally, batch, None, warnings=[], stop_reason=None, cost=Cost())
        # One input is shown under the worst variation of each of the worst kinds.
        order = np.argsort(table.accuracy, kind="stable")
        firsts = np.unique([kind_of(table.variations[at]) for at in order], return_index=True)[1]
        worst = [table.variations[at] for at in order[np.sort(firsts)[:_SHOWN]]]
        clean = np.repeat(tally.example.x0[None], len(worst), axis=0)
        changed = tally.example.under(threat, [list(threat.variations).index(one) for one in worst])
        pictures = gallery.pictured(batch.problem, threat.space, clean, changed)
        trial, held = self._at_worst(name, evaluator, batch, tally), np.concatenate(tally.held)
        return dataclasses.replace(
            trial,
            gallery=[{"variation": str(one), **picture} for one, picture in zip(worst, pictures, strict=True)],
            metrics=table.metrics,
            held=held,
            mean_accuracy=np.average(held, weights=self.sample.weights(len(held))),
            worst=Worst(str(worst[0]), table.accuracy[order[0]]),
            grid=dict(zip(("rows", "columns", "accuracy"), table.grid(), strict=True)),
        )

    def _at_worst(self, name: str, evaluator: Evaluator, batch: AttackBatch, tally: Tally) -> Trial:
        metrics, problem = self.sample.metrics, batch.problem
        if metrics.keras or problem.objective.metric:  # a sweep keeps neither the worst inputs nor each part's
            evaluator.attack(state := CascadeState(batch), "quick")
            return attacked(self.sample, name, evaluator, state)[0]
        before, robust = problem.objective.measured(batch.outputs, batch.y), np.concatenate(tally.held) == 1
        rows = metrics.scorer.rows(before, np.concatenate(tally.worst))
        found = Answers(robust & ~batch.wrong, np.zeros(len(batch), bool), rows)
        clean = metrics.clean(None, ~batch.wrong, before)
        return self.sample.trial(name, evaluator.threat, batch.y if problem.classes else None, clean, found)

    def _attacked(self, name: str, evaluator: Evaluator, blocks: Iterator[CascadeState]) -> Trial | None:
        states = []
        for state in blocks:
            evaluator.attack(state, "quick")
            if state.undecided.any() and self.run.stop_reason:  # its broken inputs alone would bias the figure
                break
            states.append(state)
        if not states:
            return None
        trial, verdict = attacked(self.sample, name, evaluator, state := CascadeState.joined(states))
        self.warnings += verdict.warnings
        self.doubts += doubts_of(verdict.checks)
        broken = gallery.confirmed(state, 8 * _SHOWN)
        return dataclasses.replace(
            trial, gallery=gallery.gallery(state, evaluator.threat, self.sample.names, *broken, _SHOWN)
        )
