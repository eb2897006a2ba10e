"""Each study at its smoke size, on a researcher's own models, data and criterion."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import kerascov as kc
from kerascov.studies import units
from tests import gallery

THREAT = kc.Threat(0.1)
OPTIONS = {"size": "smoke", "verbose": False, "epochs": 12, "batch_size": 32}


class Positive(kc.coverage.Criterion):
    name = "positive"

    def profile(self, neurons, fitted):
        return neurons.values > 0


def dense():
    stack = keras.layers.Rescaling(4.0, -1), keras.layers.Flatten(), keras.layers.Dense(48, "relu")
    return gallery.sequential((8, 8, 1), *stack, keras.layers.Dense(10))


@pytest.fixture(scope="module")
def data(fashion):
    return [(x[:, 2:26, 2:26].reshape(-1, 8, 3, 8, 3, 1).mean(axis=(2, 4)), y) for x, y in fashion]


def figures(study, part):
    return study.to_frame(part).set_index(["variant", "amount"])


def test_yan(data, tmp_path):
    study = kc.studies.yan(dense, data, THREAT, criteria=["kmnc", "tknp", Positive()], out=tmp_path, **OPTIONS)
    suites, faults = figures(study, "suites"), figures(study, "faults").droplevel("amount")
    assert suites["tknp"].is_monotonic_increasing and suites["tknp"].iloc[-1] > suites["tknp"].iloc[0]
    assert figures(study, "nested").loc["guided", "cases"].tolist() == [5, 10, 15]
    assert faults.loc["pgd", "linf_255"] == pytest.approx(25.5, abs=0.1)
    assert "positive" in study.correlations["Coverage against attack metrics"].r.index
    verdicts = study.claims.set_index("claim")["verdict"]
    assert verdicts["NBC and SNAC agree"] == "not run"
    assert verdicts["PGD fails more seeds than DeepHunter"] == "undecided"  # one seed ranks nothing
    assert verdicts["Coverage and attack metrics correlate weakly"] == "undecided"
    pd.testing.assert_series_equal(pd.read_csv(tmp_path / "yan.csv")["value"], study.table["value"])
    assert "99.9% against 4.3%" in (tmp_path / "yan.html").read_text()


def test_robot(data):
    study = kc.studies.robot(dense, data, THREAT, **OPTIONS, percents=10)
    chosen, fuzzed = figures(study, "selection"), figures(study, "fuzzing")
    for strategy in ("be_st", "km_st", "deep_gini", "random"):
        row = chosen.loc[f"attacks {strategy}", 10]
        assert row["cases"] == 0.1 * 2 * 640
        assert row["static_accuracy"] > 0
        assert row["robust_accuracy"] <= row["robust_at_third"]
    assert fuzzed["passes"].tolist() == pytest.approx([600] * 3, rel=0.05)


def test_cagfuzz(data):
    study = kc.studies.cagfuzz({"a": dense}, data, THREAT, **OPTIONS)
    errors = figures(study, "errors").droplevel("amount")
    assert set(errors.index) == {"cagfuzz", "deephunter", "deepxplore", "fgsm", "noise"}
    assert errors.loc["fgsm", "linf"] == pytest.approx(THREAT.eps / 3, abs=1e-5)
    assert errors.loc["noise", "errors_per_2000"] > 0
    assert figures(study, "retraining")["on_mixed"].between(0.3, 1).all()


def test_dong_on_a_trained_model_resumes_after_a_kill(data, tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    model, (x, y) = dense(), (part[:120] for part in data[1])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(*data[0], batch_size=128, epochs=3, verbose=0)
    weights, perform, performed = model.get_weights(), units._perform, []

    def dong(**options):
        return kc.studies.dong(model, (data[0], (x, y)), THREAT, criteria=["nc", "kmnc"], **OPTIONS | options)

    def dying(study, task):
        performed.append(task[0])
        if len(performed) == 4:
            raise KeyboardInterrupt
        return perform(study, task)

    whole = dong()
    monkeypatch.setattr(units, "_perform", dying)
    with pytest.raises(KeyboardInterrupt):
        dong(out=tmp_path)
    pd.testing.assert_frame_equal(dong(out=tmp_path).table, whole.table)
    assert len(performed) == len(set(performed)) + 1 == 9
    assert all(map(np.array_equal, weights, model.get_weights()))

    original = figures(whole, "models").loc["none", 0]
    assert original["clean_accuracy"] == np.mean(model.predict(x, verbose=0).argmax(1) == y)
    assert original["nc"] == kc.coverage.measure(model, x)["nc"]
    assert original["log_lipschitz"] == pytest.approx(kc.metrics.lipschitz(model).log_bound)
    with pytest.raises(kc.InputError, match="a run with other settings"):
        dong(out=tmp_path, attacked=10)


def stored_study(out):
    model = gallery.sequential((4,), keras.layers.Dense(2, name="last"))
    model.set_weights([np.array([[4, -4], [0, 0], [0, 0], [0, 0]]), np.array([-2, 2])])
    x = (np.arange(160).reshape(40, 4) * 37 % 101 / 100).astype("float32")
    part = x, (x[:, 0] < 0.5).astype("int32")
    return kc.studies.dong({"line": model}, (part, part), THREAT, size="smoke", criteria="nc", out=out, verbose=False)


def test_units_of_format_1_are_resumed(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("units_v1"), tmp_path / "dong-units")
    monkeypatch.setattr(units, "_perform", None)
    assert figures(stored_study(tmp_path), "models").loc[("none", 0), "clean_accuracy"] == 1


def test_bad_input_is_refused_before_any_training(data, monkeypatch):
    monkeypatch.setattr(units, "_perform", None)
    constant = dense()
    constant.set_weights([0 * weight for weight in constant.get_weights()])
    for message, options in {
        "no setting 'seedz'": {"seedz": 3},
        "at chance": {"models": constant},
        "lenet5": {"models": "lenet7"},
        "one name": {"models": [dense, dense]},
        "training and a test part": {"data": data[0][0]},
        "Threat": {"threat": None},
        "bounds": {"data": [(255 * x, y) for x, y in data]},
    }.items():
        with pytest.raises(kc.InputError, match=message):
            kc.studies.robot(**{"models": dense, "data": data, "threat": THREAT} | options)


def test_the_command_with_no_data_and_no_model(run, tmp_path):
    code, out, _ = run("study", "dong", "--size=smoke", "--set=clever_inputs=5", f"--out={tmp_path}", "--json")
    result = json.loads(out)
    assert (code, result["settings"]["models"], result["settings"]["clever_inputs"]) == (0, ["lenet5"], 5)
    assert Path(result["page"]).read_text().count("<img") == 6
    assert pd.read_csv(result["table"]).query("part == 'trained' and metric == 'clean_accuracy'")["value"].item() > 0.5


def test_a_data_set_from_a_file_keeps_its_own_models(run, tmp_path, monkeypatch):
    def refuse(models, *_, **__):
        raise kc.InputError(", ".join(models))

    monkeypatch.setattr(kc.studies, "yan", refuse)
    x, y = np.zeros((10, 32, 32, 3), "uint8"), np.arange(10)
    np.savez(tmp_path / "svhn.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert "sadl1, sadl2" in run("study", "yan", "--size=paper", "--dataset=svhn", "--data", tmp_path / "svhn.npz")[2]
