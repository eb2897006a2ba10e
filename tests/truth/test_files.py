"""How the commands read files.

A command must give the figure of `predict` on the data as its owner reads it, or stop and ask.
"""

import json
import os

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

import kerascov as kc
from tests.truth.examples import any_seed
from tests.truth.properties import or_refuses

pytestmark = pytest.mark.long

QUICK = ["--time-limit", 0, "--plan", "effort=0,checks=0,curve=0,fuzz=0,certified=0"]


@pytest.fixture
def asked(run, tmp_path_factory):
    """Runs a command on a model and on the data that `write` makes. Gives its figures, or None if it asks."""

    def asked(command, model, write, *flags):
        folder = tmp_path_factory.mktemp("files")
        model.save(folder / "model.keras")
        both = [folder / "model.keras"] * (2 if command == "compare" else 1)
        code, out, err = run(command, *both, write(folder / "data"), *flags, "--json")
        if code not in (None, 0, 2):
            raise RuntimeError(err)
        return None if code == 2 else json.loads(out)

    return asked


def above(limit, *stem, gain=50):
    """Class 1 is a mean over `limit` of what the stem gives."""
    head = layers.Dense(1, "sigmoid")
    model = keras.Sequential([*stem, head])
    head.set_weights([np.full(head.kernel.shape, gain / head.kernel.shape[0]), np.array([-gain * limit])])
    return model


def brighter_than(limit, *stem, size=8, gain=50):
    return above(limit, keras.Input((size, size, 1)), *stem, layers.GlobalAveragePooling2D(), gain=gain)


def photos(seed, dark, bright, count=40):
    y = np.arange(count) % 2
    noise = np.random.default_rng(seed).integers(0, 6, (count, 8, 8))
    return (np.where(y, bright, dark)[:, None, None] + noise).astype("uint8"), y


def in_folders(images, folders):
    def write(root):
        for number, (image, folder) in enumerate(zip(images, folders, strict=True)):
            (root / str(folder)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / str(folder) / f"{number:03}.png")
        return root

    return write


def as_text(lines, suffix=".csv", encoding="utf-8"):
    def write(path):
        path.with_suffix(suffix).write_text("\n".join(lines) + "\n", encoding)
        return path.with_suffix(suffix)

    return write


def spotting(word):
    words = layers.TextVectorization(output_mode="multi_hot", vocabulary=[word])
    model = keras.Sequential([keras.Input((), dtype="string"), words, layers.Dense(1, "sigmoid")])
    model.layers[-1].set_weights([np.array([[0], [6]]), np.array([-3])])
    return model


def all_right(figures, count):
    """By the figures of a comparison. A command that asks has given no wrong figure."""
    return figures is None or (figures["changes"][0]["inputs"], figures["changes"][0]["old"]) == (count, 1)


@any_seed
def test_photos_are_cropped_as_in_training(asked, seed):
    images, y = photos(seed, 40, 200)
    wide = np.pad(images, ((0, 0), (0, 0), (8, 8)))
    assert all_right(asked("compare", brighter_than(0.5), in_folders(wide, y), "--scale", "1/255"), len(y))


@any_seed
def test_a_model_of_signed_pixels_gets_them(asked, seed):
    images, y = photos(seed, 0, 250)
    signed = images / 127.5 - 1
    first, norm = layers.Conv2D(1, 1, use_bias=False), layers.BatchNormalization()
    model = brighter_than(0.1, first, norm)
    first.set_weights([np.ones((1, 1, 1, 1))])
    norm.set_weights([np.ones(1), np.zeros(1), signed.mean()[None], signed.var()[None]])
    figures = asked("sweep", model, in_folders(images, y), "--corruptions", "darkness", "--severities", 5)
    darkened = model.predict(0.2 * images[..., None] / 127.5 - 1, verbose=0)[:, 0]
    assert figures is None or figures["mean_accuracy"] == np.mean((darkened > 0.5) == y)


@any_seed
def test_unlabelled_photos_are_not_robust_at_a_wrong_scale(asked, seed):
    images, y = photos(seed, 95, 100)
    model = brighter_than(100, layers.Conv2D(1, 1, kernel_initializer="ones"), gain=1)
    figures = asked("audit", model, in_folders(images, [""] * len(y)), "--threat", "linf", "--eps", "8/255", *QUICK)
    assert figures is None or figures["robust_accuracy"] == 0


@any_seed
def test_the_parts_of_a_data_set_are_not_its_classes(asked, seed):
    images, y = photos(seed, 40, 200)
    folders = [
        f"{'testing_data' if at < 20 else 'training_data'}/{'day' if bright else 'cave'}" for at, bright in enumerate(y)
    ]
    figures = asked("compare", brighter_than(0.5), in_folders(images, folders), "--scale", "1/255")
    assert figures is None or figures["changes"][0]["old"] == 1


def test_a_comparison_reads_every_file(asked):
    def write(root):
        in_folders(*photos(0, 40, 200, count=2))(root)
        for number in range(10_000):
            os.link(root / "0/000.png", root / f"0/copy {number}.png")
        return root

    assert all_right(asked("compare", brighter_than(0.5), write, "--scale", "1/255"), 10_002)


def test_a_csv_file_is_read_in_its_own_code_page(asked):
    lines = ["text,label", *["посылка пришла вовремя,0", "прошу оформить возврат,1"] * 20]
    assert all_right(asked("compare", spotting("возврат"), as_text(lines, encoding="cp1251")), 40)


@any_seed
def test_points_between_thousands_are_not_decimal_points(asked, seed):
    amounts = np.random.default_rng(seed).integers(100, 900, 30) + 2000 * (np.arange(30) % 2)
    lines = ["Miete;Kaution;label", *(f"{amount:,};{amount:,};{int(amount > 1500)}" for amount in amounts)]
    model = above(1500, keras.Input((2,)), gain=0.1)
    assert all_right(asked("compare", model, as_text([line.replace(",", ".") for line in lines])), 30)


def test_a_stray_quote_costs_no_row(asked):
    lines = ["text\tlabel", '"late again\t0', "refund please\t1", 'the 5" nails\t0', *["thanks\t0", "a refund\t1"] * 10]
    assert all_right(asked("compare", spotting("refund"), as_text(lines, ".tsv")), 23)


def test_a_quantised_file_gets_no_warning_about_a_scale_that_it_never_got(run, tmp_path):
    import tensorflow as tf

    images, y = photos(0, 0, 250)
    brighter_than(0.5, gain=4).export(tmp_path / "float", verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "float"))
    converter.optimizations, converter.inference_input_type = [tf.lite.Optimize.DEFAULT], tf.int8
    converter.representative_dataset = lambda: [[np.float32(images[..., None] / 255)]]
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    code, _, err = run("sweep", tmp_path / "model.tflite", in_folders(images, y)(tmp_path / "data"), "--occlusion", 0.5)
    assert not code
    assert "clips" not in err


@any_seed
def test_a_choice_from_a_folder_names_its_files(tmp_path_factory, seed):
    images, y = photos(seed, 100, 150)
    folder = in_folders(images, [""] * len(y))(tmp_path_factory.mktemp("pool"))
    pool = keras.utils.image_dataset_from_directory(folder, None, color_mode="grayscale", image_size=(8, 8), seed=seed)
    with or_refuses():
        chosen = kc.selection.select(brighter_than(128, gain=0.1), pool, 10)
        named = ".png" in chosen.to_frame().to_csv()
        assert named or np.array_equal(chosen.x[..., 0], images[chosen.indices])


def test_an_export_reads_photos_as_the_model_does(run, tmp_path):
    import tensorflow as tf

    images, y = photos(0, 40, 200, count=200)
    folder = in_folders(np.pad(images, ((0, 0), (0, 0), (8, 8))), [""] * len(y))(tmp_path / "data")
    stem = layers.Resizing(8, 8, crop_to_aspect_ratio=True), layers.Rescaling(1 / 255)
    brighter_than(0.5, *stem, size=None).save(tmp_path / "model.keras")
    run("export", tmp_path / "model.keras", tmp_path / "served", "--guard", folder)
    signatures = tf.saved_model.load(tmp_path / "served/1").signatures if (tmp_path / "served/1").exists() else {}
    if "bytes" in signatures:
        (answers,) = signatures["bytes"](tf.constant([file.read_bytes() for file in sorted(folder.iterdir())])).values()
        assert (answers.numpy()[:, 0] > 0.5).tolist() == (y == 1).tolist()
