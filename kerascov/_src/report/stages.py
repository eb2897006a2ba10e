"""The parts of an audit under its first threat."""

import contextlib
import math
from typing import Any

import numpy as np

from kerascov import metrics
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, NotFinite
from kerascov._src.measure.scores import fol_of
from kerascov._src.problem import data
from kerascov._src.problem.threats.base import QUICK, STANDARD
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.report import data_checks, gallery, sections, slices
from kerascov._src.report.clean_pass import CleanPass, clean_pass
from kerascov._src.report.schedule import FORWARD, Planner
from kerascov._src.search.attacks import fmn
from kerascov._src.search.certification.certify import Prover
from kerascov._src.search.evaluation.cascade import CascadeState, Stage, most_passes, planned
from kerascov._src.search.evaluation.curve import RobustnessCurve, curve_from, curve_of, nearest_failures
from kerascov._src.search.evaluation.evaluate import Evaluation, accuracy, summary
from kerascov._src.search.evaluation.evaluator import Evaluator
from kerascov._src.search.fuzzing.fol import FOLFuzz

_CURVE = (0, 0.125, 0.25, 0.5, 1, 2)
_CANDIDATES_PER_SEED, _GALLERY = 20, 8
_STRONGER = 100  # the salt of the attacks after the quick ones
_FMN_STEPS, _FMN_RIVALS = 17, 3  # more find changes that are only about 1% smaller


class Stages:
    """The parts of an audit. Those that attack add to `state`, which has one record for each attacked input."""

    def __init__(self, evaluator: Evaluator, schedule: Planner, sample: data.Batch) -> None:
        self._evaluator, self._schedule, self._sample, self._size = (
            evaluator,
            schedule,
            sample,
            evaluator.problem.batch_size,
        )
        self._problem, self._threat, self._run = evaluator.problem, evaluator.threat, evaluator.run
        self._climbs = self._threat.follows_gradients and self._problem.has_gradients
        self.notes: list[str] = []  # why a part was left out
        self._curve: RobustnessCurve | None = None
        self._distances: np.ndarray | None = None

    def attack_quickly(self) -> None:
        """The first verdict. One batch shows the model's speed, and that decides how many more are attacked."""
        run, schedule, available = self._run, self._schedule, self._sample.size
        run.say("Attacking")
        fixed = schedule.is_fixed("attacked")
        first = schedule.size("attacked", 1, available, least=1) if fixed else min(self._size, 100, available)
        self.state = self._attacked(0, first)
        spent = run.cost
        if not math.isfinite(run.gradient_seconds) and spent.forward > first:  # the threat has no gradient attack
            # The attack's own time is mostly that of compiling. Twice a plain pass leaves room to make a variation.
            self._problem.predict(self._sample.take(slice(first)).x)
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
        self._evaluator.check(self.state, slopes=schedule.fits(0.2, 400 * FORWARD, traces=0))

    def _attacked(self, start: int, stop: int) -> CascadeState:
        state = self._evaluator.predict(self._sample.take(slice(start, stop)), start)
        self._evaluator.attack(state, "quick")
        return state

    def measure(self, reference: data.Batch | None, names: list[str]) -> tuple[CleanPass, np.ndarray]:
        """(what one pass over clean inputs shows, their classes)."""
        schedule, attacked = self._schedule, len(self.state.batch)
        rows = self._sample.take(slice(schedule.size("measured", FORWARD, self._sample.size, least=attacked)))
        if reference is not None:
            reference = reference.take(slice(schedule.size("reference", FORWARD, reference.size, least=1)))
        self._run.say(f"Measuring accuracy, coverage and surprise on {rows.size:,} inputs")
        clean = self._run.absorb(clean_pass(self._problem, rows, reference, names, self._size))
        if not self._problem.classes:
            return clean, clean.predicted
        if rows.y is None:
            return clean, np.concatenate([self.state.batch.y, clean.predicted[attacked:]])
        return clean, rows.y

    def weak_slices(self, clean: CleanPass, metadata: Any) -> slices.Sliced:
        rows, properties, space = self._sample.take(slice(len(clean.wrong))), None, self._threat.space
        values = self._problem.split(rows.x)[0]
        if gallery.are_images(self._problem, space, values):
            with contextlib.suppress(InputError):
                properties = slices.image_properties(space, values)
        return slices.weak_slices(metadata.iloc[rows.indices], properties, ~clean.wrong)

    def doubt_the_data(self, clean: CleanPass, sliced: slices.Sliced) -> str | None:
        if self._sample.y is None:
            return None
        rows, rest = self._sample.take(slice(len(clean.wrong))), max((one.rest for one, _ in sliced.weak), default=0)
        return data_checks.explain(self._problem, rows, clean.predicted, self._threat.space, self._run, rest)

    def try_other_budgets(self) -> None:
        """One run of FMN is cheaper than attacks at each budget, but it needs classes and smooth gradients."""
        threat: Any = self._threat
        state, applies = self.state, isinstance(threat, Threat)
        nearest = applies and self._climbs and self._problem.classes and state.batch.samples == 1
        nearest = nearest and not state.no_gradient.any() and not self._evaluator.has_doubts
        nearest = nearest and (threat.norm == "linf" or "level" not in state.batch.problem.region(threat).arrays)
        price = _FMN_STEPS + _FMN_RIVALS if nearest else 1.5 * self._quick
        if not (count := self._size_of("curve", price, len(state.batch), applies, traces=bool(nearest))):
            return
        batch = state.batch.take(slice(count))
        if not nearest:
            self._run.say(f"Attacking {count:,} inputs at other budgets")
            self._curve = curve_of([batch], threat, np.multiply(_CURVE, threat.budget), "quick")
            return
        self._run.say(f"Finding the smallest change that breaks each of {count:,} inputs")
        attack = fmn.UnboundedFMN(threat, steps=_FMN_STEPS, rivals=_FMN_RIVALS)
        self._distances, points = nearest_failures(attack, batch)
        rows = np.flatnonzero(self._distances <= threat.budget)
        self._count_broken("FMN", np.arange(count), rows, points[rows])

    def _count_broken(self, name: str, tried: np.ndarray, rows: np.ndarray, points: np.ndarray) -> None:
        """An input that any part breaks within the threat is not robust, whatever the attacks found."""
        record = self.state.record
        if (lost := ~record.broken[rows]).any():
            self._evaluator.add(Stage(name, True, int((~record.broken[tried]).sum()), int(lost.sum())))
            record.x[rows[lost]], record.broken[rows[lost]] = points[lost], True

    def curve(self) -> RobustnessCurve | None:
        """Once all attacks have run, since what they found bounds the distances too."""
        threat: Any = self._threat
        curve, record = self._curve, self.state.record
        if self._distances is not None and not np.isnan(self._distances).any():
            batch = self.state.batch.take(rows := slice(len(self._distances)))
            sizes = (
                np.minimum(np.asarray(batch.problem.region(threat).extent(record.x[rows], batch.x0)), 1) * threat.budget
            )
            distances = np.minimum(self._distances, np.where(record.broken[rows], sizes, np.inf))
            return curve_from(distances, ~batch.wrong, threat, np.multiply(_CURVE, threat.budget), batch)
        if self._distances is not None or (curve and np.isnan(curve.robust_accuracy).any()):
            self.notes.append("The curve was left out, since at some budget no input was decided.")
            return None
        return curve

    def flatness(self) -> np.ndarray:
        """FOL where the quick attacks stopped. An input that they left undecided has none, nor has a NaN gradient."""
        rows = np.flatnonzero(~self.state.undecided)[:256]
        attacked = any(stage.attacked for stage in self._evaluator.stages) and self._climbs
        if len(rows) and attacked and self._schedule.fits(0.08, len(rows)):
            self._run.spend(Cost(len(rows), len(rows)))
            with contextlib.suppress(NotFinite):
                return fol_of(self._problem, self.state.batch.take(rows).clean(), self.state.examples(rows)[0])
        return np.zeros(0)

    def fuzz(self) -> Any:
        run, state = self._run, self.state
        # A second derivative takes about three times as long as a gradient, to run and to compile.
        if not (budget := self._size_of("fuzz", 3, math.inf, self._climbs, traces=3)):
            return None
        run.say(f"Fuzzing {budget:,} candidates")
        seeds = np.arange(min(len(state.batch), math.ceil(budget / _CANDIDATES_PER_SEED)))
        try:
            fuzzer, own = FOLFuzz(self._threat), RunContext(run.left, run.seed)
            cases = run.absorb(fuzzer.fuzz(self._problem, state.batch.take(seeds).clean(), own, budget))
        except InputError as error:  # such as a model without a second derivative
            self._schedule.chosen["fuzz"] = 0
            self.notes.append(f"The fuzzer was left out: {error}")
            return None
        rows, firsts = np.unique(cases.seed_index, return_index=True)
        if len(rows):
            self._count_broken("FOL-Fuzz", seeds, rows, self._problem.split(cases.x)[0][firsts])
        return cases if cases.tried else None

    def features(self) -> list[tuple[str, float, int]]:
        ranked, notes = ranked_features(self._evaluator, self.state)
        self.notes += notes
        return ranked

    def prove(self) -> None:
        self.notes += prove_survivors(self._evaluator, self.state, self._schedule)

    def attack_survivors(self) -> None:
        survivors = int(self.state.open.sum())
        effort, checks = self._schedule.effort(survivors, self._threat, self.state.batch)
        if effort and survivors and not self._evaluator.is_exhaustive:
            self._run.say(f"Attacking the {survivors:,} survivors harder (effort {effort} of {STANDARD})")
            self._evaluator.attack(self.state, effort, _STRONGER, metrics=False)
        self._evaluator.check(self.state, probes=checks)

    def conclude(self, names: sections.Names) -> tuple[Evaluation, list[sections.Case], Any]:
        """(the verdict, the gallery, the metrics of the failures)."""
        problem, state = self._problem, self.state
        verdict = summary(self._evaluator, state.outcome(), state.examples(slice(None)), state.batch.labelled)
        broken, answers = gallery.confirmed(state)
        shown = gallery.gallery(state, self._threat, names, broken, answers, _GALLERY)
        found, passes = data.take((verdict.x, verdict.y, verdict.x0), broken[:200]), 4 * len(broken[:200])
        applies = problem.classes and self._threat.encoding is None
        if not applies or not passes or not self._schedule.fits(0.1, passes * FORWARD, traces=0):
            return verdict, shown, None
        self._run.spend(Cost(passes))
        return verdict, shown, metrics.attack(problem.spec, *found, space=self._threat.space, batch_size=self._size)

    def _size_of(self, part: str, gradients: float, available: float, applies: bool, traces: float = 0) -> int:
        """Of a part that may be left out."""
        if not applies or not self._threat.budget:
            self._schedule.chosen[part] = 0
        elif not self._schedule.size(part, gradients, available, traces=traces) and not self._schedule.is_fixed(part):
            why = "Time ran out" if self._run.stop_reason == "time_limit" else "There was too little time"
            self.notes.append(f"{why} for the part {part!r}. Allow more time to see it, or give its size in the plan.")
        return self._schedule.chosen[part]


_FEATURES_INPUTS, _FEATURES_SHARE, _FEATURES_SALT = 300, 0.25, 500


def ranked_features(evaluator: Evaluator, state: CascadeState) -> tuple[list[tuple[str, float, int]], list[str]]:
    """(the share of right answers that each column undoes alone, a note if time ran out).

    What is broken here counts in `state` too.
    """
    threat, run = evaluator.threat, evaluator.run
    rows, masks, ranked = np.flatnonzero(~state.batch.wrong)[:_FEATURES_INPUTS], threat.features(), []
    end = run.seconds + _FEATURES_SHARE * run.limit
    for name, mask in masks.items() if len(rows) else ():
        alone = CascadeState(state.batch.take(rows, free=np.tile(mask, (len(rows), 1))))
        stage = alone.attack(planned(QUICK, threat, alone.batch)[0].attack, np.arange(len(rows)), _FEATURES_SALT)
        new = alone.record.broken & ~state.record.broken[rows]
        state.record.x[rows[new]], state.record.broken[rows[new]] = alone.record.x[new], True
        run.spend(stage.cost)
        if new.any():
            evaluator.add(Stage("One column at a time", False, len(rows), int(new.sum()), Cost()))
        if alone.undecided.any():
            break
        ranked.append((name, alone.record.broken.mean(), len(rows)))
        if run.seconds > end:
            break
    if len(rows) and (left := len(masks) - len(ranked)):
        return ranked, [f"There was too little time to rank the last {left:,} columns. Allow more time to see them."]
    return ranked, []


_TRIED = 4
_TRIAL_SHARE, _PROOF_SHARE = 0.04, 0.2  # of the time limit
_TRIAL_GRADIENTS = 300  # a guess, which spares a large model the attempt


def prove_survivors(evaluator: Evaluator, state: CascadeState, schedule: Planner) -> list[str]:
    """Returns any notes. The plan's "certified" is how many survivors were given to the bounds."""
    try:
        _prove(evaluator, state, schedule)
    except InputError as error:  # the model has no bound, and nobody may have asked for one
        state.record.proved[:], evaluator.has_proofs, schedule.chosen["certified"] = False, False, 0
        return [f"Nothing could be proved. {error}"] if schedule.fixed("certified") else []
    return []


def _prove(evaluator: Evaluator, state: CascadeState, schedule: Planner) -> None:
    run, fixed, rows = evaluator.run, schedule.fixed("certified"), np.flatnonzero(state.open)
    schedule.chosen["certified"] = 0
    wanted = schedule.fixed("effort") != 0 and schedule.fits(_TRIAL_SHARE, _TRIAL_GRADIENTS) if fixed is None else fixed
    if not (wanted and len(rows) and isinstance(evaluator.threat, Threat)):
        return
    prover = Prover(evaluator.problem, "auto")

    def prove(some: np.ndarray, share: float) -> None:
        with run.within(min(run.seconds / run.limit + share, 1)):
            evaluator.prove(state, prover, some)

    if fixed is None:
        safest = rows[np.argsort(state.record.loss[rows], kind="stable")[:_TRIED]]
        prove(safest, _TRIAL_SHARE)
        if not state.record.proved.any():
            evaluator.has_proofs = False
            return
    rows = rows[:fixed]
    run.say(f"Proving what bounds can of the {len(rows):,} survivors")
    schedule.chosen["certified"] = len(rows)
    prove(rows[~state.record.proved[rows]], _PROOF_SHARE if fixed is None else 1)
