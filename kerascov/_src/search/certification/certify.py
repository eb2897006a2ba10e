"""`certify`: the share of inputs that provably withstand a threat."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerascov._src.core.context import RunContext
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import Remedy, one_of, real_number
from kerascov._src.core.results import Result, frame_of
from kerascov._src.problem import data
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks.batch import attack_batch
from kerascov._src.search.certification.cascade import MEMORY_LIMIT, METHODS, STAGES, Proofs, Prover
from kerascov._src.search.certification.reading import check_provable


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(Result):
    """What bounds have proved of a model. An input that is not proved is unknown, and may be robust all the same.

    Attributes:
        clean_accuracy: The share of inputs that are right as they were given.
        certified_accuracy: The share of all inputs that are proved right under every change that the threat allows.
            True robust accuracy is at least this.
        unknown: How many inputs are right when clean, but not proved.
        method: The method that was asked for.
        per_class: Certified accuracy by true class, for the classes present.
        proved_by: How many inputs each method proved first: "ibp", "crown" or "slopes".
        certified: For every input, whether it is proved.
        correct: For every input, whether it is right when clean.
        margin: For every input, the highest lower bound found on its margin: the true class's logit less the best
            other, or for a regression the tolerance less the error. It is −inf if time ran out before any.
        files: For every input, its file, if the data names them.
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
    warnings: list[str]
    labels: str
    stop_reason: str | None
    cost: Cost
    files: np.ndarray | None = field(default=None, repr=False)

    def to_frame(self) -> Any:
        """One row per input."""
        return frame_of({"correct": self.correct, "certified": self.certified, "margin": self.margin}, self.files)

    def plot(self) -> Any:
        """Draw the proved margins of the inputs that are right, and return the figure."""
        from kerascov._src.core.plots.robustness import margins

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
        model: A Sequential or Functional classifier, a `kc.Classifier`, or a `kc.tasks.Regression`.
        threat: A `kc.Threat`.
        method: "ibp" is interval bounds, at the cost of two forward passes. "crown" adds linear bounds, which are far
            tighter and cost a backward pass for each undecided neuron. "auto" runs both and then optimises CROWN's
            slopes, each only on the inputs that are neither proved nor broken by a few gradient steps.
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
        for batch in (attack_batch(problem, chunk, run) for chunk in problem.chunks()):
            parts.append((prover.prove(batch, advance), ~batch.wrong, problem.objective.groups(batch.y)))
    proofs, correct, classes = data.concatenate(parts)
    certified, present = proofs.stage >= 0, np.unique(classes).tolist() if problem.classes else []
    return Certificate(
        clean_accuracy=float(correct.mean()),
        certified_accuracy=float(certified.mean()),
        inputs=len(correct),
        unknown=int((correct & ~certified).sum()),
        threat=threat,
        method=method,
        per_class={c: float(certified[classes == c].mean()) for c in present},
        proved_by={name: int((proofs.stage == i).sum()) for i, name in enumerate(STAGES)},
        certified=certified,
        correct=correct,
        margin=proofs.margin,
        warnings=[*problem.warnings, *_doubts(proofs, correct, run)],
        labels="given" if batch.labelled else "predicted",
        stop_reason=run.stop_reason,
        cost=run.cost,
        files=problem.source.files,
    )


def _doubts(proofs: Proofs, correct: np.ndarray, run: RunContext) -> list[str]:
    if unfinished := int((correct & ~proofs.finished).sum()):
        return [
            f"The bounds stopped early ({run.stop_reason}), so {unfinished:,} inputs are unknown for lack of time. "
            "Allow more, or certify fewer inputs."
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
