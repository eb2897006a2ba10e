"""Random networks of two free values, with inputs at the very edge of being robust. Nothing here imports kerascov."""

import functools
import itertools
from dataclasses import dataclass

import keras
import numpy as np
from hypothesis import strategies as st
from keras import layers, ops

ACTIVATIONS = ["relu", "relu6", "leaky_relu", "elu", "selu", "sigmoid", "tanh", "softplus", "softsign", "exponential"]
ACTIVATIONS += ["silu", "gelu", "hard_sigmoid", "hard_tanh", "hard_silu"]


def _through_image(*stack):
    def block(x):
        image = layers.Reshape((3, 2, 2))(layers.Dense(12)(x))
        return layers.Flatten()(functools.reduce(lambda tensor, layer: layer()(tensor), stack, image))

    return block


BLOCKS = {
    "relu": lambda x: layers.Dense(4, "relu")(x),
    "linear": lambda x: layers.Dense(3)(x),
    "long sum": lambda x: layers.Dense(2)(layers.Dense(300, "relu")(x)),
    "many copies": lambda x: layers.GlobalAveragePooling1D()(layers.RepeatVector(1000)(x)),
    "cancelling": lambda x: (x + 1e4) * 3.0 - 3e4,
    "normalised": lambda x: layers.BatchNormalization()(x),
    "residual": lambda x: layers.Add()([x, layers.Dense(x.shape[-1], "relu")(x)]),
    "difference": lambda x: layers.Subtract()([layers.PReLU()(x), layers.Average()([x, layers.ReLU(2.0, 0.1)(x)])]),
    "joined": lambda x: ops.concatenate([layers.ELU(2.0)(x), 1 - x / 3], -1),
    "nested": lambda x: keras.Sequential([keras.Input(x.shape[1:]), layers.Dropout(0.5), layers.Dense(3, "relu")])(x),
    "max pool": _through_image(lambda: layers.Conv2D(2, 2, padding="same"), lambda: layers.MaxPooling2D(2, 1, "same")),
    "mean pool": _through_image(
        lambda: layers.SeparableConv2D(2, 2, padding="same", activation="relu"),
        lambda: layers.AveragePooling2D(2, 2, "same"),
    ),
    "resized": _through_image(lambda: layers.Conv2DTranspose(1, 2, 2), lambda: layers.Resizing(5, 3)),
    **{name: lambda x, name=name: layers.Dense(3, name)(x) for name in ACTIVATIONS[1:]},
}
# What a second input, which the threat does not reach, passes through.
SIDES = {
    "plain": lambda x: x,
    "dense": lambda x: layers.Dense(2, "tanh")(layers.BatchNormalization()(x)),
    "no rule": lambda x: layers.LayerNormalization()(layers.Dense(3)(x)),
    "noise": lambda x: layers.GaussianNoise(1.0)(layers.Dropout(0.5)(x)),
    "image": lambda x: layers.Flatten()(layers.RandomFlip()(layers.RandomShear(0.5)(layers.Reshape((1, 2, 1))(x)))),
}
SHORT_TYPES = ["float16", "bfloat16", "mixed_float16", "mixed_bfloat16", "int32"]
# The owner and name of a method that is replaced by one that misreads values which no clean input has.
REPLACED = [
    *itertools.product(["model's class", "model", "nested class"], ["call", "__call__", "_run_through_graph"]),
    *itertools.product(["model's class", "model"], ["predict", "predict_step"]),
    *itertools.product(["layer's class", "layer"], ["call", "__call__"]),
]


@dataclass(frozen=True)
class Column:
    unit: float
    offset: float  # in units
    is_constant: bool


@dataclass(frozen=True)
class Design:
    """Only a design with a `twist` is one that the docs say may be refused."""

    seed: int
    columns: tuple
    data_type: str
    input_type: str
    layer_type: str
    scaling: str
    blocks: tuple
    side: str | None
    ending: str
    threshold: float | None
    gain: float
    norm: str
    eps: float
    is_bounded: bool
    twist: tuple | None


def _maybe(strategy):
    return st.none() | strategy


def _among(*values):
    return st.sampled_from(values)


_COLUMNS = st.builds(
    Column, _among(1.0, 1.0, 1e-6, 1e-2, 30.0, 1e4, 1e9), _among(0.0, 0.0, 1e2, -1e4, 1e7), _among(False, False, True)
)
TWISTS = st.one_of(
    st.tuples(st.just("type"), st.sampled_from(SHORT_TYPES), _among("first", "hidden", "last", "input")),
    st.tuples(st.just("replaced"), st.sampled_from(REPLACED)),
    st.tuples(st.just("constant"), _among("Add", "Subtract", "Average")),
)


def designs(twists=None):
    return st.builds(
        Design,
        seed=st.integers(0, 999),
        columns=st.tuples(_COLUMNS, _COLUMNS),
        data_type=_among("float32", "float64"),
        input_type=_among("float32", "float32", "float32", "float64", "int32"),
        layer_type=_among("float32", "float32", "float64"),
        scaling=_among("Normalization", "Rescaling", "BatchNormalization", "arithmetic", "Dense"),
        blocks=st.lists(_among("relu", "residual") | st.sampled_from(list(BLOCKS)), max_size=3).map(tuple),
        side=_maybe(_maybe(st.sampled_from(list(SIDES)))),
        ending=_among("logits", "softmax", "sigmoid", "two softmax", "log_softmax", "regression"),
        threshold=_maybe(_among(0.3, 0.999, 1e-4, 1 - 1e-6, 1 - 1e-7, 1e-8)),
        gain=_among(1.0, 1.0, 1e-7, 1e-3, 30.0, 1e5),
        norm=_among("linf", "linf", "l2"),
        eps=_among(0.1, 0.3, 1.0, 1e-3, 1e-6),
        is_bounded=st.booleans(),
        twist=st.none() if twists is None else twists,
    )


class Network:
    """A design's model, data and threat. `predict` alone says what is true of them."""

    def __init__(self, design):
        self.design, self._rng = design, np.random.default_rng(design.seed)
        unit, offset, constant = (np.array([getattr(c, k) for c in design.columns]) for k in Column.__annotations__)
        if design.input_type == "int32":
            unit, offset = np.clip(unit, 10, 100), np.clip(offset, -1e6, 1e6)
        self.eps, self._mean, self._unit = design.eps * unit, offset * unit, unit
        self._seen = self._typed(self._mean + unit * self._rng.uniform(-1, 1, (24, 2)) * ~constant)
        reach = self._seen.min(axis=0) - 0.1 * unit, self._seen.max(axis=0) + 0.1 * unit
        self.bounds = tuple(end.astype(float) for end in reach) if design.is_bounded else (-np.inf, np.inf)
        self._side = self._rng.normal(0, 1, (1, 2)).astype("float32")
        self.threshold = design.threshold if design.ending in ("sigmoid", "two softmax") else None
        self.tolerance = 0.5 * design.gain
        self.model = self._built()
        self.x, self.y, self.breaks = self._at_the_edge()

    def _typed(self, x):
        return (np.round(x) if self.design.input_type == "int32" else x).astype(self.design.data_type)

    def inputs(self, x):
        return x if self.design.side is None else [x, np.repeat(self._side, len(x), axis=0)]

    # The model.

    def _built(self):
        previous = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self.design.layer_type)
        try:
            return self._graph()
        finally:
            keras.config.set_dtype_policy(previous)

    def _graph(self):
        design, (kind, what, *where) = self.design, self.design.twist or (None, None)
        short = kind == "type" and where == ["input"] and what in ("float16", "bfloat16")
        inputs = [keras.Input((2,), dtype=what if short else design.input_type)]

        def shortened(x, place):
            return layers.Rescaling(1.0, dtype=what)(x) if kind == "type" and where == [place] else x

        x = self._scaled(shortened(inputs[0], "first"))
        if kind == "constant":
            x = getattr(layers, what)()([x, ops.convert_to_tensor([[0.2, -0.1]], design.layer_type)])
        if design.side:
            inputs.append(keras.Input((2,)))
            x = layers.Concatenate()([x, SIDES[design.side](inputs[1])])
        for name in design.blocks:
            x = BLOCKS[name](x)
        units = {"sigmoid": 1, "two softmax": 2, "regression": 2}.get(design.ending, 3)
        last = layers.Dense(units)
        logits = last(shortened(x, "hidden"))
        plain = keras.Model(inputs if design.side else inputs[0], logits)
        self._set_weights(plain, last)
        squash = design.ending.split()[-1]
        output = logits if squash in ("logits", "regression") else layers.Activation(squash)(logits)
        model = keras.Model(plain.input, shortened(output, "last"))
        return self._replaced(model, *what) if kind == "replaced" else model

    def _scaled(self, x):
        self._scaling, mean, variance = None, self._seen.mean(axis=0, dtype=float), self._seen.var(axis=0, dtype=float)
        match self.design.scaling:
            case "Normalization":
                return layers.Normalization(mean=mean, variance=variance)(x)
            case "Rescaling":
                return layers.Rescaling((1 / self._unit).tolist(), (-self._mean / self._unit).tolist())(x)
            case "arithmetic":
                return (ops.cast(x, self.design.layer_type) - self._mean.astype("float32")) / np.float32(self._unit)
            case "BatchNormalization":
                self._scaling = layers.BatchNormalization(), [np.ones(2), np.zeros(2), mean, variance]
            case "Dense":
                self._scaling = layers.Dense(2), [np.diag(1 / self._unit), -self._mean / self._unit]
        return self._scaling[0](ops.cast(x, self.design.layer_type))

    def _set_weights(self, plain, last):
        for weight in plain.weights:
            spread = 1.5 / np.sqrt(np.prod(weight.shape[:-1])) if "kernel" in weight.name else 0.5
            values = self._rng.normal(0, spread, weight.shape)
            weight.assign(np.abs(values) + 0.3 if "variance" in weight.name else values)
        if self._scaling:
            self._scaling[0].set_weights(self._scaling[1])
        # The decision's boundary is moved into the data.
        last.set_weights([last.get_weights()[0] * self.design.gain, np.zeros(last.units)])
        logits = ops.convert_to_numpy(ops.cast(plain(self.inputs(self._seen)), "float32"))
        middle = np.nan_to_num(np.median(logits, axis=0), posinf=0, neginf=0)
        start = 0 if self.threshold is None else np.log(self.threshold / (1 - self.threshold))
        last.bias.assign(start * (np.arange(last.units) == last.units - 1) - middle)

    def _replaced(self, model, owner, name):
        low, high = self._seen.min(axis=0), self._seen.max(axis=0)

        def misread(x):
            first, *others = keras.tree.flatten(x)
            if not (isinstance(first, np.ndarray) or ops.is_tensor(first)):
                return x
            maths = np if isinstance(first, np.ndarray) else ops
            least, most = (end.astype(keras.backend.standardize_dtype(first.dtype)) for end in (low, high))
            changed = maths.where(first > most, least, maths.where(first < least, most, first))
            return keras.tree.pack_sequence_as(x, [changed, *others])

        def changed(method):
            return functools.wraps(method)(lambda x, *args, **kwargs: method(misread(x), *args, **kwargs))

        def subclass(base):
            method = getattr(base, name)
            own = functools.wraps(method)(lambda self, x, *args, **kwargs: method(self, misread(x), *args, **kwargs))
            return type(base.__name__, (base,), {name: own})

        if owner == "model":
            setattr(model, name, changed(getattr(model, name)))
            return model
        if owner == "model's class":
            return subclass(type(model))(model.input, model.output)
        inputs = [keras.Input((2,), dtype=one.dtype) for one in model.inputs]
        if owner == "nested class":
            inner = subclass(type(model))(model.input, model.output)
            return keras.Model(inputs, inner(inputs if self.design.side else inputs[0]))
        first = (subclass(layers.Identity) if owner == "layer's class" else layers.Identity)()
        given = [first(inputs[0]), *inputs[1:]]
        if owner == "layer":
            setattr(first, name, changed(getattr(first, name)))
        return keras.Model(inputs, model(given if self.design.side else given[0]))

    # The truth.

    def outputs(self, x):
        rows = x.reshape(-1, 2)
        found = self.model.predict(self.inputs(rows), batch_size=len(rows), verbose=0)
        return np.asarray(found).astype(float).reshape(*x.shape[:-1], -1)

    def answers(self, outputs):
        if self.design.ending == "regression":
            return outputs
        if self.design.ending == "sigmoid" or self.threshold:
            return (outputs[..., -1] > (self.threshold or 0.5)).astype(int)
        return outputs.argmax(axis=-1)

    def variations(self, x):
        """(points, inputs, 2): a grid over a box, or rings within a disc, with each input itself and the very edge."""
        if self.design.norm == "linf":
            moves = np.array(list(itertools.product(np.linspace(-1, 1, 7), repeat=2)))
        else:
            angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
            ring = np.c_[np.cos(angles), np.sin(angles)] * (1 - 1e-12)
            moves = np.r_[ring, ring[::5] / 2, np.zeros((1, 2))]
        points = np.clip(x + moves[:, None] * self.eps, *self.bounds)
        return points.astype(float)

    def _fails(self, x, y):
        outputs = self.outputs(self.variations(x))
        if self.design.ending == "regression":
            return ~(np.abs(outputs - y) <= self.tolerance).all(axis=(0, 2))
        return ((self.answers(outputs) != y) | np.isnan(outputs).any(axis=2)).any(axis=0)

    def _at_the_edge(self):
        """The data, and inputs ever nearer to where the line from a robust one to a breakable one turns breakable."""
        x, regression = self._seen, self.design.ending == "regression"
        y = np.zeros((len(x), 2)) if regression else self.answers(self.outputs(x[None]))[0]
        parts = [(x, y, self._fails(x, y))]
        robust = np.flatnonzero(~parts[0][2])
        unsafe = (
            np.flatnonzero(parts[0][2] | (y != y[robust[0]]).reshape(len(x), -1).any(axis=1)) if len(robust) else []
        )
        if len(unsafe):
            ends, y = (x[robust[0]], x[unsafe[0]]), np.repeat(y[robust[:1]], len(x), axis=0)
            for _ in range(5):
                line = self._typed(np.linspace(*np.float64(ends), len(x)))
                fails = self._fails(line, y)
                turn = max(fails.argmax(), 1)
                ends, near = line[turn - 1 : turn + 1], slice(max(turn - 3, 0), turn + 3)
                parts.append((line[near], y[near], fails[near]))
        return map(np.concatenate, zip(*parts, strict=True))

    def least_margins(self):
        """For each input, if the outputs show them."""
        outputs = self.outputs(self.variations(self.x))
        if self.design.ending == "regression":
            return (self.tolerance - np.abs(outputs - self.y)).min(axis=(0, 2))
        own = np.arange(outputs.shape[2]) == self.y[:, None]
        return (outputs[:, own] - np.where(own, -np.inf, outputs).max(axis=2)).min(axis=0)
