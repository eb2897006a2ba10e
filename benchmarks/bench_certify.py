"""Bounds on a dense network with published figures, and their speed beside the bare passes and plain NumPy."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import kerascov as kc
from benchmarks import plain_crown, shared
from benchmarks.common import report
from kerascov._src import backend


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """In CPU time, since the two sides use the cores differently."""
    start, result = time.process_time(), work()
    return time.process_time() - start, result


def main() -> None:
    model, threat = kc.load_model(shared.DATA / "models" / "mnist_mlp9x200_eran.keras"), kc.Threat(0.015)
    x, y = shared.mnist(n=1000)
    x = x.reshape(-1, *model.input_shape[1:])
    kc.certify(model, x[:20], y[:20], threat)
    (seconds, crown), (longer, auto) = (
        timed(lambda m=m: kc.certify(model, x, y, threat, m)) for m in ("crown", "auto")
    )
    report(
        "CROWN, inputs proved of 1,000", int(crown.certified.sum()), at_least=258, note=f"262 by NumPy; {seconds:.0f} s"
    )
    report("auto, inputs proved", int(auto.certified.sum()), at_least=crown.certified.sum() + 1, note=f"{longer:.0f} s")

    dense = [
        [w.astype(float) for w in one.get_weights()] for one in model.layers if isinstance(one, keras.layers.Dense)
    ]
    boxes = zip(*(np.clip(x.reshape(1000, -1)[:50] + move, 0, 1) for move in (-0.015, 0.015)), y, strict=False)
    plain, _ = timed(lambda: [plain_crown.crown(dense, *box) for box in boxes])
    report("CROWN, speed / plain NumPy", plain / 50 / (seconds / crown.correct.sum()), at_least=3)

    x, y = shared.mnist()
    for name, network in (("the dense network", model), ("zoo.certifiable", kc.zoo.certifiable())):
        inputs = x.reshape(-1, *network.input_shape[1:])
        forward = backend.compile(lambda rows, _, network=network: network(rows), network)
        runs = [
            lambda inputs=inputs, forward=forward: [forward(inputs[i : i + 256]) for i in range(0, len(x), 256)],
            lambda inputs=inputs, network=network: kc.certify(network, inputs, y, threat, "ibp"),
        ]
        bare, whole = np.min([[timed(run)[0] for run in runs] for _ in range(4)], axis=0)
        report(
            f"IBP on {name} / a forward pass",
            (whole - bare) / bare,
            at_most=2.5,
            note=f"with the clean pass: {whole / bare:.1f}",
        )
