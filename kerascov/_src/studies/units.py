"""A study as units of work. Each is recorded when it ends, so a killed run resumes; any can run on Ray."""

import functools
import hashlib
import math
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kerascov._src.core import storage
from kerascov._src.core.context import RunContext
from kerascov._src.core.identity import check_same_call
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.cluster import Cluster
from kerascov._src.studies.context import Pair, StudyContext, Weights

COLUMNS = ("part", "model", "seed", "variant", "amount", "metric", "value")
KIND, VERSION = "study unit", 2

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Unit:
    """`work(trial)` records figures, and keeps arrays for the units that name it in their `needs`."""

    work: Callable[["Trial"], None]
    model: str
    seed: int
    variant: str = ""
    amount: float = 0
    needs: Mapping[str, "Unit"] = field(default_factory=dict, compare=False)

    @property
    def depth(self) -> int:
        return max((unit.depth + 1 for unit in self.needs.values()), default=0)

    @property
    def file(self) -> str:
        parts = [self.work.__name__, self.model, str(self.seed), self.variant, f"{self.amount:g}"]
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
        return f"{re.sub(r'[^a-zA-Z0-9]+', '-', ' '.join(parts))[:80]}-{digest}.npz"


class Trial:
    """One unit at work."""

    def __init__(self, study: StudyContext, unit: Unit, given: Mapping[str, Arrays]) -> None:
        self.study, self.size, self.threat, self.unit, self.given = study, study.size, study.threat, unit, given
        #: Equal for the variants of one model and seed, so that they differ in nothing else.
        self.seed = zlib.crc32(f"{unit.model} {unit.seed}".encode()) >> 1
        self.rows: list[list[Any]] = []
        self.arrays: Arrays = {}

    def record(self, part: str, figures: Mapping[str, Any], variant: str | None = None, amount: Any = None) -> None:
        unit = self.unit
        where = unit.variant if variant is None else variant, float(unit.amount if amount is None else amount)
        for metric, value in figures.items():
            self.rows.append([part, unit.model, unit.seed, *where, metric, None if math.isnan(value) else float(value)])

    def keep(self, name: str, *arrays: np.ndarray) -> None:
        self.arrays |= {f"{name}.{number}": np.asarray(array) for number, array in enumerate(arrays)}

    def got(self, need: str, name: str = "weights") -> Any:
        """The arrays that a needed unit kept under a name."""
        arrays = self.given[need]
        return [arrays[f"{name}.{number}"] for number in range(sum(key.startswith(f"{name}.") for key in arrays))]

    def original(self, role: str = "tested") -> Any:
        return self.study.model(self.unit.model, self.got("trained"), role)

    def retrained(self, added: Pair) -> Any:
        """The original, trained further on the training set and the added examples."""
        x, y = (np.concatenate(parts) for parts in zip(self.study.train, added, strict=True))
        return self.study.fit(self.unit.model, self.got("trained"), (x, y), self.size.retraining_epochs, self.seed)

    def from_scratch(self, examples: Pair, epochs: int, salt: int = 0, name: str | None = None) -> Any:
        name, seed = name or self.unit.model, self.seed + salt
        return self.study.fit(name, self.study.initial_weights(name, seed), examples, epochs, seed)


def weights_of(model: Any) -> Weights:
    return keras_model(model).get_weights()


def _perform(study: StudyContext, task: tuple[Unit, dict[str, Arrays]]) -> tuple[list[list[Any]], Arrays, float]:
    trial, started = Trial(study, *task), time.perf_counter()
    trial.unit.work(trial)
    return trial.rows, trial.arrays, time.perf_counter() - started


def run(
    study: StudyContext, units: list[Unit], folder: Path, identity: dict[str, Any], ray: str | None, verbose: bool
) -> tuple[list[list[Any]], dict[str, float]]:
    """(the rows of all the units, the seconds that each kind took). Only those not yet in the folder are run."""
    headers: dict[Unit, dict[str, Any]] = {}
    for file in sorted(folder.glob("[!.]*.npz"))[:1]:
        check_same_call(storage.load_arrays(file, KIND, VERSION, arrays=False)[0]["identity"], identity, folder)
    for unit in units:
        if (folder / unit.file).exists():
            headers[unit] = storage.load_arrays(folder / unit.file, KIND, VERSION, arrays=False)[0]
            check_same_call(headers[unit]["identity"], identity, folder)

    @functools.lru_cache(maxsize=4)
    def arrays_of(unit: Unit) -> Arrays:
        header, arrays = storage.load_arrays(folder / unit.file, KIND, VERSION)
        check_same_call(header["identity"], identity, folder)  # another run may be writing to this folder
        return arrays

    waiting = [unit for unit in units if unit not in headers]
    cluster = Cluster(ray) if ray and waiting else None
    with RunContext(verbose=verbose).progress("Units", len(units)) as advance:
        advance(len(headers))
        for depth in sorted({unit.depth for unit in waiting}):
            ready = [unit for unit in waiting if unit.depth == depth]
            tasks = ((unit, {name: arrays_of(need) for name, need in unit.needs.items()}) for unit in ready)
            done: Iterator[Any] = (
                cluster.map(_perform, study, tasks) if cluster else (_perform(study, t) for t in tasks)
            )
            for unit, (rows, arrays, seconds) in zip(ready, done, strict=True):
                headers[unit] = {"format": VERSION, "identity": identity, "rows": rows, "seconds": seconds}
                storage.save_arrays(folder / unit.file, KIND, VERSION, headers[unit], arrays)
                advance(1)
    spent = dict.fromkeys((unit.work.__name__ for unit in units), 0.0)
    for unit in units:
        spent[unit.work.__name__] += headers[unit]["seconds"]
    return [row for unit in units for row in headers[unit]["rows"]], spent
