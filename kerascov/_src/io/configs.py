"""Reads a stored model configuration, and rewrites that of an earlier Keras to build the same network."""

import inspect
from collections.abc import Iterator
from typing import Any

import keras

from kerascov._src.backend import layers
from kerascov._src.io import legacy_layers, tf_operations
from kerascov._src.io.tf_operations import TensorFlowFunction

Config = dict[str, Any]

MODELS = ("Model", "Functional", "Sequential")
_FUNCTION_SETTINGS = ("activation", "_initializer", "_regularizer", "_constraint")
_LAMBDA_LEFTOVERS = ("module", "function_type", "output_shape_type", "output_shape_module")


def objects(config: Any) -> Iterator[Config]:
    """Every serialised object in a configuration, outermost first."""
    if isinstance(config, dict):
        if isinstance(config.get("class_name"), str) and "config" in config:
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from objects(item)


def children(item: Config) -> list[Config] | None:
    """The layers and operations of a Sequential or functional model; None for anything else."""
    config = item["config"]
    if isinstance(config, dict) and (item["class_name"] in MODELS or "output_layers" in config):
        return config.get("layers")
    return None


def settings_of(item: Config) -> Config:
    return item["config"] if isinstance(item["config"], dict) else {}


def name_of(item: Config) -> str:
    return item.get("name") or item["config"]["name"]


def is_from_keras(item: Config, custom_objects: Config) -> bool:
    """False for an object that the user supplies, or that the file places in another package."""
    name = item.get("registered_name") or item["class_name"]
    if keras.saving.get_registered_object(name, custom_objects) is not None:
        return False
    return str(item.get("module", "keras")).partition(".")[0] in ("keras", "tf_keras")


def decoded(value: Config) -> Any:
    """A hook for `json.loads`, for the forms that only `.h5` files use."""
    if value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value:
        return value["items"]
    return value


def locate(model: Config, custom_objects: Config) -> None:
    """Give Keras's own parts their modules, in place, so that they are read as those of a `.keras` file are.

    Keras reads an entry with no module by older rules. These know no operations, take the operation Add for the layer
    Add, and drop an `axis` that is None or names several axes.
    """
    for item in list(objects(model)):
        for child in children(item) or []:
            # Every layer's settings say whether it trains.
            operation = "inbound_nodes" in child and not {"trainable", "sparse"} & set(child["config"])
            modern = any(isinstance(node, dict) and "args" in node for node in child.get("inbound_nodes", []))
            module = layers.operation_module(child["class_name"]) if operation and modern else None
            if module and "module" not in child and is_from_keras(child, custom_objects):
                child.update(module=module, registered_name=child["class_name"])
        if isinstance(item["config"], dict) and "name" in item["config"]:
            _locate_layer(item, custom_objects)


def _locate_layer(item: Config, custom_objects: Config) -> None:
    kind, config = item["class_name"], item["config"]
    if item.get("module") and item["module"] == layers.operation_module(kind):
        return
    module = layers.layer_module(kind, config) if is_from_keras(item, custom_objects) else None
    if module is None:
        if "module" in item and not item.get("registered_name"):  # the user may supply a class that Keras once had
            item["registered_name"] = kind
        axis = config.get("axis", 0)
        if "module" not in item and (axis is None or (isinstance(axis, list) and len(axis) != 1)):
            item.update(module=None, registered_name=kind)
        return
    kind = "Functional" if kind == "Model" else kind
    item.update(class_name=kind, module=module, registered_name=None)
    for key, value in config.items():
        named = key.endswith(_FUNCTION_SETTINGS) and isinstance(value, str)
        if named and inspect.isfunction(keras.saving.get_registered_object(value, custom_objects)):
            config[key] = {"module": "builtins", "class_name": "function", "config": value, "registered_name": value}
    if kind == "Lambda":
        for key in _LAMBDA_LEFTOVERS:
            config.pop(key, None)
    elif kind == "Sequential":
        first = config["layers"][0]["config"] if config["layers"] else {}
        shape = first.get("batch_shape") or config.get("build_input_shape")
        if shape:
            item["build_config"] = {"input_shape": shape}


#: Layers of Keras 2 that Keras 3 has no counterpart of.
REMOVED = (
    "LocallyConnected1D",
    "LocallyConnected2D",
    "CuDNNLSTM",
    "CuDNNGRU",
    "DenseFeatures",
    "RandomFourierFeatures",
)
_RENAMED = {
    "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization",
    "Custom>CustomScaleLayer": "CustomScaleLayer",  # InceptionResNetV2's
}
_SPLIT_KERNEL = {
    "groups": 1,
    "kernel_initializer": ...,
    "kernel_regularizer": None,
    "kernel_constraint": None,
}
# Arguments that Keras 3 dropped, with the value at which dropping them changes nothing (... is any value).
_DROPPED: dict[str, dict[str, Any]] = {
    **{f"Conv{n}DTranspose": {"groups": 1} for n in (1, 2, 3)},
    **{f"{kind}Conv{n}D": _SPLIT_KERNEL for kind in ("Depthwise", "Separable") for n in (1, 2)},
    **{name: {"time_major": False, "implementation": ...} for name in ("LSTM", "GRU", "SimpleRNN")},
    **{f"SpatialDropout{n}D": {"noise_shape": None, "trainable": ...} for n in (1, 2, 3)},
    **{f"ConvLSTM{n}D": {"time_major": False} for n in (1, 2, 3)},
    **{name: {"implementation": ...} for name in ("LSTMCell", "GRUCell")},
    **{name: {"causal": False} for name in ("Attention", "AdditiveAttention")},
    "Discretization": {"trainable": ...},
    "RNN": {"time_major": False},
    "Embedding": {"input_length": ...},
    "InputLayer": {"ragged": False, "optional": False},
    "MultiHeadAttention": {"query_shape": ..., "key_shape": ..., "value_shape": ..., "softmax_robust_masking": ...},
    "Softmax": {"robust_masking": ...},
}


def upgrade(model: Config, custom_objects: Config) -> None:
    """Edit the model configuration of a Keras 2 file in place."""
    masked = any(_may_mask(item, custom_objects) for item in objects(model))
    for item in objects(model):
        kind = item["class_name"]
        item.pop("compile_config", None)
        if kind == "Sequential" and isinstance(item["config"], list):
            item["config"] = {"name": item.get("name", "sequential"), "layers": item["config"]}
        config = item["config"]
        if not isinstance(config, dict):
            continue
        for key in ("activation", "recurrent_activation"):
            if config.get(key) == "hard_sigmoid":
                config[key] = keras.activations.serialize(legacy_layers.hard_sigmoid_of_keras_2)
            elif config.get(key) == "softmax_v2":  # the name of tf.nn.softmax
                config[key] = "softmax"
        if isinstance(config.get("dtype"), dict) and config["dtype"].get("class_name") == "Policy":
            config["dtype"] = config["dtype"]["config"]["name"]
        if item is not model:
            item.pop("build_config", None)  # it does not fit a layer of several inputs; calling a layer builds it
        if "module" in item and kind != "InputLayer":
            config.pop("batch_input_shape", None)  # a user's layer would pass it on to Keras
        if kind == "Sequential":
            _declare_input(config["layers"])
        elif "output_layers" in config:
            _upgrade_calls(config)
        _rename_layers(item)
        if is_from_keras(item, custom_objects):
            _upgrade_layer(item)
            if stand_in := _stand_in(item, masked):
                item.update(module=stand_in.__module__, registered_name=keras.saving.get_registered_name(stand_in))


def upgrade_early_keras_3(model: Config) -> bool:
    """Edit what releases up to 3.6 wrote and later ones reject, in place. Says whether there was any."""
    edited = False
    for item in objects(model):
        if not is_from_keras(item, {}):
            continue
        if item["class_name"] in ("OrthogonalInitializer", "IdentityInitializer"):
            item["class_name"], edited = item["class_name"].removesuffix("Initializer"), True
        elif item["class_name"] == "RandomRotation" and "value_range" in item["config"]:  # it was never used
            del item["config"]["value_range"]
            edited = True
    return edited


def _may_mask(item: Config, custom_objects: Config) -> bool:
    own_layer = settings_of(item).get("trainable") is not None and not is_from_keras(item, custom_objects)
    return own_layer or item["class_name"] == "Masking" or bool(settings_of(item).get("mask_zero"))


def _stand_in(item: Config, masked: bool) -> type | None:
    """A class of ours, only where Keras's would compute something else: the model then needs kerascov to load."""
    kind = item["class_name"]
    if kind == "TextVectorization" and settings_of(item).get("output_mode") != "int":
        return legacy_layers.TextVectorization
    if masked and kind == "MultiHeadAttention":
        return legacy_layers.MultiHeadAttention
    if masked and kind in legacy_layers.PASSING_MASKS and _loses_mask(item):
        return legacy_layers.PASSING_MASKS[kind]
    return None


def _rename_layers(item: Config) -> None:
    """Keras 3 allows no "/" in a name. DenseNet and MobileNetV3 had them."""
    layers = children(item) or []
    taken, renamed = set(map(name_of, layers)), {}
    for layer in layers:
        if "/" in (old := name_of(layer)):
            new = old.replace("/", "_")
            while new in taken:
                new += "_"
            taken.add(new)
            layer["stored_name"], layer["name"], layer["config"]["name"], renamed[old] = old, new, new, new
    if renamed and "output_layers" in item["config"]:
        _rename_calls(item["config"], renamed)
    if "/" in str(item["config"].get("name")):  # the outermost model, or a wrapped layer
        item["config"]["name"] = item["config"]["name"].replace("/", "_")


def _loses_mask(item: Config) -> bool:
    recurrent = item["config"]["layer"] if item["class_name"] == "Bidirectional" else item
    gives_sequences = item["class_name"] == "TimeDistributed" or settings_of(recurrent).get("return_sequences")
    return bool(gives_sequences) and not keras.layers.SimpleRNN(1, name="trial").supports_masking


def _upgrade_layer(item: Config) -> None:
    kind: str = item["class_name"]
    kind = item["class_name"] = _RENAMED.get(kind, kind)
    config = item["config"]
    if kind in TENSORFLOW_FUNCTIONS:
        if all(
            tf_operations.is_known(config.get("function", ""), list(call["kwargs"])) for call in item["inbound_nodes"]
        ):
            item.update(keras.saving.serialize_keras_object(TensorFlowFunction(config["function"], config["name"])))
        return
    for name, harmless in _DROPPED.get(kind, {}).items():
        if name in config and harmless in (..., config[name]):
            del config[name]
    config.pop("rng_type", None)
    shape = config.pop("batch_input_shape", None)
    if kind == "InputLayer" and shape is not None:
        config["batch_shape"] = shape
    elif kind == "LeakyReLU" and "alpha" in config:
        config["negative_slope"] = config.pop("alpha")
    elif kind == "ThresholdedReLU":
        item["class_name"], config["threshold"] = "ReLU", config.pop("theta")
    elif kind == "RandomCrop":  # outside training, Keras 2 resized; Keras 3 does nothing
        kept = {name: config[name] for name in ("name", "dtype", "height", "width") if name in config}
        item.update(class_name="Resizing", registered_name=None, config={**kept, "crop_to_aspect_ratio": True})
    elif kind in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)
    elif kind == "BatchNormalization" and isinstance(config.get("axis"), list) and len(config["axis"]) == 1:
        config["axis"] = config["axis"][0]


def replace_addons(model: Config, custom_objects: dict[str, Any]) -> None:
    """Swap Addons' normalisations for Keras's own layer, which has the same weights and formula."""
    for item in objects(model):
        kind, config = item["class_name"], item["config"]
        if kind in custom_objects:
            continue
        # keras-contrib has an InstanceNormalization too, with no groups and another formula.
        if kind == "Addons>InstanceNormalization" or (kind == "InstanceNormalization" and "groups" in config):
            item["class_name"], config["groups"] = "GroupNormalization", -1
        elif kind == "Addons>GroupNormalization":
            item["class_name"] = "GroupNormalization"


def compile_like(model: keras.Model, training: Config) -> None:
    """Compile with the stored settings and a fresh optimizer, if they name only things built into Keras."""
    stored, loss = training.get("optimizer_config") or training["optimizer"], training["loss"]
    if isinstance(stored, str):
        stored = {"class_name": type(keras.optimizers.get(stored)).__name__, "config": {}}
    stored = stored["config"].get("inner_optimizer", stored)  # Keras adds the loss scaling again
    kind = getattr(keras.optimizers, stored["class_name"].rpartition(">")[2])
    settings = {("learning_rate" if name == "lr" else name): value for name, value in stored["config"].items()}
    known = set(inspect.signature(kind).parameters) - {"name"}
    optimizer = kind.from_config({k: v for k, v in settings.items() if k in known and v is not None})
    if isinstance(loss, dict) and "class_name" in loss:
        known = set(inspect.signature(getattr(keras.losses, loss["class_name"])).parameters) - {"reduction"}
        loss = getattr(keras.losses, loss["class_name"])(**{k: v for k, v in loss["config"].items() if k in known})
    else:
        keras.tree.map_structure(keras.losses.get, loss)
    named = [leaf for leaf in keras.tree.flatten(training.get("metrics")) if leaf in ("accuracy", "acc")]
    metrics = ["accuracy"] if named and len(model.outputs) == 1 else None
    model.compile(optimizer, loss, loss_weights=training.get("loss_weights"), metrics=metrics)


def _declare_input(layers: list[Config]) -> None:
    """Keras 2 kept a Sequential's input shape on its first layer, which Keras 3 warns about."""
    first = layers[0]["config"] if layers and layers[0]["class_name"] not in ("InputLayer", *MODELS) else {}
    if (shape := first.get("batch_input_shape")) is not None:
        config = {"batch_input_shape": shape, "name": f"{first['name']}_input"}
        layers.insert(0, {"class_name": "InputLayer", "config": config})
    if layers and layers[0]["class_name"] == "InputLayer":
        for layer in layers[1:]:
            settings_of(layer).pop("batch_input_shape", None)


_CONSTANT = "_CONSTANT_VALUE"  # in place of a layer's name, when the first argument is no tensor
_RECURRENT = ("RNN", "SimpleRNN", "LSTM", "GRU", "Bidirectional", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")
TENSORFLOW_FUNCTIONS = ("TFOpLambda", "SlicingOpLambda")


def _upgrade_calls(graph: Config) -> None:
    """Edit a functional model's settings in place."""
    _renumber_nested_calls(graph)
    for layer in graph["layers"]:
        layer["inbound_nodes"] = [_call(layer["class_name"], node) for node in layer["inbound_nodes"]]
    for end in ("input_layers", "output_layers"):  # Keras 2 unwrapped a list of one
        if isinstance(graph[end], list) and len(graph[end]) == 1:
            graph[end] = graph[end][0]


def _rename_calls(graph: Config, names: dict[str, str]) -> None:
    """Have the calls and the ends of a functional model refer to its layers by their new names."""
    calls = [layer["inbound_nodes"] for layer in graph["layers"]]
    for reference in _references([calls, graph["input_layers"], graph["output_layers"]]):
        reference[0] = names.get(reference[0], reference[0])


def _call(kind: str, node: Any) -> Config:
    """Keras 3 reads the old form too, but not tensors among its keywords, constants, or dicts of inputs."""
    if isinstance(node, dict) and set(node) == {"args", "kwargs"}:
        return node
    reference = next(_references(node))
    keywords = reference[3] if len(reference) > 3 else {}
    keywords = {key: _tensors(value) for key, value in keywords.items() if value is not None}
    first = _tensors(node)
    if kind in TENSORFLOW_FUNCTIONS:
        keywords.pop("name", None)
    elif isinstance(first, list) and len(first) == 1:
        first = first[0]
    elif kind in _RECURRENT and isinstance(first, list):
        first, keywords["initial_state"] = first[0], first[1:]
    return {"args": [first], "kwargs": keywords}


def _tensors(value: Any) -> Any:
    if _is_reference(value):
        if value[0] == _CONSTANT:
            return value[2]
        # Keras takes the shape and the type from the layer that made the tensor.
        return {
            "class_name": "__keras_tensor__",
            "config": {"shape": [], "dtype": "float32", "keras_history": value[:3]},
        }
    if isinstance(value, dict):
        return {key: _tensors(part) for key, part in value.items()}
    return [_tensors(part) for part in value] if isinstance(value, list) else value


def _renumber_nested_calls(graph: Config) -> None:
    """Keras 2 counted a nested model's own construction as call 0; Keras 3 does not."""
    inner = [ref for layer in graph["layers"] for ref in _references(layer["inbound_nodes"])]
    outer = list(_references(graph["output_layers"]))
    for layer in graph["layers"]:
        if layer["class_name"] not in MODELS:
            continue
        calls = [ref[1] for ref in inner + outer if ref[0] == layer["name"]]
        if not calls or max(calls) < len(layer["inbound_nodes"]):
            continue
        # Keras 3 makes this correction itself, but only for a functional model used as an output.
        for ref in inner + (outer if layer["class_name"] == "Sequential" else []):
            if ref[0] == layer["name"]:
                ref[1] -= 1


def _is_reference(value: Any) -> bool:
    return isinstance(value, list) and len(value) >= 3 and isinstance(value[0], str) and isinstance(value[1], int)


def _references(nodes: Any) -> Iterator[list[Any]]:
    """The [layer, call, tensor, keywords] lists in a nest of them, and those among the keywords."""
    if isinstance(nodes, dict):
        nodes = list(nodes.values())
    if _is_reference(nodes):
        yield nodes
        nodes = nodes[3:]
    if isinstance(nodes, list):
        for item in nodes:
            yield from _references(item)
