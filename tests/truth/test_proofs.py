"""No input that is proved may break under `predict`, whatever the model computes and however it rounds."""

import dataclasses
import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st
from keras import layers

import kerascov as kc
from tests.truth import networks
from tests.truth.cases import draws, seeds

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
METHODS = st.sampled_from(["ibp", "crown", "auto", "complete", "evaluate"])


def proved(network, method):
    """(which inputs are proved, their margins if the entry point gives them)."""
    design, chosen = network.design, {"inputs": 0} if network.design.side else {}
    if design.ending == "regression":
        model = kc.tasks.Regression(network.model, network.tolerance, **chosen)
    else:
        model = kc.Classifier(
            network.model, threshold=network.threshold, from_logits=design.ending == "logits" or None, **chosen
        )
    arguments = model, network.inputs(network.x), network.y, kc.Threat(network.eps, design.norm, network.bounds)
    if method == "evaluate":
        return kc.evaluate(*arguments, [kc.attacks.FGSM(arguments[-1])], certify=True).certified, None
    proof = kc.certify(*arguments, method, time_limit=20 if method == "complete" else None)
    return proof.certified, proof.margin


def check(design, method):
    network = networks.Network(design)
    assume(np.abs(network.outputs(network.x[None])).max() < 1e30)
    try:
        certified, margins = proved(network, method)
    except kc.InputError as refusal:
        assume(design.input_type != "int32" or "it holds ids" not in str(refusal))  # as whole numbers without slope do
        assume("NaN or infinite" not in str(refusal))  # a logit may overflow behind a finite probability
        raise
    event(f"proves some: {certified.any()}; some break: {network.breaks.any()}")
    assert not (certified & network.breaks).any(), f"false certificates for {network.x[certified & network.breaks]}"
    if margins is not None and design.ending in ("logits", "regression"):
        slack = 1e-6 * network.tolerance * (design.ending == "regression")  # which is held in float32
        assert not (margins > network.least_margins() + slack).any()


@settings(max_examples=30)
@given(networks.designs(), METHODS)
def test_stock_layers_are_never_refused_and_no_proof_is_false(design, method):
    check(design, method)


@settings(max_examples=25)
@given(networks.designs(networks.TWISTS), METHODS)
def test_what_the_graph_does_not_show_is_refused_by_name_or_proved_truly(design, method):
    try:
        check(design, method)
    except kc.InputError as refusal:
        assert "do not reproduce" not in str(refusal)  # the last line of defence, which only samples


@pytest.mark.numerical
@settings(max_examples=5)
@given(networks.designs(), st.sampled_from([1e-6, 1.0, 1e9]), st.sampled_from(["ibp", "crown", "auto"]))
def test_a_linear_model_is_proved_to_near_its_edge_in_any_unit(design, unit, method):
    """Or proving nothing would pass the tests above."""
    plain = {"blocks": (), "gain": 1.0, "threshold": None, "input_type": "float32", "is_bounded": False, "eps": 0.1}
    design = dataclasses.replace(design, columns=(networks.Column(unit, 0.0, False),) * 2, ending="logits", **plain)
    network = networks.Network(dataclasses.replace(design, scaling="Normalization"))
    least, (certified, _) = network.least_margins(), proved(network, method)
    assert certified[least > 0.01].all() and not certified[least <= 0].any()


@draws(4)
@given(seeds(), st.sampled_from(["classifier", "labels", "anomaly"]), st.sampled_from([1, 1e-3, 1e4]))
def test_records_get_the_verdicts_of_predict_on_every_variation(seed, task, unit):
    rng, columns = np.random.default_rng(seed), ["count", "size", "a", "b", "c"]
    rows = np.column_stack([rng.integers(0, 9, (20, 2)), np.eye(3)[rng.integers(3, size=20)]]).astype("float32")
    rows[:2, :2], rows[:3, 2:], width = [[0], [8]], np.eye(3), {"classifier": 3, "labels": 2, "anomaly": 1}[task]
    ending = {"classifier": "softmax", "labels": "sigmoid"}.get(task)
    stack = (
        layers.Rescaling(unit, -unit),
        layers.Dense(10, "relu"),
        layers.Dense(6, "relu"),
        layers.Dense(width, ending),
    )
    model = keras.Sequential([keras.Input((5,)), *stack])
    weights = [0.4 * rng.normal(size=weight.shape) for weight in model.weights]
    model.set_weights([weights[0] / unit, *weights[1:]])
    moves = itertools.product(range(-1, 2), range(3), np.eye(3))
    varied = np.float32([np.c_[np.clip(rows[:, :2] + step, 0, 8), np.tile(one, (20, 1))] for *step, one in moves])
    clean, outputs = model.predict_on_batch(rows), model.predict_on_batch(varied.reshape(-1, 5)).reshape(27, 20, -1)
    limit = np.clip(clean.mean(axis=0, dtype=float), *((0.01, 0.99) if ending else (-np.inf, np.inf)))

    def answers(found):
        return found.argmax(axis=-1)[..., None] if task == "classifier" else 1 * (found > limit)

    y, frame = answers(clean), pd.DataFrame(rows, columns=columns)
    assume(np.abs(outputs - limit).min() > 1e-6)
    if task != "classifier":
        model = kc.tasks.MultiLabel(model, limit) if task == "labels" else kc.tasks.Anomaly(model, limit[0])
    threat = kc.threats.Table(frame, {"count": 1, "size": (0, 2)}, ["kind"], one_hot={"kind": columns[2:]})
    proof = kc.certify(model, frame, y if task == "labels" else y[:, 0], threat, "complete", time_limit=30)
    holds = (answers(outputs) == y).all(axis=(0, 2))
    assert not (proof.certified & ~holds).any() and not (proof.broken & holds).any() and proof.unknown <= 2
