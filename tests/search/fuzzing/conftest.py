import keras
import pytest

import kerascov as kc
from kerascov import fuzzing

THREAT = kc.Threat(2.0, "l2")


@pytest.fixture(scope="session")
def seeds(fashion):
    x, y = fashion[1]
    return x[:24], y[:24]


@pytest.fixture(scope="session")
def rival(fashion):
    """A second classifier, trained apart from `trained`."""
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    model.fit(*fashion[0], batch_size=128, epochs=2, verbose=0)
    return model


@pytest.fixture(scope="session")
def aeg():
    """Untrained: within a threat, its output is as good a mutation as any."""
    return kc.generative.AEG((28, 28, 1))


@pytest.fixture(scope="session")
def fuzzers(rival, aeg):
    """Every method, under one threat."""
    judge = kc.generative.DeepFeatureFilter(rival, threshold=0.5)
    made = [
        fuzzing.FOLFuzz(THREAT),
        fuzzing.DLFuzz(THREAT),
        fuzzing.ADAPT(THREAT),
        fuzzing.DeepXplore(rival, THREAT, constraint=None, steps=8),
        fuzzing.DeepHunter(THREAT, mutants=8),
        fuzzing.CAGFuzz(aeg, THREAT, filter=judge, mutants=4),
        fuzzing.MutationFuzzer(lambda x, rng: x + rng.normal(size=(len(x), 1, 28, 1)), THREAT, mutants=8),
        fuzzing.RandomNoise(THREAT),
    ]
    steered = fuzzing.CAGFuzz(aeg, THREAT, filter=judge, steer=True)
    return {type(fuzzer).__name__: fuzzer for fuzzer in made} | {"steered": steered}
