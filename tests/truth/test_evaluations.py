"""`evaluate`, `sweep`, the curve and `certify` against the oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerascov as kc
from tests.truth.cases import BALLS, BLACK_BOXES, CLASSIFIERS, PICTURES, TENSORFLOW, cases, draws
from tests.truth.problems import Problem
from tests.truth.properties import check_clean, check_evaluation, check_proved, check_robust, may_refuse

pytestmark = pytest.mark.long

ARRAYS = ("vectors", "images")


@pytest.mark.parametrize("kind", ["vectors", "images", "table", *["text"] * TENSORFLOW])
@draws(6)
@given(st.data())
def test_evaluate(kind, data):
    problem = Problem(data.draw(cases(kind=kind)))
    check_evaluation(problem, kc.evaluate(problem.judged, *problem.data, problem.threat, "quick"))


@pytest.mark.numerical
@draws(3)
@given(cases(kind=("vectors", "table"), quirk=(None, "two heads", "saturated", "subclassed"), bits=(32, 64)))
def test_the_same_truth_holds_on_each_backend(case):
    problem = Problem(case)
    check_evaluation(problem, kc.evaluate(problem.judged, *problem.data, problem.threat, "quick"))


@draws(5)
@given(cases())
def test_the_standard_attacks_leave_few_inputs_that_the_oracle_breaks(case):
    problem = Problem(case)
    result = kc.evaluate(problem.judged, *problem.data, problem.threat)
    check_evaluation(problem, result)
    truth = problem.truth
    missed = result.robust.sum() - (truth.correct & ~truth.broken).sum()
    # The docs promise that one edit of a short text is searched in full.
    assert missed <= (0 if case.kind == "text" else 2 + truth.broken.sum() // 4)


@draws(5)
@given(cases(kind="images", threat=PICTURES))
def test_sweep(case):
    problem = Problem(case)
    table, truth = kc.sweep(problem.judged, *problem.data, problem.threat), problem.truth
    check_clean(truth, table.clean_accuracy)
    check_robust(truth, table.robust_accuracy, exact=True)
    # Sorted, since the order of the variations is not promised.
    least, most = (np.sort(truth.right_under_each(lean).mean(1)) for lean in (-truth.tie, truth.tie))
    assert np.all((least - 1e-6 <= np.sort(table.accuracy)) & (np.sort(table.accuracy) <= most + 1e-6))
    assert table.mean_accuracy == pytest.approx(np.mean(table.accuracy))


@draws(4)
@given(cases(kind=ARRAYS, threat=("linf", "l2", "bounded")), st.booleans())
def test_the_curve(case, fmn):
    problem, shares = Problem(case), [0.25, 1]
    attacks = "fmn" if fmn and case.task in CLASSIFIERS and case.quirk not in BLACK_BOXES else "quick"
    eps = [share * problem.eps for share in shares]
    curve = kc.robustness_curve(problem.judged, *problem.data, problem.threat, eps, attacks)
    check_clean(problem.truth, curve.clean_accuracy)
    for share, accuracy, undecided in zip(shares, curve.robust_accuracy, curve.undecided, strict=True):
        check_robust(problem.truth_of(share=share), accuracy, undecided)


def cannot_be_bounded(case):
    """What docs/certification.md says is refused."""
    unknown_layers = case.quirk in ("subclassed", "rounding", *BLACK_BOXES)
    return unknown_layers or case.bits == 16 or case.task in ("multi-label", "segmentation")


@draws(6)
@given(cases(kind=ARRAYS, threat=BALLS, task=(*CLASSIFIERS, "regression")), st.sampled_from(["auto", "ibp", "crown"]))
def test_no_proved_input_breaks(case, method):
    problem = Problem(case)
    with may_refuse(cannot_be_bounded(case)):
        proof = kc.certify(problem.judged, *problem.data, problem.threat, method)
    check_clean(problem.truth, proof.clean_accuracy)
    check_proved(problem.truth, proof.certified_accuracy, proof.certified if problem.ordered else None)

    result = kc.evaluate(problem.judged, *problem.data, problem.threat, "quick", certify=True)
    check_evaluation(problem, result)
    check_proved(problem.truth, result.certified_accuracy, result.certified if problem.ordered else None)
