"""The steps that several protocols take."""

import math
import warnings
from typing import Any

import numpy as np

from kerascov import coverage, fuzzing, metrics
from kerascov._src.core.context import completed
from kerascov._src.core.errors import KerascovWarning
from kerascov._src.problem.problem import Problem
from kerascov._src.search.evaluation.evaluate import evaluate
from kerascov._src.studies.units import Pair, StudyContext, Trial, weights_of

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
    rows = holds(model, examples)
    return examples[0][rows], examples[1][rows]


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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KerascovWarning)  # with no success they are NaN, which the table shows
        found = metrics.attack(model, x, y, x0, space=study.threat.space)
    return {name: found[name] for name in ATTACK_METRICS}


def adapted(study: StudyContext, tracker: coverage.Tracker) -> coverage.Tracker:
    with warnings.catch_warnings():
        # Dead ReLUs make it so in nearly every model, and a study fits hundreds.
        warnings.filterwarnings("ignore", "LSA: the covariance", KerascovWarning)
        return tracker.adapt(study.train[0])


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


def pixel_range(study: StudyContext) -> float:
    return float(np.max(np.subtract(*study.threat.bounds[::-1])))
