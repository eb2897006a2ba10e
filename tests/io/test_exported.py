import gc
import json
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import kerascov as kc
from tests import gallery

litert = pytest.importorskip("ai_edge_litert.interpreter")
RNG = np.random.default_rng(0)
X, W = RNG.random((23, 40), "float32"), RNG.normal(size=(40, 32)).astype("float32") / 4


def converted(function, specs, quantised=None):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=specs, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([module.serve.get_concrete_function()], module)
    if quantised:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if isinstance(quantised, tf.DType):
        converter.representative_dataset = lambda: ([row[None]] for row in X)
        converter.inference_input_type = converter.inference_output_type = quantised
    return converter.convert()


def by_hand(contents, x):
    interpreter = litert.Interpreter(model_content=contents)
    interpreter.allocate_tensors()
    (given,), (taken,), outputs = interpreter.get_input_details(), interpreter.get_output_details(), []
    if given["dtype"] != np.float32:
        (scale, zero), limits = given["quantization"], np.iinfo(given["dtype"])
        x = np.clip(np.round(x / scale + zero), limits.min, limits.max).astype(given["dtype"])
    for row in x:
        interpreter.set_tensor(given["index"], row[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(taken["index"])[0].astype(float))
    scale, zero = taken["quantization"]
    return (np.array(outputs) - zero) * (scale or 1)


@pytest.mark.parametrize(("rows", "quantised"), [(None, "weights"), (None, tf.int8), (1, tf.uint8)])
def test_outputs_are_those_of_the_interpreter(rows, quantised, tmp_path):
    contents = converted(lambda x: tf.nn.softmax(x @ W), [tf.TensorSpec((rows, 40))], quantised)
    (tmp_path / "model.bin").write_bytes(contents)
    box, beyond = kc.load_model(tmp_path / "model.bin"), 1.2 * X - 0.1
    np.testing.assert_allclose(box.predict(beyond), by_hand(contents, beyond), atol=1e-6)
    np.testing.assert_allclose(box.predict(X[:5]), tf.nn.softmax(X[:5] @ W), atol=0.02)
    np.testing.assert_allclose(box.logits_of(0).predict(X), X @ W, atol=0.03)
    with pytest.raises(kc.InputError, match=r"takes shape \(None, 40\)"):
        box.predict(X[:, :7])
    if quantised is tf.int8:
        with pytest.warns(kc.KerascovWarning, match="clips its input"):
            box.predict(255 * X)


def test_names_a_fixed_batch_and_damage(tmp_path, monkeypatch):
    specs, file = [tf.TensorSpec((4, 40), name=name) for name in ("right", "left")], tmp_path / "model.tflite"
    contents = converted(lambda right, left: {"scores": left @ W, "gap": left - right}, specs)
    file.write_bytes(contents)
    with zipfile.ZipFile(file, "a") as metadata:
        metadata.writestr("labels.txt", "")
    box = kc.load_model(file)
    outputs = box.predict({"right": X[::-1], "left": X})
    np.testing.assert_allclose(outputs["scores"], X @ W, atol=1e-5)
    np.testing.assert_array_equal(outputs["gap"], X - X[::-1])
    with pytest.raises(kc.InputError, match="Pass a dictionary"):
        box.predict([X, X])
    for damaged in (contents[: len(contents) // 2], contents[3:], b""):
        file.write_bytes(damaged)
        with pytest.raises(kc.InputError, match="damaged"):
            kc.load_model(file)
    file.write_bytes(contents)
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(kc.InputError, match="pip install ai-edge-litert"):
        kc.load_model(file)


def test_a_batch_axis_that_is_open_in_name_only(tmp_path):
    (tmp_path / "model.tflite").write_bytes(
        converted(lambda x: tf.reshape(x, (1, 40)) @ W, [tf.TensorSpec((None, 5, 8))])
    )
    np.testing.assert_allclose(kc.load_model(tmp_path / "model.tflite").predict(X.reshape(-1, 5, 8)), X @ W, atol=1e-5)


def exported(model, folder, kind, **options):
    model.export(folder / "saved", verbose=False, **options)
    if kind == "saved":
        return kc.load_model(folder / "saved")
    (folder / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved")).convert())
    return kc.load_model(folder / "model.tflite")


@pytest.mark.parametrize("kind", ["saved", "litert"])
def test_heads_keep_their_names_and_the_models_order(kind, tmp_path):
    inputs = keras.Input((40,))
    model = keras.Model(inputs, [layers.Dense(3, "softmax")(inputs) for _ in range(12)])
    box, truth = exported(model, tmp_path, kind), model.predict(X, verbose=0)
    assert list(box.predict(X)) == [f"output_{at}" for at in range(12)]
    for output, at in ((2, 2), (-1, 11), ("output_10", 10)):
        result = kc.evaluate(kc.Classifier(box, output=output), X, truth[at].argmax(1), kc.Threat(1e-7), "quick")
        assert result.clean_accuracy == 1


@pytest.mark.parametrize("kind", ["saved", "litert"])
def test_open_sides_take_one_size_after_another(kind, tmp_path):
    model = keras.Sequential([keras.Input((None, 2)), layers.Conv1D(3, 4), layers.GlobalMaxPooling1D()])
    box = exported(model, tmp_path, kind)
    for x in (X.reshape(-1, 20, 2), X.reshape(-1, 5, 2)):
        np.testing.assert_allclose(box.predict(x), model.predict(x, verbose=0), atol=1e-5)


OPEN_STATE = gallery.not_on_oldest_keras("a stateful layer cannot be exported with an open batch axis")


@pytest.mark.parametrize(
    ("rows", "stated"), [(1, 1), (4, 4), *(pytest.param(rows, None, marks=OPEN_STATE) for rows in (1, 4))]
)
def test_state_is_reset_for_each_input_or_refused(rows, stated, tmp_path):
    summing = layers.SimpleRNN(1, None, stateful=True, unroll=True)
    model, x = keras.Sequential([keras.Input(batch_shape=(rows, 40, 1)), summing]), X[..., None]
    summing.set_weights([np.ones((1, 1)), np.ones((1, 1)), np.zeros(1)])
    box = exported(model, tmp_path, "litert", input_signature=[tf.TensorSpec((stated, 40, 1))])
    np.testing.assert_allclose(box.predict(x), x.sum(1), rtol=1e-5)
    with pytest.raises(kc.InputError, match="keeps state"):
        kc.load_model(tmp_path / "saved")


def test_a_saved_model_takes_named_columns_in_a_fixed_batch(tmp_path):
    inputs = {"Home Town": keras.Input((1,), dtype="string", name="Town"), "Age": keras.Input((1,), name="Age")}
    town = layers.StringLookup(vocabulary=["Köln"], output_mode="one_hot")(inputs["Home Town"])
    model = keras.Model(list(inputs.values()), layers.Dense(2)(layers.Concatenate()([town, inputs["Age"]])))
    x = {"Town": RNG.choice(["Köln", "Bonn"], (23, 1)).astype(object), "Age": X[:, :1]}
    specs = [tf.TensorSpec((4, 1), "string", "Town"), tf.TensorSpec((4, 1), name="Age")]
    model.export(tmp_path / "10", verbose=False, input_signature=[specs])
    keras.Sequential([keras.Input((1,)), layers.Dense(1)]).export(tmp_path / "9", verbose=False)
    box = kc.load_model(tmp_path)
    gc.collect()
    np.testing.assert_allclose(box.predict(x), model([tf.constant(x["Town"]), tf.constant(x["Age"])]), atol=1e-6)


def test_a_saved_model_that_reads_files_is_refused(tmp_path):
    module = tf.Module()
    module.serve = tf.function(lambda x: tf.io.read_file(x[0]), input_signature=[tf.TensorSpec((1,), "string")])
    tf.saved_model.save(module, tmp_path)
    with pytest.raises(kc.InputError, match="ReadFile"):
        kc.load_model(tmp_path)


def test_a_command_takes_a_saved_model(run, tmp_path):
    model = keras.Sequential([keras.Input((40,)), layers.Dense(3, "softmax")])
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved", verbose=False)
    np.savez(tmp_path / "data.npz", x=X, y=model.predict(X, verbose=0).argmax(1))
    code, out, _ = run("compare", tmp_path / "model.keras", tmp_path / "saved", tmp_path / "data.npz", "--json")
    assert not code and json.loads(out)["changes"][0]["new"] == 1
