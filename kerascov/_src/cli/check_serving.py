"""`kerascov check-serving`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from kerascov._src.cli import console
from kerascov._src.cli.options import AsJson, DataOptions, DataPath, ModelFile, Seed


def check_serving(
    model: ModelFile,
    data: DataPath,
    served: Annotated[
        str,
        typer.Argument(
            help="A SavedModel folder, http://HOST:8501/v1/models/NAME, or the same with grpc://.", show_default=False
        ),
    ],
    reading: DataOptions,
    inputs: Annotated[int, typer.Option(min=1, help="Random rows to compare.")] = 500,
    signature: Annotated[
        str | None, typer.Option(help="By default serving_default, or guarded for a guarded model.")
    ] = None,
    tolerance: Annotated[float | None, typer.Option(min=0, help="On each output; by default 0.001.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that each request may take.")] = 30,
    retries: Annotated[int, typer.Option(min=0, help="After a passing failure.")] = 3,
    ca: Annotated[Path | None, typer.Option(help="For https:// or grpcs://: a PEM file of the CAs to trust.")] = None,
    client_cert: Annotated[Path | None, typer.Option(help="A PEM file of the certificate to show.")] = None,
    client_key: Annotated[Path | None, typer.Option(help="Its key, if that is in a file of its own.")] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Compare a served model with the local one. Exits with 1 if they differ."""
    console.load_backend_quietly()
    import numpy as np

    from kerascov import serving
    from kerascov._src.cli.inputs import Preprocessor
    from kerascov._src.problem.data import take

    preprocessor = Preprocessor(model, reading, seed)
    x = preprocessor.read(data, sampled=True, inputs_only=True).x
    x = take(x, np.random.default_rng(seed).permutation(len(x))[:inputs])
    result = serving.check(
        preprocessor.loaded,
        x,
        served,
        signature=signature,
        tolerance=tolerance,
        timeout=timeout,
        retries=retries,
        ca=ca,
        client_cert=client_cert,
        client_key=client_key,
    )
    which = f"Version {result.version} of {result.served}, signature {result.signature},"
    text = (
        f"{which} agrees on {result.inputs:,} inputs."
        if result.ok
        else "\n".join([f"{which} differs.", *result.problems])
    )
    finite = {name: gap if np.isfinite(gap) else None for name, gap in result.differences.items()}
    console.finish(as_json, {**dataclasses.asdict(result), "differences": finite}, text)
    if not result.ok:
        raise typer.Exit(console.FAILED_GATE)
