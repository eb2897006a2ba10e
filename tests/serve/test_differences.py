"""What `check` passes, on models so small that the truth is plain from their weights."""

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src.serve.checking import compare
from kerascov._src.serve.forms import Form

X = np.random.default_rng(0).random((200, 2), np.float32)


def dense(kernel, bias=0.0, activation=None):
    kernel = np.array(kernel, "float32").reshape(2, -1)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(kernel.shape[1], activation)])
    model.set_weights([kernel, np.zeros(kernel.shape[1]) + bias])
    return model


class Served:
    """Answers with a function of the local model's outputs."""

    name, version = "stand-in", 1

    def __init__(self, model, change):
        self.model, self.change = getattr(model, "model", model), change
        self.signatures = {"serving_default": {"x": Form("float32", None)}}

    def predict(self, signature, request):
        outputs = keras.tree.map_structure(np.asarray, self.model(request["x"]))
        return self.change(outputs) if isinstance(outputs, dict) else {"y": self.change(outputs).astype("float32")}


def checked(model, change, x=X, **options):
    return compare(model, x, Served(model, change), "serving_default", **options)


def rounded(y):
    return np.nextafter(y, np.float32(0.5))


RARE = {"kernel": [14, 0], "bias": -12, "activation": "sigmoid"}
FAULTS = {
    "small outputs": (lambda: dense([1e-7, -2e-7]), np.negative),
    "a large offset": (lambda: dense([0.02, 0.01], 1000), lambda y: 2000.03 - y),
    "small beside large": (lambda: dense([[1e-4, 1e4], [-1e-4, 1e4]]), lambda y: y * [1.1, 1]),
    "a long tail": (lambda: dense([20, 0], 0, "exponential"), lambda y: np.where(y < 1e4, 1.5 * y, y)),
    "rare probabilities": (lambda: dense(**RARE), lambda p: np.where(p < 5e-4, 2 * p, p)),
    "near certainty": (lambda: dense([-14, 0], 12, "sigmoid"), lambda p: np.where(p > 0.9995, 1, p)),
    "small logits": (lambda: dense([[1e-4, 0], [0, 1e-4]], -1e-4), lambda z: z[:, ::-1]),
    "a task's tolerance": (lambda: kc.tasks.Regression(dense([1e3, 1e3]), 0.2), lambda y: y + 0.1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_output_is_held_to_its_own_spread_in_batches_of_any_size(fault):
    make, change = FAULTS[fault]
    model = make()
    found = [checked(model, change, batch_size=size) for size in (3, 200)]
    assert [(one.status, one.ok, one.differing) for one in found] == [("failed", False, found[0].differing)] * 2
    honest = checked(model, rounded, batch_size=3)
    assert (honest.status, honest.ok, honest.problems) == ("passed", True, [])


@pytest.mark.parametrize(
    ("activation", "units", "cut"), [("sigmoid", 1, 0.1), (None, 1, np.log(1 / 9)), ("softmax", 2, 0.1)]
)
def test_a_decision_that_changes_at_the_models_threshold_fails_within_the_tolerance(activation, units, cut):
    model = dense([[0, 8][-units:], [0, 0][-units:]], [0, -4][-units:], activation)
    x = np.concatenate([X, [[(4 + np.log(1 / 9) - 5e-4) / 8, 0]]], dtype="float32")

    def change(y):
        return y + 6e-4 * abs(cut) * np.array([-1, 1][-units:]) * (abs(y[:, -1:] - cut) < 1e-3)

    ours = model.predict(x, verbose=0)
    assert ((ours[:, -1] > cut) != (change(ours)[:, -1] > cut)).sum() == 1
    assert checked(model, change, x).ok
    result = checked(kc.Classifier(model, threshold=0.1), change, x)
    assert (result.status, result.changed) == ("failed", 1 / len(x))
    if units == 1:
        assert checked(kc.tasks.MultiLabel(model, 0.1), change, x).status == "failed"


def test_a_tasks_tolerance_is_for_its_own_head():
    x = keras.Input((2,))
    model = keras.Model(x, {"small": dense([1, 1])(x), "large": dense([1e4, 1e4])(x)})
    task = kc.tasks.Regression(model, 1e-3, output="small")
    assert checked(task, lambda y: y | {"large": y["large"] + 1}).ok
    assert checked(task, lambda y: y | {"small": y["small"] + 5e-4}).status == "failed"


def test_one_wrong_pixel_of_a_large_map_fails():
    model = keras.Sequential([keras.Input((80, 80, 1)), keras.layers.Rescaling(1e-5)])
    x = 1 + np.random.default_rng(0).random((12, 80, 80, 1), np.float32)
    assert checked(model, rounded, x).ok
    assert checked(model, lambda y: np.where(np.arange(6400).reshape(80, 80, 1) == 77, -y, y), x).differing == 12


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda: dense([0, 0], 3), X),
        (lambda: dense([1, 1], 40, "sigmoid"), X),
        (lambda: dense([1, 1], -40, "sigmoid"), X),
        (lambda: dense([[1, 0], [0, 1]], [40, 0], "softmax"), X),
        (lambda: dense([1, 1]), X[:1]),
        (lambda: dense([1, 1]), X[[0] * 50]),
    ],
)
def test_answers_that_do_not_vary_decide_nothing_unless_they_differ(model, x):
    model = model()
    result = checked(model, rounded, x)
    assert (result.status, result.ok) == ("inconclusive", False) and "real inputs" in result.problems[0]
    assert checked(model, lambda y: 0.5 - y, x).status == "failed"


@pytest.mark.long
def test_a_guard_that_rejects_everything_decides_nothing(guarded, exported, fashion):
    result = kc.serving.check(guarded, fashion[1][0][:20] - 0.2, exported)
    assert result.status == "inconclusive" and "rejects all" in result.problems[0]
