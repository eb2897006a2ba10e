"""RobOT's four experiments, with random choice as a control and a fresh attack beside every static figure."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerascov import fuzzing, selection
from kerascov._src.core.context import RunContext, completed
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.studies import steps
from kerascov._src.studies.context import Pair, StudyContext
from kerascov._src.studies.protocols.robot_methods import Baseline, ReleasedFOLFuzz, clipped_attacks
from kerascov._src.studies.units import Trial, Unit, weights_of
from kerascov._src.train.cases import failing_cases

PAPER = "Wang et al., RobOT: Robustness-Oriented Testing for Deep Learning Systems"
POOLS = ("deepxplore", "dlfuzz", "adapt")
STRATEGIES, OUR_STRATEGIES = ("be_st", "km_st", "deep_gini"), ("be_st_unclipped", "random")
RIVALS = ("fol_fuzz_released", "fol_fuzz", "adapt", "fol_fuzz_budget_step", "noise")
_FOL_INPUTS, _FROZEN_PER_ATTACKED, _PERCENTILES = 500, 2, (5, 25, 50, 75, 95)
_LEAST_GRADIENT = 1e-3  # the authors' FOL-Fuzz skips seeds below it
_FOL_FUZZ_CANDIDATES, _NOISE_CANDIDATES = 150, 30  # a seed's most; FOL-Fuzz ends earlier if its queue runs dry
_MOST_PASSES_PER_CANDIDATE = 6


def units(study: StudyContext, seed: int) -> list[Unit]:
    found: list[Unit] = []
    size = study.size
    for name in study.models:
        base = {"trained": Unit(steps.trained, name, seed)}
        scored = {**base, "frozen": Unit(frozen, name, seed, needs=base)}
        found += scored.values()
        for source in ("attacks", *POOLS):
            needs = {**scored, "pool": Unit(pool, name, seed, source, needs=base)}
            percents = size.percents if source == "attacks" else size.fuzzer_percents
            strategies = STRATEGIES + OUR_STRATEGIES * (source == "attacks")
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
    scores, figures = [np.zeros(0)] * 4, {"cases": len(y), "failing_seeds": len(np.unique(x0, axis=0))}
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
        values = selection.fol(model, found.x, found.y, threat, x0=found.x0, clipped=True)[found.success]
        figures[f"fol_{name}"] = values.mean() if len(values) else math.nan
    return figures
