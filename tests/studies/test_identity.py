"""A study takes up no other model's results, and replaces no other run's."""

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src.studies import entry

pytestmark = pytest.mark.long


class Fading(keras.layers.Layer):
    def __init__(self, level):
        super().__init__()
        self._amount = level

    def call(self, x, training=False):
        return x * self._amount if training else x

    def get_config(self):
        return super().get_config() | {"level": self._amount}


@pytest.mark.parametrize(
    "layer",
    [
        Fading,
        lambda v: keras.layers.Dense(2, kernel_regularizer=lambda w: v * keras.ops.sum(w * w)),
        lambda v: keras.layers.Dense(2, activity_regularizer=lambda w: v * keras.ops.sum(w * w)),
        lambda v: keras.layers.Dense(2, kernel_constraint=lambda w: keras.ops.clip(w, -v, v)),
    ],
)
def test_what_acts_in_training_alone_tells_models_apart(layer):
    one, again, other = (
        entry._layer_settings(keras.Sequential([keras.Input((3,)), layer(v)])) for v in (0.1, 0.1, 0.2)
    )
    assert one == again != other


def test_a_page_and_table_go_beside_those_that_another_run_saved(tmp_path, monkeypatch):
    def while_another_run_ends(*_):
        (tmp_path / "yan.csv").write_text("theirs")
        return [("any", "mine", 0, "", 0, "accuracy", 1)], {}

    def build():
        return keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])

    monkeypatch.setattr(entry, "_run", while_another_run_ends)
    monkeypatch.setattr("kerascov._src.studies.yan.analyse", lambda *_: None)
    part = np.random.default_rng(0).random((400, 8, 8, 1), "float32"), np.arange(400) % 2
    with pytest.warns(kc.KerascovWarning, match="meanwhile"):
        study = kc.studies.yan({"mine": build}, (part, part), kc.Threat(0.1), size="smoke", out=tmp_path)
    assert (tmp_path / "yan.csv").read_text() == "theirs" and study.page.with_suffix(".csv").stat().st_size > 20
