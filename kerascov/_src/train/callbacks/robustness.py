"""Robust accuracy in the logs of `fit`."""

import contextlib
import functools
import importlib.util
import io
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerascov._src import backend
from kerascov._src.core.context import RunContext
from kerascov._src.core.errors import InputError
from kerascov._src.core.statistics import in_turns
from kerascov._src.core.storage import PathLike
from kerascov._src.problem import data as batching
from kerascov._src.problem.checks import conform, unwrapped
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, is_averaged, is_several, named_threats
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.wrappers import Wrapper
from kerascov._src.search.attacks.cascade import Attacks, check_attacks, needs_gradients
from kerascov._src.search.evaluation.answers import Metrics, names_of
from kerascov._src.search.evaluation.evaluate import (
    FOL_INPUTS,
    Evaluation,
    evaluated,
    fol_after_attack,
    proving_method,
    with_users_rows,
)
from kerascov._src.search.evaluation.sweep import Sweep, swept
from kerascov._src.train.callbacks.periodic import Periodic, judged_as, refuse_bad_data, repeatable

_SHOWN = 8


class Board:
    def __init__(self, log_dir: PathLike) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise InputError("log_dir= needs TensorBoard. Install it with: pip install tensorboard")
        self._folder = os.path.join(log_dir, "kerascov")

    def show(self, results: Mapping[str, Evaluation | Sweep | None], epoch: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        with contextlib.closing(EventFileWriter(self._folder)) as writer:
            for name, result in results.items():
                for kind, figure in _figures(result):
                    figure.savefig(drawn := io.BytesIO(), format="png")
                    image = {"tag": f"{name}/{kind}", "image": {"encoded_image_string": drawn.getvalue()}}
                    writer.add_event(Event(wall_time=time.time(), step=epoch, summary={"value": [image]}))


def _figures(result: Evaluation | Sweep | None) -> Iterator[tuple[str, Any]]:
    from kerascov._src.core.plots import gallery

    if isinstance(result, Sweep):
        yield "sweep", result.plot()
    elif result is not None and getattr(result.x, "ndim", 0) in (3, 4):
        rows = np.flatnonzero((result.correct & ~result.robust)[result.indices])
        rows = (rows[in_turns(result.y[rows])] if result.per_class else rows)[:_SHOWN]
        with contextlib.suppress(InputError):  # values without bounds are no pictures
            before, after = (result.threat.space.to_images(x[rows]) for x in (result.x0, result.x))
            if len(rows) and before.shape[3] in (1, 3):
                captions = {"clean": [f"#{index}" for index in result.indices[rows]]}
                yield "failures", gallery({"clean": before, "broken": after}, captions)


_CHECKED_ROWS, _KEPT = 4096, 100


class Robustness(Periodic):
    """Attacks the model afresh after each epoch.

    Logs `robust_accuracy` (monitor it with `mode="max"`) and `fol`, the mean first-order loss after PGD on
    the first 256 inputs (`mode="min"`). List it before the callbacks that read those. A figure that cannot be
    measured, as when training diverges, is NaN, with one warning. With `use_ema=True` the averaged weights count.

    Args:
        data: `(x, y)`, or a batched dataset that can be read again and again.
        threat: One, a list, or a dict by name. With several, each key starts with its threat's name, as in
            `linf_robust_accuracy` and `spatial_robust_accuracy`. A threat without gradients has no `fol`.
            Corruptions are swept, and log `mean_accuracy` too.
        attacks: As for `kc.evaluate`.
        classifier: A `kc.Classifier`, a `kc.Task` or one of `kc.tasks` around the model, if it needs one. It may
            hold a model that joins the fitted one to its preprocessing, which is then the one attacked. Tasks
            log their own metric under the threat too, as `robust_mae`, `robust_f1` or `robust_miou`.
        metrics: Names such as "recall", or Keras metrics, to log under each threat as `robust_recall`.
        certify: Also log `certified_accuracy`, for each `kc.Threat`. True takes interval bounds, which cost little,
            and "crown" or "auto" take those methods of `kc.certify`.
        every: Measure in the first epoch, every so many, and the last. The others log NaN.
        prefix: Goes before each key.
        log_dir: A folder for TensorBoard. Each measurement adds a picture there: a sweep's heat map, or a gallery of
            the images that an attack broke.

    Attributes:
        results: By the threats' names, the latest evaluation or sweep, or None if it failed.
        result: That of the first threat.

    Example:
        ```python
        watch = kc.callbacks.Robustness((x, y), threat)
        model.fit(x, y, callbacks=[watch], verbose=0).history["robust_accuracy"]
        ```
    """

    def __init__(
        self,
        data: Any,
        threat: ThreatModel | Sequence[ThreatModel] | Mapping[str, ThreatModel],
        attacks: Attacks = "quick",
        *,
        classifier: Wrapper | None = None,
        metrics: Sequence[Any] = (),
        certify: bool | str = False,
        every: int = 1,
        prefix: str = "",
        batch_size: int | None = None,
        seed: int = 0,
        log_dir: PathLike | None = None,
    ) -> None:
        super().__init__(every, prefix)
        self._board = None if log_dir is None else Board(log_dir)
        self._x, self._y = batching.unpack(repeatable("The data of Robustness", data))
        self._threats, self._several = named_threats(threat), is_several(threat)
        self._attacks, self._classifier = check_attacks(attacks), classifier
        if isinstance(self._attacks, list) and len(self._threats) > 1:
            raise InputError("Attacks are built for one threat. Give each threat a Robustness with its own prefix=.")
        self._batch_size, self._seed = batch_size, seed
        self._asked = [one for one in ([metrics] if isinstance(metrics, str) else metrics) if one != "accuracy"]
        balls = [one for one in self._threats.values() if isinstance(one, Threat)]
        self._certify = proving_method(
            "ibp" if certify is True else certify, None, (*balls, *self._threats.values())[0]
        )
        self.results: dict[str, Any] = dict.fromkeys(self._threats)

    @property
    def result(self) -> Any:
        return next(iter(self.results.values()))

    def _sweeps(self, threat: ThreatModel) -> bool:
        return is_averaged(threat) and not isinstance(self._attacks, list)

    def _keys(self, name: str) -> list[str]:
        threat = self._threats[name]
        others = ["mean_accuracy"] if self._sweeps(threat) else (["fol"] if threat.follows_gradients else [])
        keys = "robust_accuracy", *others, *([f"robust_{self._metric}"] if self._metric else [])
        return [(f"{name}_" if self._several else "") + key for key in keys]

    def _asked_keys(self, name: str) -> list[str]:
        return [(f"{name}_" if self._several else "") + f"robust_{metric}" for metric in names_of(self._asked)]

    def _certified_key(self, name: str) -> list[str]:
        is_proved = bool(self._certify) and isinstance(self._threats[name], Threat)
        return [(f"{name}_" if self._several else "") + "certified_accuracy"] if is_proved else []

    @property
    def _metric(self) -> str:
        return self._classifier.metric if self._classifier else ""

    def _names(self) -> list[str]:
        ways = self._keys, self._asked_keys, self._certified_key
        return list(dict.fromkeys(key for name in self._threats for way in ways for key in way(name)))

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self.results, model = dict.fromkeys(self._threats), unwrapped(judged_as(self._classifier, self.model))
        with self._shield.around():
            for threat in self._threats.values():
                # No time for attacks: bad data is refused now, not after an epoch.
                if not (model.built and refuse_bad_data(functools.partial(self._evaluate, threat, 0), model, self._x)):
                    refuse_bad_data(functools.partial(self._check_data, threat), model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        board = self._board if self._is_due(epoch) else None
        super().on_epoch_end(epoch, logs)
        if board:
            results = {self.prefix + name: result for name, result in self.results.items()}
            with self._shield.around():
                self._shield.attempt(lambda: board.show(results, epoch), "Robustness wrote no picture for TensorBoard.")

    def _problem(self, threat: ThreatModel) -> Problem:
        model, gradients = judged_as(self._classifier, self.model), needs_gradients(self._attacks)
        return Problem(model, self._x, self._y, threat, gradients=gradients, batch_size=self._batch_size)

    def _evaluate(self, threat: ThreatModel, time_limit: float | None = None) -> Evaluation:
        problem, run = self._problem(threat), RunContext(time_limit, self._seed, partial=False)
        metrics, method = Metrics(problem, self._asked), self._certify if isinstance(threat, Threat) else None
        for name in metrics.chosen:
            metrics.check_fits_attacks(name)
        room = _KEPT if problem.source.is_stream else None
        return with_users_rows(
            evaluated(problem, problem.chunks(), run, self._attacks, method, None, room), problem.source
        )

    def _check_data(self, threat: ThreatModel) -> None:
        """What needs no outputs, for a model that has no weights yet or gives NaN."""
        model = judged_as(self._classifier, self.model)
        x, y, *_ = Source(model, self._x, self._y, threat.encoding).head(_CHECKED_ROWS)
        x = conform(unwrapped(model), x)
        try:
            problem = Problem(model, x, y, threat, gradients=False)
        except InputError:
            # Padding may lie outside the bounds, and only a built model shows where it is.
            padded = any(isinstance(layer, keras.layers.Masking) for layer in backend.layers_of(unwrapped(model)))
            if isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and not padded and threat.encoding is None:
                threat.for_data(x).check_inputs(x)
            return
        problem.checked(problem.source.first)

    def _measure(self) -> dict[str, float]:
        self.results = dict.fromkeys(self._threats)
        figures: dict[str, Any] = {}
        for name, threat in self._threats.items():
            robust, *others = self._keys(name)
            own = [others.pop()] if self._metric else []
            measure = functools.partial(self._sweep if self._sweeps(threat) else self._attack, name)
            proved = self._certified_key(name)
            result = self.results[name] = self._attempt(
                measure, [robust, *others * self._sweeps(threat), *own, *proved]
            )
            figures |= dict.fromkeys(proved, result and proved and result.certified_accuracy)
            figures |= dict.fromkeys(own, result and own and result.metrics[self._metric][1])
            figures[robust] = result and result.robust_accuracy
            undecided = result is not None and math.isnan(result.robust_accuracy)  # no gradient is not flat
            if self._sweeps(threat):
                figures[others[0]] = result and result.mean_accuracy
            elif others and not undecided:
                figures[others[0]] = self._attempt(functools.partial(self._fol, threat), others)
            if result and (keys := self._asked_keys(name)):
                found = self._attempt(functools.partial(self._asked_figures, threat, result), keys)
                figures |= dict(zip(keys, found or (), strict=False))
        return {key: value for key, value in figures.items() if value is not None}

    def _asked_figures(self, threat: ThreatModel, result: Evaluation | Sweep) -> list[float]:
        result, problem = self._evaluate(threat) if isinstance(result, Sweep) else result, self._problem(threat)
        metrics = Metrics(problem, self._asked)
        figures = {name: attacked for name, (_, attacked) in result.metrics.items()}
        if metrics.keras:
            rows = problem.source.whole()  # read once, since a dataset may shuffle
            run = RunContext(None, self._seed, partial=False)
            result = evaluated(problem, [problem.checked(rows)], run, self._attacks)
            given, outputs = metrics.given(rows), metrics.outputs(result.x)
            figures |= {one.name: math.nan if result.undecided else one.mean(given, outputs) for one in metrics.keras}
        return [figures[name] for name in metrics.chosen]

    def _attack(self, name: str) -> Evaluation:
        result = self._evaluate(self._threats[name])
        for check in result.checks:
            if check.status == "warn":
                self._shield.tell(check.message, check.name)
        if math.isnan(result.robust_accuracy):
            self._shield.tell("No attack could decide any input, so Robustness logs NaN.")
        return result

    def _sweep(self, name: str) -> Sweep:
        problem = self._problem(self._threats[name])
        return swept(problem, map(problem.checked, problem.source.shuffled()), RunContext(partial=False))

    def _fol(self, threat: ThreatModel) -> float:
        problem, run = self._problem(threat), RunContext(None, self._seed, partial=False)
        return fol_after_attack(problem, problem.checked(next(problem.source.batches(FOL_INPUTS))), run).mean()
