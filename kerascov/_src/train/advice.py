"""What `harden` tells its user when a run did not go as hoped: the cause, and what to try."""

from kerascov._src.core.errors import Remedy
from kerascov._src.train.history import Round
from kerascov._src.train.rounds import RoundLog

_DIVERGED = (
    "Training diverged: the model gave NaN or infinity. The best round before that is returned. Lower the "
    "optimizer's learning rate."
)


def overlapping(shared: int, inputs: int) -> list[str]:
    text = f"{shared} of the {inputs} validation inputs are in the training data too, so the figures are too high."
    return [f"{text} Keep the two apart."] * bool(shared)


def after_run(log: RoundLog, stop_reason: str, own_optimizer: bool) -> list[str]:
    if stop_reason == "diverged":
        return [_DIVERGED]
    static_only = [] if log.averaged else _static_only(log.history)
    return [*(static_only or _gave_up(log, stop_reason, own_optimizer)), *_weaker_outputs(log)]


def _gave_up(log: RoundLog, stop_reason: str, own_optimizer: bool) -> list[str]:
    first, last = log.history[0], log.history[-1]
    kept = f"Round {log.best_round} is returned." if log.best_round else "The model is returned as it was."
    milder = "Leave out optimizer=, so that a trial finds a safe learning rate. Or try" if own_optimizer else "Try"
    milder += " a milder threat"
    if stop_reason == "clean_accuracy":
        cause = f"Clean accuracy fell from {first.clean_accuracy:.1%} to {last.clean_accuracy:.1%}"
        remedy = f"{milder} or more data. To accept the loss, raise {Remedy('max_clean_drop', '--max-clean-drop')}."
    elif stop_reason == "collapse":
        cause, remedy = "The model gave one answer to every input", f"{milder} or more updates."
    elif last.fallen_classes:
        fallen = last.fallen_classes[0]
        cause = f"Class {fallen} lost more than {log.max_class_drop:.0%} of its clean accuracy"
        if fallen in first.per_class and fallen in last.per_class:
            cause = (
                f"Class {fallen} fell from {first.per_class[fallen][0]:.0%} to {last.per_class[fallen][0]:.0%} clean"
            )
        weight, limit = (
            Remedy("a larger class_weight for it", "--balanced"),
            Remedy("max_class_drop", "--max-class-drop"),
        )
        remedy = f"{milder} or {weight}. To accept the loss, raise {limit}."
    elif last.round and not log.best_round and stop_reason == "rounds" and first.robust_accuracy < first.clean_accuracy:
        measure = "The classes' robust accuracy" if first.per_class else "Robust accuracy"
        cause = f"{measure} was no better than at the start"
        remedy = f"{milder}, more updates, or more layers that are not frozen."
    else:
        return []
    return [f"{cause} in round {last.round}. {kept} {remedy}"]


def _weaker_outputs(log: RoundLog) -> list[str]:
    """A rare label, or a small class of a mask, can be given up as a rare class can."""
    first, best = log.history[0].per_output, log.best.per_output
    falls = {i: first[i][0] - best[i][0] for i in best if first[i][0] - best[i][0] > log.max_class_drop}
    if log.better < 0 or not falls:
        return []
    worst = max(falls, key=falls.__getitem__)
    return [
        f"The clean {next(iter(log.best.metrics))} of output {worst} fell from {first[worst][0]:.2f} to "
        f"{best[worst][0]:.2f}. If that matters, give the inputs that have it larger sample weights, or try a milder "
        "threat."
    ]


def _static_only(history: list[Round]) -> list[str]:
    first, last = history[0], history[-1]
    static, robust = last.static_accuracy - first.static_accuracy, last.robust_accuracy - first.robust_accuracy
    if static >= 0.1 and robust < 0.02 and last.static_accuracy > last.robust_accuracy and last.admissible:
        return [
            f"Static accuracy rose to {last.static_accuracy:.1%}, but robust accuracy is {last.robust_accuracy:.1%}, "
            f"from {first.robust_accuracy:.1%}: the model has learnt the old examples, and a fresh attack still breaks "
            "it. Use retraining='adversarial', with more updates if you already do."
        ]
    return []
