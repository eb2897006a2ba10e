"""No point within a threat may fall below its bound, on random graphs of every supported layer."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special

import kerascov as kc
from kerascov._src import backend
from kerascov._src.search.certification import rules, steps
from tests.tf32 import tf32  # noqa: F401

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
    assert all((margin <= least).all() and np.isfinite(margin).all() for margin in found.values())
    assert (found["crown"] >= found["ibp"]).all() and (least - found["crown"]).sum() < 0.9 * (
        least - found["ibp"]
    ).sum()


@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.slow_on_jax] * (i > 1)) for i in range(GRAPHS)])
def test_no_point_falls_below_its_bound(seed):
    check_graph(seed)


@pytest.mark.parametrize("name", [*rules._CURVES, "relu"])
def test_the_lines_of_each_activation_enclose_it(name):
    rng, (curve,) = np.random.default_rng(0), rules._activation(getattr(keras.activations, name), None)
    lower = rng.normal(0, 3, (1, 500)).astype("float32")
    upper = (lower + rng.choice([0, 0.01, 1, 8], lower.shape) * rng.random(lower.shape)).astype("float32")
    z = (lower + (upper - lower) * np.linspace(0, 1, 200)[:, None]).astype("float32").clip(lower, upper)

    def bounds(ends, _):
        box = steps.Box(lower=ends[0], upper=ends[1])
        return curve.enclosure(box).lower, curve.enclosure(box).upper, *curve.lines(box)[:4]

    low, high, *lines = backend.compile(bounds)((lower, upper))
    values = np.asarray(getattr(keras.activations, name)(ops.convert_to_tensor(z)))
    assert (low <= values).all() and (values <= high).all()
    slack = 3e-7 * (np.abs(z) + np.abs(lower))  # the lines' own arithmetic is allowed for where they are used
    t = z if name == "relu" else z - lower
    assert (lines[0] * t + lines[1] - slack <= values).all() and (values <= lines[2] * t + lines[3] + slack).all()


EXACT = {
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "softplus": lambda z: np.logaddexp(0, z),
    "softsign": lambda z: z / (1 + np.abs(z)),
    "elu": lambda z: np.where(z > 0, z, np.expm1(z)),
    "selu": lambda z: 1.0507009873554805 * np.where(z > 0, z, 1.6732632423543772 * np.expm1(z)),
    "exponential": np.exp,
    "silu": lambda z: z * special.expit(z),
    "gelu": lambda z: z * special.ndtr(z),
}
SWEEP = np.r_[np.linspace(-80, 80, 40_000), np.linspace(-6, 6, 40_000)].astype("float32").reshape(100, -1)


@pytest.mark.parametrize("name", EXACT)
def test_the_library_errs_far_less_than_the_room_for_a_smooth_activation(name):
    (curve,) = rules._activation(getattr(keras.activations, name), None)

    def computed(z, _):
        box = steps.Box(lower=z, upper=z)
        return curve.point(z), curve.error(box, curve.interval(box))

    values, room = backend.compile(computed)(SWEEP)
    assert (np.abs(values - EXACT[name](SWEEP.astype(float))) < room / 4).all()


def test_a_last_sigmoid_or_softmax_errs_less_than_a_threshold_allows_for():
    def computed(z, _):
        return ops.sigmoid(z), ops.softmax(ops.stack([0 * z, z], axis=2))[..., 1]

    for values in backend.compile(computed)(SWEEP):
        assert np.abs(values - special.expit(SWEEP.astype(float))).max() < 6 * 2.0**-24


@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_a_sum_that_loses_each_of_its_small_terms_stays_above_its_bound(method):
    """Added in turn to 1, each term rounds away, which is the worst that float32 can do."""
    model = keras.Sequential([keras.Input((4000,)), layers.Dense(1, "relu"), layers.Dense(1)])
    model.set_weights([np.ones((4000, 1)), np.zeros(1), np.ones((1, 1)), -np.ones(1)])
    x = np.r_[1, np.full(3999, 5.9e-8)].astype("float32")[None]
    in_turn = np.cumsum(x, dtype="float32")[-1] - 1
    with backend.full_precision():
        margin = kc.certify(kc.Classifier(model, from_logits=True), x, [1], kc.Threat(0.0), method).margin
    assert in_turn == 0 and -1e-3 < margin <= in_turn < x.sum(dtype=float) - 1


def test_proofs_allow_for_tf32_where_predict_uses_it(tf32):  # noqa: F811
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.set_weights([np.ones((1, 1)), np.array([-1.00001])])
    x, subject = np.float32([[1.0004], [1.01]]), kc.Classifier(model, from_logits=True)
    assert (np.ravel(model(x)) > 0).tolist() == [False, True]
    assert kc.certify(subject, x, [1, 1], kc.Threat(1e-5, bounds=(0, 2))).certified.tolist() == [False, True]
    with backend.full_precision():
        assert kc.certify(subject, x, [1, 1], kc.Threat(1e-5, bounds=(0, 2))).certified.all()
