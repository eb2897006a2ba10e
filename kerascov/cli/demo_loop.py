"""`kerascov demo`: the whole loop, written against the public API."""

import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from rich.console import Console
from rich.table import Table

from kerascov import attacks, callbacks, coverage, fuzzing, selection, zoo
from kerascov.core.storage import atomic
from kerascov.evaluation import evaluate
from kerascov.report import audit
from kerascov.threats.lp import Threat
from kerascov.training import harden

_CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
_TRAINING_IMAGES = 6500  # the other 500 validate


def run(folder: Path, seed: int, size: float, to_stderr: bool) -> dict[str, Any]:
    started, console, threat = time.perf_counter(), Console(highlight=False, stderr=to_stderr), Threat(eps=0.1)
    keras.utils.set_random_seed(seed)
    (images, labels), test = zoo.fashion_mnist_sample()
    (x, y), validation, (x_test, y_test) = (
        tuple(array[: round(size * len(array))] for array in part)
        for part in (
            (images[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES]),
            (images[_TRAINING_IMAGES:], labels[_TRAINING_IMAGES:]),
            test,
        )
    )

    console.rule(f"1. Train LeNet-5 on {len(x):,} Fashion-MNIST images")
    model = zoo.lenet(5)
    model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])

    def show(epoch: int, logs: dict[str, float]) -> None:
        console.print(
            f"epoch {epoch + 1}  accuracy {logs['accuracy']:.1%}  robust accuracy {logs['robust_accuracy']:.1%}  "
            f"NC {logs['nc']:.2f}  KMNC {logs['kmnc']:.2f}"
        )

    watchers = [
        callbacks.Coverage(validation[0], reference=x[:1000]),
        callbacks.Robustness(validation, threat, seed=seed),
        keras.callbacks.LambdaCallback(on_epoch_end=show),
    ]
    model.fit(x, y, batch_size=50, epochs=4, callbacks=watchers, verbose=0)

    console.rule(f"2. Fuzz and select, within L∞ {threat.eps:g}")
    fuzzer = fuzzing.FOLFuzz(threat)
    cases = fuzzer(model, x[:500], y[:500], budget=round(size * 10_000), seed=seed)
    console.print(f"FOL-Fuzz tried {cases.tried:,} candidates and found {len(cases):,} that fail.")
    if len(cases):
        chosen = selection.select(model, cases, min(100, len(cases)), by="fol", strategy="be_st", threat=threat)
        console.print(
            f"BE-ST picks {len(chosen)} of them, with FOL from {chosen.scores.min():.2g} to {chosen.scores.max():.2g}."
        )

    console.rule("3. Harden: fuzz, select, retrain and attack afresh, in rounds")
    effort: dict[str, Any] = {
        "rounds": 3,
        "updates": round(size * 400),
        "max_class_drop": 0.3,  # a shirt under this much noise is a T-shirt or a coat
        "seeds": round(size * 250),
        "cases": 100,
    }
    done = harden(model, (x, y), validation, threat, generator=fuzzer, seed=seed, **effort)
    rounds = Table(
        "Round",
        "Clean",
        "Static",
        "Robust",
        "NC",
        "Median FOL",
        title=f"On {len(validation[1])} validation images",
    )
    for row in done.history:
        shares = (f"{share:.1%}" for share in (row.clean_accuracy, row.static_accuracy, row.robust_accuracy))
        rounds.add_row(str(row.round), *shares, f"{row.coverage['nc']:.2f}", f"{np.median(row.fol):.2f}")
    console.print(rounds)

    console.rule("4. Verify with a fresh attack: PGD-40, three restarts")
    attack, models = attacks.PGD(threat, steps=40, restarts=3), (model, done.model)
    results = [evaluate(m, x_test, y_test, threat, [attack], seed=seed, verbose=True) for m in models]
    table = Table("", "Before", "After", title=f"On {len(x_test):,} unseen images")
    table.add_row("Clean accuracy", *(f"{result.clean_accuracy:.1%}" for result in results))
    table.add_row(f"Robust accuracy, L∞ {threat.eps:g}", *(f"{result.robust_accuracy:.1%}" for result in results))
    worst = (min(result.clean_per_class.items(), key=lambda pair: pair[1]) for result in results)
    table.add_row("Worst class, clean", *(f"{share:.0%} ({_CLASSES[label]})" for label, share in worst))
    table.add_row("Neuron coverage (not a score)", *(f"{coverage.measure(m, x_test)['nc']:.2f}" for m in models))
    console.print(table)
    for message in results[1].warnings:
        console.print(f"Warning: {message}", markup=False)
    with atomic(folder / "hardened.keras") as draft:
        done.model.save(draft)

    console.rule("5. Audit both models briefly, for the report")
    sizes = {"attacked": 200, "curve": 100, "fuzz": 0, "reference": 2000}
    options: dict[str, Any] = {
        "plan": {part: round(size * count) for part, count in sizes.items()} | {"effort": 0, "checks": 0},
        "class_names": _CLASSES,
        "reference": x,
        "time_limit": None,
        "seed": seed,
    }
    before, after = (
        audit(one, x_test, y_test, threat, name=name, **options)
        for one, name in zip(models, ("LeNet-5", "hardened LeNet-5"), strict=True)
    )
    names = ("clean_accuracy", "robust_accuracy")
    return {
        **{
            when: {name: getattr(r, name) for name in names}
            for when, r in zip(("before", "after"), results, strict=True)
        },
        "model": folder / "hardened.keras",
        "report": before.compare(after).save(folder / "report.html"),
        "seconds": time.perf_counter() - started,
    }
