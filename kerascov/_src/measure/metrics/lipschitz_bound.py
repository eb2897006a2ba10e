"""A true, and very loose, bound on how fast the logits can change."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import layers
from scipy import special

from kerascov._src.backend.layers import graph_of, is_stock
from kerascov._src.core.errors import InputError, one_of, real_number, warn
from kerascov._src.core.results import Result
from kerascov._src.measure.metrics import lipschitz_rules as rules
from kerascov._src.problem.checks import keras_model, position, refuse_black_box
from kerascov._src.problem.graph import NoRule, check_call, check_inference, readable_graph, walk

_NORMS = {"l1": 1.0, "l2": 2.0, "linf": math.inf}
_SUMS = ("Add", "Subtract", "Average")
_STACKS = ("Concatenate", "Maximum", "Minimum")


@dataclass(frozen=True, eq=False, repr=False)
class Lipschitz(Result):
    """‖Z(x) − Z(x′)‖ ≤ bound · ‖x − x′‖ for all inputs, with Z the logits, in the model's own units.

    Attributes:
        bound: The factor in that inequality.
        log_bound: Its logarithm, which stays finite where a deep network's bound overflows.
        norm: The norm on both sides.
        factors: Each one-input layer's own factor, by path.
    """

    bound: float
    log_bound: float
    norm: str
    factors: dict[str, float] = field(repr=False)

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame({"factor": self.factors})


@dataclass(frozen=True)
class _Bound:
    """Logarithms of the bound at a tensor, and at the logits if the tensor is their softmax or sigmoid."""

    log: float
    before_squash: float | None = None
    mixes_probabilities: bool = False


def lipschitz(model: Any, norm: str = "linf", *, factors: Mapping[str, float] | None = None) -> Lipschitz:
    """Bound how fast the logits can change with the input. The bound is true, and very loose.

    It is the product of the layers' factors along the graph, through residual and inception blocks. A layer with no
    known factor is refused, never assumed to be 1. Several inputs count as one joined vector.

    Args:
        model: A Sequential or Functional model, or a `kc.Classifier` naming the head of one.
        norm: "l1", "l2" or "linf", for the inputs and the logits alike.
        factors: Your own bounds for layers, by name or path. For a layer of several inputs, it bounds the change in its
            output by the sum of the changes in those.

    Returns:
        A `Lipschitz`.

    Example:
        ```python
        kc.metrics.lipschitz(model, "l2").bound
        ```
    """
    refuse_black_box(model, "A Lipschitz bound", "weights")
    given = {name: real_number(f"factors[{name!r}]", value, 0) for name, value in (factors or {}).items()}
    reader, network = _Factors(_NORMS[one_of("norm", norm, _NORMS)], given), keras_model(model)
    graph = readable_graph(network, "estimate robustness with kc.metrics.clever")
    heads = walk(graph, [_Bound(0.0)] * len(graph.inputs), reader.visit)
    names = sorted(graph.output) if isinstance(graph.output, dict) else list(graph.output_names)
    head = heads[position("output", getattr(model, "output", None) if model is not network else None, names)]
    if unused := set(given) - reader.used:
        raise InputError(
            f"factors names {sorted(unused)}, but the model has no such layer. It has {list(reader.factors)}."
        )
    if head.mixes_probabilities:
        warn("The output merges several softmaxes or sigmoids, so the bound is on probabilities, not on logits.")
    log = head.log if head.before_squash is None else head.before_squash
    with np.errstate(over="ignore"):
        return Lipschitz(float(np.exp(log)), log, norm, reader.factors)


def _log(value: float) -> float:
    return math.log(value) if value else -math.inf


class _Factors:
    def __init__(self, p: float, given: dict[str, float]) -> None:
        self._p, self._given = p, given
        self.used: set[str] = set()
        self.factors: dict[str, float] = {}

    def visit(self, node: Any, inputs: list[_Bound], path: str) -> list[_Bound] | None:
        try:
            return self._node(node, inputs, path)
        except NoRule as reason:
            raise InputError(
                f"There is no Lipschitz bound for the layer {path!r} ({type(node.operation).__name__})"
                f"{': ' if reason.args else ''}{reason}. If you know one, pass factors={{{path!r}: ...}}."
            ) from None

    def _node(self, node: Any, inputs: list[_Bound], path: str) -> list[_Bound] | None:
        layer, logs = node.operation, np.array([bound.log for bound in inputs])
        name = next((name for name in (path, layer.name) if name in self._given), None)
        if name is not None:
            self.used.add(name)
            self.factors[path] = self._given[name]
            return [_Bound(float(special.logsumexp(logs)) + _log(self._given[name]))] * len(node.outputs)
        check_inference(node)
        check_call(node)
        if graph_of(layer) is not None:
            return None
        kind, stock = type(layer).__name__, is_stock(layer)
        if stock and (kind in _SUMS or kind in _STACKS):
            mixes = all(bound.before_squash is not None or bound.mixes_probabilities for bound in inputs)
            return [_Bound(self._merge(kind, node, logs), None, mixes)]
        if stock and not isinstance(layer, keras.Layer) and kind in ("Softmax", "Sigmoid", "Relu"):
            factor, activation = 1.0, getattr(keras.activations, kind.lower())
        elif len(inputs) == 1:
            factor, activation = (
                rules.factor(layer, tuple(node.input_tensors[0].shape), self._p),
                rules.activation_of(layer),
            )
        else:
            raise NoRule
        if math.isnan(factor):
            raise NoRule("its weights hold NaN")
        self.factors[path] = factor * rules.slope(activation)
        linear = inputs[0].log + _log(factor)
        if activation in (keras.activations.softmax, keras.activations.sigmoid):
            return [_Bound(linear + _log(rules.slope(activation)), linear)]
        passes_on = type(layer) in (
            layers.Identity,
            layers.Flatten,
            layers.Reshape,
            layers.Dropout,
            layers.Activation,
        )
        if passes_on and activation in (None, keras.activations.linear):
            return inputs
        return [_Bound(linear + _log(rules.slope(activation)))]

    def _merge(self, kind: str, node: Any, logs: np.ndarray) -> float:
        if kind != "Concatenate":
            # A branch that is broadcast counts once for each copy.
            output = node.outputs[0].shape[1:]
            for i, tensor in enumerate(node.input_tensors):
                if len(tensor.shape) != len(output) + 1:
                    raise NoRule("its inputs differ in rank")
                copies = [want for have, want in zip(tensor.shape[1:], output, strict=True) if have == 1]
                if None in copies:
                    raise NoRule("it broadcasts over an axis of unknown size")
                logs[i] += math.log(math.prod(copies)) / self._p
        if kind in _SUMS:
            return float(special.logsumexp(logs)) - (math.log(len(logs)) if kind == "Average" else 0)
        return float(logs.max() if self._p == math.inf else special.logsumexp(self._p * logs) / self._p)
