import struct

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

import kerascov as kc
from kerascov._src.io import datasets, decoding
from kerascov._src.io.datasets import Request

RNG = np.random.default_rng(0)


def noise(height, width, channels=3):
    return Image.fromarray(RNG.integers(256, size=(height, width, channels), dtype="uint8"))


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
    for name, ours in zip(found.names, found.x, strict=True):
        if not any(word in name for word in refused):
            options = {"labels": None, "image_size": (9, 12), "color_mode": colours, "verbose": False}
            (theirs,) = keras.utils.image_dataset_from_directory((mixed / name).parent, shuffle=False, **options)
            np.testing.assert_allclose(ours, theirs[0], atol=1e-3, err_msg=name)


@pytest.mark.parametrize("method", ["bilinear", "nearest", "bicubic", "lanczos"])
def test_a_named_filter_is_pillows(method, mixed):
    for channels, mode in ((1, "L"), (3, "RGB")):
        theirs = Image.open(mixed / "rgb_jpg/rgb.jpg").convert(mode).resize((12, 9), Image.Resampling[method.upper()])
        ours = datasets.read(mixed / "rgb_jpg", Request((9, 12, channels), resize=method)).x[0]
        np.testing.assert_array_equal(ours.squeeze(), theirs)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_every_orientation_is_turned_as_pillow_turns_it(suffix, tmp_path):
    file, exif = tmp_path / f"a.{suffix}", Image.Exif()
    for exif[0x0112] in range(1, 9):
        noise(6, 9).save(file, exif=exif)
        ours = datasets.read(file, Request(resize="bilinear")).x[0]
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
    np.testing.assert_allclose(found.x[..., 0].astype(int), [upright] * 12, atol=3)


def test_limits_are_met_before_any_image_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "pixels_of", None)
    for number in range(6):
        (tmp_path / f"{number}.ppm").write_bytes(b"P6 12000 12000 255 ")
    with pytest.raises(kc.InputError, match="over the limit"):
        datasets.read(tmp_path, Request())
    (tmp_path / "last.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(kc.InputError, match="150 million"):
        datasets.read(tmp_path, Request((8, 8, 1)))
