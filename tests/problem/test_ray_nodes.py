"""On a head and two further nodes, each started by `ray start` and bound to loopback."""

import contextlib
import functools
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import psutil
import pytest
import ray
from keras import layers

import kerascov as kc
from kerascov._src.problem.cluster import Cluster
from tests import gallery

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform != "linux", reason="Ray has several nodes only on Linux"),
    pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning"),
]

# One setting of Ray's both keeps it on loopback and has its command refuse a second node. Only the first is wanted.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
RAY = """
import types, ray.scripts.scripts as command
command.ray_constants = types.SimpleNamespace(**vars(command.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
command.main()
"""
RNG = np.random.default_rng(0)
X = RNG.random((300, 4, 4, 1), dtype="float32")
FRAME = pd.DataFrame({"age": RNG.integers(20, 40, 60), "ratio": RNG.uniform(size=60).round(2)})
THREAT = kc.Threat(0.03)


def end(process):
    """Without notice, and with all that it has started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for one in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
    process.wait()


def wait_for(condition, processes):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline and all(one.poll() is None for one in processes)
        time.sleep(0.2)


def living():
    return sum(node["Alive"] for node in ray.nodes())


@pytest.fixture(scope="module")
def nodes():
    """The head's address, and the processes of the two nodes that have a core each."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, spare = first.getsockname()[1], second.getsockname()[1]
    address, processes = f"127.0.0.1:{port}", []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # pytest's is too long for a socket's name
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks cloud providers where it runs
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in (LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}).items():
            patch.setenv(name, value)
        forget_token = ray._raylet.AuthenticationTokenLoader.instance().reset_cache  # other tests have their own
        forget_token()
        stack.callback(forget_token)
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)

        def start(*flags):
            own = "--block", "--object-store-memory=100000000", "--dashboard-agent-listen-port=0"
            ports = "--min-worker-port=0", "--max-worker-port=0"
            settings = os.environ | {"HOME": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-c", RAY, "start", *own, *ports, *flags]
            processes.append(subprocess.Popen(command, env=settings, cwd=folder))
            stack.callback(lambda process=processes[-1]: process.returncode is None and end(process))

        bare = "--num-cpus=0", "--include-dashboard=false", f"--ray-client-server-port={spare}"
        start("--head", f"--port={port}", f"--temp-dir={folder}", *bare)
        wait_for((folder / "ray_current_cluster").exists, processes)
        stack.callback(ray.shutdown)
        Cluster(address)
        for count in (2, 3):  # in turn, or both take the same names for their sockets
            start(f"--address={address}", "--num-cpus=1")
            wait_for(lambda count=count: living() == count, processes)
        yield address, processes[1:]


def network(shape, *last):
    keras.utils.set_random_seed(0)
    return gallery.sequential(shape, layers.Flatten(), layers.Normalization(mean=0.5, variance=0.06), *last)


@pytest.fixture(scope="module")
def classifier():
    return network((4, 4, 1), layers.Dense(12, "relu"), layers.Dense(3, "softmax"))


@pytest.fixture(scope="module")
def task():
    model = network((4, 4, 1), layers.Dense(6, "relu"), layers.Dense(1))
    errors = np.random.default_rng(0).uniform(-0.8, 0.8, (len(X), 1))
    return kc.tasks.Regression(model, tolerance=1.0), model.predict(X, verbose=0) + errors


@pytest.fixture(scope="module")
def table():
    model = gallery.sequential((2,), layers.Dense(1, "sigmoid"))
    model.set_weights([np.array([[0.2], [3.0]]), np.array([-7.4])])
    return model, FRAME, None, kc.threats.Table(FRAME, eps={"age": 2, "ratio": 0.1})


def same(work, nodes, *exact, close=()):
    """The result without Ray, after holding some of its attributes against those on the cluster."""
    here, there = work(None), work(nodes[0])
    assert here.stop_reason == there.stop_reason and here.cost.passes == there.cost.passes
    for name in exact:
        np.testing.assert_array_equal(getattr(here, name), getattr(there, name), name)
    for name in close:
        np.testing.assert_allclose(getattr(here, name), getattr(there, name), atol=1e-5, err_msg=name)
    return here


def test_both_nodes_work_and_all_is_on_loopback(nodes):
    def where(*_):
        time.sleep(0.1)
        return ray.get_runtime_context().get_node_id()

    seen, cluster = set(), Cluster(nodes[0])
    wait_for(lambda: seen.update(cluster.map(where, (), range(8))) or len(seen) == 2, nodes[1])
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}


def test_evaluate(nodes, table, task):
    for job in (table, (task[0], X[:60], task[1][:60], THREAT)):
        found = same(
            lambda ray, job=job: kc.evaluate(*job, "quick", batch_size=64, ray=ray), nodes, "robust", close=["x"]
        )
        assert 0 < found.robust_accuracy < found.clean_accuracy


def test_sweep(nodes, classifier, task):
    threat = kc.threats.Corruptions(["gaussian_noise"], (2, 5))
    for model, y in ((classifier, None), task):
        found = same(
            lambda ray, job=(model, X, y): kc.sweep(*job, threat, ray=ray), nodes, "accuracy", "robust_accuracy"
        )
        assert 0 < found.robust_accuracy < 1


def test_certify(nodes, classifier, task):
    for model, y in ((classifier, None), task):
        job = model, X, y, THREAT, "crown"
        found = same(lambda ray, job=job: kc.certify(*job, ray=ray), nodes, "certified", close=["margin"])
        assert 0 < found.certified_accuracy < 1
    keras.utils.set_random_seed(0)
    dense = [keras.layers.Dense(16, "relu") for _ in range(2)]
    model, x = (
        keras.Sequential([keras.Input((4,)), *dense, keras.layers.Dense(2)]),
        np.random.default_rng(0).random((60, 4)),
    )
    found = same(
        lambda ray: kc.certify(model, x, None, kc.Threat(0.2), "complete", ray=ray), nodes, "certified", "broken"
    )
    assert found.proved_by["branching"] and not found.unknown


def test_fuzzers(nodes, table, task):
    jobs = (kc.fuzzing.RandomNoise(table[3]), table[:3]), (kc.fuzzing.FOLFuzz(THREAT), (task[0], X[:60], task[1][:60]))
    for fuzzer, job in jobs:
        work = functools.partial(fuzzer, *job, budget=600, batch_size=64, verbose=False)
        assert len(same(lambda ray, work=work: work(ray=ray), nodes, "seed_index", "tried", close=["x"]))


def test_a_node_that_ends_in_mid_run_changes_nothing(nodes, monkeypatch):
    """The results are too large to be sent unasked, so those that the node holds are lost with it."""
    model = network((32, 32, 3), layers.Dense(1, "sigmoid"))  # no rounding can turn the sign of its gradient
    x, result, taken = np.random.default_rng(0).random((640, 32, 32, 3), dtype="float32"), Cluster._result, []

    def ending(cluster, shard):
        taken.append(shard)
        if len(taken) == 20:
            end(nodes[1][0])
        return result(cluster, shard)

    monkeypatch.setattr(Cluster, "_result", ending)
    job = model, x, None, kc.Threat(0.002), "quick"
    found = same(lambda ray: kc.evaluate(*job, batch_size=64, keep=640, ray=ray), nodes, "robust", close=["x"])
    assert 0 < found.robust_accuracy < 1 and len(taken) >= 40
    wait_for(lambda: living() == 2, nodes[1][1:])
