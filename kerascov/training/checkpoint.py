"""The state of `harden` after a round, as one file."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import tree

from kerascov.core import storage
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError
from kerascov.training.history import Round

_KIND, _VERSION = "hardening checkpoint", 1
_GROUPS = ("variables", "optimizer", "best_weights", "cases")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    call: dict[str, Any]  # what must be equal in a call that resumes
    history: list[Round]
    best_round: int
    warnings: list[str]
    variables: list[np.ndarray]
    optimizer: list[np.ndarray]
    best_weights: list[np.ndarray]
    cases: list[np.ndarray]

    def save(self, path: storage.PathLike) -> None:
        arrays = {f"{group}/{i}": array for group in _GROUPS for i, array in enumerate(getattr(self, group))}
        arrays = {name: array.astype(str) if array.dtype.hasobject else array for name, array in arrays.items()}
        arrays |= {f"fol/{done.round}": done.fol for done in self.history}
        history = [{**vars(done), "fol": None, "cost": dataclasses.astuple(done.cost)} for done in self.history]
        header = {
            "call": self.call,
            "history": history,
            "best_round": self.best_round,
            "warnings": self.warnings,
        }
        storage.save_arrays(path, _KIND, _VERSION, header, arrays)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Checkpoint":
        header, arrays = storage.load_arrays(path, _KIND, _VERSION)
        header["history"] = [
            Round(**{**done, "fol": arrays[f"fol/{done['round']}"], "cost": Cost(*done["cost"])})
            for done in header["history"]
        ]
        for group in _GROUPS:
            header[group] = [arrays[f"{group}/{i}"] for i in range(sum(n.startswith(f"{group}/") for n in arrays))]
        header["cases"] = [array.astype(object) if array.dtype.kind == "U" else array for array in header["cases"]]
        return cls(**header)

    def check_matches(self, call: dict[str, Any], path: storage.PathLike) -> None:
        different = [name for name, value in self.call.items() if call.get(name) != value]
        if different:
            raise InputError(
                f"{path} is the checkpoint of a run with another {', '.join(different)}. Repeat that run's call to "
                "resume it, or name a new file to start afresh."
            )


def checksum(arrays: Any) -> int:
    total = 0
    for array in map(np.asarray, tree.flatten(arrays)):
        total = zlib.crc32(repr(array.tolist()).encode() if array.dtype == object else array.tobytes(), total)
    return total
