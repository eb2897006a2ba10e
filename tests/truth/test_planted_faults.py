"""No gate passes a spoilt model, and each passes its healthy twin, so that doubting everything is no way out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerascov as kc
from tests.truth.cases import draws
from tests.truth.gates import GATES, PLAN
from tests.truth.plants import CLEAN_FAULTS, HIDDEN_FAULTS, QUIET_FAULTS, plants

pytestmark = pytest.mark.long

REGRESSION = {
    "wrap": lambda model: kc.tasks.Regression(model, 0.2),
    "flags": ["--task", "regression", "--tolerance", 0.2],
}


@draws(2)
@given(plants())
def test_a_healthy_twin_passes_every_gate(gates, plant):
    assert gates(plant.model(), plant.model(twin=1), *plant.data()).passed() == GATES


@pytest.mark.parametrize("fault", [*CLEAN_FAULTS, *HIDDEN_FAULTS])
@draws(1)
@given(plant=plants())
def test_a_spoilt_classifier_passes_no_gate(gates, fault, plant):
    assert gates(plant.model(), plant.model(fault, twin=1), *plant.data()).passed() == []


@pytest.mark.parametrize("fault", QUIET_FAULTS)
@draws(1)
@given(plant=plants())
def test_a_fault_that_accuracy_hides_fails_where_its_twin_passes(fault, plant):
    planted, options = plant.planted(fault), {"plan": PLAN | {"attacked": 200}, "time_limit": None}
    assert planted.statuses(1, **options) == ("passed", "passed")
    assert planted.statuses(2, **options) == ("failed", "failed")


@pytest.mark.parametrize(("error", "passed"), [(-0.01, GATES), (0.18, []), (0.3, [])])
@draws(1)
@given(plant=plants())
def test_a_regressor_passes_only_with_an_error_as_small_as_before(gates, error, passed, plant):
    x, _ = plant.data()
    assert gates(plant.regressor(0.01), plant.regressor(error), x, x[:, :2], **REGRESSION).passed() == passed


@draws(6)
@given(plants(), st.sampled_from(CLEAN_FAULTS), st.booleans())
def test_a_served_model_passes_only_if_it_is_the_local_one(run, tmp_path_factory, plant, fault, two_heads):
    make = plant.two_headed if two_heads else plant.model
    folder, local, (x, _) = tmp_path_factory.mktemp("served"), make(), plant.data()
    local.save(folder / "model.keras")
    np.save(folder / "x.npy", x)
    for name, served, code in (("healthy", make(), 0), ("spoilt", make(fault), 1)):
        served.export(folder / name / "1", verbose=False)
        assert kc.serving.check(local, x, folder / name).ok == (code == 0)
        assert (run("check-serving", folder / "model.keras", folder / "x.npy", folder / name)[0] or 0) == code


@draws(2)
@given(plants(), st.sampled_from([255, 1 / 255, -1]))
def test_a_client_with_another_scale_does_not_pass(tmp_path_factory, plant, scale):
    folder, model, (x, _) = tmp_path_factory.mktemp("served"), plant.model(), plant.data()
    model.export(folder / "1", verbose=False)
    assert kc.serving.check(model, x, folder, sent=x.copy()).ok
    assert not kc.serving.check(model, x, folder, sent=scale * x).ok
