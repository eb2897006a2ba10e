import io

import keras
import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import kerascov as kc


def test_sweeps_and_galleries_reach_tensorboard(trained, fashion, tmp_path):
    model, (x, y) = keras.models.clone_model(trained), (part[:16] for part in fashion[1])
    model.set_weights(trained.get_weights())
    model.compile("sgd", "sparse_categorical_crossentropy")
    threats = [kc.Threat(0.2), kc.threats.Corruptions("darkness", (1, 5))]
    watch = kc.callbacks.Robustness((x, y), threats, every=3, log_dir=tmp_path)
    model.fit(x, y, epochs=3, callbacks=[watch], verbose=0)
    board = EventAccumulator(str(tmp_path / "kerascov")).Reload()
    tags = board.PluginTagToContent("images")
    images = {(one.step, tag): one.tensor_proto.string_val[2] for tag in tags for one in board.Tensors(tag)}
    assert set(images) == {(epoch, tag) for epoch in (0, 2) for tag in ("linf/failures", "corruptions/sweep")}
    assert all(np.ptp(np.asarray(Image.open(io.BytesIO(image)))) > 100 for image in images.values())
