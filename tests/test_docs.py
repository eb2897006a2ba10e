"""Runs the examples of the README and the docs, on a model small enough to make them quick."""

import re
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import kerascov as kc
from kerascov import cli
from tests import gallery

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SLOW = ("audit", "command-line", "evaluation", "generative", "hardening")
SIDE = 8
pytestmark = pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def marked(pages):
    return [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW)) for page in pages]


def classifier():
    stack = keras.layers.Flatten(), keras.layers.Dense(16, "relu"), keras.layers.Dense(10, "softmax")
    model = gallery.sequential((SIDE, SIDE, 1), *stack)
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    return model


@pytest.fixture(scope="module")
def weights_and_data(fashion):
    keras.utils.set_random_seed(0)
    x, y = (array[:720] for array in fashion[0])
    x, model = x[:, 3:27:3, 3:27:3], classifier()
    model.fit(x[:600], y[:600], epochs=10, verbose=0)
    return model, model.get_weights(), x, y


@pytest.fixture
def reader(weights_and_data, tmp_path, monkeypatch):
    """The names and files that the examples take for granted."""
    model, weights, x, y = weights_and_data
    model.set_weights(weights)
    monkeypatch.chdir(tmp_path)
    for name in ("model.keras", "mine.keras", "lenet5.h5"):
        model.save(name)
    pixels = np.rint(255 * x[..., 0]).astype("uint8")
    np.savez("data.npz", x_train=pixels[:64], y_train=y[:64], x_test=pixels[-200:], y_test=y[-200:])
    for row in range(60):
        Path(f"images/{y[row]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row]).save(f"images/{y[row]}/{row}.png")
    parts = {"": slice(300), "_train": slice(64), "_pool": slice(600), "_held_out": slice(-220, None)}
    parts |= {"_val": slice(600, 660), "_test": slice(660, None)}
    names = {f"{letter}{part}": array[rows] for part, rows in parts.items() for letter, array in (("x", x), ("y", y))}
    names |= dict.fromkeys(["small_cnn", "hardened"], model)
    return names | {
        "kc": kc,
        "keras": keras,
        "np": np,
        "model": model,
        "threat": kc.Threat(0.1),
        "Block": gallery.Block,
    }


@pytest.mark.parametrize("page", marked(page for page in PAGES if blocks(page, "python")))
def test_python_examples_run(page, reader):
    for block in blocks(page, "python"):
        exec(block, reader)


@pytest.mark.parametrize("page", marked(page for page in PAGES if "\nkerascov " in "\n" + "".join(blocks(page, "sh"))))
def test_commands_run(page, reader, monkeypatch, capsys):
    for line in re.findall(r"^kerascov .*", "".join(blocks(page, "sh")), re.MULTILINE):
        monkeypatch.setattr("sys.argv", shlex.split(line, comments=True))
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert stop.value.code == ("--min-robust-accuracy" in line), (line, capsys.readouterr().err)


def test_the_reference_has_every_public_name():
    packages = {name: getattr(getattr(kc, name), "__all__", None) for name in kc.__all__}
    for name, inner in packages.items():
        section = PAGES["reference"].split(f"## `kc.{name}`" if inner else "## `kc`")[1].split("\n## ")[0]
        assert [one for one in inner or [name] if not re.search(rf"`{one}\b", section)] == []


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#:]+)[#)]", text):
            assert (ROOT / ("" if page == "README" else "docs") / target).exists(), (page, target)
