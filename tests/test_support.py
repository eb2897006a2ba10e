"""Holds the table of `docs/support.md` true: a "yes" runs on a tiny model, and a "no" is refused as bad input.

The labels are the model's own answers, so a result must find none wrong. The truth tests check the other figures.
"""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kerascov as kc
from tests import gallery

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")]
IMAGE = (4, 4, 1)
BALL, PATCH = kc.Threat(0.5), kc.threats.Occlusion(0.5)
SMALLEST_AUDIT = {"attacked": 4, "measured": 8, "curve": 0, "fuzz": 0, "certified": 0, "effort": 0, "checks": 0}


class Job(NamedTuple):
    model: Any
    x: Any
    y: Any
    threat: Any  # None in the columns that are not about a threat
    wrapper: Any = None

    def arguments(self, suitable=BALL):
        return self.wrapper or self.model, self.x, self.y, self.threat or suitable


def tensor(x):
    return ops.convert_to_tensor(np.asarray(x).tolist())


def classifier(x, threat=None, first=layers.Flatten, dtype="float32"):
    stack = keras.Input(x.shape[1:], dtype=dtype), first(), layers.Dense(4), layers.Dense(2, "softmax")
    model = keras.Sequential(stack)
    model.compile("sgd", "sparse_categorical_crossentropy")
    return Job(model, x, ops.convert_to_numpy(model(tensor(x))).argmax(axis=-1), threat)


def images(threat=None):
    return classifier(gallery.uniform(*IMAGE), threat)


def series():
    return classifier(x := gallery.uniform(6, 2), kc.threats.SensorFaults(x, ["stuck", "noise"], 5))


def table():
    frame = pd.DataFrame(gallery.uniform(2), columns=["a", "b"])
    return classifier(frame, kc.threats.Table(frame, eps=2.0))


def text():
    words = functools.partial(layers.TextVectorization, output_mode="count", vocabulary=["free", "lunch"])
    return classifier(np.array(["free", "lunch"] * 18), kc.threats.Text(1), words, "string")


def task(wrap, loss, label, *stack):
    model, x = gallery.sequential(IMAGE, layers.Dense(4), *stack), gallery.uniform(*IMAGE)
    model.compile("sgd", loss)
    return Job(model, x, label(ops.convert_to_numpy(model(x))), None, wrap(model))


def regression():
    wrap = functools.partial(kc.tasks.Regression, tolerance=0.01)
    return task(wrap, "mse", np.array, layers.Flatten(), layers.Dense(1))


def multi_label():
    return task(kc.tasks.MultiLabel, "binary_crossentropy", np.rint, layers.Flatten(), layers.Dense(2, "sigmoid"))


def segmentation():
    masks = functools.partial(np.argmax, axis=-1)
    return task(kc.tasks.Segmentation, "sparse_categorical_crossentropy", masks, layers.Dense(2, "softmax"))


def anomaly():
    job = task(functools.partial(kc.tasks.Anomaly, threshold=0.5), "mse", np.array, layers.Flatten(), layers.Dense(1))
    limit = float(np.mean(np.sort(job.y[:, 0])[17:19]))
    return job._replace(y=1.0 * (job.y[:, 0] > limit), wrapper=kc.tasks.Anomaly(job.model, limit))


def black_box():
    job = images()
    return job._replace(model=kc.BlackBox(job.model.predict_on_batch))


COLUMNS = {
    "Threat": lambda: images(BALL),
    "Image threats": lambda: images(PATCH),
    "Signal threats": series,
    "Table": table,
    "Text": text,
    "Regression": regression,
    "MultiLabel": multi_label,
    "Segmentation": segmentation,
    "Anomaly": anomaly,
    "BlackBox": black_box,
    "JAX": images,
}


@functools.cache
def job_of(column):
    """One model for a whole column, so that its rows share what has been compiled."""
    return COLUMNS[column]()


def fit(job, callback):
    weights = job.model.get_weights()
    logs = job.model.fit(tensor(job.x), job.y, batch_size=64, callbacks=[callback], verbose=0).history
    job.model.set_weights(weights)
    assert len(logs) > 1 and np.isfinite(list(logs.values())).all()


def attack(kind, job, **settings):
    *inputs, threat = job.arguments()
    return kind(threat)(*inputs, **settings)


def harden(job):
    model, x, y, threat = job.arguments()
    draws = kc.attacks.RandomDraws(threat, 2)
    short = {"rounds": 1, "updates": 1, "seeds": 4, "generator": draws, "attacks": draws}
    return kc.harden(model, (x, y), (x, y), threat, optimizer=keras.optimizers.SGD(), verbose=False, **short).history[0]


def watch(job):
    fit(job, kc.callbacks.Robustness((job.x, job.y), job.threat or BALL, classifier=job.wrapper))


ROWS = {
    "evaluate": lambda job: kc.evaluate(*job.arguments(), "quick", checks=False),
    "audit": lambda job: kc.audit(*job.arguments(), plan=SMALLEST_AUDIT),
    "compare": lambda job: kc.compare(job.wrapper or job.model, *job.arguments()),
    "sweep": lambda job: kc.sweep(*job.arguments(PATCH)),
    "robustness_curve": lambda job: kc.robustness_curve(*job.arguments(), [0.5], "quick"),
    "certify": lambda job: kc.certify(*job.arguments(), "ibp"),
    "attacks.PGD": lambda job: attack(kc.attacks.PGD, job),
    "fuzzing.FOLFuzz": lambda job: attack(kc.fuzzing.FOLFuzz, job, budget=10, verbose=False),
    "fuzzing.RandomNoise": lambda job: attack(kc.fuzzing.RandomNoise, job, budget=10, verbose=False),
    "harden": harden,
    "callbacks.Robustness": watch,
    "callbacks.Coverage()": lambda job: fit(job, kc.callbacks.Coverage(criteria="nc")),
    "coverage.measure": lambda job: kc.coverage.measure(job.wrapper or job.model, job.x, criteria="nc"),
    "serving.guard": lambda job: kc.serving.guard(job.wrapper or job.model, job.x, 0.1)(tensor(job.x)),
}


def cells():
    page = (Path(__file__).parents[1] / "docs/support.md").read_text()
    plain = re.sub(r"[`\[]|\]\(.*?\)", "", page)
    header, *rows = (line.strip("| ").split(" | ") for line in plain.splitlines() if line.startswith("| "))
    return {(name, column): cell for name, *row in rows for column, cell in zip(header[1:], row, strict=True)}


CELLS = cells()
# Costly cells that another test runs already.
ELSEWHERE = {
    ("harden", "Threat"): "test_contract.py::test_harden_works_on_a_copy_of_any_model",
    ("harden", "Table"): "problem/test_table.py::test_hardening_unlearns_a_category",
    ("harden", "Regression"): "problem/test_tasks.py::test_harden_drops_a_feature_that_an_attack_can_use",
    ("fuzzing.FOLFuzz", "Threat"): "test_contract.py::test_any_model_gives_one_answer_and_stays_as_it_was",
}


def test_the_table_is_complete():
    assert set(CELLS) == {(row, column) for row in ROWS for column in COLUMNS}
    assert set(CELLS.values()) == {"yes", "no"}


def hold(row, column):
    if (row, column) in ELSEWHERE:
        file, name = ELSEWHERE[row, column].split("::")
        assert CELLS[row, column] == "yes" and f"def {name}(" in (Path(__file__).parent / file).read_text()
    elif CELLS[row, column] == "yes":
        result = ROWS[row](job_of(column))
        assert getattr(result, "clean_accuracy", 1) == 1 and not np.any(getattr(result, "clean_error", False))
        assert not getattr(result, "seeds", {}).get("misclassified")
    else:
        with pytest.raises(kc.InputError, match="needs|[Bb]ounds"):
            ROWS[row](job_of(column))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="these columns are for TensorFlow")
@pytest.mark.parametrize(("row", "column"), [cell for cell in CELLS if cell[1] != "JAX"])
def test_a_cell_on_tensorflow(row, column):
    hold(row, column)


@pytest.mark.numerical
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="this column is for JAX")
@pytest.mark.parametrize("row", ROWS)
def test_a_cell_on_jax(row):
    hold(row, "JAX")


@pytest.mark.parametrize("threat", [kc.threats.Spatial(), *map(kc.threats.Corruptions, ["elastic", "zoom_blur"])])
def test_a_segmenter_refuses_what_moves_pixels(threat):
    with pytest.raises(kc.InputError, match="mask"):
        kc.sweep(*job_of("Segmentation").arguments(threat))
