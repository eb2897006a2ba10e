"""`kerascov select`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import AsJson, DataOptions, Eps, ModelFile, Norm, Reference, Seed, TaskOptions
from kerascov._src.core.errors import InputError


def select(
    model: ModelFile,
    data: Annotated[
        Path, typer.Argument(metavar="POOL", help="Findings of fuzz, or data in any form.", show_default=False)
    ],
    reading: DataOptions,
    judging: TaskOptions,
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
    out: Annotated[
        Path,
        typer.Option(help="A .csv list, or an .npz of the inputs as the model takes them."),
        paths.Output(".csv", ".npz"),
    ] = Path("selected.csv"),
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Choose the inputs most worth labelling or retraining on."""
    console.load_backend_quietly()
    import numpy as np

    from kerascov import selection
    from kerascov._src.cli.inputs import Data, Preprocessor, findings_in
    from kerascov._src.core import storage

    preprocessor, cases = Preprocessor(model, reading, seed, task=judging), findings_in(data)
    if by == "fol" and preprocessor.records:
        raise InputError("--by fol needs one array of numbers, and the model takes columns or text. Use --by zol.")
    pool: Any
    if cases is None:
        found = preprocessor.read(data)
        pool, threat = (found.x, found.y), preprocessor.threat(eps, norm) if by == "fol" else None
    else:
        found, pool = Data(cases.x, cases.y, None), cases
        threat = preprocessor.threat_of(cases, eps, norm) if by == "fol" else None
    known = preprocessor.reference(data, reference) if by.endswith("sa") and (reference or cases is None) else None
    chosen = selection.select(
        preprocessor.model, pool, n, by, strategy, threat, reference=known, clipped=clipped, seed=seed
    )
    by = chosen.by  # type: ignore[assignment]
    columns = {"input": preprocessor.described(found, chosen.indices), by: chosen.scores.tolist()}
    labels = {} if chosen.y is None else preprocessor.label_columns(chosen.y)
    if (out := paths.destination(out)).suffix.lower() == ".csv":
        storage.save_table(out, columns | labels)
    else:
        parts = {name: getattr(chosen, name) for name in ("x", "y", "x0", "scores", "indices")}
        arrays: dict[str, Any] = {}
        for name, part in parts.items():
            if isinstance(part, dict) or hasattr(part, "columns"):
                arrays |= {f"{name}.{column}": np.asarray(values) for column, values in part.items()}
            elif part is not None:
                arrays[name] = part
        # NumPy would pickle Python's strings.
        arrays = {name: array.astype(str) if array.dtype.hasobject else array for name, array in arrays.items()}
        with storage.atomic(out) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)
    text = f"Chose {len(chosen):,} of {chosen.pool_size:,} by {by} ({chosen.strategy}). Wrote {out}."
    if judging.name() == "classification":  # other labels are values of the user's records
        columns |= labels
    console.finish(as_json, {"pool": chosen.pool_size, "strategy": chosen.strategy, "out": out, **columns}, text)
