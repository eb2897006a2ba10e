"""Attacks, fuzzers, threats and criteria that a user writes from public names, and the checks for them."""

import keras
import numpy as np
import pytest
from keras import ops

import kerascov as kc

pytestmark = pytest.mark.numerical
QUIET = {"verbose": False}


class Brightness(kc.threats.ContinuousThreat):
    def __init__(self, most):
        self.most = most

    def draw(self, x0, random):
        return x0 + self.most * (2 * random.uniform((1,)) - 1)

    def project(self, x, x0):
        return x0 + ops.clip(ops.mean(x - x0, axis=1, keepdims=True), -self.most, self.most)

    def direction(self, gradient):
        return self.most * ops.sign(ops.sum(gradient, axis=1, keepdims=True)) * ops.ones_like(gradient)


class DeadSensor(kc.threats.FiniteThreat):
    variations = (0, 1, 2, 3)

    def apply(self, x0, variation):
        return x0 * (1 - ops.one_hot(variation, 4))


class Fading(kc.threats.ThreatModel):
    def draw(self, x0, random):
        return x0 * (1 - 0.3 * random.uniform((1,)))

    def contains(self, x, x0):
        factor = x / x0
        return ops.all((factor > 0.699) & (factor < 1.001) & (ops.abs(factor - factor[:, :1]) < 1e-4), axis=1)


class Momentum(kc.attacks.StepAttack):
    def __init__(self, threat, steps=5, sign=1):
        super().__init__(threat)
        self.steps, self.sign = steps, sign

    def start(self, context):
        return context.x0, {"velocity": ops.zeros_like(context.x0)}

    def step(self, context, x, seen, memory):
        velocity = 0.9 * memory["velocity"] + seen.gradient
        x = x + self.sign * context.region.ascent(velocity) / self.steps
        return kc.attacks.Step(x, {"velocity": velocity}, context.step + 1 >= self.steps)


class Walking(kc.fuzzing.Strategy):
    def open(self, active):
        for seed in active:
            seed.state["x"] = self.context.x0[seed.index]

    def advance(self, active):
        steps = [seed.state["x"] + self.noise(seed) for seed in active]
        for seed, x in zip(active, self.context.try_candidates(active, steps).x, strict=True):
            seed.state["x"] = x

    def noise(self, seed):
        return seed.rng.normal(0, 0.05, self.context.shape)


def walk(strategy=Walking):
    class Walk(kc.fuzzing.Fuzzer):
        def strategy(self, context):
            return strategy(context)

    return Walk(BALL)


class Negative(kc.coverage.Criterion):
    def profile(self, neurons, fitted):
        return neurons.values < 0


WEIGHTS, BIAS = np.float32([2, 1, -0.5, 1.5]), -2.0
X = np.random.default_rng(0).uniform(0.25, 0.75, (60, 4)).astype("float32")
Y = (X @ WEIGHTS + BIAS > 0).astype(int)
BALL = kc.Threat(0.06)


@pytest.fixture(scope="module")
def linear():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(1, activation="sigmoid")])
    model.set_weights([np.eye(4), np.full(4, -0.3), WEIGHTS[:, None], np.array([BIAS + 0.3 * WEIGHTS.sum()])])
    return model


def survives(*variations):
    return np.all([(x @ WEIGHTS + BIAS > 0) == Y for x in variations], axis=0)


THREATS = {
    "continuous": (Brightness(0.05), survives(X - 0.05, X + 0.05)),
    "finite": (DeadSensor(), survives(*(X * (1 - row) for row in np.eye(4)))),
    "plain": (Fading(), survives(0.7 * X)),
}
WITHIN_THE_BALL = survives(X - 0.06 * np.sign(WEIGHTS), X + 0.06 * np.sign(WEIGHTS))


@pytest.mark.parametrize("kind", THREATS)
def test_a_threat_gives_the_closed_form_in_evaluate_and_in_the_audit(kind, linear):
    threat, robust = THREATS[kind]
    kc.testing.check_threat(threat, X[:8])
    assert 0 < robust.mean() < 1
    result = kc.evaluate(linear, X, Y, threat)
    np.testing.assert_array_equal(result.robust, robust)
    np.testing.assert_array_equal((linear.predict(result.x, verbose=0)[:, 0] > 0.5) == Y, robust)
    report = kc.audit(linear, X, Y, threat, time_limit=None, plan={"fuzz": 100})
    assert report.robust_accuracy == pytest.approx(robust.mean())
    assert type(threat).__name__ in str(report) and type(threat).__name__ in report._repr_html_()


@pytest.mark.parametrize("kind", THREATS)
def test_a_threat_serves_fuzzing_and_training(kind, linear):
    threat, robust = THREATS[kind]
    found = kc.fuzzing.RandomNoise(threat)(linear, X, Y, **QUIET)
    assert len(found) and not robust[found.seed_index].any()
    assert np.all(threat.contains(ops.convert_to_tensor(found.x), ops.convert_to_tensor(found.x0)))

    done = kc.harden(linear, (X[:40], Y[:40]), (X[40:], Y[40:]), threat, rounds=1, updates=5, **QUIET)
    assert done.history[0].robust_accuracy == pytest.approx(robust[40:].mean(), abs=0.051)
    assert done.history[1].generated > 0

    model = keras.models.clone_model(linear)
    model.set_weights(linear.get_weights())
    model.compile(keras.optimizers.SGD(0.0), "binary_crossentropy")
    logs = model.fit(X, Y, callbacks=[kc.callbacks.Robustness((X, Y), threat)], verbose=0).history
    assert logs["robust_accuracy"] == pytest.approx([robust.mean()], abs=0.02)


def test_attacks_that_need_a_ball_say_so():
    with pytest.raises(ValueError, match="PGD needs a ContinuousThreat"):
        kc.attacks.PGD(DeadSensor())
    with pytest.raises(ValueError, match="Square needs a Threat"):
        kc.attacks.Square(Brightness(0.1))


def test_a_changed_setting_of_a_threat_is_not_served_from_the_old_trace(linear):
    for most in (0.02, 0.1):
        result = kc.evaluate(linear, X, Y, Brightness(most), "quick")
        np.testing.assert_array_equal(result.robust, survives(X - most, X + most))


def overshooting(model, x, y):
    return x + np.sign(model.gradient(x))


@pytest.mark.parametrize("attack", [Momentum(BALL), kc.attacks.from_function(overshooting, BALL)], ids=repr)
def test_an_attack_is_exact_on_a_linear_model_and_cannot_leave_its_threat(attack, linear):
    kc.testing.check_attack(attack, linear, X[:12], Y[:12])
    found = attack(linear, X, Y)
    np.testing.assert_array_equal(~found.success, WITHIN_THE_BALL)
    assert np.abs(found.x - X).max() <= 0.06 + 1e-6 and found.cost.backward > 0
    np.testing.assert_array_equal(kc.evaluate(linear, X, Y, BALL, [attack]).robust, WITHIN_THE_BALL)


def test_a_fuzzer_finds_real_failures_within_its_threat(linear):
    kc.testing.check_fuzzer(walk(), linear, X, Y)
    found = walk()(linear, X, Y, budget=600, **QUIET)
    assert found.tried == 600 and np.abs(found.x - found.x0).max() <= 0.06 + 1e-6
    assert len(found) and ((found.x @ WEIGHTS + BIAS > 0) != found.y).all()


def test_a_fuzzer_that_tries_nothing_is_stopped(linear):
    idle = type("Idle", (Walking,), {"advance": lambda self, active: None})
    with pytest.raises(RuntimeError, match="neither tried a candidate"):
        walk(idle)(linear, X, Y, **QUIET)


def test_built_in_parts_pass_the_checks(linear):
    for threat in (BALL, kc.Threat(0.2, "l2", mask=X[:8] > 0.4)):
        kc.testing.check_threat(threat, X[:8])
    kc.testing.check_attack(kc.attacks.PGD(BALL, 3), linear, X[:8])
    kc.testing.check_fuzzer(kc.fuzzing.RandomNoise(BALL), linear, X)
    for criterion in (Negative(), kc.coverage.KMNC(5)):
        kc.testing.check_criterion(criterion, linear, X[:12])


def variant(base, *arguments, **methods):
    return type("Faulty", (base,), methods)(*arguments)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"draw": lambda self, x0, random: x0 + 0.2}, "does not contain"),
        ({"draw": lambda self, x0, random: x0}, "nothing but the clean"),
        ({"draw": lambda self, x0, random: x0 + 0.01 * ops.max(random.uniform())}, "lets other inputs"),
        ({"direction": lambda self, gradient: -gradient}, "does not follow"),
        ({"direction": lambda self, gradient: gradient / ops.abs(gradient)}, "NaN"),
        ({"project": lambda self, x, x0: x0 + 0.01}, "does not contain the clean"),
    ],
)
def test_a_faulty_threat_fails_its_check(methods, message):
    with pytest.raises(AssertionError, match=message):
        kc.testing.check_threat(variant(Brightness, 0.05, **methods), X[:8])


def test_a_faulty_attack_fails_its_check(linear):
    def unseeded(model, x, y):
        return x + np.random.default_rng().normal(0, 0.02, x.shape)

    def by_batch(self, context, x, seen, memory):
        return kc.attacks.Step(
            x + (0.01 + 0.2 * ops.std(x, axis=0)) * ops.sign(seen.gradient), memory, context.step >= 0
        )

    for attack, message in [
        (Momentum(BALL, sign=-1), "raises the loss of no input"),
        (kc.attacks.from_function(unseeded, BALL), "same seed"),
        (variant(Momentum, BALL, step=by_batch), "batch size"),
    ]:
        with pytest.raises(AssertionError, match=message):
            kc.testing.check_attack(attack, linear, X[:12], Y[:12])


def test_a_faulty_fuzzer_fails_its_check(linear):
    def counting(self, seed):
        taken = vars(self).setdefault("taken", {})
        taken[seed.index] = taken.get(seed.index, 0) + 1
        return seed.rng.normal(0, 0.01 * taken[seed.index], 4)

    def unseeded(self, seed):
        return np.random.default_rng().normal(0, 0.05, 4)

    for noise, message in [(counting, "after resuming"), (unseeded, "same seed"), (lambda *_: 0, "no failure")]:
        with pytest.raises(AssertionError, match=message):
            kc.testing.check_fuzzer(walk(type("Faulty", (Walking,), {"noise": noise})), linear, X, Y)


def test_a_faulty_criterion_fails_its_check(linear):
    def in_place(self, state, rows):
        state["covered"] |= rows.any(axis=0)
        return state

    def above_the_batch(self, neurons, fitted):
        return neurons.values > ops.mean(neurons.values, axis=0) + 1e-3

    x = np.float32([[0.5] * 4, [0.6] * 4, [0.1] * 4, [0.7] * 4])
    for methods, message in [
        ({"update": in_place}, "in place"),
        ({"profile": above_the_batch}, "order or batching"),
        ({"merge": lambda self, state, other: state}, "merged"),
    ]:
        with pytest.raises(AssertionError, match=message):
            kc.testing.check_criterion(variant(Negative, **methods), linear, x)


def holding(**attributes):
    threat = DeadSensor()
    vars(threat).update(attributes)
    return threat


@pytest.mark.parametrize(
    "make",
    [
        lambda n: holding(variations=range(n)),
        lambda n: holding(variations=[(0,), (1, n)]),
        lambda n: holding(_most=n),
        lambda n: holding(table={"a": {n}}),
        lambda n: holding(values=ops.full((2,), n)),
        lambda n: holding(function=lambda x: n * x),
        lambda n: variant(DeadSensor, most=n),
    ],
)
def test_threats_are_told_apart_by_all_that_they_hold(make):
    one, again, other = make(2), make(2), make(3)
    assert one.identity() == again.identity() != other.identity()
    assert repr(one) == repr(again)


def test_a_comparison_warns_of_another_threat_and_an_exact_audit_asks_for_no_more_time(linear):
    plan = {"effort": 0, "checks": 0}
    before, after = (kc.audit(linear, X, Y, holding(variations=range(n)), plan=plan) for n in (4, 2))
    assert any("different threats" in warning for warning in before.compare(after).warnings)
    assert after.robust_accuracy > 0.1 and not any("time" in step.lower() for step in after.advice)


def test_a_variation_that_is_nan_is_not_survived(linear):
    with pytest.raises(kc.InputError, match="gives NaN or infinity from `apply`"):
        kc.evaluate(linear, X, Y, variant(DeadSensor, apply=lambda self, x0, variation: ops.sqrt(x0 - 1)))
    # The check on first use sees only the first few inputs.
    late = variant(DeadSensor, apply=lambda self, x0, variation: x0 / 2 + 0 * ops.sqrt(x0 - X[:8].min() / 2))
    with pytest.raises(kc.InputError, match="variation under .* is NaN"):
        kc.evaluate(linear, np.vstack([X[:8], 0 * X[:1]]), None, late)


def test_an_attribute_name_that_is_taken_is_refused(linear):
    with pytest.raises(kc.InputError, match="'levels' itself. Rename"):
        kc.evaluate(linear, X, Y, holding(levels=[0.1, 0.2]))
