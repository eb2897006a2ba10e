"""Reading a model into a program. Only what is known to compute just what its rule does is admitted."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, cast

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor, running
from kerascov._src.backend.cache import has_custom_code
from kerascov._src.backend.calling import Pass
from kerascov._src.backend.layers import graph_of, mask_of, nodes_of
from kerascov._src.backend.patching import shadowed
from kerascov._src.core.errors import InputError, Remedy
from kerascov._src.core.rows import TINY
from kerascov._src.problem import fidelity
from kerascov._src.problem.checks import as_tensors, refuse_black_box
from kerascov._src.problem.graph import NoRule, check_call, check_inference, readable_graph, walk
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.tasks.anomaly import Anomaly, reconstructs
from kerascov._src.problem.threats.base import ThreatModel, check_threat
from kerascov._src.problem.threats.columns import Date, Missing
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.table import Table
from kerascov._src.problem.threats.table_layout import TableLayout
from kerascov._src.search.certification import rules
from kerascov._src.search.certification.steps import (
    VALUES,
    Affine,
    BoundStep,
    Curve,
    Fixed,
    Node,
    Program,
    Unbounded,
    Weighted,
    ancestors,
    flat,
)

_INSTEAD = Remedy("attack it with kc.evaluate", "attack it with kerascov audit")
_AGREEMENT = 1e-3
MOST_VARIATIONS = 20_000  # of a record, and of all that are bounded at a time
_FULL_FLOATS = ("float32", "float64")


def check_provable(model: Any, threat: Any, method: str = "kc.certify", training: bool = False) -> ThreatModel:
    """What can be refused without any data."""
    if type(check_threat(threat)) is Table and not training:
        if odd := [one.name for one in threat.columns if isinstance(one, Date | Missing)]:
            raise InputError(f"{method} has no bounds for dates or lost values. Leave {odd[0]!r} out, or {_INSTEAD}.")
        if threat.choices_per_record > MOST_VARIATIONS:
            raise InputError(
                f"{method} bounds each choice of categories in turn, and a record has {threat.choices_per_record:,}, "
                f"which is over {MOST_VARIATIONS:,}. Allow fewer changes or categories, or {_INSTEAD}."
            )
    elif not isinstance(threat, Threat) or type(threat).region is not Threat.region:
        exact = " kc.evaluate is exact already where it tries every variation." if not threat.follows_gradients else ""
        kinds = "a kc.Threat in L∞ or L2" + ("" if training else " and for a Table")
        raise InputError(f"{method} has bounds for {kinds}, and none for {threat!r}.{exact}")
    if isinstance(model, Anomaly) and (training or model.score):
        what = "an anomaly detector" if training else "a score= of your own"
        raise InputError(f"{method} has no bounds for {what}. You can still {_INSTEAD}.")
    refuse_black_box(model, method, "weights")
    return threat


def read(problem: Problem, bits: int) -> Program:
    """The model's program, or an error that names what has no bound. `bits` are as for a `Prover`."""
    check_provable(problem.spec, problem.threat)
    problem.objective.check_provable()
    graph, sample = readable_graph(problem.model, str(_INSTEAD)), problem.sample
    if problem.is_random:
        raise InputError(
            "The model is random in inference, as with dropout that stays on, and a bound holds for one function "
            f"only. Call such layers without training=True, or {_INSTEAD}."
        )
    with backend.full_precision():
        reader = _Reader(problem, sample, bits)
        inputs = reader.inputs(graph)
        output = walk(graph, inputs, reader.visit)[problem.inspection.head]
        head = reader.score_of(inputs, output) if isinstance(problem.spec, Anomaly) else reader.logits_of(output)
    nodes = {i: reader.nodes[i] for i in ancestors(dict(enumerate(reader.nodes)), [VALUES, head])}
    if refused := [(node.path, node.step) for node in nodes.values() if isinstance(node.step, Unbounded)]:
        # A softmax would have been the last step, but for a later layer that has a fault of its own.
        later = [(path, step) for path, step in refused if step.reason and not step.squash]
        path, step = later[0] if later and refused[0][1].squash else refused[0]
        raise InputError(
            f"There is no rule for bounds on the layer {path}{step.reason and ': '}{step.reason}. Replace it, or "
            f"{_INSTEAD}. A layer of your own can get a rule from kc.certification.register_rule."
        )
    takes_float64 = any(one.dtype == "float64" for one in graph.inputs)
    return Program(problem, nodes, head, takes_float64, (problem.key, bits, tuple(rules.OWN_RULES.items())))


def check_trace(model: Any, x: Any) -> None:
    """Keras keeps the trace of an earlier `predict`, even once a layer has been adapted again or edited."""
    if model.predict_function is None or backend.memo(model, ("current", id(model.predict_function))):
        return
    x = tree.map_structure(lambda one: as_tensors(one) if one.dtype == object else one, x)  # as predict takes strings
    # The trace is for the form that the user gave: columns with a last axis of 1, or without.
    forms = [x, tree.map_structure(lambda one: one[:, None] if len(one.shape) == 1 else one, x)]
    forms, failures = forms if any(len(one.shape) == 1 for one in tree.flatten(x)) else [x], 0
    for form in forms:
        with backend.full_precision():
            try:
                kept = fidelity.as_arrays(model.predict(form, verbose=0))
            except ValueError:  # TensorFlow tries to serve both forms with one trace
                if (failures := failures + 1) == len(forms):
                    raise
                continue
            with shadowed(model, predict_function=None):
                fresh = fidelity.as_arrays(model.predict(form, verbose=0))
        if not fidelity.same(model, fresh, kept):
            raise InputError(
                "The model's predict still runs a trace from before its layers were changed, as by adapt, and a proof "
                "would be about the layers as they are now. Renew it with model.make_predict_function(force=True)."
            )
    backend.memo(model, ("current", id(model.predict_function)))["checked"] = True


class _Reader:
    """Runs each step on a sample as it is added, which gives its shape.

    A layer that the threat does not reach runs as Keras runs it. If it has a rule, it gets a twin made of steps too,
    which bounds its rounding and serves in its place wherever the rules go on from there.
    """

    def __init__(self, problem: Problem, sample: Any, bits: int) -> None:
        self._problem, self._coarseness = problem, 0.0 if bits >= running.FLOAT32_BITS else (1 + 2.0**-bits) ** 2 - 1
        values, other_inputs = as_tensors(problem.split(sample))
        self.values: list[Any] = [ops.cast(values, "float32"), *problem.inputs.models_own(other_inputs)]
        self.nodes = [Node(None, (), tuple(v.shape[1:]), "", i != VALUES) for i, v in enumerate(self.values)]
        self._twins: dict[int, int] = {}
        self._softmaxes: dict[int, int] = {}  # twins that end in one, which serve only as the head
        # The tensors that hold integers, that may carry a Keras mask, and that come from a fixed input of 64 bits.
        self._integers: set[int] = set()
        self._masked: set[int] = set()
        self._narrowed: set[int] = set()

    def inputs(self, graph: Any) -> list[int]:
        layout, found, start = self._problem.inputs, [], 0
        declared = dict(zip(_positions(layout.template, graph), graph.inputs, strict=True))
        # Keras adds or drops a last axis of 1.
        shapes = {i: (*layout.shapes[i], 1)[: len(one.shape) - 1] for i, one in declared.items()}
        parts, others = {}, [i for i in sorted(declared) if i not in layout.chosen]
        for i in layout.chosen:
            start, parts[i] = start + math.prod(shapes[i]), slice(start, start + math.prod(shapes[i]))
        for i, one in declared.items():

            def taken(x: Tensor, i: int = i) -> Tensor:
                return ops.reshape(x if len(parts) == 1 else x[:, parts[i]], (-1, *shapes[i]))

            def typed(x: Tensor, i: int = i, dtype: str = one.dtype) -> Tensor:
                return ops.reshape(x if dtype == "string" else ops.cast(x, dtype), (-1, *shapes[i]))

            if i in parts:
                position = self._add(Affine(taken, 0, one_to_one=True), [VALUES], "")
            else:
                source = VALUES + 1 + others.index(i)
                position = self._add(Fixed(typed, 1, computes=False), [source], "")
            path, is_changed = f"{one.name!r} (Input)", i in parts
            try:
                if isinstance(layout, TableLayout) and (is_changed := len(layout.numbers_in(i)[0]) > 0):
                    position = self._with_numbers(position, one.dtype, *layout.numbers_in(i))
                _check_floats(self._problem.model, [one])
            except NoRule as reason:
                position = self._add(Unbounded(str(reason)), [position], path)
            if is_changed and "int" in one.dtype:
                self._integers.add(position)
            if not is_changed and one.dtype == "float64":
                self._narrowed.add(position)
            found.append(position)
        return found

    def _with_numbers(self, given: int, dtype: str, values: np.ndarray, at: np.ndarray) -> int:
        """One of a table's arrays, with the perturbed values in these columns."""
        node, threat = self.nodes[given], cast(Table, self._problem.threat)
        for column in (threat.columns[i] for i in values if "float" not in dtype):
            ends = np.iinfo(dtype if "int" in dtype else "uint8")
            if not ("int" in dtype and column.whole and ends.min <= column.low <= column.high <= ends.max):
                raise NoRule(f"it takes {dtype}, which cannot hold every value of {column.name!r}")
        order = len(threat.columns) + np.arange(node.size)
        order[at] = values

        def joined(x: Tensor, cells: Tensor) -> Tensor:
            return ops.reshape(ops.take(ops.concatenate([x, flat(cells)], 1), order, 1), (-1, *node.shape))

        return self._add(Affine(joined, 0, one_to_one=True), [VALUES, given], "")

    def visit(self, node: Any, sources: list[int], path: str) -> list[int] | None:
        path = f"{path!r} ({type(node.operation).__name__})"
        try:
            _check_floats(node.operation, node.outputs)
            check_inference(node)
            if sources and all(self.nodes[i].fixed for i in sources):
                return self._unreached(node, sources, path)
            found = self._by_rule(node, sources, path)
        except NoRule as reason:
            found = self._add(Unbounded(str(reason)), sources, path)
        return None if found is None else [found] * len(node.outputs)

    def _by_rule(self, node: Any, sources: list[int], path: str) -> int | None:
        """None for a nested model, which is read layer by layer."""
        layer, plain = node.operation, rules.only_rearranges(node.operation)
        check_call(node, own_class=type(layer) in rules.OWN_RULES)
        if any(self.values[i] is None for i in sources):
            if plain:  # the softmax before it may still be the head's
                return sources[0]
            raise NoRule  # the layer before it is the one to be named
        if (graph := graph_of(layer)) is not None and type(layer) not in rules.OWN_RULES:
            self._check_nested(node, graph)
            return None
        whole = self._integers.intersection(sources)
        joins_floats = type(layer).__name__ == "Concatenate" and whole < set(sources)
        if whole and not (rules.gives_floats(layer) or plain or joins_floats):
            raise NoRule("it computes with integers, which may wrap round. Put a Rescaling before it")
        if not (whole and plain) and any(output.dtype not in _FULL_FLOATS for output in node.outputs):
            raise NoRule(f"it rounds to {node.outputs[0].dtype}")
        masked = self._masked.intersection(sources)
        if masked and rules.reads_masks(layer):
            raise NoRule("its input carries a mask")
        steps = rules.steps_of(node, [self.nodes[i].shape for i in sources])
        self._check_steps(node, steps, sources)
        sources = [self._twins.get(i, i) for i in sources]
        for step in steps:
            if isinstance(step, Weighted) or (isinstance(step, Affine) and step.interpolates):
                step.coarseness = self._coarseness
            sources = [self._add(step, sources, path)]
        if whole and plain:
            self._integers.add(sources[0])
        if masked and getattr(layer, "supports_masking", False):
            self._masked.add(sources[0])
        return sources[0]

    def _check_nested(self, node: Any, graph: Any) -> None:
        for declared, given in zip(graph.inputs, node.input_tensors, strict=True):
            if declared.dtype not in (*_FULL_FLOATS, given.dtype):
                raise NoRule(f"its input rounds to {declared.dtype}")
            if len(declared.shape) != len(given.shape):
                raise NoRule("it adds or drops an axis of its input. Put a Reshape before it")

    def _check_steps(self, node: Any, steps: list[BoundStep], sources: list[int]) -> None:
        """Hold a rule against its layer on random values, which reach what clean data may leave idle."""
        if any(isinstance(step, Unbounded) for step in steps):
            return
        rng = np.random.default_rng(0)
        drawn = {i: as_tensors(np.float32(rng.normal(0, 4, (2, *self.nodes[i].shape)))) for i in sources}
        inputs = [drawn[i] for i in sources]
        theirs = _caller(node, 0)(*inputs)
        for step in steps:
            inputs = [step.point(*inputs)]
        if not _agree(inputs[0], theirs):
            raise NoRule("it does not compute what its rule does")

    def _unreached(self, node: Any, sources: list[int], path: str) -> list[int] | None:
        """None for a nested model that can be read layer by layer, so that its layers get their twins."""
        inputs, twin, graph = [self.values[i] for i in sources], None, graph_of(node.operation)
        with contextlib.suppress(NoRule):
            if graph is None and all(one.dtype != "string" for one in node.input_tensors):
                twin = self._by_rule(node, sources, path)
            elif graph is not None and [one.dtype for one in graph.inputs] == [one.dtype for one in node.input_tensors]:
                check_call(node)
                self._check_nested(node, graph)
                return None
        softmax = self._softmaxes.get(sources[0]) if rules.only_rearranges(node.operation) else None
        if twin is not None and self.values[twin] is None:
            softmax, twin = twin if cast(Unbounded, self.nodes[twin].step).squash else None, None
        if twin is None:
            if self._narrowed.intersection(sources):
                if softmax is not None:
                    return [softmax]
                raise NoRule("it reads float64 data, which only layers with a rule may do")
            _check_repeatable(node, inputs)
        # Without a twin of its own, it inherits the rounding that its inputs' twins have bounded.
        bounded = [self._twins.get(i, i) for i in sources] if twin is None else []
        calls = [Fixed(_caller(node, i), len(sources)) for i in range(len(node.outputs))]
        found = [self._add(call, [*sources, *bounded], path) for call in calls]
        if twin is not None:
            self._twins[found[0]] = twin
        if softmax is not None:
            self._softmaxes[found[0]] = softmax
        if self._narrowed.intersection(sources):
            self._narrowed.update(found)
        return found

    def logits_of(self, output: int) -> int:
        """The tensor before the last softmax or sigmoid, unless the objective judges the output itself."""
        output = (self._twins | self._softmaxes).get(output, output)
        node = self.nodes[output]
        if self._problem.inspection.logit_source.source == "output":
            shifted = self._problem.classes and getattr(node.step, "squash", "") == "log_softmax"
            return node.sources[0] if shifted else output
        while isinstance(node.step, Affine) and not node.step.terms and node.size == 1 and len(node.sources) == 1:
            node = self.nodes[node.sources[0]]
        is_sigmoid = isinstance(node.step, Curve) and node.step.function is keras.activations.sigmoid
        if is_sigmoid and (node.size == 1 or not self._problem.classes):
            return node.sources[0]
        if node.fixed:
            raise InputError(
                f"The threat changes no number that this output depends on, and there is no rule for {node.path}.",
                Remedy("kc.evaluate without certify=", "kerascov audit"),
                "tries every choice of categories, and is exact where it says so.",
            )
        if isinstance(node.step, Unbounded):
            return node.sources[0] if node.step.squash else output
        raise InputError(
            "A proof needs a classifier that ends in its logits, in one softmax, or in a sigmoid on one unit, and this "
            f"one ends in {node.path}. Certify a model that stops before that, or {_INSTEAD}."
        )

    def score_of(self, inputs: list[int], output: int) -> int:
        """An anomaly detector's: its output, or the mean squared error of its reconstruction."""
        output = self._twins.get(output, output)
        node = self.nodes[output]
        if self.values[output] is None or not reconstructs([self.nodes[i].shape for i in inputs], node.shape):
            return output
        errors = Affine(lambda a, b: flat(a) - flat(b), 1, absolute=lambda a, b: flat(a) + flat(b))
        output = self._add(errors, [output, inputs[0]], "")
        output = self._add(Curve(ops.square, (0.0,), 2.0, rises=False), [output], "that squares the errors")
        return self._add(Affine(lambda x: ops.mean(x, 1, keepdims=True), node.size + 2), [output], "")

    def _add(self, step: BoundStep, sources: list[int], path: str) -> int:
        fixed, inputs, position = isinstance(step, Fixed), [self.values[i] for i in sources], len(self.nodes)
        value: Any = None
        if not isinstance(step, Unbounded):
            value = step.point(*(inputs if fixed else [ops.cast(one, "float32") for one in inputs]))
        if fixed and "float" not in keras.backend.standardize_dtype(value.dtype):
            self._integers.add(position)
        if mask_of(value) is not None:
            self._masked.add(position)
        self.values.append(value)
        self.nodes.append(Node(step, tuple(sources), () if value is None else tuple(value.shape[1:]), path, fixed))
        return position


def _positions(template: Any, graph: Any) -> list[int]:
    """Where each of the graph's inputs stands in the flattened data: by its key, by its name, or in order."""
    given = [path for path, _ in tree.flatten_with_path(template)]
    for declared in ([path for path, _ in tree.flatten_with_path(graph.input)], [(one.name,) for one in graph.inputs]):
        if set(declared) == set(given):
            return [given.index(path) for path in declared]
    return list(range(len(given)))


def _check_floats(layer: Any, tensors: list[Any]) -> None:
    """A Functional model casts nothing itself, but a Sequential one does."""
    types = [tensor.dtype for tensor in tensors if "float" in tensor.dtype]
    if isinstance(layer, keras.Layer) and graph_of(layer) is not layer:
        types.append(layer.compute_dtype if "float" in layer.compute_dtype else "float32")
        if layer.quantization_mode or types[-1] not in _FULL_FLOATS:
            raise NoRule(
                f"it rounds to {layer.dtype_policy.name}, and a proof holds only for a float32 copy of the model"
            )
    for dtype in types:
        if dtype not in _FULL_FLOATS:
            raise NoRule(f"it rounds to {dtype}")


def _check_repeatable(node: Any, inputs: list[Tensor]) -> None:
    """Code without a rule is taken at its word, so it must give an input the same values in any pass and batch."""
    is_layer = isinstance(node.operation, keras.Layer)
    for layer in backend.layers_of(node.operation) if is_layer else ():
        _check_floats(layer, [])
        for inner in nodes_of(graph) if (graph := graph_of(layer)) is not None else ():
            _check_floats(inner.operation, inner.outputs)
            check_inference(inner)
    for output in range(len(node.outputs)):
        with Pass() as scope:
            value = _call(node, inputs)[output]
        if (
            scope.drew_noise and is_layer and has_custom_code(node.operation)
        ):  # some of Keras's own draw what they do not use
            raise NoRule("it is random in inference")
        if "float" in node.outputs[output].dtype and len(value.shape):
            alone = _caller(node, output)(*(one[:1] if len(one.shape) else one for one in inputs))
            if not (_agree(alone, value[:1]) and _agree(_caller(node, output)(*inputs), value, 0)):
                raise NoRule("its output for an input changes from pass to pass, or with the rest of the batch")


def _agree(ours: Any, theirs: Any, tolerance: float = _AGREEMENT) -> bool:
    ours, theirs = (ops.convert_to_numpy(ops.cast(one, "float32")) for one in (ours, theirs))
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, tolerance * scale + TINY, equal_nan=True)


def _call(node: Any, inputs: Any) -> list[Tensor]:
    args, kwargs = node.arguments.fill_in(dict(zip(map(id, node.input_tensors), inputs, strict=True)))
    mode = {"training": False} if isinstance(node.operation, keras.Layer) else {}
    return tree.flatten(node.operation(*args, **kwargs | mode))


def _caller(node: Any, output: int) -> Callable[..., Tensor]:
    def call(*inputs: Tensor) -> Tensor:
        with Pass():  # so that no variable of the model changes
            return _call(node, inputs)[output]

    return call
