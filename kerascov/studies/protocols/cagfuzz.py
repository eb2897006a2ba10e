"""CAGFuzz's three experiments, with distortion reported and noise of the same size as a control."""

import math
from typing import Any

import numpy as np
import pandas as pd

from kerascov import attacks, fuzzing
from kerascov.generative import AEG, DeepFeatureFilter
from kerascov.models.checks import keras_model
from kerascov.runtime.context import completed
from kerascov.studies import steps
from kerascov.studies.claims import Analysis, only, spread, wide
from kerascov.studies.context import Pair, StudyContext
from kerascov.studies.units import Trial, Unit
from kerascov.threats.lp import Threat

PAPER = "Zhang et al., CAGFuzz: Coverage-Guided Adversarial Generative Fuzzing Testing for Image-Based Systems"
_TRAINED_ON, _CALIBRATION_INPUTS = 0.65, 1000
_RETRAININGS = ("before", "seeds", "cagfuzz", "fgsm", "deephunter")


def units(study: StudyContext, seed: int) -> list[Unit]:
    trained = {name: Unit(steps.trained, name, seed) for name in study.models}
    twins = {name: Unit(steps.twin, name, seed) for name in study.models}
    shared = {"generator": Unit(generator, "", seed), "extractor": twins[list(study.models)[-1]]}
    found = [*trained.values(), *twins.values(), shared["generator"]]
    for name in study.models:
        sources = {f"source {other}": unit for other, unit in trained.items()}
        mutated = Unit(errors, name, seed, needs={**shared, "trained": trained[name], "twin": twins[name]})
        found += [Unit(transfer, name, seed, needs={"generator": shared["generator"], **sources}), mutated]
        needs = {"trained": trained[name], "errors": mutated}
        found += [Unit(retraining, name, seed, how, needs=needs) for how in _RETRAININGS]
    return found


def _new_aeg(study: StudyContext, seed: int = 0) -> AEG:
    return AEG(study.train[0].shape[1:], study.size.generator_size, space=study.threat.space, seed=seed)


def generator(trial: Trial) -> None:
    aeg = _new_aeg(trial.study, trial.unit.seed)
    aeg.compile()
    aeg.fit(*trial.study.train, epochs=trial.size.generator_epochs, shuffle=False, verbose=0)
    trial.keep("weights", *aeg.get_weights())


def _aeg(trial: Trial) -> AEG:
    aeg = trial.study.kept("aeg", lambda: _new_aeg(trial.study))
    aeg.set_weights(trial.got("generator"))
    return aeg


def _filter(trial: Trial) -> DeepFeatureFilter:
    study = trial.study
    if study.filter is not None or trial.size.generator_size == "paper":
        return study.filter or study.kept("vgg", DeepFeatureFilter)
    extractor = keras_model(study.model(list(study.models)[-1], trial.got("extractor"), "extractor"))
    examples = steps.first(study.train, _CALIBRATION_INPUTS)
    return DeepFeatureFilter(extractor, "penultimate").calibrate(*examples, space=study.threat.space, seed=trial.seed)


def _fgsm(trial: Trial, model: Any, seeds: Pair) -> attacks.AttackResult:
    """The paper gives no budget. A third of the threat's is 0.1 on MNIST."""
    return completed(attacks.FGSM(trial.threat.with_eps(trial.threat.eps / 3))(model, *seeds))


def _distances(study: StudyContext, x: np.ndarray, x0: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(L2, L∞), in the units of the bounds."""
    change = (study.threat.space.to_pixels(x) - study.threat.space.to_pixels(x0)).reshape(len(x), x0[:1].size)
    return np.linalg.norm(change, axis=1), np.abs(change).max(axis=1)


def transfer(trial: Trial) -> None:
    """How useful one mutant of each of a few images is as training data, by the model that made it."""
    study, name, rng = trial.study, trial.unit.model, np.random.default_rng(trial.seed)
    per_class, labels = trial.size.per_class or (100 if study.colour else 10), study.train[1]
    rows = np.concatenate([rng.permutation(np.flatnonzero(labels == c))[:per_class] for c in np.unique(labels)])
    x, y = few = study.train[0][rows], labels[rows]
    extra = {"none": x[:0], "repeated": x, "aeg": _aeg(trial).predict(x, verbose=0).reshape(x.shape)}
    for source in study.models:
        made = _fgsm(trial, study.model(source, trial.got(f"source {source}")), few).x
        extra["own fgsm" if source == name else f"fgsm of {source}"] = made
    for variant, added in extra.items():
        model = trial.from_scratch(
            (np.concatenate([x, added]), np.resize(y, len(x) + len(added))), trial.size.transfer_epochs
        )
        trial.record("transfer", {"clean_accuracy": steps.accuracy(model, study.test)}, variant)


def _halves(trial: Trial) -> tuple[Pair, Pair]:
    """Test inputs to mutate, and others to score on: a mutant in training gives its seed away."""
    (x, y), count = trial.study.test, min(trial.size.mutated, len(trial.study.test[1]) // 2)
    return (x[:count], y[:count]), (x[count:], y[count:])


def errors(trial: Trial) -> None:
    study, model, space = trial.study, trial.original(), trial.threat.space
    seeds = steps.correct(model, _halves(trial)[0])
    count, width = len(seeds[1]), steps.pixel_range(study)
    fuzzer = fuzzing.CAGFuzz(_aeg(trial), filter=_filter(trial), criterion=steps.EveryMutant(), mutants=1)
    found = {
        "cagfuzz": steps.fuzzed(trial, fuzzer, model, seeds, budget=count),
        "deephunter": steps.one_transform_each(trial, model, seeds),
    }
    for name, cases in found.items():
        trial.keep(name, *steps.all_mutants(cases, "x", "y", "seed_index"))
    size = np.median(_distances(study, fuzzer.aeg.predict(seeds[0], verbose=0).reshape(seeds[0].shape), seeds[0])[0])
    noise = fuzzing.RandomNoise(Threat(float(size), "l2", space=space))
    found["noise"] = steps.fuzzed(trial, noise, model, seeds, budget=count)
    rival = fuzzing.DeepXplore(study.model(trial.unit.model, trial.got("twin"), "twin"), space=space)
    found["deepxplore"] = steps.fuzzed(trial, rival, model, seeds)
    failures: dict[str, tuple[Any, ...]] = {name: (cases.l2, cases.linf, cases.cost) for name, cases in found.items()}
    fgsm = _fgsm(trial, model, seeds)
    failures["fgsm"] = (*(norm[fgsm.success] for norm in _distances(study, fgsm.x, fgsm.x0)), fgsm.cost)
    trial.keep("fgsm", fgsm.x, fgsm.y, np.arange(count))
    trial.keep("seeds", *seeds, np.arange(count))
    for name, (l2, linf, cost) in failures.items():
        l2_median, linf_median = (np.median(norm) / width if len(norm) else math.nan for norm in (l2, linf))
        figures = {"errors_per_2000": 2000 * len(l2) / count, "l2": l2_median, "linf": linf_median}
        trial.record("errors", figures | {"passes": cost.passes}, name)


def retraining(trial: Trial) -> None:
    """On the mutants of 65% of the seeds. "seeds" adds those seeds unchanged, and "before" does not train."""
    how, cut = trial.unit.variant, _TRAINED_ON * len(trial.got("errors", "seeds")[1])
    model = trial.original()
    if how != "before":
        x, y, index = trial.got("errors", how)
        model = trial.retrained((x[index < cut], y[index < cut]))
    x, y, index = trial.got("errors", "cagfuzz")
    unseen, clean = (x[index >= cut], y[index >= cut]), _halves(trial)[1]
    mixed = np.concatenate([steps.holds(model, examples) for examples in (clean, unseen)]).mean()
    figures = {"on_mixed": mixed, "on_mutants": steps.accuracy(model, unseen)}
    trial.record("retraining", figures | steps.scores(trial, model, test=clean))


def analyse(table: pd.DataFrame, study: StudyContext) -> Analysis:
    out, moved = Analysis(), wide(table, "transfer")

    def after(*variants: str) -> pd.Series:
        return only(moved, variant=list(variants))["clean_accuracy"]

    beside = f"; with each image twice instead, {spread(after('repeated'))}"
    claim = "The AEG's mutants help as training data"
    out.rank(claim, "LeNet-5: 74.3% against 60.6%", after("aeg"), after("none"), beside=beside)
    out.rank("They help more than a model's own FGSM", "LeNet-5: 74.3% against 71.0%", after("aeg"), after("own fgsm"))
    claim, others = "FGSM's examples help their own model most", [f"fgsm of {name}" for name in study.models]
    if len(others) > 1:
        out.rank(claim, "Mostly", after("own fgsm"), after(*others))
    else:
        out.skip(claim, "Mostly", "Needs two models")

    found = wide(table, "errors")
    ours = only(found, variant="cagfuzz")
    papers = {"FGSM": (162, 69), "DeepHunter": (670, 193), "DeepXplore": (34, 20), "noise of the same L2": None}
    for name, counts in papers.items():
        theirs = only(found, variant=name.split()[0].lower())
        paper = f"MNIST: 894 against {counts[0]}; CIFAR-10: 284 against {counts[1]}" if counts else "Not tested"
        beside = f" per 2,000, at L2 {spread(ours['l2'], '.2f')} and {spread(theirs['l2'], '.2f')}"
        if name == "DeepXplore":  # a seed's one case takes many steps, where the others try one mutant
            beside += f"; DeepXplore makes {theirs['passes'].mean() / ours['passes'].mean():.0f} times the passes"
        sides = ours["errors_per_2000"], theirs["errors_per_2000"]
        out.rank(f"CAGFuzz finds more errors than {name}", paper, *sides, ".0f", beside)

    before, seeds, retrained = (only(wide(table, "retraining"), variant=how) for how in _RETRAININGS[:3])
    claim = "Accuracy is higher on clean inputs than on a set mixed with mutants"
    out.rank(claim, "LeNet-5: 98.6% → 93.0%", before["clean_accuracy"], before["on_mixed"])
    beside = f"; robust at ε/3 {spread(retrained['robust_at_third'])} against {spread(before['robust_at_third'])}"
    claim, paper = (
        "Retraining on 65% of the mutants raises the mixed figure",
        "VGG-19: 93.2% → 98.0%, on different test sets",
    )
    out.rank(claim, paper, retrained["on_mixed"], before["on_mixed"], beside=beside)
    out.rank("It does so more than their clean seeds would", "Not tested", retrained["on_mixed"], seeds["on_mixed"])
    rivals = only(wide(table, "retraining"), variant=["fgsm", "deephunter"])
    out.rank("It does so more than FGSM's or DeepHunter's mutants", "Plots", retrained["on_mixed"], rivals["on_mixed"])
    return out
