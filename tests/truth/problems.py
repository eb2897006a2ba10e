"""A case made real: its model and data, what is true of them, and how a user hands them to kerascov."""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
from hypothesis import assume

import kerascov as kc
from tests.truth import models, oracle, samples
from tests.truth.cases import PICTURES


def opened_litert(content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(content)
        return kc.load_model(Path(folder, "model.tflite"))


class Problem:
    def __init__(self, case):
        self.case = case
        rows = samples.rows_of(case)
        self.model = models.model_of(case, rows)
        self.litert = models.litert_of(self.model, rows) if case.quirk == "litert" else None
        self.threshold = 1 - case.threshold if case.classes_reversed else case.threshold
        rule = oracle.Rule(case.task, self.threshold)
        tie = 0.03 if case.bits == 16 or self.litert else 1e-3
        outputs = self.predict(rows)
        y = samples.labels_of(case, rule.answers(outputs))
        # Without the rows that tie when clean, every clean figure is exact.
        self.ids = np.flatnonzero((np.abs(rule.leads(outputs, y)) > tie).all(1))[:: -1 if case.rows_reversed else 1]
        assume(len(self.ids) >= 12)
        self.rows, self.y = oracle.take(rows, self.ids), y[self.ids]
        self.truth = oracle.Truth(self.predict, rule, self.changes(), self.rows, self.y, tie, outputs[self.ids])

    def predict(self, rows, model=None):
        if self.litert:
            return models.run_litert(self.litert, rows).astype(float)
        outputs = (model or self.model).predict(samples.fed(self.case, rows), batch_size=4096, verbose=0)
        return np.asarray(outputs[1] if self.case.quirk == "two heads" else outputs, float)

    @property
    def head(self):
        return getattr(self.model, "inner", self.model).get_layer("judged")

    def truth_of(self, model=None, share=1):
        """The truth for another model of the same form, or for a share of the budget."""
        predict = functools.partial(self.predict, model=model)
        return oracle.Truth(predict, self.truth.rule, self.changes(share), self.rows, self.y, self.truth.tie)

    @property
    def eps(self):
        """In the user's units: grey levels for images, and deviations otherwise."""
        case = self.case
        if case.kind == "images":
            return round(100 * case.budget) * samples.pixel_scale(case)[0] / 255
        return round(5 * case.budget + 1) if case.threat == "whole numbers" else case.budget * case.size

    @property
    def free(self):
        """Each value's share of the budget. Only two may change, so that a grid covers the threat."""
        shares = np.zeros(self.rows.shape[1:])
        places = [0, 1] if self.case.kind == "vectors" else [shares.size // 2 + 3, shares.size // 3]
        shares.flat[places] = [1, 0.25 if self.case.threat == "uneven" else 1]
        return np.ones_like(shares) if self.case.threat == "all values" else shares

    @property
    def bounds(self):
        if self.case.threat != "bounded":
            return -np.inf, np.inf
        return float(np.nanmin(self.rows)), float(np.nanmax(self.rows))

    @property
    def synonyms(self):
        words = samples.WORDS[self.case.script]
        return {words[0]: [words[1], f"{words[2]} {words[3]}"]} if self.case.threat == "synonyms" else {}

    @property
    def moving(self):
        return "age" if self.case.threat == "whole numbers" else "amount"

    def changes(self, share=1):
        """The threat in the oracle's terms."""
        case, norm = self.case, "l2" if self.case.threat == "l2" else "linf"
        if case.kind == "text":
            return oracle.Typos(self.synonyms)
        if case.kind == "table":
            return oracle.Records(self.rows, self.moving, self.eps)
        if case.kind == "vectors":
            return oracle.Ball(share * self.eps * self.free, norm, *self.bounds)
        black, white = samples.black_and_white(case)
        if case.threat in PICTURES:
            return oracle.Pictures(case.threat, black, white)
        step = (white - black) / 255 if case.threat == "levels" else None
        return oracle.Ball(share * self.eps * self.free / samples.pixel_scale(case)[2], norm, black, white, step)

    @functools.cached_property
    def threat(self):
        """The same threat in kerascov's terms."""
        case, norm = self.case, "l2" if self.case.threat == "l2" else "linf"
        if case.kind == "text":
            return kc.threats.Text(edits=1, synonyms=self.synonyms)
        if case.kind == "table":
            return kc.threats.Table(self.rows, eps={self.moving: self.eps}, categories=["sort"])
        if case.kind == "vectors":
            free = self.free[:2] if case.inputs == "two" else self.free
            eps = self.eps * np.where(free, free, 1) if case.threat == "uneven" else self.eps
            return kc.Threat(eps, norm, self.bounds, mask=free > 0)
        white, mean, std = samples.pixel_scale(case)
        space = kc.InputSpace((0, white), mean=mean, std=std)
        if case.threat not in PICTURES:
            levels = 256 if case.threat == "levels" else None
            return kc.Threat(self.eps, norm, mask=self.free > 0, space=space, levels=levels)
        return {
            "darkness": kc.threats.Corruptions("darkness", (1, 5), space),
            "stripes": kc.threats.Corruptions(oracle.striped, (1, 3), space),
            "occlusion": kc.threats.Occlusion(0.5, space),
            "shift": kc.threats.Spatial(0, 2, space),
        }[case.threat]

    @functools.cached_property
    def judged(self):
        """What goes where kerascov takes a model."""
        if self.litert:
            return self.wrapped(opened_litert(self.litert))
        if self.case.quirk != "function":
            return self.wrapped(self.model)
        inputs = self.model.input if self.case.inputs != "one" else None
        return self.wrapped(kc.BlackBox(self._answer, inputs=inputs))

    def _answer(self, x):
        def column(values):
            return keras.ops.convert_to_tensor(values.tolist() if values.dtype.kind in "OU" else values)

        return self.model.predict_on_batch(keras.tree.map_structure(column, x))

    def wrapped(self, model):
        case = self.case
        options = ({"output": 1} if case.quirk == "two heads" else {}) | ({"inputs": 0} if case.inputs == "two" else {})
        if case.task == "regression":
            return kc.tasks.Regression(model, oracle.TOLERANCE, **options)
        if case.task == "multi-label":
            return kc.tasks.MultiLabel(model, self.threshold, **options)
        if case.task == "segmentation":
            return kc.tasks.Segmentation(model, oracle.MIN_IOU, **options)
        if self.threshold != 0.5:
            options["threshold"] = self.threshold
        return kc.Classifier(model, **options) if options else model

    @property
    def data(self):
        """(x, y), made anew each time, since a generator can be read only once."""
        return samples.held(self.case, self.rows, self.y)

    @property
    def packed(self):
        """The data as one argument."""
        x, y = self.data
        alone = (x,) if isinstance(x, tuple) else x  # a pair of inputs would be taken for (x, y)
        return alone if y is None else (x, y)

    @property
    def ordered(self):
        """Whether a result's rows can be matched with the data by position."""
        return self.case.form != "shuffled"

    def as_rows(self, x):
        return samples.as_rows(self.case, x)
