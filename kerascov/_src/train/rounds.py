"""The rounds of `harden`: their figures, their budgets, which was best, and when to stop."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any

import keras
import numpy as np

from kerascov._src.core.context import Advance, Cost, RunContext
from kerascov._src.core.errors import NotFinite, warnings_collected
from kerascov._src.core.statistics import class_means, gmean
from kerascov._src.measure.coverage.tracker import measure
from kerascov._src.problem import data
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import FiniteThreat, ThreatModel, check_threat
from kerascov._src.search.evaluation.evaluate import Evaluation, class_metrics, fol_after_attack
from kerascov._src.search.evaluation.sweep import Sweep, seen_kinds, swept
from kerascov._src.train.cases import failing_cases, robot_attacks
from kerascov._src.train.history import Round
from kerascov._src.train.judging import Judge, Standing
from kerascov._src.train.trade import Terms, Trade

_REFERENCE_INPUTS = 1000
_STATIC_SEEDS = 1000
# Attacking one input costs about as much as training on 15, and should take a tenth of a round.
_LEAST_ATTACKED, _EXAMPLES_PER_ATTACKED = 500, 150
_LEAST_SWEPT, _MOST_SWEPT, _SWEEPS_SHARE = 20, 500, 0.2


@dataclass(frozen=True, eq=False)
class RoundFigures:
    shown: dict[str, Any]  # fields of a `Round`
    trade: Trade
    warnings: list[str]
    cost: Cost


def inputs_to_sweep(threat: ThreatModel | None, run: RunContext, max_passes: float) -> int:
    """As many as let the two sweeps fit their share of the budget, at the speed of the run so far."""
    if not (isinstance(threat, FiniteThreat) and threat.averaged):
        return 0
    passes = min(max_passes, run.limit * run.cost.passes / run.cost.seconds)
    count = int(min(_MOST_SWEPT, _SWEEPS_SHARE * passes / 2 / (1 + len(threat.including_unseen().variations))))
    return count if count >= _LEAST_SWEPT else 0


def seen_and_unseen(problem: Problem, seen: Any, validation: Batch, count: int, run: RunContext) -> Sweep | None:
    """A repair that is scored only on the kinds that it trained on flatters itself."""
    if not count or run.stop_reason == "interrupted":
        return None
    some = validation.take(np.sort(np.random.default_rng(run.seed).permutation(validation.size)[:count]))
    wider = Problem(problem.spec, some.x, some.y, seen.including_unseen())
    return run.absorb(swept(wider, map(wider.checked, wider.source.shuffled()), RunContext(), seen_kinds(seen, seen)))


def inputs_to_attack(examples_per_round: int) -> int:
    return max(_LEAST_ATTACKED, examples_per_round // _EXAMPLES_PER_ATTACKED)


class RoundEvaluator:
    """Scores the model, as it is now, against what it was when this was made.

    Attributes:
        given: The figures of that time, when the static examples were made too.
    """

    def __init__(self, judge: Judge, terms: Terms, rounds: int, train: Any, run: RunContext) -> None:
        self._judge, self._terms, self._rounds, self._run = judge, terms, rounds, run
        self._problem, self._sample = next(iter(judge.samples.values()))
        rows = np.random.default_rng(run.seed).permutation(data.count(train))[:_REFERENCE_INPUTS]
        self._reference = data.take(train, rows)
        attacking, seeds = robot_attacks(check_threat(self._problem.threat)), self._sample.take(slice(_STATIC_SEEDS))
        with warnings_collected():  # the judge says what matters of these inputs
            self._static = failing_cases(attacking, self._problem, seeds, run.seed, run)
        started = run.cost
        self.baseline = judge()
        self.given = self._figures(self.baseline, Trade(), started)

    def __call__(self) -> RoundFigures:
        started = self._run.cost
        now = self._judge()
        return self._figures(now, self._terms.weigh(self._judge, self.baseline, now, self._rounds), started)

    def _figures(self, now: Standing, trade: Trade, started: Cost) -> RoundFigures:
        problem, old, labels = self._problem, self._static, self._judge.every.y
        objective, own = problem.objective, RunContext(None, self._run.seed, partial=False)
        try:
            with warnings_collected():
                fol = fol_after_attack(problem, self._sample, own)
        except NotFinite:  # a gradient may be infinite behind finite outputs, and the evaluation has said so
            fol = np.full(1, np.nan)
        covered, static = self._coverage(own), math.nan
        if len(old.y):
            static = float(np.mean(~objective.failed(objective.decision(problem.predict_logits(old.x)), old.y)))
        self._run.spend(own.cost + Cost(len(old.y)))
        shown: dict[str, Any] = {
            "static_accuracy": static,
            "coverage": covered,
            "fol": fol,
            "attacked": self._sample.size,
        }
        shown |= _accuracies(now.first, now.clean[""].held, labels)
        if now.first.certified is not None:
            shown |= _certified(now.first, labels)
        shown["under"] = {
            name: float(np.average(one.held, weights=self._judge.weights(name))) for name, one in now.answers.items()
        }
        shown["under"][next(iter(self._judge.samples))] = shown["robust_accuracy"]
        spent = (after - before for after, before in zip(astuple(self._run.cost), astuple(started), strict=True))
        return RoundFigures(shown, trade, now.warnings, Cost(*spent))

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


_NOISE = 0.015
_STRIDE = 2  # the doublings by which a budget rises


@dataclass(eq=False)
class RoundLog:
    """The limits of a run, and its rounds so far. `cut` is why the last one ended early, if it did."""

    run: RunContext
    target: float
    terms: Terms
    rounds: int
    max_passes: float
    update_cost: Cost
    judging: Cost
    halvings: dict[str, int]  # of each threat whose budget is raised from round to round
    history: list[Round] = field(default_factory=list)
    best_round: int = 0
    best_weights: list[np.ndarray] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cut: str | None = None
    closing: Cost = field(default_factory=Cost)  # of the work after the last round
    _trades: list[Trade] = field(default_factory=list)

    def add(self, figures: RoundFigures, weights: list[np.ndarray], **more: Any) -> None:
        trade = figures.trade
        own: dict[str, Any] = {"generated": 0, "selected": 0, "cost": self.run.cost} | more
        own |= {name: getattr(trade, name) for name in ("gain", "loss", "admissible", "objection")}
        done = Round(len(self.history), **figures.shown, **own, fallen_classes=list(trade.fallen_classes))
        if not self.history or (not done.objection and self._beats_best(done)):
            self.best_round, self.best_weights, self.warnings = done.round, weights, figures.warnings
        self.history.append(done)
        self._trades.append(trade)
        self.judging = figures.cost

    @property
    def best(self) -> Round:
        return self.history[self.best_round]

    def next_shares(self) -> dict[str, float]:
        """Of the budgets: a stride past the breaking point at first, and then as the last round's loss allows."""
        first, last, shares = self.history[0], self.history[-1], {}
        for name, halvings in self.halvings.items():
            level = (
                -math.log2(last.shares.get(name, 1))
                if last.round
                else min(halvings - _STRIDE, _STRIDE * (self.rounds - 1))
            )
            allowed = self.terms.allowed(last.under.get(name, 0) - first.under.get(name, 0))
            allowed = min(allowed, self.terms.allowed(last.gain - 2 * last.loss))  # a close trade is not the best one
            if not last.admissible or last.loss > allowed:
                level += 1
            elif last.round and last.loss <= allowed * 2 / 3:
                level -= _STRIDE
            shares[name] = 0.5 ** min(max(level, 0), halvings + 1)
        return shares

    def stop_reason(self) -> str | None:
        last = self.history[-1]
        if self.best.robust_accuracy >= self.target:
            return "target"
        lost = [one.clean_loss > self.terms.max_clean_drop + 1e-9 for one in self._trades[-2:]]
        collapsed = bool(self._trades) and self._trades[-1].collapsed
        # One such round may be mended by a smaller budget, or by the falling rate.
        if lost and lost[-1] and (collapsed or lost == [True, True] or last.round >= self.rounds):
            return "clean_accuracy"
        if collapsed:
            return "collapse"
        return self.cut or ("rounds" if last.round >= self.rounds else self.out_of_budget())

    def in_time(self, seconds: float) -> str:
        """In words, and no more than the time limit leaves."""
        seconds = min(seconds, self.run.limit - self.run.seconds)
        return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:,.0f} minutes"

    def out_of_budget(self) -> str | None:
        """Leaves room to judge the round."""
        needed = self.run.cost + self.judging + self.update_cost + self.closing
        if needed.seconds >= self.run.limit:
            return "time_limit"
        return "max_passes" if needed.passes >= self.max_passes else None

    def _beats_best(self, done: Round) -> bool:
        best = self.best
        if best.round and not best.under:  # it is from a checkpoint that has no gains
            return done.robust_accuracy >= best.robust_accuracy
        # A later round has had more training, so a gain that is smaller only by the sample's noise does not lose.
        return self.terms.merit(done.gain + _NOISE, done.loss) >= self.terms.merit(best.gain, best.loss)


_TIMED_STEPS = 10


class RoundsAsEpochs(keras.callbacks.Callback):
    """Runs each epoch inside `one_round(number)`, so that the user's callbacks see one ordinary run."""

    def __init__(
        self, one_round: Callable[[int], contextlib.AbstractContextManager[None]], log: RoundLog, advance: Advance
    ) -> None:
        super().__init__()
        self._one_round, self._log, self._advance, self._round = one_round, log, advance, contextlib.ExitStack()
        self._ends: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._round.enter_context(self._one_round(epoch))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._log.run.spend(self._log.update_cost)
        self._advance(1)
        if len(self._ends) < (timed := min(_TIMED_STEPS, self.params["steps"])):
            self._ends.append(self._log.run.seconds)
            if len(self._ends) == timed > 1:  # the first step is traced, so only the gaps between their ends count
                self._estimate(float(np.median(np.diff(self._ends))))
        if batch + 1 < self.params["steps"] and (reason := self._log.out_of_budget()):
            self._log.cut, self.model.stop_training = reason, True

    def _estimate(self, step: float) -> None:
        log, updates = self._log, self.params["steps"]
        rounds = log.rounds + 1 - len(log.history)
        seconds = rounds * (updates * step + log.judging.seconds) + log.closing.seconds
        log.run.say(f"{rounds} × {updates:,} updates will take about {log.in_time(seconds)}.")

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
