"""Trying a version as a stock server will meet it: in a process with no GPU, and without XLA."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kerascov._src.core.errors import InputError, warn
from kerascov._src.serve import warm_up

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
#: Libraries whose operations are built into TF Serving.
_BUILT_IN = ("tensorflow_text",)


@contextlib.contextmanager
def server_process() -> Iterator[subprocess.Popen[str]]:
    """It starts at once, so that TensorFlow is imported while the model is traced."""
    program = f"import runpy; runpy.run_path({warm_up.__file__!r}, run_name='__main__')"
    command = [sys.executable, "-c", program, *(name for name in _BUILT_IN if name in sys.modules)]
    settings = {"CUDA_VISIBLE_DEVICES": "-1", "TF_XLA_FLAGS": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | settings, encoding="utf-8", errors="replace", **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def check_loads(process: subprocess.Popen[str], folder: Path) -> None:
    said = " ".join(process.communicate(str(folder.resolve()))[0].split())[:600]
    if "Op type not registered" in said:
        warn(f"The export needs a TF Serving that is built with your own operations. A stock one would say: {said}")
    elif process.returncode:
        raise InputError(
            "The export does not load and warm up as a server without a GPU would do it, so it was not published. "
            f"{said or 'The trial was killed, perhaps for lack of memory.'} If the model cannot take made-up "
            "inputs, or needs a GPU, change that layer."
        )


def check_operations(folder: Path) -> None:
    """Python's TensorFlow always has XLA and Python, so what needs them is found by reading the graph."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    nodes = [node for function in graph.library.function for node in function.node_def]
    if any(node.op in _PYTHON_OPS for node in nodes):
        raise InputError(
            "The model calls Python (tf.py_function or tf.numpy_function), which a server cannot run. "
            "Write that part with keras.ops."
        )
    if any(node.op.startswith("Xla") or node.attr["_XlaMustCompile"].b for node in nodes):
        warn(
            "Part of this model is compiled with XLA, which TF Serving has off on a CPU. Start the server with "
            "--xla_cpu_compilation_enabled=true, or take jit_compile=True out of the model's code."
        )
