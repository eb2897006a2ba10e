import keras
import numpy as np
import pytest
from scipy.special import softmax

import kerascov as kc
from kerascov import fuzzing
from kerascov._src.measure.neurons import NeuronLayout
from kerascov._src.problem.objective import Classification, Head
from kerascov._src.search.fuzzing import deepxplore, dlfuzz
from kerascov._src.search.fuzzing.context import FuzzContext
from tests import gallery

POINT = np.array([[0.6, 0.4]], "float32")
W, BIAS = np.array([[2, -1], [-1, 1], [0, 2]]), np.array([0, 0, -0.5])


def one_step(fuzzer, model, x, **rows):
    """What the compiled step sees at x, and its move."""
    problem = fuzzer.problem(model, x)
    run = FuzzContext("test", problem, problem.whole(), fuzzer.threat, None)
    search = fuzzer.strategy(run)
    step = run.compile(search.step, object(), shared=search.shared)
    seen = step({**run.rows(np.arange(len(x))), **rows})
    return seen, seen["next"] - x


@pytest.mark.numerical
@pytest.mark.parametrize(("weight", "gradient"), [(1, (-3.284181, 3.639372)), (0, (-1.188571, 1.311010))])
def test_fol_worked_example(toy, weight, gradient):
    fuzzer = fuzzing.FOLFuzz(kc.Threat(1), step_rule="gradient", weight=weight)
    seen, move = one_step(fuzzer, toy, POINT, rivals=np.float32([[0, 1, 1]]), stride=np.float32([0.1]))
    np.testing.assert_allclose(seen["fol"], 1.74695, rtol=1e-5)
    np.testing.assert_allclose(move[0], 0.1 * np.array(gradient), atol=1e-6)


@pytest.mark.numerical
def test_fol_second_order_term_matches_its_closed_form_on_a_relu_network(rival, seeds):
    x = 0.25 + seeds[0][:4] / 2  # clear of the bounds
    moves = [
        one_step(
            fuzzing.FOLFuzz(kc.Threat(1), step_rule="gradient", weight=weight),
            rival,
            x,
            rivals=np.zeros((4, 10), "float32"),
            stride=np.full(4, 0.01),
        )[1]
        for weight in (1, 0)
    ]
    w1, b1, w2, b2 = (w.astype("float64") for w in rival.get_weights())
    for row, move in zip(x.reshape(4, -1), (moves[0] - moves[1]).reshape(4, -1), strict=True):
        hidden = row @ w1 + b1
        jacobian, p = ((w1 * (hidden > 0)) @ w2).T, softmax(np.maximum(hidden, 0) @ w2 + b2)
        g = jacobian.T @ (p - np.eye(10)[p.argmax()])
        expected = jacobian.T @ (np.diag(p) - np.outer(p, p)) @ jacobian @ g / np.linalg.norm(g)
        np.testing.assert_allclose(move / 0.01, expected, atol=1e-4)


@pytest.mark.numerical
def test_fol_moves_a_seed_whose_softmax_rounds_to_one(toy):
    confident = keras.models.clone_model(toy)
    confident.set_weights([80 * w for w in toy.get_weights()])
    assert np.max(confident(POINT)) == 1
    assert len(fuzzing.FOLFuzz(kc.Threat(0.15))(confident, POINT, verbose=False))


def test_fol_limits_and_cost(toy):
    cases = fuzzing.FOLFuzz(max_pops=2)(toy, POINT, budget=100, verbose=False)
    assert (cases.tried, cases.stop_reason) == (6, "exhausted")
    assert (cases.cost.forward, cases.cost.backward) == (1 + 14, 14)
    np.testing.assert_allclose(cases.l2.max(), 0.5 * np.linalg.norm(POINT), rtol=0.15)
    assert cases.l2.max() <= 0.5 * np.linalg.norm(POINT) + 1e-6


def test_rivals_leave_out_the_seeds_class():
    logits, objective = np.array([[9.0, 1, 3, 2], [1, 2, 3, 4]]), Classification(Head([], 0, (None, 4)), None, "")
    np.testing.assert_array_equal(objective.rivals(logits, np.array([0, 0]), 2), [[0, 0, 1, 1]] * 2)
    np.testing.assert_array_equal(objective.rivals(logits, np.array([0, 3]), 4), [[0, 1, 1, 1], [1, 1, 1, 0]])


@pytest.mark.numerical
def test_dlfuzz_and_adapt_objectives(toy):
    p, neurons = softmax(W @ POINT[0] + BIAS), np.float32([[0, 1, -1]])
    of_p = (np.diag(p) - np.outer(p, p)) @ W  # the toy's neurons are its probabilities
    raised = 0.5 * (of_p[1] - of_p[2])
    move = one_step(fuzzing.ADAPT(kc.Threat(1)), toy, POINT, neurons=neurons)[1]
    np.testing.assert_allclose(move[0], 0.1 * (raised - 0.5 * of_p[0]), atol=1e-6)
    gradient = 0.5 * (W[1] + W[2]) - W[0] + raised
    move = one_step(fuzzing.DLFuzz(kc.Threat(1)), toy, POINT, neurons=neurons, rivals=np.float32([[0, 1, 1]]))[1]
    np.testing.assert_allclose(move[0], 0.02 * gradient / np.sqrt(np.mean(gradient**2)), atol=1e-6)


def test_dlfuzz_strategies():
    counts, incoming, scaled = np.array([0, 1, 4, 2]), np.array([0, 3, 1, 2]), np.array([[0.1, 0.4, 0.7, 0.9]])
    expected = [0, 1, 4, 2], [4, 3, 0, 2], [0, 1, 0, 0], [0, 1, -1, 0]
    for name, weights in zip(dlfuzz.STRATEGIES, expected, strict=True):
        np.testing.assert_array_equal(dlfuzz.preferences(name, counts, incoming, scaled, 0.5), [weights])


def test_adapt_features():
    kinds = ("Conv2D", "BatchNormalization", "Add", "LSTM")
    fixed = dlfuzz.fixed_features(
        NeuronLayout(tuple("abcd"), (5,) * 4, kinds, (0, 1, 2, 3), "channel"), -np.arange(20.0)
    )
    ones = [np.flatnonzero(fixed[n]).tolist() for n in (0, 6, 10, 19)]
    assert ones == [[0, 4, 12], [1, 7, 10], [2, 9, 15], [3, 9, 16]]
    counts, failing = np.array([[*range(10, 0, -1), *[0] * 10]]), np.arange(20)[None] == 3
    dynamic = np.zeros((20, 12))
    dynamic[3, 0] = dynamic[10:, 1] = dynamic[range(10), range(2, 12)] = 1
    strategy = np.random.default_rng(0).normal(size=(1, 29))
    scores = dlfuzz.neuron_scores(strategy, fixed, counts, failing)
    np.testing.assert_allclose(scores, strategy @ np.hstack([fixed, dynamic]).T)


def test_adapt_breeds_from_a_set_cover(toy, monkeypatch):
    covered = np.array([[1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]], bool)
    assert dlfuzz.choose_parents(covered, 3) == [1, 3, 0]
    children = dlfuzz.breed(np.tile([5.0, 0.0], (50, 1)), np.random.default_rng(0))
    assert children.shape == (100, 2) and children.max() == 5 and 0.8 < children[:, 1].std() < 1.2
    broods, breed = [], dlfuzz.breed
    monkeypatch.setattr(dlfuzz, "breed", lambda parents, rng: broods.append(len(parents)) or breed(parents, rng))
    fuzzing.ADAPT(steps=1, neurons=1)(toy, POINT, budget=520, verbose=False)
    assert broods == [50] * 5


def test_reported_neuron_coverage_is_the_trackers(fuzzers, trained, seeds):
    cases = fuzzers["DLFuzz"](trained, seeds[0], batch_size=32, verbose=False)
    assert cases.coverage["before"] == kc.coverage.measure(trained, seeds[0], criteria="nc")["nc"]
    with_cases = kc.coverage.measure(trained, np.concatenate([seeds[0], cases.x]), criteria="nc")["nc"]
    assert cases.coverage["after"] >= with_cases


@pytest.mark.numerical
def test_deepxplore_constraints():
    gradient, window = np.float32([[1, -3, 8], [3, -1, -8]]), np.float32([[1, 1, 0]] * 2)
    np.testing.assert_allclose(deepxplore.constrained("light", gradient, window[:, :1]), [[2], [-2]])
    np.testing.assert_array_equal(deepxplore.constrained("occlusion", gradient, window), [[1, -3, 0], [3, -1, 0]])
    np.testing.assert_array_equal(deepxplore.constrained("blackout", gradient, window), [[-1, -1, 0], [0, 0, 0]])


@pytest.mark.parametrize("constraint", ["occlusion", "light", "blackout"])
def test_deepxplore_keeps_its_constraint_and_finds_disputes(constraint, trained, rival, fashion):
    x = fashion[1][0][:32]
    fuzzer = fuzzing.DeepXplore([trained], constraint=constraint, rectangle=(4, 8, 12, 6), step_size=0.3, steps=15)
    cases = fuzzer(rival, x, verbose=False)
    assert cases.seeds["disputed"] == (np.argmax(trained(x), 1) != np.argmax(rival(x), 1)).sum() > 0
    assert 0 < len(cases) == cases.seeds["failing"]
    assert (np.argmax(trained(cases.x), 1) != np.argmax(rival(cases.x), 1)).all()
    delta = cases.x - cases.x0
    if constraint == "occlusion":
        delta[:, 4:16, 8:14] = 0
        assert not delta.any()
    elif constraint == "blackout":
        assert delta.max() == 0
    else:  # one brightness curve for the whole image
        for case, seed in zip(cases.x, cases.x0, strict=True):
            assert (np.diff(case.ravel()[np.argsort(seed, axis=None)]) >= 0).all()


def test_deepxplore_needs_another_model(toy):
    with pytest.raises(kc.InputError, match="at least one other"):
        fuzzing.DeepXplore([])
    with pytest.raises(kc.InputError, match="itself"):
        fuzzing.DeepXplore(toy, constraint=None)(toy, POINT)
    binary = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    with pytest.raises(kc.InputError, match="2 classes"):
        fuzzing.DeepXplore(binary, constraint=None)(toy, POINT)
    with pytest.raises(kc.InputError, match="needs images"):
        fuzzing.DeepXplore(binary)(toy, POINT)


def test_fol_fuzz_goes_on_where_a_second_derivative_overflows_16_bits():
    layer = keras.layers.Dense(3, "sigmoid", dtype="mixed_float16")
    model, x = keras.Sequential([keras.Input((6,)), layer]), gallery.uniform(6)
    weights = 200 * np.random.default_rng(0).normal(size=(6, 3))
    model.set_weights([weights, -x[0] @ weights])
    found = kc.fuzzing.FOLFuzz(kc.Threat(0.05))(kc.tasks.MultiLabel(model), x, budget=400, verbose=False)
    assert len(found) and ((model.predict(found.x, verbose=0) > 0.5) != found.y).any(axis=1).all()
