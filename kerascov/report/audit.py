"""`audit`: every measurement of a model, sized to a time budget."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerascov import fuzzing, metrics
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError, NotFinite, real_number, warn, warnings_collected
from kerascov.distributed import Cluster, check_ray
from kerascov.evaluation.cascade import CascadeState, Stage
from kerascov.evaluation.curve import RobustnessCurve, curve_of
from kerascov.evaluation.evaluate import Evaluation, accuracy, summary
from kerascov.evaluation.evaluator import Evaluator
from kerascov.evaluation.presets import most_passes
from kerascov.models import data, frames
from kerascov.models.bound import BoundModel
from kerascov.models.checks import is_black_box, keras_model
from kerascov.report import data_checks, gallery, sections
from kerascov.report.clean_pass import CleanPass, clean_pass
from kerascov.report.features import ranked_features
from kerascov.report.other_threats import OtherThreats
from kerascov.report.proofs import prove_survivors
from kerascov.report.result import Audit
from kerascov.report.schedule import FORWARD, Schedule
from kerascov.runtime.context import RunContext
from kerascov.selection import fol
from kerascov.threats import limits
from kerascov.threats.base import QUICK, STANDARD, ThreatModel
from kerascov.threats.lp import Threat, for_inputs
from kerascov.threats.naming import is_averaged, named_threats

FIRST_SHARE = 0.7
_CURVE = (0, 0.125, 0.25, 0.5, 1, 2)
_CANDIDATES_PER_SEED, _GALLERY = 20, 8
_STRONGER = 100  # the salt of the attacks after the quick ones


def audit(
    model: Any,
    x: Any,
    y: Any = None,
    threat: ThreatModel | Sequence[ThreatModel] | Mapping[str, ThreatModel] | None = None,
    *,
    reference: Any = None,
    time_limit: float | None = 120,
    first_share: float = FIRST_SHARE,
    plan: dict[str, int] | None = None,
    class_names: Sequence[str] | None = None,
    input_names: Sequence[str] | None = None,
    name: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    ray: str | None = None,
    verbose: bool = False,
) -> Audit:
    """Measure accuracy, robustness, coverage and surprise, fuzz briefly, and rank the inputs for testing.

    Each part takes a random sample that suits the model's speed, and the result says how large it was.

    Args:
        threat: One, a list, or a dict by name. The first is audited in full, and is the one that `robust_accuracy`
            is about. The others meet the quick attacks or a sweep, and the result's `threats` has their figures.
        reference: Training inputs, for surprise and the range criteria.
        time_limit: Seconds. An input whose attack it cuts short is undecided, never robust. With None, the
            standard cascade runs to its end.
        first_share: The share of the time limit that the first of several threats may take. The others get the rest.
        plan: Fixes sizes instead: the inputs "measured", "attacked", on the "curve" and of the "reference", the
            candidates to "fuzz", the survivors to have "certified",
            the attacks' "effort" from 0 to 4, and the masking "checks", 0 or 1. Under the name
            of a further threat, it gives that threat's inputs. An earlier audit's `plan`, with `time_limit=None`,
            repeats it.
        class_names, input_names, name: What the page calls each class, each input and the model. For a task,
            `class_names` name its outputs, its labels or the classes of its masks.
        ray: "local", or a Ray cluster's address, for the attacks. To use its speed, raise the sizes with `plan`.
    """
    if ray := check_ray(ray):
        Cluster(ray)  # a dead address fails now, and starting Ray takes none of the time limit
    run, threats = RunContext(time_limit, seed, verbose), named_threats(threat)
    threat = next(iter(threats.values()))
    # A first threat that has a mean accuracy is swept too.
    others = {name: one for at, (name, one) in enumerate(threats.items()) if at or is_averaged(one)}
    schedule, share = Schedule(run, plan or {}, others), real_number("first_share", first_share, 0.1, 1)
    with warnings_collected() as doubts:
        specs = {name: limits.seen_through(model, one, x) for name, one in threats.items()}
        # A threat that knows the columns reads the data for all.
        model = next((specs[name] for name, one in threats.items() if one.encoding), None) or model
        if not any(one.encoding for one in threats.values()):
            x = frames.in_order_for(keras_model(model), data.unpack(reference)[0], x)
        sample, total = data.sample(model, x, y, schedule.most("measured"), run.seed)
        bounds = {name: BoundModel(spec, sample.x) for name, spec in specs.items()}
        bound = next(iter(bounds.values()))
        for key, one in threats.items():
            limits.check_mask(bounds[key], one, x)
            limits.free_features(bounds[key], one, sample)
        if sample.y is None:
            data_checks.check_classifies(bound)
        else:
            sample = sample._replace(y=bound.objective.labels(sample.y, sample.first))
        names = sections.Names(class_names, bound.classes or bound.objective.parts, input_names, total, sample.indices)
        if reference is not None:
            reference = data.sample(model, reference, None, schedule.most("reference"), run.seed)[0]
        size = data.check_batch_size(batch_size, sample.x)
        stages = _Stages(Evaluator(bound, threat, run, size, ray), schedule, sample, size)

        with run.within(share if others else 1):
            stages.attack_quickly()
            clean, labels, suspicion = stages.measure(reference, names.classes)
            curve = stages.curve()
            flatness = stages.flatness()
            cases = stages.fuzz()
            features = stages.features()
            if bound.objective.metric:  # it needs each input's worst point, so a proof must not spare any the attacks
                stages.attack_survivors()
                stages.prove()
            else:
                stages.prove()
                stages.attack_survivors()
            verdict, shown, described = stages.conclude(names)
        rest = OtherThreats(bounds, sample, names, run, schedule, size, ray)
        further = rest.measure({} if suspicion else others)  # data that does not fit the model is mended first

    record = {
        "model": sections.model(bound, name),
        "settings": sections.settings(threats, bound.shape, run.seed, size, time_limit, schedule.chosen),
        "accuracy": sections.accuracy(sample, clean, total),
        "robustness": sections.robustness(verdict),
        "threats": further,
        "classes": sections.classes(names, labels, clean.predicted, verdict),
        "outputs": sections.outputs(names, verdict, bound.objective.better),
        "features": features,
        "curve": curve and sections.curve(curve),
        "gallery": shown,
        "attack_metrics": described and sections.attack_metrics(described),
        "fuzz": None if cases is None else sections.fuzz(cases),
        "fol": sections.distribution(flatness),
        "coverage": sections.coverage(clean.coverage, clean.references),
        "surprise": None if clean.surprise is None else sections.distribution(clean.surprise),
        "priority": sections.priority(names, clean),
        "near_chance": suspicion,
        "warnings": list(dict.fromkeys([*verdict.warnings, *rest.warnings, *doubts])),
        "notes": clean.notes + stages.notes,
        "stop_reason": run.stop_reason or verdict.stop_reason,
        "cost": dataclasses.asdict(run.cost),
    }
    result = Audit(sections.plain(record))
    for message in result.warnings:
        warn(message)
    return result


class _Stages:
    """The parts of an audit. Those that attack add to `state`, which has one record for each attacked input."""

    def __init__(self, evaluator: Evaluator, schedule: Schedule, sample: data.Batch, batch_size: int) -> None:
        self._evaluator, self._schedule, self._sample, self._size = evaluator, schedule, sample, batch_size
        self._bound, self._threat, self._run = evaluator.bound, evaluator.threat, evaluator.run
        self._climbs = self._threat.follows_gradients and not is_black_box(self._bound.model)
        self.notes: list[str] = []  # why a part was left out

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
            self._bound.predict(self._sample.rows(slice(first)).x, self._size)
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
        state = self._evaluator.predict(self._sample.rows(slice(start, stop)))
        # Errors and masks go by the user's row, and randomness by the place in the sample.
        state.batch = dataclasses.replace(state.batch, indices=np.arange(start, stop))
        self._evaluator.attack(state, "quick")
        return state

    def measure(self, reference: data.Batch | None, names: list[str]) -> tuple[CleanPass, np.ndarray, str | None]:
        """(what one pass over clean inputs shows, their classes, a doubt about the data)."""
        schedule, attacked = self._schedule, len(self.state.batch)
        rows = self._sample.rows(slice(schedule.size("measured", FORWARD, self._sample.size, least=attacked)))
        if reference is not None:
            reference = reference.rows(slice(schedule.size("reference", FORWARD, reference.size, least=1)))
        self._run.say(f"Measuring accuracy, coverage and surprise on {rows.size:,} inputs")
        clean = self._run.absorb(clean_pass(self._bound, rows, reference, names, self._size))
        if not self._bound.classes:
            return clean, clean.predicted, None
        if rows.y is None:
            return clean, np.concatenate([self.state.batch.y, clean.predicted[attacked:]]), None
        return clean, rows.y, data_checks.explain(self._bound, rows, clean.predicted, self._threat.space, self._run)

    def curve(self) -> RobustnessCurve | None:
        threat: Any = self._threat
        if not (count := self._size_of("curve", 1.5 * self._quick, len(self.state.batch), isinstance(threat, Threat))):
            return None
        self._run.say(f"Attacking {count:,} inputs at other budgets")
        curve = curve_of([self.state.batch.take(slice(count))], threat, np.multiply(_CURVE, threat.budget), "quick")
        if np.isnan(curve.robust_accuracy).any():
            self.notes.append("The curve was left out, since at some budget no input was decided.")
            return None
        return curve

    def flatness(self) -> np.ndarray:
        """FOL where the quick attacks stopped. An input that they left undecided has none, nor has a NaN gradient."""
        rows = np.flatnonzero(~self.state.undecided)[:256]
        attacked = any(stage.attacked for stage in self._evaluator.stages) and self._climbs
        if len(rows) and attacked and self._schedule.fits(0.08, len(rows)):
            x, x0, y, _ = self.state.examples(rows)
            self._run.spend(Cost(len(rows), len(rows)))
            with contextlib.suppress(NotFinite):
                return fol(self._bound.spec, x, y, self._threat_of(rows), x0=x0, batch_size=self._size)
        return np.zeros(0)

    def fuzz(self) -> Any:
        """An input that the fuzzer breaks within the threat is not robust, whatever the attacks found."""
        run, state = self._run, self.state
        # A second derivative takes about three times as long as a gradient, to run and to compile.
        if not (budget := self._size_of("fuzz", 3, math.inf, self._climbs, traces=3)):
            return None
        run.say(f"Fuzzing {budget:,} candidates")
        seeds = np.arange(min(len(state.batch), math.ceil(budget / _CANDIDATES_PER_SEED)))
        _, x0, y, _ = state.examples(seeds)
        options: dict[str, Any] = {"budget": budget, "time_limit": run.left, "seed": run.seed, "batch_size": self._size}
        try:
            cases = run.absorb(
                fuzzing.FOLFuzz(self._threat_of(seeds))(self._bound.spec, x0, y, verbose=False, **options)
            )
        except InputError as error:  # such as a model without a second derivative
            self._schedule.chosen["fuzz"] = 0
            self.notes.append(f"The fuzzer was left out: {error}")
            return None
        rows, firsts = np.unique(cases.seed_index, return_index=True)
        if (lost := ~state.record.broken[rows]).any():
            self._evaluator.add(Stage("FOL-Fuzz", True, int((~state.record.broken[seeds]).sum()), int(lost.sum())))
            state.record.x[rows[lost]] = self._bound.split(cases.x)[0][firsts[lost]]
            state.record.broken[rows[lost]] = True
        return cases if cases.tried else None

    def features(self) -> list[sections.Section]:
        ranked, notes = ranked_features(self._evaluator, self.state)
        self.notes += notes
        return ranked

    def prove(self) -> None:
        self.notes += prove_survivors(self._evaluator, self.state, self._schedule)

    def attack_survivors(self) -> None:
        survivors = int(self.state.open.sum())
        effort, checks = self._schedule.effort(survivors, self._threat, self.state.batch)
        if effort and survivors:
            self._run.say(f"Attacking the {survivors:,} survivors harder (effort {effort} of {STANDARD})")
            self._evaluator.attack(self.state, effort, _STRONGER, metrics=False)
        self._evaluator.check(self.state, probes=checks)

    def conclude(self, names: sections.Names) -> tuple[Evaluation, list[sections.Section], Any]:
        """(the verdict, the gallery, the metrics of the failures)."""
        bound, state = self._bound, self.state
        verdict = summary(self._evaluator, state.outcome(), state.examples(slice(None)), state.batch.labelled)
        broken, answers = gallery.confirmed(state)
        shown = gallery.gallery(state, self._threat, names, broken, answers, _GALLERY)
        found, passes = data.take((verdict.x, verdict.y, verdict.x0), broken[:200]), 4 * len(broken[:200])
        applies = bound.classes and self._threat.encoding is None
        if not applies or not passes or not self._schedule.fits(0.1, passes * FORWARD, traces=0):
            return verdict, shown, None
        self._run.spend(Cost(passes))
        return verdict, shown, metrics.attack(bound.spec, *found, space=self._threat.space, batch_size=self._size)

    def _size_of(self, part: str, gradients: float, available: float, applies: bool, traces: float = 0) -> int:
        """Of a part that may be left out."""
        if not applies or not self._threat.budget:
            self._schedule.chosen[part] = 0
        elif not self._schedule.size(part, gradients, available, traces=traces) and not self._schedule.is_fixed(part):
            why = "Time ran out" if self._run.stop_reason == "time_limit" else "There was too little time"
            self.notes.append(f"{why} for the part {part!r}. Allow more time to see it, or give its size in the plan.")
        return self._schedule.chosen[part]

    def _threat_of(self, rows: np.ndarray) -> Any:
        return for_inputs(self._threat, self._bound.shape, self._sample.indices[rows])
