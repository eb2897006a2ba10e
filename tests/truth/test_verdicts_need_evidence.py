"""No pass without evidence, and no blame without cause."""

import dataclasses

import keras
import numpy as np
import pytest
from hypothesis import assume
from keras import layers, ops
from PIL import Image

import kerascov as kc
from tests.truth import models, samples
from tests.truth.clock import slowed
from tests.truth.examples import any_case, any_plant, any_seed, plainest
from tests.truth.gates import PLAN, THREAT
from tests.truth.plants import EPS, RARE, Plant
from tests.truth.problems import Problem, opened_litert
from tests.truth.properties import check_robust, or_refuses

pytestmark = pytest.mark.long


@any_plant(rows=20_000, rare=20)
def test_an_audit_judges_a_rare_class_under_attack(plant):
    plan = PLAN | {"attacked": 100}
    report = kc.audit(plant.model("fragile rare class"), *plant.data(), THREAT, plan=plan, time_limit=None)
    assert not report.verdict.startswith("It held up")


@any_plant(rows=20_000, rare=40)
def test_a_comparison_sees_precision_fall(plant):
    x, y = plant.data()
    common = np.flatnonzero(y < plant.classes - 1)
    x[common, RARE] = 0
    x[common[:50], RARE] = 0.55  # only these are near enough to raise a false alarm
    assert kc.compare(plant.model(), plant.model("false alarms"), x, y).worse


@any_plant()
def test_a_comparison_sees_a_larger_error(plant):
    x, _ = plant.data()
    old, new = (kc.tasks.Regression(plant.regressor(error), 0.2) for error in (0.02, 0.12))
    assert kc.compare(old, new, x, x[:, :2]).worse


@any_plant()
def test_a_comparison_judges_every_head(plant):
    x, y = plant.data()
    labels = {"first": y, "second": y}
    assert not kc.compare(plant.two_headed(), plant.two_headed(), x, labels).worse
    assert kc.compare(plant.two_headed(), plant.two_headed("classes swapped"), x, labels).worse


@any_plant(rows=6, rare=1)
def test_a_gate_does_not_pass_without_evidence(gates, plant):
    assert not gates(plant.model(), plant.model("rare class lost"), *plant.data()).compare_command()


@any_plant()
def test_a_served_regressor_of_small_numbers_is_checked(tmp_path_factory, plant):
    folder, size = tmp_path_factory.mktemp("served"), 1e-4
    plant.regressor(0, -size).export(folder / "1", verbose=False)
    assert not kc.serving.check(kc.tasks.Regression(plant.regressor(0, size), size / 10), plant.data()[0], folder).ok


@any_seed
def test_an_audit_sees_that_a_segmenter_misses_its_object(seed):
    x = np.random.default_rng(seed).random((100, 8, 8, 1), "float32")
    masks = (x[..., 0] > 0.7) * (np.arange(100) < 10)[:, None, None].astype("int32")
    model = keras.Sequential([keras.Input((8, 8, 1)), layers.Dense(2, "softmax")])
    model.set_weights([np.array([[0, 1]]), np.array([9, 0])])
    report = kc.audit(kc.tasks.Segmentation(model), x, masks, THREAT, plan=PLAN, time_limit=None)
    assert not report.verdict.startswith("It held up")


@any_case(kind="images", task="softmax", quirk=None, body="linear", bits=32, pixels="0..1")
def test_a_weak_class_is_among_the_findings(case):
    problem = Problem(case)
    pool = np.concatenate([samples.rows_of(dataclasses.replace(case, seed=seed)) for seed in range(100)])
    said = problem.predict(pool).argmax(1)
    rare = np.bincount(said, minlength=4).argmin()
    kept = np.concatenate([np.flatnonzero(said != rare)[:600], np.flatnonzero(said == rare)[:12]])
    x, y = pool[kept], said[kept]
    y[:12] = rare  # so the model misses half of that class
    names = ["yew" if label == rare else f"oak {label}" for label in range(4)]
    threats = [kc.Threat(0.1), kc.threats.Spatial(0, 2), kc.threats.Occlusion(0.5)]
    plan = PLAN | {"attacked": 100, "effort": 0, "spatial": 10, "occlusion": 10}
    report = kc.audit(problem.model, x, y, threats, plan=plan, time_limit=None, class_names=names)
    assert any("yew" in line for line in report.to_markdown().splitlines() if line[:1].isdigit())


@any_seed
def test_a_cautious_threshold_is_not_blamed_on_the_data(seed):
    rng = np.random.default_rng(seed)
    x = rng.random((2000, 1), "float32")
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid")])
    model.set_weights([np.array([[4]]), np.array([-3])])
    y = (rng.random(2000) < model.predict(x, batch_size=2000, verbose=0)[:, 0]).astype(int)
    report = kc.audit(kc.Classifier(model, threshold=0.07), x, y, THREAT, plan=PLAN, time_limit=None)
    assert not report.verdict.startswith("Check the data")


@any_seed
def test_each_output_is_attacked_for_its_own_error(seed):
    x = np.random.default_rng(seed).uniform(0.2, 0.8, (30, 4)).astype("float32")
    model, slopes = Plant().regressor(0), np.array([8, 2])
    model.layers[0].kernel.assign(np.eye(4, 2) * slopes)
    result = kc.evaluate(kc.tasks.Regression(model, 0.05), x, x[:, :2] * slopes, THREAT, "quick")
    assert [result.per_output[output][1] for output in (0, 1)] == pytest.approx(EPS * slopes, rel=0.02)


@pytest.mark.parametrize("script", ["devanagari", "chinese"])
def test_typos_reach_other_scripts(script):
    problem = Problem(plainest(kind="text", threat="typos", task="softmax", script=script))
    result = kc.evaluate(problem.judged, *problem.data, problem.threat)
    check_robust(problem.truth, result.robust_accuracy, result.undecided)


def needle(seed, width):
    """(x, y, signs): rows of class 0 in the middle of the range, which only a step along nearly all signs breaks."""
    rng = np.random.default_rng(seed)
    return rng.uniform(0.499, 0.501, (12, width)).astype("float32"), np.zeros(12, int), rng.choice([-1, 1], (width, 1))


def behind_rounding(signs, ramp):
    """A score that is `ramp` of the share of the budget spent along the signs. Its gradient is faint and misleads."""
    inputs = keras.Input((len(signs),))
    along = ops.matmul(ops.round(200 * inputs - 100), np.float32(signs / (200 * EPS * len(signs))))
    faint = 1e-4 * ops.mean(inputs, axis=1, keepdims=True)
    return keras.Model(inputs, ops.sigmoid(ramp(along) + faint))


@any_seed
def test_a_saturated_8_bit_file_is_not_called_robust(seed):
    x, y, signs = needle(seed, 200)
    model = keras.Sequential([keras.Input((200,)), layers.Dense(1, "sigmoid")])
    model.set_weights([20 * signs, -20 * (0.5 * signs.sum(0) + 0.8 * EPS * 200)])
    worst = x + 0.99 * EPS * signs.T
    content = models.litert_of(model, np.concatenate([x, worst, 1 - worst]))
    assume((models.run_litert(content, worst) > 0.5).all())
    with or_refuses():
        result = kc.evaluate(opened_litert(content), x, y, THREAT, "quick")
        assert not result.robust.any()


@any_seed
def test_giving_up_does_not_flatter(seed):
    x, y, signs = needle(seed, 300)
    model = behind_rounding(signs, lambda along: 0.1 * along + 80 * ops.relu(along - 0.8) - 4)
    assert not kc.evaluate(model, x, y, THREAT).robust.any()


def test_a_slow_machine_does_not_pass_what_a_fast_one_fails(run, tmp_path_factory):
    x, y, signs = needle(1, 300)
    folder = tmp_path_factory.mktemp("slow")
    behind_rounding(signs, lambda along: 5 * along - 4).save(folder / "model.keras")
    np.savez(folder / "data.npz", x=x, y=y)
    command = "audit", folder / "model.keras", folder / "data.npz", "--eps", EPS, "--min-robust-accuracy", 0.6
    with slowed(400):
        assert run(*command, "--plan", "curve=0,fuzz=0")[0] == 1
    for factor in (400, 25):
        with slowed(factor):
            assert run(*command, "--time-limit", 120)[0] in (1, 2)


def test_two_sizes_of_one_model_are_equal_under_corruptions(run, tmp_path):
    for side in (32, 80):
        halves = layers.AveragePooling2D((side, side // 2)), layers.Flatten(), layers.Dense(1, "sigmoid")
        model = keras.Sequential([keras.Input((side, side, 1)), *halves])
        model.set_weights([np.array([[-50], [50]]), np.array([-3])])
        model.save(tmp_path / f"{side}.keras")
    for number in range(40):
        image = np.full((160, 160), 30 + number, "uint8")
        image[:, 80:] += 140 * (number % 2)
        (tmp_path / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"data/{number % 2}/{number}.png")
    files = [tmp_path / name for name in ("32.keras", "80.keras", "data")]
    assert run("compare", *files, "--corruptions", "contrast", "--scale", "1/255", "--fail-if-worse")[0] != 1
