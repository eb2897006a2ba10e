"""The search of FOL-Fuzz, DLFuzz and ADAPT: pop an input, climb a few steps, queue the promising ones."""

from abc import abstractmethod
from collections.abc import Callable, Hashable

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.problem import data
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy, digest, indices

_LONGEST_QUEUE = 64


class GradientStrategy(Strategy):
    """A round is one pop for every seed, whose steps run on the device without a trip to the host."""

    #: The (forward, backward) passes of `step`, and of `look`.
    step_passes: tuple[int, int] = 1, 1
    look_passes: tuple[int, int] = 1, 0
    #: Whether a failure counts only if it is also promising.
    choosy = False

    def __init__(self, context: FuzzContext, steps: int, key: Hashable, shared: Rows, seen: Rows) -> None:
        """`key` and `shared` are as for `FuzzContext.compile`. `seen` has the shapes of `look`'s other results."""
        super().__init__(context)
        context.change = "gradient steps"
        self.steps, self.least, self.usual = steps, 2 * steps, 10 * steps
        self._key, self.shared = key, shared
        self._seen = {**seen, "logits": context.logits.shape[1:], "x": context.shape}
        self._pops: dict[int, Callable[[Rows], Rows]] = {}

    @abstractmethod
    def look(self, given: Rows, shared: Rows) -> Rows:
        """Traced: the "logits" at given["x"], and whatever else judges a candidate."""

    @abstractmethod
    def step(self, given: Rows, shared: Rows) -> Rows:
        """Traced: `look`, and the "next" point. So the pass that judges one step also takes the following one."""

    @abstractmethod
    def aim(self, active: list[SeedState], popped: list[Rows]) -> Rows:
        """Rows that stay fixed for the steps of one pop."""

    @abstractmethod
    def promising(self, active: list[SeedState], seen: Rows, wrong: np.ndarray) -> np.ndarray:
        """Take in one candidate per seed, and say which to queue."""

    def stride(self, seed: SeedState, steps: int) -> np.ndarray:
        """A number for each step, which `step` finds as given["stride"]."""
        return np.ones(steps)

    def after_pop(self, active: list[SeedState]) -> None:
        for seed in active:
            seed.done = not seed.state["queue"]

    def open(self, active: list[SeedState]) -> None:
        for seed in active:
            root = {"x": self.context.x0[seed.index], "logits": self.context.logits[seed.index]}
            seed.state.update(queue=[root], queued=[digest(root["x"])])

    def advance(self, active: list[SeedState]) -> None:
        popped = [seed.state["queue"].pop(0) for seed in active]
        start = np.stack([entry["x"] for entry in popped])
        given = {**self.context.rows(indices(active), start), **self.aim(active, popped)}
        lengths = np.array([min(self.steps, seed.left) for seed in active])
        given["strides"] = np.zeros((len(active), self.steps), "float32")
        for row, seed in enumerate(active):
            given["strides"][row, : lengths[row]] = self.stride(seed, lengths[row])
        parts = [self._pop(int(length))(data.take(given, lengths == length)) for length in np.unique(lengths)]
        path = data.take(data.concatenate(parts), np.argsort(np.argsort(lengths, kind="stable")))
        for number in range(lengths.max()):
            going = np.flatnonzero(lengths > number)
            seen = {name: values[going, number] for name, values in path.items()}
            judged = {"x": seen.pop("x"), "x0": given["x0"][going], "y": given["y"][going]}
            self._judge([active[row] for row in going], judged, seen)
        self.after_pop(active)

    def _pop(self, length: int) -> Callable[[Rows], Rows]:
        if length not in self._pops:
            forward, backward = (length * np.array(self.step_passes) + self.look_passes).tolist()
            shared, key = {**self.shared, "length": length}, (self._key, self.steps)
            self._pops[length] = self.context.compile(
                self._climb, key, forward=forward, backward=backward, shared=shared
            )
        return self._pops[length]

    def _climb(self, given: Rows, shared: Rows) -> Rows:
        """Each step's candidate as "x", and what was seen there, shaped (seeds, steps, ...)."""

        def noted(path: Rows, number: Tensor, values: Rows) -> Rows:
            here = ops.arange(self.steps, dtype="int32") == number
            return path | {
                name: ops.where(ops.reshape(here, (1, -1) + (1,) * (len(value.shape) - 1)), value[:, None], path[name])
                for name, value in values.items()
            }

        def one_step(carried: tuple[Tensor, Tensor, Rows]) -> tuple[Tensor, Tensor, Rows]:
            number, x, path = carried
            seen = self.step({**given, "x": x, "stride": ops.take(given["strides"], number, axis=1)}, shared)
            x = seen.pop("next")
            return number + 1, x, noted(noted(path, number - 1, seen), number, {"x": x})

        count = ops.shape(given["x"])[0]
        empty = {name: ops.zeros((count, self.steps, *shape)) for name, shape in self._seen.items()}
        start = ops.zeros((), "int32"), given["x"], empty
        length, x, path = backend.while_loop(lambda carried: carried[0] < shared["length"], one_step, start)
        return noted(path, length - 1, self.look({**given, "x": x}, shared))

    def entry(self, seen: Rows, row: int) -> Rows:
        """What to queue beside an input, for `aim`."""
        return {"logits": seen["logits"][row].copy()}

    def _judge(self, active: list[SeedState], given: Rows, seen: Rows) -> None:
        context, index, x = self.context, indices(active), given["x"]
        context.spend(active)
        wrong = context.wrong(given, index, seen["logits"])
        promising = self.promising(active, seen, wrong)
        for i in np.flatnonzero(promising).tolist():
            state, key = active[i].state, digest(x[i])
            if key not in state["queued"] and len(state["queue"]) < _LONGEST_QUEUE:
                state["queued"].append(key)
                state["queue"].append({"x": x[i].copy(), **self.entry(seen, i)})
        failing = wrong & promising if self.choosy else wrong
        context.record(context.found, index[failing], x[failing], seen["logits"][failing])
