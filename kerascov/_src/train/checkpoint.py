"""The state of `harden` after a round, as one file."""

import dataclasses
import hashlib
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.core import storage
from kerascov._src.core.context import Cost
from kerascov._src.core.identity import another_call, check_same_call, fingerprint, saving_checkpoint
from kerascov._src.train.history import Round
from kerascov._src.train.preparation import FineTuning
from kerascov._src.train.retraining import Retrainer
from kerascov._src.train.rounds import RoundFigures, RoundLog

_KIND, _VERSION = "hardening checkpoint", 4
_GROUPS = ("variables", "optimizer", "best_weights", "cases")
_NUMBERED = ("per_class", "per_output")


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
    fine_tuning: FineTuning | None = None
    mask: dict[str, Any] | None = None  # the "salt" of the `private` arrays, and their "types"; None before format 3

    @property
    def recipe(self) -> dict[str, Any]:
        """What a call that resumes need not repeat."""
        return dict(zip(("updates", "batch_size", "seeds"), self.call["recipe"][1:], strict=False))

    @property
    def private(self) -> list[list[np.ndarray]]:
        """What has a row for each record. The variables end with the last perturbations, whose signs draw an image."""
        return [self.variables, self.cases, [done.fol for done in self.history]]

    def save(self, path: storage.PathLike) -> None:
        arrays = {f"{group}/{i}": array for group in _GROUPS for i, array in enumerate(getattr(self, group))}
        arrays |= {f"fol/{done.round}": done.fol for done in self.history}
        history = [{**vars(done), "fol": None, "cost": dataclasses.astuple(done.cost)} for done in self.history]
        header = {
            "call": self.call,
            "history": history,
            "best_round": self.best_round,
            "warnings": self.warnings,
            "fine_tuning": self.fine_tuning,
            "mask": self.mask,
        }
        storage.save_arrays(path, _KIND, _VERSION, header, arrays)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Checkpoint":
        header, arrays = storage.load_arrays(path, _KIND, _VERSION)
        header["history"] = [
            Round(
                **{
                    **done,
                    "fol": arrays[f"fol/{done['round']}"],
                    "cost": Cost(*done["cost"]),
                    "metrics": {name: tuple(pair) for name, pair in done.get("metrics", {}).items()},
                    **{name: {int(i): tuple(pair) for i, pair in done.get(name, {}).items()} for name in _NUMBERED},
                }
            )
            for done in header["history"]
        ]
        for group in _GROUPS:
            header[group] = [arrays[f"{group}/{i}"] for i in range(sum(n.startswith(f"{group}/") for n in arrays))]
        _upgrade(header["call"])
        header["fine_tuning"] = header.get("fine_tuning") and FineTuning(*header["fine_tuning"])
        return cls(**header)


def _upgrade(call: dict[str, Any]) -> None:
    """Give a stored call's generators the switches that it could not state."""
    for name, settings in call.get("generator", ()):
        switch = "steer" if name == "CAGFuzz" else "give_up" if name in ("APGD", "Square", "RandomSearch") else None
        if switch:
            settings[switch] = bool(settings.get(switch))


def stored_at(path: storage.PathLike | None) -> Checkpoint | None:
    return Checkpoint.load(path) if path is not None and os.path.exists(path) else None


class Checkpointer:
    """Writes the state of a run after each round, and takes it up again. Without a path it does nothing."""

    def __init__(
        self, path: Any, call: dict[str, Any], trainer: Retrainer, log: RoundLog, fine_tuning: FineTuning | None
    ) -> None:
        self._path, self._call, self._trainer, self._log, self._fine_tuning = path, call, trainer, log, fine_tuning

    def save(self) -> None:
        trainer, log = self._trainer, self._log
        if self._path is not None:
            variables, optimizer = ([variable.numpy() for variable in group] for group in trainer.training_state())
            cases = [one.astype(str) if one.dtype.hasobject else one for one in tree.flatten(trainer.batches.cases)]
            arrays = variables, optimizer, log.best_weights, cases
            state = Checkpoint(self._call, log.history, log.best_round, log.warnings, *arrays, self._fine_tuning)
            mask = {"salt": os.urandom(16).hex(), "types": [one.dtype.str for one in tree.flatten(state.private)]}
            with saving_checkpoint(self._path):
                self._toggled(state, mask).save(self._path)

    def resume(self, saved: Checkpoint, given_model: RoundFigures) -> None:
        trainer, log = self._trainer, self._log
        recipe = self._call["recipe"][: len(saved.call["recipe"])]
        check_same_call(saved.call, {**self._call, "recipe": recipe}, self._path)
        if "architecture" not in saved.call:  # then its first round shows which model it is of
            given, then = given_model.shown, saved.history[0]
            same_fol = math.isclose(np.nansum(given["fol"]), np.nansum(then.fol), rel_tol=0.05, abs_tol=1e-3)
            if not same_fol or abs(given["clean_accuracy"] - then.clean_accuracy) > 0.01:
                raise another_call(self._path, ["architecture"])
        saved = self._toggled(saved, saved.mask) if saved.mask else saved
        for variables, values in zip(trainer.training_state(), (saved.variables, saved.optimizer), strict=True):
            for variable, value in zip(variables, values, strict=False):  # older ones hold fewer
                variable.assign(value)
        cases = [array.astype(object) if array.dtype.kind == "U" else array for array in saved.cases]
        trainer.batches.cases = tree.pack_sequence_as(trainer.batches.cases, cases)
        log.history, log.best_round = saved.history, saved.best_round
        log.best_weights, log.warnings = saved.best_weights, saved.warnings
        log.run.resume_from(saved.history[-1].cost)

    def _toggled(self, state: Checkpoint, mask: dict[str, Any]) -> Checkpoint:
        """With the mask put on its private arrays, or taken off them. Only the training data can take it off."""
        key, arrays = fingerprint(self._trainer.batches.train) + mask["salt"], []
        for number, (array, dtype) in enumerate(zip(tree.flatten(state.private), mask["types"], strict=True)):
            noise = np.frombuffer(hashlib.shake_256(f"{key} {number}".encode()).digest(array.nbytes), np.uint8)
            mixed = np.frombuffer(array.tobytes(), np.uint8) ^ noise
            arrays.append(mixed.view(dtype if state.mask else f"V{array.itemsize}").reshape(array.shape))
        variables, cases, fols = tree.pack_sequence_as(state.private, arrays)
        history = [dataclasses.replace(done, fol=fol) for done, fol in zip(state.history, fols, strict=True)]
        kept = None if state.mask else mask
        return dataclasses.replace(state, variables=variables, cases=cases, history=history, mask=kept)
