"""Accuracy without labels, recalibration, what to label, and guards from few rows."""

import warnings

import keras
import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.common import peak_bytes, race, report, timed


def cifar_model(name):
    return kc.load_model(shared.DATA / "models" / f"cifar10_{name}_onepixel.h5")


def corrupted(x, severity):
    for kind in kc.threats.Corruptions.NAMES:
        yield kind, kc.threats.Corruptions(kind, severity, shared.CIFAR_SPACE).sample(x)


def outputs_of(model, x):
    return model.predict(x, batch_size=100, verbose=0)


def summary(title, trials):
    """Of (estimate, true accuracy) pairs."""
    rows = [(one.accuracy, *one.interval, one.required["accuracy"], truth) for one, truth in trials]
    (value, low, high, least, truth), status = np.transpose(rows), np.array([one.status for one, _ in trials])
    false_falls, false_passes = (status == "failed") & (truth >= least), (status == "passed") & (truth < least)
    print(
        f"{title}: mean error {np.abs(value - truth).mean():.1%}, largest {np.abs(value - truth).max():.1%}; inside "
        f"{np.mean((low <= truth) & (truth <= high)):.0%}, width {np.mean(high - low):.1%}; of {len(trials)}, "
        f"{false_falls.sum()} false falls, {false_passes.sum()} false passes, "
        f"{np.sum(status == 'inconclusive')} inconclusive; truth from {truth.min():.0%} to {truth.max():.0%}",
        flush=True,
    )


def five_times(y, common, count, rng):
    weights = np.where(y == common, 5.0, 1.0)
    return rng.choice(len(y), count, replace=False, p=weights / weights.sum())


def long_monitor(*names):
    """2,000 test images calibrate, and others are estimated. Neither model chose a setting."""
    (x, y), rng = shared.cifar10(), np.random.default_rng(0)
    for name in names or ("resnet32", "lenet"):
        model = cifar_model(name)
        clean, labels = outputs_of(model, x), y[2000:3000]
        shifted = {
            (kind, severity): outputs_of(model, images)
            for severity in (2, 5)
            for kind, images in corrupted(x[2000:3000], severity)
        }

        def tried(monitor, kinds=kc.threats.Corruptions.NAMES, shifted=shifted, labels=labels):
            chosen = (found for (kind, _), found in shifted.items() if kind in kinds)
            return [(monitor.estimate(outputs=found), np.mean(found.argmax(1) == labels)) for found in chosen]

        seconds, monitor = timed(lambda model=model: kc.serving.Monitor(model, x[:2000], y[:2000]))
        summary(f"{name}, 16 corruptions (calibrated in {seconds:.0f} s)", tried(monitor))
        halves, unseen = np.array_split(kc.threats.Corruptions.NAMES, 2), []
        for seen, others in (halves, halves[::-1]):
            threat = kc.threats.Corruptions(seen.tolist(), (1, 3, 5), shared.CIFAR_SPACE)
            unseen += tried(kc.serving.Monitor(model, x[:2000], y[:2000], threat), others)
        summary(f"{name}, calibrated on the other eight kinds", unseen)
        summary(f"{name}, from logged outputs alone", tried(kc.serving.Monitor(None, clean[:2000], y[:2000])))
        draws = [2000 + five_times(y[2000:], common, 1000, rng) for common in list(range(10)) * 5]
        pairs = [(monitor.estimate(outputs=clean[rows]), np.mean(clean[rows].argmax(1) == y[rows])) for rows in draws]
        summary(f"{name}, clean with one class five times as common", pairs)


def long_monitor_records():
    """The credit and SMS models, with other shares of the classes and under shifts that the monitor has not tried."""
    from benchmarks import tables

    def tried(model, monitor, x, y):
        found = monitor.estimate(x)
        return found, kc.evaluate(model, x, y, threat, "quick").clean_accuracy if hasattr(x, "iloc") else right(x, y)

    def right(x, y):
        return np.mean((model.predict_on_batch(keras.ops.convert_to_tensor(x.tolist()))[:, 0] > 0.5) == y)

    rng = np.random.default_rng(0)
    model, train, loans, y = tables.credit()
    threat, monitor, loans, y = (
        kc.threats.Table(train, {"age": 0}),
        kc.serving.Monitor(model, loans[:150], y[:150]),
        loans[150:],
        y[150:],
    )
    draws = [five_times(y, common, 80, rng) for common in (0, 1) * 10]
    summary(
        "Credit, one class five times as common", [tried(model, monitor, loans.iloc[rows], y[rows]) for rows in draws]
    )
    shifts = [
        loans.assign(**{name: loans[name] * times})
        for name in ("amount", "months_loan_duration")
        for times in (2, 3, 5)
    ]
    summary(
        "Credit, amounts or durations two to five times as large", [tried(model, monitor, one, y) for one in shifts]
    )
    model, _, validation, (texts, y) = tables.spam()
    monitor, draws = kc.serving.Monitor(model, *validation), [five_times(y, common, 400, rng) for common in (0, 1) * 10]
    summary("SMS, one class five times as common", [tried(model, monitor, texts[rows], y[rows]) for rows in draws])
    changes = [lambda text: text[:20], lambda text: text[:60], lambda text: text.replace("e", "3").replace("o", "0")]
    changes += [lambda text: f"{text} See you at home, love you", lambda text: f"Free call now: {text}"]
    shifts = [np.array(list(map(change, texts)), object) for change in changes]
    summary("SMS, cut, respelt or added to", [tried(model, monitor, one, y) for one in shifts])


def long_recalibration():
    """ResNet-32 at severity 5. 500 images move the statistics, and 1,000 others score the copy."""
    model, (x, y), gains = cifar_model("resnet32"), shared.cifar10(n=1500), {}
    for kind, images in corrupted(x, 5):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            copy = kc.serving.recalibrate(model, images[:500])
        before, after = (np.mean(outputs_of(one, images[500:]).argmax(1) == y[500:]) for one in (model, copy))
        gains[kind] = round(100 * (after - before), 1)
    print(f"Points gained: {np.mean(list(gains.values())):.1f} on average, and {min(gains.values())} at least", gains)


def long_labelling(seeds=5):
    """A LeNet-1 is trained on 500 digits with few eights, and again with 200 more from a pool full of near-copies."""
    (x, y), (x_test, y_test), found = shared.mnist("train"), shared.mnist(), {}
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        rows = rng.permutation(np.flatnonzero((y != 8) | (rng.random(len(y)) < 0.1)))
        first, pool = rows[:500], np.r_[rows[500:4500], np.repeat(rows[500:900], 15)]
        images = np.clip(x[pool] + rng.normal(0, 0.02, x[pool].shape), 0, 1).astype("float32")

        def trained(images, labels, seed=seed):
            keras.utils.set_random_seed(seed)
            model = kc.zoo.lenet(1)
            model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", steps_per_execution=16)
            model.fit(images, labels, epochs=20, verbose=0)
            return model

        model = trained(x[first], y[first])
        for strategy in ("random", "top", "diverse"):
            chosen = kc.selection.select(model, images, 200, strategy=strategy, seed=seed).indices
            again = trained(np.r_[x[first], images[chosen]], np.r_[y[first], y[pool][chosen]])
            right = outputs_of(again, x_test).argmax(1) == y_test
            found.setdefault(strategy, []).append(np.mean([right[y_test == digit].mean() for digit in range(10)]))
    for strategy, scores in found.items():
        print(f"{strategy}: balanced accuracy {np.mean(scores):.1%}", np.round(scores, 3))


def long_small_guards(draws=100):
    """LeNet-5's guard at 1%, from 250 test digits each time, on 2,000 others."""
    model, (x, _), rates = shared.deepxplore_lenet(), shared.mnist(), []
    for draw in range(draws):
        rows = np.random.default_rng(draw).permutation(len(x))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            guarded = kc.serving.guard(model, x[rows[:250]], 0.01)
        rates.append(1 - np.mean(guarded(x[rows[250:2250]])["accepted"]))
    print(f"False alarms over {draws} draws: {np.mean(rates):.2%} ± {np.std(rates) / np.sqrt(draws):.2%}")


def bench_estimate():
    """An estimate from logged outputs, beside ResNet-20's forward passes for as many inputs."""
    rng, model, (x, _) = np.random.default_rng(0), shared.resnet20(), shared.cifar10(n=1000)

    def logged(count, classes):
        y = rng.integers(classes, size=count)
        logits = rng.standard_normal((count, classes), "float32")
        logits[np.arange(count), y] += 4
        return logits, y

    for count, classes in ((100_000, 10), (10_000, 1000)):
        monitor, outputs = kc.serving.Monitor(None, *logged(5000, classes)), logged(count, classes)[0]
        sides = {"ours": lambda: monitor.estimate(outputs=outputs), "bare": lambda: outputs_of(model, x)}  # noqa: B023
        seconds, peaks = race(sides, rounds=3), []
        ratio, note = seconds["ours"] / (seconds["bare"] * count / len(x)), f"{seconds['ours']:.2f} s"
        report(
            f"{count:,} outputs of {classes:,} classes: estimate / forward passes",
            1000 * ratio,
            at_most=1000,
            note=f"thousandths; {note}",
        )
        for repeats in (1, 10):
            monitor.estimate(outputs=(outputs for _ in range(repeats)))
            peaks.append(peak_bytes())
        report("Peak memory at ten times the outputs", peaks[1] / peaks[0], at_most=1.05)
