"""Each failure that an attack or a fuzzer reports replays through `predict`, and obeys its threat."""

import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import kerascov as kc
from kerascov import attacks, fuzzing
from tests.truth.cases import BALLS, BLACK_BOXES, CLASSIFIERS, PICTURES, cases, draws
from tests.truth.problems import Problem
from tests.truth.properties import check_failures, check_robust, places

pytestmark = pytest.mark.long


def far_outside(model, x, y):
    return x + 1e3 * np.abs(x).max() * np.random.default_rng(0).normal(size=x.shape)


def jitter(x, rng):
    return x + rng.normal(0, x.std() + 1e-9, x.shape)


def has_gradients(case):
    return case.threat in (*BALLS, "amounts") and case.quirk not in BLACK_BOXES


def has_classes_and_gradients(case):
    return case.threat in BALLS and has_gradients(case) and case.task in CLASSIFIERS


def has_neurons(case):
    """A linear model has no hidden layer to cover."""
    return case.threat in BALLS and has_gradients(case) and case.body != "linear"


# Each method with the cases that the docs say it takes.
ATTACKS = {
    "FGSM": (attacks.FGSM, has_gradients),
    "BIM": (attacks.BIM, has_gradients),
    "PGD": (lambda threat: attacks.PGD(threat, 10, restarts=2), has_gradients),
    "APGD": (lambda threat: attacks.APGD(threat, 20), has_gradients),
    "ODI": (lambda threat: attacks.ODI(threat, 12), has_classes_and_gradients),
    "targeted APGD": (lambda threat: attacks.APGD(threat, 10, loss="targeted"), has_classes_and_gradients),
    "FMN": (lambda threat: attacks.FMN(threat, steps=20), has_classes_and_gradients),
    "CW": (
        lambda threat: attacks.CW(threat, 20, rounds=3, learning_rate=0.1, initial_constant=1),
        lambda case: has_classes_and_gradients(case) and case.threat == "l2" and case.kind == "images",
    ),
    "JSMA": (attacks.JSMA, lambda case: has_classes_and_gradients(case) and case.kind == "images"),
    "Square": (lambda threat: attacks.Square(threat, 50), lambda case: case.kind == "images" and case.threat in BALLS),
    "RandomSearch": (lambda threat: attacks.RandomSearch(threat, 50), lambda case: case.threat in BALLS),
    "from_function": (
        lambda threat: attacks.from_function(far_outside, threat),
        lambda case: case.threat in BALLS and has_gradients(case),
    ),
    "RandomDraws": (lambda threat: attacks.RandomDraws(threat, 20), lambda case: True),
    "Exhaustive": (attacks.Exhaustive, lambda case: case.threat in PICTURES),
    "TableSearch": (attacks.TableSearch, lambda case: case.kind == "table"),
    "TextSearch": (attacks.TextSearch, lambda case: case.kind == "text"),
}
FUZZERS = {
    "RandomNoise": (fuzzing.RandomNoise, lambda case: True),
    "FOLFuzz": (fuzzing.FOLFuzz, has_gradients),
    "DLFuzz": (fuzzing.DLFuzz, has_neurons),
    "ADAPT": (fuzzing.ADAPT, has_neurons),
    "MutationFuzzer": (lambda threat: fuzzing.MutationFuzzer(jitter, threat), has_neurons),
    "DeepHunter": (
        lambda threat: fuzzing.DeepHunter(threat, transforms=["brightness", "noise"]),
        lambda case: has_neurons(case) and case.kind == "images",
    ),
}


@st.composite
def searches(draw, methods):
    """A case, and up to three of the methods that take it."""
    case = draw(cases(kind=draw(st.sampled_from([("vectors", "images"), ("vectors", "images", "table", "text")]))))
    fitting = [name for name, (_, takes) in methods.items() if takes(case)]
    return case, draw(st.permutations(fitting))[:3]


@draws(12)
@given(searches(ATTACKS))
def test_attacks(search):
    case, names = search
    problem = Problem(case)
    truth = problem.truth
    for name in names:
        found = ATTACKS[name][0](problem.threat)(problem.judged, *problem.data)
        at = places(problem, problem.as_rows(found.x0))
        assert sorted(at) == list(range(len(truth.y))), "each input has one row"
        assert found.clean_error.tolist() == (~truth.correct[at]).tolist()
        check_failures(problem, found.x, found.x0, found.success)
        assert truth.may_pass(problem.as_rows(found.x), truth.y[at])[~found.success].all(), "a failure is not reported"
        if name in ("Exhaustive", "TextSearch"):
            check_robust(truth, np.mean(~found.success & ~found.clean_error), exact=True)


@draws(10)
@given(searches(FUZZERS))
def test_fuzzers(search):
    case, names = search
    problem = Problem(case)
    assume(problem.truth.plainly_broken.any())
    for name in names:
        fuzzer = FUZZERS[name][0](problem.threat)
        found = fuzzer(problem.judged, *problem.data, budget=20 * len(problem.y), verbose=False)
        assert found.seeds["misclassified"] == np.sum(~problem.truth.correct)
        check_failures(problem, found.x, found.x0)
        if len(found.y) and problem.ordered:
            assert found.seed_index.tolist() == places(problem, problem.as_rows(found.x0)).tolist()


@draws(2)
@given(cases(kind="images", threat="all values", task=CLASSIFIERS, quirk=(None, "subclassed"), body=("relu", "tanh")))
def test_deepxplore_and_the_misclassification_rate(case):
    problem = Problem(case)
    other = Problem(dataclasses.replace(case, seed=case.seed + 1))
    fuzzer = fuzzing.DeepXplore([other.judged], problem.threat, constraint=None)
    found = fuzzer(problem.judged, *problem.data, budget=500, verbose=False)
    check_failures(problem, found.x, found.x0)

    found = attacks.FGSM(problem.threat)(problem.judged, *problem.data)
    fails = problem.truth.may_fail(found.x, found.y).mean(), 1 - problem.truth.may_pass(found.x, found.y).mean()
    assert kc.metrics.attack(problem.judged, found).mr == pytest.approx(np.mean(fails), abs=np.ptp(fails) / 2 + 1e-6)
