"""Tables and text on the command line, with models whose answers can be worked out by hand."""

import json

import keras
import numpy as np
import pandas as pd
import pytest

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Strings need TensorFlow"),
]

BRIEF = "--plan=attacked=40,curve=0,fuzz=0,effort=0,checks=0", "--time-limit=0", "--json"
PURPOSES, BRANCHES = {"car": 0.0, "tv": 4.0, "boat": -6.0}, {10: 0.0, 50: 1.0}
RNG = np.random.default_rng(0)
LOANS = pd.DataFrame(
    {
        "note": "unused",
        "purpose": RNG.choice(list(PURPOSES), 40),
        "age": RNG.integers(20, 60, 40),
        "branch": RNG.choice(list(BRANCHES), 40),
    }
)
TEXTS = pd.DataFrame({"type": ["spam", "ham", "spam", "ham"], "text": ["A prize, now", "At ten", "prize prize", "NA"]})


def repaid(loans):
    return (loans.age + loans.purpose.map(PURPOSES) + loans.branch.map(BRANCHES) > 40.5).astype(int)


def scored(features, weights, bias):
    head = keras.layers.Dense(1, "sigmoid")
    output = head(features)
    head.set_weights([np.array(weights, float)[:, None], np.array([bias])])
    return output


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    types = {"age": "float32", "branch": "int64", "purpose": "string"}
    inputs = {name: keras.Input((1,), dtype=kind, name=name) for name, kind in types.items()}
    branch = keras.layers.IntegerLookup(vocabulary=list(BRANCHES), output_mode="one_hot")(inputs["branch"])
    purpose = keras.layers.StringLookup(vocabulary=list(PURPOSES), output_mode="one_hot")(inputs["purpose"])
    features = keras.layers.Concatenate()(
        [inputs["age"], *(keras.ops.cast(one, "float32") for one in (branch, purpose))]
    )
    output = scored(features, [1, 0, *BRANCHES.values(), 0, *PURPOSES.values()], -40.5)
    keras.Model(inputs, output).save(folder / "credit.keras")
    loans = LOANS.assign(label=repaid(LOANS))
    loans.to_csv(folder / "loans.csv", index=False)
    loans.drop(columns="age").to_csv(folder / "no_age.csv", index=False)
    loans.replace({"purpose": {"tv": "TV"}}).to_csv(folder / "misspelt.csv", index=False)

    text = keras.Input((), dtype="string")
    counts = keras.layers.TextVectorization(vocabulary=["prize"], output_mode="count")(text)
    keras.Model(text, scored(counts, [0, 4], -2.0)).save(folder / "spam.keras")
    TEXTS.to_csv(folder / "texts.csv", index=False)
    (folder / "sentences.txt").write_text("Good morning.\n\nMy prize rose is out.\n")
    (folder / "synonyms.txt").write_text("word;synonyms\nten;prize\n")
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.mark.parametrize("reader", ["lookup", "whitespace", "character"])
@pytest.mark.parametrize(
    ("towns", "encoding"),
    [
        (["москва", "казань", "пермь"], "cp866"),
        (["ığdır", "muğla", "eskişehir"], "cp1254"),
        *[(["münchen", "köln", "fürth"], page) for page in ("cp850", "mac_roman", "cp1252", "utf-16")],
    ],
)
def test_the_vocabulary_shows_the_code_page(towns, encoding, reader, run, tmp_path):
    known = sorted(set("".join(towns))) if reader == "character" else towns
    options = {"vocabulary": known, "output_mode": "count"}
    if reader == "lookup":
        given = {"town": keras.Input((1,), dtype="string", name="town")}
        counts = keras.ops.cast(keras.layers.StringLookup(**options)(given["town"]), "float32")
    else:
        counts = keras.layers.TextVectorization(split=reader, **options)(given := keras.Input((), dtype="string"))
    weights = [0, *(float(not word.isascii() and word in towns[1]) for word in known)]
    (model := keras.Model(given, scored(counts, weights, -0.5))).save(file := tmp_path / "model.keras")
    x = keras.ops.convert_to_tensor(rows := [*towns * 10, "nowhere"])
    y = (model.predict({"town": x[:, None]} if reader == "lookup" else x, verbose=0)[:, 0] > 0.5).astype(int)
    pd.DataFrame({"town": rows, "label": y}).to_csv(tmp_path / "towns.csv", index=False, encoding=encoding)
    code, out, err = run("compare", file, file, tmp_path / "towns.csv", "--json")
    assert code == 0, err
    assert y.any() and json.loads(out)["changes"][0]["old"] == 1


def test_a_raw_table_gives_the_figure_of_brute_force(run):
    code, out, err = run("audit", "credit.keras", "loans.csv", "--eps=Age=2", "--categories=purpose", *BRIEF)
    ages = [(LOANS.age + step).clip(LOANS.age.min(), LOANS.age.max()) for step in (-2, 2)]
    kept = [repaid(LOANS.assign(age=age, purpose=one)) == repaid(LOANS) for age in ages for one in PURPOSES]
    assert code == 0, err
    assert json.loads(out)["robust_accuracy"] == pytest.approx(np.all(kept, axis=0).mean())


def test_findings_under_the_default_threat_are_valid_records_that_fail(run):
    code, _, err = run("fuzz", "credit.keras", "loans.csv", "--budget=400", "--out=found.csv")
    assert code == 0 and "age ±1; 1 of branch, purpose to" in err
    found = pd.read_csv("found.csv")
    seeds = LOANS.iloc[found.seed.str[1:].astype(int)].reset_index()
    assert len(found) and (repaid(found) != found.label).all() and (found.label == repaid(seeds)).all()
    assert (found.age - seeds.age).abs().max() <= 1 and set(found.branch) <= set(BRANCHES)
    assert not ((found.purpose != seeds.purpose) & (found.branch != seeds.branch)).any()
    assert run("select", "credit.keras", "found.csv", "-n", 1, "--out=chosen.npz")[0] == 0
    assert np.load("chosen.npz")["x.purpose"][0] in PURPOSES


def test_harden_splits_a_table_with_its_labels(run):
    code, out, err = run("harden", "credit.keras", "loans.csv", "--rounds=1", "--updates=1", "--target=0", "--json")
    assert code == 0, err
    assert json.loads(out)["history"][0]["clean_accuracy"] == 1


@pytest.mark.parametrize(
    ("flags", "robust"),
    [
        ([], 0.25),
        (["--edits=1", "--synonyms=synonyms.txt"], 0.25),
        (["--edits=1", "--lookalikes"], 0.5),
        (["--edits=1", "--sentences=sentences.txt"], 0.25),
    ],
)
def test_a_text_fails_once_no_prize_is_left(flags, robust, run):
    code, out, err = run("audit", "spam.keras", "texts.csv", *flags, *BRIEF)
    assert code == 0, err
    assert json.loads(out)["robust_accuracy"] == robust  # "NA" has nothing to edit, and is undecided


def test_texts_that_fail_are_written_as_csv(run):
    assert run("fuzz", "spam.keras", "texts.csv", "--edits=1", "--budget=100", "--out=found.csv")[0] == 0
    found = pd.read_csv("found.csv")
    assert len(found) and not found.text.str.contains("prize,").any()
    assert set(zip(found.label, found.predicted, found.seed, strict=True)) == {("spam", "ham", "#0")}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit credit.keras no_age.csv", "no column 'age'"),
        ("audit credit.keras misspelt.csv", "Input 1 of misspelt.csv has a value of 'purpose'"),
        ("fuzz credit.keras misspelt.csv --reference loans.csv", "give a --reference with"),
        ("audit credit.keras loans.csv --eps income=2", "--eps names the column 'income'"),
        ("audit credit.keras loans.csv --eps branch=2", "Name it in --categories"),
        ("audit credit.keras loans.csv --eps 0.01", "lets no column change"),
        ("audit credit.keras loans.csv --eps 1,2", "amount=100,age=2"),
        ("audit credit.keras loans.csv --mean 3", "--bounds cannot apply"),
        ("audit credit.keras loans.csv --threat linf", "Use --threat table"),
        ("audit credit.keras loans.csv --rotation 5", "--rotation is for --threat spatial"),
        ("fuzz credit.keras loans.csv --out folder", "or a .csv file"),
        ("audit spam.keras texts.csv --eps 0.1", "--eps is the budget"),
        ("audit spam.keras texts.csv --synonyms loans.json", "no file of synonyms"),
        ("audit spam.keras credit.keras", "needs a CSV file"),
        ("fuzz spam.keras texts.csv --method fol", "Use --method noise"),
        ("sweep spam.keras texts.csv", "--threat text"),
    ],
)
def test_a_mistake_names_its_cause(line, message, run):
    code, out, err = run(*line.split())
    assert (code, out) == (2, "") and message in err.splitlines()[-1]
