"""`kerascov sweep`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import (
    AsJson,
    DataOptions,
    DataPath,
    ImageOptions,
    ModelFile,
    Ray,
    Seed,
    TaskOptions,
    TimeLimit,
)
from kerascov._src.core.errors import InputError

_WORST = 5


def sweep(
    model: ModelFile,
    data: DataPath,
    reading: DataOptions,
    judging: TaskOptions,
    changing: ImageOptions,
    threat: Annotated[
        Literal["corruptions", "spatial", "occlusion"] | None,
        typer.Option(help="What to try.", show_default="corruptions"),
    ] = None,
    inputs: Annotated[int, typer.Option(min=1, help="The most inputs to use, chosen at random.")] = 1000,
    out: Annotated[
        list[Path] | None,
        typer.Option(help="A .csv table or a .png heat map; may be repeated.", show_default=False),
        paths.Output(".csv", ".png"),
    ] = None,
    examples: Annotated[
        Path | None, typer.Option(help="A .png of one input's variations."), paths.Output(".png")
    ] = None,
    time_limit: TimeLimit = None,
    ray: Ray = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Give an image model's accuracy under every corruption, movement or occlusion."""
    name = changing.only_threat(threat) or "corruptions"
    console.load_backend_quietly()
    import numpy as np

    from kerascov._src.cli.inputs import Preprocessor, part
    from kerascov._src.cli.tasks import metrics_in_words
    from kerascov._src.cli.threats import threat_named
    from kerascov._src.core.storage import atomic, save_table
    from kerascov._src.search.evaluation.sweep import sweep as swept

    preprocessor = Preprocessor(model, reading, seed, task=judging)
    if own := preprocessor.records.threat:
        raise InputError(f"A sweep is for images. For this model, run kerascov audit with --threat {own}.")
    found = preprocessor.read(data, sampled=True)
    found = part(found, np.sort(np.random.default_rng(seed).permutation(len(found.x))[:inputs]))
    chosen = threat_named(name, preprocessor, changing, found.x)
    table = swept(preprocessor.model, found.x, found.y, chosen, time_limit=time_limit or None, ray=ray, verbose=True)
    if not table.inputs and table.stop_reason != "interrupted":
        raise InputError("The time limit ended the sweep before it had finished one input. Allow more time.")
    frame, written = table.to_frame(), []
    for path in dict.fromkeys(filter(None, [*(out or ()), examples])) if table.inputs else ():
        written.append(paths.destination(path, table.stop_reason))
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
        *(f"  {text}" for text in metrics_in_words(table.metrics, "over all variations")),
        "Worst:",
        *(f"  {table.accuracy[i]:6.1%}  {table.variations[i]}" for i in np.argsort(table.accuracy)[:_WORST]),
        *[f"Wrote {', '.join(map(str, written))}."] * bool(written),
    ]
    names = ("clean_accuracy", "mean_accuracy", "interval", "robust_accuracy", "inputs", "labels", "stop_reason")
    figures = {name: getattr(table, name) for name in names} | {"variations": frame.to_dict("records")}
    figures |= {"threat": repr(chosen), "metrics": table.metrics, "warnings": [*preprocessor.doubts, *table.warnings]}
    console.finish(as_json, figures, "\n".join(lines), table.stop_reason)
