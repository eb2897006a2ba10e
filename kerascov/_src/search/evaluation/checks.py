"""Signs that attacks failed for a reason other than robustness (Athalye et al.; Carlini et al.)."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core.context import Cost, ignore
from kerascov._src.problem import data, fidelity
from kerascov._src.problem.threats.base import Region
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.attacks.base import SAMPLES_OF_A_RANDOM_MODEL, Attack, AttackBatch
from kerascov._src.search.attacks.pgd import FGSM, PGD
from kerascov._src.search.attacks.searches import RandomDraws
from kerascov._src.search.evaluation.cascade import CascadeState, Stage

_SAMPLE = 50
_TOLERANCE = 0.01
_BLACK_BOX_TOLERANCE = 0.002
_SALT = 1000
SMOOTH = "Look for rounding, saturation, randomness or stop_gradient in the model, and evaluate it without that part."
PROBES = ("iteration_helps", "converged", "noise_is_weaker", "monotone_in_eps", "unbounded_attack")
NAMES = ("deterministic", "outputs_are_logits", "gradients_exist", "black_box_is_weaker", *PROBES)
_SURVIVORS, _DIRECTIONS = 8, 48
# One step along so rough an estimate gains a fraction of what true gradients do.
_CLEARLY_MORE = 1.25


@dataclass(frozen=True)
class Check:
    """A check's `status` is "pass", "warn" or "skipped". A warning's `message` has its cause and remedy."""

    name: str
    status: str
    message: str = ""
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)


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


def gradients_exist(stages: list[Stage], none: int, not_finite: int) -> Check:
    if not any(stage.uses_gradients and stage.attacked for stage in stages):
        return Check("gradients_exist", "skipped", "No gradient attack had an input to run on.")
    message = (
        f"No gradient reaches {none} inputs, and that of {not_finite} was NaN or infinite at times. Unbroken inputs "
        f"with no gradient count as undecided, not as robust. {SMOOTH}"
    )
    return verdict("gradients_exist", none or not_finite, message, zero=none, not_finite=not_finite)


def black_box_is_weaker(stages: list[Stage], inputs: int) -> Check:
    after_gradients = itertools.dropwhile(lambda stage: not stage.uses_gradients, stages)
    searches = [stage for stage in after_gradients if not stage.uses_gradients and stage.attacked]
    if not searches:
        return Check("black_box_is_weaker", "skipped", "No search ran after a gradient attack.")
    broken = sum(stage.broken for stage in searches)
    message = (
        f"A search without gradients broke {broken} of {inputs} inputs that the gradient attacks could not, so the "
        f"gradients mislead and robust accuracy may be lower still. Give the search more queries. {SMOOTH}"
    )
    return verdict("black_box_is_weaker", broken / inputs > _BLACK_BOX_TOLERANCE, message, broken=broken)


def probes(state: CascadeState, threat: Any) -> tuple[list[Check], list[Stage]]:
    """The checks that run attacks of their own, on a sample. What the first three break counts."""
    batch, record, checks, stages = state.batch, state.record, [], []
    if not isinstance(threat, Threat):
        return [Check(name, "skipped", "It is made for an Lp ball.") for name in PROBES], []
    if not batch.problem.has_gradients:
        return [Check(name, "skipped", "A black box has no gradients.") for name in PROBES], []
    sample = batch.some(state.open, _SAMPLE)
    if not len(sample) or batch.run.stopped() or not threat.budget:
        return [Check(name, "skipped", "No input survived, or time ran out.") for name in PROBES], []
    # What one sampled survivor stands for, as a share of all inputs.
    weight = float(np.mean(state.open)) / len(sample)
    longer = PGD(threat, 80, restarts=5)
    retries: list[tuple[str, Attack, float, str]] = [
        ("iteration_helps", FGSM(threat), _TOLERANCE, f"the iterative attacks are being misled. {SMOOTH}"),
        ("noise_is_weaker", RandomDraws(threat), 0.0, f"the gradients point the wrong way. {SMOOTH}"),
        ("converged", longer, _TOLERANCE, "the attacks had not converged. Add steps and restarts."),
    ]
    for position, (name, attack, tolerance, meaning) in enumerate(retries):
        cut_short = record.cut_short.copy()
        stage = state.attack(attack, sample[~record.broken[sample]], _SALT + position)
        record.cut_short[:] = cut_short  # the cascade had already decided these
        stages.append(dataclasses.replace(stage, attack=f"check: {stage.attack}"))
        message = f"{attack!r} broke {stage.broken} of {len(sample)} sampled survivors, so {meaning}"
        check = verdict(name, stage.broken * weight > tolerance, message, broken=stage.broken, of=len(sample))
        checks.append(check if stage.attacked else Check(name, "skipped", "No sampled survivor was left for it."))

    correct = batch.some(~batch.wrong, _SAMPLE)
    accuracy, cost = {}, Cost()
    for factor in (0.25, 0.5, 1.0, 2.0):
        accuracy[factor], spent = _survival(batch.take(correct), threat.with_eps(factor * threat.eps), 20)
        cost += spent
    rise = max(later - earlier for earlier, later in itertools.pairwise(accuracy.values()))
    message = f"Accuracy under PGD rises with eps ({accuracy}, by multiple of eps), which cannot be real. {SMOOTH}"
    # One input in the sample is within the chance of a random start.
    checks.append(verdict("monotone_in_eps", rise > max(_TOLERANCE, 1.5 / len(correct)), message, accuracy=accuracy))

    check, spent = _unbounded(batch.take(sample), threat)
    stages.append(Stage("check: other budgets", True, cost=cost + spent))
    if batch.run.stopped():
        return [Check(name, "skipped", "Time ran out.") for name in PROBES], stages
    return [*checks, check], stages


def _survival(batch: AttackBatch, threat: Threat, steps: int, restarts: int = 1) -> tuple[float, Cost]:
    found = PGD(threat, steps, restarts=restarts).attack_batch(batch, ignore)
    return round(float(np.mean(~found.success)), 4), found.cost


def _unbounded(batch: AttackBatch, threat: Threat) -> tuple[Check, Cost]:
    region, width = batch.problem.region(threat), np.subtract(*threat.bounds[::-1])
    fixed = not region.radius.all() or batch.free is not None or any(map(len, batch.other_inputs))
    if fixed or not np.isfinite(width).all() or not batch.problem.classes:
        reason = "With fixed features, open bounds or a task, a failing input need not exist."
        return Check("unbounded_attack", "skipped", reason), Cost()
    accuracy, cost = _survival(batch, Threat(width, space=threat.space), 50, restarts=3)
    message = (
        f"With no limit on the change, PGD still leaves {accuracy:.0%} of sampled survivors standing. Either the "
        f"model predicts one class for everything, or its gradients mislead. {SMOOTH}"
    )
    return verdict("unbounded_attack", accuracy > 0, message, accuracy=accuracy), cost


def estimated_slopes(state: CascadeState, threat: Any) -> tuple[list[Check], list[Stage]]:
    """Step along a slope estimated from outputs alone. If that raises the loss more, the gradients mislead."""
    record, name = state.record, "black_box_is_weaker"
    if threat.encoding is not None:
        return [Check(name, "skipped", "The threat's own search needs no gradients.")], []
    climbed = record.asked_gradient & record.had_gradient & np.isfinite(record.loss)
    rows = state.batch.some(state.robust & climbed, _SURVIVORS)
    if not len(rows) or state.batch.samples > 1 or state.batch.run.stopped() or not threat.budget:
        return [Check(name, "skipped", "No input survived gradient attacks, time ran out, or the model is random.")], []
    batch, region = state.batch.take(rows), state.batch.problem.region(threat)
    clean, reached, broken = _loss(batch, batch.outputs), np.zeros(len(rows)), 0
    for at, row in enumerate(rows):
        one = batch.take(np.full(_DIRECTIONS + 1, at))
        rng = np.random.default_rng([batch.seed, batch.indices[at]])
        x = _stepped(region, one, rng.standard_normal(one.x0.shape, "float32"))
        outputs = one.take(slice(-1)).outputs_at(x[:-1])
        losses = np.nan_to_num(_loss(one.take(slice(-1)), outputs), nan=clean[at])
        slope = np.tensordot(losses - losses.mean(), x[:-1] - x[:-1].mean(axis=0), 1)
        x[-1:] = _stepped(region, one.take([0]), slope[None])
        outputs = np.concatenate([outputs, one.take([0]).outputs_at(x[-1:])])
        failing, finite = batch.problem.objective.verdict(outputs, one.y)
        reached[at] = np.where(finite, _loss(one, outputs), -np.inf).max()
        if failing.any():
            record.x[row], record.broken[row], broken = x[failing.argmax()], True, broken + 1
    rounding = fidelity.tolerance(batch.problem.model, in_16_bits=5e-2) * np.maximum(np.abs(clean), 1)
    beaten = int((reached - clean > _CLEARLY_MORE * (record.loss[rows] - clean) + rounding).sum())
    message = (
        f"A short search without gradients did better than the gradient attacks on {max(beaten, broken)} of "
        f"{len(rows)} sampled survivors, so the gradients mislead and robust accuracy may be far lower. Use "
        f"attacks='standard', which ends in a long search. {SMOOTH}"
    )
    stage = Stage("check: estimated slopes", False, len(rows), broken, Cost(len(rows) * (_DIRECTIONS + 1)))
    return [verdict(name, broken or 2 * beaten >= len(rows), message, broken=broken, beaten=beaten)], [stage]


def _stepped(region: Region, batch: AttackBatch, direction: np.ndarray) -> np.ndarray:
    def step(rows: dict[str, Any], arrays: Any) -> Any:
        ball, x0 = region.with_arrays(arrays).only(rows.get("free")), rows["x0"]
        direction = ball.relative(ball.relative(rows["direction"]))  # from a change to a gradient
        return ball.snap(ball.project(x0 + ball.ascent(direction), x0), x0)

    run = backend.compile(step, key=("step", region.key))
    return np.array(run({"x0": batch.x0, "direction": direction, **batch.freedom}, region.arrays))


def _loss(batch: AttackBatch, outputs: np.ndarray) -> np.ndarray:
    return ops.convert_to_numpy(batch.problem.objective.harm(*map(ops.convert_to_tensor, (outputs, batch.y))))
