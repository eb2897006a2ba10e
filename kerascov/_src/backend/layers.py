"""What Keras knows about layers, models, callbacks and datasets, but has no public name for."""

import contextlib
import functools
import importlib
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerascov._src.backend.patching import own_attributes, shadowed


def internal(module: str, name: str, feature: str) -> Any:
    """A function that Keras does not export. If an upgrade has moved it, only the feature that calls it fails."""
    try:
        return getattr(importlib.import_module(f"keras.src.{module}"), name)
    except (ImportError, AttributeError):

        def missing(*args: Any, **kwargs: Any) -> Any:
            raise RuntimeError(
                f"{feature} needs keras.src.{module}.{name}, which Keras {keras.__version__} lacks. Upgrade kerascov, "
                "or install an earlier Keras."
            )

        return missing


compute_output_spec = internal("backend", "compute_output_spec", "Live coverage of an unbuilt model")
mask_of = internal("backend.common.masking", "get_keras_mask", "A proof")

_KERAS_FOLDER = os.path.dirname(keras.__file__) + os.sep
# What a subclass may define for itself and still predict as Keras's own class does.
_APART_FROM_PREDICT = {
    *("__init__", "__repr__", "__str__", "__dir__", "__dict__", "__weakref__", "__setattr__", "__reduce__"),
    *("build", "compute_output_shape", "quantize", "summary", "export"),
    *("compile", "fit", "evaluate", "train_step", "test_step", "loss", "compute_loss", "compute_metrics"),
    *("metrics", "metrics_names", "reset_metrics", "make_train_function", "make_test_function"),
    *("get_config", "from_config", "get_compile_config", "compile_from_config", "get_build_config"),
    *("build_from_config", "save", "save_weights", "load_weights", "save_own_variables", "load_own_variables"),
}


def layers_of(model: Any, include_self: bool = True) -> list[Any]:
    """The model itself and every layer inside it, at any depth."""
    return model._flatten_layers(include_self=include_self)


def input_structure(model: Any, default: Any = None) -> Any:
    """A functional model's symbolic inputs, in the list or dictionary that it was built with."""
    return getattr(model, "_inputs_struct", default)


def declare_inputs(model: Any, structure: Any) -> None:
    """Have a subclassed model state its symbolic inputs as a functional one does, unseen by Keras's tracking."""
    vars(model).update(inputs=keras.tree.flatten(structure), _inputs_struct=structure)


def is_stock(layer: Any) -> bool:
    """Whether its class is Keras's own, and not a subclass of one."""
    return type(layer).__module__.startswith("keras.src.")


def replaced_method(layer: Any, own_class: bool = False) -> str | None:
    """The name of a method that `predict` may run, and that a subclass, a patch or the instance has replaced.

    With `own_class`, the code of the layer's class is taken as given, and only the instance is examined.
    """
    classes = [base for base in type(layer).__mro__[:-1] if not base.__module__.startswith("tensorflow.")]
    stock = [base for base in classes if base.__module__.startswith("keras.src.")]
    for owner in (layer, *(stock if own_class else classes)):
        for name, value in own_attributes(owner).items():
            if name in _APART_FROM_PREDICT or not (callable(value) or hasattr(value, "__get__")):
                continue
            if owner in stock or name == "predict_function":
                if not _is_keras_code(value):
                    return name
            elif hasattr(type(layer) if owner is layer else stock[0], name):
                return name
    return None


def _is_keras_code(function: Any) -> bool:
    """By the file that it was written in, which `functools.wraps` does not copy."""
    for holder in ("fget", "__func__", "python_function"):  # a property, a class method, a tf.function
        function = getattr(function, holder, function)
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    if f"{os.sep}tensorflow{os.sep}python{os.sep}" in file and hasattr(
        function, "__wrapped__"
    ):  # autograph's decorator
        return _is_keras_code(function.__wrapped__)
    return file.startswith(_KERAS_FOLDER)


def graph_of(layer: Any) -> Any:
    """The graph of a model that does nothing but run it, or None."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, keras.Function) and type(layer).call.__module__.startswith("keras.") else None


def nodes_of(graph: Any) -> Iterator[Any]:
    """A graph's calls of layers, each after those that it reads."""
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        yield from graph._nodes_by_depth[depth]


def constants_of(layer: Any) -> list[Any]:
    """The arrays and variables that a Functional model's calls are given, as in `x * scale`."""
    nodes = nodes_of(layer) if isinstance(layer, keras.Function) else ()
    return [
        one for node in nodes for one in node.arguments._flat_arguments if isinstance(one, np.ndarray | keras.Variable)
    ]


def readers_of(symbolic_input: Any) -> list[Any]:
    """The layers that take a model's input directly."""
    return [node.operation for node in symbolic_input._keras_history.operation._outbound_nodes]


def attached_logits(output: Any) -> Any:
    """The logits that Keras leaves on the output of its softmax or sigmoid, or None."""
    return getattr(output, "_keras_logits", None)


def seed_generators(model: Any) -> list[Any]:
    return [generator for layer in layers_of(model) for generator in layer._seed_generators]


def take_inputs_unconverted(layer: Any) -> None:
    """Keras would otherwise turn the arguments of a call into tensors, which fails for strings."""
    layer._convert_input_args, layer._allow_non_tensor_positional_args = False, True


def pull_weights(model: Any) -> None:
    """On JAX, bring back the weights that an interrupted `fit` left in its loop."""
    getattr(model, "jax_state_sync", lambda: None)()


def is_validating(options: dict[str, Any]) -> bool:
    """Whether these further arguments of `evaluate` come from `fit`, which reuses the data of its first epoch."""
    return bool(options.get("_use_cached_eval_dataset"))


def train_function_around(model: Any, train_step: Any) -> Any:
    """A new train function of a model, with another step, and not compiled by XLA."""
    with shadowed(model, train_step=train_step, _jit_compile=False, train_function=None):
        model.make_train_function(force=True)
        return model.train_function


def neighbours(callback: Any) -> tuple[list[Any], list[Any]]:
    """During `on_train_begin`: the callbacks listed before this one, and those after it."""
    # Keras does not tell a callback about its neighbours, but their list is what calls it.
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "on_train_begin" else None
        if isinstance(caller, keras.callbacks.CallbackList) and callback in caller.callbacks:
            position = caller.callbacks.index(callback)
            return caller.callbacks[:position], caller.callbacks[position + 1 :]
        frame = frame.f_back
    return [], []


_FUNCTIONS = ("activation", "recurrent_activation", "function", "_output_shape", "_standardize", "_split")
_WEIGHT_SETTINGS = ("_initializer", "_regularizer", "_constraint")
# Of the attributes that every layer has, those that a subclass or its first call may have set.
_LAYER_SETTINGS = {
    *("activity_regularizer", "autocast", "supports_jit", "_supports_masking", "_input_spec", "_auto_config"),
    *("_convert_input_args", "_allow_non_tensor_positional_args", "_build_shapes_dict", "_call_context_args"),
}
_LEFT_BY_TRAINING = ("history", "optimizer", "_compile_config", "_compiled_trainable_state", "_jax_state")


def _descendants(base: Any) -> Iterator[type]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _classes_under(*packages: str) -> dict[str, type]:
    with contextlib.suppress(ImportError):
        importlib.import_module("keras.src.legacy.layers")  # RandomHeight and the like
    return {kind.__name__: kind for kind in _descendants(keras.Operation) if kind.__module__.startswith(packages)}


def operation_module(name: str) -> str | None:
    """The module of the class behind a function of `keras.ops`, such as TrueDivide."""
    kind = _classes_under("keras.src.ops.").get(name)
    return kind.__module__ if kind else None


def layer_module(name: str, settings: dict[str, Any]) -> str | None:
    """The module of Keras's layer or model of this name, exported or not."""
    if name in ("Functional", "Model"):
        return "keras.src.models.functional"
    if name == "Sequential":
        return "keras"
    if inspect.isclass(getattr(keras.layers, name, None)):
        return "keras.layers"
    kind = _classes_under("keras.src.applications.", "keras.src.legacy.layers").get(name)
    if kind is None:
        return None
    # Users have layers called LayerScale too; theirs are told apart by their arguments.
    arguments = set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs"}  # type: ignore[misc]
    return kind.__module__ if arguments == set(settings) - {"name", "trainable", "dtype"} else None


def own_weights(layer: Any) -> list[Any]:
    """A layer's weights, without those of the layers inside it."""
    return layer._trainable_variables + layer._non_trainable_variables


def blank_like(layer: Any) -> Any:
    """A layer of the same class, made without that class's constructor."""
    kind: Any = type(layer)
    new = kind.__new__(kind)
    base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
    base.__init__(new, name=layer.name, dtype=layer.dtype_policy, trainable=layer.trainable)
    return new


def copy_attributes(layer: Any, new: Any, copied: Callable[[Any], Any]) -> None:
    """Give a blank layer `copied` of each attribute and weight of another."""
    of_keras = set(vars(new)) - _LAYER_SETTINGS
    for variable in own_weights(layer):  # first, to keep their order
        new._track_variable(copied(variable))
    for name, value in own_attributes(layer).items():
        if name not in of_keras and name not in _LEFT_BY_TRAINING:
            setattr(new, name, copied(value))
    new.built = layer.built
    return new


def copy_variable(variable: Any) -> Any:
    copy = keras.Variable(
        variable.numpy(), None, variable.dtype, variable.trainable, variable._autocast, variable.aggregation
    )
    copy._name, copy._path = variable.name, variable.path
    copy.regularizer, copy.constraint = variable.regularizer, variable.constraint
    return copy


def variables_read(run: Callable[[], Any]) -> set[int]:
    """The ids of the variables whose values are used meanwhile."""
    read = set()

    class Watching(keras.StatelessScope):
        def get_current_value(self, variable: Any) -> Any:
            read.add(id(variable))
            return super().get_current_value(variable)

    with Watching():
        run()
    return read


def custom_objects(model: Any) -> dict[str, Any]:
    """The classes and functions inside a model that are not Keras's own, by the names that its config may use."""
    used: list[Any] = []
    for layer in layers_of(model):
        operations = layer.operations if isinstance(layer, keras.Function) else []
        used += map(type, [layer, *operations])
        for name, value in list(vars(layer).items()):
            if callable(value) and (name in _FUNCTIONS or name.endswith(_WEIGHT_SETTINGS)):
                used.append(value if hasattr(value, "__name__") else type(value))
    return {
        name: part
        for part in used
        if not str(getattr(part, "__module__", "")).startswith("keras.")
        for name in (part.__name__, keras.saving.get_registered_name(part))
    }


def shuffles(dataset: Any) -> bool:
    """Whether each pass has another order."""
    inputs = dataset._inputs() if hasattr(dataset, "_inputs") else ()
    return bool(getattr(dataset, "_reshuffle_each_iteration", False)) or any(map(shuffles, inputs))


def in_files_order(dataset: Any) -> Any:
    """One of `image_dataset_from_directory`, which shuffles paths and then loads them, unshuffled. Else None."""
    kind = type(dataset).__name__.lstrip("_").removeprefix("Parallel").removesuffix("Dataset")
    if kind in ("TensorSlice", "Zip"):
        return None if shuffles(dataset) else dataset
    if kind not in ("Prefetch", "Batch", "Map", "Shuffle") or (below := in_files_order(dataset._input_dataset)) is None:
        return None
    if kind == "Map":
        return below.map(dataset._map_func._func, num_parallel_calls=-1)
    return below.batch(dataset._batch_size) if kind == "Batch" else below
