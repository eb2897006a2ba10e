import io
import struct

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import kerascov as kc

PIXELS = np.random.default_rng(0).integers(256, size=(12, 10, 3), dtype="uint8")


def encoded(kind, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(PIXELS).convert(mode).save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("channels", [1, 3])
def test_every_format_and_mode_gives_what_pillow_gives(channels):
    files = [encoded("PNG", mode) for mode in ("RGB", "RGBA", "L", "P")] + [encoded("BMP"), encoded("GIF")]
    layer = kc.layers.DecodeImage((12, 10, channels), space=kc.InputSpace((0, 255)), invalid="nan")
    expected = [np.asarray(Image.open(io.BytesIO(file)).convert("L" if channels == 1 else "RGB")) for file in files]
    np.testing.assert_allclose(layer(files), np.reshape(expected, (6, 12, 10, channels)), atol=1)


def test_it_equals_keras_own_folder_loader_after_saving(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded("JPEG"))
    loaded = next(iter(keras.utils.image_dataset_from_directory(tmp_path, None, image_size=(7, 8), verbose=False)))
    space = kc.InputSpace((0, 255), (100, 110, 120), (50, 60, 70), "bgr", "channels_first")
    files = keras.Input((), dtype="string")
    keras.Model(files, kc.layers.DecodeImage((3, 7, 8), space=space)(files)).save(tmp_path / "decoder.keras")
    found = kc.load_model(tmp_path / "decoder.keras").predict(tf.constant([encoded("JPEG")]), verbose=0)
    np.testing.assert_allclose(found, space.from_pixels(loaded.numpy()[..., ::-1].transpose(0, 3, 1, 2)), atol=1e-4)


def test_a_file_that_is_no_image_or_is_cut_short_spoils_only_its_row():
    whole = [encoded("JPEG") + b"trailer", encoded("JPEG", progressive=True), *map(encoded, ("PNG", "GIF", "BMP"))]
    files = [*whole, b"", b"hello", *(file[:-20] for file in whole[:1] + whole[2:])]
    layer = kc.layers.DecodeImage(invalid="nan").adapt(np.linspace(-1, 1, 128).reshape(2, 8, 8))
    images = np.asarray(layer(files))
    assert np.isnan(images).all(axis=(1, 2)).tolist() == [False] * 5 + [True] * 6
    assert -1 <= images[:5].min() < 0 < images[:5].max() <= 1


def test_an_unknown_scaling_is_not_guessed():
    with pytest.raises(kc.InputError, match="-2 to 2.*space="):
        kc.layers.DecodeImage().adapt(np.linspace(-2, 2, 128).reshape(2, 8, 8))


def by_the_command_line(file, folder, **way):
    from kerascov._src.io import images

    (folder / "file").write_bytes(file)
    return images.Images([images.examined(folder / "file")], (7, 8, 3), **way)[:][0]


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad", "center", "center:0.6"])
def test_it_fits_files_as_the_commands_do(fit, tmp_path):
    layer = kc.layers.DecodeImage((7, 8, 3), space=kc.InputSpace((0, 255)), fit=fit)
    layer, file = kc.layers.DecodeImage.from_config(layer.get_config()), encoded("PNG")
    found = tf.function(layer, autograph=False)(tf.constant([file]))
    np.testing.assert_allclose(found[0], by_the_command_line(file, tmp_path, fit=fit), atol=1e-3)


@pytest.mark.parametrize("way", [{"crop_to_aspect_ratio": True}, {"pad_to_aspect_ratio": True, "fill_value": 99}])
def test_it_resizes_as_a_layer_does(way):
    resizing = keras.layers.Resizing(5, 11, **way)
    layer = kc.layers.DecodeImage((5, 11, 3), space=kc.InputSpace((0, 255)), fit=resizing)
    layer = kc.layers.DecodeImage.from_config(layer.get_config())
    found = tf.function(layer, autograph=False)(tf.constant([encoded("PNG")]))
    np.testing.assert_allclose(found, resizing(np.float32(PIXELS[None, ..., :3])), atol=1e-3)


def turned(kind, orientation, byte_order="<"):
    exif = Image.Exif()
    exif.endian, exif[271], exif[274] = byte_order, "a maker", orientation
    return encoded(kind, exif=exif.tobytes())


def small_palette():
    """A top-down BMP of 4 bits a pixel and an odd width, which Pillow cannot write."""
    header = struct.pack("<2sI4xIIiiHHI12xI4x", b"BM", 126, 118, 40, 3, -2, 1, 4, 0, 16)
    return header + PIXELS.tobytes()[:64] + bytes([0x1F, 0x30, 0, 0, 0xA2, 0x70, 0, 0])


@pytest.mark.skipif(not hasattr(tf.io, "decode_webp"), reason="TensorFlow reads WebP from 2.20")
def test_it_reads_files_as_the_calibration_did(tmp_path):
    files = [turned("JPEG", orientation, order) for orientation in range(10) for order in "<>"]
    files += [turned("PNG", 6), turned("WEBP", 8), encoded("JPEG", xmp=b'<x tiff:Orientation="3"/>')]
    files += [encoded("BMP", mode) for mode in ("P", "L", "1", "RGBA")] + [small_palette()]
    files += [encoded("WEBP"), encoded("WEBP", "RGBA", lossless=True), encoded("JPEG", exif=b"Exif\0\0II*\0\xff\xff")]
    layer = kc.layers.DecodeImage((7, 8, 3), space=kc.InputSpace((0, 255)), invalid="nan", upright=True)
    found = tf.function(layer, autograph=False)(tf.constant(files))
    np.testing.assert_allclose(found, [by_the_command_line(file, tmp_path) for file in files], atol=1e-3)
    assert np.isnan(layer([encoded("TIFF"), encoded("WEBP")[:-9], b"BM" + bytes(99)])).all()
