"""Guards, surprise and diagnosis for models without classes, and for data frames."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy.spatial import distance

import kerascov as kc
from tests import gallery

NAMES = ["age", "height", "weight"]


def people(rows, seed):
    return pd.DataFrame(np.random.default_rng(seed).normal((4, 17, 7), (1.2, 0.9, 1.5), (rows, 3)), columns=NAMES)


def regressor():
    return keras.Sequential([keras.Input((3,)), layers.Dense(3, name="hidden"), layers.Dense(1)])


@pytest.fixture(scope="module")
def task():
    keras.utils.set_random_seed(0)
    return kc.tasks.Regression(regressor(), tolerance=0.5)


@pytest.mark.numerical
def test_a_regressor_is_guarded_at_the_rate_asked_for_and_reads_frames_by_name(task):
    guarded = kc.serving.guard(task, people(3000, 0), 0.05, held_out=people(4000, 1), per_class=True)
    new = people(4000, 2)
    outputs = guarded.predict_on_batch(new[NAMES[::-1]].assign(name="x"))
    np.testing.assert_allclose(outputs["prediction"], task.model(new.to_numpy("float32")), atol=1e-4)
    assert 1 - outputs["accepted"].mean() == pytest.approx(0.05, abs=0.015)
    assert not guarded.predict_on_batch(new.assign(height=new.height / 10))["accepted"].any()
    assert guarded.predict_on_batch(new.astype("Float64").assign(age=pd.NA))["reason"].tolist() == [1] * 4000
    with pytest.raises(kc.InputError, match="no column 'age'"):
        guarded.predict(new[NAMES[1:]])


@gallery.NEWER_FILE
def test_format_version_3_still_opens():
    guarded, x = kc.load_model(Path(__file__).with_name("guarded_v3.keras")), people(1000, 0)
    sent = x[:200].assign(height=x.height / 100)[NAMES[::-1]]
    outputs = guarded.predict(pd.concat([x[:1], sent[:1]])[NAMES[::-1]], verbose=0)
    assert outputs["reason"].tolist() == [0, 2]
    found = kc.serving.diagnose(x, sent, guarded)
    assert (found.cause, "['height']" in found.fix, found.changed) == ("scale", True, 1)


def test_a_u_net_with_a_task_of_the_users_own_is_saved_without_its_functions(tmp_path):
    pixels = keras.Input((8, 8, 1))
    skip = layers.Conv2D(3, 3, padding="same", activation="relu")(pixels)
    joined = layers.Concatenate(name="joined")([skip, layers.UpSampling2D()(layers.MaxPool2D()(skip))])
    model = keras.Model(pixels, layers.Conv2D(2, 1, activation="softmax")(joined))
    x, new = np.random.default_rng(0).random((2, 2000, 8, 8, 1), "float32")
    assert list(kc.activations(model, x[:4], "penultimate")) == ["joined"]
    own = kc.Task(model, loss=lambda y, out: out[:, 0, 0, 0], failure=lambda y, out: out[:, 0, 0, 0] > 0.5)
    kc.serving.guard(own, x, 0.05).save(tmp_path / "guarded.keras")
    guarded = kc.load_model(tmp_path / "guarded.keras")
    assert 1 - guarded.predict_on_batch(new)["accepted"].mean() == pytest.approx(0.05, abs=0.025)
    assert not guarded.predict_on_batch(new / 2)["accepted"].any()
    assert "pass the Task" in kc.serving.diagnose(x, 255 * new[:200], guarded).notes[0]


def test_surprise_and_coverage_take_a_task_as_one_class_and_frames_by_name(task, tmp_path):
    x, new = people(300, 0), people(20, 1)
    ours, theirs = (rows.to_numpy() @ task.model.get_weights()[0] for rows in (x, new))
    inverse = np.linalg.inv(np.cov(ours.T, ddof=0))
    expected = distance.cdist(theirs, [ours.mean(axis=0)], "mahalanobis", VI=inverse)[:, 0]
    np.testing.assert_allclose(kc.surprise.score(task, new, x, "mdsa"), expected, rtol=1e-2)
    with pytest.raises(kc.InputError, match="takes columns by position"):
        kc.surprise.score(task, new[NAMES[::-1]], x, "mdsa")
    with pytest.raises(kc.InputError, match="DSA needs classes.*Regression"):
        kc.surprise.score(task, new, x)
    with pytest.raises(kc.InputError, match="DSC needs classes"):
        kc.coverage.measure(task, new, x, criteria="dsc")
    kc.coverage.Tracker(task, kc.coverage.MDSC(10, buckets=20)).adapt(x).save(tmp_path / "tracker.npz")
    tracker = kc.coverage.Tracker(task).load(tmp_path / "tracker.npz")
    assert tracker.update(new).result()["mdsc"] == pytest.approx(len(set(expected // 0.5)) / 20)
    with pytest.raises(kc.InputError, match="no column 'weight'"):
        tracker.update(new[NAMES[:2]])
    with pytest.raises(kc.InputError, match="takes columns by position"):
        tracker.update(new[NAMES[::-1]])


def test_diagnose_names_columns_of_numbers_and_of_categories():
    def draw(rows, seed, shares=(0.6, 0.3, 0.1)):
        homes = np.random.default_rng(seed).choice(["own", "rent", "free"], rows, p=shares)
        return people(rows, seed).assign(home=homes, id=[f"{seed}-{row}" for row in range(rows)])

    x, sent = draw(2000, 0), draw(200, 1)
    assert kc.serving.diagnose(x, sent).cause is None
    for requests, cause, column in [
        (sent.assign(home=sent.home.str.upper()), "vocabulary", "'home'"),
        (draw(200, 1, (0.05, 0.15, 0.8)), "drift", "'home'"),
        (sent.assign(weight=sent.weight + 3), "drift", "'weight'"),
    ]:
        found = kc.serving.diagnose(x, requests)
        assert (found.cause, column in found.fix, "'age'" in found.fix) == (cause, True, False)
    with pytest.raises(kc.InputError, match="no column 'home'"):
        kc.serving.diagnose(x, sent.drop(columns="home"))
