import keras
import numpy as np
import pytest
from keras import ops

import kerascov as kc
from kerascov._src.search.attacks import pgd
from kerascov.attacks import APGD, BIM, FGSM, PGD, from_cleverhans
from tests import gallery

pytestmark = pytest.mark.numerical
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="CleverHans's TF2 attacks")
X0, Y = np.array([[0.6, 0.4]], "float32"), [0]


def test_fgsm_worked_examples(toy):
    np.testing.assert_allclose(FGSM(kc.Threat(0.1))(toy, X0, Y).x, [[0.5, 0.5]], atol=1e-6)
    np.testing.assert_allclose(FGSM(kc.Threat(0.1, "l2"))(toy, X0, Y).x, [[0.532834, 0.474086]], atol=1e-5)
    assert [FGSM(kc.Threat(eps))(toy, X0, Y).success[0] for eps in (0.09, 0.11)] == [False, True]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_pgd_reaches_a_linear_models_optimum(norm):
    case, eps = gallery.case(gallery.one_logit), np.array([0.1, 0.2, 0.05, 0.3, 0.1])
    slope = case.model.get_weights()[0][:, 0] * eps * (1 - 2 * case.y[:, None])
    best = eps * (np.sign(slope) if norm == "linf" else slope / np.linalg.norm(slope, axis=1, keepdims=True))
    found = PGD(kc.Threat(eps, norm, (-1, 2)), 40, 0.15)(case.model, case.x, case.y)
    np.testing.assert_allclose(found.x, case.x + best, atol=1e-6 if norm == "linf" else 2e-4)


@on_tensorflow
@pytest.mark.parametrize(("norm", "eps", "targeted"), [("linf", 0.05, False), ("l2", 1.0, False), ("linf", 0.05, True)])
def test_pgd_agrees_with_cleverhans(norm, eps, targeted, trained, fashion):
    from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

    x, y = (array[:32] for array in fashion[1])
    target = (y + 1) % 10 if targeted else None
    logits = keras.Model(trained.input, trained.layers[-1].input)
    options = {"clip_min": 0.0, "clip_max": 1.0, "y": target if targeted else y, "targeted": targeted}
    theirs = projected_gradient_descent(logits, x, eps, eps / 4, 6, np.inf if norm == "linf" else 2, **options)
    ours = PGD(kc.Threat(eps, norm), 6, eps / 4, random_start=False, keep="last")(trained, x, y, target=target)
    # One gradient sign lost to rounding sends an input down another path.
    assert np.mean(np.abs(ours.x - theirs).max(axis=(1, 2, 3)) < 1e-3) >= 0.9


@pytest.mark.slow_on_jax
def test_the_best_point_is_kept_over_steps_and_restarts(trained, fashion):
    x, y = (array[:64] for array in fashion[1])
    threat = kc.Threat(0.03)
    last, best, restarted = (
        PGD(threat, 5, 0.04, **options)(trained, x, y) for options in ({"keep": "last"}, {}, {"restarts": 3})
    )
    for weaker, stronger in [(last, best), (best, restarted)]:
        gain = kc.selection.zol(trained, stronger.x, y) - kc.selection.zol(trained, weaker.x, y)
        assert (stronger.success >= weaker.success).all()
        assert gain[stronger.success == weaker.success].min() > -1e-5
        assert gain.max() > 1e-3
    assert best.cost.backward == 64 * 5
    assert 0 <= best.cost.forward - 64 * 7 <= best.success.sum()  # a failure may take one more pass to confirm


def test_apgd_worked_examples():
    assert list(pgd.windows(100)) == [22, 41, 57, 70, 80, 87, 93, 99]
    logits, y = ops.array([[3, 1, 0.5, -1.0]]), ops.array([0], "int32")
    np.testing.assert_allclose([pgd.dlr(logits, y), pgd.dlr(logits, y, y + 1)], [[-0.8], [-0.615385]], atol=1e-6)


def test_apgd_follows_a_plain_numpy_version():
    """On a smooth model that cannot be broken, so that every halving of the step shows in the best point."""
    rng = np.random.default_rng(0)
    inner, outer = rng.normal(size=(6, 8)) * 3, rng.normal(size=(8, 1))
    model = gallery.sequential((6,), keras.layers.Dense(8, ops.sin, use_bias=False), keras.layers.Dense(1))
    model.set_weights([inner, outer, np.array([-10.0])])
    x0, threat = gallery.uniform(6)[:12], kc.Threat(0.5, "l2", (-5, 5))

    class FixedStart(APGD):
        def start(self, scene):
            x, memory = scene.x0 + 0.1, super().start(scene)[1]
            return x, {**memory, "previous": x}

    def loss(x):
        return (np.sin(x @ inner) @ outer)[0]

    def climb(origin):
        def project(x):
            return origin + (x - origin) * min(1, 0.5 / np.linalg.norm(x - origin))

        x = before = top = origin + 0.1
        size, rises, halved, checked, ends = 1.0, 0, True, -np.inf, pgd.windows(20)
        latest = loss(x)
        for step in range(1, 21):
            gradient = inner @ (np.cos(x @ inner) * outer[:, 0])
            ahead, share = project(x + size * gradient / np.linalg.norm(gradient)), 1 if step == 1 else 0.75
            x, before = project(x + share * (ahead - x) + (1 - share) * (x - before)), x
            rises += loss(x) > latest
            latest, top = loss(x), max(top, x, key=loss)
            if step in ends:
                halved = rises <= 0.75 * ends[step] or (not halved and loss(top) <= checked)
                rises, checked = 0, loss(top)
                if halved:
                    size, x = size / 2, top
        return max(origin, top, key=loss)

    found = FixedStart(threat, 20)(model, x0, np.zeros(12))
    np.testing.assert_allclose(list(map(loss, found.x)), [loss(climb(origin)) for origin in x0], atol=1e-3)


def test_targeted_apgd_finds_the_boundary_that_the_runner_up_hides():
    model = gallery.sequential((2,), keras.layers.Dense(4))
    model.set_weights([np.array([[0, 0.1, 0, 0], [0, 0, 0, -200]]), np.array([0, -0.1, -0.2, 81])])
    x, threat = np.full((8, 2), 0.5, "float32"), kc.Threat(0.1)
    assert not APGD(threat, 10, loss="targeted", targets=1)(model, x).success.all()
    assert APGD(threat, 10, loss="targeted")(model, x).success.all()


@on_tensorflow
def test_a_wrapped_cleverhans_attack_matches_ours_and_is_counted(trained, fashion):
    from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

    x, y = (array[:24] for array in fashion[1])
    threat = kc.Threat(0.05)
    wrapped = from_cleverhans(projected_gradient_descent, threat, nb_iter=5)(trained, x, y, batch_size=16)
    np.testing.assert_array_equal(wrapped.success, BIM(threat, 5)(trained, x, y).success)
    assert (wrapped.cost.forward, wrapped.cost.backward) == (24 * 7, 24 * 5)


@on_tensorflow
def test_a_wrapped_function_cannot_exceed_the_threat(toy):
    found = from_cleverhans(lambda model_fn, x: x + np.array([-9, 9]), kc.Threat([0.05, 0.05], mask=[True, False]))(
        toy, X0, Y
    )
    np.testing.assert_allclose(found.x, [[0.55, 0.4]])
    assert not found.success[0]
    with pytest.raises(kc.InputError, match="NaN"):
        from_cleverhans(lambda model_fn, x: x * np.nan, kc.Threat(0.1))(toy, X0, Y)


def test_bad_targets_and_short_steps_are_named(toy):
    with pytest.raises(kc.InputError, match="its own class"):
        FGSM(kc.Threat(0.1))(toy, X0, Y, target=0)
    with pytest.raises(kc.InputError, match="1 inputs but 2 targets"):
        FGSM(kc.Threat(0.1))(toy, X0, Y, target=[1, 2])
    with pytest.warns(kc.KerascovWarning, match="cannot reach"):
        PGD(kc.Threat(0.3), 10, 0.01)
