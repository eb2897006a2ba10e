import glob

import keras
import numpy as np
import tensorflow as tf

import kerascov as kc


def test_sweeps_and_galleries_reach_tensorboard(trained, fashion, tmp_path):
    model, (x, y) = keras.models.clone_model(trained), (part[:16] for part in fashion[1])
    model.set_weights(trained.get_weights())
    model.compile("sgd", "sparse_categorical_crossentropy")
    threats = [kc.Threat(0.2), kc.threats.Corruptions("darkness", (1, 5))]
    watch = kc.callbacks.Robustness((x, y), threats, every=3, log_dir=tmp_path)
    model.fit(x, y, epochs=3, callbacks=[watch], verbose=0)
    events = [one for file in glob.glob(f"{tmp_path}/*/*") for one in tf.compat.v1.train.summary_iterator(file)]
    images = {(one.step, value.tag): value.tensor.string_val[2] for one in events for value in one.summary.value}
    assert set(images) == {(epoch, tag) for epoch in (0, 2) for tag in ("linf/failures", "corruptions/sweep")}
    assert all(np.ptp(tf.io.decode_png(image)) > 100 for image in images.values())
