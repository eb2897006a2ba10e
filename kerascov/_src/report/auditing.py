"""`audit`: every measurement of a model, sized to a time budget."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from keras import tree

from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, real_number, warn, warnings_collected
from kerascov._src.core.judgement import FAILED, INCONCLUSIVE, PASSED, status_of
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, check_threat, is_averaged, named_threats
from kerascov._src.report import clean_pass, conditions
from kerascov._src.report.audit import Audit
from kerascov._src.report.gallery import Names
from kerascov._src.report.planner import Planner
from kerascov._src.report.record import Record
from kerascov._src.report.slices import metadata_of, untested_columns
from kerascov._src.report.stages import Stages
from kerascov._src.report.trials import OtherThreats, Sample
from kerascov._src.search.evaluation.answers import Metrics, first_of, heads_of, of_head
from kerascov._src.search.evaluation.evaluate import Evaluator

_SECONDS = 120
_MOST_CLASSES = 100  # with more, an attacked sample could not hold one input of each
# The most that a gate takes unasked, as rows and as values.
_GATE_MEASURED, _GATE_ATTACKED = (200_000, 10_000_000), (32_000, 1_500_000)


def audit(
    model: Any,
    x: Any,
    y: Any = None,
    threat: ThreatModel | Sequence[ThreatModel] | Mapping[str, ThreatModel] | None = None,
    *,
    metrics: Sequence[Any] | None = None,
    require: Mapping[str, float] | None = None,
    reference: Any = None,
    slices: Any = None,
    time_limit: float | Literal["auto"] | None = "auto",
    first_share: float = 0.7,
    plan: dict[str, int] | None = None,
    class_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    input_names: Sequence[str] | None = None,
    name: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    ray: str | None = None,
    verbose: bool = False,
) -> Audit:
    """Find what a model gets wrong, clean and under each threat, and report it on one page.

    Each part takes a sample that suits the model's speed. It is drawn by class, so that a rare class is judged too, and
    its figures are weighted back to the data.

    Args:
        model: With labels for several heads, each is audited. A list gives each head a wrapper of its own.
        threat: One, a list, or a dict by name. The first is audited in full, and is the one that `robust_accuracy`
            is about. The others meet the quick attacks or a sweep, and the result's `threats` has their figures.
        metrics: Names such as "recall", or Keras metrics. By default, all the names that fit the task.
        require: The limit that each metric must meet beyond doubt, which then decides `status`. "recall" must hold on
            clean inputs and under every threat, "clean_recall" on clean ones, "robust_recall" under the first threat,
            and "linf_recall" under the one of that name. "recall[fraud]" is about one class.
        reference: Training inputs, for surprise and the range criteria.
        slices: Metadata with a row for each input, in order, as a data frame or a dict of columns. The result lists the
            values and ranges on which the model is weak. By default a table's own columns are used.
        time_limit: Seconds, once a dataset has been read. It makes the samples smaller and never the attacks weaker.
            "auto" is 120, or with `require` no limit, as None is.
        first_share: The share of the time limit that the first of several threats may take. The others get the rest.
        plan: Fixes sizes instead: the inputs "measured", "attacked", on the "curve" and of the "reference", the
            candidates to "fuzz", the survivors to have "certified",
            the attacks' "effort" from 0 to 4, and the masking "checks", 0 or 1. Under the name
            of a further threat, it gives that threat's inputs. An earlier audit's `plan`, with `time_limit=None`,
            repeats it.
        class_names: What the page calls each class, or a task's outputs, its labels or the classes of its masks. For
            several heads, a dict of such lists.
        input_names: What the page calls each input.
        name: What the page calls the model.
        ray: "local", or a Ray cluster's address, for the attacks. To use its speed, raise the sizes with `plan`.

    Returns:
        An `Audit`.

    Example:
        ```python
        report = kc.audit(model, x, y, threat, time_limit=10)
        report.status, report.verdict, report.slices, report.suspect_labels
        report.save("report.html")
        ```
    """
    threats, share = named_threats(threat), real_number("first_share", first_share, 0.1, 1)
    limit: Any = (None if require else _SECONDS) if time_limit == "auto" else time_limit
    run = RunContext(limit, seed, verbose, connected(ray))
    with warnings_collected() as doubts:
        # A threat that knows the columns reads the data for all.
        encoding = next(filter(None, (one.encoding for one in threats.values())), None)
        x = x if encoding else frames.in_order_for(keras_model(first_of(model)), data.unpack(reference)[0], x)
        source = Source(first_of(model), x, y, encoding)
        for argument, given in (("slices=", slices), ("input_names=", input_names)):
            if given is not None:
                source.check_joinable(argument)
        heads = heads_of(model, source)
        if reference is not None:
            most = Planner(run, plan or {}, threats).most("reference")
            training = Source(first_of(model), reference, None, encoding).sample(most, run.seed)[0]
    asked = _Asked(threats, isinstance(threat, Sequence), metrics, require, slices, plan or {}, name, limit, share)
    records, audited = [], []
    for head, spec in heads.items():
        with warnings_collected() as own:
            problems = {key: Problem(spec, source, None, one, batch_size=batch_size) for key, one in threats.items()}
            names = of_head(class_names, head), input_names
            audited.append(_Head(head, problems, asked, run, names, None if reference is None else training))
        doubts += own
    for key, error in audited[0].unfit.items():
        if all(key in one.unfit for one in audited):
            raise error
    if data.is_stream(x) or data.is_stream(reference):  # a large folder may take longer to read than the time limit
        run.resume_from(Cost())
    run.limit /= len(heads)
    for one in audited:
        records.append(one.decided(doubts))
        run.resume_from(Cost())
        run.stop_reason = "interrupted" if run.stop_reason == "interrupted" else None
    records.sort(key=lambda record: [FAILED, INCONCLUSIVE, PASSED].index(status_of(conditions.rulings(record))))
    result = Audit(records[0].replace(heads=records[1:]), _threats=threats)
    # A column that could not be tested casts no doubt on the figures, so the record has it as a note.
    for message in [*result.warnings, *audited[0].untested]:
        warn(message)
    return result


@dataclass(frozen=True)
class _Asked:
    """The arguments of `audit` that all heads share."""

    threats: dict[str, ThreatModel]
    listed: bool
    metrics: Any
    require: Any
    slices: Any
    plan: dict[str, int]
    name: str | None
    time_limit: float | None
    first_share: float


class _Head:
    """One head's sample. It is drawn and checked before the time is spent on any head."""

    def __init__(
        self, name: str, problems: dict[str, Problem], asked: _Asked, run: RunContext, names: Any, reference: Any
    ) -> None:
        asked = dataclasses.replace(asked, threats={key: check_threat(one.threat) for key, one in problems.items()})
        self._name, self._problems, self._asked, self._run, self._reference = name, problems, asked, run, reference
        self._problem = problem = next(iter(problems.values()))
        # A first threat that has a mean accuracy is swept too.
        self._others = {key: one for at, (key, one) in enumerate(asked.threats.items()) if at or is_averaged(one)}
        metrics, first = Metrics(problem, asked.metrics), problem.source.first
        self._is_gate = bool(asked.require) and asked.time_limit is None
        self._values = sum(array[:1].size for array in tree.flatten(first.x))
        for one in problems.values():
            one.check_mask()
        most = max(Planner(run, asked.plan, self._others).most("measured"), self._most(*_GATE_MEASURED))
        by_class = first.y is not None and 0 < problem.classes <= _MOST_CLASSES
        classes = (lambda chunk: problem.objective.labels(chunk.y, chunk.indices)) if by_class else None
        drawn, totals = problem.source.sample(most, run.seed, classes=classes)
        self._checked = {key: one.checked(drawn) for key, one in problems.items()}
        rows, total = next(iter(self._checked.values())), int(totals.sum())
        self._metadata = metadata_of(asked.slices, problem.source.x, total)
        if rows.y is None:
            clean_pass.check_classifies(problem)
            if asked.require or asked.metrics or asked.slices is not None:
                what = "Requirements" if asked.require else "Metrics" if asked.metrics else "Slices"
                raise InputError(f"{what} need labels, to tell where the model is wrong. Give labels.")
        class_names, input_names = problem.names(*names)
        names = Names(class_names, problem.classes or problem.objective.parts, input_names, total, rows.indices)
        self._require, self.unfit = conditions.requirements(asked.require, metrics, asked.threats, names.classes)
        self._sample = functools.partial(
            Sample, rows, total, totals if by_class else (), metrics.given(drawn), names, metrics
        )
        self.untested = [] if asked.slices is None else untested_columns(self._metadata)

    def _most(self, rows: int, values: int) -> int:
        return min(rows, values // self._values) if self._is_gate else 0

    def decided(self, warnings: list[str]) -> Record:
        """A gate attacks more inputs until its requirements are decided, or it has taken the most that it may."""
        available, given = self._sample().rows.size, self._asked.plan
        record = self._record(({"measured": available} if self._is_gate else {}) | given, warnings)
        most, first = min(self._most(*_GATE_ATTACKED), available), record.settings.first
        while not self._run.stop_reason and (open_ := conditions.want_more_inputs(record)):
            plan, parts = record.settings.plan, {"attacked" if under == first else under for under in open_}
            larger = {part: min(4 * plan[part], most) for part in parts - set(given) if 0 < plan[part] < most}
            if not larger:
                break
            again = {part: size for part, size in plan.items() if part not in ("certified", "checks")}
            record = self._record(again | larger | given, warnings)
        return record

    def _record(self, plan: dict[str, int], warnings: list[str]) -> Record:
        run, asked, sample = self._run, self._asked, self._sample()
        schedule = Planner(run, plan, self._others)
        as_given = asked.threats, asked.name, asked.time_limit, asked.listed, asked.slices is not None, self._require
        stages = Stages(Evaluator(self._problem, run), schedule, sample, self._name, *as_given)
        with warnings_collected() as own:
            with run.within(asked.first_share if self._others else 1):
                stages.attack_quickly()
                stages.measure(self._reference, self._metadata)
                stages.try_other_budgets()
                stages.measure_flatness()
                stages.fuzz()
                stages.rank_features()
                # A task's metric needs each input's worst point, so a proof must not spare any the attacks.
                for stage in (stages.prove, stages.attack_survivors)[:: -1 if self._problem.objective.metric else 1]:
                    stage()
                stages.finish_curve()
                stages.keep_finished()
                stages.conclude()
            rest = OtherThreats(self._problems, self._checked, sample, run, schedule)
            # Data that does not fit is mended first.
            stages.further = rest.measure({} if stages.near_chance and not self._require else self._others)
        return Record.of(
            stages,
            near_chance=stages.near_chance,
            warnings=list(dict.fromkeys([*stages.verdict.warnings, *rest.warnings, *warnings, *own])),
            doubts=list(dict.fromkeys(stages.doubts + rest.doubts)),
            notes=stages.clean.notes + stages.notes + self.untested,
            stop_reason=run.stop_reason or stages.verdict.stop_reason,
            cost=run.cost,
        )
