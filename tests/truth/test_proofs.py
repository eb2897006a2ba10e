"""No input that is proved may break under `predict`, whatever the model computes and however it rounds."""

import dataclasses

import numpy as np
import pytest
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st

import kerascov as kc
from tests.truth import networks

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
