"""KerasHub tasks and `keras.applications`: our outputs are those of `predict`."""

import keras
import numpy as np
import pytest
from keras import applications

import kerascov as kc
from kerascov._src.problem.problem import Problem

pytestmark = pytest.mark.long

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 20, 24, 3)).astype("float32")
THREAT = kc.Threat(4, bounds=(0, 255))
FAMILIES = (
    *("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2", "InceptionV3"),
    *("MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50", "ResNet50V2", "VGG16", "VGG19"),
    "Xception",
)


def test_the_sweep_has_every_family():
    builders = [getattr(applications, name) for name in dir(applications) if name[0].isupper()]
    assert {builder.__module__ for builder in builders} == {getattr(applications, n).__module__ for n in FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_application_gives_the_outputs_of_predict(family):
    keras.utils.set_random_seed(0)
    side, build = 75 if "ception" in family else 32, getattr(applications, family)
    network = build(weights=None, input_shape=(side, side, 3), classes=5)
    preprocess = getattr(applications, build.__module__.rpartition(".")[2]).preprocess_input
    image = keras.Input((side, side, 3))
    model = keras.Model(image, network(preprocess(image)))
    x = np.random.default_rng(0).integers(0, 256, (4, side, side, 3)).astype("float32")
    for layer in network.layers:  # with their first statistics, deep networks give every input the same output
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    model(x, training=True)

    truth = model.predict(x, verbose=0)
    assert np.ptp(truth, axis=0).max() > 1e-4
    np.testing.assert_allclose(keras.ops.softmax(Problem(model, x).predict_logits(x)), truth, atol=1e-5, rtol=1e-3)
    found = kc.attacks.FGSM(THREAT)(model, x)
    np.testing.assert_array_equal(found.y, truth.argmax(axis=1))
    np.testing.assert_array_equal(found.success, model.predict(found.x, verbose=0).argmax(axis=1) != found.y)
    assert not found.zero_gradient.any()


def hub_task(converter=True):
    hub = pytest.importorskip("keras_hub")
    keras.utils.set_random_seed(0)
    backbone = hub.models.ResNetBackbone([64], [3], [64], [1], [1], block_type="basic_block")
    scaling = {"scale": [1 / 20] * 3, "offset": [-6.4] * 3}
    converter = hub.layers.ResNetImageConverter(image_size=(16, 16), **scaling) if converter else None
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    task = hub.models.ResNetImageClassifier(backbone, num_classes=3, preprocessor=preprocessor)
    bias = task.output_dense.bias
    bias.assign(bias - task.predict(PIXELS, verbose=0).mean(axis=0))  # so that every class occurs
    return task


@pytest.fixture(scope="module")
def task():
    return hub_task()


@pytest.mark.numerical
@pytest.mark.slow_on_jax
@pytest.mark.filterwarnings("error::kerascov.KerascovWarning")
def test_a_task_is_attacked_through_its_preprocessor_in_raw_pixels(task):
    y = task.predict(PIXELS, verbose=0).argmax(axis=1)
    result = kc.evaluate(task, PIXELS.astype("uint8"), y, THREAT, [kc.attacks.PGD(THREAT, 5)])
    assert (result.clean_accuracy, len(set(y))) == (1, 3) and result.robust_accuracy < 0.5
    np.testing.assert_array_equal(result.robust, task.predict(result.x, verbose=0).argmax(axis=1) == y)
    assert np.abs(result.x - PIXELS).max() == pytest.approx(4)
    last = kc.activations(task, PIXELS, [task.output_dense])
    np.testing.assert_allclose(*last.values(), task.predict(PIXELS, verbose=0), atol=1e-4)


def test_a_task_without_a_converter_and_one_whose_converter_is_edited():
    for task in (hub_task(converter=False), hub_task()):
        for scale in (1 / 20, 1 / 40):
            if task.preprocessor.image_converter:
                task.preprocessor.image_converter.scale = [scale] * 3
            logits = Problem(task, PIXELS).predict_logits(PIXELS)
            np.testing.assert_allclose(logits, task.predict(PIXELS, verbose=0), rtol=1e-3, atol=1e-3)


def test_a_task_is_trained_watched_guarded_and_exported_with_its_preprocessor(tmp_path):
    task = hub_task()
    truth = task.predict(PIXELS, verbose=0)
    y = truth.argmax(axis=1)
    guarded = kc.serving.guard(task, PIXELS, 0.2)
    np.testing.assert_allclose(guarded.predict(PIXELS, verbose=0)["prediction"], truth, atol=1e-4)
    assert kc.serving.check(guarded, PIXELS, kc.serving.export(guarded, tmp_path, sample=PIXELS)).ok
    with pytest.raises(kc.InputError, match="preprocessor"):
        kc.metrics.lipschitz(task)
    trainer = kc.AdversarialTraining(task, THREAT)
    trainer.compile()
    assert trainer.evaluate(PIXELS, y, verbose=0, return_dict=True)["clean_accuracy"] == 1
    callbacks = [kc.callbacks.Coverage(), kc.callbacks.Robustness((PIXELS, y), THREAT.with_eps(0))]
    logs = task.fit(PIXELS, y, callbacks=callbacks, verbose=0).history
    assert logs["nc"][0] > 0 and logs["robust_accuracy"] == [np.mean(task.predict(PIXELS, verbose=0).argmax(1) == y)]


def test_a_text_task_is_measured_on_strings():
    hub = pytest.importorskip("keras_hub")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    preprocessor = hub.models.DistilBertTextClassifierPreprocessor(hub.models.DistilBertTokenizer(words), 6)
    backbone = hub.models.DistilBertBackbone(len(words), 1, 1, 4, 4, max_sequence_length=6)
    task = hub.models.DistilBertTextClassifier(backbone, 2, preprocessor=preprocessor, activation="softmax")
    texts = ["good film", "bad film", "film", "bad bad"]
    truth = task.predict(texts, verbose=0)
    np.testing.assert_allclose(kc.selection.zol(task, texts, [0] * 4), -np.log(truth[:, 0]), atol=1e-6)
    assert kc.coverage.measure(task, texts).inputs == 4
    with pytest.raises(kc.InputError, match="ids or strings"):
        kc.evaluate(task, texts, None, THREAT)
