"""A `.tflite` file as a black box, run by LiteRT."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerascov._src.core.errors import InputError, warn
from kerascov._src.io import refusals
from kerascov._src.problem import data
from kerascov._src.problem.blackbox import BlackBox

Details = Mapping[str, Any]  # of one tensor, as the interpreter lists them
Named = dict[str, np.ndarray]

_MAGIC = b"TFL3"
_FAR_OUTSIDE = 0.05  # the share of a batch's values from which the data's scale is in doubt


def is_litert(file: Path) -> bool:
    with file.open("rb") as contents:
        return contents.read(8)[4:] == _MAGIC


def load(file: Path) -> BlackBox:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as error:
        raise InputError(
            f"{file} is a LiteRT (TensorFlow Lite) model, which needs LiteRT. Run: pip install ai-edge-litert"
        ) from error
    contents = file.read_bytes()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        runner = _Runner(file, lambda: Interpreter(model_content=contents, num_threads=min(cores or 1, 4)))
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        raise InputError(refusals.explain_litert(file, error)) from error
    declared = {name: _declared(name, details) for name, details in runner.inputs.items()}
    return BlackBox(runner, inputs=declared if len(declared) > 1 else next(iter(declared.values())), name="litert")


class _Runner:
    """Takes and gives real values, in batches of any size, whatever the file's own types and batch size."""

    def __init__(self, file: Path, interpreter: Any) -> None:
        self._file, self._new_interpreter, self._warned = file, interpreter, False
        self._open()
        if any(not len(details["shape"]) for details in self.inputs.values()):
            raise InputError(f"{file} takes a scalar, and every input needs a batch axis. Convert it again with one.")
        resizable = all(details["shape_signature"][0] == -1 for details in self.inputs.values())
        self._converted_rows = int(next(iter(self.inputs.values()))["shape"][0])
        self._rows = None if resizable else self._converted_rows

    def _open(self) -> None:
        self._interpreter = interpreter = self._new_interpreter()
        interpreter.allocate_tensors()
        signatures = interpreter.get_signature_list()
        if len(signatures) > 1 and "serving_default" not in signatures:
            raise InputError(
                f"{self._file} has the signatures {sorted(signatures)}, and none is 'serving_default'. Call the one to "
                "test in a function of your own, and pass kc.BlackBox(function)."
            )
        # Files from TensorFlow 1 have no signature, and a runner cannot reset the state of a recurrent layer.
        self._signature = None
        if not signatures:
            self.inputs = {details["name"]: details for details in interpreter.get_input_details()}
            self._outputs = {details["name"]: details for details in interpreter.get_output_details()}
            return
        signature = interpreter.get_signature_runner("serving_default" if len(signatures) > 1 else None)
        self.inputs, self._outputs = signature.get_input_details(), signature.get_output_details()
        self._signature = signature if len(signatures) > 1 else None

    def __call__(self, x: Any) -> Any:
        given = x if isinstance(x, dict) else dict.fromkeys(self.inputs, x)
        x = {name: self._quantised(name, given[name]) for name in self.inputs}
        outputs = self._in_one(x) if self._rows is None else None
        if outputs is None:
            outputs = self._in_parts(x, self._converted_rows)
        real = {name: _dequantised(values, self._outputs[name]) for name, values in outputs.items()}
        return real if len(real) > 1 else next(iter(real.values()))

    def _in_one(self, x: Named) -> Named | None:
        """None if the file only claims an open batch axis, as one with a reshape to a fixed size does."""
        try:
            outputs = self._invoke(x)
            if all(values.shape[:1] == (data.count(x),) for values in outputs.values()):
                return outputs
        except (RuntimeError, ValueError):
            self._open()  # a failed allocation leaves the interpreter unusable
        self._in_parts(data.take(x, slice(1)), self._converted_rows)  # if this fails too, the batch was not the cause
        self._rows = self._converted_rows
        return None

    def _in_parts(self, x: Named, size: int) -> Named:
        count = data.count(x)
        rows = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
        parts = [self._invoke({name: values[part] for name, values in x.items()}) for part in rows]
        join = {name: np.stack if size == 1 and v.shape[:1] != (1,) else np.concatenate for name, v in parts[0].items()}
        return {name: join[name]([part[name] for part in parts])[:count] for name in join}

    def _invoke(self, x: Named) -> Named:
        if self._signature is not None:
            return self._signature(**x)
        interpreter = self._interpreter
        if any(tuple(self.inputs[name]["shape"]) != values.shape for name, values in x.items()):
            for name, values in x.items():
                interpreter.resize_tensor_input(self.inputs[name]["index"], values.shape)
                self.inputs[name]["shape"] = values.shape
            interpreter.allocate_tensors()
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


def _declared(name: str, details: Details) -> Any:
    kind = np.dtype(details["dtype"])
    dtype = "string" if kind.kind in "OSU" else "float32" if details["quantization"][0] else kind.name
    shape = [None if side < 0 else int(side) for side in details["shape_signature"][1:]]
    return keras.Input(shape, dtype=dtype, name=name.replace("/", "_"))
