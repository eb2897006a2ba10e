"""Exact verdicts, against an integer program and against trying every record."""

import itertools
import json

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import optimize

import kerascov as kc
from kerascov._src.core.context import RunContext
from kerascov._src.problem.data import Batch
from kerascov._src.search.certification import exact

OPEN = (-np.inf, np.inf)


def network(rng, *sizes, ending=None):
    hidden = [layers.Dense(size, "relu") for size in sizes[1:-1]]
    return drawn(rng, keras.Sequential([keras.Input(sizes[:1]), *hidden, layers.Dense(sizes[-1], ending)]))


def drawn(rng, model):
    model.set_weights(
        [rng.normal(size=w.shape) * (1.5 / np.sqrt(w.shape[0]) if w.ndim > 1 else 0.2) for w in model.weights]
    )
    return model


def least(weights, low, high, combination):
    """The exact minimum of a combination of a dense ReLU network's outputs, with a binary variable for each neuron."""
    pairs = list(zip(weights[::2], weights[1::2], strict=True))
    count = len(low) + 2 * sum(len(bias) for _, bias in pairs[:-1])
    unit, rows, tops, ends, at = np.eye(count), [], [], [(low, high)], len(low)
    values, is_binary = unit[:at], np.zeros(count)
    for kernel, bias in pairs[:-1]:
        middle, radius = (low + high) / 2 @ kernel + bias, (high - low) / 2 @ np.abs(kernel)
        z, big, size = kernel.T @ values, np.abs(middle) + radius, len(bias)
        values, on, at = unit[at : at + size], unit[at + size : at + 2 * size], at + 2 * size
        rows += [z - values, values - z + big[:, None] * on, values - big[:, None] * on]
        tops += [-bias, bias + big, 0 * bias]
        low, high = np.maximum(middle - radius, 0), np.maximum(middle + radius, 0)
        ends += [(low, high), (0 * low, 0 * low + 1)]
        is_binary[at - size : at] = 1
    limits = optimize.LinearConstraint(np.vstack(rows), ub=np.concatenate(tops))
    cost, bounds = pairs[-1][0] @ combination @ values, optimize.Bounds(*np.hstack(ends))
    found = optimize.milp(cost, constraints=limits, integrality=is_binary, bounds=bounds, options={"mip_rel_gap": 1e-3})
    return found.fun + pairs[-1][1] @ combination


def held_against_the_integer_program(sizes, eps, networks, seed):
    rng, verdicts, branched = np.random.default_rng(seed), [], 0
    model, classes = network(rng, *sizes), np.eye(sizes[-1])
    for _ in range(networks):
        weights, x = [w.astype(float) for w in drawn(rng, model).get_weights()], rng.normal(size=(4, sizes[0]))
        x = x.astype("float32")
        y = model.predict_on_batch(x).argmax(axis=1)
        proof = kc.certify(model, x, y, kc.Threat(eps, bounds=OPEN), "complete")
        for one, label, proved, broken in zip(x.astype(float), y, proof.certified, proof.broken, strict=True):
            rivals = np.delete(classes, label, axis=0)
            truth = min(least(weights, one - eps, one + eps, classes[label] - rival) for rival in rivals)
            assert not (proved and truth <= 0) and not (broken and truth > 1e-5)
        if len(proof.indices):
            assert (model.predict_on_batch(proof.x).argmax(axis=1) != y[proof.indices]).all()
            assert np.abs(proof.x - x[proof.indices]).max() <= eps + 1e-6
        verdicts.append(list(proof.verdicts.values()))
        branched += proof.proved_by["branching"]
    proved, broken, unknown = np.sum(verdicts, axis=0)
    assert proved and broken and branched and unknown <= 0.01 * (proved + broken)


@pytest.mark.numerical
@pytest.mark.long
@pytest.mark.parametrize(("sizes", "eps"), [((3, 8, 8, 3), 0.5), ((16, 8, 8, 2), 0.2)])
@pytest.mark.parametrize("attacks", [True, False])
def test_200_random_networks_get_the_verdicts_of_an_integer_program(sizes, eps, attacks, monkeypatch):
    if not attacks:  # so that branching must find each failure, and a false proof would show
        monkeypatch.setattr("kerascov._src.search.certification.certify.planned", lambda *_: [])
    held_against_the_integer_program(sizes, eps, 50, seed=int(attacks))


@pytest.mark.numerical
@pytest.mark.parametrize("inputs", [2, 20])
def test_a_needle_that_no_gradient_points_to_is_found_and_one_too_short_is_not(inputs):
    model = keras.Sequential([keras.Input((inputs,)), layers.Dense(3, "relu"), layers.Dense(1)])
    x, threat = np.zeros((1, inputs), "float32"), kc.Threat(1.0, bounds=OPEN)
    for height, verdict in ((1.1, "broken"), (0.9, "proved")):
        tent = height * np.array([[1.0], [-2], [1]])
        model.set_weights([np.full((inputs, 3), 100 / inputs), -np.array([69.0, 70, 71]), tent, -np.ones(1)])
        proof = kc.certify(kc.Classifier(model, from_logits=True), x, [0], threat, "complete")
        assert proof.verdicts[verdict] == 1 and len(proof.x) == (verdict == "broken")
        assert verdict == "proved" or model.predict_on_batch(proof.x) > 0


@pytest.mark.long
def test_a_residual_convolutional_network_is_decided_and_evaluate_agrees():
    rng, image = np.random.default_rng(0), keras.Input((5, 5, 1))
    first = layers.Conv2D(2, 3, activation="relu")(layers.Rescaling(2, -1)(image))
    joined = layers.Add()([first, layers.Conv2D(2, 3, padding="same", activation="relu")(first)])
    model = drawn(rng, keras.Model(image, layers.Dense(3, "softmax")(layers.Flatten()(layers.ReLU()(joined)))))
    x, threat = rng.random((40, 5, 5, 1), "float32"), kc.Threat(0.04)
    y = model.predict_on_batch(x).argmax(axis=1)
    proof = kc.certify(model, x, y, threat, "complete")
    assert proof.unknown == 0 and proof.proved_by["branching"] and len(proof.x)
    np.testing.assert_array_equal(proof.certified, kc.evaluate(model, x, y, threat).robust)
    assert kc.evaluate(model, x, y, threat, "quick", certify=True).verdicts == proof.verdicts


def test_a_model_that_cannot_be_branched_gets_plain_bounds_and_is_told_why():
    model = drawn(
        rng := np.random.default_rng(0),
        keras.Sequential([keras.Input((4,)), layers.Dense(16, "tanh"), layers.Dense(2)]),
    )
    x, threat = rng.normal(size=(30, 4)).astype("float32"), kc.Threat(0.4, bounds=OPEN)
    proof = kc.certify(model, x, None, threat, "complete")
    assert (
        proof.unknown and not proof.proved_by["branching"] and "neither linear nor a plain ReLU" in str(proof.warnings)
    )


def test_a_share_of_a_value_beyond_the_reference_is_bounded_too():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, "sigmoid")])
    model.set_weights([np.array([[1.0], [0.01]]), np.array([-95.0])])
    threat = kc.threats.Table(pd.DataFrame({"n": [0, 3, 9], "r": [0, 0.5, 1]}), {"n": "10%", "r": 0.1})
    proof = kc.certify(model, pd.DataFrame({"n": [100, 200], "r": 0.5}), [1, 1], threat, "ibp")
    assert proof.certified.tolist() == [False, True]


def test_an_empty_cell_is_not_bounded_as_if_it_were_zero(monkeypatch):
    class Filled(keras.Layer):
        def call(self, x):
            return keras.ops.where(keras.ops.isnan(x), 5.0, x)

    monkeypatch.setattr("kerascov._src.search.certification.rules.OWN_RULES", {})
    kc.certification.register_rule(Filled, lambda layer, lower, upper: (layer(lower), layer(upper)))
    model = keras.Sequential([keras.Input((2,)), Filled(), layers.Dense(3, "relu"), layers.Dense(1, "sigmoid")])
    model.set_weights(
        [np.array([[4.0] * 3, [10] * 3]), -np.arange(21.0, 24), np.array([[-3.0], [6], [-3]]), np.ones(1)]
    )
    x = np.array([[np.nan, 0], [0, 0]], "float32")
    assert model.predict_on_batch(x + np.float32([0, 0.2]))[0] < 0.5
    assert kc.certify(model, x, [1, 1], kc.Threat(0.5, bounds=OPEN), "ibp").certified.tolist() == [False, True]


@pytest.mark.numerical
@pytest.mark.filterwarnings("ignore:Numbers are searched in float32")
@pytest.mark.parametrize("kind", ["linf", "l2", "table"])
def test_rounding_puts_no_failure_outside_the_budget(kind):
    """Near a million, float32's values lie 0.0625 apart, so the nearest to a move of 0.1 is one of 0.125."""
    model = keras.Sequential([keras.Input((1,)), layers.Rescaling(1.0, -1e6), layers.Dense(1, "sigmoid")])
    x, reference = np.float32([[1e6]]), pd.DataFrame({"a": [0.5, 2e6]})
    threat = kc.threats.Table(reference, {"a": 0.1}) if kind == "table" else kc.Threat(0.1, kind, OPEN)
    for bias, breaks in ((11.0, False), (6.0, True)):
        model.set_weights([np.array([[-100.0]]), np.array([bias])])
        assert kc.certify(model, x, [1], threat, "complete").verdicts["broken"] == breaks
        assert kc.attacks.PGD(threat)(model, x, [1]).success[0] == breaks


@pytest.mark.parametrize("form", ["plain", "nested", "idle ending", "float64"])
def test_a_table_whose_categories_alone_may_change_is_decided(form):
    frame = pd.get_dummies(records(rng := np.random.default_rng(1), 60), dtype="float32") / np.r_[25, 3, [1] * 6]
    plain, groups = network(rng, 8, 12, 2, ending="softmax"), {"job": ["job_a", "job_b", "job_c"]}
    others = [frame.assign(**dict(zip(groups["job"], job, strict=True))) for job in np.eye(3)]
    last = plain.layers[-1].bias
    last.assign(last - np.median(np.log(plain.predict_on_batch(frame.to_numpy())), axis=0))
    y, *answers = (plain.predict_on_batch(one.to_numpy()).argmax(axis=1) for one in (frame, *others))
    stack = {"nested": [plain], "idle ending": [*plain.layers, layers.Dropout(0.5), layers.Flatten()]}
    source = keras.Input((8,), dtype="float64" if form == "float64" else None)
    model = keras.Sequential([source, *stack.get(form, plain.layers)])
    proof = kc.certify(model, frame, y, kc.threats.Table(frame, 0, ["job"], one_hot=groups), "complete")
    assert 0 < proof.certified_accuracy < 1 and not proof.unknown
    np.testing.assert_array_equal(proof.certified, (answers == y).all(axis=0))


def test_the_rounding_within_a_nested_model_is_bounded_when_only_categories_change():
    """Debits and credits that cancel, so that the sign of the sum depends on the order of its terms."""
    rng, source, dense = np.random.default_rng(0), keras.Input((65,)), layers.Dense(1)
    amounts, weights = np.float32(rng.uniform(1e3, 2e3, (40, 32))), rng.uniform(0.5, 1, 32)
    frame = pd.DataFrame(np.c_[amounts, amounts[:, ::-1], np.arange(40) % 2].astype("float32")).rename(columns=str)
    frame.iloc[:8, 0] += 1e3
    model = keras.Model(source, layers.Activation("sigmoid")(keras.Sequential([keras.Input((65,)), dense])(source)))
    dense.set_weights([np.r_[weights, -weights[::-1], 1e-5][:, None], np.zeros(1)])
    proof = kc.certify(model, frame, None, kc.threats.Table(frame, 0, ["64"]), "ibp")
    assert np.flatnonzero(proof.certified).tolist() == list(range(8))


def test_a_tie_that_the_sigmoid_rounds_away_is_no_counterexample():
    model, frame = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid")]), pd.DataFrame({"k": [0, 1]})
    model.set_weights([np.array([[2e-8]]), np.array([-1e-8])])
    assert (model.predict_on_batch(frame.to_numpy()) <= 0.5).all()
    assert not kc.certify(model, frame[:1], [0], kc.threats.Table(frame, 0, ["k"]), "complete").broken.any()


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_an_earlier_predict_on_columns_of_either_shape_does_no_harm(shape):
    tf, frame = pytest.importorskip("tensorflow"), pd.DataFrame({"s": ["car", "tv"], "n": [0.1, 0.2]})
    inputs = {"s": keras.Input((1,), dtype="string", name="s"), "n": keras.Input((1,), name="n")}
    words = layers.StringLookup(vocabulary=["car", "tv"], output_mode="one_hot")(inputs["s"])
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Concatenate()([words, inputs["n"]])))
    model.set_weights([np.ones((4, 1)), np.ones(1)])
    columns = {name: tf.reshape(tf.constant(frame[name].tolist()), shape) for name in frame}
    model.predict(columns, verbose=0)
    threat = kc.threats.Table(frame, {"n": 0.05}, ["s"])
    assert kc.certify(model, frame, [1, 1], threat, "ibp").certified.all()
    model.make_predict_function(force=True)
    model.predict(columns, verbose=0)
    kc.clear_cache()
    model.layers[-1].activation = keras.activations.linear
    with pytest.raises(kc.InputError, match="make_predict_function"):
        kc.certify(model, frame, [1, 1], threat, "ibp")


def test_inputs_that_made_no_progress_take_their_next_turn_by_their_bounds(monkeypatch):
    model, turns = network(rng := np.random.default_rng(0), 20, 24, 24, 2), []
    x, threat, one_round = np.float32(rng.normal(size=(12, 20))), kc.Threat(0.6, bounds=OPEN), exact._one_round

    def watched(prover, batch, effort):
        turns.append(batch.indices)
        return one_round(prover, batch, 0)

    monkeypatch.setattr(exact, "_one_round", watched)
    monkeypatch.setattr("kerascov._src.search.certification.certify.planned", lambda *_: [])
    kc.certify(model, x, None, threat, "complete")
    bounds = kc.certify(model, x, None, threat, "crown").margin
    assert len(turns[1]) > 3 and (np.diff(bounds[turns[1]]) < 0).all()


def test_only_the_last_piece_of_a_dataset_may_branch_until_the_time_limit():
    run, limits = RunContext(1000), []
    for _, own_time in exact.with_time_shares([Batch(np.zeros((5, 1)), None, np.arange(5), None)] * 2, 10, run):
        with own_time():
            limits.append(run.limit)
    assert limits == pytest.approx([250, 1000], abs=5)


def records(rng, count):
    numbers = {"age": rng.integers(20, 30, count), "loans": rng.integers(0, 6, count), "rate": rng.normal(size=count)}
    return pd.DataFrame(numbers | {"job": rng.choice(list("abc"), count), "home": rng.choice(list("xy"), count)})


def every_variation(frame):
    """(the record that each comes from, the variations) for age ± 2, up to 2 more loans, and one other category."""
    rows = []
    for (at, one), years, more in itertools.product(frame.iterrows(), range(-2, 3), range(3)):
        moved = dict(one) | {"age": min(max(one.age + years, 20), 29), "loans": min(one.loans + more, 5), "from": at}
        rows += [moved | {name: value} for name, values in (("job", "abc"), ("home", "xy")) for value in values]
    varied = pd.DataFrame(rows)
    return varied.pop("from").to_numpy(), varied


@pytest.mark.long
@pytest.mark.parametrize("form", ["lookups", "one-hot", "FeatureSpace"])
def test_a_table_gets_the_verdicts_of_trying_every_record(form, monkeypatch):
    monkeypatch.setattr("kerascov._src.search.certification.certify.planned", lambda *_: [])
    tf = pytest.importorskip("tensorflow")
    frame = records(rng := np.random.default_rng(1), 80)
    owners, varied = every_variation(frame)
    scaled, groups = layers.Normalization(mean=[25, 3, *[0] * 6], variance=[30, 10, *[1, 9, 9, 9, 9, 9]]), None
    if form == "one-hot":
        frame, varied = (pd.get_dummies(one, dtype=float) for one in (frame, varied))
        groups = {name: [one for one in frame if one.startswith(name)] for name in ("job", "home")}
        inputs = joined = keras.Input((8,))
    elif form == "FeatureSpace":
        kinds = {name: "string_categorical" if name in ("job", "home") else "float_normalized" for name in frame}
        space, scaled = (
            keras.utils.FeatureSpace(kinds),
            layers.Dense(8, kernel_initializer=keras.initializers.Orthogonal(seed=0)),
        )
        space.adapt(tf.data.Dataset.from_tensors({name: tf.constant(frame[name].tolist()) for name in frame}))
        inputs, joined = space.get_inputs(), space.get_encoded_features()
    else:
        types = {"age": "int64", "job": "string", "home": "string"}
        inputs = {name: keras.Input((1,), dtype=types.get(name), name=name) for name in frame}
        lookups = {"job": list("abc"), "home": list("xy")}
        parts = [layers.Rescaling(1)(inputs[name]) for name in ("age", "loans", "rate")]
        for name, values in lookups.items():
            parts.append(layers.StringLookup(vocabulary=values, num_oov_indices=0, output_mode="one_hot")(inputs[name]))
        joined = layers.Concatenate()(parts)
    model = keras.Model(inputs, network(rng, 8, 12, 12, 2)(scaled(joined)))

    def outputs(rows):
        columns = {name: rows[[name]].to_numpy(str if name in ("job", "home") else None) for name in rows}
        return np.asarray(model(keras.tree.map_structure(tf.constant, rows.to_numpy("float32") if groups else columns)))

    last = model.layers[-1].layers[-1].bias
    last.assign(last - np.median(outputs(frame), axis=0))
    y = outputs(frame).argmax(axis=1)
    holds = np.bincount(owners, outputs(varied).argmax(axis=1) != y[owners]) == 0
    threat = kc.threats.Table(frame, {"age": 2, "loans": (0, 2)}, ["job", "home"], one_hot=groups)
    proof = kc.certify(model, frame, y, threat, "complete")
    assert 0.1 < holds.mean() < 0.9 and proof.unknown == 0
    np.testing.assert_array_equal(proof.certified, holds)
    assert (outputs(proof.x).argmax(axis=1) != y[proof.indices]).all()
    assert len(proof.x.merge(varied.drop_duplicates())) == len(proof.x)
    assert not (kc.certify(model, frame, y, threat, "ibp").certified & ~holds).any()


@pytest.mark.numerical
@pytest.mark.long
@pytest.mark.parametrize("task", ["labels", "score", "autoencoder"])
def test_labels_and_alarms_are_proved_only_where_a_fine_grid_holds(task):
    rng = np.random.default_rng(3)
    model = network(rng, 2, 8, 1 if task == "score" else 2, ending="sigmoid" if task == "labels" else None)
    x, steps = rng.normal(size=(60, 2)).astype("float32"), np.linspace(-0.3, 0.3, 61, dtype="float32")
    grid = x[:, None] + np.array(list(itertools.product(steps, steps)))
    found = model.predict_on_batch(grid.reshape(-1, 2)).reshape(*grid.shape[:2], -1)
    found = np.square(found - grid).mean(axis=2, keepdims=True) if task == "autoencoder" else found
    threshold = np.quantile(found, 0.6, axis=(0, 1)).astype(float)
    y = (found[:, found.shape[1] // 2] > threshold).astype(float)
    y[::3, 1:] = np.nan
    holds = (((found > threshold) == y[:, None]) | np.isnan(y[:, None])).all(axis=(1, 2))
    judged = kc.tasks.MultiLabel(model, threshold) if task == "labels" else kc.tasks.Anomaly(model, threshold[0])
    proof = kc.certify(judged, x, y if task == "labels" else y[:, 0], kc.Threat(0.3, bounds=OPEN), "complete")
    assert not (proof.certified & ~holds).any() and 0 < holds.mean() < 1
    assert proof.certified.sum() >= (0.6 if task == "autoencoder" else 0.97) * holds.sum()


@pytest.mark.long
def test_the_command_writes_the_counterexamples_and_an_audit_says_exact(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = network(rng := np.random.default_rng(2), 4, 16, 16, 3, ending="softmax")
    x = rng.normal(size=(200, 4)).astype("float32")
    y = model.predict_on_batch(x).argmax(axis=1)
    model.save("model.keras")
    np.savez("data.npz", x=x, y=y)
    code, out, err = run(
        "certify", "model.keras", "data.npz", "--eps=0.2", "--method=complete", "--examples=e.npz", "--json"
    )
    assert code == 0, err
    verdicts, examples = json.loads(out)["verdicts"], np.load("e.npz")
    assert verdicts == {"proved": 200 - len(examples["x"]), "broken": len(examples["x"]), "unknown": 0}
    assert (model.predict_on_batch(examples["x"]).argmax(axis=1) != y[examples["input"]]).all()
    audit = kc.audit(model, x, y, kc.Threat(0.2), plan={"attacked": 200, "certified": 200, "fuzz": 0}, verbose=False)
    assert audit.certified_accuracy == pytest.approx(verdicts["proved"] / 200) and "the figure is exact" in str(audit)
