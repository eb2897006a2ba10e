"""The criteria written out plainly in NumPy, on the whole outputs of each layer."""

import keras
import numpy as np


def identity(*shape):
    """A model whose neurons are its inputs."""
    return keras.Sequential([keras.Input(shape), keras.layers.Activation("linear", name="same")])


def rows(*values):
    return np.array(values, "float32")


def layer_outputs(model, x, names):
    tapped = keras.Model(model.inputs, [model.get_layer(name).output for name in names])
    return [np.asarray(output) for output in keras.tree.flatten(tapped([x], training=False))]


def neurons(output, granularity):
    flat = output.reshape(len(output), -1, output.shape[-1])
    return flat.mean(axis=1) if granularity == "channel" else flat.reshape(len(output), -1)


def scaled(output):
    axes = tuple(range(1, output.ndim))
    low, high = output.min(axes, keepdims=True), output.max(axes, keepdims=True)
    return (output - low) / np.where(high > low, high - low, 1)


def structural(outputs, reference=None, granularity="channel", sections=10, k=2, threshold=0.5):
    layers = [neurons(output, granularity) for output in outputs]
    values = np.hstack(layers)
    active = np.hstack([neurons(scaled(output), granularity) for output in outputs]) > threshold
    tops = [np.argsort(-layer, axis=1, kind="stable")[:, :k] for layer in layers]
    found = {
        "nc": active.any(axis=0).mean(),
        "tknc": sum(len(np.unique(top)) for top in tops) / values.shape[1],
        "tknp": len(np.unique(np.hstack([np.sort(top) for top in tops]), axis=0)),
    }
    if reference is None:
        return found
    known = np.hstack([neurons(output, granularity) for output in reference])
    low, high = known.min(axis=0), known.max(axis=0)
    hit = 0
    for column, least, most in zip(values.T, low, high, strict=True):
        inside = column[(column >= least) & (column <= most)]
        hit += len(set(np.minimum(sections - 1, np.floor(sections * (inside - least) / (most - least or 1)))))
    above, below = (values > high).any(axis=0), (values < low).any(axis=0)
    return found | {"kmnc": hit / sections / len(low), "nbc": np.mean([above, below]), "snac": above.mean()}
