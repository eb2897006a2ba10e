"""A server on loopback that follows TF Serving's REST contract, and runs real SavedModels."""

import base64
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from tensorflow.python.tools.saved_model_utils import get_meta_graph_def

ROUTE = re.compile(r"/v1/models/(\w+)(?:/versions/(\d+)|/labels/(\w+))?(/metadata|:predict)?")


class Loopback(ThreadingHTTPServer):
    """`faults` are met one per request: None, (status, text), seconds to stall, or a function to call first."""

    def __init__(self, base):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.folders = base.name, {int(folder.name): folder for folder in base.iterdir()}
        self.loaded = {version: tf.saved_model.load(str(folder)) for version, folder in self.folders.items()}
        self.url = f"http://127.0.0.1:{self.server_port}/v1/models/{self.name}"
        self.clear()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def clear(self):
        self.states = dict.fromkeys(self.folders, "AVAILABLE")
        self.faults, self.seen, self.most_rows = [], [], np.inf

    def handle_error(self, request, client_address):
        pass  # a client that timed out has hung up

    def answer(self, path, body):
        name, version, label, verb = ROUTE.fullmatch(path).groups()
        wanted = [v for v in self.states if name == self.name and version in (None, str(v))]
        wanted = sorted(wanted)[:1] if label == "stable" else [] if label else wanted
        if not verb and wanted:
            return 200, {"model_version_status": [{"version": str(v), "state": self.states[v]} for v in wanted]}
        ready = max((v for v in wanted if self.states[v] == "AVAILABLE"), default=None)
        if ready is None:
            return 404, {"error": f"Servable not found for request: Latest({name})"}
        if verb == ":predict":
            return self.predict(ready, json.loads(body))
        definitions = get_meta_graph_def(str(self.folders[ready]), "serve").signature_def
        signatures = {key: MessageToDict(value, preserving_proto_field_name=True) for key, value in definitions.items()}
        spec = {"name": name, "signature_name": "", "version": str(ready)}
        return 200, {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}

    def predict(self, version, request):
        function = self.loaded[version].signatures[request.get("signature_name", "serving_default")]
        specs, tensors = function.structured_input_signature[1], {}
        for name, spec in specs.items():
            values = request["inputs"][name]
            if spec.dtype == tf.string:
                values = [base64.b64decode(v["b64"], validate=True) if isinstance(v, dict) else v for v in values]
            elif spec.dtype.is_integer and np.array(values).dtype.kind == "f":
                return 400, {"error": "JSON Value: 1.0 Type: Number is not of expected type: int32"}
            if len(values) > self.most_rows:
                return 400, {"error": f"Task size {len(values)} is larger than maximum input batch size"}
            tensors[name] = tf.constant(values, spec.dtype)
        try:
            outputs = {name: tensor.numpy().tolist() for name, tensor in function(**tensors).items()}
        except tf.errors.OpError as error:
            return 400, {"error": error.message}
        return 200, {"outputs": outputs if len(outputs) > 1 else next(iter(outputs.values()))}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, len(body)))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if callable(fault):
            fault()
        elif isinstance(fault, float):
            time.sleep(fault)
        status, reply = fault if isinstance(fault, tuple) else self.server.answer(self.path, body)
        payload = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_POST = do_GET

    def log_message(self, *args):
        pass
