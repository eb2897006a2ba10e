"""Nothing changes when the same problem is told in another way, or solved on a slower machine."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerascov as kc
from tests.truth.cases import CLASSIFIERS, PICTURES, cases, draws
from tests.truth.clock import slowed
from tests.truth.problems import Problem

pytestmark = pytest.mark.long

SMOOTH = (None, "two heads", "subclassed")
# A random search may differ on a hard input when its draws differ. These problems have one answer, which is found.
exact_cases = st.one_of(
    cases(kind="vectors", threat=("linf", "uneven"), task="binary", body="linear", quirk=SMOOTH, form="plain"),
    cases(kind="images", threat=PICTURES, form="plain"),
    cases(kind="table", threat="whole numbers", form="plain"),
)


@st.composite
def retellings(draw):
    """Two cases that say the same, and a batch size for the second."""
    case = draw(exact_cases)
    other = {"rows_reversed": draw(st.booleans())}
    if case.task in CLASSIFIERS:
        other["classes_reversed"] = draw(st.booleans())
    if case.kind != "images":
        other["size"] = draw(st.sampled_from([case.size, 1e-6, 1e9]))
    if case.inputs == "named":
        other["form"] = draw(st.sampled_from(["plain", "columns reversed"]))
    return case, dataclasses.replace(case, **other), draw(st.sampled_from([None, 1, 7]))


def verdicts(problem, batch_size=None):
    """By each input's own number, for those that are no close call."""
    result = kc.evaluate(problem.judged, *problem.data, problem.threat, "quick", batch_size=batch_size)
    plain = problem.truth.robust | problem.truth.broken | ~problem.truth.correct
    return {int(problem.ids[at]): (result.correct[at], result.robust[at]) for at in np.flatnonzero(plain)}


@draws(8)
@given(retellings())
def test_order_units_numbering_and_batch_size_change_no_verdict(retelling):
    case, other, batch_size = retelling
    first, second = verdicts(Problem(case)), verdicts(Problem(other), batch_size)
    both = first.keys() & second.keys()
    assert len(both) >= len(first) / 2
    assert {row: first[row] for row in both} == {row: second[row] for row in both}


@draws(3)
@given(cases(form=("plain", "frame", "dataset")))
def test_a_slower_clock_changes_no_figure_that_has_no_time_limit(case):
    problem = Problem(case)

    def figures():
        result = kc.evaluate(problem.judged, *problem.data, problem.threat, "quick")
        report = kc.audit(
            problem.judged, *problem.data, problem.threat, plan={"effort": 1, "fuzz": 40}, time_limit=None
        )
        return result.robust, result.undecided, report.robust_accuracy, report.plan

    usual = figures()
    with slowed():
        np.testing.assert_equal(figures(), usual)
