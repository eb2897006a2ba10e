"""`kerascov demo`: the whole loop, written against the public API."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from rich.console import Console

import kerascov as kc
from kerascov._src.cli import options, output
from kerascov._src.cli.options import option
from kerascov._src.core.storage import atomic

_CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
_TRAINING_IMAGES = 6500  # the other 500 validate
_BATCH, _EPOCHS = 50, 6


def demo(
    out: Annotated[Path, option("A folder for the model and report."), output.Output()] = Path("demo-output"),
    quick: Annotated[bool, option("Check the installation on a tenth of the data.", flags="--quick")] = False,
    seed: options.Seed = 0,
) -> None:
    """Train, audit, repair, compare, prove and monitor a LeNet, offline on a Fashion-MNIST sample."""
    for path in (out / "hardened.keras", out / "report.html"):
        output.writes(path, [path.suffix])
    started = time.perf_counter()
    steps = _Demo(Console(highlight=False, markup=False, stderr=output.as_json), seed, 0.1 if quick else 1.0)
    model = steps.train()
    audit = steps.audit(model)
    hardened = steps.repair(model, audit)
    with atomic(saved := output.destination(out / "hardened.keras")) as draft:
        hardened.save(draft)
    report = steps.compare(model, hardened, audit).save(output.destination(out / "report.html"))
    steps.prove(model, hardened)
    steps.monitor(hardened)
    seconds = time.perf_counter() - started
    text = f"Wrote {saved} and {report} after {seconds:.0f} s."
    output.finish({**steps.figures, "model": saved, "report": report, "seconds": seconds}, text)


class _Demo:
    """Each step prints what it finds, and adds it to `figures`."""

    def __init__(self, console: Any, seed: int, size: float) -> None:
        self._console, self._seed, self._size = console, seed, size
        self._threat = kc.threats.Corruptions("darkness", severities=[4, 5])
        (x, y), test = kc.zoo.fashion_mnist_sample()
        self._validation = x[_TRAINING_IMAGES:], y[_TRAINING_IMAGES:]  # with fewer, no gain is beyond chance
        parts = (x[:_TRAINING_IMAGES], y[:_TRAINING_IMAGES]), test
        self._train, self._test = ((x[: self._some(len(x))], y[: self._some(len(y))]) for x, y in parts)
        self.figures: dict[str, Any] = {"before": {}, "after": {}}

    def _some(self, count: int) -> int:
        return round(self._size * count)

    def _change(self, name: str, before: float, after: float) -> None:
        self.figures["before"][name], self.figures["after"][name] = before, after
        self._console.print(f"{name.replace('_', ' ').capitalize()}: {before:.1%} before, and {after:.1%} after.")

    def _audited(self, model: Any, name: str) -> Any:
        plan = {
            "attacked": self._some(200),
            "curve": self._some(100),
            "fuzz": 0,
            "effort": 0,
            "checks": 0,
            "certified": 0,
        }
        settings: dict[str, Any] = {"plan": plan, "class_names": _CLASSES, "time_limit": None, "seed": self._seed}
        return kc.audit(model, *self._test, self._threat, name=name, **settings)

    def train(self) -> Any:
        import keras

        self._console.rule(f"1. Train LeNet-5 on {len(self._train[0]):,} Fashion-MNIST images, and watch coverage")
        keras.utils.set_random_seed(self._seed)
        model = kc.zoo.lenet(5)
        # At a constant rate, the last few batches decide which of the similar classes the model favours.
        rate = keras.optimizers.schedules.CosineDecay(4e-3, _EPOCHS * len(self._train[0]) // _BATCH)
        model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
        callbacks = [kc.callbacks.Coverage()]
        logs = model.fit(*self._train, batch_size=_BATCH, epochs=_EPOCHS, callbacks=callbacks, verbose=0).history
        for epoch, (accuracy, coverage) in enumerate(zip(logs["accuracy"], logs["nc"], strict=True), 1):
            self._console.print(f"Epoch {epoch}: accuracy {accuracy:.1%}, neuron coverage {coverage:.1%}.")
        self.figures["neuron_coverage"] = logs["nc"]
        return model

    def audit(self, model: Any) -> Any:
        self._console.rule("2. Audit it on dark images")
        audit = self._audited(model, "LeNet-5")
        self._console.print(audit.verdict)
        return audit

    def repair(self, model: Any, audit: Any) -> Any:
        self._console.rule("3. Repair what the audit found, in a copy")
        effort: dict[str, Any] = {"rounds": 1, "updates": max(self._some(300), 40), "seeds": self._some(250)}
        if self._size < 1:  # the quick model's classes swing by themselves
            effort["max_class_drop"] = 1.0
        done = kc.harden(model, self._train, self._validation, audit, seed=self._seed, **effort)
        self._console.print(done.verdict)
        return done.model

    def compare(self, model: Any, hardened: Any, audit: Any) -> Any:
        """Returns the report, which has the audits of both."""
        self._console.rule(f"4. Compare the two class by class, on {len(self._test[0]):,} unseen images")
        change = kc.compare(model, hardened, *self._test, self._threat, class_names=_CLASSES, seed=self._seed)
        overall = change.to_frame().set_index(["class", "under"]).loc["all"]
        for name, under in (("clean_accuracy", "clean"), ("robust_accuracy", "corruptions")):
            self._change(name, overall.old[under], overall.new[under])
        self._console.print(f"{change.verdict}\nThe comparison's status is {change.status!r}.")
        self.figures["comparison"] = change.status
        return audit.compare(self._audited(hardened, "hardened LeNet-5"))

    def prove(self, *models: Any) -> None:
        threat, (x, y) = kc.Threat(eps=2 / 255), (part[: self._some(20)] for part in self._test)
        self._console.rule(f"5. Prove, for {len(x)} images, that no change of 2 grey levels breaks them")
        self._change(
            "certified_accuracy", *(kc.certify(one, x, y, threat, "crown").certified_accuracy for one in models)
        )

    def monitor(self, model: Any) -> None:
        self._console.rule("6. Estimate the accuracy on requests that have no labels")
        monitor, (x, y) = kc.serving.Monitor(model, *self._validation, seed=self._seed), self._test
        noise = np.random.default_rng(self._seed).normal(0, 0.4, x.shape).astype(x.dtype)
        for name, requests in (("clean", x), ("noisy", np.clip(x + noise, 0, 1))):
            found, truth = monitor.estimate(requests), np.mean(model.predict(requests, verbose=0).argmax(axis=1) == y)
            low, high = found.interval
            self._console.print(
                f"On {name} requests it estimates {found.accuracy:.1%} ({low:.1%} to {high:.1%}): {found.status}. "
                f"Their labels give {truth:.1%}."
            )
            self.figures[f"{name}_requests"] = output.picked(found, "accuracy", "interval", "status") | {"truth": truth}
