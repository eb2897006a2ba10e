"""Yan et al.'s claims. Their figures for MNIST are those of LeNet-1, -4 and -5."""

import itertools

import pandas as pd

from kerascov._src.studies import evidence
from kerascov._src.studies.claims import Analysis, taus
from kerascov._src.studies.context import StudyContext
from kerascov._src.studies.evidence import PARENT
from kerascov._src.studies.steps import ATTACK_METRICS
from kerascov._src.studies.tables import only, spread, values, wide

DATA_SETS = ("mnist", "cifar10", "svhn")
_HIGH = 0.7  # on Guilford's scale. A monotone series has τ = ±1
# (as published for three data sets together, as recomputed from the authors' MNIST settings alone)
_POOLED = {("kmnc", "nbc"): (0.79, 0.25), ("kmnc", "snac"): (0.77, 0.23), ("lsc", "dsc"): (-0.2, 0.44)}


def analyse(out: Analysis, table: pd.DataFrame, study: StudyContext) -> None:
    criteria = [criterion.name for criterion in study.criteria]
    _coverage_and_robustness(out, table, criteria, study.size.steps)
    _faults(out, table)
    _growth(out, table, criteria)
    _retraining(out, table)
    settings = wide(table, "settings")
    paper = {"mnist": "τ = 0.84 on MNIST; 0.94 over three data sets"}
    out.link("NBC and SNAC agree", paper, settings, {("nbc", "snac"): 1})
    for pair, (pooled, mnist) in _POOLED.items():
        claim = f"{' and '.join(map(str.upper, pair))} {'agree' if pooled > 0 else 'disagree'}"
        quoted = f"τ = {pooled} over three data sets, but {mnist} on MNIST"
        if out.can_relate(claim, quoted, settings, [pair]):
            out.incomparable(claim, quoted, taus(settings, [pair]), "The claim rests on pooling the data sets")
    out.relate("Coverage against attack metrics", settings, criteria, ATTACK_METRICS)
    out.relate("Criteria against each other", settings, criteria, criteria)
    out.relate("Criteria as a suite grows", only(wide(table, "growth"), variant="pgd"), criteria, criteria)
    out.draw("Nested suites: coverage", wide(table, "suites"), criteria, "step")
    out.draw("Nested suites: robustness", wide(table, "nested"), ["robust_at_third", *ATTACK_METRICS], "step")
    out.draw("Coverage as a suite grows", wide(table, "growth"), criteria, "inputs")


def _coverage_and_robustness(out: Analysis, table: pd.DataFrame, criteria: list[str], last: int) -> None:
    start, end = (only(wide(table, "suites"), amount=step).groupby(PARENT).mean() for step in (0, last))
    rising = (end > start).mean(axis=1)
    out.above(
        "Coverage rises along the nested suites", "Plots", rising, 0.5, f"{spread(rising, '.0%')} of the criteria"
    )

    # Ranked within each parent, so that a difference between models cannot hide a trend.
    ranked = only(wide(table, "nested"), variant="guided").groupby(PARENT).rank()
    ranked["step"] = ranked.index.get_level_values("amount")
    cells = [("step", name) for name in ATTACK_METRICS]
    out.no_link("No attack metric follows it closely (|τ| < 0.7)", "None is monotone", ranked, cells, _HIGH)
    guided, chance = (values(table, "nested", "robust_at_third", how, amount=last) for how in ("guided", "random"))
    question = "Do inputs chosen for coverage harden more than random ones?"
    out.rank(question, None, guided, chance, beside=" robust at ε/3")

    settings, cells = wide(table, "settings"), list(itertools.product(criteria, ATTACK_METRICS))
    claim = "Most correlations of coverage with attack metrics are weak"
    paper = {"mnist": "16 of 88 cells above 0.4 on MNIST; none over three data sets"}
    if out.can_relate(claim, paper, settings, cells):
        sizes = evidence.intervals(settings, cells)["tau"].dropna().abs()
        ours = f"{(sizes > evidence.WEAK).sum()} of {len(sizes)} cells above 0.4, n = {len(settings)}"
        out.state(claim, paper, ours, evidence.mostly_weak(settings, cells))


def _faults(out: Analysis, table: pd.DataFrame) -> None:
    def mr(variant: str) -> pd.Series:
        return values(table, "faults", "mr", variant)

    paper = {
        "mnist": "99.9% to 100% against 2.8% to 4.3%",
        "cifar10": "89.8% to 99.9% against 42.2% to 42.9%",
        "svhn": "99.9% to 100% against 21.1% to 29.6%",
    }
    out.rank("PGD fails more seeds than DeepHunter", paper, mr("pgd"), mr("deephunter"))
    paper = {"mnist": "243 to 249 against 77", "cifar10": "93 to 107 against 8", "svhn": "166 to 175 against 9"}
    mutants, pgd = (values(table, "faults", "linf_255", variant) for variant in ("deephunter", "pgd"))
    out.rank("DeepHunter's changes are larger (L∞, of 255)", paper, mutants, pgd, ".0f")
    for variant, what in (("seeds only", "mutating only the seeds"), ("every mutant", "queueing every mutant")):
        question = f"At PGD's cost, does DeepHunter's guidance fail more seeds than {what}?"
        out.rank(question, None, mr("deephunter at equal cost"), mr(f"unguided, {variant}"))
    preserving, plain = (values(table, "preserving", "mr_adding_no_coverage", name) for name in ("preserving", "pgd"))
    ours = f"{spread(preserving)} of the inputs; plain PGD {spread(plain)}"
    out.above(
        "An attack can succeed and add no coverage, on over 90% of inputs", "Almost always", preserving, 0.9, ours
    )


def _growth(out: Analysis, table: pd.DataFrame, criteria: list[str]) -> None:
    def fifths(name: str, variant: str) -> pd.DataFrame:
        """The value after one, four and five fifths of the inputs."""
        curves = values(table, "growth", name, variant).droplevel("variant").unstack("amount")
        count = curves.shape[1]
        return curves.iloc[:, [count // 5 - 1, count - count // 5 - 1, -1]].set_axis([1, 4, 5], axis=1)

    measured = set(table.loc[table["part"] == "growth", "metric"])
    ratios = [name for name in criteria if name in measured and name.split("_")[0] in ("nc", "kmnc", "nbc", "snac")]
    claim = "NC, KMNC, NBC and SNAC level off: a fifth of the inputs gives over half"
    if ratios:
        early = pd.concat([(curve := fifths(name, "pgd"))[1] / curve[5] for name in ratios])
        out.above(claim, "Plots", early, 0.5, f"{spread(early, '.0%')} of the final value")
    else:
        out.skip(claim, "Plots", "Needs one of them")
    for variant, inputs in (("pgd", "adversarial"), ("clean", "clean")):
        claim = f"TKNP keeps growing on {inputs} inputs, at over half of its first rate"
        if "tknp" in measured:
            rate = ((curve := fifths("tknp", variant))[5] - curve[4]) / curve[1]
            out.above(claim, "Nearly linear", rate, 0.5, f"The last fifth adds {spread(rate, '.0%')} of the first")
        else:
            out.skip(claim, "Nearly linear", "Needs tknp")


def _retraining(out: Analysis, table: pd.DataFrame) -> None:
    none, mutants, pgd = (values(table, "crossed", "on_mutants", how) for how in ("none", "mutants", "pgd"))
    out.rank("Retraining on mutants helps against mutants", "It helps", mutants, none)
    paper = {"mnist": "9.6% to 30.5% against 0%", "svhn": "44.6% to 50.6% against at most 1.1%"}
    sides = [values(table, "crossed", "robust_accuracy", how) for how in ("pgd", "mutants")]
    out.rank("Against PGD, PGD training beats retraining on mutants", paper, sides[0], sides[1])
    paper = {"mnist": "90.5% against 90.1%, and the reverse for LeNet-1", "svhn": "81.7% against 70.7%"}
    out.rank("Against mutants, retraining on them beats PGD training", paper, mutants, pgd)
