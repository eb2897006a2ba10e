"""What every attack does around its method: check the inputs, stream them, and report."""

import abc
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from kerascov._src.core.context import Advance, Cost, RunContext
from kerascov._src.core.errors import InputError, warn
from kerascov._src.core.results import Result, frame_of
from kerascov._src.problem import data
from kerascov._src.problem.checks import refuse_black_box
from kerascov._src.problem.objective import check_target_count
from kerascov._src.problem.problem import FRESH_PASSES, Problem
from kerascov._src.problem.threats.base import ThreatModel, check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.attacks.batch import AttackBatch, BestSoFar, attack_batch


@dataclass(frozen=True, eq=False, repr=False)
class AttackResult(Result):
    """One row per input, in order.

    Attributes:
        x: The inputs found, in the structure that the model takes. Under a `Table`, a frame gives a frame.
        success: The model fails on that row of `x` (or predicts the target), within the threat. A random model
            must do so on most fresh passes.
        x0: The clean inputs.
        y: Their classes.
        target: The classes aimed at, for a targeted attack.
        clean_error: The model already failed on `x0`.
        zero_gradient: The attack needs gradients and got none that was finite and not zero.
        undecided: No success, but the time limit or Ctrl-C cut the attack short.
        labels: "given", or "predicted" if the model's predictions on `x0` stood in.
        attack: The attack and its settings, in words.
        space: How the arrays relate to pixels.
        stop_reason: None, "time_limit" or "interrupted".
        files: The file of each input, if the data names them.
    """

    x: Any
    success: np.ndarray
    x0: Any = field(repr=False)
    y: np.ndarray = field(repr=False)
    target: np.ndarray | None = field(repr=False)
    clean_error: np.ndarray
    zero_gradient: np.ndarray
    undecided: np.ndarray
    labels: str
    attack: str
    threat: Any
    space: InputSpace = field(repr=False)
    stop_reason: str | None
    cost: Cost
    files: np.ndarray | None = field(default=None, repr=False, kw_only=True)

    @property
    def flipped(self) -> np.ndarray:
        """The successes that are not clean errors."""
        return self.success & ~self.clean_error

    def to_frame(self) -> Any:
        names = ("success", "flipped", "clean_error", "zero_gradient", "undecided")
        return frame_of({name: getattr(self, name) for name in names}, self.files)


class Attack(abc.ABC):
    """The type of all attacks. To write your own, derive from `StepAttack` or use `from_function`.

    Args:
        space: The bounds, for an attack that has no threat.
        optional: Whether the threat may be None.

    Example:
        ```python
        isinstance(kc.attacks.FGSM(threat), kc.attacks.Attack)
        ```
    """

    #: The kind of threat that the attack can work under.
    threat_kind: ClassVar[type] = ThreatModel
    #: Whether an input that it fails on counts as attacked, although no gradient reaches that input.
    decides: ClassVar[bool] = False
    _result: ClassVar[type[AttackResult]] = AttackResult

    def __init__(self, threat: Any, space: InputSpace | None = None, *, optional: bool = False) -> None:
        name = type(self).__name__
        self.threat = None if threat is None and optional else check_threat(threat, self.threat_kind, name)
        if self.threat is not None and space is not None:
            raise InputError("Give a threat or space=, not both: a threat has a space of its own.")
        # Without a threat only the bounds hold, and this one's budget is just a unit of distance.
        self._bounds = Threat(1.0, "l2", space=space)

    @property
    def uses_gradients(self) -> bool:
        return True

    @property
    def needs_classes(self) -> bool:
        return False

    @property
    def is_exhaustive(self) -> bool:
        """Whether it tries every variation that the threat allows."""
        return False

    @property
    def limits(self) -> Any:
        return self.threat or self._bounds

    @abc.abstractmethod
    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        """Attack the inputs of a batch, advancing by 1 for each in all."""

    def _further_rows(self, batch: AttackBatch, found: BestSoFar) -> dict[str, np.ndarray]:
        """The fields that `_result` adds."""
        return {}

    def attack_batch(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        """`_run`, with what it found held against the model as the user runs it."""
        found = self._run(batch, advance)
        found.had_gradient |= ~batch.movable(self.limits)
        rows = np.flatnonzero(found.attacked)
        if len(rows) and batch.samples > 1:
            found.success[rows] = batch.take(rows).success_rate(found.x[rows]) > 0.5
            found.cost += Cost(FRESH_PASSES * len(rows))
        elif len(rows) and batch.problem.inspection.behaviour.needs_comparing:
            batch.outputs_at(found.x)
            found.cost += Cost(2 * len(batch))
        return found

    def check(self, batch: AttackBatch) -> None:
        """Refuse inputs or a model that the attack cannot work on."""
        if self.uses_gradients:
            refuse_black_box(batch.problem.model, repr(self))
        if self.needs_classes:
            batch.problem.check_classes(repr(self))

    def __call__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        target: Any = None,
        batch_size: int | None = None,
        seed: int = 0,
        time_limit: float | None = None,
        verbose: bool = False,
    ) -> AttackResult:
        """Attack each input.

        Args:
            target: A class, or one per input, for the model to predict. By default any wrong one will do.
            time_limit: Seconds after which to return what was found. Ctrl-C does the same.
        """
        run, method = RunContext(time_limit, seed, verbose), "" if target is None else "A targeted attack"
        problem = self.problem(model, x, y, classes_for=method, batch_size=batch_size)
        if np.ndim(target):
            problem.source.check_joinable("target=")
        found = self.attack_all(problem, problem.chunks(), run, target)
        check_target_count(target, len(found.y))
        shown = {name: problem.source.presented(getattr(found, name), slice(None)) for name in ("x", "x0")}
        return dataclasses.replace(found, **shown, files=problem.source.files)

    def problem(self, model: Any, x: Any, y: Any = None, **options: Any) -> Problem:
        return Problem(model, x, y, self.limits, gradients=self.uses_gradients, **options)

    def attack_all(
        self, problem: Problem, batches: Iterable[data.Batch], run: RunContext, target: Any = None
    ) -> AttackResult:
        """The call, on checked batches. Inputs come back as the model takes them."""
        parts = []
        with run.progress(type(self).__name__, problem.source.length) as advance:
            for batch in (attack_batch(problem, one, run, target) for one in batches):
                self.check(batch)
                found = self.attack_batch(batch, advance)
                run.spend(found.cost)
                unbroken = ~found.success
                part = {
                    "x": problem.join(found.x, [array.copy() for array in batch.other_inputs]),
                    "success": found.success,
                    "x0": problem.join(batch.x0.copy(), [array.copy() for array in batch.other_inputs]),
                    "y": batch.y,
                    "target": batch.target,
                    "clean_error": batch.wrong,
                    "zero_gradient": unbroken & found.finished & ~found.had_gradient & self.uses_gradients,
                    "undecided": unbroken & ~found.finished,
                }
                parts.append(part | self._further_rows(batch, found))
        rows = {name: data.concatenate([part[name] for part in parts]) for name in parts[0]}
        if rows["zero_gradient"].any():
            warn(
                f"No gradient reaches {rows['zero_gradient'].sum()} of the {len(rows['y'])} inputs, so the attack's "
                "failure on them says nothing about robustness. Look for rounding, a cast or stop_gradient in "
                "the model, or try kc.attacks.Square, which needs no gradients."
            )
        if rows["undecided"].any():
            warn(f"The attack stopped early ({run.stop_reason}); {rows['undecided'].sum()} inputs are undecided.")
        return self._result(
            **rows,
            labels="given" if batch.labelled else "predicted",
            attack=repr(self),
            threat=self.threat,
            space=self.limits.space,
            stop_reason=run.stop_reason,
            cost=run.cost,
        )

    def __repr__(self) -> str:
        settings = {k: v for k, v in vars(self).items() if k != "threat" and k[0] != "_" and v is not None}
        if not settings.get("give_up"):
            settings.pop("give_up", None)
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"
