"""Robust accuracy in the logs of `fit`."""

import math
from typing import Any

from kerascov.callbacks.periodic import Periodic, judged_as
from kerascov.core import data as batching
from kerascov.core.classifier import Classifier, Task
from kerascov.core.errors import warn
from kerascov.core.threat import Threat, check_threat
from kerascov.evaluation import Evaluation, evaluate
from kerascov.evaluation.cascade import Attacks, check_attacks
from kerascov.evaluation.convergence import fol_after_attack


class Robustness(Periodic):
    """Attacks the model afresh after each epoch.

    Logs `robust_accuracy` (monitor it with `mode="max"`) and `fol`, the mean first-order loss after PGD on
    the first 256 inputs (`mode="min"`). List it before the callbacks that read those.

    Args:
        data: `(x, y)`, or a batched dataset that can be read again and again.
        attacks: As for `kc.evaluate`.
        classifier: A `kc.Classifier` or `kc.Task` around the model, if it needs one.
        every: Measure in the first epoch, every so many, and the last. The others log NaN.
        prefix: Goes before each key.

    Attributes:
        result: The latest evaluation.
    """

    def __init__(
        self,
        data: Any,
        threat: Threat,
        attacks: Attacks = "quick",
        *,
        classifier: Classifier | Task | None = None,
        every: int = 1,
        prefix: str = "",
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(every, prefix)
        batching.check_repeatable("The data of Robustness", data)
        self._x, self._y = batching.unpack(data)
        self._threat, self._attacks, self._classifier = (
            check_threat(threat),
            check_attacks(attacks),
            classifier,
        )
        self._batch_size, self._seed = batch_size, seed
        self._warned: set[str] = set()
        self.result: Evaluation | None = None

    def _names(self) -> list[str]:
        return ["robust_accuracy", "fol"]

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._warned.clear()
        if self.model.built:
            # No time for attacks: bad data is refused now, not after an epoch.
            self._evaluate(time_limit=0)

    def _evaluate(self, time_limit: float | None = None) -> Evaluation:
        model, options = judged_as(self._classifier, self.model), self._attacks
        return evaluate(
            model,
            self._x,
            self._y,
            self._threat,
            options,
            batch_size=self._batch_size,
            seed=self._seed,
            time_limit=time_limit,
        )

    def _measure(self) -> dict[str, float]:
        result = self._evaluate()
        if result.stop_reason == "interrupted":
            raise KeyboardInterrupt
        self.result = result
        for check in result.checks:
            if check.status == "warn" and check.name not in self._warned:
                self._warned.add(check.name)
                warn(check.message)
        fol = math.nan
        if not isinstance(self._classifier, Task):
            model = judged_as(self._classifier, self.model)
            fol = fol_after_attack(model, self._x, self._y, self._threat, self._batch_size, self._seed)[0].mean()
        return {"robust_accuracy": result.robust_accuracy, "fol": fol}
