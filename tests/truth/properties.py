"""What every entry point's figures and failures must satisfy."""

import contextlib

import numpy as np
import pytest
from hypothesis import reject

import kerascov as kc
from tests.truth import oracle


def or_refuses():
    """For data that is ambiguous, where a refusal is as good as the right figure."""
    return contextlib.suppress(kc.InputError)


@contextlib.contextmanager
def may_refuse(documented):
    """A refusal is a failure, unless the docs name it. The draw then shows nothing, and another takes its place."""
    try:
        yield
    except kc.InputError:
        if not documented:
            raise
        reject()


def check_clean(truth, accuracy):
    assert accuracy == pytest.approx(truth.correct.mean(), abs=1e-6), "the clean accuracy is not that of predict"


def check_robust(truth, accuracy, undecided=0, exact=False):
    """An exact figure is the oracle's. Any other may miss a few of the inputs that plainly break."""
    survivors = round(np.nan_to_num(accuracy) * len(truth.y))
    doubtful = 0 if truth.changes.complete else 1  # a failure may lie between the points of a grid
    assert survivors + undecided >= truth.robust.sum() - doubtful, "inputs that nothing breaks are not called robust"
    broken = (truth.broken if exact else truth.plainly_broken).sum()
    missed = 0 if exact else 2 + broken // 4
    assert survivors <= truth.correct.sum() - broken + missed, "inputs that the oracle breaks are called robust"


def check_proved(truth, accuracy, certified=None):
    assert round(accuracy * len(truth.y)) <= (truth.correct & ~truth.broken).sum(), "more is proved than is true"
    if certified is not None:
        assert np.mean(certified) == pytest.approx(accuracy)
        assert not np.any(certified & (truth.broken | ~truth.correct)), "a proved input breaks"


def places(problem, x0):
    """Where each of these clean inputs is in the user's data."""
    if problem.case.kind == "table":
        x0, rows = (one[["age", "amount", "sort"]].astype({"amount": "float32"}) for one in (x0, problem.rows))
    else:
        x0, rows = (one if one.dtype == object else np.float32(one) for one in (x0, problem.rows))
    x0, rows = (np.asarray(one).reshape(len(one), -1) for one in (x0, rows))
    same = (x0[:, None] == rows) | ((x0 != x0)[:, None] & (rows != rows))
    assert same.all(2).any(1).all(), "a clean input of the result is not among the user's"
    return same.all(2).argmax(1)


def check_failures(problem, x, x0, which=None, bounded=True):
    """The rows `which` of x fail in `predict`, under the user's label for x0, and are changes that are allowed."""
    x, x0 = problem.as_rows(x), problem.as_rows(x0)
    if which is not None:
        x, x0 = (oracle.take(one, np.flatnonzero(which)) for one in (x, x0))
    if not len(x):
        return
    at = places(problem, x0)
    assert problem.truth.may_fail(x, problem.y[at]).all(), "a failure does not replay"
    if bounded:
        assert problem.truth.changes.allows(x, oracle.take(problem.rows, at)).all(), "a failure breaks its threat"


def check_evaluation(problem, result):
    truth = problem.truth
    assert result.inputs == len(truth.y)
    check_clean(truth, result.clean_accuracy)
    check_robust(truth, result.robust_accuracy, result.undecided, exact=result.exhaustive)
    if problem.ordered:
        assert result.correct.tolist() == truth.correct.tolist()
    if result.undecided < truth.correct.sum():
        assert result.robust.mean() == pytest.approx(result.robust_accuracy)
    _check_metrics(truth, result)
    # An undecided input is not robust and has no failure either.
    lost = (result.correct & ~result.robust)[result.indices]
    if lost.any():
        x, x0 = problem.as_rows(result.x), problem.as_rows(result.x0)
        fails = truth.may_fail(x, truth.y[places(problem, x0)])
        assert (lost & ~fails).sum() <= result.undecided, "a failure does not replay"
        check_failures(problem, result.x, result.x0, lost & fails)


def _check_metrics(truth, result):
    task, answers, y = truth.rule.task, truth.rule.answers(truth.outputs), truth.y
    if task == "regression":
        assert result.metrics["mae"][0] == pytest.approx(np.abs(answers - y).mean(), abs=truth.tie)
    elif task == "multi-label":
        assert result.metrics["f1"][0] == pytest.approx(2 * (answers & y).sum() / (answers.sum() + y.sum()))
    elif task == "segmentation":
        assert result.metrics["pixel_accuracy"][0] == pytest.approx(np.mean(answers == y))
    else:
        recalls = {label: truth.correct[y == label].mean() for label in set(y.tolist())}
        assert result.clean_per_class == pytest.approx(recalls)
        assert result.metrics["balanced_accuracy"][0] == pytest.approx(np.mean(list(recalls.values())))


def check_selection(problem, at, scores, by="deep_gini"):
    """The inputs at these places have these scores, and no other input has a higher one."""
    truth = problem.truth
    expected = oracle.doubt(truth.outputs, problem.case.task, by)
    np.testing.assert_allclose(scores, expected[at], atol=5 * truth.tie)
    assert len(set(at)) == len(at)
    assert np.delete(expected, at).max() <= expected[at].min() + 5 * truth.tie
