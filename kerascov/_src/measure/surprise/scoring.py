"""Surprise scores straight from a model and data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, one_of
from kerascov._src.measure.probe.columns import columns_of, in_order
from kerascov._src.measure.probe.reader import Probe, View, has_classes, peeked
from kerascov._src.measure.probe.taps import Layers
from kerascov._src.measure.surprise.methods import DSA, LSA, MDSA, Surprise
from kerascov._src.problem import data
from kerascov._src.problem.source import Source

METHODS: dict[str, Any] = {"dsa": DSA, "lsa": LSA, "mdsa": MDSA}
_MOST_TRACE_BYTES = 2_000_000_000
_SCORED_VALUES = 1 << 20  # traces are scored in groups of this size, for large matrix products


class Scorer:
    """A method fitted to a model's reference traces, for scoring any number of batches."""

    def __init__(
        self,
        model: Any,
        reference: Any,
        method: str | Surprise = "dsa",
        layers: Layers = None,
        batch_size: int | None = None,
    ) -> None:
        if reference is None:
            raise InputError("Surprise is measured against reference data. Pass reference=x_train.")
        if isinstance(method, Surprise):
            self.method = type(method)(**method.settings())
        else:
            self.method = METHODS[one_of("method", method, METHODS)]()
        if isinstance(self.method, DSA) and not has_classes(model):
            raise InputError(
                f"DSA needs classes to measure between, and a {type(model).__name__} has none. "
                "Use 'lsa' or 'mdsa', which take all its inputs as one class."
            )
        self._model, self._batch_size, self._columns = model, batch_size, columns_of(model, reference)
        sample, batches = peeked(model, reference, batch_size)
        self._probe = Probe(model, sample, classes_for=type(self.method).__name__)
        self._view = View(self._probe.taps.layout("penultimate" if layers is None else layers))
        groups, held = [], 0
        for traces, classes in self._traces(batches):
            groups.append((traces, classes))
            held += traces.nbytes
            if held > _MOST_TRACE_BYTES:
                raise InputError(
                    f"The reference traces, of {traces.shape[1]:,} values each, take over "
                    f"{held / 1e9:.1f} GB. Use a smaller reference or narrower layers."
                )
        traces, classes = data.concatenate(groups)
        #: The number of reference inputs, each of which took one forward pass.
        self.references = len(traces)
        self.method.adapt(traces, classes)

    def __call__(self, x: Any) -> np.ndarray:
        batches = Source(self._model, in_order(self._columns, x)).batches(self._batch_size)
        return np.concatenate([self.method.score(*group) for group in self._traces(batches)])

    def _traces(self, batches: Iterator[data.Batch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        waiting, held = [], 0
        for reading in self._probe.stream(batches, [self._view]):
            waiting.append((reading["values0"], reading["classes"]))
            held += reading["values0"].size
            if held >= _SCORED_VALUES:
                yield data.concatenate(waiting)
                waiting, held = [], 0
        if waiting:
            yield data.concatenate(waiting)


def score(
    model: Any,
    x: Any,
    reference: Any,
    method: str | Surprise = "dsa",
    *,
    layers: Layers = None,
    batch_size: int | None = None,
) -> np.ndarray:
    """Score how unlike the training inputs each input is, as the model's neurons see it.

    Args:
        reference: Usually the training inputs. They and `x` are grouped by the class that the model predicts, so no
            labels are needed. A task's inputs are all one class.
        method: "dsa", "lsa", "mdsa", or a `DSA`, `LSA` or `MDSA` whose settings are used.
        layers: The layers whose channel means form an input's trace. The default is the input of the final dense layer.

    Returns:
        One score for each input. Higher is more surprising.

    Example:
        ```python
        strangest = kc.surprise.score(model, x, reference=x_train).argsort()[-5:]
        ```
    """
    return Scorer(model, reference, method, layers, batch_size)(x)
