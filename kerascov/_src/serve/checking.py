"""`check`: does the served model give what the local one does?"""

import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.backend import layers_of
from kerascov._src.backend.calling import predicted
from kerascov._src.backend.running import full_precision
from kerascov._src.core.errors import InputError, real_number, warn, whole_number
from kerascov._src.core.judgement import FAILED, INCONCLUSIVE, PASSED, Ruling, reasons, status_of
from kerascov._src.core.results import Result
from kerascov._src.core.storage import PathLike
from kerascov._src.measure.probe import has_classes
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import as_tensors, explained, keras_model, position, shape_fits
from kerascov._src.problem.fidelity import TF32_TOLERANCE, output_tolerance
from kerascov._src.problem.source import Source
from kerascov._src.problem.tasks.regression import Regression
from kerascov._src.problem.wrappers import Wrapper
from kerascov._src.serve.differences import Allowance, Answers, Reading
from kerascov._src.serve.folder import Folder
from kerascov._src.serve.forms import SENDABLE_TYPES, Form, as_declared, form_of_batch, named_inputs, named_outputs
from kerascov._src.serve.layers.guarded import Guarded, classifies, columns_in, declaration_in, in_guards_order, task_of
from kerascov._src.serve.remote import Limits, RestServer, Server, Tls, quoted

_GUARDED = ("guarded", "guarded_bytes", "strict")
_VERDICT = {"accepted", "reason", "score"}
_FLOAT32_ROUNDING = 1e-5
_TWO_STEPS = {"float16": 2.0**-9, "bfloat16": 2.0**-6}
_ALL_REJECTED = "The guard rejects all these inputs, as would one that is broken. Give some that it should accept."
_TF32 = (
    "A server on a recent GPU multiplies in TF32, which can give such differences. If yours does, pass "
    f"tolerance={TF32_TOLERANCE}, or start it with NVIDIA_TF32_OVERRIDE=0."
)


@dataclass(frozen=True, eq=False, repr=False)
class Agreement(Result):
    """A served model against a local one.

    Attributes:
        status: "passed", "failed", or "inconclusive" if these inputs could not have shown a difference.
        ok: Whether it passed.
        problems: What differs, with the expected against the actual, or else what would decide it.
        inputs: The rows compared: none if the metadata did not fit.
        differing: How many of them differ.
        changed: The share whose predicted class differs in some head; None for a task, or if no rows were compared.
        differences: The largest absolute difference of each output.
        served: The folder or the server that answered.
        version: The one version that gave all the answers.
        signature: The signature that was called.
    """

    status: str
    ok: bool
    problems: list[str]
    inputs: int
    differing: int
    changed: float | None
    differences: dict[str, float]
    served: str
    version: int | None
    signature: str


def check(
    model: Any,
    x: Any,
    served: str | os.PathLike[str],
    *,
    signature: str | None = None,
    sent: Any = None,
    tolerance: float | None = None,
    timeout: float = 30.0,
    retries: int = 3,
    max_request_bytes: int = 1_000_000,
    max_reply_bytes: int | None = None,
    headers: Mapping[str, str] | None = None,
    ca: PathLike | None = None,
    client_cert: PathLike | None = None,
    client_key: PathLike | None = None,
    batch_size: int | None = None,
) -> Agreement:
    """Compare `model.predict(x)` with a SavedModel folder, or with a model on TF Serving.

    Args:
        served: A version folder, the folder above it, or a URL: "http://HOST:8501/v1/models/NAME" or
            "grpc://HOST:8500/v1/models/NAME", which may go on with "/versions/N" or "/labels/L".
        signature: The one to call. By default "guarded" for a guarded model and "serving_default" for others.
        sent: What a client sends for the same rows, if that is not `x`: encoded images for a bytes signature, or the
            client's own arrays.
        tolerance: The largest difference that agrees, as a share of each output's spread over `x`. By default 0.001.
            It is 0.02 in mixed precision, and 0.03 for a server if this machine multiplies in TF32, since the server's
            GPU then probably does too. A decision that changes by more than rounding fails at any tolerance.
        timeout: Seconds that each request may take in all.
        retries: How often to repeat a request after a passing failure.
        max_request_bytes: The size at which a batch is split into several requests.
        max_reply_bytes: Where to stop reading a reply. By default, well above what the signature's outputs need.
        headers: Sent with each request, such as a proxy's authorisation. A `.netrc` file is never used.
        ca: For "https://" and "grpcs://": a PEM file of the authorities to trust, in place of the usual ones.
        client_cert: A PEM file with the certificate to show to a server that asks for one.
        client_key: Its private key, if that is in a file of its own.

    Returns:
        An `Agreement`, whose `ok` is true only if it passed. A server that cannot be used raises `ServingError`.

    Example:
        ```python
        result = kc.serving.check(model, x, "http://localhost:8501/v1/models/shop")
        print(result.status, result.problems)
        ```
    """
    spec, model = model, keras_model(model)
    tolerance = None if tolerance is None else real_number("tolerance", tolerance, 0)
    if not isinstance(served, str | os.PathLike):
        raise InputError(f"served must be a SavedModel folder or the URL of a TF Serving model; got {served!r}.")
    signature = signature or ("guarded" if isinstance(model, Guarded) else "serving_default")
    tls = _tls(str(served), ca, client_cert, client_key)
    if not isinstance(served, str) or not ("://" in served or "/v1/models/" in served):
        return compare(spec, x, Folder(Path(served)), signature, sent, tolerance, batch_size)
    limits = Limits(
        real_number("timeout", timeout, 1e-3, 1e6),
        whole_number("retries", retries, 0),
        whole_number("max_request_bytes", max_request_bytes),
        None if max_reply_bytes is None else whole_number("max_reply_bytes", max_reply_bytes),
    )
    server = _client_for(served)(served, limits, headers or {}, tls).connect()
    tolerance = output_tolerance(model) if tolerance is None else tolerance
    result = compare(spec, x, server, signature, sent, tolerance, batch_size)
    if failure := server.failed_upgrade():
        note = f"The server still answers with version {server.version}. {failure}"
        if not result.ok:
            return replace(result, problems=[*result.problems, note])
        warn(note)
    return result


def _tls(served: str, *files: PathLike | None) -> Tls:
    """The files are tried here, since gRPC would report a bad one as a server that is down."""
    tls = Tls(*(None if file is None else os.fspath(file) for file in files))
    if any(tls) and not served.startswith(("https://", "grpcs://")):
        raise InputError("Certificates are for TLS, so they need a URL that begins with https:// or grpcs://.")
    try:
        if tls.ca:
            ssl.create_default_context(cafile=tls.ca)
        if tls.client_cert or tls.client_key:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(tls.client_cert or "", tls.client_key, "")
    except OSError as error:
        raise InputError(
            f"{' or '.join(filter(None, tls))} cannot be used for TLS ({error}). Give PEM files, and with a client "
            "certificate its own key, without a password."
        ) from error
    return tls


def _client_for(url: str) -> type[Server]:
    if not url.startswith("grpc"):
        return RestServer
    try:
        from kerascov._src.serve.grpc_api import GrpcServer
    except ImportError as error:
        raise InputError("gRPC needs TF Serving's messages. Run: pip install tensorflow-serving-api") from error
    return GrpcServer


@full_precision()
def compare(
    model: Any,
    x: Any,
    source: Folder | Server,
    signature: str,
    sent: Any = None,
    tolerance: float | None = None,
    batch_size: int | None = None,
) -> Agreement:
    spec, with_classes, model = model, has_classes(model), keras_model(model)
    if isinstance(model, Guarded):
        with_classes, x = classifies(model), in_guards_order(columns_in(model), x)
    plain = model.model if isinstance(model, Guarded) else model
    local = model if signature in _GUARDED else plain
    tolerance = output_tolerance(plain) if tolerance is None else tolerance
    sent = _as_sent(frames.for_model(plain, sent), x)
    problems: list[str] = []
    answers, readings, accepted = Answers(), dict[str, Reading](), list[bool]()
    for batch in Source(plain, x).batches(batch_size):
        request = named_inputs(model, batch.x) if sent is None else data.take(sent, batch.indices)
        request, problems = _addressed(request, source.signatures, signature)
        if problems := [quoted(problem) for problem in problems]:
            break
        given = as_declared(model, batch.x)
        with explained(given):
            outputs = tree.map_structure(np.asarray, predicted(local, given, as_tensors(given)))
        expected = named_outputs(outputs, isinstance(local, Guarded))
        actual = source.predict(signature, request)
        if signature in _GUARDED and not isinstance(local, Guarded):
            names = [name for name in actual if name.startswith("prediction")]
            expected = dict(zip(sorted(names), (expected[name] for name in sorted(expected)), strict=False))
        elif len(expected) == len(actual) == 1:
            actual = dict(zip(expected, actual.values(), strict=True))
        if problems := _other_outputs(expected, actual):
            break
        answers.add(expected, actual)
        heads = outputs["prediction"] if isinstance(local, Guarded) else outputs
        readings = readings or _readings(spec, plain, heads, expected, with_classes)
        if set(actual) >= _VERDICT:
            accepted.append(bool(actual["accepted"].any()))
    found = answers.judged(_allowance(plain, tolerance), readings)
    rulings = [*(Ruling(FAILED, problem) for problem in problems), *found.rulings]
    may_be_tf32 = found.differing and isinstance(source, Server)
    if may_be_tf32 and not answers.judged(_allowance(plain, TF32_TOLERANCE), readings).differing:
        rulings.append(Ruling(FAILED, _TF32))
    if accepted and not any(accepted):
        rulings.append(Ruling(INCONCLUSIVE, _ALL_REJECTED))
    status, share = status_of(rulings), found.changed / answers.rows if answers.rows and with_classes else None
    figures = answers.rows, found.differing, share, found.largest
    return Agreement(status, status == PASSED, reasons(rulings), *figures, source.name, source.version, signature)


def _allowance(model: Any, tolerance: float) -> Allowance:
    """A tolerance that allows for TF32 says that the server may round so coarsely."""
    step = max((_TWO_STEPS.get(layer.compute_dtype, 0.0) for layer in layers_of(model)), default=0.0)
    rounding = output_tolerance(model) if step else _FLOAT32_ROUNDING
    return Allowance(tolerance, TF32_TOLERANCE if tolerance >= TF32_TOLERANCE else rounding, step)


def _readings(spec: Any, model: Any, heads: Any, named: dict[str, np.ndarray], classes: bool) -> dict[str, Reading]:
    """For each of the model's own outputs, under its served name. A threshold or a tolerance belongs to one of them."""
    stated, guarded = declaration_in(spec), keras_model(spec)
    task = task_of(guarded) if isinstance(guarded, Guarded) else spec
    limit = task.tolerance if isinstance(task, Regression) else None
    own = Reading(classes, stated.threshold, getattr(task, "from_logits", None), limit)
    paths, arrays = zip(*tree.flatten_with_path(heads), strict=True)
    names = ["/".join(map(str, path)) for path in paths]
    if not isinstance(heads, dict) and len(getattr(model, "output_names", ())) == len(arrays):
        names = list(model.output_names)
    output = task.output if isinstance(task, Wrapper) and task.output is not None else stated.output
    output = output.removeprefix("prediction/") if isinstance(output, str) and task is not spec else output
    chosen = None
    if len(arrays) == 1:
        chosen = arrays[0]
    elif output is not None or limit is not None:
        chosen = arrays[position("output", output, names)]
    rest = own if chosen is None else Reading(classes)
    is_guard = len(named) > len(arrays)
    return {name: own if one is chosen else rest for name, one in named.items() if not (is_guard and name in _VERDICT)}


def _as_sent(sent: Any, x: Any) -> dict[str, np.ndarray] | None:
    if sent is None:
        return None
    if isinstance(sent, list | tuple) and all(isinstance(item, bytes) for item in sent):
        sent = np.array(sent, object)
    arrays = data.as_arrays(sent, 1)
    arrays = arrays if isinstance(arrays, dict) else {f"input {i}": a for i, a in enumerate(tree.flatten(arrays))}
    if {len(array) for array in arrays.values()} != {data.length(data.unpack(x)[0])}:
        raise InputError(
            f"sent must have a row for each row of x, and x must be arrays; got {data.count(arrays)} and "
            f"{data.length(x)}. A single input needs a batch axis too."
        )
    return {name: array.astype(object) if array.dtype.kind in "SU" else array for name, array in arrays.items()}


def _addressed(
    request: dict[str, np.ndarray], signatures: dict[str, dict[str, Form]], signature: str
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The request under the served names, and how it fails to fit the metadata."""
    if signature not in signatures:
        return request, [f"Expected the signature {signature!r}, but the served model has {sorted(signatures)}."]
    forms, problems = signatures[signature], []
    if len(forms) == len(request) == 1:  # a lone input is named by a counter, and clients need not name it
        request = dict(zip(forms, request.values(), strict=True))
    if set(forms) != set(request):
        return request, [f"The served model takes the inputs {sorted(forms)}, but {sorted(request)} would be sent."]
    for name, array in request.items():
        form, actual = forms[name], form_of_batch(array)
        fits = form.shape is None or shape_fits(array.shape[1:], form.shape[1:])
        hint = ""
        if actual.dtype == "string" != form.dtype:
            hint = " For encoded images, export with a decoder and use signature='bytes'."
        elif form.dtype == "string" != actual.dtype:
            hint = " Pass the encoded images as sent=."
        elif form.dtype.endswith("float16"):
            hint = " TF Serving cannot take half precision: export again with kerascov."
        elif form.dtype not in SENDABLE_TYPES:
            hint = " TF Serving cannot take that type."
        elif "int" in form.dtype and (array != array.astype(form.dtype)).any():
            hint = " The values do not fit that type."
        if hint or not fits:
            problems.append(f"The served input {name!r} takes {form}, but {actual} would be sent.{hint}")
    return request, problems


def _other_outputs(expected: dict[str, np.ndarray], actual: dict[str, np.ndarray]) -> list[str]:
    wanted, found = ({name: _kind(array) for name, array in part.items()} for part in (expected, actual))
    if wanted and wanted.items() <= found.items():
        return []
    return [f"Expected outputs of the shapes {wanted}, but the served model gives {quoted(found)}."]


def _kind(array: np.ndarray) -> Any:
    return ("string", *array.shape[1:]) if array.dtype.kind in "OSU" else array.shape[1:]
