"""The model of a case: a stem that reads its data, a body and a head. Weights are set, never trained."""

import keras
import numpy as np
from keras import layers, ops

from tests.truth import samples

OUTPUTS = {
    "binary": (1, "sigmoid"),
    "softmax": (4, "softmax"),
    "logits": (4, None),
    "regression": (2, None),
    "multi-label": (3, "sigmoid"),
    "segmentation": (2, "softmax"),
}


class Wrapping(keras.Model):
    """A subclass without `get_config`."""

    def __init__(self, inner, **options):
        super().__init__(**options)
        self.inner = inner

    def call(self, x):
        return self.inner(x)


@keras.saving.register_keras_serializable("truth")
class Subclassed(Wrapping):
    def get_config(self):
        return {"inner": keras.saving.serialize_keras_object(self.inner), "dtype": self.dtype}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["inner"]), dtype=config["dtype"])


def _standardised(case, x, values, dtype):
    mean, deviation = np.nanmean(values, 0, float), np.nanstd(values, 0, float)
    x = layers.Normalization(mean=mean.tolist(), variance=(deviation**2).tolist(), dtype=dtype)(x)
    return ops.nan_to_num(x) if case.column == "gaps" else x


def _matrix(case, rows, dtype):
    values = np.asarray(rows, float)
    if case.inputs == "one":
        inputs = keras.Input((4,), dtype=dtype)
        return inputs, _standardised(case, inputs, values, dtype)
    inputs = [keras.Input((2,), dtype=dtype, name=name) for name in ("free", "fixed")]
    parts = [_standardised(case, one, part, dtype) for one, part in zip(inputs, np.hsplit(values, 2), strict=True)]
    return inputs, layers.Concatenate(dtype=dtype)(parts)


def _columns(case, rows, dtype):
    inputs, parts = {}, []
    for name, values in rows.items():
        if name == "sort" or (name == "extra" and case.column in samples.WHOLE_COLUMNS):
            words = values.dtype.kind != "i"
            inputs[name] = keras.Input((1,), dtype="string" if words else "int64", name=name)
            parts.append(ops.cast(_one_hot(inputs[name], sorted(set(values.tolist())), words), dtype))
        else:
            inputs[name] = keras.Input((1,), dtype=dtype, name=name)
            parts.append(_standardised(case, inputs[name], values.to_numpy(float)[:, None], dtype))
    return inputs, layers.Concatenate(dtype=dtype)(parts)


def _one_hot(x, known, words):
    if keras.backend.backend() != "tensorflow":  # lookups cannot be compiled there
        return ops.concatenate([ops.equal(x, value) for value in known], axis=1)
    return (layers.StringLookup if words else layers.IntegerLookup)(vocabulary=known, output_mode="one_hot")(x)


def _images(case, rows, dtype):
    inputs = keras.Input(rows.shape[1:], dtype="uint8" if case.pixels == "uint8" else dtype)
    x = layers.Rescaling(1 / 255, dtype=dtype)(inputs) if samples.pixel_scale(case)[0] == 255 else inputs
    return inputs, x


def without_markup(text):
    import tensorflow as tf

    return tf.strings.regex_replace(text, "<[^>]*>", "")


def _text(case, rows, dtype):
    inputs = keras.Input((), dtype="string")
    options = {"standardize": without_markup} if case.quirk == "own standardize" else {}
    counts = layers.TextVectorization(output_mode="count", vocabulary=samples.WORDS[case.script], **options)(inputs)
    return inputs, ops.cast(counts, dtype)


def _body(case, x, dtype):
    def weighted(activation=None):
        if case.kind == "images":
            return layers.Conv2D(3, 3, padding="same", activation=activation, dtype=dtype)
        return layers.Dense(6, activation, dtype=dtype)

    if case.body in ("relu", "tanh"):
        x = weighted(case.body)(x)
    elif case.body == "batch norm":
        x = layers.BatchNormalization(dtype=dtype)(weighted()(x))
        x = layers.Dropout(0.5, dtype=dtype)(layers.LeakyReLU(dtype=dtype)(x))
    elif case.body == "residual":
        x = layers.Add(dtype=dtype)([weighted()(x), weighted("relu")(x)])
    return layers.Flatten(dtype=dtype)(x) if case.kind == "images" and case.task != "segmentation" else x


def _randomise(model, rng):
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.set_weights([rng.uniform(0.5, 1.5, weight.shape) for weight in layer.weights])
        elif isinstance(layer, layers.Dense | layers.Conv2D):
            shape = layer.kernel.shape
            layer.set_weights([rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape), rng.normal(0, 0.3, shape[-1])])


def _head_weights(case, features, rng):
    """Random, but scaled and moved so that the data lies on both sides of each boundary."""
    features = features.reshape(-1, features.shape[-1])
    kernel = rng.normal(size=(features.shape[1], OUTPUTS[case.task][0]))
    spread = {"regression": 1}.get(case.task, 60 if case.quirk == "saturated" else 2)
    kernel *= spread / np.maximum((features @ kernel).std(0), 0.1)
    middle = np.quantile(features @ kernel, 0.995 if case.rare else 0.5, axis=0)
    bias = np.log(case.threshold / (1 - case.threshold)) - middle
    if case.classes_reversed:
        return (-kernel, -bias) if case.task == "binary" else (kernel[:, ::-1], bias[::-1])
    return kernel, bias


def model_of(case, rows):
    rng = np.random.default_rng([case.seed, 2])
    dtype = "float64" if case.bits == 64 else "float32"
    stem = {"images": _images, "text": _text}.get(case.kind, _columns if case.inputs == "named" else _matrix)
    inputs, x = stem(case, rows, dtype)
    if case.quirk == "rounding":
        x = ops.round(7.31 * x) / 7.31
    policy = "mixed_float16" if case.bits == 16 else dtype
    features = _body(case, x, policy)
    trunk = keras.Model(inputs, features)
    _randomise(trunk, rng)
    head = layers.Dense(*OUTPUTS[case.task], dtype=policy, name="judged")
    outputs = head(features)
    seen = trunk(keras.tree.map_structure(ops.convert_to_tensor, samples.fed(case, rows)))
    head.set_weights(_head_weights(case, ops.convert_to_numpy(seen).astype(float), rng))
    if case.quirk == "two heads":
        outputs = [layers.Dense(*OUTPUTS[case.task], dtype=policy, name="other")(features), outputs]
    model = keras.Model(inputs, outputs)
    wrap = {"subclassed": Subclassed, "bare subclass": Wrapping}.get(case.quirk)
    if wrap:
        model = wrap(model, dtype=dtype)
        model(keras.tree.map_structure(ops.convert_to_tensor, samples.fed(case, rows[:1])))
    return model


def litert_of(model, typical=None, shape=None):
    """The bytes of a LiteRT file, which computes in 8 bits if it is shown typical rows."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    traced = tf.function(model).get_concrete_function(tf.TensorSpec(shape or model.input_shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([convert_variables_to_constants_v2(traced)])
    if typical is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: [[np.float32(typical)]]
    return converter.convert()


def run_litert(content, x):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=content)
    (taken,), (given,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(taken["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(taken["index"], np.float32(x))
    interpreter.invoke()
    return interpreter.get_tensor(given["index"])
