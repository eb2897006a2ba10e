"""Under attack, each metric is taken where it is worst. The truth is a linear model's closed form, or enumeration."""

import itertools

import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import special

import kerascov as kc
from kerascov._src.core.context import RunContext
from kerascov._src.problem.problem import Problem
from kerascov._src.search.evaluation.evaluate import Evaluator
from tests import gallery

pytestmark = pytest.mark.numerical
EPS = 0.05
X = np.random.default_rng(0).uniform(0.3, 0.7, (40, 5)).astype("float32")
CORNERS = X[:, None] + EPS * np.array(list(itertools.product((-1, 1), repeat=5)))


def linear(outputs, activation=None):
    kernel = np.random.default_rng(1).normal(size=(5, outputs))
    model = gallery.sequential((5,), layers.Dense(outputs, activation))
    model.set_weights([kernel, -0.5 * kernel.sum(axis=0)])
    return model, lambda x: (x - 0.5) @ kernel


def begun(model, x, y, threat):
    problem = Problem(model, x, y, threat)
    evaluator = Evaluator(problem, RunContext(None, 0))
    return evaluator, evaluator.predict(problem.whole())


@pytest.mark.parametrize("outputs", [3, 6])
def test_each_error_of_a_regression_is_its_own_worst(outputs):
    model, truth = linear(outputs)
    y = truth(X) + np.random.default_rng(2).normal(0, 0.05, (40, outputs))
    result = kc.evaluate(kc.tasks.Regression(model, 0.3), X, y, kc.Threat(EPS), "quick")
    errors = np.abs(truth(CORNERS) - y[:, None])
    assert [attacked for _, attacked in result.per_output.values()] == pytest.approx(errors.max(1).mean(0), rel=1e-4)
    assert result.metrics["mae"][1] == pytest.approx(errors.mean(2).max(1).mean(), rel=1e-4 if outputs == 3 else 0.01)


def test_a_search_of_records_keeps_the_worst_of_each_output():
    model, truth = linear(2)
    records = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (30, 5)), columns=list("abcde"))
    threat, x = kc.threats.Table(records, {"a": 1, "b": 1}), records.to_numpy()
    tried = np.clip(x[:, None] + [(a, b, 0, 0, 0) for a in (-1, 0, 1) for b in (-1, 0, 1)], x.min(0), x.max(0))
    result = kc.evaluate(kc.tasks.Regression(model, 0.3), records, truth(x), threat)
    errors = np.abs(truth(tried) - truth(x)[:, None])
    assert [attacked for _, attacked in result.per_output.values()] == pytest.approx(errors.max(1).mean(0), rel=1e-4)


def test_each_label_is_wrong_wherever_it_can_be():
    model, truth = linear(6, "sigmoid")
    y = truth(X) > 0
    evaluator, state = begun(kc.tasks.MultiLabel(model), X, y, kc.Threat(EPS))
    evaluator.attack(state, "quick")
    wrong = ((truth(CORNERS) > 0) != y[:, None]).any(axis=1)
    np.testing.assert_array_equal(state.outcome().by_part, np.hstack([y & ~wrong, wrong]))
    np.testing.assert_array_equal(state.outcome().after[:, 6:], (truth(state.record.x) > 0) != y)


def test_two_classes_have_their_worst_scores_even_if_broken_or_proved():
    model, truth = linear(1, "sigmoid")
    y = ((truth(X)[:, 0] > 0) ^ (np.arange(40) % 8 == 0)).astype(int)
    scores = special.expit(truth(CORNERS)[..., 0])
    worst = np.where(y, scores.min(axis=1), scores.max(axis=1))
    evaluator, state = begun(model, X, y, kc.Threat(EPS))
    state.record.proved[np.abs(worst - y) < 0.4] = True
    evaluator.attack(state, "quick")
    evaluator.attack(state, 1, 100, metrics=False)
    np.testing.assert_allclose(state.outcome().after, np.column_stack([y, worst > 0.5, worst]), atol=1e-5)

    evaluator, state = begun(model, X, y, kc.Threat(EPS))
    evaluator.attack(state, "quick", metrics=False)
    np.testing.assert_array_equal(np.isnan(state.outcome().after[:, 2]), state.record.broken)


def test_points_from_elsewhere_are_confined_and_judged():
    model, truth = linear(3, "softmax")
    y = truth(X).argmax(axis=1)
    _, state = begun(model, X, y, kc.Threat(EPS))
    stage = state.try_points(kc.Threat(EPS), np.arange(40), np.zeros_like(X))
    fails = truth(X - EPS).argmax(axis=1) != y
    assert 0 < stage.broken == fails.sum() and (state.record.broken == fails).all()
    np.testing.assert_allclose(state.record.x[fails], X[fails] - EPS, atol=1e-6)
    np.testing.assert_array_equal(state.outcome().after[:, 1], truth(X - EPS).argmax(axis=1))
