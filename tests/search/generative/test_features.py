import json

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

import kerascov as kc
from kerascov.generative import DeepFeatureFilter


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_vgg19_from_a_file_matches_keras_preprocessing(tmp_path, fashion):
    """The real architecture with random weights: this checks the path, not the meaning."""
    vgg, x = keras.applications.VGG19(weights=None), fashion[1][0][:2]
    vgg.save_weights(tmp_path / "vgg.weights.h5")
    judge = DeepFeatureFilter(weights=tmp_path / "vgg.weights.h5")
    (tmp_path / "vgg.weights.h5").unlink()
    pictures = [Image.fromarray(np.uint8(np.rint(255 * image[..., 0]))).convert("RGB") for image in x]
    pixels = np.float32([picture.resize((224, 224), Image.Resampling.NEAREST) for picture in pictures])
    fc7 = keras.Model(vgg.inputs[0], vgg.get_layer("fc2").output)(keras.applications.vgg19.preprocess_input(pixels))
    np.testing.assert_allclose(judge.features(x), unit(np.asarray(fc7)), atol=1e-5)


@pytest.mark.long
def test_vgg19_by_its_name_on_timm_is_read_at_fc7(tmp_path):
    """The real architecture with random weights, stored as timm stores it, against keras.applications."""
    pytest.importorskip("keras_hub")
    vgg, stored = keras.applications.VGG19(weights=None), {}
    vgg.get_layer("fc2").bias.assign(np.full(4096, 1e-3))
    places = [f"features.{at}" for at in (0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34)]
    shapes = {"pre_logits.fc1": (7, 7, 512, 4096), "pre_logits.fc2": (1, 1, 4096, 4096)}
    for name, layer in zip([*places, *shapes, "head.fc"], (one for one in vgg.layers if one.weights), strict=True):
        kernel, stored[f"{name}.bias"] = layer.get_weights()
        kernel = kernel.reshape(shapes.get(name, kernel.shape))
        stored[f"{name}.weight"] = np.ascontiguousarray(kernel.transpose(3, 2, 0, 1) if kernel.ndim > 2 else kernel.T)
    pytest.importorskip("safetensors.numpy").save_file(stored, tmp_path / "model.safetensors")
    scaling = {"input_size": [3, 224, 224], "mean": [0.5] * 3, "std": [0.25] * 3, "interpolation": "bilinear"}
    config = {"architecture": "vgg19", "num_classes": 1000, "pretrained_cfg": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    x = np.random.default_rng(0).random((1, 224, 224, 3), "float32")
    features = DeepFeatureFilter(str(tmp_path)).features(x)
    (tmp_path / "model.safetensors").unlink()
    fc7 = keras.Model(vgg.inputs[0], vgg.get_layer("fc2").output)((x - 0.5) / 0.25)
    np.testing.assert_allclose(features, unit(np.asarray(fc7)), atol=1e-5)


@pytest.mark.long
def test_a_vgg_of_keras_hub_is_read_at_fc7_or_refused_without_its_dense_weights(tmp_path):
    hub, x = pytest.importorskip("keras_hub"), np.random.default_rng(0).random((2, 8, 8, 3), "float32")
    backbone = hub.models.VGGBackbone([1, 1], [4, 4], image_shape=(8, 8, 3))
    converter = hub.layers.VGGImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = hub.models.VGGImageClassifierPreprocessor(converter)
    task = hub.models.VGGImageClassifier(backbone, 3, preprocessor, "flatten", 16)
    task.head.get_layer("fc2").bias.assign(np.full(16, 0.1))
    task.save_to_preset(str(tmp_path))
    fc7 = keras.Sequential(task.head.layers[:-1])(backbone(x))
    np.testing.assert_allclose(DeepFeatureFilter(str(tmp_path)).features(x), unit(np.asarray(fc7)), atol=1e-5)
    (tmp_path / "task.weights.h5").unlink()
    with pytest.raises(kc.InputError, match="no weights for its dense layers"):
        DeepFeatureFilter(str(tmp_path))


def test_vgg19_never_falls_back_to_random_weights(tmp_path, monkeypatch, capsys):
    def offline(weights):
        if weights == "imagenet":
            assert "downloading" in capsys.readouterr().err
            raise Exception("URL fetch failure")
        raise ValueError("Layer count mismatch")

    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(keras.applications, "VGG19", offline)
    with pytest.raises(kc.InputError, match="URL fetch failure.*weights=path.*extractor=model"):
        DeepFeatureFilter()
    with pytest.raises(kc.InputError, match="no weights file"):
        DeepFeatureFilter(weights=tmp_path / "notop.h5")
    (tmp_path / "notop.h5").touch()
    with pytest.raises(kc.InputError, match="dense layers included"):
        DeepFeatureFilter(weights=tmp_path / "notop.h5")


@pytest.mark.numerical
def test_layers_cosines_and_top_k(trained, fashion):
    x = fashion[1][0][:6]
    for name, layer in (("flatten", None), ("block1_pool1", "block1_pool1")):  # a softmax output is passed over
        expected = np.reshape(keras.Model(trained.inputs[0], trained.get_layer(name).output)(x), (6, -1))
        np.testing.assert_allclose(DeepFeatureFilter(trained, layer).features(x), unit(expected), atol=1e-5)
    judge = DeepFeatureFilter(keras.Sequential([keras.Input((2,)), layers.ReLU()]), top_k=2)
    np.testing.assert_allclose(judge.similarity([[3, 4], [1, 1]], [[4, 3], [-1, -1]]), [24 / 25, 0], atol=1e-6)
    assert judge.keep([0.95, 0.5, 0.99, 0.91]).tolist() == [2, 0] and judge.keep([0.9, 0.91]).tolist() == [1]


def test_calibration_holds_on_other_data(trained, fashion):
    (x, y), (x_test, y_test) = fashion
    judge = DeepFeatureFilter(trained).calibrate(x[:1000], y[:1000], share=0.05)
    assert judge.pass_rate(x[:1000], y[:1000]) == pytest.approx(0.05, abs=1e-4)
    others = np.roll(np.arange(1000), 1)
    passed = judge.similarity(x_test, x_test[others]) > judge.threshold
    assert passed[y_test != y_test[others]].mean() == pytest.approx(0.05, abs=0.025)
    assert passed[y_test == y_test[others]].mean() > 0.3
    with pytest.raises(kc.InputError, match="too few"):
        judge.calibrate(x[:5], y[:5])
    with pytest.raises(kc.InputError, match="one class"):
        judge.pass_rate(x[:5], np.zeros(5))


def resnet18(stored):
    """timm's ResNet-18 in Keras, up to its pooled features."""

    def convolve(x, convolution, norm, stride=1):
        kernel = stored[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        pair = (
            layers.Conv2D(kernel.shape[3], kernel.shape[0], stride, use_bias=False),
            layers.BatchNormalization(epsilon=1e-5),
        )
        x = pair[1](pair[0](layers.ZeroPadding2D(kernel.shape[0] // 2)(x)))
        pair[0].set_weights([kernel])
        pair[1].set_weights([stored[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")])
        return x

    image = keras.Input((224, 224, 3))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(layers.ReLU()(convolve(image, "conv1", "bn1", 2))))
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in stored else 1
        skip = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = layers.ReLU()(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        x = layers.ReLU()(convolve(x, f"{block}.conv2", f"{block}.bn2") + skip)
    return keras.Model(image, layers.GlobalAveragePooling2D()(x))


def test_a_pretrained_network_tells_a_mutant_from_another_photograph(shared):
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.numpy")
    try:
        stored = safetensors.load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except Exception as error:
        pytest.skip(f"needs timm/resnet18.a1_in1k from Hugging Face: {error}")
    paths = sorted((shared.DATA / "photos").glob("*.jp*g"))
    x = np.float32([Image.open(path).resize((224, 224)) for path in paths]) / 255
    y = np.array([int(path.stem.rpartition("_")[2]) for path in paths])
    imagenet = kc.InputSpace(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    judge = DeepFeatureFilter(resnet18(stored), extractor_space=imagenet)
    features = judge.features(x)
    assert ((features @ stored["fc.weight"].T).argmax(axis=1) == y).mean() >= 0.7  # the port is right
    mutants = judge.features(np.clip(0.9 * np.roll(x, 3, axis=2) + 0.03, 0, 1))
    cosines = mutants @ features.T
    assert np.diag(cosines).min() > 0.9 > cosines[y[:, None] != y].max()
    pytest.importorskip("keras_hub")
    named = DeepFeatureFilter("timm/resnet18.a1_in1k").features(x[:4])
    np.testing.assert_allclose(np.einsum("ij,ij->i", named, features[:4]), 1, atol=1e-3)
