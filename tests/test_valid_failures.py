"""A failure is a valid input that fails again, a valid failure is not missed, and work not done has no figure."""

import itertools
import json
import math

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import LpBall
from tests import gallery

pytestmark = [pytest.mark.long, pytest.mark.numerical, pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")]
RNG = np.random.default_rng(0)
BRIEF = {"effort": 1, "checks": 0, "fuzz": 40, "curve": 20}

# Sequences of 6 steps of 2 features. The class is whether the mean of the real steps is above 0.5.
REAL = np.arange(6) < RNG.integers(1, 7, (24, 1))
VALUES = RNG.uniform(0.25, 0.75, (24, 6, 2)).astype("float32")
MEANS = (VALUES.mean(axis=2) * REAL).sum(axis=1) / REAL.sum(axis=1)
CLASSES = (MEANS > 0.5).astype(int)
SMALL = kc.Threat(0.05)


def padded(value):
    return np.where(REAL[..., None], VALUES, np.float32(value))


def mean_above_half(pooled):
    half = keras.initializers.Constant
    return layers.Dense(1, "sigmoid", kernel_initializer=half(10.0), bias_initializer=half(-10.0))(pooled)


def sequence_model(pool):
    steps = keras.Input((6, 2))
    return keras.Model(steps, mean_above_half(pool(steps)))


def masking(value):
    return lambda x: layers.GlobalAveragePooling1D()(layers.Masking(value)(x))


def by_hand(x):
    return ops.sum(x, axis=1) / ops.sum(
        ops.cast(ops.any(ops.not_equal(x, 0), axis=2, keepdims=True), "float32"), axis=1
    )


PADDINGS = {
    "masking": (masking(0.0), -0.0),
    "outside_the_bounds": (masking(-9.0), -9),
    "after_a_layer": (lambda x: masking(0.0)(x + 1) - 1, -1),
    "mask_argument": (lambda x: layers.GlobalAveragePooling1D()(x, mask=ops.any(ops.greater(x, 0), axis=2)), 0),
    "by_hand": (by_hand, 0),
}


def assert_padding_kept(found, clean, real):
    assert found[~real].tobytes() == clean[~real].tobytes()
    assert (found[real] != clean[real]).any()


@pytest.mark.parametrize(("pool", "value"), PADDINGS.values(), ids=PADDINGS)
def test_padding_stays_and_the_figure_is_exact(pool, value):
    result = kc.evaluate(sequence_model(pool), padded(value), CLASSES, SMALL, "quick")
    np.testing.assert_array_equal(result.robust, np.abs(MEANS - 0.5) > 0.05)
    assert_padding_kept(result.x, padded(value), REAL)
    assert ["taken for padding" in text for text in result.warnings] == [True] * (pool is by_hand)


def test_only_the_perturbed_input_gives_the_padding():
    first, second = keras.Input((6, 2), name="first"), keras.Input((6, 2), name="second")
    model = keras.Model([first, second], mean_above_half(0 * masking(0.0)(first) + masking(0.0)(second)))
    found = kc.attacks.FGSM(SMALL)(kc.Classifier(model, inputs="second"), [padded(0)[::-1], padded(0)], CLASSES)
    np.testing.assert_array_equal((found.x[1] != padded(0)).all(axis=2), REAL)


def test_a_real_step_does_not_become_padding():
    x = np.float32([[[0.04, 0.04], [0.9, 0.9], *[[0, 0]] * 4]])
    for threat in (SMALL, kc.Threat(0.05, levels=101)):
        found = kc.attacks.FGSM(threat)(sequence_model(masking(0.0)), x, [1])
        assert 0 < found.x[0, 0].max() < 0.011


@pytest.fixture(scope="module", params=["padding", "mask"])
def held_still(request):
    """(model, x, the threat's mask): the steps outside `REAL` may not change, for one reason or the other."""
    if request.param == "padding":
        return sequence_model(masking(-9.0)), padded(-9), None
    return sequence_model(layers.GlobalAveragePooling1D()), VALUES, REAL


METHODS = {
    "pgd_l2": lambda mask: kc.attacks.PGD(kc.Threat(0.5, "l2", mask=mask), 3),
    "apgd": lambda mask: kc.attacks.APGD(kc.Threat(0.2, mask=mask), 5),
    "search": lambda mask: kc.attacks.RandomSearch(kc.Threat(0.2, mask=mask), 20),
    "cw": lambda mask: kc.attacks.CW(kc.Threat(2, "l2", mask=mask), 30, rounds=2, initial_constant=1),
    "jsma": lambda mask: kc.attacks.JSMA(kc.Threat(1, mask=mask), gamma=1),
    "fol_fuzz": lambda mask: kc.fuzzing.FOLFuzz(kc.Threat(0.2, mask=mask)),
    "dl_fuzz": lambda mask: kc.fuzzing.DLFuzz(kc.Threat(0.2, mask=mask)),
    "noise": lambda mask: kc.fuzzing.RandomNoise(kc.Threat(0.3, mask=mask)),
    "mutation": lambda mask: kc.fuzzing.MutationFuzzer(
        lambda x, rng: x + 0.3, None if mask is None else kc.Threat(1, mask=mask)
    ),
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.slow_on_jax
def test_every_method_holds_padding_and_masked_steps_still(method, held_still):
    model, x, mask = held_still
    found = method(mask)(model, x, verbose=False)
    assert_padding_kept(found.x, found.x0, REAL[getattr(found, "seed_index", slice(None))])
    if hasattr(found, "seed_index") and found.threat:
        assert len(kc.selection.select(model, found, 1)) == 1


def reach(eps):
    """How far the mean of all six steps can move when only the real ones may."""
    return np.abs(VALUES.mean(axis=(1, 2)) - 0.5) > eps * REAL.mean(axis=1)


@pytest.mark.slow_on_jax
def test_a_mask_per_input_follows_its_input_through_the_audit_and_a_curve():
    model, threat = sequence_model(layers.GlobalAveragePooling1D()), kc.Threat(0.05, mask=REAL[..., None])
    assert kc.audit(model, VALUES, None, threat, plan=BRIEF, time_limit=None).robust_accuracy == reach(0.05).mean()
    curve = kc.robustness_curve(model, VALUES, None, threat, [0.03, 0.1], "quick")
    assert curve.robust_accuracy == (reach(0.03).mean(), reach(0.1).mean())
    with pytest.raises(kc.InputError, match="rows for 24 inputs, but there are 20"):
        kc.evaluate(model, VALUES[:20], None, threat)


@pytest.mark.slow_on_jax
def test_training_holds_padding_and_masked_steps_still(held_still):
    model, x, mask = held_still
    holds = np.abs(MEANS - 0.5) > 0.05 if mask is None else reach(0.05)
    y = np.asarray(model(x))[:, 0] > 0.5
    threat = kc.Threat(0.05, mask=None if mask is None else np.concatenate([mask, mask[:10]]))
    trainer = kc.AdversarialTraining(model, threat, steps=5, warmup=0, overshoot=1)
    trainer.compile(keras.optimizers.SGD(0.0))
    logs = trainer.fit(x, y, batch_size=8, validation_data=(x[:10], y[:10]), verbose=0).history
    assert logs["adversarial_accuracy"] == pytest.approx([holds.mean()])
    assert logs["val_adversarial_accuracy"] == pytest.approx([holds[:10].mean()])
    options = {"rounds": 1, "updates": 2, "cases": 4, "generator": kc.attacks.FGSM(threat), "verbose": False}
    done = kc.harden(model, (x, y), (x[:10], y[:10]), threat, **options)
    assert done.history[0].robust_accuracy == holds[:10].mean()


def test_l2_rounding_comes_close_to_the_best_point_of_the_grid():
    threat, grid = kc.Threat(0.26, "l2", levels=11), np.array(list(itertools.product(range(-2, 3), repeat=5))) / 10
    region, x0 = LpBall.of(threat, (5,)), np.full((200, 5), 0.5, "float32")
    slopes = RNG.normal(size=(200, 5)).astype("float32")
    moves = np.asarray(region.snap(x0 + region.ascent(slopes), x0)) - x0
    best = (slopes @ grid[np.linalg.norm(grid, axis=1) <= 0.26].T).max(axis=1)
    assert np.linalg.norm(moves, axis=1).max() <= 0.26
    assert ((moves * slopes).sum(axis=1) / best).mean() > 0.95
    np.testing.assert_allclose(region.snap(x0 + moves, x0), x0 + moves, atol=1e-6)


@pytest.mark.parametrize("kernel", [np.ones(3000), RNG.normal(size=3000)], ids=["tied", "spread"])
def test_an_l2_budget_of_under_a_level_per_value_is_spent_whole(kernel):
    model, x = gallery.sequential((3000,), layers.Dense(1)), np.full((2, 3000), 100 / 255, "float32")
    gain = np.sort(np.abs(kernel))[-144:].sum() / 255  # a level on each of the 144 most useful values
    model.set_weights([kernel[:, None], np.array([0.97 * gain - x[0] @ kernel])])
    threat = kc.Threat(12 / 255, "l2", levels=256)
    result = kc.evaluate(model, x, [1, 1], threat, "quick")
    assert result.robust_accuracy == 0 and (np.asarray(model(result.x)) < 0).all()
    assert np.linalg.norm(result.x - x, axis=1).max() <= 12.001 / 255
    np.testing.assert_allclose(255 * result.x, np.rint(255 * result.x), atol=1e-3)
    assert len(kc.fuzzing.FOLFuzz(threat, step_size=2)(model, x, verbose=False))


class AlwaysDropout(layers.Dropout):
    def call(self, x, training=None):
        return super().call(x, training=True)


class NoisyWeights(layers.Layer):
    """One draw serves the whole batch."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return keras.random.dropout(ops.ones(3), 0.3, seed=self.seeds) * x


@pytest.fixture(params=[lambda: AlwaysDropout(0.3), NoisyWeights], ids=["per_row", "per_batch"])
def random_model(request):
    """On inputs of 0.5 it is wrong only when all three are dropped, 2.7% of the time. On 0 it always is."""
    keras.utils.set_random_seed(0)
    model = gallery.sequential((3,), request.param(), layers.Dense(1, "sigmoid"))
    model.set_weights([np.ones((3, 1)), np.array([-0.1])])
    return model


@pytest.mark.slow_on_jax
def test_one_unlucky_pass_is_no_failure(random_model):
    x, y, tiny = np.full((20, 3), 0.5, "float32") + RNG.uniform(0, 0.01, (20, 1)), np.ones(20, int), kc.Threat(1e-6)
    result = kc.evaluate(random_model, x, y, tiny, "quick")
    assert result.robust.all() and "random" in result.warnings[0]
    assert (result.clean_accuracy, result.robust_accuracy) == pytest.approx((0.973, 0.973), abs=0.08)
    assert not kc.attacks.RandomSearch(tiny, 200)(random_model, x, y).success.any()
    assert not len(kc.fuzzing.RandomNoise(tiny)(random_model, x, y, budget=2000, batch_size=16, verbose=False))


@pytest.mark.slow_on_jax
def test_a_random_model_that_is_fragile_is_broken(random_model):
    x, y, threat = np.full((6, 3), 0.5, "float32"), np.ones(6, int), kc.Threat(0.5)
    assert kc.evaluate(random_model, x, y, threat, "quick").robust_accuracy < 0.05
    assert len(kc.fuzzing.RandomNoise(threat)(random_model, x, y, budget=100, verbose=False))


def whole_number_model(dtype, *first):
    stack = *first, layers.Rescaling(1 / 255), layers.GlobalAveragePooling2D(), layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((8, 8, 1), dtype=dtype), *stack])
    model.set_weights([np.array([[255.0]]), np.array([-100.5])])
    return model


PIXELS = np.arange(96, 108)[:, None, None, None] * np.ones((8, 8, 1), int)


@pytest.mark.parametrize(("declared", "given"), [("uint8", "uint8"), ("uint8", "float32"), ("int32", "int32")])
def test_integer_pixels_are_attacked_with_gradients_on_whole_numbers(declared, given):
    model, x, threat = whole_number_model(declared), PIXELS.astype(given), kc.Threat(3.7, bounds=(0, 255))
    result = kc.evaluate(model, x, None, threat, [kc.attacks.PGD(threat, 5)])
    np.testing.assert_array_equal(result.robust, np.abs(PIXELS[:, 0, 0, 0] - 100.5) > 3)
    np.testing.assert_array_equal((model.predict(result.x, verbose=0)[:, 0] > 0.5) == result.y, result.robust)
    assert result.x.dtype == given and set(np.unique(result.x - PIXELS)) <= set(range(-3, 4))


@pytest.mark.slow_on_jax
def test_integer_pixels_go_through_the_whole_loop():
    model, x, threat = whole_number_model("uint8"), PIXELS.astype("uint8"), kc.Threat(3, bounds=(0, 255))
    y = PIXELS[:, 0, 0, 0] > 100
    assert kc.audit(model, x, y, threat, plan=BRIEF, time_limit=None).robust_accuracy == 0.5
    for fuzzer in (kc.fuzzing.FOLFuzz(threat), kc.fuzzing.DeepHunter(space=threat.space)):
        found = fuzzer(model, x, y, verbose=False)
        assert len(found) and ((model.predict(found.x, verbose=0)[:, 0] > 0.5) != found.y).all()
    assert (
        kc.harden(model, (x, y), (x, y), threat, rounds=1, updates=2, verbose=False).history[0].robust_accuracy == 0.5
    )


def test_integer_arithmetic_inside_leaves_the_pixels_to_the_searches():
    model = whole_number_model("uint8", layers.Lambda(lambda v: ops.bitwise_or(v, v), output_shape=(8, 8, 1)))
    result = kc.evaluate(model, PIXELS[4:6].astype("uint8"), None, kc.Threat(8, bounds=(0, 255)), "quick")
    assert (result.robust_accuracy, result.undecided) == (0, 0)


def test_the_advice_for_ids_works():
    case = gallery.case(gallery.tokens)
    with pytest.raises(kc.InputError, match="layers after the lookup") as refusal:
        kc.evaluate(case.model, case.x, case.y, SMALL)
    assert "floats" not in str(refusal.value)
    lookup, *rest = case.model.layers
    rest, threat = gallery.sequential((5, 4), *rest), kc.Threat(1e-6, bounds=(-1, 1))
    assert kc.evaluate(rest, lookup(case.x), case.y, threat, "quick").robust_accuracy == 1


def wide_linear(*first):
    kernel = np.random.default_rng(0).normal(size=(200, 4))
    model = gallery.sequential((200,), *first, layers.Dense(4, "softmax"))
    model.set_weights([kernel, -0.5 * kernel.sum(axis=0)])
    return model, np.random.default_rng(1).random((30, 200), "float32")


@pytest.mark.parametrize(
    ("change", "masked"),
    [
        (lambda x: x + 1e-3 * ops.sin(1e5 * x), True),
        (lambda x: ops.stop_gradient(2 * x) - x, True),
        (lambda x: ops.stop_gradient(x - 1e-3 * ops.flip(x, 1)) + 1e-3 * ops.flip(x, 1), True),
        (lambda x: ops.tanh(3 * x - 1.5) + 0.5, False),
    ],
    ids=["shattered", "reversed", "unrelated", "smooth"],
)
@pytest.mark.parametrize("threat", [kc.Threat(0.01), kc.Threat(0.1, "l2")], ids=["linf", "l2"])
@pytest.mark.slow_on_jax
def test_the_quick_attacks_notice_masked_gradients(change, masked, threat):
    model, x = wide_linear(layers.Lambda(change, output_shape=(200,)))
    curve = kc.robustness_curve(model, x, None, threat, [threat.eps], "quick")
    for result in (kc.evaluate(model, x, None, threat, "quick"), curve):
        assert any("gradients mislead" in doubt for doubt in result.warnings) == masked


def test_slopes_are_estimated_alike_for_survivors_together_and_one_by_one(monkeypatch):
    model, x = wide_linear(layers.Lambda(lambda x: ops.stop_gradient(2 * x) - x, output_shape=(200,)))
    together = kc.evaluate(model, x, None, kc.Threat(0.1), "quick")
    monkeypatch.setattr("kerascov._src.problem.data.chunk_rows", lambda _: 64)
    alone = kc.evaluate(model, x, None, kc.Threat(0.1), "quick")
    assert together.to_frame().set_index("attack").broken["check: estimated slopes"] > 1
    assert together.checks == alone.checks and np.array_equal(together.x, alone.x)


def test_the_quick_attacks_do_not_doubt_a_trained_network(trained, fashion):
    result = kc.evaluate(trained, *(part[:100] for part in fashion[1]), kc.Threat(0.02), "quick")
    assert not result.warnings and "check: estimated slopes" in result.to_frame().attack.tolist()


@pytest.mark.slow_on_jax
def test_inputs_without_a_gradient_go_on_to_the_searches():
    model, x = wide_linear(layers.Lambda(lambda v: ops.round(32 * v) / 32))
    assert kc.evaluate(model, x, None, kc.Threat(0.15), "quick").undecided == 0
    assert kc.audit(model, x, None, kc.Threat(0.15), plan=BRIEF, time_limit=None).verdict.startswith("Fragile")
    stages = kc.audit(model, x, None, kc.Threat(1e-4), plan=BRIEF, time_limit=None).to_dict()["robustness"]["stages"]
    assert stages[-1]["attack"].startswith("RandomSearch(queries=100") and stages[-1]["attacked"] > 20


def test_work_that_did_not_run_has_no_figure_row_or_passed_check(toy, tmp_path):
    x = RNG.random((20, 2), "float32")
    result = kc.evaluate(toy, x, None, SMALL, time_limit=0)
    assert np.isnan([result.robust_accuracy, *result.per_class.values()]).all() and not result.stages
    assert {check.name for check in result.checks if check.status == "pass"} == {"deterministic", "outputs_are_logits"}
    assert np.isnan(kc.robustness_curve(toy, x, None, SMALL, time_limit=0).robust_accuracy[1:]).all()
    report = kc.Audit.load(kc.audit(toy, x, None, SMALL, time_limit=0).save(tmp_path / "audit.json"))
    record = json.loads((tmp_path / "audit.json").read_text())
    assert math.isnan(report.robust_accuracy) and "No attack ran" in report.verdict
    assert not any((record["robust_accuracy"], record["robustness"]["stages"], record["fol"], record["curve"]))
    assert {row["robust"] for row in record["classes"]} == {None} and "fresh attack" not in report.to_html()


def test_an_audit_takes_columns_of_strings_beside_the_perturbed_one():
    inputs = {"job": keras.Input((1,), dtype="string", name="job"), "age": keras.Input((1,), name="age")}
    if keras.backend.backend() != "tensorflow":
        pytest.skip("strings need TensorFlow")
    job = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(inputs["job"])
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Concatenate()([job, inputs["age"]])))
    model.layers[-1].set_weights([np.eye(4)[:, 3:], np.array([-0.5])])
    age = np.linspace(0, 1, 40)
    x = {"job": np.array(["a", "b"] * 20), "age": age}
    report = kc.audit(kc.Classifier(model, inputs="age"), x, age > 0.5, SMALL, plan=BRIEF, time_limit=None)
    assert report.robust_accuracy == np.mean(np.abs(age - 0.5) > 0.05)


def test_padding_that_the_model_finds_by_itself_may_have_any_value_and_a_mask_overrides_it():
    def pool(x):
        real = ops.cast(ops.any(ops.not_equal(x, -1), axis=2, keepdims=True), "float32")
        return ops.sum(x * real, axis=1) / ops.sum(real, axis=1)

    model, x = sequence_model(pool), padded(-1)
    with pytest.warns(kc.KerascovWarning, match="Steps of -1 .* taken for padding"):
        assert_padding_kept(kc.attacks.FGSM(kc.Threat(0.05, bounds=(-1, 1)))(model, x, CLASSES).x, x, REAL)
    everywhere = kc.attacks.RandomDraws(kc.Threat(0.05, bounds=(-1, 1), mask=True), 5)(model, x, CLASSES)
    assert (everywhere.x[~REAL] != -1).any()


def test_blank_rows_at_both_ends_of_an_image_are_no_padding():
    x = np.pad(VALUES, ((0, 0), (1, 1), (0, 0)))
    model = keras.Sequential([keras.Input((8, 2)), layers.UnitNormalization(), layers.Flatten(), layers.Dense(3)])
    assert not Problem(model, x, None, kc.Threat(0.1, bounds=(-9, 9))).padding


def test_a_random_model_is_not_fuzzed_on_seeds_that_it_mostly_gets_wrong():
    x = keras.Input((2,))
    model = keras.Model(x, mean_above_half(layers.GaussianNoise(0.1)(x, training=True)))
    found = kc.fuzzing.RandomNoise(kc.Threat(1e-6))(model, 0.4 + VALUES[:, 0] / 100, [1] * 24, verbose=False)
    assert (found.seeds["misclassified"], len(found)) == (24, 0)


def test_a_budget_near_the_rounding_of_float32_can_be_audited(toy):
    report = kc.audit(toy, VALUES[:, 0], None, kc.Threat(1e-6), plan={"effort": 0, "checks": 0, "curve": 0, "fuzz": 0})
    assert report.robust_accuracy == 1 and report.to_dict()["fol"]
