import json
import re
import shlex

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import kerascov as kc
from kerascov._src.io import metadata

pytestmark = pytest.mark.long

BRIEF = "--eps=0.02", "--plan=attacked=100,curve=0,fuzz=0,effort=0"
X = np.random.default_rng(0).uniform(size=(300, 2)).astype("float32")
Y = (X[:, 0] > 0.9).astype(int)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, at in (("good", 0.9), ("blind", 2)):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
        model.set_weights([np.array([[5], [0]]), np.array([-5 * at])])
        model.save(folder / f"{name}.keras")
    blind = tf.function(lambda x: tf.sigmoid(5 * x[:, :1] - 10), [tf.TensorSpec((None, 2))], autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([blind.get_concrete_function()], blind)
    (folder / "blind.tflite").write_bytes(converter.convert())
    np.savez(folder / "data.npz", x_train=X, y_train=Y, x_test=X, y_test=Y)
    pd.DataFrame({"site": np.where(X[:, 0] > 0.8, "north", "south")}).to_csv(folder / "sites.csv", index=False)
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)


def test_the_gate_sees_every_class_and_the_suggested_command_runs(run, files):
    given = "audit", "blind.keras", "data.npz", *BRIEF, "--threshold=0.5", "--min-robust-accuracy=0.7"
    code, _, err = run(*given, "--out=a.md", "--slices=sites.csv", "--slices-out=s.csv", "--suspects-out=l.csv")
    assert code == 1 and f"the class '1', it gets 0.0% of {Y.sum()} clean inputs right" in err
    assert pd.read_csv("s.csv").slice.tolist() == ["site: north"]
    assert sorted(pd.read_csv("l.csv")["index"]) == np.flatnonzero(Y).tolist()
    assert run(*given, "--min-class-accuracy=0")[0] == 0
    suggested = re.search(r"kerascov (harden .*)", (files / "a.md").read_text())[1]
    assert suggested == "harden blind.keras data.npz --threshold=0.5 --threat linf --eps=0.02 --balanced"
    assert run(*shlex.split(suggested), "--rounds=1", "--updates=2")[0] == 0


def test_a_saved_audit_gates_a_new_model(run):
    assert run("audit", "good.keras", "data.npz", *BRIEF, "--seed=3", "--out=good.json")[0] == 0
    gate = "data.npz", "--compare=good.json", "--fail-if-worse"
    code, out, _ = run("audit", "good.keras", *gate, "--eps=0.02", "--json")
    assert (code, json.loads(out)["passed"], json.loads(out)["robustness"]["inputs"]) == (0, True, 100)
    code, out, err = run("audit", "blind.keras", *gate, "--eps=0.02")
    assert code == 1 and "class '1' fell from 100.0% to 0.0%" in err and out.startswith("Worse than before")
    code, _, err = run("audit", "good.keras", *gate, "--eps=0.001")
    assert code == 2 and "different threats" in err
    assert run("audit", "good.keras", "data.npz", "--fail-if-worse")[0] == 2


def test_a_model_is_compared_with_a_tflite_file(run):
    code, out, _ = run("compare", "good.keras", "blind.tflite", "data.npz", "--inputs=200", "--json", "--out=c.html")
    found = json.loads(out)
    assert (code, found["worse"], found["changes"][0]["inputs"]) == (0, True, 200) and Y[found["newly_wrong"]].all()
    assert run("compare", "good.keras", "blind.tflite", "data.npz", "--fail-if-worse")[0] == 1
    code, out, _ = run("compare", "good.keras", "good.keras", "data.npz", "--eps=0.05", "--fail-if-worse")
    assert code == 0 and "under linf" in out


def test_each_model_gets_pixels_at_its_own_scale(run, trained, fashion):
    keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Rescaling(1 / 255), trained]).save("raw.keras")
    trained.save("scaled.keras")
    for row, (image, label) in enumerate(zip(*(part[:40] for part in fashion[1]), strict=True)):
        tf.io.gfile.makedirs(f"images/{label}")
        Image.fromarray(np.rint(255 * image[..., 0]).astype("uint8")).save(f"images/{label}/{row}.png")
    found = json.loads(run("compare", "scaled.keras", "raw.keras", "images", "--json")[1])
    assert found["changes"][0]["new"] > 0.6 and not found["newly_wrong"] + found["newly_right"]
    code, _, err = run("compare", "scaled.keras", "raw.keras", "images", "--eps=0.03")
    assert code == 2 and "grey levels" in err


def test_metadata_is_matched_to_files_by_name(tmp_path):
    text = "taken;file;weight\n2024-05-01;C:\\photos\\dog\\1.png;1,5\n2024-05-02;cat/1.png;\n2024-05-03;b;2,25\n"
    (tmp_path / "m.csv").write_text(text, encoding="utf-8-sig")
    names = ["cat/1.png", "cat/b.png", "dog/1.png", "dog/new.png"]
    with pytest.warns(kc.KerascovWarning, match="1 of the files, such as dog/new.png"):
        frame = metadata.read(tmp_path / "m.csv", 4, names)
    assert frame.weight.fillna(-1).tolist() == [-1, 2.25, 1.5, -1] and frame.taken.dt.day[:3].tolist() == [2, 3, 1]


@pytest.mark.parametrize("blank", ["", "NA", "N/A", "NaN", "null"])
def test_missing_metadata_loses_no_row_and_leaves_numbers_as_numbers(blank, tmp_path):
    rows = ["age,region", "31,NA", ",", "47,EU", f"{blank},EU", "52,NA", ",EU", ""]
    (tmp_path / "m.csv").write_text("\n".join(rows) + "\n")
    frame = metadata.read(tmp_path / "m.csv", 6, None)
    assert frame.age.fillna(-1).tolist() == [31, -1, 47, -1, 52, -1]
    assert frame.region.fillna("").tolist() == ["NA", "", "EU", "EU", "NA", "EU"]


def test_the_suggested_export_does_not_overwrite_the_metadata(run, files):
    (files / "slices.csv").write_text((files / "sites.csv").read_text())
    assert run("audit", "blind.keras", "data.npz", *BRIEF, "--slices=slices.csv", "--out=b.md")[0] == 0
    suggested = re.search(r"kerascov (audit .*--slices-out \S+)", (files / "b.md").read_text())[1]
    assert run(*shlex.split(suggested))[0] == 0 and pd.read_csv("found_slices.csv").slice[0] == "site: north"
