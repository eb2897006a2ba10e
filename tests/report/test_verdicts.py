"""Three outcomes: requirements, accepted losses, trades and heads."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerascov as kc
from benchmarks.verdicts import column, scores
from tests.report.test_compare import POINTS, SIDES, line
from tests.truth.plants import Plant

pytestmark = pytest.mark.long

THREAT = kc.Threat(0.03)
BRIEF = {"plan": {"curve": 0, "fuzz": 0, "effort": 0, "checks": 0, "certified": 0}, "time_limit": None}


@pytest.fixture(scope="module")
def model():
    return line(0.5)


def test_equal_models_seldom_fail_and_a_loss_of_precision_is_caught():
    models = column(0), column(1)
    for false_alarms, least, most in (((20, 20), 0, 0.1), ((20, 53), 0.85, 1)):
        draws = (scores(np.random.default_rng(seed), false_alarms, rows=3000) for seed in range(30))
        assert least <= np.mean([kc.compare(*models, *drawn).worse for drawn in draws]) <= most


@pytest.mark.parametrize(
    ("require", "status", "words"),
    [
        ({"clean_recall": 0.95, "recall": 0.8}, "passed", "It meets the requirements"),
        ({"recall": 0.97}, "failed", "Recall under linf of the class '1' is"),
        ({"robust_recall[0]": 0.97}, "failed", "of the class '0'"),
        ({"clean_recall": 0.99}, "inconclusive", "would decide it"),
        ({"clean_alerts_per_1000": 300}, "failed", "at most 300"),
    ],
)
def test_a_requirement_passes_only_beyond_doubt(model, require, status, words, tmp_path):
    report = kc.Audit.load(kc.audit(model, POINTS, SIDES, THREAT, require=require, **BRIEF).save(tmp_path / "a.json"))
    assert report.status == status and words in report.verdict and bool(report.reasons) == (status != "passed")


def test_a_gate_attacks_as_many_inputs_as_it_needs(model):
    x = np.random.default_rng(0).uniform(0.2, 0.8, (8000, 2)).astype("float32")
    report = kc.audit(model, x, (x[:, 0] > 0.5).astype(int), THREAT, require={"robust_accuracy": 0.885}, **BRIEF)
    assert report.status == "passed" and report.plan["attacked"] > 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["mae"]}, "'mae' is not a metric.*precision, recall"),
        ({"require": {"recal": 0.8}}, "'recal' is not a metric.*precision, recall"),
        ({"require": {"recall": 80}}, "share from 0 to 1"),
        ({"require": {"recall[cat]": 0.8}}, "no class or output 'cat'"),
        ({"require": {"robust_calibration_error": 0.1}}, "only for clean inputs"),
        ({"metrics": [keras.metrics.MeanIoU(7, sparse_y_pred=False, axis=5)]}, "does not fit"),
    ],
)
def test_what_does_not_fit_is_refused_with_what_does(model, options, message):
    with pytest.raises(kc.InputError, match=message):
        kc.audit(model, POINTS, SIDES, THREAT, **options, **BRIEF)


def test_a_keras_metric_is_required_and_compared(model):
    loss = keras.metrics.SparseCategoricalCrossentropy(name="loss")
    for most, status in ((0.7, "passed"), (0.2, "failed")):
        assert kc.audit(model, POINTS, SIDES, THREAT, metrics=[loss], require={"loss": most}, **BRIEF).status == status
    unsure = line(0.5)
    unsure.set_weights([0.3 * one for one in model.get_weights()])
    change = kc.compare(model, unsure, POINTS, SIDES, metrics=[loss])
    assert change.status == "failed" and change.metrics.metric.tolist() == ["loss"] and not len(change.newly_wrong)
    assert change.metrics.new[0] == pytest.approx(float(loss(SIDES, unsure.predict(POINTS, verbose=0))), rel=1e-4)


def test_a_trade_has_both_sides_and_the_loss_can_be_accepted():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=2000)
    # The first column is always right, but only just. The second is far from the line, and wrong in a tenth.
    x = np.float32(np.column_stack([0.02 * (2 * y - 1), (2 * y - 1) * np.where(rng.random(2000) < 0.1, -1, 1)]))
    models, threat = (column(0), column(1)), kc.Threat(0.1, bounds=(-2, 2))
    change = kc.compare(*models, x, y, threat, metrics=["accuracy"])
    assert (
        change.status == "failed" and change.verdict.startswith("A trade") and "rose from 0.0% to 88" in change.verdict
    )
    accepted = {"accuracy": 0.13, "recall": 0.15}
    assert kc.compare(*models, x, y, threat, metrics=["accuracy"], least_loss=accepted).status == "passed"
    before, after = (kc.audit(one, x, y, threat, metrics=["accuracy"], **BRIEF) for one in models)
    page = before.compare(after).to_html()
    assert "<h1>A trade" in page and '<header class="mixed">' in page and "harden" not in page
    assert before.compare(after, least_loss=accepted).status == "passed"


def test_every_head_is_audited_and_the_worst_leads(tmp_path):
    plant = Plant()
    x, y = plant.data()
    report = kc.audit(plant.two_headed("rare class lost"), x, {"first": y, "second": y}, THREAT, **BRIEF)
    report = kc.Audit.load(report.save(tmp_path / "heads.json"))
    assert report.status == "failed" and all(one.startswith("Head 'second'") for one in report.reasons)
    recall = report.to_frame().query("metric == 'recall' and under == 'clean'").set_index("head").value
    assert recall.to_dict() == {"second": 0, "first": 1} and "head &#39;first&#39;" in report.to_html()


def test_format_version_6_opens_and_is_compared_with_older_ones():
    folder = Path(__file__).parent
    stored, loaded = json.loads((folder / "audit_v6.json").read_text()), kc.Audit.load(folder / "audit_v6.json")
    assert (loaded.status, loaded.robust_accuracy) == (stored["status"], stored["robust_accuracy"])
    assert len(loaded.to_frame().query("metric == 'recall'")) == 4 and loaded.compare(loaded).worse is False
    for version in range(1, 6):
        assert kc.Audit.load(folder / f"audit_v{version}.json").compare(loaded).status != "passed"


def test_the_commands_exit_with_the_outcome(model, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m.keras")
    np.savez("data.npz", x=POINTS, y=SIDES)
    audit = "audit", "m.keras", "data.npz", "--eps=0.03", "--plan=curve=0,fuzz=0,effort=0,checks=0,certified=0"
    for require, code in (("recall>=0.8", 0), ("recall >= 97%", 1), ("clean_recall>=0.99", 2)):
        assert (run(*audit, "--require", require)[0] or 0) == code
    for require, message in (("recall<=0.8", "recall>=0.8"), ("recall", "in quotes"), ("mae<=1", "Choose among")):
        assert message in run(*audit, "--require", require)[2]
    code, _, err = run("compare", "m.keras", "m.keras", "data.npz", "--inputs=20", "--fail-if-worse")
    assert code == 2 and "Gate inconclusive" in err


def test_robustness_logs_the_metrics_that_are_asked(model):
    theirs = keras.metrics.SparseCategoricalAccuracy(name="right")
    watch = kc.callbacks.Robustness(
        tf.data.Dataset.from_tensor_slices((POINTS, SIDES)).shuffle(400).batch(50), THREAT, metrics=["recall", theirs]
    )
    frozen = line(0.5)
    frozen.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    logs = frozen.fit(POINTS, SIDES, callbacks=[watch], verbose=0).history
    assert logs["robust_recall"] == pytest.approx([np.mean(POINTS[SIDES == 1, 0] > 0.53)])
    assert logs["robust_right"] == pytest.approx(logs["robust_accuracy"])
    with pytest.raises(kc.InputError, match="'mae' is not a metric"):
        frozen.fit(POINTS, SIDES, callbacks=[kc.callbacks.Robustness((POINTS, SIDES), THREAT, metrics=["mae"])])


def test_the_label_column_is_no_weak_slice():
    columns = {"kind": np.where(SIDES, "high", "low"), "near": abs(POINTS[:, 0] - 0.54) < 0.04}
    assert kc.audit(line(0.58), POINTS, SIDES, THREAT, slices=columns, **BRIEF).slices.column.tolist() == ["near"]


@pytest.mark.parametrize(("rows", "words"), [(slice(60), "undo the class '1'"), (slice(200, 1000), "Precision under")])
def test_a_rare_class_that_gives_way_or_is_swamped_does_not_hold_up(model, rows, words):
    y = (np.arange(20_000) < 200).astype(int)
    x = np.float32(np.column_stack([0.2 + 0.6 * y, np.random.default_rng(0).random(len(y))]))
    x[rows, 0] = 0.49 + 0.02 * y[rows]
    report = kc.audit(model, x, y, THREAT, time_limit=None, plan=BRIEF["plan"] | {"attacked": 2000})
    assert report.robust_accuracy > 0.93 and report.status == "failed" and words in report.verdict


def test_audits_of_two_sizes_are_not_compared_under_corruptions():
    def audited(side):
        layers = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1, "sigmoid")
        model, y = keras.Sequential([keras.Input((side, side, 1)), *layers]), np.arange(80) % 2
        model.set_weights([np.array([[20]]), np.array([-6])])
        x = np.float32(np.ones((80, side, side, 1)) * 0.9 * y[:, None, None, None])
        return kc.audit(model, x, y, kc.threats.Corruptions("contrast", 1), **BRIEF)

    small = audited(8)
    both = small.compare(audited(12))
    assert (both.status, small.compare(small).status) == ("inconclusive", "passed") and "sizes" in both.reasons[0]


def linear(kernel, bias=0, activation=None):
    kernel = np.array(kernel, float)
    model = keras.Sequential([keras.Input(kernel.shape[:1]), keras.layers.Dense(kernel.shape[1], activation)])
    model.set_weights([kernel, np.zeros(kernel.shape[1]) + bias])
    return model


def test_an_audit_of_an_older_format_still_shows_a_larger_error(tmp_path):
    y = POINTS[:, 0] + np.random.default_rng(0).normal(0, 0.02, 400)
    old, new = (
        kc.audit(kc.tasks.Regression(linear([[1], [0]], off), 1), POINTS, y, THREAT, **BRIEF) for off in (0, 0.1)
    )
    stored = old.to_dict() | {"version": 5, "metrics": []}
    del stored["model"]["scoring"], stored["each"]["statistics"]
    (tmp_path / "old.json").write_text(json.dumps(stored))
    assert [kc.Audit.load(tmp_path / "old.json").compare(one).status for one in (old, new)] == ["passed", "failed"]


def test_a_figure_that_only_the_earlier_audit_has_is_no_pass(model):
    theirs = keras.metrics.SparseCategoricalAccuracy(name="mine")
    old = kc.audit(model, POINTS, SIDES, THREAT, metrics=[theirs], class_names=["low", "high"], **BRIEF)
    assert "mine is in the earlier audit" in old.compare(kc.audit(model, POINTS, SIDES, THREAT, **BRIEF)).reasons[0]
    renamed = kc.audit(model, POINTS[1:], SIDES[1:], THREAT, metrics=[theirs], **BRIEF)
    assert "'low'" in " ".join(old.compare(renamed).reasons)


def test_a_pool_hides_neither_a_lost_class_nor_an_absent_one():
    y = np.arange(1200) % 40
    x, sound = np.float32(0.2 + 0.6 * np.eye(40)[y]), linear(8 * np.eye(40), 0, "softmax")
    x[y == 7, 8] = 0.79
    options = BRIEF | {"require": {"worst_class_accuracy": 0.5}}
    assert kc.audit(sound, x, y, THREAT, **options).status == "failed"
    few = options | {"plan": BRIEF["plan"] | {"attacked": 200}}
    assert kc.audit(sound, x, y, THREAT, **few).status != "passed"
    kept = (y != 7) & ((y > 1) | (np.arange(1200) < 360))  # two classes are left with nine inputs each
    for found in (kc.audit(sound, x[kept], y[kept], THREAT, **options), kc.compare(sound, sound, x[kept], y[kept])):
        assert found.status == "inconclusive" and "no input of the class '7'" in " ".join(found.reasons)


def test_each_part_is_at_its_own_worst_under_every_threat():
    x = np.random.default_rng(0).uniform(0.2, 0.8, (200, 12)).astype("float32")
    tagger = kc.tasks.MultiLabel(linear(10 * np.eye(12), -5, "sigmoid"))
    found = kc.audit(tagger, x, x > 0.5, kc.Threat(0.1), **BRIEF).to_frame().set_index(["under", "metric", "class"])
    hits, mistakes = np.sum(x > 0.6), np.sum(abs(x - 0.5) < 0.1)
    assert found.low["linf", "f1", "all"] <= 2 * hits / (2 * hits + mistakes) <= found.value["linf", "f1", "all"] + 1e-6

    images = np.float32(np.ones((60, 8, 8, 1)) * x[:60, :1, None, None])
    meter = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.GlobalAveragePooling2D(), linear([[1, 1]])])
    faded, y = kc.threats.Corruptions(["darkness", "brightness"], 2), x[:60, :1] + [0.3, -0.2]
    judged = kc.tasks.Regression(meter, 2)
    found = kc.audit(judged, images, y, [THREAT, faded], **BRIEF).to_frame().query("under == 'corruptions'")
    varied = [images, *(kc.threats.Corruptions(kind, 2).sample(images) for kind in faded.names)]
    worst = np.max([abs(meter.predict(one, verbose=0) - y) for one in varied], axis=0).mean(axis=0)
    assert found.query("metric == 'mae' and `class` != 'all'").value.tolist() == pytest.approx(worst, rel=1e-3)


def test_keras_metrics_are_of_all_the_data_and_hide_nothing():
    rng, model = np.random.default_rng(0), linear([[10], [0]], -5, "sigmoid")
    y = (np.arange(4000) < 2000).astype(int)
    x = np.float32(np.column_stack([np.where(y, rng.uniform(0.5, 0.8, 4000), 0.2), rng.random(4000)]))

    def caught(labels, said):
        return keras.ops.sum(keras.ops.cast(labels, "float32") * keras.ops.round(said)) / keras.ops.sum(
            keras.ops.round(said)
        )

    found = kc.audit(model, x, y, THREAT, metrics=[keras.metrics.FalseNegatives(name="missed"), caught], **BRIEF)
    rows = found.to_frame().set_index(["under", "metric"])
    assert rows.low["linf", "missed"] < np.sum(x[:2000, 0] < 0.53) < rows.high["linf", "missed"]
    assert rows.value["linf", "caught"] == 1
    y = (np.arange(4000) < 60).astype(int)
    x[:, 0] = np.where(y, 0.8, np.where(np.arange(4000) < 260, 0.49, 0.2))
    assert (
        kc.audit(model, x, y, THREAT, metrics=[keras.metrics.Precision(name="precision")], **BRIEF).status == "failed"
    )
    with pytest.raises(kc.InputError, match="NaN"):
        kc.compare(model, model, x, y, metrics=[lambda labels, said: said / 0 * 0])
    with pytest.raises(kc.InputError, match=r"0\.02 for two points"):
        kc.compare(model, model, x, y, least_loss=2)


def test_a_requirement_applies_to_the_heads_that_have_its_metric():
    inputs = keras.Input((2,))
    both = keras.Model(inputs, {"side": line(0.5)(inputs), "place": linear([[1], [0]], 0.1)(inputs)})
    heads = [kc.Classifier(both, output="side"), kc.tasks.Regression(both, 1, output="place")]
    y, require = {"side": SIDES, "place": POINTS[:, 0]}, {"clean_recall": 0.9, "clean_mae": 0.05}
    (reason,) = kc.audit(heads, POINTS, y, THREAT, require=require, **BRIEF).reasons
    assert reason.startswith("Head 'place': Clean mean absolute error is 0.1")
