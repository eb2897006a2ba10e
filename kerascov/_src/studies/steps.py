"""A study as units of work, and the steps that several protocols take.

Each unit is recorded when it ends, so a killed run resumes. Any can run on Ray.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import random
import re
import time
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerascov import coverage, fuzzing, metrics
from kerascov._src.backend.layers import seed_generators
from kerascov._src.core import storage
from kerascov._src.core.context import RunContext, completed
from kerascov._src.core.errors import KerascovWarning
from kerascov._src.core.identity import check_same_call
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.problem import data
from kerascov._src.problem.checks import conform, keras_model
from kerascov._src.problem.clone import copy_of, untrained
from kerascov._src.problem.cluster import Cluster
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.wrappers import Classifier
from kerascov._src.search.evaluation.evaluate import evaluate

Pair = tuple[np.ndarray, np.ndarray]
Weights = list[np.ndarray]

_LEARNING_RATE = 1e-3
_VALUES_PER_FIT = 1 << 25
_STEPS_PER_CALL = 32  # a small model otherwise spends a third of its time between steps
COLUMNS = ("part", "model", "seed", "variant", "amount", "metric", "value")
KIND, VERSION = "study unit", 2

Arrays = dict[str, np.ndarray]


@dataclass(eq=False)
class StudyContext:
    """`models` holds trained models, which are never changed, and functions that build untrained ones."""

    train: Pair
    test: Pair
    threat: Threat
    models: dict[str, Any]
    criteria: list[Criterion]
    size: Any
    filter: Any = None
    beside: list[Any] = field(default_factory=list)  # the tables of the same study on other data sets
    _kept: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "beside": [], "_kept": {}}

    @property
    def colour(self) -> bool:
        shape = self.train[0].shape[1:]
        return len(shape) == 3 and shape[0 if self.threat.space.data_format == "channels_first" else 2] == 3

    def is_trained(self, name: str) -> bool:
        return isinstance(self.models[name], keras.Layer | Classifier)

    def kept(self, key: Any, make: Callable[[], Any]) -> Any:
        """Units swap weights in and out of a few long-lived objects, so that nothing is traced twice."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def model(self, name: str, weights: Weights | None = None, role: str = "tested") -> Any:
        """The working copy of a model. Two that are needed at once must differ in `role`."""

        def make() -> Any:
            source = self.models[name]
            return copy_of(source, self._sample(source)) if self.is_trained(name) else self._built(name, 0)

        model = self.kept((name, role), make)
        if weights is not None:
            keras_model(model).set_weights(weights)
        return model

    def initial_weights(self, name: str, seed: int) -> Weights:
        return weights_of(self._built(name, seed))

    def fit(self, name: str, weights: Weights, examples: Pair, epochs: int, seed: int) -> Any:
        """The working copy, trained from `weights` with a new Adam. The result depends on the arguments alone."""
        (model,) = self.fit_by_stages(name, weights, [examples], seed, epochs)
        return model

    def fit_by_stages(
        self,
        name: str,
        weights: Weights,
        stages: Iterable[Pair],
        seed: int,
        epochs: int = 1,
        optimizer_state: Weights | None = None,
    ) -> Iterator[Any]:
        """One run of training, which yields the working copy after its `epochs` on each stage's examples."""
        model, rng = self.model(name, weights), np.random.default_rng(seed)
        learner = self._learner(name)
        learner.start_from(optimizer_state)
        reseed(model, rng)
        for x, y in stages:
            size = min(self.size.batch_size, len(y))
            order = np.concatenate([rng.permutation(len(y)) for _ in range(epochs)])
            order = np.resize(order, -(-len(order) // size) * size)  # whole batches, and so one trace
            rows = max(_VALUES_PER_FIT // x[0].size // size, 1) * size
            for start in range(0, len(order), rows):
                part = order[start : start + rows]
                learner.fit(x[part], y[part], batch_size=size, shuffle=False, verbose=0)
            yield model

    def optimizer_state(self, name: str) -> Weights:
        """As the last training of that model left it."""
        return [variable.numpy() for variable in self._learner(name).optimizer.variables]

    def _learner(self, name: str) -> "_Learner":
        model = self.model(name)
        return self.kept((name, "learner"), lambda: _Learner(Problem(model, self._sample(model))))

    def _sample(self, model: Any) -> Any:
        return conform(keras_model(model), self.train[0][:8])

    def _built(self, name: str, seed: int) -> Any:
        source = self.models[name]
        with _seeded(seed):
            if not self.is_trained(name):
                model = source()
                if isinstance(model, keras.Layer) and not model.built:
                    model(self.train[0][:1])
                return model
            model = untrained(source, self._sample(source))
        return dataclasses.replace(source, model=model) if isinstance(source, Classifier) else model


def reseed(model: Any, rng: np.random.Generator) -> None:
    """Dropout must not depend on the units that ran before."""
    for generator in seed_generators(keras_model(model)):
        generator.state.assign(np.array([rng.integers(2**31), 0], generator.state.dtype))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras draws its initialisers' seeds from Python's generator, which is the caller's."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


class _Learner(keras.Model):
    """Trains any classifier on its logits, whatever it was compiled with."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(name="learner", dtype="float32", autocast=False)
        self.network, self._problem, self.built = problem.model, problem, True
        optimizer = keras.optimizers.Adam(_LEARNING_RATE)
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if problem.loss_scale > 1 else optimizer
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compile(optimizer, loss, steps_per_execution=_STEPS_PER_CALL)
        optimizer.build(self.trainable_variables)
        self._unused = tuple(variable.numpy() for variable in optimizer.variables)

    def call(self, x: Any, training: bool = False) -> Any:
        return self._problem.forward(x, training)[1]

    def start_from(self, optimizer_state: Weights | None) -> None:
        for variable, value in zip(self.optimizer.variables, optimizer_state or self._unused, strict=True):
            variable.assign(value)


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
        examples = joined(self.study.train, added)
        return self.study.fit(self.unit.model, self.got("trained"), examples, self.size.retraining_epochs, self.seed)

    def from_scratch(self, examples: Pair, epochs: int, salt: int = 0) -> Any:
        name, seed = self.unit.model, self.seed + salt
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
            done = cluster.map(_perform, study, tasks) if cluster else (_perform(study, task) for task in tasks)
            for unit, (rows, arrays, seconds) in zip(ready, done, strict=True):
                headers[unit] = {"format": VERSION, "identity": identity, "rows": rows, "seconds": seconds}
                storage.save_arrays(folder / unit.file, KIND, VERSION, headers[unit], arrays)
                advance(1)
    spent = dict.fromkeys((unit.work.__name__ for unit in units), 0.0)
    for unit in units:
        spent[unit.work.__name__] += headers[unit]["seconds"]
    return [row for unit in units for row in headers[unit]["rows"]], spent


ATTACK_METRICS = ("mr", "acac", "actc", "ald_0", "ald_2", "ald_inf", "ass", "psd", "nte", "rgb", "ric")


def trained(trial: Trial) -> None:
    study, name = trial.study, trial.unit.model
    model = study.model(name, weights_of(study.models[name])) if study.is_trained(name) else None
    model = model or trial.from_scratch(study.train, trial.size.epochs)
    trial.keep("weights", *weights_of(model))
    if not study.is_trained(name):
        trial.keep("optimizer", *study.optimizer_state(name))
    trial.record("trained", scores(trial, model))


def twin(trial: Trial) -> None:
    """The same architecture trained apart, for DeepXplore to disagree with."""
    trial.keep("weights", *weights_of(trial.from_scratch(trial.study.train, trial.size.epochs, salt=1)))


def first(examples: Pair, count: int) -> Pair:
    return examples[0][:count], examples[1][:count]


def joined(one: Pair, other: Pair) -> Pair:
    return np.concatenate([one[0], other[0]]), np.concatenate([one[1], other[1]])


def holds(model: Any, examples: Pair) -> np.ndarray:
    x, y = examples
    return Problem(model, x).predict(x) == y if len(y) else np.zeros(0, bool)


def accuracy(model: Any, examples: Pair) -> float:
    return float(holds(model, examples).mean()) if len(examples[1]) else math.nan


def correct(model: Any, examples: Pair) -> Pair:
    return data.take(examples, holds(model, examples))


def scores(trial: Trial, model: Any, third: bool = True, test: Pair | None = None) -> dict[str, float]:
    """Plain models all score 0 at the papers' budgets, so a third of the budget is there to tell them apart."""
    threats = {"robust_accuracy": trial.threat}
    if third:
        threats["robust_at_third"] = trial.threat.with_eps(trial.threat.eps / 3)
    test = test or trial.study.test
    (x, y), figures = first(test, trial.size.attacked), {"clean_accuracy": accuracy(model, test)}
    for name, threat in threats.items():
        result = completed(evaluate(model, x, y, threat, trial.size.attacks, checks=False, seed=trial.seed))
        figures[name] = result.robust_accuracy
    return figures


def attack_metrics(study: StudyContext, model: Any, x: np.ndarray, y: np.ndarray, x0: np.ndarray) -> dict[str, float]:
    found = metrics.attack(model, x, y, x0, space=study.threat.space)
    return {name: found[name] for name in ATTACK_METRICS}


class EveryMutant(coverage.Criterion):
    """Makes a fuzzer pool all its correctly classified mutants, where a protocol mutates without guidance."""

    compiled = False

    def profile(self, neurons: Any, fitted: Any) -> Any:
        return np.ones(neurons.values.shape, bool)

    def gain(self, state: Any, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows))


class NoMutant(EveryMutant):
    """Makes a fuzzer pool nothing, so that it mutates only its seeds."""

    def gain(self, state: Any, rows: np.ndarray) -> np.ndarray:
        return np.zeros(len(rows))


def fuzzed(trial: Trial, fuzzer: fuzzing.Fuzzer, model: Any, seeds: Pair, **options: Any) -> fuzzing.Findings:
    with warnings.catch_warnings():
        # That advice is for someone who tests a model, and a study would repeat it for every model and seed.
        warnings.filterwarnings("ignore", ".*which is no all-clear", KerascovWarning)
        return completed(fuzzer(model, *seeds, seed=trial.seed, verbose=False, **options))


def one_transform_each(trial: Trial, model: Any, seeds: Pair) -> fuzzing.Findings:
    """DeepHunter as the papers' code runs it. The seeds must be classified correctly."""
    fuzzer = fuzzing.DeepHunter(criterion=EveryMutant(), mutants=1, space=trial.threat.space)
    return fuzzed(trial, fuzzer, model, seeds, budget=len(seeds[1]))


def all_mutants(found: fuzzing.Findings, *fields: str) -> list[np.ndarray]:
    return [np.concatenate([getattr(part, name) for part in (found, found.pool)]) for name in fields]


def distances(study: StudyContext, x: np.ndarray, x0: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(L2, L∞), in the units of the bounds."""
    change = (study.threat.space.to_pixels(x) - study.threat.space.to_pixels(x0)).reshape(len(x), x0[:1].size)
    return np.linalg.norm(change, axis=1), np.abs(change).max(axis=1)


def pixel_range(study: StudyContext) -> float:
    return float(np.max(np.subtract(*study.threat.bounds[::-1])))
