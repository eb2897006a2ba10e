from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import kerascov as kc
from kerascov._src.problem.clone import copy_of, untrained
from kerascov._src.train.checkpoint import Checkpoint
from tests.train.test_adversarial import THREAT, X, Y, fragile

pytestmark = pytest.mark.long

TRAIN, VALIDATION = (X[:800], Y[:800]), (X[800:], Y[800:])


def harden(model=None, **options):
    options = {"rounds": 3, "updates": 30, "seeds": 100, "cases": 20, "verbose": False} | options
    return kc.harden(model or fragile(), TRAIN, VALIDATION, THREAT, **options)


def test_the_default_raises_robust_accuracy_where_the_papers_retraining_raises_static(trained, fashion, tmp_path):
    (x, y), validation = fashion[0], tuple(array[:150] for array in fashion[1])
    threat, weights = kc.Threat(0.1), trained.get_weights()
    options = {"rounds": 2, "updates": 60, "seeds": 200, "cases": 300, "max_clean_drop": 0.3, "verbose": False}
    callbacks = [kc.callbacks.Coverage(validation[0]), keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    done = kc.harden(trained, (x, y), validation, threat, callbacks=callbacks, **options)
    appending = {"retraining": "append", "optimizer": keras.optimizers.Adam(5e-3)}
    paper = kc.harden(trained, (x[:1000], y[:1000]), validation, threat, **appending, **options)

    first, last = done.history[0], done.history[-1]
    assert first.static_accuracy == 0
    assert done.robust_accuracy > first.robust_accuracy + 0.2
    assert done.robust_accuracy == kc.evaluate(done.model, *validation, threat, "quick").robust_accuracy
    assert paper.history[-1].static_accuracy > paper.robust_accuracy
    assert paper.robust_accuracy < done.robust_accuracy
    assert np.median(last.fol) < np.median(first.fol)
    assert done.defence.cav == pytest.approx(done.clean_accuracy - first.clean_accuracy)
    log, frame = pd.read_csv(tmp_path / "log.csv"), done.to_frame()
    np.testing.assert_allclose(log[["val_robust_accuracy", "nc"]], frame[["robust_accuracy", "nc"]][1:])
    assert len(done.plot().axes[0].lines) == 5
    assert all(np.array_equal(*pair) for pair in zip(weights, trained.get_weights(), strict=True))


def test_a_repair_under_corruptions_gives_seen_and_unseen_kinds_apart(trained, fashion):
    (x, y), threat = (array[:100] for array in fashion[1]), kc.threats.Corruptions("contrast", 5)
    done = kc.harden(trained, fashion[0], (x, y), threat, rounds=1, updates=150, verbose=False)
    faded = 0.15 * x + 0.85 * x.mean(axis=(1, 2), keepdims=True)
    for table, model in ((done.before, trained), (done.after, done.model)):
        frame = table.to_frame()
        assert table.seen_accuracy == np.mean(np.argmax(model(faded), axis=1) == y)
        assert table.unseen_accuracy == pytest.approx(frame.accuracy[~frame.seen].mean()) and len(frame) == 15
    assert done.after.seen_accuracy > done.before.seen_accuracy + 0.1


def test_a_repair_is_kept_though_one_corruption_still_breaks_every_input():
    x = np.random.default_rng(0).uniform(0.1, 0.101, (400, 4, 4, 1)).astype("float32")
    y = np.arange(400) % 2
    x[y == 1, :2] += 0.5
    kernel = np.outer(np.repeat([1.0, 0], 8), [0, 1])
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])
    model.set_weights([kernel, np.array([2.8, 0])])

    def swapped(images, severity):  # into the other class, which no training can mend
        return images + np.where(images[:, :1, :1] > 0.4, -0.5, 0.5) * (np.arange(4) < 2)[:, None, None]

    def lifted(images, severity):
        return images + 0.28

    # Training on contradictory labels ends anywhere, so the repair is set by hand: a bias that withstands `lifted`.
    repair = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: repair.model.model.weights[1].assign([4, 0])
    )
    threat = kc.threats.Corruptions([swapped, lifted], 1)
    options = {
        "rounds": 1,
        "updates": 1,
        "optimizer": keras.optimizers.SGD(0.0),
        "callbacks": [repair],
        "max_class_drop": 1,
        "seeds": 1000,
        "verbose": False,
    }
    done = kc.harden(model, (x[:300], y[:300]), (x[300:], y[300:]), threat, **options)
    assert [one.robust_accuracy for one in done.history] == [0, 0]
    assert (done.best_round, done.warnings) == (1, [])
    assert done.after.seen_accuracy > done.before.seen_accuracy + 0.15


@pytest.mark.numerical
@pytest.mark.slow_on_jax
def test_a_killed_run_resumes_to_the_same_model(tmp_path):
    def kill(batch, logs):
        seen.append(batch)
        if len(seen) == 40:
            raise SystemExit

    seen, path, whole = [], tmp_path / "run.npz", harden()
    with pytest.raises(SystemExit):
        harden(checkpoint=path, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=kill)])
    resumed = harden(checkpoint=path, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=kill)])
    assert len(seen) == 40 + 60
    assert (whole.stop_reason, whole.robust_accuracy > 0.9) == ("rounds", True)
    pd.testing.assert_frame_equal(resumed.to_frame(), whole.to_frame())
    np.testing.assert_array_equal(resumed.model.get_weights()[0], whole.model.get_weights()[0])
    with pytest.raises(kc.InputError, match="other recipe"):
        harden(checkpoint=path, seed=1)


def test_a_checkpoint_is_refused_for_another_mask_generator_or_threshold(tmp_path):
    def call(free=0, generator=None, threshold=None):
        model, threat = kc.Classifier(network, threshold=threshold), kc.Threat(0.1, mask=np.arange(20) == free)
        options = {"generator": generator, "checkpoint": tmp_path / "run.npz", "attacks": [kc.attacks.FGSM(threat)]}
        return kc.harden(model, TRAIN, VALIDATION, threat, rounds=1, updates=1, seeds=5, verbose=False, **options)

    network = fragile()
    call()
    with pytest.raises(kc.InputError, match="other threat, classifier and generator"):
        call(1, kc.attacks.FGSM(THREAT), 0.9)


def test_a_normalization_is_copied_as_adapted():
    model = fragile(keras.layers.Normalization())
    model.layers[1].adapt(X)
    np.testing.assert_array_equal(copy_of(model, X[:8])(X), model(X))
    np.testing.assert_array_equal(untrained(model, X[:8]).layers[1](X), model.layers[1](X))


def test_a_version_1_checkpoint_opens():
    saved = Checkpoint.load(Path(__file__).with_name("checkpoint_v1.npz"))
    assert [done.round for done in saved.history] == [0, 1]
    assert (saved.cases[0].shape, saved.best_weights[0].shape, saved.optimizer[0]) == ((20, 20), (20, 2), 30)


def test_clipped_fol_selects_the_cases_and_belongs_to_the_checkpoint(tmp_path, monkeypatch):
    def noting(*arguments, **options):
        chosen.append(kc.selection.select(*arguments, **options))
        return chosen[-1]

    chosen, model = [], fragile()
    model.set_weights([1000 * weight for weight in model.get_weights()])  # sure of its mistakes
    monkeypatch.setattr("kerascov._src.train.cases.select", noting)
    options = {"rounds": 1, "updates": 1, "checkpoint": tmp_path / "run.npz"}
    harden(model, clipped=True, **options)
    assert not chosen[0].scores[10:].any()
    assert kc.selection.fol(model, chosen[0].x, chosen[0].y, THREAT)[10:].all()
    with pytest.raises(kc.InputError, match="other recipe"):
        harden(model, **options)
    with pytest.raises(kc.InputError, match="'be_st' and 'km_st'"):
        harden(model, clipped=True, selector="deep_gini")


def test_it_stops_at_the_target_with_any_generator_and_selector():
    pools = []

    def first_few(model, pool, n):
        pools.append(pool)
        return np.arange(3)

    generators = [kc.fuzzing.FOLFuzz(THREAT), kc.attacks.FGSM(THREAT)]
    done = harden(target=0.5, rounds=6, generator=generators, selector=first_few)
    assert done.stop_reason == "target"
    assert done.history[-1].robust_accuracy >= 0.5 > done.history[-2].robust_accuracy
    assert (done.history[1].generated, done.history[1].selected) == (len(pools[0].y), 3)


def test_budgets_are_kept():
    done = harden(max_passes=60_000, updates=1000)
    assert done.stop_reason == "max_passes"
    assert done.cost.passes < 1.25 * 60_000
    done = harden(time_limit=0)
    assert (done.stop_reason, len(done.history)) == ("time_limit", 1)


@pytest.mark.parametrize(("max_clean_drop", "reason"), [(0.1, "clean_accuracy"), (1, "collapse")])
def test_a_collapsed_model_is_never_returned_though_it_scores_higher(max_clean_drop, reason):
    class Spoil(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.set_weights([np.outer(np.full(20, 1e-4), [-1, 1]), np.array([1.0, 0])])

    model = fragile()
    done = harden(model, callbacks=[Spoil()], optimizer=keras.optimizers.SGD(0.0), max_clean_drop=max_clean_drop)
    assert done.history[1].robust_accuracy > done.history[0].robust_accuracy
    assert (done.stop_reason, done.best_round) == (reason, 0)
    np.testing.assert_array_equal(done.model(X), model(X))


def test_it_warns_when_only_static_accuracy_rises():
    class Memorise(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            # Half of the fragile features change sides, which cancels the old examples and stops no new one.
            self.model.set_weights([np.outer(np.r_[0.3, [1] * 10, [-1] * 9], [-1, 1]), np.zeros(2)])

    with pytest.warns(kc.KerascovWarning, match="Static accuracy rose"):
        harden(rounds=1, callbacks=[Memorise()], optimizer=keras.optimizers.SGD(0.0))


def test_a_model_with_an_adapted_lookup_is_hardened_and_resumed(tmp_path):
    x = {"amount": X[:120], "colour": np.where(X[:120, :1] > 0.5, "red", "blue")}
    lookup = keras.layers.StringLookup(output_mode="one_hot", name="lookup")
    lookup.adapt(x["colour"])
    inputs = {"amount": keras.Input((20,), name="amount"), "colour": keras.Input((1,), dtype="string", name="colour")}
    joined = keras.layers.Concatenate()([inputs["amount"], lookup(inputs["colour"])])
    model = kc.Classifier(keras.Model(inputs, keras.layers.Dense(2, "softmax")(joined)), inputs="amount")
    model.model.layers[-1].set_weights([np.outer(np.eye(23)[0], [-1, 1]), np.array([0.5, -0.5])])
    parts = [({name: a[rows] for name, a in x.items()}, Y[rows]) for rows in (slice(80), slice(80, 120))]
    options = {"updates": 2, "checkpoint": tmp_path / "run.npz", "max_clean_drop": 1, "verbose": False}
    kc.harden(model, *parts, THREAT, rounds=1, **options)
    done = kc.harden(model, *parts, THREAT, rounds=2, **options)
    assert len(done.history) == 3 and done.model.get_layer("lookup").get_vocabulary() == lookup.get_vocabulary()


def test_the_sweeps_leave_a_small_budget_to_training():
    x, y = np.random.default_rng(0).random((600, 4, 4, 1), "float32"), np.arange(600) % 2
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])
    options = {"rounds": 1, "updates": 5, "seeds": 50, "max_passes": 30_000, "verbose": False}
    done = kc.harden(model, (x[:100], y[:100]), (x[100:], y[100:]), kc.threats.Corruptions("darkness", 5), **options)
    assert len(done.history) == 2 and done.cost.passes <= 1.1 * 30_000  # a judging that has begun is finished
    assert done.before.inputs == int(0.2 * 30_000 / 2 / 17) == done.after.inputs
