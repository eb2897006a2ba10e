"""Bounds and certified training."""

import functools
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

import kerascov as kc
from benchmarks import plain_crown, shared
from benchmarks.common import report
from kerascov._src import backend


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """In CPU time, since the two sides use the cores differently."""
    start, result = time.process_time(), work()
    return time.process_time() - start, result


def bench_certify() -> None:
    """Bounds on a dense network with published figures, and their speed beside the bare passes and plain NumPy."""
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


PUBLISHED = {1: 0.5716, 2: 0.2688}


def bench_certify_resnet() -> None:
    """CROWN on VNN-COMP's ResNet-2b, beside the figures published for all of CIFAR-10's test images."""
    model = kc.load_model(shared.DATA / "models" / "cifar10_resnet2b_vnncomp.keras")
    with np.load(shared.DATA / "cifar10.npz") as stored:
        x, y = stored["x_test"][:1000] / np.float32(255), stored["y_test"][:1000]
    for levels, published in PUBLISHED.items():
        threat, start = kc.Threat(levels / 255), time.process_time()
        crown = kc.certify(model, x, y, threat, "crown")
        note = f"published: {published:.2%}; {time.process_time() - start:.0f} s of CPU"
        report(
            f"CROWN at {levels}/255, % proved", 100 * crown.certified_accuracy, at_least=100 * published - 3, note=note
        )
        left = np.flatnonzero(crown.correct & ~crown.certified)
        left = left[left < 300]
        more = int(kc.certify(model, x[left], y[left], threat).certified.sum())
        report(f"auto at {levels}/255, further proofs among the first 300", more, at_least=1)


THREAT = kc.Threat(0.3)


def long_certified_training(start, epochs, path=None):
    """From "scratch" or a "lenet", on MNIST at L∞ 0.3, judged by interval bounds on all 10,000 test images."""
    keras.utils.set_random_seed(0)
    model, began = kc.zoo.certifiable() if start == "scratch" else shared.deepxplore_lenet(5), time.process_time()
    trainer = kc.AdversarialTraining(model, THREAT, "certified")
    trainer.compile()
    trainer.fit(*shared.mnist("train"), batch_size=100, epochs=epochs, verbose=2)
    proof = kc.certify(model, *shared.mnist(), THREAT, "ibp")
    print(
        f"{model.count_params():,} parameters, {(time.process_time() - began) / 60:.1f} minutes of CPU time: "
        f"{proof.clean_accuracy:.2%} clean, {proof.certified_accuracy:.2%} certified"
    )
    if path:
        model.save(path)


def long_certified_evaluation(path, images):
    """`evaluate` with and without proofs, on MNIST at L∞ 0.3, for a model that `certified_training` saved."""
    model, (x, y), seconds = kc.load_model(path), shared.mnist(n=images), []
    for certify in (True, False):
        start = time.process_time()
        result = kc.evaluate(model, x, y, kc.Threat(0.3), certify=certify)
        seconds.append(time.process_time() - start)
        print(
            f"certify={certify}: {result.robust_accuracy:.1%} robust, {result.verdicts}, {seconds[-1]:.0f} s",
            flush=True,
        )
    report("evaluate, CPU time without / with proofs", seconds[1] / seconds[0], at_least=5)


def small_network(name: str) -> tuple[keras.Model, np.ndarray, np.ndarray, Any]:
    """(three hidden layers of 64, trained plainly on "mammography" or "digits"; 500 test rows; labels; a threat)."""
    keras.utils.set_random_seed(0)
    if name == "digits":
        from sklearn.datasets import load_digits

        x, y = load_digits(return_X_y=True)
        x, threat = x / 16, kc.Threat(0.06)
    else:
        table = pd.read_csv(shared.DATA / "tables" / "mammography.csv").to_numpy()
        x, y, threat = table[:, :-1], (table[:, -1] > 0).astype(int), kc.Threat(0.25, bounds=(-np.inf, np.inf))
    order = np.random.default_rng(0).permutation(len(y))
    x, y, counts = x[order].astype("float32"), y[order], np.bincount(y)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(3)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *hidden, keras.layers.Dense(len(counts), "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    weights = dict(enumerate(counts.mean() / counts))
    model.fit(x[500:], y[500:], batch_size=len(y) // 50, epochs=30, class_weight=weights, verbose=0)
    return model, x[:500], y[:500], threat


def bench_complete() -> None:
    """Exact verdicts on small networks for tables."""
    from benchmarks import tables

    model, train, loans, y = tables.credit(binned=False)
    words, budgets = list(train.select_dtypes(exclude="number")), {"amount": "10%", "months_loan_duration": 3, "age": 2}
    cases = {name: small_network(name) for name in ("mammography", "digits")}
    cases["credit"] = model, loans, y, kc.threats.Table(train, budgets, words)
    for (name, case), most in zip(cases.items(), (1, 4, 2), strict=True):
        proof = kc.certify(*case, "complete", time_limit=120)
        note = f"{proof.verdicts}, {proof.proved_by}, {proof.cost.seconds:.0f} s"
        report(f"{name}, % unknown", 100 * proof.unknown / proof.inputs, at_most=most, note=note)


def long_complete_images(name, seconds=20):
    """The first 100 test images of "eran" or "resnet", with so many seconds for each that CROWN and PGD leave open."""
    if name == "eran":
        file, (x, y), threat = "mnist_mlp9x200_eran", shared.mnist(n=100), kc.Threat(0.015)
    else:
        with np.load(shared.DATA / "cifar10.npz") as stored:
            x, y = stored["x_test"][:100] / np.float32(255), stored["y_test"][:100]
        file, threat = "cifar10_resnet2b_vnncomp", kc.Threat(2 / 255)
    model = kc.load_model(shared.DATA / "models" / f"{file}.keras")
    x = x.reshape(-1, *model.input_shape[1:])
    crown = kc.certify(model, x, y, threat, "crown").certified
    left = int((kc.evaluate(model, x, y, threat, "quick").robust & ~crown).sum())
    proof = kc.certify(model, x, y, threat, "complete", time_limit=seconds * left)
    print(f"CROWN proves {crown.sum()} and leaves {left} open. In {proof.cost.seconds:.0f} s: {proof.verdicts}")


def long_certify_peer(python):
    """Beside auto_LiRPA, in CPU time. `python` is that of an environment which has it."""
    eran, (x, y) = kc.load_model(shared.DATA / "models" / "mnist_mlp9x200_eran.keras"), shared.mnist(n=50)
    cases = {
        "digits": small_network("digits"),
        "ERAN": (eran, x.reshape(-1, *eran.input_shape[1:]), y, kc.Threat(0.015)),
    }
    for name, (model, x, y, threat) in cases.items():
        kc.certify(model, x[:20], y[:20], threat)
        rows = x.reshape(len(x), -1)
        ends = {"low": (rows - threat.eps).clip(0, 1), "high": (rows + threat.eps).clip(0, 1)}
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := Path(folder, "case.npz"), *model.get_weights(), x=rows, y=y.astype(int), **ends)
            peer = subprocess.check_output([python, Path(__file__).with_name("lirpa_peer.py"), path], text=True)
        plain, tuned = json.loads(peer.splitlines()[-1]).values()
        for method, (proved, seconds) in {"crown": plain, "auto": tuned, "complete": tuned}.items():
            limit = seconds if method == "complete" else None
            ours, proof = timed(functools.partial(kc.certify, model, x, y, threat, method, time_limit=limit))
            note = f"{proof.certified.sum()} proved of {len(y)} in {ours:.1f} s, against {proved} in {seconds:.1f} s"
            report(f"{name}, {method}, speed / auto_LiRPA", seconds / ours, note=note)
