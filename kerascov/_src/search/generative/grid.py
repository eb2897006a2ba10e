"""A callback that shows what the AEG does to images as it trains."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src.core import storage
from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.search.generative.aeg import AEG
from kerascov._src.search.generative.domains import classes_of


class SampleGrid(keras.callbacks.Callback):
    """A callback that draws, after each epoch, how an `AEG` translates and reconstructs a few images.

    Args:
        x: The images to draw.
        folder: Where to save `epoch_001.png` and so on.
        n: How many of the images to draw.
        labels: Their classes. An AEG of class pairs translates only images whose labels it is given.

    Example:
        ```python
        aeg = kc.generative.AEG((8, 8, 1))
        aeg.compile()
        aeg.fit(x_train, y_train, epochs=20, callbacks=[kc.generative.SampleGrid(x, "samples")])
        ```
    """

    def __init__(self, x: Any, folder: storage.PathLike, n: int = 8, *, labels: Any = None) -> None:
        super().__init__()
        self._x, self._folder = np.array(x[: whole_number("n", n)], "float32"), Path(folder)
        self._labels = None if labels is None else classes_of(labels, len(x))[:n]

    def on_train_begin(self, logs: Any = None) -> None:
        if not isinstance(self.model, AEG):
            raise InputError(f"SampleGrid shows the images of an AEG; this is a {type(self.model).__name__}.")
        self._x = self.model._checked(self._x)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        from kerascov._src.core.plots.gallery import gallery

        aeg, x, labels = self.model, self._x, self._labels
        rows = {"original": x, "translated": aeg.translate(x, labels), "reconstructed": aeg(x, labels=labels)}
        figure = gallery({name: aeg.space.to_images(ops.convert_to_numpy(x)) for name, x in rows.items()})
        with storage.atomic(self._folder / f"epoch_{epoch + 1:03d}.png") as draft:
            figure.savefig(draft)
