"""Verdicts against the CPU's, and the main calls against their bare passes, on either backend. Nothing is downloaded.

Each stage is a process, so that PyTorch has the GPU's memory to itself and the time limit holds in mid-compilation.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import layers
from PIL import Image

import kerascov as kc
from benchmarks.common import race, report, timed
from kerascov._src import backend

SECONDS = 465
ATTACK_STEPS = 5  # in adversarial training
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}


class Size(NamedTuple):
    version: int
    width: float
    side: int
    batch: int
    count: int
    judged: int


# This ResNet has no striding stem, so at 112 pixels its stages are as large as those of ImageNet's at 224.
FULL, TINY = Size(50, 1.0, 112, 128, 1024, 500), Size(20, 0.25, 8, 16, 32, 64)


def bench_gpu():
    started, on_gpu = time.monotonic(), False

    def stage(module, name, *arguments, settings=None):
        code = f"from benchmarks.{module} import {name} as run; run(*{(folder, *arguments)!r})"
        left = SECONDS - (time.monotonic() - started) if on_gpu else None
        try:
            return subprocess.run([sys.executable, "-c", code], env=os.environ | (settings or {}), timeout=left)
        except subprocess.TimeoutExpired:
            sys.exit(f"The eight minutes are over, so the stage {name} is incomplete and no later one has run.")

    with tempfile.TemporaryDirectory() as folder:
        stage("gpu", "judge").check_returncode()
        on_gpu = os.path.exists(f"{folder}/gpu")
        checked = stage("gpu", "judge_again", settings=NO_GPU)
        if importlib.util.find_spec("torch"):
            stage("gpu_torch", "time_passes", tuple(FULL if on_gpu else TINY), on_gpu).check_returncode()
        stage("gpu", "time_calls").check_returncode()
    print(f"Done in {time.monotonic() - started:.0f} s.")
    sys.exit(checked.returncode)


def has_gpu():
    return bool(backend.accelerators())


def verdicts(model, count):
    x, y = (array[:count] for array in kc.zoo.fashion_mnist_sample()[1])
    threat = kc.Threat(0.02)
    attacked = kc.attacks.PGD(threat, 20)(model, x, y)
    fuzzed = kc.fuzzing.FOLFuzz(threat)(model, x, y, budget=10 * count, verbose=False)
    return {
        "robust": kc.evaluate(model, x, y, threat, "quick").robust,
        "proved": kc.certify(model, x, y, threat, "crown").certified,
        "corrupted": kc.sweep(model, x, y, kc.threats.Corruptions(["gaussian_noise", "contrast"], (2, 5))).accuracy,
        "coverage": np.array(list(kc.coverage.measure(model, x, criteria=["nc", "tknc"]).values())),
        "failures": np.concatenate([attacked.x[attacked.success], fuzzed.x]),
        "labels": np.concatenate([attacked.y[attacked.success], fuzzed.y]),
    }


def judge(folder):
    """A network so small that the CPU soon repeats the work."""
    if has_gpu():
        Path(folder, "gpu").touch()
    print(f"{keras.backend.backend()} on " + ("a GPU" if has_gpu() else "a CPU, so the sizes are tiny"), flush=True)
    keras.utils.set_random_seed(0)
    stack = layers.AveragePooling2D(2), layers.Conv2D(8, 3, 2, activation="relu"), layers.Flatten()
    model = keras.Sequential([keras.Input((28, 28, 1)), *stack, layers.Dense(32, "relu"), layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    model.fit(*kc.zoo.fashion_mnist_sample()[0], batch_size=100, epochs=2, verbose=0)
    model.save(f"{folder}/model.keras")
    np.savez(f"{folder}/verdicts.npz", **verdicts(model, (FULL if has_gpu() else TINY).judged))


def judge_again(folder):
    """On the CPU. Rounding may move an input on the very boundary, but a proof allows for that."""
    model, first = kc.load_model(f"{folder}/model.keras"), np.load(f"{folder}/verdicts.npz")
    again = verdicts(model, len(first["robust"]))
    if not (first["proved"].any() and again["proved"].any() and len(first["failures"])):
        sys.exit("Nothing was proved or nothing failed, so the verdicts cannot be checked.")
    held = model.predict(first["failures"], verbose=0).argmax(1) == first["labels"]
    broken = (first["proved"] & ~again["robust"]) | (again["proved"] & ~first["robust"])
    shares = {
        "inputs proved on one device and broken on the other": (broken.mean(), 0),
        "inputs with another verdict from evaluate": (np.mean(first["robust"] != again["robust"]), 0.02),
        f"of {len(held):,} failures that the CPU gets right": (held.mean(), 0.01),
        "largest gap in corrupted accuracy": (np.abs(first["corrupted"] - again["corrupted"]).max(), 0.01),
        "largest gap in coverage": (np.abs(first["coverage"] - again["coverage"]).max(), 0.03),
    }
    for name, (share, most) in shares.items():
        print(f"{share:7.2%} {name:<60} at most {most:.0%}: {'met' if share <= most else 'MISSED'}")
    print(f"{first['proved'].mean():7.2%} are proved, and {again['proved'].mean():.2%} on the CPU", flush=True)
    sys.exit(not all(share <= most for share, most in shares.values()))


def bare_passes(model, batch):
    """Passes of one batch that stays on the device, in the backend's own terms, and a way to wait for one."""
    if keras.backend.backend() == "jax":
        import jax

        def total(weights, others, x, training=False):
            return model.stateless_call(weights, others, x, training=training)[0][:, 0].astype("float32").sum()

        weights = [[v.value for v in group] for group in (model.trainable_variables, model.non_trainable_variables)]
        x = jax.device_put(batch)
        passes = map(jax.jit, [total, jax.grad(total, 2), jax.grad(lambda *arguments: total(*arguments, True))])
        passes, wait = [lambda run=run: run(*weights, x) for run in passes], jax.block_until_ready
    else:
        import tensorflow as tf

        def total(x, training=False):
            return tf.reduce_sum(model(x, training=training)[:, 0])

        x, wait = tf.constant(batch), lambda outputs: keras.tree.flatten(outputs)[0].numpy()
        passes = [total, lambda x: tf.gradients(total(x), x), lambda x: tf.gradients(total(x, True), weights)]
        weights = [variable.value for variable in model.trainable_variables]
        passes = [lambda run=tf.function(run, jit_compile=has_gpu()): run(x) for run in passes]  # noqa: B008
    return dict(zip(("forward", "gradient", "training"), passes, strict=True)), wait


def seconds_of(model, batch, kinds):
    """Of one bare pass of each kind."""
    passes, wait = bare_passes(model, batch)

    def ten(run):
        for _ in range(10):
            last = run()
        wait(last)

    return {kind: took / 10 for kind, took in race({kind: lambda k=kind: ten(passes[k]) for kind in kinds}, 3).items()}


def hold_against(work, seconds, counts, peers, note=""):
    """`counts` are the batches of each kind of pass, and `peers` the seconds that others take for one."""
    for peer, each in peers.items():
        report(f"{work}: time / {peer}", seconds / sum(each[kind] * n for kind, n in counts.items()), note=note)
        note = ""


def time_searches(name, model, x, batch_size, peers):
    y, size = model.predict(x, batch_size, verbose=0).argmax(1), {"batch_size": batch_size}
    tracker, threat = kc.coverage.Tracker(model, **size).adapt(x), kc.Threat(1e-4)  # too small to end an attack early
    works = {
        "six criteria": lambda: tracker.reset().update(x for _ in range(8)).result(),
        "PGD-20": lambda: kc.attacks.PGD(threat, 20)(model, x, y, **size),
        "FOL-Fuzz": lambda: kc.fuzzing.FOLFuzz(threat)(model, x, y, budget=6 * len(x), verbose=False, **size),
        "evaluate": lambda: kc.evaluate(model, x, y, threat, "quick", **size),
    }
    for work, run in works.items():
        cold, (seconds, result) = timed(run)[0], timed(run)
        cost = result.cost
        counts = {"gradient": cost.backward / batch_size, "forward": max(cost.forward - cost.backward, 0) / batch_size}
        note = f"{cost.passes / seconds:,.0f} passes a second; {cold:.0f} s at first"
        hold_against(f"{name}, {work}", seconds, counts, peers, note)


def epoch_seconds(model, *data, batch_size, callbacks=()):
    """The median of three epochs, after one that compiles."""
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: ends.append(time.perf_counter()))
    model.fit(*data, batch_size=batch_size, epochs=4, callbacks=[*callbacks, clock], verbose=0)
    return float(np.median(np.diff(ends)))


def time_calls(folder):
    size = FULL if has_gpu() else TINY
    x, y = (array[: size.count] for array in kc.zoo.fashion_mnist_sample()[0])
    x = np.stack([Image.fromarray(one[..., 0]).resize((size.side,) * 2, Image.Resampling.BILINEAR) for one in x])
    x, steps, batches = x[..., None].repeat(3, 3).clip(0, 1), size.count / size.batch, {"batch_size": size.batch}
    keras.config.set_dtype_policy("mixed_bfloat16")
    keras.utils.set_random_seed(0)
    model, name = kc.zoo.resnet(size.version, input_shape=x.shape[1:], width=size.width), f"ResNet-{size.version}"
    print(f"{name} in bfloat16, on {size.count:,} images of {size.side} pixels, in batches of {size.batch}")
    peers = {"bare passes": seconds_of(model, x[: size.batch], ("forward", "gradient", "training"))}
    if (file := Path(folder, "torch.json")).exists():
        peers["PyTorch's passes"] = json.loads(file.read_text())
        if peers["PyTorch's passes"]["weights"] != sum(np.prod(one.shape) for one in model.trainable_weights):
            sys.exit("The PyTorch network is no twin of the Keras one.")

    model.compile("adam", "sparse_categorical_crossentropy")
    plain = epoch_seconds(model, x, y, **batches)  # which also gives the attacks a model whose outputs vary
    hold_against(f"{name}, fit", plain, {"training": steps}, peers, f"{size.count / plain:,.0f} inputs a second")
    live = epoch_seconds(model, x, y, **batches, callbacks=[kc.callbacks.Coverage()])
    report(f"{name}, fit with Coverage(): time / plain fit", live / plain)

    aeg = kc.generative.AEG(x.shape[1:])
    aeg.compile()
    seconds = epoch_seconds(aeg, (x, x[::-1]), **batches)
    # In a step, each of the two generators and the two discriminators sees three batches.
    bare = sum(seconds_of(part, x[: size.batch], ["training"])["training"] for part in (aeg.p, aeg.d_x))
    report("AEG, fit: time / bare passes", seconds / (6 * steps * bare), note=f"{size.count / seconds:,.0f} pairs/s")

    time_searches(name, model, x, size.batch, peers)
    trainer = kc.AdversarialTraining(model, kc.Threat(2 / 255), steps=ATTACK_STEPS)
    trainer.compile()
    counts = {"training": steps, "gradient": ATTACK_STEPS * steps}
    hold_against(f"{name}, PGD-{ATTACK_STEPS} training", epoch_seconds(trainer, x, y, **batches), counts, peers)


def long_gpu_small():
    """Networks so small that a GPU waits for the host, in float32."""
    keras.utils.set_random_seed(0)
    for model, count, batch_size in ((kc.zoo.lenet(5), 32_768, 4096), (kc.zoo.resnet(20), 4096, 512)):
        x = np.random.default_rng(0).random((count, *model.input_shape[1:]), "float32")
        peers = {"bare passes": seconds_of(model, x[:batch_size], ("forward", "gradient"))}
        time_searches(model.name, model, x, batch_size, peers)
