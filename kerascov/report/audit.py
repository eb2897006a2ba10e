"""`audit`: every measurement of a classifier, sized to a time budget."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerascov import fuzzing, metrics
from kerascov.core.errors import InputError, NotFinite, warn, warnings_collected, whole_number
from kerascov.distributed import Cluster, check_ray
from kerascov.evaluation import evaluate, robustness_curve
from kerascov.evaluation.evaluate import Evaluation
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.report import attacking, data_checks, sections
from kerascov.report.clean_pass import CleanPassReader
from kerascov.report.result import Audit
from kerascov.runtime.context import RunContext
from kerascov.selection import fol
from kerascov.threats import limits
from kerascov.threats.lp import Threat, check_threat, for_inputs

# The share of the time limit that each part may take. The stronger attacks get what is left.
_SHARES = {"measured": 0.1, "reference": 0.05, "attacked": 0.35, "curve": 0.1, "fuzz": 0.04}
_SIZES = {
    "measured": (100, 20_000),
    "reference": (100, 20_000),
    "attacked": (100, 500),
    "curve": (20, 500),
    "fuzz": (40, 4000),
}
_CURVE = (0, 0.125, 0.25, 0.5, 1, 2)
_CANDIDATES_PER_SEED = 20


def audit(
    model: Any,
    x: Any,
    y: Any = None,
    threat: Threat | None = None,
    *,
    reference: Any = None,
    time_limit: float | None = 120,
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
        reference: Training inputs, for surprise and the range criteria.
        time_limit: Seconds. An input whose attack it cuts short is undecided, never robust. With None, the
            standard cascade runs to its end.
        plan: Fixes sizes instead: the inputs "measured", "attacked", on the "curve" and of the "reference", the
            candidates to "fuzz", the attacks' "effort" from 0 to 4, and the masking "checks", 0 or 1. An earlier
            audit's `plan`, with `time_limit=None`, repeats it.
        class_names, input_names, name: What the page calls each class, each input and the model.
        ray: "local", or a Ray cluster's address, for the attacks. To use its speed, raise the sizes with `plan`.
    """
    if ray := check_ray(ray):
        Cluster(ray)  # a dead address fails now, and starting Ray takes none of the time limit
    clock, threat, seed = RunContext(time_limit), check_threat(threat), whole_number("seed", seed, 0)
    schedule = _Schedule(clock, plan or {}, verbose)
    with warnings_collected() as doubts:
        rows, indices, total = data.sample(model, x, y, schedule.most("measured"), seed)
        bound = BoundModel(model, rows.x, classes_for="An audit")
        limits.check_mask(bound, threat, x)
        stated, threat = threat, limits.for_rows(model, rows.x, threat, indices)
        limits.free_features(bound, threat, rows)
        given = None if rows.y is None else bound.labels(rows.y)
        names = sections.Names(class_names, bound.classes, input_names, total, indices)
        known = (
            None if reference is None else data.sample(model, reference, None, schedule.most("reference"), seed)[0].x
        )
        size = data.check_batch_size(batch_size, rows.x)
        common: dict[str, Any] = {"batch_size": size, "seed": seed}

        schedule.say("Timing the model")
        surveyor = CleanPassReader(model, bound, data.take(rows.x, slice(8)), known is not None, size)
        forward = surveyor.seconds_per_input(rows.x)
        gradient = attacking.seconds_per_gradient(model, rows.x, threat, bound, size)
        quick = gradient * attacking.QUICK_GRADIENTS
        attacked = schedule.size("attacked", quick, rows.size)
        count = schedule.size("measured", forward, rows.size, least=attacked)
        if known is not None:
            known = data.take(known, slice(schedule.size("reference", forward, data.count(known))))
        schedule.say(f"Measuring accuracy, coverage and surprise on {count:,} inputs")
        clean_pass = surveyor(data.take(rows.x, slice(count)), known)
        labels = clean_pass.predicted if given is None else given[:count]
        suspicion = (
            None if given is None else data_checks.explain(bound, rows.x, labels, clean_pass.predicted, threat.space)
        )

        def first(n: int) -> tuple[Any, np.ndarray, Threat]:
            return data.take(rows.x, slice(n)), labels[:n], for_inputs(threat, bound.shape, slice(n))

        schedule.say(f"Attacking {attacked:,} inputs")
        verdict = evaluate(model, *first(attacked), "quick", time_limit=clock.left, ray=ray, **common)
        schedule.note_stop(verdict)
        curve = cases = None
        if np.any(threat.eps) and (n := schedule.size("curve", 1.5 * quick, attacked)) and not clock.stopped():
            schedule.say(f"Attacking {n:,} inputs at other budgets")
            budgets = np.multiply(_CURVE, np.max(threat.eps))
            curve = robustness_curve(model, *first(n), budgets, "quick", time_limit=clock.left, **common)
        if np.any(threat.eps) and (n := schedule.size("fuzz", 3 * gradient, math.inf)) and not clock.stopped():
            schedule.say(f"Fuzzing {n:,} candidates")
            *seeds, limit = first(min(count, math.ceil(n / _CANDIDATES_PER_SEED)))
            try:
                cases = fuzzing.FOLFuzz(limit)(model, *seeds, budget=n, time_limit=clock.left, verbose=False, **common)
                schedule.note_stop(cases)
            except InputError as error:  # such as a model without a second derivative
                schedule.chosen["fuzz"] = 0
                clean_pass.notes.append(f"The fuzzer was left out: {error}")
        flatness = _flatness(model, bound, verdict, size)
        verdict = _attack_survivors(model, bound, verdict, schedule, (gradient, forward), {**common, "ray": ray})
        verdict = attacking.with_findings(verdict, cases)
        predicted = bound.predict(verdict.x, size)
        broken = np.flatnonzero(verdict.correct & ~verdict.robust & (predicted != verdict.y))
        described = None
        if len(broken):
            found = data.take((verdict.x, verdict.y, verdict.x0), broken[:200])
            described = metrics.attack(model, *found, space=threat.space, batch_size=size)

    parts = [part for part in (clean_pass, verdict, curve, cases) if part is not None]
    record: dict[str, Any] = {
        "model": sections.model(bound, name),
        "settings": sections.settings(stated, bound.shape, seed, size, time_limit, schedule.chosen),
        "accuracy": sections.accuracy(rows, labels, clean_pass.predicted, total),
        "robustness": sections.robustness(verdict),
        "classes": sections.classes(names, labels, clean_pass.predicted, verdict),
        "curve": sections.curve(curve) if curve and not np.isnan(curve.robust_accuracy).any() else None,
        "gallery": sections.gallery(bound, names, verdict, predicted, broken),
        "attack_metrics": described and sections.attack_metrics(described),
        "fuzz": sections.fuzz(cases) if cases is not None and cases.tried else None,
        "fol": sections.distribution(flatness),
        "coverage": sections.coverage(clean_pass.coverage, 0 if known is None else data.count(known)),
        "surprise": None if clean_pass.surprise is None else sections.distribution(clean_pass.surprise),
        "priority": sections.priority(names, labels, clean_pass),
        "near_chance": suspicion,
        "warnings": list(dict.fromkeys([*verdict.warnings, *doubts])),
        "notes": clean_pass.notes
        + ["Time ran out before the curve and the fuzzer had both run."] * _missed(schedule, curve, cases),
        "cost": {
            "forward": sum(part.cost.forward for part in parts),
            "backward": sum(part.cost.backward for part in parts),
            "seconds": clock.seconds,
        },
    }
    if curve and not record["curve"]:
        record["notes"].append("The curve was left out, since at some budget no input was decided.")
    result = Audit(sections.plain(record))
    for message in result.warnings:
        warn(message)
    return result


def _flatness(model: Any, bound: BoundModel, quick: Evaluation, batch_size: int) -> np.ndarray:
    """FOL where the quick attacks stopped. An input that they left undecided has none, nor has a gradient of NaN."""
    rows = np.flatnonzero(~quick._open)[:256]
    if len(rows) and any(stage.attacked for stage in quick.stages):
        reached, classes, clean = data.take((quick.x, quick.y, quick.x0), rows)
        with contextlib.suppress(NotFinite):
            threat = for_inputs(quick.threat, bound.shape, rows)
            return fol(model, reached, classes, threat, x0=clean, batch_size=batch_size)
    return np.zeros(0)


def _missed(schedule: "_Schedule", curve: Any, cases: Any) -> bool:
    return bool(schedule.chosen.get("curve") and curve is None) or bool(schedule.chosen.get("fuzz") and cases is None)


def _attack_survivors(
    model: Any, bound: BoundModel, quick: Evaluation, schedule: "_Schedule", speeds: tuple[float, float], common: Any
) -> Evaluation:
    survivors, left = np.flatnonzero(quick.robust | quick._open), schedule.clock.left
    # The rest of the time is for compiling, for the page, and for a machine that slows down.
    seconds = math.inf if left is None else 0.7 * left - 5
    effort, checks = attacking.affordable(len(survivors), seconds, *speeds, bound.classes)
    effort, checks = schedule.fixed("effort", effort), bool(schedule.fixed("checks", int(checks)))
    effort = schedule.chosen["effort"] = max(effort, int(checks))  # the checks follow a cascade
    if schedule.clock.stopped():
        effort = schedule.chosen["effort"] = schedule.chosen["checks"] = 0
    if not effort or not len(survivors):
        return quick
    schedule.say(f"Attacking the {len(survivors):,} survivors harder (effort {effort} of {len(attacking.EFFORTS) - 1})")
    x, y = data.take((quick.x0, quick.y), survivors)
    threat = for_inputs(quick.threat, bound.shape, survivors)
    attacks = attacking.attacks_of(effort, threat, bound, bound.shape)
    options = {**common, "seed": common["seed"] + 1, "checks": checks, "time_limit": left, "verbose": schedule.verbose}
    return attacking.merged(quick, evaluate(model, x, y, threat, attacks, **options), survivors)


class _Schedule:
    """Chooses the size of each part, unless the caller fixed it, and remembers the choices."""

    def __init__(self, clock: RunContext, plan: dict[str, int], verbose: bool) -> None:
        known = {**dict.fromkeys(_SIZES, math.inf), "effort": len(attacking.EFFORTS) - 1, "checks": 1}
        for part, value in plan.items():
            if part not in known:
                raise InputError(f"plan has no part {part!r}. Its parts are {', '.join(known)}.")
            if whole_number(part, value, int(part in ("measured", "attacked", "reference"))) > known[part]:
                raise InputError(f"{part} is at most {known[part]}; got {value}.")
        self.clock, self._plan, self.verbose = clock, plan, verbose
        self.chosen: dict[str, int] = {}

    def most(self, part: str) -> int:
        return max(_SIZES[part][1], self._plan.get(part, 0), self._plan.get("attacked", 0))

    def fixed(self, part: str, otherwise: int) -> int:
        self.chosen[part] = int(self._plan.get(part, otherwise))
        return self.chosen[part]

    def size(self, part: str, seconds_each: float, available: float, least: int = 0) -> int:
        fitting = np.clip(_SHARES[part] * self.clock.limit / seconds_each, *_SIZES[part])
        step = 10 ** int(math.log10(fitting))  # round sizes come out the same in most runs
        self.chosen[part] = int(min(max(self._plan.get(part, fitting // step * step), least), available))
        return self.chosen[part]

    def note_stop(self, result: Any) -> None:
        if result.stop_reason == "interrupted":
            self.clock.stop_reason = "interrupted"

    def say(self, doing: str) -> None:
        if self.verbose:
            from rich.console import Console

            Console(stderr=True, highlight=False, markup=False).print(f"{self.clock.seconds:4.0f} s  {doing}")
