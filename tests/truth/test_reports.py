"""`audit`, `compare`, `select`, `harden`, the callback and the guard against the oracle."""

import dataclasses

import keras
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import kerascov as kc
from tests.truth import samples
from tests.truth.cases import CLASSIFIERS, cases, draws
from tests.truth.problems import Problem
from tests.truth.properties import check_clean, check_proved, check_robust, check_selection, places

pytestmark = pytest.mark.long

WITH_WEIGHTS = (None, "two heads", "subclassed", "saturated", "rounding")
READ_TWICE = ("plain", "frame", "dataset", "shuffled", "own index", "columns reversed")
LOSSES = {"regression": "mse", "binary": "binary_crossentropy", "multi-label": "binary_crossentropy"}


def most_undecided(problem):
    """For a result that does not count them. Any input may lack a gradient if the model has flat parts."""
    case = problem.case
    flat = case.quirk in ("rounding", "saturated") or case.body == "relu" or case.bits == 16
    return len(problem.y) if flat and not problem.truth.changes.complete else 0


@draws(8)
@given(cases())
def test_audit(case):
    problem = Problem(case)
    plan = {"attacked": 200, "effort": 0, "checks": 0, "curve": 0, "fuzz": 100}
    report = kc.audit(problem.judged, *problem.data, problem.threat, plan=plan, time_limit=None)
    truth = problem.truth
    check_clean(truth, report.clean_accuracy)
    check_robust(truth, report.robust_accuracy, report.undecided)
    check_proved(truth, report.certified_accuracy or 0)
    if case.task in CLASSIFIERS:
        seen = {int(row.name): row.clean for row in report.classes.itertuples() if row.inputs}
        assert seen == pytest.approx({label: truth.correct[truth.y == label].mean() for label in set(truth.y.tolist())})


@draws(6)
@given(cases(labels=("numbers", "one-hot")))
def test_compare(case):
    old, new = Problem(case), Problem(case)
    if case.quirk == "litert":
        new.litert, new.case = None, dataclasses.replace(case, quirk=None)
    *others, bias = new.head.get_weights()
    new.head.set_weights([*others, bias + np.linspace(0.5, -0.5, len(bias))])
    before, after = old.truth, new.truth_of()
    assume(after.may_fail(new.rows, new.y).tolist() == (~after.may_pass(new.rows, new.y)).tolist())

    change = kc.compare(old.judged, new.judged, *old.data, old.threat)
    lost, gained = np.flatnonzero(before.correct & ~after.correct), np.flatnonzero(after.correct & ~before.correct)
    assert (len(change.newly_wrong), len(change.newly_right)) == (len(lost), len(gained))
    if old.ordered:
        assert (sorted(change.newly_wrong), sorted(change.newly_right)) == (list(lost), list(gained))
    if case.task in CLASSIFIERS:
        effects = kc.metrics.defence(old.judged, new.judged, *old.data)
        assert (effects.csr, effects.crr) == pytest.approx((len(lost) / len(old.y), len(gained) / len(old.y)))
    frame = change.to_frame()
    clean, attacked = frame[frame["class"] == "all"].iloc[:2].to_dict("records")
    for side, truth in (("old", before), ("new", after)):
        check_clean(truth, clean[side])
        check_robust(truth, attacked[side], most_undecided(old))


@draws(8)
@given(cases(task=("binary", "softmax", "logits")), st.sampled_from(["deep_gini", "entropy", "margin"]))
def test_select(case, by):
    problem = Problem(case)
    chosen = kc.selection.select(problem.judged, problem.packed, 5, by)
    at = places(problem, problem.as_rows(chosen.x))
    check_selection(problem, at, chosen.scores, by)
    if problem.ordered:
        assert chosen.indices.tolist() == at.tolist()
    if case.labels != "none":
        assert np.array_equal(chosen.y.argmax(1) if case.labels == "one-hot" else chosen.y, problem.y[at])


@draws(4)
@given(cases(quirk=WITH_WEIGHTS, labels=("numbers", "one-hot"), rare=False))
def test_harden(case):
    problem = Problem(case)
    weights = problem.model.get_weights()
    optimizer = keras.optimizers.Adam(0.01)
    options = {"rounds": 1, "updates": 3, "optimizer": optimizer, "verbose": False}
    done = kc.harden(problem.judged, problem.packed, problem.packed, problem.threat, **options)
    np.testing.assert_equal(problem.model.get_weights(), weights)
    check_clean(problem.truth, done.history[0].clean_accuracy)
    after = problem.truth_of(done.model)
    least, most = (after.rule.passes(after.outputs, after.y, lean).mean() for lean in (-after.tie, after.tie))
    assert least - 1e-6 <= done.clean_accuracy <= most + 1e-6
    check_robust(after, done.robust_accuracy, most_undecided(problem))


@draws(4)
@given(cases(quirk=WITH_WEIGHTS, labels=("numbers", "one-hot"), form=READ_TWICE))
def test_the_callback(case):
    problem = Problem(case)
    model, loss = problem.model, LOSSES.get(case.task, "sparse_categorical_crossentropy")
    model.compile(keras.optimizers.SGD(0.0), [None, loss] if case.quirk == "two heads" else loss, run_eagerly=True)
    wrapper = None if problem.judged is model else problem.judged
    watch = kc.callbacks.Robustness(problem.packed, problem.threat, classifier=wrapper)
    y = [problem.y] * 2 if case.quirk == "two heads" else problem.y
    logs = model.fit(samples.fed(case, problem.rows), y, batch_size=200, callbacks=[watch], verbose=0).history
    check_robust(problem.truth_of(), logs["robust_accuracy"][0], most_undecided(problem))


@draws(4)
@given(cases(quirk=WITH_WEIGHTS, labels="none"))
def test_a_guard_leaves_the_prediction_as_it_is(case):
    problem = Problem(case)
    assume(len(problem.y) >= 20)  # the fewest that can set this rate
    guarded = kc.serving.guard(problem.judged, problem.data[0], false_alarm_rate=0.1)
    outputs = guarded.predict(samples.fed(case, problem.rows), verbose=0)
    prediction = keras.tree.flatten(outputs["prediction"])[-1]
    np.testing.assert_allclose(np.float64(prediction), problem.truth.outputs, atol=problem.truth.tie)
    # These very rows set its limits.
    assert outputs["accepted"].mean() >= 0.7
