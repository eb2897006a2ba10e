"""What `audit` returns, and its files."""

import copy
import dataclasses
import html
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kerascov.core import storage
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError
from kerascov.report import page, wording

_KIND, _VERSION = "audit", 3
_SUMMARY = ("verdict", "advice", "labels", "clean_accuracy", "robust_accuracy")
SUFFIXES = (".html", ".json", ".csv")


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """A model's audit. It shows as a page in a notebook, and `to_dict()` has every figure."""

    _record: dict[str, Any]
    _before: dict[str, Any] | None = None

    @property
    def clean_accuracy(self) -> float:
        return self._record["accuracy"]["value"]

    @property
    def labels(self) -> str:
        """Either "given", or "predicted" if the model's own predictions stood in, which makes clean accuracy 1."""
        return "given" if self._record["accuracy"]["labelled"] else "predicted"

    @property
    def robust_accuracy(self) -> float:
        """Under fresh attack, on `plan["attacked"]` inputs. Undecided ones do not count; if all are, it is NaN."""
        return _number(self._record["robustness"]["value"])

    @property
    def certified_accuracy(self) -> float | None:
        """The share of the attacked inputs that bounds proved robust. None if a trial of them proved nothing."""
        return self._record["robustness"]["certified"]

    @property
    def interval(self) -> tuple[float, float]:
        return tuple(self._record["robustness"]["interval"])

    @property
    def undecided(self) -> int:
        return self._record["robustness"]["undecided"]

    @property
    def threats(self) -> Any:
        """A data frame with a row for each threat that was measured, the first included.

        `robust_accuracy` is the worst case for each input, between `low` and `high` at 95%. Only a sweep, as of
        corruptions, has a `mean_accuracy`.
        """
        import pandas as pd

        found, name = self._record["robustness"], next(iter(self._record["settings"]["threats"]))
        first = {"name": name, **found, "robust_accuracy": found["value"]}
        first |= {"clean_accuracy": found["correct"] / found["inputs"], "mean_accuracy": None}
        others = {one["name"]: one for one in self._record["threats"]}
        first["mean_accuracy"] = others.pop(name, first)["mean_accuracy"]
        rows = [{**one, "low": one["interval"][0], "high": one["interval"][1]} for one in (first, *others.values())]
        figures = ["clean_accuracy", "mean_accuracy", "robust_accuracy", "low", "high"]
        frame = pd.DataFrame(rows, columns=["name", "inputs", *figures])
        return frame.astype(dict.fromkeys(figures, float)).set_index("name")

    @property
    def metrics(self) -> dict[str, tuple[float, float]]:
        """A task's own figures on the attacked inputs, as (clean, attacked). The accuracies are its pass rates."""
        stored = self._record["robustness"]["metrics"]
        return {name: (_number(clean), _number(attacked)) for name, (clean, attacked) in stored.items()}

    @property
    def features(self) -> Any:
        """Under a `Table`, a data frame with the share of right answers that each column has `undone` alone."""
        import pandas as pd

        return pd.DataFrame(self._record["features"], columns=["feature", "undone", "inputs"])

    @property
    def verdict(self) -> str:
        sentences = wording.verdict(self._record), *wording.other_threats(self._record)
        return f"{wording.grade(self._record)[1]}. {' '.join(sentences)}"

    @property
    def advice(self) -> list[str]:
        return wording.advice(self._record)

    @property
    def warnings(self) -> list[str]:
        compared = wording.differences(self._before, self._record) if self._before else []
        return [*filter(None, [self._record["near_chance"]]), *self._record["warnings"], *compared]

    @property
    def plan(self) -> dict[str, int]:
        """The size of each part."""
        return dict(self._record["settings"]["plan"])

    @property
    def cost(self) -> Cost:
        return Cost(**self._record["cost"])

    @property
    def stop_reason(self) -> str | None:
        """None, "time_limit" or "interrupted"."""
        return self._record.get("stop_reason")

    def compare(self, after: "Audit") -> "Audit":
        """`after`, with this audit beside it as the state before."""
        if not isinstance(after, Audit):
            raise InputError(
                f"compare takes another audit; got {type(after).__name__}. Open a file with kc.Audit.load."
            )
        return dataclasses.replace(after, _before=self._record)

    def to_dict(self) -> dict[str, Any]:
        """What the JSON file holds."""
        summary = {name: getattr(self, name) for name in _SUMMARY}
        summary["robust_accuracy"] = self._record["robustness"]["value"]  # JSON has no NaN
        return copy.deepcopy({"kind": _KIND, "version": _VERSION, **summary, **self._record, "before": self._before})

    def to_html(self) -> str:
        """One page that needs no other file and runs no script."""
        return page.render(self._record, self._before, self.warnings)

    def save(self, path: storage.PathLike) -> Path:
        """Write the page (.html), every figure (.json), or the inputs that the model is least sure of (.csv)."""
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in SUFFIXES:
            raise InputError(f"An audit is saved as {', '.join(SUFFIXES)}; got {path.name!r}.")
        if suffix == ".csv":
            storage.save_table(path, self._record["priority"]["ranked"])
            return path
        text = self.to_html() if suffix == ".html" else json.dumps(self.to_dict(), allow_nan=False)
        with storage.atomic(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
        return path

    @classmethod
    def load(cls, path: storage.PathLike) -> "Audit":
        """Read the JSON file of `save`."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if stored["kind"] == _KIND and stored["version"] > _VERSION:
                raise InputError(f"{path} has format version {stored['version']}. Upgrade kerascov to read it.")
            derived = ("kind", "version", *_SUMMARY, "before")
            record = {name: part for name, part in stored.items() if name not in derived}
            loaded = cls(_migrated(record), stored["before"] and _migrated(stored["before"]))
            loaded.to_html()
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, page.TemplateError) as error:
            raise InputError(f"{path} is damaged, or is not an audit saved as .json.") from error
        return loaded

    def __repr__(self) -> str:
        before = [f"Before: {wording.verdict(self._before)}"] if self._before else []
        return "\n".join([self.verdict, *before, *(f"- {step}" for step in self.advice)])

    def _repr_html_(self) -> str:
        # A frame keeps the page's style apart from the notebook's.
        style = "width:100%;height:44rem;border:1px solid #ccc"
        return f'<iframe title="Audit" sandbox style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'


def _number(stored: float | None) -> float:
    return math.nan if stored is None else stored


def _migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one threat, without a name. Formats 1 and 2 were of classifiers alone."""
    threat = record["settings"]["threat"]
    named = {threat.get("norm", "threat"): threat["text"]}
    added: dict[str, Any] = {"settings": {"threats": named}, "model": {"task": "classification"}}
    added |= {
        "accuracy": {"metrics": {}},
        "robustness": {"metrics": {}, "certified": None, "exhaustive": False},
        "priority": {"by": "deep_gini"},
    }
    threats = [{"metrics": {}, **one} for one in record.get("threats", ())]
    parts = {name: defaults | record[name] for name, defaults in added.items()}
    return {"outputs": [], "features": [], **record, **parts, "threats": threats}


def of_command(audit: Audit, command: str, doubts: list[str]) -> Audit:
    """With the command that repeats it, and the doubts that arose in reading its files."""
    record = audit._record
    settings = {**record["settings"], "command": command}
    return Audit({**record, "settings": settings, "warnings": [*doubts, *record["warnings"]]})
