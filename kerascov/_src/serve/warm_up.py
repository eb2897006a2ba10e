"""The requests that TF Serving replays before it takes traffic, and a trial of that replay.

Its protocol buffers come in an optional package, so the four messages needed are framed here. The trial runs this
file by itself, so it imports nothing of kerascov.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

_FILE = "assets.extra/tf_serving_warmup_requests"


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited field of the protocol buffer wire format."""
    length, size = bytearray(), len(payload)
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + payload


def _fields(message: bytes, number: int) -> list[Any]:
    from google.protobuf import empty_pb2, unknown_fields

    found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in found if field.field_number == number]


def write(folder: Path, model_name: str, requests: dict[str, dict[str, np.ndarray]]) -> None:
    """One PredictionLog for each signature in `requests`, with its inputs by name."""
    import tensorflow as tf

    (folder / _FILE).parent.mkdir()
    with tf.io.TFRecordWriter(str(folder / _FILE)) as writer:
        for signature, inputs in requests.items():
            request = _field(1, _field(1, model_name.encode()) + _field(3, signature.encode()))  # model_spec
            for name, array in inputs.items():
                tensor = tf.make_tensor_proto(array).SerializeToString()
                request += _field(2, _field(1, name.encode()) + _field(2, tensor))  # inputs
            writer.write(_field(6, _field(1, request)))  # predict_log.request


def replay(folder: Path) -> None:
    """Load the version as a plain graph and send it each request. Like the server, this casts nothing."""
    import tensorflow as tf
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(folder)).signature_def
        for record in tf.compat.v1.io.tf_record_iterator(str(folder / _FILE)):
            request = _fields(_fields(record, 6)[0], 1)[0]
            signature, feeds = signatures[_fields(_fields(request, 1)[0], 3)[0].decode()], {}
            for entry in _fields(request, 2):
                name, tensor = _fields(entry, 1)[0].decode(), TensorProto.FromString(_fields(entry, 2)[0])
                if name not in signature.inputs or tensor.dtype != signature.inputs[name].dtype:
                    raise ValueError(f"The signature has no input {name!r} of type {tf.as_dtype(tensor.dtype).name}.")
                feeds[signature.inputs[name].name] = tf.make_ndarray(tensor)
            session.run([output.name for output in signature.outputs.values()], feeds)


if __name__ == "__main__":
    if not sys.argv[1:]:  # a server has no Keras, and it is half of the import; but TensorFlow Text needs it
        sys.modules["keras"] = None  # type: ignore[assignment]
    try:
        for library in ("tensorflow", *sys.argv[1:]):
            importlib.import_module(library)
        if name := sys.stdin.read():  # it comes once the folder is written, so that the imports cost no time
            replay(Path(name))
    except Exception as error:
        print(f"{type(error).__name__}: {getattr(error, 'message', error)}")
        sys.exit(1)
