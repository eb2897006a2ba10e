import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import optimize, stats

import kerascov as kc
from kerascov._src.core import random
from kerascov._src.measure.clever import ball, upper_end
from kerascov.metrics import clever, lipschitz
from tests import gallery

pytestmark = pytest.mark.numerical
NORMS = {"l1": 1, "l2": 2, "linf": np.inf}


def test_lipschitz_worked_examples():
    model = gallery.sequential(
        (2,), layers.Dense(2, "relu", use_bias=False), layers.Dense(1, "sigmoid", use_bias=False)
    )
    model.set_weights([np.array([[1, -2], [3, 4]]), np.array([[1], [-1]])])
    assert [lipschitz(model, norm).bound for norm in NORMS] == pytest.approx([7, 7.236068, 12])
    ones = gallery.sequential((3, 3, 1), layers.Conv2D(1, 2, kernel_initializer="ones"))
    assert lipschitz(ones, "l2").bound == pytest.approx(4)
    assert lipschitz(gallery.sequential((3, 3, 1), layers.AveragePooling2D(3, 1, "same")), "l2").bound > 1.057055
    x = keras.Input((3,))
    assert lipschitz(keras.Model(x, x + layers.Rescaling(0.1)(x))).bound == pytest.approx(1.1)


def broadcast_sum(x):
    return layers.Add()([x, layers.GlobalMaxPooling2D(keepdims=True)(x)])


def inception(x):
    return layers.Concatenate()([layers.Conv2D(2, 1)(x), layers.Conv2D(2, 3, padding="same")(x), x])


LINEAR_BLOCKS = {
    "same": lambda x: layers.Conv2D(3, 3, padding="same")(x),
    "strided": lambda x: layers.Conv2D(3, 3, 2)(x),
    "dilated": lambda x: layers.Conv2D(3, 2, padding="same", dilation_rate=2)(x),
    "grouped": lambda x: layers.Conv2D(4, 3, groups=2)(x),
    "depthwise": lambda x: layers.DepthwiseConv2D(3, depth_multiplier=2)(x),
    "separable": lambda x: layers.SeparableConv2D(3, 3, padding="same")(x),
    "average_pool": lambda x: layers.AveragePooling2D(3, 2, "same")(x),
    "max_pool": lambda x: layers.MaxPooling2D(3, 1)(x),
    "global_average": lambda x: layers.GlobalAveragePooling2D()(x),
    "normalised": lambda x: layers.Normalization(mean=0, variance=0.01)(layers.BatchNormalization()(x)),
    "nested_residual": lambda x: x - gallery.sequential((5, 6, 2), layers.Conv2D(2, 3, padding="same"))(x),
    "broadcast": broadcast_sum,
    "inception": inception,
}


@pytest.mark.parametrize("block", LINEAR_BLOCKS.values(), ids=LINEAR_BLOCKS)
def test_the_bound_is_never_below_the_exact_norm_of_a_block(block):
    x = keras.Input((5, 6, 2))
    model = keras.Model(x, layers.Flatten()(block(x)))
    outputs = ops.convert_to_numpy(model(np.eye(61, 60, dtype="float32").reshape(61, 5, 6, 2)))
    changes = (outputs[:60] - outputs[60]).T
    for norm, p in NORMS.items():
        # A maximum is not linear: its slope is shown for one changed input at a time.
        linear = not any("Max" in type(layer).__name__ for layer in model.layers)
        exact = np.linalg.norm(changes, p) if linear else np.linalg.norm(changes, p, axis=0).max()
        assert exact * (1 - 1e-5) <= lipschitz(model, norm).bound < 7 * exact


def test_the_bound_holds_on_trained_networks(shared):
    for model, (x, _) in [(shared.deepxplore_lenet(1), shared.mnist(n=8)), (shared.resnet20(), shared.cifar10(n=8))]:
        logits, other = shared.logits_of(model), x + np.float32(0.01) * np.sign(x - x[::-1])
        rise, run = np.asarray(logits(other) - logits(x)), (other - x).reshape(8, -1)
        for norm, p in NORMS.items():
            slopes = np.linalg.norm(rise, p, axis=1) / np.linalg.norm(run, p, axis=1)
            assert 0 < slopes.max() < lipschitz(model, norm).bound < np.inf


def test_a_layer_without_a_rule_is_named_until_given_a_factor():
    inner = keras.Sequential([keras.Input((3,)), layers.LayerNormalization(name="norm")], name="block")
    model = gallery.sequential((3,), layers.Rescaling(3.0), inner)
    with pytest.raises(kc.InputError, match=r"'block/norm' \(LayerNormalization\)"):
        lipschitz(model)
    assert lipschitz(model, factors={"block/norm": 2}).bound == pytest.approx(6)
    with pytest.raises(kc.InputError, match="threshold"):
        lipschitz(gallery.sequential((3,), layers.ReLU(threshold=0.5)))
    with pytest.raises(kc.InputError, match="subclassed"):
        lipschitz(gallery.case(gallery.subclassed).model)


def test_clever_is_exact_on_linear_models(toy):
    model, x = gallery.sequential((2,), layers.Dense(1)), np.array([[0.5, 0.5]], "float32")
    model.set_weights([np.array([[3], [-4]]), np.array([2.5])])
    small = {"batches": 3, "samples": 8}
    scores = [clever(model, x, norm=norm, radius=1, **small).scores[0] for norm in NORMS]
    assert scores == pytest.approx([0.5, 0.4, 0.285714], abs=1e-5)
    small["norm"] = "l2"
    with pytest.raises(kc.InputError, match="1 inputs but 2 targets"):
        clever(toy, [[0.6, 0.4]], target=[1, 2], **small)
    in_pixels = clever(model, x, radius=300, space=kc.InputSpace((0, 255), std=255), **small)
    assert in_pixels.scores == pytest.approx([0.4 * 255])
    assert clever(model, x, radius=0.1, **small).capped == 1
    assert clever(toy, [[0.6, 0.4]], **small).scores == pytest.approx([0.138675], abs=1e-5)
    assert clever(toy, [[0.6, 0.4]], target=1, **small).scores == pytest.approx([1 / np.sqrt(13)], abs=1e-5)
    with pytest.warns(kc.KerascovWarning, match="masked"):
        masked = clever(gallery.sequential((2,), layers.Lambda(ops.stop_gradient), model), x, **small)
    assert np.isnan([*masked.scores, masked.mean, masked.median]).all() and not masked.capped


@pytest.mark.parametrize("norm", NORMS)
def test_clever_samples_its_ball_uniformly(norm):
    points = np.asarray(ball(ops.convert_to_tensor(random.keys(0, np.arange(3000))), (4,), norm))
    assert stats.kstest(np.linalg.norm(points, NORMS[norm], axis=1) ** 4, "uniform").pvalue > 0.01
    assert np.abs(points.mean(axis=0)).max() < 0.03


def test_the_weibull_fit_matches_the_worked_example_and_scipy():
    example = 10 - (-np.log((np.arange(50) + 0.5) / 50)) ** (1 / 3)
    drawn = 5 - stats.weibull_min.rvs(2.5, size=(4, 50), random_state=0)
    ends, unfitted = upper_end(np.vstack([example, np.ones(50), drawn]))
    assert ends[:2] == pytest.approx([9.95, 1], abs=0.05)
    assert unfitted.tolist() == [False, True] + [False] * 4

    def penalised(function, start, args, disp):
        return optimize.fmin(lambda p, *rest: function(p, *rest) + 0.01 * p[2] ** 2, start, args, disp=disp)

    for sample, end in zip(drawn, ends[2:], strict=True):
        z = (sample.max() - sample) / np.ptp(sample)
        fits = [stats.weibull_min.fit(z, shape, optimizer=penalised) for shape in (1, 5, 10)]
        best = max(fits, key=lambda fit: stats.kstest(z, "weibull_min", fit).pvalue)
        assert end == pytest.approx(sample.max() - np.ptp(sample) * best[1], rel=2e-3)


def test_a_bound_on_averaged_probabilities_says_so():
    x = keras.Input((2,))
    with pytest.warns(kc.KerascovWarning, match="on probabilities"):
        lipschitz(keras.Model(x, layers.Average()([layers.Dense(1, "sigmoid")(x) for _ in range(2)])))
