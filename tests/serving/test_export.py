import io
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import kerascov as kc
from tests import gallery

STOCK = """
import sys
sys.modules["keras"] = sys.modules["kerascov"] = None
import numpy as np, tensorflow as tf
folder, stored = sys.argv[1], np.load(sys.argv[2])
signatures = tf.saved_model.load(folder).signatures
x, files = tf.constant(stored["x"]), tf.constant([open(name, "rb").read() for name in sys.argv[3:]])
for name, given in (("serving_default", x), ("bytes", files[:3]), ("guarded", x), ("guarded_bytes", files)):
    outputs = signatures[name](given)
    np.testing.assert_allclose(outputs["prediction" if "guarded" in name else "output_0"][:3], stored["y"], atol=1e-5)
    print(name, *sorted(outputs))
print(outputs["reason"][3].numpy())
"""


def small(*stack):
    return gallery.sequential((4,), *stack, keras.layers.Dense(2))


def test_it_runs_with_neither_kerascov_nor_keras(exported, trained, fashion, tmp_path):
    x, files = fashion[1][0][:3], [tmp_path / f"{i}.png" for i in range(4)]
    np.savez(tmp_path / "x.npz", x=x, y=trained.predict_on_batch(x))
    for file, image in zip(files, x, strict=False):
        Image.fromarray(np.rint(255 * image[..., 0]).astype("uint8")).save(file)
    files[3].write_text("no image")
    done = subprocess.run(
        [sys.executable, "-c", STOCK, exported, tmp_path / "x.npz", *files], capture_output=True, text=True
    )
    verdict = "accepted prediction reason score"
    expected = ["serving_default output_0", "bytes output_0", f"guarded {verdict}", f"guarded_bytes {verdict}", "1"]
    assert done.stdout.splitlines() == expected, done.stderr


@pytest.mark.slow
def test_saved_model_cli_runs_it(exported, trained, fashion, tmp_path):
    np.save(tmp_path / "x.npy", fashion[1][0][:2])
    command = [Path(sys.executable).with_name("saved_model_cli"), "run", "--dir", exported, "--tag_set", "serve"]
    command += ["--signature_def", "guarded", "--inputs", f"image={tmp_path / 'x.npy'}", "--outdir", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    np.testing.assert_allclose(np.load(tmp_path / "prediction.npy"), trained(fashion[1][0][:2]), atol=1e-6)


UNUSUAL = gallery.subclassed, gallery.inputs_and_heads, gallery.tokens, gallery.own_threshold, gallery.mixed_precision
CLASSIFIERS = [build for build in gallery.MODELS if build is not gallery.regression]


@pytest.mark.parametrize("build", [pytest.param(b, marks=[pytest.mark.slow] * (b not in UNUSUAL)) for b in CLASSIFIERS])
@pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")
def test_any_classifier_is_guarded_and_keeps_the_signature_of_model_export(build, tmp_path):
    case = gallery.case(build)
    guarded = kc.serving.guard(case.judged, case.x, 0.1)
    guarded.save(tmp_path / "guarded.keras")
    loaded = kc.load_model(tmp_path / "guarded.keras", {"Subclassed": gallery.Subclassed})
    ours = kc.serving.export(loaded, tmp_path / "ours")
    for signature in (None, "serving_default"):
        assert kc.serving.check(guarded, case.x, ours, signature=signature).problems == []
    if build is not gallery.mixed_precision:  # where Keras's own signature is one that TF Serving cannot use
        loaded.model.export(tmp_path / "keras", verbose=False)
        new, old = (tf.saved_model.load(str(p)).signatures["serving_default"] for p in (ours, tmp_path / "keras"))
        assert new.structured_input_signature == old.structured_input_signature
        assert new.structured_outputs == old.structured_outputs


def test_strings_and_their_table_are_exported(tmp_path):
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, keras.layers.Dense(2)])
    assert kc.serving.check(model, np.array([["a"], ["b"], ["c"]]), kc.serving.export(model, tmp_path)).ok


@pytest.mark.numerical
def test_versions_rise_and_augmentation_is_off(tmp_path):
    stack = keras.layers.RandomRotation(0.5), keras.layers.Flatten(), keras.layers.Dense(3)
    model, x = gallery.sequential((8, 8, 1), *stack), gallery.uniform(8, 8, 1)
    (tmp_path / "9").mkdir()
    folder = kc.serving.export(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "9"]
    served = tf.saved_model.load(str(folder)).signatures["serving_default"](tf.constant(x))["output_0"]
    np.testing.assert_allclose(served, model.predict(x, verbose=0), atol=1e-5)


class Doubling(keras.Sequential):
    def predict_step(self, data):
        return 2 * super().predict_step(data)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Doubling([keras.Input((4,)), keras.layers.Dense(2)]), "does not agree with predict"),
        (lambda: small(kc.layers.CoverageTap()), "has not been adapted"),
        (lambda: gallery.subclassed().model, "sample="),
        (
            lambda: small(
                keras.layers.Lambda(lambda x: tf.reshape(tf.numpy_function(abs, [x], "float32"), (-1, 4)), (4,))
            ),
            "calls Python",
        ),
    ],
)
def test_nothing_is_published_after_a_refusal(build, message, tmp_path):
    with pytest.raises(kc.InputError, match=message):
        kc.serving.export(build(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_strict_fails_the_request_with_the_row_and_reason(exported, fashion):
    strict, x = tf.saved_model.load(str(exported)).signatures["strict"], fashion[1][0][:2].copy()
    assert strict(tf.constant(x))["accepted"].numpy().all()
    x[1] *= 255
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"rejected row\] \[1\] \[input_range"):
        strict(tf.constant(x))


def test_a_tap_counts_served_rows_and_the_export_leaves_its_own_counts_alone(tmp_path):
    x = gallery.uniform(4)
    tap = kc.layers.CoverageTap(name="tap").adapt(x)
    loaded = tf.saved_model.load(str(kc.serving.export(small(tap), tmp_path))).signatures
    loaded["serving_default"](tf.constant(x))
    counted = [loaded["coverage"](reset=tf.constant(reset))["tap_inputs"] for reset in (False, True, False)]
    assert (counted, tap.result()["inputs"]) == ([37, 37, 0], 0)


def test_warm_up_requests_are_prediction_logs(exported):
    from google.protobuf import empty_pb2, unknown_fields
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    def fields(message):
        return {f.field_number: f.data for f in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))}

    found = {}
    for record in tf.data.TFRecordDataset(str(exported / "assets.extra/tf_serving_warmup_requests")):
        request = fields(fields(fields(record.numpy())[6])[1])
        name, tensor = fields(request[2]).values()
        found[fields(request[1])[3]] = name, tf.make_ndarray(TensorProto.FromString(tensor))
    assert list(found) == [b"serving_default", b"guarded", b"bytes", b"guarded_bytes"]
    assert (found[b"guarded"][0], found[b"guarded"][1].shape) == (b"image", (1, 28, 28, 1))
    assert Image.open(io.BytesIO(found[b"bytes"][1][0])).format == "JPEG"
