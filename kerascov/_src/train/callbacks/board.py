"""Pictures of sweeps and of failures for TensorBoard."""

import contextlib
import importlib.util
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kerascov._src.core.classes import in_turns
from kerascov._src.core.errors import InputError
from kerascov._src.core.storage import PathLike
from kerascov._src.search.evaluation.evaluate import Evaluation
from kerascov._src.search.evaluation.sweep import Sweep

_SHOWN = 8


class Board:
    def __init__(self, log_dir: PathLike) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise InputError("log_dir= needs TensorBoard. Install it with: pip install tensorboard")
        self._folder = os.path.join(log_dir, "kerascov")

    def show(self, results: Mapping[str, Evaluation | Sweep | None], epoch: int) -> None:
        import tensorflow as tf
        from PIL import Image

        writer = tf.summary.create_file_writer(self._folder)
        with contextlib.closing(writer), writer.as_default():
            for name, result in results.items():
                for kind, figure in _figures(result):
                    figure.savefig(drawn := io.BytesIO(), format="png")
                    tf.summary.image(f"{name}/{kind}", np.asarray(Image.open(drawn))[None], epoch)


def _figures(result: Evaluation | Sweep | None) -> Iterator[tuple[str, Any]]:
    from kerascov._src.core.plots.gallery import gallery

    if isinstance(result, Sweep):
        yield "sweep", result.plot()
    elif result is not None and getattr(result.x, "ndim", 0) in (3, 4):
        rows = np.flatnonzero((result.correct & ~result.robust)[result.indices])
        rows = (rows[in_turns(result.y[rows])] if result.per_class else rows)[:_SHOWN]
        with contextlib.suppress(InputError):  # values without bounds are no pictures
            before, after = (result.threat.space.to_images(x[rows]) for x in (result.x0, result.x))
            if len(rows) and before.shape[3] in (1, 3):
                captions = {"clean": [f"#{index}" for index in result.indices[rows]]}
                yield "failures", gallery({"clean": before, "broken": after}, captions)
