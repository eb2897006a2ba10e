import json
import os
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from kerascov._src.core.errors import InputError
from kerascov._src.io.models import load_model

RNG = np.random.default_rng(0)


def write_keras2(path, config, weights):
    """An .h5 file laid out as Keras 2 wrote it."""
    with h5py.File(path, "w") as file:
        file.attrs.update(model_config=json.dumps(config), keras_version="2.8.0", backend="tensorflow")
        root = file.create_group("model_weights")
        root.attrs.update(layer_names=list(weights), keras_version="2.8.0", backend="tensorflow")
        for layer, arrays in weights.items():
            group = root.create_group(layer)
            group.attrs["weight_names"] = [f"{layer}/w{i}:0" for i in range(len(arrays))]
            for i, array in enumerate(arrays):
                group[f"{layer}/w{i}:0"] = np.float32(array)
    return path


def layer(kind, name, source=None, call=0, **config):
    nodes = [[[source, call, 0, {}]]] if source else []
    return {"class_name": kind, "name": name, "config": {"name": name, **config}, "inbound_nodes": nodes}


def graph(name, parts, output, call=0):
    ends = {"input_layers": [[parts[0]["name"], 0, 0]], "output_layers": [[output, call, 0]]}
    return {"class_name": "Functional", "name": name, "config": {"name": name, "layers": parts, **ends}}


def instance_norm(x, gamma, beta):
    return (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 1e-3) * gamma + beta


def small():
    return keras.Sequential([keras.Input((3,)), layers.Dense(4, activation="relu"), layers.Dense(2)])


@pytest.mark.parametrize("name", [pytest.param("lenet1", marks=pytest.mark.numerical), "lenet4", "lenet5"])
def test_keras_2_1_lenets_load_and_classify(shared, name):
    path = shared.DATA / "models" / f"mnist_{name}_deephunter.h5"
    before = path.read_bytes()
    model = load_model(path)
    with np.load(shared.DATA / "mnist.npz") as data:
        x, y = data["x_test"][:500, ..., None] / 255, data["y_test"][:500]
    # evaluate needs the stored loss and metric
    assert model.evaluate(x, np.eye(10)[y], batch_size=500, verbose=0, return_dict=True)["accuracy"] > 0.96
    assert path.read_bytes() == before


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_format_is_read_from_the_contents(tmp_path, suffix):
    model, x = small(), RNG.random((5, 3))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.save(tmp_path / f"model{suffix}")
    loaded = load_model((tmp_path / f"model{suffix}").rename(tmp_path / "model.bin"))
    np.testing.assert_array_equal(loaded(x), model(x))
    assert loaded.loss.get_config()["from_logits"]


@pytest.mark.numerical
def test_addons_generator_becomes_plain_keras(tmp_path):
    kernel, gamma, beta = RNG.normal(size=(1, 1, 3, 2)), RNG.normal(size=3), RNG.normal(size=3)
    parts = [
        layer("InputLayer", "image", batch_input_shape=[None, 6, 5, 2]),
        layer("Conv2DTranspose", "up", "image", filters=3, kernel_size=[1, 1], groups=1, use_bias=False),
        layer("Addons>InstanceNormalization", "norm", "up", groups=3, axis=-1, epsilon=1e-3),
        layer("LeakyReLU", "act", "norm", alpha=0.2),
    ]
    path = write_keras2(tmp_path / "g.h5", graph("g", parts, "act"), {"up": [kernel], "norm": [gamma, beta]})
    model, x = load_model(path), RNG.random((4, 6, 5, 2))
    expected = instance_norm(x @ kernel[0, 0].T, gamma, beta)
    np.testing.assert_allclose(model(x), np.maximum(expected, 0.2 * expected), atol=1e-4)
    assert type(model.get_layer("norm")) is layers.GroupNormalization


def test_addons_layer_in_a_keras_archive(tmp_path):
    class InstanceNormalization(layers.GroupNormalization):
        pass

    gamma, beta, x = RNG.normal(size=2), RNG.normal(size=2), RNG.random((3, 4, 4, 2))
    model = keras.Sequential([keras.Input((4, 4, 2)), InstanceNormalization(groups=2)])
    model.set_weights([gamma, beta])
    model.save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        config = json.loads(new.read("config.json"))
        config["config"]["layers"][1].update(
            module="tensorflow_addons.layers.normalizations", registered_name="Addons>InstanceNormalization"
        )
        for name in new.namelist():
            old.writestr(name, json.dumps(config) if name == "config.json" else new.read(name))
    np.testing.assert_allclose(load_model(tmp_path / "old.keras")(x), instance_norm(x, gamma, beta), atol=1e-4)


def test_keras_2_nested_backbone(tmp_path):
    first, second, x = RNG.normal(size=(3, 4)), RNG.normal(size=(4, 2)), RNG.random((5, 3))
    inner = [
        layer("InputLayer", "a", batch_input_shape=[None, 3]),
        layer("Dense", "d", "a", units=4, use_bias=False),
    ]
    parts = [
        layer("InputLayer", "x", batch_input_shape=[None, 3]),
        {**graph("backbone", inner, "d"), "inbound_nodes": [[["x", 0, 0, {}]]]},
        layer("Dense", "head", "backbone", call=1, units=2, use_bias=False),
    ]
    path = write_keras2(tmp_path / "m.h5", graph("m", parts, "head"), {"backbone": [first], "head": [second]})
    np.testing.assert_allclose(load_model(path)(x), x @ first @ second, atol=1e-5)


def test_a_missing_loss_does_not_block_loading(tmp_path):
    def private_loss(y, out):
        return keras.ops.mean(out)

    model = small()
    model.compile("sgd", private_loss)
    model.save(tmp_path / "m.keras")
    loaded = load_model(tmp_path / "m.keras")
    assert loaded.count_params() == 26 and not loaded.compiled


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_custom_layers_are_named_and_can_be_supplied(tmp_path, suffix):
    class Twice(layers.Layer):
        def call(self, x):
            return 2 * x

    path = tmp_path / f"m{suffix}"
    keras.Sequential([keras.Input((3,)), Twice()]).save(path)
    with pytest.raises(InputError, match="Twice.*custom_objects"):
        load_model(path)
    np.testing.assert_array_equal(load_model(path, {"Twice": Twice})(np.ones((1, 3))), [[2, 2, 2]])


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_code_is_refused(tmp_path, suffix):
    keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: x + 1)]).save(tmp_path / f"m{suffix}")
    with pytest.raises(InputError, match="holds Python code"):
        load_model(tmp_path / f"m{suffix}")


def test_other_files_get_the_way_out(tmp_path):
    small().save_weights(tmp_path / "m.weights.h5")
    small().save(tmp_path / "cut.keras")
    (tmp_path / "cut.keras").write_bytes((tmp_path / "cut.keras").read_bytes()[:500])
    (tmp_path / "served" / "1").mkdir(parents=True)
    (tmp_path / "served" / "1" / "saved_model.pb").touch()
    np.savez(tmp_path / "data.npz", x=[1])
    parts = [
        layer("InputLayer", "x", batch_input_shape=[None, 3]),
        layer("TFOpLambda", "tf.sort", "x", function="sort"),
    ]
    write_keras2(tmp_path / "ops.h5", graph("m", parts, "tf.sort"), {})
    for name, message in {
        "m.weights.h5": "weights only.*load_weights",
        "cut.keras": "incomplete",
        "served": "SavedModel at .*1 is damaged",
        "data.npz": "no Keras model",
        "ops.h5": "tf.sort.*keras.ops",
        "absent.keras": "no model file",
    }.items():
        with pytest.raises(InputError, match=message):
            load_model(tmp_path / name)


def test_the_hard_sigmoid_of_keras_2_keeps_its_slope(tmp_path):
    parts = [layer("InputLayer", "x", batch_input_shape=[None, 1, 1])]
    parts += [layer("GRU", "gru", "x", units=1, activation="linear", recurrent_activation="hard_sigmoid")]
    weights = {"gru": [[[1, 0, 0]], np.zeros((1, 3)), [0, 0, 1]]}  # the output is 1 less the update gate
    model = load_model(write_keras2(tmp_path / "old.h5", graph("old", parts, "gru"), weights))
    model.save(tmp_path / "new.keras")
    for loaded in (model, load_model(tmp_path / "new.keras")):
        np.testing.assert_allclose(loaded(np.full((1, 1, 1), 2.0)), [[0.1]], atol=1e-6)

    keras.Sequential([keras.Input((1,)), layers.Activation("hard_sigmoid")]).save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        for name in new.namelist():
            old.writestr(name, '{"keras_version": "2.15.0"}' if name == "metadata.json" else new.read(name))
    np.testing.assert_allclose(load_model(tmp_path / "old.keras")(np.full((1, 1), 2.0)), [[0.9]], atol=1e-6)


def with_layer(path, entry):
    """A .keras file whose one layer is this entry."""
    keras.Sequential([keras.Input((2,)), layers.Identity()]).save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    config["config"]["layers"][1] = entry
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, content)
    return path


def calling(module, name):
    function = {"module": module, "class_name": "function", "config": name, "registered_name": name}
    return {"module": "keras.layers", "class_name": "Lambda", "config": {"name": "a", "function": function}}


@pytest.mark.parametrize(
    "entry",
    [
        calling("keras.utils", "plot_model"),
        calling("keras", "config.disable_traceback_filtering"),
        calling("keras.layers", "deserialize"),
        calling("builtins", "deserialize"),
        calling("keras.models", "load_model"),
        {"module": "keras.callbacks", "class_name": "CSVLogger", "config": {"filename": "log.csv"}},
        {"module": "keras.saving", "class_name": "KerasFileEditor", "config": {"filepath": "other.keras"}},
    ],
)
def test_a_file_may_name_only_the_parts_of_a_model(entry, tmp_path):
    with pytest.raises(InputError, match="no part of a model"):
        load_model(with_layer(tmp_path / "model.keras", entry))


def test_a_lambda_layer_may_call_an_operation(tmp_path):
    model = load_model(with_layer(tmp_path / "model.keras", calling("keras.ops", "square")))
    assert model.predict(np.full((1, 2), 3.0), verbose=0).tolist() == [[9, 9]]


@pytest.mark.parametrize(("kind", "setting"), [("StringLookup", "vocabulary"), ("TFSMLayer", "filepath")])
def test_a_file_cannot_name_another_file(kind, setting, tmp_path):
    (tmp_path / "private.txt").write_text("hush")
    entry = {"module": "keras.layers", "class_name": kind, "config": {setting: str(tmp_path / "private.txt")}}
    with pytest.raises(InputError) as caught:
        load_model(with_layer(tmp_path / "model.keras", entry))
    assert "safe_mode" in str(caught.value.__cause__)


def test_the_weights_of_an_archive_cannot_lie_in_another_file(tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Dense(1, use_bias=False)]).save(tmp_path / "model", zipped=False)
    (tmp_path / "private.bin").write_bytes(bytes(8))
    with h5py.File(tmp_path / "model/model.weights.h5", "r+") as stored:
        del stored["layers/dense/vars/0"]
        stored.create_dataset("layers/dense/vars/0", (2, 1), "f4", external=str(tmp_path / "private.bin"))
    with pytest.raises(InputError):
        load_model(tmp_path / "model")


def test_an_archive_whose_weights_start_where_hdf5_may_is_still_an_archive(tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Dense(1)]).save(tmp_path / "model", zipped=False)
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("padding", bytes(512 - 2 * 30 - len("padding" + "model.weights.h5")))
        for name in ("model.weights.h5", "config.json", "metadata.json"):
            archive.write(tmp_path / "model" / name, name)
    assert h5py.is_hdf5(tmp_path / "model.keras") and load_model(tmp_path / "model.keras").weights


def load_balancing_loss(y, outputs):
    return keras.ops.mean(outputs - y)


def set_pooling(x):
    return keras.ops.max(x, axis=1, keepdims=True)


def test_a_function_of_your_own_may_be_named_like_a_loader(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Lambda(keras.utils.normalize), layers.Lambda(set_pooling)])
    model.compile("sgd", load_balancing_loss)
    model.save(tmp_path / "model.keras")
    own = load_balancing_loss, set_pooling, keras.utils.normalize  # Keras 3.12 does not find the last by itself
    loaded = load_model(tmp_path / "model.keras", {one.__name__: one for one in own})
    assert loaded.predict(np.array([[3.0, 4.0]]), verbose=0) == pytest.approx(0.8)


def test_a_folder_may_link_only_to_the_blobs_of_its_own_snapshot(tmp_path):
    folder, blobs = tmp_path / "models--a--b/snapshots/1", tmp_path / "models--a--b/blobs"
    blobs.mkdir(parents=True)
    folder.mkdir(parents=True)
    keras.Sequential([keras.Input((2,)), layers.Dense(1)]).save(folder, zipped=False)
    for file in [one for one in folder.iterdir() if one.is_file()]:
        file.symlink_to(f"../../blobs/{file.rename(blobs / file.name).name}")
    assert load_model(folder).count_params() == 3
    (blobs / "model.weights.h5").symlink_to((blobs / "model.weights.h5").rename(tmp_path / "private.h5"))
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(folder)


@pytest.mark.parametrize(
    "part",
    [{"class_name": "A", "config": {"config_file": "/private.json"}}, {"weight_map": {"a": ["../a.weights.h5"]}}],
)
def test_a_preset_cannot_name_a_file_outside_it(part, tmp_path):
    for name, content in {"config": {}, "metadata": {"keras_hub_version": "0.20"}, "part": part}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "folder"])
def test_what_early_keras_3_wrote_loads(name, tmp_path):
    def as_then(text):
        text = text.replace('"Orthogonal"', '"OrthogonalInitializer"').replace('"Identity"', '"IdentityInitializer"')
        return text.replace('"fill_mode"', '"value_range": [0, 255], "fill_mode"')

    rows = [layers.RandomRotation(0.1), layers.Reshape((4, 4)), layers.LSTM(3)]
    model = keras.Sequential([keras.Input((4, 4, 1)), *rows, layers.Dense(3, kernel_initializer="identity")])
    model.save(tmp_path / "m.h5")
    model.save(tmp_path / "folder", zipped=False)
    with h5py.File(tmp_path / "m.h5", "r+") as stored:
        stored.attrs["model_config"] = as_then(stored.attrs["model_config"])
    (tmp_path / "folder/config.json").write_text(as_then((tmp_path / "folder/config.json").read_text()))
    os.rename(shutil.make_archive(tmp_path / "m", "zip", tmp_path / "folder"), tmp_path / "m.keras")
    x = RNG.random((3, 4, 4, 1))
    np.testing.assert_allclose(load_model(tmp_path / name).predict(x, verbose=0), model.predict(x, verbose=0))


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_file_that_is_cut_short_or_overwritten_is_named_as_damaged(name, tmp_path):
    small().save(path := tmp_path / name)
    whole = path.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:60] + bytes(len(whole) - 460) + whole[-400:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged|incomplete"):
            load_model(path)
