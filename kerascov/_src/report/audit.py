"""`audit`: every measurement of a model, sized to a time budget, and its result."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from kerascov._src.core import storage
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, one_of, real_number, warn, warnings_collected
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import Declaration, Recipe
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, is_averaged, named_threats
from kerascov._src.report import changes, clean_pass, page, slices, weak_classes, wording
from kerascov._src.report.gallery import Names
from kerascov._src.report.record import Record, upgrade
from kerascov._src.report.slices import metadata_of, untested_columns
from kerascov._src.report.stages import OtherThreats, Planner, Stages
from kerascov._src.search.evaluation.evaluate import Evaluator

_KIND, _VERSION = "audit", 5
_SUMMARY = ("verdict", "advice", "labels", "clean_accuracy", "robust_accuracy", "worse")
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

    @property
    def clean_accuracy(self) -> float:
        """On `plan["measured"]` inputs."""
        return self._record.accuracy.value

    @property
    def labels(self) -> str:
        """Either "given", or "predicted" if the model's own predictions stood in, which makes clean accuracy 1."""
        return "given" if self._record.accuracy.labelled else "predicted"

    @property
    def robust_accuracy(self) -> float:
        """Under fresh attack, on `plan.attacked` inputs. Undecided ones do not count; if all are, it is NaN."""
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
        rows = [(name, found.inputs, found.correct / found.inputs, means.get(name), found.value, *found.interval)]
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
        """A task's own figures on the attacked inputs, as (clean, attacked). The accuracies are its pass rates."""
        stored = self._record.robustness.metrics
        return {name: (_number(clean), _number(attacked)) for name, (clean, attacked) in stored.items()}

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
    def _changes(self) -> list[changes.Change]:
        return changes.changes_between(self._before, self._record) if self._before else []

    @property
    def changes(self) -> Any:
        """After `compare`, a data frame of what changed, as `Comparison.to_frame()` gives it."""
        return changes.as_frame(self._changes)

    @property
    def worse(self) -> bool | None:
        """After `compare`, whether accuracy has fallen beyond doubt. None if nothing could be compared."""
        return bool(changes.fallen(self._changes)) if self._changes else None

    @property
    def verdict(self) -> str:
        """The headline and the main figures, in words."""
        sentences = wording.verdict(self._figures), *wording.other_threats(self._figures)
        worse = "{1}. {2} ".format(*changes.verdict(self._changes)) if self.worse else ""
        return f"{worse}{wording.grade(self._figures)[1]}. {' '.join(sentences)}"

    @property
    def advice(self) -> list[str]:
        """What to do next."""
        return wording.advice(self._figures)

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the figures."""
        compared = changes.differences(self._before, self._record) if self._before else []
        return [*filter(None, [self._record.near_chance]), *self._record.warnings, *compared]

    @property
    def plan(self) -> dict[str, int]:
        """The size of each part."""
        return dict(self._record.settings.plan)

    @property
    def cost(self) -> Cost:
        """The passes and seconds that the audit took."""
        return self._record.cost

    @property
    def stop_reason(self) -> str | None:
        """None, "time_limit" or "interrupted"."""
        return self._record.stop_reason

    def compare(self, after: "Audit") -> "Audit":
        """`after`, with this audit beside it as the state before. Its `worse` and `changes` say what fell."""
        if not isinstance(after, Audit):
            raise InputError(
                f"compare takes another audit; got {type(after).__name__}. Open a file with kc.Audit.load."
            )
        return dataclasses.replace(after, _before=self._record)

    def to_dict(self, examples: bool = False) -> dict[str, Any]:
        """What the JSON file holds. Only with `examples` does it have the records and texts that the page shows."""
        summary = {name: getattr(self, name) for name in _SUMMARY}
        summary["robust_accuracy"] = self._record.robustness.value  # JSON has no NaN
        record = self._record if examples else self._figures
        before = self._before and (self._before if examples else self._before.withheld()).to_dict()
        return {"kind": _KIND, "version": _VERSION, **summary, **record.to_dict(), "before": before}

    def to_html(self) -> str:
        """One page that needs no other file and runs no script. It shows examples from the data."""
        return page.render("page.html", self._record, self._before, self._changes, self.warnings)

    def to_markdown(self) -> str:
        """A summary for a pull request."""
        return page.render("summary.md", self._figures, self._before, self._changes, self.warnings)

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
            loaded = cls(upgrade(stored), upgrade(stored["before"]) if stored["before"] else None)
            loaded.to_html()
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, jinja2.TemplateError) as error:
            raise InputError(f"{path} is damaged, or is not an audit saved as .json.") from error
        return loaded

    def __repr__(self) -> str:
        before = [f"Before: {wording.verdict(self._before)}"] if self._before else []
        before += ["{1}. {2}".format(*changes.verdict(self._changes))] if self.worse is False else []
        return "\n".join([self.verdict, *before, *(f"- {step}" for step in self.advice)])

    def _repr_html_(self) -> str:
        return page.framed(self.to_html(), "Audit")


def _number(stored: float | None) -> float:
    return math.nan if stored is None else stored


def declared_in(audit: Audit) -> Declaration:
    """The threshold and the recipe of its model."""
    about = audit._record.model
    return Declaration(about.threshold, None, Recipe.from_dict(about.recipe) if about.recipe else None)


def classes_in(audit: Audit) -> list[weak_classes.ClassRow]:
    return audit._record.classes


def not_compared(audit: Audit) -> str | None:
    """Why a gate cannot pass this audit, although nothing was seen to fall since the one before."""
    if audit.worse or not audit._before or not (reason := changes.left_out(audit._before, audit._record)):
        return None
    return f"Cannot tell whether the model got worse. {reason} Audit both models in the same way."


def of_command(audit: Audit, command: str, commands: dict[str, Any]) -> Audit:
    """With the command that repeats it, and those that its findings suggest."""
    record = audit._record
    settings = dataclasses.replace(record.settings, command=command, commands=commands)
    return Audit(record.replace(settings=settings))


FIRST_SHARE = 0.7


def audit(
    model: Any,
    x: Any,
    y: Any = None,
    threat: ThreatModel | Sequence[ThreatModel] | Mapping[str, ThreatModel] | None = None,
    *,
    reference: Any = None,
    slices: Any = None,
    time_limit: float | None = 120,
    first_share: float = FIRST_SHARE,
    plan: dict[str, int] | None = None,
    class_names: Sequence[str] | None = None,
    input_names: Sequence[str] | None = None,
    name: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    ray: str | None = None,
    verbose: bool = False,
) -> Audit:
    """Find what a model gets wrong, clean and under each threat, and report it on one page.

    Each part takes a random sample that suits the model's speed, and the result says how large it was.

    Args:
        threat: One, a list, or a dict by name. The first is audited in full, and is the one that `robust_accuracy`
            is about. The others meet the quick attacks or a sweep, and the result's `threats` has their figures.
        reference: Training inputs, for surprise and the range criteria.
        slices: Metadata with a row for each input, in order, as a data frame or a dict of columns. The result lists the
            values and ranges on which the model is weak. By default a table's own columns are used.
        time_limit: Seconds, once a dataset has been read. An input whose attack it cuts short is undecided, never
            robust. With None, the standard cascade runs to its end.
        first_share: The share of the time limit that the first of several threats may take. The others get the rest.
        plan: Fixes sizes instead: the inputs "measured", "attacked", on the "curve" and of the "reference", the
            candidates to "fuzz", the survivors to have "certified",
            the attacks' "effort" from 0 to 4, and the masking "checks", 0 or 1. Under the name
            of a further threat, it gives that threat's inputs. An earlier audit's `plan`, with `time_limit=None`,
            repeats it.
        class_names: What the page calls each class, or a task's outputs, its labels or the classes of its masks.
        input_names: What the page calls each input.
        name: What the page calls the model.
        ray: "local", or a Ray cluster's address, for the attacks. To use its speed, raise the sizes with `plan`.

    Returns:
        An `Audit`.

    Example:
        ```python
        report = kc.audit(model, x, y, threat, time_limit=10)
        report.verdict, report.slices, report.suspect_labels
        report.save("report.html")
        ```
    """
    threats = named_threats(threat)
    run = RunContext(time_limit, seed, verbose, connected(ray))
    # A first threat that has a mean accuracy is swept too.
    others = {name: one for at, (name, one) in enumerate(threats.items()) if at or is_averaged(one)}
    schedule, share = Planner(run, plan or {}, others), real_number("first_share", first_share, 0.1, 1)
    streamed = data.is_stream(x) or data.is_stream(reference)
    with warnings_collected() as doubts:
        # A threat that knows the columns reads the data for all.
        encoding = next(filter(None, (one.encoding for one in threats.values())), None)
        x = x if encoding else frames.in_order_for(keras_model(model), data.unpack(reference)[0], x)
        source = Source(model, x, y, encoding)
        problems = {key: Problem(model, source, None, one, batch_size=batch_size) for key, one in threats.items()}
        for argument, given in (("slices=", slices), ("input_names=", input_names)):
            if given is not None:
                source.check_joinable(argument)
        for one in problems.values():
            one.check_mask()
        drawn, total = source.sample(schedule.most("measured"), run.seed)
        samples = {key: one.checked(drawn) for key, one in problems.items()}
        problem, sample = next(iter(problems.values())), next(iter(samples.values()))
        if sample.y is None:
            clean_pass.check_classifies(problem)
        class_names, input_names = problem.names(class_names, input_names)
        names = Names(class_names, problem.classes or problem.objective.parts, input_names, total, sample.indices)
        metadata = metadata_of(slices, x, total)
        if slices is not None and sample.y is None:
            raise InputError("Slices need labels, to tell where the model is wrong. Give labels, or leave slices out.")
        if reference is not None:
            reference = Source(model, reference, None, encoding).sample(schedule.most("reference"), run.seed)[0]
        if streamed:  # a large folder may take longer to read than the whole time limit
            run.resume_from(Cost())
        as_given = threats, name, time_limit, isinstance(threat, Sequence), slices is not None
        stages = Stages(Evaluator(problem, run), schedule, sample, total, names, *as_given)

        with run.within(share if others else 1):
            stages.attack_quickly()
            stages.measure(reference, metadata)
            untested = [] if slices is None else untested_columns(metadata)
            stages.try_other_budgets()
            stages.measure_flatness()
            stages.fuzz()
            stages.rank_features()
            if problem.objective.metric:  # it needs each input's worst point, so a proof must not spare any the attacks
                stages.attack_survivors()
                stages.prove()
            else:
                stages.prove()
                stages.attack_survivors()
            stages.finish_curve()
            stages.conclude()
        rest = OtherThreats(problems, samples, names, run, schedule)
        stages.further = rest.measure({} if stages.near_chance else others)  # data that does not fit is mended first

    record = Record.of(
        stages,
        near_chance=stages.near_chance,
        warnings=list(dict.fromkeys([*stages.verdict.warnings, *rest.warnings, *doubts])),
        notes=stages.clean.notes + stages.notes + untested,
        stop_reason=run.stop_reason or stages.verdict.stop_reason,
        cost=run.cost,
    )
    result = Audit(record)
    # A column that could not be tested casts no doubt on the figures, so the record has it as a note.
    for message in [*result.warnings, *untested]:
        warn(message)
    return result
