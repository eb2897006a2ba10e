"""What a study returns, and the table and page that it writes."""

import base64
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from kerascov._src.core import storage
from kerascov._src.core.errors import InputError, one_of
from kerascov._src.report.page import save, template
from kerascov._src.studies.claims import Control, wide
from kerascov._src.studies.correlation import Correlation
from kerascov._src.studies.units import COLUMNS


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """A study's figures, and what they say of its paper.

    Attributes:
        name: "yan", "dong", "robot" or "cagfuzz".
        table: One figure a row: part, model, seed, variant, amount, metric and value.
        claims: The paper's claims, each with its figure, ours and a verdict: "reproduced", "contradicted", "undecided",
            "not comparable" or "not run".
        controls: Questions that the paper did not ask, each with our figures and "yes", "no" or "undecided".
        correlations: Each `Correlation`, by title.
        figures: Each plot, by title.
        settings: The data, the models, the threat and every amount of the run.
        seconds: The work that each kind of unit took, in earlier runs too.
        page: The HTML file that the run wrote, if it had `out`. The CSV file is beside it.
    """

    name: str
    table: pd.DataFrame
    claims: pd.DataFrame
    correlations: dict[str, Correlation]
    figures: dict[str, Any]
    settings: dict[str, Any]
    seconds: dict[str, float]
    controls: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=Control._fields))
    page: Path | None = None

    def to_frame(self, part: str | None = None) -> pd.DataFrame:
        """The tidy table, or one part of it with a column per metric."""
        if part is None:
            return self.table.copy()
        return wide(self.table, one_of("part", part, list(self.table["part"].unique()))).reset_index()

    def save(self, folder: storage.PathLike) -> Path:
        """Write NAME.csv and NAME.html, whose path is returned."""
        storage.save_table(Path(folder, f"{self.name}.csv"), self.table.to_dict("list"))
        drawn = {**self.figures, **{title: found.plot() for title, found in self.correlations.items()}}
        page = template("study.html").render(
            study=self,
            figures={title: _png(figure) for title, figure in drawn.items()},
            parts={part: _summary(wide(self.table, part)) for part in self.table["part"].unique()},
        )
        save(Path(folder, f"{self.name}.html"), page)
        return Path(folder, f"{self.name}.html")

    def __repr__(self) -> str:
        lines = [
            f"{c.verdict.upper()}: {c.claim}\n  paper: {c.paper}\n  ours:  {c.ours}" for c in self.claims.itertuples()
        ]
        lines += [f"Our control: {c.question} {c.answer.upper()}\n  {c.ours}" for c in self.controls.itertuples()]
        return "\n".join([f"{self.settings['paper']}, at the {self.settings['size']} size", *lines])


def table_of(study: Study | storage.PathLike, part: str) -> pd.DataFrame:
    """The tidy table of a study, or of the CSV file that it saved. It must have the given part."""
    advice = "Give the result of the same study on another data set, or the CSV file that it wrote."
    try:
        texts = dict.fromkeys(("model", "variant", "metric"), storage.unmarked)
        table = study.table if isinstance(study, Study) else pd.read_csv(Path(study), converters=texts)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{study!r} cannot be read as a study's table ({error}). {advice}") from error
    if tuple(table.columns) != COLUMNS or part not in set(table["part"]):
        raise InputError(f"That table is not one of this study: it has no part {part!r}. {advice}")
    return table


def _summary(frame: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """(the header, the rows), each cell as its mean and standard deviation over seeds."""
    groups, rows = frame.groupby(["model", "variant", "amount"]), []
    for (model, variant, amount), seeds in groups:
        cells = [
            "n/a" if pd.isna(mean) else f"{mean:.4g}" + ("" if pd.isna(spread) else f" ± {spread:.2g}")
            for mean, spread in zip(seeds.mean(), seeds.std(), strict=True)
        ]
        rows.append([" ".join(filter(None, (model, variant, amount and f"{amount:g}"))), *cells])
    return ["", *frame.columns], rows


def _png(figure: Any) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=90)
    return base64.b64encode(file.getvalue()).decode()
