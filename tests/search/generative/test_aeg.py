import json
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image

import kerascov as kc
from kerascov._src.search.generative.aeg import class_pairs
from kerascov.generative import AEG, SampleGrid

pytestmark = pytest.mark.long

RNG = np.random.default_rng(0)


def test_losses_and_who_learns_from_them():
    tf = pytest.importorskip("tensorflow")
    aeg, (x, y) = AEG((8, 8, 1)), RNG.random((2, 3, 8, 8, 1), "float32")
    p, q, d_x, d_y, a, b = aeg.p, aeg.q, aeg.d_x, aeg.d_y, 2 * x - 1, 2 * y - 1

    def mean(*terms):
        return sum(tf.reduce_mean(term) for term in terms)

    with tf.GradientTape(persistent=True) as tape:
        ours = aeg.compute_loss((x, y))
        generators = mean((d_y(p(a)) - 1) ** 2, (d_x(q(b)) - 1) ** 2, abs(q(a) - a), abs(p(b) - b))
        generators += 10 * mean(abs(q(p(a)) - a), abs(p(q(b)) - b))
        judges = mean((d_y(b) - 1) ** 2, d_y(p(a)) ** 2, (d_x(a) - 1) ** 2, d_x(q(b)) ** 2) / 2
    np.testing.assert_allclose(ours, generators + judges, rtol=1e-5)
    for loss, weights in ((generators, p.weights + q.weights), (judges, d_x.weights + d_y.weights)):
        for got, expected in zip(tape.gradient(ours, weights), tape.gradient(loss, weights), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def fitted(fashion, tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("aeg"), fashion[0]
    aeg, grid = AEG((28, 28, 1), domains="class_pairs"), SampleGrid(x, folder, n=2, labels=y)
    aeg.compile()
    history = aeg.fit(x[:160], y[:160], batch_size=4, epochs=2, verbose=0, callbacks=[grid])
    return aeg, history.history, folder


def test_fit_learns_to_reconstruct(fitted, fashion):
    (aeg, history, folder), x = fitted, fashion[1][0][:32]
    assert set(history) == {"loss", "adversarial", "cycle", "identity", "discriminator"}
    assert np.abs(aeg(x) - x).mean() < 0.75 * np.abs(x.mean(axis=0) - x).mean()
    np.testing.assert_allclose(aeg.translate_back(aeg.translate(x)), aeg(x), atol=1e-4)
    assert sorted(path.name for path in folder.iterdir()) == ["epoch_001.png", "epoch_002.png"]
    assert np.asarray(Image.open(folder / "epoch_002.png")).std() > 0


def test_the_class_reaches_the_generators(fitted, fashion):
    aeg, (x, y) = fitted[0], (array[:8] for array in fashion[1])
    np.testing.assert_allclose(aeg.translate_back(aeg.translate(x, y), y), aeg(x, labels=y), atol=1e-4)
    assert np.abs(aeg.translate(x, y) - aeg.translate(x, (y + 1) % 10)).max() > 0.01
    with pytest.raises(kc.InputError, match="argmax"):
        aeg.translate(x, np.eye(10)[y])


def test_each_class_is_paired_with_the_most_similar():
    level, classes = np.array([0.1, 0.9, 0.2, 0.7]), RNG.integers(4, size=400)
    x = np.broadcast_to(level[classes, None, None], (400, 2, 2))
    own, other, labels = class_pairs(x, classes, RNG)
    known = labels >= 0
    assert own is x and 0.05 < (~known).mean() < 0.2 and np.array_equal(labels[known], classes[known])
    np.testing.assert_array_equal(other[known, 0, 0], level[[2, 3, 0, 1]][classes[known]])
    aeg = AEG((2, 2), domains="class_pairs")
    aeg.compile()
    for data, message in (([x], "needs labels"), ([x, 0 * classes], "two classes"), ([iter([x])], "arrays")):
        with pytest.raises(kc.InputError, match=message):
            aeg.fit(*data)


@pytest.mark.numerical
def test_a_style_is_a_gain_and_a_bias_on_the_normalised_channels():
    aeg, x = AEG((9, 7, 3)), RNG.random((1, 9, 7, 3), "float32")
    style = 0.3 * RNG.standard_normal((1, aeg.style_size), "float32")
    restyled, plain, rest = aeg.translate_back(x, style=style), aeg.translate_back(x), style[0]
    for layer in aeg.q.layers:
        if isinstance(layer, keras.layers.GroupNormalization):
            gain, bias, rest = np.split(rest, layer.gamma.shape[0] * np.array([1, 2]))
            layer.set_weights([1 + gain, bias])
    assert not len(rest) and np.abs(restyled - plain).max() > 0.01
    np.testing.assert_allclose(restyled, aeg.translate_back(x), atol=1e-5)


def test_a_saved_aeg_keeps_all_it_needs_to_train_on(fitted, fashion, tmp_path):
    aeg, x = fitted[0], fashion[1][0][:8]
    aeg.save(tmp_path / "aeg.keras")
    loaded = kc.load_model(tmp_path / "aeg.keras")
    assert loaded.compiled and loaded.optimizer.get_config() == aeg.optimizer.get_config()
    ours, theirs = (model.weights + model.optimizer.variables for model in (aeg, loaded))
    for saved, restored in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(saved, restored)
    np.testing.assert_allclose(loaded(x), aeg(x), atol=1e-4)
    program = "import sys, kerascov; print(kerascov.load_model(sys.argv[1]).image_shape)"
    fresh = subprocess.run([sys.executable, "-c", program, tmp_path / "aeg.keras"], capture_output=True, text=True)
    assert fresh.stdout.strip() == "(28, 28, 1)", fresh.stderr


def test_format_1_still_builds_the_same_networks():
    stored = """{"name": "aeg", "dtype": "float32", "input_shape": [20, 37, 3], "size": "small", "seed": 0,
        "space": {"bounds": [0, 255], "mean": [10, 20, 30], "std": 50, "channel_order": "rgb",
        "data_format": "channels_last"}, "normalization": "layer", "format": 1}"""
    aeg = AEG.from_config(json.loads(stored))
    assert aeg.get_config() == json.loads(stored) and aeg.q.count_params() == 388_387
    x = aeg.space.from_pixels(RNG.integers(256, size=(2, 20, 37, 3)))
    expected = (np.asarray(aeg.p(aeg.space.to_pixels(x) / 127.5 - 1)) + 1) * 127.5
    np.testing.assert_allclose(aeg.space.to_pixels(aeg.translate(x)), expected, atol=0.01)


@pytest.mark.parametrize(
    ("stored", "parameters", "mean"),
    [
        ({"format": 1}, 1_123_748, 0.79838),
        ({"format": 2, "domains": "class_pairs"}, 913_412, 0.56377),
    ],
)
def test_each_format_keeps_its_networks(stored, parameters, mean):
    """The seed fixes the weights, so the output shows that every layer is in its place."""
    config = {"input_shape": [8, 8, 1], "size": "small", "seed": 0, "space": {}, "normalization": "layer"}
    aeg = AEG.from_config(config | stored)
    assert aeg.count_params() == parameters
    assert np.mean(aeg(np.linspace(0, 1, 64).reshape(1, 8, 8, 1))) == pytest.approx(mean, abs=1e-4)


def test_the_papers_size():
    aeg, x = AEG((28, 20), "paper"), RNG.random((2, 28, 20), "float32")  # oneDNN can take minutes over a batch of one
    assert aeg.p.input_shape == (None, 128, 128, 3) and aeg(x).shape == x.shape
    assert np.isfinite(aeg.compute_loss((x, x)))

    def filters(network):
        return [layer.filters for layer in network.layers if isinstance(layer, keras.layers.Conv2D)]

    assert filters(aeg.p) == [32, 64, 128, 256, 128, 64, 32, 3] and filters(aeg.d_x) == [64, 128, 256, 512, 1]
    assert aeg.d_y.output_shape == (None, 8, 8, 1)


def test_a_dataset_of_grey_images_trains_all_four_networks():
    aeg, x = AEG((6, 5)), RNG.random((4, 6, 5), "float32")
    networks = (aeg.p, aeg.q, aeg.d_x, aeg.d_y)
    before = [network.get_weights()[0] for network in networks]
    aeg.compile(run_eagerly=True)  # two steps take less time than compiling them
    history = aeg.fit(((x, np.zeros(4)) for _ in range(3)), steps_per_epoch=2, shuffle=False, verbose=0).history
    assert np.isfinite(history["loss"]).all() and history["cycle"][0] > 0
    assert all((network.get_weights()[0] != old).any() for network, old in zip(networks, before, strict=True))


def test_domains_are_stratified_halves_and_bad_data_is_refused():
    aeg, labels = AEG((2, 2, 1)), np.repeat([0, 1, 2], [10, 20, 30])
    x = np.broadcast_to(np.arange(60)[:, None, None] / 64, (60, 2, 2))
    halves = [(half[:, 0, 0, 0] * 64).astype(int) for half in aeg._domains(x, labels)]
    assert sorted(np.concatenate(halves)) == list(range(60))
    assert [np.bincount(labels[half]).tolist() for half in halves] == [[5, 10, 15]] * 2
    aeg.compile()
    for bad, message in ((x * 255, "outside the bounds"), (x * np.nan, "NaN"), (x[:, :1], "shape"), (x[:1], "two")):
        with pytest.raises(kc.InputError, match=message):
            aeg.fit(bad)
    with pytest.raises(kc.InputError, match="outside the bounds"):
        aeg.fit((x[:4] * 255 for _ in range(3)), steps_per_epoch=1)
    with pytest.raises(kc.InputError, match="channels-last"):
        AEG((3, 32, 32))
