"""A model that was loaded, copied, shipped or guarded gives what `predict` gave on the original."""

import functools
import pickle
import subprocess
import sys

import h5py
import keras
import numpy as np
import pytest
from keras import layers, ops, tree

import kerascov as kc
from kerascov._src.problem import cluster
from kerascov._src.problem.checks import as_tensors
from kerascov._src.problem.clone import copy_of, untrained

pytestmark = pytest.mark.long

RNG = np.random.default_rng(0)
TABLE = RNG.normal(5, 3, (120, 4)).astype("float32")
IMAGES = RNG.uniform(0, 255, (120, 8, 8, 3)).astype("float32")
COLOURS = RNG.choice(["red", "green"], (120, 1)).astype(object)
COLOURS[:2, 0] = "", "dark\u2028red"  # Keras's own reader of vocabularies loses both
TEXTS = np.array([[" ".join(RNG.choice(list("abcdef"), 3))] for _ in range(120)], object)


def adapted(layer, x):
    layer.adapt(x.astype(str) if x.dtype == object else x)
    return layer


def classifier(source, features):
    return keras.Model(source, layers.Dense(3, "softmax")(layers.Dense(5, "tanh")(layers.Flatten()(features))))


def lookups():
    x = {"amount": TABLE, "colour": COLOURS, "shop": RNG.choice([7, 11, 500], (120, 1)), "text": TEXTS}
    kinds = {"amount": "float32", "colour": "string", "shop": "int64", "text": "string"}
    source = {name: keras.Input(x[name].shape[1:], dtype=kind, name=name) for name, kind in kinds.items()}
    encoders = [
        ("colour", layers.StringLookup(output_mode="one_hot")),
        ("shop", layers.IntegerLookup(output_mode="one_hot")),
        ("text", layers.TextVectorization(output_mode="tf_idf", max_tokens=12, pad_to_max_tokens=True)),
    ]
    encoded = [layers.Flatten()(adapted(layer, x[name])(source[name])) for name, layer in encoders]
    bins = layers.Embedding(5, 1)(adapted(layers.Discretization(num_bins=3), TABLE)(source["amount"]))
    return classifier(source, layers.Concatenate()([source["amount"], layers.Flatten()(bins), *encoded])), x


@keras.saving.register_keras_serializable(package="round_trips")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.normalize, self.lookup = layers.Normalization(), layers.StringLookup()
        self.embed, self.hidden, self.head = layers.Embedding(5, 2), layers.Dense(4, "tanh"), layers.Dense(3, "softmax")

    def call(self, x):
        parts = [self.normalize(x["amount"]), self.embed(self.lookup(x["colour"]))[:, 0]]
        return self.head(self.hidden(ops.concatenate(parts, -1)))


def subclassed():
    model, x = Subclassed(), {"amount": TABLE, "colour": COLOURS[2:].repeat(2, 0)[:120]}
    adapted(model.normalize, x["amount"]), adapted(model.lookup, x["colour"])
    model(as_tensors(x))
    return model, x


def hub_images():
    hub = pytest.importorskip("keras_hub")
    backbone = hub.models.ResNetBackbone([64], [3], [64, 4], [1, 1], [1, 2], "basic_block")
    converter = hub.layers.ResNetImageConverter(image_size=(12, 12), scale=1 / 255)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(image_converter=converter)
    return hub.models.ResNetImageClassifier(backbone, 3, preprocessor=preprocessor), IMAGES


def hub_texts():
    hub = pytest.importorskip("keras_hub")
    pytest.importorskip("tensorflow_text")
    tokenizer = hub.tokenizers.BertTokenizer(vocabulary=["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"])
    preprocessor = hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    backbone = hub.models.BertBackbone(11, 1, 1, 4, 4, max_sequence_length=8)
    return hub.models.BertTextClassifier(backbone, 3, preprocessor=preprocessor), TEXTS[:, 0]


def first(x):
    return tree.map_structure(lambda array: array[:8], x)


def predicted(model, x):
    model.run_eagerly = True  # tracing takes longer than the pass
    return model.predict(as_tensors(first(x)), verbose=0)


def loaded(model, x, folder):
    model.save(folder / "model.keras")
    return kc.load_model(folder / "model.keras")


def copied(model, x, folder):
    return copy_of(model, first(x))


def retrained(model, x, folder):
    fresh = untrained(model, first(x))
    assert not np.array_equal(fresh.trainable_weights[0], model.trainable_weights[0])
    for old, new in zip(model.trainable_weights, fresh.trainable_weights, strict=True):
        new.assign(old)
    return fresh


def shipped(model, x, folder):
    pytest.importorskip("ray")
    cluster.check_travels(model, first(x))
    return pickle.loads(cluster.packed(model))


@pytest.fixture(scope="module", params=[lookups, subclassed, hub_images, hub_texts])
def original(request):
    keras.utils.set_random_seed(1)  # each test starts from seed 0, and `untrained` would then draw these same weights
    model, x = request.param()
    return model, x, predicted(model, x)


@pytest.mark.parametrize("way", [loaded, copied, retrained, shipped])
def test_outputs_survive(original, way, tmp_path):
    model, x, expected = original
    other = way(model, x, tmp_path)
    assert other is not model and type(other) is type(model)
    np.testing.assert_allclose(predicted(other, x), expected, atol=1e-5)


@pytest.mark.parametrize("make", [lookups, subclassed, hub_images, hub_texts])
def test_a_guard_reopens(make, tmp_path):
    model, x = make()
    guarded = kc.serving.guard(model, x, 0.2)
    again = predicted(loaded(guarded, x, tmp_path), x)
    np.testing.assert_allclose(again["prediction"], predicted(model, x), atol=1e-5)
    np.testing.assert_allclose(again["score"], predicted(guarded, x)["score"], rtol=1e-3, atol=1e-4)
    if make is not lookups:  # whose vocabulary only kc.load_model reads in full
        traced = keras.saving.load_model(tmp_path / "model.keras").predict(as_tensors(first(x)), verbose=0)
        np.testing.assert_allclose(traced["prediction"], again["prediction"], atol=1e-5)


def test_a_worker_notices_a_new_vocabulary():
    pytest.importorskip("ray")
    source, lookup = keras.Input((1,), dtype="string"), adapted(layers.StringLookup(), COLOURS[2:])
    model = classifier(source, layers.Embedding(3, 2)(lookup(source)))
    pickle.loads(cluster.packed(model))
    lookup.set_vocabulary(lookup.get_vocabulary(False)[::-1])
    np.testing.assert_allclose(predicted(pickle.loads(cluster.packed(model)), COLOURS), predicted(model, COLOURS))


def test_a_loss_that_is_not_at_hand_stops_nothing(tmp_path):
    def private_loss(y, out):
        return ops.mean(out)

    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4, "tanh"), layers.Dense(3, "softmax")])
    inner.compile("sgd", private_loss)
    outer, expected = keras.Sequential([keras.Input((4,)), inner]), predicted(inner, TABLE)
    np.testing.assert_allclose(predicted(copy_of(outer, TABLE), TABLE), expected, atol=1e-6)
    np.testing.assert_allclose(predicted(loaded(outer, TABLE, tmp_path), TABLE), expected, atol=1e-6)
    kc.serving.guard(inner, TABLE, 0.2).save(tmp_path / "guard.keras")
    reopened = keras.saving.load_model(tmp_path / "guard.keras")
    np.testing.assert_allclose(predicted(reopened, TABLE)["prediction"], expected, atol=1e-6)


def operations():
    source = keras.Input((8, 8, 3))
    caffe, torch = keras.applications.resnet50.preprocess_input, keras.applications.densenet.preprocess_input
    added = layers.Add()([caffe(source) / 99, 1 - torch(source)]) + ops.mean(source / 255, axis=(1, 2), keepdims=True)
    return classifier(source, ops.concatenate([added[:, 0], ops.softmax(added[:, 1])], axis=-1)), IMAGES


def statistics_and_axes():
    source = keras.Input((8, 8, 3))
    inner = keras.Sequential([keras.Input((8, 8, 3)), adapted(layers.Normalization(axis=None), IMAGES)])
    rows = layers.TimeDistributed(keras.Sequential([adapted(layers.Normalization(), IMAGES[:, 0]), layers.Dense(3)]))
    return classifier(source, layers.UnitNormalization(axis=[1, 2])(inner(source) + rows(source))), IMAGES


def partly_frozen():
    source, inner = keras.Input((4,)), keras.Input((4,))
    base = keras.Model(inner, layers.Dense(4)(layers.Dense(4)(inner)))
    base.layers[1].trainable = False
    return classifier(source, base(source)), TABLE


def private_layers():
    from keras.src.applications import convnext, inception_resnet_v2

    source = keras.Input((4,))
    scaled = convnext.StochasticDepth(0.1)(convnext.LayerScale(0.5, 4)(source))
    return classifier(source, inception_resnet_v2.CustomScaleLayer(0.2)([source, scaled])), TABLE


@pytest.mark.numerical
@pytest.mark.parametrize("make", [operations, statistics_and_axes, partly_frozen, private_layers])
def test_h5_files_of_keras_own_parts(make, tmp_path):
    model, x = make()
    model.save(tmp_path / "model.h5")
    again = kc.load_model(tmp_path / "model.h5")
    np.testing.assert_allclose(predicted(again, x), predicted(model, x), atol=1e-5)
    assert len(again.trainable_weights) == len(model.trainable_weights)


@pytest.mark.parametrize("name", ["ConvNeXtTiny", "InceptionResNetV2", "MobileNetV3Small", "EfficientNetV2B0"])
def test_applications_in_h5_files(name, tmp_path):
    model = getattr(keras.applications, name)(weights=None, input_shape=(75, 75, 3), classifier_activation=None)
    x = RNG.uniform(0, 255, (2, 75, 75, 3)).astype("float32")
    model.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(predicted(kc.load_model(tmp_path / "model.h5"), x), predicted(model, x))


def test_advice_for_a_vocabulary_missing_from_an_h5_file_works(tmp_path):
    def build():
        source = keras.Input((1,), dtype="string")
        return classifier(source, adapted(layers.TextVectorization(output_mode="count", name="words"), TEXTS)(source))

    model, rebuilt = build(), build()
    model.save(tmp_path / "model.h5")
    with pytest.raises(kc.InputError, match="vocabulary of layer 'words'.*model.keras.*load_weights"):
        kc.load_model(tmp_path / "model.h5")
    rebuilt.load_weights(tmp_path / "model.h5")
    np.testing.assert_allclose(predicted(rebuilt, TEXTS), predicted(model, TEXTS))


def test_a_token_with_a_line_break_is_refused(tmp_path):
    source = keras.Input((1,), dtype="string")
    ids = adapted(layers.StringLookup(), np.array(["two\nlines", "one"]))(source)
    with pytest.raises(kc.InputError, match="line break"):
        loaded(classifier(source, layers.Embedding(4, 2)(ids)), None, tmp_path)


@pytest.mark.parametrize("trick", ["link", "external"])
def test_weights_outside_the_file_are_refused(trick, tmp_path):
    keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, name="d")]).save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["kernel"] = [[1.0]]
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        group = file["model_weights/d"]
        del group[name := group.attrs["weight_names"][0]]
        if trick == "link":
            group[name] = h5py.ExternalLink(tmp_path / "other.h5", "kernel")
        else:
            group.create_dataset(name, (1, 1), "float32", external=[(str(tmp_path / "other.h5"), 0, 4)])
    with pytest.raises(kc.InputError, match="Keras never"):
        kc.load_model(tmp_path / "model.h5")


def test_a_preset_folder_gives_the_task(tmp_path):
    model, x = hub_images()
    model.save_to_preset(tmp_path)
    np.testing.assert_allclose(predicted(kc.load_model(tmp_path), x), predicted(model, x), atol=1e-5)


@pytest.mark.parametrize(
    ("failure", "advice"),
    [("ModuleNotFoundError(name='keras_hub')", "not installed.*pip install keras-hub"), ("OSError('x')", "nightly")],
)
def test_keras_hub_out_of_reach(failure, advice, tmp_path, monkeypatch):
    (tmp_path / "keras_hub.py").write_text(f"raise {failure}")
    (tmp_path / "metadata.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"module": "keras_hub.src.models", "class_name": "Task", "config": {}}')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "keras_hub", raising=False)
    with pytest.raises(kc.InputError, match=advice):
        kc.load_model(tmp_path)


def test_a_task_loads_in_a_process_that_never_imported_keras_hub(tmp_path):
    model, x = hub_images()
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", first(x))
    code = "import kerascov as kc, numpy as np; np.save('y', kc.load_model('model.keras').predict(np.load('x.npy')))"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), predicted(model, x), atol=1e-5)


class Bare(keras.Model):
    """No config could rebuild it: its arguments are a model and a function, and one setting comes later."""

    def __init__(self, backbone, squash):
        super().__init__()
        self.trunk, self.heat, self.seen = backbone, 1.0, keras.metrics.Mean()
        self.blocks = [{"norm": layers.BatchNormalization(), "drop": layers.Dropout(0.1)}]
        self.gain = self.add_weight((), "ones", regularizer="l2")
        head = self.head = layers.Dense(3)
        self.finish, self.scaled = lambda x: squash(head(x)), self._scaled

    def _scaled(self, x):
        return x * self.gain / self.heat

    def call(self, x):
        return self.finish(self.scaled(self.blocks[0]["drop"](self.blocks[0]["norm"](self.trunk(x)))))


def bare():
    frozen = layers.Dense(4, trainable=False)
    model = Bare(keras.Sequential([keras.Input((4,)), adapted(layers.Normalization(), TABLE), frozen]), ops.softmax)
    model.heat = 3.0
    model(TABLE)
    return model, TABLE


def own_functions():
    words = layers.TextVectorization(standardize=lambda text: text + " a", output_mode="count")
    source = keras.Input((1,), dtype="string")
    return classifier(source, layers.Dense(3, lambda x: x * x)(adapted(words, TEXTS)(source))), TEXTS


@pytest.mark.parametrize("make", [bare, own_functions])
def test_a_model_that_no_config_describes_is_copied_and_trains_apart(make):
    if make is own_functions and keras.backend.backend() != "tensorflow":
        pytest.skip("only TensorFlow passes text between layers")
    model, x = make()
    expected, weights, copy = predicted(model, x), model.get_weights(), copy_of(model, first(x))
    np.testing.assert_allclose(predicted(copy, x), expected, atol=1e-6)
    assert type(copy) is type(model) and len(copy.losses) == len(model.losses)
    copy.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    copy.fit(as_tensors(first(x)), np.arange(8) % 3, verbose=0)
    np.testing.assert_equal(model.get_weights(), weights)
    for old, new in zip(model.trainable_weights, copy.trainable_weights, strict=True):
        assert not np.array_equal(old, new)


def test_a_copy_that_would_run_the_originals_layers_is_refused():
    model, x = bare()
    model.finish = functools.partial(model.head)
    with pytest.raises(kc.InputError, match="still uses the original's.*AdversarialTraining"):
        copy_of(model, first(x))
