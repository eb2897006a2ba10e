"""Signs that attacks failed for a reason other than robustness (Athalye et al.; Carlini et al.)."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core.context import Cost, ignore
from kerascov._src.problem import data, fidelity
from kerascov._src.problem.threats.base import QUICK, Region
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.attacks.base import SAMPLES_OF_A_RANDOM_MODEL, Attack, AttackBatch
from kerascov._src.search.attacks.cascade import CascadeState, Stage, planned
from kerascov._src.search.attacks.pgd import PGD
from kerascov._src.search.attacks.searches import RandomDraws

_SAMPLE = 50
# A search outdoes sound gradients on a few inputs near the boundary. They mislead if it does on so many, and so often.
_MANY, _OFTEN = 4, 0.25
_MENTIONED = 0.05  # a smaller share of inputs without a slope is only counted
_SALT = 1000
SMOOTH = "Look for rounding, saturation, randomness or stop_gradient in the model, and evaluate it without that part."
_MISLED = f"so the gradients mislead, and unbroken inputs count as undecided. {SMOOTH}"
PROBES = ("iteration_helps", "converged", "noise_is_weaker", "monotone_in_eps", "unbounded_attack")
NAMES = ("deterministic", "outputs_are_logits", "gradients_exist", "black_box_is_weaker", *PROBES)
SURVIVORS, _DIRECTIONS = 8, 48
# One step along so rough an estimate gains a fraction of what true gradients do.
_CLEARLY_MORE = 1.25


@dataclass(frozen=True)
class Check:
    """A check's `status` is "pass", "warn" or "skipped". A warning's `message` has its cause and remedy."""

    name: str
    status: str
    message: str = ""
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)


def shows_misleading(check: Check) -> bool:
    return check.message.endswith(_MISLED)


def verdict(name: str, doubtful: Any, message: str, **figures: Any) -> Check:
    return Check(name, "warn", message, figures) if doubtful else Check(name, "pass", "", figures)


@backend.full_precision()
def deterministic(batch: AttackBatch) -> Check:
    """Further passes over a few inputs, which stand at other places in another batch."""
    few = batch.take(np.arange(data.count(data.few(batch.x0))))
    repeated = few.take(np.tile(np.arange(len(few)), 4))
    passes = np.concatenate([few.outputs, repeated.outputs_at(repeated.x0)]).reshape(5, len(few), -1)
    batch.run.spend(Cost(len(repeated)))
    passes = passes / max(np.linalg.norm(passes, axis=2).max(), 1e-30)
    spread = float(np.linalg.norm(passes - passes[0], axis=2).max())
    message = (
        "The model is random in inference mode. Each step was averaged over "
        f"{SAMPLES_OF_A_RANDOM_MODEL} passes, an input counts as broken if it fails on most fresh passes, and the "
        "accuracies are means over those. Turn the randomness off for figures that are the same every time."
        if batch.problem.is_random
        else f"The model's output for an input changes with the rest of the batch (by {spread:.2g}), so a finding may "
        "not fail again. Look for a mean or a maximum over the batch axis, or for noise with a fixed seed."
    )
    doubtful = batch.problem.is_random or spread > fidelity.tolerance(batch.problem.model, 1e-4)
    return verdict("deterministic", doubtful, message, spread=spread)


def outputs_are_logits(batch: AttackBatch) -> Check:
    if not batch.problem.classes and not batch.problem.warnings:
        return Check("outputs_are_logits", "skipped", "A task has no logits.")
    z, problem = batch.outputs, batch.problem
    is_linear = problem.inspection.logit_source.source == "output" and not getattr(problem.spec, "from_logits", None)
    if problem.classes and not is_linear and ((z >= 0) & (z <= 1)).all() and np.allclose(z.sum(axis=1), 1, 0, 1e-5):
        message = (
            "What should be logits lies in [0, 1] and sums to 1, so softmax is applied twice and the attacks are "
            "weakened. Remove one softmax from the model, or leave out from_logits=True."
        )
        return Check("outputs_are_logits", "warn", message)
    return verdict("outputs_are_logits", batch.problem.warnings, " ".join(batch.problem.warnings))


def gradients_exist(stages: list[Stage], none: int) -> Check:
    if not any(stage.uses_gradients and stage.attacked for stage in stages):
        return Check("gradients_exist", "skipped", "No gradient attack had an input to run on.")
    message = f"No gradient reaches {none} unbroken inputs, which count as undecided, not as robust. {SMOOTH}"
    return verdict("gradients_exist", none, message, zero=none)


def without_slope(flags: np.ndarray) -> list[str]:
    message = (
        f"The attacks had no slope to follow on {flags.sum():,} unbroken inputs, which count as undecided, not as "
        "robust. Their outputs are saturated, flat or not finite, or they are texts with nothing to edit. If you can, "
        "have the model return logits or unrounded scores."
    )
    return [message] if flags.mean() > _MENTIONED else []


def _outdone(name: str, who: str, broken: int, survivors: int) -> Check:
    message = f"{who} broke {broken} of {survivors} inputs that the gradient attacks could not, {_MISLED}"
    return verdict(name, broken >= _MANY and broken > _OFTEN * survivors, message, broken=broken, of=survivors)


def black_box_is_weaker(stages: list[Stage], left: int) -> Check:
    """`left` inputs are still unbroken after these stages."""
    after_gradients = itertools.dropwhile(lambda stage: not stage.uses_gradients, stages)
    searches = [stage for stage in after_gradients if not stage.uses_gradients and stage.attacked]
    if not searches:
        return Check("black_box_is_weaker", "skipped", "No search ran after a gradient attack.")
    broken = sum(stage.broken for stage in searches)
    return _outdone("black_box_is_weaker", "A search without gradients", broken, broken + left)


def converged(long: list[Stage], survivors: int) -> Check:
    """From the stages of the long attacks on the survivors of short ones."""
    broken = sum(stage.broken for stage in long if stage.uses_gradients)
    return _outdone("converged", "A longer attack", broken, survivors)


#: Checks, the stages that they ran, and the attacks that they showed every survivor to need.
Probed = tuple[list[Check], list[Stage], list[Attack]]


def _skipped(names: tuple[str, ...], reason: str) -> Probed:
    return [Check(name, "skipped", reason) for name in names], [], []


def probes(state: CascadeState, threat: Any, convergence: Check | None = None) -> Probed:
    """The checks that run attacks of their own, on a sample. What the first three break counts.

    `convergence` stands in for the longest of them.
    """
    batch, record, checks, stages = state.batch, state.record, [convergence] if convergence else [], []
    needed: list[Attack] = []
    if not isinstance(threat, Threat) or not batch.problem.has_gradients:
        return _skipped(PROBES, "It is made for an Lp ball and a model with gradients.")
    sample = batch.some(state.open, _SAMPLE)
    if not len(sample) or batch.run.stopped() or not threat.budget:
        return _skipped(PROBES, "No input survived, or time ran out.")
    retries = {
        "iteration_helps": PGD(threat, 1, threat.budget, random_start=False),  # FGSM, on a trace that is at hand
        "noise_is_weaker": RandomDraws(threat),
        **({} if convergence else {"converged": PGD(threat, 80, restarts=5)}),
    }
    for position, (name, attack) in enumerate(retries.items()):
        cut_short = record.cut_short.copy()
        stage = state.attack(attack, sample[~record.broken[sample]], _SALT + position)
        record.cut_short[:] = cut_short  # the cascade had already decided these
        stages.append(dataclasses.replace(stage, attack=f"check: {stage.attack}"))
        needed += [attack] if stage.broken else []
        check = _outdone(name, repr(attack), stage.broken, len(sample))
        checks.append(check if stage.attacked else Check(name, "skipped", "No sampled survivor was left for it."))

    correct = batch.some(~batch.wrong, _SAMPLE)
    accuracy, cost = {}, Cost()
    for factor in (0.25, 0.5, 1.0, 2.0):
        accuracy[factor], spent = _survival(batch.take(correct), threat.with_eps(factor * threat.eps), 20)
        cost += spent
    rise = max(later - earlier for earlier, later in itertools.pairwise(accuracy.values()))
    message = f"Accuracy under PGD rises with eps ({accuracy}, by multiple of eps), {_MISLED}"
    checks.append(verdict("monotone_in_eps", round(rise * len(correct)) >= _MANY, message, accuracy=accuracy))

    check, spent = _unbounded(batch, sample, threat, 0 if any(map(shows_misleading, checks)) else 0.5)
    stages.append(Stage("check: other budgets", True, cost=cost + spent))
    return _skipped(PROBES, "Time ran out.")[0] if batch.run.stopped() else [*checks, check], stages, needed


def _survival(batch: AttackBatch, threat: Threat, steps: int, restarts: int = 1) -> tuple[float, Cost]:
    found = PGD(threat, steps, restarts=restarts).attack_batch(batch, ignore)
    return round(float(np.mean(~found.success)), 4), found.cost


def _unbounded(batch: AttackBatch, sample: np.ndarray, threat: Threat, allowed: float) -> tuple[Check, Cost]:
    """Sound gradients too leave a few inputs at a local maximum, hence the share that is `allowed`."""
    region, width = batch.problem.region(threat), np.subtract(*threat.bounds[::-1])
    fixed = not region.radius.all() or batch.free is not None or any(map(len, batch.other_inputs))
    if fixed or not np.isfinite(width).all() or not batch.problem.classes:
        reason = "With fixed features, open bounds or a task, a failing input need not exist."
        return Check("unbounded_attack", "skipped", reason), Cost()
    accuracy, cost = _survival(batch.take(sample), Threat(width, space=threat.space), 50, restarts=3)
    message = f"With no limit on the change, PGD still leaves {accuracy:.0%} of sampled survivors standing, "
    # An input with another answer shows that there is a failure to find.
    varies = np.ptp(batch.problem.objective.predicted(batch.outputs)) > 0
    message += _MISLED if varies else f"and every input gets one class. If the model can give another: {SMOOTH}"
    return verdict("unbounded_attack", accuracy > allowed, message, accuracy=accuracy), cost


def estimated_slopes(state: CascadeState, threat: Any) -> Probed:
    """Step along a slope estimated from outputs alone. If that raises the loss more, the gradients mislead."""
    record, name = state.record, "black_box_is_weaker"
    if threat.encoding is not None:
        return _skipped((name,), "The threat's own search needs no gradients.")
    climbed = record.asked_gradient & record.had_gradient & np.isfinite(record.loss)
    rows = state.batch.some(state.robust & climbed, SURVIVORS)
    if not len(rows) or state.batch.samples > 1 or state.batch.run.stopped() or not threat.budget:
        return _skipped((name,), "No input survived gradient attacks, time ran out, or the model is random.")
    batch, region = state.batch.take(rows), state.batch.problem.region(threat)
    clean, reached, broken = batch.harm(batch.outputs), np.full(len(rows), -np.inf), 0
    size, shape = max(1, data.chunk_rows(batch.x0) // _DIRECTIONS), (_DIRECTIONS, *batch.x0.shape[1:])
    for part in np.split(np.arange(len(rows)), range(size, len(rows), size)):
        some, many = batch.take(part), batch.take(owners := np.repeat(part, _DIRECTIONS))
        noise = [np.random.default_rng([batch.seed, i]).standard_normal(shape, "float32") for i in some.indices]
        outputs = many.outputs_at(x := _stepped(region, many, np.concatenate(noise)))
        losses = np.nan_to_num(np.where(np.isnan(harm := many.harm(outputs)), clean[owners], harm))
        each = zip(np.split(losses, len(part)), np.split(x, len(part)), strict=True)
        last = _stepped(region, some, np.array([np.tensordot(a - a.mean(), b - b.mean(axis=0), 1) for a, b in each]))
        owners, x, outputs = data.concatenate([(owners, x, outputs), (part, last, some.outputs_at(last))])
        failing, finite = batch.problem.objective.verdict(outputs, batch.y[owners])
        np.maximum.at(reached, owners, np.where(finite, np.append(harm, some.harm(outputs[len(harm) :])), -np.inf))
        lost, first = np.unique(owners[failing], return_index=True)
        record.x[rows[lost]], record.broken[rows[lost]], broken = x[failing][first], True, broken + len(lost)
    rounding = fidelity.tolerance(batch.problem.model, in_16_bits=5e-2) * np.maximum(np.abs(clean), 1)
    beaten = max(int((reached - clean > _CLEARLY_MORE * (record.loss[rows] - clean) + rounding).sum()), broken)
    message = f"A short search did better than the gradient attacks on {beaten} of {len(rows)} survivors, {_MISLED}"
    stage = Stage("check: estimated slopes", False, len(rows), broken, Cost(len(rows) * (_DIRECTIONS + 1)))
    searches = [attack for attack, fallback, _ in planned(QUICK, threat, batch) if fallback and beaten]
    return [verdict(name, 2 * beaten >= len(rows), message, broken=broken, beaten=beaten)], [stage], searches


def _stepped(region: Region, batch: AttackBatch, direction: np.ndarray) -> np.ndarray:
    def step(rows: dict[str, Any], arrays: Any) -> Any:
        ball, x0 = region.with_arrays(arrays).only(rows.get("free")), rows["x0"]
        direction = ball.relative(ball.relative(rows["direction"]))  # from a change to a gradient
        return ball.snap(ball.project(x0 + ball.ascent(direction), x0), x0)

    run = backend.compile(step, key=("step", region.key))
    return np.array(run({"x0": batch.x0, "direction": direction, **batch.freedom}, region.arrays))
