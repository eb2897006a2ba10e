"""What differs where TensorFlow is not installed. `make test-without-tensorflow` runs these, and some other tests."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from keras import layers
from PIL import Image

import kerascov as kc
from kerascov._src.core.errors import has_tensorflow
from kerascov._src.problem.recipe import stored_in
from tests import gallery
from tests.cli.opening import opened
from tests.test_contract import ENTRY_POINTS

pytestmark = pytest.mark.skipif(has_tensorflow(), reason="needs an environment without TensorFlow")

BRIEF = "--threat=linf", "--plan=attacked=20,curve=0,fuzz=0,effort=0,checks=0", "--time-limit=0", "--json"
WAY_OUT = "pip install tensorflow"
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model that tells dark from light, and JPEG files of twice its size."""
    folder = tmp_path_factory.mktemp("files")
    model = gallery.sequential((4, 4, 3), layers.Flatten(), layers.Dense(2, "softmax"))
    model.set_weights([np.tile([-1.0, 1.0], (48, 1)), np.array([24.0, -24.0])])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.save(folder / "model.keras")
    for number in range(40):
        (inner := folder / "images" / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = RNG.integers(160, size=(8, 8, 3)) + 96 * (number % 2)
        Image.fromarray(pixels.astype("uint8")).save(inner / f"{number}.jpg")
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)


def test_jpeg_files_have_pillows_pixels_and_the_recipe_says_so():
    found = opened("model.keras", "images", scale="1/255")
    stored = np.array([np.asarray(Image.open(f"images/{name}")) for name in found.data.names])
    np.testing.assert_allclose(found.data.x, stored.reshape(40, 4, 2, 4, 2, 3).mean(axis=(2, 4)) / 255, atol=1e-6)
    assert (found.recipe.resize, found.recipe.decoder) == ("keras", "pillow")
    assert opened("model.keras", "images", scale="1/255", resize="bilinear").recipe.decoder is None


def test_the_decoder_travels_with_an_audit_and_a_repair(run):
    code, out, err = run("audit", "model.keras", "images", "--scale=1/255", *BRIEF)
    assert (code, "Pillow decodes" in err) == (0, True), err
    assert (json.loads(out)["clean_accuracy"], json.loads(out)["model"]["recipe"]["decoder"]) == (1, "pillow")
    code, _, err = run("harden", "model.keras", "images", "--scale=1/255", "--rounds=1", "--updates=2", "--out=h.keras")
    assert stored_in(Path("h.keras")).recipe.decoder == "pillow", err


def test_a_table_of_numbers_is_compared_and_certified(run):
    model = gallery.sequential((2,), layers.Dense(1, "sigmoid"))
    model.set_weights([np.array([[4.0], [0.0]]), np.zeros(1)])
    model.save("sign.h5")
    frame = pd.DataFrame(RNG.normal(size=(40, 2)).round(2) + 0.005, columns=["a", "b"])
    frame.assign(label=1 * (frame.a > 0)).to_csv("rows.csv", index=False)
    robust = (frame.a.abs() > 0.3).mean()
    code, out, err = run("certify", "sign.h5", "rows.csv", "--eps=0.3", "--json")
    assert (code, json.loads(out)["certified_accuracy"]) == (0, robust), err
    code, out, err = run("compare", "sign.h5", "sign.h5", "rows.csv", "--eps=0.3", "--json")
    assert json.loads(out)["worse"] is False, err


@pytest.mark.parametrize("name", ["activations", "surprise", "select", "defence", "fol", "clever"])
def test_a_measure_does_not_depend_on_the_batches(name):
    case = gallery.case(gallery.no_input_layer)
    whole, pieces = (ENTRY_POINTS[name].run(case.model, case.x, case.y, case.x, size) for size in (None, 10))
    np.testing.assert_allclose(np.asarray(whole, float), pieces, rtol=1e-3, atol=1e-4, equal_nan=False)


def test_what_needs_tensorflow_names_the_way_out(run, tmp_path):
    model = kc.load_model("model.keras")
    (saved := tmp_path / "saved").mkdir()
    (saved / "saved_model.pb").touch()
    with zipfile.ZipFile("model.keras") as old, zipfile.ZipFile(tmp_path / "lookup.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["layers"][1] |= {"class_name": "StringLookup", "config": {"name": "words"}}
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    for work in (
        lambda: kc.serving.export(model, tmp_path / "out"),
        lambda: kc.serving.check(model, np.zeros((2, 4, 4, 3)), saved),
        lambda: kc.load_model(saved),
        lambda: kc.load_model(tmp_path / "lookup.keras"),
    ):
        with pytest.raises(kc.InputError, match=f"(needs|requires) TensorFlow.*{WAY_OUT}"):
            work()
    code, _, err = run("export", "model.keras", tmp_path / "out")
    assert (code, WAY_OUT in " ".join(err.split()), (tmp_path / "out").exists()) == (2, True, False)


def test_a_command_on_keras_default_backend_says_to_choose_jax(files):
    settings = os.environ | {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-m", "kerascov", "demo"], env=settings, capture_output=True, text=True)
    assert (done.returncode, "KERAS_BACKEND=jax" in done.stderr) == (2, True)
