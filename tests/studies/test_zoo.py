import io
import tarfile

import keras
import numpy as np
import pytest
from scipy.io import savemat

import kerascov as kc
from kerascov._src.studies.zoo.architectures import BY_NAME, TINY

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(0, 256, (10, 32, 32, 3), "uint8"), np.arange(10, dtype="uint8")


def weighted(model):
    return [layer for layer in model.layers if isinstance(layer, keras.layers.Conv2D | keras.layers.Dense)]


def depth(model):
    """The most layers with a kernel on any path, which is the number in a network's name."""
    depths = {}
    for layer in model.layers:
        before = [depths[id(tensor)] for tensor in keras.tree.flatten(layer.input)]
        depths[id(layer.output)] = max(before, default=0) + hasattr(layer, "kernel")
    return depths[id(model.output)]


@pytest.mark.parametrize("name", [name for name in BY_NAME if not name.startswith(("lenet", "sadl"))])
def test_deep_networks_are_as_deep_as_their_names(name):
    builder, version = BY_NAME[name]
    model = builder(version, classes=7, width=1 / 32)
    # Dong et al.'s GoogLeNets count more than the layers on one path.
    assert depth(model) == {"googlenet12": 10, "googlenet16": 14, "googlenet22": 20}.get(name, version)
    assert (model.name, model.output_shape) == (name, (None, 7))


def test_the_tiny_networks_are_45_of_three_families_and_three_depths():
    models = [builder(version, input_shape=(28, 28, 1), classes=7) for builder, version in list(TINY.values())[::5]]
    assert len(TINY) == 45 and [model.name for model in models] == list(TINY)[::5]
    assert [depth(model) for model in models] == [4, 5, 6, 5, 7, 9, 4, 5, 6]


def test_sizes_equal_the_published_ones():
    assert [kc.zoo.lenet(version).count_params() for version in (1, 4, 5)] == [7206, 69362, 107786]
    assert kc.zoo.resnet(20).count_params() == pytest.approx(0.27e6, rel=0.03)
    assert [len(weighted(kc.zoo.sadl(version, width=0.1))) for version in (1, 2, 3)] == [5, 4, 9]


def test_width_scales_all_layers_but_the_last():
    assert [layer.kernel.shape[-1] for layer in weighted(kc.zoo.lenet(5, width=0.5))] == [3, 8, 60, 42, 10]
    with pytest.raises(kc.InputError, match="11, 13, 16, 19"):
        kc.zoo.vgg(12)


def check(splits):
    for (x, y), count in zip(splits, (10, 4), strict=True):
        assert (x.dtype, y.dtype, y.tolist()) == ("float32", "int32", LABELS[:count].tolist())
        assert np.array_equal(np.rint(255 * x), IMAGES[:count])


def test_cifar_is_read_from_its_binary_archive_or_folder(tmp_path):
    rows = np.c_[LABELS, IMAGES.transpose(0, 3, 1, 2).reshape(10, -1)]
    files = {"data_batch_2.bin": rows[5:], "test_batch.bin": rows[:4], "data_batch_1.bin": rows[:5]}
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        for name, part in files.items():
            (tmp_path / name).write_bytes(part.tobytes())
            archive.add(tmp_path / name, f"cifar-10-batches-bin/{name}")
    check(kc.zoo.cifar10(tmp_path))
    check(kc.zoo.cifar10(tmp_path / "cifar.tar.gz"))
    with tarfile.open(tmp_path / "python.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("cifar-10-batches-py/data_batch_1"), io.BytesIO())
    with pytest.raises(kc.InputError, match="pickle"):
        kc.zoo.cifar10(tmp_path / "python.tar.gz")


def test_svhn_is_read_from_matlab_files_and_its_ten_is_zero(tmp_path):
    for part, count in (("train", 10), ("test", 4)):
        labels = np.where(LABELS, LABELS, 10)[:count, None]
        savemat(tmp_path / f"{part}_32x32.mat", {"X": np.moveaxis(IMAGES[:count], 0, -1), "y": labels})
    check(kc.zoo.svhn(tmp_path))


def test_any_data_set_is_read_from_an_npz_of_the_right_shape(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:4], y_test=LABELS[:4])
    check(kc.zoo.cifar10(tmp_path / "data.npz"))
    with pytest.raises(kc.InputError, match=r"\(28, 28, 1\)"):
        kc.zoo.mnist(tmp_path / "data.npz")


def test_a_failed_download_names_the_way_out(monkeypatch):
    def offline(**_):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.utils, "get_file", offline)
    with pytest.raises(kc.InputError, match=r"mnist\.npz could not be fetched.*give its path"):
        kc.zoo.mnist()


@pytest.mark.parametrize("load", [kc.zoo.mnist, kc.zoo.fashion_mnist, kc.zoo.cifar10, kc.zoo.svhn])
def test_a_download_with_other_contents_is_refused(load, tmp_path, monkeypatch):
    (tmp_path / "other").write_bytes(b"not the data")
    fetch = keras.utils.get_file

    def from_disk(origin, **options):
        return fetch(origin=(tmp_path / "other").as_uri(), cache_dir=tmp_path, **options)

    monkeypatch.setattr(keras.utils, "get_file", from_disk)
    with pytest.raises(kc.InputError, match="hash does not match"):
        load()


def test_lenets_take_deepxplores_weights(shared):
    x, y = kc.zoo.mnist(shared.DATA / "mnist.npz")[1]
    model = kc.zoo.lenet(5)
    model.set_weights(shared.deepxplore_lenet(5).get_weights())
    assert np.mean(model.predict(x[:1000], verbose=0).argmax(1) == y[:1000]) > 0.98
