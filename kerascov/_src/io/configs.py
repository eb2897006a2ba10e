"""Reading a stored model configuration, and adding what Keras needs to find the classes that it names."""

import inspect
from collections.abc import Iterator
from typing import Any

import keras

from kerascov._src.backend import layers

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
