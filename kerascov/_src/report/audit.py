"""The result of `audit`, and its files."""

import dataclasses
import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from kerascov._src.core import judgement, storage
from kerascov._src.core.context import Cost
from kerascov._src.core.errors import InputError, one_of
from kerascov._src.core.judgement import PASSED
from kerascov._src.problem.recipe import Declaration, Recipe
from kerascov._src.report import conditions, page, pairing, slices, weak_classes, wording
from kerascov._src.report.changes import Judgement, LeastLoss, checked_loss
from kerascov._src.report.record import Record, upgrade

_KIND, _VERSION = "audit", 6
_SUMMARY = ("status", "reasons", "verdict", "advice", "labels", "clean_accuracy", "robust_accuracy", "worse")
_TABLES = ("least_sure", "slices", "suspect_labels")


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """What `kc.audit` returns. It shows as a page in a notebook, and `to_dict()` has every figure.

    Example:
        ```python
        kc.audit(model, x, y, threat, time_limit=10).save("before.json")
        kc.Audit.load("before.json").verdict
        ```
    """

    _record: Record
    _before: Record | None = None
    _least_loss: LeastLoss = None
    _threats: Any = None  # by name, unless it was read from a file

    @functools.cached_property
    def _rulings(self) -> list[judgement.Ruling]:
        record, since = self._figures, self._since
        own = [] if since and not record.settings.require else record.every_head
        found = [(one.model.head, ruling) for one in own for ruling in conditions.rulings(one)]
        named = [one._replace(reason=f"Head {head!r}: {one.reason}") if head else one for head, one in found]
        return named + (since.rulings if since else [])

    @property
    def status(self) -> str:
        """Either "passed", "failed" or "inconclusive", for all heads together.

        It is about `require` if that was given, and otherwise about whether the model held up. After `compare`, it is
        about `require` and whether the model got worse.
        """
        return judgement.status_of(self._rulings)

    @property
    def reasons(self) -> list[str]:
        """What failed, or else what would decide it. A pass has none."""
        return judgement.reasons(self._rulings)

    @property
    def clean_accuracy(self) -> float:
        """On `plan["measured"]` inputs. Of several heads, this and the other figures are about the worst one."""
        return self._record.accuracy.value

    @property
    def labels(self) -> str:
        """Either "given", or "predicted" if the model's own predictions stood in, which makes clean accuracy 1."""
        return "given" if self._record.accuracy.labelled else "predicted"

    @property
    def robust_accuracy(self) -> float:
        """Under fresh attack, on `plan["attacked"]` inputs. Undecided ones do not count; if all are, it is NaN."""
        return _number(self._record.robustness.value)

    @property
    def certified_accuracy(self) -> float | None:
        """The share of the attacked inputs that bounds proved robust. None if a trial of them proved nothing."""
        return self._record.robustness.certified

    @property
    def breaking_point(self) -> float | None:
        """The smallest change that undoes half of the right answers, in the threat's units. None if none was found."""
        return self._record.curve.breaking_point if self._record.curve else None

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `robust_accuracy`."""
        return tuple(self._record.robustness.interval)

    @property
    def undecided(self) -> int:
        """How many unbroken inputs were cut short or had no gradient."""
        return self._record.robustness.undecided

    @property
    def threats(self) -> Any:
        """A data frame with a row for each threat that was measured, the first included.

        `robust_accuracy` is the worst case for each input, between `low` and `high` at 95%. Only a sweep, as of
        corruptions, has a `mean_accuracy`.
        """
        found, name = self._record.robustness, self._record.settings.first
        means = {one.name: one.mean_accuracy for one in self._record.threats}
        rows = [(name, found.inputs, found.clean, means.get(name), found.value, *found.interval)]
        for one in self._record.threats:
            if one.name != name:
                rows.append(
                    (one.name, one.inputs, one.clean_accuracy, one.mean_accuracy, one.robust_accuracy, *one.interval)
                )
        figures = ["clean_accuracy", "mean_accuracy", "robust_accuracy", "low", "high"]
        frame = pd.DataFrame(rows, columns=["name", "inputs", *figures])
        return frame.astype(dict.fromkeys(figures, float)).set_index("name")

    @property
    def metrics(self) -> dict[str, tuple[float, float]]:
        """Each metric on the attacked inputs, as (clean, attacked). A task's accuracies are its pass rates."""
        stored = self._record.robustness.metrics
        return {name: (_number(clean), _number(attacked)) for name, (clean, attacked) in stored.items()}

    def to_frame(self) -> Any:
        """A row for each `head` and `metric`, `under` each threat and "clean", for all inputs or for one `class`.

        `value` lies between `low` and `high` at 95%, and `clean` is the figure of the same inputs without the threat.
        """
        rows = [
            vars(one) | {"head": record.model.head, "class": "all" if one.part is None else one.part}
            for record in self._record.every_head
            for one in wording.accuracies(record) + record.metrics
        ]
        figures = ["value", "low", "high", "clean"]
        frame = pd.DataFrame(rows, columns=["head", "metric", "under", "class", "inputs", *figures])
        return frame.astype(dict.fromkeys(figures, float))

    @property
    def features(self) -> Any:
        """Under a `Table`, a data frame with the share of right answers that each column has `undone` alone."""
        return pd.DataFrame(map(vars, self._record.features), columns=["feature", "undone", "inputs"])

    @property
    def classes(self) -> Any:
        """A data frame with each class's `clean` accuracy on its `inputs`, and its `robust` one on those `attacked`.

        The worst class comes first, and those with too few inputs to be `ranked` last. A `missed` class is beyond
        doubt under two thirds of the overall clean accuracy.
        """
        rows = self._record.classes
        ranked, missed = weak_classes.ranked(rows), weak_classes.missed(rows)
        listed = [vars(row) | {"ranked": True, "missed": row in missed} for row in ranked]
        listed += [vars(row) | {"ranked": False, "missed": False} for row in rows if row not in ranked]
        return pd.DataFrame(listed, columns=["name", "inputs", "clean", "attacked", "robust", "ranked", "missed"])

    @property
    def slices(self) -> Any:
        """A data frame of the slices whose clean `accuracy` is significantly below that of the `rest`, worst first.

        It lies between `low` and `high` at 95%. `p_value` has had Holm's correction, and `wrong` names some errors.
        """
        return pd.DataFrame(map(vars, self._record.slices.weak), columns=[*slices.COLUMNS, "wrong"])

    @property
    def suspect_labels(self) -> Any:
        """A data frame of the inputs whose label the model contradicts, the likeliest to be wrong first.

        `index` is the input's position in the data, and `margin` its label's probability less the best other's.
        """
        return pd.DataFrame(self._record.suspects.ranked).astype({"index": int})

    @functools.cached_property
    def _figures(self) -> Record:
        return self._record.withheld()

    @functools.cached_property
    def _since(self) -> Judgement | None:
        return pairing.judged(self._before, self._record, self._least_loss) if self._before else None

    @property
    def changes(self) -> Any:
        """After `compare`, a data frame of what changed, as `Comparison.to_frame()` gives it."""
        return (self._since or Judgement([])).frame(metrics=False)

    @property
    def changed_metrics(self) -> Any:
        """After `compare`, a data frame of the other metrics, as `Comparison.metrics` is."""
        return (self._since or Judgement([])).frame(metrics=True)

    @property
    def worse(self) -> bool | None:
        """After `compare`, whether a figure got worse beyond doubt. None if nothing could be compared."""
        return bool(self._since.fallen) if self._since and self._since.rows else None

    @property
    def verdict(self) -> str:
        """The headline and the main figures, in words."""
        since = (
            ["{1}. {2} By itself:".format(*self._since.words)] if self._since and self._since.status != PASSED else []
        )
        return " ".join([*since, *map(wording.in_full, self._figures.every_head)])

    @property
    def advice(self) -> list[str]:
        """What to do next."""
        return wording.advice(self._figures, self._since)

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the figures."""
        own = (message for one in self._record.every_head for message in (one.near_chance, *one.warnings) if message)
        compared = pairing.differences(self._before.head_like(self._record), self._record) if self._before else []
        return list(dict.fromkeys([*own, *compared]))

    @property
    def plan(self) -> dict[str, int]:
        """The size of each part."""
        return dict(self._record.settings.plan)

    @property
    def cost(self) -> Cost:
        """The passes and seconds that the audit took."""
        return sum((one.cost for one in self._record.heads), self._record.cost)

    @property
    def stop_reason(self) -> str | None:
        """None, "time_limit" or "interrupted"."""
        return next(filter(None, (one.stop_reason for one in self._record.every_head)), None)

    def compare(self, after: "Audit", *, least_loss: LeastLoss = None) -> "Audit":
        """`after`, with this audit beside it as the state before. Its `status` and `changes` say what fell.

        Args:
            least_loss: As for `kc.compare`.
        """
        if not isinstance(after, Audit):
            raise InputError(
                f"compare takes another audit; got {type(after).__name__}. Open a file with kc.Audit.load."
            )
        checked_loss(least_loss, [one.metric for head in after._record.every_head for one in head.metrics])
        return dataclasses.replace(after, _before=self._record, _least_loss=least_loss)

    def to_dict(self, examples: bool = False) -> dict[str, Any]:
        """What the JSON file holds. Only with `examples` does it have the records and texts that the page shows."""
        summary = {name: getattr(self, name) for name in _SUMMARY}
        summary["robust_accuracy"] = self._record.robustness.value  # JSON has no NaN
        record = self._record if examples else self._figures
        before = self._before and (self._before if examples else self._before.withheld()).to_dict()
        since = {"before": before, "least_loss": self._least_loss}
        return {"kind": _KIND, "version": _VERSION, **summary, **record.to_dict(), **since}

    def to_html(self) -> str:
        """One page that needs no other file and runs no script. It shows examples from the data."""
        return page.render("page.html", self._record, self._before, self._since, self)

    def to_markdown(self) -> str:
        """A summary for a pull request."""
        return page.render("summary.md", self._figures, self._before, self._since, self)

    def save(self, path: storage.PathLike, table: str = "least_sure", *, examples: bool = False) -> Path:
        """Write the page (.html), its summary (.md), every figure (.json), or a table (.csv).

        Args:
            table: For a .csv file: the inputs that the model is "least_sure" of, the "slices" or the "suspect_labels".
            examples: For a .json file: keep the records and texts that the page shows.
        """
        path = page.checked_path(path, "An audit")
        if one_of("table", table, _TABLES) != "least_sure" and path.suffix.lower() != ".csv":
            raise InputError(f"The table {table!r} is saved as .csv; got {path.name!r}.")
        columns = (self._record.priority if table == "least_sure" else self._record.suspects).ranked
        if table == "slices":
            columns = self.slices.assign(wrong=self.slices.wrong.map("; ".join)).to_dict("list")
        return page.save_report(path, self, examples, columns)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Audit":
        """Read the JSON file of `save`."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if stored["kind"] == _KIND and stored["version"] > _VERSION:
                raise InputError(f"{path} has format version {stored['version']}. Upgrade kerascov to read it.")
            before = upgrade(stored["before"]) if stored["before"] else None
            loaded = cls(upgrade(stored), before, stored.get("least_loss"))
            loaded.to_html()
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, jinja2.TemplateError) as error:
            raise InputError(f"{path} is damaged, or is not an audit saved as .json.") from error
        return loaded

    def __repr__(self) -> str:
        before = [f"Before: {wording.verdict(self._before)}"] if self._before else []
        before += ["{1}. {2}".format(*self._since.words)] if self._since and self._since.status == PASSED else []
        return "\n".join([self.verdict, *before, *(f"- {step}" for step in self.advice)])

    def _repr_html_(self) -> str:
        return page.framed(self.to_html(), "Audit")


def _number(stored: float | None) -> float:
    return math.nan if stored is None else stored


def declared_in(audit: Audit) -> Declaration:
    """The threshold and the recipe of its model."""
    about = audit._record.model
    recipe, is_score = Recipe.from_dict(about.recipe) if about.recipe else None, about.classifies and about.judged
    return Declaration(None, None, recipe, about.threshold) if is_score else Declaration(about.threshold, None, recipe)


def not_compared(audit: Audit) -> str | None:
    """Why the two audits cannot show that the model is no worse, whatever the model."""
    before = audit._before and audit._before.head_like(audit._record)
    if audit.worse or not before or not (reason := pairing.left_out(before, audit._record)):
        return None
    return f"Cannot tell whether the model got worse. {reason} Audit both models in the same way."


def of_command(audit: Audit, command: str, commands: dict[str, Any]) -> Audit:
    """With the command that repeats it, and those that its findings suggest."""
    record = audit._record
    settings = dataclasses.replace(record.settings, command=command, commands=commands)
    return dataclasses.replace(audit, _record=record.replace(settings=settings))


def record_of(audit: Audit) -> Record:
    return audit._record


def threats_of(audit: Audit) -> Any:
    return audit._threats


def with_threats(audit: Audit, threats: Any) -> Audit:
    return dataclasses.replace(audit, _threats=threats)
