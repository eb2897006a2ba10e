"""The requests that TF Serving replays before it takes traffic.

Its protocol buffers come in a package that pins TensorFlow, so the four messages needed are framed here.
"""

from pathlib import Path

import numpy as np


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited field of the protocol buffer wire format."""
    length, size = bytearray(), len(payload)
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + payload


def write(folder: Path, model_name: str, requests: dict[str, dict[str, np.ndarray]]) -> None:
    """One PredictionLog for each signature in `requests`, with its inputs by name."""
    import tensorflow as tf

    (folder / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(folder / "assets.extra" / "tf_serving_warmup_requests")) as writer:
        for signature, inputs in requests.items():
            request = _field(1, _field(1, model_name.encode()) + _field(3, signature.encode()))  # model_spec
            for name, array in inputs.items():
                tensor = tf.make_tensor_proto(array).SerializeToString()
                request += _field(2, _field(1, name.encode()) + _field(2, tensor))  # inputs
            writer.write(_field(6, _field(1, request)))  # predict_log.request
