"""Dong et al.'s claims, over the models that pass the accuracy gate."""

import itertools

import numpy as np
import pandas as pd

from kerascov._src.studies import evidence
from kerascov._src.studies.claims import Analysis
from kerascov._src.studies.context import StudyContext
from kerascov._src.studies.evidence import PARENT, Cell
from kerascov._src.studies.protocols.dong import DEFENCE
from kerascov._src.studies.steps import ATTACK_METRICS
from kerascov._src.studies.tables import only, wide

DATA_SETS = ("mnist", "cifar10")
_OF_ATTACK = (*ATTACK_METRICS, "cc")


def analyse(out: Analysis, table: pd.DataFrame, study: StudyContext) -> None:
    models, criteria = admitted(table), [criterion.name for criterion in study.criteria]
    clevers = [f"clever_{norm}" for norm in study.size.clever_norms]
    robustness, clever = ["log_lipschitz", *clevers], "clever_l2" if "clever_l2" in clevers else clevers[0]
    attacked = ["robust_accuracy", "robust_at_third"]
    for name, columns in (("the Lipschitz bound", robustness[:1]), ("CLEVER", clevers)):
        out.no_link(f"No criterion predicts {name}", "Mostly not significant", models, _cells(criteria, columns))
    out.link("NC falls as CLEVER rises", "Weakly negative", models, {("nc", clever): -1})
    question = "Is every criterion a weak predictor of robust accuracy at ε/3?"
    out.no_link(question, None, models, _cells(criteria, attacked[1:]))
    together = dict.fromkeys(itertools.combinations(("nc", "kmnc", "tknc", "lsc", "dsc"), 2), 1)
    out.link("NC, KMNC, TKNC, LSC and DSC move together", "Positive", models, together)
    out.link("NBC and SNAC move together", "Positive", models, {("nbc", "snac"): 1})

    changes = _changes(table, models.reindex(columns=robustness))
    claim = "No criterion's gain predicts the robustness gained"
    out.no_link(claim, "Almost no link", changes, _cells(criteria, robustness))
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
    _agreement(out, models, _cells(criteria, robustness), study.beside)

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


def _is_same_run(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    """A CSV file does not name its data set, but figures that agree give it away."""
    ours, theirs = one.align(other, join="inner")
    return not ours.empty and np.allclose(ours, theirs, equal_nan=True)


def _cells(rows: list[str], columns: list[str]) -> list[Cell]:
    return list(itertools.product(rows, columns))


def _changes(table: pd.DataFrame, robustness: pd.DataFrame) -> pd.DataFrame:
    """What each retraining was given, beside its robustness less its parent's."""
    parents = only(robustness, variant="none").groupby(PARENT).mean()
    gains = robustness - parents.reindex(robustness.index.droplevel(["variant", "amount"])).to_numpy()
    return wide(table, "retraining").join(gains, how="inner")


def _agreement(out: Analysis, models: pd.DataFrame, cells: list[Cell], beside: pd.DataFrame | None) -> None:
    claim, paper = "Kendall, Spearman and Pearson agree", "They agree"
    if out.can_relate(claim, paper, models, cells):
        found = evidence.intervals(models, cells, jointly=True)
        ours = f"Judged on the {((found['low'] > 0) | (found['high'] < 0)).sum()} cells whose τ has a certain sign"
        out.state(claim, paper, ours, evidence.confirmed(models, cells))

    def compare(claim: str, paper: str, one: pd.DataFrame, other: pd.DataFrame) -> None:
        if out.can_relate(claim, paper, one, cells) and out.can_relate(claim, paper, other, cells):
            products = (evidence.intervals(one, cells)["tau"] * evidence.intervals(other, cells)["tau"]).dropna()
            ours = f"{(products < 0).sum()} of {len(products)} cells differ in sign, n = {len(one)} and {len(other)}"
            out.state(claim, paper, ours, evidence.opposed(one, other, cells))

    claim, paper = "GoogLeNets disagree with the other families", "Often the opposite sign"
    is_googlenet = np.array([name.startswith("googlenet") for name in models.index.get_level_values("model")], bool)
    if 0 < is_googlenet.sum() < len(models):
        compare(claim, paper, models[is_googlenet], models[~is_googlenet])
    else:
        out.skip(claim, paper, "Needs GoogLeNets and another family")
    claim, paper = "Data sets disagree", "MNIST and CIFAR-10 do"
    if beside is None or _is_same_run(models, admitted(beside)):
        out.skip(claim, paper, "Needs a run on the other data set, given as `beside`")
    else:
        compare(claim, paper, models, admitted(beside))
