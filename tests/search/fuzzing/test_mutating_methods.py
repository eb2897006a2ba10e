import functools
import re

import keras
import numpy as np
import pytest
from scipy import ndimage

import kerascov as kc
from kerascov import fuzzing
from kerascov._src.core import storage
from kerascov._src.problem.transforms import spatial
from kerascov._src.search.fuzzing import cagfuzz, deephunter, mutation
from kerascov._src.search.fuzzing.deephunter import BLURS, KERNELS, PIXEL, affine_maps
from kerascov.generative import DeepFeatureFilter

IMAGES = np.random.default_rng(0).random((4, 9, 12, 3), "float32")


@pytest.mark.numerical
def test_warps_match_scipy():
    maps = affine_maps(np.arange(4), np.array([[0.0, 0.99]] * 4))
    cos, sin = np.sqrt(3) / 2, 0.5
    linear = [np.eye(2), np.eye(2) / 0.7, [[1, 0], [-0.3, 1]], [[cos, -sin], [sin, cos]]]
    np.testing.assert_allclose(maps[..., :2], linear, atol=1e-6)
    np.testing.assert_array_equal(maps[..., 2], [[-3, 3], [0, 0], [0, 0], [0, 0]])
    centre = np.array([4, 5.5])
    for image, matrix, warped in zip(IMAGES, maps, np.asarray(spatial.warp(IMAGES, maps)), strict=True):
        offset = centre + matrix[:, 2] - matrix[:, :2] @ centre
        expected = ndimage.affine_transform(image[..., 1], matrix[:, :2], offset, order=1, mode="grid-constant")
        np.testing.assert_allclose(warped[..., 1], expected, atol=1e-5)


@pytest.mark.numerical
@pytest.mark.parametrize(("kind", "size"), BLURS)
def test_blurs_match_scipy(kind, size):
    taps = np.ones(size) if kind == "box" else np.poly([-1] * (size - 1))
    kernel = np.outer(taps, taps)[None, :, :, None] / taps.sum() ** 2
    if kind == "median":
        made, expected = spatial.median(IMAGES, size), ndimage.median_filter(IMAGES, kernel.shape, mode="nearest")
    else:
        made = spatial.convolve(IMAGES, KERNELS, np.full(4, BLURS.index((kind, size))))
        expected = ndimage.correlate(IMAGES, kernel, mode="nearest")
    np.testing.assert_allclose(made, expected, atol=1e-6)


def test_worked_examples():
    np.testing.assert_allclose(mutation.priority(np.arange(6)), [1, 0.8, 0.6, 0.4, 0.3, 0.3])
    assert deephunter.power_schedule(np.array([0, 78.4]), 0.2 * 784, 64).tolist() == [43, 22]
    assert deephunter.power_schedule(np.array([200, 300]), 0.2 * 784, 64).tolist() == [32, 32]
    chances = cagfuzz.recency(np.array([0, 0, 1, 3]))
    np.testing.assert_allclose(chances, [0.040316, 0.040316, 0.109591, 0.809776], atol=1e-6)


@pytest.mark.parametrize("power_schedule", [False, True])
@pytest.mark.filterwarnings("ignore:DeepHunter broke")
def test_chained_pixel_transforms_stay_valid_against_the_root(rival, seeds, power_schedule):
    # Nearly every mutant is new to this criterion, so lineages grow long.
    criterion, x = kc.coverage.KMNC(1000), seeds[0]
    fuzzer = fuzzing.DeepHunter(
        transforms=PIXEL, criterion=criterion, reference=x, mutants=5, power_schedule=power_schedule
    )
    cases = fuzzer(rival, x[:6], budget=600, verbose=False)
    assert cases.tried == 600 and len(cases.pool) > 300
    for part in (cases, cases.pool):
        delta = np.abs(part.x - part.x0).reshape(len(part), 784)
        assert (((delta > 1e-5).sum(axis=1) <= 15) | (delta.max(axis=1) < 0.2)).all()
    assert cases.pool.linf.max() > 0.2 and cases.pool.l2.max() > 1


def replayed(image, changes):
    """What the recorded words say, by SciPy."""
    for change in changes.split(", then "):
        name, *numbers = re.split(r"[ ,×°()]+", change)
        for _ in range(int(numbers[-3]) if "times" in numbers else 1):
            image = {
                "translation": lambda x, _, right, __, down: ndimage.shift(x, (int(down), int(right)), order=0),
                "rotation": lambda x, angle, *_: ndimage.rotate(
                    x, float(angle), reshape=False, order=1, mode="grid-constant"
                ),
                "contrast": lambda x, gain, *_: x * float(gain),
                "brightness": lambda x, added, *_: x + float(added),
                "darkness": lambda x, severity: x * (0.95 - 0.15 * int(severity)),
            }[name](image, *numbers).clip(0, 1)
    return image


def test_the_recorded_changes_make_each_case_again(rival, seeds):
    x, names = seeds[0][:12], ["translation", "rotation", "contrast", "brightness", "darkness"]
    fuzzer = fuzzing.DeepHunter(transforms=names, criterion=kc.coverage.KMNC(1000), reference=x, mutants=5)
    cases = fuzzer(rival, x, budget=300, verbose=False)
    assert all(name in " ".join(cases.pool.changes) for name in [*names, ", then "]) and len(cases)
    for part in (cases, cases.pool):
        for seed, case, changes in zip(part.x0[..., 0], part.x[..., 0], part.changes, strict=True):
            np.testing.assert_allclose(replayed(seed, changes), case, atol=0.02, err_msg=changes)
    assert cases.to_frame()["changes"].tolist() == cases.changes.tolist()


def test_repeated_changes_are_counted():
    lineage = functools.reduce(mutation.chained, ["blur", "noise", "noise", "noise", "gaussian_noise", "noise"], "")
    assert lineage == "blur, then noise (3 times), then gaussian_noise, then noise"


def test_the_validity_rule_is_no_all_clear():
    is_bright = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    is_bright.set_weights([np.tile([0, 1 / 64], (64, 1)), np.array([0.4, 0])])
    x = np.random.default_rng(0).uniform(0.7, 0.9, (10, 8, 8, 1)).astype("float32")
    with pytest.warns(kc.KerascovWarning, match="broke 0 of 10 seeds, which is no all-clear.*kc.sweep"):
        fuzzing.DeepHunter(transforms=["brightness"])(is_bright, x, verbose=False)
    cases = fuzzing.DeepHunter(transforms=["darkness"])(is_bright, x, verbose=False)
    assert cases.seeds["failing"] == 10 and {"darkness 4", "darkness 5"} <= set(cases.changes)


def test_a_lineage_moves_once(rival):
    x = np.zeros((1, 28, 28, 1), "float32")
    x[0, 13:16, 13:16] = 1
    fuzzer = fuzzing.DeepHunter(transforms=["translation", "contrast"], criterion="tknp", mutants=4)
    cases = fuzzer(rival, x, budget=400, verbose=False)
    shifts = [np.subtract(ndimage.center_of_mass(image[..., 0]), 14) for image in [*cases.x, *cases.pool.x]]
    assert len(cases.pool) > 2 and np.abs(shifts).max() == pytest.approx(3)


@pytest.mark.parametrize("criterion", ["nc", "kmnc", "tknp", "dsc", "nlc"])
def test_the_pool_accounts_for_the_coverage_gained(criterion, rival, fashion, seeds):
    x, reference = seeds[0][:8], fashion[0][0][:300]
    fuzzer = fuzzing.MutationFuzzer(
        lambda x, rng: x + rng.normal(0, 0.3, x.shape), criterion=criterion, reference=reference
    )
    cases = fuzzer(rival, x, budget=320, verbose=False)
    tracker = kc.coverage.Tracker(rival, criterion).adapt(reference)
    assert tracker.update(x).result()[criterion] == pytest.approx(cases.coverage["before"])
    assert tracker.update(cases.pool.x).result()[criterion] == pytest.approx(cases.coverage["after"])
    assert cases.coverage["after"] > cases.coverage["before"]
    np.testing.assert_array_equal(np.argmax(rival(cases.pool.x), axis=1), cases.pool.y)


def test_a_range_criterion_asks_for_its_reference():
    with pytest.raises(kc.InputError, match="reference="):
        fuzzing.DeepHunter(criterion="kmnc")


def test_noise_uses_its_whole_budget_despite_the_bounds(rival, seeds):
    cases = fuzzing.RandomNoise(kc.Threat(8, "l2"))(rival, *seeds, verbose=False)
    assert len(cases)
    np.testing.assert_allclose(cases.l2, 8, rtol=1e-5)


def test_cagfuzz_filters_against_the_root_and_spares_the_extractor(trained, rival, aeg, seeds):
    judge, x = DeepFeatureFilter(rival, threshold=0.93, top_k=2), seeds[0]
    fuzzer = fuzzing.CAGFuzz(aeg, kc.Threat(0.2), filter=judge, noise=0.5)
    cases = fuzzer(trained, x, budget=10 * len(x), verbose=False)  # one pick of each seed
    kept = np.concatenate([cases.seed_index, cases.pool.seed_index])
    assert len(cases) and len(cases.pool) and np.bincount(kept).max() == 2
    assert cases.extra_passes["generator"] == 11 * len(x)
    assert len(kept) < cases.extra_passes["extractor"] < cases.tried
    deep = fuzzer(trained, x, budget=40 * len(x), verbose=False)
    for part in (deep, deep.pool):
        assert judge.similarity(part.x, part.x0).min() > 0.93
    active = kc.coverage.Tracker(trained, kc.coverage.NC(0.1)).profiles
    assert (active(deep.pool.x).sum(axis=1) > active(deep.pool.x0).sum(axis=1)).all()


def test_cagfuzz_starts_with_the_plain_reconstruction_and_retires_parents(trained, rival, aeg, seeds):
    x = seeds[0]
    everything, nothing = (DeepFeatureFilter(rival, threshold=t) for t in (-1, 1))
    cases = fuzzing.CAGFuzz(aeg, filter=everything, mutants=1)(trained, x, budget=len(x), verbose=False)
    assert len(cases)
    np.testing.assert_allclose(cases.x, aeg(cases.x0), atol=1e-4)
    none = fuzzing.CAGFuzz(aeg, filter=nothing, mutants=2)(trained, x[:4], budget=1000, verbose=False)
    assert (len(none), len(none.pool), none.tried, none.stop_reason) == (0, 0, 4 * 3 * 2, "exhausted")
    assert none.extra_passes["extractor"] <= none.tried + 4  # each seed's features are computed once


def test_steering_beats_noise_behind_the_filter_and_on_the_levels(trained, rival, aeg, seeds):
    x, threat, judge = seeds[0], kc.Threat(1.5, "l2", levels=256), DeepFeatureFilter(rival, threshold=0.97)
    cases, noise = (
        fuzzer(trained, x, budget=20 * len(x), verbose=False)
        for fuzzer in (fuzzing.CAGFuzz(aeg, threat, filter=judge, steer=True), fuzzing.RandomNoise(threat))
    )
    assert cases.seeds["failing"] >= 3 * max(noise.seeds["failing"], 1)
    assert cases.cost.backward == cases.tried and len(cases.pool)
    assert judge.similarity(cases.x, cases.x0).min() > 0.97
    np.testing.assert_allclose(255 * cases.x, np.rint(255 * cases.x), atol=1e-3)


def test_harden_trains_on_steered_cases(trained, fuzzers, fashion):
    fuzzer, validation = fuzzers["steered"], tuple(array[:20] for array in fashion[1])
    options = {"rounds": 1, "updates": 2, "seeds": 10, "cases": 3, "verbose": False}
    done = kc.harden(trained, fashion[0], validation, fuzzer.threat, generator=fuzzer, **options)
    assert done.history[1].generated > done.history[1].selected == 3


def test_a_checkpoint_that_does_not_name_steering_is_of_an_unsteered_run(fuzzers, trained, seeds, tmp_path):
    path, options = tmp_path / "run.npz", {"budget": 20, "verbose": False}
    whole = fuzzers["CAGFuzz"](trained, *seeds, checkpoint=path, **options)
    state, large = storage.load_nest(path, "fuzzing checkpoint", 2)
    state["identity"]["settings"] = state["identity"]["settings"].replace(', "steer": false', "")
    assert "steer" not in state["identity"]["settings"]
    storage.save_nest(path, "fuzzing checkpoint", 2, state, **large)
    assert fuzzers["CAGFuzz"](trained, *seeds, checkpoint=path, **options).tried == whole.tried
    with pytest.raises(kc.InputError, match="other settings"):
        fuzzers["steered"](trained, *seeds, checkpoint=path, **options)


def test_cagfuzz_refuses_an_aeg_of_other_images(toy, rival, aeg):
    judge = DeepFeatureFilter(rival)
    with pytest.raises(kc.InputError, match="one space"):
        fuzzing.CAGFuzz(aeg, kc.Threat(8, bounds=(0, 255)), filter=judge)
    with pytest.raises(kc.InputError, match="needs images"):
        fuzzing.CAGFuzz(aeg, filter=judge)(toy, [[0.6, 0.4]])
