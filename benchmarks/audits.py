"""Audits and other commands, from start to exit."""

import json
import os
import subprocess
import sys
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report, timed
from kerascov._src.core.context import RunContext


def time_audit(name, model, data, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "kerascov", "audit", shared.DATA / "models" / model, shared.DATA / data]
        command += [*flags, "--json", "--out", f"{folder}/report.html"]
        seconds, done = timed(lambda: subprocess.run(command, capture_output=True, check=True))
    found = json.loads(done.stdout)
    report(f"{name}: {seconds:.0f} s / 3 minutes", seconds / 180, at_most=1)
    print(f"  {found['verdict']} {found['settings']['plan']}", *found["warnings"])


def bench_audit():
    """`kerascov audit` with default settings on LeNet-5, from start to exit."""
    time_audit("LeNet-5", "mnist_lenet5_deephunter.h5", "mnist.npz")


def bench_audit_resnet():
    """`kerascov audit` with default settings on ResNet-20, from start to exit."""
    scaling = "--mean=125.307,122.95,113.865", "--std=62.9932,62.0887,66.7048"
    time_audit("ResNet-20", "cifar10_resnet20_deephunter.h5", "cifar10.npz", *scaling)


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


def bench_audit_large():
    """`kc.audit` of ResNet50V2 on 20 photographs at 224×224, against the compiling and passes that it needs."""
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


LENET, RESNET = (shared.DATA / "models" / f"{name}_deephunter.h5" for name in ("mnist_lenet5", "cifar10_resnet20"))
PLAN = "--plan=measured=2000,attacked={},curve=0,fuzz=0,effort=0"
JOBS = {
    "audit, LeNet-5": ["audit", LENET, "mnist.npz", "--threat=linf", PLAN.format(2000)],
    "audit, ResNet-20": ["audit", RESNET, "cifar10.npz", "--threat=linf", PLAN.format(500), "--scale=1"],
    "harden, LeNet-5": ["harden", LENET, "mnist.npz", "--eps=0.1", "--rounds=1"],
}


def bench_onednn():
    """Commands from start to exit, with TensorFlow's oneDNN kernels against without them."""
    with tempfile.TemporaryDirectory() as folder:
        for name, load in {"mnist": shared.mnist, "cifar10": shared.cifar10}.items():
            x, y = load("train", 5000)
            np.savez(f"{folder}/{name}.npz", x=x, y=y)
        for name, arguments in JOBS.items():
            command, seconds = [sys.executable, "-m", "kerascov", *arguments], []
            for setting in "01":
                options = {"cwd": folder, "env": os.environ | {"TF_ENABLE_ONEDNN_OPTS": setting}}
                seconds.append(timed(lambda: subprocess.run(command, capture_output=True, check=True, **options))[0])  # noqa: B023
            report(
                f"{name}: speed with oneDNN / without",
                seconds[0] / seconds[1],
                note="{:.0f} s, then {:.0f} s".format(*seconds),
            )
