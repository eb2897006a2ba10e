"""The commands against the oracle, on problems saved as a user would save them."""

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import kerascov as kc
from tests.truth import samples
from tests.truth.cases import CLASSIFIERS, cases, draws
from tests.truth.commands import saved_cases
from tests.truth.problems import Problem
from tests.truth.properties import (
    check_clean,
    check_failures,
    check_proved,
    check_robust,
    check_selection,
)

pytestmark = pytest.mark.long

QUICK = ["--time-limit", 0, "--plan", "attacked=200,effort=0,checks=0,curve=0,fuzz=0"]
WITH_WEIGHTS = (None, "two heads", "saturated", "rounding")


@draws(10)
@given(saved_cases())
def test_audit(save, drawn):
    saved = save(*drawn)
    saved.run("audit", *saved.threat, *QUICK, "--out", saved.folder / "audit.json")
    report, truth = kc.Audit.load(saved.folder / "audit.json"), saved.problem.truth
    check_clean(truth, report.clean_accuracy)
    check_robust(truth, report.robust_accuracy, report.undecided)
    check_proved(truth, report.certified_accuracy or 0)


@draws(5)
@given(
    saved_cases(
        kind=("vectors",), task=(*CLASSIFIERS, "regression"), quirk=(None, "two heads", "saturated"), bits=(32, 64)
    )
)
def test_certify(save, drawn):
    saved = save(*drawn)
    figures = saved.run("certify", *saved.threat, "--out", saved.folder / "rows.csv")
    rows = pd.read_csv(saved.folder / "rows.csv")
    check_clean(saved.problem.truth, figures["clean_accuracy"])
    check_proved(saved.problem.truth, figures["certified_accuracy"], rows.certified.to_numpy())


@draws(6)
@given(saved_cases(kind=("images",)))
def test_sweep(save, drawn):
    saved = save(*drawn)
    figures, truth = saved.run("sweep", *saved.threat), saved.problem.truth
    check_clean(truth, figures["clean_accuracy"])
    check_robust(truth, figures["robust_accuracy"], exact=True)
    least, most = (truth.right_under_each(lean).mean() for lean in (-truth.tie, truth.tie))
    assert least - 1e-6 <= figures["mean_accuracy"] <= most + 1e-6


@draws(6)
@given(saved_cases())
def test_compare_finds_a_model_equal_to_itself(save, drawn):
    saved = save(*drawn)
    figures = saved.run("compare", models=2)
    overall = figures["changes"][0]
    assert (overall["inputs"], figures["newly_wrong"], figures["worse"]) == (len(saved.problem.y), [], False)
    check_clean(saved.problem.truth, overall["old"])
    check_clean(saved.problem.truth, overall["new"])


@draws(6)
@given(saved_cases(kind=("vectors", "table", "text")) | saved_cases(kind=("images",), threat="all values"))
def test_fuzz(save, drawn):
    saved = save(*drawn)
    figures = saved.run("fuzz", *saved.threat, "--budget", 600, "--out", saved.folder / "found.npz")
    assert figures["seeds"]["misclassified"] == np.sum(~saved.problem.truth.correct)
    assume(figures["cases"])
    found = kc.fuzzing.Findings.load(saved.folder / "found.npz")
    check_failures(saved.problem, found.x, found.x0)


@draws(5)
@given(saved_cases(task=CLASSIFIERS))
def test_select(save, drawn):
    saved = save(*drawn)
    figures = saved.run("select", "-n", 5, "--out", saved.folder / "chosen.csv")
    at = [int(str(name).removesuffix(".png").split("/")[-1].lstrip("#")) for name in figures["input"]]
    check_selection(saved.problem, at, figures["deep_gini"])


@draws(2)
@given(saved_cases(quirk=WITH_WEIGHTS, rare=False))
def test_harden(save, drawn):
    saved = save(*drawn)
    problem, out = saved.problem, saved.folder / "hardened.keras"
    figures = saved.run(
        "harden", *saved.threat, "--rounds", 1, "--updates", 3, "--out", out, "--validation", saved.data
    )
    check_clean(problem.truth, figures["history"][0]["clean_accuracy"])
    after, best = problem.truth_of(keras.saving.load_model(out)), figures["history"][figures["best_round"]]
    least, most = (after.rule.passes(after.outputs, after.y, lean).mean() for lean in (-after.tie, after.tie))
    assert least - 1e-6 <= best["clean_accuracy"] <= most + 1e-6


@draws(1)
@given(cases(quirk=WITH_WEIGHTS, bits=(32, 64), labels="none"), st.booleans())
def test_an_export_answers_as_predict_does(run, tmp_path_factory, case, by_command):
    """One draw, since each export starts a second process."""
    import tensorflow as tf

    problem, folder = Problem(case), tmp_path_factory.mktemp("export")
    x = samples.fed(case, problem.rows)
    if by_command and case.quirk != "subclassed":
        problem.model.save(folder / "model.keras")
        code, _, err = run("export", folder / "model.keras", folder / "served")
        assert not code, err
    else:
        kc.serving.export(problem.model, folder / "served")
    served = tf.saved_model.load(folder / "served/1")
    (specs,) = served.serve.input_signature
    answers = served.serve(keras.tree.map_structure(lambda value, spec: tf.cast(value, spec.dtype), x, specs))
    np.testing.assert_allclose(keras.tree.flatten(answers)[-1], problem.truth.outputs, atol=problem.truth.tie)
    assert kc.serving.check(problem.judged, x, folder / "served").ok
