"""No point within a threat may fall below its bound, on random graphs of every supported layer."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov import backend
from kerascov.certification import rules, steps

pytestmark = pytest.mark.numerical
# Each keeps the rank of an image, and the graphs below use them all between them.
IMAGE_LAYERS = [
    lambda x: layers.Conv2D(4, 2, 2, "same", activation="relu")(x),
    lambda x: layers.Conv2D(2, 2, padding="same", dilation_rate=2, use_bias=False)(x),
    lambda x: layers.DepthwiseConv2D(2, padding="same", depth_multiplier=2, activation="relu6")(x),
    lambda x: layers.SeparableConv2D(3, 2, padding="same", activation="tanh")(x),
    lambda x: layers.Conv2DTranspose(2, 3, 2, "same")(x),
    lambda x: layers.Cropping2D(((1, 0), (0, 1)))(layers.ZeroPadding2D(1)(x)),
    lambda x: layers.BatchNormalization(axis=2)(layers.BatchNormalization()(x)),
    lambda x: layers.Rescaling(-1.5, 0.3)(layers.Normalization(mean=0.2, variance=0.5, axis=None)(x)),
    lambda x: layers.MaxPooling2D(3, 2, "same")(x),
    lambda x: layers.MaxPooling2D(2, padding="same")(layers.ReLU()(x)),
    lambda x: layers.AveragePooling2D(2, 1, "same")(x),
    lambda x: layers.Resizing(3, 4)(layers.UpSampling2D(interpolation="bilinear")(x)),
    lambda x: layers.Permute((2, 1, 3))(layers.SpatialDropout2D(0.5)(x)),
    lambda x: layers.Add()([x, layers.Dense(x.shape[-1], "relu")(x)]),
    lambda x: layers.Subtract()([layers.LeakyReLU(0.3)(x), layers.Average()([x, layers.PReLU()(x)])]),
    lambda x: layers.Concatenate()([layers.ReLU(0.5, 0.1)(x), layers.ELU(0.5)(x)]),
    lambda x: 1 - ops.relu(x) / 2 + ops.concatenate([ops.tanh(x * -2.0)], -1) - 0.3,
    lambda x: keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(3, "silu")])(x),
]
ENDINGS = [
    layers.Flatten(),
    layers.GlobalAveragePooling2D(),
    layers.GlobalMaxPooling2D(),
    lambda x: layers.Flatten()(
        layers.MaxPooling1D(padding="same")(layers.Conv1D(2, 2, padding="causal")(layers.Reshape((-1, x.shape[-1]))(x)))
    ),
]
GRAPHS = 6


def random_model(seed):
    rng, x = np.random.default_rng(seed), keras.Input((4, 4, 2))
    order = np.random.default_rng(seed // GRAPHS).permutation(len(IMAGE_LAYERS))
    hidden = x
    for i in order[seed % GRAPHS :: GRAPHS]:
        hidden = IMAGE_LAYERS[i](hidden)
    ending = ENDINGS[seed % len(ENDINGS)]
    hidden = layers.Dense(6, "relu")((type(ending)() if isinstance(ending, keras.Layer) else ending)(hidden))
    model = keras.Model(x, layers.Dense(3)(hidden))
    for weight in model.weights:
        spread = 1.5 / np.sqrt(np.prod(weight.shape[:-1])) if "kernel" in weight.name else 0.5
        values = rng.normal(0, spread, weight.shape)
        weight.assign(np.abs(values) + 0.3 if "variance" in weight.name else values)
    return model


def check_graph(seed):
    model, rng = random_model(seed), np.random.default_rng(seed)
    x, norm = rng.uniform(-0.1, 1.1, (12, 4, 4, 2)).clip(0, 1).astype("float32"), ("linf", "l2")[seed % 2]
    eps = rng.uniform(0.5, 1.5, 2) * (0.03 if norm == "linf" else 0.12)
    threat = kc.Threat(eps, norm, mask=rng.random((12, 4, 4, 2)) < 0.8)
    y = np.argmax(model(x), axis=1)
    found = {method: kc.certify(model, x, y, threat, method).margin for method in ("ibp", "crown", "auto")}

    noise = np.concatenate([rng.uniform(-1, 1, (100, *x.shape)), rng.choice([-1.0, 1], (100, *x.shape))]) * threat.mask
    noise /= np.sqrt((noise**2).sum(axis=(2, 3, 4), keepdims=True)) if norm == "l2" else 1
    attacked = kc.attacks.PGD(threat, 20, keep="last")(model, x, y).x
    points = np.concatenate([(x + eps * noise).clip(0, 1), attacked[None]]).astype("float32")
    z = np.asarray(model(points.reshape(-1, 4, 4, 2))).reshape(len(points), len(x), 3)
    least = (z[:, np.arange(12), y] - np.where(np.eye(3)[y], -np.inf, z).max(axis=2)).min(axis=0)
    assert all((margin <= least + 1e-5).all() and np.isfinite(margin).all() for margin in found.values())
    assert (found["crown"] >= found["ibp"]).all() and (least - found["crown"]).sum() < 0.9 * (
        least - found["ibp"]
    ).sum()


@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.slow_on_jax] * (i > 1)) for i in range(GRAPHS)])
def test_no_point_falls_below_its_bound(seed):
    check_graph(seed)


@pytest.mark.parametrize("name", [*rules._CURVES, "relu"])
def test_the_lines_of_each_activation_enclose_it(name):
    rng, (curve,) = np.random.default_rng(0), rules._activation(getattr(keras.activations, name))
    lower = rng.normal(0, 3, (1, 500)).astype("float32")
    upper = (lower + rng.choice([0, 0.01, 1, 8], lower.shape) * rng.random(lower.shape)).astype("float32")
    z = (lower + (upper - lower) * np.linspace(0, 1, 200)[:, None]).astype("float32")

    def bounds(ends, _):
        box = steps.Box(lower=ends[0], upper=ends[1])
        low_slope, low_shift, *high = curve.lines(box)
        return (
            curve.interval(box).lower,
            curve.interval(box).upper,
            low_slope,
            0 * ends[0] if low_shift is None else low_shift,
            *high,
        )

    low, high, *lines = backend.compile(bounds)((lower, upper))
    values = np.asarray(getattr(keras.activations, name)(ops.convert_to_tensor(z)))
    slack = 3e-6 * (1 + np.abs(values) + np.abs(z))
    assert (low - slack <= values).all() and (values <= high + slack).all()
    assert (lines[0] * z + lines[1] - slack <= values).all() and (values <= lines[2] * z + lines[3] + slack).all()
