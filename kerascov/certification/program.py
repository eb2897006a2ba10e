"""A model as a list of steps from the perturbed values to the judged head's logits."""

import dataclasses
import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kerascov import backend
from kerascov.backend import Tensor
from kerascov.backend.layers import graph_of
from kerascov.certification import rules
from kerascov.certification.steps import Affine, Curve, Fixed, Step, Unbounded
from kerascov.core.errors import InputError
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.models.checks import as_tensors, refuse_black_box
from kerascov.models.graph import NoRule, check_inference, readable_graph, walk
from kerascov.threats.base import ThreatModel, check_threat
from kerascov.threats.lp import Threat

VALUES = 0  # the position of the perturbed values. The other inputs follow them.
_INSTEAD = "attack it with kc.evaluate"
_AGREEMENT = 1e-3
_EXACT = ("float32", "float64")


class Node(NamedTuple):
    step: Step | None  # None for an input
    sources: tuple[int, ...]
    shape: tuple[int, ...]
    path: str
    fixed: bool  # the threat does not reach it

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def check_provable(model: Any, threat: Any, method: str = "kc.certify") -> ThreatModel:
    """What can be refused without any data."""
    if not isinstance(check_threat(threat), Threat) or type(threat).region is not Threat.region:
        exact = " kc.evaluate is exact already where it tries every variation." * (not threat.follows_gradients)
        raise InputError(f"{method} has bounds for a kc.Threat in L∞ or L2, and none for {threat!r}.{exact}")
    refuse_black_box(model, method, "weights")
    return threat


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`nodes` holds, in order, only what the `head` depends on."""

    bound: BoundModel
    nodes: dict[int, Node]
    head: int

    @classmethod
    def of(cls, bound: BoundModel, threat: ThreatModel, sample: Any) -> "Program":
        """It is refused unless it gives the model's own logits on the sample."""
        check_provable(bound.spec, threat)
        bound.objective.check_provable()
        graph, sample = readable_graph(bound.model, _INSTEAD), data.few(sample)
        if bound.is_random:
            raise InputError(
                "The model is random in inference, as with dropout that stays on, and a bound holds for one function "
                f"only. Call such layers without training=True, or {_INSTEAD}."
            )
        with backend.full_precision():
            reader = _Reader(bound, sample)
            head = reader.logits_of(walk(graph, reader.inputs(graph), reader.visit)[bound.inspection.head])
        program = cls(bound, {i: reader.nodes[i] for i in ancestors(dict(enumerate(reader.nodes)), [head])}, head)
        for node in program.nodes.values():
            if isinstance(node.step, Unbounded):
                raise InputError(
                    f"There is no rule for bounds on the layer {node.path}{node.step.reason and ': '}"
                    f"{node.step.reason}. Replace the layer, give it a rule with kc.certification.register_rule, or "
                    f"{_INSTEAD}."
                )
        ours = ops.convert_to_numpy(reader.values[head]).reshape(data.count(sample), -1)
        theirs = bound.predict_logits(sample).reshape(len(ours), -1)[:, -ours.shape[1] :]
        if bound.classes and ours.shape[1] > 1:  # only their differences count
            ours, theirs = ours - ours[:, :1], theirs - theirs[:, :1]
        if ours.shape != theirs.shape or np.abs(ours - theirs).max() > _AGREEMENT * max(np.abs(theirs).max(), 1):
            raise disagreement()
        return program

    @property
    def key(self) -> Any:
        return self.bound.key, tuple(rules.OWN_RULES.items())

    def leaves(self, norm: str) -> set[int]:
        """The inputs after their scaling. Linear bounds stop there, since large raw values would cancel."""

        def readers(i: int) -> list[int]:
            return [j for j, node in self.nodes.items() if i in node.sources]

        def last(i: int) -> int:
            if len(following := readers(i)) != 1:
                return i
            node = self.nodes[following[0]]
            exact = isinstance(node.step, Affine) and node.step.one_to_one and node.size == self.nodes[i].size
            return last(following[0]) if exact else i

        return set(map(last, readers(VALUES) if norm == "linf" else [VALUES]))  # an L2 ball ties its parts together

    def in_training(self, values: Tensor, other_inputs: list[Tensor]) -> "Program":
        """With the statistics of this clean batch, which batch normalisation also remembers."""
        found, nodes = dict(enumerate([values, *other_inputs])), dict(self.nodes)
        for i in ancestors(nodes, [i for i, node in nodes.items() if getattr(node.step, "trained", None)]):
            if (node := nodes[i]).step is not None:
                inputs = [found[j] if node.fixed else ops.cast(found[j], "float32") for j in node.sources]
                nodes[i] = node._replace(step=(step := node.step.in_training(*inputs)))
                found[i] = step.point(*inputs)
        return dataclasses.replace(self, nodes=nodes)


def disagreement() -> InputError:
    return InputError(
        "The rules for bounds do not reproduce the model's outputs, so nothing can be proved. Check any rule of your "
        f"own, and look for code that changes what a layer does, or for large values that cancel in float32. "
        f"Or {_INSTEAD}."
    )


def ancestors(nodes: dict[int, Node], ends: list[int], known: Any = ()) -> list[int]:
    """In order, the ends and all that they depend on, without going beyond the `known`."""
    needed = set(ends)
    for i in reversed(nodes):
        needed.update(nodes[i].sources if i in needed and i not in known else ())
    return sorted(needed)


class _Reader:
    """Runs each step on a sample as it is added, which gives its shape."""

    def __init__(self, bound: BoundModel, sample: Any) -> None:
        self._bound = bound
        self._integers: set[int] = set()
        values, other_inputs = as_tensors(bound.split(sample))
        self.values: list[Any] = [ops.cast(values, "float32"), *other_inputs]
        self.nodes = [Node(None, (), tuple(v.shape[1:]), "", i != VALUES) for i, v in enumerate(self.values)]

    def inputs(self, graph: Any) -> list[int]:
        layout, others, start = self._bound.inputs, iter(range(1, len(self.nodes))), 0
        found, shapes = {}, [tuple(shape) for shape in layout.shapes]
        for i, declared in enumerate(graph.inputs):  # Keras adds or drops a last axis of 1
            shapes[i] = (*shapes[i], 1)[: len(declared.shape) - 1]
        for i in layout.chosen:
            start, part = start + math.prod(shapes[i]), slice(start, start + math.prod(shapes[i]))

            def taken(x: Tensor, part: slice = part, shape: Any = shapes[i]) -> Tensor:
                return ops.reshape(x if len(layout.chosen) == 1 else x[:, part], (-1, *shape))

            found[i] = self._add(Affine(taken, one_to_one=True), [VALUES], "")
            if "int" in (dtype := graph.inputs[i].dtype):
                self._integers.add(found[i])
            elif dtype not in _EXACT:
                found[i] = self._add(
                    Unbounded(f"it rounds to {dtype}"), [found[i]], f"{graph.inputs[i].name!r} (Input)"
                )
        for i, declared in enumerate(graph.inputs):
            if i not in found:

                def typed(x: Tensor, shape: Any = shapes[i], dtype: str = declared.dtype) -> Tensor:
                    return ops.reshape(x if dtype == "string" else ops.cast(x, dtype), (-1, *shape))

                found[i] = self._add(Fixed(typed), [next(others)], "")
        return [found[i] for i in range(len(graph.inputs))]

    def visit(self, node: Any, sources: list[int], path: str) -> list[int] | None:
        path, plain = f"{path!r} ({type(node.operation).__name__})", rules.only_rearranges(node.operation)
        stays_whole = plain and sources[0] in self._integers
        try:
            check_inference(node)
            if any(self.values[i] is None for i in sources):
                raise NoRule  # the layer before it is the one to be named
            if all(self.nodes[i].fixed for i in sources):
                return [self._add(Fixed(_caller(node, i)), sources, path) for i in range(len(node.outputs))]
            if (graph := graph_of(node.operation)) is not None and type(node.operation) not in rules.OWN_RULES:
                self._check_types(graph, sources)
                return None
            if self._integers & set(sources) and not (rules.gives_floats(node.operation) or plain):
                raise NoRule("it computes with integers, which may wrap round. Put a Rescaling before it")
            steps = rules.steps_of(node, [self.nodes[i].shape for i in sources])
        except NoRule as reason:
            if plain and self.values[sources[0]] is None:  # the softmax before it may still be the head's
                return sources
            steps = [Unbounded(str(reason))]
        for step in steps:
            sources = [self._add(step, sources, path)]
        self._integers.update(sources * stays_whole)
        return sources[:1] * len(node.outputs)

    def _check_types(self, nested: Any, sources: list[int]) -> None:
        for declared, i in zip(nested.inputs, sources, strict=True):
            stays = declared.dtype in _EXACT or (
                i in self._integers and declared.dtype == self._bound.inputs.integer_type
            )
            if not (stays or self.nodes[i].fixed):
                raise NoRule(f"its input rounds to {declared.dtype}")

    def logits_of(self, output: int) -> int:
        """The tensor before the last softmax or sigmoid, unless the objective judges the output itself."""
        if self._bound.inspection.logit_source.source == "output":
            shifted = self._bound.classes and getattr(self.nodes[output].step, "squash", "") == "log_softmax"
            return self.nodes[output].sources[0] if shifted else output
        while isinstance(step := self.nodes[output].step, Affine) and step.one_to_one and step.absolute is None:
            output = self.nodes[output].sources[0]
        is_sigmoid = isinstance(step, Curve) and step.function is keras.activations.sigmoid
        if (is_sigmoid and self.nodes[output].size == 1) or (isinstance(step, Unbounded) and step.squash):
            return self.nodes[output].sources[0]
        if isinstance(step, Unbounded):
            return output
        raise InputError(
            "A proof needs a classifier that ends in its logits, in one softmax, or in a sigmoid on one unit, and this "
            f"one ends in {self.nodes[output].path}. Certify a model that stops before that, or {_INSTEAD}."
        )

    def _add(self, step: Step, sources: list[int], path: str) -> int:
        fixed, inputs = isinstance(step, Fixed), [self.values[i] for i in sources]
        value = None
        if not isinstance(step, Unbounded):
            value = step.point(*(inputs if fixed else [ops.cast(one, "float32") for one in inputs]))
        self.values.append(value)
        self.nodes.append(Node(step, tuple(sources), () if value is None else tuple(value.shape[1:]), path, fixed))
        return len(self.nodes) - 1


def _caller(node: Any, output: int) -> Any:
    def call(*inputs: Tensor) -> Tensor:
        args, kwargs = node.arguments.fill_in(dict(zip(map(id, node.input_tensors), inputs, strict=True)))
        return tree.flatten(node.operation(*args, **kwargs))[output]

    return call
