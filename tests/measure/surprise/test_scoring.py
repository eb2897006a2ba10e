import keras
import numpy as np
import pytest

import kerascov as kc

pytestmark = pytest.mark.numerical


def test_traces_are_the_final_dense_layers_input_grouped_by_prediction(trained, fashion):
    reference, x = fashion[0][0][:500], fashion[1][0][:100]
    tapped = keras.Model(trained.input, [trained.get_layer("flatten").output, trained.output])
    (known, known_p), (new, new_p) = ([np.asarray(a) for a in tapped(part)] for part in (reference, x))
    expected = kc.surprise.DSA().adapt(known, known_p.argmax(1)).score(new, new_p.argmax(1))
    np.testing.assert_allclose(kc.surprise.score(trained, x, reference), expected, rtol=1e-4)


def test_the_chosen_head_and_threshold_decide_traces_and_classes():
    inputs = keras.Input((2,))
    hidden = keras.layers.Rescaling([1.0, 10.0])(inputs)
    flag = keras.layers.Dense(1, "sigmoid", kernel_initializer="ones", name="flag")(hidden)
    model = keras.Model(inputs, {"flag": flag, "other": keras.layers.Dense(3)(inputs)})
    reference, x = np.random.default_rng(0).normal(size=(2, 60, 2))
    found = kc.surprise.score(kc.Classifier(model, output="flag", threshold=0.99), x, reference, "mdsa")
    known, new = ((part * [1, 10], part @ [1, 10] > np.log(99)) for part in (reference, x))
    np.testing.assert_allclose(found, kc.surprise.MDSA().adapt(*known).score(*new), rtol=1e-4)
    with pytest.raises(kc.InputError, match="several outputs"):
        kc.surprise.score(model, x, reference)


def test_lsa_is_finite_on_lenet5_despite_dead_neurons(shared):
    model, (x, y) = shared.deepxplore_lenet(5), shared.mnist("test", 1000)
    scores = kc.surprise.score(model, x, shared.mnist("train", 3000)[0], "lsa")
    wrong = np.argmax(model(x), axis=1) != y
    assert np.isfinite(scores).all() and np.median(scores[wrong]) > np.quantile(scores[~wrong], 0.75)
