"""Coverage in the logs of `fit`."""

import importlib
from typing import Any

from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend.layers import neighbours
from kerascov._src.core.errors import InputError, warn
from kerascov._src.measure.coverage.criteria import resolve
from kerascov._src.measure.coverage.tracker import MEMORY_LIMIT, CoverageResult, Criteria, Tracker
from kerascov._src.measure.probe import peeked
from kerascov._src.measure.taps import Layers
from kerascov._src.problem import data as batching
from kerascov._src.problem.checks import unwrapped
from kerascov._src.problem.source import Source
from kerascov._src.train.callbacks import periodic
from kerascov._src.train.callbacks.live import LiveStep
from kerascov._src.train.callbacks.periodic import Periodic, refuse_bad_data, repeatable


class Coverage(Periodic):
    """Logs each epoch's coverage as nc, tknc and tknp, and with a `reference` also kmnc, nbc and snac.

    Figures are per epoch, never cumulative. List this before the callbacks that read them, and give a monitor
    `mode="max"`. A figure that cannot be measured, as when training diverges, is NaN, with one warning.

    Args:
        data: The inputs to measure, in inference mode at the end of the epoch. Without it, the batches that `fit`
            trains on are measured in the training pass itself, and so in training mode.
        reference: Usually the training inputs. Ranges are refitted to it for each measurement: at the end of the epoch
            with `data`, at its start without.
        every: Measure in the first epoch, every `every`-th and the last. The others log NaN.
        prefix: Put before each key in the logs.
        model: What to measure, if not the model being fitted: a part of it, or a `kc.Classifier`.

    Attributes:
        result: The last `CoverageResult`.
        tracker: The `Tracker` that measured it.

    Example:
        ```python
        history = model.fit(x_train, y_train, callbacks=[kc.callbacks.Coverage(x_val, prefix="val_")])
        print(history.history["val_nc"])
        ```
    """

    def __init__(
        self,
        data: Any = None,
        reference: Any = None,
        *,
        criteria: Criteria = None,
        layers: Layers = None,
        granularity: str = "channel",
        every: int = 1,
        prefix: str = "",
        model: Any = None,
        batch_size: int | None = None,
        memory_limit: float = MEMORY_LIMIT,
    ) -> None:
        super().__init__(every, prefix)
        self._data = batching.unpack(repeatable("data", data))[0]
        self._reference = batching.unpack(repeatable("reference", reference))[0]
        self._criteria = resolve(criteria, reference is not None)
        self._target = model
        self._arguments: dict[str, Any] = {
            "layers": layers,
            "granularity": granularity,
            "batch_size": batch_size,
            "memory_limit": memory_limit,
        }
        self.tracker = Tracker(model, self._criteria, **self._arguments)
        self.result: CoverageResult | None = None
        self._live: LiveStep | None = None
        self._watching = False
        ranged = [criterion.name for criterion in self._criteria if criterion.needs_reference]
        if ranged and reference is None:
            raise InputError(f"{', '.join(ranged)} need reference data. Pass reference=x_train.")
        if not ranged:
            self._reference = None
        if data is None and not all(criterion.order_free for criterion in self._criteria):
            raise InputError("A criterion that depends on batching cannot run live. Use Coverage(data).")

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self.tracker = Tracker(self._target or self.model, self._criteria, **self._arguments)
        self.result, self._live, self._watching = None, None, False
        if self._data is None:
            self._start_live()
        elif self._measured().built:
            # Wrong data or layer names should not surface only after an epoch of training.
            with self._shield.around():
                refuse_bad_data(self._check_data, self._measured())

    def _check_data(self) -> None:
        for part in (self._data, self._reference):
            if part is not None:
                self.tracker.open(peeked(self.tracker.model, part, self.tracker.batch_size)[0])
                for _ in Source(self.tracker.model, part).chunks():  # which checks each row
                    pass

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._watching = self._live is not None and self._is_due(epoch)
        if self._watching and self._reference is not None:
            self._build()
            with self._shield.around():
                self._watching = self._adapted_live()
        if self._live is not None and self._watching:
            self._live.begin()

    def _adapted_live(self) -> bool:
        def adapt() -> Tracker:
            return self.tracker.adapt(self._reference)

        if self._first_epoch and refuse_bad_data(adapt, self._measured(), self._reference):
            return True
        return self._attempt(adapt, self._names()) is not None

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._live is not None and self._watching:
            self._live.arm()

    def on_train_end(self, logs: Any = None) -> None:
        self._live, self._watching = None, False

    def _names(self) -> list[str]:
        return [criterion.name for criterion in self._criteria]

    def _measure(self) -> dict[str, float]:
        self._measured()
        self.result, tracker = None, self.tracker
        if self._live is None:
            tracker = self._adapted()
            tracker.reset().update(self._data)
        elif not self._watching:  # the ranges could not be fitted
            return {}
        elif problem := self._live.finish():
            raise InputError(problem)
        self.result = tracker.result()
        return dict(self.result)

    def _adapted(self) -> Tracker:
        """The tracker with fresh ranges or, if they cannot be had, one for the criteria that need none."""
        if self._reference is None:
            return self.tracker
        free = [criterion for criterion in self._criteria if not criterion.needs_reference]
        if not free:
            return self.tracker.adapt(self._reference)
        ranged = [criterion.name for criterion in self._criteria if criterion.needs_reference]
        adapted = self._attempt(lambda: self.tracker.adapt(self._reference), ranged)
        return adapted or Tracker(self.tracker.model, free, **self._arguments)

    def _measured(self) -> Any:
        fitted = self.model  # on JAX, reading this copies the trained weights back into the model
        target = fitted if self._target is None else self._target
        return unwrapped(target)

    def _start_live(self) -> None:
        if any(isinstance(other, Coverage) and other._data is None for other in neighbours(self)[0]):
            raise InputError("Only one Coverage() can run live. Give it all the criteria=[...].")
        step = importlib.import_module(f"{__package__}.live_{backend.NAME}").Step
        self._live = step(self.model, self._measured(), self.tracker)
        self._updates_before = None
        if periodic.averaged_updates(self.model) is not None:
            warn(
                "Live coverage is that of the weights being trained, not of the optimizer's averages, which fit leaves "
                "in the model. To measure those, use Coverage(data), for example Coverage(x_train[:2000])."
            )

    def _build(self) -> None:
        """Ranges are needed before the first step, which is when Keras would create the weights."""
        model = self._measured()
        if not model.built:
            x = next(Source(model, self._reference).pieces(), [None])[0]
            if x is not None:
                backend.call(model, tree.map_structure(lambda array: ops.convert_to_tensor(array[:1]), x))
