"""Dong et al.: seed models, each retrained on three attacks, and what coverage says of their robustness."""

import math
from typing import Any

import numpy as np

from kerascov import attacks, coverage, metrics
from kerascov._src.core.context import completed
from kerascov._src.core.errors import InputError, warn
from kerascov._src.studies import steps
from kerascov._src.studies.context import Pair, StudyContext
from kerascov._src.studies.units import Trial, Unit, weights_of

PAPER = "Dong et al., There is Limited Correlation between Coverage and Robustness for Deep Neural Networks"
_ATTACKS = ("fgsm", "jsma", "cw")
DEFENCE = ("cav", "crr", "csr", "ccv", "cos")


def units(study: StudyContext, seed: int) -> list[Unit]:
    found = []
    for name in study.models:
        base = {"trained": Unit(steps.trained, name, seed)}
        found += [base["trained"], Unit(measured, name, seed, "none", needs=base)]
        for attack in _ATTACKS:
            child = Unit(retrained, name, seed, attack, needs=base)
            found += [child, Unit(measured, name, seed, attack, needs={"trained": child})]
    return found


def _strengths(study: StudyContext, name: str) -> list[attacks.Attack]:
    threat, space = study.threat, study.threat.space
    if name == "fgsm":
        # 0.01, 0.02 and 0.03 around CIFAR-10's 0.02; 0.2, 0.3 and 0.4 around MNIST's 0.3.
        shares = (1 / 2, 1, 3 / 2) if study.colour else (2 / 3, 1, 4 / 3)
        return [attacks.FGSM(threat.with_eps(threat.eps * share)) for share in shares]
    if name == "jsma":
        one_pair = min(2.001 / study.train[0][0].size, 1)
        gammas = (max(share, one_pair) for share in (0.09, 0.1, 0.11))
        return [attacks.JSMA(gamma=gamma, saliency="probabilities", space=space) for gamma in gammas]
    constants = (0.1, 0.2, 0.3) if study.colour else (9, 10, 11)
    options: dict[str, Any] = {"steps": study.size.cw_steps, "rounds": 1, "learning_rate": 0.1, "space": space}
    return [attacks.CW(initial_constant=constant, **options) for constant in constants]


def _tracker(study: StudyContext, model: Any) -> coverage.Tracker:
    return steps.adapted(study, coverage.Tracker(model, study.criteria))


def _attacked(trial: Trial, model: Any, examples: Pair, count: int) -> tuple[list[np.ndarray], float]:
    """(x, y, x0 and success of the attack at its three strengths, the passes that it took for an input)."""
    rng, parts, passes = np.random.default_rng(trial.seed), [], 0
    for attack in _strengths(trial.study, trial.unit.variant):
        rows = rng.permutation(len(examples[1]))[:count]
        found = completed(attack(model, examples[0][rows], examples[1][rows], seed=trial.seed))
        parts.append((found.x, found.y, found.x0, found.success))
        passes += found.cost.passes
    return [np.concatenate(part) for part in zip(*parts, strict=True)], passes / (len(parts) * len(rows))


def retrained(trial: Trial) -> None:
    """Attacks on training inputs make the new model, and attacks on test inputs the difference in coverage."""
    study, size, model = trial.study, trial.size, trial.original()
    (x, y, x0, success), passes = _attacked(trial, model, study.test, size.augmented)
    # CC counts passes in place of seconds, which would differ from run to run.
    figures = {**steps.attack_metrics(study, model, x, y, x0), "cc": passes}
    suite = _tracker(study, model).update(study.test[0])
    before = suite.result()
    after = suite.update(x[success]).result() if success.any() else before
    figures |= {name: after[name] - before[name] for name in before}

    (x, y, _, success), _ = _attacked(trial, model, study.train, size.generated)
    if study.is_trained(trial.unit.model):
        child = trial.retrained((x[success], y[success]))
    else:  # the authors' code starts from new weights
        child = trial.from_scratch(steps.joined(study.train, (x[success], y[success])), size.retraining_epochs)
    effects = metrics.defence(trial.original("parent"), child, *study.test)
    trial.record("retraining", figures | {"cases": success.sum()} | {name: effects[name] for name in DEFENCE})
    trial.keep("weights", *weights_of(child))


def measured(trial: Trial) -> None:
    study, size, model = trial.study, trial.size, trial.original()
    figures: dict[str, Any] = {
        **_tracker(study, model).update(study.test[0]).result(),
        **steps.scores(trial, model),
    }
    figures["passes_gate"] = figures["clean_accuracy"] >= size.least_accuracy
    try:
        figures["log_lipschitz"] = metrics.lipschitz(model).log_bound
    except InputError as error:
        warn(f"The Lipschitz bound of {trial.unit.model} is left out. {error}")
        figures["log_lipschitz"] = math.nan
    options = {"batches": size.clever_batches, "samples": size.clever_samples, "space": trial.threat.space}
    for norm in size.clever_norms:
        examples = steps.first(study.test, size.clever_inputs)
        figures[f"clever_{norm}"] = metrics.clever(model, *examples, norm, seed=trial.seed, **options).mean
    trial.record("models", figures)
