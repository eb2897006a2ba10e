"""RobOT's four experiments, with random choice as a control and a fresh attack beside every static figure."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pandas as pd
from keras import ops

from kerascov import attacks, fuzzing, selection
from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.context import RunContext, completed
from kerascov._src.measure.scores import CLIPPED_LOSS
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.attacks.loop import LossAndGradient, MethodState, Step, StepContext
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy
from kerascov._src.search.fuzzing.dlfuzz import AdaptStrategy, preferences
from kerascov._src.search.fuzzing.gradient import GradientStrategy
from kerascov._src.studies import steps
from kerascov._src.studies.claims import Analysis, Paper, only, spread, values, wide
from kerascov._src.studies.steps import Pair, StudyContext, Trial, Unit, weights_of
from kerascov._src.train.cases import failing_cases

PAPER = "Wang et al., RobOT: Robustness-Oriented Testing for Deep Learning Systems"
POOLS = ("deepxplore", "dlfuzz", "adapt")
STRATEGIES, OUR_STRATEGIES = ("be_st", "km_st", "deep_gini"), ("be_st_unclipped", "random")
RIVALS = ("fol_fuzz_released", "fol_fuzz", "adapt", "fol_fuzz_budget_step", "noise")
_FOL_INPUTS, _FROZEN_PER_ATTACKED, _PERCENTILES = 500, 2, (5, 25, 50, 75, 95)
_LEAST_GRADIENT = 1e-3  # the authors' FOL-Fuzz skips seeds below it
_FOL_FUZZ_CANDIDATES, _NOISE_CANDIDATES = 150, 30  # a seed's most; FOL-Fuzz ends earlier if its queue runs dry
_MOST_PASSES_PER_CANDIDATE = 6
_DLFUZZ_CYCLE = ("most_covered", "least_covered", "top_weights")


def units(study: StudyContext, seed: int) -> list[Unit]:
    found: list[Unit] = []
    size = study.size
    for name in study.models:
        base = {"trained": Unit(steps.trained, name, seed)}
        scored = {**base, "frozen": Unit(frozen, name, seed, needs=base)}
        found += scored.values()
        for source in ("attacks", *POOLS) if size.fuzzer_percents else ("attacks",):
            needs = {**scored, "pool": Unit(pool, name, seed, source, needs=base)}
            percents = size.percents if source == "attacks" else size.fuzzer_percents
            strategies = STRATEGIES + OUR_STRATEGIES if source == "attacks" else STRATEGIES
            found.append(needs["pool"])
            found += [Unit(selected, name, seed, f"{source} {how}", p, needs) for how in strategies for p in percents]
        found += [Unit(fuzzed, name, seed, rival, passes, scored) for rival in RIVALS for passes in size.passes]
    return found


def _replayed(trial: Trial) -> int:
    return min(trial.size.replayed, len(trial.study.train[1]))


def _failures(trial: Trial, source: str, examples: Pair, attacked: int, fuzzed: int) -> list[np.ndarray]:
    """(x, y, x0) of cases that fool the original, shuffled: most clipped FOLs tie at 0."""
    model, size, space = trial.original(), trial.size, trial.threat.space
    if source == "attacks":
        methods = list(clipped_attacks(trial.threat).values())
        problem = Problem(model, *steps.first(examples, attacked), trial.threat)
        found: Any = failing_cases(methods, problem, problem.whole(), trial.seed, RunContext())
    else:
        fuzzer = fuzzing.ADAPT(space=space) if source == "adapt" else Baseline(source, space)
        each = size.candidates if source == "adapt" else size.baseline_candidates
        seeds = steps.correct(model, steps.first(examples, math.ceil(fuzzed * size.candidates / each)))
        found = steps.fuzzed(trial, fuzzer, model, seeds, budget=each * len(seeds[1]))
    order = np.random.default_rng(trial.seed).permutation(len(found.y))
    return [found.x[order], found.y[order], found.x0[order]]


def frozen(trial: Trial) -> None:
    """The examples behind static accuracy, from test inputs. The original scores 0 on them."""
    attacked = _FROZEN_PER_ATTACKED * trial.size.attacked
    for source in ("attacks", *POOLS):
        cases = _failures(trial, source, trial.study.test, attacked, trial.size.fuzzed)[:2]
        trial.keep(source, *steps.first((cases[0], cases[1]), 2 * attacked))
    trial.record("fol", _flatness(trial, trial.original()), "original")


def pool(trial: Trial) -> None:
    source, model = trial.unit.variant, trial.original()
    x, y, x0 = _failures(trial, source, trial.study.train, _replayed(trial), trial.size.fuzzed)
    scores, figures = [np.zeros(0)] * 4, {"cases": len(y), "failing_seeds": len({one.tobytes() for one in x0})}
    if len(y):
        # The fuzzers have an L2 limit, under which the paper's FOL is the gradient's norm alone.
        threat = trial.threat if source == "attacks" else _unit_ball(trial)
        scores = [selection.fol(model, x, y, threat, x0=x0, clipped=clipped) for clipped in (True, False)]
        scores += [selection.deep_gini(model, x), selection.zol(model, x, y, clipped=True)]
        figures["share_with_fol_0"] = np.mean(scores[0] == 0)
    trial.keep("cases", x, y, *scores)
    trial.record("pools", figures)


def _unit_ball(trial: Trial) -> Threat:
    return Threat(1.0, "l2", space=trial.threat.space)


def selected(trial: Trial) -> None:
    (x, y, fol, unclipped, gini, loss), (source, strategy) = trial.got("pool", "cases"), trial.unit.variant.split()
    # A strategy that took most of a pool would be no choice.
    n = min(round(trial.unit.amount / 100 * 2 * _replayed(trial)), len(y) // 2)
    if strategy in ("km_st", "random"):
        rows = getattr(selection, strategy)(fol, n, seed=trial.seed)
    elif strategy == "deep_gini":
        rows = selection.top(gini, n)
    else:
        rows = selection.be_st(fol if strategy == "be_st" else unclipped, n, seed=None)  # the pool is shuffled
    is_largest = source == "attacks" and trial.unit.amount == trial.size.percents[-1]
    model, figures = _retrained(trial, (x[rows], y[rows]), source)
    figures |= {"cases": n, "mean_loss": loss[rows].mean() if n else math.nan}
    if source == "attacks":
        figures |= {f"static_on_{other}": steps.accuracy(model, trial.got("frozen", other)) for other in POOLS}
        trial.record("fol", _flatness(trial, model), strategy)
    if is_largest and n:
        for percentile in _PERCENTILES:
            trial.record("losses", {"loss": np.percentile(loss[rows], percentile)}, strategy, percentile)
    trial.record("selection", figures | steps.scores(trial, model, third=False))


def _retrained(trial: Trial, added: Pair, source: str) -> tuple[Any, dict[str, float]]:
    """As in the authors' code, the optimizer goes on, and the epoch with the best static accuracy is kept."""
    study, name, rng = trial.study, trial.unit.model, np.random.default_rng(trial.seed)

    def epochs() -> Iterator[Pair]:
        for _ in range(trial.size.retraining_epochs):
            rows = rng.permutation(len(study.train[1]))[: _replayed(trial)]
            yield steps.joined((study.train[0][rows], study.train[1][rows]), added)

    best, kept, state = math.nan, [], trial.got("trained", "optimizer")
    for model in study.fit_by_stages(name, trial.got("trained"), epochs(), trial.seed, optimizer_state=state):
        static = steps.accuracy(model, trial.got("frozen", source))
        if not static <= best:
            best, kept = static, weights_of(model)
    return study.model(name, kept), {"static_accuracy": best, "static_at_last_epoch": static}


def fuzzed(trial: Trial) -> None:
    """A fuzzer takes seed after seed until its passes are spent, as the paper's do until their minutes are."""
    model, rival, left = trial.original(), trial.unit.variant, trial.unit.amount
    (fuzzer, each), (x, y) = _rival(trial), trial.study.train
    parts, start, price = [], 0, float(_MOST_PASSES_PER_CANDIDATE)
    while left > max(0.02 * trial.unit.amount, 3 * price) and start < len(y):
        count = max(int(left / price / each), 1)
        seeds, start = (x[start : start + count], y[start : start + count]), start + count
        usable = steps.holds(model, seeds)
        if rival in ("fol_fuzz_released", "fol_fuzz"):
            usable &= selection.fol(model, *seeds, _unit_ball(trial), clipped=True) > _LEAST_GRADIENT
            left -= 2 * len(usable)
        if usable.any():
            budget = min(each * int(usable.sum()), max(int(left / price), 1))
            parts.append(steps.fuzzed(trial, fuzzer, model, (seeds[0][usable], seeds[1][usable]), budget=budget))
            left, price = left - parts[-1].cost.passes, parts[-1].cost.passes / max(parts[-1].tried, 1)
    cases = np.concatenate([x[:0], *(one.x for one in parts)]), np.concatenate([y[:0], *(one.y for one in parts)])
    model, figures = _retrained(trial, cases, "attacks")
    figures |= {"passes": trial.unit.amount - left, "cases": len(cases[1])}
    figures |= {f"{kind}_seeds": sum(one.seeds[kind] for one in parts) for kind in ("fuzzed", "failing")}
    trial.record("fuzzing", figures | steps.scores(trial, model, third=False))


def _rival(trial: Trial) -> tuple[fuzzing.Fuzzer, int]:
    """The fuzzer, and its candidates for a seed. The paper's have its L2 limit, and ours keep to the threat."""
    threat, space = trial.threat, trial.threat.space
    return {
        "fol_fuzz_released": (ReleasedFOLFuzz(space), _FOL_FUZZ_CANDIDATES),
        "fol_fuzz": (fuzzing.FOLFuzz(step_rule="gradient", space=space), _FOL_FUZZ_CANDIDATES),
        "adapt": (fuzzing.ADAPT(space=space), trial.size.candidates),
        "fol_fuzz_budget_step": (fuzzing.FOLFuzz(threat), _FOL_FUZZ_CANDIDATES),
        "noise": (fuzzing.RandomNoise(threat), _NOISE_CANDIDATES),
    }[trial.unit.variant]


def _flatness(trial: Trial, model: Any) -> dict[str, float]:
    """The mean clipped FOL of the cases that each attack makes against this model."""
    examples, threat, figures = steps.first(trial.study.test, _FOL_INPUTS), trial.threat, {}
    for name, attack in clipped_attacks(threat).items():
        found = completed(attack(model, *examples, seed=trial.seed))
        fols = selection.fol(model, found.x, found.y, threat, x0=found.x0, clipped=True)[found.success]
        figures[f"fol_{name}"] = fols.mean() if len(fols) else math.nan
    return figures


class ClippedPGD(attacks.PGD):
    """PGD on the loss of clipped probabilities, which has no gradient where the model is very sure."""

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        # The loss here is the log-odds against the label, which passes ±log(1e7) where a probability is clipped.
        live = ops.cast(ops.abs(seen.loss) <= CLIPPED_LOSS[1], "float32")
        return super().step(context, x, seen._replace(gradient=seen.gradient * rows.per_row(live, x)), memory)


def clipped_attacks(threat: Threat) -> dict[str, attacks.Attack]:
    """FGSM, and 10 steps of a sixth of the budget. Both start at random, and return their last point."""
    return {
        "fgsm": ClippedPGD(threat, 1, threat.budget, keep="last"),
        "pgd": ClippedPGD(threat, 10, threat.budget / 6, keep="last"),
    }


class ReleasedFOLFuzz(fuzzing.FOLFuzz):
    """FOL-Fuzz as in the authors' code: two raw steps a pop, no rival classes, and every failure counts.

    The printed algorithm keeps a failure only if its FOL sets a record, while ADAPT keeps them all.
    """

    def __init__(self, space: InputSpace) -> None:
        super().__init__(step_rule="gradient", steps=2, top_classes=1, space=space)

    def strategy(self, context: FuzzContext) -> Strategy:
        search = cast(GradientStrategy, super().strategy(context))
        search.choosy = False
        return search


class Baseline(fuzzing.ADAPT):
    """ADAPT's loop and objective, with the neurons that "deepxplore" or "dlfuzz" would choose."""

    def __init__(self, choice: str, space: InputSpace) -> None:
        super().__init__(space=space)
        self.choice = choice

    def strategy(self, context: FuzzContext) -> Strategy:
        return _FixedChoice(context, self)


class _FixedChoice(AdaptStrategy):
    def __init__(self, context: FuzzContext, fuzzer: Baseline) -> None:
        super().__init__(context, fuzzer)
        self._choice = fuzzer.choice

    def aim(self, active: list[SeedState], popped: list[Rows]) -> Rows:
        neurons = np.zeros((len(active), self.size), "float32")
        for row, seed in zip(neurons, active, strict=True):
            # Exponential clocks draw without replacement; the floor makes it uniform once weights run out.
            clocks = seed.rng.standard_exponential(self.size) / (self._weights(seed.state) + 1e-12)
            row[np.argpartition(clocks, self.chosen - 1)[: self.chosen]] = 1
        return {"neurons": neurons}

    def _weights(self, state: dict[str, Any]) -> np.ndarray:
        if self._choice == "deepxplore":
            return state["counts"] == 0
        turn = _DLFUZZ_CYCLE[len(state["records"]) % len(_DLFUZZ_CYCLE)]
        return preferences(turn, state["counts"], self.incoming, state["root"], self.threshold)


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
    _judge_flatness(out, table, most)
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


def _judge_flatness(out: Analysis, table: pd.DataFrame, most: float) -> None:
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
