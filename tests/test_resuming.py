"""One identity and one resume for fuzzers and `harden`, and what Ctrl-C leaves of a command's outputs."""

import errno
import functools
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src.core import storage
from kerascov._src.search.fuzzing.context import FuzzContext
from kerascov._src.train.cases import CaseGenerator
from kerascov._src.train.checkpoint import Checkpoint
from kerascov._src.train.retraining import RoundDataset
from tests.train.test_adversarial import THREAT, X, Y, fragile
from tests.train.test_harden import TRAIN, harden

pytestmark = pytest.mark.long

FROZEN = Path(__file__).parent / "train" / "checkpoint_v1.npz"


def fuzz(model, **options):
    return kc.fuzzing.RandomNoise(THREAT)(model, X[:20], Y[:20], verbose=False, **options)


def briefly(model, **options):
    return harden(model, **{"rounds": 1, "updates": 2, "seeds": 10, "attacks": [kc.attacks.FGSM(THREAT)]} | options)


@pytest.mark.parametrize("call", [fuzz, briefly])
def test_equal_weights_in_another_architecture_are_refused(call, tmp_path):
    def scaled(factor):
        return fragile(keras.layers.Rescaling(factor))

    call(scaled(1.0), checkpoint=tmp_path / "run.npz")
    call(scaled(1.0), checkpoint=tmp_path / "run.npz")  # its layers have other names
    with pytest.raises(kc.InputError, match="other architecture"):
        call(scaled(1.5), checkpoint=tmp_path / "run.npz")


@pytest.mark.parametrize(("call", "figure"), [(fuzz, len), (briefly, lambda done: len(done.history) - 1)])
def test_a_full_disk_costs_only_the_checkpoint(call, figure, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = figure(call(fragile()))
    monkeypatch.setattr(storage.os, "replace", full)
    with pytest.warns(kc.KerascovWarning, match="could not be written .No space left"):
        assert figure(call(fragile(), checkpoint=tmp_path / "run.npz")) == expected > 0
    assert list(tmp_path.iterdir()) == []


def test_the_frozen_hardening_checkpoint_resumes(tmp_path):
    stored = Checkpoint.load(FROZEN).history
    done = harden(checkpoint=shutil.copy(FROZEN, tmp_path))
    assert [one.robust_accuracy for one in done.history[:2]] == [one.robust_accuracy for one in stored]
    assert done.history[1].cost == stored[1].cost and len(done.history) == 4 and done.robust_accuracy > 0.9


def test_the_frozen_checkpoint_with_gains_resumes_at_its_budget(tmp_path):
    stored = Checkpoint.load(path := shutil.copy(FROZEN.with_name("checkpoint_v4.npz"), tmp_path)).history
    done = harden(checkpoint=path)
    assert (done.history[1].gain, done.history[1].under) == (stored[1].gain, stored[1].under) and stored[1].gain > 0
    assert done.history[1].shares == {"linf": 1} and done.robust_accuracy > 0.9


def test_numpy_numbers_and_a_partial_selector_can_be_checkpointed(tmp_path):
    selector = functools.partial(lambda model, pool, n, first: np.arange(first, n), first=1)
    options = {"updates": np.int64(2), "cases": 3, "selector": selector, "checkpoint": tmp_path / "run.npz"}
    first, again = briefly(fragile(), **options), briefly(fragile(), **options)
    assert first.history[1].selected == 2 and again.history[1].cost == first.history[1].cost


@pytest.mark.parametrize(
    ("command", "out", "owner", "method"),
    [
        ("harden", "robust.keras", CaseGenerator, "generate"),
        ("fuzz", "cases.npz", FuzzContext, "spend"),
        ("audit", "report.json", kc.attacks.APGD, "step"),
    ],
)
def test_an_interrupted_command_exits_with_130_and_keeps_the_earlier_output(
    command, out, owner, method, run, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    fragile().save("model.keras")
    np.savez("data.npz", x=X[:100], y=Y[:100])
    Path(out).write_text("earlier")
    monkeypatch.setattr(owner, method, interrupt)
    code, _, errors = run(command, "model.keras", "data.npz", "--eps=0.1", "--out", out)
    assert code == 130, errors
    assert Path(out).read_text() == "earlier" and Path(out.replace(".", ".interrupted.")).stat().st_size > 100


def test_the_masked_cases_of_the_frozen_checkpoint_come_back(tmp_path, monkeypatch):
    def noting(self, number, cases=None):
        held.append(self.cases[0])
        start_round(self, number, cases)

    held, start_round = [], RoundDataset.start_round
    monkeypatch.setattr(RoundDataset, "start_round", noting)
    harden(checkpoint=shutil.copy(FROZEN.with_name("checkpoint_v3.npz"), tmp_path))
    cases = next(one for one in held if len(one))
    assert np.abs(cases[:, None] - X).max(axis=2).min(axis=1).max() <= THREAT.eps + 1e-6


def test_a_checkpoint_masks_all_that_has_a_row_for_each_record(tmp_path):
    done = harden(rounds=1, updates=60, checkpoint=tmp_path / "run.npz")
    saved = Checkpoint.load(tmp_path / "run.npz")
    perturbations = next(one for one in saved.variables if one.shape[:1] == (len(TRAIN[0]),))
    assert not (np.abs(perturbations.view("float16")) <= 1.01).all()
    assert saved.history[0].fol.tobytes() != done.history[0].fol.tobytes()
    again = harden(rounds=1, updates=60, checkpoint=tmp_path / "run.npz")
    np.testing.assert_array_equal(again.history[0].fol, done.history[0].fol)
