"""`kerascov demo`: the whole loop, written against the public API."""

import time
from pathlib import Path
from typing import Any

import keras
from rich.console import Console
from rich.table import Table

from kerascov import attacks, fuzzing, zoo
from kerascov._src.cli import paths
from kerascov._src.core.storage import atomic
from kerascov._src.problem.threats.corruptions import Corruptions
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.report.audit import audit
from kerascov._src.search.certification.certify import certify
from kerascov._src.search.evaluation.evaluate import evaluate
from kerascov._src.search.evaluation.sweep import sweep
from kerascov._src.train.harden import harden

_CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
_TRAINING_IMAGES = 6500  # the other 500 validate
_THREAT, _PROVED = Threat(eps=0.1), Threat(eps=0.02)


def run(folder: Path, seed: int, size: float, to_stderr: bool) -> dict[str, Any]:
    started, demo = time.perf_counter(), _Demo(Console(highlight=False, stderr=to_stderr), seed, size)
    model = demo.train()
    natural = demo.mend_natural_failure(model)
    hardened, attacked = demo.mend_attack(model)
    with atomic(saved := paths.destination(folder / "hardened.keras")) as draft:
        hardened.save(draft)
    proved = demo.prove(model, hardened)
    figures = zip(("before", "after"), natural, attacked, proved, strict=True)
    return {
        **{when: first | second | third for when, first, second, third in figures},
        "model": saved,
        "report": demo.report(model, hardened).save(paths.destination(folder / "report.html")),
        "seconds": time.perf_counter() - started,
    }


class _Demo:
    """Each step prints what it finds. Its figures are for the model before and after."""

    def __init__(self, console: Console, seed: int, size: float) -> None:
        self._console, self._seed, self._size = console, seed, size
        (x, y), test = zoo.fashion_mnist_sample()
        parts = (x[:_TRAINING_IMAGES], y[:_TRAINING_IMAGES]), (x[_TRAINING_IMAGES:], y[_TRAINING_IMAGES:]), test
        self._train, self._validation, self._test = (
            (x[: self._some(len(x))], y[: self._some(len(y))]) for x, y in parts
        )

    def _some(self, count: int) -> int:
        return round(self._size * count)

    def _table(self, inputs: int, rows: dict[str, list[Any]]) -> None:
        table = Table("", "Before", "After", title=f"On {inputs:,} unseen images")
        for name, cells in rows.items():
            table.add_row(name, *(cell if isinstance(cell, str) else f"{cell:.1%}" for cell in cells))
        self._console.print(table)

    def train(self) -> keras.Model:
        self._console.rule(f"1. Train LeNet-5 on {len(self._train[0]):,} Fashion-MNIST images")
        keras.utils.set_random_seed(self._seed)
        model = zoo.lenet(5)
        model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
        model.fit(*self._train, batch_size=50, epochs=4, verbose=0)
        return model

    def mend_natural_failure(self, model: keras.Model) -> list[dict[str, float]]:
        self._console.rule("2. Find a failure that needs no attacker, and repair it in a copy")
        fading = Corruptions(["darkness", "contrast"], severities=[3, 5])
        effort: dict[str, Any] = {
            "rounds": 1,
            "updates": self._some(100),
            "seeds": self._some(100),
            "max_class_drop": 0.3,
        }
        steady = harden(model, self._train, self._validation, fading, seed=self._seed, **effort).model
        swept = [sweep(one, *self._test, fading) for one in (model, steady)]
        rows = {"Clean": [one.clean_accuracy for one in swept]}
        rows |= {str(name): [one.accuracy[at] for one in swept] for at, name in enumerate(swept[0].variations)}
        self._table(swept[0].inputs, rows)
        return [{"corrupted_accuracy": one.mean_accuracy} for one in swept]

    def mend_attack(self, model: keras.Model) -> tuple[keras.Model, list[dict[str, float]]]:
        self._console.rule(f"3. Harden against an attacker within L∞ {_THREAT.eps:g}")
        effort: dict[str, Any] = {
            "rounds": 3,
            "updates": max(self._some(300), 40),
            "max_class_drop": 0.3,  # a shirt under this much noise is a T-shirt or a coat
            "seeds": self._some(250),
            "cases": 100,
        }
        if self._size < 1:  # on 50 validation images, accuracy swings by more than the usual limit
            effort["max_clean_drop"] = 0.4
        fuzzer = fuzzing.FOLFuzz(_THREAT)
        hardened = harden(
            model, self._train, self._validation, _THREAT, generator=fuzzer, seed=self._seed, **effort
        ).model
        self._console.rule("4. Verify with a fresh attack: PGD, 40 steps")
        found = [
            evaluate(one, *self._test, _THREAT, attacks.PGD(_THREAT), seed=self._seed) for one in (model, hardened)
        ]
        worst = (min(one.clean_per_class.items(), key=lambda pair: pair[1]) for one in found)
        rows: dict[str, list[Any]] = {
            "Clean accuracy": [one.clean_accuracy for one in found],
            "Robust accuracy": [one.robust_accuracy for one in found],
            "Worst class, clean": [f"{share:.0%} ({_CLASSES[label]})" for label, share in worst],
        }
        self._table(found[0].inputs, rows)
        for message in found[1].warnings:
            self._console.print(f"Warning: {message}", markup=False)
        return hardened, [{name: getattr(one, name) for name in ("clean_accuracy", "robust_accuracy")} for one in found]

    def prove(self, *models: keras.Model) -> list[dict[str, float]]:
        self._console.rule(f"5. Prove, by bounds, that no change within L∞ {_PROVED.eps:g} can break an input")
        x, y = (part[: self._some(20)] for part in self._test)
        shares = [certify(one, x, y, _PROVED, "crown").certified_accuracy for one in models]
        self._table(len(x), {"Certified accuracy": shares})
        return [{"certified_accuracy": share} for share in shares]

    def report(self, *models: keras.Model) -> Any:
        self._console.rule("6. Audit both models briefly, for the report")
        plan = {"attacked": self._some(200), "curve": self._some(100), "fuzz": 0, "effort": 0, "checks": 0}
        before, after = (
            audit(
                one, *self._test, _THREAT, name=name, plan=plan, class_names=_CLASSES, time_limit=None, seed=self._seed
            )
            for one, name in zip(models, ("LeNet-5", "hardened LeNet-5"), strict=True)
        )
        return before.compare(after)
