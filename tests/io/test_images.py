import dataclasses
import struct

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

import kerascov as kc
from kerascov._src.io import datasets, resizing
from kerascov._src.io.datasets import Request

RNG = np.random.default_rng(0)


def noise(height, width, channels=3):
    return Image.fromarray(RNG.integers(256, size=(height, width, channels), dtype="uint8"))


def read(path, shape, **way):
    return dataclasses.replace(datasets.read(path, Request(shape)).x, **way)[:]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for name, image in {
        "rgb.png": noise(31, 45),
        "small.png": noise(5, 4),
        "fits.png": noise(9, 12),
        "alpha.png": noise(20, 17, 4),
        "grey.png": noise(24, 24).convert("L"),
        "grey_alpha.png": noise(24, 24, 4).convert("LA"),
        "bits.png": noise(24, 24).convert("1"),
        "palette.png": noise(23, 30).convert("P"),
        "palette_alpha.png": noise(23, 30, 4).quantize(16),
        "deep.png": Image.fromarray(RNG.integers(65536, size=(14, 14), dtype="uint16")),
        "rgb.jpg": noise(40, 33),
        "grey.jpg": noise(40, 33).convert("L"),
        "cmyk.jpg": noise(40, 33).convert("CMYK"),
        "rgb.bmp": noise(13, 19),
        "palette.gif": noise(21, 19).convert("P"),
    }.items():
        (folder / name.replace(".", "_")).mkdir()
        image.save(folder / name.replace(".", "_") / name)
    return folder


@pytest.mark.parametrize(("colours", "channels"), [("rgb", 3), ("grayscale", 1), ("rgba", 4)])
def test_the_default_pixels_are_those_of_the_keras_loader(colours, channels, mixed):
    found = datasets.read(mixed, Request((9, 12, channels)))
    refused = {3: (), 1: ("gif", "cmyk", "bmp"), 4: ("gif", "jpg", "bits")}[channels]  # or misread, by the loader
    for name, ours in zip(found.names, found.x[:], strict=True):
        if not any(word in name for word in refused):
            options = {"labels": None, "image_size": (9, 12), "color_mode": colours, "verbose": False}
            (theirs,) = keras.utils.image_dataset_from_directory((mixed / name).parent, shuffle=False, **options)
            np.testing.assert_allclose(ours, theirs[0], atol=1e-3, err_msg=name)


@pytest.mark.parametrize("method", ["bilinear", "nearest", "bicubic", "lanczos"])
def test_a_named_filter_is_pillows(method, mixed):
    for channels, mode in ((1, "L"), (3, "RGB")):
        theirs = Image.open(mixed / "rgb_jpg/rgb.jpg").convert(mode).resize((12, 9), Image.Resampling[method.upper()])
        ours = read(mixed / "rgb_jpg", (9, 12, channels), resize=method)[0]
        np.testing.assert_array_equal(ours.squeeze(), theirs)


def test_a_recipe_made_without_tensorflow_keeps_pillows_decoder(mixed):
    usual, pillows = (read(mixed / "rgb_jpg", None, decoder=name)[0] for name in (None, "pillow"))
    np.testing.assert_array_equal(pillows, Image.open(mixed / "rgb_jpg/rgb.jpg"))
    assert (usual != pillows).any()


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_every_orientation_is_turned_as_pillow_turns_it(suffix, tmp_path):
    file, exif = tmp_path / f"a.{suffix}", Image.Exif()
    for exif[0x0112] in range(1, 9):
        noise(6, 9).save(file, exif=exif)
        ours = read(file, None, resize="bilinear")[0]
        np.testing.assert_array_equal(ours, ImageOps.exif_transpose(Image.open(file)))
    if suffix != "tif":
        assert datasets.read(file, Request(upright=False)).x.shape == (1, 6, 9, 3)


def test_odd_exif_costs_no_image(tmp_path):
    def exif(*entries):
        tags = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
        return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + tags + bytes(4)

    turn = (0x0112, 3, 1, b"\x06")
    odd = [
        exif(turn, (0x011A, 2, 3, b"72")),  # a resolution as text
        exif(turn, (0x010F, 3, 1, b"\x01")),  # a maker as a number
        exif(turn, (0x8769, 4, 1, b"\xff\xff\xff\x7f")),  # a pointer to nowhere
        exif((0x0112, 2, 3, b"up")),
        exif((0x0112, 3, 1, b"\x63")),
        b"Exif\0\0rubbish",
    ]
    upright = np.repeat(np.uint8([0, 255]), 16 * 8).reshape(16, 16)
    for number, tags in enumerate(odd):
        for suffix in ("jpg", "png"):
            Image.fromarray(np.rot90(upright, number < 3)).save(tmp_path / f"{number}.{suffix}", exif=tags)
    found = datasets.read(tmp_path, Request((16, 16, 1)))
    np.testing.assert_allclose(found.x[:][..., 0].astype(int), [upright] * 12, atol=3)


def test_limits_are_met_before_the_images_are_in_memory(tmp_path):
    for number in range(6):
        noise(4, 4).save(tmp_path / f"{number}.png")
    with pytest.raises(kc.InputError, match="over the limit"):
        read(tmp_path, (12000, 12000, 3))
    (tmp_path / "last.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(kc.InputError, match="150 million"):
        datasets.read(tmp_path, Request((8, 8, 1)))


@pytest.mark.parametrize("fit", ["crop", "pad"])
@pytest.mark.parametrize("size", [(31, 45), (50, 17), (7, 9), (18, 24), (12, 10), (64, 64)])
def test_cropping_and_padding_are_those_of_the_keras_loader(fit, size, tmp_path):
    noise(*size).save(tmp_path / "a.png")
    options = {"image_size": (9, 12), f"{fit}_to_aspect_ratio": True, "verbose": False}
    (theirs,) = keras.utils.image_dataset_from_directory(tmp_path, None, **options)
    np.testing.assert_allclose(read(tmp_path, (9, 12, 3), fit=fit), theirs, atol=1e-3)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad", "center", "center:0.95"])
def test_the_commands_resize_as_an_export_does(fit):
    rng = np.random.default_rng(1)
    for most in (4, 40, 400):
        for height, width, *size in rng.integers(1, most, (30, 4)).tolist():
            pixels = rng.integers(256, size=(height, width, rng.choice([1, 3, 4])), dtype="uint8")
            theirs = resizing.by_tensorflow(pixels, tuple(size), fit).numpy()
            np.testing.assert_array_equal(resizing.by_numpy(pixels, tuple(size), fit), theirs, strict=True)


def test_the_centre_is_cropped_after_the_shorter_side_is_resized(tmp_path):
    (photo := noise(48, 72)).save(tmp_path / "a.png")
    larger = keras.ops.image.resize(np.float32(photo), (16, 24))
    np.testing.assert_allclose(read(tmp_path, (14, 14, 3), fit="center")[0], larger[1:15, 5:19], atol=1e-3)
    larger = np.asarray(photo.resize((24, 16), Image.Resampling.BICUBIC))
    np.testing.assert_array_equal(read(tmp_path, (8, 8, 3), fit="center:0.5", resize="bicubic")[0], larger[4:12, 8:16])


@pytest.mark.parametrize(("suffix", "dtype"), [("tif", "int32"), ("tif", "uint16"), ("png", "uint16")])
@pytest.mark.parametrize("step", [1, 257])
def test_deep_files_have_the_range_that_all_of_them_show(suffix, dtype, step, tmp_path):
    levels = np.stack([np.zeros((16, 16), int), np.arange(256).reshape(16, 16)])
    for number, image in enumerate(levels):
        Image.fromarray((step * image).astype(dtype)).save(tmp_path / f"{number}.{suffix}")
    np.testing.assert_array_equal(read(tmp_path, (16, 16, 1))[..., 0], levels)


def test_a_file_that_is_cut_short_is_left_out_with_its_label(tmp_path):
    for name in ("a/1.jpg", "a/2.jpg", "b/3.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        noise(64, 64).save(tmp_path / name)
    (tmp_path / "a/1.jpg").write_bytes((tmp_path / "a/1.jpg").read_bytes()[:-900])
    found = datasets.read(tmp_path, Request())
    assert (found.names, found.y.tolist(), len(found.x[:])) == (["a/2.jpg", "b/3.jpg"], ["a", "b"], 2)


def write_tree(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        noise(4, 4).save(root / folder / "0.png")


@pytest.mark.parametrize(
    "parts", ["training_set test_set", "seg_train seg_test", "TrainData ValData", "trainset testset"]
)
def test_the_parts_of_a_data_set_are_told_by_their_names(parts, tmp_path):
    write_tree(tmp_path, *(f"{part}/{name}" for part in parts.split() for name in ("cats", "dogs")))
    found = datasets.read(tmp_path, Request())
    assert (found.source, found.classes) == (str(tmp_path / parts.split()[1]), ["cats", "dogs"])


def test_folders_that_hold_the_same_folders_are_not_taken_for_classes(tmp_path):
    write_tree(tmp_path / "parts", "lernen/cats", "lernen/dogs", "pruefen/cats", "pruefen/dogs")
    with pytest.raises(kc.InputError, match="lernen, pruefen"):
        datasets.read(tmp_path / "parts", Request())
    assert datasets.read(tmp_path / "parts", Request(classes=["pruefen", "lernen"])).classes == ["lernen", "pruefen"]
    write_tree(tmp_path / "twice", "seg_train/seg_train/a", "seg_test/seg_test/a", "seg_test/seg_test/b")
    assert datasets.read(tmp_path / "twice", Request()).names == ["a/0.png", "b/0.png"]
    write_tree(tmp_path / "classes", "test tube", "toy train", "cats/tabby", "cats/persian")
    assert datasets.read(tmp_path / "classes", Request()).classes == ["cats", "test tube", "toy train"]
