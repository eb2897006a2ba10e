"""`kc.audit` of ResNet50V2 on 20 photographs at 224×224, against the compiling and the passes that it cannot avoid."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report, timed
from kerascov._src.core.context import RunContext

LIMIT = 120


def network():
    keras.utils.set_random_seed(0)
    return keras.applications.ResNet50V2(weights=None)


def bare_seconds(x):
    """(compiling a forward pass and a gradient, one input's forward pass, what its gradient adds)."""
    model = network()

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = model(x)[:, 0]
        return tape.gradient(loss, x)

    graphs = {"forward": tf.function(model.call, autograph=False), "gradient": tf.function(gradient, autograph=False)}
    sides = {name: lambda graph=graph: graph(tf.constant(x)).numpy() for name, graph in graphs.items()}
    first = sum(timed(side)[0] for side in sides.values())
    usual = race(sides, rounds=3, warm_up=False)
    return first - sum(usual.values()), usual["forward"] / len(x), (usual["gradient"] - usual["forward"]) / len(x)


def main():
    files = sorted((shared.DATA / "photos").glob("*.jpg"))
    x = np.stack([np.asarray(Image.open(file).resize((224, 224)), "float32") for file in files]) / 127.5 - 1
    model, threat, said = network(), kc.Threat(2 * 4 / 255, bounds=(-1, 1)), {}
    with mock.patch.object(RunContext, "say", lambda run, text: said.setdefault(text, run.cost)):
        seconds, audit = timed(lambda: kc.audit(model, x, None, threat, time_limit=LIMIT, verbose=True))
    compiling, forward, backward = bare_seconds(x)

    def bare(cost):
        return compiling + forward * cost.forward + backward * cost.backward

    first = next(cost for text, cost in said.items() if text.startswith("First verdict"))
    report(f"First verdict: {first.seconds:.0f} s / bare {bare(first):.0f} s", first.seconds / bare(first), at_most=1.5)
    report(f"Whole audit: {seconds:.0f} s / its limit", seconds / LIMIT, at_most=1.1)
    report(f"Whole audit / bare {bare(audit.cost):.0f} s", seconds / bare(audit.cost), at_most=1.3)
    print(f"  compiling {compiling:.1f} s; forward {forward:.3f} s, backward {backward:.3f} s per input; {audit.plan}")
    for text, cost in said.items():
        print(f"  {cost.seconds:4.0f} s, {cost.forward} forward, {cost.backward} backward: {text}")
    print(f"  {seconds:4.0f} s, {audit.cost.forward} forward, {audit.cost.backward} backward: Done")
