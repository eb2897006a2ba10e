"""`compare`: a paired test of two models on the same inputs, and its result."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kerascov._src.core import judgement, storage
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, warn, warnings_collected
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, check_threat, name_of
from kerascov._src.report import changes, page, sections, weak_classes
from kerascov._src.report.changes import Change, Judgement, LeastLoss
from kerascov._src.report.clean_sections import Model
from kerascov._src.report.sides import Pair, Side
from kerascov._src.report.trials import doubts_of
from kerascov._src.search.attacks.cascade import Attacks, check_attacks
from kerascov._src.search.evaluation.answers import CLEAN, first_of, has_rows, heads_of, of_head, weights_of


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
    _since: Judgement
    _record: dict[str, Any]  # what else its files hold

    @property
    def status(self) -> str:
        """Either "failed" if it is `worse`, "passed" if a large loss is ruled out everywhere, or "inconclusive"."""
        return self._since.status

    @property
    def reasons(self) -> list[str]:
        """What got worse, or else what would decide it. A pass has none."""
        return judgement.reasons(self._since.rulings)

    @property
    def worse(self) -> bool:
        """Whether any figure got worse beyond doubt. False is no pass, since there may be too few inputs to tell."""
        return bool(self._since.fallen)

    @property
    def verdict(self) -> str:
        """What changed, in words."""
        return "{1}. {2}".format(*self._since.words)

    @property
    def metrics(self) -> Any:
        """A data frame as that of `to_frame()`, with a row for each `metric` other than accuracy."""
        return self._since.frame(metrics=True)

    def to_frame(self) -> Any:
        """A row for all inputs and one for each class, clean and under the threat.

        `old` and `new` are accuracies, and their difference lies between `low` and `high` at 95%. `lost` and `gained`
        count the inputs on which the models differ. `adjusted` is `p_value` after Holm's correction.
        """
        return self._since.frame(metrics=False)

    def to_dict(self, examples: bool = False) -> dict[str, Any]:
        """What the JSON file holds. Only with `examples` does it have the records and texts that the page shows."""
        names = "status", "reasons", "worse", "verdict", "newly_wrong", "newly_right", "newly_broken", "warnings"
        figures = {name: getattr(self, name) for name in names} | {"cost": dataclasses.asdict(self.cost)}
        record = dict(self._record)
        record["changes"] = [row for row in self._since.rows if row.metric == "accuracy"]
        record["metrics"] = [row for row in self._since.rows if row.metric != "accuracy"]
        if not examples:
            record["shown"] = {"wrong": [], "broken": []}
            record["lost"] = record["lost"] if record["classes"] else sections.without_labels(record["lost"])
        return sections.plain({"kind": "comparison", "version": 1, **figures, **record})

    def to_html(self) -> str:
        """One page that needs no other file and runs no script. It shows examples from the data."""
        return page.template("comparison.html").render(since=self._since, found=self.to_dict(examples=True))

    def to_markdown(self) -> str:
        """A summary for a pull request."""
        return page.template("comparison.md").render(since=self._since, found=self.to_dict())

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
    metrics: Sequence[Any] | None = None,
    least_loss: LeastLoss = None,
    class_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    input_names: Sequence[str] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Comparison:
    """Test whether a new model is worse than an old one, in any head, class or metric, clean or under a threat.

    A model that is as good as the old one in every respect is called worse at most 5% of the time.

    Args:
        old: A model, one of `kc.tasks`, a `kc.BlackBox`, or what `kc.load_model` makes of a `.tflite` file.
            With labels for several heads, each is judged. A list gives each head a wrapper of its own.
        new: The model to judge, in any of those forms.
        threat: If given, each model is also attacked afresh, and what breaks one is tried on the other.
        attacks: As for `kc.evaluate`. If either model is a black box, both meet only the attacks without gradients.
        metrics: Names such as "recall", or Keras metrics. By default, all the names that fit the task. Accuracy and
            each class are always judged.
        least_loss: The loss that you accept, which never counts as worse: one share, or a dict such as
            `{"accuracy": 0.04, "recall": 0.1}`. For an error, as for "mae", it is a share of the old figure. By
            default it is half a point or a quarter of the old model's error, whichever is less, and 5% of an error.
        class_names: What the result calls each class. For several heads, a dict of such lists.
        input_names: What it calls each input.

    Returns:
        A `Comparison`.

    Example:
        ```python
        change = kc.compare(model, model, x, y, threat)
        change.status, change.newly_wrong, change.to_frame(), change.metrics
        ```
    """
    run = RunContext(None, seed, verbose)
    threat = None if threat is None else check_threat(threat)
    # A dataset is read once for both models, so that shuffling cannot part the pairs.
    source = Source(first_of(old), x, y)
    if input_names is not None:
        source.check_joinable("input_names=")
    heads, pairs = [heads_of(model, source) for model in (old, new)], []
    if heads[0].keys() != heads[1].keys():
        raise InputError(
            f"The old model has the heads {list(heads[0])} and the new one {list(heads[1])}. Give both the same."
        )
    for head, model in heads[0].items():
        names = of_head(class_names, head), input_names
        names = Problem(model, source).names(*names) if source.is_stream else names
        was, now = (Side(one[head], threat, run, batch_size, *names) for one in heads)
        pairs.append(Pair(was, now, head))
    read = (chunk[:2] for chunk in source.chunks()) if source.is_stream else [(x, y)]
    return compared(pairs, ((block, block) for block in read), attacks, metrics, least_loss)


def compared(
    pairs: list[Pair],
    blocks: Iterable[tuple[Any, Any]],
    attacks: Any,
    metrics: Any,
    least_loss: LeastLoss,
    places: np.ndarray | None = None,
    totals: Any = (),
) -> Comparison:
    """Each block has the (x, y) of each side, which are the same inputs as each model takes them.

    Args:
        places: Where the inputs stand in the user's data, if they are only some of it.
        totals: How many inputs each class has there, if they were drawn by class.
    """
    attacks, (old, new) = check_attacks(attacks), pairs[0]
    changes.checked_loss(least_loss)
    with warnings_collected() as warnings:
        for block in blocks:
            for pair in pairs:
                pair.score(block, attacks, metrics)
    count = sum(len(part["label"]) for part in new.parts)
    if new.input_names is not None and len(new.input_names) != count:
        raise InputError(f"input_names has {len(new.input_names):,} names, but {count:,} are needed.")
    places = np.arange(count) if places is None else places
    rows, absent, doubts, lost, moved = [], {}, [], [], np.zeros((3, count), bool)
    for pair in pairs:
        was, now = (data.concatenate(side.parts) for side in pair)
        pair.new.problem.objective.check_labels_seen()
        names, own = pair.new.names(np.arange(count)), list(_changes(pair, was, now, totals))
        rows += [dataclasses.replace(row, head=pair.head) for row in own]
        present = {row.class_ for row in own if row.class_ is not None}
        absent[pair.head] = weak_classes.absent(names.classes, list(present)) if present else []
        checks = [side.checks() for side in pair]
        for which, found in zip(("old", "new"), checks, strict=True):
            warnings += [f"The {which} model: {one.message}" for one in found if one.status == "warn"]
        doubts += [f"The new model: {one}" for one in doubts_of(checks[1])]
        if (
            "attacked" in now
            and pair.new.metrics.scorer.names
            and not all(has_rows(one["attacked"]) for one in (was, now))
        ):
            doubts.append("The attacks did not finish, so the metrics under the threat are unknown.")
        wrong, gained = (one["clean"].held & ~other["clean"].held for one, other in ((was, now), (now, was)))
        broken = was["attacked"].held & ~now["attacked"].held if "attacked" in now else wrong & False
        moved |= [wrong, gained, broken]
        columns = {
            "index": places,
            "input": np.array(names.inputs, object),
            "label": now["label"],
            "predicted": now["answer"],
        }
        columns["fails"] = np.where(wrong, "when clean", "under the threat")
        columns |= {"head": np.full(count, pair.head)} if pair.head else {}
        lost.append({name: column[wrong | broken] for name, column in columns.items()})
    models = [Model.named(side.problem, None) for side in (old, new)]
    record = {
        "models": [old.name, new.name],
        "threshold": [one.threshold for one in models],
        "recipe": [one.recipe for one in models],
        "classes": min(pair.new.problem.classes for pair in pairs),
        "threat": new.threat and repr(new.threat),
        "threat_in_words": new.threat and str(new.threat),
        "searches_only": pairs[0].searches_only,
        "least_loss": least_loss,
        "shown": {kind: [case for pair in pairs for case in pair.shown[kind]] for kind in pairs[0].shown},
        "lost": {name: np.concatenate([one[name] for one in lost]) for name in lost[0]},
    }
    for message in (warnings := list(dict.fromkeys(warnings))):
        warn(message)
    since = Judgement(rows, least_loss, absent, doubts)
    wrong, gained, broken = (places[one] for one in moved)
    return Comparison(wrong, gained, broken, warnings, new.run.cost, since, sections.plain(record))


def _changes(pair: Pair, was: dict[str, Any], now: dict[str, Any], totals: Any) -> Iterator[Change]:
    new, names = pair.new, pair.new.names(np.arange(0)).classes
    labels, weights = now["class"] if new.problem.classes else None, weights_of(now["class"], totals)
    threat = name_of(new.threat) if new.threat else ""
    # The worst of many corruptions leaves little to lose, so their mean is judged too.
    for part, under in (("clean", CLEAN), ("attacked", threat), ("mean", changes.on_average(threat))):
        if part in now:
            yield from changes.paired(under, was[part], now[part], labels, names, weights)
            for found in new.metrics.differences(was[part], now[part], now["given"], weights):
                yield changes.of_metric(under, found, names, new.metrics.scorer.limit)
