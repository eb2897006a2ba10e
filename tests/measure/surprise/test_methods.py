import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import gaussian_kde

import kerascov as kc
from kerascov.surprise import DSA, LSA, MDSA

TRACES = np.array([[0, 0], [2, 0], [0, 2], [2, 2], [5, 0], [6, 1], [5, 3]])
CLASSES = np.array([0, 0, 0, 0, 1, 1, 1])


def blobs(count, seed, features=6):
    random = np.random.default_rng(seed)
    classes = random.integers(0, 3, count)
    mixing = np.random.default_rng(9).normal(size=(features, features))
    return random.normal(size=(count, features)) @ mixing + classes[:, None], classes


def plain_dsa(traces, classes, queries, predicted, anchor="neighbor"):
    same = predicted[:, None] == classes
    distances = np.where(same, cdist(queries, traces), np.inf)
    anchors = traces[distances.argmin(axis=1)] if anchor == "neighbor" else queries
    return distances.min(axis=1) / np.where(same, np.inf, cdist(anchors, traces)).min(axis=1)


@pytest.mark.parametrize(
    ("method", "expected"),
    [(LSA(), 3.548099), (DSA(), 1 / 3), (DSA("input"), 1 / 2), (MDSA(), 2.236068), (MDSA(squared=True), 5)],
)
def test_worked_example(method, expected):
    assert method.adapt(TRACES, CLASSES).score([[3, 0]], [0]) == pytest.approx([expected])


@pytest.mark.parametrize("anchor", ["neighbor", "input"])
@pytest.mark.parametrize("form", ["plain", "far from zero", "tiny", "huge", "outlier", "tied"])
def test_dsa_is_exact_where_float32_products_are_not(form, anchor):
    (traces, classes), (queries, predicted) = blobs(4000, 0), blobs(600, 1)
    change = {
        "far from zero": lambda x: x + 1e4 * np.sign(x[:, :1]),
        "tiny": lambda x: x * 1e-25,
        "huge": lambda x: x * 1e25,
        "outlier": lambda x: np.vstack([x[:1] * 1e7, x[1:]]),
        "tied": np.round,
    }.get(form, np.asarray)
    traces, queries = change(traces).astype("float32"), change(queries).astype("float32")
    if form == "tied":
        traces[:, 0] += classes / 4
    method = DSA(anchor).adapt(traces, classes)
    method.score(queries[:100], predicted[:100])  # so that the next call meets cached distances
    with np.errstate(all="ignore"):
        expected = np.nan_to_num(plain_dsa(traces, classes, queries, predicted, anchor), posinf=np.inf)
    np.testing.assert_allclose(method.score(queries, predicted), expected, rtol=1e-9)


def test_lsa_and_mdsa_agree_with_scipy_far_into_the_tails():
    (traces, classes), (queries, predicted) = blobs(3000, 0), blobs(900, 1)
    queries[:50] *= 100
    lsa, mdsa = (method.adapt(traces, classes).score(queries, predicted) for method in (LSA(), MDSA()))
    for label in range(3):
        group, asked = traces[classes == label], predicted == label
        np.testing.assert_allclose(lsa[asked], -gaussian_kde(group.T).logpdf(queries[asked].T), rtol=1e-9)
        inverse = np.linalg.inv(np.cov(group.T, ddof=0))
        expected = cdist(queries[asked], group.mean(axis=0)[None], "mahalanobis", VI=inverse)[:, 0]
        np.testing.assert_allclose(mdsa[asked], expected, rtol=1e-9)


@pytest.mark.parametrize("method", [LSA, MDSA])
def test_flat_features_are_dropped_and_the_most_variable_kept(method):
    traces, classes = blobs(300, 0)
    traces *= [100, 1, 1, 100, 1, 100]
    traces[classes == 1, 3] = 7
    fitted = method(max_features=2).adapt(traces, classes)
    assert fitted.dropped.tolist() == [1, 2, 3, 4]
    expected = method().adapt(traces[:, [0, 5]], classes).score(traces[:, [0, 5]], classes)
    np.testing.assert_allclose(fitted.score(traces, classes), expected)
    with pytest.raises(kc.InputError, match="min_variance"):
        method().adapt(np.ones((9, 2)), np.zeros(9))


@pytest.mark.parametrize("method", [LSA, MDSA])
def test_more_features_than_traces_gives_finite_scores_and_says_so(method):
    fitted = method().adapt(*blobs(30, 0, features=40))
    assert fitted.regularized == [0, 1, 2]
    assert np.isfinite(fitted.score(*blobs(30, 1, features=40))).all()


@pytest.mark.parametrize(("method", "scored"), [(DSA, [1, 1, 0]), (LSA, [1, 0, 0]), (MDSA, [1, 0, 0])])
def test_classes_with_too_few_references_are_nan_with_one_warning(method, scored):
    fitted = method().adapt(TRACES[:5], CLASSES[:5])
    with pytest.warns(kc.KerascovWarning, match="class (1, )?8") as caught:
        scores = [fitted.score(TRACES[:3], [0, 1, 8]) for _ in range(2)]
    assert np.isfinite(scores[1]).tolist() == scored and len(caught) == 1


def test_dsa_where_classes_touch():
    fitted = DSA().adapt([[0], [0]], [0, 1])
    assert fitted.score([[0], [1]], [0, 0]).tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: DSA().adapt(TRACES[:4], CLASSES[:4]), "two classes"),
        (lambda: DSA().score(TRACES, CLASSES), "Call adapt"),
        (lambda: LSA().adapt(TRACES[:0], CLASSES[:0]), "no reference traces"),
        (lambda: LSA().adapt(TRACES, np.eye(2)[CLASSES]), "argmax"),
        (lambda: LSA().adapt(TRACES, CLASSES + 0.5), "whole numbers"),
        (lambda: MDSA().adapt(TRACES, CLASSES).score([[1, 2, 3]], [0]), "3 features"),
        (lambda: DSA().adapt(TRACES, CLASSES).score([[1, 2], [1, np.nan]], [0, 0]), "Trace 1"),
    ],
)
def test_bad_input(misuse, message):
    with pytest.raises(kc.InputError, match=message):
        misuse()
