"""`kerascov audit` and `kerascov compare`."""

import dataclasses
import re
import shlex
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

import kerascov as kc
from kerascov._src import cli
from kerascov._src.cli import options, output
from kerascov._src.cli.options import option
from kerascov._src.core.errors import InputError
from kerascov._src.core.judgement import PASSED

_REPORT = output.Output(".html", ".md", ".json", ".csv")
_REPORT_FORMS = "The page as .html, its summary as .md, every figure as .json, or a .csv of inputs; may be repeated."
_COMPARED_VALUES = 30_000_000
_Metrics = Annotated[str | None, option("The metrics to judge, such as recall,auc.", default="all that fit the task")]
_LeastLoss = Annotated[
    str | None,
    option(
        "The loss that you accept: a share such as 0.02, or accuracy=0.04,recall=0.1.",
        default="half a point, or a quarter of the error",
    ),
]


def audit(
    model: options.ModelFile,
    data: options.DataPath,
    reading: options.DataOptions,
    judging: options.TaskOptions,
    changing: options.ThreatOptions,
    threat: Annotated[
        list[str] | None,
        option(
            "linf, l2, corruptions, spatial, occlusion, sensor_faults, audio, table or text; may be repeated. "
            "The first is audited in full. Images get linf, corruptions, spatial and occlusion by default.",
            default="what suits the data",
        ),
    ] = None,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    out: Annotated[list[Path] | None, option(_REPORT_FORMS, default="report.html"), _REPORT] = None,
    with_examples: options.WithExamples = False,
    metrics: _Metrics = None,
    require: Annotated[
        list[str] | None,
        option(
            'A gate such as "recall>=0.8" or "clean_mae<=3"; may be repeated. '
            "Exit with 1 if it fails, and with 2 if it is not shown to hold."
        ),
    ] = None,
    min_robust_accuracy: Annotated[
        float | None, option("The gate robust_accuracy>=SHARE, under the first threat.", min=0, max=1)
    ] = None,
    min_class_accuracy: Annotated[
        float | None,
        option("The gate clean_worst_class_accuracy>=SHARE.", min=0, max=1),
    ] = None,
    compare: Annotated[Path | None, option("An earlier audit's .json, to show beside this one.")] = None,
    fail_if_worse: Annotated[
        bool,
        option(
            "A gate: no figure is worse than in --compare, whose sizes and seed replace the time limit.",
            flags="--fail-if-worse",
        ),
    ] = False,
    least_loss: _LeastLoss = None,
    slices: Annotated[
        Path | None,
        option("A CSV file of metadata to find weak slices in, with a row for each input or a column of file names."),
    ] = None,
    slices_out: Annotated[Path | None, option("A .csv of the weak slices."), output.Output(".csv")] = None,
    suspects_out: Annotated[Path | None, option("A .csv of the suspect labels."), output.Output(".csv")] = None,
    reference: options.Reference = None,
    time_limit: Annotated[
        float | None,
        option("Seconds, once the data is read. 0 is no limit.", min=0, default="120, or 0 for a gate"),
    ] = None,
    plan: Annotated[
        str,
        option(
            "Fixed sizes, such as attacked=1000,effort=4: the inputs measured, attacked, certified, on the curve "
            "or of the reference, the candidates to fuzz, the attacks' effort (0 to 4), and masking checks (0 or 1).",
            default=False,
        ),
    ] = "",
    ray: options.Ray = None,
    seed: options.Seed = 0,
) -> None:
    """Attack, measure and fuzz a model, print the verdict, and write a report."""
    from kerascov._src.io import metadata
    from kerascov._src.report import wording
    from kerascov._src.report.audit import declared_in, of_command

    outputs = out or [Path("report.html")]
    tables = {table: path for table, path in (("slices", slices_out), ("suspect_labels", suspects_out)) if path}
    if not out:
        output.writes(outputs[0], [".html"])
    if (fail_if_worse or least_loss) and compare is None:
        flag = "--fail-if-worse" if fail_if_worse else "--least-loss"
        raise InputError(f"{flag} needs an earlier audit. Give its .json file with --compare.")
    minima = {"robust_accuracy": min_robust_accuracy, "clean_worst_class_accuracy": min_class_accuracy}
    limits = {key: least for key, least in minima.items() if least is not None} | limits_in(require or ())
    accepted = _accepted(least_loss)
    sizes, named = _plan(plan), changing.named(threat, eps)
    before = kc.Audit.load(compare) if compare else None
    if before and fail_if_worse:  # the same inputs and the same attacks, or a fall may be the machine's
        sizes, time_limit = {"certified": 0} | before.plan | sizes, 0
        seed = before.to_dict()["settings"]["seed"]
    subject = cli.subject.open_model(model, reading, judging, declared_in(before) if before else None)
    asked = changing.asked_for(eps, [usual := cli.inputs.usual_threat(subject, data, eps, norm)])
    first = named or [name for name in asked if name not in options.IMAGE_THREATS] or [usual]
    if first != [norm]:
        changing.check_used(first, eps)
    cli.threats.check_apply(first, subject)
    second = cli.inputs.training_part(data, reference)
    inputs = cli.inputs.open_inputs(subject, data, reference=second, under=first)
    gated = fail_if_worse or bool(limits)
    if gated:
        inputs.data.need_labels(data, "so even a constant model would pass the gate")
    others = [] if named or first != [norm] else cli.threats.suiting(inputs, changing)
    if "measured" in sizes:  # a whole plan repeats a run, which had only the threats that it names
        others = [name for name in others if name in sizes or name in asked]
    elif limits:  # a gate is about the threats that the user chose
        others = [name for name in others if name in asked]
    threats = {name: cli.threats.threat_named(name, inputs, changing, eps) for name in [*first, *others]}
    if "table" in threats and inputs.reference is None:
        subject.records.check(inputs.data.x, data, threats["table"].categories)
    if before and fail_if_worse:
        sizes = {part: size for part, size in sizes.items() if part in threats or part not in before.threats.index}
    result = kc.audit(
        subject.judged,
        *inputs.data.fed(),
        threats,
        reference=inputs.reference and inputs.reference.fed()[0],
        slices=slices and metadata.read(slices, len(inputs.data), inputs.data.all_names),
        metrics=cli.subject.listed(metrics),
        require=limits,
        time_limit="auto" if time_limit is None else time_limit or None,
        plan=sizes,
        class_names=inputs.class_names,
        input_names=inputs.data.all_names,
        name=model.name,
        seed=seed,
        ray=ray,
        verbose=True,
    )
    fixed = ",".join(f"{part}={size}" for part, size in result.plan.items())
    training = reference or (data if inputs.reference else None)
    flags = _reading_flags(reading, inputs.recipe, with_labels=training == data) + _flags(judging)
    suggested = {
        "audit": _this_command(),
        "way_out": output.way_out(),
        "harden": shlex.join([*_harden(model, training), *flags]),
        "threats": {name: _against(name, changing, eps) for name in threats},
        "data": str(data),
        "labels": reading.labels and str(reading.labels),
    }
    outputs = [output.destination(path, result.stop_reason) for path in outputs]
    if saved := next((path for path in outputs if path.suffix.lower() == ".json"), None):
        labels = _flags(reading, ["labels"]) if training == data else []
        suggested["repair"] = shlex.join([*_harden(model, training), "--from", _as_argument(str(saved)), *labels])
    result = alone = of_command(result, _this_command("--time-limit=0", f"--plan={fixed}"), suggested)
    if before:
        warned, result = result.warnings, before.compare(result, least_loss=accepted)
        for message in result.warnings[len(warned) :]:
            output.note(f"Warning: {message}")
    for path in outputs:
        result.save(path, examples=with_examples)
    outputs += [result.save(output.destination(path, result.stop_reason), table) for table, path in tables.items()]
    # An earlier audit that is only shown does not decide the gate.
    judged = result if fail_if_worse else alone
    attacks = "".join(
        f"\n  {wording.attack(s['attack'])} broke {s['broken']:,} of {s['attacked']:,}"
        for s in result.to_dict()["robustness"]["stages"]
    )
    text = f"{result!r}\nAttacks:{attacks or ' none'}\nWrote {', '.join(map(str, outputs))}."
    output.finish(
        {**result.to_dict(with_examples), "passed": judged.status == PASSED if gated else None},
        text,
        result.stop_reason,
    )
    if gated:
        output.gate(judged.status, judged.reasons)


def limits_in(given: Iterable[str]) -> dict[str, float]:
    from kerascov._src.report.conditions import is_an_error

    limits = {}
    for text in given:
        if not (found := re.fullmatch(r"\s*(.+?)\s*([<>])=?\s*([^<>=%]+?)\s*(%?)\s*", text)):
            raise InputError(
                f'--require has the form "recall>=0.8", in quotes that keep it from the shell; got {text!r}.'
            )
        key, sign, number, percent = found.groups()
        if (sign == "<") != is_an_error(key):
            raise InputError(
                f'--require {text!r} asks for a worse model. Write "{key}{"<=" if sign == ">" else ">="}{number}".'
            )
        if key in limits or len(values := options.numbers("--require", number)) > 1:
            raise InputError(f"--require takes one limit for {key!r}. Give the flag once for each metric.")
        limits[key] = values[0] / (100 if percent else 1)
    return limits


def _accepted(text: str | None) -> dict[str, float] | None:
    """The name "" stands for all metrics."""
    parts = [item.rpartition("=") for item in text.split(",")] if text else []
    return {name.strip(): options.numbers("--least-loss", loss)[0] for name, _, loss in parts} or None


def _plan(text: str) -> dict[str, int]:
    try:
        return {part.strip(): int(size) for part, size in (item.split("=") for item in text.split(",") if item)}
    except ValueError:
        raise InputError(f"--plan has the form attacked=1000,effort=4; got {text!r}.") from None


def _reading_flags(reading: options.DataOptions, recipe: Any, with_labels: bool) -> list[str]:
    """With the recipe that was found, which other data may not show."""
    reading = reading if with_labels else dataclasses.replace(reading, labels=None)
    if recipe is None or recipe.white is None:
        return _flags(reading)
    found = "scale", "mean", "std", "fit", "resize", "upright", *(["bgr"] if recipe.bgr else [])
    return shlex.split(cli.evidence.flags_of(recipe)) + _flags(reading, vars(reading).keys() - found)


def _against(threat: str, changing: options.ThreatOptions, eps: str | None) -> str:
    budget = [f"--eps={eps}"] if eps is not None and threat in options.BUDGETED else []
    return shlex.join(["--threat", threat, *budget, *_flags(changing, options.FLAGS_OF.get(threat, ()))])


def _harden(model: Path, training: Path | None) -> list[str]:
    """Hardening on the audited inputs would spoil them as a test."""
    words = ["kerascov", "harden", *(_as_argument(str(path)) for path in (model, training or "TRAINING_DATA"))]
    return [*words, "--out=hardened-again.keras"] if model.name == "hardened.keras" else words


def _this_command(*flags: str) -> str:
    """Without any "--", since flags that are added after one would be taken for files."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    return shlex.join(["kerascov", *words[:end], *map(_as_argument, words[end + 1 :]), *flags])


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _flags(group: Any, names: Collection[str] | None = None) -> list[str]:
    """Those that were given, of all or of these names."""
    flags = []
    for field in dataclasses.fields(group):
        value, flag = getattr(group, field.name), field.name.replace("_", "-")
        if value != field.default and (names is None or field.name in names):
            flags.append(f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}")
    return flags


def compare(
    old: Annotated[Path, options.argument(options.MODEL_FORMS, "OLD")],
    new: Annotated[Path, options.argument(options.MODEL_FORMS, "NEW")],
    data: options.DataPath,
    reading: options.DataOptions,
    judging: options.TaskOptions,
    changing: options.ThreatOptions,
    threat: Annotated[
        options.AnyThreat | None,
        option("Attack both models under it too.", default="none, or the one that the flags ask for"),
    ] = None,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    attacks: Annotated[Literal["quick", "standard"], option("How hard each model is attacked.")] = "quick",
    fail_if_worse: Annotated[
        bool,
        option("Exit with 1 if NEW is worse, and with 2 if a large loss is not ruled out.", flags="--fail-if-worse"),
    ] = False,
    metrics: _Metrics = None,
    least_loss: _LeastLoss = None,
    inputs: Annotated[int | None, option("The most inputs to use, drawn by class.", min=1, default="all")] = None,
    out: Annotated[list[Path] | None, option(_REPORT_FORMS), _REPORT] = None,
    with_examples: options.WithExamples = False,
    seed: options.Seed = 0,
) -> None:
    """Test whether NEW is worse than OLD on the same inputs, in any class or metric."""
    from kerascov._src.core.context import RunContext
    from kerascov._src.core.statistics import in_turns, sampler
    from kerascov._src.report.comparing import compared
    from kerascov._src.report.sides import Pair, Side

    accepted = _accepted(least_loss)
    subjects, name = [cli.subject.open_model(path, reading, judging) for path in (old, new)], None
    if threat or eps or changing.asked_for():
        name = changing.only_threat(threat, eps, cli.inputs.usual_threat(subjects[1], data, eps, norm))
        for subject in subjects:
            cli.threats.check_apply([name], subject)
    # Each model gets the data at its own size and scale. Flags that cannot fit both are for the one that needs them.
    unlike = cli.sources.graph_scaling(subjects[0]) != cli.sources.graph_scaling(subjects[1])
    both = [cli.inputs.open_inputs(one, data, under=[name], scaled_by_graph=unlike) for one in subjects]
    both[1].data.need_labels(data, "which tell which model is right")
    threats: Any = [name and cli.threats.threat_named(name, one, changing, eps) for one in both]
    threats = cli.threats.alike(threats, both)
    if name in ("linf", "l2"):
        _check_same_budget(*threats)
    labels, rows = both[1].data.y, sampler(seed).permutation(len(both[1].data))
    by_class = subjects[1].targets is None and labels.ndim == 1 and labels.dtype.kind in "iu" and labels.min() >= 0
    totals = np.bincount(labels) if by_class and inputs and len(np.unique(labels)) <= inputs < len(labels) else ()
    rows = np.sort((rows[in_turns(labels[rows])] if len(totals) else rows)[:inputs])
    run, used = RunContext(None, seed, verbose=True), [one.data.part(rows) for one in both]
    sides = []
    for one, its_threat, path in zip(both, threats, (old, new), strict=True):
        space = one.space if one.is_pixels else None
        sides.append(Side(one.subject.judged, its_threat, run, None, one.class_names, used[1].names, path.name, space))
    size = max(_COMPARED_VALUES // max(one.values for one in used), 1) if used[1].values else len(used[1])
    pairs = zip(*(one.blocks(size) for one in used), strict=True)
    blocks = (((was.x, was.y), (now.x, now.y)) for was, now in pairs)
    result = compared(
        [Pair(sides[0], sides[1])], blocks, attacks, cli.subject.listed(metrics), accepted, used[1].rows, totals
    )
    text = result.verdict
    if out:
        written = [result.save(output.destination(path), examples=with_examples) for path in dict.fromkeys(out)]
        text += f"\nWrote {', '.join(map(str, written))}."
    output.finish(result.to_dict(with_examples) | {"passed": result.status == PASSED if fail_if_worse else None}, text)
    if fail_if_worse:
        output.gate(result.status, result.reasons)


def _check_same_budget(*threats: Any) -> None:
    widths = [np.subtract(*one.bounds[::-1]) for one in threats]
    if np.isfinite(widths).all() and not np.allclose(threats[0].eps / widths[0], threats[1].eps / widths[1]):
        raise InputError(
            "The two models take pixels on different scales, so this --eps is another budget for each. "
            "Give it in grey levels, such as 8/255."
        )
