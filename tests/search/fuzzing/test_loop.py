"""What every fuzzer promises, whatever its method."""

import signal
from pathlib import Path

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov import fuzzing
from kerascov._src import backend
from kerascov._src.search.fuzzing import base, context

METHODS = [name for name in fuzzing.__all__ if fuzzing.Fuzzer in getattr(fuzzing, name).__mro__[1:]] + ["steered"]
QUIET = {"verbose": False}
POINT = np.array([[0.6, 0.4]], "float32")


@pytest.fixture(scope="module")
def fragile(trained, fashion):
    """Seeds near the decision boundary, on which even noise finds something; some are misclassified."""
    x, y = fashion[1]
    p = np.sort(trained.predict(x, verbose=0), axis=1)
    rows = np.sort(np.argsort(p[:, -1] - p[:, -2])[:32])
    return x[rows], y[rows]


def assert_same(a, b):
    for name in ("x", "y", "x0", "seed_index", "predicted"):
        np.testing.assert_allclose(getattr(a, name), getattr(b, name), atol=1e-4)
    assert (a.tried, a.seeds, a.cost, a.coverage) == (b.tried, b.seeds, b.cost, b.coverage)


# One method of each kind runs on both backends; compiling them all twice takes minutes.
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(m, marks=[pytest.mark.numerical] if m in ("DLFuzz", "DeepHunter", "steered") else [])
        for m in METHODS
    ],
)
def test_findings_are_valid_distinct_and_real(method, fuzzers, trained, fragile):
    (x, y), weights = fragile, trained.get_weights()
    cases = fuzzers[method](trained, x, y, budget=301, restart=True, batch_size=32, **QUIET)
    assert len(cases) and cases.tried == 301 and cases.stop_reason == "budget"
    right = np.argmax(trained(x), axis=1) == y
    assert right[cases.seed_index].all() and cases.seeds["misclassified"] == (~right).sum() > 0
    np.testing.assert_array_equal(cases.x0, x[cases.seed_index])
    np.testing.assert_array_equal(cases.y, y[cases.seed_index])
    np.testing.assert_array_equal(np.argmax(trained(cases.x), axis=1), cases.predicted)
    assert (cases.predicted != cases.y).all()
    assert cases.x.min() >= 0 and cases.x.max() <= 1
    distance = np.linalg.norm((cases.x - cases.x0).reshape(len(cases), -1), axis=1)
    np.testing.assert_allclose(cases.l2, distance, rtol=1e-5)
    assert distance.max() <= 2 + 1e-5
    assert len(np.unique(cases.x, axis=0)) == len(cases)
    assert cases.seeds["failing"] == len(set(cases.seed_index))
    for before, after in zip(weights, trained.get_weights(), strict=True):
        np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize("method", METHODS)
def test_batch_size_changes_neither_results_nor_traces(method, fuzzers, trained, fragile, monkeypatch):
    first = fuzzers[method](trained, *fragile, budget=200, batch_size=32, **QUIET)
    monkeypatch.setattr(backend.native, "trace", lambda *_: pytest.fail("traced again"))
    second = fuzzers[method](trained, *fragile, budget=200, batch_size=5, **QUIET)
    if method != "steered":
        return assert_same(first, second)
    # Rounding at a kink of the two networks can send a climb another way.
    pairs = [[cases.x[cases.seed_index == seed] for cases in (first, second)] for seed in set(first.seed_index)]
    assert np.mean([a.shape == b.shape and np.allclose(a, b, atol=1e-4) for a, b in pairs]) > 0.7


@pytest.mark.parametrize("method", METHODS)
def test_ctrl_c_then_resume_equals_one_run(method, fuzzers, trained, fragile, tmp_path, monkeypatch):
    arguments = {"budget": 400, "restart": True, "batch_size": 8, **QUIET}
    whole = fuzzers[method](trained, *fragile, **arguments)
    spend = context.FuzzContext.spend
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

    def interrupting(self, lanes):
        if self.counts["tried"] < 100 <= self.counts["tried"] + len(lanes):
            signal.raise_signal(signal.SIGINT)
        spend(self, lanes)

    monkeypatch.setattr(context.FuzzContext, "spend", interrupting)
    part = fuzzers[method](trained, *fragile, checkpoint=tmp_path / "run.npz", **arguments)
    assert part.stop_reason == "interrupted" and 100 <= part.tried < 400
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(whole, fuzzers[method](trained, *fragile, checkpoint=tmp_path / "run.npz", **arguments))


def test_an_interrupt_inside_a_round_keeps_findings_and_the_last_checkpoint(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "CHECKPOINT_SECONDS", 0)
    calls = []

    def mutator(x, rng):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return rng.random(x.shape)

    fuzzer, path = fuzzing.MutationFuzzer(mutator), tmp_path / "run.npz"
    part = fuzzer(toy, POINT, budget=100, checkpoint=path, **QUIET)
    resumed = fuzzer(toy, POINT, budget=100, checkpoint=path, **QUIET)
    assert part.stop_reason == "interrupted" and 0 < len(part) < len(resumed) and len(calls) == 6
    assert_same(resumed, fuzzer(toy, POINT, budget=100, **QUIET))


def test_a_checkpoint_belongs_to_its_call(toy, tmp_path):
    fuzzer, arguments = fuzzing.FOLFuzz(kc.Threat(0.2)), {"checkpoint": tmp_path / "run.npz", **QUIET}
    stopped = fuzzer(toy, POINT, time_limit=0, **arguments)
    assert (stopped.stop_reason, stopped.tried, len(stopped)) == ("time_limit", 0, 0)
    with pytest.raises(kc.InputError, match="other seeds"):
        fuzzer(toy, POINT + 0.01, **arguments)
    with pytest.raises(kc.InputError, match="other settings"):
        fuzzer(toy, POINT, seed=1, **arguments)
    with pytest.raises(kc.InputError, match="other settings"):
        fuzzer(kc.Classifier(toy, from_logits=True), POINT, **arguments)
    with pytest.raises(kc.InputError, match="other model weights"):
        twin = keras.models.clone_model(toy)
        twin.set_weights([2 * w for w in toy.get_weights()])
        fuzzer(twin, POINT, **arguments)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_resumes(toy, tmp_path, version):
    path = tmp_path / "run.npz"
    path.write_bytes((Path(__file__).parent / "fixtures" / f"checkpoint_v{version}.npz").read_bytes())
    fuzzer = fuzzing.FOLFuzz(kc.Threat(0.2))
    resumed = fuzzer(toy, POINT, budget=12, restart=True, checkpoint=path, **QUIET)
    assert_same(resumed, fuzzer(toy, POINT, budget=12, restart=True, **QUIET))


def test_many_findings_spill_to_disk(toy, monkeypatch):
    fuzzer = fuzzing.RandomNoise(kc.Threat(0.3, "l2"))
    held = fuzzer(toy, POINT, budget=500, **QUIET)
    for limit in ("MEMORY_BYTES", "_SPOOLED_BYTES"):
        monkeypatch.setattr(context, limit, 100)
    spilled = fuzzer(toy, POINT, budget=500, **QUIET)
    assert isinstance(spilled.x, np.memmap) and isinstance(spilled.x0, np.memmap)
    assert_same(held, spilled)
    assert not np.array_equal(held.x[:5], fuzzer(toy, POINT, budget=500, seed=1, **QUIET).x[:5])


@pytest.mark.numerical
@pytest.mark.parametrize(("norm", "nearest"), [("linf", 0.1), ("l2", 0.138675)])
def test_failures_start_at_the_known_boundary(toy, norm, nearest):
    def found(eps):
        return len(fuzzing.FOLFuzz(kc.Threat(eps, norm))(toy, POINT, [0], **QUIET))

    assert found(0.99 * nearest) == 0 < found(1.02 * nearest)


def test_datasets_one_hot_labels_and_no_labels(fuzzers, trained, seeds):
    (x, y), fuzzer = seeds, fuzzers["FOLFuzz"]
    expected = fuzzer(trained, x, y, budget=200, **QUIET)
    batches = ((x[i : i + 7], np.eye(10)[y[i : i + 7]]) for i in range(0, len(x), 7))
    assert_same(expected, fuzzer(trained, batches, budget=200, **QUIET))
    unlabelled = fuzzer(trained, np.concatenate([x, x[:2]]), budget=200, **QUIET)
    assert unlabelled.settings["labels"] == "predicted"
    assert (unlabelled.seeds["misclassified"], unlabelled.seeds["duplicate"]) == (0, 2)


def test_a_small_budget_goes_to_a_subset(fuzzers, trained, seeds):
    cases = fuzzers["FOLFuzz"](trained, seeds[0], budget=20, restart=True, **QUIET)
    assert (cases.seeds["fuzzed"], cases.tried) == (3, 20)
    assert fuzzers["FOLFuzz"](trained, seeds[0], budget=0, **QUIET).x.shape == (0, 28, 28, 1)


@pytest.mark.parametrize("method", [fuzzing.FOLFuzz, fuzzing.DLFuzz, fuzzing.RandomNoise])
def test_tabular_second_input_with_a_mask_and_one_sigmoid(method, tmp_path):
    inputs = {"row": keras.Input((3,), name="row"), "bias": keras.Input((1,), name="bias")}
    dense = keras.layers.Dense(1, "sigmoid")
    model = keras.Model(inputs, dense(keras.layers.Concatenate()([inputs["row"], inputs["bias"]])))
    dense.set_weights([np.array([[1], [0.01], [1], [1]]), np.array([-6.0])])
    x = {"row": np.float32([[0.5, 500, 0.45], [0.5, 500, 0.45]]), "bias": np.float32([[0], [0.1]])}
    threat = kc.Threat([0.1, 50, 0.1], bounds=([0, 0, 0], [1, 1000, 1]), mask=[True, True, False])
    cases = method(threat)(kc.Classifier(model, inputs="row"), x, [0, 1], budget=200, restart=True, **QUIET)
    assert set(cases.seed_index) == {0, 1}
    assert ((model.predict(cases.x, verbose=0)[:, 0] > 0.5) != cases.y).all()
    assert (np.abs(cases.x["row"] - cases.x0["row"]) <= [0.10001, 50.001, 0]).all()
    np.testing.assert_array_equal(cases.x["bias"], x["bias"][cases.seed_index])
    cases.save(tmp_path / "cases.npz")
    np.testing.assert_equal(fuzzing.Findings.load(tmp_path / "cases.npz").x, cases.x)


@pytest.mark.parametrize("method", [fuzzing.FOLFuzz, fuzzing.DLFuzz, fuzzing.DeepHunter])
def test_the_units_and_layout_of_the_arrays_do_not_matter(method, rival, seeds):
    space = kc.InputSpace((0, 255), mean=64, std=0.5, data_format="channels_first")
    undo = [keras.layers.Permute((2, 3, 1)), keras.layers.Rescaling(0.5 / 255, 64 / 255)]
    wrapped = keras.Sequential([keras.Input((1, 28, 28)), *undo, rival])
    own = {fuzzing.DLFuzz: {"layers": rival.layers[1:]}}.get(method, {})
    if method is fuzzing.DeepHunter:
        own = {"criterion": kc.coverage.NC(layers=rival.layers[1:])}
    plain = method(**own)(rival, *seeds, budget=200, **QUIET)
    scaled = method(space=space, **own)(wrapped, space.from_images(seeds[0]), seeds[1], budget=200, **QUIET)
    assert len(plain)
    np.testing.assert_allclose(space.to_images(scaled.x), plain.x, atol=1e-3)
    np.testing.assert_allclose(scaled.l2, 255 * plain.l2, rtol=1e-3)


def test_a_method_cannot_report_what_the_limits_forbid(toy, monkeypatch):
    monkeypatch.setattr(context.FuzzContext, "confine", lambda self, x, given, shared: x)
    with pytest.raises(RuntimeError, match="outside its limits"):
        fuzzing.FOLFuzz(kc.Threat(0.05))(keras.Sequential([keras.Input((2,)), toy]), POINT, **QUIET)


def test_finding_nothing_for_a_bad_reason_warns(toy):
    rounding = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(keras.ops.round), toy])
    with pytest.warns(kc.KerascovWarning, match="no gradient"):
        assert fuzzing.FOLFuzz(kc.Threat(0.3))(rounding, POINT, **QUIET).seeds["unmoved"] == 1
    with pytest.warns(kc.KerascovWarning, match="1 are misclassified"):
        assert fuzzing.DLFuzz()(toy, POINT, [1], budget=50, **QUIET).stop_reason == "exhausted"


@pytest.mark.parametrize(
    ("fuzzer", "x", "arguments", "message"),
    [
        (fuzzing.FOLFuzz(), POINT * 255, {}, "outside the bounds"),
        (fuzzing.FOLFuzz(), POINT * np.nan, {}, "NaN"),
        (fuzzing.FOLFuzz(), POINT[:0], {}, "empty"),
        (fuzzing.FOLFuzz(), POINT * 0, {}, "blank"),
        (fuzzing.FOLFuzz(), POINT, {"y": [3]}, "out of range"),
        (fuzzing.FOLFuzz(), POINT, {"budget": -1}, "budget"),
        (fuzzing.DeepHunter(), POINT, {}, "needs images"),
        (fuzzing.MutationFuzzer(lambda x, rng: x[0]), POINT, {}, "returned .2,"),
        (fuzzing.MutationFuzzer(lambda x, rng: x * np.nan), POINT, {}, "mutator returned NaN"),
    ],
)
def test_bad_input(toy, fuzzer, x, arguments, message):
    with pytest.raises(kc.InputError, match=message):
        fuzzer(toy, x, **arguments, **QUIET)


def test_a_model_that_turns_nan_is_no_finding(toy):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: keras.ops.sqrt(x - 0.39)), toy])
    with pytest.raises(kc.InputError, match="NaN or infinite near seed 0"):
        fuzzing.RandomNoise(kc.Threat(0.3))(model, POINT, **QUIET)
