"""`kerascov select`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov.cli import console
from kerascov.cli.options import AsJson, DataOptions, Eps, ModelFile, Norm, Reference, Seed


def select(
    model: ModelFile,
    data: Annotated[
        Path, typer.Argument(metavar="POOL", help="Findings of fuzz, or data in any form.", show_default=False)
    ],
    reading: DataOptions,
    n: Annotated[int, typer.Option("-n", "--count", min=1, help="How many to choose.")] = 100,
    by: Annotated[
        Literal["deep_gini", "fol", "zol", "entropy", "margin", "dsa", "lsa", "mdsa"], typer.Option(help="The score.")
    ] = "deep_gini",
    strategy: Annotated[
        Literal["top", "be_st", "km_st", "random"] | None, typer.Option(help="By default be_st for fol, else top.")
    ] = None,
    clipped: Annotated[bool, typer.Option("--clipped", help="Clip fol or zol as RobOT's experiments did.")] = False,
    eps: Eps = None,
    norm: Norm = "linf",
    reference: Reference = None,
    out: Annotated[Path, typer.Option(help="A .csv list, or an .npz of the inputs as the model takes them.")] = Path(
        "selected.csv"
    ),
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Choose the inputs most worth labelling or retraining on."""
    console.check_output(out, (".csv", ".npz"), model, data, reference, reading.labels)
    console.load_backend_quietly()
    import numpy as np

    from kerascov import selection
    from kerascov.cli.inputs import Data, Preprocessor, findings_in
    from kerascov.core import storage

    preprocessor, cases = Preprocessor(model, reading, seed), findings_in(data)
    pool: Any
    if cases is None:
        found = preprocessor.read(data)
        console.check_output(out, (".csv", ".npz"), *found.files)
        pool, threat = (found.x, found.y), preprocessor.threat(eps, norm) if by == "fol" else None
    else:
        found, pool = Data(cases.x, cases.y, None, []), cases
        threat = preprocessor.threat_of(cases, eps, norm) if by == "fol" else None
    known = preprocessor.reference(data, reference) if by.endswith("sa") and (reference or cases is None) else None
    chosen = selection.select(
        preprocessor.model, pool, n, by, strategy, threat, reference=known, clipped=clipped, seed=seed
    )
    columns = {"input": preprocessor.described(found, chosen.indices), by: chosen.scores.tolist()}
    if chosen.y is not None:
        columns["label"] = [preprocessor.class_name(y) for y in chosen.y]
    if out.suffix.lower() == ".csv":
        storage.save_table(out, columns)
    else:
        arrays = {
            name: part for name in ("x", "y", "x0", "scores", "indices") if (part := getattr(chosen, name)) is not None
        }
        with storage.atomic(out) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)
    text = f"Chose {len(chosen):,} of {chosen.pool_size:,} by {by} ({chosen.strategy}). Wrote {out}."
    columns[by] = [score if np.isfinite(score) else None for score in columns[by]]
    console.finish(as_json, {"pool": chosen.pool_size, "strategy": chosen.strategy, "out": out, **columns}, text)
