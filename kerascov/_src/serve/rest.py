"""TF Serving's REST API."""

import base64
import contextlib
import json
import reprlib
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import numpy as np
import requests

from kerascov._src.core.errors import ServingError
from kerascov._src.serve.forms import Form, form_of
from kerascov._src.serve.remote import Arrays, Server, Signature, Status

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
