"""`evaluate` beside the reference AutoAttack, which runs on a PyTorch twin with the same weights."""

import keras
import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.common import report, timed


def torch_layer(layer):
    """The same function on channels-last PyTorch tensors, which are its fastest on a CPU."""
    import torch
    from torch.nn import functional

    kind, weights = type(layer).__name__, [torch.tensor(weight) for weight in layer.get_weights()]
    activation = torch.relu if layer.get_config().get("activation") == "relu" else lambda x: x  # no softmax
    if kind == "Conv2D":
        kernel = weights[0].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        spare = (layer.output.shape[1] - 1) * layer.strides[0] + kernel.shape[2] - layer.input.shape[1]
        spare = max(spare, 0) if layer.padding == "same" else 0

        def convolve(x):
            x = functional.pad(x, (0, 1, 0, 1)) if spare % 2 else x
            return activation(functional.conv2d(x, kernel, weights[1], layer.strides, spare // 2))

        return convolve
    if kind == "Normalization":
        mean, variance = (torch.tensor(np.array(one)).reshape(-1, 1, 1) for one in (layer.mean, layer.variance))
        return lambda x: (x - mean) / variance.sqrt()
    return {
        "Activation": activation,
        "Add": torch.add,
        "BatchNormalization": lambda x: functional.batch_norm(x, *weights[2:], *weights[:2], eps=layer.epsilon),
        "Dense": lambda x: activation(torch.addmm(weights[1], x, weights[0])),
        "Flatten": lambda x: x.permute(0, 2, 3, 1).flatten(1),
        "GlobalAveragePooling2D": lambda x: x.mean((2, 3)),
        "MaxPooling2D": lambda x: functional.max_pool2d(x, 2),
        "ReLU": torch.relu,
        "Softmax": lambda x: x,
        "ZeroPadding2D": lambda x: functional.pad(x, (1, 1, 1, 1)),
    }[kind]


def torch_twin(model):
    """It gives logits."""
    if not isinstance(model, keras.Model):
        return torch_layer(model)
    if isinstance(model, keras.Sequential):
        steps = [(torch_twin(layer), [at], at + 1) for at, layer in enumerate(model.layers)]
    else:
        steps = [
            (torch_twin(one), [*map(id, keras.tree.flatten(one.input))], id(one.output)) for one in model.layers[1:]
        ]
    last_reader = {read: written for _, reads, written in steps for read in reads}

    def logits(x):
        x = x.flatten(1).view(x.shape)  # so that the gradient is contiguous, as AutoAttack needs
        values = {steps[0][1][0]: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)}
        for function, reads, written in steps:
            values[written] = function(*(values.pop(at) if last_reader[at] == written else values[at] for at in reads))
        return values[written]

    return logits


def problems():
    """By name, a model that takes pixels from 0 to 1, its data and its budget."""

    def cifar10():
        with np.load(shared.DATA / "cifar10.npz") as stored:
            return stored["x_test"] / np.float32(255), stored["y_test"][:, 0]

    def resnet20():
        space = shared.CIFAR_SPACE
        standardise = keras.layers.Normalization(mean=space.mean / 255, variance=(space.std / 255) ** 2)
        return keras.Sequential([keras.Input((32, 32, 3)), standardise, shared.resnet20()])

    def resnet2b():
        return keras.saving.load_model(shared.DATA / "models" / "cifar10_resnet2b_vnncomp.keras")

    return {
        "robust_cnn": (shared.robust_cnn, shared.mnist, 0.3),
        "resnet20": (resnet20, cifar10, 1 / 255),
        "resnet2b": (resnet2b, cifar10, 2 / 255),
    }


def autoattack(model, x, y, eps):
    """Which inputs survive its standard APGD-CE, targeted APGD and Square, and the seconds that takes."""
    import torch
    from pyautoattack import AutoAttack

    twin, images = torch_twin(model), torch.tensor(x).permute(0, 3, 1, 2).contiguous()
    np.testing.assert_array_equal(twin(images).argmax(1), model.predict(x, verbose=0).argmax(1))
    attack = AutoAttack(twin, eps=eps, seed=0)
    attack.attacks_to_run.remove("fab-t")
    seconds, found = timed(lambda: attack.run_standard_evaluation(images, torch.tensor(y).long(), batch_size=64))
    return twin(found[0]).argmax(1).numpy() == y, seconds


def bench_autoattack(images=200, first=0, *names):
    for name in names or problems():
        make, data, eps = problems()[name]
        model, (x, y) = make(), (part[first : first + images] for part in data())
        ours, result = timed(lambda: kc.evaluate(model, x, y, kc.Threat(eps)))  # noqa: B023
        robust, theirs = autoattack(model, x, y, eps)
        note = f"ours {result.robust_accuracy:.1%} in {ours:.0f} s, theirs {robust.mean():.1%} in {theirs:.0f} s"
        report(f"{name}, {images} images: speed / AutoAttack", theirs / ours, at_least=3, note=note)
