"""Segmentation masks from a folder, each named as its image is."""

from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from kerascov._src.core.errors import InputError
from kerascov._src.io import decoding, images


def read(folder: Path, names: list[str], sides: tuple[int, ...], upright: bool) -> np.ndarray:
    """(images, height, width) of the numbers in the files: grey levels, or the positions in a palette."""
    known = {file.relative_to(folder).with_suffix("").as_posix(): file for file in images.find(folder)}
    masks = np.empty((len(names), *sides), np.int32)
    for row, name in enumerate(names):
        if (file := known.get(str(PurePosixPath(name).with_suffix("")))) is None:
            raise InputError(f"{folder} has no mask for the image {name}. Give each mask its image's name.")
        header = decoding.header_of(file, upright)
        if header is None or file.suffix.lower() in (".jpg", ".jpeg") or Image.getmodebands(header.mode) != 1:
            raise InputError(f"The mask {file} cannot be read as class numbers. Save it as a grey or palette PNG.")
        if header.orientation != 1:
            raise InputError(f"The mask {file} has an EXIF tag that turns it. Save it upright, or pass --no-upright.")
        with Image.open(file) as mask:
            masks[row] = np.asarray(mask.resize((sides[1], sides[0]), Image.Resampling.NEAREST))
    return masks
