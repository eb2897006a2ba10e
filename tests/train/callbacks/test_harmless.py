"""A callback watches: it never ends or changes a run."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov.callbacks import Coverage, Robustness, Selection
from tests import gallery

pytestmark = pytest.mark.numerical

THREAT = kc.Threat(0.02)
X = np.random.default_rng(0).random((64, 1), "float32")
Y = (X[:, 0] > 0.5).astype(int)


def line(optimizer, *front, slope=-1.0):
    keras.utils.set_random_seed(0)
    model = gallery.sequential((1,), *front, layers.Rescaling(2.0, -1), layers.Dense(1, "sigmoid"))
    model.set_weights([np.array([[slope]]), np.zeros(1)])
    model.compile(optimizer, "binary_crossentropy")
    return model


def fit(model, *callbacks, data=None, epochs=3, **options):
    """(history, our warnings)."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        arrays = {"x": X, "y": Y, "batch_size": 16, "shuffle": False} if data is None else {"x": data}
        history = model.fit(**arrays, epochs=epochs, callbacks=list(callbacks), verbose=0, **options).history
    return history, [str(one.message) for one in caught if one.category is kc.KerascovWarning]


class Ruin(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.model.set_weights([np.nan * weight for weight in self.model.get_weights()])


@pytest.mark.parametrize("from_the_start", [False, True])
def test_nan_weights_give_nan_and_one_warning_each(from_the_start):
    model = line("sgd", slope=np.nan if from_the_start else 1.0)
    feed, options = Selection((X, Y), 4), {"criteria": ["nc", "kmnc"], "reference": X}
    options["layers"] = [model.layers[-1].name]
    watchers = [
        Robustness((X, Y), THREAT, kc.attacks.FGSM(THREAT)),
        Coverage(X, **options),
        Coverage(prefix="live_", **options),
    ]
    history, said = fit(model, Ruin(), feed, *watchers, data=feed.mix((X, Y)))
    for key in ("robust_accuracy", "fol", "nc", "kmnc", "live_nc"):
        assert np.isnan(history[key]).tolist() == [from_the_start, True, True], key
    assert len(said) == len(watchers) + 1
    assert all(watcher.result is None for watcher in watchers)


def test_bad_data_is_refused_even_if_the_model_gives_nan_or_is_unbuilt():
    unbuilt = keras.Sequential([layers.Dense(1, "sigmoid")])
    unbuilt.compile("sgd", "binary_crossentropy")
    for model in (line("sgd", slope=np.nan), unbuilt):
        with pytest.raises(kc.InputError, match="outside the bounds"):
            fit(model, Robustness((255 * X, Y), THREAT))
    for data, message in (((X, Y + 1), "label 2"), ((X, Y * np.nan), "label of input"), ((X * np.nan, Y), "holds NaN")):
        with pytest.raises(kc.InputError, match=message):
            fit(line("sgd", slope=np.nan), Robustness(data, THREAT))
    with pytest.raises(kc.InputError, match="Input 639 holds NaN"):
        fit(line("sgd"), Coverage(np.r_[np.zeros((639, 1)), [[np.nan]]]))


def test_what_can_be_measured_is_still_logged():
    model, x = line(keras.optimizers.SGD(0.0), layers.Lambda(ops.sqrt), slope=1.0), np.float32([[0], [0.26], [0.9]])
    y, pool = np.array([0, 1, 1]), {"by": "fol", "threat": THREAT}
    feed, options = Selection((x, y), 2, **pool), {"criteria": ["nc", "kmnc"], "layers": [model.layers[-1].name]}
    watchers = Robustness((x, y), THREAT), Coverage(x, reference=-x, **options)
    history, said = fit(model, feed, *watchers, data=feed.mix((X, Y)), epochs=2)
    assert history["robust_accuracy"] == [kc.evaluate(model, x, y, THREAT, "quick").robust_accuracy] * 2
    assert np.isfinite(history["nc"]).all() and np.isnan(history["kmnc"]).all()
    assert len(said) == 3


def test_an_attack_that_decides_nothing_is_not_zero_percent():
    model = line("sgd", layers.Lambda(ops.stop_gradient), slope=1.0)
    history, said = fit(model, Robustness((X, Y), THREAT, [kc.attacks.PGD(THREAT, 2, random_start=False)]), epochs=1)
    assert np.isnan([history["robust_accuracy"], history["fol"]]).all() and "decide any input" in said[0]


@pytest.mark.parametrize("error", [OSError("The disk is gone."), KeyboardInterrupt()])
def test_only_ctrl_c_ends_fit(error):
    class Failing(gallery.Batches):
        broken = False

        def __getitem__(self, step):
            if self.broken:
                raise error
            return super().__getitem__(step)

    data = Failing(X, Y)
    breaker = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: setattr(data, "broken", True))
    watchers = breaker, Robustness(data, THREAT), Coverage(data)
    if isinstance(error, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            fit(line("sgd", layers.ReLU()), *watchers)
    else:
        history, said = fit(line("sgd", layers.ReLU()), *watchers)
        assert np.isnan([history["robust_accuracy"], history["nc"]]).all()
        assert ["disk is gone" in message for message in said] == [True, True]


def test_an_image_data_generator_is_read_without_moving_it():
    generator = pytest.importorskip("tensorflow.keras.preprocessing.image").ImageDataGenerator(horizontal_flip=True)
    x = np.random.default_rng(0).random((len(Y), 4, 4, 1), "float32")

    def trained(watched):
        keras.utils.set_random_seed(0)
        model = gallery.sequential((4, 4, 1), layers.Flatten(), layers.Dense(4, "relu"), layers.Dense(2, "softmax"))
        model.compile("sgd", "sparse_categorical_crossentropy")
        flow = generator.flow(x, Y, batch_size=16, seed=1)
        watchers = (
            [Robustness(flow, THREAT, kc.attacks.FGSM(THREAT)), Coverage(flow, reference=flow)] if watched else []
        )
        history = model.fit(x, Y, epochs=2, callbacks=watchers, verbose=0).history
        return history, model, (model.get_weights(), flow.total_batches_seen, next(flow))

    history, model, state = trained(True)
    np.testing.assert_equal(state, trained(False)[2])
    assert np.isfinite([history["robust_accuracy"], history["kmnc"]]).all()
    flow = generator.flow(x, Y, batch_size=16)
    feed = Selection(flow, 8)
    assert not fit(model, feed, data=feed.mix(flow), epochs=2)[1] and len(feed.selected) == 8


@pytest.mark.parametrize("order", ["loss_scale", "swap_first", "alone", "swap_last", "swap_to_validate"])
def test_averaged_weights_are_measured_and_training_is_unchanged(order):
    def trained(*watchers):
        optimizer = keras.optimizers.Adam(0.3, use_ema=True, ema_momentum=0.9)
        model = line(keras.optimizers.LossScaleOptimizer(optimizer) if order == "loss_scale" else optimizer)
        swap = [keras.callbacks.SwapEMAWeights(order != "swap_to_validate")] * order.startswith("swap")
        callbacks = [*watchers, *swap] if order == "swap_last" else [*swap, *watchers]
        options = {"validation_data": (X, Y)} if order == "swap_to_validate" else {}
        return model, *fit(model, *callbacks, epochs=2, **options)

    (model, history, said), plain = trained(Robustness((X, Y), THREAT, kc.attacks.FGSM(THREAT))), trained()[0]
    np.testing.assert_equal(model.get_weights(), plain.get_weights())
    slope, bias = (weight.item() for weight in model.get_weights())
    margins = (slope * (2 * X[:, 0] - 1) + bias) * (2 * Y - 1)
    assert history["robust_accuracy"][-1] == np.mean(margins > abs(slope) * 2 * THREAT.eps) < 0.6  # unaveraged: 0.9
    assert not said


def test_where_the_averages_cannot_count_a_warning_says_how():
    def said(*callbacks):
        return "".join(fit(line(keras.optimizers.SGD(use_ema=True), layers.ReLU()), *callbacks, epochs=1)[1])

    best = keras.callbacks.EarlyStopping("nc", mode="max", restore_best_weights=True)
    assert "SwapEMAWeights(swap_on_epoch=True)" in said(Coverage(X), best)
    assert not said(keras.callbacks.SwapEMAWeights(swap_on_epoch=True), Coverage(X), best)
    assert "use Coverage(data)" in said(Coverage())


def test_a_model_that_is_always_random_trains_on_from_its_own_seed():
    class Always(layers.Dropout):
        def call(self, x, training=None):
            return super().call(x, training=True)

    models = [line("sgd", Always(0.3, seed=1), layers.ReLU()) for _ in range(2)]
    fit(models[0], Coverage(X), epochs=2), fit(models[1], epochs=2)
    np.testing.assert_equal(*(model.get_weights() for model in models))
