from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kerascov as kc
from kerascov.fuzzing import DeepHunter, Findings, FOLFuzz


@pytest.fixture(scope="module")
def cases(rival, seeds):
    return DeepHunter(criterion="tknp")(rival, *seeds, budget=600, verbose=False)


def test_save_and_load(cases, tmp_path):
    cases.save(tmp_path / "cases.npz")
    loaded = Findings.load(tmp_path / "cases.npz")
    assert repr(loaded) == repr(cases)
    for ours, theirs in ((cases, loaded), (cases.pool, loaded.pool)):
        np.testing.assert_array_equal(ours.x, theirs.x)
        np.testing.assert_array_equal(ours.x0, theirs.x0)
        pd.testing.assert_frame_equal(ours.to_frame(), theirs.to_frame())


def test_saved_findings_bring_their_threat_to_selection(toy, tmp_path):
    threat = kc.Threat([0.3, 0.2], mask=[True, False], space=kc.InputSpace((0, 2)))
    kc.fuzzing.RandomNoise(threat)(toy, np.float32([[0.5, 0.5]]), verbose=False).save(tmp_path / "cases.npz")
    loaded = Findings.load(tmp_path / "cases.npz")
    assert (repr(loaded.threat), loaded.labels) == (repr(threat), "predicted")
    expected = kc.selection.fol(toy, loaded.x, loaded.y, threat, x0=loaded.x0)
    assert kc.selection.select(toy, loaded, 1, "fol", "top").scores == pytest.approx([expected.max()])


def test_files_of_each_version_load(toy):
    cases = Findings.load(Path(__file__).parent / "fixtures" / "findings_v1.npz")
    assert (cases.settings["method"], cases.tried) == ("FOLFuzz", 12)
    np.testing.assert_array_equal(np.argmax(toy(cases.x), axis=1), cases.predicted)
    np.testing.assert_allclose(cases.x0[0], [0.6, 0.4])
    assert set(cases.changes) == {""}
    newer = Findings.load(Path(__file__).parent / "fixtures" / "findings_v2.npz")
    assert newer.changes.tolist() == ["gradient steps"] * len(cases) and np.array_equal(newer.x, cases.x)
    records = Findings.load(Path(__file__).parent / "fixtures" / "findings_v3.npz")
    assert list(records.x) == ["rooms", "age"] and records.x.rooms.dtype.kind == "i" and "→" in records.changes[0]
    with pytest.raises(kc.InputError, match="not a fuzzing findings file"):
        Findings.load(Path(__file__).parent / "fixtures" / "checkpoint_v1.npz")


def test_split_keeps_each_root_on_one_side(cases):
    train, test = cases.split(0.65, seed=3)
    first, second = ({*part.seed_index, *part.pool.seed_index} for part in (train, test))
    assert not first & second and len(first) == round(0.65 * len(first | second))
    assert len(train) + len(test) == len(cases) and len(train.pool) + len(test.pool) == len(cases.pool)


def test_png_files_on_the_pixel_grid_still_fool_the_model(rival, seeds, tmp_path):
    cases = FOLFuzz(kc.Threat(0.1, levels=256))(rival, *seeds, budget=120, verbose=False)
    index = pd.read_csv(cases.to_png(tmp_path / "out"))
    images = np.stack([Image.open(tmp_path / "out" / name) for name in index.file])[..., None] / 255
    assert len(index) and index.exact.all() and np.abs(images - seeds[0][index.seed_index]).max() <= 0.1
    assert (np.argmax(rival(images), axis=1) != index.y).all()
    with pytest.raises(kc.InputError, match="already holds"):
        cases.to_png(tmp_path / "out")


def test_png_files_off_the_grid_say_so(cases, tmp_path):
    with pytest.warns(kc.KerascovWarning, match="levels=256"):
        assert not pd.read_csv(cases.to_png(tmp_path)).exact.all()


def test_gallery_shows_seeds_over_their_cases(cases):
    axes = cases.plot(3).axes
    assert len(axes) == 9 and axes[3].get_title() == f"read as {cases.predicted[0]}"
    for axis, image in ((axes[0], cases.x0[0]), (axes[3], cases.x[0])):
        np.testing.assert_allclose(axis.images[0].get_array() / 255, image[..., 0], atol=0.002)
