"""`compare`: a paired test of two models on the same inputs, and its result."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kerascov._src.core import storage
from kerascov._src.core.context import Cost, RunContext, completed
from kerascov._src.core.errors import InputError, Remedy, real_number, warn, warnings_collected
from kerascov._src.problem import data
from kerascov._src.problem.checks import is_black_box, keras_model
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, check_threat, is_averaged, name_of
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.report import changes, gallery, page, sections
from kerascov._src.report.clean_sections import Model
from kerascov._src.report.gallery import Case, Names
from kerascov._src.search.evaluation.cascade import Attacks, check_attacks, planned
from kerascov._src.search.evaluation.evaluate import Evaluator
from kerascov._src.search.evaluation.sweep import tallied

_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Two models on the same inputs. It shows as a page in a notebook.

    Attributes:
        newly_wrong: The indices of the clean inputs on which only the old model is right.
        newly_right: The indices of those on which only the new model is right.
        newly_broken: The indices of the inputs on which only the old model survives the threat.
        warnings: Reasons to doubt the figures.
        cost: The passes of both models.
    """

    newly_wrong: np.ndarray
    newly_right: np.ndarray
    newly_broken: np.ndarray
    warnings: list[str]
    cost: Cost
    _changes: list[changes.Change]
    _record: dict[str, Any]  # what else its files hold

    @property
    def worse(self) -> bool:
        """Whether the new model has lost accuracy beyond doubt: overall or in any class, clean or under the threat."""
        return bool(changes.fallen(self._changes))

    @property
    def verdict(self) -> str:
        """What fell, in words."""
        return "{1}. {2}".format(*changes.verdict(self._changes))

    def to_frame(self) -> Any:
        """A row for all inputs and one for each class, clean and under the threat.

        `old` and `new` are accuracies, and their difference lies between `low` and `high` at 95%. `lost` and `gained`
        count the inputs on which the models differ. `adjusted` is `p_value` after Holm's correction.
        """
        return changes.as_frame(self._changes)

    def to_dict(self, examples: bool = False) -> dict[str, Any]:
        """What the JSON file holds. Only with `examples` does it have the records and texts that the page shows."""
        names = "worse", "verdict", "newly_wrong", "newly_right", "newly_broken", "warnings"
        figures = {name: getattr(self, name) for name in names} | {"cost": dataclasses.asdict(self.cost)}
        record: dict[str, Any] = self._record | {"changes": self._changes}
        if not examples:
            record["shown"] = {"wrong": [], "broken": []}
            record["lost"] = record["lost"] if record["classes"] else sections.without_labels(record["lost"])
        return sections.plain({"kind": "comparison", "version": 1, **figures, **record})

    def to_html(self) -> str:
        """One page that needs no other file and runs no script. It shows examples from the data."""
        return page.template("comparison.html").render(rows=self._changes, found=self.to_dict(examples=True))

    def to_markdown(self) -> str:
        """A summary for a pull request."""
        return page.template("comparison.md").render(rows=self._changes, found=self.to_dict())

    def save(self, path: storage.PathLike, *, examples: bool = False) -> Path:
        """Write the page (.html), the summary (.md), every figure (.json), or the inputs that got worse (.csv).

        Args:
            examples: For a .json file: keep the records and texts that the page shows.
        """
        return page.save_report(page.checked_path(path, "A comparison"), self, examples, self._record["lost"])

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *(f"Warning: {message}" for message in self.warnings)])

    def _repr_html_(self) -> str:
        return page.framed(self.to_html(), "Comparison")


def compare(
    old: Any,
    new: Any,
    x: Any,
    y: Any = None,
    threat: ThreatModel | None = None,
    attacks: Attacks = "quick",
    *,
    least_loss: float = changes.LEAST_LOSS,
    class_names: Sequence[str] | None = None,
    input_names: Sequence[str] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Comparison:
    """Test whether a new model is worse than an old one, overall or in any class, clean or under a threat.

    A model that is as accurate as the old one in every class is called worse at most 5% of the time.

    Args:
        old: A model, one of `kc.tasks`, a `kc.BlackBox`, or what `kc.load_model` makes of a `.tflite` file.
        new: The model to judge, in any of those forms.
        threat: If given, each model is also attacked afresh.
        attacks: As for `kc.evaluate`. If either model is a black box, both meet only the attacks without gradients.
        least_loss: A loss of accuracy up to this share never counts as worse, however sure it is.
        class_names: What the result calls each class.
        input_names: What it calls each input.

    Returns:
        A `Comparison`.

    Example:
        ```python
        change = kc.compare(model, model, x, y, threat)
        change.worse, change.newly_wrong, change.to_frame()
        ```
    """
    run = RunContext(None, seed, verbose)
    threat = None if threat is None else check_threat(threat)
    # A dataset is read once for both models, so that shuffling cannot part the pairs.
    source = Source(old, x, y)
    if input_names is not None:
        source.check_joinable("input_names=")
    if source.is_stream:
        class_names, input_names = Problem(old, source).names(class_names, input_names)
    read = (chunk[:2] for chunk in source.chunks()) if source.is_stream else [(x, y)]
    sides = [Side(model, threat, run, batch_size, class_names, input_names) for model in (old, new)]
    return compared(sides[0], sides[1], ((block, block) for block in read), attacks, least_loss)


@dataclass(eq=False)
class Side:
    """One model of a comparison, and what it has answered so far, with a row per input."""

    model: Any
    threat: ThreatModel | None
    run: RunContext
    batch_size: int | None
    class_names: Sequence[str] | None
    input_names: Sequence[str] | None
    name: str | None = None
    space: InputSpace | None = None  # for pictures, if there is no threat
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    shown: dict[str, list[Case]] = field(default_factory=lambda: {"wrong": [], "broken": []})
    problem: Any = None
    evaluator: Any = None

    def score(self, block: tuple[Any, Any], attacks: Any, searches_only: bool, old: "Side | None") -> None:
        """The next inputs. Given the `old` side, which has seen them, picture what only this one gets wrong."""
        source = self.problem.read(*block) if self.problem else self._bind(*block, searches_only)
        done, parts = len(self.rows.get("right", ())), [self.rows] if self.rows else []
        for chunk in source.chunks():
            if chunk.y is None:
                raise InputError("A comparison needs labels, to tell which model is right where the two differ.")
            chunk = self.problem.checked(chunk._replace(indices=done + chunk.indices))
            before = old and data.take(old.rows, chunk.indices)
            parts.append(self._clean(chunk, before))
            if self.threat is not None:
                parts[-1] |= self._attacked(chunk, attacks, searches_only, before)
        self.rows = data.concatenate(parts)

    def _bind(self, x: Any, y: Any, searches_only: bool) -> Source:
        gradients = False if searches_only else None
        self.problem = Problem(self.model, x, y, self.threat, gradients=gradients, batch_size=self.batch_size)
        self.problem.check_mask()
        self.name = self.name or self.problem.model.name
        if self.threat is not None:
            self.evaluator = Evaluator(self.problem, self.run)
        return self.problem.source

    def names(self, indices: np.ndarray) -> Names:
        total = 0 if self.input_names is None else max(len(self.input_names), int(indices.max(initial=-1)) + 1)
        return Names(
            self.class_names, self.problem.classes or self.problem.objective.parts, self.input_names, total, indices
        )

    def _clean(self, chunk: data.Batch, before: Any) -> dict[str, np.ndarray]:
        objective, names = self.problem.objective, self.names(chunk.indices)
        labels, outputs = chunk.y, self.problem.usual_outputs(chunk.x, chunk.indices)
        self.run.spend(Cost(chunk.size))
        right = ~objective.failed(outputs, labels)
        label, answer = (
            np.array([objective.in_words(one, names.classes) for one in part], object)
            for part in (labels, objective.predicted(outputs))
        )
        if before:
            rows = np.flatnonzero(before["right"] & ~right)[: _SHOWN - len(self.shown["wrong"])]
            space = self.threat.space if self.threat else self.space
            self.shown["wrong"] += gallery.inputs(self.problem, space, chunk.x, rows, names.inputs, label, answer)
        return {"right": right, "class": objective.groups(labels), "label": label, "answer": answer}

    def _attacked(self, chunk: data.Batch, attacks: Any, searches_only: bool, before: Any) -> dict[str, Any]:
        state = self.evaluator.predict(chunk)
        self.run.say(f"Attacking {self.name} on {chunk.size:,} inputs")
        if searches_only and not isinstance(attacks, list):
            attacks = [one for one, _ in planned(attacks, self.evaluator.threat, state.batch) if not one.uses_gradients]
        swept = tallied(state.batch).held if is_averaged(self.evaluator.threat) else ()
        self.evaluator.attack(state, attacks, metrics=False)
        self.evaluator.check(state, slopes=not isinstance(attacks, list))
        completed(self.run)
        if before and (room := _SHOWN - len(self.shown["broken"])):
            broken, answers = gallery.confirmed(state, 4 * room, among=before["robust"])
            self.shown["broken"] += gallery.gallery(
                state, self.threat, self.names(chunk.indices), broken, answers, room
            )
        return {"robust": state.robust, "outcome": state.outcome()} | ({"held": np.concatenate(swept)} if swept else {})

    def doubts(self) -> list[str]:
        if self.evaluator is None:
            return []
        checks = self.evaluator.checks(self.rows["outcome"])
        return [check.message for check in checks if check.status == "warn"]


def compared(
    old: Side,
    new: Side,
    blocks: Iterable[tuple[Any, Any]],
    attacks: Any,
    least_loss: float,
    places: np.ndarray | None = None,
) -> Comparison:
    """Each block has the (x, y) of each side, which are the same inputs as each model takes them.

    Args:
        places: Where the inputs stand in the user's data, if they are only some of it.
    """
    attacks, least_loss = check_attacks(attacks), real_number("least_loss", least_loss, 0, 1)
    threat = new.threat
    searches_only = any(is_black_box(keras_model(side.model)) for side in (old, new))
    with warnings_collected() as doubts:
        for of_old, of_new in blocks:
            old.score(of_old, attacks, searches_only, None)
            new.score(of_new, attacks, searches_only, old)
            _check_alike(old.problem, new.problem)
    was, now, count = old.rows, new.rows, len(new.rows["right"])
    if new.input_names is not None and len(new.input_names) != count:
        raise InputError(f"input_names has {len(new.input_names):,} names, but {count:,} are needed.")
    labels, names = now["class"] if new.problem.classes else None, new.names(np.arange(count))
    rows = changes.paired(changes.CLEAN, was["right"], now["right"], labels, names.classes)
    wrong, broken = np.flatnonzero(was["right"] & ~now["right"]), np.zeros(0, int)
    if threat is not None:
        rows += changes.paired(name_of(threat), was["robust"], now["robust"], labels, names.classes)
        broken = np.flatnonzero(was["robust"] & ~now["robust"])
        if "held" in now:  # the worst of many corruptions leaves little to lose
            rows += changes.paired(changes.on_average(name_of(threat)), was["held"], now["held"], labels, names.classes)
    lost, places = np.union1d(wrong, broken), np.arange(count) if places is None else places
    models = [Model.named(side.problem, None) for side in (old, new)]
    record = {
        "models": [old.name, new.name],
        "threshold": [one.threshold for one in models],
        "recipe": [one.recipe for one in models],
        "classes": new.problem.classes,
        "threat": threat and repr(threat),
        "searches_only": searches_only,
        "least_loss": least_loss,
        "shown": new.shown,
        "lost": {
            "index": places[lost],
            "input": [names.inputs[row] for row in lost],
            "label": now["label"][lost],
            "predicted": now["answer"][lost],
            "fails": np.where(np.isin(lost, wrong), "when clean", "under the threat"),
        },
    }
    doubts += [f"The {which} model: {one}" for which, side in (("old", old), ("new", new)) for one in side.doubts()]
    for message in (doubts := list(dict.fromkeys(doubts))):
        warn(message)
    gained = np.flatnonzero(now["right"] & ~was["right"])
    return Comparison(
        places[wrong],
        places[gained],
        places[broken],
        doubts,
        new.run.cost,
        changes.judged(rows, least_loss),
        sections.plain(record),
    )


def _check_alike(old: Problem, new: Problem) -> None:
    kinds = [f"{one.classes:,} classes" if one.classes else f"the task {one.objective.name!r}" for one in (old, new)]
    if kinds[0] != kinds[1]:
        raise InputError(f"The old model has {kinds[0]} and the new one {kinds[1]}. Compare two models of one task.")
    rules = [Model.named(one, None).judged for one in (old, new)]
    if rules[0] != rules[1]:
        raise InputError(f"The old model is judged as {rules[0]} and the new one as {rules[1]}. Judge both alike.")
    was, now = (getattr(one.spec, "threshold", None) if one.classes else None for one in (old, new))
    if (was or 0.5) == (now or 0.5):
        return
    if was is None or now is None:
        raise InputError(
            f"The {'new' if was is None else 'old'} model has the threshold {was or now:g}, and the other has none.",
            Remedy("State that of each, with kc.Classifier(model, threshold=...).", "State one with --threshold."),
        )
    warn(f"The old model is judged at the threshold {was:g} and the new one at {now:g}, which alone changes answers.")
