"""The generator, the filter and the other models of `kerascov fuzz`, which may each take other units."""

import json
import re

import keras
import numpy as np
import pytest
from keras import layers

import kerascov as kc
from kerascov._src.cli import fuzz
from kerascov._src.cli.inputs import check_same_scale
from tests import gallery
from tests.cli.opening import opened

pytestmark = pytest.mark.long

SHAPE = (8, 8, 1)
FUZZ = "fuzz model.keras data.npz --method cagfuzz --budget 4 --seeds 2"


def network(*first, outputs=3, activation="softmax"):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(16, "tanh", name="hidden")
    return gallery.sequential(SHAPE, *first, layers.Flatten(), hidden, layers.Dense(outputs, activation, name="last"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("companions"), network()
    x = 255 * np.random.default_rng(0).integers(2, size=(80, *SHAPE), dtype="uint8")
    np.savez(folder / "data.npz", x=x, y=np.argmax(model(x / 255), axis=1))
    np.savez(folder / "unlabelled.npz", x=x)
    np.savez(folder / "few.npz", x=x[:8])
    model.save(folder / "model.keras")
    network(layers.Rescaling(1 / 255)).save(folder / "raw.keras")
    network(layers.Rescaling(0.5, 0.5)).save(folder / "centred.keras")
    network(outputs=1, activation="sigmoid").save(folder / "binary.keras")
    kc.generative.AEG(SHAPE).save(folder / "aeg.keras")
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)


def prepared(model="model.keras", data="data.npz", **options):
    return opened(model, data, **{"scale": "1/255"} | options)


def threshold(name, ends=None, layer=None, **reading):
    return fuzz._feature_filter(name, layer, ends, prepared(**reading), 0).threshold


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--aeg aeg.keras --mean 0.5 --std 0.5", "values from 0 to 1, but the model gets values from -1 to 1"),
        ("--aeg aeg.keras --mean 0.5 --std 0.5 --eps 0.1", "train-aeg DATA --scale=1/255 --mean=0.5 --std=0.5"),
        ("--aeg model.keras", "is no generator"),
        ("--aeg aeg.keras --filter-layer hidden", "describe a --filter"),
        ("--aeg aeg.keras --filter model.keras --filter-range 255", "LOW,HIGH"),
        (
            "--aeg aeg.keras --filter binary.keras --filter-range 0,1 --filter-layer last",
            "a wider one with --filter-layer",
        ),
    ],
)
def test_what_does_not_fit_is_refused_in_the_commands_words(line, message, run):
    code, _, err = run(*FUZZ.split(), *line.split())
    assert code == 2 and message in err


def test_the_advice_trains_a_generator_that_fits(run, monkeypatch):
    line = FUZZ.replace("model.keras", "raw.keras").split()
    flags = re.search(r"train-aeg DATA (.*)", run(*line, "--aeg=aeg.keras")[2])[1]

    def fit(self, *_, callbacks, **__):
        callbacks[0].on_epoch_end(0, {})
        return type("History", (), {"history": {"cycle": [1]}})

    monkeypatch.setattr(kc.generative.AEG, "fit", fit)
    assert run("train-aeg", "data.npz", *flags.split(), "--epochs=1", "--out=fitting.keras")[0] == 0
    code, out, err = run(*line, "--aeg=fitting.keras", "--filter=model.keras", "--json")
    assert code == 0 and "The filter gets the images as with --scale=1/255." in err
    assert f"threshold is {json.loads(out)['filter_threshold']:.4f}" in err


def test_bounds_that_only_follow_the_data_give_way_to_the_generators():
    x = np.random.default_rng(0).normal(size=(20, *SHAPE)).astype("float32")
    np.savez("floats.npz", x=x)
    kc.generative.AEG(SHAPE, space=kc.InputSpace((x.min() - 0.1, x.max() + 0.1))).save("wider.keras")
    aeg, inputs = fuzz._generator("wider.keras", opened("model.keras", "floats.npz"))
    assert aeg.space is inputs.space


def test_one_filter_has_one_threshold_whatever_its_scale_and_without_labels():
    expected = pytest.approx(threshold("model.keras"), abs=1e-4)
    assert threshold("raw.keras") == expected
    assert threshold("centred.keras", ends=[-1, 1]) == expected
    assert threshold("centred.keras", model="centred.keras", mean="0.5", std="0.5") == expected
    assert threshold("model.keras", [0, 1], data="unlabelled.npz") == expected
    assert threshold("binary.keras", [0, 1]) == expected  # its hidden layer is the same


def test_a_filter_whose_scale_nothing_shows_is_a_question():
    with pytest.raises(kc.InputError, match="--filter-range"):
        threshold("binary.keras")


def test_too_few_pairs_to_calibrate_are_refused():
    with pytest.raises(kc.InputError, match="cannot be calibrated"):
        threshold("model.keras", [0, 1], data="few.npz")


def test_another_model_on_another_scale_is_refused():
    check_same_scale("binary.keras", kc.load_model("binary.keras"), prepared())
    with pytest.raises(kc.InputError, match="raw.keras .* takes another scale"):
        check_same_scale("raw.keras", kc.load_model("raw.keras"), prepared())
