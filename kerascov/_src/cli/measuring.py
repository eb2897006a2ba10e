"""`kerascov certify`, `sweep`, `select` and `study`."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

import kerascov as kc
from kerascov._src import cli
from kerascov._src.cli import options, output
from kerascov._src.cli.options import option
from kerascov._src.core.errors import InputError
from kerascov._src.core.storage import atomic, save_table

_WORST = 5


def certify(
    model: options.ModelFile,
    data: options.DataPath,
    reading: options.DataOptions,
    judging: options.TaskOptions,
    changing: options.RecordOptions,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    method: Annotated[
        Literal["auto", "ibp", "crown", "complete"],
        option(
            "ibp is the cheapest bound, and crown is tighter. auto runs both and refines them, and complete goes "
            "on until each input is proved or broken."
        ),
    ] = "auto",
    inputs: options.MostInputs = 1000,
    out: Annotated[Path | None, option("A .csv with a row for each input."), output.Output(".csv")] = None,
    examples: Annotated[
        Path | None, option("For complete: an .npz of the counterexamples."), output.Output(".npz")
    ] = None,
    time_limit: options.TimeLimit = None,
    ray: options.Ray = None,
    seed: options.Seed = 0,
) -> None:
    """Prove, for as many inputs as bounds can, that no change within --eps breaks them."""
    from kerascov._src.problem.checks import refuse_black_box

    subject = cli.subject.open_model(model, reading, judging)
    refuse_black_box(subject.judged, "certify", "weights")
    if examples and method != "complete":
        raise InputError("--examples needs --method complete, since bounds alone find no counterexamples.")
    name = "table" if subject.records.fields or "table" in changing.asked_for(eps) else norm
    changing.check_used([name], eps)
    cli.threats.check_apply([name], subject)
    opened = cli.inputs.open_inputs(subject, data, under=[name] if name == "table" else ())
    used, threat = opened.data.sample(inputs, seed), cli.threats.threat_named(name, opened, changing, eps)
    proof = kc.certify(
        subject.judged, *used.fed(), threat, method, time_limit=time_limit or None, ray=ray, verbose=True
    )
    clean = (
        f"{proof.clean_accuracy:.1%} right when clean" if proof.labels == "given" else "its own predictions as labels"
    )
    lines = [
        f"{threat!r} on {proof.inputs:,} inputs, with {clean}:",
        f"  {proof.certified_accuracy:.1%} are proved to hold, and {proof.unknown:,} are unknown.",
        *[f"  {len(proof.indices):,} break on a counterexample."] * (method == "complete"),
        *["  So the figure is exact."] * (not proof.unknown),
        *proof.warnings,
    ]
    if examples is not None:
        examples = output.destination(examples, proof.stop_reason)
        sources = np.asarray(used.names if used.all_names else used.rows)[proof.indices]
        _save_parts(examples, {"x": proof.x, "input": sources})
        lines.append(f"Wrote {examples}.")
    if out is not None:
        out = output.destination(out, proof.stop_reason)
        save_table(out, {"input": used.names if used.all_names else used.rows, **proof.to_frame().to_dict("list")})
        lines.append(f"Wrote {out}.")
    figures = output.picked(proof, "clean_accuracy", "certified_accuracy", "inputs", "unknown", "verdicts", "proved_by")
    figures |= output.picked(proof, "labels", "stop_reason", "warnings") | {"threat": repr(threat)}
    output.finish(figures, "\n".join(lines), proof.stop_reason)


def sweep(
    model: options.ModelFile,
    data: options.DataPath,
    reading: options.DataOptions,
    judging: options.TaskOptions,
    changing: options.ImageOptions,
    threat: Annotated[
        Literal["corruptions", "spatial", "occlusion", "sensor_faults", "audio"] | None,
        option("The family of variations to try.", default="the one that suits the data"),
    ] = None,
    inputs: options.MostInputs = 1000,
    out: Annotated[
        list[Path] | None,
        option("A .csv table or a .png heat map; may be repeated.", default=False),
        output.Output(".csv", ".png"),
    ] = None,
    examples: Annotated[Path | None, option("A .png of one input's variations."), output.Output(".png")] = None,
    time_limit: options.TimeLimit = None,
    ray: options.Ray = None,
    seed: options.Seed = 0,
) -> None:
    """Give the accuracy under every corruption, movement or occlusion of images, or fault of series or sound."""
    subject = cli.subject.open_model(model, reading, judging)
    if own := subject.records.threat:
        raise InputError(
            f"A sweep is for images, series and sound. For this model, run kerascov audit with --threat {own}."
        )
    name = changing.only_threat(threat, None, cli.inputs.usual_threat(subject, data, None, "corruptions"))
    opened = cli.inputs.open_inputs(subject, data, under=[name])
    chosen, used = cli.threats.threat_named(name, opened, changing), opened.data.sample(inputs, seed)
    table = kc.sweep(subject.judged, *used.fed(), chosen, time_limit=time_limit or None, ray=ray, verbose=True)
    if not table.inputs and table.stop_reason != "interrupted":
        raise InputError("The time limit ended the sweep before it had finished one input. Allow more time.")
    frame, written = table.to_frame(), []
    for path in dict.fromkeys(filter(None, [*(out or ()), examples])) if table.inputs else ():
        written.append(output.destination(path, table.stop_reason))
        if path.suffix.lower() == ".csv":
            save_table(written[-1], frame.to_dict("list"))
            continue
        with atomic(written[-1]) as draft:
            (table.plot_examples() if path is examples else table.plot()).savefig(draft, format="png", dpi=120)
    clean = f"{table.clean_accuracy:.1%} clean" if table.labels == "given" else "its own predictions as labels"
    low, high = table.interval
    lines = [
        f"{chosen!r} on {table.inputs:,} inputs, with {clean}:",
        f"  {table.mean_accuracy:.1%} right on average (95% interval: {low:.1%} to {high:.1%})",
        f"  {table.robust_accuracy:.1%} right under all {len(table.variations)} variations",
        *(f"  {name} {was:.4g} clean and {now:.4g} over all variations" for name, (was, now) in table.metrics.items()),
        "Worst:",
        *(f"  {table.accuracy[i]:6.1%}  {table.variations[i]}" for i in np.argsort(table.accuracy)[:_WORST]),
    ]
    if written:
        lines.append(f"Wrote {', '.join(map(str, written))}.")
    names = ("clean_accuracy", "mean_accuracy", "interval", "robust_accuracy", "inputs", "labels", "stop_reason")
    figures = output.picked(table, *names) | {"variations": frame.to_dict("records")}
    figures |= {"threat": repr(chosen), "metrics": table.metrics, "warnings": table.warnings}
    output.finish(figures, "\n".join(lines), table.stop_reason)


def select(
    model: options.ModelFile,
    data: Annotated[Path, options.argument("Findings of fuzz, or data in any form.", "POOL")],
    reading: options.DataOptions,
    judging: options.TaskOptions,
    n: Annotated[int, option("How many to choose.", flags="-n --count", min=1)] = 100,
    by: Annotated[
        Literal["deep_gini", "fol", "zol", "entropy", "margin", "dsa", "lsa", "mdsa"],
        option("The score: uncertainty, a loss (fol, zol), or surprise (dsa, lsa, mdsa)."),
    ] = "deep_gini",
    strategy: Annotated[
        Literal["top", "be_st", "km_st", "diverse", "random"] | None,
        option(
            "top takes the highest scores, be_st both ends, and km_st some of each range. diverse passes over "
            "near-duplicates. By default be_st for fol, else top."
        ),
    ] = None,
    clipped: Annotated[bool, option("Clip fol or zol as RobOT's experiments did.", flags="--clipped")] = False,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    reference: options.Reference = None,
    out: Annotated[
        Path,
        option("A .csv list, or an .npz of the inputs as the model takes them."),
        output.Output(".csv", ".npz"),
    ] = Path("selected.csv"),
    seed: options.Seed = 0,
) -> None:
    """Choose the inputs most worth labelling or retraining on."""
    subject, cases = cli.subject.open_model(model, reading, judging), cli.sources.findings_in(data)
    if by == "fol" and subject.records:
        raise InputError("--by fol needs one array of numbers, and the model takes columns or text. Use --by zol.")
    second = cli.inputs.training_part(data, reference) if by.endswith("sa") else None
    inputs = cli.inputs.open_inputs(subject, data, reference=second)
    threat = None
    if by == "fol":
        threat = cases.threat if cases and cases.threat and eps is None else cli.threats.within_norm(inputs, eps, norm)
    pool, known = cases or inputs.data.packed(), inputs.reference and inputs.reference.fed()[0]
    chosen = kc.selection.select(
        subject.judged, pool, n, by, strategy, threat, reference=known, clipped=clipped, seed=seed
    )
    by = chosen.by  # type: ignore[assignment]
    columns = {"input": inputs.data.part(chosen.indices).names, by: chosen.scores.tolist()}
    columns |= {} if chosen.predicted is None else inputs.label_columns(chosen.predicted, "predicted")
    labels = {} if chosen.y is None else inputs.label_columns(chosen.y)
    if (out := output.destination(out)).suffix.lower() == ".csv":
        save_table(out, columns | labels)
    else:
        _save_parts(out, output.picked(chosen, "x", "y", "x0", "scores", "indices"))
    text = f"Chose {len(chosen):,} of {chosen.pool_size:,} by {by} ({chosen.strategy}). Wrote {out}."
    if judging.name() == "classification":  # other labels are values of the user's records
        columns |= labels
    output.finish({"pool": chosen.pool_size, "strategy": chosen.strategy, "out": out, **columns}, text)


def _save_parts(path: Path, parts: dict[str, Any]) -> None:
    """An .npz file, with an array for each column or input of a part that has several."""
    arrays: dict[str, Any] = {}
    for name, part in parts.items():
        if isinstance(part, dict) or hasattr(part, "columns"):
            arrays |= {f"{name}.{column}": np.asarray(values) for column, values in part.items()}
        elif isinstance(part, list | tuple):
            arrays |= {f"{name}.{at}": values for at, values in enumerate(part)}
        elif part is not None:
            arrays[name] = part
    # NumPy would pickle Python's strings.
    arrays = {name: array.astype(str) if array.dtype.hasobject else array for name, array in arrays.items()}
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)


def study(
    name: Annotated[Literal["yan", "dong", "robot", "cagfuzz"], options.argument("The paper.")],
    reading: options.DataOptions,
    size: Annotated[
        Literal["smoke", "small", "medium", "paper"], typer.Option(help="A minute, 20 minutes, an hour, or days.")
    ] = "small",
    out: Annotated[Path, typer.Option(help="A folder, to resume from too."), output.Output()] = Path("results"),
    dataset: Annotated[
        Literal["mnist", "fashion_mnist", "cifar10", "svhn"] | None,
        typer.Option(help="Downloaded, unless --data has it. By default MNIST, or for smoke a packaged sample."),
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Data with a training and a test part.")] = None,
    model: Annotated[
        list[str] | None, typer.Option(help="A model file, or a name such as vgg16; may be repeated.")
    ] = None,
    eps: Annotated[str | None, typer.Option(help="By default the paper's: 0.3 for MNIST.")] = None,
    norm: options.Norm = "linf",
    criteria: Annotated[str | None, typer.Option(help="Names such as nc,kmnc,nlc.")] = None,
    beside: Annotated[
        list[Path] | None, typer.Option(help="For dong and yan, the .csv from another data set; yan takes several.")
    ] = None,
    setting: Annotated[
        list[str] | None, typer.Option("--set", help="Such as seeds=5 or percents=1,10; may be repeated.")
    ] = None,
    ray: options.Ray = None,
    seed: options.Seed = 0,
) -> None:
    """Run one of the four papers' studies, and set its claims beside the result."""
    from kerascov._src.studies.zoo.architectures import BY_NAME, TINY

    page, table = (out / f"{name}.{suffix}" for suffix in ("html", "csv"))
    for path in (page, table):
        output.writes(path, [path.suffix])
    settings = dict(map(_setting, setting or []))
    files = {text: cli.subject.open_model(Path(text), reading) for text in model or [] if text not in BY_NAME | TINY}
    named = {text: Path(text).stem if len({Path(t).stem for t in files}) == len(files) else text for text in files}
    models = {named.get(text, text): files[text].judged if text in files else text for text in model or []}
    splits: Any = None
    known: str | None = None
    threat: Any
    if data is not None and dataset is None:
        subject = next(iter(files.values()), cli.subject.Subject(reading))
        inputs = cli.inputs.open_inputs(subject, data, ("test",), reference=(data, ("train",)), labelled=(True, True))
        if inputs.reference is None or inputs.reference.y is None or inputs.data.y is None:
            raise InputError(
                f"{data} needs a labelled training and test part, such as x_train, y_train, x_test, y_test."
            )
        for text in list(files)[1:]:
            cli.inputs.check_same_scale(Path(text), files[text].loaded, inputs)
        splits = [(part.x, part.y) for part in (inputs.reference, inputs.data)]
        threat = cli.threats.within_norm(inputs, eps, norm)
    else:
        if dataclasses.replace(reading, output=None, threshold=None, from_logits=None) != options.DataOptions():
            raise InputError("A named data set runs from 0 to 1. To preprocess, give --data and leave out --dataset.")
        if eps is None and norm != "linf":
            raise InputError("Give the budget with --eps. The data sets' own are for L∞.")
        known = dataset or ("fashion_mnist_sample" if size == "smoke" else "mnist")
        splits = known if data is None else getattr(kc.zoo, known)(data)
        threat = None if eps is None else kc.Threat(options.numbers("--eps", eps)[0], norm)
    keywords: dict[str, Any] = {
        "size": size,
        "criteria": criteria and criteria.split(","),
        "out": out,
        "seed": seed,
        "ray": ray,
    }
    keywords |= {"dataset": known, "beside": beside}
    with contextlib.redirect_stdout(sys.stderr):  # Keras reports a download on stdout
        result = getattr(kc.studies, name)(models or None, splits, threat, **keywords, **settings)
    page, table = result.page, result.page.with_suffix(".csv")
    figures = {part: getattr(result, part).to_dict("records") for part in ("claims", "controls")}
    figures |= {"settings": result.settings, "seconds": result.seconds}
    output.finish({**figures, "page": page, "table": table}, f"{result!r}\nWrote {page} and {table}.")


def _setting(text: str) -> tuple[str, Any]:
    def value(item: str) -> Any:
        with contextlib.suppress(ValueError):
            return json.loads(item)
        return item

    name, _, items = text.partition("=")
    if not items:
        raise InputError(f"--set has the form seeds=5; got {text!r}.")
    values = [value(item) for item in items.split(",")]
    return name.replace("-", "_"), values if len(values) > 1 else values[0]
