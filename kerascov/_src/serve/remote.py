"""One version of one model on a TF Serving server, whichever protocol carries the requests."""

import abc
import base64
import contextlib
import json
import math
import re
import reprlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import numpy as np
import requests

from kerascov._src.core.errors import InputError, ServingError
from kerascov._src.problem import data
from kerascov._src.serve.forms import Form, as_served, form_of

_URL = re.compile(
    r"(?P<scheme>https?|grpcs?)://(?P<host>[^?#]+)/v1/models/(?P<model>[^/:?#]+)"
    r"(?:/versions/(?P<version>\d{1,18})|/labels/(?P<label>[^/:]+))?(?::predict|/metadata)?/?"
)
_TRANSIENT = ("unreachable", "unavailable", "timeout", "loading")
_FIRST_WAIT = 0.25
_SMALL_REPLY, _OPEN_REPLY, _BYTES_PER_VALUE = 4 << 20, 256 << 20, 64
_MOST_QUOTED = 1000
T = TypeVar("T")
Arrays = dict[str, np.ndarray]


class Limits(NamedTuple):
    timeout: float
    retries: int
    request_bytes: int
    reply_bytes: int | None


class Tls(NamedTuple):
    """Paths of PEM files."""

    ca: str | None
    client_cert: str | None
    client_key: str | None


class Signature(NamedTuple):
    inputs: dict[str, Form]
    outputs: dict[str, Form]


class Status(NamedTuple):
    version: int
    state: str
    error: str


class Server(abc.ABC):
    """`connect` reads the metadata, and from then on only the version that answered is asked."""

    def __init__(self, url: str, limits: Limits, headers: Mapping[str, str], tls: Tls) -> None:
        self.name = re.sub(r"^(\w+://)?.*@", r"\1", url).partition("?")[0]  # messages must not show a password
        parts = _URL.fullmatch(url)
        if parts is None:
            raise InputError(
                f"{self.name!r} is not a model's URL, which has the form http://HOST:8501/v1/models/NAME or "
                "grpc://HOST:8500/v1/models/NAME."
            )
        self._scheme, self._host, self._model, self._label = parts.group("scheme", "host", "model", "label")
        self.version = None if parts["version"] is None else int(parts["version"])
        self._wants_latest = self.version is None and self._label is None
        self._limits, self._headers, self._tls, self._most_rows = limits, dict(headers), tls, math.inf
        secure = self._scheme.endswith("s")
        self._tls_advice = " It may need its own CA, or a client certificate." if secure else ""
        for name, value in headers.items():  # the clients' own errors would quote it
            text = value.decode("latin-1") if isinstance(value, bytes) and not name.endswith("-bin") else value
            if isinstance(text, str) and not re.fullmatch(r"(?!\s)[ -~\xa0-\xff]*", text):
                raise InputError(
                    f"The header {name!r} holds a line break, a leading space or a character that cannot be sent. "
                    "Strip it."
                )

    @abc.abstractmethod
    def _metadata(self, most_bytes: int) -> tuple[int, dict[str, Signature]]: ...

    @abc.abstractmethod
    def _statuses(self, most_bytes: int) -> list[Status]:
        """Of all the model's versions."""

    @abc.abstractmethod
    def _encoded(self, signature: str, inputs: Arrays) -> bytes: ...

    @abc.abstractmethod
    def _predict(self, request: bytes, outputs: dict[str, Form], most_bytes: int) -> Arrays: ...

    def connect(self) -> "Server":
        self.version, found = self._retrying(self._metadata_if_ready)
        self._signatures = {name: entry for name, entry in found.items() if not name.startswith("__")}
        #: The inputs of each signature.
        self.signatures = {name: entry.inputs for name, entry in self._signatures.items()}
        return self

    def predict(self, signature: str, inputs: Arrays) -> Arrays:
        """In as many requests as the limits on their size need."""
        inputs, most_bytes = as_served(inputs, self.signatures[signature]), self._limits.request_bytes
        parts: list[Arrays] = []
        start, count = 0, data.count(inputs)
        while start < count:
            rows = int(min(self._most_rows, count - start))
            request = self._encoded(signature, data.take(inputs, slice(start, start + rows)))
            if len(request) > most_bytes and rows > 1:
                self._most_rows = max(1, int(0.95 * rows * most_bytes / len(request)))
                continue
            try:
                parts.append(self._answer(signature, request, rows))
            except ServingError as error:
                if error.kind == "not_found":
                    message = f"Version {self.version} was unloaded during the check; run it again. {error}"
                    raise ServingError("version_changed", message) from error
                if error.kind != "too_large" or rows == 1:
                    raise
                self._most_rows = rows // 2
                continue
            start += rows
        try:
            return data.concatenate(parts)
        except ValueError as error:
            raise self._bad_reply("outputs whose shape changes from one request to the next") from error

    def failed_upgrade(self) -> str | None:
        """The server goes on answering with an old version when a newer one does not load."""
        statuses = self._known_statuses() if self._wants_latest else []
        return _failure([status for status in statuses if status.version > (self.version or 0)])

    def _answer(self, signature: str, request: bytes, rows: int) -> Arrays:
        forms = self._signatures[signature].outputs
        most_bytes = self._limits.reply_bytes or _reply_bytes(forms, rows)
        outputs = self._retrying(lambda: self._predict(request, forms, most_bytes))
        for name, form in forms.items():
            array = outputs.get(name, np.array(None))
            of_its_type = array.dtype.kind in ("SUO" if form.dtype == "string" else "biuf")
            if not of_its_type or array.shape[:1] != (rows,):
                raise self._bad_reply(f"no {rows} rows of {form.dtype} for {name!r}")
        return {name: outputs[name] for name in forms}

    def _metadata_if_ready(self) -> tuple[int, dict[str, Signature]]:
        try:
            return self._metadata(self._limits.reply_bytes or _SMALL_REPLY)
        except ServingError as error:
            if error.kind != "not_found" or self._label:
                raise
            statuses = [status for status in self._known_statuses() if self.version in (None, status.version)]
            if failure := _failure(statuses):
                raise ServingError("not_found", f"{self.name} is not served. {failure}") from error
            if state := next((one.state for one in statuses if one.state in ("START", "LOADING")), None):
                raise ServingError("loading", f"{self.name} is not ready: it is {state}. {error}") from error
            raise

    def _known_statuses(self) -> list[Status]:
        try:
            return self._statuses(_SMALL_REPLY)
        except ServingError:  # a proxy may not pass this route
            return []

    def _retrying(self, send: Callable[[], T]) -> T:
        for attempt in range(self._limits.retries):
            try:
                return send()
            except ServingError as error:
                if error.kind not in _TRANSIENT:
                    raise
            time.sleep(min(_FIRST_WAIT * 2**attempt, 8))
        return send()

    def _refusal(self, kind: str, status: Any, said: str) -> ServingError:
        if "larger than maximum input batch size" in said or "OOM when allocating" in said:
            kind = "too_large"
        elif "Unrecognized servable version label" in said:
            kind = "not_found"
        return ServingError(kind, f"{self.name} answered {quoted(status)}: {quoted(said)}")

    def _bad_reply(self, what: str) -> ServingError:
        return ServingError("bad_reply", f"{self.name} sent {quoted(what)}.")

    def _too_long(self, most_bytes: int) -> ServingError:
        return self._bad_reply(f"over {most_bytes:,} bytes. If the reply should be that long, raise max_reply_bytes")

    def _timed_out(self) -> ServingError:
        return ServingError("timeout", f"{self.name} did not answer within {self._limits.timeout:g} s.")


def quoted(text: Any) -> str:
    """A server's words, short and with nothing that would steer a terminal."""
    text = str(text).strip()
    shown = text if len(text) <= _MOST_QUOTED else f"{text[: _MOST_QUOTED // 2]} ... {text[-_MOST_QUOTED // 2 :]}"
    return "".join(letter if letter.isprintable() else " " for letter in shown)


def _failure(statuses: list[Status]) -> str | None:
    failed = max((status for status in statuses if status.error), default=None)
    return failed and f"Version {failed.version} failed to load: {quoted(failed.error)}"


def _reply_bytes(outputs: dict[str, Form], rows: int) -> int:
    """Ample for the declared outputs, written as text."""
    values = 0
    for form in outputs.values():
        if form.shape is None or None in form.shape[1:] or form.dtype == "string":
            return _OPEN_REPLY
        values += rows * math.prod(side or 1 for side in form.shape[1:])
    return min(_SMALL_REPLY + _BYTES_PER_VALUE * values, 4 * _OPEN_REPLY)


_KINDS = {400: "rejected", 404: "not_found", 413: "too_large", 429: "unavailable", 502: "unavailable"}
_KINDS |= {501: "rejected", 503: "unavailable", 504: "timeout"}


class RestServer(Server):
    def _metadata(self, most_bytes: int) -> tuple[int, dict[str, Signature]]:
        reply = self._request(f"{self._choice}/metadata", most_bytes)
        with self._reading("TF Serving metadata", reply):
            found = reply["metadata"]["signature_def"]["signature_def"]
            return int(reply["model_spec"]["version"]), {
                name: Signature(_forms(entry.get("inputs", {})), _forms(entry["outputs"]))
                for name, entry in found.items()
                if not name.startswith("__")
            }

    def _statuses(self, most_bytes: int) -> list[Status]:
        reply = self._request("", most_bytes)
        with self._reading("status", reply):
            return [
                Status(
                    int(entry["version"]), str(entry["state"]), str(entry.get("status", {}).get("error_message", ""))
                )
                for entry in reply["model_version_status"]
            ]

    def _encoded(self, signature: str, inputs: Arrays) -> bytes:
        body = {"signature_name": signature, "inputs": {name: array.tolist() for name, array in inputs.items()}}
        return json.dumps(body, separators=(",", ":"), default=lambda b: {"b64": base64.b64encode(b).decode()}).encode()

    def _predict(self, request: bytes, outputs: dict[str, Form], most_bytes: int) -> Arrays:
        reply = self._request(f"{self._choice}:predict", most_bytes, request)
        with self._reading(f"outputs {list(outputs)}", reply):
            # A lone output has no name.
            given = reply["outputs"] if len(outputs) > 1 else dict.fromkeys(outputs, reply["outputs"])
            return {name: _array(given[name], form) for name, form in outputs.items()}

    @property
    def _choice(self) -> str:
        if self.version is not None:
            return f"/versions/{self.version}"
        return f"/labels/{self._label}" if self._label else ""

    @contextlib.contextmanager
    def _reading(self, what: str, reply: Any) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise self._bad_reply(f"no {what}: {reprlib.repr(reply)}") from error

    def _request(self, route: str, most_bytes: int, body: bytes | None = None) -> Any:
        response, content = self._within_deadline(route, most_bytes, body)
        try:
            reply = json.loads(content)
        except (ValueError, RecursionError):
            reply = None
        if response.status_code == 200 and reply is not None:
            return reply
        if response.status_code == 200 and len(content) > most_bytes:
            raise self._too_long(most_bytes)
        said = reply.get("error") if isinstance(reply, dict) else None
        said = said if isinstance(said, str) else content[:500].decode(errors="replace")
        moved = f" (to {response.headers['Location']})" if response.is_redirect else ""
        raise self._refusal(_KINDS.get(response.status_code, "bad_reply"), f"{response.status_code}{moved}", said)

    def _within_deadline(self, route: str, most_bytes: int, body: bytes | None) -> tuple[requests.Response, bytearray]:
        """The timeout of `requests` starts anew with each byte, so another thread reads while this one waits."""
        answer: futures.Future[tuple[requests.Response, bytearray]] = futures.Future()
        abandoned, tls = threading.Event(), self._tls
        url = f"{self._scheme}://{self._host}/v1/models/{self._model}{route}"

        def read() -> None:
            try:
                with requests.request(
                    "GET" if body is None else "POST",
                    url,
                    data=body,
                    headers={"Content-Type": "application/json", **self._headers},
                    # With no auth at all, a login from .netrc would be sent.
                    auth=login if any(login := requests.utils.get_auth_from_url(url)) else lambda request: request,
                    verify=tls.ca or True,
                    cert=tls.client_cert and (tls.client_cert, tls.client_key or tls.client_cert),
                    timeout=self._limits.timeout + 1,
                    allow_redirects=False,  # a redirect would send the data somewhere that the caller did not name
                    stream=True,
                    hooks={"response": _unread_if_redirect},
                ) as response:
                    content = bytearray()
                    for piece in response.iter_content(1 << 14):
                        content += piece
                        if len(content) > most_bytes or abandoned.is_set():
                            break
                answer.set_result((response, content))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=read, daemon=True).start()
        try:
            return answer.result(self._limits.timeout)
        except (futures.TimeoutError, requests.Timeout) as error:
            raise self._timed_out() from error
        except requests.exceptions.ContentDecodingError as error:
            raise self._bad_reply("a reply that cannot be decompressed") from error
        except (requests.RequestException, ValueError) as error:
            raise ServingError(
                "unreachable",
                f"{self.name} cannot be reached ({type(error).__name__}). Check that the server is up, and that this "
                f"is its --rest_api_port. For its gRPC port, write grpc:// in place of http://.{self._tls_advice}",
            ) from error
        finally:
            abandoned.set()


def _unread_if_redirect(response: requests.Response, **_: Any) -> None:
    """`requests` reads the whole body of a redirect, even of one that it does not follow."""
    if response.is_redirect:
        response.raw.close()


def _forms(tensors: dict[str, Any]) -> dict[str, Form]:
    def form(dtype: str, shape: dict[str, Any]) -> Form:
        return form_of(dtype, [int(side["size"]) for side in shape.get("dim", ())], shape.get("unknown_rank", False))

    return {name: form(tensor["dtype"], tensor["tensor_shape"]) for name, tensor in tensors.items()}


def _array(values: Any, form: Form) -> np.ndarray:
    # As objects first: one long string would make NumPy give every value as much room.
    array = np.array(values, object)
    if form.dtype == "string":
        texts = [
            base64.b64decode(value["b64"]) if isinstance(value, dict) else value.encode() for value in array.ravel()
        ]
        return np.array(texts, object).reshape(array.shape)
    if not set(map(type, array.ravel())) <= {bool, int, float}:
        raise TypeError("not numbers")
    return array.astype(np.float64)
