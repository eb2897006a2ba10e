"""Servers on loopback that follow TF Serving's REST and gRPC contracts, and run real SavedModels."""

import base64
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2
from tensorflow_serving.apis import model_service_pb2_grpc as models
from tensorflow_serving.apis import prediction_service_pb2_grpc as predictions

ROUTE = re.compile(r"/v1/models/(\w+)(?:/versions/(\d+)|/labels/(\w+))?(/metadata|:predict)?")


class Refusal(Exception):
    """An HTTP status, and the server's message."""


class Loopback(ThreadingHTTPServer):
    """`faults` are met one per request: None, (status, text), seconds to stall, a function to call first, or a list
    of the raw reply's pieces, with seconds to wait between them.
    """

    def __init__(self, base, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.folders = base.name, {int(folder.name): folder for folder in base.iterdir()}
        self.sessions = {version: tf.compat.v1.Session(graph=tf.Graph()) for version in self.folders}
        self.signatures = {
            version: tf.compat.v1.saved_model.load(self.sessions[version], ["serve"], str(folder)).signature_def
            for version, folder in self.folders.items()
        }
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/v1/models/{self.name}"
        self.clear()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def clear(self):
        self.states = dict.fromkeys(self.folders, "AVAILABLE")
        self.faults, self.seen, self.most_rows, self.errors = [], [], np.inf, {}
        self.logins = set()

    def handle_error(self, request, client_address):
        pass  # a client that timed out has hung up

    def find(self, name, version, label):
        """The versions that a request names."""
        if label and label != "stable":
            raise Refusal(400, f"Unrecognized servable version label: {label}")
        wanted = [v for v in self.states if name == self.name and version in (None, v)]
        return sorted(wanted)[:1] if label else wanted

    def ready(self, name, version, label):
        ready = [v for v in self.find(name, version, label) if self.states[v] == "AVAILABLE"]
        if not ready:
            raise Refusal(404, f"Servable not found for request: Latest({name})")
        return max(ready)

    def status(self, name, version, label):
        if not (wanted := self.find(name, version, label)):
            raise Refusal(404, f"Could not find any versions of model {name}")
        errors = {v: {"error_code": "NOT_FOUND", "error_message": said} for v, said in self.errors.items()}
        return [{"version": v, "state": self.states[v], "status": errors.get(v, {})} for v in wanted]

    def run(self, version, signature, inputs):
        signature = self.signatures[version][signature or "serving_default"]
        if (rows := max(map(len, inputs.values()))) > self.most_rows:
            raise Refusal(400, f"Task size {rows} is larger than maximum input batch size")
        feeds = {tensor.name: inputs[name] for name, tensor in signature.inputs.items()}
        try:
            return self.sessions[version].run({name: tensor.name for name, tensor in signature.outputs.items()}, feeds)
        except tf.errors.OpError as error:
            raise Refusal(400, error.message) from None

    def answer(self, path, body):
        name, version, label, verb = ROUTE.fullmatch(path).groups()
        choice = name, version and int(version), label
        if not verb:
            return {"model_version_status": [e | {"version": str(e["version"])} for e in self.status(*choice)]}
        version = self.ready(*choice)
        if verb == ":predict":
            return self.predict(version, json.loads(body))
        definitions = self.signatures[version]
        signatures = {key: MessageToDict(value, preserving_proto_field_name=True) for key, value in definitions.items()}
        spec = {"name": name, "signature_name": "", "version": str(version)}
        return {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}

    def predict(self, version, request):
        def decoded(value):
            return base64.b64decode(value["b64"], validate=True) if isinstance(value, dict) else value

        inputs = {}
        for name, tensor in self.signatures[version][request["signature_name"]].inputs.items():
            values, dtype = request["inputs"][name], tf.as_dtype(tensor.dtype)
            if dtype.is_integer and np.array(values).dtype.kind == "f":
                raise Refusal(400, "JSON Value: 1.0 Type: Number is not of expected type: int32")
            inputs[name] = np.vectorize(decoded, [object])(np.array(values, object)) if dtype == tf.string else values
        outputs = {name: a.tolist() for name, a in self.run(version, request["signature_name"], inputs).items()}
        return {"outputs": outputs if len(outputs) > 1 else next(iter(outputs.values()))}


class GrpcFront(predictions.PredictionServiceServicer, models.ModelServiceServicer):
    """The same models and faults as a `Loopback`, behind the stubs of tensorflow-serving-api."""

    def __init__(self, rest, most_bytes=4 << 20, credentials=None):
        self.rest, self.spoil = rest, None
        self.server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.max_receive_message_length", most_bytes)])
        predictions.add_PredictionServiceServicer_to_server(self, self.server)
        models.add_ModelServiceServicer_to_server(self, self.server)
        if credentials is None:
            self.url = f"grpc://127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}/v1/models/{rest.name}"
        else:
            port = self.server.add_secure_port("127.0.0.1:0", credentials)
            self.url = f"grpcs://127.0.0.1:{port}/v1/models/{rest.name}"
        self.server.start()

    def ask(self, function, spec, context):
        fault = self.rest.faults.pop(0) if self.rest.faults else None
        time.sleep(fault if isinstance(fault, float) else 0)
        try:
            if isinstance(fault, tuple):
                raise Refusal(*fault)
            return function(spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label)
        except Refusal as refusal:
            code = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 503: "UNAVAILABLE"}[refusal.args[0]]
            context.abort(grpc.StatusCode[code], refusal.args[1][:2000])

    def GetModelStatus(self, request, context):
        status = self.ask(self.rest.status, request.model_spec, context)
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=status)

    def GetModelMetadata(self, request, context):
        version = self.ask(self.rest.ready, request.model_spec, context)
        reply = get_model_metadata_pb2.GetModelMetadataResponse(model_spec={"version": {"value": version}})
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=self.rest.signatures[version])
        reply.metadata[request.metadata_field[0]].Pack(signatures)
        return reply

    def Predict(self, request, context):
        def run(*choice):
            version, name = self.rest.ready(*choice), request.model_spec.signature_name
            if any(
                request.inputs[key].dtype != t.dtype for key, t in self.rest.signatures[version][name].inputs.items()
            ):
                raise Refusal(400, "Expects arg[0] to be of another type")
            return self.rest.run(version, name, {key: tf.make_ndarray(t) for key, t in request.inputs.items()})

        outputs = self.ask(run, request.model_spec, context)
        reply = predict_pb2.PredictResponse(outputs={key: tf.make_tensor_proto(a) for key, a in outputs.items()})
        if self.spoil:
            self.spoil(reply)
        return reply


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, len(body)))
        self.server.logins.add(self.headers.get("Authorization"))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if callable(fault):
            fault()
        elif isinstance(fault, float):
            time.sleep(fault)
        elif isinstance(fault, list):
            for piece in fault:
                time.sleep(piece) if isinstance(piece, float) else self.server.seen.append(self.wfile.write(piece))
            return
        try:
            status, reply = fault if isinstance(fault, tuple) else (200, self.server.answer(self.path, body))
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": refusal.args[1]}
        payload = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_POST = do_GET

    def log_message(self, *args):
        pass
