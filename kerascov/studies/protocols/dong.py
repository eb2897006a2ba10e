"""Dong et al.: seed models, each retrained on three attacks, and what coverage says of their robustness."""

import itertools
import math
import re
from typing import Any

import numpy as np
import pandas as pd

from kerascov import attacks, metrics
from kerascov.core.errors import InputError, warn
from kerascov.runtime.context import completed
from kerascov.studies import steps
from kerascov.studies.claims import Analysis, only, wide
from kerascov.studies.context import StudyContext
from kerascov.studies.correlation import correlate, differences
from kerascov.studies.units import Trial, Unit, weights_of

PAPER = "Dong et al., There is Limited Correlation between Coverage and Robustness for Deep Neural Networks"
_ATTACKS = ("fgsm", "jsma", "cw")
_DEFENCE = ("cav", "crr", "csr", "ccv", "cos")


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
        return [attacks.FGSM(threat.with_eps(threat.eps * share)) for share in (2 / 3, 1, 4 / 3)]
    if name == "jsma":
        one_pair = min(2.001 / study.train[0][0].size, 1)
        return [attacks.JSMA(gamma=max(share, one_pair), space=space) for share in (0.09, 0.1, 0.11)]
    constants = (0.1, 0.2, 0.3) if study.colour else (9, 10, 11)
    return [attacks.CW(None, 50, rounds=1, learning_rate=0.1, initial_constant=c, space=space) for c in constants]


def retrained(trial: Trial) -> None:
    study, model, rng, parts = trial.study, trial.original(), np.random.default_rng(trial.seed), []
    for attack in _strengths(study, trial.unit.variant):
        rows = rng.permutation(len(study.train[1]))[: trial.size.generated]
        found = completed(attack(model, *(part[rows] for part in study.train), seed=trial.seed))
        parts.append((found.x, found.y, found.x0, found.success))
    x, y, x0, success = map(np.concatenate, zip(*parts, strict=True))
    figures = {"cases": success.sum(), **steps.attack_metrics(study, model, x, y, x0)}
    suite = steps.tracker(study, model).update(study.test[0])
    before = suite.result()
    after = suite.update(x[success]).result() if success.any() else before
    figures |= {name: after[name] - before[name] for name in before}
    child = trial.retrained((x[success], y[success]))
    effects = metrics.defence(trial.original("parent"), child, *study.test)
    trial.record("retraining", figures | {name: effects[name] for name in _DEFENCE})
    trial.keep("weights", *weights_of(child))


def measured(trial: Trial) -> None:
    study, size, model = trial.study, trial.size, trial.original()
    figures: dict[str, Any] = {
        **steps.tracker(study, model).update(study.test[0]).result(),
        **steps.scores(trial, model),
    }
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


def analyse(table: pd.DataFrame, study: StudyContext) -> Analysis:
    out, models, criteria = Analysis(), wide(table, "models"), [criterion.name for criterion in study.criteria]
    clevers = [f"clever_{norm}" for norm in study.size.clever_norms]
    robustness, clever = ["log_lipschitz", *clevers], "clever_l2" if "clever_l2" in clevers else clevers[0]
    found = out.relate("Coverage against robustness", models, criteria, robustness)
    out.no_link("Coverage does not predict Lipschitz or CLEVER", "Mostly not significant", found)
    out.link("NC falls as CLEVER rises", "Weakly negative", found, {("nc", clever): -1})
    attacked = out.relate("Coverage against a fresh attack", models, criteria, ["robust_accuracy", "robust_at_third"])
    out.no_link("Coverage does not predict robust accuracy", "Not tested", attacked)
    among = out.relate("Criteria against each other", models, criteria, criteria)
    together = dict.fromkeys(itertools.combinations(("nc", "kmnc", "tknc", "lsc", "dsc"), 2), 1)
    out.link("NC, KMNC, TKNC, LSC and DSC move together", "Positive", among, together)
    out.link("NBC and SNAC move together", "Positive", among, {("nbc", "snac"): 1})

    gains = differences(models[robustness].reset_index(), ["model", "seed", "amount"], "variant", "none")
    changes = wide(table, "retraining").join(gains.set_index(models.index.names))
    gained = out.relate("Coverage gained against robustness gained", changes, criteria, robustness)
    out.no_link("Coverage gained does not predict robustness gained", "Almost no link", gained)
    described = [*steps.ATTACK_METRICS, *_DEFENCE]
    by_metric = out.relate("Attack and defence metrics against robustness gained", changes, described, robustness)
    out.relate("Attack and defence metrics against coverage gained", changes, described, criteria)
    falls, rises = ("acac", "ald_2", "ric", "nte"), ("ass", "actc")
    on_data = [
        (
            False,
            "CLEVER's gain falls with ACAC, ALD, RIC and NTE, and rises with ASS and ACTC",
            "On MNIST",
            falls,
            rises,
        ),
        (True, "The defence metrics go with CLEVER's gain", "On CIFAR-10", (), _DEFENCE),
    ]
    for colour, claim, paper, down, up in on_data:
        if colour == study.colour:
            out.link(claim, paper, by_metric, {(name, clever): 1 if name in up else -1 for name in (*down, *up)})
        else:
            out.skip(claim, paper, f"Needs {'colour' if colour else 'grey'} images")
    _agreement(out, models, criteria, robustness)
    return out


def _agreement(out: Analysis, models: pd.DataFrame, criteria: list[str], robustness: list[str]) -> None:
    def agreeing(frames: list[pd.DataFrame]) -> tuple[str, float | None]:
        signs = np.sign(np.stack([frame.to_numpy().ravel() for frame in frames]))
        same = np.ptp(signs[:, ~np.isnan(signs).any(axis=0)], axis=0) < 2
        return f"{same.sum()} of {len(same)} cells agree in sign", same.mean() if len(same) else None

    ours, share = agreeing([correlate(models, criteria, robustness, m).r for m in ("kendall", "spearman", "pearson")])
    out.state("Kendall, Spearman and Pearson agree", "They agree", ours, None if share is None else share > 0.75)
    families: dict[str, list[str]] = {}
    for name in models.index.unique("model"):
        families.setdefault(re.sub(r"[\d_-]+$", "", name), []).append(name)
    claim, paper = "Families of models disagree", "GoogLeNet often has the opposite sign"
    if len(families) < 2:
        out.skip(claim, paper, "Needs two families")
        return
    ours, share = agreeing(
        [correlate(only(models, model=names), criteria, robustness).r for names in families.values()]
    )
    out.state(claim, paper, f"{ours} over {len(families)} families", None if share is None else share < 0.5)
