import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special

import kerascov as kc
from kerascov.tasks import MultiLabel, Regression, Segmentation

pytestmark = pytest.mark.numerical
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(60, 5)).astype("float32"), RNG.normal(size=(5, 3)).astype("float32")
Y = (X @ W + RNG.normal(0, 0.3, (60, 3))).astype("float32")
OPEN = kc.Threat(0.1, bounds=(-np.inf, np.inf))
IMAGES = RNG.uniform(0.2, 0.8, (24, 8, 8, 1)).astype("float32")
MASKS = (IMAGES[..., 0] + RNG.normal(0, 0.03, (24, 8, 8)) > 0.5).astype("uint8")


def linear(activation=None, weights=W):
    model = keras.Sequential([keras.Input((5,)), layers.Dense(weights.shape[1], activation, use_bias=False)])
    model.set_weights([weights])
    return model


def thresholder(channels=1, activation="sigmoid"):
    """Class 1 is wherever a pixel is above a half."""
    model = keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(channels, 1, activation=activation)])
    model.set_weights([np.array([0, 20.0])[-channels:].reshape(1, 1, 1, -1), np.array([0, -10.0])[-channels:]])
    return model


@pytest.fixture(scope="module")
def tasks():
    own = kc.Task(
        linear(), loss=lambda y, p: ops.mean((y - p) ** 2, axis=1), failure=lambda y, p: ops.mean((y - p) ** 2, 1) > 0.3
    )
    return {
        "regression": (Regression(linear(), 0.9), X, Y, OPEN),
        "multi-label": (MultiLabel(linear("sigmoid")), X, 0.05 + 0.9 * (Y > 0), OPEN),
        "segmentation": (Segmentation(thresholder(), 0.7), IMAGES, MASKS, kc.Threat(0.05)),
        "own": (own, X, Y, OPEN),
    }


def iou(truth, answers):
    either = [((truth == c) | (answers == c)).sum() for c in (0, 1)]
    return np.mean([((truth == c) & (answers == c)).sum() / n for c, n in enumerate(either) if n])


def fails(name, task, x, y):
    p = task.model.predict(x, verbose=0)
    if name == "segmentation":
        return np.array([iou(mask, one[..., 0] > 0.5) < task.min_iou for mask, one in zip(y, p, strict=True)])
    if name == "multi-label":
        return ((p > 0.5) != (y > 0.5)).any(axis=1)
    return (np.abs(p - y) > 0.9).any(axis=1) if name == "regression" else ((p - y) ** 2).mean(axis=1) > 0.3


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_linear_regression_gives_its_closed_form(norm):
    task, threat = Regression(linear(weights=W[:, :1]), 0.8), kc.Threat(0.1, norm, (-np.inf, np.inf))
    error = np.abs(X @ W - Y)[:, 0]
    worst = error + 0.1 * np.linalg.norm(W[:, 0], 1 if norm == "linf" else 2)
    result = kc.evaluate(task, X, Y[:, 0], threat, "quick")
    assert 0.1 < result.robust_accuracy < result.clean_accuracy and (result.robust == (worst <= 0.8)).all()
    assert result.metrics["mae"] == pytest.approx((error.mean(), worst.mean()), rel=1e-4)
    assert result.metrics["max_error"] == pytest.approx((error.max(), worst.max()), rel=1e-4)
    assert np.isnan(kc.evaluate(task, X, Y[:, 0], threat, "quick", time_limit=0).metrics["mae"][1])


def test_each_output_has_its_tolerance_and_each_label_its_threshold(tasks):
    reach, tolerance = 0.1 * np.abs(W).sum(axis=0), np.array([0.9, 1.0, 0.8])
    result = kc.evaluate(Regression(tasks["regression"][0].model, tolerance), X, Y, OPEN, "quick")
    assert (result.robust == (np.abs(X @ W - Y) + reach <= tolerance).all(axis=1)).all() and result.robust.any()

    threshold, labels = np.array([0.5, 0.3, 0.6]), Y > 0
    z = X @ W - special.logit(threshold)
    result = kc.evaluate(MultiLabel(tasks["multi-label"][0].model, threshold), X, labels, OPEN, "quick")
    assert (result.robust == (np.where(labels, z, -z) > reach).all(axis=1)).all() and result.robust.any()
    for answers, f1 in zip((z > 0, result.x @ W > special.logit(threshold)), result.metrics["f1"], strict=True):
        assert f1 == pytest.approx(2 * (answers & labels).sum() / (answers.sum() + labels.sum()))


@pytest.mark.parametrize(("channels", "activation"), [(1, "sigmoid"), (2, "softmax"), (2, None)])
def test_a_segmenter_loses_every_pixel_within_reach(channels, activation):
    masks = np.eye(2)[MASKS] * 0.9 + 0.05 if activation == "softmax" else MASKS
    result = kc.evaluate(Segmentation(thresholder(channels, activation), 0.6), IMAGES, masks, kc.Threat(0.05), "quick")
    worst = IMAGES[..., 0] + np.where(MASKS, -0.05, 0.05) > 0.5
    assert result.metrics["miou"] == pytest.approx((iou(MASKS, IMAGES[..., 0] > 0.5), iou(MASKS, worst)))
    assert result.robust.tolist() == [iou(mask, one) >= 0.6 for mask, one in zip(MASKS, worst, strict=True)]


def test_a_sweep_has_the_metric_and_ignores_unlabelled_pixels(tasks):
    masks, threat = MASKS.copy(), kc.threats.Corruptions(["darkness"], (1, 2))
    masks[:, :3] = 255
    table = kc.sweep(
        Segmentation(tasks["segmentation"][0].model, ignore_class=255), IMAGES, masks, threat, batch_size=8
    )
    expected = [iou(MASKS[:, 3:], factor * IMAGES[:, 3:, :, 0] > 0.5) for factor in (1, 0.8, 0.65)]
    assert [table.metrics["miou"][0], *table.to_frame()["miou"]] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["regression", "multi-label", "segmentation", "own"])
def test_fuzzers_find_real_failures_and_select_ranks_them(tasks, name, tmp_path):
    task, x, y, threat = tasks[name]
    fuzzers = {"regression": kc.fuzzing.DLFuzz, "multi-label": kc.fuzzing.ADAPT}
    for fuzzer in (kc.fuzzing.FOLFuzz, fuzzers.get(name, kc.fuzzing.RandomNoise)):
        wide = threat.with_eps(3 * threat.eps)
        cases = fuzzer(wide, **({"step_size": 5} if name in fuzzers and fuzzer is fuzzers[name] else {}))
        cases = cases(task, x, y, budget=600, verbose=False)
        assert len(cases) > 3 and fails(name, task, cases.x, y[cases.seed_index]).all()
    cases.save(tmp_path / "cases.npz")
    assert len(kc.fuzzing.Findings.load(tmp_path / "cases.npz").to_frame()) == len(cases)
    chosen = kc.selection.select(task, cases, 3, "zol")
    assert chosen.scores == pytest.approx(np.sort(kc.selection.zol(task, cases.x, cases.y))[::-1][:3])


@pytest.mark.filterwarnings("error:.*softmax")
def test_one_output_is_fuzzed_without_a_softmax():
    assert kc.fuzzing.FOLFuzz(OPEN)(
        Regression(linear(weights=W[:, :1]), 0.5), X, Y[:, 0], budget=60, verbose=False
    ).tried


def test_selection_scores_are_the_tasks_own(tasks):
    task, error = tasks["regression"][0], X @ W - Y
    assert kc.selection.zol(task, X, Y) == pytest.approx((error**2).mean(axis=1), rel=1e-3)
    assert kc.selection.fol(task, X, Y, OPEN) == pytest.approx(0.1 * np.abs(2 / 3 * error @ W.T).sum(axis=1), rel=1e-3)
    assert kc.selection.select(task, (X, Y), 5).by == "zol"
    p = special.expit(X @ W)
    assert kc.selection.deep_gini(tasks["multi-label"][0], X) == pytest.approx((2 * p * (1 - p)).mean(axis=1), rel=1e-3)


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("name", ["regression", "multi-label", "segmentation", "own"])
def test_an_audit_says_what_passes(tasks, name, tmp_path):
    task, x, y, threat = tasks[name]
    report = kc.audit(task, x, y, threat, reference=x, plan={"effort": 0, "curve": 0, "fuzz": 0, "checks": 0})
    assert report.clean_accuracy == pytest.approx(1 - fails(name, task, x, y).mean())
    assert report.robust_accuracy < report.clean_accuracy and "still pass" in report.verdict
    again = kc.Audit.load(report.save(tmp_path / "audit.json", examples=True))
    assert list(again.metrics)[:1] == [task.metric] * bool(task.metric) and "Weakest classes" not in again.to_html()
    assert ("under its true mask" in again.to_html()) == (name == "segmentation")


def test_harden_drops_a_feature_that_an_attack_can_use(tmp_path):
    """The last feature is a small copy of the target, and a weight of 20 on it is exact but fragile."""
    x = np.random.default_rng(1).normal(size=(400, 5)).astype("float32")
    y, x[:, 4] = x[:, 0].copy(), x[:, 0] / 20
    task = Regression(linear(weights=np.array([[0], [0], [0], [0], [20.0]])), 0.5)
    options = {"rounds": 1, "updates": 150, "optimizer": keras.optimizers.Adam(0.3), "max_clean_drop": 1}
    data, checkpoint = ((x[:300], y[:300]), (x[300:], y[300:])), tmp_path / "run.npz"
    done = kc.harden(task, *data, OPEN, **options, checkpoint=checkpoint, verbose=False)
    weights = done.model.get_weights()[0][:, 0]
    attacked = np.abs(x[300:] @ weights - y[300:]).mean() + 0.1 * np.abs(weights).sum()
    assert done.history[0].metrics["mae"][1] == pytest.approx(2, rel=1e-3) and attacked < 0.6
    assert done.metrics["mae"][1] == pytest.approx(attacked, rel=1e-3) == done.to_frame()["robust_mae"][1]
    assert kc.harden(task, *data, OPEN, **options, checkpoint=checkpoint, verbose=False).metrics == done.metrics


@pytest.mark.slow_on_jax
@pytest.mark.parametrize(("name", "method"), [("multi-label", "trades"), ("segmentation", "pgd"), ("own", "fast")])
def test_training_has_the_tasks_loss_and_logs_its_metric(tasks, name, method):
    task, x, y, threat = tasks[name]
    trainer = kc.AdversarialTraining(task, threat.with_eps(0), method)
    trainer.compile(keras.optimizers.SGD(0.0))
    watch = kc.callbacks.Robustness((x, y), threat, classifier=task)
    logs = trainer.fit(x, y, batch_size=len(x), callbacks=[watch], verbose=0).history
    p, loss = task.model.predict(x, verbose=0), "mse" if name == "own" else "binary_crossentropy"
    expected = float(np.mean(keras.losses.get(loss)(y.reshape(p.shape) * 1.0, p)))
    assert logs["loss"][0] == pytest.approx(expected, rel=1e-3)
    assert logs["clean_accuracy"][0] == pytest.approx(1 - fails(name, task, x, y).mean())
    assert name == "own" or logs[f"robust_{task.metric}"][0] == watch.result.metrics[task.metric][1] < 1


def test_smoothed_labels_of_one_unit_are_labels():
    model, labels = linear("sigmoid", W[:, :1]), Y[:, 0] > 0
    smoothed = np.where(labels, 0.95, 0.05)
    right = ((X @ W)[:, 0] > 0) == labels
    assert kc.attacks.FGSM(OPEN)(model, X, smoothed).clean_error.tolist() == (~right).tolist()
    trainer = kc.AdversarialTraining(model, OPEN, "fast")
    trainer.compile()
    assert trainer.evaluate(X, smoothed, return_dict=True, verbose=0)["clean_accuracy"] == pytest.approx(right.mean())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kc.audit(linear(weights=W[:, :1]), X, None, OPEN), "nothing shows that it classifies.*Regression"),
        (lambda: kc.audit(linear(), X, Y, OPEN), "kc.tasks.Regression"),
        (lambda: kc.evaluate(linear(weights=W[:, :1]), X, np.arange(60), OPEN), "kc.tasks.Regression"),
        (lambda: kc.evaluate(linear(), X, Y > 0, OPEN), "kc.tasks.MultiLabel"),
        (lambda: kc.evaluate(thresholder(), IMAGES, MASKS, kc.Threat(0.1)), "kc.tasks.Segmentation"),
        (lambda: kc.evaluate(MultiLabel(linear("softmax")), X, Y > 0, OPEN), "MultiLabel needs a sigmoid"),
        (lambda: kc.evaluate(MultiLabel(linear()), X, Y, OPEN), "labels from 0 to 1"),
        (lambda: kc.evaluate(Regression(linear(), 1), X, Y[:, 0], OPEN), "one target for each output"),
        (lambda: kc.evaluate(Segmentation(linear()), X, Y, OPEN), "a score for each pixel"),
        (lambda: kc.evaluate(Segmentation(thresholder()), IMAGES, 255 * MASKS, kc.Threat(0.1)), "holds 255"),
        (lambda: kc.sweep(Segmentation(thresholder()), IMAGES, MASKS, kc.threats.Spatial()), "masks would stay"),
        (lambda: kc.sweep(Segmentation(thresholder()), IMAGES, MASKS, kc.threats.Corruptions()), "'elastic'"),
        (lambda: kc.fuzzing.DeepHunter()(Segmentation(thresholder()), IMAGES, MASKS), "masks would stay"),
        (lambda: Regression(linear(), 0), "tolerance is"),
    ],
)
def test_what_does_not_fit_is_named(call, message):
    with pytest.raises(kc.InputError, match=message):
        call()
