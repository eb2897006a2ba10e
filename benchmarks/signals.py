"""A forecaster, an autoencoder and a classifier of spoken digits: sweeping them, and repairing them."""

import dataclasses
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from numpy.lib.stride_tricks import sliding_window_view
from scipy.io import wavfile

import kerascov as kc
from benchmarks import shared
from benchmarks.common import peak_bytes, race, report, timed

KEPT = Path(tempfile.gettempdir(), "kerascov-signals")
ANOMALIES = [
    ("2013-12-10 06:25", "2013-12-12 05:35"),
    ("2013-12-15 17:50", "2013-12-17 17:00"),
    ("2014-01-27 14:20", "2014-01-29 13:30"),
    ("2014-02-07 14:55", "2014-02-09 14:05"),
]


@dataclasses.dataclass
class Work:
    """`folder` has model.keras, and the data as the commands read it."""

    folder: Path
    data: tuple[str, str]
    flags: list[str]
    wrap: Any
    train: tuple[Any, Any]
    test: tuple[Any, Any]
    threat: Any  # makes one from names

    def judged(self, name: str = "model.keras") -> Any:
        return self.wrap(kc.load_model(self.folder / name))


def windows(readings: np.ndarray, steps: int) -> np.ndarray:
    return np.moveaxis(sliding_window_view(readings, steps, axis=0), -1, 1).astype("float32")


def trained(name: str, stack: list[Any], loss: str, x: Any, y: Any, epochs: int) -> Path:
    """Trained once, and kept for later runs."""
    if not (path := KEPT / name / "model.keras").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model = keras.Sequential([keras.Input(x.shape[1:]), *stack]) if isinstance(stack, list) else stack
        rate = keras.optimizers.schedules.CosineDecay(2e-3, epochs * len(x) // 32)
        model.compile(keras.optimizers.Adam(rate), loss)
        model.fit(x, y, epochs=epochs, verbose=0)
        model.save(path)
    return path.parent


def forecaster() -> Work:
    """From 96 hours of all seven channels of ETTh1, their next 24. The usual split is by months: 12, 4 and 4."""
    table = pd.read_csv(shared.DATA / "signals" / "ETTh1.csv", index_col="date")
    table = (table - table[:8640].mean()) / table[:8640].std()
    parts = table[:11520], table[11520:14400]
    train, test = ((one[:, :96], one[:, 96:]) for one in (windows(part.to_numpy(), 120) for part in parts))
    hidden = [layers.Permute((2, 1)), layers.Dense(256, "gelu"), layers.Dense(128, "gelu")]
    folder = trained(
        "forecaster", [*hidden, layers.Dense(24), layers.Permute((2, 1))], "mse", *(one[:8521] for one in train), 6
    )
    for name, part in zip(("train.csv", "test.csv"), parts, strict=True):
        part.to_csv(folder / name)
    flags = ["--tolerance=3", f"--forecast={','.join(table.columns)}"]
    test = test[0][::4], test[1][::4]
    return Work(
        folder,
        ("train.csv", "test.csv"),
        flags,
        lambda model: kc.tasks.Regression(model, 3),
        train,
        test,
        lambda names=None: kc.threats.SensorFaults(train[0], names),
    )


def autoencoder() -> Work:
    """Of four hours of the machine's temperature. It is trained on the normal windows between the first anomalies."""
    table = pd.read_csv(shared.DATA / "signals" / "machine_temperature.csv", index_col="timestamp")
    odd = np.any([(table.index >= start) & (table.index <= end) for start, end in ANOMALIES], axis=0)
    normal = (table.index >= "2013-12-18") & (table.index < "2014-01-20")
    table = ((table - table[normal].mean()) / table[normal].std()).assign(label=odd.astype(int))
    x = windows(table[normal].to_numpy()[:, :1], 48)
    stack = [layers.Conv1D(filters, 7, 2, "same", activation="relu") for filters in (32, 16)]
    stack += [layers.Conv1DTranspose(filters, 7, 2, "same", activation="relu") for filters in (16, 32)]
    folder = trained("autoencoder", [*stack, layers.Conv1D(1, 7, padding="same")], "mse", x[:7500], x[:7500], 5)
    table[normal][["value"]].to_csv(folder / "train.csv")
    table[~normal].to_csv(folder / "test.csv")
    errors = np.square(kc.load_model(folder / "model.keras").predict(x, 4096, verbose=0) - x).mean(axis=(1, 2))
    threshold, rest = float(f"{np.quantile(errors, 0.99):.3g}"), windows(table[~normal].to_numpy(), 48)[::12]
    return Work(
        folder,
        ("train.csv", "test.csv"),
        ["--task=anomaly", f"--threshold={threshold}"],
        lambda model: kc.tasks.Anomaly(model, threshold),
        (x, np.zeros(len(x))),
        (rest[..., :1], rest[..., 1].max(axis=1)),
        lambda names=None: kc.threats.SensorFaults(x, names),
    )


def spoken_digits() -> Work:
    with np.load(shared.DATA / "signals" / "spoken_digits.npz") as stored:
        parts = {name: (stored[f"x_{name}"], stored[f"y_{name}"]) for name in ("train", "test")}
    train, test = ((np.float32(x / 32768)[..., None], y) for x, y in parts.values())
    waveform = keras.Input((8000, 1))
    x = layers.MelSpectrogram(256, 128, sampling_rate=8000, num_mel_bins=40, power_to_db=False)(waveform[:, :, 0])
    x = layers.BatchNormalization()(ops.transpose(ops.log(x + 1e-5), (0, 2, 1)))
    for _ in range(3):
        x = layers.MaxPooling1D()(layers.BatchNormalization(momentum=0.9)(layers.Conv1D(96, 5, activation="relu")(x)))
    model = keras.Model(waveform, layers.Dense(10, "softmax")(layers.GlobalMaxPooling1D()(x)))
    folder = trained("spoken_digits", model, "sparse_categorical_crossentropy", *train, 20)
    for name, (clips, labels) in parts.items():
        for at, (clip, label) in enumerate(zip(clips, labels, strict=True)):
            (folder / name / str(label)).mkdir(parents=True, exist_ok=True)
            wavfile.write(folder / name / str(label) / f"{at}.wav", 8000, clip)
    return Work(
        folder,
        ("train", "test"),
        [],
        lambda model: model,
        train,
        test,
        lambda names=None: kc.threats.Audio(8000, names),
    )


WORKS = {make.__name__: make for make in (forecaster, autoencoder, spoken_digits)}


def bench_signals(*names: str) -> None:
    """A sweep over the bare forward passes, in the same batches, and its memory at ten times the inputs."""
    for name in names or WORKS:
        keras.utils.set_random_seed(0)
        work = WORKS[name]()
        judged, threat, (x, y) = work.judged(), work.threat(), (part[:512] for part in work.test)
        model, count = getattr(judged, "model", judged), len(threat.search_order(x.shape[1:]))
        size = 64 if name == "spoken_digits" else 512

        def bare(model=model, x=x, size=size, count=count):
            for _ in range(count):
                for start in range(0, len(x), size):
                    model.predict_on_batch(x[start : start + size])

        def swept(repeats=1, judged=judged, x=x, y=y, threat=threat, size=size):
            return kc.sweep(judged, ((x, y) for _ in range(repeats)), threat=threat, batch_size=size)

        seconds, peaks = race({"sweep": swept, "bare": bare}, rounds=3), []
        note = f"{seconds['sweep']:.2f} s for {len(x)} inputs under {count} variations"
        report(
            f"Sweep of the {name} over its forward passes", seconds["sweep"] / seconds["bare"], at_most=1.3, note=note
        )
        for repeats in (2, 20):
            swept(repeats)
            peaks.append(peak_bytes())
        report(
            f"Peak memory of that sweep at {20 * len(x):,} / {2 * len(x):,} inputs", peaks[1] / peaks[0], at_most=1.05
        )


def errors(judged: Any, work: Work, threat: Any) -> tuple[float, float]:
    """(clean, over all variations): the mean absolute error of a forecaster, and else the share of wrong answers."""
    table = kc.sweep(judged, *work.test, threat)
    return table.metrics.get("mae") or (1 - table.clean_accuracy, 1 - table.mean_accuracy)


def command(work: Work, *words: str) -> str:
    done = subprocess.run([sys.executable, "-m", "kerascov", *words], cwd=work.folder, capture_output=True, text=True)
    print(done.stderr[-1500:] if done.returncode else "", end="")
    return done.stdout


def long_signal_repairs(*names: str) -> None:
    """Each is audited, repaired by the printed command, and swept again. A second repair sees half of the kinds."""
    for name in names or WORKS:
        keras.utils.set_random_seed(0)
        work = WORKS[name]()
        kinds, (train, test) = work.threat().names, work.data
        for trained_on, judged_on in ((kinds, kinds), (kinds[::2], kinds[1::2])):
            (work.folder / "hardened.keras").unlink(missing_ok=True)
            flags = [*work.flags, f"--faults={','.join(trained_on)}", "--out=audit.json", f"--reference={train}"]
            audit = json.loads(command(work, "audit", "model.keras", test, *flags, "--json"))
            seconds, told = timed(lambda: command(work, *shlex.split(audit["settings"]["commands"]["repair"])[1:]))  # noqa: B023
            threat = work.threat(judged_on)
            before, after = (errors(work.judged(file), work, threat) for file in ("model.keras", "hardened.keras"))
            removed = 1 - (after[1] - after[0]) / (before[1] - before[0])
            print(
                f"{name}, on {'the same' if trained_on == judged_on else 'other'} kinds: {removed:.0%} of the extra "
                f"error goes in {seconds:.0f} s. Clean error {before[0]:.4f} → {after[0]:.4f}, and under faults "
                f"{before[1]:.4f} → {after[1]:.4f}.\n{told}",
                flush=True,
            )
