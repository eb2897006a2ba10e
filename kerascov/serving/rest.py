"""A client for one version of one model on TF Serving's REST API."""

import base64
import json
import re
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import requests

from kerascov.core.errors import InputError, ServingError
from kerascov.models import data
from kerascov.serving.forms import Form

_URL = re.compile(
    r"(?P<model>https?://[^?#]+/v1/models/[^/:?#]+)(?P<choice>/(?:versions/\d+|labels/[^/:]+))?(?::predict|/metadata)?/?"
)
_TYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}
_KINDS = {400: "rejected", 404: "not_found", 413: "too_large", 429: "unavailable", 502: "unavailable"}
_KINDS |= {501: "rejected", 503: "unavailable", 504: "timeout"}
_TRANSIENT = ("unreachable", "unavailable", "timeout", "loading")
_FIRST_WAIT = 0.25


class Server:
    """Reads the metadata, and from then on speaks only to the version that answered."""

    def __init__(self, url: str, timeout: float, retries: int, most_bytes: int, headers: Mapping[str, str]) -> None:
        self.name = re.sub(r"//[^/]*@", "//", url)  # messages must not show a password
        parts = _URL.fullmatch(url)
        if parts is None:
            raise InputError(f"{self.name!r} is not a model's URL, which has the form http://HOST:8501/v1/models/NAME.")
        self._timeout, self._retries, self._most_bytes, self._headers = timeout, retries, most_bytes, dict(headers)
        self._model, self._most_rows = parts["model"], np.inf
        self._url = self._model + (parts["choice"] or "")
        metadata = self._retrying(self._metadata)
        try:
            self.version = int(metadata["model_spec"]["version"])
            found = metadata["metadata"]["signature_def"]["signature_def"]
            found = {name: entry for name, entry in found.items() if not name.startswith("__")}
            #: The inputs of each signature.
            self.signatures = {
                name: {key: _form(tensor) for key, tensor in entry["inputs"].items()} for name, entry in found.items()
            }
            self._outputs = {name: list(entry["outputs"]) for name, entry in found.items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ServingError("bad_reply", f"{self.name} sent no TF Serving metadata: {metadata!r:.300}") from error
        self._url = f"{self._model}/versions/{self.version}"

    def predict(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """In as many requests as the limits on their size need."""
        parts, start, count = [], 0, data.count(inputs)
        while start < count:
            rows = int(min(self._most_rows, count - start))
            body = self._body(signature, data.take(inputs, slice(start, start + rows)))
            if len(body) > self._most_bytes and rows > 1:
                self._most_rows = max(1, int(0.95 * rows * self._most_bytes / len(body)))
                continue
            try:
                reply = self._retrying(lambda body=body: self._request(f"{self._url}:predict", body))
            except ServingError as error:
                if error.kind == "not_found":
                    message = f"Version {self.version} was unloaded during the check; run it again. {error}"
                    raise ServingError("version_changed", message) from error
                if error.kind != "too_large" or rows == 1:
                    raise
                self._most_rows = rows // 2
                continue
            parts.append(self._arrays(signature, reply, rows))
            start += rows
        return data.concatenate(parts)

    def _body(self, signature: str, inputs: dict[str, np.ndarray]) -> bytes:
        forms = self.signatures[signature]
        # An integer input refuses 1.0.
        lists = {name: (a if a.dtype.hasobject else a.astype(forms[name].dtype)).tolist() for name, a in inputs.items()}
        body = {"signature_name": signature, "inputs": lists}
        return json.dumps(body, separators=(",", ":"), default=lambda b: {"b64": base64.b64encode(b).decode()}).encode()

    def _arrays(self, signature: str, reply: Any, rows: int) -> dict[str, np.ndarray]:
        names = self._outputs[signature]
        try:
            outputs = reply["outputs"] if len(names) > 1 else {names[0]: reply["outputs"]}  # a lone one has no name
            arrays = {name: np.asarray(outputs[name]) for name in names}
            if all(len(array) == rows for array in arrays.values()):
                return arrays
        except (KeyError, TypeError, ValueError):
            pass
        raise ServingError("bad_reply", f"{self.name} did not send {rows} rows of {names}: {reply!r:.300}")

    def _metadata(self) -> Any:
        try:
            return self._request(f"{self._url}/metadata")
        except ServingError as error:
            if error.kind == "not_found" and (state := self._loading_state()):
                raise ServingError("loading", f"{self.name} is not ready: it is {state}. {error}") from error
            raise

    def _loading_state(self) -> str | None:
        try:
            states = [entry["state"] for entry in self._request(self._url)["model_version_status"]]
        except (ServingError, KeyError, TypeError):
            return None
        return next((state for state in states if state in ("START", "LOADING")), None)

    def _retrying(self, send: Any) -> Any:
        for attempt in range(self._retries):
            try:
                return send()
            except ServingError as error:
                if error.kind not in _TRANSIENT:
                    raise
            time.sleep(min(_FIRST_WAIT * 2**attempt, 8))
        return send()

    def _request(self, url: str, body: bytes | None = None) -> Any:
        try:
            # A redirect would send the data somewhere that the caller did not name.
            response = requests.request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers={"Content-Type": "application/json", **self._headers},
                timeout=self._timeout,
                allow_redirects=False,
            )
        except requests.Timeout as error:
            raise ServingError("timeout", f"{self.name} did not answer within {self._timeout:g} s.") from error
        except requests.RequestException as error:
            raise ServingError(
                "unreachable",
                f"{self.name} cannot be reached ({type(error).__name__}). Check that the server is up, and that this "
                "is its --rest_api_port, not its gRPC port.",
            ) from error
        try:
            reply = json.loads(response.content)
        except ValueError:
            reply = None
        if response.status_code == 200 and reply is not None:
            return reply
        said = str(reply["error"] if isinstance(reply, dict) and "error" in reply else response.text[:500].strip())
        kind = _KINDS.get(response.status_code, "bad_reply")
        if "larger than maximum input batch size" in said or "OOM when allocating" in said:
            kind = "too_large"
        moved = f" (to {response.headers['Location']})" if response.is_redirect else ""
        raise ServingError(kind, f"{self.name} answered {response.status_code}{moved}: {said}")


def _form(tensor: dict[str, Any]) -> Form:
    shape = tensor["tensor_shape"]
    sizes = tuple(None if int(side["size"]) < 0 else int(side["size"]) for side in shape.get("dim", ()))
    dtype = _TYPES.get(tensor["dtype"], tensor["dtype"].removeprefix("DT_").lower())
    return Form(dtype, None if shape.get("unknown_rank") else sizes)
