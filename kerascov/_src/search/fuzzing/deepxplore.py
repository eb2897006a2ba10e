"""DeepXplore (Pei, Cao, Yang and Jana, "DeepXplore: Automated Whitebox Testing of Deep Learning Systems")."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import losses, rows
from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.measure.coverage.criteria import NC
from kerascov._src.problem import data
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy, indices, rms_scaled
from kerascov._src.search.fuzzing.feedback import CoverageFeedback
from kerascov._src.search.fuzzing.findings import Pictures

_STEPS_PER_ROUND = 5
# Once this share of a batch has ended its round, the rest go on without it.
_IDLE_SHARE = 1 / 8


class DeepXplore(Fuzzer):
    """DeepXplore (Pei et al.): pushes the model under test away from a class that other models keep.

    It needs no labels. A case is recorded, and its seed's search ends, when the model leaves the seed's class and at
    least one of the others disagrees with it.

    Args:
        other_models: One or more models of the same inputs and classes.
        threat: Optional. Without one, only the constraint and the bounds limit a case.
        constraint: "occlusion" changes one fixed rectangle; "light" changes all values alike; "blackout" darkens random
            patches. These need images. None follows the gradient, on any data.
        rectangle: For "occlusion": top, left, height and width.
        patch: For "blackout": the side of a patch.
        steps: The most steps from one seed.
        step_size: The size of a step, as a share of the range.
        push: The weight of the model's own logit, the paper's λ₁.
        neuron_weight: The weight of one uncovered neuron of each model, the paper's λ₂.
        threshold: A neuron counts as covered above this, as in `kc.coverage.NC`.

    Example:
        ```python
        findings = kc.fuzzing.DeepXplore([other_model], constraint="light")(model, x)
        ```
    """

    uses_gradients = needs_classes = True

    def __init__(
        self,
        other_models: Any,
        threat: Threat | None = None,
        *,
        constraint: str | None = "occlusion",
        rectangle: Sequence[int] = (0, 0, 10, 10),
        patch: int = 6,
        steps: int = 50,
        step_size: float = 10 / 255,
        push: float = 1.0,
        neuron_weight: float = 0.1,
        threshold: float = 0.5,
        space: InputSpace | None = None,
    ) -> None:
        super().__init__(threat, space=space)
        self.other_models = list(other_models) if isinstance(other_models, list | tuple) else [other_models]
        if not [keras_model(model) for model in self.other_models]:
            raise InputError("DeepXplore compares models, so it needs at least one other model.")
        self.constraint = constraint and one_of("constraint", constraint, ("occlusion", "light", "blackout"))
        if not isinstance(rectangle, Sequence) or len(rectangle) != 4:
            raise InputError(f"rectangle is (top, left, height, width); got {rectangle!r}.")
        self.rectangle = tuple(whole_number("rectangle", n, i // 2) for i, n in enumerate(rectangle))
        self.patch, self.steps = whole_number("patch", patch), whole_number("steps", steps)
        self.step_size, self.push = real_number("step_size", step_size, 0), real_number("push", push)
        self.neuron_weight = real_number("neuron_weight", neuron_weight)
        self.threshold = NC(threshold).threshold

    def strategy(self, context: FuzzContext) -> Strategy:
        return _DeepXploreStrategy(context, self)


def constrained(constraint: str | None, gradient: Tensor, window: Tensor) -> Tensor:
    """The direction that a constraint allows. `window` is 1 on the rectangle or patch."""
    if constraint == "light":
        return ops.mean(gradient, axis=rows.feature_axes(gradient), keepdims=True) * window
    if constraint == "blackout":
        return -window * rows.per_row(ops.cast(rows.total(gradient * window) < 0, "float32"), gradient)
    return gradient * window


def _going(state: Rows, given: Rows) -> Any:
    return ~state["ended"] & (state["taken"] < given["most"])


class _DeepXploreStrategy(Strategy):
    """A round is a few steps on the device. The pass that judges a seed's candidate also makes its next one."""

    width = 128

    def __init__(self, context: FuzzContext, fuzzer: DeepXplore) -> None:
        super().__init__(context)
        self._fuzzer, self.least, self.usual = fuzzer, fuzzer.steps, fuzzer.steps
        context.change = f"{fuzzer.constraint} by gradient steps" if fuzzer.constraint else "gradient steps"
        if fuzzer.constraint:
            pictures = Pictures(context.space, context.shape, f"DeepXplore's {fuzzer.constraint} constraint")
            self._sides = pictures.shape[:2]
            if fuzzer.constraint == "occlusion" and np.greater_equal(fuzzer.rectangle[:2], self._sides).any():
                raise InputError(f"The rectangle {fuzzer.rectangle} lies outside images of size {self._sides}.")
        self._others = [self._companion(model) for model in fuzzer.other_models]
        self._guides = [CoverageFeedback(context, NC(fuzzer.threshold), problem=one) for one in (None, *self._others)]
        key = "deepxplore", fuzzer.constraint, *(feedback.key for feedback in self._guides)
        shared = {name: getattr(fuzzer, name) for name in ("step_size", "push", "neuron_weight")}
        self._stretch = context.compile(self._climb, key, models=[other.model for other in self._others], shared=shared)

    def _companion(self, model: Any) -> Problem:
        context, threat = self.context, self.context.problem.threat
        other = Problem(model, context.sample, None, threat, classes_for=context.name, batch_size=context.batch_size)
        if other.model is context.problem.model:
            raise InputError("other_models holds the model under test, which cannot disagree with itself.")
        if other.classes != context.problem.classes or other.inputs.chosen != context.problem.inputs.chosen:
            raise InputError(
                f"The models must share their classes and perturbed inputs; {other.model.name!r} has "
                f"{other.classes} classes and the model under test {context.problem.classes}."
            )
        return other

    def _climb(self, given: Rows, shared: Rows) -> Rows:
        """Steps until enough rows are idle. Gives the last point judged, what it showed, and the next."""
        ones = (1,) * len(self.context.shape)

        def one_step(old: Rows) -> Rows:
            number = ops.one_hot(old["taken"], _STEPS_PER_ROUND)
            window = ops.sum(given["windows"] * ops.reshape(number, (-1, _STEPS_PER_ROUND, *ones)), axis=1)
            new = self._step({**given, "x": old["next"], "window": window}, shared)
            own, *others = (losses.predicted(reading["logits"]) for reading in new["seen"])
            found = (own != given["y"]) & ops.any(ops.stack([other != own for other in others]), axis=0)
            # Except under blackout, a step that changes nothing would repeat for ever.
            stuck = (rows.largest(new["next"] - old["next"]) == 0) & (self._fuzzer.constraint != "blackout")
            new |= {"x": old["next"], "taken": old["taken"] + 1, "found": found, "ended": found | stuck}
            return rows.where(_going(old, given), new, old)

        count, no = ops.shape(given["x"])[0], given["taken"] < 0
        logits = ops.zeros((count, self.context.problem.classes))
        seen = [{"logits": logits, "scaled": ops.zeros((count, guide.layout.size))} for guide in self._guides]
        start = {"x": given["x"], "next": given["x"], "seen": seen, "taken": given["taken"], "found": no, "ended": no}
        return backend.while_loop(
            lambda state: ops.mean(ops.cast(~_going(state, given), "float32")) < _IDLE_SHARE, one_step, start
        )

    def _step(self, given: Rows, shared: Rows) -> Rows:
        scale = max(problem.loss_scale for problem in (self.context.problem, *self._others))

        def objective(x: Tensor) -> tuple[Tensor, list[Rows]]:
            total, seen = 0.0, []
            for i, feedback in enumerate(self._guides):
                reading, values = feedback.neurons(x, given)
                total += (1.0 if i else -shared["push"]) * losses.pick(reading["logits"], given["y"])
                total += shared["neuron_weight"] * losses.pick(values, given["neurons"][:, i])
                seen.append(reading)
            return scale * total, seen

        _, seen, gradient = backend.value_and_grad(objective, given["x"])
        slope = rms_scaled(gradient * (shared["unit"] / scale))
        direction = constrained(self._fuzzer.constraint, slope, given["window"])
        x = given["x"] + shared["step_size"] * shared["unit"] * direction
        return {"seen": seen, "next": self.context.confine(x, given, shared)}

    def admit(self, seeds: np.ndarray) -> np.ndarray:
        context = self.context
        x = context.problem.join(*data.take((context.x0, context.other_inputs), seeds))
        context.counts["forward"] += len(seeds) * len(self._others)
        return seeds[np.all([other.predict(x) == context.y[seeds] for other in self._others], axis=0)]

    def begin(self, seeds: np.ndarray) -> None:
        covered = [np.zeros(feedback.layout.size, bool) for feedback in self._guides]
        self.state = {"covered": covered, "seeds": covered[0].copy()}

    def open(self, active: list[SeedState]) -> None:
        choices = [np.flatnonzero(~covered | covered.all()) for covered in self.state["covered"]]
        for seed in active:
            neurons = [int(seed.rng.choice(uncovered)) for uncovered in choices]
            seed.state.update(x=self.context.x0[seed.index], steps=0, neurons=neurons)
        seen = self._pass(active, [1] * len(active))["seen"]
        self.state["seeds"] |= (seen[0]["scaled"] > self._fuzzer.threshold).any(axis=0)

    def advance(self, active: list[SeedState]) -> None:
        context, index, steps = self.context, indices(active), self._fuzzer.steps
        end = self._pass(active, [min(_STEPS_PER_ROUND, seed.left, steps - seed.state["steps"]) for seed in active])
        context.spend([seed for seed, taken in zip(active, end["taken"], strict=True) for _ in range(taken)])
        logits = end["seen"][0]["logits"]
        found = context.wrong(context.rows(index, end["x"]), index, logits) & end["found"]
        context.record(context.found, index[found], end["x"][found], logits[found])
        for covered, reading in zip(self.state["covered"], end["seen"], strict=True):
            covered |= (reading["scaled"][found] > self._fuzzer.threshold).any(axis=0)
        for seed, taken, ended in zip(active, end["taken"].tolist(), end["ended"].tolist(), strict=True):
            seed.state["steps"] += taken
            seed.done = ended or seed.state["steps"] == steps

    def merge(self, state: Rows, pool: dict[str, np.ndarray]) -> None:
        self.state = tree.map_structure(np.logical_or, self.state, state)

    def coverage(self) -> dict[str, float]:
        seeds = self.state["seeds"]
        return {"before": float(seeds.mean()), "after": float((seeds | self.state["covered"][0]).mean())}

    def _pass(self, active: list[SeedState], most: list[int]) -> Rows:
        """Move each seed on by so many steps at most."""
        given = self.context.rows(indices(active), np.stack([seed.state["x"] for seed in active]))
        neurons = np.array([seed.state["neurons"] for seed in active])
        given |= {"neurons": neurons, "windows": self._windows(active), "most": np.array(most)}
        end = tree.map_structure(np.array, self._stretch({**given, "taken": np.zeros(len(active), int)}))
        while len(going := np.flatnonzero(_going(end, given))):
            data.put(end, going, self._stretch(data.take({**given, "x": end["next"], "taken": end["taken"]}, going)))
        for direction in ("forward", "backward"):
            self.context.counts[direction] += len(self._guides) * int(end["taken"].sum())
        for seed, x in zip(active, end["next"], strict=True):
            seed.state["x"] = x
        return end

    def _windows(self, active: list[SeedState]) -> np.ndarray:
        """For each seed and step of a round."""
        fuzzer, shape = self._fuzzer, self.context.shape
        if fuzzer.constraint in (None, "light"):
            return np.ones((len(active), _STEPS_PER_ROUND) + (1,) * len(shape), "float32")
        windows = np.zeros((len(active), _STEPS_PER_ROUND, *self._sides), "float32")
        top, left, height, width = fuzzer.rectangle
        if fuzzer.constraint == "occlusion":
            windows[..., top : top + height, left : left + width] = 1
        else:
            for row, step in np.ndindex(windows.shape[:2]):
                top, left = (int(active[row].rng.integers(max(side - fuzzer.patch, 0) + 1)) for side in self._sides)
                windows[row, step, top : top + fuzzer.patch, left : left + fuzzer.patch] = 1
        axis = 2 if self.context.space.data_format == "channels_first" else -1
        return windows if len(shape) == 2 else np.expand_dims(windows, axis)
