"""Each public call, callback and command over the same passes in plain Keras, and how their work grows.

The networks here serve nothing else, and their data is packaged or drawn at random.
"""

import contextlib
import ctypes
import gc
import io
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

import kerascov as kc
from benchmarks.common import report
from benchmarks.scaling import private_bytes, with_peak
from kerascov.cli import app

BALL, TINY = kc.Threat(0.02), kc.Threat(1e-5)  # nearly all inputs survive the second, so the work is known
LOSS = "sparse_categorical_crossentropy"
PLAN = {"attacked": 100, "curve": 20, "fuzz": 200, "effort": 1, "checks": 0, "certified": 0}
NEVER_WARM = "harden", "serving.export"  # each call traces a new copy of the model
NOISE = 20e6  # bytes of memory that the allocator may or may not have at hand


def processor_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def dense(shape, classes=10, hidden=(64, 64)):
    stack = layers.Flatten(), *(layers.Dense(units, "relu") for units in hidden), layers.Dense(classes, "softmax")
    return compiled(keras.Input(shape), *stack)


def convolutional(shape):
    stack = [keras.Input(shape)]
    for filters in (24, 48, 96):
        stack += [layers.Conv2D(filters, 3, 2, "same"), layers.BatchNormalization(momentum=0.8), layers.ReLU()]
    return compiled(*stack, layers.Flatten(), layers.Dense(10, "softmax"))


def compiled(*stack):
    model = keras.Sequential(stack)
    model.compile("adam", LOSS)
    return model


def calls(model, x, y, train, folder):
    """name: the work, or (the work, its forward passes, its gradients) if its result has no cost."""
    attacks, fuzzing, n = kc.attacks, kc.fuzzing, len(x)
    few, fewer, other = (x[:100], y[:100]), (x[:10], y[:10]), keras.models.clone_model(model)
    other.set_weights([0.9 * weights for weights in model.get_weights()])
    moved, tracker, aeg = BALL.sample(x), kc.coverage.Tracker(model).adapt(x).update(x), kc.generative.AEG(x.shape[1:])
    methods = {
        "FGSM": attacks.FGSM(BALL),
        "BIM": attacks.BIM(BALL),
        "PGD": attacks.PGD(BALL),
        "APGD": attacks.APGD(BALL, 40),
        "CoveragePreservingPGD": attacks.CoveragePreservingPGD(BALL, tracker, 10, weights=(1,)),
        "Square": attacks.Square(BALL, 100),
        "RandomSearch": attacks.RandomSearch(BALL, 100),
        "RandomDraws": attacks.RandomDraws(BALL),
        "Exhaustive": attacks.Exhaustive(kc.threats.Occlusion()),
        "FMN": attacks.FMN(steps=20),
        "CW": attacks.CW(steps=20, rounds=2),
        "JSMA": attacks.JSMA(gamma=0.03),
    }
    fuzzers = {
        "FOLFuzz": fuzzing.FOLFuzz(BALL),
        "DLFuzz": fuzzing.DLFuzz(BALL),
        "ADAPT": fuzzing.ADAPT(BALL),
        "DeepXplore": fuzzing.DeepXplore([other], constraint="light"),
        "DeepHunter": fuzzing.DeepHunter(),
        "CAGFuzz": fuzzing.CAGFuzz(aeg, filter=kc.generative.DeepFeatureFilter(other)),
        "MutationFuzzer": fuzzing.MutationFuzzer(lambda rows, rng: rows * rng.random((len(rows), 1, 1, 1))),
        "RandomNoise": fuzzing.RandomNoise(BALL),
    }
    return {
        "activations": (lambda: kc.activations(model, x), n, 0),
        "coverage.measure": lambda: kc.coverage.measure(model, x, moved),
        "coverage.cam": (lambda: kc.coverage.cam(tracker.profiles(x, "kmnc")), n, 0),
        "surprise.score": (lambda: kc.surprise.score(model, moved, x), 2 * n, 0),
        "selection.select": (lambda: kc.selection.select(model, x, 100), n, 0),
        "selection.fol": (lambda: kc.selection.fol(model, moved, y, BALL, x0=x), n, n),
        "metrics.attack": (lambda: kc.metrics.attack(model, moved, (y + 1) % 10, x), 4 * n, 0),
        "metrics.defence": (lambda: kc.metrics.defence(model, other, x, y), 2 * n, 0),
        "metrics.clever": lambda: kc.metrics.clever(model, x[:2], batches=10, samples=32),
        "metrics.lipschitz": (lambda: kc.metrics.lipschitz(model), 0, 0),
        "evaluate, quick": lambda: kc.evaluate(model, *few, BALL, "quick"),
        "evaluate, standard": lambda: kc.evaluate(model, *fewer, BALL),
        "robustness_curve": lambda: kc.robustness_curve(model, *few, BALL, [0.01, 0.04], "quick"),
        "certify": lambda: kc.certify(model, *fewer, kc.Threat(0.002)),
        "sweep": lambda: kc.sweep(model, *few, kc.threats.Corruptions(severities=(3,))),
        "audit": lambda: kc.audit(model, x, y, BALL, plan=PLAN, time_limit=None),
        "compare": lambda: kc.compare(model, other, *few, BALL),
        "harden": lambda: kc.harden(model, train, few, BALL, rounds=1, updates=10, cases=50, verbose=False),
        "serving.guard": (lambda: kc.serving.guard(model, x), n, 0),
        "serving.export": (lambda: kc.serving.export(model, folder / "exported"), 0, 0),
        "serving.check": (lambda: kc.serving.check(model, x, folder / "served"), 2 * n, 0),
        "serving.diagnose": (lambda: kc.serving.diagnose(x, 255 * x, model), 0, 0),
        **{f"attacks.{name}": lambda one=one: one(model, *few) for name, one in methods.items()},
        **{
            f"fuzzing.{name}": lambda one=one: one(model, *few, budget=1000, verbose=False)
            for name, one in fuzzers.items()
        },
    }


def commands(folder):
    model, data, few = (str(folder / name) for name in ("model.keras", "data.npz", "few.npz"))
    eps, plan = "--eps=0.02", ",".join(f"{part}={size}" for part, size in PLAN.items())
    return {
        "select": [model, data],
        "audit": [model, data, eps, "--threat=linf", f"--plan={plan}", f"--out={folder}/audit.html"],
        "compare": [model, model, few, eps],
        "certify": [model, few, "--eps=0.002", "--inputs=10"],
        "sweep": [model, few, "--threat=occlusion"],
        "fuzz": [model, few, eps, "--budget=1000", f"--out={folder}/findings.npz"],
        "harden": [model, data, eps, "--rounds=1", "--updates=10", f"--out={folder}/hardened.keras"],
        "train-aeg": [few, "--epochs=1", f"--out={folder}/aeg.keras"],
        "export": [model, f"{folder}/by_command"],
        "check-serving": [model, data, f"{folder}/served"],
    }


def sized(axis, size):
    """name: the work, on a problem that has so many of `axis` and is otherwise the same."""
    rng, counts = np.random.default_rng(0), {"rows": 200, "columns": 40, "classes": 10, axis: size}
    if axis == "words":
        words = ["".join(letters) for letters in rng.choice(list("aeioustrnl"), (500, 6))]
        bag = layers.TextVectorization(vocabulary=sorted(set(words)), output_mode="multi_hot")
        lead = keras.initializers.Constant([20, 0])
        model = compiled(keras.Input((), dtype="string"), bag, layers.Dense(2, bias_initializer=lead))
        texts = np.array([" ".join(row) for row in rng.choice(words, (4, size))], object)
        return {"evaluate, Text": lambda: kc.evaluate(model, texts, [0] * 4, kc.threats.Text(), "quick")}
    shape = (round(size**0.5),) * 2 + (1,) if axis == "pixels" else (counts["columns"],)
    model = convolutional(shape) if axis == "pixels" else dense(shape, counts["classes"])
    x = rng.random((32 if axis == "pixels" else counts["rows"], *shape), "float32")
    y = keras.ops.convert_to_numpy(model(x)).argmax(axis=1)
    works = {
        "evaluate": lambda: kc.evaluate(model, x, y, TINY, "quick"),
        "coverage": lambda: kc.coverage.measure(model, x, x),
        "FOLFuzz": lambda: kc.fuzzing.FOLFuzz(TINY)(model, x, y, budget=3 * len(x), verbose=False),
    }
    if axis == "pixels":
        return works | {"sweep": lambda: kc.sweep(model, x, y, kc.threats.Corruptions(severities=(3,)))}
    frame, some = pd.DataFrame(x), slice(len(x) // 10)
    return works | {
        "certify": lambda: kc.certify(model, x, y, TINY),
        "evaluate, Table": lambda: kc.evaluate(model, frame[some], y[some], kc.threats.Table(frame, 1e-4), "quick"),
    }


class Epochs(keras.callbacks.Callback):
    """Listed last, so that an epoch includes the other callbacks."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.ends = clock, [clock()]

    def on_epoch_end(self, epoch, logs=None):
        self.ends.append(self.clock())


class Bench:
    def __init__(self, words):
        self.clock = processor_seconds if "cpu" in words else time.perf_counter
        self.words = [word for word in words if word != "cpu"]
        self.rows = 0

    def wants(self, label):
        return not self.words or any(all(part in label for part in word.split("+")) for word in self.words)

    def timed(self, work):
        start, result = self.clock(), work()
        return self.clock() - start, result

    def usual(self, work, least=0.2):
        """The median of runs that last so many seconds together."""
        runs = [self.timed(work)[0]]
        while sum(runs) < least:
            runs.append(self.timed(work)[0])
        return statistics.median(runs)

    def show(self, label, cold, warm, plain, at_most=None, note=""):
        self.rows += 1
        note = (f"cold {cold:.2f} s, " if cold else "") + f"{'warm ' * bool(cold)}{warm:.3f} s{note}"
        if plain:
            report(label, warm / plain, at_most=at_most, note=f"{note}, plain {plain:.3f} s")
        else:
            print(f"{label:<102} {note}", flush=True)

    def problem(self, size, folder):
        (images, labels), (x, y) = kc.zoo.fashion_mnist_sample()
        if size == "small":
            images, x = images[:, 2:26:2, 2:26:2], x[:, 2:26:2, 2:26:2]
        else:
            images, labels = images[:2000], labels[:2000]
        self.build, self.data = lambda: (dense if size == "small" else convolutional)(x.shape[1:]), (images, labels)
        model = self.build()
        model.fit(images, labels, epochs=2, verbose=0)
        batch, total = tf.constant(x[:256]), lambda rows: tf.reduce_sum(model(rows, training=False)[:, 0])
        passes = [total, lambda rows: tf.gradients(total(rows), rows)[0]]
        passes = [tf.function(one, autograph=False).get_concrete_function(batch) for one in passes]
        for one in passes:
            one(batch)

        def plain(forward, backward):
            """Timed anew for each row, so that a machine that slows down slows both sides."""
            each = [self.usual(lambda one=one: one(batch).numpy(), 0.05) / 256 for one in passes]
            return each[0] * max(forward - backward, 0) + each[1] * backward

        if self.wants(f"{size}: call serving.check") or self.wants(f"{size}: command check-serving"):
            kc.serving.export(model, folder / "served")
        for name, entry in calls(model, x, y, self.data, folder).items():
            if self.wants(label := f"{size}: call {name}"):
                work, *counts = entry if isinstance(entry, tuple) else (entry,)
                kc.clear_cache()
                cold, result = self.timed(work)
                cold, warm = (None, cold) if name in NEVER_WARM else (cold, self.usual(work))
                self.show(label, cold, warm, plain(*(counts or (result.cost.forward, result.cost.backward))))
        self.training(size, model, x, y)
        model.save(folder / "model.keras")
        np.savez(folder / "data.npz", x=x, y=y)
        np.savez(folder / "few.npz", x=x[:100], y=y[:100])
        self.commands(size, folder, plain)

    def commands(self, size, folder, plain):
        """A command loads its model anew, so it is never warm. Starting Python is the same for all, and timed once."""
        for name, arguments in commands(folder).items():
            # The generator takes long to trace, and has nothing to do with the model.
            if self.wants(label := f"{size}: command {name}") and (size, name) != ("large", "train-aeg"):
                with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
                    seconds, code = self.timed(
                        lambda line=[name, *arguments, "--json"]: app(line, standalone_mode=False)
                    )
                if code:
                    raise RuntimeError(f"kerascov {name} exited with {code}: {printed.getvalue()}")
                cost = json.loads(printed.getvalue()).get("cost")
                self.show(label, None, seconds, cost and plain(cost["forward"], cost["backward"]))
        if self.wants(label := f"{size}: command select, in a new process, over load and predict"):
            model, data = commands(folder)["select"]
            script = f"import keras, numpy; keras.saving.load_model({model!r}).predict(numpy.load({data!r})['x'])"
            ours, theirs = (
                self.timed(lambda line=line: subprocess.run([sys.executable, *line], check=True, capture_output=True))[
                    0
                ]
                for line in (["-m", "kerascov", "select", model, data], ["-c", script])
            )
            self.show(label, None, ours, theirs)

    def epochs(self, model, *data, callbacks=(), count=4):
        """(the first epoch with all that goes before it, the median of the others)."""
        timer = Epochs(self.clock)
        model.fit(*data, epochs=count, callbacks=[*callbacks, timer], verbose=0)
        first, *others = np.diff(timer.ends)
        return first, statistics.median(others)

    def training(self, size, model, x, y):
        def watched(callback):
            return self.epochs(self.build(), *self.data, callbacks=[callback])

        def selected():
            feed = kc.callbacks.Selection((BALL.sample(x), y), 100)
            return self.epochs(self.build(), feed.mix(self.data), callbacks=[feed])

        def adversarial():
            trainer = kc.AdversarialTraining(self.build(), BALL, steps=3, warmup=0)
            trainer.compile()
            return self.epochs(trainer, *self.data, count=2)

        small = size == "small"
        works = {
            "Coverage": (lambda: watched(kc.callbacks.Coverage()), 1.2 if small else None),
            "Robustness": (lambda: watched(kc.callbacks.Robustness((x[:500], y[:500]), BALL)), 1.5 if small else None),
            "Selection": (selected, None),
            "AdversarialTraining, 3 steps": (adversarial, None),
        }
        for name, (work, target) in works.items():
            if self.wants(label := f"{size}: fit with {name}"):
                self.show(label, *work(), self.epochs(self.build(), *self.data, count=3)[1], target)

    def table(self):
        if self.wants(label := "table: fit on 8,000 rows with Robustness on 2,000"):
            x = np.random.default_rng(0).standard_normal((10_000, 12), "float32")
            y, frame = (x[:, :4].sum(axis=1) > x[:, 4] * x[:, 5]).astype(int), pd.DataFrame(x)
            watch = kc.callbacks.Robustness((frame[:2000], y[:2000]), kc.threats.Table(frame, 0.1))
            ours, plain = (self.epochs(dense((12,), 2), x[2000:], y[2000:], callbacks=some) for some in ([watch], []))
            self.show(label, *ours, plain[1], 4, f" for {watch.result.cost.passes:,} passes")

    def growth(self, axis, low):
        sides = [sized(axis, size) for size in (low, 10 * low)]
        for name in sides[0]:
            if self.wants(label := f"growth: {low:,} to {10 * low:,} {axis}, {name}"):
                (short, few, less), (long, many, more) = (self.measured(side[name]) for side in sides)
                self.rows += 1
                note = f"{short:.3f} s, then {long:.3f} s, for {many / few:.1f}x the passes"
                report(f"{label}: time", long / short, at_most=12, note=note)
                note = f"{less / 1e6:.0f} MB more than before, then {more / 1e6:.0f} MB"
                report(f"{label}: memory", max(more, NOISE) / max(less, NOISE), at_most=12, note=note)

    def measured(self, work):
        """(seconds, passes, the most memory that it adds), once it is warm."""
        passes, seconds = work().cost.passes, []
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the run would reuse what the first one freed, unseen
        before = private_bytes()
        peak = with_peak(lambda: seconds.append(self.usual(work)), 0)[1]
        return seconds[0], passes, peak - before


def bench_interfaces(*words):
    """Every interface, or the rows whose label has one of these words, or all the parts of one like `small+fit`.

    With the word `cpu`, processor time is measured, which other work on the machine disturbs less.
    """
    warnings.simplefilter("ignore", kc.KerascovWarning)
    keras.utils.set_random_seed(0)
    bench, groups = Bench([str(word) for word in words]), {"small", "large", "table", "growth"}

    def may_want(group):
        return not bench.words or any(not (groups - {group}) & set(word.split("+")) for word in bench.words)

    for size in filter(may_want, ("small", "large")):
        with tempfile.TemporaryDirectory() as folder:
            bench.problem(size, Path(folder))
    bench.table()
    if may_want("growth"):
        for axis, low in {"rows": 1000, "columns": 100, "classes": 100, "words": 400, "pixels": 1024}.items():
            bench.growth(axis, low)
    if not bench.rows:
        sys.exit(f"No row's label has any of {bench.words}.")
