"""`kerascov compare`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import (
    AsJson,
    DataOptions,
    DataPath,
    Eps,
    Norm,
    Seed,
    TaskOptions,
    ThreatOptions,
    WithExamples,
)
from kerascov._src.core.errors import InputError

_FORMS = "A .keras, .h5 or .tflite file."


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help=_FORMS, show_default=False)],
    new: Annotated[Path, typer.Argument(metavar="NEW", help=_FORMS, show_default=False)],
    data: DataPath,
    reading: DataOptions,
    judging: TaskOptions,
    changing: ThreatOptions,
    threat: Annotated[
        Literal["linf", "l2", "corruptions", "spatial", "occlusion", "table", "text"] | None,
        typer.Option(help="Attack both models under it too.", show_default="none, or the one that the flags ask for"),
    ] = None,
    eps: Eps = None,
    norm: Norm = "linf",
    attacks: Annotated[Literal["quick", "standard"], typer.Option(help="Under the threat.")] = "quick",
    fail_if_worse: Annotated[bool, typer.Option("--fail-if-worse", help="Exit with 1 if NEW is worse.")] = False,
    least_loss: Annotated[
        float, typer.Option(min=0, max=1, help="A loss of accuracy up to this share never counts as worse.")
    ] = 0.005,
    inputs: Annotated[
        int | None, typer.Option(min=1, help="The most inputs to use, chosen at random.", show_default="all")
    ] = None,
    out: Annotated[
        list[Path] | None,
        typer.Option(help="An .html, .md, .json or .csv file; may be repeated."),
        paths.Output(".html", ".md", ".json", ".csv"),
    ] = None,
    with_examples: WithExamples = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Test whether NEW is worse than OLD on the same inputs, overall or in any class."""
    name = changing.only_threat(threat, eps)
    console.load_backend_quietly()
    import numpy as np

    from kerascov._src.cli.inputs import Preprocessor, part
    from kerascov._src.cli.threats import prepare, threat_named
    from kerascov._src.core.context import RunContext
    from kerascov._src.report.comparing import Side, compared

    # Each model gets the data at its own size and scale.
    readers = [Preprocessor(path, reading, seed, task=judging) for path in (old, new)]
    if name is None and eps is not None:
        name = readers[1].records.threat or norm
    for reader in readers:
        prepare([name] if name else [], reader)
    read = [reader.read(data, sampled=True) for reader in readers]
    if read[1].y is None:
        raise InputError(f"{data} has no labels, which tell which model is right. Give them with --labels.")
    keys: Any = [np.arange(len(one.x)) if one.names is None else one.names for one in read]
    names, *rows = np.intersect1d(keys[0], keys[1], return_indices=True)
    chosen = np.sort(np.random.default_rng(seed).permutation(len(names))[:inputs])
    threats: Any = [
        name and threat_named(name, reader, changing, one.x, eps) for reader, one in zip(readers, read, strict=True)
    ]
    if name in ("linf", "l2"):
        _check_same_budget(*threats)
    run, described = RunContext(None, seed, verbose=True), readers[1].described(read[1], rows[1][chosen])
    sides = [
        Side(
            reader.model,
            one,
            run,
            None,
            reader.class_names,
            described,
            path.name,
            reader.space if reader.is_pixels else None,
        )
        for reader, one, path in zip(readers, threats, (old, new), strict=True)
    ]
    used = [part(one, own[chosen]) for one, own in zip(read, rows, strict=True)]
    doubts = [doubt for reader in readers for doubt in reader.doubts]
    block = (used[0].x, used[0].y), (used[1].x, used[1].y)
    result = compared(sides[0], sides[1], [block], attacks, least_loss, doubts, rows[1][chosen])
    outputs = [result.save(paths.destination(path), examples=with_examples) for path in dict.fromkeys(out or ())]
    wrote = f"\nWrote {', '.join(map(str, outputs))}." * bool(outputs)
    passed = not result.worse if fail_if_worse else None
    console.finish(as_json, result.to_dict(with_examples) | {"passed": passed}, result.verdict + wrote)
    console.fail_gate(["the new model is worse."] * (fail_if_worse and result.worse))


def _check_same_budget(*threats: Any) -> None:
    import numpy as np

    widths = [np.subtract(*one.bounds[::-1]) for one in threats]
    if np.isfinite(widths).all() and not np.allclose(threats[0].eps / widths[0], threats[1].eps / widths[1]):
        raise InputError(
            "The two models take pixels on different scales, so this --eps is another budget for each. "
            "Give it in grey levels, such as 8/255."
        )
