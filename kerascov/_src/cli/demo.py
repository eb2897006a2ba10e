"""`kerascov demo`: the whole loop, written against the public API."""

import functools
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

import kerascov as kc
from kerascov._src.cli import options, output
from kerascov._src.core.storage import atomic

_CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
_TRAINING_IMAGES = 6500  # the other 500 validate


def demo(
    out: Annotated[Path, typer.Option(help="A folder for the model and report."), output.Output()] = Path(
        "demo-output"
    ),
    quick: Annotated[bool, typer.Option("--quick", help="Check the installation on a tenth of the data.")] = False,
    seed: options.Seed = 0,
) -> None:
    """Train a LeNet on the packaged Fashion-MNIST sample, break it, repair it and prove the repair. Offline."""
    for path in (out / "hardened.keras", out / "report.html"):
        output.writes(path, [path.suffix])
    started = time.perf_counter()
    steps = _Demo(Console(highlight=False, stderr=output.as_json), seed, 0.1 if quick else 1.0)
    model = steps.train()
    natural = steps.mend_natural_failure(model)
    hardened, attacked = steps.mend_attack(model)
    with atomic(saved := output.destination(out / "hardened.keras")) as draft:
        hardened.save(draft)
    parts = zip(("before", "after"), natural, attacked, steps.prove(model, hardened), strict=True)
    figures = {when: first | second | third for when, first, second, third in parts}
    report = steps.report(model, hardened).save(output.destination(out / "report.html"))
    seconds = time.perf_counter() - started
    text = f"Wrote {saved} and {report} after {seconds:.0f} s."
    output.finish({**figures, "model": saved, "report": report, "seconds": seconds}, text)


class _Demo:
    """Each step prints what it finds. Its figures are for the model before and after."""

    def __init__(self, console: Any, seed: int, size: float) -> None:
        self._console, self._seed, self._size = console, seed, size
        self._threat, self._proved = kc.Threat(eps=0.1), kc.Threat(eps=0.02)
        (x, y), test = kc.zoo.fashion_mnist_sample()
        self._validation = x[_TRAINING_IMAGES:], y[_TRAINING_IMAGES:]  # with fewer, no gain is beyond chance
        parts = (x[:_TRAINING_IMAGES], y[:_TRAINING_IMAGES]), test
        self._train, self._test = ((x[: self._some(len(x))], y[: self._some(len(y))]) for x, y in parts)

    def _some(self, count: int) -> int:
        return round(self._size * count)

    def _table(self, inputs: int, rows: dict[str, list[Any]]) -> None:
        table = Table("", "Before", "After", title=f"On {inputs:,} unseen images")
        for name, cells in rows.items():
            table.add_row(name, *(cell if isinstance(cell, str) else f"{cell:.1%}" for cell in cells))
        self._console.print(table)

    def _hardened(self, model: Any, threat: Any, **effort: Any) -> Any:
        # A shirt under this much noise is a T-shirt or a coat, and the quick model's classes swing by themselves.
        effort["max_class_drop"] = 0.3 if self._size == 1 else 1.0
        effort["class_names"] = _CLASSES
        return kc.harden(model, self._train, self._validation, threat, seed=self._seed, **effort).model

    def train(self) -> Any:
        import keras

        self._console.rule(f"1. Train LeNet-5 on {len(self._train[0]):,} Fashion-MNIST images")
        keras.utils.set_random_seed(self._seed)
        model = kc.zoo.lenet(5)
        model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
        model.fit(*self._train, batch_size=50, epochs=4, verbose=0)
        return model

    def mend_natural_failure(self, model: Any) -> list[dict[str, float]]:
        self._console.rule("2. Find a failure that needs no attacker, and repair it in a copy")
        fading = kc.threats.Corruptions(["darkness", "contrast"], severities=[3, 5])
        steady = self._hardened(model, fading, rounds=1, updates=self._some(100), seeds=self._some(100))
        swept = [kc.sweep(one, *self._test, fading) for one in (model, steady)]
        rows = {"Clean": [one.clean_accuracy for one in swept]}
        rows |= {str(name): [one.accuracy[at] for one in swept] for at, name in enumerate(swept[0].variations)}
        self._table(swept[0].inputs, rows)
        return [{"corrupted_accuracy": one.mean_accuracy} for one in swept]

    def mend_attack(self, model: Any) -> tuple[Any, list[dict[str, float]]]:
        self._console.rule(f"3. Harden against an attacker within L∞ {self._threat.eps:g}")
        effort: dict[str, Any] = {"updates": max(self._some(300), 40), "seeds": self._some(250), "cases": 100}
        hardened = self._hardened(model, self._threat, rounds=3, generator=kc.fuzzing.FOLFuzz(self._threat), **effort)
        self._console.rule("4. Verify with a fresh attack: PGD, 40 steps")
        found = [
            kc.evaluate(one, *self._test, self._threat, kc.attacks.PGD(self._threat), seed=self._seed)
            for one in (model, hardened)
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
        return hardened, [output.picked(one, "clean_accuracy", "robust_accuracy") for one in found]

    def prove(self, *models: Any) -> list[dict[str, float]]:
        self._console.rule(f"5. Prove, by bounds, that no change within L∞ {self._proved.eps:g} can break an input")
        x, y = (part[: self._some(20)] for part in self._test)
        shares = [kc.certify(one, x, y, self._proved, "crown").certified_accuracy for one in models]
        self._table(len(x), {"Certified accuracy": shares})
        return [{"certified_accuracy": share} for share in shares]

    def report(self, *models: Any) -> Any:
        self._console.rule("6. Audit both models briefly, for the report")
        plan = {"attacked": self._some(200), "curve": self._some(100), "fuzz": 0, "effort": 0, "checks": 0}
        audit = functools.partial(kc.audit, plan=plan, class_names=_CLASSES, time_limit=None, seed=self._seed)
        named = zip(models, ("LeNet-5", "hardened LeNet-5"), strict=True)
        before, after = (audit(one, *self._test, self._threat, name=name) for one, name in named)
        return before.compare(after)
