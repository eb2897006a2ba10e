"""A table's relative, one-sided and date budgets, its missing values and its attacked classes, on linear models."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov.threats import Table

pytestmark = pytest.mark.numerical
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"amount": RNG.uniform(-200, 900, 150), "age": RNG.integers(18, 70, 150), "income": RNG.normal(size=150)}
)
WEIGHTS, BIAS = np.array([0.004, -0.1, 1.0]), 3.0
Y = FRAME.to_numpy() @ WEIGHTS + BIAS > 0


def linear(fills=True):
    x = keras.Input((3,))
    model = keras.Model(x, layers.Dense(1, "sigmoid")(ops.where(ops.isnan(x), 0.0, x) if fills else x))
    model.set_weights([WEIGHTS[:, None], np.array([BIAS])])
    return model


def holds(**ends):
    """Each named column goes to whichever of its (lowest, highest) values does harm."""
    worst = FRAME.astype(float)
    for name, (low, high) in ends.items():
        rises = (WEIGHTS[FRAME.columns.get_loc(name)] > 0) != Y
        worst[name] = np.where(rises, high, low).clip(FRAME[name].min(), FRAME[name].max())
    return (worst.to_numpy() @ WEIGHTS + BIAS > 0) == Y


A, AGE = FRAME.amount, FRAME.age


@pytest.mark.parametrize(
    ("eps", "ends"),
    [
        ({"amount": "30%"}, {"amount": (A - 0.3 * A.abs(), A + 0.3 * A.abs())}),
        ({"age": (0, 8)}, {"age": (AGE, AGE + 8)}),
        ({"age": "10%"}, {"age": (AGE - AGE // 10, AGE + AGE // 10)}),
        ({"amount": ("-50%", 20), "age": [-3, 0]}, {"amount": (A - A.abs() / 2, A + 20), "age": (AGE - 3, AGE)}),
    ],
)
def test_uneven_budgets_give_their_closed_form(eps, ends):
    threat = Table(FRAME, eps)
    found = kc.evaluate(linear(), FRAME, Y, threat)
    assert (found.robust == holds(**ends)).all() and 0.5 < found.robust_accuracy < 0.98
    for changed in (found.x, threat.sample(FRAME), kc.attacks.PGD(threat)(linear(), FRAME, Y).x):
        for name, (low, high) in ends.items():
            assert changed[name].between(low - 1e-3, high + 1e-3).all() and (changed[name] != FRAME[name]).any()


def test_only_the_named_classes_are_attacked_or_trained_on():
    threat = Table(FRAME, {"age": 8}, classes=[1])
    found = kc.evaluate(linear(), FRAME, Y, threat)
    assert (found.robust == (holds(age=(AGE - 8, AGE + 8)) | ~Y)).all() and not found.undecided
    pd.testing.assert_frame_equal(found.x[~Y], FRAME[~Y])
    assert kc.audit(linear(), FRAME, Y, threat, time_limit=None).robust_accuracy == pytest.approx(found.robust_accuracy)
    assert "nothing was changed" in kc.evaluate(linear(), FRAME[~Y], Y[~Y], threat).warnings[0]
    trainer = kc.AdversarialTraining(linear(), threat)
    trainer.compile()
    logs = trainer.evaluate(FRAME, Y * 1, batch_size=150, verbose=0, return_dict=True)
    assert logs["adversarial_accuracy"] == pytest.approx(found.robust_accuracy)


@pytest.mark.parametrize("changes", [1, 2])
def test_each_missing_value_counts_as_a_change(changes):
    threat = Table(FRAME, missing=["income", "age"], changes=changes)
    found = kc.evaluate(linear(), FRAME, Y, threat)
    lost = [["income"], ["age"], ["income", "age"]][: 1 + changes]
    right = [(FRAME.assign(**dict.fromkeys(names, 0)).to_numpy() @ WEIGHTS + BIAS > 0) == Y for names in lost]
    assert (found.robust == np.all(right, axis=0)).all() and found.exhaustive
    assert found.x[~found.robust].isna().sum(axis=1).between(1, changes).all()
    assert ((found.x == FRAME) | found.x.isna()).all(axis=None)
    assert ((linear().predict(found.x.to_numpy(), verbose=0)[:, 0] > 0.5) == Y).tolist() == found.robust.tolist()
    assert threat.sample(FRAME).isna().sum(axis=1).max() == changes


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_dates_move_by_whole_days(dtype):
    frame = pd.DataFrame({"opened": np.datetime64("2024-01-01", "s") + np.arange(60) * np.timedelta64(1, "D")})
    cut = np.datetime64("2024-01-30T12", "s").astype(int)
    opened = keras.Input((), dtype=dtype, name="opened")
    model = keras.Model({"opened": opened}, ops.sigmoid((ops.cast(opened, "float32") - float(cut)) / 1e5)[:, None])
    y = np.arange(60) >= 30
    for budget, broken in (("3 days", range(27, 33)), ((0, pd.Timedelta(days=2)), range(28, 30))):
        found = kc.evaluate(model, frame, y, threat := Table(frame, {"opened": budget}))
        assert np.flatnonzero(~found.robust).tolist() == list(broken) and found.exhaustive
        for changed in (found.x, threat.sample(frame)):
            moves = (changed.opened - frame.opened) / pd.Timedelta(days=1)
            assert changed.dtypes.equals(frame.dtypes) and moves.isin(range(-3, 4)).all() and moves.any()
        assert ((found.x.opened > "2024-01-30T12") != y).tolist() == (~found.robust).tolist()


DATED = FRAME.assign(opened=pd.date_range("2024", periods=150), town="Oslo")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Table(DATED, {"opened": 3}), "'opened', which holds dates"),
        (lambda: Table(DATED, {"opened": "10%"}), "'opened', which holds dates"),
        (lambda: Table(DATED, {"opened": "1h"}), "too small for the dates of 'opened'"),
        (lambda: Table(DATED, {"age": "3 days"}), "'age', which holds numbers"),
        (lambda: Table(DATED, {"age": (2, 0)}), r"'age'.*\(-2, 0\)"),
        (lambda: Table(DATED, {"age": "-5%"}), "'age'"),
        (lambda: Table(DATED, {"age": "1%"}), "'age' holds only whole numbers"),
        (lambda: Table(DATED, missing=["town"]), "'town' holds others"),
        (lambda: Table(DATED, missing=["wage"]), "no column 'wage'"),
        (lambda: kc.evaluate(linear(False), FRAME, Y, Table(FRAME, missing="age")), "'age' go missing.*gives NaN"),
        (lambda: kc.evaluate(linear(), FRAME, Y, Table(FRAME, 0.1, classes=2)), "model has 2"),
    ],
)
def test_a_budget_that_does_not_fit_is_named(call, words):
    with pytest.raises(kc.InputError, match=words):
        call()
