"""Yan et al.'s four questions: does coverage track robustness, find faults, guide retraining, or agree with itself?"""

from typing import Any

import numpy as np
import pandas as pd

from kerascov import attacks, coverage, fuzzing
from kerascov.runtime.context import completed
from kerascov.studies import steps
from kerascov.studies.claims import Analysis, decisive, only, span, spread, wide
from kerascov.studies.context import StudyContext, reseed
from kerascov.studies.units import Trial, Unit
from kerascov.training import AdversarialTraining

PAPER = "Yan et al., Correlations Between Deep Neural Network Model Coverage Criteria and Model Quality"
_PGD_STEPS, _GROWTH_POINTS = 20, 10
_PRESERVED = ("nc", "kmnc", "nbc", "snac")


def units(study: StudyContext, seed: int) -> list[Unit]:
    found, last = [], study.size.steps
    for name in study.models:
        base = {"trained": Unit(steps.trained, name, seed)}
        mutated = {**base, "faults": Unit(faults, name, seed, needs=base)}
        ordered = {**base, "suites": Unit(suites, name, seed, needs=mutated)}
        found += [*mutated.values(), ordered["suites"], Unit(growth, name, seed, needs=base)]
        found += [Unit(nested, name, seed, "guided", step, ordered) for step in range(1, last + 1)]
        found.append(Unit(nested, name, seed, "random", last, ordered))
        found += [Unit(crossed, name, seed, how, needs=mutated) for how in ("none", "mutants", "pgd")]
    return found


def _attacked(trial: Trial, model: Any, attack: attacks.Attack | None = None, count: int | None = None) -> Any:
    attack = attack or attacks.PGD(trial.threat, _PGD_STEPS)
    return completed(attack(model, *steps.first(trial.study.test, count or trial.size.attacked), seed=trial.seed))


def faults(trial: Trial) -> None:
    study, model, width = trial.study, trial.original(), steps.pixel_range(trial.study)
    seeds = steps.correct(model, steps.first(study.test, trial.size.attacked))
    pgd = completed(attacks.PGD(trial.threat, _PGD_STEPS)(model, *seeds, seed=trial.seed))
    distance = np.abs(trial.threat.space.to_pixels(pgd.x) - trial.threat.space.to_pixels(pgd.x0))
    linf = distance.reshape(len(distance), -1).max(axis=1)[pgd.success]
    found = {"pgd": (pgd.success.sum(), linf, pgd.cost)}
    single = steps.one_transform_each(trial, model, seeds)
    guided = steps.fuzzed(trial, fuzzing.DeepHunter(space=trial.threat.space), model, seeds, budget=pgd.cost.passes)
    for name, cases in (("deephunter", single), ("deephunter at equal cost", guided)):
        found[name] = cases.seeds["failing"], cases.linf, cases.cost
    for name, (failing, linf, cost) in found.items():
        size = 255 * linf.mean() / width if len(linf) else np.nan
        trial.record("faults", {"mr": failing / len(seeds[1]), "linf_255": size, "passes": cost.passes}, name)

    trial.keep(
        "test", *steps.all_mutants(steps.one_transform_each(trial, model, steps.correct(model, study.test)), "x", "y")
    )
    training = steps.correct(model, steps.first(study.train, trial.size.mutated))
    trial.keep("train", *steps.all_mutants(steps.one_transform_each(trial, model, training), "x", "y"))
    budget = 40 * trial.size.steps * trial.size.added  # enough failures for the greedy choice to matter
    failures = steps.fuzzed(trial, fuzzing.DeepHunter(space=trial.threat.space), model, training, budget=budget)
    trial.keep("failures", failures.x, failures.y)

    suite = coverage.Tracker(model, _PRESERVED).adapt(study.train[0]).update(study.test[0])
    for name, attack in (("pgd", None), ("preserving", attacks.CoveragePreservingPGD(trial.threat, suite))):
        result = _attacked(trial, model, attack, trial.size.preserved)
        unseen = result.success & ~np.any(list(suite.gain(result.x).values()), axis=0)
        trial.record("preserving", {"mr": result.success.mean(), "mr_adding_no_coverage": unseen.mean()}, name)


def growth(trial: Trial) -> None:
    model = trial.original()
    suite, found = steps.tracker(trial.study, model), _attacked(trial, model, count=5 * trial.size.attacked)
    for name, x in (("pgd", found.x), ("clean", found.x0)):
        suite.reset()
        for part in np.array_split(x, min(_GROWTH_POINTS, len(x))):
            result = suite.update(part).result()
            trial.record("growth", result, name, result.inputs)


def suites(trial: Trial) -> None:
    """Each step adds the failing inputs that raise coverage most, with every criterion weighted alike."""
    (x, y), size = trial.got("faults", "failures"), trial.size
    shuffled = np.random.default_rng(trial.seed).permutation(len(y))
    x, y, added = x[shuffled], y[shuffled], min(size.added, len(y) // size.steps)
    suite = steps.tracker(trial.study, trial.original()).update(trial.study.train[0])
    left, order = np.arange(len(y)), np.zeros(0, int)
    trial.record("suites", suite.result(), "guided", 0)
    for step in range(1, size.steps + 1):
        if added:
            gain = sum(gains / (np.abs(gains).max() or 1) for gains in suite.gain(x[left]).values())
            best = left[np.argsort(-gain, kind="stable")[:added]]
            left, order = np.setdiff1d(left, best), np.concatenate([order, best])
            suite.update(x[best])
        trial.record("suites", suite.result(), "guided", step)
    trial.keep("guided", x[order], y[order])
    trial.keep("random", x[: len(order)], y[: len(order)])


def nested(trial: Trial) -> None:
    cases = trial.got("suites", trial.unit.variant)
    count = len(cases[1]) * int(trial.unit.amount) // trial.size.steps
    model = trial.retrained(steps.first(cases, count))
    found = _attacked(trial, model)
    described = steps.attack_metrics(trial.study, model, found.x, found.y, found.x0)
    trial.record("nested", {"cases": count, **steps.scores(trial, model), **described})


def crossed(trial: Trial) -> None:
    study, how = trial.study, trial.unit.variant
    model = trial.retrained(trial.got("faults", "train")) if how == "mutants" else trial.original()
    if how == "pgd":
        rng = np.random.default_rng(trial.seed)
        reseed(model, rng)
        trainer, rows = AdversarialTraining(model, trial.threat, seed=trial.seed), rng.permutation(len(study.train[1]))
        trainer.compile()
        options = {"epochs": trial.size.adversarial_epochs, "shuffle": False, "verbose": 0}
        trainer.fit(*(part[rows] for part in study.train), batch_size=trial.size.batch_size, **options)
    trial.record(
        "crossed", {"on_mutants": steps.accuracy(model, trial.got("faults", "test")), **steps.scores(trial, model)}
    )
    if how != "mutants":
        suite = steps.tracker(study, model)
        nearest = attacks.CW(None, 50, rounds=1, learning_rate=0.1, initial_constant=10, space=trial.threat.space)
        for name, attack in (("pgd", None), ("cw", nearest)):
            found = _attacked(trial, model, attack)
            described = steps.attack_metrics(study, model, found.x, found.y, found.x0)
            trial.record("settings", {**suite.reset().update(found.x).result(), **described}, f"{how} {name}")


def analyse(table: pd.DataFrame, study: StudyContext) -> Analysis:
    out, criteria, described = Analysis(), [criterion.name for criterion in study.criteria], list(steps.ATTACK_METRICS)
    _coverage_and_robustness(out, table, criteria, study.size.steps)
    _faults(out, table, criteria)
    none, mutants, pgd = (only(wide(table, "crossed"), variant=how) for how in ("none", "mutants", "pgd"))
    out.rank("Retraining on mutants helps against mutants", "It helps", mutants["on_mutants"], none["on_mutants"])
    claim = "Against PGD, PGD training helps and mutants do not"
    out.rank(claim, "LeNet-5: 30.5% against 0%", pgd["robust_accuracy"], mutants["robust_accuracy"])
    claim = "Against mutants, retraining on them beats PGD training"
    out.rank(claim, "LeNet-5: 91.0% against 90.1%", mutants["on_mutants"], pgd["on_mutants"])

    agreement = out.relate("Criteria against each other", wide(table, "settings"), criteria, criteria)
    for pair, tau in {
        ("nbc", "snac"): 0.94,
        ("kmnc", "nbc"): 0.79,
        ("kmnc", "snac"): 0.77,
        ("lsc", "dsc"): -0.2,
    }.items():
        claim = f"{' and '.join(map(str.upper, pair))} {'agree' if tau > 0 else 'disagree'}"
        out.link(claim, f"τ = {tau}", agreement, {pair: np.sign(tau)})
    out.relate("Criteria as a suite grows", only(wide(table, "growth"), variant="pgd"), criteria, criteria)
    out.draw("Nested suites: coverage", wide(table, "suites"), criteria, "step")
    out.draw("Nested suites: robustness", wide(table, "nested"), ["robust_at_third", *described], "step")
    out.draw("Coverage as a suite grows", wide(table, "growth"), criteria, "inputs")
    return out


def _coverage_and_robustness(out: Analysis, table: pd.DataFrame, criteria: list[str], last: int) -> None:
    covered, retrained, described = wide(table, "suites"), wide(table, "nested"), list(steps.ATTACK_METRICS)
    gains = only(covered, amount=last).mean() - only(covered, amount=0).mean()
    ours = ", ".join(f"{name} {gain:+.3g}" for name, gain in gains.items())
    out.state("Coverage rises along the nested suites", "It rises", ours, (gains > 0).mean() > 0.5)

    def monotone(series: pd.Series) -> bool:
        return series.nunique() > 1 and (series.is_monotonic_increasing or series.is_monotonic_decreasing)

    shares = only(retrained, variant="guided").groupby(["model", "seed"])[described].agg(monotone).astype(float)
    ours = f"{int(shares.sum().sum())} of {shares.size} series are monotone"
    holds = None if last < 5 else shares.mean().max() <= 0.5  # a short series is often monotone by chance
    out.state("No attack metric follows it", "None is monotone", ours, holds)
    guided, chance = (only(retrained, variant=how, amount=last)["robust_at_third"] for how in ("guided", "random"))
    claim = "Inputs chosen for coverage harden more than random ones"
    out.rank(claim, "Not tested", guided, chance, beside=" robust at ε/3")
    cells = (
        out.relate("Coverage against attack metrics", wide(table, "settings"), criteria, described).to_frame().dropna()
    )
    strong = cells["r"].abs().round(1) > 0.4
    ours = f"{strong.sum()} of {len(cells)} cells are above; {span(cells)}"
    claim = "Coverage and attack metrics correlate weakly"
    out.state(claim, "Every |τ| is 0.4 or less", ours, not strong.any() if decisive(cells) else None)


def _faults(out: Analysis, table: pd.DataFrame, criteria: list[str]) -> None:
    pgd, single, guided = (
        only(wide(table, "faults"), variant=name) for name in ("pgd", "deephunter", "deephunter at equal cost")
    )
    beside = f"; guided, at PGD's cost, {spread(guided['mr'])}"
    out.rank(
        "PGD fails more seeds than DeepHunter", "LeNet-5: 99.9% against 4.3%", pgd["mr"], single["mr"], beside=beside
    )
    claim = "DeepHunter's changes are larger (L∞, of 255)"
    out.rank(claim, "LeNet-5: 249 against 77", single["linf_255"], pgd["linf_255"], ".0f")
    preserving, plain = (
        only(wide(table, "preserving"), variant=name)["mr_adding_no_coverage"] for name in ("preserving", "pgd")
    )
    ours = f"{spread(preserving)} of inputs; plain PGD {spread(plain)}"
    out.state("An attack can succeed and add no coverage", "Almost always", ours, preserving.mean() > 0.9)

    curves = wide(table, "growth").groupby(["variant", "amount"]).mean()
    ratios = [name for name in criteria if name in ("nc", "kmnc", "nbc", "snac", "tknc")]
    claim = "Ratio criteria level off early"
    if ratios:
        curve = curves.loc["pgd"][ratios]
        early = (curve.iloc[len(curve) // 5 - 1] / curve.iloc[-1]).dropna()
        ours = f"A fifth of the inputs gives {early.min():.0%} to {early.max():.0%} of the final value"
        out.state(claim, "Plots", ours, early.min() > 0.5)
    else:
        out.skip(claim, "Plots", "Needs other criteria")
    claim = "TKNP grows linearly, for clean and adversarial inputs alike"
    if "tknp" in criteria:
        fits = [curves.loc[name]["tknp"].reset_index().corr().iloc[0, 1] for name in ("clean", "pgd")]
        out.state(claim, "Plots", "Pearson's r: {:.3f} and {:.3f}".format(*fits), min(fits) > 0.99)
    else:
        out.skip(claim, "Plots", "Needs other criteria")
