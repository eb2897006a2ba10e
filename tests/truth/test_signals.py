"""Series, sound and detectors: every figure follows from `predict`, and a planted fault passes no gate."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import kerascov as kc
from tests.truth.cases import draws, seeds

pytestmark = pytest.mark.long


@pytest.mark.parametrize("task", ["classifier", "regression", "anomaly"])
@pytest.mark.parametrize("sound", [False, True])
@draws(1)
@given(seed=seeds(), channels=st.sampled_from([(), (1,), (3,)]), size=st.sampled_from([1, 1e-4, 1e5]))
def test_figures_are_those_of_predict_on_each_variation(sound, task, seed, channels, size):
    rng, shape = np.random.default_rng(seed), (200 if sound else 17, *channels)
    keras.utils.set_random_seed(seed)
    x, width = np.float32(size * rng.normal(size=(24, *shape))), int(np.prod(shape)) if task == "anomaly" else 3
    stack = layers.Rescaling(1 / size), layers.Flatten(), layers.Dense(8, "tanh"), layers.Dense(width)
    model, kind = keras.Sequential([keras.Input(shape), *stack]), kc.threats.Audio if sound else kc.threats.SensorFaults
    threat = kind(4000 if sound else x, rng.choice(kind.NAMES[::-1][: 6 if sound else 10], 3, False).tolist(), (1, 3))

    def scores(x):
        outputs = model.predict_on_batch(x)
        return np.square(outputs - x.reshape(len(x), -1)).mean(axis=1) if task == "anomaly" else outputs

    def right(x):
        if task == "regression":
            return np.abs(scores(x) - y).max(axis=1) <= 0.3
        return (scores(x) > limit if task == "anomaly" else scores(x).argmax(axis=1)) == y

    limit = float(np.median(scores(x)))
    y = {"classifier": lambda s: s.argmax(axis=1), "regression": np.array, "anomaly": lambda s: s > limit}[task](
        scores(x)
    )
    judged = {"regression": kc.tasks.Regression(model, 0.3), "anomaly": kc.tasks.Anomaly(model, limit)}.get(task, model)
    varied = (
        threat.apply(ops.convert_to_tensor(x), np.full(24, at, "int32")) for at in sorted(threat.search_order(shape))
    )
    truth = np.array([right(ops.convert_to_numpy(one)) for one in varied])
    np.testing.assert_allclose(kc.sweep(judged, x, y, threat, batch_size=7).accuracy, truth.mean(axis=1))
    found = kc.evaluate(judged, x, y, threat)
    assert (found.robust == truth.all(axis=0)).all() and (right(found.x) == found.robust).all()


def planted(kind, spoilt, rng):
    """(the model as it is judged, x, y, the threat). The spoilt one gives the same answers on clean data."""
    y = rng.permutation(np.arange(400) % 2)
    if kind == "series":  # it reads only the last step, where the healthy one takes the mean
        x = np.float32(2 * y[:, None] - 1 + 0.1 * rng.normal(size=(400, 30)))
        kernel, threat = np.eye(30)[-1] if spoilt else np.ones(30) / 30, kc.threats.SensorFaults(x, ["spike", "stuck"])
    elif kind == "sound":  # it listens to a high tone that comes with the class, and not to the low one
        high = np.cos(np.pi * 0.8 * np.arange(400))
        x = np.float32((2 * y[:, None] - 1) * (1 + high) / 4)
        kernel, threat = (high if spoilt else np.ones(400)) / 50, kc.threats.Audio(8000, "low_pass")
    else:  # its threshold lies just above the normal scores
        x = np.float32(0.1 * rng.normal(size=(400, 30)) * (1 + 29 * y[:, None]))
        threat = kc.threats.SensorFaults(x[y == 0], "spike")
        silent = keras.Sequential([keras.Input((30,)), layers.Rescaling(0)])
        return kc.tasks.Anomaly(silent, 0.022 if spoilt else 1), x, y, threat
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(1, "sigmoid")])
    model.set_weights([8 * kernel[:, None], np.zeros(1)])
    return model, x, y, threat


@pytest.mark.parametrize("kind", ["series", "sound", "anomaly"])
@draws(1)
@given(seed=seeds())
def test_a_planted_fault_fails_where_its_twin_passes(kind, seed):
    healthy, *data = planted(kind, False, np.random.default_rng(seed))
    spoilt = planted(kind, True, np.random.default_rng(seed))[0]
    for model, status in ((healthy, "passed"), (spoilt, "failed")):
        assert kc.audit(model, *data, time_limit=None).status == status
        assert kc.compare(healthy, model, *data).status == status
