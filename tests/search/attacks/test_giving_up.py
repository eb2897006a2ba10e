import keras
import numpy as np
import pytest
from keras import ops

import kerascov as kc
from kerascov.attacks import APGD, RandomSearch

pytestmark = pytest.mark.numerical
THREAT = kc.Threat(0.04, bounds=(-1, 2))
X = np.random.default_rng(0).random((200, 12), "float32")
WEIGHTS = np.random.default_rng(1).normal(size=(12, 5)).astype("float32")
Y = (X @ WEIGHTS).argmax(axis=1)


def linear(*before):
    model = keras.Sequential([keras.Input((12,)), *before, keras.layers.Dense(5, use_bias=False)])
    model.set_weights([WEIGHTS])
    return model


def breakable():
    differences = WEIGHTS[None] - WEIGHTS.T[Y][:, :, None]
    return (np.einsum("nf,nfc->nc", X, differences) + 0.04 * np.abs(differences).sum(axis=1)).max(axis=1) > 0


@pytest.mark.parametrize(
    "attack",
    [
        lambda **options: APGD(THREAT, 100, loss="targeted", **options),
        lambda **options: RandomSearch(THREAT, 1000, **options),
    ],
    ids=["apgd", "search"],
)
def test_giving_up_saves_passes_and_loses_no_failure(attack):
    model = linear()
    whole, brief = (attack(give_up=give_up)(model, X, Y) for give_up in (False, True))
    assert 20 < whole.success.sum() < 150 and (whole.success == brief.success).all()
    assert brief.cost.forward < 0.7 * whole.cost.forward and not brief.undecided.any()
    assert "give_up" not in whole.attack


def test_the_standard_attacks_spare_far_inputs_and_stay_exact_on_a_linear_model():
    result = kc.evaluate(linear(), X, Y, THREAT, checks=False)
    assert (result.robust == ~breakable()).all()
    assert result.cost.forward < 0.3 * 5500 * result.robust.sum()


def test_the_standard_attacks_run_every_step_in_l2():
    safe = np.flatnonzero(~breakable())[:4]  # this L2 ball lies inside the box
    result = kc.evaluate(linear(), X[safe], Y[safe], kc.Threat(0.04, "l2", bounds=(-1, 2)), checks=False)
    assert result.robust.all() and result.cost.forward >= 5500 * len(safe)


def test_no_input_is_given_up_on_a_plateau():
    class Rounding(keras.layers.Layer):
        def call(self, x):
            return ops.round(x)

    x = np.round(X[:8])
    found = RandomSearch(THREAT, 200, give_up=True)(linear(Rounding()), x, (x @ WEIGHTS).argmax(axis=1))
    assert found.cost.forward >= 200 * len(x)


@pytest.mark.slow_on_jax
def test_a_black_box_gets_every_query():
    box = kc.BlackBox(lambda x: x @ WEIGHTS)
    safe = np.flatnonzero(~breakable())[:4]
    assert kc.evaluate(box, X[safe], Y[safe], THREAT, checks=False).cost.forward >= 5000 * len(safe)
