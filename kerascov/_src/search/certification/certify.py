"""`certify`: the share of inputs that provably withstand a threat."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import Remedy, one_of, real_number
from kerascov._src.core.results import Result, frame_of
from kerascov._src.problem import data
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import QUICK, ThreatModel
from kerascov._src.search.attacks.base import attack_batch
from kerascov._src.search.attacks.cascade import CascadeState, planned
from kerascov._src.search.certification.exact import branch, with_time_shares
from kerascov._src.search.certification.prover import MEMORY_LIMIT, METHODS, STAGES, Margins, Proofs, Prover
from kerascov._src.search.certification.reading import check_provable


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(Result):
    """What bounds have proved of a model. An input that is neither proved nor broken may be robust or not.

    Attributes:
        certified_accuracy: The share of all inputs that are proved right under every change that the threat allows.
            True robust accuracy is at least this.
        unknown: How many inputs are right when clean, but neither proved nor broken.
        method: The method that was asked for.
        per_class: Certified accuracy by true class, for the classes present.
        proved_by: How many inputs each method proved first: "ibp", "crown", "slopes" or "branching".
        certified: For every input, whether it is proved.
        correct: For every input, whether it is right when clean.
        margin: For every input, the highest lower bound found on its margin: the true class's logit less the best
            other, or for a regression the tolerance less the error. It is −inf if time ran out before any.
            Branching stops once it has shown a margin to be positive, and then gives 0.
        broken: For every input, whether it is known to fail: when clean, or under "complete" on a counterexample.
        x: The counterexamples, in the form of the data. Only "complete" looks for any.
        indices: The input that each counterexample comes from.
    """

    clean_accuracy: float
    certified_accuracy: float
    inputs: int
    unknown: int
    threat: ThreatModel
    method: str
    per_class: dict[int, float]
    proved_by: dict[str, int]
    certified: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)
    margin: np.ndarray = field(repr=False)
    broken: np.ndarray = field(repr=False)
    x: Any = field(repr=False)
    indices: np.ndarray = field(repr=False)
    warnings: list[str]
    labels: str
    stop_reason: str | None
    cost: Cost
    files: np.ndarray | None = field(default=None, repr=False)

    @property
    def verdicts(self) -> dict[str, int]:
        """How many inputs are "proved", "broken" and "unknown". With none unknown, `certified_accuracy` is exact."""
        return {"proved": int(self.certified.sum()), "broken": int(self.broken.sum()), "unknown": self.unknown}

    def to_frame(self) -> Any:
        """One row per input."""
        names = "correct", "certified", "margin", *["broken"] * (self.method == "complete")
        return frame_of({name: getattr(self, name) for name in names}, self.files)

    def plot(self) -> Any:
        """Draw the proved margins of the inputs that are right, and return the figure."""
        from kerascov._src.core.plots import margins

        return margins(self.margin[self.correct & np.isfinite(self.margin)])


def certify(
    model: Any,
    x: Any,
    y: Any = None,
    threat: ThreatModel | None = None,
    method: str = "auto",
    *,
    time_limit: float | None = None,
    memory_limit: float = MEMORY_LIMIT,
    ray: str | None = None,
    verbose: bool = False,
) -> Certificate:
    """Prove, for as many inputs as bounds can, that no change within the threat breaks them.

    A proof is about `predict` on the data as given. It allows for all rounding, the model's and its own.

    Args:
        model: A Sequential or Functional classifier, a `kc.Classifier`, or a `Regression`, `MultiLabel` or `Anomaly`.
        threat: A `kc.Threat` or a `kc.threats.Table`.
        method: "ibp" is interval bounds, at the cost of two forward passes. "crown" adds linear bounds, which are far
            tighter and cost a backward pass for each undecided neuron. "auto" runs both and then optimises CROWN's
            slopes, each only on the inputs that are neither proved nor broken by a few gradient steps. "complete"
            goes on to attack what is left, and then splits it into cases until each input is proved or broken.
        time_limit: In seconds. Without one, "complete" leaves an input unknown after some twenty seconds' work on it.
        memory_limit: The bytes that bounds may take at a time.

    Returns:
        A `Certificate`. Inputs that a time limit cuts short are unknown.

    Example:
        ```python
        proof = kc.certify(model, x, y, kc.Threat(0.01), method="ibp")
        print(proof.certified_accuracy, proof.unknown)
        ```
    """
    threat = check_provable(model, threat)
    method, memory_limit = one_of("method", method, METHODS), real_number("memory_limit", memory_limit, 0)
    run, parts = RunContext(time_limit, 0, verbose, connected(ray)), []
    problem = Problem(model, x, y, threat)
    prover = Prover(problem, method, memory_limit)
    with run.progress("Certifying", problem.source.length) as advance:
        for chunk, own_time in with_time_shares(problem.chunks(), problem.source.length, run):
            batch = attack_batch(problem, chunk, run)
            proofs, state = prover.prove(batch, advance), CascadeState(batch)
            if method == "complete":
                with own_time():
                    proofs = _decided(prover, state, proofs)
            x, _, _, indices = state.examples(np.flatnonzero(state.record.broken & ~batch.wrong))
            parts.append((proofs, ~batch.wrong, problem.objective.groups(batch.y), state.record.broken, x, indices))
    proofs, correct, classes, broken, x, indices = data.concatenate(parts)
    if not (proofs.finished | broken).all():  # an earlier piece may have used up its share
        run.stop_reason = run.stop_reason or "time_limit"
    certified, present = proofs.stage >= 0, np.unique(classes).tolist() if problem.classes else []
    stages = STAGES if method == "complete" else STAGES[:-1]
    return Certificate(
        clean_accuracy=float(correct.mean()),
        certified_accuracy=float(certified.mean()),
        inputs=len(correct),
        unknown=int((~broken & ~certified).sum()),
        threat=problem.settled(threat),
        method=method,
        per_class={c: float(certified[classes == c].mean()) for c in present},
        proved_by={name: int((proofs.stage == i).sum()) for i, name in enumerate(stages)},
        certified=certified,
        correct=correct,
        margin=proofs.margin,
        broken=broken,
        x=problem.source.presented(x, indices),
        indices=indices,
        warnings=[*problem.warnings, *_doubts(proofs, ~broken, run), *_limits(prover, method, ~broken & ~certified)],
        labels="given" if batch.labelled else "predicted",
        stop_reason=run.stop_reason,
        cost=run.cost,
        files=problem.source.files,
    )


def _decided(prover: Prover, state: CascadeState, proofs: Proofs) -> Proofs:
    """Attacks come before branching, since they find most counterexamples sooner."""
    batch, bounded = state.batch, proofs.stage >= 0
    state.record.proved[:] = bounded
    with batch.run.interruptible():
        for attacked in state.cascade(planned(QUICK, prover.threat, batch), state.open, 0, False):
            batch.run.spend(attacked.cost)
    branch(prover, state, np.arange(len(batch)))
    # Within the last activation's rounding of a tie, `predict` may give either answer.
    if len(rows := np.flatnonzero(state.record.broken & ~batch.wrong)):
        there = Margins(batch.problem.objective, batch.y[rows], batch.take(rows).outputs_at(state.record.x[rows]))
        state.record.broken[rows] = ~(there.clean >= -there.clearance).all(axis=1)
    new = state.record.proved & ~bounded
    margin, stage = (
        np.where(new, np.maximum(proofs.margin, 0), proofs.margin),
        np.where(new, len(STAGES) - 1, proofs.stage),
    )
    return Proofs(margin, stage, ~state.open | (proofs.finished & (batch.run.stop_reason is None)))


def _limits(prover: Prover, method: str, unknown: np.ndarray) -> list[str]:
    if method == "complete" and prover.obstacle and unknown.any():
        return [f"Only plain bounds and attacks were tried. Branching cannot be used here: {prover.obstacle}."]
    return []


def _doubts(proofs: Proofs, correct: np.ndarray, run: RunContext) -> list[str]:
    if unfinished := int((correct & ~proofs.finished).sum()):
        return [
            f"The bounds stopped early ({run.stop_reason}), so {unfinished:,} inputs are unknown for "
            "lack of time. Allow more, or certify fewer inputs."
        ]
    if correct.any() and not (proofs.stage >= 0).any():
        training = Remedy(
            "train with kc.AdversarialTraining(model, threat, method='certified')", "run kerascov harden --certified"
        )
        return [
            "Nothing was proved, which is usual for a model that was not trained for it, and does not show that any "
            f"input breaks. Try a smaller eps, or {training}."
        ]
    return []
