"""A tracker as other packages use it, when they make the forward pass themselves."""

from typing import Any

from kerascov._src.measure.coverage.reference import Reference
from kerascov._src.measure.coverage.state import CoverageState
from kerascov._src.measure.coverage.tracker import Tracker
from kerascov._src.measure.probe.reader import Probe
from kerascov._src.measure.probe.taps import Taps


class Tracking:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    @property
    def state(self) -> CoverageState | None:
        """None until the neurons are known."""
        return self._tracker._coverage_state

    @property
    def probe(self) -> Probe:
        return self._tracker._reader

    def open(self, sample: Any) -> CoverageState:
        """Find the neurons, for batches shaped like `sample`."""
        return self._tracker._opened(sample)

    def bind(self, sample: Any) -> CoverageState:
        """`open`, and check that the ranges are fitted and belong to the present weights."""
        return self._tracker._bind(sample)

    def start(self, taps: Taps) -> None:
        """Begin an empty suite over neurons that the caller has found."""
        self._tracker._start(taps)

    def adapt_to(self, references: dict[int, Reference], sample: Any) -> None:
        """Take what another tracker of these criteria and weights has fitted."""
        self._tracker._adapt_to(references, sample)
