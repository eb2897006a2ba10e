"""`evaluate`: clean and robust accuracy, with the evidence."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerascov._src.core.context import Advance, Cost, RunContext, ignore
from kerascov._src.core.errors import one_of, whole_number
from kerascov._src.core.results import Result
from kerascov._src.core.statistics import clopper_pearson, in_turns
from kerascov._src.measure import performance
from kerascov._src.measure.scores import fol_of
from kerascov._src.problem import data
from kerascov._src.problem.cluster import connected, shard_size
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import QUICK, ThreatModel, check_threat, variation_names
from kerascov._src.search.attacks.base import Attack, AttackBatch, attack_batch
from kerascov._src.search.attacks.cascade import (
    Attacks,
    CascadeState,
    Outcome,
    Planned,
    Record,
    Stage,
    check_attacks,
    needs_gradients,
    planned,
)
from kerascov._src.search.attacks.loop import can_be_judged
from kerascov._src.search.attacks.pgd import PGD
from kerascov._src.search.certification.exact import branch, with_time_shares
from kerascov._src.search.certification.prover import METHODS, Prover
from kerascov._src.search.certification.reading import check_provable
from kerascov._src.search.evaluation import checks as checking

_PROVING_SHARE = 0.5  # of a time limit
_MEASURING, _NEEDED = 50, 2000  # added to a salt
# Long attacks begin with this share of the survivors, or with the share that so many inputs are of all, or with a few.
_NEAREST_SHARE, _NEAREST_OF_ALL, _FEWEST_NEAREST = 0.05, 10, 3
FOL_INPUTS = 256


class Evaluator:
    """Runs cascades on one problem, in this process or in shards on Ray, and keeps their stages and checks."""

    def __init__(self, problem: Problem, run: RunContext, threat: ThreatModel | None = None) -> None:
        """`threat` stands in for the problem's, such as one of another budget."""
        self.problem, self.run = problem, run
        self.threat: Any = threat or problem.threat
        self._stages: dict[Any, Stage] = {}
        self._optional: set[Any] = set()
        self.has_proofs = self.is_exhaustive = False
        self._checks = {name: checking.Check(name, "skipped", "Pass checks=True.") for name in checking.NAMES}
        self._searches = checking.black_box_is_weaker([], 0)
        self._converged: checking.Check | None = None  # if long attacks have followed short ones
        self._needed: list[Attack] = []  # what a check has shown every survivor to need

    def predict(self, batch: data.Batch, place: int | None = None) -> CascadeState:
        """Begin the record of checked inputs. The randomness of a sample's rows follows their `place` in it."""
        known = attack_batch(self.problem, batch, self.run)
        return CascadeState(known if place is None else known.take(slice(None), indices=place + np.arange(batch.size)))

    def attack(
        self, state: CascadeState, attacks: Any, salt: int = 0, advance: Advance = ignore, metrics: bool = True
    ) -> None:
        """Run `attacks=`, or an effort, on the unbroken inputs. Runs with one salt add up in the same stages.

        With `metrics`, attacks go on to the worst point where a metric needs it: for a task, or for two classes.
        """
        plan, record, task = planned(attacks, self.threat, state.batch), state.record, self.problem.objective.metric
        self.is_exhaustive |= not self.problem.is_random and any(attack.is_exhaustive for attack, *_ in plan)
        measuring = metrics and bool(task)
        among = ~record.proved if measuring else state.open
        short, long = [one for one in plan if not one.long], [one for one in plan if one.long]
        stages = self._cascade(state, short, among, salt, measuring, advance)
        if long:
            survivors = int(state.open.sum())
            # What longer climbs break says nothing about who needs a longer search, so each has its own reach.
            for _, kind in itertools.groupby(long, lambda one: one.attack.uses_gradients):
                stages += self._nearest_first(state, list(kind), salt + len(stages))
            converged = checking.converged(stages[len(short) :], survivors)
            self._converged = max(self._converged or converged, converged, key=_gravity)
        for position, (stage, one) in enumerate(zip(stages, plan, strict=True)):
            self.add(stage, salt + position, optional=one.fallback)
        for position, (attack, *_) in enumerate(plan):
            if getattr(attack, "give_up", False) and can_be_judged(state.batch):
                whole = copy.copy(attack)
                vars(whole)["give_up"] = False
                stages += self._nearest_first(state, [Planned(whole)], salt + position)
                self.add(dataclasses.replace(stages[-1], attack=f"control: {whole!r}"))
        self._weigh(state, stages)
        if metrics and (task or self.problem.classes == 2):
            record.measured[among] = measuring | ~record.broken[among]
            if (rest := ~record.measured & ~state.open).any():  # their verdicts are known, so a short run will do
                brief = plan[:1] if isinstance(attacks, list) else planned(QUICK, self.threat, state.batch)
                for stage in self._cascade(state, brief, rest, salt + _MEASURING, True):
                    self.run.spend(stage.cost)
            record.measured[:] = ~record.cut_short

    def _nearest_first(self, state: CascadeState, plan: list[Planned], salt: int) -> list[Stage]:
        """Attack the survivors nearest to failing and a seeded control, and go twice as far down as any that fails."""
        record, order, every = state.record, state.nearest_first(), np.arange(len(state.batch))
        block = max(_FEWEST_NEAREST, math.ceil(len(order) * max(_NEAREST_SHARE, _NEAREST_OF_ALL / len(every))))
        control = state.batch.control(np.isin(every, order[block:]), block)
        unranked = state.open & (state.no_gradient | record.bad_gradient)
        chosen, done = np.isin(every, [*order[:block], *control]) | unranked, np.zeros(len(every), bool)
        runs: list[list[Stage]] = []
        while not runs or chosen.any():
            runs.append(self._cascade(state, plan, chosen, salt))
            done |= chosen
            last = int(np.flatnonzero(record.broken[order]).max(initial=-1)) + 1
            # What was cut short has not spoken for the rest.
            reach = len(order) if (record.cut_short & done).any() else last + max(last, block)
            chosen = np.isin(every, order[:reach]) & ~done
        return [functools.reduce(Stage.__add__, stages) for stages in zip(*runs, strict=True)]

    def _weigh(self, state: CascadeState, stages: list[Stage]) -> None:
        """Once gradients are shown to mislead, surviving them is no evidence."""
        searches = checking.black_box_is_weaker(stages, int((~state.record.broken).sum()))
        self._searches = max(self._searches, searches, key=_gravity)
        state.record.doubted[:] |= self.is_misled

    @property
    def is_misled(self) -> bool:
        return any(map(checking.shows_misleading, (self._searches, *self._checks.values())))

    def prove(self, state: CascadeState, prover: Prover, rows: np.ndarray) -> None:
        """Have bounds try these inputs, of which none is broken."""
        self.has_proofs = True
        if len(rows):
            state.record.proved[rows] = prover.prove(state.batch.take(rows)).stage >= 0

    def add(self, stage: Stage, key: Any = None, optional: bool = True) -> None:
        """Count a stage. An optional one is listed only if it did something."""
        key = stage.attack if key is None else key
        self._stages[key] = self._stages[key] + stage if key in self._stages else stage
        self._optional |= {key} if optional else set()
        self.run.spend(stage.cost)

    def check(self, state: CascadeState, slopes: bool = False, probes: bool = False, basics: bool = True) -> None:
        """Run the checks that need inputs, unless earlier inputs have served."""
        if basics and self._open("deterministic"):
            self._note([checking.deterministic(state.batch)])
        if basics and (self._open("outputs_are_logits") or self.problem.warnings):
            self._note([checking.outputs_are_logits(state.batch)])
        if slopes and self._open("black_box_is_weaker"):
            self._note(*checking.estimated_slopes(state, self.threat))
        if probes and self._open(*checking.PROBES):
            self._note(*checking.probes(state, self.threat, self._converged))
        stages = self._cascade(state, list(map(Planned, self._needed)), state.open, _NEEDED) if self._needed else []
        for stage in stages:
            self.add(stage)
        self._weigh(state, [Stage("", True), *stages])

    @property
    def stages(self) -> list[Stage]:
        """An attack that no input was left for keeps its row, with 0 attacked. One that never began has none."""
        return [
            stage
            for key, stage in self._stages.items()
            if stage.attacked or stage.cost.passes or not (key in self._optional or self.run.stop_reason)
        ]

    def checks(self, outcome: Outcome) -> list[checking.Check]:
        cascade = [stage for key, stage in self._stages.items() if isinstance(key, int)]
        return [
            self._checks["deterministic"],
            self._checks["outputs_are_logits"],
            checking.gradients_exist(cascade, int(outcome.no_gradient.sum())),
            max(self._searches, self._checks["black_box_is_weaker"], key=_gravity),
            *(self._checks[name] for name in checking.PROBES),
        ]

    @property
    def has_doubts(self) -> bool:
        """Whether a check has warned so far."""
        return any(check.status == "warn" for check in (self._searches, *self._checks.values()))

    def warnings(self, outcome: Outcome) -> list[str]:
        told = [check.message for check in self.checks(outcome) if check.status == "warn"]
        return told if self.is_misled else told + checking.without_slope(outcome.no_slope)

    def _open(self, *names: str) -> bool:
        return all(self._checks[name].status == "skipped" for name in names)

    def _note(
        self, checks: Iterable[checking.Check], stages: Iterable[Stage] = (), needed: Iterable[Attack] = ()
    ) -> None:
        self._needed += needed
        self._checks |= {check.name: check for check in checks}
        for stage in stages:
            self.add(stage)

    def _cascade(
        self,
        state: CascadeState,
        plan: list[Planned],
        among: np.ndarray,
        salt: int,
        measuring: bool = False,
        advance: Advance = ignore,
    ) -> list[Stage]:
        if not self.run.cluster:
            return state.cascade(plan, among, salt, measuring, advance)
        size, done = shard_size(self.problem.batch_size), []
        shards = state.batch.in_shards(_attack_shard, size, plan, salt, measuring, per_input=(state.record, among))
        for rows, (record, stages) in shards:
            data.put(state.record, rows, record)
            done.append(stages)
            advance(len(record.x))
        return [functools.reduce(Stage.__add__, stages) for stages in zip(*done, strict=True)]


def _gravity(check: checking.Check) -> int:
    return ("skipped", "pass", "warn").index(check.status)


def _attack_shard(
    batch: AttackBatch, record: Record, among: np.ndarray, plan: list[Planned], salt: int, measuring: bool
) -> tuple[Record, list[Stage]]:
    return record, CascadeState(batch, record).cascade(plan, among, salt, measuring)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """A model's accuracy under fresh attack, with the evidence.

    Attributes:
        robust_accuracy: The share of all inputs that are classified correctly and survive every attack. It is NaN if
            the attacks decided no input. For a random model, both accuracies are means over fresh passes.
        interval: Its 95% Clopper-Pearson interval. The upper end counts undecided inputs as robust.
        certified_accuracy: With `certify`, the share of all inputs that bounds prove robust; otherwise None. True
            robust accuracy lies between this and `robust_accuracy`.
        exhaustive: Whether every variation that the threat allows was tried on each survivor, as can be done for a
            finite threat or a small `Table`. No other attack can then lower `robust_accuracy`.
        undecided: How many unbroken inputs were cut short, or gave the attacks nothing sound to follow. They do not
            count as robust.
        per_class: Robust accuracy by true class, for the classes present.
        clean_per_class: Clean accuracy in the same form.
        metrics: Figures as (clean, attacked). A classifier has "balanced_accuracy", the mean over its classes, and
            "worst_class_accuracy", the lowest. Two classes add "precision", "recall", "f1", "auc", "pr_auc" and
            "alerts_per_1000", and more add "macro_f1". One of `kc.tasks` has its own, such as {"mae": (3.1, 7.4)},
            and its accuracies are the shares of inputs that pass. Attacked figures are NaN if attacks were cut short.
        per_output: A task's first metric for each output, label or class of a mask, in the same form.
        x: The worst case of each input. Of a dataset, only `keep` failures, as evenly over the classes as can be.
        x0: The clean form of each row of `x`.
        y: The label of each row of `x`.
        indices: The position in the data of each row of `x`.
        correct: For every input, whether it is right when clean.
        robust: For every input, whether it survived.
        certified: With `certify`, whether each input is proved; otherwise None.
        variation: For every input, the name of the variation of a finite threat that broke it, or None.
        class_names: The name of each class, if the data has them.
        stages: Each attack's contribution; see `to_frame()`.
        checks: The tests for misleading gradients, each with a `name`, a `status` and a `message`.
    """

    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    inputs: int
    undecided: int
    threat: Any
    per_class: dict[int, float]
    x: Any = field(repr=False)
    x0: Any = field(repr=False)
    y: np.ndarray = field(repr=False)
    indices: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)
    robust: np.ndarray = field(repr=False)
    stages: tuple[Stage, ...] = field(repr=False)
    checks: tuple[checking.Check, ...] = field(repr=False)
    warnings: list[str]
    labels: str
    stop_reason: str | None
    cost: Cost
    variation: np.ndarray = field(default_factory=lambda: np.zeros(0, object), repr=False)
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)
    per_output: dict[int, tuple[float, float]] = field(default_factory=dict, repr=False)
    clean_per_class: dict[int, float] = field(default_factory=dict, repr=False)
    certified_accuracy: float | None = None
    certified: np.ndarray | None = field(default=None, repr=False)
    exhaustive: bool = False
    files: np.ndarray | None = field(default=None, repr=False)
    class_names: list[str] | None = field(default=None, repr=False)

    @property
    def verdicts(self) -> dict[str, int]:
        """How many inputs are "proved" (by bounds), "broken" (by an attack, or wrong when clean) and "unknown"."""
        proved = 0 if self.certified is None else int(self.certified.sum())
        broken = self.inputs - int(self.robust.sum()) - self.undecided
        return {"proved": proved, "broken": broken, "unknown": self.inputs - proved - broken}

    def to_frame(self) -> Any:
        """One row per attack."""
        import pandas as pd

        rows = [(s.attack, s.attacked, s.broken, s.cost.forward, s.cost.backward, s.cost.seconds) for s in self.stages]
        return pd.DataFrame(rows, columns=["attack", "attacked", "broken", "forward", "backward", "seconds"])


def accuracy(outcome: Outcome) -> float:
    """Robust accuracy, unless every input that needed an attack is undecided."""
    unknown = outcome.undecided.any() and not (outcome.correct & ~outcome.undecided).any()
    return math.nan if unknown else float(outcome.held.mean())


def interval(outcome: Outcome) -> tuple[float, float]:
    return clopper_pearson(outcome.held.sum(), len(outcome.held), outcome.undecided.sum())


def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    threat: ThreatModel | None = None,
    attacks: Attacks = None,
    *,
    certify: bool | str = False,
    checks: bool | None = None,
    keep: int = 100,
    batch_size: int | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    ray: str | None = None,
    verbose: bool = False,
) -> Evaluation:
    """Measure robust accuracy: attack a model afresh, and report the worst case for each input.

    Each attack runs only on the inputs that are still standing, and leaves an input at its first success.

    Args:
        attacks: "standard" (the default; for a `kc.Threat` it is PGD, APGD, targeted APGD, then Square or random
            search), "quick" (40 APGD steps in all, and a search where there is no gradient), or a list of attacks built
            with the same threat.
        certify: Whether to prove first what bounds can, as `kc.certify` does, and to attack only the rest. It may name
            a method, such as "ibp".
        checks: Whether to run those checks for misleading gradients that cost attacks of their own. By default they run
            with the standard attacks, and one short search runs with the quick ones. The others always run.
        keep: For a dataset, how many failures to return.

    Returns:
        An `Evaluation`. Inputs that a time limit cuts short are undecided, and do not count as robust.

    Example:
        ```python
        result = kc.evaluate(model, x, y, threat, "quick")
        print(result.clean_accuracy, result.robust_accuracy, result.interval)
        ```
    """
    threat, attacks = check_threat(threat), check_attacks(attacks)
    method, keep = proving_method(certify, model, threat), whole_number("keep", keep, 0)
    run = RunContext(time_limit, seed, verbose, connected(ray))
    problem = Problem(model, x, y, threat, gradients=needs_gradients(attacks, checks), batch_size=batch_size)
    room = keep if problem.source.is_stream else None
    return with_users_rows(evaluated(problem, problem.chunks(), run, attacks, method, checks, room), problem.source)


def evaluated(
    problem: Problem,
    batches: Iterable[data.Batch],
    run: RunContext,
    attacks: Attacks,
    method: str | None = None,
    checks: bool | None = None,
    room: int | None = None,
) -> Evaluation:
    """`evaluate` on checked batches. It keeps `room` failures, or else the worst case of every input."""
    evaluator = Evaluator(problem, run)
    return summary(evaluator, *cascaded(evaluator, batches, attacks, method, checks, room))


def cascaded(
    evaluator: Evaluator,
    batches: Iterable[data.Batch],
    attacks: Attacks,
    method: str | None = None,
    checks: bool | None = None,
    room: int | None = None,
    metrics: bool = True,
) -> tuple[Outcome, tuple[Any, ...], bool]:
    """(each input's outcome, the examples, whether there were labels)."""
    problem, run = evaluator.problem, evaluator.run
    prover = Prover(problem, method) if method else None
    slopes = attacks == "quick" and checks is not False
    probes = attacks in (None, "standard") if checks is None else checks
    outcomes, examples = [], []
    with run.progress("Attacking", problem.source.length) as advance:
        pieces = with_time_shares(batches, problem.source.length, run) if prover else ((one, None) for one in batches)
        for piece, own_time in pieces:
            state = evaluator.predict(piece)
            if prover:
                with run.within(_PROVING_SHARE):
                    evaluator.prove(state, prover, np.flatnonzero(state.open))
            evaluator.attack(state, attacks, advance=advance, metrics=metrics)
            evaluator.check(state, slopes, probes)
            if prover and own_time:
                with own_time():
                    evaluator.add(branch(prover, state, np.arange(len(state.batch))))
            outcomes.append(state.outcome(metrics))
            if room is None:
                examples.append(state.examples(slice(None)))
            else:
                examples = _kept([*examples, state.examples(np.flatnonzero(state.record.broken))], room, problem)
    return data.concatenate(outcomes), data.concatenate(examples), state.batch.labelled


def with_users_rows(result: Evaluation, source: Source) -> Evaluation:
    """With its examples in the form of the user's data, and that data's names."""
    shown = {name: source.presented(getattr(result, name), result.indices) for name in ("x", "x0")}
    return dataclasses.replace(
        result, **shown, files=source.files, class_names=source.class_names or result.class_names
    )


def proving_method(certify: bool | str, model: Any, threat: ThreatModel) -> str | None:
    if not certify:
        return None
    check_provable(model, threat, "certify=")
    return one_of("certify", certify, METHODS) if isinstance(certify, str) else "auto"


def _kept(examples: list[Any], most: int, problem: Problem) -> list[Any]:
    """The first `most` of these parts, with the classes in turns."""
    sizes = [len(part[3]) for part in examples]
    labels = np.concatenate([problem.objective.groups(part[2]) for part in examples])
    chosen = np.split(np.isin(np.arange(sum(sizes)), in_turns(labels)[:most]), np.cumsum(sizes))
    parts = [data.take(part, rows) for part, rows in zip(examples, chosen, strict=False)]
    return [part for part in parts if len(part[3])] or parts[:1]


def class_metrics(clean: list[float], attacked: list[float]) -> dict[str, tuple[float, float]]:
    """From the accuracies of each class."""
    ways: dict[str, Any] = {"balanced_accuracy": np.mean, "worst_class_accuracy": np.min}
    return {name: (float(way(clean)), float(way(attacked))) for name, way in ways.items() if clean}


def summary(evaluator: Evaluator, outcome: Outcome, examples: tuple[Any, ...], labelled: bool) -> Evaluation:
    checks, stop_reason, undecided = evaluator.checks(outcome), evaluator.run.stop_reason, int(outcome.undecided.sum())
    warnings = evaluator.warnings(outcome)
    if stop_reason and undecided:
        warnings.append(
            f"The attacks stopped early ({stop_reason}), and {undecided} undecided inputs do not count "
            "as robust. Allow more time, or evaluate fewer inputs."
        )
    objective = evaluator.problem.objective
    objective.check_labels_seen()
    if (chosen := evaluator.threat.attacked_classes(objective.classes)) is not None and not chosen[
        outcome.classes
    ].any():
        warnings.append("No input is of a class that the threat attacks, so nothing was changed. Give such inputs.")
    classes = np.unique(outcome.classes).tolist() if objective.classes else []
    by, is_known = (
        performance.scorer_of(objective),
        not (np.isnan(outcome.after).any() or math.isnan(accuracy(outcome))),
    )
    worst = (
        performance.decided(by, by.rows(outcome.before, one), outcome.undecided)
        for one in (outcome.after, outcome.by_part)
    )
    metrics, parts = (performance.compared(by, by.rows(outcome.before), one if is_known else None) for one in worst)
    each = next((pair for name, pair in parts.items() if name.startswith(performance.EACH)), ((), ()))
    robust_per_class = {c: accuracy(data.take(outcome, outcome.classes == c)) for c in classes}
    clean_per_class = {c: float(outcome.right[outcome.classes == c].mean()) for c in classes}
    balanced = class_metrics(list(clean_per_class.values()), list(robust_per_class.values()))
    return Evaluation(
        clean_accuracy=float(outcome.right.mean()),
        robust_accuracy=accuracy(outcome),
        interval=interval(outcome),
        inputs=len(outcome.robust),
        undecided=undecided,
        threat=evaluator.threat,
        per_class=robust_per_class,
        clean_per_class=clean_per_class,
        class_names=list(objective.class_names) if objective.class_names else None,
        **dict(zip(("x", "x0", "y", "indices"), examples, strict=True)),
        correct=outcome.correct,
        robust=outcome.robust,
        stages=tuple(evaluator.stages),
        checks=tuple(checks),
        warnings=warnings,
        labels="given" if labelled else "predicted",
        stop_reason=stop_reason,
        cost=evaluator.run.cost,
        variation=variation_names(evaluator.threat, outcome.broken_by),
        metrics=performance.overall(metrics) | balanced,
        certified_accuracy=float(outcome.proved.mean()) if evaluator.has_proofs else None,
        certified=outcome.proved if evaluator.has_proofs else None,
        exhaustive=evaluator.is_exhaustive and not undecided,
        per_output={i: (float(clean), float(attacked)) for i, (clean, attacked) in enumerate(zip(*each, strict=True))},
    )


def fol_after_attack(problem: Problem, batch: Batch, run: RunContext) -> np.ndarray:
    """FOL after RobOT's PGD on the first 256 inputs. Smaller is flatter. A threat without gradients has NaN."""
    if not (problem.threat and problem.threat.follows_gradients and problem.has_gradients):
        return np.full(1, np.nan)
    batch = batch.take(slice(FOL_INPUTS))
    found = robot_pgd(problem.threat).attack_all(problem, [batch], run)
    run.spend(Cost(batch.size, batch.size))
    return fol_of(problem, batch._replace(y=found.y), found.x)


def robot_pgd(threat: ThreatModel) -> PGD:
    """10 steps of a sixth of the budget."""
    return PGD(threat, 10, threat.budget / 6, keep="last")
