"""`kerascov certify`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import (
    AsJson,
    DataOptions,
    DataPath,
    Eps,
    ModelFile,
    Norm,
    Ray,
    Seed,
    TaskOptions,
    TimeLimit,
)


def certify(
    model: ModelFile,
    data: DataPath,
    reading: DataOptions,
    judging: TaskOptions,
    eps: Eps = None,
    norm: Norm = "linf",
    method: Annotated[Literal["auto", "ibp", "crown"], typer.Option(help="The bounds to use.")] = "auto",
    inputs: Annotated[int, typer.Option(min=1, help="The most inputs to use, chosen at random.")] = 1000,
    out: Annotated[Path | None, typer.Option(help="A .csv with a row for each input."), paths.Output(".csv")] = None,
    time_limit: TimeLimit = None,
    ray: Ray = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Prove, for as many inputs as bounds can, that no change within --eps breaks them."""
    console.load_backend_quietly()
    import numpy as np

    from kerascov._src.cli.inputs import Preprocessor, part
    from kerascov._src.cli.threats import prepare
    from kerascov._src.core.storage import save_table
    from kerascov._src.problem.checks import refuse_black_box
    from kerascov._src.search.certification.certify import certify as certified

    preprocessor = Preprocessor(model, reading, seed, task=judging)
    refuse_black_box(preprocessor.model, "certify", "weights")
    prepare([norm], preprocessor)
    found = preprocessor.read(data, sampled=True)
    rows = np.sort(np.random.default_rng(seed).permutation(len(found.x))[:inputs])
    found, threat = part(found, rows), preprocessor.threat(eps, norm)
    proof = certified(
        preprocessor.model, found.x, found.y, threat, method, time_limit=time_limit or None, ray=ray, verbose=True
    )
    clean = (
        f"{proof.clean_accuracy:.1%} right when clean" if proof.labels == "given" else "its own predictions as labels"
    )
    lines = [
        f"{threat!r} on {proof.inputs:,} inputs, with {clean}:",
        f"  {proof.certified_accuracy:.1%} are proved to hold, and {proof.unknown:,} are unknown.",
        *proof.warnings,
    ]
    if out is not None:
        out = paths.destination(out, proof.stop_reason)
        save_table(out, {"input": list(found.names or rows), **proof.to_frame().to_dict("list")})
        lines.append(f"Wrote {out}.")
    names = ("clean_accuracy", "certified_accuracy", "inputs", "unknown", "proved_by", "labels", "stop_reason")
    figures = {name: getattr(proof, name) for name in names}
    figures |= {"threat": repr(threat), "warnings": [*preprocessor.doubts, *proof.warnings]}
    console.finish(as_json, figures, "\n".join(lines), proof.stop_reason)
