"""`kerascov export`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import AsJson, DataOptions, ModelFile, Seed, TaskOptions
from kerascov._src.core.errors import warn


def export(
    model: ModelFile,
    folder: Annotated[Path, typer.Argument(help="It holds the numbered versions.", show_default=False), paths.Output()],
    reading: DataOptions,
    judging: TaskOptions,
    guard: Annotated[
        Path | None, typer.Option(help="Clean data that the model was not trained on, to add guards.")
    ] = None,
    false_alarm_rate: Annotated[float, typer.Option(help="The share of clean rows that the guards reject.")] = 0.01,
    per_class: Annotated[bool, typer.Option("--per-class", help="Hold each predicted class to that share.")] = False,
    batching: Annotated[bool, typer.Option("--batching", help="The server runs with --enable_batching.")] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Write the next version of a model for TF Serving, checked against predict."""
    console.load_backend_quietly()
    from kerascov import layers, serving
    from kerascov._src.cli.inputs import Preprocessor
    from kerascov._src.io.models import load_model
    from kerascov._src.serve.folder import Folder

    decoder, files = None, []
    if guard is None:
        exported = load_model(model)
    else:
        if judging.task == "regression" and judging.tolerance is None:  # a guard sees no errors
            judging = dataclasses.replace(judging, tolerance="1")
        preprocessor = Preprocessor(model, reading, seed, task=judging)
        found = preprocessor.read(guard, sampled=True, inputs_only=True)
        space = None if preprocessor.records else preprocessor.space
        exported = serving.guard(
            preprocessor.model, found.x, false_alarm_rate, per_class=per_class, space=space, seed=seed
        )
        if found.names is not None:  # the data was image files, so decode them as they were read
            options = preprocessor.decoder_options(found.x)
            decoder = layers.DecodeImage(
                found.x.shape[1:], space=preprocessor.space, upright=reading.upright, **options
            )
            files = [found.root / name for name in found.names]
    version = serving.export(exported, folder, decoder=decoder, batching=batching)
    _warn_of_unreadable(files)
    signatures = sorted(Folder(version).signatures)
    summary: dict[str, Any] = {"folder": version, "version": int(version.name), "signatures": signatures}
    text = f"Wrote {version}, with the signatures {', '.join(signatures)}."
    if guard is not None:
        alarms = exported.false_alarms.dropna()
        worst = alarms.rate.idxmax()
        summary["false_alarms"] = alarms.reset_index().to_dict("records")
        which = f"Class {worst} has the most false alarms" if judging.name() == "classification" else "False alarms"
        text += f" {which}: {alarms.rejected[worst]} of {alarms.rows[worst]:,} rows."
    console.finish(as_json, summary, text)


def _warn_of_unreadable(files: list[Path]) -> None:
    """Pillow, which read them for the calibration, knows more formats than TensorFlow does."""
    import tensorflow as tf

    from kerascov._src.serve.layers.image_files import looks_whole

    readable = tf.function(looks_whole, [tf.TensorSpec((), tf.string)], autograph=False)
    if refused := [file for file in files if not readable(file.read_bytes())]:
        warn(
            f"The export would reject {len(refused):,} of these {len(files):,} files as no image, such as "
            f"{refused[0]}. TensorFlow cannot read TIFF, PPM or a compressed BMP: have clients send PNG or JPEG."
        )
