"""The functions in an export. They are traced on TensorFlow, in inference mode."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import ops, tree

from kerascov import backend
from kerascov.backend.predicting import as_fit
from kerascov.layers import REASONS, CoverageTap, DecodeImage
from kerascov.layers.guarded import Guarded, served_type
from kerascov.layers.tap import read_taps
from kerascov.serving.forms import BYTES_INPUT, Inputs, named_outputs


def save(model: Any, inputs: Inputs, decoder: DecodeImage | None, folder: Path) -> None:
    plain = model.model if isinstance(model, Guarded) else model
    specs = [tf.TensorSpec(form.shape, form.dtype, name) for name, form in inputs.forms.items()]
    structure = tree.pack_sequence_as(inputs.structure, specs)
    files = tf.TensorSpec((None,), tf.string, BYTES_INPUT)
    archive = keras.export.ExportArchive()
    archive.track(model)

    def add(name: str, function: Callable[[Any], Any], spec: Any) -> Any:
        return archive.add_endpoint(name, function, input_signature=[spec])

    def decoded(invalid: str) -> Callable[[Any], Any]:
        layer = DecodeImage.from_config({**decoder.get_config(), "invalid": invalid})  # type: ignore[union-attr]
        return lambda data: tree.pack_sequence_as(inputs.structure, [tf.cast(layer(data), specs[0].dtype)])

    def serve(x: Any) -> Any:
        outputs = as_fit(plain, x, training=False)
        return tree.map_structure(lambda output: ops.cast(output, served_type(output.dtype)), outputs)

    serve = add("serve", serve, structure)
    if decoder is not None:
        decode = decoded("raise")
        add("bytes", lambda data: serve(decode(data)), files)
    if isinstance(model, Guarded):
        guarded = add("guarded", lambda x: named_outputs(model(x, training=False), guarded=True), structure)
        add("strict", lambda x: _all_accepted(guarded(x)), structure)
        if decoder is not None:
            decode_or_nan = decoded("nan")
            add("guarded_bytes", lambda data: guarded(decode_or_nan(data)), files)
    if taps := [layer for layer in backend.layers_of(model) if isinstance(layer, CoverageTap)]:
        add("coverage", lambda reset: read_taps(taps, reset), tf.TensorSpec((), tf.bool, "reset"))
    archive.write_out(str(folder), verbose=False)


def _all_accepted(outputs: dict[str, Any]) -> dict[str, Any]:
    row = tf.argmax(tf.concat([outputs["reason"] > 0, [True]], 0), output_type=tf.int32)
    reason = tf.gather(REASONS, tf.concat([outputs["reason"], [0]], 0)[row])
    check = tf.debugging.Assert(tf.reduce_all(outputs["accepted"]), ["The guard rejected row", row, reason])
    with tf.control_dependencies([check]):
        return {name: tf.identity(output) for name, output in outputs.items()}
