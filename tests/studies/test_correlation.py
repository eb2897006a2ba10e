import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerascov as kc
from kerascov.studies import correlate, differences

pytestmark = pytest.mark.long

WORKED = {"x": [1, 2, 3, 4, 5], "y": [1, 3, 2, 4, 4]}


@pytest.mark.parametrize(
    ("method", "r", "p"),
    [("kendall", 0.737865, 0.076974), ("spearman", 0.872082, 0.053854), ("pearson", 0.848875, 0.068904)],
)
def test_the_worked_example(method, r, p):
    (cell,) = correlate(WORKED, "x", "y", method).to_frame().itertuples()
    assert (cell.r, cell.p) == pytest.approx((r, p), abs=1e-6)
    assert (cell.n, cell.mark, cell.strength) == (5, "X", "high")
    assert correlate(WORKED, "x", "y", method, alpha=0.1).marks.loc["x", "y"] == ""


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=3, max_size=12))
def test_kendall_is_tau_b_by_counting_pairs(points):
    signs = np.sign([np.subtract(a, b) for a, b in itertools.combinations(points, 2)])
    untied = np.abs(signs).sum(axis=0).prod()
    expected = signs.prod(axis=1).sum() / np.sqrt(untied) if untied else np.nan
    assert correlate(pd.DataFrame(points, columns=["a", "b"])).r.loc["a", "b"] == pytest.approx(expected, nan_ok=True)


def test_missing_values_are_dropped_cell_by_cell_and_undefined_cells_are_marked():
    table = {**WORKED, "gappy": [1, np.nan, 3, np.inf, 5], "flat": [2] * 5, "short": [1, 2, None, None, None]}
    found = correlate(table, "x", ["y", "gappy", "flat", "short"])
    assert found.n.loc["x"].tolist() == [5, 3, 5, 2]
    assert found.marks.loc["x"].tolist() == ["X", "X", "?", "?"]
    assert [text.get_text() for text in found.plot().axes[0].texts] == ["0.74X", "1.00X", "?", "?"]


def test_holm_counts_each_distinct_pair_once():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30, 1)) * [1, 1, 0.4] + rng.normal(size=(30, 3)), columns=list("abc"))
    upper = np.triu_indices(3, 1)
    plain, adjusted = (np.sort(correlate(table, holm=holm).p.to_numpy()[upper]) for holm in (False, True))
    assert adjusted == pytest.approx(np.maximum.accumulate(np.minimum(plain * [3, 2, 1], 1)))


@pytest.mark.parametrize(
    ("r", "grade"), [(0.39, "low"), (-0.4, "moderate"), (0.7, "moderate"), (0.9, "high"), (-0.91, "very high")]
)
def test_guilfords_scale(r, grade):
    a, other = np.array([1, -1, 0, 0]), np.array([0, 0, 1, -1])
    found = correlate({"a": a, "b": r * a + np.sqrt(1 - r * r) * other}, method="pearson")
    assert found.strength.loc["a", "b"] == grade


def test_differences_are_after_minus_before_within_each_group():
    table = {"model": list("abab"), "how": ["none", "fgsm", "fgsm", "none"], "nc": [0.5, 0.9, 0.75, 1.0]}
    assert differences(table, "model", "how", "none").set_index("model")["nc"].to_dict() == pytest.approx(
        {"a": 0.25, "b": -0.1}
    )
    with pytest.raises(kc.InputError, match="exactly one row"):
        differences(table, "model", "how", "plain")


def test_bad_tables_are_refused():
    for message, arguments in {
        "no column 'z'": (WORKED, "z"),
        "columns of numbers": ({"name": list("abc")},),
        "equally long": ({"a": [1], "b": [1, 2]},),
        "kendall": (WORKED, None, None, "tau"),
    }.items():
        with pytest.raises(kc.InputError, match=message):
            correlate(*arguments)
