"""The metrics that users decide by, against scikit-learn's and Keras's."""

import keras
import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sk

import kerascov as kc
from kerascov._src.measure import performance, resampling

pytestmark = pytest.mark.long

BRIEF = {"attacked": 40, "curve": 0, "fuzz": 0, "effort": 0, "checks": 0}
FREE = (-np.inf, np.inf)


def passing(shape, activation=None):
    """A model whose outputs are its inputs."""
    model = keras.Sequential([keras.Input(shape), keras.layers.Dense(shape[-1], activation, use_bias=False)])
    model.set_weights([np.eye(shape[-1])])
    return model


def audited(judged, x, y, eps=0.01, under="clean", plan=BRIEF, **options):
    frame = kc.audit(judged, x, y, kc.Threat(eps, bounds=FREE), plan=plan, time_limit=None, **options).to_frame()
    assert (frame.low <= frame.value).all() and (frame.value <= frame.high).all()
    rows = frame[frame.under == under]
    return {
        (name if part == "all" else (name, int(part))): value
        for name, part, value in rows[["metric", "class", "value"]].values
    }


def each(name, values):
    return {(name, at): value for at, value in enumerate(values)}


def calibration(chance, happened):
    bins = np.digitize(chance, np.linspace(0, 1, 16)[1:-1], right=True)
    return sum(abs((happened - chance)[bins == one].sum()) for one in range(15)) / len(chance)


def of_two_classes(y, chance, threshold, weights=None):
    said, options = chance > threshold, {"sample_weight": weights}
    return {
        "accuracy": sk.accuracy_score(y, said, **options),
        "precision": sk.precision_score(y, said, **options),
        "recall": sk.recall_score(y, said, **options),
        "f1": sk.f1_score(y, said, **options),
        "balanced_accuracy": sk.balanced_accuracy_score(y, said, **options),
        "auc": sk.roc_auc_score(y, chance, **options),
        "pr_auc": sk.average_precision_score(y, chance, **options),
    }


@pytest.fixture(scope="module")
def rare():
    """Logits with many ties, and one positive in ten."""
    rng = np.random.default_rng(0)
    y = (rng.random(400) < 0.1).astype(int)
    return np.float32(np.round(2 * y - 2 + rng.normal(size=400), 1))[:, None], y


def test_two_classes_at_a_threshold(rare):
    (x, y), theirs = rare, keras.metrics.BinaryCrossentropy()
    chance, judged = special.expit(x[:, 0].astype(float)), kc.Classifier(passing((1,), "sigmoid"), threshold=0.3)
    expected = of_two_classes(y, chance, 0.3)
    expected |= {"alerts_per_1000": 1000 * np.mean(chance > 0.3), "calibration_error": calibration(chance, y)}
    assert audited(judged, x, y) == pytest.approx(expected, abs=1e-5)
    assert audited(judged, x, y, metrics=[theirs])["binary_crossentropy"] == pytest.approx(sk.log_loss(y, chance), 1e-4)
    assert theirs.count == 0


def test_two_classes_under_attack_are_at_their_worst_scores(rare):
    (x, y), model = rare, passing((1,), "sigmoid")
    expected = of_two_classes(y, special.expit(x[:, 0].astype(float) - 0.27 * (2 * y - 1)), 0.5)
    for found in (
        audited(model, x, y, 0.27, "linf", BRIEF | {"attacked": 400}),
        kc.evaluate(model, x, y, kc.Threat(0.27, bounds=FREE), "quick").metrics,
    ):
        for name in set(expected) - {"accuracy"}:
            assert np.ravel(found[name])[-1] == pytest.approx(expected[name], abs=1e-3), name


def test_many_classes():
    rng = np.random.default_rng(0)
    y = rng.choice(4, 300, p=[0.6, 0.2, 0.1, 0.1])
    x = np.float32(2 * np.eye(4)[y] + rng.normal(size=(300, 4)))
    said, chance = x.argmax(1), special.softmax(x, 1).max(1)
    assert audited(passing((4,), "softmax"), x, y) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(y, said),
            "balanced_accuracy": sk.balanced_accuracy_score(y, said),
            "macro_f1": sk.f1_score(y, said, average="macro"),
            "macro_precision": sk.precision_score(y, said, average="macro"),
            "calibration_error": calibration(chance, said == y),
            **each("precision", sk.precision_score(y, said, average=None)),
        },
        abs=1e-5,
    )


def test_regression():
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 100, 2)) * [1, 5])
    found = audited(kc.tasks.Regression(passing((2,)), 3), x, y)
    assert found == pytest.approx(
        {
            "accuracy": np.mean((abs(x - y) <= 3).all(axis=1)),
            "mae": sk.mean_absolute_error(y, x),
            "rmse": sk.root_mean_squared_error(y.ravel(), x.ravel()),
            **each("mae", sk.mean_absolute_error(y, x, multioutput="raw_values")),
            **each("rmse", sk.root_mean_squared_error(y, x, multioutput="raw_values")),
        },
        rel=1e-5,
    )


def test_labels_and_masks():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=(100, 3))
    x = np.float32(2 * y - 1 + rng.normal(size=y.shape))
    found = audited(kc.tasks.MultiLabel(passing((3,), "sigmoid")), x, y)
    expected = {name: sk.f1_score(y, x > 0, average=way) for name, way in (("f1", "micro"), ("macro_f1", "macro"))}
    assert found == pytest.approx(found | expected | each("f1", sk.f1_score(y, x > 0, average=None)))
    masks = rng.integers(3, size=(40, 4, 4))
    x = np.float32(2 * np.eye(3)[masks] + rng.normal(size=(40, 4, 4, 3)))
    found = audited(kc.tasks.Segmentation(passing((4, 4, 3), "softmax")), x, masks)
    iou = sk.jaccard_score(masks.ravel(), x.argmax(3).ravel(), average=None)
    expected = {"miou": iou.mean(), "foreground_iou": iou[1:].mean(), "pixel_accuracy": np.mean(masks == x.argmax(3))}
    assert found == pytest.approx(found | expected | each("iou", iou))


def rows_of(y, chance):
    by = performance.scorer("classes", 2, 0)
    return by, by.rows(np.column_stack([y, chance > 0.5, chance]))


def test_weights_are_scikit_learns(rare):
    y, chance = rare[1], special.expit(rare[0][:, 0].astype(float))
    (by, rows), weights = rows_of(y, chance), np.where(y, 1, 37.5)
    found, expected = by.scores(rows, weights), of_two_classes(y, chance, 0.5, weights)
    assert all(found[name] == pytest.approx(expected[name]) for name in set(expected) - {"accuracy"})


@pytest.mark.parametrize(("caught", "positives"), [(10, 10), (0, 12), (80, 100)])
def test_the_interval_of_recall_is_the_exact_one(caught, positives):
    y = np.arange(500) < positives
    by, rows = rows_of(y, np.where(np.arange(500) < caught, 0.9, 0.1))
    found = next(one for one in resampling.estimates(by, rows, np.ones(500), None) if one.metric == "recall")
    assert (found.low, found.high) == pytest.approx(stats.binomtest(caught, positives).proportion_ci(), abs=0.03)
