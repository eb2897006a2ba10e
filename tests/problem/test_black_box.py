import gc
import weakref

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src.problem.problem import Problem

RNG = np.random.default_rng(0)
X, W = RNG.random((40, 4), "float32"), RNG.normal(size=(4, 3)).astype("float32")
Z = (X - 0.5) @ W * 4
P, Y = np.exp(Z) / np.exp(Z).sum(axis=1, keepdims=True), Z.argmax(axis=1)
THREAT = kc.Threat(0.1)


def logits(x):
    return (x - 0.5) @ W * 4


def probabilities(x):
    return np.exp(logits(x)) / np.exp(logits(x)).sum(axis=1, keepdims=True)


@pytest.mark.numerical
def test_a_search_finds_what_it_finds_on_the_model_itself():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.set_weights([4 * W, -2 * W.sum(axis=0)])
    calls = []

    def function(x):
        calls.append(len(x))
        scores = model.predict_on_batch(x)  # which needs the framework's threads while the search waits for it
        x[:] = np.nan
        return scores

    box, search = kc.BlackBox(function), kc.attacks.RandomSearch(THREAT, 10)
    found, expected = search(box, X, Y), search(model, X, Y)
    assert 0 < found.success.mean() < 1
    np.testing.assert_array_equal(found.success, expected.success)
    assert (logits(found.x).argmax(axis=1) != Y).tolist() == found.success.tolist()
    assert len(calls) <= 10 + 5
    np.testing.assert_allclose(box.predict(X), Z, atol=1e-5)
    alive = weakref.ref(box)
    del box, found
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("error::kerascov.KerascovWarning")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (logits, P),
        (lambda x: probabilities(x).astype("float64").tolist(), P),
        (lambda x: np.floor(probabilities(x) * 128) / 128, P),
        (lambda x: probabilities(x)[:, 0], np.stack([1 - P[:, 0], P[:, 0]], axis=1)),
    ],
)
def test_scores_are_read_as_what_they_are(function, expected):
    read = np.exp(Problem(kc.BlackBox(function), X).predict_logits(X))
    np.testing.assert_allclose(read / read.sum(axis=1, keepdims=True), expected, atol=0.02)


def test_hard_answers_are_refused_or_warned_of():
    for function in (lambda x: logits(x).argmax(axis=1), lambda x: np.arange(len(x)) % 3.0, lambda x: ["a"] * len(x)):
        with pytest.raises(kc.InputError, match="one score per class"):
            Problem(kc.BlackBox(function), X)
    with pytest.warns(kc.KerascovWarning, match="no slope"):
        assert (Problem(kc.BlackBox(lambda x: np.eye(3)[logits(x).argmax(axis=1)]), X).predict(X) == Y).all()
    counts = kc.tasks.Regression(kc.BlackBox(lambda x: (10 * x[:, 0]).astype(int)), 1)
    np.testing.assert_array_equal(Problem(counts, X).predict(X), (10 * X[:, 0]).astype(int))


def test_names_text_and_heads():
    def function(x):
        assert len(x["text"]) <= 2
        return {"scores": np.stack([x["size"], [text.count("é") for text in x["text"]]], axis=1), "size": x["size"]}

    x = {"text": np.array(["ééé", "e", "éé"], object), "size": np.full(3, 1.5, "float32")}
    box = kc.Classifier(kc.BlackBox(function, batch_size=2), output="scores")
    assert Problem(box, x).predict(x).tolist() == [1, 0, 1]


def test_a_failure_inside_a_search_keeps_its_cause():
    answers = []
    box = kc.BlackBox(lambda x: logits(x) if np.isin(x, X).all() else answers[-1](x))
    search = kc.attacks.RandomSearch(THREAT, 2)
    answers.append(lambda x: {}["quota"])
    with pytest.raises(kc.InputError, match=r"^The black box's function failed.*KeyError: 'quota'$") as raised:
        search(box, X, Y)
    assert isinstance(raised.value.__cause__, KeyError)
    for answer, message in [(lambda x: Z[:1], "a row for each input"), (lambda x: x, "keep their names and shapes")]:
        answers.append(answer)
        with pytest.raises(kc.InputError, match=f"^The black box's.*{message}"):
            search(box, X, Y)
    answers.append(logits)
    assert search(box, X, Y).success.any()


def test_what_needs_more_than_outputs_refuses_by_name(tmp_path):
    box = kc.BlackBox(logits)
    for name, call in {
        "Coverage": lambda: kc.coverage.measure(box, X),
        "activations": lambda: kc.activations(box, X),
        "LSA": lambda: kc.surprise.score(box, X, X, "lsa"),
        "CLEVER": lambda: kc.metrics.clever(box, X),
        "Lipschitz": lambda: kc.metrics.lipschitz(box),
        "guard": lambda: kc.serving.guard(kc.Classifier(box), X),
        "export": lambda: kc.serving.export(box, tmp_path),
        "fit": lambda: box.fit(X, Y),
    }.items():
        with pytest.raises(kc.InputError, match=f"{name}.*black box"):
            call()
    with pytest.raises(kc.InputError, match="cannot be saved"):
        box.save(tmp_path / "box.keras")
    assert not list(tmp_path.iterdir())


def test_a_head_of_a_dictionary_is_chosen_by_its_name_alone():
    box = kc.BlackBox(lambda x: {"second": -logits(x), "first": logits(x)})
    assert (Problem(kc.Classifier(box, output="first"), X).predict(X) == Y).all()
    with pytest.raises(kc.InputError, match="names and no order"):
        Problem(kc.Classifier(box, output=0), X)
