"""Healthy models, and ways to spoil each in one respect.

Each class has a column that is high in its own rows. Two more columns say nothing: the site that a row comes from, and
one that hardly varies. No row is near a boundary, so a healthy model's verdict owes nothing to luck.
"""

import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np
from hypothesis import strategies as st
from keras import layers, ops

import kerascov as kc
from tests.truth.cases import seeds

EPS = 0.05
RARE, SITE, IDLE = -3, -2, -1
# Those that change answers on clean data, and those that only an attack shows.
CLEAN_FAULTS = ("rare class lost", "false alarms", "classes swapped", "wrong scale", "failing slice", "one answer")
HIDDEN_FAULTS = ("fragile", "fragile and saturated", "fragile behind rounding", "fragile with no gradient")
# Those that overall accuracy hardly shows.
QUIET_FAULTS = (
    *("fragile rare class", "a few false alarms", "unsure", "another head"),
    *("label lost", "object missed", "larger error", "one output worse"),
)


@dataclasses.dataclass(frozen=True)
class Plant:
    """The last class is the rare one."""

    classes: int = 2
    rows: int = 600
    rare: int = 40
    head: str = "softmax"
    seed: int = 1

    def data(self):
        rng = np.random.default_rng(self.seed)
        common = np.arange(self.rows - self.rare) % (self.classes - 1)
        y = rng.permutation(np.concatenate([common, np.full(self.rare, self.classes - 1)]))
        signs = 0.2 + 0.6 * np.eye(self.classes)[y] + rng.uniform(-0.1, 0.1, (self.rows, self.classes))
        site = np.where(np.arange(self.rows) % 4, 0.1, 0.9)
        return np.float32(np.column_stack([signs, site, rng.uniform(0.499, 0.501, self.rows)])), y

    def model(self, fault=None, twin=0):
        """Twins have other weights and the same answers."""
        rng = np.random.default_rng([self.seed, twin])
        kernel = np.eye(self.classes + 2, self.classes) + rng.uniform(-0.01, 0.01, (self.classes + 2, self.classes))
        kernel, bias = self._spoilt(fault, kernel, np.zeros(self.classes))
        x = inputs = keras.Input((self.classes + 2,))
        if fault == "wrong scale":
            x = layers.Rescaling(-1, 1)(x)
        if fault == "fragile behind rounding":
            x = ops.round(255 * x) / 255
        if fault == "fragile with no gradient":
            x = ops.stop_gradient(x)
        if self.head == "sigmoid":
            kernel, bias = kernel[:, 1:] - kernel[:, :1], bias[1:] - bias[:1]
        dense = layers.Dense(len(bias), None if self.head == "logits" else self.head)
        model = keras.Model(inputs, dense(x))
        gain = {"fragile and saturated": 500, "unsure": 1}.get(fault, 8)
        dense.set_weights([gain * kernel, gain * bias])
        return model

    def _spoilt(self, fault, kernel, bias):
        if fault == "rare class lost":
            bias[-1] -= 2
        elif fault == "one answer":
            kernel, bias[0] = 0 * kernel, 1
        elif fault in ("false alarms", "a few false alarms"):
            bias[-1] += 0.6
        elif fault == "classes swapped":
            kernel[:, [0, -1]] = kernel[:, [-1, 0]]
        elif fault == "failing slice":
            kernel[SITE, -1], bias[-1] = 2, -0.2
        elif fault in HIDDEN_FAULTS:
            kernel[IDLE, -1], bias[-1] = 40, -20
        elif fault == "fragile rare class":
            # The budget moves its score by 30. Its own rows lead by less than that, and all others trail by more.
            kernel[RARE, -1], kernel[IDLE, -1], bias[-1] = 100, 500, -318
        return kernel, bias

    def regressor(self, error, size=1.0):
        """Gives the two first columns, each off by `error`, which may be a pair."""
        model = keras.Sequential([keras.Input((self.classes + 2,)), layers.Dense(2)])
        model.set_weights([size * np.eye(self.classes + 2, 2), size * np.full(2, error)])
        return model

    def two_headed(self, second_fault=None):
        inputs = keras.Input((self.classes + 2,))
        return keras.Model(inputs, {"first": self.model()(inputs), "second": self.model(second_fault, twin=1)(inputs)})

    def tagger(self, lost):
        """Of a label for each class."""
        model = keras.Sequential([keras.Input((self.classes + 2,)), layers.Dense(self.classes, "sigmoid")])
        bias = np.full(self.classes, -10) - 20 * lost * (np.arange(self.classes) == self.classes - 1)
        model.set_weights([20 * np.eye(self.classes + 2, self.classes), bias])
        return model

    def scans(self):
        """A third of them has a small bright object."""
        rng = np.random.default_rng(self.seed)
        masks = (rng.random((150, 8, 8)) < 0.15) * (np.arange(150) % 3 == 0)[:, None, None].astype("int32")
        return np.float32(0.2 + 0.6 * masks + rng.uniform(-0.1, 0.1, masks.shape))[..., None], masks

    def segmenter(self, brightest):
        model = keras.Sequential([keras.Input((8, 8, 1)), layers.Dense(1, "sigmoid")])
        model.set_weights([np.array([[20]]), np.array([-20 * brightest])])
        return model

    def planted(self, fault):
        x, y = self.data()
        if fault in (*CLEAN_FAULTS, *HIDDEN_FAULTS):
            return Planted([self.model(), self.model(twin=1), self.model(fault, twin=1)], x, y)
        if fault in ("fragile rare class", "a few false alarms"):
            large = dataclasses.replace(self, rows=20_000, rare=40)
            x, y = large.data()
            models = [self.model(), self.model(twin=1), self.model(fault, twin=1)]
            if fault == "fragile rare class":
                return Planted(models, x, y)
            x[np.flatnonzero(y < self.classes - 1)[50:], RARE] = 0
            x[np.flatnonzero(y < self.classes - 1)[:50], RARE] = 0.45  # only these are near enough to raise one
            return Planted(
                models, x, y, {"clean_macro_precision": 0.92} if self.classes > 2 else {"clean_precision": 0.88}
            )
        if fault == "unsure":
            models = [self.model(), self.model(twin=1), self.model(fault)]
            return Planted(models, x, y, {"clean_calibration_error": 0.1})
        if fault == "another head":
            models = [self.two_headed(), self.two_headed(), self.two_headed("rare class lost")]
            return Planted(models, x, {"first": y, "second": y})
        if fault == "label lost":
            models = [self.tagger(lost) for lost in (0, 0, 1)]
            return Planted(models, x, np.eye(self.classes)[y], wrap=kc.tasks.MultiLabel)
        if fault == "object missed":
            return Planted([self.segmenter(at) for at in (0.5, 0.52, 2)], *self.scans(), wrap=kc.tasks.Segmentation)
        error = {"larger error": 0.12, "one output worse": (0, 0.04)}[fault]
        models = [self.regressor(one) for one in (0.02, -0.02, error)]
        return Planted(models, x, x[:, :2], {"clean_mae[1]": 0.03}, lambda model: kc.tasks.Regression(model, 0.2))


class Planted(NamedTuple):
    """`require` is what an audit must be told to see the fault, if it does not by default."""

    models: list  # the released one, a healthy twin, and a spoilt twin
    x: Any
    y: Any
    require: Any = None
    wrap: Any = lambda model: model

    def statuses(self, new, **options):
        """Of the comparison and of the audit."""
        given = self.wrap(self.models[new]), self.x, self.y, kc.Threat(EPS)
        slices = {"site": self.x[:, SITE]} if self.x.ndim == 2 else None
        report = kc.audit(*given, require=self.require, slices=slices, **options)
        return kc.compare(self.wrap(self.models[0]), *given).status, report.status


@st.composite
def plants(draw, rows=(600, 900), rare=(40, 60)):
    classes = draw(st.integers(2, 4))
    head = draw(st.sampled_from(["softmax", "logits", *["sigmoid"] * (classes == 2)]))
    return Plant(classes, draw(st.sampled_from(rows)), draw(st.sampled_from(rare)), head, draw(seeds()))
