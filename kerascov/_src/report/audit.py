"""`audit`: every measurement of a model, sized to a time budget."""

from collections.abc import Mapping, Sequence
from typing import Any

from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, real_number, warn, warnings_collected
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, is_averaged, named_threats
from kerascov._src.report import data_checks
from kerascov._src.report.gallery import Names
from kerascov._src.report.other_threats import OtherThreats
from kerascov._src.report.record import Record
from kerascov._src.report.result import Audit
from kerascov._src.report.schedule import Planner
from kerascov._src.report.slices import metadata_of, untested_columns
from kerascov._src.report.stages import Call, Stages
from kerascov._src.search.evaluation.evaluator import Evaluator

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
            data_checks.check_classifies(problem)
        class_names, input_names = problem.names(class_names, input_names)
        names = Names(class_names, problem.classes or problem.objective.parts, input_names, total, sample.indices)
        metadata = metadata_of(slices, x, total)
        if slices is not None and sample.y is None:
            raise InputError("Slices need labels, to tell where the model is wrong. Give labels, or leave slices out.")
        if reference is not None:
            reference = Source(model, reference, None, encoding).sample(schedule.most("reference"), run.seed)[0]
        if streamed:  # a large folder may take longer to read than the whole time limit
            run.resume_from(Cost())
        call = Call(name, threats, isinstance(threat, Sequence), slices is not None, time_limit)
        stages = Stages(call, Evaluator(problem, run), schedule, sample, total, names)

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
