"""RobOT's claims. Every figure that the paper calls robustness is static accuracy."""

import pandas as pd

from kerascov._src.studies.claims import Analysis, Paper
from kerascov._src.studies.context import StudyContext
from kerascov._src.studies.protocols.robot import OUR_STRATEGIES, POOLS, STRATEGIES
from kerascov._src.studies.tables import only, spread, values, wide

DATA_SETS = ("mnist", "fashion_mnist", "svhn", "cifar10")
_NAMES = {"be_st": "BE-ST", "km_st": "KM-ST", "deep_gini": "DeepGini"}
_SOURCES = {"attacks": "FGSM and PGD", "deepxplore": "DeepXplore", "dlfuzz": "DLFuzz", "adapt": "ADAPT"}
_GAINS = {"attacks": 30.48, "deepxplore": 84.62, "dlfuzz": 54.91, "adapt": 35.92}
# Table IV on MNIST, for BE-ST, KM-ST and DeepGini.
_CROSSED = {"deepxplore": (86.1, 80.6, 73.7), "dlfuzz": (76.4, 74.7, 65.6), "adapt": (82.6, 75.7, 70.4)}
_FUZZED = {
    "mnist": "49.9% against 36.5%",
    "fashion_mnist": "54.6% against 16.3%",
    "svhn": "31.6% against 27.8%",
    "cifar10": "22.7% against 18.6%",
}
_FOUND = {
    "mnist": "5,196 against 4,130",
    "fashion_mnist": "21,872 against 18,527 in 20 minutes",
    "svhn": "33,692 against 24,864 in 20 minutes",
    "cifar10": "6,947 against 4,050 in 20 minutes",
}
_CLEAN = {
    "mnist": "99.02% → 98.95%",
    "fashion_mnist": "90.70% → 90.63%",
    "svhn": "88.84% → 87.13%",
    "cifar10": "90.39% → 90.13%",
}


def analyse(out: Analysis, table: pd.DataFrame, study: StudyContext) -> None:
    most = study.size.percents[-1]
    _flatness(out, table, most)
    _selection(out, table)
    _fuzzing(out, table)
    paper_strategies = [f"attacks {how}" for how in STRATEGIES]
    before = values(table, "trained", "clean_accuracy")
    after = values(table, "selection", "clean_accuracy", paper_strategies, amount=most)
    change = after.groupby(["model", "seed"]).mean() - before.droplevel(["variant", "amount"])
    fall = 2 if out.dataset == "svhn" else 0.5  # the paper's own falls, rounded up
    claim, ours = f"Clean accuracy falls by under {fall} points", f"{spread(before)} → {spread(after)}"
    if study.size.replayed < len(study.train[1]):
        out.incomparable(claim, _CLEAN, ours, "The paper retrains on the whole training set, and this run on a part")
    else:
        out.above(claim, _CLEAN, change, -fall / 100, ours)
    robust = values(table, "selection", "robust_accuracy", paper_strategies, amount=most)
    question = "Does retraining raise robust accuracy, under a fresh attack?"
    out.rank(question, None, robust, values(table, "trained", "robust_accuracy"))

    fol, shown = wide(table, "fol"), ["static_accuracy", "robust_accuracy", "clean_accuracy"]
    chosen = only(wide(table, "selection"), variant=[f"attacks {how}" for how in STRATEGIES + OUR_STRATEGIES])
    chosen = chosen.rename(lambda variant: variant.split()[1], level="variant")
    out.draw("Selection from the attacks' pool", chosen, shown, "% added")
    out.draw("The loss of the selected cases (Figure 4)", wide(table, "losses"), ["loss"], "percentile")
    out.draw("FOL after retraining", fol, ["fol_fgsm", "fol_pgd"], "% added")
    out.draw("Fuzzers at equal cost", wide(table, "fuzzing"), ["cases", *shown], "passes")
    out.relate("FOL against robustness", chosen.join(fol), ["fol_fgsm", "fol_pgd"], shown[:2])


def _flatness(out: Analysis, table: pd.DataFrame, most: float) -> None:
    for attack in ("fgsm", "pgd"):
        before = values(table, "fol", f"fol_{attack}", "original")
        after = values(table, "fol", f"fol_{attack}", list(STRATEGIES), amount=most)
        out.rank(f"FOL under {attack.upper()} is higher before retraining than after", "Plots", before, after, ".2f")
    fgsm, pgd = (values(table, "fol", f"fol_{attack}", ["original", *STRATEGIES]) for attack in ("fgsm", "pgd"))
    out.rank("FOL is higher after FGSM than after PGD", "Plots", fgsm, pgd, ".2f")


def _selection(out: Analysis, table: pd.DataFrame) -> None:
    def rank(claim: str, paper: Paper, source: str, higher: str, lower: str, metric: str = "static_accuracy") -> None:
        sides = [values(table, "selection", metric, f"{source} {how}") for how in (higher, lower)]
        out.rank(claim, paper, sides[0], sides[1], ".1f" if metric == "mean_loss" else ".1%")

    for source, gain in _GAINS.items():
        for how in STRATEGIES[:2]:
            claim = f"{_NAMES[how]} beats DeepGini on the pool of {_SOURCES[source]}"
            rank(claim, f"Plots; FOL gains {gain}% more, averaged over four data sets", source, how, "deep_gini")
    for how in STRATEGIES[:2]:
        claim = f"{_NAMES[how]} selects cases of higher loss than DeepGini"
        rank(claim, "Figure 4", "attacks", how, "deep_gini", "mean_loss")
    for source in POOLS:
        for how, figure in zip(STRATEGIES[:2], _CROSSED[source], strict=False):
            claim = f"{_NAMES[how]}'s lead over DeepGini carries over to the cases of {_SOURCES[source]}"
            paper = {"mnist": f"{figure}% against {_CROSSED[source][2]}%"}
            rank(claim, paper, "attacks", how, "deep_gini", f"static_on_{source}")
    for how in STRATEGIES:
        rank(f"Does {_NAMES[how]} beat a random choice from the attacks' pool?", None, "attacks", how, "random")
    rank("Does BE-ST do better with clipped FOL than with FOL on logits?", None, "attacks", "be_st", "be_st_unclipped")


def _fuzzing(out: Analysis, table: pd.DataFrame) -> None:
    def rank(claim: str, paper: Paper, higher: str, lower: str, metric: str = "static_accuracy") -> None:
        sides = [values(table, "fuzzing", metric, rival) for rival in (higher, lower)]
        out.rank(claim, paper, sides[0], sides[1], ",.0f" if metric == "cases" else ".1%")

    released = "fol_fuzz_released"
    rank("FOL-Fuzz's cases retrain better than ADAPT's, at equal cost", _FUZZED, released, "adapt")
    rank("ADAPT finds more cases than FOL-Fuzz", _FOUND, "adapt", released, "cases")
    rank("Do FOL-Fuzz's cases retrain better than those of random noise?", None, released, "noise")
    rank("Does FOL-Fuzz as released beat the algorithm as printed?", None, released, "fol_fuzz")
    rank("Does our FOL-Fuzz step, within the threat, beat the paper's?", None, "fol_fuzz_budget_step", released)
