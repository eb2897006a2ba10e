"""Reading a 100 MB CSV file beside `pandas.read_csv`: CPU time and peak memory, each read in a new process."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import peak_bytes, report

BYTES, ROUNDS, SAMPLE = 100_000_000, 3, 2_000


def numeric(random: np.random.Generator, rows: int) -> pd.DataFrame:
    frame = pd.DataFrame(random.normal(size=(rows, 20)).round(6)).add_prefix("feature_")
    return frame.assign(label=random.integers(3, size=rows))


def pixels(random: np.random.Generator, rows: int) -> pd.DataFrame:
    values = random.integers(256, size=(rows, 784)) * (random.random((rows, 784)) < 0.2)
    return pd.DataFrame(values).add_prefix("pixel").assign(label=random.integers(10, size=rows))


def mixed(random: np.random.Generator, rows: int) -> pd.DataFrame:
    words = np.array(["radio/tv", "car (new)", "education", "café", "None", "repairs, small", "business"])
    columns = {f"kind_{n}": random.choice(words, rows) for n in range(5)}
    columns |= {"amount": random.integers(20_000, size=rows), "rate": random.random(rows).round(4)}
    notes = [f"Customer {n} called about it, and will call again" for n in random.integers(10**9, size=rows)]
    return pd.DataFrame({**columns, "age": random.integers(18, 90, rows), "note": notes})


TABLES = {"20 numeric columns": numeric, "784 columns of pixels": pixels, "6 text columns of 9": mixed}


def write(kind: str, path: str) -> None:
    random = np.random.default_rng(0)
    with open(path, "w", encoding="utf-8", newline="") as file:
        while file.tell() < BYTES:
            TABLES[kind](random, SAMPLE).to_csv(file, index=False, header=not file.tell())


def read(side: str, path: str) -> None:
    """Memory is counted from the peak after the imports, which are the same for all sides."""
    from kerascov._src.io import datasets, tables

    sides = {
        "pandas": lambda: pd.read_csv(path),
        "matrix": lambda: datasets.read(Path(path), datasets.Request()),
        "frame": lambda: tables.read(Path(path)).frame(),
    }
    before, start = peak_bytes(), time.process_time()
    sides[side]()
    print(json.dumps([time.process_time() - start, peak_bytes() - before]))


def in_new_process(function: str, *arguments: str) -> str:
    """A child inherits its parent's peak, so this process must stay small."""
    code = f"from benchmarks.reading import {function}; {function}(*{arguments!r})"
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


def bench_csv() -> None:
    for kind, table in TABLES.items():
        side = "frame" if table is mixed else "matrix"
        with tempfile.TemporaryDirectory() as folder:
            in_new_process("write", kind, path := f"{folder}/table.csv")
            runs = [[json.loads(in_new_process("read", one, path)) for one in (side, "pandas")] for _ in range(ROUNDS)]
        ours, theirs = np.min(runs, axis=0)
        for at, (what, unit, scale) in enumerate((("CPU time", "s", 1), ("peak memory", "GB", 1e9))):
            note = f"{ours[at] / scale:.2f} {unit} against {theirs[at] / scale:.2f} {unit}"
            report(f"100 MB, {kind}: {what} / that of pandas", ours[at] / theirs[at], at_most=2, note=note)
