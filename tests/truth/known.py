"""Marks for faults that are still to be mended.

Hypothesis's fixed draws change with its version. So each of these tests begins with an explicit example that meets its
fault, and gets to its random draws only once that passes.
"""

import dataclasses

import pytest
from hypothesis import example, given

from tests.truth.cases import AXES, Case, cases, draws, seeds
from tests.truth.plants import Plant, plants


def known(reason, raises=AssertionError):
    """Once the fault is mended, the test fails until this mark is taken off."""
    return pytest.mark.xfail(reason=reason, raises=raises, strict=True)


def _beginning_with(first, strategy):
    return lambda test: draws(2)(example(first)(given(strategy)(test)))


def any_seed(test):
    return _beginning_with(1, seeds())(test)


def any_case(**imposed):
    plainest = Case()
    for axis, fitting in AXES.items():
        plainest = dataclasses.replace(plainest, **{axis: imposed.get(axis, fitting(plainest)[0])})
    return _beginning_with(plainest, cases(**imposed))


def any_plant(rows=600, rare=40):
    return _beginning_with(Plant(rows=rows, rare=rare), plants((rows,), (rare,)))
