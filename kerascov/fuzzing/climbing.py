"""The search of FOL-Fuzz, DLFuzz and ADAPT: pop an input, climb a few steps, queue the promising ones."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from kerascov.core import data
from kerascov.fuzzing.run import Lane, Rows, Search, indices
from kerascov.fuzzing.store import digest

_LONGEST_QUEUE = 64


class Climb(Search):
    """A round is one pop for every lane.

    `look(rows)` gives a dict with the "logits" at rows["x"], and whatever else judges a candidate.
    `step(rows)` adds the "next" point. So the pass that judges one step also takes the following one.
    """

    steps: int
    look: Callable[[Rows], Rows]
    step: Callable[[Rows], Rows]
    #: Whether a failure counts only if it is also promising.
    choosy = False

    @abstractmethod
    def aim(self, lanes: list[Lane], popped: list[Rows]) -> Rows:
        """Rows that stay fixed for the steps of one pop."""

    @abstractmethod
    def promising(self, lanes: list[Lane], seen: Rows, wrong: np.ndarray) -> np.ndarray:
        """Take in one candidate per lane, and say which to queue."""

    def stride(self, lanes: list[Lane]) -> Rows:
        """Rows that are drawn anew for each step."""
        return {}

    def after_pop(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            lane.done = not lane.state["queue"]

    def open(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            root = {"x": self.run.x0[lane.index], "logits": self.run.logits[lane.index]}
            lane.state.update(queue=[root], queued=[digest(root["x"])])

    def advance(self, lanes: list[Lane]) -> None:
        popped = [lane.state["queue"].pop(0) for lane in lanes]
        start = np.stack([entry["x"] for entry in popped])
        given = {**self.run.rows(indices(lanes), start), **self.aim(lanes, popped)}
        given["x"] = self.step({**given, **self.stride(lanes)})["next"]
        going = lanes
        for remaining in reversed(range(self.steps)):
            more = np.array([remaining > 0 and lane.left > 1 for lane in going])
            onward = [lane for lane, flag in zip(going, more, strict=True) if flag]
            parts = [self.step({**data.take(given, more), **self.stride(onward)})] if onward else []
            following = parts[0].pop("next") if onward else None
            if not more.all():
                parts.append(self.look(data.take(given, ~more)))
            seen = data.take(data.concatenate(parts), np.argsort(np.argsort(~more, kind="stable")))
            self._judge(going, given, seen)
            if not onward:
                break
            going, given = onward, {**data.take(given, more), "x": following}
        self.after_pop(lanes)

    def entry(self, seen: Rows, row: int) -> Rows:
        """What to queue beside an input, for `aim`."""
        return {"logits": seen["logits"][row].copy()}

    def _judge(self, lanes: list[Lane], given: Rows, seen: Rows) -> None:
        run, index, x = self.run, indices(lanes), given["x"]
        run.spend(lanes)
        wrong = run.wrong(given, index, seen["logits"])
        promising = self.promising(lanes, seen, wrong)
        for i in np.flatnonzero(promising).tolist():
            state, key = lanes[i].state, digest(x[i])
            if key not in state["queued"] and len(state["queue"]) < _LONGEST_QUEUE:
                state["queued"].append(key)
                state["queue"].append({"x": x[i].copy(), **self.entry(seen, i)})
        failing = wrong & promising if self.choosy else wrong
        run.record(run.found, index[failing], x[failing], seen["logits"][failing])


def rivals(logits: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
    """A 0/1 mask of each row's `count` highest classes other than y."""
    others = np.where(np.arange(logits.shape[1]) == y[:, None], -np.inf, logits)
    best = np.argsort(-others, axis=1, kind="stable")[:, : min(count, logits.shape[1] - 1)]
    mask = np.zeros(logits.shape, "float32")
    np.put_along_axis(mask, best, 1, axis=1)
    return mask
