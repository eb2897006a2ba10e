"""Files written by a real Keras 2, against the outputs that it gave. keras2_files.py made them."""

import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers, ops

from kerascov._src.core.errors import InputError
from kerascov._src.io.models import load_model
from kerascov._src.problem.clone import copy_of

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
FILES = [f"{name}.{suffix}" for name in ("image", "nested", "sequence") for suffix in ("h5", "keras")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with zipfile.ZipFile(Path(__file__).with_name("keras2_files.zip")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("keras2"))
    return folder


def check(model, path):
    with np.load(path.with_suffix(".npz")) as truth:
        x, y = truth["x"], truth["y"]
    x = ops.convert_to_tensor(x.astype(object), "string") if x.dtype.kind == "U" else x
    np.testing.assert_allclose(model(x, training=False), y, atol=1e-5)
    return x


@pytest.mark.numerical
@pytest.mark.parametrize(
    "name",
    [
        *(f"tf_keras/{name}" for name in [*FILES, "sliced.h5"]),
        *(f"2.13/{name}" for name in FILES),
    ],
)
def test_outputs_are_those_of_keras_2(folder, name):
    before = (folder / name).read_bytes()
    model = load_model(folder / name)
    check(model, folder / name)
    assert model.compiled and (folder / name).read_bytes() == before


@pytest.mark.parametrize("release", ["2.13", "tf_keras"])
def test_vocabularies_are_read(folder, release):
    check(load_model(folder / release / "text.keras"), folder / release / "text.keras")


@pytest.mark.parametrize("name", ["nested.h5", "sequence.h5"])
def test_a_converted_model_can_be_copied_and_saved_again(folder, tmp_path, name):
    path = folder / "tf_keras" / name
    model = load_model(path)
    check(copy_of(model, check(model, path)), path)
    model.save(tmp_path / "again.keras")
    check(load_model(tmp_path / "again.keras"), path)


def test_advice_for_an_unknown_function_works(folder):
    path = folder / "tf_keras" / "cumulative.h5"
    with pytest.raises(InputError, match=r"Keras 2.*cumprod.*keras.ops.*load_weights\(path\)"):
        load_model(path)
    with pytest.raises(InputError, match=r"Keras 2.*cumprod.*load_weights\('model.h5'\)"):
        load_model(path.with_suffix(".keras"))
    source = keras.Input((3,))
    model = keras.Model(source, layers.Dense(2)(ops.cumprod(source, axis=1)))
    model.load_weights(path)
    check(model, path)


@pytest.mark.parametrize("name", ["2.13/local.keras", "tf_keras/local.h5"])
def test_advice_for_a_removed_layer_works(folder, name):
    class LocallyConnected1D(layers.Layer):
        def __init__(self, filters, name, **_):
            super().__init__(name=name)
            self.filters = filters

        def build(self, shape):
            self.kernel = self.add_weight((*shape[1:], self.filters))

        def call(self, x):
            return ops.einsum("bsi,sio->bso", x, self.kernel)

    with pytest.raises(InputError, match="Keras 2.*LocallyConnected1D, which Keras 3 removed.*custom_objects"):
        load_model(folder / name)
    check(load_model(folder / name, {"LocallyConnected1D": LocallyConnected1D}), folder / name)


def test_an_archive_that_lacks_weights_is_refused(folder, tmp_path):
    with zipfile.ZipFile(folder / "2.13" / "nested.keras") as archive:
        archive.extractall(tmp_path)
    check(load_model(tmp_path), folder / "2.13" / "nested.keras")
    with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
        del file["_layer_checkpoint_dependencies/sequential"]
    with pytest.raises(InputError, match="from Keras 2.13.*no weights for layer 'dense"):
        load_model(tmp_path)
