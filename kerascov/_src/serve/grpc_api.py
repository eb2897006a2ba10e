"""TF Serving's gRPC API. It needs the extra `kerascov[grpc]`."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, model_pb2, predict_pb2

from kerascov._src.core.errors import InputError, ServingError
from kerascov._src.serve.folder import forms_in
from kerascov._src.serve.forms import Form
from kerascov._src.serve.remote import Arrays, Server, Signature, Status, quoted

_KINDS = {"INVALID_ARGUMENT": "rejected", "FAILED_PRECONDITION": "rejected", "UNIMPLEMENTED": "rejected"}
_KINDS |= {"NOT_FOUND": "not_found", "RESOURCE_EXHAUSTED": "unavailable", "UNAVAILABLE": "unavailable"}
_STATES = {number: name for name, number in get_model_status_pb2.ModelVersionStatus.State.items()}


class GrpcServer(Server):
    def _metadata(self, most_bytes: int) -> tuple[int, dict[str, Signature]]:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._spec(), metadata_field=["signature_def"]
        )
        content = self._call("PredictionService/GetModelMetadata", request.SerializeToString(), most_bytes)
        with self._reading("TF Serving metadata"):
            reply = get_model_metadata_pb2.GetModelMetadataResponse.FromString(content)
            found = get_model_metadata_pb2.SignatureDefMap()
            if not reply.metadata["signature_def"].Unpack(found):
                raise ValueError("no signatures")
            return reply.model_spec.version.value, {
                name: Signature(forms_in(entry.inputs), forms_in(entry.outputs))
                for name, entry in found.signature_def.items()
            }

    def _statuses(self, most_bytes: int) -> list[Status]:
        request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": self._model})
        content = self._call("ModelService/GetModelStatus", request.SerializeToString(), most_bytes)
        with self._reading("status"):
            reply = get_model_status_pb2.GetModelStatusResponse.FromString(content)
        return [
            Status(entry.version, _STATES.get(entry.state, "UNKNOWN"), entry.status.error_message)
            for entry in reply.model_version_status
        ]

    def _encoded(self, signature: str, inputs: Arrays) -> bytes:
        tensors = {name: tf.make_tensor_proto(array) for name, array in inputs.items()}
        return predict_pb2.PredictRequest(model_spec=self._spec(signature), inputs=tensors).SerializeToString()

    def _predict(self, request: bytes, outputs: dict[str, Form], most_bytes: int) -> Arrays:
        content = self._call("PredictionService/Predict", request, most_bytes)
        with self._reading(f"outputs {list(outputs)}"):
            tensors = predict_pb2.PredictResponse.FromString(content).outputs
            # A tensor may state any shape, and NumPy would fill it with the last value given.
            if sum(abs(math.prod(side.size for side in t.tensor_shape.dim)) for t in tensors.values()) > most_bytes:
                raise self._too_long(most_bytes)
            return {name: tf.make_ndarray(tensors[name]) for name in outputs}

    def _spec(self, signature: str = "") -> Any:
        choice = {"version_label": self._label} if self.version is None else {"version": {"value": self.version}}
        return model_pb2.ModelSpec(name=self._model, signature_name=signature, **choice)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (DecodeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise self._bad_reply(f"no {what}") from error

    def _channel(self, most_bytes: int) -> Any:
        if "@" in self._host or "/" in self._host:
            raise InputError("A gRPC URL has the form grpc://HOST:8500/v1/models/NAME. Pass credentials as headers=.")
        options = [("grpc.max_receive_message_length", min(most_bytes, 2**31 - 1))]
        if self._scheme == "grpcs":
            ca, chain, key = (Path(file).read_bytes() if file else None for file in self._tls)
            credentials = grpc.ssl_channel_credentials(ca, key or chain, chain)
            return grpc.secure_channel(f"dns:///{self._host}", credentials, options)
        return grpc.insecure_channel(f"dns:///{self._host}", options)

    def _call(self, method: str, request: bytes, most_bytes: int) -> bytes:
        headers = [(name.lower(), value) for name, value in self._headers.items()]
        try:
            # A channel for each request: the cap on replies is the channel's, and one that failed waits to reconnect.
            with self._channel(most_bytes) as channel:
                call = channel.unary_unary(f"/tensorflow.serving.{method}")
                return call(request, timeout=self._limits.timeout, metadata=headers)
        except grpc.RpcError as error:
            code, said = error.code().name, error.details() or ""
            if code == "DEADLINE_EXCEEDED":
                raise self._timed_out() from error
            if code == "RESOURCE_EXHAUSTED" and "larger than max (" in said:
                ours = f"vs. {most_bytes})" in said and "SERVER" not in said
                raise (self._too_long(most_bytes) if ours else self._refusal("too_large", code, said)) from error
            if code == "UNAVAILABLE" and any(sign in said for sign in ("failed to connect", "resolution", "resolving")):
                raise ServingError(
                    "unreachable",
                    f"{self.name} cannot be reached. Check that the server is up, and that this is its gRPC --port."
                    f"{self._tls_advice} gRPC said: {quoted(said)}",
                ) from error
            raise self._refusal(_KINDS.get(code, "bad_reply"), code, said) from error
