"""Reading an image file inside a TensorFlow graph, to the pixels that `io.images` gives."""

import numpy as np
import tensorflow as tf

from kerascov._src.backend import Tensor

_HAS_WEBP = hasattr(tf.io, "decode_webp")  # from TensorFlow 2.20
_ORIENTATION_TAG, _LONG = 274, 4
_MOST_EXIF_BYTES = 1 << 16


def pixels_of(file: Tensor) -> Tensor:
    """uint8 (height, width, 3)."""
    readers = [(_has_palette(file), lambda: _with_palette(file))]
    if _HAS_WEBP:  # decode_image refuses its alpha channel
        readers.append((_is_webp(file), lambda: tf.io.decode_webp(file)[0, :, :, :3]))
    image = tf.case(readers, lambda: tf.io.decode_image(file, channels=3, expand_animations=False))
    return tf.ensure_shape(image, (None, None, 3))


def turned_upright(image: Tensor, file: Tensor) -> Tensor:
    orientation = _orientation(file)

    def among(*values: int) -> Tensor:
        return tf.reduce_any(orientation == np.array(values))

    swapped = tf.cond(among(5, 6, 7, 8), lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    axes = tf.where([among(3, 4, 7, 8), among(2, 3, 6, 7)])[:, 0]
    return tf.ensure_shape(tf.reverse(swapped, axes), (None, None, 3))


def looks_whole(file: Tensor) -> Tensor:
    """Whether the bytes begin and end as a readable image does. A graph cannot catch the decoder's own error."""
    length = tf.strings.length(file)
    # A JPEG's thumbnail has an end marker too, so it is the last scan that must be followed by one.
    jpeg = _has(file, b"\xff\xd8\xff") & _holds(file, b"\xff\xda") & _holds(_split(file, b"\xff\xda")[-1], b"\xff\xd9")
    png = _has(file, b"\x89PNG\r\n\x1a\n") & _holds(file, b"IEND\xaeB`\x82")
    gif = _has(file, b"GIF8") & _has(file, b";", tf.maximum(length - 1, 0))
    head, length = _bytes(file, 54), tf.cast(length, "int64")
    depth, packing = _number(head, 28, 2), _number(head, 30, 4)
    direct = ((depth == 24) | (depth == 32)) & ((packing == 0) | (packing == 3)) & (_number(head, 14, 4) >= 40)
    bmp = _has(file, b"BM") & (direct | _has_palette(file)) & (_number(head, 2, 4) <= length) & (length > 54)
    webp = _is_webp(file) & (_number(head, 4, 4) + 8 <= length) & _HAS_WEBP
    return jpeg | png | gif | bmp | webp


def _has(file: Tensor, magic: bytes, at: Tensor = 0) -> Tensor:
    return tf.strings.substr(file, tf.minimum(at, tf.strings.length(file)), len(magic)) == tf.constant(magic)


def _split(file: Tensor, marker: bytes, most: int = -1) -> Tensor:
    return tf.raw_ops.StringSplitV2(input=[file], sep=tf.constant(marker), maxsplit=most).values


def _holds(file: Tensor, marker: bytes) -> Tensor:
    return tf.size(_split(file, marker, 1)) > 1


def _bytes(file: Tensor, most: int) -> Tensor:
    return tf.io.decode_raw(tf.strings.substr(file, 0, most) + "\0", tf.uint8)


def _number(data: Tensor, at: Tensor, size: int, little_endian: Tensor = True) -> Tensor:
    """The unsigned integers of `size` bytes at one place or several. A place past the end reads the last byte."""
    places = tf.cast(at, "int64")[..., None] + np.arange(size)
    digits = tf.cast(tf.gather(data, tf.minimum(places, tf.size(data, tf.int64) - 1)), "int64")
    weights = 256 ** np.arange(size, dtype="int64")
    return tf.reduce_sum(digits * tf.where(little_endian, weights, weights[::-1]), -1)


def _is_webp(file: Tensor) -> Tensor:
    return _has(file, b"RIFF") & _has(file, b"WEBP", 8)


def _has_palette(file: Tensor) -> Tensor:
    head = _bytes(file, 54)
    indexed = tf.reduce_any(_number(head, 28, 2) == np.array([1, 4, 8]))
    return _has(file, b"BM") & indexed & (_number(head, 30, 4) == 0) & (_number(head, 14, 4) >= 40)


def _with_palette(file: Tensor) -> Tensor:
    """TensorFlow's own reader takes a BMP's colour numbers for shades of grey."""
    data = tf.io.decode_raw(file, tf.uint8)
    start, header, width, height = tf.unstack(_number(data, [10, 14, 18, 22], 4))
    depth, top_down = _number(data, 28, 2), height >= 2**31
    height, row_bytes = tf.where(top_down, 2**32 - height, height), (width * depth + 31) // 32 * 4
    rows = tf.reshape(data[start : start + height * row_bytes], (height, row_bytes))
    bits = tf.range(width) * depth
    shifted = tf.bitwise.right_shift(tf.gather(rows, bits // 8, axis=1), tf.cast(8 - depth - bits % 8, "uint8"))
    colours = tf.cast(shifted, "int64") % 2**depth
    image = tf.gather(data, tf.minimum(14 + header + 4 * colours[..., None] + [2, 1, 0], tf.size(data, tf.int64) - 1))
    return tf.cond(top_down, lambda: image, lambda: image[::-1])


def _orientation(file: Tensor) -> Tensor:
    """From the EXIF block of a JPEG, PNG or WebP file, or else from its XMP, as Pillow has it; 0 if there is none."""
    block = tf.case(
        [
            (_has(file, b"\x89PNG"), lambda: _split(_split(file, b"IDAT", 1)[0], b"eXIf", 1)[-1]),
            (_is_webp(file), lambda: tf.strings.substr(_split(file, b"EXIF")[-1] + "    ", 4, _MOST_EXIF_BYTES)),
        ],
        lambda: file,
    )
    block = tf.where(_has(block, b"II*\0") | _has(block, b"MM\0*"), block, _split(block, b"Exif\0\0", 1)[-1])
    data, little = _bytes(block, _MOST_EXIF_BYTES), _has(block, b"II*\0")
    directory = _number(data, 4, 4, little)
    count = tf.where(little | _has(block, b"MM\0*"), _number(data, directory, 2, little), 0)
    entries = directory + 2 + 12 * tf.range(count)
    entries = tf.boolean_mask(entries, _number(data, entries, 2, little) == _ORIENTATION_TAG)
    short, long = (_number(data, entries + 8, size, little) for size in (2, 4))
    tagged = tf.where(_number(data, entries + 2, 2, little) == _LONG, long, short)

    xmp = _bytes(_split(file, b"tiff:Orientation", 1)[-1], 3)
    digit = _number(xmp, tf.where(xmp[0] == ord(">"), 1, 2), 1) - ord("0")
    return tf.concat([tagged, [tf.where(_holds(file, b"tiff:Orientation"), digit, 0)]], 0)[0]
