"""CAGFuzz's claims. Its figures for MNIST are those of LeNet-1, -4 and -5."""

import pandas as pd

from kerascov._src.studies.claims import Analysis
from kerascov._src.studies.context import StudyContext
from kerascov._src.studies.tables import spread, values, wide

DATA_SETS = ("mnist", "cifar10")
_ERRORS = {"FGSM": (162, 69), "DeepHunter": (670, 193), "DeepXplore": (34, 20)}  # on MNIST, on CIFAR-10
_UNTRACEABLE = "The paper's count cannot be traced to any released loop, weights or images"


def analyse(out: Analysis, table: pd.DataFrame, study: StudyContext) -> None:
    _transfer(out, table, list(study.models))
    _errors(out, table)
    _retraining(out, table, study.size.epochs)
    shown = ["on_mixed", "clean_accuracy", "on_mutants"]
    out.draw("Training from new weights (Figure 8)", wide(table, "relearning"), shown, "epoch")
    out.draw("Fine-tuning on each method's mutants (Figure 9)", wide(table, "fine_tuning"), shown, "epoch")


def _transfer(out: Analysis, table: pd.DataFrame, models: list[str]) -> None:
    def after(*variants: str) -> pd.Series:
        return values(table, "transfer", "clean_accuracy", list(variants))

    paper = {"mnist": "73.0% against 60.7%", "cifar10": "32.1% against 14.7%"}
    out.rank("The AEG's mutants help as training data", paper, after("aeg"), after("none"))
    out.rank("Do the AEG's mutants help more than each image given twice?", None, after("aeg"), after("repeated"))
    paper = {"mnist": "73.0% against 71.1%", "cifar10": "32.1% against 31.3%"}
    out.rank("They help more than a model's own FGSM", paper, after("aeg"), after("own fgsm"))
    claim = "FGSM's examples help their own model most"
    if len(models) > 1:
        out.rank(claim, "Mostly", after("own fgsm"), after(*(f"fgsm of {name}" for name in models)))
    else:
        out.skip(claim, "Mostly", "Needs two models")


def _errors(out: Analysis, table: pd.DataFrame) -> None:
    def of(variant: str, metric: str = "errors_per_2000") -> pd.Series:
        return values(table, "errors", metric, variant)

    def distances(variant: str) -> str:
        return f" per 2,000 seeds, at L2 {spread(of('cagfuzz', 'l2'), '.2f')} and {spread(of(variant, 'l2'), '.2f')}"

    for name, (mnist, cifar10) in _ERRORS.items():
        paper = {"mnist": f"894 against {mnist}", "cifar10": f"284 against {cifar10}"}
        ours = f"{spread(of('cagfuzz'), '.0f')} against {spread(of(name.lower()), '.0f')}{distances(name.lower())}"
        out.incomparable(f"CAGFuzz finds more errors than {name}", paper, ours, _UNTRACEABLE)
    question = "Does CAGFuzz find more errors than noise of the same L2?"
    out.rank(question, None, of("cagfuzz"), of("noise"), ".0f", distances("noise"))
    steered = values(table, "steering", "failing_seeds", "steered")
    for variant, name in (("unsteered", "the paper's search"), ("noise", "noise")):
        question = f"Does our steered search fail more seeds than {name}, within the same L2?"
        out.rank(question, None, steered, values(table, "steering", "failing_seeds", variant))


def _retraining(out: Analysis, table: pd.DataFrame, epochs: int) -> None:
    def tuned(variant: str, metric: str = "on_mixed") -> pd.Series:
        return values(table, "retraining", metric, variant)

    def relearned(variant: str) -> pd.Series:
        return values(table, "relearning", "on_mixed", variant, amount=epochs)

    claim = "Accuracy is higher on clean inputs than on a set mixed with mutants"
    out.rank(claim, {"mnist": "LeNet-5: 98.6% against 93.0%"}, tuned("before", "on_mixed_unmutated"), tuned("before"))
    out.rank(
        "Training with 65% of the mutants raises the mixed figure", "Figure 8", relearned("cagfuzz"), relearned("none")
    )
    question = "Does training with the mutants raise the mixed figure more than with their unchanged seeds?"
    out.rank(question, None, relearned("cagfuzz"), relearned("seeds"), ".2%")
    for name in ("FGSM", "DeepHunter"):
        claim = f"Fine-tuning on them raises it more than on as many mutants of {name}"
        out.rank(claim, "Figure 9", tuned("cagfuzz"), tuned(name.lower()))
    question = "Does fine-tuning on the mutants raise robust accuracy at ε/3?"
    out.rank(question, None, tuned("cagfuzz", "robust_at_third"), tuned("before", "robust_at_third"))
