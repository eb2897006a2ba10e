"""RobOT's four experiments, with random choice as a control and a fresh attack beside every static figure."""

import math
from typing import Any

import numpy as np
import pandas as pd

from kerascov import attacks, fuzzing, selection
from kerascov.evaluation.fol import robot_pgd
from kerascov.runtime.context import RunContext, completed
from kerascov.studies import steps
from kerascov.studies.claims import Analysis, only, spread, wide
from kerascov.studies.context import Pair, StudyContext
from kerascov.studies.units import Trial, Unit
from kerascov.training.cases import failing_cases, robot_attacks

PAPER = "Wang et al., RobOT: Robustness-Oriented Testing for Deep Learning Systems"
_POOLS = ("deepxplore", "dlfuzz", "adapt")
_STRATEGIES = ("be_st", "km_st", "deep_gini", "random")
_RIVALS = {"fol_fuzz": fuzzing.FOLFuzz, "adapt": fuzzing.ADAPT, "noise": fuzzing.RandomNoise}
_FOL_INPUTS, _PILOT_SEEDS = 256, 20


def units(study: StudyContext, seed: int) -> list[Unit]:
    found, size = [], study.size
    for name in study.models:
        base = {"trained": Unit(steps.trained, name, seed), "twin": Unit(steps.twin, name, seed)}
        scored = {"trained": base["trained"], "frozen": Unit(frozen, name, seed, needs=base)}
        found += [*base.values(), scored["frozen"]]
        for source in ("attacks", *_POOLS):
            needs = {**scored, "pool": Unit(pool, name, seed, source, needs=base)}
            percents = size.percents if source == "attacks" else size.fuzzer_percents
            found.append(needs["pool"])
            found += [Unit(selected, name, seed, f"{source} {how}", p, needs) for how in _STRATEGIES for p in percents]
        found += [Unit(fuzzed, name, seed, rival, passes, scored) for rival in _RIVALS for passes in size.passes]
    return found


def _failures(trial: Trial, source: str, examples: Pair, seeds: int) -> tuple[Any, ...]:
    """(x, y, x0) of cases that fool the original. The fuzzers stay within the threat, where FOL is defined."""
    model, threat = trial.original(), trial.threat
    if source == "attacks":
        cases = failing_cases(robot_attacks(threat), model, *examples, trial.seed, RunContext())
        return cases.x, cases.y, cases.x0
    fuzzer: fuzzing.Fuzzer = fuzzing.ADAPT(threat) if source == "adapt" else fuzzing.DLFuzz(threat)
    if source == "deepxplore":
        fuzzer = fuzzing.DeepXplore(
            trial.study.model(trial.unit.model, trial.got("twin"), "twin"), threat, constraint=None
        )
    found = steps.fuzzed(trial, fuzzer, model, steps.first(examples, seeds), restart=source == "dlfuzz")
    return found.x, found.y, found.x0


def frozen(trial: Trial) -> None:
    """The examples behind static accuracy, from test inputs. The original scores 0 on them."""
    for source in ("attacks", *_POOLS):
        trial.keep(source, *_failures(trial, source, trial.study.test, trial.size.attacked)[:2])
    trial.record("fol", _flatness(trial, trial.original()), "original")


def pool(trial: Trial) -> None:
    x, y, x0 = _failures(trial, trial.unit.variant, trial.study.train, trial.size.fuzzed)
    model, scores = trial.original(), [np.zeros(0)] * 2
    if len(y):
        scores = [selection.fol(model, x, y, trial.threat, x0=x0), selection.deep_gini(model, x)]
    trial.keep("cases", x, y, *scores)
    trial.record("pools", {"cases": len(y)})


def selected(trial: Trial) -> None:
    (x, y, fol, gini), (source, strategy) = trial.got("pool", "cases"), trial.unit.variant.split()
    # A strategy that took most of a pool would be no choice.
    n = min(round(trial.unit.amount / 100 * 2 * len(trial.study.train[1])), len(y) // 2)
    if strategy in ("km_st", "random"):
        rows = getattr(selection, strategy)(fol, n, seed=trial.seed)
    else:
        rows = selection.be_st(fol, n) if strategy == "be_st" else selection.top(gini, n)
    model = trial.retrained((x[rows], y[rows]))
    figures = {"cases": n, **_judged(trial, model, source)}
    if source == "attacks":
        figures |= {f"static_on_{other}": steps.accuracy(model, trial.got("frozen", other)) for other in _POOLS}
        trial.record("fol", _flatness(trial, model), strategy)
    trial.record("selection", figures)


def fuzzed(trial: Trial) -> None:
    """A pilot run prices a candidate, so that every fuzzer gets the same passes."""
    model, fuzzer, passes = trial.original(), _RIVALS[trial.unit.variant](trial.threat), trial.unit.amount
    seeds = steps.first(trial.study.train, math.ceil(passes / 50))
    pilot = steps.fuzzed(trial, fuzzer, model, steps.first(seeds, _PILOT_SEEDS), budget=15 * _PILOT_SEEDS, restart=True)
    price = (pilot.cost.passes - pilot.seeds["given"]) / max(pilot.tried, 1) or 1
    found = steps.fuzzed(trial, fuzzer, model, seeds, budget=int((passes - len(seeds[1])) / price), restart=True)
    figures = {"passes": found.cost.passes, "cases": len(found), "failing_seeds": found.seeds["failing"]}
    trial.record("fuzzing", figures | _judged(trial, trial.retrained((found.x, found.y)), "attacks"))


def _judged(trial: Trial, model: Any, source: str) -> dict[str, float]:
    static = steps.accuracy(model, trial.got("frozen", source))
    return {"static_accuracy": static, **steps.scores(trial, model, third=source == "attacks")}


def _flatness(trial: Trial, model: Any) -> dict[str, float]:
    examples, threat, figures = steps.first(trial.study.test, _FOL_INPUTS), trial.threat, {}
    for name, attack in (("fol_fgsm", attacks.FGSM(threat, random_start=True)), ("fol_pgd", robot_pgd(threat))):
        found = completed(attack(model, *examples, seed=trial.seed))
        figures[name] = selection.fol(model, found.x, found.y, threat, x0=found.x0).mean()
    return figures


def analyse(table: pd.DataFrame, study: StudyContext) -> Analysis:
    out, chosen, fol, fuzz = Analysis(), *(wide(table, part) for part in ("selection", "fol", "fuzzing"))
    most, original = study.size.percents[-1], wide(table, "trained")
    before, after = only(fol, variant="original"), only(fol, variant=list(_STRATEGIES), amount=most)
    out.rank(
        "FOL under PGD is higher before retraining than after", "Plots", before["fol_pgd"], after["fol_pgd"], ".2f"
    )
    out.rank("FOL is higher after FGSM than after PGD", "Plots", fol["fol_fgsm"], fol["fol_pgd"], ".2f")

    def of(source: str, *strategies: str, **levels: Any) -> pd.DataFrame:
        return only(chosen, variant=[f"{source} {how}" for how in strategies], **levels)

    def rank_static(claim: str, paper: str, higher: pd.DataFrame, lower: pd.DataFrame) -> None:
        beside = f" static; robust {spread(higher['robust_accuracy'])} against {spread(lower['robust_accuracy'])}"
        out.rank(claim, paper, higher["static_accuracy"], lower["static_accuracy"], beside=beside)

    gains = {"attacks": 30.48, "deepxplore": 84.62, "dlfuzz": 54.91, "adapt": 35.92}
    for source, gain in gains.items():
        claim = f"BE-ST and KM-ST beat DeepGini on the pool of {source}"
        rank_static(claim, f"{gain}% more gain", of(source, "be_st", "km_st"), of(source, "deep_gini"))
    for how, name in (("be_st", "BE-ST"), ("km_st", "KM-ST")):
        claim = f"{name} beats a random choice, on the pool of attacks"
        rank_static(claim, "Not tested", of("attacks", how), of("attacks", "random"))
    crossed = {"deepxplore": "50.0 and 46.8 against 37.0", "dlfuzz": "41.4 and 39.8 against 31.9"}
    for source, paper in (crossed | {"adapt": "45.3 and 42.5 against 33.4"}).items():
        sides = [
            of("attacks", *how)[f"static_on_{source}"] for how in (("be_st", "km_st"), ("deep_gini",), ("random",))
        ]
        claim = f"The lead over DeepGini carries over to the cases of {source}"
        out.rank(claim, paper, sides[0], sides[1], beside=f" static; random {spread(sides[2])}")
    fol_fuzz, adapt = only(fuzz, variant="fol_fuzz"), only(fuzz, variant="adapt")
    rank_static("FOL-Fuzz's cases retrain better than ADAPT's, at equal cost", "39.7% against 24.8%", fol_fuzz, adapt)
    claim = "ADAPT finds more cases than FOL-Fuzz"
    out.rank(claim, "10,457 against 7,897", adapt["cases"], fol_fuzz["cases"], ",.0f")
    best = of("attacks", "be_st", amount=most)
    beside = f" robust; static {spread(best['static_accuracy'])}"
    claim, paper = "Retraining raises robustness, under a fresh attack", "Up to 67% gain, measured as static accuracy"
    out.rank(claim, paper, best["robust_accuracy"], original["robust_accuracy"], beside=beside)
    clean = best["clean_accuracy"], original["clean_accuracy"]
    ours = f"{spread(clean[1])} → {spread(clean[0])}"
    paper = "99.0% → 99.0% on MNIST; 1.7 points lost at most"
    out.state("Clean accuracy falls by under 2 points", paper, ours, clean[1].mean() - clean[0].mean() < 0.02)

    shown = ["static_accuracy", "robust_accuracy", "robust_at_third", "clean_accuracy"]
    out.draw("Selection from the attacks' pool", of("attacks", *_STRATEGIES), shown, "% added")
    out.draw("FOL after retraining", fol, ["fol_fgsm", "fol_pgd"], "% added")
    out.draw("Fuzzers at equal cost", fuzz, ["cases", *shown[:3]], "passes")
    out.relate(
        "FOL against robustness", _with_fol(of("attacks", *_STRATEGIES), fol), ["fol_fgsm", "fol_pgd"], shown[:3]
    )
    return out


def _with_fol(chosen: pd.DataFrame, fol: pd.DataFrame) -> pd.DataFrame:
    return chosen.rename(lambda variant: variant.split()[1], level="variant").join(fol)
