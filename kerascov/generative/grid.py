"""A callback that shows what the AEG does to images as it trains."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov.core import storage
from kerascov.core.errors import InputError, whole_number
from kerascov.generative.aeg import AEG


class SampleGrid(keras.callbacks.Callback):
    """After each epoch, saves `folder/epoch_001.png`: `n` of the images `x`, translated and reconstructed."""

    def __init__(self, x: Any, folder: storage.PathLike, n: int = 8) -> None:
        super().__init__()
        self._x, self._folder = np.array(x[: whole_number("n", n)], "float32"), Path(folder)

    def on_train_begin(self, logs: Any = None) -> None:
        if not isinstance(self.model, AEG):
            raise InputError(f"SampleGrid shows the images of an AEG; this is a {type(self.model).__name__}.")
        self._x = self.model._checked(self._x)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        from kerascov.plots.gallery import gallery

        aeg = self.model
        rows = {"original": self._x, "translated": aeg.translate(self._x), "reconstructed": aeg(self._x)}
        figure = gallery({name: aeg.space.to_images(ops.convert_to_numpy(x)) for name, x in rows.items()})
        with storage.atomic(self._folder / f"epoch_{epoch + 1:03d}.png") as draft:
            figure.savefig(draft)
