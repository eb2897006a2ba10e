"""An input survives only a search that could have broken it."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kerascov as kc
from tests.truth import models

THREAT = kc.Threat(0.1)
WIDTH = 100
SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], WIDTH).astype("float32")
X = np.random.default_rng(1).uniform(0.499, 0.501, (12, WIDTH)).astype("float32")
Y = np.zeros(12, int)


def along(x):
    """The share of the budget that is spent along the signs."""
    return (x - 0.5) @ SIGNS / (0.1 * WIDTH)


@pytest.mark.slow_on_jax
@pytest.mark.long
@pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")
@pytest.mark.parametrize(("y", "hidden"), [(np.r_[[0] * 155, np.arange(45) % 9 + 1], 70), (np.arange(200) % 10, 20)])
def test_confident_failures_are_found_in_a_large_class_and_behind_a_wide_margin(y, hidden):
    """The first inputs pass a branch without gradients, which only a long search breaks."""
    signs = np.random.default_rng(0).choice([-1, 1], 256).astype("float32") * (np.arange(256) > 10) / (256 * 0.05)

    def logits(x):
        x = ops.reshape(x, (-1, 256))
        marked = ops.cast(x[:, :11] > 0.8, "float32")
        branch = marked[:, 10] * 30 * (0.6 - ops.stop_gradient(ops.sum((x - 0.5) * signs, 1)))
        return marked[:, :10] * (1 + 6 * ops.mean(x[:, 11:] - 0.5, 1) + branch)[:, None] - 2

    x = np.full((200, 256), 0.5, "float32")
    x[np.arange(200), y], x[:hidden, 10] = 0.9, 0.9
    model = keras.Sequential([keras.Input((16, 16, 1)), layers.Lambda(logits, output_shape=(10,))])
    found = kc.evaluate(model, x.reshape(200, 16, 16, 1), y, kc.Threat(0.05), seed=2)
    assert found.robust[:hidden].mean() < 0.1


def test_giving_up_fails_its_control_where_a_slow_start_wins():
    inputs = keras.Input((WIDTH,))
    spent = ops.matmul(ops.round(200 * inputs - 100), SIGNS[:, None] / (20 * WIDTH))
    faint = 1e-4 * ops.mean(inputs, axis=1, keepdims=True)
    model = keras.Model(inputs, ops.sigmoid(0.01 * spent + 800 * ops.relu(spent - 0.97) - 4 + faint))
    x = np.tile(X, (4, 1))
    assert (model.predict(x + 0.1 * SIGNS, verbose=0) > 0.5).all()
    search = kc.attacks.RandomSearch(THREAT, 400, give_up=True)
    assert search(model, x, np.tile(Y, 4)).success.mean() < 0.5
    result = kc.evaluate(model, x, np.tile(Y, 4), THREAT, [search])
    assert result.verdicts["broken"] == len(x) and result.to_frame().attack[1].startswith("control")


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("hidden", [slice(0, 12), slice(20, 60)], ids=["nearest", "farthest"])
def test_long_attacks_reach_every_input_once_any_part_of_the_ranking_fails(hidden):
    inputs, offset, is_open = keras.Input((WIDTH,)), keras.Input((1,)), keras.Input((1,))
    spent = ops.matmul(ops.round(200 * inputs - 100), SIGNS[:, None] / (20 * WIDTH))
    faint = 1e-4 * ops.mean(inputs, axis=1, keepdims=True)
    logit = 0.01 * spent + 800 * is_open * ops.relu(spent - 0.97) - offset + faint
    model = kc.Classifier(keras.Model([inputs, offset, is_open], ops.sigmoid(logit)), inputs=[inputs.name])
    breakable = np.zeros((60, 1), "float32")
    breakable[hidden] = 1
    x = [np.tile(X, (5, 1)), np.linspace(1, 8, 60, dtype="float32")[:, None], breakable]
    result = kc.evaluate(model, x, np.tile(Y, 5), THREAT, checks=False)
    assert breakable.sum() == result.verdicts["broken"] < 2 * result.stages[-1].broken


@pytest.mark.slow_on_jax
@pytest.mark.filterwarnings("ignore:.*no slope")
@pytest.mark.parametrize("attacks", ["quick", [kc.attacks.RandomDraws(THREAT)]], ids=["quick", "draws"])
def test_a_plateau_leaves_inputs_undecided_and_a_slope_decides_them(attacks):
    flat = kc.BlackBox(lambda x: np.eye(2)[(along(x) > 0.8).astype(int)])
    assert flat.predict(X + 0.1 * SIGNS)[:, 1].all()
    result = kc.evaluate(flat, X, Y, THREAT, attacks)
    assert (result.undecided, result.robust.sum()) == (12, 0) and "count as undecided" in result.warnings[-1]
    safe = kc.evaluate(kc.BlackBox(lambda x: np.stack([3 - along(x), along(x) - 3], 1)), X, Y, THREAT, attacks)
    assert safe.robust.all() and not safe.warnings


@pytest.mark.slow_on_jax
def test_outputs_that_are_not_finite_are_no_survival():
    box = kc.BlackBox(lambda x: np.stack([np.where(along(x) > 0.2, np.nan, 3), along(x)], 1))
    assert kc.evaluate(box, X, Y, THREAT, "quick").undecided == 12


@pytest.mark.slow_on_jax
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="converts a Keras model")
@pytest.mark.parametrize(("units", "activation"), [(1, "sigmoid"), (3, "softmax")])
@pytest.mark.parametrize("edge", [0.8, 1.3])
def test_a_saturated_8_bit_file_is_searched_on_its_logits(tmp_path, units, activation, edge):
    model, column = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(units, activation)]), np.eye(units)[-1]
    bias = -3 * (0.5 * SIGNS.sum() + edge * 0.1 * WIDTH) * column - 30 * (np.arange(units) == 1)
    model.set_weights([3 * np.outer(SIGNS, column), bias])
    content = models.litert_of(model, np.concatenate([X, X + 0.15 * SIGNS, X - 0.15 * SIGNS]))
    (tmp_path / "model.tflite").write_bytes(content)
    assert not models.run_litert(content, X)[:, -1].any()
    holds = models.run_litert(content, X + 0.1 * SIGNS)[:, -1] < 0.5
    result = kc.evaluate(kc.load_model(tmp_path / "model.tflite"), X, Y, THREAT, "quick")
    assert result.robust.tolist() == holds.tolist() == [edge > 1] * 12 and not result.undecided + len(result.warnings)
    assert (models.run_litert(content, result.x)[:, -1] >= 0.5).tolist() == (~holds).tolist()


@pytest.mark.filterwarnings("ignore:.*no slope")
def test_a_flat_table_is_decided_only_if_every_record_is_tried():
    frame = pd.DataFrame(np.random.default_rng(0).uniform(0, 50, (30, 3)), columns=list("abc"))
    box = kc.BlackBox(lambda x: np.eye(2)[(x.sum(axis=1) > 1000).astype(int)])
    for records, undecided in ((frame, 30), (frame.round(), 0)):
        threat = kc.threats.Table(records, dict.fromkeys("abc", 2))
        assert kc.evaluate(box, records, np.zeros(30, int), threat, "quick").undecided == undecided


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="strings")
@pytest.mark.filterwarnings("ignore:.*no slope")
def test_a_text_needs_something_to_edit_and_something_to_follow():
    def spam(texts):
        return np.eye(2)[[int(bool({"free", "prize"} & set(text.split()))) for text in texts]]

    texts, y = np.array(["12 ok", "see you soon", "claim your free prize now"], object), [0, 0, 1]
    one, two = (kc.evaluate(kc.BlackBox(spam), texts, y, kc.threats.Text(edits)) for edits in (1, 2))
    assert (one.robust.tolist(), one.undecided) == ([False, True, True], 1)
    assert spam(["claim your fre prze now"])[0, 0] and two.robust.tolist() == [False, True, False]


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("attacks", ["quick", "standard"])
def test_survivors_of_misleading_gradients_are_not_robust(attacks):
    model = keras.Sequential(
        [keras.Input((WIDTH,)), layers.Lambda(lambda x: ops.stop_gradient(2 * x) - x), layers.Dense(1, "sigmoid")]
    )
    model.set_weights([SIGNS[:, None], np.array([-0.5 * SIGNS.sum() - 0.09 * WIDTH])])
    assert (model.predict(X + 0.1 * SIGNS, verbose=0) > 0.5).all()
    assert not kc.evaluate(model, X, Y, THREAT, attacks).robust.any()
    curve = kc.robustness_curve(model, X, Y, THREAT, [0.1], "fmn" if attacks == "standard" else attacks)
    assert not curve.robust_accuracy[0] > 0


def test_what_a_check_breaks_in_its_sample_is_tried_on_all():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid")])
    model.set_weights([np.ones((1, 1)), np.array([-0.9])])
    x = np.linspace(0.2, 0.89, 300, dtype="float32")[:, None]
    with pytest.warns(kc.KerascovWarning, match="cannot reach"):
        feeble = kc.attacks.PGD(THREAT, 1, 1e-4, random_start=False)
    result = kc.evaluate(model, x, np.zeros(300, int), THREAT, [feeble], checks=True)
    assert result.robust.tolist() == (model.predict(x + 0.1, verbose=0)[:, 0] < 0.5).tolist() and not result.warnings
