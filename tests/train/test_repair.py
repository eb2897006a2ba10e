"""One run repairs what an audit found, and returns no bad trade. The models are linear, so the truth is known."""

import json
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import kerascov as kc
from kerascov._src.train.repair import repair_of
from tests import gallery
from tests.train import test_classes as rare
from tests.train.test_adversarial import THREAT, X, Y, fragile

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")]

TRAIN, VALIDATION, TEST = ((X[rows], Y[rows]) for rows in (slice(600), slice(600, 800), slice(800, None)))
PLAN = {"attacked": 200, "effort": 0, "curve": 0, "fuzz": 0, "checks": 0, "certified": 0}
BRIEF = {"rounds": 1, "updates": 1, "seeds": 10, "verbose": False}


class DeadFeatures(kc.threats.FiniteThreat):
    variations = range(1)

    def apply(self, x0, variation):
        return keras.ops.concatenate([x0[:, :1], 0 * x0[:, 1:]], axis=1)


def audited(model, data, threat, **options):
    return kc.audit(model, *data, threat, plan=PLAN, time_limit=None, **options)


def held(model, data, eps):
    """The exact robust accuracy of `fragile`, whose inputs stay clear of the bounds."""
    (kernel, bias), (x, y) = model.get_weights(), data
    slope = 40 * (kernel[:, 1] - kernel[:, 0])
    worst = np.clip(x - eps * (2 * y[:, None] - 1) * np.sign(slope), 0, 1)
    return np.mean((2 * y - 1) * ((worst - 0.5) @ slope + bias[1] - bias[0]) > 0)


def ending_on(*rounds):
    """Options under which each round ends on these weights."""

    class Set(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.set_weights(rounds[epoch])

    return BRIEF | {"rounds": len(rounds), "callbacks": [Set()], "optimizer": keras.optimizers.SGD(0.0)}


@pytest.mark.numerical
@pytest.mark.slow_on_jax
def test_two_threats_are_repaired_at_once_and_tested_on_other_data(capsys):
    model, dead = fragile(), DeadFeatures()
    done = kc.harden(model, TRAIN, VALIDATION, [THREAT, dead], test_data=TEST, rounds=2, updates=80, seeds=50)
    found = done.changes[done.changes["class"] == "all"].set_index("under")
    for column, one in (("old", model), ("new", done.model)):
        for under, eps in (("clean", 0), ("linf", 0.1), ("linf at 0.05", 0.05)):
            assert found.loc[under, column] == pytest.approx(held(one, TEST, eps))
        answers = one.predict(np.asarray(dead.apply(TEST[0], 0)), verbose=0).argmax(1)
        assert found.loc["dead_features", column] == pytest.approx(np.mean(answers == TEST[1]), abs=0.01)
    assert (found.new - found.old)[["linf", "dead_features"]].min() > 0.3 and "linf at 0.05" in done.verdict
    said = capsys.readouterr().err
    assert said.index("will take about") < said.index("Round 1: clean") < said.index("Round 2: clean")


def test_the_budget_starts_at_the_breaking_point_and_follows_the_loss():
    good, poor = ([np.outer(np.eye(20)[0], [-1, 1]), np.array([shift, 0])] for shift in (0, 23))
    done = kc.harden(fragile(), TRAIN, VALIDATION, kc.Threat(0.4), **ending_on(good, poor, good, good))
    assert held(fragile(), VALIDATION, 0.025) > 0.5 > held(fragile(), VALIDATION, 0.05)
    assert [np.log2(one.shares["linf"]) for one in done.history[1:]] == pytest.approx([-2, 0, -1, 0])
    assert done.history[1].under["linf at 0.1"] == pytest.approx(held(done.model, VALIDATION, 0.1))


@pytest.mark.parametrize(
    ("moved", "options", "objection"),
    [
        (0, {}, "gained nothing"),
        (1, {}, "may be chance"),
        (60, {}, ""),
    ],
)
def test_a_gain_must_be_beyond_chance(moved, options, objection):
    """The boundary of one feature moves away from so many inputs, and nothing is lost."""
    x = np.r_[np.linspace(-9, -5, 200), np.linspace(0.001, 4, 200)][:, None].astype("float32")
    y, model = (x[:, 0] > 0).astype(int), gallery.sequential((1,), layers.Dense(1, "sigmoid"))
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    after = [np.ones((1, 1)), np.array([moved * 0.02])]
    done = kc.harden(model, (x - 0.0005, y), (x, y), kc.Threat(2, bounds=(-99, 99)), **ending_on(after), **options)
    assert objection in done.history[1].objection and done.best_round == (not objection)


@pytest.mark.parametrize(("accepted", "best"), [(None, 0), (0.08, 1)])
def test_a_small_gain_does_not_buy_a_loss_unless_that_is_accepted(accepted, best):
    """Of 1,000 inputs, 60 become wrong and 70 become robust."""
    x = np.repeat([-9, -0.5, 0.5, 9], [430, 70, 60, 440]).astype("float32")[:, None]
    y, model = (x[:, 0] > 0).astype(int), gallery.sequential((1,), layers.Dense(1, "sigmoid"))
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    options = ending_on([np.ones((1, 1)), np.array([-0.8])]) | {"max_clean_drop": accepted, "max_class_drop": 0.2}
    done = kc.harden(model, (x + 0.01, y), (x, y), kc.Threat(1, bounds=(-99, 99)), **options)
    assert done.history[1].clean_accuracy == 0.94 and done.best_round == best
    assert best or ("not worth its loss" in done.warnings[-1] and "max_clean_drop" in done.warnings[-1])


@pytest.mark.parametrize(
    ("lost", "objection"), [(24, ""), (60, "fell from 100.0% to 70.0% on 200 inputs: 60 were lost and 0")]
)
def test_half_of_a_lead_over_the_audit_is_excused_and_true_figures_are_told(lost, objection):
    """The audit has a tenth wrong and the validation data none. The round makes some wrong, and the rest robust."""
    model, robust = fragile(), [np.outer(np.eye(20)[0], [-1, 1]), np.zeros(2)]
    report = audited(model, (X, np.where(np.arange(1000) % 10, Y, 1 - Y)), THREAT)
    x, y = VALIDATION[0].copy(), VALIDATION[1]
    x[:, 0] = np.where((y == 1) != (np.arange(200) < lost), 0.8, 0.2)
    done = kc.harden(model, TRAIN, (x, y), report, **ending_on(robust), max_class_drop=0.15)
    assert done.history[1].loss == pytest.approx(lost / 200 - 0.05, abs=0.02)
    assert objection in done.history[1].objection and done.best_round == (not objection)


def test_a_round_that_ruins_another_head_is_not_returned():
    inputs = keras.Input((20,))
    shared = layers.Dense(2, name="shared")(layers.Rescaling(40.0, -20)(inputs))
    model = keras.Model(
        inputs, {"kind": layers.Softmax(name="kind")(shared), "size": layers.Identity(name="size")(shared)}
    )
    model.set_weights(fragile().get_weights())
    parts = [(x, {"kind": y, "size": model.predict(x, verbose=0)["size"] + 0.1}) for x, y in (TRAIN, VALIDATION)]
    robust = [np.outer(np.eye(20)[0], [-1, 1]), np.zeros(2)]
    done = kc.harden(kc.Classifier(model, output="kind"), *parts, THREAT, **ending_on(robust))
    assert done.history[1].robust_accuracy > 0.9 and done.best_round == 0 and "'size'" in done.history[1].objection


def test_a_weak_class_is_repaired_with_no_attack_at_the_audits_threshold():
    model, threat = rare.logistic(1), rare.THREAT.with_eps(0.001)
    report = audited(kc.Classifier(model, threshold=0.6), rare.VALIDATION, threat, class_names=["usual", "fraud"])
    options = {"rounds": 2, "updates": 200, "verbose": False}
    done = kc.harden(model, rare.TRAIN, rare.VALIDATION, report, **options)
    recall = np.mean(done.model.predict(rare.X[2000:][rare.Y[2000:] == 1], verbose=0) > 0.6)
    assert done.history[done.best_round].per_class[1][0] == pytest.approx(recall)
    assert recall > done.history[0].per_class[1][0] + 0.15 and not done.history[1].generated
    assert kc.Classifier(done.model).threshold == 0.6 and f"→ {recall:.1%}" in done.verdict.split("class 'fraud'")[1]


@pytest.mark.numerical
def test_a_tuned_threshold_raises_as_many_alerts_as_before():
    model, x = rare.logistic(1), rare.X
    options = {"rounds": 2, "updates": 150, "max_clean_drop": 1, "verbose": False}
    done = kc.harden(kc.Classifier(model, threshold=0.2), rare.TRAIN, rare.VALIDATION, rare.THREAT, **options)
    before, after = ((one.predict(x, verbose=0) > 0.2).sum() for one in (model, done.model))
    assert abs(done.history[-1].per_class[1][0] - done.history[0].per_class[1][0]) < 0.05 and before == after


def test_a_weak_slice_gets_more_weight():
    """In a tenth of the inputs the label follows another feature, which the model ignores."""
    x = np.random.default_rng(0).uniform(-1, 1, (3000, 2)).astype("float32")
    odd = np.arange(3000) % 10 == 0
    x[odd, 0], x[~odd, 1] = x[odd, 0] / 20, 0
    y, model = (np.where(odd, x[:, 1], x[:, 0]) > 0).astype(int), gallery.sequential((2,), layers.Dense(1, "sigmoid"))
    model.set_weights([np.array([[4.0], [0]]), np.zeros(1)])
    report = audited(model, (x[2000:], y[2000:]), kc.Threat(1e-4, bounds=(-1, 1)), slices={"odd": odd[2000:]})
    done = kc.harden(model, (x[:1500], y[:1500]), (x[1500:2000], y[1500:2000]), report, updates=150, verbose=False)
    right = (done.model.predict(x[2000:], verbose=0)[:, 0] > 0.5) == y[2000:]
    assert report.slices.accuracy[0] < 0.6 and right[odd[2000:]].mean() > 0.8


def test_the_threats_of_a_saved_audit_come_back_exactly(tmp_path):
    space = kc.InputSpace((0, 255), mean=(1 / 3, 2, 3), std=57.123456789)
    threats = [
        kc.Threat(8 / 3, space=space),
        kc.threats.Corruptions(["darkness"], (2, 4), space),
        kc.threats.Spatial(0, 1, space, fill="reflect"),
        kc.threats.Occlusion(0.5, space),
        kc.Threat(3, "l2", space=space),
    ]
    model = gallery.sequential((4, 4, 3), layers.Flatten(), layers.Dense(2))
    x = space.from_pixels(np.random.default_rng(0).uniform(0, 255, (40, 4, 4, 3)))
    saved = audited(model, (x, np.argmax(model(x), axis=1)), threats).save(tmp_path / "audit.json")
    found = repair_of(model, kc.Audit.load(saved)).threats
    assert {one.identity() for one in found.values()} == {one.identity() for one in threats}


def test_an_audit_without_bounds_is_read_from_its_file_on_any_backend(tmp_path):
    model = gallery.sequential((2,), norm := layers.Normalization(), layers.Dense(2))
    saved = audited(model, (rare.X, np.argmax(model(rare.X), axis=1)), rare.THREAT).save(tmp_path / "audit.json")
    norm.count.assign(7)  # whose type is the backend's
    assert repair_of(model, kc.Audit.load(saved)).first.identity() == rare.THREAT.identity()


def test_a_loss_on_the_test_part_fails_the_command_and_spares_an_earlier_model(run, tmp_path, monkeypatch):
    """In the test part, the feature that hardening turns to says nothing."""
    monkeypatch.chdir(tmp_path)
    fragile().save("model.keras")
    shifted = np.column_stack([TEST[0][::-1, 0], TEST[0][:, 1:]])
    np.savez("data.npz", x_train=TRAIN[0], y_train=TRAIN[1], x_test=shifted, y_test=TEST[1])
    np.savez("validation.npz", x=VALIDATION[0], y=VALIDATION[1])
    Path("hardened.keras").write_text("earlier")
    flags = "--eps=0.1 --bounds=0,1 --rounds=2 --updates=80 --validation=validation.npz"
    code, out, _ = run("harden", "model.keras", "data.npz", *flags.split())
    right = np.mean(kc.load_model("hardened.failed.keras").predict(shifted, verbose=0).argmax(1) == TEST[1])
    assert code == 1 and f"clean: 100.0% → {right:.1%}" in out and Path("hardened.keras").read_text() == "earlier"


def test_an_audit_of_something_else_is_refused_with_the_difference(tmp_path):
    model, other = fragile(), fragile()
    other.weights[1].assign([0, 0.01])
    report = audited(kc.Classifier(model, threshold=0.4), TEST, [THREAT, DeadFeatures()], class_names=["a", "b"])
    only_one = X[Y == 0], Y[Y == 0]
    for given, data, audit, options, message in [
        (other, TRAIN, report, {}, "weights are not those"),
        (gallery.sequential((20,), layers.Dense(3)), TRAIN, report, {}, "42 parameters, and this model has 63"),
        (kc.Classifier(model, threshold=0.7), TRAIN, report, {}, "threshold 0.4, and the model is given 0.7"),
        (model, TRAIN, report, {"class_names": ["b", "a"]}, "classes a, b, but this data has b, a"),
        (model, (X, 1 - Y), report, {}, "100% of the class 'a' right, but of its training inputs the model gets 0%"),
        (model, TRAIN, report, {"test_data": VALIDATION}, "All of the test data is in"),
        (model, only_one, report, {}, "the class 'b', of which the training data has no input"),
        (model, TRAIN, kc.Audit.load(report.save(tmp_path / "a.json")), {}, "threat 'dead_features'"),
    ]:
        with pytest.raises(kc.InputError, match=message):
            kc.harden(given, data, VALIDATION, audit, **BRIEF, **options)


def test_the_one_printed_command_repairs_and_spares_an_earlier_model(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fragile().save("model.keras")
    np.savez("train.npz", x=X[:800], y=Y[:800]), np.savez("test.npz", x=TEST[0], y=TEST[1])
    flags = "--eps=0.1 --bounds=0,1 --threshold=0.4 --classes=ham,spam --plan=effort=0,fuzz=0"
    assert run("audit", "model.keras", "test.npz", *flags.split(), "--out=audit.json", "--out=audit.md")[0] == 0
    (command,) = [
        line for line in Path("audit.md").read_text(encoding="utf-8").splitlines() if "  kerascov harden" in line
    ]
    words = shlex.split(command.replace("TRAINING_DATA", "train.npz"))[1:]
    assert words == ["harden", "model.keras", "train.npz", "--from", "audit.json"]

    code, out, errors = run(*words, "--rounds=2", "--updates=60", "--json")
    hardened = kc.load_model("hardened.keras")
    tested = next(row for row in json.loads(out)["changes"] if row["under"] == "linf")
    assert code == 0 and "worst class 'ham'" in errors.replace("spam", "ham") and tested["inputs"] == 200
    assert kc.Classifier(hardened).threshold == 0.4 and tested["new"] > 0.8
    assert tested["new"] == pytest.approx(kc.evaluate(hardened, *TEST, THREAT).robust_accuracy)

    earlier = Path("hardened.keras").read_bytes()
    code, out, _ = run(*words, "--rounds=1", "--updates=1")
    assert code == 0 and "No round was a good trade" in out and Path("hardened.keras").read_bytes() == earlier
    code, _, errors = run("harden", "hardened.keras", *words[2:], "--out=again.keras")
    assert code == 2 and "weights are not those" in errors


def test_rounds_are_shortened_to_fit_a_time_limit(monkeypatch):
    monkeypatch.setattr("kerascov._src.train.retraining.Retrainer.updates_within", lambda *_: 7)
    steps = []
    counting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(batch))
    done = kc.harden(
        fragile(), TRAIN, VALIDATION, THREAT, rounds=2, time_limit=600, callbacks=[counting], verbose=False
    )
    assert steps == 2 * list(range(7)) and done.stop_reason == "rounds"
