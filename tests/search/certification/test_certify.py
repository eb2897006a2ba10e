import json

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from benchmarks import plain_crown
from tests import gallery

RNG = np.random.default_rng(0)
X, W = RNG.uniform(0, 1, (60, 5)).astype("float32"), RNG.normal(size=(5, 3)).astype("float32")
OPEN = (-np.inf, np.inf)


def linear(kernel, activation=None):
    model = gallery.sequential(
        (5,), layers.Rescaling(2.0, -1), layers.Dense(kernel.shape[1], activation, use_bias=False)
    )
    model.set_weights([kernel])
    return model


def assert_just_below(margin, exact, room=1e-4):
    """A bound leaves room for rounding, so it never lies above the exact margin."""
    np.testing.assert_array_less(margin, exact)
    np.testing.assert_allclose(margin, exact, atol=room)


@pytest.fixture(scope="module")
def deep():
    keras.utils.set_random_seed(0)
    model = gallery.sequential((5,), *(layers.Dense(12, "relu") for _ in range(3)), layers.Dense(3, "softmax"))
    model.set_weights([np.random.default_rng(i).normal(0, 0.5, w.shape) for i, w in enumerate(model.weights)])
    model.layers[-1].bias.assign_sub(np.log(model(X)).mean(axis=0))  # so that every class occurs
    return model, np.argmax(model(X), axis=1)


@pytest.mark.numerical
@pytest.mark.parametrize(("norm", "order"), [("linf", 1), ("l2", 2)])
def test_a_linear_models_margin_is_exact(norm, order):
    space, eps, mask = kc.InputSpace(OPEN, std=2.0), np.array([0.1, 0.2, 0.05, 0.3, 0.1]), np.arange(5) < 4
    z, y = (2 * X - 1) @ W, np.arange(60) % 3
    reach = np.linalg.norm((eps * mask)[:, None, None] * (W[:, :, None] - W[:, None]), order, axis=0)
    exact = np.where(np.eye(3)[y], np.inf, z[np.arange(60), y, None] - z - reach[y]).min(axis=1)
    proof = kc.certify(linear(W, "softmax"), gallery.dataset(X, y), None, kc.Threat(eps, norm, mask=mask, space=space))
    assert_just_below(proof.margin, exact)
    assert (
        proof.certified.tolist() == (exact > 0).tolist() and proof.unknown == ((z.argmax(1) == y) & (exact < 0)).sum()
    )


@pytest.mark.numerical
def test_a_threshold_and_a_tolerance_give_their_closed_forms():
    z, reach, threat = (2 * X - 1) @ W, 0.2 * np.abs(W).sum(axis=0), kc.Threat(0.1, bounds=OPEN)
    proof = kc.certify(kc.Classifier(linear(W[:, :1], "sigmoid"), threshold=0.3), X, None, threat, "ibp")
    assert_just_below(proof.margin, np.abs(z[:, 0] - np.log(3 / 7)) - reach[0])
    y, tolerance = z + RNG.normal(0, 0.3, z.shape), reach + np.array([0.3, 0.5, 0.6])
    result = kc.evaluate(kc.tasks.Regression(linear(W), tolerance), X, y, threat, "quick", certify=True)
    assert (
        result.certified.tolist() == (np.abs(z - y) + reach < tolerance).all(axis=1).tolist() == result.robust.tolist()
    )
    assert result.verdicts["unknown"] == 0 < result.verdicts["proved"]
    least = (np.abs(z - y) + reach).mean(axis=0)  # each output's own worst error, on proved inputs too
    assert [attacked for _, attacked in result.per_output.values()] == pytest.approx(least, rel=0.02)


@pytest.mark.numerical
def test_the_bounds_are_those_of_plain_numpy_in_any_amount_of_memory(deep):
    (model, y), threat = deep, kc.Threat(0.1)
    dense, boxes = (
        [one.get_weights() for one in model.layers],
        list(zip(X.clip(0.1) - 0.1, X.clip(None, 0.9) + 0.1, y, strict=True)),
    )
    ibp, crown = (np.array([bound(dense, *box) for box in boxes]) for bound in (plain_crown.ibp, plain_crown.crown))
    ours = {method: kc.certify(model, X, y, threat, method) for method in ("ibp", "crown", "auto")}
    assert_just_below(ours["ibp"].margin, ibp, 1e-3)
    # Ours keeps an interval's end where that is tighter, which may change the slope that CROWN picks.
    assert np.median(np.abs(ours["crown"].margin - crown)) < 5e-4 and (ours["crown"].margin - crown).mean() > -5e-4
    assert ours["ibp"].certified.sum() < ours["crown"].certified.sum() <= ours["auto"].certified.sum()
    assert (ours["auto"].margin > ours["crown"].margin + 0.01).any()
    np.testing.assert_allclose(
        kc.certify(model, X[:5], y[:5], threat, "crown", memory_limit=7000).margin, ours["crown"].margin[:5], atol=1e-5
    )

    plain, proved = (kc.evaluate(model, X, y, threat, "quick", certify=certify) for certify in (False, True))
    assert plain.robust.tolist() == proved.robust.tolist() and plain.certified_accuracy is None
    assert proved.certified[ours["auto"].certified].all() and plain.robust[proved.certified].all()
    assert proved.stages[0].attacked == 60 - ours["auto"].certified.sum() and sum(proved.verdicts.values()) == 60
    late = kc.certify(model, X, y, threat, time_limit=0)
    assert (late.certified_accuracy, late.stop_reason, late.unknown) == (
        0,
        "time_limit",
        60,
    ) and "lack of time" in late.warnings[0]


def test_other_inputs_may_pass_through_anything_and_other_heads_are_ignored():
    inputs = {"word": keras.Input((), dtype="string", name="word"), "size": keras.Input((5,), name="size")}
    word = layers.Embedding(3, 3)(layers.StringLookup(vocabulary=["a", "b"])(inputs["word"]))
    logits = linear(W)(inputs["size"]) + word
    model = keras.Model(inputs, {"kind": logits, "other": layers.LayerNormalization()(logits)})
    x = {"word": RNG.choice(["a", "b"], 60), "size": X}
    z = np.asarray(model({name: ops.convert_to_tensor(part) for name, part in x.items()})["kind"])
    reach = 0.1 * np.abs(W[:, :, None] - W[:, None]).sum(axis=0)[z.argmax(1)]
    exact = np.where(reach, z.max(axis=1, keepdims=True) - z - reach, np.inf).min(axis=1)
    proof = kc.certify(kc.Classifier(model, inputs="size", output="kind"), x, None, kc.Threat(0.05, bounds=OPEN))
    assert_just_below(proof.margin, exact)


def test_a_large_mean_costs_little_precision_and_a_logarithm_of_the_softmax_is_seen_through():
    stack = (
        layers.Normalization(mean=2000, variance=100, axis=None),
        layers.Dense(2, "log_softmax"),
        layers.Dropout(0.5),
    )
    model, x = gallery.sequential((1,), *stack), 2000 + np.arange(5.0, 9)[:, None]
    model.layers[1].set_weights([np.array([[0, 1.0]]), np.zeros(2)])
    proof = kc.certify(model, x, np.ones(4), kc.Threat(1, bounds=OPEN), "crown")
    assert_just_below(proof.margin, [0.4, 0.5, 0.6, 0.7], 1e-3)


def typed(dtype, first):
    x = keras.Input((5,), dtype=dtype)
    return keras.Model(x, layers.Dense(3)(first(x)))


def test_integers_are_proved_only_once_they_are_floats():
    x, threat = np.full((4, 5), 101, "uint8"), kc.Threat(3, bounds=(0, 255))
    assert np.isfinite(kc.certify(typed("uint8", layers.Rescaling(0.01)), x, None, threat, "ibp").margin).all()
    with pytest.raises(kc.InputError, match="wrap round"):
        kc.certify(typed("uint8", lambda x: layers.Flatten()(x) - 100), x, None, threat)


class Cube(layers.Layer):
    def call(self, x):
        return x**3


def test_a_rule_of_the_users_is_used_and_a_wrong_one_is_caught(monkeypatch):
    monkeypatch.setattr("kerascov._src.search.certification.rules.OWN_RULES", {})
    model, threat = gallery.sequential((5,), Cube(name="cube"), linear(W[:, :1])), kc.Threat(0.05, bounds=OPEN)
    with pytest.raises(kc.InputError, match=r"'cube' \(Cube\).*register_rule"):
        kc.certify(model, X, None, threat)
    kc.certification.register_rule(Cube, lambda layer, lower, upper: (layer(lower), layer(upper)))
    sign = np.sign((2 * X**3 - 1) @ W[:, :1])
    exact = sign * ((2 * (X - 0.05 * sign * np.sign(W[:, 0])) ** 3 - 1) @ W[:, :1])
    assert_just_below(kc.certify(model, X, None, threat).margin, exact[:, 0], 1e-3)
    kc.certification.register_rule(Cube, lambda layer, lower, upper: (lower, upper))
    with pytest.raises(kc.InputError, match="do not reproduce"):
        kc.certify(model, X, None, threat)


class Doubled(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


def always_dropping():
    x = keras.Input((5,))
    return keras.Model(x, layers.Dense(3)(layers.Dropout(0.5)(x, training=True)))


@pytest.mark.parametrize(
    ("model", "threat", "message"),
    [
        (lambda: gallery.sequential((5,), Doubled(3)), None, "Doubled"),
        (lambda: gallery.sequential((5,), layers.Softmax(), layers.Dense(3)), None, "only at the end"),
        (lambda: gallery.sequential((5,), layers.Dense(3, dtype="mixed_float16")), None, "mixed_float16"),
        (lambda: typed("float16", layers.Flatten()), None, "rounds to float16"),
        pytest.param(always_dropping, None, "random in inference", marks=gallery.KEPT_IN_TRAINING),
        (
            lambda: kc.Task(linear(W), loss=lambda y, z: z[:, 0], failure=lambda y, z: z[:, 0] > 9),
            None,
            "none for this",
        ),
        (lambda: kc.BlackBox(np.sin), None, "black box"),
        (lambda: linear(W), kc.threats.Occlusion(), "none for Occlusion"),
    ],
)
def test_what_has_no_bound_is_refused_by_name(model, threat, message):
    with pytest.raises(kc.InputError, match=message):
        kc.certify(model(), X, None, threat or kc.Threat(0.1))


def test_a_state_that_does_not_fit_is_refused_with_its_size(deep):
    with pytest.raises(kc.InputError, match=r"take 0.00269 MB.*memory_limit"):
        kc.certify(deep[0], X, None, kc.Threat(0.1), memory_limit=100)


def test_the_audit_and_the_command_give_the_range(deep, run, tmp_path, monkeypatch):
    (model, y), threat = deep, kc.Threat(0.1)
    proof = kc.certify(model, X, y, threat)
    report = kc.audit(model, X, y, threat, plan={"curve": 0, "fuzz": 0, "effort": 1, "checks": 0}, time_limit=None)
    assert proof.certified_accuracy < report.certified_accuracy == report.robust_accuracy
    assert "the figure is exact" in report.to_html()
    monkeypatch.setattr("kerascov._src.search.certification.exact._SMALL_NETWORK", 0)
    report = kc.audit(model, X, y, threat, plan={"curve": 0, "fuzz": 0, "effort": 1, "checks": 0}, time_limit=None)
    assert f"between {proof.certified_accuracy:.1%} and {report.robust_accuracy:.1%}" in report.to_html()
    monkeypatch.setattr(
        "kerascov._src.search.certification.prover.rounding", lambda count: -100
    )  # every bound now seems unsound
    plan = {"curve": 0, "fuzz": 0, "effort": 0, "certified": 5}
    assert kc.audit(model, X, y, threat, plan=plan).certified_accuracy is None
    monkeypatch.undo()
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=X, y=y)
    paths = [tmp_path / name for name in ("model.keras", "data.npz", "rows.csv")]
    code, out, _ = run("certify", *paths[:2], "--eps", 0.1, "--bounds", "0,1", "--out", paths[2], "--json")
    assert code == 0 and json.loads(out)["certified_accuracy"] == proof.certified_accuracy
    assert paths[2].read_text().count("True,True") == proof.certified.sum()


@gallery.NEWER_FILE
def test_crown_proves_what_plain_numpy_does_of_a_published_network(shared):
    model, (x, y) = kc.load_model(shared.DATA / "models" / "mnist_mlp9x200_eran.keras"), shared.mnist(n=12)
    dense = [one.get_weights() for one in model.layers if isinstance(one, layers.Dense)]
    boxes = zip(*(np.clip(x.reshape(12, -1) + move, 0, 1) for move in (-0.015, 0.015)), y, strict=True)
    expected = [plain_crown.crown(dense, *box) > 0 for box in boxes]
    proof = kc.certify(model, x.reshape(-1, *model.input_shape[1:]), y, kc.Threat(0.015), "crown")
    assert proof.certified.tolist() == expected and any(expected)
