"""A command gives a model the images that it was trained on, or asks. The truth is `predict`."""

import json
import re
import shlex

import keras
import numpy as np
import pytest
from keras import applications, layers, ops
from PIL import Image

import kerascov as kc
from kerascov._src.cli import evidence, sources
from kerascov._src.cli.evidence import RAW, UNIT, Question
from kerascov._src.cli.threats import within_norm
from kerascov._src.problem.recipe import stored_in
from tests import gallery
from tests.cli.opening import opened

pytestmark = [pytest.mark.long, pytest.mark.numerical]

SHAPE = (8, 8, 3)
RNG = np.random.default_rng(0)
PIXELS = (RNG.integers(200, size=(60, 1, 1, 1)) + RNG.integers(56, size=(60, *SHAPE))).astype("uint8")
BRIGHT = (PIXELS.mean(axis=(1, 2, 3)) > 128).astype(int)
BRIEF = ("--threat=linf", "--time-limit=0", "--plan=attacked=60,curve=0,fuzz=0,effort=0,checks=0", "--json")
SCALINGS = {
    "0..255": lambda x: x,
    "0..1": lambda x: x / 255,
    "tf": applications.mobilenet_v2.preprocess_input,
    "torch": applications.densenet.preprocess_input,
    "caffe": applications.resnet50.preprocess_input,
}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
    "nested": (lambda x: keras.Sequential([layers.ZeroPadding2D(), layers.Rescaling(1 / 255, -0.5)])(x), RAW),
    "two steps": (lambda x: layers.Rescaling(1 / 16)(layers.Rescaling(1 / 16)(x)), RAW),
    "gamma": (lambda x: (x / 255) ** 2.2, RAW),
    "half precision": (lambda x: layers.Rescaling(1 / 127.5, -1, dtype="mixed_float16")(x), RAW),
    "up and down": (lambda x: layers.Rescaling(1 / 255)(255 * x), UNIT),
    "caffe from 0..1": (lambda x: applications.resnet50.preprocess_input(255 * x), UNIT),
    "plain": (lambda x: x, None),
    "an unusual gain": (lambda x: layers.Rescaling(1 / 16)(x), None),
    "behind weights": (lambda x: layers.Rescaling(1 / 255)(conv(x, activation="relu")), None),
    "in the weights": (lambda x: conv(x, kernel_initializer=keras.initializers.Constant(1 / 765)), None),
    "logarithm": (ops.log1p, None),
}


@pytest.mark.parametrize("name", FRONTS)
def test_the_graph_shows_a_scaling_however_it_is_written(name):
    front, expected = FRONTS[name]
    model = behind(front)
    before = model(PIXELS[:8])
    assert evidence.shown_by_graph(model, SHAPE) == expected
    np.testing.assert_array_equal(model(PIXELS[:8]), before)


def test_other_kinds_of_model_show_theirs():
    subclassed = Subclassed()
    subclassed(PIXELS[:1].astype("float32"))
    for model in (subclassed, behind(lambda x: ops.cast(x, "float32"), "uint8")):
        assert evidence.shown_by_graph(model, SHAPE) == RAW


@pytest.mark.slow_on_jax
@pytest.mark.parametrize(
    "name", ["EfficientNetB0", "EfficientNetV2B0", "ConvNeXtTiny", "MobileNetV3Small", "MobileNet"]
)
def test_built_in_preprocessing_is_found(name):
    model = getattr(applications, name)(weights=None, input_shape=(32, 32, 3), classes=2)
    assert evidence.shown_by_graph(model, (32, 32, 3)) == (None if name == "MobileNet" else RAW)


def read(model, x=PIXELS, y=None, **flags):
    model.save("model.keras")
    np.savez("data.npz", x=x, **({} if y is None else {"y": y}))
    return opened("model.keras", "data.npz", **flags).data.x


def offered(said):
    """The flags of each way that a question lists."""
    return [shlex.split(line, comments=True) for line in re.findall(r"^  (--.*)", said, re.MULTILINE)]


def brightness(middle, *front):
    model = gallery.sequential(SHAPE, *front, layers.Flatten(), layers.Dense(1, "sigmoid"))
    model.layers[-1].set_weights([np.full((192, 1), 0.1), np.array([-19.2 * middle])])
    return model


def test_labels_settle_it_or_it_asks():
    np.testing.assert_array_equal(read(brightness(128), y=BRIGHT), PIXELS)
    with pytest.raises(Question, match="no labels"):
        read(brightness(128))
    with pytest.raises(Question, match="several directions"):  # it was trained on pixels that were scaled twice
        read(brightness(0.5 / 255, layers.Rescaling(1 / 255)), y=BRIGHT)


def remembering(x, steps=1000):
    """A model whose batch normalisation has seen x."""
    model = behind(lambda x: layers.BatchNormalization(name="norm")(conv(x, 8)))
    seen, share = np.asarray(model.layers[1](x)), 1 - 0.99**steps
    norm = model.get_layer("norm")
    norm.moving_mean.assign(share * seen.mean(axis=(0, 1, 2)))
    norm.moving_variance.assign(1 - share + share * seen.var(axis=(0, 1, 2)))
    return model


@pytest.mark.parametrize("steps", [1000, 100])
@pytest.mark.parametrize("name", SCALINGS)
def test_batch_normalisation_remembers_the_scaling(name, steps):
    x = SCALINGS[name](PIXELS.astype("float32"))
    np.testing.assert_allclose(read(remembering(x, steps)), x, atol=1e-4)


def test_statistics_that_fit_no_usual_scaling_or_say_nothing_yet_are_a_question():
    for model in (remembering(PIXELS / 25), remembering(PIXELS / 255, steps=1)):
        with pytest.raises(Question):
            read(model)


@pytest.mark.parametrize("top", [1, 255])
def test_an_adapted_normalisation_remembers_it_too(top):
    np.testing.assert_allclose(read(behind(adapted(top))), PIXELS * (top / 255), atol=1e-4)


def test_floats_are_taken_as_they_are_unless_the_evidence_is_against_it():
    floats = PIXELS / np.float32(255)
    np.testing.assert_array_equal(read(brightness(0.5), floats), floats)
    np.testing.assert_allclose(read(brightness(0.5, layers.Rescaling(1 / 255)), floats), PIXELS, atol=1e-4)
    for model, y in ((brightness(0), BRIGHT), (remembering(2 * floats - 1), None)):
        with pytest.raises(Question, match="--scale=1 --mean=0.5 --std=0.5"):
            read(model, floats, y)


def test_zeros_and_ones_are_not_taken_for_grey_levels():
    flags = (PIXELS > 128).astype("float32")
    np.testing.assert_array_equal(read(behind(lambda x: ops.cast(x, "float32"), "int32"), flags), flags)


def test_the_suggested_repair_has_the_recipe_that_was_found(run):
    brightness(128).save("model.keras")
    np.savez("data.npz", x=PIXELS, y=BRIGHT)
    commands = json.loads(run("audit", "model.keras", "data.npz", *BRIEF)[1])["settings"]["commands"]
    assert commands["harden"] == "kerascov harden model.keras TRAINING_DATA --scale=1"


def test_a_model_that_is_absurdly_sure_of_0_to_255_does_not_take_that(trained, fashion):
    x, y = (part[:300] for part in fashion[1])
    np.testing.assert_allclose(read(trained, np.uint8(np.rint(255 * x)), y), x, atol=1e-6)


def test_each_way_that_a_question_offers_gives_its_inputs(run):
    brightness(128).save("model.keras")
    np.savez("data.npz", x=PIXELS)
    code, out, err = run("select", "model.keras", "data.npz")
    assert (code, out, len(offered(err))) == (2, "", len(SCALINGS))
    for flags, name in zip(offered(err), ("0..1", "0..255", "tf", "torch", "caffe"), strict=True):
        assert run("select", "model.keras", "data.npz", "-n60", "--out=all.npz", *flags)[0] == 0
        with np.load("all.npz") as chosen:
            expected = SCALINGS[name](PIXELS.astype("float32"))[chosen["indices"]]
            np.testing.assert_allclose(chosen["x"], expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_unlabelled_robust_accuracy_is_that_of_raw_pixels(dtype, run, tmp_path):
    image, head = keras.Input(SHAPE, dtype=dtype), brightness(0)
    keras.Model(image, head(halved(ops.cast(image, "float32")))).save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=PIXELS)
    code, out, err = run("audit", tmp_path / "model.keras", tmp_path / "data.npz", *BRIEF, "--out", tmp_path / "a.json")
    assert code == 0, err
    assert json.loads(out)["robust_accuracy"] == np.mean(np.abs(PIXELS.mean(axis=(1, 2, 3)) - 127.5) > 8) < 1


def test_sixteen_bit_pixels_get_their_own_bounds():
    image = keras.Input(SHAPE, dtype="uint16")
    model = keras.Model(image, brightness(0)(ops.cast(image, "float32") / 65535 - 0.5))
    assert read(model, PIXELS.astype("uint16") * 257).max() == 257 * int(PIXELS.max())
    assert within_norm(opened("model.keras", "data.npz"), None, "linf").bounds == (0, 65535)


def write(folder, images, labels=None, **options):
    for number, image in enumerate(images):
        (where := folder / ("" if labels is None else str(labels[number]))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(where / f"{number:03}.png", **options)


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
    model.save("model.keras")
    write(tmp_path / "photos", photos)
    found = opened("model.keras", "photos")
    assert (found.data.x.shape, within_norm(found, None, "linf").eps) == ((2, 16, 16, 3), 8)
    model.run_eagerly = True
    expected = np.concatenate([model.predict(photo[None], verbose=0) for photo in photos])
    np.testing.assert_allclose(model.predict(found.data.x, verbose=0), expected, atol=1e-4)
    x = opened("model.keras", "photos", resize="nearest", fit="stretch").data.x
    np.testing.assert_array_equal(x[1], Image.fromarray(photos[1]).resize((16, 16), Image.Resampling.NEAREST))


def test_resized_images_are_rounded_only_for_png_findings(run, tmp_path):
    brightness(0.5).save("model.keras")
    write(tmp_path / "photos", RNG.integers(120, 140, (1, 19, 19, 3), "uint8"))
    x = 255 * opened("model.keras", "photos", scale="1/255").data.x
    assert np.abs(x - np.rint(x)).max() > 0.3
    assert run("fuzz", "model.keras", "photos", "--scale=1/255", "--method=noise", "--budget=8", "--out=found")[0] == 0


def wide(sides=0):
    return np.pad(PIXELS, ((0, 0), (0, 0), (8, 8), (0, 0)), constant_values=sides)


@pytest.mark.parametrize(("fit", "middle"), [("crop", 0.5), ("stretch", 0.5 / 3 + 0.55), ("pad", 0.2)])
def test_the_labels_show_the_fit(fit, middle, tmp_path):
    write(tmp_path / "photos", wide(210), np.zeros(60, int))
    options = {} if fit == "stretch" else {f"{fit}_to_aspect_ratio": True}
    loader = keras.utils.image_dataset_from_directory
    (x,) = loader("photos", None, image_size=(8, 8), batch_size=60, shuffle=False, verbose=False, **options)
    (model := brightness(middle)).save("model.keras")
    write(tmp_path / "labelled", wide(210), y := (model.predict(x / 255, verbose=0)[:, 0] > 0.5).astype(int))
    found = opened("model.keras", "labelled", scale="1/255")
    assert found.recipe.fit == fit and 0 < y.mean() < 1
    np.testing.assert_allclose(found.data.x, np.asarray(x)[np.argsort(y, kind="stable")] / 255, atol=1e-5)


def test_a_fit_or_a_turn_that_nothing_shows_is_a_question(tmp_path):
    brightness(0.5, layers.Rescaling(1 / 255)).save("model.keras")
    exif = Image.Exif()
    exif[274] = 3
    write(tmp_path / "wide", wide())
    write(tmp_path / "turned", PIXELS, BRIGHT, exif=exif)
    for folder, flags in (("wide", "--fit=stretch --fit=crop --fit=pad"), ("turned", "--upright --no-upright")):
        with pytest.raises(Question) as asked:
            opened("model.keras", folder)
        assert [way[-1] for way in offered(str(asked.value))] == flags.split()


def test_a_centre_crop_that_the_labels_favour_is_a_question(tmp_path):
    brightness(0.5, layers.Rescaling(1 / 255)).save("model.keras")
    large = np.kron(PIXELS, np.ones((1, 7, 7, 1), "uint8"))
    write(tmp_path / "framed", np.pad(large, ((0, 0), (8, 8), (8, 8), (0, 0))), BRIGHT)
    with pytest.raises(Question, match="--fit=center"):
        opened("model.keras", "framed")


def test_classes_in_another_order_are_a_question_and_teachable_machines_file_answers_it(run, tmp_path):
    brightness(0.5, layers.Rescaling(1 / 255)).save("model.keras")
    write(tmp_path / "photos", PIXELS, np.array(["night", "day"])[BRIGHT])
    code, _, err = run("audit", "model.keras", "photos", *BRIEF)
    assert (code, offered(err)) == (2, [["--classes=night,day"], ["--classes=day,night"]])
    right = np.mean((kc.load_model("model.keras").predict(PIXELS, verbose=0)[:, 0] > 0.5) == BRIGHT)
    (tmp_path / "labels.txt").write_text("0 night\n1 day\n")
    assert (
        json.loads(run("audit", "model.keras", "photos", *BRIEF, "--classes=labels.txt")[1])["clean_accuracy"] == right
    )


COLOURS = (RNG.integers((200, 200, 150), size=(120, 1, 1, 3)) + RNG.integers(56, size=(120, *SHAPE))).astype("uint8")


def redness(*front):
    """Its first class is for images whose last channel outweighs the first."""
    model = gallery.sequential(SHAPE, *front, layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax"))
    model.layers[-1].set_weights([np.array([[-9.0, 9, 0], [0, 0, 9], [9, -9, 0]]), np.array([0, 0, -3.0])])
    return model


@pytest.mark.parametrize("order", [1, -1], ids=["rgb", "bgr"])
@pytest.mark.parametrize(
    ("front", "top", "flags"),
    [([layers.Rescaling(1 / 255)], 255, []), ([], 1, []), ([], 1, ["--scale=1/255"])],
    ids=["graph", "labels", "flags"],
)
def test_the_labels_show_the_order_of_the_channels_under_any_scaling(front, top, flags, order, run):
    (model := redness(*front)).save("model.keras")
    answers = model.predict(COLOURS[..., ::order] * (top / 255), verbose=0).argmax(axis=1)
    y = np.where(np.arange(120) % 20, answers, (answers + 1) % 3)
    np.savez("data.npz", x=COLOURS, y=y)
    for more in (["--out=before.json"], ["--compare=before.json"]):
        code, out, err = run("audit", "model.keras", "data.npz", *BRIEF, *flags, *more)
        assert code == 0, err
        assert json.loads(out)["clean_accuracy"] == np.mean(answers == y)
    x = opened("model.keras", "data.npz", scale=f"{top}/255", bgr=False).data.x
    np.testing.assert_allclose(x, COLOURS * (top / 255), atol=1e-4)


def test_statistics_that_fit_the_other_order_of_channels_are_a_question():
    for order in (1, -1):
        (norm := layers.Normalization()).adapt(x := COLOURS[..., ::order] / 255)
        if order == -1:
            with pytest.raises(Question, match=r"--no-bgr.*\n.*--bgr"):
                read(behind(norm), COLOURS, scale="1/255")
        stated = {"bgr": True} if order == -1 else {}
        np.testing.assert_allclose(read(behind(norm), COLOURS, scale="1/255", **stated), x, atol=1e-6)
    np.testing.assert_allclose(read(behind(norm), COLOURS, scale="1/255", bgr=False), COLOURS / 255, atol=1e-6)


def test_a_rare_class_has_a_say_in_the_recipe():
    """Only the 20 red images among 6,000 tell the two orders apart."""
    x = np.full((6000, *SHAPE), 40, "uint8")
    x[:20, ..., 0] = 250
    x[20:, ..., 1] = 250
    y = (model := redness(layers.Rescaling(1 / 255))).predict(x[..., ::-1], 1000, verbose=0).argmax(axis=1)
    np.testing.assert_array_equal(model.predict(read(model, x, y), 1000, verbose=0).argmax(axis=1), y)


STATED = "--mean=0.5", "--std=0.5", "--fit=crop", "--threshold=0.9", "--classes=night,day"


@pytest.fixture
def accuracy(tmp_path):
    """Writes a model that needs the STATED flags, and its photos. Gives the accuracy of a model file on those."""
    brightness(0).save("model.keras")
    write(tmp_path / "photos", wide(), np.array(["night", "day"])[BRIGHT])
    return lambda file: np.mean((kc.load_model(file).predict(halved(PIXELS), verbose=0)[:, 0] > 0.9) == BRIGHT)


def test_a_saved_audit_gives_its_recipe_to_the_next_unless_the_model_contradicts_it(accuracy, run):
    assert run("audit", "model.keras", "photos", *BRIEF, *STATED, "--out=before.json")[0] == 0
    gate = "photos", *BRIEF, "--compare=before.json", "--fail-if-worse"
    code, out, _ = run("audit", "model.keras", *gate)
    assert (code, json.loads(out)["clean_accuracy"]) == (0, accuracy("model.keras"))
    code, _, err = run("audit", "model.keras", *gate, "--mean=0.45", "--std=0.5")
    assert code == 2 and "differ in their scaling" in err
    brightness(0, layers.Rescaling(1 / 127.5, -1)).save("raw.keras")
    code, _, err = run("audit", "raw.keras", *gate)
    assert code == 2 and "several directions" in err


def test_a_hardened_file_and_its_export_carry_the_recipe(accuracy, run, tmp_path):
    import tensorflow as tf

    assert run("harden", "model.keras", "photos", *STATED, "--rounds=1", "--updates=1")[0] == 0
    assert json.loads(run("audit", "hardened.keras", "photos", *BRIEF)[1])["clean_accuracy"] == accuracy(
        "hardened.keras"
    )
    code, _, err = run("compare", "model.keras", "hardened.keras", "photos", *STATED[:3], STATED[4])
    assert code == 2 and "--threshold" in err
    write(tmp_path / "many", np.concatenate([wide()] * 2))
    assert run("export", "hardened.keras", "served", "--guard=many", "--false-alarm-rate=0.1")[0] == 0
    assert stored_in(tmp_path / "served/1") == stored_in(tmp_path / "hardened.keras")
    files = tf.constant([file.read_bytes() for file in sorted((tmp_path / "many").iterdir())[:60]])
    loaded = tf.saved_model.load("served/1")
    (answers,) = loaded.signatures["bytes"](files).values()
    np.testing.assert_allclose(answers, kc.load_model("hardened.keras").predict(halved(PIXELS), verbose=0), atol=1e-4)


def test_flags_that_fit_one_of_two_compared_models_leave_the_other_its_own_scaling(run):
    brightness(0).save("plain.keras")
    brightness(0, layers.Rescaling(1 / 127.5, -1)).save("raw.keras")
    np.savez("data.npz", x=PIXELS, y=BRIGHT)
    change = json.loads(run("compare", "raw.keras", "plain.keras", "data.npz", *STATED[:2], "--json")[1])["changes"][0]
    assert change["old"] == change["new"] > 0.95


@pytest.mark.parametrize(
    "line",
    [
        "compare model.keras model.keras photos --eps=8/255",
        f"audit model.keras photos --reference=photos {' '.join(BRIEF)}",
        "sweep model.keras photos --occlusion=0.5",
        "certify model.keras photos",
        "select model.keras photos -n5",
    ],
)
def test_a_folder_that_is_streamed_gives_the_same_figures(line, accuracy, run, monkeypatch):
    def figures():
        code, out, err = run(*line.split(), *STATED, "--json")
        assert code == 0, err
        found = json.loads(out)
        return [
            found.get(name) for name in ("changes", "clean_accuracy", "robust_accuracy", "inputs", "input", "unknown")
        ]

    whole = figures()
    monkeypatch.setattr(sources, "_HELD_VALUES", 0)
    monkeypatch.setattr(sources, "_BLOCK_VALUES", 7 * 192)
    monkeypatch.setattr("kerascov._src.cli.audit._COMPARED_VALUES", 7 * 192)
    assert figures() == whole


def test_a_streamed_folder_is_hardened_on_and_guarded(accuracy, run, monkeypatch):
    monkeypatch.setattr(sources, "_HELD_VALUES", 0)
    code, out, err = run(
        "harden", "model.keras", "photos", *STATED, "--validation=photos", "--rounds=1", "--updates=1", "--json"
    )
    assert code == 0, err
    assert json.loads(out)["history"][0]["clean_accuracy"] == accuracy("model.keras")
    assert run("export", "model.keras", "served", "--guard=photos", *STATED, "--false-alarm-rate=0.2")[0] == 0
