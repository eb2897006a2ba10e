"""What `compare` returns, and its files."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kerascov._src.core import storage
from kerascov._src.core.context import Cost
from kerascov._src.core.errors import InputError
from kerascov._src.report import changes, page, sections

SUFFIXES = (".html", ".md", ".json", ".csv")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Two models on the same inputs. It shows as a page in a notebook.

    Attributes:
        newly_wrong: The indices of the clean inputs on which only the old model is right.
        newly_right: The indices of those on which only the new model is right.
        newly_broken: The indices of the inputs on which only the old model survives the threat.
        warnings: Reasons to doubt the figures.
        cost: The passes of both models.
    """

    newly_wrong: np.ndarray
    newly_right: np.ndarray
    newly_broken: np.ndarray
    warnings: list[str]
    cost: Cost
    _record: dict[str, Any]

    @property
    def worse(self) -> bool:
        """Whether the new model has lost accuracy beyond doubt: overall or in any class, clean or under the threat."""
        return bool(changes.fallen(self._record["changes"]))

    @property
    def verdict(self) -> str:
        """What fell, in words."""
        return "{1}. {2}".format(*changes.verdict(self._record["changes"]))

    def to_frame(self) -> Any:
        """A row for all inputs and one for each class, clean and under the threat.

        `old` and `new` are accuracies, and their difference lies between `low` and `high` at 95%. `lost` and `gained`
        count the inputs on which the models differ. `adjusted` is `p_value` after Holm's correction.
        """
        return changes.as_frame(self._record["changes"])

    def to_dict(self, examples: bool = False) -> dict[str, Any]:
        """What the JSON file holds. Only with `examples` does it have the records and texts that the page shows."""
        names = "worse", "verdict", "newly_wrong", "newly_right", "newly_broken", "warnings"
        figures = {name: getattr(self, name) for name in names} | {"cost": dataclasses.asdict(self.cost)}
        record = dict(self._record)
        if not examples:
            record["shown"] = {"wrong": [], "broken": []}
            record["lost"] = record["lost"] if record["classes"] else sections.without_labels(record["lost"])
        return sections.plain({"kind": "comparison", "version": 1, **figures, **record})

    def to_html(self) -> str:
        """One page that needs no other file and runs no script. It shows examples from the data."""
        return page.template("comparison.html").render(found=self.to_dict(examples=True))

    def to_markdown(self) -> str:
        """A summary for a pull request."""
        return page.template("comparison.md").render(found=self.to_dict())

    def save(self, path: storage.PathLike, *, examples: bool = False) -> Path:
        """Write the page (.html), the summary (.md), every figure (.json), or the inputs that got worse (.csv).

        Args:
            examples: For a .json file: keep the records and texts that the page shows.
        """
        path = Path(path)
        if (suffix := path.suffix.lower()) not in SUFFIXES:
            raise InputError(f"A comparison is saved as {', '.join(SUFFIXES)}; got {path.name!r}.")
        if suffix == ".csv":
            storage.save_table(path, self._record["lost"])
        else:
            texts = {
                ".html": self.to_html,
                ".md": self.to_markdown,
                ".json": lambda: json.dumps(self.to_dict(examples)),
            }
            page.save(path, texts[suffix]())
        return path

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *(f"Warning: {message}" for message in self.warnings)])

    def _repr_html_(self) -> str:
        return page.framed(self.to_html(), "Comparison")
