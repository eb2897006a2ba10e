"""`kerascov harden`."""

import contextlib
import dataclasses
import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import kerascov as kc
from kerascov._src import cli
from kerascov._src.cli import options, output
from kerascov._src.cli.options import option
from kerascov._src.core.errors import InputError
from kerascov._src.core.judgement import FAILED
from kerascov._src.core.storage import atomic

_HELD_OUT = 1000
_OF_THE_RECIPE = {"stride", "scale", "mean", "std", "fit", "resize", "upright", "bgr", "labels"}


def _take_flags(context: typer.Context, audit: Path | None) -> Path | None:
    """The flags that the audit was run with become the defaults. `Audit.load` says what is wrong with a bad file."""
    groups = options.DataOptions, options.TaskOptions, options.ThreatOptions
    known = {"eps", *(field.name for group in groups for field in dataclasses.fields(group))} - _OF_THE_RECIPE
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(audit.read_bytes()) if audit else {}
        about, commands = stored["model"], stored["settings"].get("commands", {})
        flags = {"output": about.get("output"), "threshold": ",".join(map(str, np.ravel(about.get("threshold") or [])))}
        context.default_map = {name: value for name, value in flags.items() if value}
        for word in shlex.split(" ".join([commands["harden"], *commands["threats"].values()])):
            flag, _, value = word.partition("=")
            if (name := flag.removeprefix("--").removeprefix("no-").replace("-", "_")) in known and flag[:2] == "--":
                context.default_map[name] = value or not flag.startswith("--no-")
    return audit


def harden(
    model: options.ModelFile,
    data: options.DataPath,
    reading: options.DataOptions,
    judging: options.TaskOptions,
    changing: options.ThreatOptions,
    audit: Annotated[
        Path | None,
        option("An audit's .json. All its findings are repaired.", flags="--from", callback=_take_flags, is_eager=True),
    ] = None,
    threat: Annotated[
        list[str] | None,
        option(
            "Without --from: any of those of kerascov audit; may be repeated.",
            default="the one that suits the data, else that of --norm",
        ),
    ] = None,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    out: Annotated[Path, option("Where to save the hardened copy."), output.Output(".keras")] = Path("hardened.keras"),
    validation: Annotated[
        Path | None,
        option("Labelled data that chooses the best round.", default="a tenth of DATA, 1,000 at most"),
    ] = None,
    test: Annotated[
        Path | None,
        option(
            "Labelled data on which the two models are compared at the end.",
            default="DATA's test part, the audited data, or another tenth",
        ),
    ] = None,
    target: Annotated[float | None, option("Stop at this robust accuracy.", min=0, max=1)] = None,
    rounds: Annotated[int, option("The most rounds of generating, selecting and retraining.", min=1)] = 4,
    updates: Annotated[
        int | None,
        option("Batches of 50 per round.", min=1, default="about three passes over the data"),
    ] = None,
    clipped: Annotated[bool, option("Select by the clipped FOL of RobOT's paper.", flags="--clipped")] = False,
    max_clean_drop: Annotated[
        float | None,
        option(
            "The loss of clean accuracy that you accept, such as 0.02.", min=0, max=1, default="what the gain is worth"
        ),
    ] = None,
    max_class_drop: Annotated[
        float | None,
        option("The clean accuracy that any one class may lose.", min=0, max=1, default="0.1"),
    ] = None,
    balanced: Annotated[bool, option("Weigh all classes alike, however rare.", flags="--balanced")] = False,
    certified: Annotated[bool, option("Train on bounds, for kerascov certify.", flags="--certified")] = False,
    checkpoint: Annotated[
        Path | None, option("An .npz written each round, to resume from."), output.Output(".npz")
    ] = None,
    time_limit: options.TimeLimit = None,
    seed: options.Seed = 0,
) -> None:
    """Retrain a copy of the model, to repair what an audit found.

    Of split DATA, only the training part is learnt from.
    """
    from kerascov._src.problem.checks import refuse_black_box
    from kerascov._src.problem.recipe import declared, store
    from kerascov._src.report.audit import declared_in, record_of, with_threats
    from kerascov._src.train.repair import check_same_model

    report = audit and kc.Audit.load(audit)
    subject = cli.subject.open_model(model, reading, judging)
    refuse_black_box(subject.judged, "harden", "weights")
    commands = record_of(report).settings.commands if report else {}
    if report:
        check_same_model(report, subject.model)
        subject = dataclasses.replace(subject, carried=declared_in(report).recipe or subject.carried)
        names = list(commands.get("threats", ()))
        if threat or (not names and (eps or changing.asked_for())):
            raise InputError("--from brings the audit's threats. Leave out --threat and its flags, or --from.")
    else:
        usual = [cli.inputs.usual_threat(subject, data, eps, norm)]
        names = changing.named(threat, eps) or list(changing.asked_for(eps, usual)) or usual
    changing.check_used(names, eps)
    cli.threats.check_apply(names, subject)
    second = (validation, cli.inputs.TEST_FIRST) if validation else None
    inputs = cli.inputs.open_inputs(
        subject, data, cli.inputs.TRAIN_FIRST, reference=second, labelled=(True, True), under=names
    )
    given = inputs.reference
    tested = _read_test(inputs, data, test, None, names) if test else None
    if not test and not (validation and _is_within(validation, data)):
        with contextlib.suppress(InputError):  # it has no test part
            tested = _read_test(inputs, data, data, None, names)
        tested = None if tested and (len(tested) == len(inputs.data) or not tested.labels_at) else tested
    if not tested and report and report.labels == "given" and (audited := _audited(commands, data, validation)):
        tested = _read_test(inputs, data, audited, commands.get("labels"), names)
        tested = tested if len(tested) == record_of(report).accuracy.of_ else None  # else the path is another's now
    for path, part in ((data, inputs.data), (validation, given), (test, tested)):
        if part is not None and part.labels_at is None and judging.name() != "anomaly":
            way = "Give them with --labels." if path is data else "Give a file or a folder that holds them too."
            raise InputError(f"{path} has no labels, which training needs. {way}")
    if tested is None and validation and validation.samefile(data) and given and len(given) == len(inputs.data):
        train, given = _split(inputs, [given], seed)  # no input is left that chose nothing
    else:
        train, given, tested = _split(inputs, [given, tested], seed)
    alone = dataclasses.replace(inputs, reference=None)
    threats = {name: cli.threats.threat_named(name, alone, changing, eps) for name in names}
    done = kc.harden(
        subject.judged,
        train.packed(),
        given.packed(),
        with_threats(report, threats) if report else threats,
        target,
        test_data=tested and tested.packed(),
        clipped=clipped,
        rounds=rounds,
        updates=updates,
        max_clean_drop=max_clean_drop,
        max_class_drop=max_class_drop,
        class_names=inputs.class_names,
        time_limit=time_limit or None,
        checkpoint=checkpoint,
        seed=seed,
        class_weight="balanced" if balanced else None,
        retraining="certified" if certified else "adversarial",
    )
    lines, swept = [done.verdict], {}
    for when, table in (("before", done.before), ("after", done.after)):
        if table is not None:
            swept[when] = output.picked(table, "seen_accuracy", "unseen_accuracy")
            if table.unseen_accuracy is not None:
                figures = f"{table.seen_accuracy:.1%} on the kinds trained on, and {table.unseen_accuracy:.1%}"
                lines.append(f"Mean accuracy {when}: {figures} on the others.")
    written = None
    if done.best_round or not out.exists() or done.stop_reason == "interrupted":  # which is saved beside it
        written = output.destination(out, FAILED if done.status == FAILED else done.stop_reason)
        with atomic(written) as draft:
            done.model.save(draft)
            store(declared(done.model), draft)
    kept = f"round {done.best_round}" if done.best_round else "the model as it was"
    result = f"saved {kept} to {written}" if written else f"left {out} as it was"
    lines.append(f"Stopped ({done.stop_reason}), and {result}.")
    shown = "round", "clean_accuracy", "robust_accuracy", "certified_accuracy", "metrics", "under", "objection"
    summary = output.picked(done, "best_round", "stop_reason", "status", "verdict", "warnings") | swept
    summary |= {"out": written, "history": [output.picked(one, *shown) for one in done.history]}
    summary["changes"] = None if done.changes is None else done.changes.to_dict("records")
    output.finish(summary, "\n".join(lines), done.stop_reason)
    if done.status == FAILED:
        raise typer.Exit(output.FAILED_GATE)


def _is_within(path: Path, other: Path) -> bool:
    return path.resolve().is_relative_to(other.resolve())


def _audited(commands: dict[str, Any], data: Path, validation: Path | None) -> Path | None:
    """The audit's data, if it is still there and this run does not use it."""
    if "data" not in commands or not (path := Path(commands["data"])).exists() or _is_within(path, data):
        return None
    return None if validation and (_is_within(path, validation) or _is_within(validation, path)) else path


def _read_test(inputs: Any, data: Path, path: Path, labels: str | None, under: list[str]) -> Any:
    """By the recipe of the training `data`, and with its columns. Of that data itself, the test part."""
    flags = dataclasses.replace(inputs.subject.options, labels=labels and Path(labels))
    subject = dataclasses.replace(inputs.subject, options=flags, carried=inputs.recipe)
    if path is data:
        return cli.inputs.open_inputs(subject, path, ("test",), under=under).data
    beside = (data, cli.inputs.TRAIN_FIRST) if path.suffix.lower() == ".csv" else None
    return cli.inputs.open_inputs(subject, path, reference=beside, under=under).data


def _split(inputs: Any, others: list[Any], seed: int) -> list[Any]:
    """The rows to train on, and the `others`. One that is missing is held out of the training data."""

    def shuffled(data: Any) -> Any:
        return data.part(np.random.default_rng(seed).permutation(len(data)))

    # Files come sorted by class, and a stream is not shuffled later.
    is_mixed = not inputs.spacing and (inputs.data.all_names or any(one is None for one in others))
    train = shuffled(inputs.data) if is_mixed else inputs.data
    count, parts = int(np.clip(len(train) // 10, 1, _HELD_OUT)), []
    for purpose, flag, part in zip(("choose a round", "test it"), ("--validation", "--test"), others, strict=False):
        if part is None:
            if inputs.spacing:  # the latest windows, which share no reading with those that are left
                (gap, step), start = inputs.spacing, len(train) - len(inputs.data) // 10
                train, part = train.part(slice(max(start - gap + 1, 0))), train.part(slice(start, None, step))
            else:
                train, part = train.part(slice(count, None)), train.part(slice(count))
            output.note(
                f"Held out {len(part):,} inputs to {purpose}. If the model was trained on them, losses will look "
                f"larger than they are, so give {flag} if you can."
            )
            if inputs.subject.records.text:  # messages repeat, and one that was trained on would flatter the figures
                seen = set(part.x)
                fresh = np.flatnonzero([text not in seen for text in train.x])
                train = train.part(fresh) if len(fresh) else train
        elif part.all_names:
            part = shuffled(part)
        parts.append(part)
    return [train, *parts]
