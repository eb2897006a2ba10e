"""`kerascov export`."""

from pathlib import Path
from typing import Annotated

import typer

from kerascov.cli import console
from kerascov.cli.options import AsJson, DataOptions, ModelFile, Seed


def export(
    model: ModelFile,
    folder: Annotated[Path, typer.Argument(help="The folder that holds the numbered versions.", show_default=False)],
    reading: DataOptions,
    guard: Annotated[
        Path | None, typer.Option(help="Clean data that the model was not trained on, to add guards.")
    ] = None,
    false_alarm_rate: Annotated[float, typer.Option(help="The share of clean rows that the guards reject.")] = 0.01,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Write the next version of a model for TF Serving, checked against predict."""
    console.check_output(folder / "version", [""], guard)
    console.load_backend_quietly()
    from kerascov import layers, serving
    from kerascov.cli.inputs import Preprocessor
    from kerascov.io import load_model
    from kerascov.serving.folder import Folder

    decoder = None
    if guard is None:
        exported = load_model(model)
    else:
        preprocessor = Preprocessor(model, reading, seed)
        found = preprocessor.read(guard, sampled=True, inputs_only=True)
        exported = serving.guard(preprocessor.model, found.x, false_alarm_rate, space=preprocessor.space, seed=seed)
        if found.names is not None:  # the data was image files, so decode them as they were read
            decoder = layers.DecodeImage(
                found.x.shape[1:], space=preprocessor.space, **preprocessor.decoder_options(found.x)
            )
    version = serving.export(exported, folder, decoder=decoder)
    signatures = sorted(Folder(version).signatures)
    text = f"Wrote {version}, with the signatures {', '.join(signatures)}."
    console.finish(as_json, {"folder": version, "version": int(version.name), "signatures": signatures}, text)
