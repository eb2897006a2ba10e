"""Each study at its smoke size, on a researcher's own models, data and criterion."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import kerascov as kc
from kerascov._src.core.storage import load_arrays
from kerascov._src.studies import entry, steps
from kerascov._src.studies.yan import SuiteNC
from tests import gallery

pytestmark = pytest.mark.long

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
    criteria = ["tknp", SuiteNC(0.5), Positive()]
    study = kc.studies.yan(dense, data, THREAT, criteria=criteria, out=tmp_path, **OPTIONS)
    suites, faults = figures(study, "suites"), figures(study, "faults").droplevel("amount")
    assert suites["tknp"].is_monotonic_increasing and suites["tknp"].iloc[-1] > suites["tknp"].iloc[0]
    assert figures(study, "nested").loc["guided", "cases"].tolist() == [5, 10, 15]
    assert faults.loc["pgd", "linf_255"] == pytest.approx(25.5, abs=0.1)
    retrained = figures(study, "crossed")["on_mutants"].droplevel("amount")
    assert "positive" in study.correlations["Coverage against attack metrics"].r.index
    verdicts = study.claims.set_index("claim")["verdict"]
    assert verdicts["NBC and SNAC agree"] == "not run"
    assert set(verdicts) == {"not run", "not comparable"}
    ours = study.claims.set_index("claim")["ours"]
    assert "It is undecided here" in ours["PGD fails more seeds than DeepHunter"]  # one seed ranks nothing
    assert f"against {retrained['no mutants']:.1%}" in ours["Retraining on mutants helps against mutants"]
    assert faults.loc[faults.index != "deephunter", "passes"].tolist() == pytest.approx(
        [faults.loc["pgd", "passes"]] * 4, rel=0.1
    )
    pd.testing.assert_series_equal(pd.read_csv(tmp_path / "yan.csv")["value"], study.table["value"])
    with pytest.raises(kc.InputError, match="no figures for 'nbc'"):
        kc.studies.yan(dense, data, THREAT, criteria=["tknp", "nbc"], beside=[tmp_path / "yan.csv"], **OPTIONS)
    claims, controls = (tmp_path / "yan.html").read_text().split("Our own controls")
    assert "On mnist: 243 to 249 against 77" in claims
    assert "queueing every mutant" in controls and "queueing" not in claims


def test_robot(data):
    study = kc.studies.robot(dense, data, THREAT, **OPTIONS, percents=10, replayed=320, retraining_epochs=2)
    chosen, fuzzed = figures(study, "selection"), figures(study, "fuzzing")
    for strategy in ("be_st", "km_st", "deep_gini", "be_st_unclipped", "random"):
        row = chosen.loc[f"attacks {strategy}", 10]
        assert row["cases"] == 0.1 * 2 * 320
        assert row["static_accuracy"] >= row["static_at_last_epoch"] > 0
    assert fuzzed["passes"].tolist() == pytest.approx([600] * 5, rel=0.05)
    # A misclassified case has a probability of under a half for its label.
    assert figures(study, "losses")["loss"].between(np.log(2), 16.119).all()
    assert "not run" not in set(study.claims["verdict"])
    assert not study.claims["claim"].str.contains("random").any()


def test_cagfuzz(data, tmp_path):
    study = kc.studies.cagfuzz({"a": dense}, data, THREAT, out=tmp_path, **OPTIONS | {"epochs": 5, "checkpoints": 2})
    states = load_arrays(next(tmp_path.glob("*/generator-*")), "study unit", 2)[1]
    assert len({states[f"{name}.0"].tobytes() for name in ("checkpoint 0", "checkpoint 1", "weights")}) == 3
    errors = figures(study, "errors").droplevel("amount")
    assert set(errors.index) == {"cagfuzz", "deephunter", "deepxplore", "fgsm", "noise"}
    assert errors.loc["fgsm", "linf"] == pytest.approx(THREAT.eps / 3, abs=1e-5)
    assert errors.loc["noise", "errors_per_2000"] > 0
    before, curves = figures(study, "retraining").loc[("before", 0), "on_mixed"], figures(study, "relearning")
    assert before > 0.3
    # The same inputs before they were mutated. Mutants are under a quarter of the mixed set.
    unmutated, mutated = figures(study, "mixed")[["with_seeds", "with_mutants"]].iloc[0]
    assert before - 0.25 < mutated <= min(before, unmutated) and unmutated < before + 0.25
    # Training anew with nothing added is the same run that made the model, and fine-tuning starts from it.
    assert (
        curves.loc["none", "on_mixed"].iloc[-1] == before == figures(study, "fine_tuning").loc[("fgsm", 0), "on_mixed"]
    )
    assert set(figures(study, "steering").index.unique("variant")) == {"steered", "unsteered", "noise"}
    assert study.claims.set_index("claim").loc["CAGFuzz finds more errors than FGSM", "verdict"] == "not comparable"


def test_dong_on_a_trained_model_resumes_after_a_kill(data, tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    model, (x, y) = dense(), (part[:120] for part in data[1])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(*data[0], batch_size=128, epochs=3, verbose=0)
    weights, perform, performed = model.get_weights(), steps._perform, []

    def dong(**options):
        return kc.studies.dong(model, (data[0], (x, y)), THREAT, criteria=["nc", "kmnc"], **OPTIONS | options)

    def dying(study, task):
        performed.append(task[0])
        if len(performed) == 4:
            raise KeyboardInterrupt
        return perform(study, task)

    whole = dong()
    monkeypatch.setattr(steps, "_perform", dying)
    with pytest.raises(KeyboardInterrupt):
        dong(out=tmp_path)
    pd.testing.assert_frame_equal(dong(out=tmp_path).table, whole.table)
    whole.table.assign(value=whole.table["value"] ** 3).to_csv(tmp_path / "other.csv", index=False)
    with pytest.raises(kc.InputError, match="would replace"):
        dong(out=tmp_path, beside=tmp_path / "dong.csv")
    shutil.copy(tmp_path / "dong.csv", tmp_path / "same.csv")
    same, other = (
        dong(out=tmp_path, beside=tmp_path / name).claims.set_index("claim").loc["Data sets disagree"]
        for name in ("same.csv", "other.csv")
    )
    assert same["verdict"] == "not run"
    # A constant criterion has no cells, and whether NC moves at all depends on the rounding in training.
    assert other["ours"].startswith(tuple(f"0 of {cells} cells differ in sign, n = 4 and 4" for cells in (2, 4)))
    assert (
        figures(whole, "retraining").loc[("fgsm", 0), "cc"] == 4
    )  # a gradient takes two, and judging x0 and x one each
    assert len(performed) == len(set(performed)) + 1 == 9
    assert all(map(np.array_equal, weights, model.get_weights()))

    original = figures(whole, "models").loc["none", 0]
    assert original["clean_accuracy"] == np.mean(model.predict(x, verbose=0).argmax(1) == y)
    assert original["nc"] == kc.coverage.measure(model, x)["nc"]
    assert original["log_lipschitz"] == pytest.approx(kc.metrics.lipschitz(model).log_bound)
    with pytest.raises(kc.InputError, match="a run with other settings"):
        dong(out=tmp_path, attacked=10)


@pytest.mark.parametrize(
    "change, reason",
    [
        ({}, ""),
        ({"threat": kc.Threat(0.1)}, "threat on this data is L∞ 0.3"),
        ({"threat": kc.Threat(0.3, "l2")}, "threat on this data"),
        ({"models": {"a": "lenet5", "b": dense}}, "not the paper's"),
        ({"size": "smoke"}, "smoke size"),
        ({"dataset": "svhn"}, "data is not named"),
    ],
)
def test_only_the_papers_own_set_up_can_judge_it(change, reason):
    theirs = {"size": "small", "dataset": "mnist", "threat": kc.Threat(0.3), "models": {"a": "lenet5"}}
    caveat = entry._caveat("dong", papers=("mnist",), **theirs | change)
    assert reason in caveat and bool(caveat) == bool(reason)


def stored_study(out, **options):
    model = gallery.sequential((4,), keras.layers.Dense(2, name="last"))
    model.set_weights([np.array([[4, -4], [0, 0], [0, 0], [0, 0]]), np.array([-2, 2])])
    x = (np.arange(160).reshape(40, 4) * 37 % 101 / 100).astype("float32")
    part = x, (x[:, 0] < 0.5).astype("int32")
    options = {"size": "smoke", "criteria": "nc", "out": out, "verbose": False} | options
    return kc.studies.dong({"line": model}, (part, part), THREAT, **options)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_folders_open_whole(version, tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name(f"units_v{version}"), tmp_path / "dong-units")
    monkeypatch.setattr(steps, "_perform", None)
    study = stored_study(tmp_path)
    stored = [row for file in folder.iterdir() for row in load_arrays(file, "study unit", 2)[0]["rows"]]
    assert len(study.table) == len(stored)
    assert figures(study, "models").loc[("none", 0), "clean_accuracy"] == 1
    assert len(study.correlations) == 6
    for options in ({"epochs": 9}, {"size": "small"}, {"criteria": "kmnc"}):
        with pytest.raises(kc.InputError, match="a run with other"):
            stored_study(tmp_path, **options)
    if version == 1:
        with pytest.raises(kc.InputError, match="cannot take more"):
            stored_study(tmp_path, seeds=2)


def test_bad_input_is_refused_before_any_training(data, monkeypatch):
    monkeypatch.setattr(steps, "_perform", None)
    constant = dense()
    constant.set_weights([0 * weight for weight in constant.get_weights()])
    for message, options in {
        "no setting 'seedz'": {"seedz": 3},
        "at chance": {"models": constant},
        "lenet5": {"models": "lenet7"},
        "one name": {"models": [dense, dense]},
        "training and a test part": {"data": data[0][0]},
        "Threat": {"threat": None},
        "dataset= is for naming arrays": {"data": "mnist", "dataset": "svhn"},
        "Only the dong and yan studies": {"beside": "dong.csv"},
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


def test_a_data_set_from_a_file_keeps_its_papers_models_and_budget(run, tmp_path, monkeypatch):
    def refuse(study, models, _):
        raise kc.InputError(f"{', '.join(models)} at {study.threat.eps:.3f}")

    monkeypatch.setattr(entry, "_add_models", refuse)
    x, y = np.zeros((10, 32, 32, 3), "uint8"), np.arange(10)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    for name, dataset, expected in (("yan", "svhn", "sadl3 at 0.031"), ("robot", "cifar10", "resnet20 at 0.010")):
        assert expected in run("study", name, "--size=paper", "--dataset", dataset, "--data", tmp_path / "data.npz")[2]


@pytest.mark.parametrize(
    "change", [{"activation": "tanh"}, {"kernel_regularizer": "l2"}, {"kernel_constraint": "non_neg"}]
)
def test_a_folder_is_refused_to_a_builder_that_differs_in_one_setting(change, data, tmp_path, monkeypatch):
    def study(**options):
        def build():
            return gallery.sequential((8, 8, 1), keras.layers.Flatten(), keras.layers.Dense(10, **options))

        kc.studies.yan({"mine": build}, data, THREAT, out=tmp_path, **OPTIONS)

    def first_unit_alone(context, work, *others):
        run(context, work[:1], *others)
        raise KeyboardInterrupt

    run = steps.run
    monkeypatch.setattr(steps, "run", first_unit_alone)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            study()
    with pytest.raises(kc.InputError, match="with other .*of mine"):
        study(**change)
