"""Models that hide their layers, as black boxes: `.tflite` files and SavedModel folders."""

import functools
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import tree

from kerascov._src.core.errors import InputError, need_tensorflow, warn
from kerascov._src.io import refusals
from kerascov._src.problem import data
from kerascov._src.problem.blackbox import BlackBox

Details = Mapping[str, Any]  # of one tensor, as the interpreter lists them
Named = dict[str, np.ndarray]

_MAGIC = b"TFL3"
_FAR_OUTSIDE = 0.05  # the share of a batch's values from which the data's scale is in doubt
_REACHES_OUT = re.compile(r"ReadFile|WriteFile|MatchingFiles|ImmutableConst|.*PyFunc.*|.*Reader.*|.*Dataset.*|Debug.*")


def is_litert(file: Path) -> bool:
    with file.open("rb") as contents:
        return contents.read(8)[4:] == _MAGIC


def load_litert(file: Path) -> BlackBox:
    runner = _runner(file, contents := file.read_bytes())
    declared = {name: _declared(name, one["shape_signature"], _real_type(one)) for name, one in runner.inputs.items()}
    box = BlackBox(runner, inputs=_unwrapped(declared), name="litert")
    box.input_range = _range_of(next(iter(runner.inputs.values())))

    @functools.cache
    def logits_of(head: int) -> BlackBox | None:
        if (cut := _before_rounding(contents, tree.flatten(runner.outputs_at)[head])) is None:
            return None
        inner, last = _runner(file, cut[0]), cut[1]
        return BlackBox(lambda x: last(tree.flatten(inner(x))[head]), inputs=_unwrapped(declared))

    box.logits_of = logits_of  # type: ignore[method-assign]
    return box


def _runner(file: Path, contents: bytes) -> "_Runner":
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as error:
        raise InputError(
            f"{file} is a LiteRT (TensorFlow Lite) model, which needs LiteRT. Run: pip install ai-edge-litert"
        ) from error
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        Interpreter(model_content=contents)  # which verifies the file
        stateful = _writes_variables(contents)
        threads = 1 if stateful else min(cores or 1, 4)
        return _Runner(file, functools.partial(Interpreter, model_content=contents, num_threads=threads), stateful)
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        raise InputError(refusals.explain_litert(file, error)) from error


def _before_rounding(contents: bytes, output: int) -> tuple[bytes, Callable[[Any], Any]] | None:
    """If a softmax or sigmoid gives this tensor: the file with an earlier one in its place, and the logits from that.

    Logits in 8 bits move in steps too coarse for a search, so a last dense layer is computed in floats.
    """
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model, kinds = schema.ModelT.InitFromPackedBuf(contents), schema.BuiltinOperator
    graph, signatures = model.subgraphs[0], model.signatureDefs or ()
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes or ()]
    types = {schema.TensorType.INT8: np.int8, schema.TensorType.INT32: np.int32}

    def maker(tensor: int, *among: int) -> Any:
        return next((op for op in _operators([graph]) if tensor in op.outputs and codes[op.opcodeIndex] in among), None)

    def constant(at: int) -> Any:
        """Its real values, with the units last."""
        tensor = graph.tensors[at]
        stored, scale = model.buffers[tensor.buffer].data, getattr(tensor.quantization, "scale", None)
        known = stored is not None and scale is not None and tensor.type in types and tensor.sparsity is None
        return stored.view(types[tensor.type]).reshape(tensor.shape).T * scale if known else None

    tensor = output
    while cast := maker(tensor, kinds.QUANTIZE, kinds.DEQUANTIZE):
        tensor = cast.inputs[0]
    activation = maker(tensor, kinds.SOFTMAX, kinds.LOGISTIC)
    # A buffer with an offset lies behind the table, and would be lost.
    if activation is None or len(signatures) > 1 or any(buffer.offset > 1 for buffer in model.buffers):
        return None
    tensor, weights = activation.inputs[0], []
    if (dense := maker(tensor, kinds.FULLY_CONNECTED)) and not dense.builtinOptions.fusedActivationFunction:
        found = [constant(at) for at in dense.inputs[1:] if at >= 0]
        if all(one is not None for one in found) and dense.inputs[0] not in graph.outputs:
            tensor, weights = dense.inputs[0], found
    if tensor in graph.outputs:
        return None
    graph.outputs = [tensor if at == output else at for at in graph.outputs]
    for head in (head for one in signatures for head in one.outputs if head.tensorIndex == output):
        head.tensorIndex = tensor
    builder, shape = flatbuffers.Builder(len(contents)), graph.tensors[output].shape[1:]
    builder.Finish(model.Pack(builder), _MAGIC)

    def last(values: np.ndarray) -> np.ndarray:
        if not weights:
            return values
        return (values.reshape(-1, len(weights[0])) @ weights[0] + sum(weights[1:])).reshape(len(values), *shape)

    return bytes(builder.Output()), last


def _range_of(details: Details) -> tuple[float, float] | None:
    """The real values that a quantised tensor can hold."""
    scale, zero = details["quantization"]
    if not scale:
        return None
    limits = np.iinfo(details["dtype"])
    return (limits.min - zero) * scale, (limits.max - zero) * scale


def _writes_variables(contents: bytes) -> bool:
    """Apart from giving them their first values."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(contents)
    starts = {getattr(op.builtinOptions, "initSubgraphIndex", None) for op in _operators(model.subgraphs)}
    graphs = [graph for index, graph in enumerate(model.subgraphs) if index not in starts]
    codes = {model.operatorCodes[op.opcodeIndex].builtinCode for op in _operators(graphs)}
    return schema.BuiltinOperator.ASSIGN_VARIABLE in codes


def _operators(graphs: list[Any]) -> list[Any]:
    return [operator for graph in graphs for operator in graph.operators or ()]


class _Runner:
    """Takes and gives real values, in batches of any size, whatever the file's own types and batch size."""

    def __init__(self, file: Path, interpreter: Callable[[], Any], stateful: bool) -> None:
        self._file, self._new_interpreter, self._stateful, self._warned = file, interpreter, stateful, False
        self._open()
        self.outputs_at = type(self._outputs)((name, one["index"]) for name, one in self._outputs.items())
        shapes = [details["shape_signature"] for details in self.inputs.values()]
        _check_batch_axes(file, shapes)
        self._converted_rows = int(next(iter(self.inputs.values()))["shape"][0])
        # A variable keeps its size, and LiteRT aborts the process if a batch does not fit it.
        self._resizable = not stateful and all(shape[0] == -1 for shape in shapes)
        if stateful:
            self._converted_rows = max(self._converted_rows, *(_first_side(one) for one in self._outputs.values()))
        elif not any(-1 in shape[1:] for shape in shapes):  # an open side is stored as 1, which a kernel may not fit
            self._interpreter.allocate_tensors()

    def _open(self) -> None:
        self._interpreter = interpreter = self._new_interpreter()
        self._allocated: dict[str, tuple[int, ...]] = {}
        signatures = interpreter.get_signature_list()
        # Files from TensorFlow 1 have no signature, and a runner cannot reset the state of a recurrent layer.
        self._signature = None
        if not signatures:
            self.inputs = {details["name"]: details for details in interpreter.get_input_details()}
            self._outputs: dict[str, Any] = OrderedDict(
                (details["name"], details) for details in interpreter.get_output_details()
            )
            return
        signature = interpreter.get_signature_runner(_chosen_signature(self._file, list(signatures)))
        self.inputs, self._outputs = signature.get_input_details(), _in_order(signature.get_output_details())
        self._signature = signature if len(signatures) > 1 else None

    def __call__(self, x: Any) -> Any:
        given = x if isinstance(x, dict) else dict.fromkeys(self.inputs, x)
        x = {name: self._quantised(name, given[name]) for name in self.inputs}
        outputs = self._in_one(x) if self._resizable else None
        if outputs is None:
            outputs = _in_parts(self._invoke, x, self._converted_rows)
        heads = ((name, _dequantised(outputs[name], one)) for name, one in self._outputs.items())
        return _unwrapped(type(self._outputs)(heads))

    def _in_one(self, x: Named) -> Named | None:
        """None if the file only claims an open batch axis, as one with a reshape to a fixed size does."""
        try:
            outputs = self._invoke(x)
            if all(values.shape[:1] == (data.count(x),) for values in outputs.values()):
                return outputs
        except (RuntimeError, ValueError):
            pass
        # If this fails too, the batch was not the cause.
        _in_parts(self._invoke, data.take(x, slice(1)), self._converted_rows)
        self._resizable = False
        return None

    def _invoke(self, x: Named) -> Named:
        if self._stateful:
            self._open()  # nothing else resets its variables
        try:
            return self._run(x)
        except (RuntimeError, ValueError) as error:
            self._open()  # a failed allocation leaves the interpreter unusable
            if refusals.LACKING_OPERATIONS.search(str(error)):
                raise InputError(refusals.explain_litert(self._file, error)) from error
            raise

    def _run(self, x: Named) -> Named:
        if self._signature is not None:
            return self._signature(**x)
        interpreter = self._interpreter
        if (shapes := {name: values.shape for name, values in x.items()}) != self._allocated:
            for name, shape in shapes.items():
                interpreter.resize_tensor_input(self.inputs[name]["index"], shape)
            interpreter.allocate_tensors()
            self._allocated = shapes
        interpreter.reset_all_variables()  # a fused LSTM would start from where the last batch ended
        for name, values in x.items():
            interpreter.set_tensor(self.inputs[name]["index"], values)
        interpreter.invoke()
        return {name: interpreter.get_tensor(details["index"]) for name, details in self._outputs.items()}

    def _quantised(self, name: str, values: np.ndarray) -> np.ndarray:
        details = self.inputs[name]
        scale, zero = details["quantization"]
        if not scale:
            return values.astype(np.str_) if values.dtype.hasobject else values
        limits, steps = np.iinfo(details["dtype"]), np.rint(values / np.float32(scale)) + zero
        width = limits.max - limits.min
        if not self._warned and np.mean((steps < limits.min - width) | (steps > limits.max + width)) > _FAR_OUTSIDE:
            self._warned = True
            warn(
                f"{self._file} clips its input {name!r} to {(limits.min - zero) * scale:.3g}.."
                f"{(limits.max - zero) * scale:.3g}, and the data spans {values.min():.3g}..{values.max():.3g}. "
                "Pass the values that the float model takes: they are quantised for you."
            )
        return np.clip(steps, limits.min, limits.max).astype(details["dtype"])


def _dequantised(values: np.ndarray, details: Details) -> np.ndarray:
    scale, zero = details["quantization"]
    return (values.astype(np.float32) - zero) * np.float32(scale) if scale else values


def _first_side(details: Details) -> int:
    return int(details["shape"][0]) if len(details["shape"]) > 1 else 1


def _real_type(details: Details) -> str:
    kind = np.dtype(details["dtype"])
    return "string" if kind.kind in "OSU" else "float32" if details["quantization"][0] else kind.name


def saved_model_in(folder: Path) -> Path | None:
    """The folder itself, or the highest of its numbered versions, as a server would choose."""
    numbered = sorted((child for child in folder.iterdir() if child.name.isdecimal()), key=lambda one: -int(one.name))
    return next((one for one in (folder, *numbered) if (one / "saved_model.pb").is_file()), None)


def load_saved_model(folder: Path) -> BlackBox:
    need_tensorflow(f"The SavedModel at {folder}")
    import tensorflow as tf

    refusals.refuse_links(folder)
    try:
        _refuse_reaching_out(folder)
        loaded = tf.saved_model.load(str(folder))
    except InputError:
        raise
    except Exception as error:  # TensorFlow raises nearly every type for a damaged folder
        raise InputError(
            f"The SavedModel at {folder} is damaged, or needs operations that TensorFlow lacks "
            f"({str(error)[:300]}). Export or copy it again, or import the library that defines them."
        ) from error
    name = _chosen_signature(folder, list(loaded.signatures))
    _refuse_state(folder, loaded.signatures[name])
    specs = loaded.signatures[name].structured_input_signature[1]
    shapes = {key: [side or -1 for side in spec.shape] if spec.shape.rank else [] for key, spec in specs.items()}
    _check_batch_axes(folder, list(shapes.values()))
    size = max(shape[0] for shape in shapes.values())

    def invoke(x: Named) -> Named:
        # Through `loaded`, which owns the variables and so must live as long as the black box.
        outputs = loaded.signatures[name](**{key: tf.constant(x[key], spec.dtype) for key, spec in specs.items()})
        return {key: output.numpy() for key, output in outputs.items()}

    def answer(x: Any) -> Any:
        x = x if isinstance(x, dict) else dict.fromkeys(specs, x)
        return _unwrapped(_in_order(invoke(x) if size < 0 else _in_parts(invoke, x, size)))

    declared = {key: _declared(key, shapes[key], specs[key].dtype.name) for key in sorted(specs)}
    return BlackBox(answer, inputs=_unwrapped(declared), name="saved_model")


def _nodes(graph: Any) -> list[Any]:
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def _refuse_reaching_out(folder: Path) -> None:
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    for node in (node for graph in graphs for node in _nodes(graph.graph_def)):
        if _REACHES_OUT.fullmatch(node.op):
            raise InputError(
                f"The SavedModel at {folder} holds the operation {node.op}, which uses files or Python code. If you "
                "trust it, load it with tf.saved_model.load, call it in a function, and pass kc.BlackBox(function)."
            )


def _refuse_state(folder: Path, signature: Any) -> None:
    """Seeds and counters are whole numbers, and may change."""
    import tensorflow as tf

    for node in _nodes(signature.graph.as_graph_def()):
        if re.fullmatch("Assign.*VariableOp", node.op) and tf.as_dtype(node.attr["dtype"].type).is_floating:
            raise InputError(
                f"The SavedModel at {folder} keeps state between calls, so its answer for an input depends on earlier "
                "ones. Export it again without stateful=True, and without training=True in its calls."
            )


def _chosen_signature(path: Path, names: list[str]) -> str:
    if len(names) != 1 and "serving_default" not in names:
        raise InputError(
            f"{path} has the signatures {sorted(names)}, and none is 'serving_default'. Call the function to test in "
            "one of your own, and pass kc.BlackBox(function)."
        )
    return names[0] if len(names) == 1 else "serving_default"


def _check_batch_axes(path: Path, shapes: list[Any]) -> None:
    if not shapes or any(not len(shape) for shape in shapes):
        raise InputError(f"{path} has an input with no batch axis, or no stated shape. Export it again with both.")


def _declared(name: str, shape: Sequence[int], dtype: str) -> Any:
    return keras.Input(
        [None if side < 0 else int(side) for side in shape[1:]], dtype=dtype, name=name.replace("/", "_")
    )


def _in_order(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """A list of heads is exported as output_0, output_1 and so on. With other names, their order is lost."""
    listed = [f"output_{position}" for position in range(len(outputs))]
    return OrderedDict((name, outputs[name]) for name in listed) if set(listed) == set(outputs) else dict(outputs)


def _unwrapped(named: dict[str, Any]) -> Any:
    return named if len(named) > 1 else next(iter(named.values()))


def _in_parts(invoke: Callable[[Named], Named], x: Named, size: int) -> Named:
    """For a model of a fixed batch size. The last part is filled up with its last row."""
    count = data.count(x)
    rows = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    parts = [invoke({name: values[part] for name, values in x.items()}) for part in rows]
    join = {name: np.stack if size == 1 and v.shape[:1] != (1,) else np.concatenate for name, v in parts[0].items()}
    return {name: join[name]([part[name] for part in parts])[:count] for name in join}
