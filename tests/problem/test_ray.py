"""On a real Ray instance of two workers, bound to loopback."""

import contextlib
import json
import os
import socket
import sys

import keras
import numpy as np
import pytest
import ray

import kerascov as kc
from kerascov._src.problem.cluster import Cluster
from tests import gallery

pytestmark = pytest.mark.long

THREAT = kc.Threat(0.05)
X = np.random.default_rng(0).random((150, 4, 4, 1), dtype="float32")


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    stack = keras.layers.Rescaling(4.0, -2), keras.layers.Flatten(), keras.layers.Dense(24, "relu")
    return gallery.sequential((4, 4, 1), *stack, keras.layers.Dense(3, "softmax"))


@pytest.fixture(scope="module", autouse=True)
def cluster():
    yield Cluster("local")
    ray.shutdown()


@contextlib.contextmanager
def one_worker():
    group = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - 1}])
    assert group.wait(60)
    try:
        yield
    finally:
        ray.util.remove_placement_group(group)


def check_same_cases(first, second, more_passes=0):
    assert len(first) == len(second) > 0
    assert (first.tried, first.seeds, first.coverage) == (second.tried, second.seeds, second.coverage)
    assert first.cost.passes + more_passes == second.cost.passes
    assert np.array_equal(first.seed_index, second.seed_index)
    np.testing.assert_allclose(first.x, second.x, atol=1e-5)


def test_a_sweep_is_the_same_on_ray(model):
    threat = kc.threats.Corruptions({"noise": "gaussian_noise", "faded": lambda x, severity: x / severity}, (2, 5))
    here, there = (kc.sweep(model, X, None, threat, ray=address) for address in (None, "local"))
    assert here.accuracy.tolist() == there.accuracy.tolist() and here.accuracy.min() < 1
    assert (here.robust_accuracy, here.per_class, here.cost.passes) == (
        there.robust_accuracy,
        there.per_class,
        there.cost.passes,
    )


def test_the_local_instance_is_private(cluster):
    assert ray.get_runtime_context().gcs_address.startswith("127.0.0.1:")
    assert list(cluster.map(lambda name, _: os.environ[name], "RAY_USAGE_STATS_ENABLED", [0])) == ["0"]
    assert "dashboard" not in ray._private.worker._global_node.all_processes  # it calls clouds' metadata addresses


def test_what_is_shared_is_opened_once_per_worker(cluster):
    class Stamped:
        def __reduce__(self):
            return os.urandom, (8,)

    seen = set(cluster.map(lambda stamp, _: (os.getpid(), stamp), Stamped(), range(40)))
    assert len(seen) == len({pid for pid, _ in seen})


def test_a_worker_keeps_a_model_until_its_weights_change(cluster):
    def stamped(model, _):
        return vars(model).setdefault("stamp", os.urandom(8)), model.get_weights()[1].item()

    model, seen = gallery.sequential((2,), keras.layers.Dense(1)), []
    for bias in (0, 0, 0, 1):
        model.set_weights([np.ones((2, 1)), np.array([bias])])
        seen += Cluster("local").map(lambda shared, _: (os.getpid(), *stamped(shared, _)), model, [0])
    assert [bias for _, _, bias in seen] == [0, 0, 0, 1]
    assert len(set(seen[:3])) == len({pid for pid, _, _ in seen[:3]})


def test_coverage_equals_one_process(model):
    criteria = ["nc", "kmnc", "nbc", "snac", "tknc", "tknp", "dsc", "nlc"]
    here = kc.coverage.measure(model, X[:100], X[70:], criteria=criteria, batch_size=4)
    there = kc.coverage.measure(model, gallery.dataset(X[:100]), X[70:], criteria=criteria, batch_size=4, ray="local")
    assert dict(there) == pytest.approx(dict(here), rel=1e-6)
    assert there.inputs == 100


def test_evaluate_equals_one_process(model):
    here, there = (kc.evaluate(model, X, None, THREAT, "quick", batch_size=64, ray=how) for how in (None, "local"))
    assert 0 < there.robust_accuracy == here.robust_accuracy < 1
    assert np.array_equal(here.robust, there.robust)
    np.testing.assert_allclose(here.x, there.x, atol=1e-5)
    assert there.to_frame().drop(columns="seconds").equals(here.to_frame().drop(columns="seconds"))


def test_fol_fuzz_equals_one_process(model):
    fuzzer = kc.fuzzing.FOLFuzz(THREAT)
    check_same_cases(*(fuzzer(model, X, batch_size=64, ray=how, verbose=False) for how in (None, "local")))


@pytest.mark.parametrize("fuzzer", [kc.fuzzing.ADAPT(THREAT), kc.fuzzing.DeepHunter(mutants=4)])
def test_guided_fuzzers_do_not_depend_on_the_number_of_workers(model, fuzzer):
    both = fuzzer(model, X, budget=1500, ray="local", verbose=False)
    with one_worker():
        check_same_cases(both, fuzzer(model, X, budget=1500, batch_size=32, ray="local", verbose=False))
    assert (model.predict(both.x, verbose=0).argmax(1) != both.y).all()
    assert both.coverage["after"] >= both.coverage["before"] > 0


def test_steered_cagfuzz_takes_its_networks_along(model):
    judge = kc.generative.DeepFeatureFilter(model, threshold=0.5)
    fuzzer = kc.fuzzing.CAGFuzz(kc.generative.AEG((4, 4, 1), domains="class_pairs"), THREAT, filter=judge, steer=True)
    alone, shared = (fuzzer(model, X[:20], budget=200, ray=how, verbose=False) for how in (None, "local"))
    check_same_cases(alone, shared, len(shared.pool))  # merging the shards' coverage reads the pool again


def test_an_interrupted_campaign_resumes_to_the_same_result(model, tmp_path, monkeypatch):
    fuzzer, options = kc.fuzzing.DLFuzz(THREAT), {"budget": 1500, "ray": "local", "verbose": False}
    whole, result, calls = fuzzer(model, X, **options), Cluster._result, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return result(*arguments)

    monkeypatch.setattr(Cluster, "_result", interrupted)
    part = fuzzer(model, X, checkpoint=tmp_path / "run.npz", **options)
    assert (part.stop_reason, 0 < part.tried < whole.tried) == ("interrupted", True)
    check_same_cases(whole, fuzzer(model, X, checkpoint=tmp_path / "run.npz", **options))

    calls.clear()
    cut = kc.evaluate(model, X, None, THREAT, "quick", batch_size=64, ray="local")
    assert (cut.stop_reason, cut.inputs, cut.undecided) == ("interrupted", len(X), len(X) - 16)


def test_a_study_equals_one_process(model):
    y = model.predict(X, verbose=0).argmax(1)
    arguments = model, ((X[:100], y[:100]), (X[100:], y[100:])), THREAT
    options = {"size": "smoke", "criteria": ["nc", "kmnc"], "verbose": False}
    here, there = (kc.studies.dong(*arguments, **options, ray=how).table for how in (None, "local"))
    assert here.drop(columns="value").equals(there.drop(columns="value"))
    np.testing.assert_allclose(here["value"], there["value"], rtol=1e-3, atol=1e-4)


def test_the_command_line(model, run, tmp_path):
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x_test=X, y_test=model.predict(X, verbose=0).argmax(1))
    command = "fuzz", tmp_path / "model.keras", tmp_path / "data.npz", "--eps=0.05", "--json"
    for name, extra in (("here", []), ("there", ["--ray=local"])):
        code, out, _ = run(*command, f"--out={tmp_path / name}.npz", *extra)
        assert (code, bool(json.loads(out))) == (0, True)
    check_same_cases(*(kc.fuzzing.Findings.load(tmp_path / f"{name}.npz") for name in ("here", "there")))


def test_an_audit_by_the_clusters_address_equals_one_process(model):
    options = {"threat": THREAT, "plan": {"attacked": 40, "curve": 0, "fuzz": 0, "effort": 0}, "time_limit": None}
    here, there = (kc.audit(model, X, ray=how, **options) for how in (None, ray.get_runtime_context().gcs_address))
    assert 0 < here.robust_accuracy < 1
    assert here.to_dict()["robustness"] == there.to_dict()["robustness"]


def test_a_workers_refusal_reaches_the_caller(model):
    with pytest.raises(kc.InputError, match="140"):
        kc.evaluate(model, np.where(np.arange(150)[:, None, None, None] == 140, 7, X), None, THREAT, ray="local")


def test_a_killed_worker_loses_nothing_and_counts_nothing_twice(model, tmp_path):
    def mutator(x, rng):
        if np.array_equal(x[0], X[77]):
            with contextlib.suppress(FileNotFoundError):
                (tmp_path / "fuse").unlink()
                os.kill(os.getpid(), 9)
        return x + rng.normal(0, 0.1, x.shape)

    fuzzer = kc.fuzzing.MutationFuzzer(mutator, THREAT, mutants=4)
    whole = fuzzer(model, X, budget=1200, ray="local", verbose=False)
    (tmp_path / "fuse").touch()
    check_same_cases(whole, fuzzer(model, X, budget=1200, ray="local", verbose=False))
    assert not (tmp_path / "fuse").exists()


def test_a_model_that_needs_unsafe_loading_is_not_sent():
    model = gallery.sequential((2,), keras.layers.Lambda(lambda x: 2 * x), keras.layers.Dense(2))
    with pytest.raises(kc.InputError, match="cannot be sent"):
        kc.coverage.measure(model, np.ones((4, 2), "float32"), ray="local")


def test_a_missing_extra_or_an_unreachable_cluster_is_named_at_once(model, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(kc.InputError, match="another Ray cluster"):
            kc.evaluate(model, X, None, THREAT, ray=address)
        monkeypatch.setattr(ray, "is_initialized", lambda: False)
        with pytest.raises(kc.InputError, match=f"No Ray cluster answers at {address}"):
            kc.evaluate(model, X, None, THREAT, ray=address)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(kc.InputError, match=r"kerascov\[ray\]"):
        kc.coverage.measure(model, X, ray="local")
