"""The parts of an audit, each as large as the time that is left and the speed of the first attacks allow."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov import metrics
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, NotFinite
from kerascov._src.core.statistics import FEWEST, sampler
from kerascov._src.measure.scores import fol_of
from kerascov._src.problem import data
from kerascov._src.problem.threats.base import QUICK, STANDARD, ThreatModel
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.table import Table
from kerascov._src.report import gallery, slices
from kerascov._src.report.clean_pass import clean_pass, explain
from kerascov._src.report.planner import FORWARD, Planner
from kerascov._src.report.trials import Requirement, Sample, Trial, attacked, doubts_of
from kerascov._src.search.attacks import fmn
from kerascov._src.search.attacks.cascade import CascadeState, Stage, most_passes, planned
from kerascov._src.search.certification.exact import branch
from kerascov._src.search.certification.prover import Prover
from kerascov._src.search.evaluation.answers import CLEAN
from kerascov._src.search.evaluation.curve import RobustnessCurve, curve_from, curve_of, nearest_failures
from kerascov._src.search.evaluation.evaluate import Evaluator, accuracy
from kerascov._src.search.fuzzing.findings import Findings
from kerascov._src.search.fuzzing.fol import FOLFuzz

_CURVE = (0, 0.125, 0.25, 0.5, 1, 2)
_CANDIDATES_PER_SEED, _GALLERY = 20, 8
_STRONGER = 100  # the salt of the attacks after the quick ones
_FMN_STEPS, _FMN_RIVALS = 17, 3  # more find changes that are only about 1% smaller
_FEATURES_INPUTS, _FEATURES_SHARE, _FEATURES_SALT = 300, 0.25, 500
_TRIED, _TRIAL_SHARE, _PROOF_SHARE = 4, 0.04, 0.2  # the shares are of the time limit
_CHECK_GRADIENTS, _CHECKED = 600, 50
_SMALLEST_BLOCK = 8  # a nearly empty batch runs hardly faster
_TRIAL_GRADIENTS = 300  # a guess, which spares a large model the attempt


@dataclass(eq=False)
class Stages:
    """The parts of an audit, and what they found. Rows are those of `sample`, and the attacked ones come first.

    The parts that attack add to `state`, which has one record for each attacked input.
    """

    evaluator: Evaluator
    schedule: Planner
    drawn: Sample
    head: str
    threats: dict[str, ThreatModel]  # this and the rest are as `audit` was given them
    name: str | None
    time_limit: float | None
    listed: bool
    own_slices: bool
    require: list[Requirement]

    def __post_init__(self) -> None:
        self.problem, self._threat, self.run = self.evaluator.problem, self.evaluator.threat, self.evaluator.run
        self.sample, self.names, self.space = self.drawn.rows, self.drawn.names, self._threat.space
        self._climbs = self._threat.follows_gradients and self.problem.has_gradients
        self.notes: list[str] = []  # why a part was left out
        self.doubts: list[str] = []  # why the survivors do not show that it holds
        self.curve: RobustnessCurve | None = None
        self.features: list[tuple[str, float, int]] = []  # a column, the share that it undoes alone, and of how many
        self.further: list[Trial] = []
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
        if run.verbose and not math.isnan(accuracy(outcome)):
            figure = np.average(outcome.held, weights=self.drawn.weights(count))
            run.say(f"First verdict: {figure:.1%} of {count:,} inputs are right and survive the quick attacks")
        self.evaluator.check(self.state, slopes=schedule.fits(0.2, 400 * FORWARD, traces=0))

    def _attacked(self, start: int, stop: int) -> CascadeState:
        state = self.evaluator.predict(self.sample.take(slice(start, stop)), start)
        self.evaluator.attack(state, "quick")
        return state

    def measure(self, reference: data.Batch | None, metadata: Any) -> None:
        """One pass over clean inputs, with their classes, their weak slices, and any doubt that they fit the model."""
        problem, schedule, count, space = self.problem, self.schedule, len(self.state.batch), self._threat.space
        rows = self.sample.take(slice(schedule.size("measured", FORWARD, self.sample.size, least=count)))
        if reference is not None:
            reference = reference.take(slice(schedule.size("reference", FORWARD, reference.size, least=1)))
        self.run.say(f"Measuring accuracy, coverage and surprise on {rows.size:,} inputs")
        self.clean = clean = self.run.absorb(clean_pass(problem, rows, reference, self.names.classes))
        self.labels = rows.y if problem.classes else clean.predicted
        if self.labels is None:
            self.labels = np.concatenate([self.state.batch.y, clean.predicted[count:]])
        answers = self.drawn.metrics.clean(rows.x, ~clean.wrong, clean.statistics)
        self.unattacked = self.drawn.trial(CLEAN, None, self.labels if problem.classes else None, answers, answers)
        # Slices are tested on a part of the sample in which the classes have the shares that they have in the data.
        weights = self.drawn.weights(rows.size)
        self.sliced = np.flatnonzero(sampler(self.run.seed).random(rows.size) * weights.max() < weights)
        rows = rows if len(self.sliced) == rows.size else rows.take(self.sliced)
        values, properties = problem.split(rows.x)[0], None
        if gallery.are_images(problem, space, values):
            with contextlib.suppress(InputError):
                properties = slices.image_properties(space, values)
        metadata = metadata.iloc[rows.indices]
        metadata = slices.without_labels(metadata, self.labels[self.sliced]) if problem.classes else metadata
        self.slices = slices.weak_slices(metadata, properties, ~clean.wrong[self.sliced])
        rest = max((one.rest for one, _ in self.slices.weak), default=0)
        self.near_chance = explain(problem, rows, clean.statistics[self.sliced], space, self.run, rest)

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
        has_run = any(stage.attacked for stage in self.evaluator.stages) and self._climbs
        if len(rows) and has_run and self.schedule.fits(0.08, len(rows)):
            self.run.spend(Cost(len(rows), len(rows)))
            with contextlib.suppress(NotFinite):
                self.flatness = fol_of(self.problem, self.state.batch.take(rows).clean(), self.state.examples(rows)[0])

    def fuzz(self) -> None:
        run, state = self.run, self.state
        # A second derivative takes about three times as long as a gradient, to run and to compile.
        if not (budget := self._size_of("fuzz", 3, math.inf, self._climbs, traces=3)) or not state.open.any():
            return  # the plan keeps its size, for a later audit that repeats it and has survivors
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
            free = np.tile(mask, (len(rows), 1)) & (True if state.batch.free is None else state.batch.free[rows])
            alone = CascadeState(state.batch.take(rows, free=free))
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
        if not ((affordable if fixed is None else fixed) and len(rows) and isinstance(self._threat, Threat | Table)):
            return

        def prove(some: np.ndarray, share: float) -> None:
            with run.within(min(run.seconds / run.limit + share, 1)):
                evaluator.prove(state, prover, some)
                evaluator.add(branch(prover, state, some))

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
        """Time decides how many of them meet the whole effort, and never how large that effort is."""
        schedule, state, evaluator = self.schedule, self.state, self.evaluator
        effort, checks = schedule.fixed("effort"), schedule.fixed("checks")
        is_fixed, effort = schedule.is_fixed("effort"), STANDARD if effort is None else effort
        measures = bool(self.problem.objective.metric)
        waiting = np.flatnonzero((state.open | measures) & bool(effort and not evaluator.is_exhaustive))
        gradients, queries = most_passes(self._threat, effort, state.batch)
        each, done = schedule.seconds(gradients + FORWARD * queries), 0
        if len(waiting):
            self.run.say(f"Attacking the {len(waiting):,} survivors harder")
        while done < len(waiting) and not self.run.stopped():
            # Most inputs take far less than the worst case, so the first block may risk more.
            spare = math.inf if is_fixed else schedule.spare() - self._checking_seconds(len(waiting)) * (checks != 0)
            count = int(min(max(spare, schedule.spare() / 2) / each * (1 if done else 2), len(waiting) - done))
            if count < min(_SMALLEST_BLOCK, len(waiting) - done) and (done or count < 1):
                break
            rows, started = waiting[done : done + count], self.run.seconds
            block = CascadeState(state.batch.take(rows), data.take(state.record, rows))
            evaluator.attack(block, effort, _STRONGER, metrics=measures)
            data.put(state.record, rows, block.record)
            each, done = (self.run.seconds - started) / count + 1e-9, done + count
        state.record.cut_short[waiting[done:]] = True
        fitting = schedule.spare() >= self._checking_seconds(int(state.robust.sum())) and not self.run.stopped()
        evaluator.check(state, probes=fitting if checks is None else bool(checks))
        schedule.chosen |= {"effort": effort, "checks": int(fitting) if checks is None else checks}
        if checks is None and not fitting and self._climbs and (state.open & state.robust).any():
            self.doubts.append("The checks for masked gradients did not fit the time limit. Allow more time.")

    def _checking_seconds(self, survivors: int) -> float:
        return self.schedule.seconds(min(survivors, _CHECKED) * _CHECK_GRADIENTS) if self._climbs else 0

    def keep_finished(self) -> None:
        """If time left many inputs undecided, the first ones, which are a sample too, give a narrower figure."""
        state, late = self.state, np.flatnonzero(self.state.open & self.state.record.cut_short)
        count = int(late[0]) if len(late) and self.schedule.fixed("attacked") is None else 0
        if count >= FEWEST and len(late) / len(state.batch) > count**-0.5:
            standing = np.average(~state.record.broken, weights=self.drawn.weights(len(state.batch)))
            self.notes.append(
                f"Time allowed the whole attack on {count:,} inputs. Of all the {len(state.batch):,} that met the "
                f"quick attacks, at most {standing:.1%} hold."
            )
            self.state = CascadeState(state.batch.take(slice(count)), data.take(state.record, slice(count)))
            self.schedule.chosen["attacked"] = count
        elif len(late):
            self.doubts.append(f"Time left {len(late):,} inputs without the whole attack. Allow more time.")

    def conclude(self) -> None:
        """The verdict, the gallery, and the metrics of the failures."""
        problem, state, space = self.problem, self.state, self._threat.space
        self.first, self.verdict = attacked(self.drawn, next(iter(self.threats)), self.evaluator, state)
        self.doubts += doubts_of(self.verdict.checks)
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
