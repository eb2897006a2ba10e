"""A model as the other libraries take it: a Keras model that ends in its logits."""

import keras
import numpy as np

from benchmarks import shared


def for_foolbox(model):
    import foolbox

    return foolbox.TensorFlowModel(shared.logits_of(model), bounds=(0, 1))


def for_art(model, optimizer=None):
    from art.estimators.classification import TensorFlowV2Classifier

    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    options = {"loss_object": loss, "clip_values": (0, 1), "optimizer": optimizer}
    return TensorFlowV2Classifier(shared.logits_of(model), 10, model.input_shape[1:], **options)


def correct(model, x, y):
    return model.predict(np.asarray(x), batch_size=256, verbose=0).argmax(axis=1) == y
