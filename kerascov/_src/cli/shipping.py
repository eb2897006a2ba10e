"""`kerascov export` and `check-serving`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import kerascov as kc
from kerascov._src import cli
from kerascov._src.cli import options, output
from kerascov._src.cli.options import option
from kerascov._src.core.errors import warn
from kerascov._src.core.judgement import FAILED, PASSED


def export(
    model: options.ModelFile,
    folder: Annotated[Path, options.argument("The folder that holds the numbered versions."), output.Output()],
    reading: options.DataOptions,
    judging: options.TaskOptions,
    guard: Annotated[Path | None, option("Clean data that the model was not trained on, to add guards.")] = None,
    false_alarm_rate: Annotated[float, option("The share of clean rows that the guards reject.")] = 0.01,
    per_class: Annotated[bool, option("Hold each predicted class to that share.")] = True,
    batching: Annotated[bool, option("The server runs with --enable_batching.", flags="--batching")] = False,
    seed: options.Seed = 0,
) -> None:
    """Write the next version of a model for TF Serving, checked against predict."""
    from kerascov._src.serve.exporting import decoder_for
    from kerascov._src.serve.folder import Folder

    if guard is None:
        exported, decoder, files = _as_declared(model, reading, judging), None, []
    else:
        inputs = _guard_inputs(model, guard, reading, judging)
        subject, files = inputs.subject, inputs.files
        keywords: dict[str, Any] = {"per_class": per_class, "space": None if subject.records else inputs.space}
        exported = kc.serving.guard(subject.judged, inputs.data.fed()[0], false_alarm_rate, seed=seed, **keywords)
        decoder = decoder_for(subject.model, inputs.shape, inputs.space) if files else None
    version = kc.serving.export(exported, folder, decoder=decoder, batching=batching)
    _warn_of_unreadable(files)
    signatures = sorted(Folder(version).signatures)
    summary: dict[str, Any] = {"folder": version, "version": int(version.name), "signatures": signatures}
    text = f"Wrote {version}, with the signatures {', '.join(signatures)}."
    if guard is not None:
        alarms = exported.false_alarms.dropna()
        summary["false_alarms"] = alarms.reset_index().to_dict("records")
        text += f" The limits for {false_alarm_rate:.2%} false alarms were set on {alarms.rows.sum():,} rows."
    output.finish(summary, text)


def _as_declared(path: Path, reading: options.DataOptions, judging: options.TaskOptions) -> Any:
    """Any model can be exported, also one whose inputs no file can give. The flags go into its declaration."""
    from kerascov._src.problem.front import input_shape
    from kerascov._src.problem.recipe import declare, declared

    if judging.name() == "anomaly":
        return cli.subject.open_model(path, reading, judging).judged
    loaded = kc.load_model(path)
    own = declared(loaded)
    if reading.threshold is not None:
        given = options.numbers("--threshold", reading.threshold)
        threshold = given if judging.name() == "multi-label" or len(given) > 1 else given[0]
        own = dataclasses.replace(own, threshold=threshold, output=reading.output)
    if reading.states_scaling:
        white = 255 if len(input_shape(loaded) or ()) == 3 else None
        subject = cli.subject.Subject(reading, carried=own.recipe)
        own = dataclasses.replace(own, recipe=cli.sources.declared_recipe(subject, white)[0])
    declare(loaded, own)
    return loaded


def _guard_inputs(model: Path, data: Path, reading: options.DataOptions, judging: options.TaskOptions) -> Any:
    from kerascov._src.problem.front import own_resizing

    if judging.task == "regression" and judging.tolerance is None:  # a guard sees no errors
        judging = dataclasses.replace(judging, tolerance="1")
    subject = cli.subject.open_model(model, reading, judging)
    if data.is_dir() and subject.shape and (layer := own_resizing(subject.model)):
        # The decoder must give every file one size, and only this one leaves the model's answers as they are.
        size = layer.height, layer.width
        shape = (subject.shape[0], *size) if subject.channels_first else (*size, subject.shape[2])
        subject = dataclasses.replace(subject, shape=shape)
    return cli.inputs.open_inputs(subject, data, labelled=(False, False))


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


@dataclasses.dataclass(frozen=True)
class _Checking:
    """The flags that go to `kc.serving.check` as they are."""

    signature: Annotated[
        str | None,
        option("The signature to call. By default serving_default, or guarded for a guarded model."),
    ] = None
    tolerance: Annotated[
        float | None,
        option("The difference that passes, as a share of each output's spread.", min=0, default="0.001"),
    ] = None
    timeout: Annotated[float, option("Seconds that each request may take.")] = 30
    retries: Annotated[int, option("How often to try again after a passing failure.", min=0)] = 3
    ca: Annotated[Path | None, option("For https:// or grpcs://: a PEM file of the CAs to trust.")] = None
    client_cert: Annotated[Path | None, option("A PEM file of the certificate to show.")] = None
    client_key: Annotated[Path | None, option("The certificate's key, if that is in a file of its own.")] = None


def check_serving(
    model: options.ModelFile,
    data: options.DataPath,
    served: Annotated[
        str, options.argument("A SavedModel folder, http://HOST:8501/v1/models/NAME, or the same with grpc://.")
    ],
    reading: options.DataOptions,
    checking: _Checking,
    inputs: Annotated[int, option("How many random rows to compare.", min=1)] = 500,
    seed: options.Seed = 0,
) -> None:
    """Compare a served model with the local one.

    It exits with 1 if they differ, and with 2 if DATA cannot tell.
    """
    from kerascov._src.io.exported import saved_model_in
    from kerascov._src.problem.recipe import Declaration, declare, declared, stored_in

    version = saved_model_in(Path(served)) if Path(served).is_dir() else None
    exported = stored_in(version) if version else Declaration()
    subject = cli.subject.open_model(model, reading, earlier=Declaration(recipe=exported.recipe))
    own = declared(subject.loaded)
    if reading.threshold is not None:
        own = dataclasses.replace(own, threshold=subject.judged.threshold, output=reading.output)
    elif own.threshold is None:
        own = dataclasses.replace(own, threshold=exported.threshold, output=exported.output)
    declare(subject.loaded, own)
    x = cli.inputs.open_inputs(subject, data, labelled=(False, False)).data.sample(inputs, seed).x
    result = kc.serving.check(subject.loaded, x, served, **vars(checking))
    which = f"Version {result.version} of {result.served}, signature {result.signature},"
    found = {PASSED: f"agrees on {result.inputs:,} inputs.", FAILED: "differs."}.get(result.status, "may differ.")
    output.finish(dataclasses.asdict(result), "\n".join([f"{which} {found}", *result.problems]))
    output.gate(result.status, [f"the served model {found}"])
