"""Known faults of certification. When this one is mended, delete this file and `known.may_underflow`."""

import keras
import numpy as np

import kerascov as kc
from tests.truth.known import known


@known("a 64-bit sigmoid whose value is too small for 32 bits is said to disagree with its rule", kc.InputError)
def test_a_saturated_sigmoid_of_64_bits_is_certified():
    model = keras.Sequential([keras.Input((1,), dtype="float64"), keras.layers.Dense(1, "sigmoid", dtype="float64")])
    model.set_weights([np.ones((1, 1)), np.array([-200])])
    assert kc.certify(model, np.full((2, 1), 0.5), np.zeros(2, int), kc.Threat(0.01)).certified_accuracy == 1
