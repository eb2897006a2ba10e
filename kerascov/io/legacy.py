"""Rewrites the configuration that Keras 2 stored, so that Keras 3 builds the same network."""

import inspect
from collections.abc import Iterator
from typing import Any

import keras

Config = dict[str, Any]

_MODELS = ("Model", "Functional", "Sequential")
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
    **{f"SpatialDropout{n}D": {"noise_shape": None} for n in (1, 2, 3)},
    "Embedding": {"input_length": ...},
}


@keras.saving.register_keras_serializable(package="kerascov")
class InstanceNormalization(keras.layers.GroupNormalization):
    """Addons' layer of this name. A `.keras` file keys weights by class name, so the name has to stay."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "groups": -1})


@keras.saving.register_keras_serializable(package="kerascov")
def hard_sigmoid_of_keras_2(x: Any) -> Any:
    """Keras 3 changed the slope to 1/6. It was the default gate of recurrent layers up to Keras 2.2."""
    return keras.ops.clip(0.2 * x + 0.5, 0, 1)


def activations_named(name: str, model: Config) -> list[tuple[Config, str]]:
    """(a layer's settings, the key) wherever an activation of this name is used."""
    configs = [item["config"] for item in objects(model) if isinstance(item["config"], dict)]
    return [(c, key) for c in configs for key in ("activation", "recurrent_activation") if c.get(key) == name]


def objects(config: Any) -> Iterator[Config]:
    """Every serialised object in a configuration, outermost first."""
    if isinstance(config, dict):
        if isinstance(config.get("class_name"), str) and "config" in config:
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from objects(item)


def upgrade(model: Config, custom_objects: dict[str, Any]) -> None:
    """Edit the model configuration of a Keras 2 `.h5` file in place."""
    for settings, key in activations_named("hard_sigmoid", model):
        settings[key] = keras.activations.serialize(hard_sigmoid_of_keras_2)
    for item in objects(model):
        kind = item["class_name"]
        if kind in custom_objects:
            continue
        if kind == "Sequential" and isinstance(item["config"], list):
            item["config"] = {"name": item.get("name", "sequential"), "layers": item["config"]}
        config = item["config"]
        if not isinstance(config, dict):
            continue
        for name, harmless in _DROPPED.get(kind, {}).items():
            if name in config and harmless in (..., config[name]):
                del config[name]
        if kind == "LeakyReLU" and "alpha" in config:
            config["negative_slope"] = config.pop("alpha")
        elif kind in ("GRU", "GRUCell"):
            config.setdefault("reset_after", False)
        elif kind == "Sequential":
            _declare_input(config["layers"])
        elif kind in _MODELS and "output_layers" in config:
            _renumber_nested_calls(config)
            for end in ("input_layers", "output_layers"):  # Keras 2 unwrapped a list of one
                if isinstance(config[end], list) and len(config[end]) == 1:
                    config[end] = config[end][0]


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
    stored, loss = training["optimizer_config"], training["loss"]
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
    if not layers or layers[0]["class_name"] in ("InputLayer", *_MODELS):
        shape = None
    else:
        shape = layers[0]["config"].get("batch_input_shape")
    if shape is not None:
        first = layers[0]["config"]
        config = {"batch_input_shape": shape, "name": f"{first['name']}_input"}
        layers.insert(0, {"class_name": "InputLayer", "config": config})
    if layers and layers[0]["class_name"] == "InputLayer":
        for layer in layers[1:]:
            if isinstance(layer["config"], dict):
                layer["config"].pop("batch_input_shape", None)


def _renumber_nested_calls(graph: Config) -> None:
    """Keras 2 counted a nested model's own construction as call 0; Keras 3 does not."""
    inner = [ref for layer in graph["layers"] for ref in _references(layer["inbound_nodes"])]
    outer = list(_references(graph["output_layers"]))
    for layer in graph["layers"]:
        if layer["class_name"] not in _MODELS:
            continue
        calls = [ref[1] for ref in inner + outer if ref[0] == layer["name"]]
        if not calls or max(calls) < len(layer["inbound_nodes"]):
            continue
        # Keras 3 makes this correction itself, but only for a functional model used as an output.
        for ref in inner + (outer if layer["class_name"] == "Sequential" else []):
            if ref[0] == layer["name"]:
                ref[1] -= 1


def _references(nodes: Any) -> Iterator[list[Any]]:
    """The [layer, call, tensor, ...] lists in a nest of them."""
    if isinstance(nodes, dict):
        nodes = list(nodes.values())
    if isinstance(nodes, list):
        if len(nodes) >= 3 and isinstance(nodes[0], str) and isinstance(nodes[1], int):
            yield nodes
        else:
            for item in nodes:
                yield from _references(item)
