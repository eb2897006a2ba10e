"""Folders of format 1. Their protocols were not the papers' own, so they are read but not continued."""

import ast
import dataclasses
from pathlib import Path
from typing import Any

from kerascov._src.core import storage
from kerascov._src.core.errors import InputError
from kerascov._src.core.identity import another_call, check_same_call
from kerascov._src.studies import units
from kerascov._src.studies.sizes import Size

CAVEAT = "The folder is of format 1, whose protocol was not the paper's"
_TRAINING_INPUTS = {"smoke": 640, "small": 6000, "paper": 10**9}  # a folder does not name its size, but these tell it


@dataclasses.dataclass(frozen=True)
class Stored:
    """The header of each unit, by file."""

    folder: Path
    headers: dict[Path, dict[str, Any]]

    @property
    def settings(self) -> dict[str, Any]:
        """Stored as the `repr` of a size."""
        call = ast.parse(self._identity["settings"], mode="eval").body
        return {str(one.arg): ast.literal_eval(one.value) for one in getattr(call, "keywords", ())}

    @property
    def models(self) -> list[str]:
        return ast.literal_eval(self._identity["models"].partition("] ")[0] + "]")

    @property
    def _identity(self) -> dict[str, Any]:
        return next(iter(self.headers.values()))["identity"]

    def sized(self, size: str, amounts: Size, given: set[str], first_seed: int) -> Any:
        """The folder's settings in place of today's preset, unless the call asks for others."""
        stored = self.settings
        asked = {"train": _TRAINING_INPUTS[size]} | {name: getattr(amounts, name) for name in given - {"seeds"}}
        if any(stored.get(name) != value for name, value in asked.items()):
            raise another_call(self.folder, ["settings"])
        held = {row[2] for header in self.headers.values() for row in header["rows"]}
        seeds = amounts.seeds if "seeds" in given else max(sum(seed >= first_seed for seed in held), 1)
        if not held >= set(range(first_seed, first_seed + seeds)):
            raise InputError(
                f"{self.folder} has the seeds {sorted(held)}, and a folder of format 1 cannot take more. Ask for "
                "those, or name another folder."
            )
        return dataclasses.replace(dataclasses.replace(amounts, **stored), seeds=seeds)

    def read(self, identity: dict[str, Any], seeds: range) -> tuple[list[list[Any]], dict[str, float]]:
        """As `units.run` returns them."""
        rows: list[list[Any]] = []
        spent: dict[str, float] = {}
        for file, header in self.headers.items():
            check_same_call(header["identity"], {**identity, "settings": self._identity["settings"]}, self.folder)
            kind = file.name.partition("-")[0]
            spent[kind] = spent.get(kind, 0) + header["seconds"]
            rows += [row for row in header["rows"] if row[2] in seeds]
        return sorted(rows, key=lambda row: (row[2], row[4])), spent


def stored_in(folder: Path) -> Stored | None:
    headers = {}
    for file in sorted(folder.glob("[!.]*.npz")):
        headers[file] = storage.load_arrays(file, units.KIND, units.VERSION, arrays=False)[0]
        if headers[file].get("format", 1) > 1:
            return None
    return Stored(folder, headers) if headers else None
