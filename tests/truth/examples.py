"""Tests that begin with an explicit example, since Hypothesis's fixed draws change with its version."""

import dataclasses

from hypothesis import example, given

from tests.truth.cases import AXES, Case, cases, draws, seeds
from tests.truth.plants import Plant, plants


def _beginning_with(first, strategy):
    return lambda test: draws(2)(example(first)(given(strategy)(test)))


def any_seed(test):
    return _beginning_with(1, seeds())(test)


def plainest(**imposed):
    case = Case()
    for axis, fitting in AXES.items():
        case = dataclasses.replace(case, **{axis: imposed.get(axis, fitting(case)[0])})
    return case


def any_case(**imposed):
    return _beginning_with(plainest(**imposed), cases(**imposed))


def any_plant(rows=600, rare=40):
    return _beginning_with(Plant(rows=rows, rare=rare), plants((rows,), (rare,)))
