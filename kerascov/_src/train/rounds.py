"""The rounds of `harden`: their figures, which was best, when to stop, and what to advise afterwards."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import tree
from scipy import special

from kerascov._src.core.context import Advance, Cost, RunContext
from kerascov._src.core.errors import NotFinite, Remedy
from kerascov._src.core.statistics import class_means, gmean, in_turns
from kerascov._src.measure.coverage.tracker import measure
from kerascov._src.problem import data
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import FiniteThreat, ThreatModel, check_threat
from kerascov._src.search.evaluation.cascade import Attacks
from kerascov._src.search.evaluation.evaluate import Evaluation, class_metrics, evaluated, fol_after_attack
from kerascov._src.search.evaluation.sweep import Sweep, seen_kinds, swept
from kerascov._src.train.balance import fallen_classes
from kerascov._src.train.cases import failing_cases, robot_attacks
from kerascov._src.train.history import Round
from kerascov._src.train.monitors import is_one_answer

_REFERENCE_INPUTS = 1000
_STATIC_SEEDS = 1000
# Attacking one input costs about as much as training on 15, and should take a tenth of a round.
_LEAST_ATTACKED, _EXAMPLES_PER_ATTACKED = 500, 150
_LEAST_SWEPT, _MOST_SWEPT, _SWEEPS_SHARE = 20, 500, 0.2


@dataclass(frozen=True, eq=False)
class RoundFigures:
    shown: dict[str, Any]  # fields of a `Round`
    collapsed: bool
    warnings: list[str]
    cost: Cost


def overlap(train: Any, validation: Any) -> int:
    """How many validation inputs equal a training input, or 0 if the training inputs repeat as often themselves."""

    def hashes(x: Any) -> list[int]:
        arrays = tree.flatten(x)
        return [
            hash(tuple(a[i].tobytes() if a.dtype != object else str(a[i]) for a in arrays))
            for i in range(len(arrays[0]))
        ]

    seen, counts = np.unique(hashes(train), return_counts=True)
    shared, repeating = np.isin(hashes(validation), seen), counts[counts > 1].sum() / counts.sum()
    return int(shared.sum()) if special.bdtrc(shared.sum() - 1, len(shared), repeating) < 0.001 else 0


def inputs_to_sweep(threat: ThreatModel, run: RunContext, max_passes: float) -> int:
    """As many as let the two sweeps fit their share of the budget, at the speed of the run so far."""
    if not (isinstance(threat, FiniteThreat) and threat.averaged):
        return 0
    passes = min(max_passes, run.limit * run.cost.passes / run.cost.seconds)
    count = int(min(_MOST_SWEPT, _SWEEPS_SHARE * passes / 2 / (1 + len(threat.including_unseen().variations))))
    return count if count >= _LEAST_SWEPT else 0


def seen_and_unseen(problem: Problem, validation: Batch, count: int, run: RunContext) -> Sweep | None:
    """A repair that is scored only on the kinds that it trained on flatters itself."""
    if not count or run.stop_reason == "interrupted":
        return None
    seen: Any = problem.threat
    some = validation.take(np.sort(np.random.default_rng(run.seed).permutation(validation.size)[:count]))
    wider = Problem(problem.spec, some.x, some.y, seen.including_unseen())
    return run.absorb(swept(wider, map(wider.checked, wider.source.shuffled()), RunContext(), seen_kinds(seen, seen)))


def sampled_rows(groups: np.ndarray, most: int, seed: int) -> np.ndarray:
    """At most so many random rows, in order, with as many of each group as can be."""
    order = np.random.default_rng(seed).permutation(len(groups))
    return np.sort(order[in_turns(groups[order])][:most])


def inputs_to_attack(examples_per_round: int) -> int:
    return max(_LEAST_ATTACKED, examples_per_round // _EXAMPLES_PER_ATTACKED)


class RoundEvaluator:
    """Scores the problem's model, as it is now, on the validation data, of which it attacks `most`.

    Attributes:
        right: Which validation inputs the model got right at the start, when the static examples were made too.
    """

    def __init__(
        self,
        problem: Problem,
        train: Any,
        validation: Batch,
        attacks: Attacks,
        most: int,
        max_class_drop: float,
        run: RunContext,
        certify: bool = False,
    ) -> None:
        self._problem, self._validation, self._attacks, self._run = problem, validation, attacks, run
        self._max_class_drop, self._method = max_class_drop, "ibp" if certify else None
        rows = np.random.default_rng(run.seed).permutation(data.count(train))[:_REFERENCE_INPUTS]
        self._reference = data.take(train, rows)
        rows = sampled_rows(problem.objective.groups(validation.y), most, run.seed)
        self._sample = validation.take(rows).renumbered()
        attacking = robot_attacks(check_threat(problem.threat))
        self._static = failing_cases(attacking, problem, self._sample.take(slice(_STATIC_SEEDS)), run.seed, run)
        self.right = problem.is_right(validation)
        run.spend(Cost(validation.size))

    def __call__(self) -> RoundFigures:
        problem, sample, old, every = self._problem, self._sample, self._static, self._validation
        objective, own = problem.objective, RunContext(None, self._run.seed, partial=False)
        result = evaluated(problem, sample.split(), own, self._attacks, self._method, metrics=not problem.classes)
        try:
            fol = fol_after_attack(problem, sample, own)
        except NotFinite:  # a gradient may be infinite behind finite outputs, and the evaluation has said so
            fol = np.full(1, np.nan)
        covered, static = self._coverage(own), math.nan
        if len(old.y):
            static = float(np.mean(~objective.failed(objective.decision(problem.predict_logits(old.x)), old.y)))
        outputs = problem.usual_outputs(every.x)
        right = ~objective.failed(outputs, every.y)
        own.spend(Cost(len(old.y) + every.size))
        self._run.spend(cost := own.cost)
        shown = {"static_accuracy": static, "coverage": covered, "fol": fol, "attacked": sample.size}
        shown |= _accuracies(result, right, every.y)
        if result.certified is not None:
            shown |= _certified(result, every.y)
        if problem.classes:
            shown["fallen_classes"] = fallen_classes(self.right, right, every.y, self._max_class_drop)
        return RoundFigures(shown, is_one_answer(problem.objective.predicted(outputs), every.y), result.warnings, cost)

    def _coverage(self, run: RunContext) -> dict[str, float]:
        try:
            return dict(run.absorb(measure(self._problem.spec, self._sample.x, reference=self._reference)))
        except NotFinite:
            if not data.has_gaps((self._sample.x, self._reference)):
                raise
            return {}  # a layer before the one that fills them in still has the empty cells


def _certified(result: Evaluation, labels: np.ndarray) -> dict[str, Any]:
    if not result.per_class:
        return {"certified_accuracy": result.certified_accuracy}
    proved, tried = np.bincount(result.y, result.certified), np.bincount(result.y)
    shares = np.bincount(labels)[: len(tried)] * (tried > 0)
    return {
        "certified_accuracy": float(np.average(proved / np.maximum(tried, 1), weights=shares)),
        "robust_gmean": gmean(proved, tried),
    }


def _accuracies(result: Evaluation, right: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Of all the validation inputs. Those not attacked are taken to hold as often as the attacked of their class."""
    figures = {name: getattr(result, name) for name in ("clean_accuracy", "robust_accuracy", "metrics", "per_output")}
    is_sample, classes = result.inputs < len(labels), list(result.per_class)
    holding = result.robust_accuracy / (result.clean_accuracy or 1)
    if is_sample:
        figures |= {"clean_accuracy": float(right.mean()), "robust_accuracy": float(right.mean() * holding)}
    if not classes:
        return figures
    clean, robust = (np.array(list(one.values())) for one in (result.clean_per_class, result.per_class))
    attacked = np.bincount(result.y)[classes]
    score = gmean(np.nan_to_num(robust) * attacked, attacked)
    if is_sample:
        held = np.divide(robust, clean, out=np.full(len(classes), holding), where=clean > 0)
        clean = class_means(right, labels)[classes]
        robust, counts = clean * held, np.bincount(labels)[classes]
        figures["robust_accuracy"] = float(right.mean() * (robust @ counts) / (clean @ counts or 1))
    return figures | {
        "metrics": class_metrics(clean.tolist(), robust.tolist()),
        "per_class": dict(zip(classes, zip(clean.tolist(), robust.tolist(), strict=True), strict=True)),
        "robust_gmean": score,
    }


_NEARLY = 0.98


@dataclass(eq=False)
class RoundLog:
    """The limits of a run, and its rounds so far. `cut` is why the last one ended early, if it did."""

    run: RunContext
    target: float
    max_clean_drop: float
    max_class_drop: float
    rounds: int
    max_passes: float
    update_cost: Cost
    averaged: bool = False  # the threat's; its worst case may stay at 0 while the model improves
    better: int = 1  # the direction in which a task's first metric improves, which settles ties
    history: list[Round] = field(default_factory=list)
    best_round: int = 0
    best_weights: list[np.ndarray] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cut: str | None = None
    closing: Cost = field(default_factory=Cost)  # of the work after the last round
    _judging: Cost = field(default_factory=Cost)
    _collapsed: bool = False

    def add(self, figures: RoundFigures, weights: list[np.ndarray], generated: int = 0, selected: int = 0) -> Round:
        shown: dict[str, Any] = figures.shown | {"generated": generated, "selected": selected}
        admissible = not (
            figures.collapsed or self._lost_too_much(shown["clean_accuracy"]) or shown.get("fallen_classes")
        )
        done = Round(len(self.history), **shown, admissible=admissible, cost=self.run.cost)
        if not self.history or (admissible and self._beats_best(done)):
            self.best_round, self.best_weights, self.warnings = done.round, weights, figures.warnings
        self.history.append(done)
        self._judging, self._collapsed = figures.cost, figures.collapsed
        return done

    @property
    def best(self) -> Round:
        return self.history[self.best_round]

    def stop_reason(self) -> str | None:
        last = self.history[-1]
        if self.best.robust_accuracy >= self.target:
            return "target"
        if not last.admissible and last.round:
            if self._lost_too_much(last.clean_accuracy):
                return "clean_accuracy"
            if self._collapsed or not last.fallen_classes:  # a fallen class is being lifted, so the run goes on
                return "collapse"
        return self.cut or ("rounds" if last.round >= self.rounds else self.out_of_budget())

    def out_of_budget(self) -> str | None:
        """Leaves room to judge the round."""
        needed = self.run.cost + self._judging + self.update_cost + self.closing
        if needed.seconds >= self.run.limit:
            return "time_limit"
        return "max_passes" if needed.passes >= self.max_passes else None

    def _beats_best(self, done: Round) -> bool:
        by_class = self.best.robust_gmean is not None  # not for a task, nor in a checkpoint of version 1

        def merit(one: Round) -> list[float]:
            held = one.robust_accuracy if one.certified_accuracy is None else one.certified_accuracy
            lead = one.robust_gmean if by_class else held
            own = [self.better * attacked for _, attacked in one.metrics.values()][: bool(self.best.metrics)]
            return np.nan_to_num(
                np.array([lead, *([one.static_accuracy] if self.averaged else []), *own]), nan=-1e300
            ).tolist()

        def overall(one: Round) -> float:
            return one.clean_accuracy + one.robust_accuracy

        # One input of a rare class moves the mean as much as many of the others, so a near tie goes by them all.
        nearly = by_class and merit(done)[0] >= _NEARLY * merit(self.best)[0] and done.certified_accuracy is None
        return merit(done) > merit(self.best) or (nearly and overall(done) > overall(self.best))

    def _lost_too_much(self, clean: float) -> bool:
        return bool(self.history) and self.history[0].clean_accuracy - clean > self.max_clean_drop + 1e-9


class RoundsAsEpochs(keras.callbacks.Callback):
    """Runs each epoch inside `one_round(number)`, so that the user's callbacks see one ordinary run."""

    def __init__(
        self, one_round: Callable[[int], contextlib.AbstractContextManager[None]], log: RoundLog, advance: Advance
    ) -> None:
        super().__init__()
        self._one_round, self._log, self._advance, self._round = one_round, log, advance, contextlib.ExitStack()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._round.enter_context(self._one_round(epoch))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._log.run.spend(self._log.update_cost)
        self._advance(1)
        if batch + 1 < self.params["steps"] and (reason := self._log.out_of_budget()):
            self._log.cut, self.model.stop_training = reason, True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trainer = self.model  # on JAX, this also brings the weights back from the training loop
        self._round.close()
        done = None if self._log.cut == "diverged" else self._log.history[-1]
        names: tuple[str, ...] = ("clean_accuracy", "robust_accuracy", "static_accuracy")
        names += ("certified_accuracy",) if self._log.history[0].certified_accuracy is not None else ()
        logs.update({f"val_{name}": getattr(done, name, math.nan) for name in names})
        if self._log.history[0].per_class:
            metrics = done.metrics if done else {}
            for name in ("balanced_accuracy", "worst_class_accuracy"):
                logs[f"val_clean_{name}"], logs[f"val_robust_{name}"] = metrics.get(name, (math.nan, math.nan))
        if self._log.stop_reason():
            trainer.stop_training = True


_DIVERGED = (
    "Training diverged: the model gave NaN or infinity. The best round before that is returned. Lower the "
    "optimizer's learning rate."
)


def overlap_warnings(shared: int, inputs: int) -> list[str]:
    text = f"{shared} of the {inputs} validation inputs are in the training data too, so the figures are too high."
    return [f"{text} Keep the two apart."] if shared else []


def advice_after(log: RoundLog, stop_reason: str, own_optimizer: bool) -> list[str]:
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
