"""How a model does on held-out data, clean and under each threat, and the rows that compare two states of it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError
from kerascov._src.core.statistics import FEWEST, in_turns
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.tasks.regression import Regression
from kerascov._src.problem.threats.base import ThreatModel, is_averaged
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.wrappers import Classifier
from kerascov._src.report import changes
from kerascov._src.report.changes import Change
from kerascov._src.search.attacks.base import attack_batch
from kerascov._src.search.attacks.cascade import Attacks
from kerascov._src.search.evaluation.answers import CLEAN, Answers, Metrics, weights_of
from kerascov._src.search.evaluation.evaluate import Evaluation, Evaluator, cascaded, summary
from kerascov._src.search.evaluation.sweep import Tally, tallied

PROVED = "interval bounds"
_MOST_HALVINGS = 6
_FEWEST_ATTACKED, _PASSES_OF_AN_ATTACK = 100, 100


def sampled_rows(groups: np.ndarray, most: int, seed: int) -> np.ndarray:
    """At most so many random rows, in order, with as many of each group as can be."""
    order = np.random.default_rng(seed).permutation(len(groups))
    return np.sort(order[in_turns(groups[order])][:most])


class HeldOut(NamedTuple):
    rows: Batch  # checked, and so with the labels of the judged head alone
    given: Any  # the labels of all heads


@dataclass(frozen=True, eq=False)
class Standing:
    """One state of the model. `answers` has those under each threat, and under its milder forms, by name."""

    clean: dict[str, Answers]  # by head; the judged one is ""
    answers: dict[str, Answers]
    predicted: np.ndarray
    first: Evaluation  # under the first threat
    warnings: list[str]


class Judge:
    """Scores the problem's model, with the weights that it has now. It attacks about `most` inputs in all.

    Attributes:
        halvings: For each `kc.Threat`, how often its budget is halved before half of each class's right answers
            survive, on the model that was judged first. Every judging measures all of those budgets.
        curves: For each threat, the names of the answers that measure it, from the harshest to the mildest.
        rows: For each of those names, the inputs that were tried.
    """

    def __init__(
        self,
        problem: Problem,
        threats: Mapping[str, ThreatModel],
        held_out: HeldOut,
        most: int,
        attacks: Attacks,
        names: Sequence[str],
        run: RunContext,
        certify: bool = False,
    ) -> None:
        self.problem, self.every, self.names, self._attacks, self._run = problem, held_out.rows, names, attacks, run
        self._method, self.groups = "ibp" if certify else None, problem.objective.groups(self.every.y)
        self._heads = {"": (problem, self.every.y), **dict(_other_heads(problem, held_out))}
        self.halvings: dict[str, int] = {}
        self.curves: dict[str, list[str]] = {}
        self.rows: dict[str, np.ndarray] = {CLEAN: np.arange(self.every.size)}
        self.samples: dict[str, tuple[Problem, Batch]] = {}
        for name, threat in threats.items():
            count = most
            if len(threats) > 1:
                price = max(1, len(getattr(threat, "variations", ())) / _PASSES_OF_AN_ATTACK)
                count = max(_FEWEST_ATTACKED, round(most / len(threats) / price))
            self.rows[name] = sampled_rows(self.groups, count, run.seed)
            own, sample = problem, self.every.take(self.rows[name]).renumbered()
            if self.samples:  # the first threat is the problem's own
                own = problem.under(threat)
                sample = own.checked(sample)
            self.samples[name] = own, sample

    def __call__(self) -> Standing:
        own, answers = RunContext(None, self._run.seed, partial=False), {}
        found: list[Evaluation] = []
        for name, (problem, sample) in self.samples.items():
            # A list of attacks is built with one threat, and the bounds are for the one that is trained on.
            attacks = "quick" if found and isinstance(self._attacks, list) else self._attacks
            evaluator = Evaluator(problem, own)
            outcome, examples, _ = cascaded(evaluator, sample.split(), attacks, None if found else self._method)
            found.append(summary(evaluator, outcome, examples, labelled=True))
            curve = {name: Metrics(problem).of_outcome(outcome)}
            if evaluator.has_proofs:
                answers[name], curve = curve[name], {PROVED: Answers(outcome.proved)}
            elif is_averaged(evaluator.threat):
                tallies = (tallied(attack_batch(problem, part, own)) for part in sample.split())
                tally = sum(tallies, Tally.empty(evaluator.threat))
                rows = np.concatenate(tally.mean, dtype=float) if problem.objective.metric else None
                average = Answers(np.concatenate(tally.held), rows=rows)
                answers[name], curve = curve[name], {changes.on_average(name): average}
            elif isinstance(evaluator.threat, Threat):
                curve |= self._smaller_budgets(name, outcome.correct, curve[name], own)
            answers |= curve
            self.curves[name] = list(curve)
            self.rows |= dict.fromkeys(curve, self.rows[name])
        clean, predicted = {}, {}
        for head, (problem, labels) in self._heads.items():
            outputs, objective = problem.usual_outputs(self.every.x), problem.objective
            right, statistics = ~objective.failed(outputs, labels), objective.measured(outputs, labels)
            clean[head], predicted[head] = Metrics(problem).clean(None, right, statistics), objective.predicted(outputs)
        self._run.spend(own.cost + Cost(len(clean) * self.every.size))
        warnings = list(dict.fromkeys(message for one in found for message in one.warnings))
        return Standing(clean, answers, predicted[""], found[0], warnings)

    def _smaller_budgets(self, name: str, right: np.ndarray, larger: Answers, run: RunContext) -> dict[str, Answers]:
        (problem, sample), known, found = self.samples[name], self.halvings.get(name), {}
        for halvings in range(1, (_MOST_HALVINGS if known is None else known) + 1):
            if known is None and _half_survive(self.groups[self.rows[name]][right], larger.at_best[right]):
                break
            threat = scaled(problem.threat, 0.5**halvings)
            held, undecided = larger.held.copy(), larger.undecided.copy()
            if len(rows := np.flatnonzero(right & ~larger.at_best)):  # a survivor survives a smaller budget too
                parts = sample.take(rows).split()
                outcome = cascaded(Evaluator(problem, run, threat), parts, "quick", checks=False, metrics=False)[0]
                held[rows], undecided[rows] = outcome.robust, outcome.undecided
            found[f"{name} at {budget_in_words(threat)}"] = larger = Answers(held, undecided)
        self.halvings[name] = len(found)
        return found

    def weights(self, under: str, balanced: bool = False) -> np.ndarray:
        """Of the inputs tried under it: those that give the data's shares of the classes, or equal ones."""
        totals = np.bincount(self.groups)
        return weights_of(self.groups[self.rows[under]], np.minimum(totals, 1) if balanced else totals)

    def changes(self, old: Standing, new: Standing) -> list[Change]:
        """What `compare` would test: every head, class and metric. The smaller budgets count as a whole."""
        rows = []
        for head, (problem, labels) in self._heads.items():
            own = self._changes(problem, CLEAN, old.clean[head], new.clean[head], labels, () if head else self.names)
            rows += [dataclasses.replace(row, head=head) for row in own]
        for under, now in new.answers.items():
            labels = self.groups[self.rows[under]]
            own = self._changes(self.problem, under, old.answers[under], now, labels, self.names)
            is_milder = any(under in curve[1:] for curve in self.curves.values())
            rows += [row for row in own if row.kind == "overall" or not is_milder]
        return rows

    def _changes(
        self, problem: Problem, under: str, was: Answers, now: Answers, labels: np.ndarray, names: Sequence[str]
    ) -> Iterator[Change]:
        metrics, names = Metrics(problem), names or [str(one) for one in range(problem.classes)]
        weights = self.weights(under)
        yield from changes.paired(under, was, now, labels if problem.classes else None, names, weights)
        for found in metrics.differences(was, now, None, weights):
            if not math.isnan(found.new - found.old):
                yield changes.of_metric(under, found, names, metrics.scorer.limit)


def _half_survive(groups: np.ndarray, standing: np.ndarray) -> bool:
    """Of all inputs, and of each class that has enough to tell."""
    inputs, held = np.bincount(groups), np.bincount(groups, standing)
    return bool(2 * held.sum() >= inputs.sum() and (2 * held >= inputs)[inputs >= FEWEST].all())


def _other_heads(problem: Problem, held_out: HeldOut) -> Iterator[tuple[str, tuple[Problem, np.ndarray]]]:
    """Those that have labels: each as a classifier if its labels are classes, and else as a regression."""
    heads, given, rows = problem.inspection.heads, held_out.given, held_out.rows
    if isinstance(given, list | tuple) and len(given) == len(heads):
        given = dict(zip(heads, given, strict=True))
    for name in heads if isinstance(given, Mapping) else ():
        if name in given and name != heads[problem.inspection.head]:
            try:
                own = Problem(Classifier(problem.model, output=name), rows.x)
                labels = own.objective.labels(given[name])
            except InputError:
                own = Problem(Regression(problem.model, float(np.std(given[name])) or 1.0, output=name), rows.x)
                labels = own.objective.labels(given[name])
            yield name, (own, labels)


def scaled(threat: Any, share: float) -> Any:
    """With a share of its budget, if it is a `kc.Threat`."""
    return threat.with_eps(threat.eps * share) if isinstance(threat, Threat) and share != 1 else threat


def budget_in_words(threat: Threat) -> str:
    """In grey levels, where that is how it would be written."""
    width, size = np.subtract(*threat.bounds[::-1]), threat.budget
    if threat.norm == "linf" and np.all(width == 255):
        return f"{size:.3g}/255"
    is_grey = threat.norm == "linf" and np.all(width == 1) and round(size, 8) != size
    return f"{255 * size:.3g}/255" if is_grey else f"{size:.3g}"
