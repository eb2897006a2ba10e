"""What every attack does around its method: check the inputs, stream them, and report."""

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from kerascov.attacks.batch import AttackBatch, BestSoFar, attack_batches
from kerascov.backend.predicting import has_own_predict
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError, warn
from kerascov.core.results import Result
from kerascov.models import data
from kerascov.models.bound import FRESH_PASSES
from kerascov.runtime.context import RunContext
from kerascov.runtime.progress import Advance, progress
from kerascov.threats.lp import Threat, check_threat
from kerascov.threats.space import InputSpace


@dataclass(frozen=True, eq=False, repr=False)
class AttackResult(Result):
    """One row per input, in order.

    Attributes:
        x: The inputs found, in the structure that the model takes.
        success: The model fails on that row of `x` (or predicts the target), within the threat. A random model
            must do so on most fresh passes.
        x0, y: The clean inputs, and their classes.
        target: The classes aimed at, for a targeted attack.
        clean_error: The model already failed on `x0`.
        zero_gradient: The attack needs gradients and got none that was finite and not zero.
        undecided: No success, but the time limit or Ctrl-C cut the attack short.
        labels: "given", or "predicted" if the model's predictions on `x0` stood in.
        stop_reason: None, "time_limit" or "interrupted".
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
    threat: Threat | None
    space: InputSpace = field(repr=False)
    stop_reason: str | None
    cost: Cost

    @property
    def flipped(self) -> np.ndarray:
        """The successes that are not clean errors."""
        return self.success & ~self.clean_error

    def to_frame(self) -> Any:
        import pandas as pd

        names = ("success", "flipped", "clean_error", "zero_gradient", "undecided")
        return pd.DataFrame({name: getattr(self, name) for name in names})


class Attack(abc.ABC):
    """The type of all attacks. To bring your own, use `from_cleverhans`."""

    uses_gradients: ClassVar[bool] = True
    needs_classes: ClassVar[bool] = False
    _only_without_gradient = False  # in a cascade, take only the inputs that no gradient has reached

    def __init__(self, threat: Threat | None, space: InputSpace | None = None, *, optional: bool = False) -> None:
        self.threat = None if threat is None and optional else check_threat(threat)
        if self.threat is not None and space is not None:
            raise InputError("Give a threat or space=, not both: a threat has a space of its own.")
        # Without a threat only the bounds hold, and this budget is never used.
        self.limits = self.threat or Threat(1.0, "l2", space=space)

    @abc.abstractmethod
    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        """Attack the inputs of a batch, advancing by 1 for each in all."""

    def attack_batch(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        """`_run`, with what it found held against the model as the user runs it."""
        found = self._run(batch, advance)
        found.had_gradient |= ~batch.movable(self.limits)
        rows = np.flatnonzero(found.attacked)
        if len(rows) and batch.samples > 1:
            found.success[rows] = batch.take(rows).failure_rate(found.x[rows]) > 0.5
            found.cost += Cost(FRESH_PASSES * len(rows))
        elif len(rows) and has_own_predict(batch.bound.model):
            batch.bound.unchecked_logits(batch.bound.join(found.x, batch.other_inputs), batch.batch_size)
            found.cost += Cost(2 * len(batch))
        return found

    def check(self, batch: AttackBatch) -> None:
        if self.needs_classes and batch.bound.task:
            raise InputError(
                f"{type(self).__name__} needs classes, but this is a Task with output shape "
                f"{batch.bound.output_shape}. Use PGD, APGD or a search."
            )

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
            x, y: Arrays, or a batched dataset. Without labels, the model's predictions stand in.
            target: A class, or one per input, for the model to predict. By default any wrong one will do.
            time_limit: Seconds after which to return what was found. Ctrl-C does the same.
        """
        clock, parts, cost = RunContext(time_limit), [], Cost()
        with progress(type(self).__name__, data.length(x, model), verbose) as advance:
            for batch, labelled in attack_batches(model, x, y, self.limits, batch_size, seed, clock, target):
                self.check(batch)
                found = self.attack_batch(batch, advance)
                cost += found.cost + batch.clean_cost
                unbroken = ~found.success
                part = {
                    "x": batch.bound.join(found.x, [array.copy() for array in batch.other_inputs]),
                    "success": found.success,
                    "x0": batch.bound.join(batch.x0.copy(), [array.copy() for array in batch.other_inputs]),
                    "y": batch.y,
                    "target": batch.target,
                    "clean_error": batch.wrong,
                    "zero_gradient": unbroken & found.finished & ~found.had_gradient & self.uses_gradients,
                    "undecided": unbroken & ~found.finished,
                }
                parts.append(part)
                labels = "given" if labelled else "predicted"
        rows = {name: data.concatenate([part[name] for part in parts]) for name in parts[0]}
        if rows["zero_gradient"].any():
            warn(
                f"No gradient reaches {rows['zero_gradient'].sum()} of the {len(rows['y'])} inputs, so the attack's "
                "failure on them says nothing about robustness. Look for rounding, a cast or stop_gradient in "
                "the model, or try kc.attacks.Square, which needs no gradients."
            )
        if rows["undecided"].any():
            warn(f"The attack stopped early ({clock.stop_reason}); {rows['undecided'].sum()} inputs are undecided.")
        cost += Cost(seconds=clock.seconds)
        return AttackResult(
            **rows,
            labels=labels,
            attack=repr(self),
            threat=self.threat,
            space=self.limits.space,
            stop_reason=clock.stop_reason,
            cost=cost,
        )

    def __repr__(self) -> str:
        settings = {k: v for k, v in vars(self).items() if k != "threat" and k[0] != "_" and v is not None}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"
