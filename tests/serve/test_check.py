import contextlib
import io
import shutil
import socket
import ssl
import subprocess

import grpc
import keras
import numpy as np
import pytest
from PIL import Image

import kerascov as kc
from tests import gallery, tf32
from tests.serve.loopback import GrpcFront, Loopback

pytestmark = pytest.mark.long

X = gallery.uniform(4)


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("kerascov._src.serve.remote._FIRST_WAIT", 0.05)


@pytest.fixture(scope="module", params=["loopback", "grpc", "tensorflow_model_server"])
def url(request, exported):
    if request.param != "tensorflow_model_server":
        with Loopback(exported.parent) as server:
            front = GrpcFront(server)
            yield front.url if request.param == "grpc" else server.url
            front.server.stop(0)
            server.shutdown()
        return
    if not shutil.which(request.param):
        pytest.skip("tensorflow_model_server is not on PATH")
    port = free_port()
    options = f"--port={free_port()}", f"--rest_api_port={port}", f"--model_base_path={exported.parent}"
    with subprocess.Popen([request.param, "--model_name=fashion", *options]) as process:
        yield f"http://127.0.0.1:{port}/v1/models/fashion"
        process.terminate()


@pytest.fixture(scope="module")
def two_versions(tmp_path_factory):
    """(old model, new model, server). The new one has its two classes swapped."""
    base = tmp_path_factory.mktemp("models") / "rows"
    models = [gallery.sequential((4,), keras.layers.Dense(2, use_bias=False)) for _ in range(2)]
    weights = np.array([[0.3711, -0.8123], [-0.5297, 0.1931], [0.9042, 0.6617], [-0.7359, -0.2273]])
    for model, columns in zip(models, (weights, weights[:, ::-1]), strict=True):
        model.set_weights([columns])
        kc.serving.export(model, base)
    with Loopback(base) as server:
        yield *models, server
        server.shutdown()


@pytest.fixture
def served(two_versions):
    two_versions[2].clear()
    return two_versions


@pytest.fixture
def front(served):
    front = GrpcFront(served[2], most_bytes=400)
    yield front
    front.server.stop(0)


def refusal(model, url, **options):
    with pytest.raises(kc.serving.ServingError) as error:
        kc.serving.check(model, X, url, **{"retries": 0, **options})
    assert len(str(error.value)) < 1500
    return error.value.kind, str(error.value)


def test_a_served_guard_agrees_and_another_model_does_not(url, guarded, trained, fashion):
    x = fashion[1][0][:150]
    result = kc.serving.check(guarded, x, served=url, retries=9)
    assert (result.ok, result.inputs, result.version, result.signature, result.changed) == (True, 150, 1, "guarded", 0)
    assert kc.serving.check(trained, x, url).ok
    other = kc.zoo.lenet(1)
    result = kc.serving.check(other, x, url)
    assert not result.ok
    assert result.changed == np.mean(np.argmax(other(x), 1) != np.argmax(trained(x), 1))


def test_encoded_images_reach_the_bytes_signature_only(url, guarded, fashion):
    x, files = fashion[1][0][:5], [io.BytesIO() for _ in range(5)]
    for file, image in zip(files, x, strict=True):
        Image.fromarray(np.rint(255 * image[..., 0]).astype("uint8")).save(file, "PNG")
    files = [file.getvalue() for file in files]
    assert kc.serving.check(guarded, x, url, signature="guarded_bytes", sent=files, retries=9).problems == []
    (problem,) = kc.serving.check(guarded, x, url, sent=files).problems
    assert "takes float32 (None, 28, 28, 1), but string (None,)" in problem
    assert "signature='bytes'" in problem


def test_the_servers_own_message_is_kept(url, guarded, fashion):
    with pytest.raises(kc.serving.ServingError, match=r"(?s)(400|INVALID_ARGUMENT).*input_range") as error:
        kc.serving.check(guarded, 255 * fashion[1][0][:2], url, signature="strict", retries=9)
    assert error.value.kind == "rejected"


def test_metadata_is_compared_before_any_data_is_sent(served, trained, fashion):
    _, new, server = served
    assert (
        "(None, 4), but float32 (None, 28, 28, 1)" in kc.serving.check(trained, fashion[1][0], server.url).problems[0]
    )
    assert "'serving_default'" in kc.serving.check(new, X, server.url, signature="guarded").problems[0]
    assert "['a', 'b'] would be sent" in kc.serving.check(new, X, server.url, sent={"a": X, "b": X}).problems[0]
    assert {path for path, _ in server.seen} == {"/v1/models/rows/metadata", "/v1/models/rows"}


def test_one_version_answers_throughout(served):
    old, new, server = served
    assert kc.serving.check(new, X, server.url).version == 2
    assert kc.serving.check(new, X, server.url + "/labels/stable").changed == 1
    server.states[2] = "LOADING"
    server.faults = [None, None, lambda: server.states.update({2: "AVAILABLE"})]
    assert kc.serving.check(old, X, server.url, batch_size=8).ok
    server.faults = [None, None, lambda: server.states.update({2: "END"})]
    with pytest.raises(kc.serving.ServingError, match="Version 2 was unloaded.*Servable not found") as error:
        kc.serving.check(new, X, server.url, batch_size=8)
    assert error.value.kind == "version_changed"


def test_requests_are_split_to_fit(served):
    _, new, server = served
    assert kc.serving.check(new, X, server.url, max_request_bytes=1000).inputs == len(X)
    assert 500 < max(size for _, size in server.seen) <= 1000
    server.most_rows, server.faults = 5, [None, (413, "<html>Too large</html>")]
    assert kc.serving.check(new, X, server.url).ok


def test_a_server_that_multiplies_in_tf32_agrees_only_within_its_tolerance(served):
    _, new, server = served
    x = X + 8  # rounding goes by the values' size, and the tolerance by their spread
    for emulation, agrees in ((contextlib.nullcontext, False), (tf32.emulated, True)):
        outputs = np.asarray(tf32.rounded(x) @ tf32.rounded(new.get_weights()[0]))
        server.faults = [None, (200, {"outputs": outputs.tolist()})]
        with emulation():
            result = kc.serving.check(new, x, server.url)
        assert result.ok == agrees and (agrees or "tolerance=0.03" in result.problems[-1])


def test_small_outputs_of_the_wrong_sign_are_not_put_down_to_tf32(served):
    _, new, server = served
    x = 1e-4 * X
    server.faults = [None, (200, {"outputs": (-x @ new.get_weights()[0]).tolist()})]
    result = kc.serving.check(new, x, server.url)
    assert result.status == "failed" and "TF32" not in " ".join(result.problems)


def test_passing_failures_are_retried(served):
    _, new, server = served
    server.faults = [(503, {"error": "busy"}), None, (429, {"error": "queue is full"}), (504, "gateway")]
    assert kc.serving.check(new, X, server.url, retries=2).ok


@pytest.mark.parametrize(
    ("fault", "kind", "message", "requests"),
    [
        ((503, {"error": "queue is full"}), "unavailable", "503: queue is full", 2),
        ((502, "<h1>Bad Gateway</h1>"), "unavailable", "Bad Gateway", 2),
        (0.5, "timeout", "within 0.1 s", 2),
        ((200, "<html>Sign in</html>"), "bad_reply", "Sign in", 1),
        ((200, {"hello": 1}), "bad_reply", "no TF Serving metadata", 1),
    ],
)
def test_lasting_failures_are_told_apart(served, fault, kind, message, requests):
    _, new, server = served
    server.faults = [fault] * 5
    with pytest.raises(kc.serving.ServingError, match=message) as error:
        kc.serving.check(new, X, server.url, retries=1, timeout=0.1 if kind == "timeout" else 30)
    assert (error.value.kind, len(server.seen)) == (kind, requests)


def test_a_server_that_is_down_loading_or_without_the_model(served):
    _, new, server = served
    server.states = {1: "END", 2: "LOADING"}
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        down = f"http://user:secret@127.0.0.1:{silent.getsockname()[1]}/v1/models/rows"
        for url, kind in ((server.url, "loading"), (server.url + "x", "not_found"), (down, "unreachable")):
            with pytest.raises(kc.serving.ServingError) as error:
                kc.serving.check(new, X, url, retries=1)
            assert error.value.kind == kind
            assert "secret" not in str(error.value)


@pytest.mark.parametrize("over_grpc", [False, True])
def test_a_version_that_failed_to_load_gives_the_servers_reason(served, front, over_grpc):
    old, new, server = served
    url = front.url if over_grpc else server.url
    server.states[2], server.errors = "END", {2: "Op type not registered 'CudnnRNNV3'"}
    assert "Version 2 failed to load: Op type not registered" in refusal(new, url + "/versions/2")[1]
    assert "answers with version 1. Version 2 failed to load: Op" in kc.serving.check(new, X, url).problems[-1]
    with pytest.warns(kc.KerascovWarning, match="Version 2 failed to load"):
        assert kc.serving.check(old, X, url).ok
    assert refusal(new, url + "/labels/canary")[0] == "not_found"


HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: 100000000\r\n\r\n"


@pytest.mark.parametrize("pieces", [[HEAD, *[b" ", 0.05] * 40], [HEAD[:17], *[b"A: b\r\n", 0.05] * 40]])
def test_a_reply_that_trickles_does_not_outlast_the_timeout(served, pieces):
    served[2].faults = [None, pieces]
    assert refusal(served[1], served[2].url, timeout=0.5)[0] == "timeout"


@pytest.mark.parametrize("head", [HEAD, HEAD.replace(b"200 OK", b"302 Found\r\nLocation: /elsewhere")])
def test_reading_stops_long_before_the_end_of_a_huge_reply(served, head):
    served[2].faults = [None, [head, *[b" " * 1_000_000] * 100]]
    assert refusal(served[1], served[2].url)[0] == "bad_reply"
    assert served[2].seen.count(1_000_000) < 50


@pytest.mark.parametrize(
    "reply",
    [
        *({"outputs": [row] * len(X)} for row in (["a", "b"], [{}, {}], [None, 1], [[1], 2], [10**400, 1], ["1", "2"])),
        *(
            '{"outputs":' + "[" * 33 + "1" + "]" * 33 + "}",
            {"outputs": 3},
            {"outputs": [[1, 2]]},
            [],
            "[" * 100_000,
            "\x1b[2J" * 10_000,
        ),
    ],
    ids=range(12),
)
def test_a_malformed_reply_is_a_short_error(served, reply):
    served[2].faults = [None, (200, reply)]
    kind, message = refusal(served[1], served[2].url)
    assert (kind, message.isprintable()) == ("bad_reply", True)


def test_grpc_pins_splits_retries_and_tells_failures_apart(served, front):
    _, new, server = served
    server.faults = [(503, "busy")]
    result = kc.serving.check(new, X, front.url)  # one request for all rows would be over the front's 400 bytes
    assert (result.ok, result.version, result.inputs) == (True, 2, len(X))
    assert kc.serving.check(new, X, front.url + "/labels/stable").changed == 1
    server.faults = [None, 1.0]
    assert refusal(new, front.url, timeout=0.5, batch_size=8)[0] == "timeout"
    assert "max_reply_bytes" in refusal(new, front.url, max_reply_bytes=20)[1]
    for spoil in (
        lambda reply: reply.outputs.clear(),
        lambda reply: reply.outputs["output_0"].tensor_shape.dim.add(size=10**12),
        lambda reply: reply.outputs["output_0"].ClearField("dtype"),
    ):
        front.spoil = spoil
        assert refusal(new, front.url)[0] == "bad_reply"
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert refusal(new, f"grpc://127.0.0.1:{silent.getsockname()[1]}/v1/models/rows")[0] == "unreachable"


def test_feature_space_columns_with_any_names_are_checked_over_both_protocols(tmp_path):
    kinds = {"sepal-length": "float_normalized", "sepal_length": "float", "2d": "integer_categorical"}
    rows = {name: np.arange(16, dtype="int32" if name == "2d" else "float32") % 5 for name in kinds}
    rows["size"] = np.array(["groß", "klein"] * 8)
    space = keras.utils.FeatureSpace({**kinds, "size": "string_categorical"})
    space.adapt(gallery.dataset(rows).map(lambda columns: columns))
    model = keras.Model(space.get_inputs(), keras.layers.Dense(1, "sigmoid")(space.get_encoded_features()))
    with Loopback(kc.serving.export(model, tmp_path / "houses").parent) as server:
        assert set(server.signatures[1]["serving_default"].inputs) == set(rows)
        front = GrpcFront(server)
        results = [kc.serving.check(model, rows, served) for served in (server.url, front.url, tmp_path / "houses")]
        front.server.stop(0)
        server.shutdown()
    assert [(result.problems, result.inputs) for result in results] == [([], 16)] * 3
    assert model.predict_function is None


def test_integer_inputs_and_named_heads_over_rest(tmp_path):
    case = gallery.case(gallery.inputs_and_heads)
    with Loopback(kc.serving.export(case.model, tmp_path / "shop").parent) as server:
        result = kc.serving.check(case.model, {**case.x, "shop": case.x["shop"].astype(float)}, server.url)
        server.shutdown()
    assert (result.ok, sorted(result.differences)) == (True, ["label", "price"])


@pytest.mark.parametrize("served", ["no/such/folder", "http://127.0.0.1", None])
def test_there_is_no_default_address(served, trained):
    with pytest.raises(kc.InputError, match="URL"):
        kc.serving.check(trained, X, served)


@pytest.mark.parametrize(
    ("login", "headers", "sent"),
    [("", None, None), ("", {"Authorization": "Bearer token"}, "Bearer token"), ("a:b@", None, "Basic YTpi")],
)
def test_a_request_has_the_credentials_passed_and_no_others(login, headers, sent, served, tmp_path, monkeypatch):
    _, model, server = served
    (tmp_path / "netrc").write_text("default login made-up password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert kc.serving.check(model, X, server.url.replace("//", f"//{login}"), headers=headers).ok
    assert server.logins == {sent}


@pytest.mark.parametrize(
    ("change", "headers"),
    [("{}?key=hush", None), ("me:hush@{}", None)]
    + [("{}", {"Authorization": value}) for value in ("Bearer hush\n", " Bearer hush", "hush€", b"hush\n")],
)
def test_no_error_quotes_a_credential(change, headers, served):
    with pytest.raises(kc.InputError) as caught:
        kc.serving.check(served[1], X, change.format(served[2].url), headers=headers)
    assert "hush" not in str(caught.value)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The folder of two self-signed certificates, "server" and "client", each with its key."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client"):
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        files = "-keyout", f"{name}.key", "-out", f"{name}.crt"
        subprocess.run([*command.split(), *files], cwd=folder, check=True, capture_output=True)
    (folder / "both.pem").write_text((folder / "client.crt").read_text() + (folder / "client.key").read_text())
    return folder


@contextlib.contextmanager
def secured(rest, scheme, pem, mutual):
    if scheme == "grpcs":
        key, own, clients = ((pem / name).read_bytes() for name in ("server.key", "server.crt", "client.crt"))
        front = GrpcFront(rest, credentials=grpc.ssl_server_credentials([(key, own)], clients, mutual))
        yield front.url
        front.server.stop(0)
        return
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem / "client.crt")
    context.load_cert_chain(pem / "server.crt", pem / "server.key")
    context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
    with Loopback(rest.folders[1].parent, context) as server:
        yield server.url
        server.shutdown()


@pytest.mark.parametrize("scheme", ["grpcs", "https"])
def test_tls_trusts_the_given_authority_alone(scheme, served, pem):
    with secured(served[2], scheme, pem, mutual=False) as url:
        assert kc.serving.check(served[1], X, url, ca=pem / "server.crt").ok
        for ca in (None, pem / "client.crt"):
            with pytest.raises(kc.serving.ServingError, match="its own CA"):
                kc.serving.check(served[1], X, url, ca=ca, retries=0)


@pytest.mark.parametrize("scheme", ["grpcs", "https"])
def test_mutual_tls_in_python_and_on_the_command_line(scheme, served, pem, run, monkeypatch):
    monkeypatch.chdir(pem)
    served[1].save("model.keras")
    np.save("data.npy", X)
    with secured(served[2], scheme, pem, mutual=True) as url:
        assert kc.serving.check(served[1], X, url, ca="server.crt", client_cert="both.pem").ok
        command = "check-serving", "model.keras", "data.npy", url, "--ca=server.crt", "--retries=0"
        assert run(*command, "--client-cert=client.crt", "--client-key=client.key")[0] == 0
        assert run(*command)[0] == 3
        for flags in ("--client-cert=client.crt --client-key=server.key", "--client-key=client.key", "--ca=data.npy"):
            code, _, errors = run(*command, *flags.split())
            assert code == 2 and "cannot be used for TLS" in errors


def test_certificates_are_not_ignored_on_a_plain_connection(served, pem):
    with pytest.raises(kc.InputError, match="https:// or grpcs://"):
        kc.serving.check(served[1], X, served[2].url, ca=pem / "server.crt")
