"""The two models of a comparison, as they answer the same inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerascov._src.core.context import Cost, RunContext, completed
from kerascov._src.core.errors import InputError, Remedy, warn
from kerascov._src.problem import data
from kerascov._src.problem.checks import is_black_box, keras_model
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, is_averaged
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.report import gallery
from kerascov._src.report.clean_sections import Model
from kerascov._src.report.gallery import Case, Names
from kerascov._src.search.attacks.cascade import CascadeState, planned
from kerascov._src.search.attacks.pgd import PGD
from kerascov._src.search.evaluation.answers import Answers, Metrics
from kerascov._src.search.evaluation.evaluate import Evaluator
from kerascov._src.search.evaluation.sweep import tallied

_SHOWN = 8
_LENT = 700  # the salt of an attack whose points are for the other model


@dataclass(eq=False)
class Side:
    """One model or head, and what it has answered so far, with a row per input in each of the `parts`."""

    model: Any
    threat: ThreatModel | None
    run: RunContext
    batch_size: int | None
    class_names: Sequence[str] | None
    input_names: Sequence[str] | None
    name: str | None = None
    space: InputSpace | None = None  # for pictures, if there is no threat
    parts: list[dict[str, Any]] = field(default_factory=list)
    problem: Any = None
    evaluator: Any = None
    metrics: Any = None

    def read(self, block: tuple[Any, Any], metrics: Any, searches_only: bool) -> Source:
        if self.problem:
            return self.problem.read(*block)
        gradients = False if searches_only else None
        self.problem = Problem(self.model, *block, self.threat, gradients=gradients, batch_size=self.batch_size)
        self.problem.check_mask()
        self.name, self.metrics = self.name or self.problem.model.name, Metrics(self.problem, metrics)
        if self.threat is not None:
            self.evaluator = Evaluator(self.problem, self.run)
        return self.problem.source

    def names(self, indices: np.ndarray) -> Names:
        total = 0 if self.input_names is None else max(len(self.input_names), int(indices.max(initial=-1)) + 1)
        return Names(
            self.problem.objective.class_names if self.class_names is None else self.class_names,
            self.problem.classes or self.problem.objective.parts,
            self.input_names,
            total,
            indices,
        )

    def answer(self, given: data.Batch, done: int) -> data.Batch:
        """Begin a part with these inputs, and return them as checked."""
        if given.y is None:
            raise InputError("A comparison needs labels, to tell which model is right where the two differ.")
        chunk = self.problem.checked(given._replace(indices=done + given.indices))
        objective, classes = self.problem.objective, self.names(chunk.indices).classes
        outputs = self.problem.usual_outputs(chunk.x, chunk.indices)
        self.run.spend(Cost(chunk.size))
        clean = self.metrics.clean(chunk.x, ~objective.failed(outputs, chunk.y), objective.measured(outputs, chunk.y))
        label, answer = (
            np.array([objective.in_words(one, classes) for one in part], object)
            for part in (chunk.y, objective.predicted(outputs))
        )
        labels = {"class": objective.groups(chunk.y), "given": self.metrics.given(given), "label": label}
        self.parts.append({"clean": clean, "answer": answer, **labels})
        return chunk

    def attack(self, chunk: data.Batch, attacks: Any, searches_only: bool) -> CascadeState:
        state, threat = self.evaluator.predict(chunk), self.evaluator.threat
        self.run.say(f"Attacking {self.name} on {chunk.size:,} inputs")
        if searches_only and not isinstance(attacks, list):
            attacks = [one for one, *_ in planned(attacks, threat, state.batch) if not one.uses_gradients]
        if is_averaged(threat):
            self.parts[-1]["mean"] = Answers(np.concatenate(tallied(state.batch).held))
        self.evaluator.attack(state, attacks)
        self.evaluator.check(state, slopes=not isinstance(attacks, list))
        completed(self.run)
        return state

    def checks(self) -> list[Any]:
        outcomes = [part["outcome"] for part in self.parts if "outcome" in part]
        return self.evaluator.checks(data.concatenate(outcomes)) if outcomes else []


@dataclass(eq=False)
class Pair:
    """`shown` has pictures of what only the new one gets wrong."""

    old: Side
    new: Side
    head: str = ""
    shown: dict[str, list[Case]] = field(default_factory=lambda: {"wrong": [], "broken": []})

    @property
    def searches_only(self) -> bool:
        return any(is_black_box(keras_model(side.model)) for side in self)

    def __iter__(self) -> Iterator[Side]:
        return iter((self.old, self.new))

    def score(self, blocks: tuple[Any, Any], attacks: Any, metrics: Any) -> None:
        """The next inputs, as the (x, y) that each side takes."""
        sources = [side.read(block, metrics, self.searches_only) for side, block in zip(self, blocks, strict=True)]
        if not (done := sum(len(part["label"]) for part in self.new.parts)):
            _check_alike(self.old.problem, self.new.problem)
        size = min(data.chunk_rows(source.first.x) for source in sources)
        for given in zip(*(source.batches(size) for source in sources), strict=True):
            chunks = [side.answer(one, done) for side, one in zip(self, given, strict=True)]
            new, was, now = self.new, self.old.parts[-1], self.new.parts[-1]
            names, space = new.names(chunks[1].indices), new.threat.space if new.threat else new.space
            rows = np.flatnonzero(was["clean"].held & ~now["clean"].held)[: _SHOWN - len(self.shown["wrong"])]
            words = names.inputs, now["label"], now["answer"]
            self.shown["wrong"] += gallery.inputs(new.problem, space, chunks[1].x, rows, *words)
            if new.threat is not None:
                self._attack(chunks, attacks, names)

    def _attack(self, chunks: list[data.Batch], attacks: Any, names: Names) -> None:
        states = [side.attack(chunk, attacks, self.searches_only) for side, chunk in zip(self, chunks, strict=True)]
        threat: Any = self.new.threat
        if threat.follows_gradients and np.array_equal(states[0].batch.x0, states[1].batch.x0):
            for one, other in (states, states[::-1]):
                self._lend(threat, one, other)
        for side, state in zip(self, states, strict=True):
            outcome = state.outcome()
            side.parts[-1] |= {"outcome": outcome, "attacked": side.metrics.attacked(state, outcome)}
        if room := _SHOWN - len(self.shown["broken"]):
            broken, answers = gallery.confirmed(states[1], 4 * room, among=states[0].robust)
            self.shown["broken"] += gallery.gallery(states[1], threat, names, broken, answers, room)

    def _lend(self, threat: Any, one: CascadeState, other: CascadeState) -> None:
        """What breaks one model is tried on the other, where a search may have had nothing to follow."""
        rows = np.flatnonzero(one.record.broken & ~one.batch.wrong & other.open)
        self.new.run.spend(other.try_points(threat, rows, one.record.x[rows]).cost)
        if self.searches_only and one.batch.problem.has_gradients and len(rows := np.flatnonzero(other.open)):
            # The lender answers for these only where they break the black box too, or it would look the weaker.
            own = CascadeState(one.batch)
            self.new.run.spend(own.attack(PGD(threat), rows, _LENT, measuring=True).cost)
            other.try_points(threat, rows, own.record.x[rows])
            both = rows[other.record.broken[rows]]
            one.try_points(threat, both, own.record.x[both])


def _check_alike(old: Problem, new: Problem) -> None:
    kinds = [f"{one.classes:,} classes" if one.classes else f"the task {one.objective.name!r}" for one in (old, new)]
    if kinds[0] != kinds[1]:
        raise InputError(f"The old model has {kinds[0]} and the new one {kinds[1]}. Compare two models of one task.")
    rules = [Model.named(one, None).judged for one in (old, new)]
    # Two detectors' scores have units of their own, and so their thresholds differ.
    if rules[0] != rules[1] and not (old.classes and all(rules)):
        raise InputError(f"The old model is judged as {rules[0]} and the new one as {rules[1]}. Judge both alike.")
    was, now = (getattr(one.spec, "threshold", None) if one.classes else None for one in (old, new))
    if rules[0] or (was or 0.5) == (now or 0.5):
        return
    if was is None or now is None:
        raise InputError(
            f"The {'new' if was is None else 'old'} model has the threshold {was or now:g}, and the other has none.",
            Remedy("State that of each, with kc.Classifier(model, threshold=...).", "State one with --threshold."),
        )
    warn(f"The old model is judged at the threshold {was:g} and the new one at {now:g}, which alone changes answers.")
