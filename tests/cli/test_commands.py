import csv
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image

import kerascov as kc
from kerascov._src.cli.threats import within_norm
from tests import gallery
from tests.cli.opening import opened

pytestmark = pytest.mark.long

BRIEF = "--threat=linf", "--plan=attacked=20,curve=0,fuzz=0,effort=0"


@pytest.fixture(scope="module")
def files(trained, fashion, tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("files"), (array[:100] for array in fashion[1])
    pixels = np.rint(255 * x[..., 0]).astype("uint8")
    trained.save(folder / "model.keras")
    np.savez(folder / "data.npz", x_test=pixels, y_test=y)
    for row, (image, label) in enumerate(zip(pixels, y, strict=True)):
        (folder / f"images/={'abcdefghij'[label]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"images/={'abcdefghij'[label]}/{row}.png")
    np.savetxt(folder / "pixels.csv", np.c_[y, pixels.reshape(100, -1)], "%d", ",")
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)


def test_every_form_of_the_data_gives_the_same_inputs(files, fashion):
    x, y = (array[:100] for array in fashion[1])
    for name in ("data.npz", "images", "pixels.csv"):
        found = opened("model.keras", name, label_column="1").data
        rows = [int(name[3:-4]) for name in found.names] if found.all_names else slice(None)
        np.testing.assert_allclose(found.x, x[rows], atol=1e-7)
        np.testing.assert_array_equal(found.y, y[rows])


@pytest.mark.parametrize(
    ("options", "eps", "radius"),
    [
        ({"mean": "0.5", "std": "0.25"}, "8/255", 8),
        ({"mean": "127.5", "std": "63.75"}, "8/255", 8),
        ({"scale": "1", "mean": "127.5", "std": "63.75"}, "4", 4),
        ({"scale": "1/255", "mean": "0.5", "std": "0.25"}, "0.1", 25.5),
        ({"scale": "2", "mean": "255", "std": "127.5"}, "8", 4),
    ],
)
def test_eps_is_in_the_users_pixel_units(options, eps, radius, files, fashion):
    inputs = opened("model.keras", "data.npz", **options)
    np.testing.assert_allclose(inputs.data.x, 4 * fashion[1][0][:100] - 2, atol=1e-6)
    threat = within_norm(inputs, eps, "linf")
    assert threat.eps / threat.space.std == pytest.approx(radius / 63.75)


def test_a_model_that_rescales_gets_raw_pixels(files, tmp_path):
    stack = keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(10)
    gallery.sequential((28, 28, 1), *stack).save(tmp_path / "raw.keras")
    inputs = opened(tmp_path / "raw.keras", "data.npz")
    assert (inputs.data.x.max(), within_norm(inputs, None, "linf").eps) == (255, 8)


def test_an_image_model_meets_the_natural_threats_unasked(run, trained, fashion):
    flags = "--corruptions=darkness", "--severities=5", "--rotation=0", "--plan=attacked=20,curve=0,fuzz=0,effort=0"
    code, out, _ = run("audit", "model.keras", "data.npz", *flags, "--time-limit=0", "--json")
    (x, y), record = (array[:100] for array in fashion[1]), json.loads(out)
    dark = np.mean(np.argmax(trained(0.2 * x), axis=1) == y)
    assert code == 0 and [one["name"] for one in record["threats"]] == ["corruptions", "spatial", "occlusion"]
    assert record["threats"][0]["mean_accuracy"] == dark and "spatial=100" in record["settings"]["command"]
    code, out, _ = run("sweep", "model.keras", "images", *flags[:2], "--out=t.csv", "--out=t.png", "--examples=e.png")
    assert code == 0 and f"{dark:.1%}  darkness 5" in out and min(Image.open("t.png").size + Image.open("e.png").size)
    with open("t.csv", encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["accuracy"]) == dark


def test_the_gate_and_the_comparison(run, trained, fashion):
    code, out, _ = run("audit", "model.keras", "images", *BRIEF, "--min-robust-accuracy=0.1", "--json", "--out=a.json")
    x, y = (array[:100] for array in fashion[1])
    assert (code, json.loads(out)["clean_accuracy"]) == (0, np.mean(np.argmax(trained(x), axis=1) == y))
    code, _, err = run("audit", "model.keras", "images", *BRIEF, "--min-robust-accuracy=0.99", "--compare=a.json")
    assert (code, "Gate failed" in err) == (1, True)
    assert "Before: model.keras" in open("report.html").read()  # noqa: SIM115


def test_fuzzed_files_still_fool_the_model(run, files, trained):
    assert run("fuzz", "model.keras", "images", "--budget=200", "--seeds=30", "--out=found")[0] == 0
    rows = list(csv.DictReader((files / "found/index.csv").read_text().splitlines()))
    found, seeds = (
        np.array([np.asarray(Image.open(path)) for path in paths])
        for paths in ([f"found/{row['file']}" for row in rows], [f"images/{row['seed'][1:]}" for row in rows])
    )
    assert np.abs(found.astype(int) - seeds).max() == 8
    assert (np.argmax(trained(found[..., None] / 255), axis=1) != [int(row["y"]) for row in rows]).all()


@pytest.mark.parametrize("method", ["dlfuzz", "adapt", "deephunter", "noise", "deepxplore --other model.keras"])
def test_each_fuzzer_runs(method, run):
    code, out, err = run("fuzz", "model.keras", "data.npz", "--budget=20", "--json", "--method", *method.split())
    assert code == 0, err
    assert 0 < json.loads(out)["tried"] == kc.fuzzing.Findings.load("findings.npz").tried <= 20


def test_steering_from_the_command_line(run):
    kc.generative.AEG((28, 28, 1)).save("aeg.keras")
    line = "fuzz model.keras data.npz --method cagfuzz --aeg aeg.keras --filter model.keras --steer --eps 0.1"
    assert run(*line.split(), "--budget=20")[0] == 0
    assert kc.fuzzing.Findings.load("findings.npz").cost.backward == 20


def test_select_names_the_least_certain(run, trained, fashion):
    chosen = json.loads(run("select", "model.keras", "data.npz", "-n", 3, "--json")[1])
    gini = kc.selection.deep_gini(trained, fashion[1][0][:100])
    assert chosen["input"] == [f"#{row}" for row in np.argsort(-gini)[:3]]


def test_check_serving_fails_on_another_model(run, tmp_path):
    kc.serving.export(kc.zoo.lenet(1), tmp_path)
    code, out, _ = run("check-serving", "model.keras", "data.npz", tmp_path, "--json")
    assert (code, json.loads(out)["ok"]) == (1, False)


def test_check_serving_is_inconclusive_on_one_input(run, trained, tmp_path):
    kc.serving.export(trained, tmp_path)
    for inputs, verdict in ((1, (2, "inconclusive")), (50, (0, "passed"))):
        code, out, _ = run("check-serving", "model.keras", "data.npz", tmp_path, f"--inputs={inputs}", "--json")
        assert (code, json.loads(out)["status"]) == verdict


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit missing.keras data.npz", "no model file"),
        ("audit data.npz model.keras", "no Keras model"),
        ("audit model.keras data.npz --eps 8%", "--eps takes numbers"),
        ("audit model.keras data.npz --norm l2", "Give the budget"),
        ("audit model.keras data.npz --mean 1,2,3", "does not fit"),
        ("audit model.keras data.npz --scale 255", "To divide, give 1/255"),
        ("audit model.keras images --fit zoom", "center:0.95"),
        ("audit model.keras data.npz --classes a,b", "2 names"),
        ("audit model.keras data.npz --out report.pdf", "must be .html"),
        ("audit model.keras data.npz --plan effort=9", "at most 4"),
        ("audit model.keras data.npz --threat blur", "corruptions"),
        ("audit model.keras data.npz --threat linf --rotation 5", "--rotation is for --threat spatial"),
        ("audit model.keras data.npz --corruptions blur", "gaussian_blur"),
        ("sweep model.keras data.npz --severities 0,1", "from 1 to 5"),
        ("sweep model.keras data.npz --shift 1 --occlusion 0.5", "--occlusion is for"),
        ("harden model.keras data.npz --threat spatial --eps 0.1", "--eps is the budget"),
        ("audit model.keras pixels.csv --out pixels.csv", "also an input"),
        ("fuzz model.keras data.npz --out data.npz", "also an input"),
        ("fuzz model.keras images --out images/new", "part of the data"),
        ("fuzz model.keras data.npz --method cagfuzz", "--aeg"),
        ("fuzz model.keras data.npz --steer", "--method cagfuzz"),
        ("harden model.keras data.npz --out ./model.keras", "also an input"),
        ("harden model.keras images/=a --scale 1/255", "no labels"),
        ("select model.keras data.npz -n 101", "100"),
        ("select model.keras data.npz --clipped", "Only FOL and ZOL"),
    ],
)
def test_a_mistake_is_one_message(line, message, run):
    code, out, err = run(*line.split())
    assert (code, out, err.count("Error: ")) == (2, "", 1)
    assert message in err.splitlines()[-1]


def test_a_real_process_prints_no_noise():
    done = subprocess.run([sys.executable, "-m", "kerascov", "audit", "model.keras", "nothing"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (2, b"", b"Error: There is no data at nothing.\n")


@pytest.mark.parametrize(("shape", "most"), [((300,), 1), ((300,), 9), ((8, 8), 1)])
def test_small_counts_are_not_pixels(shape, most, tmp_path):
    x = np.random.default_rng(0).integers(most + 1, size=(9, *shape), dtype="uint8")
    np.save(tmp_path / "x.npy", x)
    np.testing.assert_array_equal(opened(None, tmp_path / "x.npy").data.x, x)


def test_bounds_taken_from_the_data_widen_for_its_other_part(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 8, 8)).astype("float32")
    np.savez(tmp_path / "data.npz", x_train=x, x_test=x[:2])
    inputs = opened(None, tmp_path / "data.npz", reference=(tmp_path / "data.npz", ("train",)))
    assert inputs.space.bounds == (x.min(), x.max())


def test_the_gate_needs_labels(run, fashion, tmp_path):
    np.save(tmp_path / "x.npy", fashion[1][0][:5])
    code, _, err = run("audit", "model.keras", tmp_path / "x.npy", "--min-robust-accuracy=0.1")
    assert (code, "no labels" in err) == (2, True)


def test_an_export_reads_files_as_its_guard_was_calibrated_and_names_those_it_cannot(run, trained, fashion, tmp_path):
    trained.save(tmp_path / "model.keras")
    (tmp_path / "files").mkdir()
    x, exif = fashion[1][0][:120], Image.Exif()
    exif[274] = 6
    for number, image in enumerate(np.rint(255 * x[..., 0]).astype("uint8")):
        name = f"{number}.png" if number else "0.tiff"
        Image.fromarray(np.rot90(image)).save(tmp_path / "files" / name, exif=exif)
    options = (
        "--guard",
        tmp_path / "files",
        "--false-alarm-rate",
        0.1,
        "--batching",
        "--json",
        "--scale=1/255",
        "--upright",
    )
    code, out, err = run("export", tmp_path / "model.keras", tmp_path / "served", *options)
    assert (code, "0.tiff" in "".join(err.split())) == (0, True), err
    assert sum(row["rows"] for row in json.loads(out)["false_alarms"]) == 60
    sent = [(tmp_path / "files" / f"{number}.png").read_bytes() for number in range(1, 9)]
    assert kc.serving.check(trained, x[1:9], tmp_path / "served", signature="bytes", sent=sent).problems == []
