"""Dong et al.: seed models, each retrained on three attacks, and what coverage says of their robustness."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from kerascov import attacks, coverage, metrics
from kerascov._src.core.context import completed
from kerascov._src.core.errors import InputError, warn
from kerascov._src.studies import claims, steps
from kerascov._src.studies.claims import PARENT, Analysis, Cell, only, wide
from kerascov._src.studies.steps import ATTACK_METRICS, Pair, StudyContext, Trial, Unit, weights_of

PAPER = "Dong et al., There is Limited Correlation between Coverage and Robustness for Deep Neural Networks"
_ATTACKS = ("fgsm", "jsma", "cw")
DEFENCE = ("cav", "crr", "csr", "ccv", "cos")
DATA_SETS = ("mnist", "cifar10")
_OF_ATTACK = (*ATTACK_METRICS, "cc")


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
    return coverage.Tracker(model, study.criteria).adapt(study.train[0])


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
    figures: dict[str, Any] = {**_tracker(study, model).update(study.test[0]).result(), **steps.scores(trial, model)}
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


def analyse(out: Analysis, table: pd.DataFrame, study: StudyContext) -> None:
    models, criteria = admitted(table), [criterion.name for criterion in study.criteria]
    clevers = [f"clever_{norm}" for norm in study.size.clever_norms]
    robustness, clever = ["log_lipschitz", *clevers], "clever_l2" if "clever_l2" in clevers else clevers[0]
    attacked, cells = ["robust_accuracy", "robust_at_third"], list(itertools.product(criteria, robustness))
    for name, columns in (("the Lipschitz bound", robustness[:1]), ("CLEVER", clevers)):
        out.no_link(
            f"No criterion predicts {name}", "Mostly not significant", models, [*itertools.product(criteria, columns)]
        )
    out.link("NC falls as CLEVER rises", "Weakly negative", models, {("nc", clever): -1})
    question = "Is every criterion a weak predictor of robust accuracy at ε/3?"
    out.no_link(question, None, models, [(name, "robust_at_third") for name in criteria])
    together = dict.fromkeys(itertools.combinations(("nc", "kmnc", "tknc", "lsc", "dsc"), 2), 1)
    out.link("NC, KMNC, TKNC, LSC and DSC move together", "Positive", models, together)
    out.link("NBC and SNAC move together", "Positive", models, {("nbc", "snac"): 1})

    changes = _changes(table, models.reindex(columns=robustness))
    claim = "No criterion's gain predicts the robustness gained"
    out.no_link(claim, "Almost no link", changes, cells)
    on_mnist = dict.fromkeys(("acac", "ald_2", "ric", "nte"), -1) | dict.fromkeys(("ass", "actc"), 1)
    for colour, claim, signs in (
        (False, "CLEVER's gain falls with ACAC, ALD, RIC and NTE, and rises with ASS and ACTC", on_mnist),
        (True, "The defence metrics go with CLEVER's gain", dict.fromkeys(DEFENCE, 1)),
    ):
        paper = "On CIFAR-10" if colour else "On MNIST"
        if colour == study.colour:
            out.link(claim, paper, changes, {(name, clever): sign for name, sign in signs.items()})
        else:
            out.skip(claim, paper, f"Needs {'colour' if colour else 'grey'} images")
    _agreement(out, models, cells, study.beside)

    out.relate("Coverage against robustness", models, criteria, robustness)
    out.relate("Coverage against a fresh attack", models, criteria, attacked)
    out.relate("Criteria against each other", models, criteria, criteria)
    out.relate("Coverage gained against robustness gained", changes, criteria, robustness)
    out.relate("Attack and defence metrics against robustness gained", changes, _OF_ATTACK + DEFENCE, robustness)
    out.relate("Attack and defence metrics against coverage gained", changes, _OF_ATTACK + DEFENCE, criteria)


def admitted(table: pd.DataFrame) -> pd.DataFrame:
    """The models that pass the gate, and whose parents do."""
    models = wide(table, "models")
    if "passes_gate" not in models:
        return models
    passing = models[models["passes_gate"] == 1]
    parents = only(passing, variant="none").index.droplevel(["variant", "amount"])
    return passing[passing.index.droplevel(["variant", "amount"]).isin(parents)]


def _changes(table: pd.DataFrame, robustness: pd.DataFrame) -> pd.DataFrame:
    """What each retraining was given, beside its robustness less its parent's."""
    parents = only(robustness, variant="none").groupby(PARENT).mean()
    gains = robustness - parents.reindex(robustness.index.droplevel(["variant", "amount"])).to_numpy()
    return wide(table, "retraining").join(gains, how="inner")


def _agreement(out: Analysis, models: pd.DataFrame, cells: list[Cell], beside: list[pd.DataFrame]) -> None:
    claim, paper = "Kendall, Spearman and Pearson agree", "They agree"
    if out.can_relate(claim, paper, models, cells):
        found = claims.intervals(models, cells, jointly=True)
        ours = f"Judged on the {((found['low'] > 0) | (found['high'] < 0)).sum()} cells whose τ has a certain sign"
        out.state(claim, paper, ours, claims.confirmed(models, cells))

    def compare(claim: str, paper: str, one: pd.DataFrame, other: pd.DataFrame) -> None:
        if out.can_relate(claim, paper, one, cells) and out.can_relate(claim, paper, other, cells):
            products = (claims.intervals(one, cells)["tau"] * claims.intervals(other, cells)["tau"]).dropna()
            ours = f"{(products < 0).sum()} of {len(products)} cells differ in sign, n = {len(one)} and {len(other)}"
            out.state(claim, paper, ours, claims.opposed(one, other, cells))

    claim, paper = "GoogLeNets disagree with the other families", "Often the opposite sign"
    is_googlenet = np.array([name.startswith("googlenet") for name in models.index.get_level_values("model")], bool)
    if 0 < is_googlenet.sum() < len(models):
        compare(claim, paper, models[is_googlenet], models[~is_googlenet])
    else:
        out.skip(claim, paper, "Needs GoogLeNets and another family")
    claim, paper = "Data sets disagree", "MNIST and CIFAR-10 do"
    if len(runs := claims.distinct_runs([models, *map(admitted, beside)])) < 2:
        out.skip(claim, paper, "Needs a run on the other data set, given as `beside`")
    else:
        compare(claim, paper, *runs)
