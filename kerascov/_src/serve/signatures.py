"""The functions in an export. They are traced on TensorFlow, in inference mode."""

import keyword
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import ops, tree
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from kerascov._src import backend
from kerascov._src.backend.calling import as_fit
from kerascov._src.backend.portable import portable
from kerascov._src.problem.problem import Problem
from kerascov._src.serve.forms import BYTES_INPUT, Inputs, named_outputs
from kerascov._src.serve.layers.decoding import DecodeImage
from kerascov._src.serve.layers.guard import REASONS
from kerascov._src.serve.layers.guarded import Guarded, served_type
from kerascov._src.serve.layers.tap import CoverageTap, read_taps


def traced(
    model: Any, inputs: Inputs, decoder: DecodeImage | None, batching: bool, problem: Problem | None
) -> keras.export.ExportArchive:
    """With `batching`, no signature fails a request for the sake of one row. `problem` has the threshold, if any."""
    plain = model.model if isinstance(model, Guarded) else model
    aliases = _aliases(list(inputs.forms))
    specs = [tf.TensorSpec(form.shape, form.dtype, aliases.get(name, name)) for name, form in inputs.forms.items()]
    structure = tree.pack_sequence_as(inputs.structure, specs)
    files = tf.TensorSpec((None,), tf.string, BYTES_INPUT)
    archive = keras.export.ExportArchive()
    archive.track(model)

    def add(name: str, function: Callable[[Any], Any], spec: Any) -> Any:
        def portably(x: Any) -> Any:  # saving traces each endpoint again
            with portable(model):
                return function(x)

        endpoint = archive.add_endpoint(name, portably, input_signature=[spec])
        endpoint.get_concrete_function()
        return endpoint

    def decoded(invalid: str) -> Callable[[Any], Any]:
        layer = DecodeImage.from_config({**decoder.get_config(), "invalid": invalid})  # type: ignore[union-attr]
        return lambda data: tree.pack_sequence_as(inputs.structure, [tf.cast(layer(data), specs[0].dtype)])

    def serve(x: Any) -> Any:
        outputs = as_fit(plain, x, training=False)
        return tree.map_structure(lambda output: ops.cast(output, served_type(output.dtype)), outputs)

    def decided(x: Any, guarded: bool) -> dict[str, Any]:
        with backend.output_activations_recorded() as applied:
            outputs = model(x, training=False) if guarded else serve(x)
        named = named_outputs(outputs, guarded)
        if problem is None:
            return named
        lead = problem.objective.decision(problem.logits_in(x, outputs["prediction"] if guarded else outputs, applied))
        return named | {"decision": ops.cast(lead[:, 1] > lead[:, 0] if problem.classes else lead > 0, "int32")}

    served = add("serve", serve, structure)
    if problem is not None:
        add("decision", lambda x: decided(x, False), structure)
    if decoder is not None:
        lenient = batching or decoder.invalid == "nan"
        decode = decoded("nan" if lenient else "raise")
        add("bytes", lambda data: _nan_if_unread(served, decode(data)) if lenient else served(decode(data)), files)
    if isinstance(model, Guarded):
        guarded = add("guarded", lambda x: decided(x, True), structure)
        if not batching:
            add("strict", lambda x: _all_accepted(guarded(x)), structure)
        if decoder is not None:
            decode_or_nan = decoded("nan")
            add("guarded_bytes", lambda data: guarded(decode_or_nan(data)), files)
    if taps := [layer for layer in backend.layers_of(model) if isinstance(layer, CoverageTap)]:
        add("coverage", lambda reset: _coverage(taps, reset), tf.TensorSpec(None, tf.bool, "reset"))
    return archive


def _aliases(names: list[str]) -> dict[str, str]:
    """For the names that TensorFlow cannot give a tensor, or that would collide as the names of arguments."""
    plain = [re.sub(r"\W", "_", name).lower() for name in names]
    return {
        name: f"renamed_input_{position}"
        for position, name in enumerate(names)
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name)
        or plain.count(plain[position]) > 1
        or keyword.iskeyword(plain[position])
        or keyword.iskeyword(name)
    }


def restore_names(folder: Path, names: list[str]) -> None:
    """A server knows inputs by their keys in the signature, and those may be any text."""
    if aliases := _aliases(names):
        saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
        for signature in saved.meta_graphs[0].signature_def.values():
            for name, alias in aliases.items():
                if alias in signature.inputs:
                    signature.inputs[name].CopyFrom(signature.inputs[alias])
                    del signature.inputs[alias]
        (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
        (folder / "fingerprint.pb").unlink(missing_ok=True)  # it is optional, and no longer true


def _coverage(taps: list[CoverageTap], reset: Any) -> dict[str, Any]:
    """A batching server refuses scalars, so `reset` may be a list, and then each figure has as many rows."""
    figures = read_taps(taps, tf.reduce_any(reset))
    return {name: tf.fill(tf.shape(reset), figure) for name, figure in figures.items()}


def _nan_if_unread(serve: Callable[[Any], Any], x: Any) -> Any:
    """A ReLU or a pool may turn a row of NaN into a prediction that looks real."""
    images = tree.flatten(x)[0]
    unread = tf.math.is_nan(tf.reduce_sum(tf.cast(images, "float32"), range(1, len(images.shape))))

    def marked(output: Any) -> Any:
        rows = tf.reshape(unread, (-1, *[1] * (len(output.shape) - 1)))
        return tf.where(rows, tf.cast(float("nan"), output.dtype), output) if output.dtype.is_floating else output

    return tree.map_structure(marked, serve(x))


def _all_accepted(outputs: dict[str, Any]) -> dict[str, Any]:
    row = tf.argmax(tf.concat([outputs["reason"] > 0, [True]], 0), output_type=tf.int32)
    reason = tf.gather(REASONS, tf.concat([outputs["reason"], [0]], 0)[row])
    check = tf.debugging.Assert(tf.reduce_all(outputs["accepted"]), ["The guard rejected row", row, reason])
    with tf.control_dependencies([check]):
        return {name: tf.identity(output) for name, output in outputs.items()}
