"""What a few passes show of a model: its head, its logits, its behaviour and its masks."""

from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import tree

from kerascov._src import backend
from kerascov._src.backend.calling import Pass, noise_from, recording
from kerascov._src.core.errors import InputError
from kerascov._src.problem import fidelity, logits, padding
from kerascov._src.problem.checks import as_tensors, check_stateless, explained, is_black_box, keras_model, position
from kerascov._src.problem.inputs import Layout
from kerascov._src.problem.logits import LogitSource
from kerascov._src.problem.padding import Padding
from kerascov._src.problem.wrappers import Classifier, Wrapper

LOOKUPS = keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.CategoryEncoding, keras.layers.Hashing


@dataclass(eq=False)
class Inspection:
    """What a few passes showed of a model. It is kept until the model is edited."""

    heads: list[str]
    head: int
    shape: tuple[Any, ...]
    logit_source: LogitSource
    behaviour: fidelity.Behaviour
    padding: dict[int, Padding | None]
    tested_for_padding: set[int] = field(default_factory=set)
    takes_floats: bool | None = None
    has_gradient: bool = False


@backend.full_precision()
def inspect(spec: Wrapper, layout: Layout, sample: Any, in_fit: bool, method: str) -> Inspection:
    """`method` names the caller, if it needs classes."""
    model = keras_model(spec)
    check_stateless(model)
    with noise_from(0):
        scope = Pass()
    with explained(sample), backend.output_activations_recorded() as applied, recording(model) as calls:
        outputs = backend.call(model, as_tensors(sample), in_fit=in_fit, scope=scope)
    behaviour = fidelity.examine(model, sample, None if in_fit else (outputs, scope))
    paths, heads = zip(*tree.flatten_with_path(outputs), strict=True)
    names = ["/".join(map(str, path)) or "output" for path in paths]
    if not isinstance(outputs, dict) and len(getattr(model, "output_names", ())) == len(heads):
        names = list(model.output_names)
    if is_black_box(model) and isinstance(spec.output, int) and len(heads) > 1 and type(outputs) is dict:
        raise InputError(f"The black box's heads have names and no order. Choose output= among {names}.")
    head = position("output", spec.output, names)
    judged = spec.head(as_tensors(sample), heads[head])
    shape, source = (None, *judged.shape[1:]), spec.logit_source(judged, applied, calls, method)
    if isinstance(spec, Classifier) and is_black_box(model):
        source = model.logit_source(heads[head], head, spec.from_logits, source)
    if isinstance(spec, Classifier) and spec.from_logits is None:
        logits.check_not_regression(model, source, shape, method)
    numbers = [i for i in layout.chosen if tree.flatten(sample)[i].dtype.kind in "fiu"]
    masks = {i: padding.masked(model, sample, calls, i) for i in numbers}
    return Inspection(names, head, shape, source, behaviour, masks)


def holds_ids(model: Any, layout: Layout, sample: Any) -> bool:
    """Whether values without a gradient go into a lookup as they are, or are whole numbers but no image."""
    arrays = [tree.flatten(sample)[i] for i in layout.chosen]
    with recording(model) as calls:
        backend.call(model, as_tensors(sample))
    looked_up = [call.inputs[:1] for outer in calls for call in outer.walk() if isinstance(call.layer, LOOKUPS)]
    sizes = {ids.size for ids in fidelity.as_arrays(looked_up)}
    if any(array.size in sizes and array.ndim < 4 and (array == np.round(array)).all() for array in arrays):
        return True
    return layout.integer_type not in (None, "uint8", "uint16") and arrays[0].ndim < 4
