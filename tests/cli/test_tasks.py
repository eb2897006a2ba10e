"""Regression, multi-label models, segmenters and LiteRT files on the command line."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from kerascov._src.cli.options import ImageOptions, TaskOptions
from kerascov._src.cli.threats import suiting, threat_named
from tests.cli.opening import opened

pytestmark = pytest.mark.long

BRIEF = "--plan=attacked=40,curve=0,fuzz=0,effort=0,checks=0", "--time-limit=0", "--json"
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.normal(size=(40, 2)).round(3), columns=["a", "b"])
ERRORS = RNG.uniform(-0.4, 0.4, 40).round(3)
PIXELS = RNG.integers(256, size=(6, 8, 8), dtype="uint8")


def save(path, shape, layer, *weights):
    model = keras.Sequential([keras.Input(shape), layer])
    model.set_weights([np.array(one, float) for one in weights])
    model.save(path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    save(folder / "price.keras", (2,), keras.layers.Dense(1), [[2], [1]], [0])
    ROWS.assign(target=2 * ROWS.a + ROWS.b + ERRORS).to_csv(folder / "prices.csv", index=False)
    save(folder / "signs.keras", (2,), keras.layers.Dense(2, "sigmoid"), np.eye(2), [0, 0])
    ROWS.assign(q=1 * (ROWS.b > 0), p=1 * (ROWS.a > 0)).to_csv(folder / "signs.csv", index=False)
    save(folder / "bright.keras", (8, 8, 1), keras.layers.Conv2D(1, 1, activation="sigmoid"), [[[[10]]]], [-5])
    np.savez(folder / "scans.npz", x=PIXELS, y=PIXELS > 127)
    for name, arrays in (
        ("images", PIXELS),
        ("masks", np.uint8(PIXELS > 127)),
        ("white", 255 * np.uint8(PIXELS > 127)),
    ):
        (folder / "scans" / name).mkdir(parents=True)
        for row, array in enumerate(arrays):
            Image.fromarray(array).save(folder / f"scans/{name}/{row}.png")
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)


def test_a_regression_gives_its_closed_form(run):
    code, out, err = run("audit", "price.keras", "prices.csv", "--tolerance=0.5", "--eps=0.1", *BRIEF)
    assert code == 0, err
    assert json.loads(out)["robust_accuracy"] == pytest.approx(np.mean(np.abs(ERRORS) + 0.3 <= 0.5))


def test_a_multi_label_model_gives_its_closed_form_with_labels_in_the_order_named(run):
    flags = "--task=multi-label", "--label-column=p,q", "--threshold=0.5,0.5", "--eps=0.2"
    code, out, err = run("audit", "signs.keras", "signs.csv", *flags, *BRIEF)
    assert code == 0, err
    assert json.loads(out)["robust_accuracy"] == pytest.approx((ROWS.abs() > 0.2).all(axis=1).mean())


def test_a_matrix_is_fuzzed_by_column_name(run):
    flags = "--tolerance=0.5", "--eps=a=0.2", "--budget=200", "--out=found.csv"
    assert run("fuzz", "price.keras", "prices.csv", *flags)[0] == 0
    found = pd.read_csv("found.csv")
    seeds = ROWS.iloc[found.seed.str[1:].astype(int)].reset_index()
    assert len(found) and (found.b == seeds.b).all() and (found.a - seeds.a).abs().max() <= 0.2001
    assert ((2 * found.a + found.b - found.target).abs() > 0.5).all()


@pytest.mark.parametrize(
    ("data", "labels"),
    [("scans.npz", None), ("scans", None), ("scans/images", "scans/masks"), ("scans/images", "scans/white")],
)
def test_a_segmenter_gets_its_masks_and_no_threat_that_moves_pixels(data, labels, files):
    inputs = opened("bright.keras", data, TaskOptions(min_iou=0.9), labels=labels and files / labels, scale="1/255")
    np.testing.assert_array_equal(inputs.data.y, PIXELS > 127)
    assert suiting(inputs, ImageOptions()) == ["corruptions", "occlusion"]
    kinds = threat_named("corruptions", inputs, ImageOptions())
    assert set(kinds.NAMES) - set(kinds.names) == {"elastic", "zoom_blur", "saturate"}


def test_a_mask_is_cropped_as_its_image_is(tmp_path):
    for name, arrays in (("images", PIXELS), ("masks", np.uint8(PIXELS > 127))):
        (tmp_path / name).mkdir()
        Image.fromarray(np.pad(arrays[0], ((0, 0), (6, 6)))).save(tmp_path / name / "0.png")
    found = opened("bright.keras", tmp_path, TaskOptions(min_iou=0.9), scale="1/255", fit="crop").data
    np.testing.assert_array_equal(found.y, PIXELS[:1] > 127)
    np.testing.assert_allclose(found.x[..., 0], PIXELS[:1] / 255, atol=1e-6)


def test_a_sweep_gives_the_segmenters_metrics(run):
    flags = "--task=segmentation", "--corruptions=darkness", "--severities=5", "--scale=1/255", "--json"
    found = json.loads(run("sweep", "bright.keras", "scans", *flags)[1])
    assert found["metrics"]["pixel_accuracy"] == pytest.approx([1, np.mean(PIXELS <= 127)])


def test_a_litert_file_is_audited_and_what_needs_more_refuses(run, files):
    pytest.importorskip("ai_edge_litert")
    import tensorflow as tf

    price = tf.function(lambda x: x @ np.float32([[2], [1]]), [tf.TensorSpec((None, 2))], autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([price.get_concrete_function()], price)
    (files / "price.tflite").write_bytes(converter.convert())
    given = "price.tflite", "prices.csv", "--tolerance=0.5", "--eps=0.1"
    code, out, err = run("audit", *given, *BRIEF)
    assert code == 0, err
    assert json.loads(out)["robust_accuracy"] == pytest.approx(np.mean(np.abs(ERRORS) + 0.3 <= 0.5))
    assert "RandomNoise" in run("fuzz", *given, "--budget=10")[1]
    for line, needs in ((("harden", *given), "weights"), (("fuzz", *given, "--method=fol"), "gradients")):
        code, _, err = run(*line)
        assert code == 2 and needs in err and "kc." not in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit price.keras prices.csv --eps 1", "pass --task regression with a --tolerance"),
        ("audit price.keras prices.csv --task regression", "needs --tolerance"),
        ("audit price.keras prices.csv --task segmentation", "a score for each pixel"),
        ("audit price.keras prices.csv --task multi-label", "use --task regression"),
        ("audit price.keras prices.csv --tolerance 1 --min-iou 0.5", "--min-iou is for --task segmentation"),
        ("audit price.keras prices.csv --tolerance 1 --edits 1", "takes raw strings"),
        ("fuzz price.keras prices.csv --tolerance 1 --eps 1 --out found.csv", "an .npz file or a folder"),
        ("audit signs.keras signs.csv --label-column p,q", "--task multi-label"),
        ("audit signs.keras signs.csv --task multi-label --label-column p", "2 outputs"),
        ("audit bright.keras scans.npz", "pass --task segmentation"),
        ("audit bright.keras scans --scale 1/255 --task segmentation --threat spatial", "masks would stay behind"),
        ("audit bright.keras scans/images --task segmentation --labels scans", "no mask for the image 0.png"),
    ],
)
def test_a_task_that_does_not_fit_names_the_flag(line, message, run):
    code, out, err = run(*line.split())
    assert (code, out) == (2, "") and message in err.splitlines()[-1] and "kc." not in err
