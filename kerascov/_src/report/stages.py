"""The parts of an audit, each as large as the time that is left and the speed of the first attacks allow."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov import metrics
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, NotFinite, whole_number
from kerascov._src.core.statistics import clopper_pearson
from kerascov._src.measure.scores import fol_of
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import QUICK, STANDARD, ThreatModel, is_averaged
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.report import gallery, slices
from kerascov._src.report.clean_pass import clean_pass, explain
from kerascov._src.report.gallery import Case, Names
from kerascov._src.search.attacks import fmn
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.certification.certify import Prover
from kerascov._src.search.evaluation.cascade import CascadeState, Stage, most_passes, planned
from kerascov._src.search.evaluation.curve import RobustnessCurve, curve_from, curve_of, nearest_failures
from kerascov._src.search.evaluation.evaluate import Evaluation, Evaluator, accuracy, summary
from kerascov._src.search.evaluation.sweep import Sweep, Tally, kind_of, tallied
from kerascov._src.search.fuzzing.findings import Findings
from kerascov._src.search.fuzzing.fol import FOLFuzz

# The share of the time limit that each part may take. The stronger attacks get what is left.
_SHARES = {"measured": 0.1, "reference": 0.05, "attacked": 0.35, "curve": 0.1, "fuzz": 0.04}
_SIZES = {
    "measured": (100, 20_000),
    "reference": (100, 20_000),
    "attacked": (100, 500),
    "curve": (20, 500),
    "fuzz": (40, 4000),
}
# A part's least size may take this multiple of its share. Beyond that, it shrinks or is left out.
_STRETCH = 2
_WITH_COMPILING = 0.15  # the most that such a part may take in all
_CHECK_GRADIENTS, _CHECKED = 600, 50
FORWARD = 0.4  # of a gradient's time


class Planner:
    """Chooses the size of each part, unless the caller fixed it, and remembers the choices.

    Attributes:
        compiling: The seconds that compiling one gradient took.
    """

    def __init__(self, run: RunContext, plan: dict[str, int], threats: Collection[str] = ()) -> None:
        known = {**dict.fromkeys(_SIZES, math.inf), "certified": math.inf, "effort": STANDARD, "checks": 1}
        if taken := sorted(set(threats) & set(known)):
            raise InputError(f"{taken[0]!r} names a part of the audit's plan. Give that threat another name.")
        known |= dict.fromkeys(threats, math.inf)
        for part, value in plan.items():
            if part not in known:
                raise InputError(f"plan has no part {part!r}. Its parts are {', '.join(known)}.")
            if whole_number(part, value, int(part in ("measured", "attacked", "reference"))) > known[part]:
                raise InputError(f"{part} is at most {known[part]}; got {value}.")
        self._run, self._plan, self.compiling = run, plan, 0.0
        self.chosen: dict[str, int] = {}

    def most(self, part: str) -> int:
        """How many inputs to keep at hand."""
        return max(_SIZES[part][1], self._plan.get(part, 0), self._plan.get("attacked", 0))

    def fixed(self, part: str) -> int | None:
        return self._plan.get(part)

    def is_fixed(self, part: str) -> bool:
        """Whether its size does not depend on the model's speed."""
        return part in self._plan or math.isinf(self._run.limit)

    def seconds(self, gradients: float) -> float:
        return gradients * (self._run.gradient_seconds if math.isfinite(self._run.gradient_seconds) else 1e-9)

    def fits(self, share: float, gradients: float, traces: float = 1) -> bool:
        """Whether work, with the compiling of so many gradients' graphs, fits this share of the time limit."""
        needed, left = self.seconds(gradients) + traces * self.compiling, self._run.left
        return not self._run.stopped() and needed <= min(share * self._run.limit, math.inf if left is None else left)

    def size(self, part: str, gradients: float, available: float, least: int = 0, traces: float = 0) -> int:
        """For a part that spends the time of so many gradients on each input. Without `least`, it may be left out."""
        (low, high), share = _SIZES[part], _SHARES[part]
        size = self._plan.get(part, high)
        if not self.is_fixed(part):
            fitting = min(share * self._run.limit, 0.8 * (self._run.left or 0)) / self.seconds(gradients)
            size = int(np.clip(fitting, min(low, _STRETCH * fitting), high))
            size -= size % 10 ** int(math.log10(max(size, 1)))  # round sizes come out the same in most runs
            if not least and (size < low / _STRETCH or not self.fits(_WITH_COMPILING, size * gradients, traces)):
                size = 0
        self.chosen[part] = int(min(max(size, least), available)) if least or not self._run.stopped() else 0
        return self.chosen[part]

    def _spare(self) -> float:
        """The seconds left, less what compiling, the page and a machine that slows down may need."""
        return math.inf if self._run.left is None else 0.7 * self._run.left - max(5, 2 * self.compiling)

    def effort(self, survivors: int, threat: ThreatModel, batch: AttackBatch) -> tuple[int, bool]:
        """The highest effort that would finish in time if no input broke, and whether the checks would too."""
        passes = [most_passes(threat, effort, batch) for effort in range(STANDARD + 1)]
        gradients = self._spare() / self.seconds(1)
        effort, checks = affordable(survivors, gradients, [g + FORWARD * q for g, q in passes])
        effort, checks = self._plan.get("effort", effort), bool(self._plan.get("checks", checks))
        if self._run.stopped():
            effort, checks = 0, False
        self.chosen |= {"effort": int(effort), "checks": int(checks)}
        return int(effort), checks


def affordable(survivors: int, gradients: float, prices: list[float]) -> tuple[int, bool]:
    """(effort, checks) for the time of so many gradients. `prices` has each effort's, per input."""
    rows = max(survivors, 8) if survivors else 0  # a nearly empty batch runs hardly faster than one of eight
    checks = min(rows, _CHECKED) * _CHECK_GRADIENTS
    with_checks = checks + rows * prices[2] <= gradients
    spare = gradients - checks if with_checks else gradients
    return max(effort for effort, price in enumerate(prices) if not effort or rows * price <= spare), with_checks


#: The fewest inputs that are worth a figure, and the most that are taken unasked.
_LEAST, _MOST = 10, 500
_SHOWN = 4
_USED = 0.85  # of the time that is left; the page needs some too


@dataclass(frozen=True)
class Worst:
    variation: str
    accuracy: float


@dataclass(frozen=True)
class FurtherThreat:
    """Only a sweep, which tries every variation, has a mean, a worst variation and a grid."""

    name: str
    text: str
    identity: str
    inputs: int
    clean_accuracy: float
    robust_accuracy: Any  # None if no input was decided
    interval: Any
    gallery: list[Case]
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    held: Any = None  # for each input, a digit for whether it held, or the share of variations under which it did
    mean_accuracy: Any = None
    worst: Worst | None = None
    grid: dict[str, Any] | None = None


def task_metrics(verdict: Evaluation) -> dict[str, Any]:
    """A classifier's classes have a section of their own."""
    return {} if verdict.per_class else verdict.metrics


def digits(flags: np.ndarray) -> str:
    return "".join(map(str, flags.astype(int)))


@dataclass(eq=False)
class OtherThreats:
    problems: dict[str, Problem]
    samples: dict[str, data.Batch]  # the same rows, as each problem has checked them
    names: Names
    run: RunContext
    schedule: Planner
    warnings: list[str] = dataclasses.field(default_factory=list)

    def measure(self, threats: dict[str, ThreatModel]) -> list[FurtherThreat]:
        # A sweep drops no input early, so it gets twice the time.
        weights, found = {name: 2 if is_averaged(threat) else 1 for name, threat in threats.items()}, []
        for name, threat in threats.items():
            left = math.inf if self.run.left is None else _USED * self.run.left
            end = self.run.seconds + left * weights[name] / sum(weights.values())
            del weights[name]
            evaluator = Evaluator(self.problems[name], self.run)
            blocks = self._blocks(evaluator, self.samples[name], self.schedule.fixed(name), end)
            measure: Any = self._swept if is_averaged(threat) else self._attacked
            entry = measure(name, evaluator, blocks)
            self.schedule.chosen[name] = entry.inputs if entry else 0
            if entry:
                found.append(entry)
            elif self.schedule.fixed(name) != 0:
                self.warnings.append(f"There was too little time for the threat {name!r}. Allow more time to see it.")
        return found

    def _blocks(
        self, evaluator: Evaluator, sample: data.Batch, fixed: int | None, end: float
    ) -> Iterator[CascadeState]:
        """Growing parts of the sample, each sized by the speed of the one before, until the time `end`."""
        run, done = self.run, 0
        most = min(_MOST if fixed is None else fixed, sample.size)
        count = min(_LEAST, most) if fixed is None and math.isfinite(end) else most
        while count and not run.stopped():
            state, started = evaluator.predict(sample.take(slice(done, done + count)), done), run.seconds
            at_worst = self._seconds_at_worst(evaluator.threat, state.batch)
            if not done:
                if fixed is None and run.left is not None and count * at_worst > 2 * run.left:
                    return
                run.say(f"Trying {evaluator.threat!r}")
            yield state
            each = (run.seconds - started) / count
            each = each if done else min(each, at_worst)  # the first block's time is mostly that of compiling
            done += count
            fitting = min(max(end - run.seconds, 0) / max(each, 1e-9), 4 * done)
            count = min(most - done, int(fitting) // _LEAST * _LEAST)

    def _seconds_at_worst(self, threat: ThreatModel, batch: AttackBatch) -> float:
        gradients, queries = most_passes(threat, QUICK, batch)
        return self.schedule.seconds(gradients + FORWARD * queries)

    def _swept(self, name: str, evaluator: Evaluator, blocks: Iterator[CascadeState]) -> FurtherThreat | None:
        threat: Any = evaluator.threat
        tally = Tally.empty(threat)
        for state in blocks:
            tally += tallied(state.batch)
        if tally.example is None:
            return None
        table = Sweep.of(tally, state.batch, None, warnings=[], stop_reason=None, cost=Cost())
        # One input is shown under the worst variation of each of the worst kinds.
        order = np.argsort(table.accuracy, kind="stable")
        firsts = np.unique([kind_of(table.variations[at]) for at in order], return_index=True)[1]
        worst = [table.variations[at] for at in order[np.sort(firsts)[:_SHOWN]]]
        clean = np.repeat(tally.example.x0[None], len(worst), axis=0)
        positions = np.array([list(threat.variations).index(one) for one in worst], "int32")
        changed = ops.convert_to_numpy(threat.apply(ops.convert_to_tensor(clean), positions))
        pictures = gallery.pictured(state.batch.problem, threat.space, clean, changed)
        shown = [{"variation": str(one), **picture} for one, picture in zip(worst, pictures, strict=True)]
        interval = clopper_pearson(round(table.robust_accuracy * table.inputs), table.inputs)
        return dataclasses.replace(
            _entry(name, threat, table, interval, shown, table.metrics, np.concatenate(tally.held)),
            mean_accuracy=table.mean_accuracy,
            worst=Worst(str(worst[0]), table.accuracy[order[0]]),
            grid=dict(zip(("rows", "columns", "accuracy"), table.grid(), strict=True)),
        )

    def _attacked(self, name: str, evaluator: Evaluator, blocks: Iterator[CascadeState]) -> FurtherThreat | None:
        states = []
        for state in blocks:
            evaluator.attack(state, "quick")
            if state.undecided.any() and self.run.stop_reason:  # its broken inputs alone would bias the figure
                break
            states.append(state)
        if not states:
            return None
        state = CascadeState.joined(states)
        verdict = summary(evaluator, state.outcome(), state.examples(slice(None)), state.batch.labelled)
        self.warnings += verdict.warnings
        shown = gallery.gallery(state, evaluator.threat, self.names, *gallery.confirmed(state, 8 * _SHOWN), _SHOWN)
        return _entry(
            name, evaluator.threat, verdict, verdict.interval, shown, task_metrics(verdict), digits(verdict.robust)
        )


def _entry(name: str, threat: ThreatModel, found: Any, *rest: Any) -> FurtherThreat:
    figures = found.inputs, found.clean_accuracy, found.robust_accuracy
    return FurtherThreat(name, repr(threat), threat.identity(), *figures, *rest)


_CURVE = (0, 0.125, 0.25, 0.5, 1, 2)
_CANDIDATES_PER_SEED, _GALLERY = 20, 8
_STRONGER = 100  # the salt of the attacks after the quick ones
_FMN_STEPS, _FMN_RIVALS = 17, 3  # more find changes that are only about 1% smaller
_FEATURES_INPUTS, _FEATURES_SHARE, _FEATURES_SALT = 300, 0.25, 500
_TRIED, _TRIAL_SHARE, _PROOF_SHARE = 4, 0.04, 0.2  # the shares are of the time limit
_TRIAL_GRADIENTS = 300  # a guess, which spares a large model the attempt


@dataclass(eq=False)
class Stages:
    """The parts of an audit, and what they found. Rows are those of `sample`, and the attacked ones come first.

    The parts that attack add to `state`, which has one record for each attacked input.
    """

    evaluator: Evaluator
    schedule: Planner
    sample: data.Batch
    total: int  # the inputs that the sample was drawn from
    names: Names
    threats: dict[str, ThreatModel]  # this and the rest are as `audit` was given them
    name: str | None
    time_limit: float | None
    listed: bool
    own_slices: bool

    def __post_init__(self) -> None:
        self.problem, self._threat, self.run = self.evaluator.problem, self.evaluator.threat, self.evaluator.run
        self.space = next(iter(self.threats.values())).space
        self._climbs = self._threat.follows_gradients and self.problem.has_gradients
        self.notes: list[str] = []  # why a part was left out
        self.curve: RobustnessCurve | None = None
        self.features: list[tuple[str, float, int]] = []  # a column, the share that it undoes alone, and of how many
        self.further: list[FurtherThreat] = []
        self.flatness = np.zeros(0)
        self.fuzzed: Findings | None = None
        self.attack_metrics: Any = None
        self._distances: np.ndarray | None = None

    def attack_quickly(self) -> None:
        """The first verdict. One batch shows the model's speed, and that decides how many more are attacked."""
        run, schedule, available = self.run, self.schedule, self.sample.size
        run.say("Attacking")
        fixed = schedule.is_fixed("attacked")
        first = (
            schedule.size("attacked", 1, available, least=1) if fixed else min(self.problem.batch_size, 100, available)
        )
        self.state = self._attacked(0, first)
        spent = run.cost
        if not math.isfinite(run.gradient_seconds) and spent.forward > first:  # the threat has no gradient attack
            # The attack's own time is mostly that of compiling. Twice a plain pass leaves room to make a variation.
            self.problem.predict(self.sample.take(slice(first)).x)
            plain = (run.seconds - spent.seconds) / first
            run.spend(Cost(first))
            run.gradient_seconds = min(spent.seconds / spent.forward, 2 * plain) / FORWARD
        passes = schedule.seconds(FORWARD * spent.forward + (1 - FORWARD) * spent.backward)
        schedule.compiling = max(spent.seconds - passes, 0) / 2  # a forward graph and the first look take the rest
        gradients, queries = most_passes(self._threat, QUICK, self.state.batch)
        self._quick = 1.1 * gradients + FORWARD * queries
        # A fragile model costs far less than the worst case, which still bounds the usual sizes.
        least = first if fixed else int(min(100, first * 0.5 * run.limit / max(passes, 1e-9)))
        count = schedule.size("attacked", self._quick, available, least=max(first, least))
        if count > first:
            self.state = CascadeState.joined([self.state, self._attacked(first, count)])
        outcome = self.state.outcome()
        if run.verbose and not math.isnan(figure := accuracy(outcome)):
            run.say(f"First verdict: {figure:.1%} of {count:,} inputs are right and survive the quick attacks")
        self.evaluator.check(self.state, slopes=schedule.fits(0.2, 400 * FORWARD, traces=0))

    def _attacked(self, start: int, stop: int) -> CascadeState:
        state = self.evaluator.predict(self.sample.take(slice(start, stop)), start)
        self.evaluator.attack(state, "quick")
        return state

    def measure(self, reference: data.Batch | None, metadata: Any) -> None:
        """One pass over clean inputs, with their classes, their weak slices, and any doubt that they fit the model."""
        problem, schedule, attacked, space = self.problem, self.schedule, len(self.state.batch), self._threat.space
        rows = self.sample.take(slice(schedule.size("measured", FORWARD, self.sample.size, least=attacked)))
        if reference is not None:
            reference = reference.take(slice(schedule.size("reference", FORWARD, reference.size, least=1)))
        self.run.say(f"Measuring accuracy, coverage and surprise on {rows.size:,} inputs")
        self.clean = clean = self.run.absorb(clean_pass(problem, rows, reference, self.names.classes))
        self.labels = rows.y if problem.classes else clean.predicted
        if self.labels is None:
            self.labels = np.concatenate([self.state.batch.y, clean.predicted[attacked:]])
        values, properties = problem.split(rows.x)[0], None
        if gallery.are_images(problem, space, values):
            with contextlib.suppress(InputError):
                properties = slices.image_properties(space, values)
        self.slices = slices.weak_slices(metadata.iloc[rows.indices], properties, ~clean.wrong)
        rest = max((one.rest for one, _ in self.slices.weak), default=0)
        self.near_chance = explain(problem, rows, clean.predicted, space, self.run, rest)

    def try_other_budgets(self) -> None:
        """One run of FMN is cheaper than attacks at each budget, but it needs classes and smooth gradients."""
        threat: Any = self._threat
        state, applies = self.state, isinstance(threat, Threat)
        nearest = applies and self._climbs and self.problem.classes and state.batch.samples == 1
        nearest = nearest and not state.no_gradient.any() and not self.evaluator.has_doubts
        nearest = nearest and (threat.norm == "linf" or "level" not in state.batch.problem.region(threat).arrays)
        price = _FMN_STEPS + _FMN_RIVALS if nearest else 1.5 * self._quick
        if not (count := self._size_of("curve", price, len(state.batch), applies, traces=bool(nearest))):
            return
        batch = state.batch.take(slice(count))
        if not nearest:
            self.run.say(f"Attacking {count:,} inputs at other budgets")
            self.curve = curve_of([batch], threat, np.multiply(_CURVE, threat.budget), "quick")
            return
        self.run.say(f"Finding the smallest change that breaks each of {count:,} inputs")
        attack = fmn.UnboundedFMN(threat, steps=_FMN_STEPS, rivals=_FMN_RIVALS)
        self._distances, points = nearest_failures(attack, batch)
        rows = np.flatnonzero(self._distances <= threat.budget)
        self._count_broken("FMN", np.arange(count), rows, points[rows])

    def _count_broken(self, name: str, tried: np.ndarray, rows: np.ndarray, points: np.ndarray) -> None:
        """An input that any part breaks within the threat is not robust, whatever the attacks found."""
        record = self.state.record
        if (lost := ~record.broken[rows]).any():
            self.evaluator.add(Stage(name, True, int((~record.broken[tried]).sum()), int(lost.sum())))
            record.x[rows[lost]], record.broken[rows[lost]] = points[lost], True

    def finish_curve(self) -> None:
        """Once all attacks have run, since what they found bounds the distances too."""
        threat: Any = self._threat
        curve, record = self.curve, self.state.record
        if self._distances is not None and not np.isnan(self._distances).any():
            batch = self.state.batch.take(rows := slice(len(self._distances)))
            sizes = (
                np.minimum(np.asarray(batch.problem.region(threat).extent(record.x[rows], batch.x0)), 1) * threat.budget
            )
            distances = np.minimum(self._distances, np.where(record.broken[rows], sizes, np.inf))
            self.curve = curve_from(distances, ~batch.wrong, threat, np.multiply(_CURVE, threat.budget), batch)
        elif self._distances is not None or (curve and np.isnan(curve.robust_accuracy).any()):
            self.notes.append("The curve was left out, since at some budget no input was decided.")
            self.curve = None

    def measure_flatness(self) -> None:
        """FOL where the quick attacks stopped. An input that they left undecided has none, nor has a NaN gradient."""
        rows = np.flatnonzero(~self.state.undecided)[:256]
        attacked = any(stage.attacked for stage in self.evaluator.stages) and self._climbs
        if len(rows) and attacked and self.schedule.fits(0.08, len(rows)):
            self.run.spend(Cost(len(rows), len(rows)))
            with contextlib.suppress(NotFinite):
                self.flatness = fol_of(self.problem, self.state.batch.take(rows).clean(), self.state.examples(rows)[0])

    def fuzz(self) -> None:
        run, state = self.run, self.state
        # A second derivative takes about three times as long as a gradient, to run and to compile.
        if not (budget := self._size_of("fuzz", 3, math.inf, self._climbs, traces=3)):
            return
        run.say(f"Fuzzing {budget:,} candidates")
        seeds = np.arange(min(len(state.batch), math.ceil(budget / _CANDIDATES_PER_SEED)))
        try:
            fuzzer, own = FOLFuzz(self._threat), RunContext(run.left, run.seed)
            cases = run.absorb(fuzzer.fuzz(self.problem, state.batch.take(seeds).clean(), own, budget))
        except InputError as error:  # such as a model without a second derivative
            self.schedule.chosen["fuzz"] = 0
            self.notes.append(f"The fuzzer was left out: {error}")
            return
        rows, firsts = np.unique(cases.seed_index, return_index=True)
        if len(rows):
            self._count_broken("FOL-Fuzz", seeds, rows, self.problem.split(cases.x)[0][firsts])
        self.fuzzed = cases if cases.tried else None

    def rank_features(self) -> None:
        """By the share of right answers that each column undoes alone. What is broken here counts in `state` too."""
        threat, run, state = self._threat, self.run, self.state
        rows, masks = np.flatnonzero(~state.batch.wrong)[:_FEATURES_INPUTS], threat.features()
        end = run.seconds + _FEATURES_SHARE * run.limit
        for name, mask in masks.items() if len(rows) else ():
            alone = CascadeState(state.batch.take(rows, free=np.tile(mask, (len(rows), 1))))
            stage = alone.attack(planned(QUICK, threat, alone.batch)[0].attack, np.arange(len(rows)), _FEATURES_SALT)
            new = alone.record.broken & ~state.record.broken[rows]
            state.record.x[rows[new]], state.record.broken[rows[new]] = alone.record.x[new], True
            run.spend(stage.cost)
            if new.any():
                self.evaluator.add(Stage("One column at a time", False, len(rows), int(new.sum()), Cost()))
            if alone.undecided.any():
                break
            self.features.append((name, alone.record.broken.mean(), len(rows)))
            if run.seconds > end:
                break
        if len(rows) and (left := len(masks) - len(self.features)):
            self.notes.append(
                f"There was too little time to rank the last {left:,} columns. Allow more time to see them."
            )

    def prove(self) -> None:
        """The plan's "certified" is how many survivors were given to the bounds."""
        run, schedule, state, evaluator = self.run, self.schedule, self.state, self.evaluator
        fixed, rows = schedule.fixed("certified"), np.flatnonzero(state.open)
        schedule.chosen["certified"] = 0
        affordable = schedule.fixed("effort") != 0 and schedule.fits(_TRIAL_SHARE, _TRIAL_GRADIENTS)
        if not ((affordable if fixed is None else fixed) and len(rows) and isinstance(self._threat, Threat)):
            return

        def prove(some: np.ndarray, share: float) -> None:
            with run.within(min(run.seconds / run.limit + share, 1)):
                evaluator.prove(state, prover, some)

        try:
            prover = Prover(self.problem, "auto")
            if fixed is None:
                safest = rows[np.argsort(state.record.loss[rows], kind="stable")[:_TRIED]]
                prove(safest, _TRIAL_SHARE)
                if not state.record.proved.any():
                    evaluator.has_proofs = False
                    return
            rows = rows[:fixed]
            run.say(f"Proving what bounds can of the {len(rows):,} survivors")
            prove(rows[~state.record.proved[rows]], _PROOF_SHARE if fixed is None else 1)
            schedule.chosen["certified"] = len(rows)
        except InputError as error:  # the model has no bound, and nobody may have asked for one
            state.record.proved[:], evaluator.has_proofs = False, False
            if fixed:
                self.notes.append(f"Nothing could be proved. {error}")

    def attack_survivors(self) -> None:
        survivors = int(self.state.open.sum())
        effort, checks = self.schedule.effort(survivors, self._threat, self.state.batch)
        if effort and survivors and not self.evaluator.is_exhaustive:
            self.run.say(f"Attacking the {survivors:,} survivors harder (effort {effort} of {STANDARD})")
            self.evaluator.attack(self.state, effort, _STRONGER, metrics=False)
        self.evaluator.check(self.state, probes=checks)

    def conclude(self) -> None:
        """The verdict, the gallery, and the metrics of the failures."""
        problem, state, space = self.problem, self.state, self._threat.space
        self.verdict = summary(self.evaluator, state.outcome(), state.examples(slice(None)), state.batch.labelled)
        broken, answers = gallery.confirmed(state)
        self.gallery = gallery.gallery(state, self._threat, self.names, broken, answers, _GALLERY)
        found = data.take((self.verdict.x, self.verdict.y, self.verdict.x0), broken[:200])
        passes = 4 * len(broken[:200])
        applies = problem.classes and self._threat.encoding is None
        if applies and passes and self.schedule.fits(0.1, passes * FORWARD, traces=0):
            self.run.spend(Cost(passes))
            self.attack_metrics = metrics.attack(problem.spec, *found, space=space, batch_size=problem.batch_size)

    def _size_of(self, part: str, gradients: float, available: float, applies: bool, traces: float = 0) -> int:
        """Of a part that may be left out."""
        if not applies or not self._threat.budget:
            self.schedule.chosen[part] = 0
        elif not self.schedule.size(part, gradients, available, traces=traces) and not self.schedule.is_fixed(part):
            why = "Time ran out" if self.run.stop_reason == "time_limit" else "There was too little time"
            self.notes.append(f"{why} for the part {part!r}. Allow more time to see it, or give its size in the plan.")
        return self.schedule.chosen[part]
