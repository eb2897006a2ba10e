import io
import shutil
import socket
import subprocess

import keras
import numpy as np
import pytest
from PIL import Image

import kerascov as kc
from tests import gallery
from tests.serving.loopback import Loopback

X = gallery.uniform(4)


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("kerascov.serving.rest._FIRST_WAIT", 0.05)


@pytest.fixture(scope="module", params=["loopback", "tensorflow_model_server"])
def url(request, exported):
    if request.param == "loopback":
        with Loopback(exported.parent) as server:
            yield server.url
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
    models[1].set_weights([models[0].get_weights()[0][:, ::-1]])
    for model in models:
        kc.serving.export(model, base)
    with Loopback(base) as server:
        yield *models, server
        server.shutdown()


@pytest.fixture
def served(two_versions):
    two_versions[2].clear()
    return two_versions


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
    with pytest.raises(kc.serving.ServingError, match=r"(?s)400.*input_range") as error:
        kc.serving.check(guarded, 255 * fashion[1][0][:2], url, signature="strict", retries=9)
    assert error.value.kind == "rejected"


def test_metadata_is_compared_before_any_data_is_sent(served, trained, fashion):
    _, new, server = served
    assert (
        "(None, 4), but float32 (None, 28, 28, 1)" in kc.serving.check(trained, fashion[1][0], server.url).problems[0]
    )
    assert "'serving_default'" in kc.serving.check(new, X, server.url, signature="guarded").problems[0]
    assert "['a', 'b'] would be sent" in kc.serving.check(new, X, server.url, sent={"a": X, "b": X}).problems[0]
    assert {path for path, _ in server.seen} == {"/v1/models/rows/metadata"}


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
