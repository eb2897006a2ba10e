"""No command shows the user's records unasked, replaces an input, loses a result, or prints a broken command."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kerascov as kc
from kerascov import cli
from kerascov._src.cli.output import Output
from kerascov._src.train.checkpoint import Checkpoint
from tests import gallery

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Strings need TensorFlow"),
]

BRIEF = "--plan=attacked=40,curve=0,fuzz=0,effort=0,checks=0,certified=0 --time-limit=0"
CANARIES = "canary", "7700900", "31415", "3.142e+06"
ROWS = np.arange(240)
X = np.random.default_rng(0).uniform(0, 1, (60, 2)).astype("float32")


def with_head(inputs, features, weights, bias, activation="sigmoid"):
    head = keras.layers.Dense(1, activation)
    model = keras.Model(inputs, head(features))
    head.set_weights([np.array(weights, float)[:, None], np.array([bias])])
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The models named "worse" get more of the rows wrong. One town is a weak slice, and no model knows it."""
    folder = tmp_path_factory.mktemp("safety")
    text = keras.Input((), dtype="string")
    counts = keras.layers.TextVectorization(vocabulary=["prize"], output_mode="count")(text)
    columns = {"town": keras.Input((1,), dtype="string", name="town"), "age": keras.Input((1,), name="age")}
    town = keras.layers.StringLookup(vocabulary=["Oslo"], output_mode="one_hot")(columns["town"])
    record = keras.layers.Concatenate()([keras.ops.cast(town, "float32"), columns["age"]])
    row = keras.Input((2,))
    for suffix, shift in (("", 0), ("_worse", 9)):
        with_head(text, counts, [0, 4], shift - 2).save(folder / f"texts{suffix}.keras")
        with_head(columns, record, [0, 0, 1], shift - 40.5).save(folder / f"people{suffix}.keras")
        with_head(row, row, [1, 0], 3141500 + 100 * shift, None).save(folder / f"prices{suffix}.keras")
    texts = [f"{'prize' if i % 2 else 'lunch'} canary 07700900{i:03d}" for i in ROWS]
    pd.DataFrame({"text": texts, "label": (ROWS % 2) ^ (ROWS < 6)}).to_csv(folder / "texts.csv", index=False)
    people = pd.DataFrame({"town": np.where(ROWS < 40, "canary", "Oslo"), "age": 30 + ROWS % 21})
    people.assign(label=(people.age > 40) ^ (ROWS < 30)).astype({"label": int}).to_csv(
        folder / "people.csv", index=False
    )
    prices = pd.DataFrame({"a": ROWS % 9, "b": ROWS % 7, "label": 3141500 + ROWS % 9 + 20 * (ROWS < 9)})
    prices.to_csv(folder / "prices.csv", index=False)

    with_head(row, row, [4, -4], 0).save(folder / "model.keras")
    np.savez(folder / "data.npz", x=X, y=(X[:, 0] > X[:, 1]).astype(int))
    gallery.sequential((8, 8, 1), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")).save(folder / "eyes.keras")
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 8, 8), "uint8")):
        (folder / f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"images/{number % 2}/{number}.png")
    return folder


@pytest.fixture(autouse=True)
def inside(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))


def leaked(*texts):
    return [canary for canary in CANARIES if any(canary in text for text in texts)]


KINDS = {"texts": "--edits=1", "people": "--eps=age=2", "prices": "--tolerance=3 --eps=a=1"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("command", ["audit {0}.keras {0}.csv " + BRIEF, "compare {0}.keras {0}_worse.keras {0}.csv"])
def test_only_the_page_shows_records_unasked(command, kind, run):
    words = *command.format(kind).split(), *KINDS[kind].split()
    code, *printed = run(*words, "--json", "--out=a.json", "--out=a.md", "--out=a.html")
    assert code == 0 and not leaked(*printed, Path("a.json").read_text(), Path("a.md").read_text())
    assert "shows examples from your data" in Path("a.html").read_text()
    code, *printed = run(*words, "--out=full.json", "--with-examples")
    assert code == 0 and not leaked(*printed) and leaked(Path("full.json").read_text())
    if words[0] == "audit":  # a baseline with examples does not pass them on
        full = kc.Audit.load("full.json")
        assert leaked(full.to_html()) and not leaked(json.dumps(full.compare(full).to_dict()), repr(full))
        assert kc.Audit.load("a.json").verdict == full.verdict


@pytest.mark.parametrize("kind", KINDS)
def test_other_commands_print_no_records(kind, run):
    flags = KINDS[kind].split()
    results = [
        run("fuzz", f"{kind}.keras", f"{kind}.csv", *flags, "--budget=100", "--out=found.csv", "--json"),
        run("select", f"{kind}.keras", f"{kind}.csv", "--by=zol", *flags[: kind == "prices"], "--json"),
    ]
    assert [code for code, *_ in results] == [0, 0] and not leaked(*(text for _, *both in results for text in both))


@pytest.mark.parametrize(
    "command",
    [
        "audit texts.keras texts.csv --label-column=text --columns=text",
        "audit texts.keras texts.csv --label-column=text --columns=text --classes=no,yes",
        "audit people.keras people.csv --categories=town",
        "audit model.keras people.csv --eps=1",
        "audit model.keras prices.csv --eps=1",
    ],
)
def test_an_error_gives_the_place_and_not_the_cell(command, run):
    code, *printed = run(*command.split())
    assert code == 2 and not leaked(*printed)


def test_a_checkpoint_holds_no_readable_case_and_resumes_exactly(run):
    command = "harden", "texts.keras", "texts.csv", "--updates=2", "--json"
    unbroken = json.loads(run(*command, "--rounds=2")[1])["history"]
    code, *printed = run(*command, "--rounds=2", "--checkpoint=run.npz")
    assert code == 0 and not leaked(*printed) and len(Checkpoint.load("run.npz").cases[0])
    with np.load("run.npz") as stored:
        assert not leaked(*(stored[name].tobytes().replace(b"\0", b"").decode("latin-1") for name in stored))
    assert json.loads(run(*command, "--rounds=2", "--checkpoint=run.npz")[1])["history"] == unbroken


def test_a_guarded_export_holds_no_records(run):
    code, *printed = run("export", "texts.keras", "served", "--guard=texts.csv", "--json")
    stored = [file.read_bytes().decode("latin-1") for file in Path("served").rglob("*") if file.is_file()]
    assert code == 0 and not {"canary", "7700900"} & set(leaked(*printed, *stored))


def test_every_parameter_for_an_output_is_marked_as_one():
    for command in cli.app.registered_commands:
        for name, annotation in command.callback.__annotations__.items():
            if re.fullmatch(r"(\w+_)?out|checkpoint|examples|grids|folder", name):
                assert any(isinstance(mark, Output) for mark in annotation.__metadata__), name


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("certify model.keras data.npz --classes=texts.csv --out=texts.csv", "texts.csv"),
        ("select model.keras data.npz --columns=texts.csv --out=link.csv", "texts.csv"),
        ("audit model.keras data.npz --classes=link.csv --suspects-out=texts.csv", "texts.csv"),
        ("harden texts.keras texts.csv --synonyms=data.npz --checkpoint=data.npz", "data.npz"),
        ("fuzz model.keras texts.csv --method=deepxplore --other=data.npz --out=data.npz", "data.npz"),
        ("study dong --size=smoke --beside=dong.csv --out=.", "dong.csv"),
        ("audit unzipped data.npz --out=unzipped/config.json", "unzipped/config.json"),
        ("sweep eyes.keras images --out=images/0/0.png", "images/0/0.png"),
        ("sweep eyes.keras listed.csv --examples=images/0/0.png", "images/0/0.png"),
        ("fuzz model.keras parts --eps=0.1 --out=parts/x_test.npz", "parts/x_test.npz"),
        ("sweep eyes.keras images --out=epoch_001.png", "epoch_001.png"),
        ("train-aeg images --grids=.", "epoch_001.png"),
    ],
)
def test_no_output_replaces_an_input(command, kept, run):
    Path("link.csv").symlink_to("texts.csv")
    shutil.copy("texts.csv", "dong.csv")
    shutil.unpack_archive("model.keras", "unzipped", "zip")
    Path("listed.csv").write_text("file,label\nimages/0/0.png,0\nimages/1/1.png,1\n")
    Path("parts").mkdir()
    np.savez("parts/x_test.npz", x_test=X, x=X)
    Path("images/1/linked.png").symlink_to(Path(shutil.copy("images/1/1.png", "epoch_001.png")).resolve())
    before = Path(kept).read_bytes()
    code, _, errors = run(*command.split())
    assert code == 2 and re.search("also an input|part of the data", errors) and Path(kept).read_bytes() == before


def test_one_file_cannot_be_two_outputs(run):
    code, _, errors = run("sweep", "eyes.keras", "images", "--out=a.png", f"--examples={Path('a.png').resolve()}")
    assert code == 2 and "two outputs" in errors


@pytest.mark.parametrize(("out", "others"), [("found", "found/a"), ("a.npz", "a.npz"), ("a.npz", "a.npz/a")])
def test_a_result_goes_beside_a_place_that_was_taken_meanwhile(out, others, run, monkeypatch):
    def while_another_run_ends(*arguments, **options):
        Path(others).parent.mkdir(exist_ok=True)
        Path(others).write_text("theirs")
        return search(*arguments, **options)

    search = kc.fuzzing.RandomNoise.__call__
    monkeypatch.setattr(kc.fuzzing.RandomNoise, "__call__", while_another_run_ends)
    flags = ["--scale=1/255", "--eps=0.5", "--method=noise", "--budget=100", "--json"]
    code, printed, _ = run("fuzz", "eyes.keras", "images", *flags, "--out", out)
    ours = Path(json.loads(printed)["out"])
    assert code == 0 and Path(others).read_text() == "theirs"
    assert (ours / "index.csv").exists() or kc.fuzzing.Findings.load(ours).tried


@pytest.mark.parametrize("name", ["-my  `model's`.keras", "hardened.keras"])
def test_printed_commands_run_as_printed(name, run):
    Path("model.keras").rename(name)
    flags = f"--eps=0.2 --reference=data.npz {BRIEF} --out=a.md --out=a.html --json".split()
    settings = json.loads(run("audit", *flags, "--", name, "data.npz")[1])["settings"]
    repairs = re.findall(r"^ {4}(kerascov harden.*)", Path("a.md").read_text(), re.MULTILINE)
    assert f"<pre>{repairs[0]}</pre>" in html.unescape(Path("a.html").read_text())
    assert run(*shlex.split(settings["command"])[1:])[0] == 0
    assert run(*shlex.split(repairs[0])[1:], "--rounds=1", "--updates=1")[0] == 0


@pytest.mark.parametrize("model", ["people.keras", "texts.keras", "model.keras"])
def test_a_first_record_is_not_quoted_as_a_header(model, run):
    Path("bare.csv").write_text("".join(f"canary{i},Oslo,{'yes' if i % 2 else 'no'}\n" for i in range(20)))
    code, *printed = run("select", model, "bare.csv", "-n2")
    assert code == 2 and "It has 3 columns" in printed[1] and not leaked(*printed)


def test_a_printed_table_lands_outside_the_data(run, monkeypatch):
    monkeypatch.chdir("images")
    run("audit", "../eyes.keras", ".", "--scale=1/255", "--eps=0.01", *BRIEF.split(), "--out=../a.md")
    printed = re.findall(r"^ {7}kerascov (audit.*)", Path("../a.md").read_text(), re.MULTILINE)
    assert run(*shlex.split(printed[0], comments=True))[0] == 0 and list(Path("..").glob("[lf][eo]*.csv"))


def test_train_aeg_keeps_what_another_run_wrote(run, monkeypatch):
    def fit(aeg, *_, callbacks, **__):
        callbacks[0].on_epoch_end(0, {})
        Path("aeg.keras").write_text("theirs")
        callbacks[0].on_epoch_end(1, {})
        return SimpleNamespace(history={"cycle": [1]})

    monkeypatch.setattr(kc.generative.AEG, "fit", fit)
    np.save("x.npy", np.full((4, 16, 16, 1), 200, "uint8"))
    code, printed, _ = run("train-aeg", "x.npy", "--epochs=2", "--json")
    assert (
        code == 0 and Path("aeg.keras").read_text() == "theirs" and Path(json.loads(printed)["out"]).stat().st_size > 99
    )


def test_the_demo_keeps_what_another_run_wrote(run, monkeypatch):
    def train():
        for name in ("hardened.keras", "report.html"):
            Path(name).write_text("theirs")

    steps = mock.Mock(train=train, figures={})
    steps.repair.return_value = SimpleNamespace(save=Path.touch)
    steps.compare.return_value.save = lambda path: path
    monkeypatch.setattr("kerascov._src.cli.demo._Demo", lambda *_: steps)
    code, printed, _ = run("demo", "--out=.")
    assert code == 0 and Path("hardened.keras").read_text() == "theirs" and "report.new.html" in printed


@pytest.mark.parametrize("given", [True, False])
def test_a_released_audit_shows_the_slices_that_were_given(given, run):
    pd.read_csv("people.csv")[["town"]].to_csv("towns.csv", index=False)
    flags = [*BRIEF.split(), "--with-examples", "--json", *["--slices=towns.csv"] * given]
    stored = json.loads(run("audit", "people.keras", "people.csv", "--eps=age=2", *flags)[1])
    del stored["slices"]["given"]
    Path("a.json").write_text(json.dumps(stored))
    assert ("canary" in kc.Audit.load("a.json").to_markdown()) == given


@pytest.mark.parametrize("order", [1, -1])
def test_a_strict_lookup_does_not_quote_the_cell(order):
    town = keras.Input((1,), dtype="string", name="town")
    known = keras.layers.StringLookup(vocabulary=["Oslo"], num_oov_indices=0, output_mode="one_hot")(town)
    people = pd.read_csv("people.csv")[::order]
    model, x = with_head({"town": town}, known, [1], 0), people[["town"]]
    with pytest.raises(kc.InputError, match="vocabulary") as caught:
        kc.audit(model, x, people.label, kc.threats.Table(x, categories=["town"]))
    assert not leaked(str(caught.value)) and caught.value.__suppress_context__
