"""Runs the examples of the README and the docs, on a model small enough to make them quick."""

import ast
import functools
import inspect
import re
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
import typer
from PIL import Image

import kerascov as kc
from kerascov import cli
from tests import gallery

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These define every name that they use, so that a reader can run them as they stand.
GUIDES = ("images", "tables", "text", "signals")
# Added to a guide's commands, whose full sizes take minutes.
BRIEF = {"audit": ["--plan=effort=0,curve=0,fuzz=0,certified=0,checks=0"], "harden": ["--rounds=1"]}
# Capitals that a programmer knows, or that are part of a name or a placeholder.
NO_TERMS = {
    *(
        "API",
        "BMP",
        "CPU",
        "CSV",
        "GB",
        "GIF",
        "GPU",
        "HTML",
        "JPEG",
        "JSON",
        "MB",
        "PNG",
        "PPM",
        "TIFF",
        "URL",
        "UTF",
        "WAV",
    ),
    *("AMD", "EPYC", "MIT", "NVIDIA", "PEM", "QWERTY", "README", "SE", "SMS", "DATA", "MODEL"),
}
SIDE = 8
NUMBER, ACRONYM = r"\d+(?:\.\d+)?", r"\b[A-Z]{2,}\b"
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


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
    model.save("model.keras")
    pixels = np.rint(255 * x[..., 0]).astype("uint8")
    np.savez("data.npz", x_train=pixels[:200], y_train=y[:200], x_test=pixels[-200:], y_test=y[-200:])
    for row in range(200):  # enough for the labels to show the scale
        Path(f"images/{y[row]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row]).save(f"images/{y[row]}/{row}.png")
    parts = {"": slice(300), "_train": slice(64), "_pool": slice(600), "_held_out": slice(-220, None)}
    parts |= {"_val": slice(600, 660), "_test": slice(660, None)}
    names = {f"{letter}{part}": array[rows] for part, rows in parts.items() for letter, array in (("x", x), ("y", y))}
    return names | {"kc": kc, "keras": keras, "model": model, "hardened": model, "threat": kc.Threat(0.1)}


def run_examples(page, names):
    for block in blocks(page, "python"):
        exec(block, names)
    for name in [name for name in names if name.startswith("test_")]:
        names[name]()
    return names


def commands(page, language):
    lines = re.findall(r"^kerascov .*", "".join(blocks(page, language)), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def run(monkeypatch, capsys):
    def command(words):
        monkeypatch.setattr("sys.argv", words)
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = "".join(capsys.readouterr())
        assert stop.value.code == 0, (words, printed)
        return printed

    return command


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page not in GUIDES])
def test_python_examples_run(page, reader):
    run_examples(page, {} if page in ("extending", "reference") else reader)


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_goes_from_an_empty_folder_to_a_passing_gate(page, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, {})
    lines = commands(page, "sh")
    assert [words[1] for words in lines[:4]] == ["audit", "harden", "compare", "audit"]
    assert "--fail-if-worse" in lines[2] and "--require" in lines[3]
    brief = BRIEF | ({"harden": []} if page == "images" else {})  # real images need all the rounds
    printed = [run([*words, *brief.get(words[1], [])]) for words in lines]
    assert kc.Audit.load("audit.json").status == "failed"
    assert "--from audit.json" in Path("report.html").read_text(encoding="utf-8")
    assert "The test data bears the trade out" in printed[1]


@pytest.mark.parametrize("family", ["mobilenet_v2", "resnet50"])
def test_the_spaces_of_pretrained_models_match_their_preprocessing(family):
    row = {"mobilenet_v2": "MobileNetV2", "resnet50": "ResNet50 or VGG"}[family]
    space = eval(re.search(rf"`preprocess_input` for {row}.*`(kc.*)`", PAGES["images"])[1])
    preprocess, pixels = getattr(keras.applications, family).preprocess_input, 255 * gallery.uniform(4, 4, 3)
    darkened = kc.threats.Corruptions("darkness", 1, space).sample(preprocess(pixels.copy()))
    np.testing.assert_allclose(darkened, preprocess(0.8 * pixels), atol=1e-3)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")])
def test_examples_that_cannot_run_here_fit_the_signatures(page):
    for call in ast.walk(ast.parse("".join(blocks(page, "py")))):
        if isinstance(call, ast.Call) and re.fullmatch(r"kc(\.\w+)+", name := ast.unparse(call.func)):
            function = functools.reduce(getattr, name.split(".")[1:], kc)
            inspect.signature(function).bind(*call.args, **{given.arg: given.value for given in call.keywords})


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page, "sh") and page not in GUIDES])
def test_commands_run(page, reader, run):
    for words in commands(page, "sh"):
        run(words)


def test_every_flag_that_the_manual_names_exists():
    known = {
        name: {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
        for name, command in typer.main.get_command(cli.app).commands.items()
    }
    others = {"--help", "--help-all", "--enable_batching"}
    for page, text in PAGES.items():
        for _, name, *words in commands(page, "console"):
            assert {word for word in words if word.startswith("--")} <= known[name], (page, words)
        assert set(re.findall(r"`(--[\w-]+)", text)) - others.union(*known.values()) == set(), page


def test_the_reference_has_every_public_name():
    packages = {name: getattr(getattr(kc, name), "__all__", None) for name in kc.__all__}
    for name, inner in packages.items():
        row = PAGES["reference"].split(f"| [`kc.{name}`]" if inner else "| [`kc`]")[1].split("\n")[0]
        assert [one for one in inner or [name] if f"`{one}`" not in row] == []


def test_the_readmes_figures_are_on_the_pages_that_it_links():
    rows = re.findall(r"^\| \[.*?\]\(docs/([\w-]+)\.md[^|]*\|(.*)", PAGES["README"], re.MULTILINE)
    assert len(rows) > 5
    for page, result in rows:
        assert set(re.findall(NUMBER, result)) <= set(re.findall(NUMBER, PAGES[page])), (page, result)


def test_the_glossary_has_every_acronym():
    known = NO_TERMS | set(re.findall(ACRONYM, " ".join(re.findall(r"^\|(.*?)\|", PAGES["glossary"], re.MULTILINE))))
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|`.*?`|\]\(.*?\)", "", text, flags=re.DOTALL)
        assert set(re.findall(ACRONYM, prose)) - known == set(), page


def test_the_readme_links_every_page():
    assert [page for page in PAGES if page != "README" and f"(docs/{page}.md" not in PAGES["README"]] == []


def test_the_navigation_has_every_page():
    listed = re.findall(r": (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md"))


def test_links_lead_somewhere():
    """With the anchors of the README and the changelog, which `make docs` does not read."""
    for page, text in (PAGES | {"CHANGELOG": (ROOT / "CHANGELOG.md").read_text()}).items():
        for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", text):
            file = ROOT / ("" if page.isupper() else "docs") / target
            assert file.exists(), (page, target)
            if anchor and page.isupper():
                headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings], (page, anchor)
