"""The papers' own variants of attacks, fuzzers, coverage and retraining, against plain NumPy."""

import types

import keras
import numpy as np
import pytest
from scipy import special

import kerascov as kc
from kerascov._src.studies import cagfuzz, yan
from kerascov._src.studies.robot import Baseline, ClippedPGD, ReleasedFOLFuzz
from kerascov._src.studies.steps import StudyContext
from tests import gallery

pytestmark = pytest.mark.long


def test_clipped_pgd_stops_where_a_probability_is_clipped():
    model = gallery.sequential((1,), keras.layers.Dense(2))
    model.set_weights([np.array([[0, 100]]), np.array([0, -50])])
    expected = x0 = np.array([[0.2], [0.4], [0.61]], "float32")
    for _ in range(10):
        p = special.expit(50 - 100 * expected.astype(float))
        expected = np.minimum(expected + 0.05 * ((p > 1e-7) & (p < 1 - 1e-7)), x0 + 0.35)
    found = ClippedPGD(kc.Threat(0.35), 10, 0.05, random_start=False, keep="last")(model, x0, [0, 0, 0])
    np.testing.assert_allclose(found.x, expected, atol=1e-6)
    np.testing.assert_allclose(expected[:, 0], [0.2, 0.7, 0.71], atol=1e-6)


def test_fol_fuzz_as_released_also_keeps_the_failures_that_set_no_record():
    keras.utils.set_random_seed(0)
    model = gallery.sequential((4,), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2))
    model.set_weights([5 * weight for weight in model.get_weights()])
    x = np.random.default_rng(0).random((20, 4), "float32")
    seeds = x, np.argmax(model(x), axis=1)
    choosy = kc.fuzzing.FOLFuzz(step_rule="gradient", steps=2, top_classes=1)
    records, every = (
        {case.tobytes() for case in fuzzer(model, *seeds, verbose=False).x}
        for fuzzer in (choosy, ReleasedFOLFuzz(kc.InputSpace()))
    )
    assert set() < records < every


def test_the_baselines_choose_uncovered_neurons_or_take_dlfuzzs_turns():
    model = gallery.sequential((3,), keras.layers.Dense(100), keras.layers.Dense(10))
    x, counts = np.ones((1, 3), "float32"), np.repeat([0, 5], [50, 60])

    def chosen(choice, turn):
        fuzzer = Baseline(choice, kc.InputSpace())
        state = {"counts": counts, "records": [None] * turn, "root": np.zeros(110)}
        seed = types.SimpleNamespace(state=state, rng=np.random.default_rng(0))
        problem = fuzzer.problem(model, x)
        return counts[
            fuzzer.strategy(fuzzer.context(problem, problem.whole())).aim([seed], [])["neurons"][0] > 0
        ].tolist()

    assert chosen("deepxplore", 0) == chosen("dlfuzz", 1) == [0] * 10
    assert chosen("dlfuzz", 0) == [5] * 10


def test_cagfuzzs_mixed_set_is_held_against_its_own_seeds():
    model = gallery.sequential((1,), keras.layers.Dense(2))
    model.set_weights([np.array([[0, 10]]), np.array([0, -5])])
    x = np.array([[0], [0], [0], [0], [0], [0], [0], [1]], "float32")  # the model fails on the last alone
    kept = {
        "seeds": [x[:3], np.zeros(3)],
        "cagfuzz": [x[-3:], np.zeros(3), np.arange(3)],
        "of_misclassified": [x[:1], [0]],
    }
    study, size = types.SimpleNamespace(test=(x, np.zeros(8, int))), types.SimpleNamespace(mutated=4)
    trial = types.SimpleNamespace(study=study, size=size, got=lambda _, name: kept[name], original=lambda: model)
    trial.record = (recorded := {}).__setitem__
    # Three of the four clean inputs, the one correct seed that is kept out of training, and one misclassified seed.
    # That seed's mutant fails, and the misclassified seed is repaired on neither side.
    cagfuzz.mixed(trial)
    assert recorded == {"mixed": {"with_seeds": (3 + 1) / (4 + 1 + 1), "with_mutants": 3 / (4 + 1 + 1)}}


def test_yans_neurons_are_elements_of_two_layers_scaled_over_the_suite():
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Conv2D(filters, 3) for filters in (2, 3)]
    model = gallery.sequential((6, 6, 1), *stack, keras.layers.Flatten(), keras.layers.Dense(4))
    x = (
        np.random.default_rng(0).random((40, 6, 6, 1), "float32")
        * np.linspace(0.1, 1, 40, dtype="float32")[:, None, None, None]
    )
    criteria = [yan.SuiteNC(0.7), yan.SuiteNC(0.9), kc.coverage.LSC()]
    assert yan.tracker(model, x, criteria).criteria[2].layers == [stack[1].name]
    found = yan.tracker(model, x, criteria[:2]).update(x[:20]).update(x[20:]).result()
    layers = [np.asarray(layer(x)).reshape(40, -1) for layer in (stack[0], model)]
    highest = np.concatenate([(values.max(axis=0) - values.min()) / np.ptp(values) for values in layers])
    assert 0 < found["nc_0.9"] == np.mean(highest > 0.9) < found["nc_0.7"] == np.mean(highest > 0.7) < 1


def test_training_goes_on_with_the_optimizer_as_if_it_had_never_stopped():
    def line():
        return gallery.sequential((2,), keras.layers.Dense(2))

    examples = np.random.default_rng(0).random((8, 2), "float32"), np.arange(8) % 2
    study = StudyContext(examples, examples, kc.Threat(0.1), {"line": line}, [], types.SimpleNamespace(batch_size=8))
    start, plain = study.initial_weights("line", 0), line()
    plain.set_weights(start)
    plain.compile(keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    other = examples[0], np.zeros(8, int)
    for batch in (examples, other):
        plain.train_on_batch(*batch)
    half = study.fit("line", start, examples, 1, 0).get_weights()
    (kept,) = study.fit_by_stages("line", half, [other], 0, optimizer_state=study.optimizer_state("line"))
    assert kept.get_weights()[0] == pytest.approx(plain.get_weights()[0], abs=1e-6)
    assert study.fit("line", half, other, 1, 0).get_weights()[0] != pytest.approx(plain.get_weights()[0], abs=1e-5)
