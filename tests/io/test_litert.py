import sys
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import kerascov as kc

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
