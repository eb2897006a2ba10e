"""A threshold and a recipe travel with a model, and results that differ in them are not compared."""

import dataclasses
import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src.problem.recipe import Declaration, Recipe, declare, declared, store, stored_in

X = np.random.default_rng(0).random((300, 1)).astype("float32")
THREAT = kc.Threat(0.01)
BRIEF = {"time_limit": None, "plan": {"attacked": 20, "curve": 0, "fuzz": 0, "effort": 0, "checks": 0}}
RECIPE = Recipe(1 / 255, (0.5,), (0.5,), white=255, fit="crop", resize="keras", classes=("no", "yes"))
FROZEN = Path(__file__).parents[1] / "report"


def logistic():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
    model.set_weights([np.array([[8.0]]), np.array([-6.0])])
    return model


@pytest.fixture(scope="module")
def y():
    return (logistic().predict(X, verbose=0)[:, 0] > 0.2).astype(int)


def test_a_hardened_model_is_judged_at_its_threshold(y):
    judged = kc.Classifier(logistic(), threshold=0.2)
    done = kc.harden(judged, (X[:100], y[:100]), (X[100:], y[100:]), THREAT, rounds=1, updates=1, verbose=False)
    right = np.mean((done.model.predict(X, verbose=0)[:, 0] > 0.2) == y)
    assert kc.compare(judged, done.model, X, y).to_frame().new[0] == right > 0.9
    assert declared(judged.model) == Declaration()


def test_two_thresholds_are_compared_only_if_both_are_known(y):
    model = logistic()
    with pytest.raises(kc.InputError, match="threshold 0.2, and the other has none"):
        kc.compare(kc.Classifier(model, threshold=0.2), model, X, y)
    with pytest.warns(kc.KerascovWarning, match="threshold 0.2 and the new one at 0.5"):
        change = kc.compare(kc.Classifier(model, threshold=0.2), kc.Classifier(model, threshold=0.5), X, y)
    assert change.worse and change.to_dict()["threshold"] == [0.2, 0.5]


def test_a_file_keeps_its_declaration_and_keras_still_opens_it(tmp_path):
    file, declaration = tmp_path / "model.keras", Declaration(0.2, None, RECIPE)
    logistic().save(file)
    store(declaration, file)
    assert declared(kc.load_model(file)) == declaration
    np.testing.assert_array_equal(keras.saving.load_model(file)(X), logistic()(X))


def test_format_version_1_of_a_declaration_opens(tmp_path):
    shutil.copy(Path(__file__).with_name("declaration_v1.json"), tmp_path / "kerascov.json")
    assert stored_in(tmp_path) == Declaration(0.2, None, RECIPE)


@pytest.mark.parametrize(("text", "message"), [('{"version": 99}', "Upgrade"), ("[", "damaged")])
def test_a_declaration_that_cannot_be_read_is_not_skipped(text, message, tmp_path):
    logistic().save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras", "a") as archive:
        archive.writestr("kerascov.json", text)
    with pytest.raises(kc.InputError, match=message):
        kc.load_model(tmp_path / "model.keras")


def test_an_export_keeps_the_threshold(tmp_path):
    assert stored_in(kc.serving.export(kc.Classifier(logistic(), threshold=0.2), tmp_path)).threshold == 0.2


def test_audits_that_differ_in_threshold_or_recipe_are_not_compared(y, tmp_path):
    def audit(threshold, recipe):
        declare(model := logistic(), Declaration(threshold, None, recipe))
        return kc.Audit.load(kc.audit(model, X, y, THREAT, **BRIEF).save(tmp_path / "audit.json"))

    before = audit(0.2, RECIPE)
    assert before.clean_accuracy == 1
    assert before.compare(audit(0.2, dataclasses.replace(RECIPE.for_white(1), fit=None))).worse is False
    for after, words in (
        (audit(None, RECIPE), "threshold was 0.2 before and 0.5 after"),
        (audit(0.2, dataclasses.replace(RECIPE, std=(1.0,), fit="pad")), "scaling and fit"),
        (audit(0.2, dataclasses.replace(RECIPE, decoder="pillow")), "image decoder"),
    ):
        both = before.compare(after)
        assert both.worse is None and words in " ".join(both.warnings)


def test_format_version_5_has_both_and_version_4_had_the_threshold_in_its_command(tmp_path):
    about = kc.Audit.load(FROZEN / "audit_v5.json").to_dict()["model"]
    assert (about["threshold"], Recipe.from_dict(about["recipe"])) == (0.2, RECIPE)
    stored = json.loads((FROZEN / "audit_v4.json").read_text())
    stored["settings"]["command"] = "kerascov audit model.keras data.csv --threshold 0.3 --time-limit=0"
    (tmp_path / "old.json").write_text(json.dumps(stored))
    assert kc.Audit.load(tmp_path / "old.json").to_dict()["model"]["threshold"] == 0.3
