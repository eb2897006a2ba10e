"""The command line gives a model the pixels that it was trained on, or says that it cannot tell."""

import json
import warnings

import keras
import numpy as np
import pytest
from keras import applications, layers, ops
from PIL import Image

import kerascov as kc
from kerascov._src.cli import scaling
from kerascov._src.cli.inputs import Preprocessor
from kerascov._src.cli.options import DataOptions
from tests import gallery

pytestmark = pytest.mark.numerical

SHAPE = (8, 8, 3)
RNG = np.random.default_rng(0)
PIXELS = (RNG.integers(200, size=(60, 1, 1, 1)) + RNG.integers(56, size=(60, *SHAPE))).astype("uint8")
BRIGHT = (PIXELS.mean(axis=(1, 2, 3)) > 128).astype(int)
BRIEF = ("--threat=linf", "--time-limit=0", "--plan=attacked=60,curve=0,fuzz=0,effort=0,checks=0", "--json")
RAW, UNIT, UNSURE = (True, True), (False, True), False


class Own(layers.Layer):
    """Scaling and a kernel in one layer."""

    def __init__(self, divisor):
        super().__init__()
        self.divisor = divisor

    def build(self, shape):
        self.table = self.add_weight((shape[-1], 4), "glorot_uniform")

    def call(self, x):
        return ops.relu(ops.matmul(x / self.divisor, self.table))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2)

    def call(self, x):
        return self.dense(ops.mean(x / 255, axis=(1, 2)))


def halved(x):
    return x / 127.5 - 1


def adapted(top):
    layer = layers.Normalization()
    layer.adapt(PIXELS * (top / 255))
    return layer


def behind(front, dtype="float32"):
    keras.utils.set_random_seed(0)
    image = keras.Input(SHAPE, dtype=dtype)
    features = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3, activation="relu")(front(image)))
    return keras.Model(image, layers.Dense(2, "softmax")(features))


def conv(x, channels=3, **options):
    return layers.Conv2D(channels, 1, **options)(x)


FRONTS = {
    "tf": (applications.mobilenet_v2.preprocess_input, RAW),
    "torch": (applications.densenet.preprocess_input, RAW),
    "caffe": (applications.resnet50.preprocess_input, RAW),
    "lambda": (lambda x: layers.Lambda(halved)(x), RAW),
    "adapted": (lambda x: adapted(255)(x), RAW),
    "nested": (lambda x: keras.Sequential([layers.ZeroPadding2D(), layers.Rescaling(1 / 64)])(x), RAW),
    "two steps": (lambda x: layers.Rescaling(1 / 16)(layers.Rescaling(1 / 16)(x)), RAW),
    "gamma": (lambda x: (x / 255) ** 2.2, RAW),
    "half precision": (lambda x: layers.Rescaling(1 / 127.5, -1, dtype="mixed_float16")(x), RAW),
    "plain": (lambda x: x, UNIT),
    "adapted to 0..1": (lambda x: adapted(1)(x), UNIT),
    "up and down": (lambda x: layers.Rescaling(1 / 255)(255 * x), UNIT),
    "caffe from 0..1": (lambda x: applications.resnet50.preprocess_input(255 * x), UNIT),
    "deep": (lambda x: layers.Rescaling(1 / 255)(conv(x, activation="relu")), UNIT),
    "residual": (lambda x: x + conv(x), UNIT),
    "each image by itself": (lambda x: x / (ops.max(x, axis=(1, 2, 3), keepdims=True) + 1e-6), UNIT),
    "own layer": (lambda x: Own(1)(x), UNIT),
    "own layer that scales": (lambda x: Own(255)(x), (True, UNSURE)),
    "in the weights": (lambda x: conv(x, kernel_initializer=keras.initializers.Constant(1 / 765)), (True, UNSURE)),
    "after a change of colours": (lambda x: conv(x[..., :1]) / 255, (True, UNSURE)),
    "two branches": (lambda x: conv(x / 255) + conv(x), (True, UNSURE)),
    "logarithm": (ops.log1p, (False, UNSURE)),
}


@pytest.mark.parametrize("name", FRONTS)
def test_scaling_is_found_by_behaviour(name):
    front, expected = FRONTS[name]
    model = behind(front)
    before = model(PIXELS[:8])
    assert scaling.probed(model, SHAPE)[:2] == expected
    np.testing.assert_array_equal(model(PIXELS[:8]), before)


def test_scaling_is_found_in_other_kinds_of_model():
    subclassed = Subclassed()
    subclassed(PIXELS[:1].astype("float32"))
    for model in (subclassed, behind(lambda x: ops.cast(x, "float32"), "uint8")):
        assert scaling.probed(model, SHAPE)[:2] == RAW


@pytest.mark.slow_on_jax
@pytest.mark.parametrize(
    "name", ["EfficientNetB0", "EfficientNetV2B0", "ConvNeXtTiny", "MobileNetV3Small", "MobileNet"]
)
def test_built_in_preprocessing_is_found(name):
    model = getattr(applications, name)(weights=None, input_shape=(32, 32, 3), classes=2)
    assert scaling.probed(model, (32, 32, 3))[:2] == (UNIT if name == "MobileNet" else RAW)


@pytest.fixture
def read(tmp_path):
    """(the highest value that the model gets, the doubts)."""

    def read(model, x=PIXELS, y=None, **options):
        model.save(tmp_path / "model.keras")
        np.savez(tmp_path / "data.npz", x=x, **({} if y is None else {"y": y}))
        preprocessor = Preprocessor(tmp_path / "model.keras", DataOptions(**options), 0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", kc.KerascovWarning)
            return round(preprocessor.read(tmp_path / "data.npz").x.max() / PIXELS.max() * 255), preprocessor.doubts

    return read


def brightness(middle, *front):
    model = gallery.sequential(SHAPE, *front, layers.Flatten(), layers.Dense(1, "sigmoid"))
    model.layers[-1].set_weights([np.full((192, 1), 0.1), np.array([-19.2 * middle])])
    return model


def test_labels_settle_it(read):
    assert read(brightness(128), y=BRIGHT) == (255, [])
    assert read(brightness(0.5), y=BRIGHT) == read(brightness(0.5)) == (1, [])
    assert read(brightness(0.5 / 255, layers.Rescaling(1 / 255)), y=BRIGHT) == (1, [])  # it was trained scaled twice
    assert read(brightness(100), y=BRIGHT)[1]  # better as 0..255, but not good
    assert read(brightness(32, layers.Rescaling(0.25)), y=BRIGHT) == (255, [])


@pytest.mark.parametrize(("top", "steps"), [(255, 300), (255, 10), (1, 300), (1, 2)])
def test_batch_normalisation_remembers_the_range(top, steps, read):
    model = behind(lambda x: layers.BatchNormalization(name="norm")(conv(x)))
    seen, share = np.asarray(model.layers[1](PIXELS * (top / 255))), 1 - 0.99**steps
    norm = model.get_layer("norm")
    norm.moving_mean.assign(share * seen.mean(axis=(0, 1, 2)))
    norm.moving_variance.assign(1 - share + share * seen.var(axis=(0, 1, 2)))
    assert read(model) == (top, [])


def test_floats_for_a_model_that_scales_are_doubted_and_the_advice_works(read):
    model, floats = brightness(0.5, layers.Rescaling(1 / 255)), PIXELS / 255
    top, (doubt,) = read(model, floats)
    assert top == 255 and "--scale 255 for 0..255, or --scale 1 for 0..1" in doubt
    assert read(model, floats, scale="255") == read(model, floats, BRIGHT) == (255, [])
    assert read(model, floats, scale="1") == read(brightness(0.5), floats) == (1, [])


def test_a_doubt_reaches_the_report_until_the_scale_is_stated(run, tmp_path):
    brightness(-99, layers.Rescaling(0.25)).save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=PIXELS)
    line = ("audit", tmp_path / "model.keras", tmp_path / "data.npz", *BRIEF, "--out", tmp_path / "page.html")
    _, out, err = run(*line)
    assert "read the warnings" in json.loads(out)["verdict"]
    assert all("--scale 1 for 0..255" in text for text in (err, (tmp_path / "page.html").read_text()))
    assert "Cannot tell" not in run(*line, "--scale=1")[1]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_unlabelled_robust_accuracy_is_that_of_raw_pixels(dtype, run, tmp_path):
    image, head = keras.Input(SHAPE, dtype=dtype), brightness(0)
    keras.Model(image, head(halved(ops.cast(image, "float32")))).save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=PIXELS)
    code, out, err = run("audit", tmp_path / "model.keras", tmp_path / "data.npz", *BRIEF, "--out", tmp_path / "a.json")
    assert code == 0, err
    assert json.loads(out)["robust_accuracy"] == np.mean(np.abs(PIXELS.mean(axis=(1, 2, 3)) - 127.5) > 8) < 1


def test_sixteen_bit_pixels_get_their_own_bounds(tmp_path):
    image = keras.Input(SHAPE, dtype="uint16")
    keras.Model(image, brightness(0)(ops.cast(image, "float32") / 65535 - 0.5)).save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=PIXELS.astype("uint16") * 257)
    preprocessor = Preprocessor(tmp_path / "model.keras", DataOptions(), 0)
    x = preprocessor.read(tmp_path / "data.npz").x
    assert x.max() == 257 * int(PIXELS.max()) and preprocessor.threat(None, "linf").bounds == (0, 65535)


def hub_task():
    hub = pytest.importorskip("keras_hub")
    stack = {"stackwise_num_filters": [64], "stackwise_num_blocks": [1], "stackwise_num_strides": [1]}
    backbone = hub.models.ResNetBackbone([64], [3], **stack, block_type="basic_block")
    converter = hub.layers.ResNetImageConverter((16, 16), 1 / 58, -2, interpolation="bicubic", antialias=True)
    return hub.models.ResNetImageClassifier(backbone, 3, hub.models.ResNetImageClassifierPreprocessor(converter))


def with_resizing():
    front = layers.Rescaling(1 / 255), layers.Resizing(16, 16, crop_to_aspect_ratio=True)
    return gallery.sequential((None, None, 3), *front, layers.Flatten(), layers.Dense(3))


@pytest.mark.parametrize("build", [hub_task, with_resizing])
def test_a_model_that_resizes_sees_each_file_as_predict_would(build, tmp_path):
    model, photos = build(), [RNG.integers(80, 180, (*size, 3), "uint8") for size in ((40, 40), (30, 57))]
    model.save(tmp_path / "model.keras")
    (tmp_path / "photos").mkdir()
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(tmp_path / f"photos/{number}.png")
    preprocessor = Preprocessor(tmp_path / "model.keras", DataOptions(), 0)
    x = preprocessor.read(tmp_path / "photos").x
    assert (x.shape, preprocessor.threat(None, "linf").eps, preprocessor.doubts) == ((2, 16, 16, 3), 8, [])
    model.run_eagerly = True
    expected = np.concatenate([model.predict(photo[None], verbose=0) for photo in photos])
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-4)
    x = Preprocessor(tmp_path / "model.keras", DataOptions(resize="nearest"), 0).read(tmp_path / "photos").x
    np.testing.assert_array_equal(x[1], Image.fromarray(photos[1]).resize((16, 16), Image.Resampling.NEAREST))


def test_resized_images_are_rounded_only_for_png_findings(run, tmp_path):
    brightness(0.5).save(tmp_path / "model.keras")
    (tmp_path / "photos").mkdir()
    Image.fromarray(RNG.integers(120, 140, (19, 21, 3), "uint8")).save(tmp_path / "photos/a.png")
    x = 255 * Preprocessor(tmp_path / "model.keras", DataOptions(), 0).read(tmp_path / "photos").x
    assert np.abs(x - np.rint(x)).max() > 0.3
    line = ("fuzz", tmp_path / "model.keras", tmp_path / "photos", "--method=noise", "--budget=8")
    assert run(*line, "--out", tmp_path / "found")[0] == 0
