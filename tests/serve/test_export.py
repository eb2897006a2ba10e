import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import kerascov as kc
from kerascov._src.serve import warm_up
from kerascov._src.serve.folder import Folder
from tests import gallery

pytestmark = pytest.mark.long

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


def test_saved_model_cli_runs_it(exported, trained, fashion, tmp_path):
    np.save(tmp_path / "x.npy", fashion[1][0][:2])
    command = [Path(sys.executable).with_name("saved_model_cli"), "run", "--dir", exported, "--tag_set", "serve"]
    command += ["--signature_def", "guarded", "--inputs", f"image={tmp_path / 'x.npy'}", "--outdir", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    np.testing.assert_allclose(np.load(tmp_path / "prediction.npy"), trained(fashion[1][0][:2]), atol=1e-6)


CLASSIFIERS = [build for build in gallery.MODELS if build is not gallery.regression]


@pytest.mark.parametrize("build", CLASSIFIERS)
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


def test_a_regressor_is_exported(tmp_path):
    case = gallery.case(gallery.regression)
    assert kc.serving.check(case.model, case.x, kc.serving.export(case.model, tmp_path)).ok


def test_strings_odd_names_and_grouped_convolutions_are_exported(tmp_path):
    lookup = keras.layers.StringLookup(vocabulary=["b", "c"], output_mode="one_hot", num_oov_indices=0)
    kind = keras.Input((1,), dtype="string", name="größe des hauses")
    inputs = {kind.name: kind} | {name: keras.Input((3, 4), name=name) for name in ("class", "Age", "age")}
    looked_up = keras.Sequential([keras.Input((1,), dtype="string"), lookup, keras.layers.Dense(2)])(kind)
    grouped = keras.layers.Conv1D(2, 3, groups=2)(inputs["class"] + 2 * inputs["Age"] - inputs["age"])
    model = keras.Model(inputs, looked_up + grouped[:, 0])
    x = dict(zip(inputs, [np.array([["b"], ["c"]], object), *gallery.uniform(2, 3, 4)], strict=False))
    version = kc.serving.export(model, tmp_path)
    assert kc.serving.check(model, x | {"unused": np.zeros(2)}, version).ok
    assert set(Folder(version).signatures["serving_default"]) == set(inputs)
    assert b"_XlaMustCompile" not in (version / "saved_model.pb").read_bytes()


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
    # A batching server joins the requests' rows, and wants as many back.
    resets = (False, [False, True], [False])
    counted = [loaded["coverage"](reset=tf.constant(reset))["tap_inputs"].numpy().tolist() for reset in resets]
    assert (counted, tap.result()["inputs"]) == ([37, [37, 37], [0]], 0)


def test_for_a_batching_server_no_row_fails_its_request(guarded, tmp_path):
    signatures, file = (
        tf.saved_model.load(str(kc.serving.export(guarded, tmp_path, batching=True))).signatures,
        io.BytesIO(),
    )
    Image.linear_gradient("L").save(file, "PNG")
    outputs = signatures["bytes"](tf.constant([file.getvalue(), b"no image"]))["output_0"]
    assert np.isnan(outputs).sum(axis=1).tolist() == [0, 10]
    assert "strict" not in signatures


def operations(model, x):
    graph = tf.function(lambda x: model(x, training=False)).get_concrete_function(x).graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return str([node for node in nodes if node.op != "BiasAdd"])  # which a CPU has in both layouts


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_the_portable_graph_needs_no_xla_or_gpu_and_computes_the_same(data_format, monkeypatch):
    from kerascov._src.backend.portable import portable

    layers, form = keras.layers, {"data_format": data_format}
    model = gallery.sequential(
        (8, 8, 8),
        layers.Conv2D(16, 3, groups=8, padding="same", dilation_rate=2, **form),
        layers.Conv2D(16, 2, (2, 1), groups=16, **form),
        layers.Conv2D(8, 2, groups=2, **form),
        layers.Conv2DTranspose(4, 2, **form),
        layers.SeparableConv2D(4, 2, **form),
        layers.AveragePooling2D(1, **form),
        layers.Reshape((-1, 4) if data_format == "channels_last" else (4, -1)),
        layers.Conv1D(4, 2, 2, groups=4, **form),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.GRU(2, return_sequences=True),
        layers.GlobalAveragePooling1D(dtype="mixed_float16"),
    )
    x = tf.constant(gallery.uniform(8, 8, 8))
    expected = tf.function(model, jit_compile=True)(x)  # without oneDNN, only XLA runs channels_first on a CPU
    with portable(model):
        np.testing.assert_allclose(model(x), expected, atol=1e-3, rtol=1e-3)
    monkeypatch.setattr(sys.modules["keras.src.backend.tensorflow.rnn"], "_is_gpu_available", lambda: True)
    usual = operations(model, x)
    assert "Cudnn" in usual and "_XlaMustCompile" in usual
    with portable(model):
        assert not re.search(r"Cudnn|_XlaMustCompile|NCHW", operations(model, x))


def test_a_small_convnext_is_exported_without_xla(tmp_path):
    from keras.src.applications.convnext import ConvNeXt

    model = ConvNeXt([1] * 4, [8, 16, 16, 16], weights=None, input_shape=(32, 32, 3), classes=3, name="small")
    version = kc.serving.export(model, tmp_path, sample=255 * gallery.uniform(32, 32, 3))
    assert b"_XlaMustCompile" not in (version / "saved_model.pb").read_bytes()


def test_xla_of_the_users_own_names_the_flag_and_warm_up_has_the_signatures_type(tmp_path):
    compiled = keras.layers.Lambda(lambda x: tf.function(tf.abs, jit_compile=True)(x), (4,))
    model = keras.Sequential([keras.Input((4,), dtype="float64"), compiled])
    with pytest.warns(kc.KerascovWarning, match="--xla_cpu_compilation_enabled"):
        version = kc.serving.export(model, tmp_path, sample=gallery.uniform(4))
    shutil.rmtree(version / "assets.extra")
    warm_up.write(version, "model", {"serving_default": {model.inputs[0].name: gallery.uniform(4)}})
    with pytest.raises(ValueError, match="of type float32"):
        warm_up.replay(version)


def test_a_failed_trial_publishes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("kerascov._src.serve.exporting.as_served", lambda inputs, _: {"other": np.zeros((1, 4))})
    with pytest.raises(kc.InputError, match="does not load and warm up.*no input 'other'"):
        kc.serving.export(small(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_reported_as_that(tmp_path):
    resource, model = pytest.importorskip("resource"), small(keras.layers.Dense(500_000))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, before[1]))
    try:
        with pytest.raises(OSError, match="could not be written.*disk is full"):
            kc.serving.export(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.iterdir())


def test_warm_up_requests_are_prediction_logs(exported):
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    found = {}
    for record in tf.data.TFRecordDataset(str(exported / "assets.extra/tf_serving_warmup_requests")):
        request = PredictionLog.FromString(record.numpy()).predict_log.request
        ((name, tensor),) = request.inputs.items()
        found[request.model_spec.signature_name] = name, tf.make_ndarray(tensor)
    assert list(found) == ["serving_default", "guarded", "bytes", "guarded_bytes"]
    assert (found["guarded"][0], found["guarded"][1].shape) == ("image", (1, 28, 28, 1))
    assert Image.open(io.BytesIO(found["bytes"][1][0])).format == "JPEG"
