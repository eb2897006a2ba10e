"""What every entry point promises, over the whole gallery. A new entry point joins `ENTRY_POINTS`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import pytest

import kerascov as kc
from tests import gallery

THREAT = kc.Threat(0.15)
PGD = kc.attacks.PGD(THREAT, 5)


class Entry(NamedTuple):
    run: Callable  # (model, x, y, reference, batch_size) -> an array
    gradients: bool = False
    classes: bool = False


def _activations(model, x, y, reference, size):
    return np.hstack(list(kc.activations(model, x, batch_size=size).values()))


def _coverage(model, x, y, reference, size):
    return np.array(list(kc.coverage.measure(model, x, criteria=["nc", "tknc", "tknp"], batch_size=size).values()))


def _surprise(model, x, y, reference, size):
    return kc.surprise.score(model, x, reference=reference, method="mdsa", batch_size=size)


def _evaluate(model, x, y, reference, size):
    return kc.evaluate(model, x, y, THREAT, [PGD], batch_size=size).robust


def _select(model, x, y, reference, size):
    return kc.selection.select(model, x if y is None else (x, y), 5, by="zol", batch_size=size).scores


def _fuzz(model, x, y, reference, size):
    return kc.fuzzing.FOLFuzz(THREAT)(model, x, y, budget=150, batch_size=size, verbose=False).seed_index


def _clever(model, x, y, reference, size):
    return kc.metrics.clever(model, x, y, batches=1, samples=8, radius=0.5, batch_size=size).scores


def _guard(model, x, y, reference, size):
    return kc.serving.guard(model, x, 0.1, batch_size=size)(keras.tree.map_structure(np.array, reference))["score"]


ENTRY_POINTS = {
    "activations": Entry(_activations),
    "coverage": Entry(_coverage),
    "surprise": Entry(_surprise),
    "deep_gini": Entry(lambda m, x, y, _, size: kc.selection.deep_gini(m, x, batch_size=size), classes=True),
    "select": Entry(_select),
    "defence": Entry(
        lambda m, x, y, _, size: kc.metrics.defence(m, m, x, y, batch_size=size).both_correct, False, True
    ),
    "fol": Entry(lambda m, x, y, _, size: kc.selection.fol(m, x, y, THREAT, batch_size=size), True),
    "evaluate": Entry(_evaluate, gradients=True),
    "fuzz": Entry(_fuzz, True),
    "clever": Entry(_clever, True, True),
    "guard": Entry(_guard),
}
each_entry = pytest.mark.parametrize("entry", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
each_model = pytest.mark.parametrize("build", gallery.MODELS)
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")]


def snapshot(model):
    attributes = [(sorted(name for name in vars(layer) if name[0] != "_")) for layer in model._flatten_layers()]
    return [np.array(variable.numpy()).tobytes() for variable in model.variables], attributes


@each_entry
@each_model
def test_any_model_gives_one_answer_and_stays_as_it_was(build, entry):
    case = gallery.case(build)
    before = snapshot(case.model)
    refusal = (entry.gradients and case.refusal) or (entry.classes and not case.classes and "needs classes")
    if refusal:
        with pytest.raises(kc.InputError, match=refusal):
            entry.run(case.judged, case.x, case.y, case.x, None)
    else:
        whole, pieces = (entry.run(case.judged, case.x, case.y, case.x, size) for size in (None, 10))
        np.testing.assert_allclose(np.asarray(whole, float), pieces, rtol=case.tolerance * 10, atol=case.tolerance)
    assert snapshot(case.model) == before


@each_entry
@pytest.mark.parametrize("form", gallery.DATA)
def test_any_form_of_data_gives_the_same_answer(form, entry):
    case = gallery.case(gallery.no_input_layer)
    expected = entry.run(case.model, case.x, case.y, case.x, None)
    np.testing.assert_array_equal(entry.run(case.model, *gallery.DATA[form](case.x, case.y), case.x, None), expected)


def _nan(x):
    return np.where(np.arange(len(x))[:, None] == 20, np.nan, x)


@each_entry
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (_nan(x), y), "20.*NaN"),
        (lambda x, y: (x[:, :4], y), r"\(None, 5\).*\(\d+, 4\)"),
        (lambda x, y: (x[:0], y[:0]), "empty|pool of 0"),
        (lambda x, y: (gallery.dataset(x, y).unbatch(), None), "unbatched"),
        (lambda x, y: (gallery.dataset(x, y).repeat(), None), "endless.*steps"),
        (lambda x, y: (iter([]), None), "only once"),
    ],
    ids=["nan", "shape", "empty", "unbatched", "endless", "exhausted"],
)
def test_bad_data_is_refused_with_its_cause(spoil, message, entry):
    case = gallery.case(gallery.no_input_layer)
    with pytest.raises(kc.InputError, match=message):
        entry.run(case.model, *spoil(case.x, case.y), case.x, None)


@each_entry
def test_an_unbuilt_model_is_refused_and_stays_unbuilt(entry):
    case, model = gallery.case(gallery.no_input_layer), keras.Sequential([keras.layers.Dense(3)])
    with pytest.raises(kc.InputError, match="unbuilt"):
        entry.run(model, case.x, case.y, case.x, None)
    assert not model.built


@pytest.mark.numerical
@each_model
@pytest.mark.slow_on_jax
def test_findings_fail_by_plain_keras_and_touch_only_the_chosen_input(build):
    case = gallery.case(build)
    if case.refusal:
        pytest.skip("has no gradient, which the test above checks")
    found = kc.attacks.PGD(kc.Threat(0.5), 5)(case.judged, case.x, case.y)
    predicted = case.predict(found.x)
    fails = predicted != case.y if case.classes else np.abs(predicted - case.y)[:, 0] > 0.3
    np.testing.assert_array_equal(found.success, fails)
    assert found.flipped.sum() > gallery.N / 2
    for (path, new), old in zip(keras.tree.flatten_with_path(found.x), keras.tree.flatten(case.x), strict=True):
        assert np.abs(new - old).max() <= (0.5 + 1e-6 if path in ((), (case.perturbed,)) else 0)


@pytest.mark.parametrize(
    "build", [gallery.nested_backbone, gallery.subclassed, gallery.inputs_and_heads, gallery.mixed_precision]
)
def test_harden_works_on_a_copy_of_any_model(build):
    case = gallery.case(build)
    before = snapshot(case.model)
    both = (case.x, case.y)
    done = kc.harden(case.judged, both, both, THREAT, rounds=1, updates=5, attacks=[PGD], verbose=False)
    assert snapshot(case.model) == before
    assert type(done.model) is type(case.model)
    assert [w.trainable for w in done.model.weights] == [w.trainable for w in case.model.weights]
    judged = done.model if case.judged is case.model else dataclasses.replace(case.judged, model=done.model)
    assert done.robust_accuracy == kc.evaluate(judged, *both, THREAT, [PGD]).robust_accuracy
    assert done.history[1].cost.backward > done.history[0].cost.backward
    assert done.overlap == gallery.N
    assert any("other outputs" in doubt for doubt in done.warnings) == (build is gallery.inputs_and_heads)
