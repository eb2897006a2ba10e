"""Robust accuracy in the logs of `fit`."""

import math
from typing import Any

import keras
import numpy as np

from kerascov import backend
from kerascov.callbacks.periodic import Periodic, judged_as
from kerascov.callbacks.shielding import refuse_bad_data, repeatable
from kerascov.core.errors import InputError
from kerascov.evaluation import Evaluation, evaluate
from kerascov.evaluation.fol import fol_after_attack
from kerascov.evaluation.presets import Attacks, check_attacks
from kerascov.models import data as batching
from kerascov.models.bound import BoundModel
from kerascov.models.checks import conform, unwrapped
from kerascov.models.wrappers import Classifier, Task
from kerascov.runtime.context import completed
from kerascov.threats import limits
from kerascov.threats.base import ThreatModel, check_threat
from kerascov.threats.limits import check_inputs

_CHECKED_ROWS = 4096


class Robustness(Periodic):
    """Attacks the model afresh after each epoch.

    Logs `robust_accuracy` (monitor it with `mode="max"`) and `fol`, the mean first-order loss after PGD on
    the first 256 inputs (`mode="min"`). List it before the callbacks that read those. A figure that cannot be
    measured, as when training diverges, is NaN, with one warning. With `use_ema=True` the averaged weights count.

    Args:
        data: `(x, y)`, or a batched dataset that can be read again and again.
        attacks: As for `kc.evaluate`.
        classifier: A `kc.Classifier` or `kc.Task` around the model, if it needs one.
        every: Measure in the first epoch, every so many, and the last. The others log NaN.
        prefix: Goes before each key.

    Attributes:
        result: The latest evaluation, or None if it failed.
    """

    def __init__(
        self,
        data: Any,
        threat: ThreatModel,
        attacks: Attacks = "quick",
        *,
        classifier: Classifier | Task | None = None,
        every: int = 1,
        prefix: str = "",
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(every, prefix)
        self._x, self._y = batching.unpack(repeatable("The data of Robustness", data))
        self._threat, self._attacks, self._classifier = (
            check_threat(threat),
            check_attacks(attacks),
            classifier,
        )
        self._batch_size, self._seed = batch_size, seed
        self.result: Evaluation | None = None

    def _names(self) -> list[str]:
        return ["robust_accuracy", "fol"]

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self.result, model = None, unwrapped(self.model)
        with self._shield.around():
            # No time for attacks: bad data is refused now, not after an epoch.
            if not (model.built and refuse_bad_data(lambda: self._evaluate(time_limit=0), model, self._x)):
                refuse_bad_data(self._check_data, model)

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

    def _check_data(self) -> None:
        """What needs no outputs, for a model that has no weights yet or gives NaN."""
        model = judged_as(self._classifier, self.model)
        x, y = batching.head(self._x, self._y, _CHECKED_ROWS)
        x = conform(unwrapped(model), x)
        try:
            bound = BoundModel(model, x)
        except InputError:
            # Padding may lie outside the bounds, and only a built model shows where it is.
            padded = any(isinstance(layer, keras.layers.Masking) for layer in backend.layers_of(unwrapped(model)))
            if isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and not padded:
                check_inputs(self._threat, x)
            return
        limits.free_features(bound, self._threat, batching.Batch(x, y, 0))
        if y is not None:
            bound.objective.labels(y)

    def _measure(self) -> dict[str, float]:
        self.result = None
        figures = {"robust_accuracy": self._attempt(self._robust_accuracy, ["robust_accuracy"])}
        undecided = self.result is not None and math.isnan(self.result.robust_accuracy)  # no gradient is not flat
        if not isinstance(self._classifier, Task) and not undecided:
            figures["fol"] = self._attempt(self._fol, ["fol"])
        return {name: value for name, value in figures.items() if value is not None}

    def _robust_accuracy(self) -> float:
        result = self.result = completed(self._evaluate())
        for check in result.checks:
            if check.status == "warn":
                self._shield.tell(check.message, check.name)
        if math.isnan(result.robust_accuracy):
            self._shield.tell("No attack could decide any input, so Robustness logs NaN.")
        return result.robust_accuracy

    def _fol(self) -> float:
        model = judged_as(self._classifier, self.model)
        return fol_after_attack(model, self._x, self._y, self._threat, self._batch_size, self._seed)[0].mean()
