import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import kerascov as kc
from kerascov import selection
from kerascov._src.problem import data
from tests import gallery

pytestmark = pytest.mark.numerical
POINTS = np.array([[0.6, 0.4], [0.55, 0.45], [0.5, 0.5]], "float32")
SEEDS, Y = POINTS[[0, 0, 0]], [0, 0, 0]
LINF, L2 = kc.Threat(0.1), kc.Threat(0.1, "l2")


def test_scores_worked_examples(toy):
    def close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    close(selection.zol(toy, POINTS, Y), [0.680270, 0.811449, 0.958020])
    close(selection.fol(toy, POINTS, Y, LINF, x0=SEEDS), [0.246760, 0.138947, 0])
    close(selection.fol(toy, POINTS, Y, L2, x0=SEEDS), [0.174695, 0.196736, 0.218173])
    close(selection.fol(toy, POINTS[:2], Y[:2], L2, x0=SEEDS[:2], exact=True), [0.174695, 0.057789])
    close(selection.deep_gini(toy, POINTS[:1]), [0.614392])
    close(selection.entropy(toy, POINTS[:1]), [stats.entropy([0.506480, 0.186324, 0.307196])])
    close(selection.margin(toy, POINTS[:1]), [1 - (0.506480 - 0.307196)])
    with pytest.raises(kc.InputError, match="Case 2 .* outside the threat"):
        selection.fol(toy, POINTS, Y, L2, x0=SEEDS, exact=True)


def test_confident_cases_keep_their_order_unless_clipped(toy):
    x, threat = np.array([[20.0, 0], [25, 0], [30, 0]], "float32"), kc.Threat(0.1, bounds=(0, 30))
    kernel, bias = toy.get_weights()
    p = special.softmax(x.astype(float) @ kernel + bias, axis=1)
    gradient = p[:, 1:] @ (kernel[:, 1:] - kernel[:, :1]).T
    np.testing.assert_allclose(selection.fol(toy, x, Y, threat), 0.1 * np.abs(gradient).sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(selection.deep_gini(toy, x), 2 * p[:, 1:].sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(selection.zol(toy, x, [1, 1, 1], clipped=True), 16.118, atol=1e-3)
    assert not selection.fol(toy, x, [1, 1, 1], threat, clipped=True).any()


def test_select_with_clipping_puts_the_surest_failure_at_the_low_end(toy):
    # Against label 1 the losses are about 3, 9 and 60. On logits, FOL rises with them.
    pool, threat = (np.array([[1.0, 0], [3, 0], [20, 0]], "float32"), [1, 1, 1]), kc.Threat(0.1, bounds=(0, 30))
    plain, clipped = (selection.select(toy, pool, 2, "fol", threat=threat, clipped=on) for on in (False, True))
    assert (plain.indices.tolist(), clipped.indices.tolist(), clipped.scores[1]) == ([2, 0], [1, 2], 0)
    assert selection.select(toy, pool, 1, "zol", clipped=True).scores == pytest.approx([-np.log(1e-7)])
    with pytest.raises(kc.InputError, match="Only FOL and ZOL"):
        selection.select(toy, pool, 1, "deep_gini", clipped=True)


def test_strategies_worked_example():
    fol = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 2.5, 4]
    assert set(selection.be_st(fol, 4)) == {0, 1, 6, 7}
    assert selection.be_st(fol, 1).tolist() == [7]
    draws = [set(selection.km_st(fol, 4, seed=seed)) for seed in range(30)]
    assert all({6, 7} < draw for draw in draws)
    assert set.union(*draws) == set(range(8))
    assert selection.top([1, 3, 3, 2], 3).tolist() == [1, 2, 3]


@given(scores=st.lists(st.integers(0, 4), max_size=30), share=st.floats(0, 1))
def test_every_strategy_returns_exactly_n_distinct_cases(scores, share):
    n = round(share * len(scores))
    for strategy in (selection.top, selection.be_st, selection.km_st, selection.random):
        chosen = strategy(scores, n).tolist()
        assert len(chosen) == len(set(chosen) & set(range(len(scores)))) == n
        assert chosen == strategy(scores, n).tolist()
        with pytest.raises(kc.InputError, match=f"pool of {len(scores)}"):
            strategy(scores, len(scores) + 1)


@pytest.mark.parametrize(("by", "strategy"), [("fol", "be_st"), ("zol", "top")])
def test_ties_are_drawn_by_the_seed_from_the_whole_pool(by, strategy, toy, monkeypatch):
    monkeypatch.setattr(data, "_MOST_ROWS_PER_CHUNK", 32)
    pool, threat = (np.tile(np.float32([20, 0]), (200, 1)), np.repeat([1, 2], 100)), kc.Threat(0.1, bounds=(0, 30))
    one, other = (selection.select(toy, pool, 20, by, strategy, threat, clipped=True, seed=seed) for seed in (0, 1))
    assert set(one.y[:10]) == set(one.y[10:]) == {1, 2}
    assert set(one.indices) != set(other.indices)
    assert other.indices.tolist() == getattr(selection, strategy)(np.zeros(200), 20, seed=1).tolist()
    assert selection.be_st(np.zeros(200), 4, seed=None).tolist() == [0, 1, 2, 3]


def test_a_nan_score_is_refused():
    with pytest.raises(kc.InputError, match="case 1 is NaN"):
        selection.top([0, np.nan], 1)


@pytest.mark.parametrize("strategy", ["top", "be_st", "km_st", "random"])
@pytest.mark.slow_on_jax
def test_select_in_chunks_equals_the_strategy_on_all_scores(strategy, trained, fashion, monkeypatch):
    monkeypatch.setattr(data, "_MOST_ROWS_PER_CHUNK", 64)
    found = kc.attacks.FGSM(LINF, random_start=True)(trained, *(array[:200] for array in fashion[1]))
    scores = selection.fol(trained, found.x, found.y, LINF, x0=found.x0)
    chosen, expected = selection.select(trained, found, 11, "fol", strategy), getattr(selection, strategy)(scores, 11)
    for name in ("x", "y", "x0"):
        np.testing.assert_array_equal(getattr(chosen, name), getattr(found, name)[expected])
    np.testing.assert_array_equal(chosen.scores, scores[expected])
    if strategy == "km_st":
        assert chosen.per_section == tuple(np.histogram(scores, 4)[0])


@pytest.mark.parametrize("by", ["zol", "dsa"])
def test_a_shuffling_dataset_gives_the_samples_themselves(by, trained, fashion):
    (x, y), reference = (array[:100] for array in fashion[1]), fashion[0][0][:300]
    shuffled = gallery.dataset(x, y).unbatch().shuffle(100).batch(16)
    chosen = selection.select(trained, shuffled, 7, by, reference=reference)
    scores = selection.zol(trained, x, y) if by == "zol" else kc.surprise.score(trained, x, reference=reference)
    np.testing.assert_array_equal(chosen.x, x[np.argsort(-scores)[:7]])
    np.testing.assert_array_equal(chosen.y, y[np.argsort(-scores)[:7]])


def test_a_list_of_rows_is_a_pool_and_surprise_pays_for_its_reference(toy):
    x = np.random.default_rng(0).random((40, 2), dtype="float32")
    np.testing.assert_array_equal(selection.select(toy, list(x), 10).x, selection.select(toy, x, 10).x)
    assert selection.select(toy, x[:15], 3, by="dsa", reference=x).cost.forward == 55
