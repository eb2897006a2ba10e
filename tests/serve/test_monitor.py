"""The monitor, recalibration and the diverse choice, against figures counted from labels."""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import special

import kerascov as kc
from kerascov.serving import Monitor


def blobs(count, seed, shares=(1, 1, 1, 1), signal=3.0):
    """The model that `scores` stands for is the best there is, at the usual signal."""
    rng = np.random.default_rng(seed)
    y = rng.choice(len(shares), count, p=np.divide(shares, sum(shares)))
    return np.float32(signal * np.eye(len(shares))[y] + rng.normal(size=(count, len(shares)))), y


def scores(x):
    return special.softmax(3 * x, axis=1)


def linear(classes=4):
    model = keras.Sequential([keras.Input((classes,)), layers.Dense(classes, "softmax")])
    model.set_weights([3 * np.eye(classes), np.zeros(classes)])
    return model


@pytest.fixture(scope="module")
def monitor():
    return Monitor(linear(), *blobs(3000, 0))


def holds(estimate, x, y):
    return estimate.interval[0] <= np.mean(x.argmax(axis=1) == y) <= estimate.interval[1]


@pytest.mark.numerical
def test_it_passes_clean_data_doubts_new_shares_and_fails_a_weaker_signal(monitor):
    for settings, status in (({}, "passed"), ({"shares": (5, 1, 1, 1)}, "inconclusive"), ({"signal": 1.0}, "failed")):
        x, y = blobs(3000, 1, **settings)
        found = monitor.estimate(x)
        assert (found.status, found.inputs) == (status, 3000) and (status == "failed" or holds(found, x, y))
        assert monitor.estimate(outputs=scores(x)).interval == pytest.approx(found.interval, abs=1e-3)
        assert monitor.estimate(iter(np.split(x, 30))).interval == pytest.approx(found.interval)


def test_real_corruptions_lie_inside_the_intervals(trained, fashion):
    (x, y), (new, labels) = (part[-1000:] for part in fashion[0]), fashion[1]
    watcher = Monitor(trained, x, y, kc.threats.Corruptions(["gaussian_noise", "gaussian_blur", "contrast"]))
    errors, inside = [], []
    for kind in ("shot_noise", "impulse_noise", "defocus_blur", "motion_blur", "pixelate", "fog"):
        found = watcher.estimate(changed := kc.threats.Corruptions(kind, 4).sample(new))
        outputs = trained.predict_on_batch(changed)
        errors.append(abs(found.accuracy - np.mean(outputs.argmax(axis=1) == labels)))
        inside.append(holds(found, outputs, labels))
    assert np.mean(errors) < 0.08 and sum(inside) >= 5


@pytest.mark.parametrize(
    "spoil",
    [lambda x: 255 * x, lambda x: x / 255, lambda x: x + [9, 0, 0, 0], lambda x: x * [1, 1, 1, 0], np.zeros_like],  # noqa: RUF005
)
def test_no_planted_fault_passes(monitor, spoil):
    assert monitor.estimate(spoil(blobs(3000, 1)[0])).status != "passed"


def test_neither_decisions_nor_a_doubled_column_nor_a_day_of_nan_passes(monitor):
    x = blobs(3000, 1)[0]
    assert monitor.estimate(outputs=np.eye(4)[x.argmax(axis=1)]).status == "inconclusive"
    assert monitor.estimate(outputs=np.split(scores(x), 3)).status == "passed"
    lost = monitor.estimate(outputs=np.r_[scores(x), np.full((40, 4), np.nan)], window=3000)
    assert lost.status == "failed" and "40 of 40 rows" in lost.reasons[0]
    scales = np.float32([1, 1, 1, 0.01])
    small = Monitor(kc.BlackBox(lambda x: scores(x / scales)), x * scales, blobs(3000, 1)[1])
    assert "outside the validation data's range" in str(small.estimate(x * scales * [1, 1, 1, 2]).reasons)


def test_probabilities_for_logits_are_refused_in_batches_of_any_size():
    x, y = blobs(1000, 0, (1, 1))
    watcher = Monitor(None, x[:, 1] - x[:, 0], y)
    with pytest.raises(kc.InputError, match="gives logits"):
        watcher.estimate(outputs=iter(np.split(scores(x)[:, 1], 50)))


def test_two_classes_have_precision_and_recall_at_the_threshold():
    (x, y), (new, labels) = (blobs(6000, seed, (9, 1), 2.0) for seed in (0, 1))
    black_box = kc.Classifier(kc.BlackBox(lambda x: scores(x)[:, 1:]), threshold=0.9)
    said = scores(new)[:, 1] > 0.9
    for watcher in (Monitor(black_box, x, y), Monitor(None, scores(x)[:, 1], y, threshold=0.9)):
        found = watcher.estimate(outputs=scores(new)[:, 1])
        assert (found.precision, found.recall) == pytest.approx(
            (labels[said].mean(), said[labels == 1].mean()), abs=0.06
        )
        assert found.status == "passed"
        assert watcher.estimate(outputs=scores(new - [0, 3])[:, 1]).status != "passed"


def test_a_model_of_text_is_tried_under_typos():
    y = np.arange(200) % 2
    texts = np.array(["see you at lunch", "claim your prize"], object)[y]
    model = kc.BlackBox(lambda rows: np.array([[0.9 if "prize" in text else 0.1] for text in rows]))
    watcher = Monitor(model, texts, y)
    assert watcher.validation["recall"] == 1 and watcher.estimate(texts).accuracy > 0.95
    assert watcher.estimate(np.char.replace(texts.astype(str), "z", "s")).status != "passed"


def test_labels_narrow_the_interval_and_overrule_it(monitor):
    x, y = blobs(4000, 7, signal=2.3)
    lots = np.random.default_rng(0).random(4000)
    found = [monitor.estimate(x, np.where(lots < share, y, np.nan)) for share in (0, 0.1, 0.5, 1)]
    assert (np.diff([np.ptp(one.interval) for one in found]) < 0).all() and all(holds(one, x, y) for one in found[1:])
    clean, labels = blobs(4000, 3)
    assert monitor.estimate(clean, np.where(lots < 0.01, (labels + 1) % 4, -1)).status == "failed"
    doubtful = scores(clean).max(axis=1) < 0.7
    assert holds(monitor.estimate(clean, np.where(doubtful, labels, -1)), clean, labels)


def test_windows_find_when_it_began_and_nan_is_counted_apart(monitor):
    x = np.concatenate([blobs(9000, 4)[0], blobs(1000, 5, signal=1.0)[0]])
    times = pd.Timestamp("2025-03-01") + pd.to_timedelta(np.arange(10_000) // 1000, "D")
    found = monitor.estimate(outputs=scores(x), times=times, window="1D")
    assert found.windows.status.tolist()[-2:] == ["passed", "failed"] and found.status == "failed"
    assert found.windows.accuracy.equals(monitor.estimate(outputs=scores(x), window=1000).windows.accuracy)
    gapped = np.where(np.arange(9000)[:, None] % 5, scores(x[:9000]), np.nan)
    found = monitor.estimate(outputs=gapped)
    assert (found.unusable, found.status) == (1800, "failed") and found.accuracy < 0.8


def test_a_saved_monitor_gives_the_same_estimate_for_its_own_model_alone(monitor, tmp_path):
    x = blobs(500, 6, signal=2.5)[0]
    monitor.save(path := tmp_path / "monitor.npz")
    assert Monitor.load(path, linear()).estimate(x).interval == pytest.approx(monitor.estimate(x).interval)
    with pytest.raises(kc.InputError, match="without its model"):
        Monitor.load(path).estimate(x)
    with pytest.raises(kc.InputError, match="other weights"):
        Monitor.load(path, keras.Sequential([keras.Input((4,)), layers.Dense(4)]))
    frozen = Monitor.load(Path(__file__).with_name("monitor_v1.npz"))
    assert frozen.validation == monitor.validation and frozen.estimate(outputs=scores(x)).inputs == 500


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda monitor, x: monitor.estimate(x[:29]), "at least 30"),
        (lambda monitor, x: monitor.estimate(outputs=scores(x[:, :3])), "gives 4 numbers"),
        (lambda monitor, x: monitor.estimate(outputs=x), "gives probabilities"),
        (lambda monitor, x: monitor.estimate(x, np.zeros(7)), "y has 7 rows"),
        (lambda monitor, x: monitor.estimate(x, np.full(200, 4)), "label 4"),
        (lambda monitor, x: monitor.estimate(x, window="1D"), "go together"),
        (lambda monitor, x: monitor.estimate(x, require={"recall": 0.5}), "any of accuracy"),
        (lambda monitor, x: Monitor(linear(), x), "no labels"),
        (lambda monitor, x: Monitor(linear(), *blobs(99, 0)), "at least 100"),
        (lambda monitor, x: Monitor(kc.tasks.Regression(linear(), 1), x, x), "needs a classifier"),
        (lambda monitor, x: kc.serving.recalibrate(linear(), x), "no BatchNormalization"),
    ],
)
def test_bad_input_is_named(monitor, call, words):
    with pytest.raises(kc.InputError, match=words):
        call(monitor, blobs(200, 0)[0])


@pytest.mark.numerical
def test_recalibration_undoes_an_offset_and_declines_new_shares():
    stack = layers.BatchNormalization(), layers.Dense(4), layers.BatchNormalization(), layers.Softmax()
    model, (x, y) = keras.Sequential([keras.Input((4,)), *stack]), blobs(1000, 0)
    ones, zeros = np.ones(4), np.zeros(4)
    model.set_weights([ones, zeros, x.mean(0), x.var(0), np.eye(4), zeros, 4 * ones, zeros, zeros, ones])
    weights, moved = model.get_weights(), np.float32(0.3 * x + [1, 0, 0, 0])
    copy = kc.serving.recalibrate(model, moved, batch_size=32)
    np.testing.assert_allclose(copy.get_weights()[2], (16 * x.mean(0) + 1000 * moved.mean(0)) / 1016, 1e-4)
    np.testing.assert_allclose(copy.get_weights()[3], (16 * x.var(0) + 1000 * moved.var(0)) / 1016, 1e-4)
    before, after = (np.mean(one.predict_on_batch(moved).argmax(axis=1) == y) for one in (model, copy))
    assert before < 0.5 and after > 0.9 and all(map(np.array_equal, weights, model.get_weights()))
    for given in (blobs(1000, 1, (30, 1, 1, 1))[:1], blobs(1000, 1, (30, 1, 1, 1))):
        with pytest.warns(kc.KerascovWarning, match="may do harm"):
            assert all(map(np.array_equal, weights, kc.serving.recalibrate(model, *given).get_weights()))


def test_recalibration_needs_labels_to_move_the_share_of_one_of_two_classes():
    model, x = (
        keras.Sequential([keras.Input((2,)), layers.BatchNormalization(), layers.Softmax()]),
        blobs(500, 0, (1, 9))[0],
    )
    with pytest.warns(kc.KerascovWarning, match="only labels can show"):
        kc.serving.recalibrate(model, x)


@pytest.mark.numerical
def test_a_diverse_choice_passes_over_copies_in_a_streamed_pool(trained, fashion):
    x = fashion[1][0]
    pool = np.concatenate([x, np.repeat(x[np.argsort(-kc.selection.deep_gini(trained, x))[:5]], 600, axis=0)])
    chosen = kc.selection.select(trained, iter(np.split(pool, 40)), 50, strategy="diverse")
    assert len(np.unique(chosen.x, axis=0)) == 50 > len(np.unique(kc.selection.select(trained, pool, 50).x, axis=0))
    assert chosen.scores.mean() > 1.3 * kc.selection.deep_gini(trained, x).mean()
    np.testing.assert_array_equal(chosen.indices, kc.selection.select(trained, pool, 50, strategy="diverse").indices)
    assert (chosen.to_frame().predicted == trained.predict_on_batch(pool[chosen.indices]).argmax(axis=1)).all()


@pytest.mark.long
def test_the_command_gates_names_the_cause_and_takes_labels_back(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    linear().save("model.keras")
    np.savez("validation.npz", **dict(zip("xy", blobs(3000, 0), strict=True)))
    (x, y), weak = blobs(3000, 1), blobs(3000, 1, signal=2.4)
    for name, array in (("clean", x), ("scaled", 255 * x), ("weak", weak[0]), ("logged", scores(x / 4))):
        np.save(f"{name}.npy", array)

    def monitored(*words):
        code, out, err = run("monitor", "model.keras", "validation.npz", *words, "--json")
        assert out, err
        return code, json.loads(out)

    code, found = monitored("clean.npy", "--fail-if-worse")
    assert (code, found["cause"], len(found["windows"])) == (0, None, 12)
    assert found["interval"][0] < np.mean(x.argmax(1) == y) < found["interval"][1]
    assert "Accuracy over time" in Path("monitor.html").read_text(encoding="utf-8")
    code, found = monitored("scaled.npy", "--fail-if-worse")
    assert (code, found["cause"]) == (2, "scale") and "Divide" in found["next_step"]
    assert monitored("logged.npy", "--outputs", "--fail-if-worse")[0] == 1
    assert monitored("logged.npy", "--outputs", "--fail-if-worse", "--require", "accuracy>=0")[0] == 1
    pd.DataFrame(np.where(np.arange(3000)[:, None] % 2, scores(x), np.nan), columns=list("abcd")).to_csv(
        "nan.csv", index=False
    )
    pd.DataFrame({"time": pd.date_range("2025-03-01", periods=3000, freq="min")}).to_csv("times.csv", index=False)
    code, found = monitored("nan.csv", "--outputs", "--fail-if-worse", "--times=times.csv", "--every=1D")
    assert (code, found["unusable"], [one["inputs"] for one in found["windows"]]) == (1, 1500, [1440, 1440, 120])
    gate = "--require", f"accuracy>={monitored('weak.npy')[1]['interval'][1] - 0.001}"
    assert monitored("weak.npy", *gate, "--to-label=ask.csv")[0] == 2
    asked = pd.read_csv("ask.csv")
    asked.assign(label=weak[1][asked.input.str[1:].astype(int)] * 1.0).to_csv("told.csv", index=False)
    code, found = monitored("weak.npy", *gate, "--labelled=told.csv")
    assert (code, found["labelled"]) == (1, len(asked))
    assert run("select", "model.keras", "weak.npy", "--strategy=diverse", "-n", 5)[0] == 0
    assert pd.read_csv("selected.csv").columns.tolist() == ["input", "deep_gini", "predicted"]


@pytest.mark.long
@pytest.mark.parametrize("task", ["binary", "guarded", "anomaly", "labels"])
def test_an_export_gives_the_decision_at_the_threshold(task, tmp_path):
    tf = pytest.importorskip("tensorflow")
    x, model = blobs(400, 0, (1, 1), 1.0)[0], linear(2)
    judged, wanted = kc.Classifier(model, threshold=0.2), scores(x)[:, 1] > 0.2
    if task == "anomaly":
        judged, wanted = kc.tasks.Anomaly(model, 0.7), np.square(scores(x) - x).mean(axis=1) > 0.7
    elif task == "labels":
        model = keras.Sequential([keras.Input((2,)), layers.Activation("sigmoid")])
        judged, wanted = kc.tasks.MultiLabel(model, [0.3, 0.8]), special.expit(x) > [0.3, 0.8]
    judged = kc.serving.guard(judged, x, 0.1) if task == "guarded" else judged
    served = tf.saved_model.load(folder := kc.serving.export(judged, tmp_path))
    for name in ["decision", *(["guarded"] if task == "guarded" else [])]:
        np.testing.assert_array_equal(served.signatures[name](tf.constant(x))["decision"], wanted)
    assert kc.serving.check(judged, x, folder).ok
