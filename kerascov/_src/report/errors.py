"""Where a model's clean errors lie: in which classes and slices, and which of them may be the labels' fault."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.core.statistics import in_turns
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.report import gallery, slices, weak_classes
from kerascov._src.report.clean_pass import CleanPass
from kerascov._src.report.sections import Names, Section

SUSPECT_COLUMNS = ("index", "input", "label", "predicted", "margin")
_SHOWN, _SHOWN_OF_A_GROUP, _GROUPS_SHOWN = 8, 4, 3
_LISTED, _LISTED_OF_A_SLICE = 2000, 50


@dataclass(frozen=True, eq=False)
class CleanErrors:
    problem: Problem
    space: InputSpace
    sample: data.Batch  # its first rows are those of `clean`
    clean: CleanPass
    names: Names

    def mistakes(self) -> list[Section]:
        """Some, of as many classes as can be."""
        rows = np.flatnonzero(self.clean.wrong)
        return self._shown(
            (rows[in_turns(self.sample.y[rows])] if len(rows) and self.problem.classes else rows)[:_SHOWN]
        )

    def with_examples(self, classes: list[Section]) -> list[Section]:
        """The weakest classes get some of their mistakes."""
        weakest = [row["name"] for row in weak_classes.ranked(classes)[:_GROUPS_SHOWN]]
        rows = {name: np.flatnonzero(self.clean.wrong & (self.clean.label == name)) for name in weakest}
        return [row | {"shown": self._shown(rows.get(row["name"], ())[:_SHOWN_OF_A_GROUP])} for row in classes]

    def suspects(self) -> Section:
        """By the given label's probability less the best other's (Northcutt et al.), lowest first."""
        clean = self.clean
        rows = np.flatnonzero(clean.wrong & (clean.margin < 0))
        rows = rows[np.argsort(clean.margin[rows], kind="stable")][:_LISTED]
        named = [self.names.inputs[row] for row in rows]
        columns = self.sample.indices[rows], named, clean.label[rows], clean.answer[rows], clean.margin[rows].round(6)
        return {"ranked": dict(zip(SUSPECT_COLUMNS, columns, strict=True)), "shown": self._shown(rows[:_SHOWN])}

    def slices(self, metadata: Any) -> Section:
        wrong, properties = self.clean.wrong, None
        values = self.problem.split(data.take(self.sample.x, slice(len(wrong))))[0]
        if gallery.are_images(self.problem, self.space, values):
            with contextlib.suppress(InputError):
                properties = slices.image_properties(self.space, values)
        found = slices.weak_slices(metadata.iloc[self.sample.indices[: len(wrong)]], properties, ~wrong)
        for place, one in enumerate(found["weak"]):
            rows = one.pop("rows")
            rows = rows[wrong[rows]]
            one["wrong"] = [self.names.inputs[row] for row in rows[:_LISTED_OF_A_SLICE]]
            one["shown"] = self._shown(rows[: _SHOWN_OF_A_GROUP * (place < _GROUPS_SHOWN)])
        return found

    def _shown(self, rows: Any) -> list[Section]:
        words = self.names.inputs, self.clean.label, self.clean.answer
        return gallery.inputs(self.problem, self.space, self.sample.x, rows, *words)
