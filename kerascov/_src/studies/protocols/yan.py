"""Yan et al.'s four questions: does coverage track robustness, find faults, guide retraining, or agree with itself?"""

from typing import Any

import numpy as np

from kerascov import attacks, coverage, fuzzing
from kerascov._src.core.context import completed
from kerascov._src.studies import steps
from kerascov._src.studies.context import StudyContext, reseed
from kerascov._src.studies.protocols import yan_neurons
from kerascov._src.studies.units import Trial, Unit
from kerascov._src.train.adversarial import AdversarialTraining

PAPER = "Yan et al., Correlations Between Deep Neural Network Model Coverage Criteria and Model Quality"
_PGD_STEPS, _GROWTH_POINTS = 20, 10
_PRESERVED = ("nc", "kmnc", "nbc", "snac")
_GUIDES = {
    "deephunter at equal cost": coverage.NC,
    "unguided, seeds only": steps.NoMutant,
    "unguided, every mutant": steps.EveryMutant,
}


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


def _tracker(study: StudyContext, model: Any) -> coverage.Tracker:
    return steps.adapted(study, yan_neurons.tracker(model, study.train[0][:8], study.criteria))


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
    found["deephunter"] = single.seeds["failing"], single.linf, single.cost
    for name, guide in _GUIDES.items():
        fuzzer = fuzzing.DeepHunter(criterion=guide(), space=trial.threat.space)
        cases = steps.fuzzed(trial, fuzzer, model, seeds, budget=pgd.cost.passes, restart=True)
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
    suite, found = _tracker(trial.study, model), _attacked(trial, model, count=5 * trial.size.attacked)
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
    suite = _tracker(trial.study, trial.original()).update(trial.study.train[0])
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
    scores = steps.scores(trial, model, third=trial.unit.amount == trial.size.steps)
    trial.record("nested", {"cases": count, **scores, **described})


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
    on_mutants = steps.accuracy(model, trial.got("faults", "test"))
    trial.record("crossed", {"on_mutants": on_mutants, **steps.scores(trial, model, third=False)})
    if how != "mutants":
        suite = _tracker(study, model)
        nearest = attacks.CW(None, 50, rounds=1, learning_rate=0.1, initial_constant=10, space=trial.threat.space)
        for name, attack in (("pgd", None), ("cw", nearest)):
            found = _attacked(trial, model, attack)
            described = steps.attack_metrics(study, model, found.x, found.y, found.x0)
            trial.record("settings", {**suite.reset().update(found.x).result(), **described}, f"{how} {name}")
