import itertools
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import kerascov as kc
from kerascov._src.search.attacks import queries
from kerascov.threats import Table

RNG = np.random.default_rng(0)
LOANS = pd.DataFrame(
    {
        "age": RNG.integers(20, 40, 80),
        "ratio": RNG.uniform(size=80).round(2),
        "purpose": RNG.choice(["car", "house", "tv"], 80),
        "job": pd.Categorical(RNG.choice(["none", "skilled"], 80)),
        "branch": RNG.choice([3, 7, 11], 80),
    },
    index=np.arange(100, 180),
)
CATEGORIES = ["purpose", "job", "branch"]
QUICK_PLAN = {"effort": 0, "checks": 0}


def columns(frame):
    return {name: keras.ops.convert_to_tensor(np.asarray(column)) for name, column in frame.items()}


@pytest.fixture(scope="module")
def by_name():
    """Its buckets and lookups have no gradient, and its ReLUs make the columns interact."""
    keras.utils.set_random_seed(1)
    kinds = {"age": "int64", "ratio": "float32", "purpose": "string", "job": "string", "branch": "int64"}
    inputs = {name: keras.Input((1,), dtype=kind, name=name) for name, kind in kinds.items()}
    bucket = layers.CategoryEncoding(5, "multi_hot")(layers.Discretization([24, 27, 30, 33])(inputs["age"]))
    parts = [bucket, inputs["ratio"]]
    for name in CATEGORIES:
        lookup = layers.IntegerLookup if name == "branch" else layers.StringLookup
        parts.append(lookup(vocabulary=sorted(set(LOANS[name])), output_mode="one_hot")(inputs[name]))
    hidden = layers.Dense(16, "relu")(layers.Concatenate()([keras.ops.cast(part, "float32") for part in parts]))
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))
    p = model.predict(columns(LOANS), verbose=0)
    model.layers[-1].bias.assign([-np.log(np.quantile(p, 0.08) / (1 - np.quantile(p, 0.08))) + 1e-3])
    return model, answers(model, LOANS)


def answers(model, frame):
    return model.predict(columns(frame), batch_size=8192, verbose=0)[:, 0] > 0.5


def check_valid(found, clean, eps, changes):
    assert list(found.dtypes) == list(clean.dtypes) and list(found.index) == list(clean.index)
    for name in ("age", "ratio"):
        assert np.abs(found[name].to_numpy() - clean[name].to_numpy()).max() <= eps.get(name, 0) * (1 + 1e-5)
        assert found[name].between(LOANS[name].min(), LOANS[name].max()).all()
    assert all(found[name].isin(set(LOANS[name])).all() for name in CATEGORIES)
    assert (found[CATEGORIES].to_numpy() != clean[CATEGORIES].to_numpy()).sum(axis=1).max() <= changes


def brute_force(model, y, steps, categories, changes):
    robust = np.ones(len(LOANS), bool)
    tried = [
        LOANS.assign(age=(LOANS.age + step).clip(20, 39), **dict(zip(group, values, strict=True)))
        for group in itertools.combinations(categories, changes)
        for values in itertools.product(*(set(LOANS[name]) for name in group))
        for step in range(-steps, steps + 1)
    ]
    return robust & (answers(model, pd.concat(tried)).reshape(len(tried), -1) == y).all(axis=0)


@pytest.mark.parametrize("changes", [1, 2])
def test_the_figure_is_that_of_brute_force_in_any_order_of_columns(by_name, changes):
    model, y = by_name
    shuffled = LOANS[LOANS.columns[::-1]].assign(label=y)
    result = kc.evaluate(model, shuffled, y, Table(LOANS, {"age": 2.5}, CATEGORIES, changes))
    assert result.robust.tolist() == brute_force(model, y, 2, CATEGORIES, changes).tolist()
    assert result.robust_accuracy < 0.9 and result.robust.any() and not result.warnings and not result.undecided
    assert result.exhaustive
    assert (answers(model, result.x) == y).tolist() == result.robust.tolist()
    check_valid(result.x, LOANS, {"age": 2}, changes)
    pd.testing.assert_frame_equal(result.x0, LOANS)


def test_a_matrix_model_gives_its_closed_form_and_stays_one_hot():
    frame = pd.get_dummies(LOANS[["age", "ratio", "purpose"]])
    weights, group = np.array([0.2, -3, 0.5, 0, -0.4]), ["purpose_car", "purpose_house", "purpose_tv"]
    model = keras.Sequential([keras.Input((5,)), layers.Dense(1, "sigmoid")])
    model.set_weights([weights[:, None], np.array([-4.437])])
    x = frame.to_numpy(float)
    y = x @ weights > 4.437
    towards = np.where(y, -1, 1)[:, None] * weights
    worst = np.clip(x + np.sign(towards) * [1, 0.3 * frame.ratio.std(ddof=0), 0, 0, 0], x.min(axis=0), x.max(axis=0))
    worst[:, 2:] = np.eye(3)[towards[:, 2:].argmax(axis=1)]
    threat = Table(frame, 0.3, ["purpose"], one_hot={"purpose": group})
    with pytest.raises(kc.InputError, match="column 'purpose_tv' where the reference has 'age'"):
        kc.evaluate(model, frame[frame.columns[::-1]], y, threat, "quick")
    result = kc.evaluate(model, frame.assign(label=y)[["label", *frame]], y, threat, "quick")
    assert result.robust.tolist() == ((worst @ weights > 4.437) == y).tolist() and 0.2 < result.robust_accuracy < 0.9
    assert not result.exhaustive
    for found in (result.x, kc.attacks.PGD(threat, 5)(model, frame, y).x, threat.sample(frame)):
        assert list(found.dtypes) == list(frame.dtypes) and (found[group].sum(axis=1) == 1).all()
        assert (found.age - frame.age).abs().max() == 1 and (found[group] != frame[group]).any(axis=None)
    assert ((result.x.to_numpy(float) @ weights > 4.437) == y).tolist() == result.robust.tolist()


def linear(weights, bias):
    model = keras.Sequential([keras.Input((len(weights),)), layers.Dense(1, "sigmoid")])
    model.set_weights([np.array(weights, float)[:, None], np.array([bias])])
    return model


def test_the_traced_work_does_not_grow_with_the_columns(monkeypatch):
    def casts(width):
        frame = pd.DataFrame(np.random.default_rng(0).random((4, width), "float32"))
        groups = {f"group{i}": [f"on{i}", f"off{i}"] for i in range(width)}
        added = {name: np.arange(4) % 2 == at for pair in groups.values() for at, name in enumerate(pair)}
        added |= {f"code{i}": np.arange(4) % 3 for i in range(width)}
        frame = pd.concat([frame, pd.DataFrame(added).astype("float32")], axis=1)
        threat = Table(frame, 0.1, [*groups, *(f"code{i}" for i in range(width))], one_hot=groups)
        model, calls = linear(np.ones(frame.shape[1]), 0), []
        with monkeypatch.context() as patched:
            patched.setattr(keras.ops, "cast", lambda *given, cast=keras.ops.cast: calls.append(1) or cast(*given))
            kc.attacks.FGSM(threat)(model, frame)
        return len(calls)

    assert 0 < casts(3) == casts(30)


def test_a_wide_records_candidates_are_made_in_pieces_and_repeats_are_not_run(monkeypatch):
    frame, sizes = pd.DataFrame(np.random.default_rng(0).random((9, 50), "float32")), []
    search, model = kc.attacks.TableSearch(Table(frame, 0.01), 1), linear(np.ones(50), 1)
    whole, judge = search(model, frame[:1]), queries.Judge.__call__
    monkeypatch.setattr(queries, "_HELD_VALUES", 1000)
    monkeypatch.setattr(queries.Judge, "__call__", lambda *given: sizes.append(given[1][0].size) or judge(*given))
    pieces = search(model, frame[:1])
    assert max(sizes) <= 1000 and pieces.x.equals(whole.x) and (whole.x <= frame[:1]).all(axis=None)
    assert whole.cost.forward < 2 * 5 * 50  # two rounds of five points a column, of which each has one already


def test_a_group_whose_first_column_was_dropped():
    frame, group = pd.get_dummies(LOANS[["age", "purpose"]], drop_first=True), ["purpose_house", "purpose_tv"]
    model, y = linear([1, 3, 5], -30.5), frame.to_numpy(float) @ [1, 3, 5] > 30.5
    with pytest.raises(kc.InputError, match="add None to the group"):
        Table(frame, categories=["purpose"], one_hot={"purpose": group})
    threat = Table(frame, categories=["purpose"], one_hot={"purpose": [None, *group]})
    result = kc.evaluate(model, frame, y, threat)
    assert result.robust.tolist() == np.where(y, frame.age > 30.5, frame.age + 5 < 30.5).tolist()
    for found in (result.x, threat.sample(frame)):
        assert set(found[group].sum(axis=1)) == {0, 1} and found.age.equals(frame.age)
    assert trainer_of(model, threat).fit(frame, y, verbose=0).history["loss"][0] > 0


def test_dummy_columns_are_recognised():
    frame = pd.get_dummies(LOANS[["age", "purpose"]])
    suggested = r"one_hot=\{'purpose': \['purpose_car', 'purpose_house', 'purpose_tv'\]\}"
    with pytest.raises(kc.InputError, match=suggested):
        Table(frame, categories=["purpose"])
    with pytest.warns(UserWarning, match=suggested):
        Table(frame, categories=["purpose_car", "purpose_tv"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Table(pd.DataFrame({"has_car": [0, 1, 1], "has_tv": [1, 0, 1]}), categories=["has_car"])


def test_the_suggested_group_has_the_columns_whole_name_and_no_amounts():
    frame = pd.get_dummies(LOANS[["purpose"]], prefix="loan_use").assign(loan_use_cost=LOANS.age)
    with pytest.warns(UserWarning, match=r"\{'loan_use': \['loan_use_car', 'loan_use_house', 'loan_use_tv'\]\}"):
        Table(frame, categories=["loan_use_car"])


def test_groups_that_allow_impossible_records_are_doubted():
    frame = pd.get_dummies(LOANS[["purpose"]], dtype=float)
    with pytest.warns(UserWarning, match="lists None, but no record"):
        Table(frame, categories=["use"], one_hot={"use": [*frame, None]})
    with pytest.warns(UserWarning, match=r"\['purpose_tv'\] seem to belong"):
        Table(frame, categories=["use"], one_hot={"use": ["purpose_car", "purpose_house", None]})
    with pytest.raises(kc.InputError, match="must hold only 0 and 1"):
        Table(frame - frame.mean(), categories=["use"], one_hot={"use": list(frame)})
    with pytest.raises(kc.InputError, match="add None"):
        Table(frame[["purpose_car"]], categories=["use"], one_hot={"use": "purpose_car"})


def test_numbers_that_float32_cannot_resolve_give_no_exact_figure():
    frame, model = pd.DataFrame({"stamp": 1_700_000_000 + 1000 * np.arange(80)}), linear([1e-9], 0)
    with pytest.raises(kc.InputError, match="128 apart.*at least 12800"):
        Table(frame, {"stamp": 60})
    with pytest.warns(UserWarning, match="128 apart"):
        Table(frame, {"stamp": 200})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        wide, offset = Table(frame, {"stamp": 12_800}), Table(frame - 1_700_000_000, {"stamp": 60})
    assert not kc.evaluate(model, frame[:4], None, wide).exhaustive
    assert kc.evaluate(model, frame[:4] - 1_700_000_000, None, offset).exhaustive


def test_an_audit_does_not_repeat_or_doubt_a_search_that_tried_everything():
    frame, model = LOANS[["age", "ratio"]], linear([1, 0], -30.5)
    arguments = model, frame, frame.age > 30, Table(frame, {"age": 1})
    weak, strong = (kc.audit(*arguments, plan={"effort": effort, "checks": 0}) for effort in (0, 4))
    assert weak.robust_accuracy == strong.robust_accuracy == np.mean(~frame.age.isin([30, 31]))
    assert len(strong.to_dict()["robustness"]["stages"]) == 1 and "short attacks" not in " ".join(weak.advice)
    assert "had effort" not in " ".join(weak.compare(strong).warnings + strong.compare(weak).warnings)


def test_slips_with_labels_are_named():
    frame, model = LOANS[["age", "ratio"]], linear([1, 0], -30.5)
    y, threat = frame.age > 30, Table(frame, {"age": 1})
    with pytest.raises(kc.InputError, match="no column 'label'.*drop it from the reference"):
        kc.evaluate(model, frame, y, Table(frame.assign(label=y), {"age": 1}))
    with pytest.raises(kc.InputError, match="names.index"):
        kc.evaluate(model, frame, y.map({True: "old", False: "young"}), threat)


def trainer_of(model, threat):
    trainer = kc.AdversarialTraining(model, threat)
    trainer.compile(keras.optimizers.SGD(0.0))
    return trainer


@pytest.mark.parametrize(
    "use",
    [
        kc.evaluate,
        lambda model, x, y, threat: trainer_of(model, threat).fit(x, y),
        lambda model, x, y, threat: trainer_of(model, threat).fit(x, y.to_numpy(), validation_data=(x, y)),
        lambda model, x, y, threat: trainer_of(model, threat).evaluate(x, y),
        lambda model, x, y, threat: kc.attacks.TableSearch(threat)(model, x, y),
        lambda model, x, y, threat: kc.audit(model, x, y, threat, plan=QUICK_PLAN),
        lambda model, x, y, threat: kc.compare(model, model, x, y, threat),
        lambda model, x, y, threat: kc.certify(model, x, y, kc.Threat(1, space=kc.InputSpace((0, 99)))),
        lambda model, x, y, threat: kc.robustness_curve(model, x, y, kc.Threat(1, space=kc.InputSpace((0, 99))), [1]),
        lambda model, x, y, threat: kc.fuzzing.RandomNoise(threat)(model, x, y, budget=80),
        lambda model, x, y, threat: kc.harden(model, (x, y), (x + 1, y.to_numpy()), threat),
        lambda model, x, y, threat: kc.harden(model, (x + 1, y.to_numpy()), (x, y), threat),
        lambda model, x, y, threat: kc.callbacks.Selection((x, y), 8, by="deep_gini"),
        lambda model, x, y, threat: kc.callbacks.Selection((x, y.to_numpy()), 8, by="deep_gini").mix((x, y)),
        lambda model, x, y, threat: kc.selection.fol(model, x, y, threat),
        lambda model, x, y, threat: model.fit(x, y, verbose=0, callbacks=[kc.callbacks.Robustness((x, y), threat)]),
    ],
)
def test_labels_in_another_order_than_the_records_are_refused(use):
    frame, model = LOANS[["age", "ratio"]], linear([1, 0], -30.5)
    model.compile(keras.optimizers.SGD(0.0), "binary_crossentropy")
    with pytest.raises(kc.InputError, match=r"y.loc\[x.index\]"):
        use(model, frame, (frame.age > 30)[::-1], Table(frame, {"age": 1}))


def test_a_threat_that_moves_only_the_label_is_refused(by_name):
    reference = LOANS.assign(label=LOANS.ratio, ratio=LOANS.ratio.round())
    with pytest.raises(kc.InputError, match=r"may change only \['label'\]"):
        kc.evaluate(by_name[0], LOANS, by_name[1], Table(reference, 0.01))


def test_a_record_far_outside_the_reference_is_searched_whole():
    model = keras.Sequential([keras.Input((1,)), layers.Discretization([4.5, 5.5]), layers.CategoryEncoding(3)])
    model.add(layers.Dense(1, "sigmoid"))
    model.set_weights([np.array([[-1.0], [1], [-1]]), np.zeros(1)])
    result = kc.evaluate(model, pd.DataFrame({"n": [7]}), [0], Table(pd.DataFrame({"n": [0, 1]}), {"n": 5}))
    assert result.x.n.tolist() == [5] and result.robust_accuracy == 0


def test_the_failure_that_is_kept_does_not_depend_on_the_speed_of_the_machine(monkeypatch):
    frame, model, found = LOANS[["age", "branch"]], linear([1, 1], -36.5), []
    for quick in (0, 100):
        monkeypatch.setattr("kerascov._src.search.attacks.queries._QUICK_CALL", quick)
        attack = kc.attacks.TableSearch(Table(frame, {"age": 6, "branch": 4}))
        found.append(attack(model, frame[:8], batch_size=16).x)
    assert found[0].equals(found[1]) and not found[0].equals(frame[:8])


def test_findings_are_records_that_survive_a_file(by_name, tmp_path):
    (model, y), eps = by_name, {"age": 3, "ratio": 0.2}
    threat = Table(LOANS, eps, CATEGORIES)
    check_valid(threat.sample(LOANS), LOANS, eps, 1)
    cases = kc.fuzzing.RandomNoise(threat)(model, LOANS, y, budget=400, verbose=False)
    check_valid(cases.x, LOANS.iloc[cases.seed_index], eps, 1)
    assert len(cases) > 20 and (answers(model, cases.x) != cases.y).all()
    assert f"ratio {cases.x0.ratio.iloc[0]:g} → {cases.x.ratio.iloc[0]}" in cases.changes[0]
    cases.save(tmp_path / "cases.npz")
    pd.testing.assert_frame_equal(kc.fuzzing.Findings.load(tmp_path / "cases.npz").x, cases.x, check_categorical=False)
    chosen = kc.selection.select(model, cases, 5)
    pd.testing.assert_frame_equal(chosen.x, cases.x.iloc[chosen.indices])


def test_rows_of_a_matrix_are_not_taken_for_duplicates():
    model, frame = keras.Sequential([keras.Input((2,)), layers.Dense(2)]), LOANS[["age", "ratio"]].drop_duplicates()
    assert kc.fuzzing.RandomNoise(Table(frame, 0.3))(model, frame, budget=50, verbose=False).seeds["duplicate"] == 0


def test_an_audit_ranks_the_columns_as_brute_force_does(by_name):
    model, y = by_name
    report = kc.audit(model, LOANS, y, Table(LOANS, {"age": 2}, CATEGORIES), reference=LOANS, plan=QUICK_PLAN)
    expected = {name: 1 - brute_force(model, y, 0, [name], 1).mean() for name in CATEGORIES}
    expected["age"] = 1 - brute_force(model, y, 2, [], 0).mean()
    assert dict(zip(report.features.feature, report.features.undone, strict=True)) == pytest.approx(expected)
    assert report.features.undone.is_monotonic_decreasing and "Columns that matter" in report.to_html()
    case = report.to_dict(examples=True)["gallery"][0]
    assert all(str(LOANS[name].iloc[int(case["name"][1:])]) == was for name, was, _ in case["cells"])


def test_hardening_unlearns_a_category(by_name):
    model, y = by_name
    held_out = np.tile(np.arange(60, 80), 3)  # 20 rows could not show a gain beyond chance
    threat, data = Table(LOANS, categories=["purpose"]), ((LOANS[:60], y[:60]), (LOANS.iloc[held_out], y[held_out]))
    options = {"rounds": 1, "updates": 60, "optimizer": keras.optimizers.Adam(0.02), "max_clean_drop": 1}
    done = kc.harden(model, *data, threat, **options, verbose=False)
    before, after = (brute_force(one, y, 0, ["purpose"], 1).mean() for one in (model, done.model))
    assert after > before + 0.05 and done.robust_accuracy == brute_force(done.model, y, 0, ["purpose"], 1)[60:].mean()


def test_on_the_credit_data_a_feature_space_model_meets_brute_force(shared):
    from benchmarks.tables import credit

    model, train, x, y = credit(epochs=3)
    x, y, threat = x[:60], y[:60], Table(train, {"age": 2, "months_loan_duration": 3}, ["purpose", "checking_balance"])
    moves = itertools.product(range(-2, 3), range(-3, 4))
    numbers = [x.assign(age=x.age + a, months_loan_duration=x.months_loan_duration + m) for a, m in moves]
    tried = pd.concat(one.assign(**{c: value}) for one in numbers for c in threat.categories for value in set(train[c]))
    for name in threat.eps:
        tried[name] = tried[name].clip(train[name].min(), train[name].max())
    expected = (answers(model, tried).reshape(-1, len(x)) == y).all(axis=0)
    assert kc.evaluate(model, x, y, threat).robust.tolist() == expected.tolist()


def test_frames_in_another_order_never_reach_training_by_position():
    frame, wide = LOANS[["age", "ratio"]].astype(float), kc.Threat(0, bounds=(-np.inf, np.inf))
    model, y, other = (
        keras.Sequential([keras.Input((2,)), layers.Dense(1, "sigmoid")]),
        frame.age > 30,
        frame[["ratio", "age"]],
    )
    model.set_weights([np.array([[1.0], [0]]), np.array([-30.5])])
    trainer = kc.AdversarialTraining(model, wide)
    trainer.compile(keras.optimizers.SGD(0.0))
    with pytest.raises(kc.InputError, match="takes columns by position"):
        trainer.fit(frame, y, validation_data=(other, y), verbose=0)
    with pytest.raises(kc.InputError, match="takes columns by position"):
        kc.callbacks.Selection((other, y), 9).mix((frame, y))
    found = kc.fuzzing.RandomNoise(Table(frame, {"age": 5}))(model, frame, y, budget=200, verbose=False)
    for pool in ((frame, y), found):
        x, _ = kc.callbacks.Selection(pool, 9).mix((frame, y))[0]
        assert len(x) == 35 and (x[:, 0] >= 20).all()
    with pytest.raises(kc.InputError, match="go by position"):
        kc.tasks.Regression(model, pd.Series({"age": 1.0}))


def test_the_command_line_asks_which_of_two_orders_is_the_models(run, tmp_path):
    model, frame = keras.Sequential([keras.Input((2,)), layers.Dense(1, "sigmoid")]), LOANS[["age", "ratio"]]
    model.set_weights([np.array([[1.0], [0]]), np.array([-30.5])])
    model.save(tmp_path / "m.keras")
    for name, order in (("train", ["age", "ratio"]), ("test", ["ratio", "age"])):
        frame[order].assign(label=1 * (frame.age > 30)).to_csv(tmp_path / f"{name}.csv", index=False)
    flags = (
        "--reference",
        tmp_path / "train.csv",
        "--threat",
        "table",
        "--eps",
        "age=1",
        "--plan",
        "effort=0",
        "--out",
        tmp_path / "a.json",
    )
    code, _, error = run("audit", tmp_path / "m.keras", tmp_path / "test.csv", *flags)
    assert code == 2 and "--columns" in error
    code, _, error = run("audit", tmp_path / "m.keras", tmp_path / "test.csv", *flags, "--columns", "age,ratio")
    assert code == 0, error
    report = kc.Audit.load(tmp_path / "a.json")
    assert report.clean_accuracy == 1 and "short attacks" not in str(report.advice)


def test_a_series_of_budgets_is_never_taken_by_position():
    model, frame = keras.Sequential([keras.Input((2,)), layers.Dense(2)]), LOANS[["age", "ratio"]]
    eps, ends = pd.Series({"ratio": 0.1, "age": 2}), (frame.min()[::-1], frame.max()[::-1])
    for threat in (kc.Threat(eps, bounds=(-np.inf, np.inf)), kc.Threat(0.1, bounds=ends)):
        with pytest.raises(kc.InputError, match=r"is for the columns \['ratio', 'age'\]"):
            kc.evaluate(model, frame, None, threat)
    assert [(one.name, one.budget) for one in Table(frame, eps).columns] == [("age", 2), ("ratio", 0.1)]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (LOANS.drop(columns="job"), {"eps": 1}, "no column 'job'"),
        (LOANS.replace("tv", "boat"), {"categories": ["purpose"]}, "'purpose' holds a value"),
        (LOANS.replace("tv", None), {"eps": 1}, "no value in the column 'purpose'"),
        (LOANS, {"eps": {"agee": 1}}, "no column 'agee'"),
        (LOANS, {"eps": {"purpose": 1}}, "'purpose' holds categories"),
        (LOANS, {"eps": {"label": 1, "age": 1}}, "may change 'label', but the model takes only"),
        (LOANS, {}, "lets no column change.*Give eps"),
        (LOANS, {"eps": {"age": 0.5}}, "lets no column change.*'age' holds only whole numbers"),
        (LOANS, {"categories": ["label"]}, "lets no column change.*'label' has only one value"),
    ],
)
def test_bad_columns_are_named(by_name, frame, options, message):
    with pytest.raises(kc.InputError, match=message):
        kc.evaluate(by_name[0], frame, by_name[1], Table(LOANS.assign(label=1), **options))
