"""What tells one model from another with the same weights."""

import hashlib
from typing import Any

import numpy as np
from keras import tree

from kerascov._src import backend
from kerascov._src.core.identity import checksum, described
from kerascov._src.problem import data, fidelity
from kerascov._src.problem.checks import as_tensors, keras_model
from kerascov._src.problem.recipe import Declaration, declared
from kerascov._src.problem.tasks.anomaly import Anomaly
from kerascov._src.problem.wrappers import Classifier, Wrapper

_ROWS, _OUTPUTS = 4, 64
# Settings that act in training alone, where outputs do not show them.
_TRAINING_SETTINGS = ("trainable", "rate", "stddev", "momentum")


def wrapper_settings(spec: Any) -> dict[str, Any]:
    """What a wrapper states beside its model. A plain model states nothing."""
    stated = described(spec) if isinstance(spec, Wrapper) else {}
    return {name: value for name, value in stated.items() if name != "model" and value is not None}


def weights_checksum(model: Any) -> int:
    """Whole numbers are left out, since their width differs with the backend."""
    return checksum([one for one in model.get_weights() if one.dtype.kind not in "iu"])


def declaration_of(spec: Any) -> Declaration:
    """What the model carries, with the threshold that its wrapper states."""
    carried, threshold = declared(keras_model(spec)), getattr(spec, "threshold", None)
    if not isinstance(spec, Wrapper) or threshold is None:
        return carried
    if isinstance(spec, Anomaly):
        return Declaration(None, spec.output, carried.recipe, None if spec.score else threshold)
    threshold = float(threshold) if isinstance(spec, Classifier) else np.ravel(threshold).tolist()
    return Declaration(threshold, spec.output, carried.recipe)


@backend.full_precision()
def architecture(spec: Any, x: Any) -> dict[str, Any]:
    """The kinds of its layers, and its outputs on the first of the inputs x, for `resume.check_same_call`.

    Outputs show custom code and the wiring too, and unlike a configuration they outlast an upgrade of Keras.
    """
    model, sample = keras_model(spec), data.take(x, slice(_ROWS))
    layers = [
        [type(layer).__name__, getattr(getattr(layer, "activation", None), "__name__", "")]
        + [str(getattr(layer, name, "")) for name in _TRAINING_SETTINGS]
        for layer in backend.layers_of(model)
    ]
    first, again = (fidelity.as_arrays(backend.call(model, as_tensors(sample))) for _ in range(2))
    heads = [head.ravel() for head in tree.flatten(first) if head.dtype.kind == "f"]
    repeatable = not fidelity.examine(model, x).may_be_random and fidelity.same(model, first, again)
    outputs = [value for head in heads * repeatable for value in head[:: -(-len(head) // _OUTPUTS)]]
    return {
        "layers": hashlib.sha256(repr(layers).encode()).hexdigest()[:16],
        "outputs": np.nan_to_num(outputs).tolist(),
        "tolerance": fidelity.tolerance(model),
    }
