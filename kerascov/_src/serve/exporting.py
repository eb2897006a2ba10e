"""`export`: the next version folder, published only once it has been tried as a server will meet it."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from keras import tree
from PIL import Image

from kerascov._src import backend
from kerascov._src.core.errors import InputError, need_tensorflow, warn
from kerascov._src.core.judgement import FAILED
from kerascov._src.core.storage import PathLike
from kerascov._src.io.models import load_model
from kerascov._src.problem import data
from kerascov._src.problem.checks import conform, explained, keras_model, refuse_black_box, shape_fits
from kerascov._src.problem.front import own_resizing
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import Recipe, declared, store
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.serve import warm_up
from kerascov._src.serve.checking import compare
from kerascov._src.serve.folder import Folder, versions
from kerascov._src.serve.forms import BYTES_INPUT, Inputs, as_declared, as_served, inputs_of, named_inputs
from kerascov._src.serve.layers.decoding import DecodeImage
from kerascov._src.serve.layers.guard import Adapting
from kerascov._src.serve.layers.guarded import (
    Guarded,
    blank,
    columns_in,
    decider_of,
    declaration_in,
    describe,
    example_of,
    head_of,
    in_guards_order,
    space_of,
    wrapper_from,
)

_SAMPLE = 8


def export(
    model: Any, path: PathLike, *, sample: Any = None, decoder: DecodeImage | None = None, batching: bool = False
) -> Path:
    """Write the next version of a model for TF Serving, unless the export differs from the model on a few inputs.

    The signature "serving_default" takes and returns what `model.export` would, in inference mode. A guarded model adds
    "guarded", and "strict", which fails a request if any row is rejected. A decoder adds "bytes" and "guarded_bytes".
    A model with a threshold adds "decision", and an output of that name to the guarded signatures.

    Args:
        path: The folder that holds the numbered versions.
        sample: Inputs on which to compare the export with `predict`; by default made-up ones. They are not stored. A
            subclassed model needs them.
        decoder: A `kc.layers.DecodeImage`, which turns encoded images into inputs. A guarded image model has one by
            default, if it was given `space=` or its data spans 0..1, 0..255 or -1..1.
        batching: For a server with `--enable_batching`, where a request that fails takes other clients' with it.
            "strict" is then left out, and "bytes" answers NaN for a file that is no image.

    Returns:
        The folder of the SavedModel, which is `path/N` for the next free number N.

    Example:
        ```python
        folder = kc.serving.export(model, "models/shop")
        print(kc.serving.check(model, x, folder).ok)
        ```
    """
    need_tensorflow("An export")
    refuse_black_box(model, "An export", "layers and weights")
    spec, model, base = model, keras_model(model), Path(path)
    if (base / "saved_model.pb").exists() or base.is_file():
        raise InputError(f"{base} is a file or a SavedModel itself. Name the folder that holds the numbered versions.")
    if not isinstance(decoder, DecodeImage | None):
        raise InputError(f"decoder must be a kc.layers.DecodeImage; got {decoder!r}.")
    for layer in [*backend.layers_of(model), decoder]:
        if isinstance(layer, Adapting):
            layer.check_adapted()
    plain = model.model if isinstance(model, Guarded) else model
    if sample is not None:
        sample = in_guards_order(columns_in(model), sample) if isinstance(model, Guarded) else sample
        sample = as_declared(model, conform(plain, Source(plain, *data.unpack(sample)).head(_SAMPLE).x))
    inputs = inputs_of(model, sample)
    decoder = _fitting(decoder, inputs) if decoder else _default_decoder(model, inputs)
    made_up = inputs.made_up(plain, _SAMPLE) if sample is None else blank(plain, describe(sample), _SAMPLE)
    # TF Serving ignores a folder whose name is no number.
    draft = base / f".draft-{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        with server_process() as server:
            write = _write if backend.NAME == "tensorflow" else _write_in_tensorflow
            write(model, made_up, list(inputs.forms), decoder, bool(batching), draft, decider_of(spec))
            check_operations(draft)
            served = Folder(draft, cpu_only=True)
            _verify(spec, made_up if sample is None else sample, served)
            requests = _warm_up_requests(model, made_up, decoder)
            typed = {name: as_served(request, served.signatures[name]) for name, request in requests.items()}
            with _writing(draft):
                warm_up.write(draft, base.resolve().name, typed)
                store(declaration_in(spec), draft)
            check_loads(server, draft)
        return _publish(draft, base)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _fitting(decoder: DecodeImage, inputs: Inputs) -> DecodeImage:
    shapes = [(form.shape or ())[1:] for form in inputs.forms.values()]
    made = tuple(decoder.shape or ())
    if len(shapes) > 1 or not shape_fits(made, shapes[0]):
        raise InputError(f"The decoder makes one input of shape {made}, but the model takes {shapes}.")
    return decoder


def decoder_for(model: Any, shape: tuple[int, ...], space: InputSpace) -> DecodeImage:
    """One that reads files by the recipe that the model carries, or else as the model itself resizes them."""
    recipe, own = declared(model).recipe or Recipe(), own_resizing(model)
    options: dict[str, Any] = {"fit": recipe.fit or "stretch", "upright": bool(recipe.upright)}
    if recipe.resize not in (None, "keras"):
        method = "lanczos3" if recipe.resize == "lanczos" else recipe.resize
        options |= {"interpolation": method, "antialias": True}
    if own is None or recipe.fit or recipe.resize:
        return DecodeImage(shape, space=space, **options)
    if (own.height, own.width) != (shape[1:] if space.data_format == "channels_first" else shape[:2]):
        raise InputError(f"The model resizes images to {own.height}×{own.width}, and its guard takes {shape}.")
    return DecodeImage(shape, space=space, **options | {"fit": type(own).from_config(own.get_config())})


def _default_decoder(model: Any, inputs: Inputs) -> DecodeImage | None:
    if not isinstance(model, Guarded) or len(inputs.forms) > 1:
        return None
    space, shape = space_of(model), tree.flatten(example_of(model))[0].shape[1:]
    try:
        return decoder_for(model.model, shape, space) if space and len(shape) == 3 else None
    except InputError:  # not pictures
        return None


@contextlib.contextmanager
def _writing(draft: Path) -> Iterator[None]:
    import tensorflow as tf

    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        cause = str(getattr(error, "message", error)).rpartition(";")[2].partition("[")[0].strip()
        raise OSError(
            f"The export could not be written to {draft.parent}: {cause}. If the disk is full, free some space or "
            "name another folder."
        ) from error


def _write(
    model: Any, sample: Any, names: list[str], decoder: DecodeImage | None, batching: bool, folder: Path, decider: Any
) -> None:
    from kerascov._src.serve import signatures

    structure, forms = inputs_of(model, sample)  # saving and loading can rename an unnamed input
    with explained(sample):
        inputs = Inputs(structure, dict(zip(names, forms.values(), strict=True)))
        archive = signatures.traced(model, inputs, decoder, batching, decider and Problem(decider, sample))
    with _writing(folder):
        archive.write_out(str(folder), verbose=False)
        signatures.restore_names(folder, names)


def _write_in_tensorflow(
    model: Any, sample: Any, names: list[str], decoder: DecodeImage | None, batching: bool, folder: Path, decider: Any
) -> None:
    """From JAX, by way of a .keras file and a second process, which leaves only ordinary operations in the graph."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save(Path(scratch, "model.keras"))
        settings: Any = decoder and decoder.get_config(), batching, str(folder), decider and head_of(decider)
        job = json.dumps([scratch, describe(sample), names, *settings])
        program = "import sys; from kerascov._src.serve.exporting import _write_job; _write_job(sys.argv[1])"
        settings = {
            "KERAS_BACKEND": "tensorflow",
            "CUDA_VISIBLE_DEVICES": "-1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        done = subprocess.run(
            [sys.executable, "-c", program, job], env=os.environ | settings, capture_output=True, text=True
        )
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or ["It was killed."])[-1]
        if cause.startswith("OSError: "):
            raise OSError(cause.removeprefix("OSError: "))
        raise InputError(
            f"The model could not be exported from JAX by way of TensorFlow. {cause} If it has classes of your own, "
            "save it, and load and export it with KERAS_BACKEND=tensorflow."
        )


def _write_job(job: str) -> None:
    scratch, forms, names, decoder, batching, folder, head = json.loads(job)
    model = load_model(Path(scratch, "model.keras"))
    plain = model.model if isinstance(model, Guarded) else model
    _write(
        model,
        blank(plain, forms),
        names,
        decoder and DecodeImage.from_config(decoder),
        batching,
        Path(folder),
        head and wrapper_from(head, plain),
    )


def _verify(model: Any, sample: Any, served: Folder) -> None:
    for signature in (
        ("serving_default", "guarded") if isinstance(keras_model(model), Guarded) else ("serving_default",)
    ):
        result = compare(model, sample, served, signature)
        if result.status == FAILED:  # made-up inputs are often too alike for more
            raise InputError(
                f"The export's {signature!r} does not agree with predict, so it was not published. "
                f"{' '.join(result.problems)} An export holds the model's call alone: look for a custom predict_step, "
                "or a layer that stays random in inference."
            )


def _warm_up_requests(model: Any, made_up: Any, decoder: DecodeImage | None) -> dict[str, dict[str, np.ndarray]]:
    guarded, row = isinstance(model, Guarded), named_inputs(model, data.take(made_up, [0]))
    requests = dict.fromkeys(["serving_default", "guarded"] if guarded else ["serving_default"], row)
    if decoder is not None:
        file = io.BytesIO()
        Image.linear_gradient("L").save(file, "JPEG")
        encoded = {BYTES_INPUT: np.array([file.getvalue()], object)}
        requests |= dict.fromkeys(["bytes", "guarded_bytes"] if guarded else ["bytes"], encoded)
    return requests


def _publish(draft: Path, base: Path) -> Path:
    while True:
        folder = base / str(max(versions(base), default=0) + 1)
        try:
            return draft.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another export took the number first
                raise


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
