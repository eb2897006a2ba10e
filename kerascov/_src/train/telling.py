"""What `harden` tells its user: a line for each round, the figures before and after, and what to try."""

import math
from collections.abc import Sequence

from kerascov._src.core.errors import Remedy
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.report import changes, terms
from kerascov._src.report.changes import Change, Judgement
from kerascov._src.search.evaluation.answers import CLEAN
from kerascov._src.train.history import Round
from kerascov._src.train.judging import Judge
from kerascov._src.train.rounds import RoundLog
from kerascov._src.train.trade import Trade

_FALLEN = 3
_DIVERGED = (
    "Training diverged: the model gave NaN or infinity. The best round before that is returned. Lower the "
    "optimizer's learning rate."
)


def round_line(log: RoundLog, judge: Judge) -> str:
    """On the last round. Of a curve, it has the full budget and the one nearest to that of training."""
    done, figures = log.history[-1], {"clean": log.history[-1].clean_accuracy}
    for name, curve in judge.curves.items():
        nearest = min(round(-math.log2(done.shares.get(name, 1e-9))), len(curve) - 1)
        figures |= {under: done.under[under] for under in (curve[0], curve[nearest]) if under in done.under}
    parts = [f"{under} {share:.1%}" for under, share in figures.items()]
    if (worst := done.worst_class) is not None:
        parts.insert(1, f"worst class {judge.names[worst]!r} {done.per_class[worst][0]:.0%}")
    elif done.metrics:
        metric, (clean, _) = next(iter(done.metrics.items()))
        parts.insert(1, f"{terms.name(metric)} {terms.figure(metric, clean)}")
    line = f"Round {done.round}: {', '.join(parts)}."
    if not done.round:
        return line
    line += " It is the best so far." if log.best is done else f" {done.objection or 'An earlier round was better.'}"
    left = (log.rounds - done.round) * (done.cost.seconds - log.history[-2].cost.seconds) + log.closing.seconds
    return line if log.stop_reason() else f"{line} About {log.in_time(left)} to go."


def verdict(log: RoundLog, names: Sequence[str], tested: Judgement | None, trade: Trade) -> str:
    """`trade` is that on the test data."""
    first, best = log.history[0], log.best
    if not best.round:
        why = "No round was a good trade" if len(log.history) > 1 else "No round ran"
        return f"{why}, so the model is as it was."
    if tested is None:
        figures = {CLEAN: (first.clean_accuracy, best.clean_accuracy)}
        figures |= {under: (share, best.under[under]) for under, share in first.under.items()}
        for one in set(log.terms.weak) & set(first.per_class):
            figures[f"clean, class {names[one]!r}"] = first.per_class[one][0], best.per_class[one][0]
        lines = [f"  {under}: {was:.1%} → {now:.1%}" for under, (was, now) in figures.items()]
        return "\n".join(
            [f"Round {best.round} is the best. These figures chose it, so verify them on other data:", *lines]
        )
    weak = [names[one] for one in log.terms.weak]
    shown = [
        row
        for row in tested.rows
        if row.kind == "overall"
        or (row.kind == "metric" and row.metric in ("precision", "recall", "mae", "macro_f1", "miou") and not row.head)
        or (row.kind == "class" and row.under == CLEAN and not row.head and row.class_ in weak)
    ]
    return "\n".join(
        [
            f"Round {best.round} is the best. On test data, which chose nothing, with the 95% interval of each change:",
            *(_line(row) for row in shown if row.metric != "macro_f1" or not best.per_class),
            *(changes.sentence(row) for row in [row for row in tested.fallen if row.class_ is not None][:_FALLEN]),
            *(unconfirmed(trade) or ["The test data bears the trade out."]),
        ]
    )


def _line(row: Change) -> str:
    about = terms.name(row.metric) if row.kind == "metric" else row.class_ and f"class {row.class_!r}"
    name = ", ".join(filter(None, [row.under, about, row.head and f"head {row.head!r}"]))
    line = f"  {name}: {terms.figure(row.metric, row.old)} → {terms.figure(row.metric, row.new)}"
    change = f" ({100 * row.low:+.1f} to {100 * row.high:+.1f} points, on {row.inputs:,} inputs)"
    return line + change if row.metric == "accuracy" else line


def unconfirmed(trade: Trade) -> list[str]:
    text = f"The test data does not show that the returned model is a good trade. {trade.objection}"
    return [text] if trade.objection else []


def overlaps(shared: int, inputs: int) -> list[str]:
    text = f"{shared} of the {inputs} validation inputs are in the training data too, so the figures are too high."
    return [f"{text} Keep the two apart."] if shared else []


def advice(log: RoundLog, stop_reason: str, own_optimizer: bool, corruptions: ThreatModel | None) -> list[str]:
    if stop_reason == "diverged":
        return [_DIVERGED]
    first, last = log.history[0], log.history[-1]
    static_only = [] if corruptions or last.fallen_classes or stop_reason == "collapse" else _static_only(first, last)
    if static_only or not last.objection or (log.best_round and last.admissible) or stop_reason == "interrupted":
        return static_only
    ways = "Leave out optimizer=, so that a trial finds a safe learning rate. Or try" if own_optimizer else "Try"
    if stop_reason == "collapse":
        ways += " a milder threat or more updates."
    elif last.fallen_classes and stop_reason != "clean_accuracy":
        ways += f" a milder threat or {Remedy('a larger class_weight for the class', '--balanced')}."
        ways += f" To accept the loss, raise {Remedy('max_class_drop', '--max-class-drop')}."
    elif last.admissible and last.loss <= log.terms.accepted + 0.01:
        ways += " more updates, more validation data, or more layers that are not frozen."
    else:
        limit = Remedy("max_clean_drop", "--max-clean-drop")
        ways += f" a milder threat or more data. To accept a loss, state it as {limit}."
    kept = f"Round {log.best_round} is returned." if log.best_round else "The model is returned as it was."
    return [f"Round {last.round} is no good trade. {last.objection} {kept} {ways}"]


def _static_only(first: Round, last: Round) -> list[str]:
    static, robust = last.static_accuracy - first.static_accuracy, last.robust_accuracy - first.robust_accuracy
    at_full_budget = min(last.shares.values(), default=1) == 1
    if static >= 0.1 and robust < 0.02 and last.static_accuracy > last.robust_accuracy and at_full_budget:
        return [
            f"Static accuracy rose to {last.static_accuracy:.1%}, but robust accuracy is {last.robust_accuracy:.1%}, "
            f"from {first.robust_accuracy:.1%}: the model has learnt the old examples, and a fresh attack still breaks "
            "it. Use retraining='adversarial', with more updates if you already do."
        ]
    return []
