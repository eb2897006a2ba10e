"""IBP and CROWN for a dense ReLU network in plain NumPy, one input at a time. It shares no code with kerascov."""

import numpy as np

Layers = list[tuple[np.ndarray, np.ndarray]]  # (kernel, bias)


def _lowest(layers: Layers, boxes: list[tuple[np.ndarray, np.ndarray]], rows: np.ndarray) -> np.ndarray:
    """Of `rows` times the last layer's output. `boxes` bound the input, and then each ReLU's input."""
    total = np.zeros(len(rows))
    for depth in reversed(range(len(layers))):
        (kernel, bias), (lower, upper) = layers[depth], boxes[depth]
        total, rows = total + rows @ bias, rows @ kernel.T
        if depth:
            unstable = (lower < 0) & (upper > 0)
            chord = np.where(unstable, upper / np.where(unstable, upper - lower, 1), upper > 0)
            total += np.minimum(rows, 0) @ np.where(unstable, -chord * lower, 0)
            rows = rows * np.where(rows > 0, np.where(unstable, upper > -lower, upper > 0), chord)
    return total + np.maximum(rows, 0) @ lower + np.minimum(rows, 0) @ upper


def _differences(label: int, classes: int) -> np.ndarray:
    return np.eye(classes)[label] - np.delete(np.eye(classes), label, axis=0)


def crown(layers: Layers, lower: np.ndarray, upper: np.ndarray, label: int) -> float:
    boxes = [(lower, upper)]
    for depth in range(1, len(layers)):
        units = np.eye(len(layers[depth - 1][1]))
        boxes.append((_lowest(layers[:depth], boxes, units), -_lowest(layers[:depth], boxes, -units)))
    return float(_lowest(layers, boxes, _differences(label, len(layers[-1][1]))).min())


def ibp(layers: Layers, lower: np.ndarray, upper: np.ndarray, label: int) -> float:
    for kernel, bias in layers[:-1]:
        centre, radius = (upper + lower) / 2 @ kernel + bias, (upper - lower) / 2 @ np.abs(kernel)
        lower, upper = np.maximum(centre - radius, 0), np.maximum(centre + radius, 0)
    return float(_lowest(layers[-1:], [(lower, upper)], _differences(label, len(layers[-1][1]))).min())
