"""`kerascov audit`."""

from pathlib import Path
from typing import Annotated

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import (
    THREATS,
    AsJson,
    DataOptions,
    DataPath,
    Eps,
    ModelFile,
    Norm,
    Ray,
    Reference,
    Seed,
    TaskOptions,
    ThreatOptions,
    WithExamples,
)
from kerascov._src.core.errors import InputError, one_of


def audit(
    model: ModelFile,
    data: DataPath,
    reading: DataOptions,
    judging: TaskOptions,
    changing: ThreatOptions,
    threat: Annotated[
        list[str] | None,
        typer.Option(
            help="linf, l2, corruptions, spatial, occlusion, table or text; may be repeated. "
            "The first is audited in full.",
            show_default="table or text if the model takes those, else that of --norm and for images their three",
        ),
    ] = None,
    eps: Eps = None,
    norm: Norm = "linf",
    out: Annotated[
        list[Path] | None,
        typer.Option(help="An .html, .md, .json or .csv file; may be repeated.", show_default="report.html"),
        paths.Output(".html", ".md", ".json", ".csv"),
    ] = None,
    with_examples: WithExamples = False,
    min_robust_accuracy: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit with 1 below this share, under the first threat.")
    ] = None,
    min_class_accuracy: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Exit with 1 if any class's clean accuracy is beyond doubt below this share."),
    ] = None,
    compare: Annotated[Path | None, typer.Option(help="An earlier audit's .json, to show beside this one.")] = None,
    fail_if_worse: Annotated[
        bool,
        typer.Option(
            "--fail-if-worse",
            help="Exit with 1 if accuracy has fallen since --compare, whose sizes and seed replace the time limit.",
        ),
    ] = False,
    slices: Annotated[
        Path | None, typer.Option(help="A CSV file of metadata, with a row for each input or a column of file names.")
    ] = None,
    slices_out: Annotated[Path | None, typer.Option(help="A .csv of the weak slices."), paths.Output(".csv")] = None,
    suspects_out: Annotated[
        Path | None, typer.Option(help="A .csv of the suspect labels."), paths.Output(".csv")
    ] = None,
    reference: Reference = None,
    time_limit: Annotated[float, typer.Option(min=0, help="Seconds, once the data is read. 0 is no limit.")] = 120,
    plan: Annotated[
        str, typer.Option(help="Fixed sizes, such as effort=4 or attacked=1000, with commas.", show_default=False)
    ] = "",
    ray: Ray = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Attack, measure and fuzz a model, print the verdict, and write a report."""
    outputs = out or [Path("report.html")]
    tables = {table: path for table, path in (("slices", slices_out), ("suspect_labels", suspects_out)) if path}
    if not out:
        paths.writes(outputs[0], [".html"])
    if fail_if_worse and compare is None:
        raise InputError("--fail-if-worse needs an earlier audit. Give its .json file with --compare.")
    sizes, named = _plan(plan), _threat_names(threat, changing, eps)
    console.load_backend_quietly()
    from kerascov._src.cli import gates, repairs
    from kerascov._src.cli.inputs import Preprocessor
    from kerascov._src.cli.threats import prepare, suiting, threat_named
    from kerascov._src.io import metadata
    from kerascov._src.report.audit import FIRST_SHARE
    from kerascov._src.report.audit import audit as audit_of
    from kerascov._src.report.result import Audit, not_compared, of_command

    before = compare and Audit.load(compare)
    if before and fail_if_worse:  # the same inputs and the same attacks, or a fall may be the machine's
        sizes, time_limit = {"certified": 0} | before.plan | sizes, 0
        seed = before.to_dict()["settings"]["seed"]
    preprocessor = Preprocessor(model, reading, seed, task=judging)
    preprocessor.ordered_by = reference
    asked, own = changing.asked_for(eps), preprocessor.records.threat
    first = named or [name for name in ("table", "text") if name in asked] or [own or norm]
    if own or first != [norm]:
        changing.check_used(first, eps)
    prepare(first, preprocessor)
    found = preprocessor.read(data, sampled=True)
    gated = fail_if_worse or (min_robust_accuracy, min_class_accuracy) != (None, None)
    if found.y is None and gated:
        raise InputError(
            f"{data} has no labels, so even a constant model would pass the gate. Give them with --labels."
        )
    others = [] if named or first != [norm] else suiting(found.x.shape[1:], preprocessor, changing)
    if "measured" in sizes:  # a whole plan repeats a run, which had only the threats that it names
        others = [name for name in others if name in sizes or name in asked]
    known = preprocessor.reference(data, reference)
    typical = found.x if known is None else known
    threats = {name: threat_named(name, preprocessor, changing, typical, eps) for name in [*first, *others]}
    if "table" in threats and known is None:
        preprocessor.records.check(found.x, data, threats["table"].categories)
    if before and fail_if_worse:
        sizes = {part: size for part, size in sizes.items() if part in threats or part not in before.threats.index}
    result = audit_of(
        preprocessor.model,
        found.x,
        found.y,
        threats,
        reference=known,
        slices=slices and metadata.read(slices, found),
        # Threats that nobody asked for must not weaken the attacks behind a gate.
        first_share=1 if min_robust_accuracy is not None and not named else FIRST_SHARE,
        time_limit=time_limit or None,
        plan=sizes,
        class_names=preprocessor.class_names,
        input_names=found.names,
        name=model.name,
        seed=seed,
        ray=ray,
        verbose=True,
    )
    fixed = ",".join(f"{part}={size}" for part, size in result.plan.items())
    command = repairs.this_command("--time-limit=0", f"--plan={fixed}")
    training = reference or (data if known is not None else None)
    suggested = repairs.commands(model, data, training, (reading, judging), changing, list(threats), eps)
    result = of_command(result, command, suggested, preprocessor.doubts)
    outputs = [paths.destination(path, result.stop_reason) for path in outputs]
    if before:
        warned, result = result.warnings, before.compare(result)
        for message in result.warnings[len(warned) :]:
            console.note(f"Warning: {message}")
    for path in outputs:
        result.save(path, examples=with_examples)
    outputs += [result.save(paths.destination(path, result.stop_reason), table) for table, path in tables.items()]
    failures = gates.failures(result, min_robust_accuracy, min_class_accuracy, fail_if_worse)
    unknown = not_compared(result) if fail_if_worse and not failures else None
    passed = not (failures or unknown) if gated else None
    attacks = "".join(
        f"\n  {s['attack']} broke {s['broken']:,} of {s['attacked']:,}"
        for s in result.to_dict()["robustness"]["stages"]
    )
    text = f"{result!r}\nAttacks:{attacks or ' none'}\nWrote {', '.join(map(str, outputs))}."
    console.finish(as_json, {**result.to_dict(with_examples), "passed": passed}, text, result.stop_reason)
    if unknown:
        raise InputError(unknown)
    console.fail_gate(failures)


def _threat_names(given: list[str] | None, changing: ThreatOptions, eps: str | None) -> list[str]:
    listed = (name.strip() for text in given or () for name in text.split(","))
    names = list(dict.fromkeys(one_of("--threat", name, THREATS) for name in listed))
    if len(budgeted := [name for name in names if name in ("linf", "l2", "table")]) > 1:
        raise InputError(f"--eps gives one budget, so {' and '.join(budgeted)} need an audit each.")
    if names:
        changing.check_used(names, eps)
    return names


def _plan(text: str) -> dict[str, int]:
    try:
        return {part.strip(): int(size) for part, size in (item.split("=") for item in text.split(",") if item)}
    except ValueError:
        raise InputError(f"--plan has the form attacked=1000,effort=4; got {text!r}.") from None
