"""`kerascov monitor`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np

import kerascov as kc
from kerascov._src import cli
from kerascov._src.cli import audit, options, output
from kerascov._src.cli.options import option
from kerascov._src.core.errors import InputError
from kerascov._src.core.judgement import FAILED, INCONCLUSIVE, PASSED
from kerascov._src.core.storage import save_table

_DIAGNOSED = 1000
_WINDOWS, _IN_A_WINDOW = 12, 200
_HEADLINES = {
    PASSED: ("good", "It does about as well as required"),
    FAILED: ("bad", "It does worse than required"),
    INCONCLUSIVE: ("unsure", "No verdict: the outputs alone do not decide it"),
}


def monitor(
    model: options.ModelFile,
    validation: Annotated[Path, options.argument("Labelled data that the model was not trained on.")],
    requests: Annotated[Path, options.argument("New inputs in the same form, oldest first. They need no labels.")],
    reading: options.DataOptions,
    outputs: Annotated[
        bool, option("REQUESTS is an .npy or CSV file of the model's logged outputs.", flags="--outputs")
    ] = False,
    every: Annotated[
        str | None, option("Judge each run of this many rows, or with --times each span such as 1D.")
    ] = None,
    times: Annotated[
        Path | None,
        option("A CSV file with a column 'time', and a row for each request or a column of file names."),
    ] = None,
    to_label: Annotated[
        Path | None, option("Write a .csv of the requests whose labels would decide."), output.Output(".csv")
    ] = None,
    labelled: Annotated[Path | None, option("The file of --to-label, with its column 'label' filled in.")] = None,
    require: Annotated[
        list[str] | None, option('A gate such as "accuracy>=0.9" or "recall>=0.8"; may be repeated.')
    ] = None,
    fail_if_worse: Annotated[
        bool, option("A gate: accuracy is within 5 points of the validation data's.", flags="--fail-if-worse")
    ] = False,
    out: Annotated[
        list[Path] | None,
        option("An .html or .json file; may be repeated.", default="monitor.html and monitor.json"),
        output.Output(".html", ".json"),
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Estimate a classifier's accuracy on requests that have no labels, and say why it has changed."""
    from kerascov._src.problem.checks import keras_model
    from kerascov._src.report import page

    paths, limits = out or [Path("monitor.html"), Path("monitor.json")], audit.limits_in(require or ())
    for path in () if out else paths:
        output.writes(path, [path.suffix])
    subject = cli.subject.open_model(model, reading)
    inputs = cli.inputs.open_inputs(subject, validation)
    inputs.data.need_labels(validation, "which calibrate the monitor")
    new = _logged(requests) if outputs else _as_sent(inputs, requests)
    given: dict[str, Any] = {"outputs" if outputs else "x": new.fed()[0], "seed": seed}
    given |= {"y": labelled and _labels(labelled, new, inputs.class_names), "times": times and _times(times, new)}
    output.note("Measuring the monitor's own error on shifted copies of the validation data.")
    watcher = kc.serving.Monitor(subject.judged, *inputs.data.fed(), seed=seed)
    usual = watcher.required if fail_if_worse else {}
    given["require"] = usual | {name: max(least, usual.get(name, least)) for name, least in limits.items()} or None
    found = shown = watcher.estimate(**given, window=int(every) if every and every.isdecimal() else every)
    if every is None and not new.values and len(new) >= 2 * _IN_A_WINDOW:  # these are only drawn, and decide nothing
        shown = watcher.estimate(**given, window=max(-(-len(new) // _WINDOWS), _IN_A_WINDOW))
    summary = output.picked(found, "status", "reasons", "accuracy", "interval", "metrics", "required")
    summary |= output.picked(found, "inputs", "unusable", "labelled") | {"validation": watcher.validation}
    summary |= {"windows": [] if shown.windows is None else shown.windows.to_dict("records"), "cause": None, "fix": ""}
    if not (outputs or subject.records.text):
        ours, theirs = (one.sample(_DIAGNOSED, seed).x for one in (inputs.data, new))
        summary |= _diagnosis(ours, theirs, keras_model(subject.judged), seed)
    if found.status == PASSED and summary["cause"] not in (None, "drift") and found.labelled < found.inputs:
        doubt = "The requests seem to be preprocessed otherwise, which the outputs need not show."
        summary |= {"status": INCONCLUSIVE, "reasons": [doubt]}
    summary["next_step"] = _next_step(summary, len(found.to_label), subject.model)
    plain = output.as_plain(summary)
    tone, headline = _HEADLINES[plain["status"]]
    html = page.template("monitor.html").render(found=plain, tone=tone, headline=headline, name=model.name)
    for path in (paths := [output.destination(path) for path in paths]):
        page.save(path, html if path.suffix.lower() == ".html" else json.dumps(plain))
    if to_label and len(found.to_label):
        paths.append(output.destination(to_label))
        save_table(paths[-1], {"input": new.part(found.to_label).names, "label": [""] * len(found.to_label)})
    figures = [
        f"{name.capitalize()} is about {value:.1%} ({low:.1%} to {high:.1%}), and was {watcher.validation[name]:.1%}."
        for name, (value, low, high) in found.metrics.items()
    ]
    apart = [f"{found.unusable:,} rows held NaN or infinity, and count as wrong."] if found.unusable else []
    lines = [f"{headline}.", *figures, *apart, summary["next_step"], f"Wrote {', '.join(map(str, paths))}."]
    is_gate = fail_if_worse or bool(limits)
    output.finish(plain | {"passed": plain["status"] == PASSED if is_gate else None}, "\n".join(lines))
    if is_gate:
        output.gate(plain["status"], plain["reasons"])


def _diagnosis(reference: Any, requests: Any, model: Any, seed: int) -> dict[str, Any]:
    try:
        return output.picked(kc.serving.diagnose(reference, requests, model, seed=seed), "cause", "fix")
    except InputError as error:  # the estimate stands without it
        output.note(f"No cause was looked for: {error}")
        return {}


def _next_step(found: dict[str, Any], to_label: int, model: Any) -> str:
    from kerascov._src.serve.recalibrating import batch_norms

    if found["cause"] not in (None, "drift"):
        return f"Mend the requests first. {found['fix']}"
    if found["status"] == INCONCLUSIVE:
        return f"Label {to_label:,} random requests: --to-label writes them to a file, and --labelled reads it back."
    if found["status"] == PASSED:
        return (
            "Nothing needs doing. Label some random requests now and then, since no output shows a change in meaning."
        )
    first = (
        "If this is one steady shift, try kc.serving.recalibrate, which needs no labels. " if batch_norms(model) else ""
    )
    return f"{first}Choose requests to label with kerascov select, and train on them."


def _as_sent(inputs: "cli.inputs.Inputs", path: Path) -> "cli.sources.Data":
    """Requests, by the recipe of `inputs` to the letter. Adapting it to their range would hide a client's mistake.

    Beside image files, an array of floats is what the model got.
    """
    from kerascov._src.problem.recipe import Recipe

    subject, recipe = inputs.subject, inputs.recipe
    request = dataclasses.replace(cli.sources.request_of(subject, False), labels=None, label_column=None)
    request = dataclasses.replace(request, columns=request.columns or inputs.columns)
    if (source := cli.sources.source_at(subject, path, cli.inputs.TEST_FIRST, request, False)) is None:
        raise InputError(f"{path} has no requests.")
    if source.files:
        recipe = source.settled(recipe, False)
    else:
        source = dataclasses.replace(source, is_literal=True)
        recipe = Recipe() if inputs.files and source.found.x.dtype.kind == "f" else recipe
    return source.data(recipe, kc.InputSpace((-np.inf, np.inf)), False)[0]


def _logged(path: Path) -> Any:
    from kerascov._src.io import datasets, tables

    if (found := datasets.read(path, datasets.Request(needs_labels=False))) is None or found.names:
        raise InputError(f"With --outputs, {path} must be an .npy or CSV file with the model's outputs in each row.")
    logged = found.x
    if path.suffix.lower() not in (".npy", ".npz"):
        # pandas writes a row of NaN as empty cells, which in other files is a blank row to skip.
        table = tables.read(path)
        is_kept = np.array([any(row) for _, row in table.records() if table.is_data(row) or (row and not any(row))])
        logged = np.insert(logged.astype(float), np.minimum(is_kept.cumsum()[~is_kept], len(logged)), np.nan, axis=0)
    return cli.sources.Data(np.arange(len(logged)), logged.__getitem__, None)


def _times(path: Path, new: Any) -> Any:
    from kerascov._src.io import metadata

    if "time" not in (frame := metadata.read(path, len(new), new.all_names).rename(columns=str.lower)):
        raise InputError(f"{path} needs a column named 'time', with dates such as 2025-03-01 14:00.")
    return frame["time"]


def _labels(path: Path, new: Any, classes: list[str] | None) -> np.ndarray:
    from kerascov._src.io import tables

    table = tables.read(path)
    if any(len(table.find(name)) != 1 for name in ("input", "label")):
        raise InputError(f"{path} needs the columns 'input' and 'label', as --to-label writes them.")
    rows, labels = {name: row for row, name in enumerate(new.names)}, np.full(len(new), -1)
    for name, cell in zip(*table.cells(text=table.find("input") + table.find("label")).text, strict=True):
        label = cell if cell in (classes or ()) else cell.removesuffix(".0")  # as pandas writes a column with gaps
        if name not in rows:
            raise InputError(f"{path} names the input {name!r}, which is not among the requests.")
        if label and label not in (classes or ()) and (classes or not label.isdecimal()):
            raise InputError(f"{path} gives {name} no known class. Choose among {', '.join(classes or ['0, 1, …'])}.")
        labels[rows[name]] = -1 if not label else classes.index(label) if classes else int(label)
    return labels
