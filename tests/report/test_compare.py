import csv
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import kerascov as kc
from kerascov._src.core import statistics
from kerascov._src.report import changes
from kerascov._src.search.evaluation.answers import Answers

pytestmark = pytest.mark.long

NAMES = list("0123456789")
POINTS = np.random.default_rng(0).uniform(0.2, 0.8, (400, 2)).astype("float32")
SIDES = (POINTS[:, 0] > 0.5).astype(int)
BRIEF = {"plan": {"attacked": 50, "curve": 0, "fuzz": 0, "effort": 0}, "time_limit": None}


def line(at):
    """Says 1 where the first value is over `at`."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")], name=f"at_{at}")
    model.set_weights([np.array([[0, 10], [0, 0]]), np.array([0, -10 * at])])
    return model


@pytest.fixture(scope="module")
def models():
    return line(0.5), line(0.58)


def called_worse(seed, loss):
    rng = np.random.default_rng(seed)
    labels = rng.integers(10, size=5000)
    old, new = rng.random(5000) < 0.9, rng.random(5000) < 0.9 - loss * (labels == 3)
    return changes.Judgement(changes.paired("clean", Answers(old), Answers(new), labels, NAMES, np.ones(5000))).fallen


def test_equal_models_are_seldom_called_worse_and_a_fallen_class_is_caught():
    assert np.mean([bool(called_worse(seed, 0)) for seed in range(200)]) <= 0.07
    assert np.mean(["3" in [row.class_ for row in called_worse(seed, 0.1)] for seed in range(200)]) >= 0.9


def test_the_tests_are_scipys_and_holms():
    assert statistics.sign_test(17, 6) == pytest.approx(stats.binomtest(17, 23, alternative="greater").pvalue)
    assert statistics.fisher_test(3, 10, 80, 90) == pytest.approx(stats.fisher_exact([[3, 7], [80, 10]], "less")[1])
    assert statistics.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    assert statistics.holm([0.03, 0.03], [3, 1]) == pytest.approx([0.04, 0.04])


def test_it_names_the_inputs_and_the_class_that_fell(models, tmp_path):
    change = kc.compare(*models, POINTS, SIDES, kc.Threat(0.05), class_names=["<b>low", "@high|x"])
    first = POINTS[:, 0]
    assert change.newly_wrong.tolist() == np.flatnonzero((first > 0.5) & (first < 0.58)).tolist()
    assert change.newly_broken.tolist() == np.flatnonzero((first > 0.55) & (first < 0.63)).tolist()
    frame = change.to_frame().set_index(["under", "class"])
    assert change.worse and frame.verdict["clean"].tolist() == ["worse", "not worse", "worse"]
    assert frame.new["linf", "<b>low"] == 1 > frame.old["linf", "<b>low"]
    assert frame.low["clean", "all"] < -len(change.newly_wrong) / 400 < frame.high["clean", "all"] < 0
    assert "<b>low" not in change.to_html() and change.to_html().count("<figure>") == 16
    assert "@high" not in change.to_markdown() and "high\\|x" in change.to_markdown()
    assert json.loads(change.save(tmp_path / "a.json").read_text())["newly_wrong"] == change.newly_wrong.tolist()
    rows = csv.DictReader(change.save(tmp_path / "a.csv").read_text().splitlines())
    assert [int(row["index"]) for row in rows] == np.flatnonzero((first > 0.5) & (first < 0.63)).tolist()
    assert not kc.compare(*models[::-1], POINTS, SIDES).worse
    assert not kc.compare(*models, POINTS, SIDES, least_loss=0.5).worse


def test_a_shuffled_dataset_stays_paired(models):
    shuffled = (
        tf.data.Dataset.from_tensor_slices((np.tile(POINTS, (12, 1)), np.tile(SIDES, 12))).shuffle(4800).batch(50)
    )
    change = kc.compare(models[1], models[1], shuffled)
    assert change.to_frame().inputs[0] == 4800 and not len(change.newly_wrong) + len(change.newly_right)


def test_a_black_box_is_broken_by_what_breaks_its_model(trained, fashion):
    box = kc.BlackBox(lambda x: trained.predict_on_batch(x))
    x, y = (part[:16] for part in fashion[1])
    threat = kc.Threat(0.04)
    change = kc.compare(box, trained, x, y, threat)
    row = change.to_frame().set_index(["under", "class"]).loc["linf", "all"]
    assert row.old == row.new == kc.evaluate(trained, x, y, threat, "quick").robust_accuracy
    assert change.status == "inconclusive" and "would decide it" in change.verdict and not change.worse


def test_regressors_are_compared_by_their_pass_rates():
    models = [keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]) for _ in range(2)]
    for model, slope in zip(models, (1, 1.2), strict=True):
        model.set_weights([np.array([[slope], [0]]), np.zeros(1)])
    change = kc.compare(*(kc.tasks.Regression(model, 0.1) for model in models), POINTS, POINTS[:, 0])
    assert change.worse and change.newly_wrong.tolist() == np.flatnonzero(SIDES).tolist()


def test_what_cannot_be_compared_is_refused(models, toy):
    with pytest.raises(kc.InputError, match="needs labels"):
        kc.compare(*models, POINTS)
    with pytest.raises(kc.InputError, match="2 classes and the new one 3"):
        kc.compare(models[0], toy, POINTS, SIDES)


def test_the_assertion_says_what_fell(models):
    kc.testing.assert_no_worse(models[1], models[0], POINTS, SIDES)
    with pytest.raises(AssertionError, match=r"class '1' fell from 100\.0% to"):
        kc.testing.assert_no_worse(*models, POINTS, SIDES)


def test_saved_audits_are_compared_as_their_models_are(models, tmp_path):
    options = {"plan": {"attacked": 400, "curve": 0, "fuzz": 0, "effort": 0}, "time_limit": None}
    old, new = (kc.audit(model, POINTS, SIDES, kc.Threat(0.05), seed=at, **options) for at, model in enumerate(models))
    expected = kc.compare(*models, POINTS, SIDES, kc.Threat(0.05)).to_frame()
    both = kc.Audit.load(old.save(tmp_path / "old.json")).compare(new)
    assert both.changes.equals(expected) and both.verdict.startswith("Worse than before") and old.worse is None
    assert old.compare(old).worse is False and "**worse**" in both.to_markdown()
    with pytest.raises(AssertionError, match="Clean accuracy fell"):
        kc.testing.assert_no_worse(tmp_path / "old.json", new)

    counts_only = {name: part for name, part in old.to_dict().items() if name != "each"} | {"version": 1}
    (tmp_path / "counts.json").write_text(json.dumps(counts_only))
    unpaired = kc.Audit.load(tmp_path / "counts.json").compare(new)
    assert unpaired.worse and unpaired.changes.lost.isna().all() and unpaired.changes.new[0] == expected.new[0]

    other = kc.audit(models[0], POINTS, SIDES, kc.Threat(0.2), **options)
    with pytest.raises(kc.InputError, match="different threats"):
        kc.testing.assert_no_worse(old, other)


@pytest.fixture(scope="module")
def light_meters():
    """(two models that are always right when clean, images, labels). Only the second takes dim for dark."""
    labels = np.arange(80) % 2
    images = np.ones((80, 8, 8, 1), "float32") * np.where(labels, 0.9, 0.0).astype("float32")[:, None, None, None]
    models = []
    for at in (0.45, 0.85):
        layers = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1, "sigmoid")
        models.append(keras.Sequential([keras.Input((8, 8, 1)), *layers]))
        models[-1].set_weights([np.array([[20]]), np.array([-20 * at])])
    return models, images, labels


def test_a_fall_in_the_mean_under_corruptions_is_seen_although_the_worst_case_stays(light_meters):
    models, x, y = light_meters
    dark = kc.threats.Corruptions(["darkness"])
    swept = [kc.sweep(model, x, y, dark) for model in models]
    assert swept[0].robust_accuracy == swept[1].robust_accuracy
    options = {"plan": {"attacked": 10, "curve": 0, "fuzz": 0, "effort": 0, "corruptions": 80}, "time_limit": None}
    old, new = (kc.audit(model, x, y, [kc.Threat(0.001), dark], **options) for model in models)
    for frame in (kc.compare(*models, x, y, dark).to_frame(), old.compare(new).changes):
        row = frame.set_index(["under", "class"]).loc["corruptions on average", "all"]
        assert row.verdict == "worse" and [row.old, row.new] == pytest.approx([one.mean_accuracy for one in swept])
    assert "(x_val, y_val), report)" in new.to_markdown()

    del options["plan"]["corruptions"]
    for others in ([], [kc.threats.Corruptions(["darkness"], [1])]):
        with pytest.raises(kc.InputError, match="no figure for the earlier one's threat 'corruptions'"):
            kc.testing.assert_no_worse(old, kc.audit(models[0], x, y, [kc.Threat(0.001), *others], **options))


def test_equal_means_are_seldom_called_worse():
    def p_value(rng):
        ease = rng.beta(1, 0.5, 60)
        return changes.paired("mean", *map(Answers, rng.binomial(75, ease, (2, 60)) / 75), None, [], np.ones(60))[
            0
        ].p_value

    assert 0.03 < np.mean([p_value(np.random.default_rng(seed)) <= 0.05 for seed in range(1000)]) < 0.07


def test_a_gate_needs_labels(models):
    old, new = (kc.audit(model, POINTS, None, kc.Threat(0.05), **BRIEF) for model in (models[0], line(2)))
    with pytest.raises(kc.InputError, match="need labels"):
        kc.testing.assert_no_worse(old, new)
    with pytest.raises(kc.InputError, match="Slices need labels"):
        kc.audit(models[0], POINTS, None, kc.Threat(0.05), slices={"side": SIDES})


def test_regressors_need_one_tolerance_and_their_audits_are_paired_only_on_the_same_data():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.set_weights([np.array([[1.2], [0]]), np.zeros(1)])
    strict, lax = (kc.tasks.Regression(model, tolerance) for tolerance in (0.1, 1))
    with pytest.raises(kc.InputError, match=r"tolerance=0\.1.*tolerance=1"):
        kc.compare(strict, lax, POINTS, POINTS[:, 0])
    old, turned = (kc.audit(strict, x, x[:, 0], kc.Threat(0.01), **BRIEF) for x in (POINTS, POINTS[::-1]))
    assert old.compare(turned).changes.lost.isna().all() and (old.compare(old).changes.lost == 0).all()
