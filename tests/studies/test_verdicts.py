"""The rules behind the verdicts, against SciPy and against simulated studies whose truth is known."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from kerascov._src.studies import claims, yan
from kerascov._src.studies.claims import Analysis
from kerascov._src.studies.dong import admitted

pytestmark = pytest.mark.long

CELLS = [("a", name) for name in "bcd"]


def study(rng, slopes, parents=8, children=4, shared=0.5):
    """Columns b, c and d follow a by their slopes. Siblings have the share `shared` of each variance in common."""
    own, inherited = rng.normal(size=(parents * children, 4)), rng.normal(size=(parents, 4)).repeat(children, axis=0)
    draws = np.sqrt(1 - shared) * own + np.sqrt(shared) * inherited
    draws[:, 1:] += draws[:, :1] * slopes
    index = pd.MultiIndex.from_product([["m"], range(parents), range(children)], names=["model", "seed", "variant"])
    return pd.DataFrame(draws, index, list("abcd"))


@pytest.mark.parametrize("sizes", [[3, 4, 5], [1] * 4, [1] * 5, [1, 2, 3, 5, 8, 13], [0, 0, 1, 1, 1, 2, 2]])
def test_of_all_choices_of_signs_at_most_a_twentieth_decide_a_ranking_either_way(sizes):
    found = [claims.positive(np.multiply(sizes, signs)) for signs in itertools.product((1, -1), repeat=len(sizes))]
    assert found.count(True) == found.count(False) <= 0.05 * len(found)
    assert (True in found) == (np.count_nonzero(sizes) >= 5)


@pytest.mark.parametrize("count", [9, 15])
def test_a_ranking_is_scipys_permutation_test(count):
    for shift in (-1, 0, 1):
        leads = np.random.default_rng(count).normal(shift, 1, count)
        p = [stats.permutation_test((leads,), np.mean, permutation_type="samples", alternative=side, n_resamples=2**15)
             for side in ("greater", "less")]  # fmt: skip
        assert claims.positive(leads) == (True if p[0].pvalue <= 0.05 else False if p[1].pvalue <= 0.05 else None)


def test_tau_is_scipys_with_ties_and_gaps():
    frame = study(np.random.default_rng(0), [1, -1, 0]).round()
    frame.iloc[::5, 1], frame.iloc[3, 0] = np.nan, np.inf
    known = [frame[list(cell)].replace(np.inf, np.nan).dropna() for cell in CELLS]
    found = claims.intervals(frame, CELLS)
    assert found["tau"].tolist() == pytest.approx([stats.kendalltau(*pairs.T.to_numpy())[0] for pairs in known])
    assert found["n"].tolist() == list(map(len, known))


# Each rule, with a world that is false for its claim and whose signs are random, and one that is true for it.
RULES = {
    "linked": (lambda one, _: claims.linked(one, {CELLS[0]: 1}), 0, [3, 0, 0]),
    "confirmed": (lambda one, _: claims.confirmed(one, CELLS), 0, [3, -3, 0]),
    "opposed": (lambda one, other: claims.opposed(one, other, CELLS), 0, [3, 0, 0]),
    "all_weak": (lambda one, _: claims.all_weak(one, CELLS), 1, [0, 0, 0]),
    "mostly_weak": (lambda one, _: claims.mostly_weak(one, CELLS), 1, [0, 0, 3]),
}


@pytest.mark.parametrize("name", RULES)
def test_random_signs_pass_no_rule_on_correlations(name, monkeypatch):
    """Siblings are alike here, which fools a test that takes them for independent."""
    monkeypatch.setattr(claims, "_RESAMPLES", 40)
    (rule, slope, true_slopes), rng = RULES[name], np.random.default_rng(0)
    found = [rule(*(study(rng, slope * rng.choice((1, -1), 3), shared=0.9) for _ in range(2))) for _ in range(60)]
    assert found.count(True) <= 6  # the 97th percentile, for a rate of 5%
    one, other = (study(rng, side * np.array(true_slopes), parents=30) for side in (1, -1))
    assert rule(one, other) is True
    assert rule(one[:16], other[:16]) is None  # four parents


@pytest.mark.parametrize("count, seeds", [(2, 4), (4, 2), (6, 3)])
def test_architectures_that_line_up_by_chance_are_no_link(count, seeds):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([range(count), range(seeds), range(4)], names=["model", "seed", "variant"])

    def architectures(slope):
        frame = study(rng, [0, 0, 0], count * seeds).set_axis(index) + 3 * rng.normal(size=(count, 4)).repeat(
            4 * seeds, 0
        )
        return frame.assign(b=frame["b"] + slope * frame["a"])

    assert sum(claims.linked(architectures(0), {CELLS[0]: 1}) is not None for _ in range(100)) <= 10  # either sign
    assert claims.linked(architectures(20), {CELLS[0]: 1}) is True


def test_one_strong_cell_contradicts_that_all_are_weak_but_not_that_most_are():
    rng = np.random.default_rng(0)
    frame = study(rng, [0, 0, -4], parents=20)
    assert (claims.all_weak(frame, CELLS), claims.mostly_weak(frame, CELLS)) == (False, True)
    assert claims.linked(frame, {CELLS[2]: 1}) is False
    frame = study(rng, [4, -4, 0], parents=20)
    assert (claims.mostly_weak(frame, CELLS), claims.opposed(frame, frame, CELLS)) == (False, False)


def test_only_the_papers_claims_on_its_own_data_get_a_verdict():
    index = pd.MultiIndex.from_product([["m"], range(5)], names=["model", "seed"])
    low = pd.Series(100.0 * np.arange(5), index)
    for caveat, verdicts in (("", ["reproduced", "contradicted", "undecided"]), ("Other data", ["not comparable"] * 3)):
        out = Analysis("svhn", caveat)
        for high in (low + 1, low - 1, low + np.array([1, 1, 1, 1, -1]), low[:0]):
            out.rank("claim", {"mnist": "1", "svhn": "2"}, high, low)
            out.rank("control", None, high, low)
        assert [one.verdict for one in out.claims] == [*verdicts, "not run"]
        assert [one.answer for one in out.controls] == ["yes", "no", "undecided"]
        assert {one.paper for one in out.claims} == {"2"}


def test_a_control_that_ties_in_five_observations_is_answered_no():
    out, zeros = Analysis(), pd.Series(0.0, pd.MultiIndex.from_product([["m"], range(5)], names=["model", "seed"]))
    for paper, sides in ((None, zeros), (None, zeros[:4]), ("Plots", zeros)):
        out.rank("question", paper, sides, sides)
    assert [one.answer for one in out.controls] == ["no", "undecided"]
    assert out.claims[0].verdict == "undecided"


def test_the_gate_drops_a_model_and_all_that_came_from_it():
    passes = {("a", "none"): 1, ("a", "cw"): 0, ("a", "fgsm"): 1, ("b", "none"): 0, ("b", "cw"): 1}
    rows = [("models", model, 0, variant, 0, "passes_gate", value) for (model, variant), value in passes.items()]
    table = pd.DataFrame(rows, columns=["part", "model", "seed", "variant", "amount", "metric", "value"])
    assert set(admitted(table).index.droplevel(["seed", "amount"])) == {("a", "none"), ("a", "fgsm")}


def test_yans_text_on_the_criteria_is_judged_only_over_pooled_data_sets():
    rng, names = np.random.default_rng(0), ["nc", "kmnc", "tknc", "lsc", "dsc", "nbc", "snac"]
    index = pd.MultiIndex.from_product([list("abcdefghi"), range(12)], names=["model", "seed"])
    shared = rng.normal(size=(108, 2))[:, [0] * 5 + [1] * 2]
    settings = pd.DataFrame(shared + 0.5 * rng.normal(size=(108, 7)), index, names)
    for frame, data_sets, verdicts in (
        (settings, 1, ["not comparable"] * 2),
        (settings, 3, ["reproduced"] * 2),
        (settings.assign(snac=settings["kmnc"]), 3, ["contradicted", "reproduced"]),
    ):
        yan._correlations(out := Analysis("mnist"), frame, names, data_sets)
        assert [one.verdict for one in out.claims[-2:]] == verdicts
    assert len(claims.distinct_runs([settings, settings + 1, settings[:9]])) == 2


def test_a_series_that_trends_is_not_yet_monotone():
    series = [1, 2, 2, 4], [4, 3, 2, 1], [1, 3, 2, 4], [1, 1, 1, 1]
    assert [yan._is_monotone(pd.Series(one)) for one in series] == [True, True, False, False]
