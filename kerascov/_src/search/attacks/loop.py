"""Attacks that take steps, and their one loop. Inputs that are done leave the batch, and waiting ones replace them."""

import abc
import contextlib
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.cache import settings_of
from kerascov._src.backend.calling import further_noise
from kerascov._src.core import random, rows
from kerascov._src.core.context import Advance, Cost
from kerascov._src.core.errors import NotFinite
from kerascov._src.core.random import Draws, fold
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ContinuousThreat, Region, check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.attacks.base import Attack, AttackBatch, BestSoFar

MethodState = dict[str, Tensor]
#: Under this key, a method's memory may say which of a finite threat's variations its point is.
VARIATION = "kerascov_variation"
# The share of its steps that every input gets. APGD first halves its step just before.
_GRACE = 0.23
# A compiled stretch ends once this share of the batch is done: sooner costs trips to the host, later idle rows.
_REFILL_SHARE = 1 / 16
# It also ends after about this long, so that time limits and Ctrl-C are noticed.
_STRETCH_SECONDS = 1.0
_BALL_TOLERANCE = 1e-6
#: Scores that differ by less than this share differ by rounding, and give a search nothing to follow.
FLAT = 5e-7
_BEST = ("x", "success", "score", "variation", "had_gradient", "bad_gradient")

LoopState = dict[str, Any]


@dataclass(frozen=True, eq=False)
class StepContext:
    """What a `StepAttack` sees while it is traced. Tensors have a row per input.

    Attributes:
        x0: The clean inputs.
        y: Their labels.
        step: The steps that each input has taken so far.
        region: The threat. `ascent(gradient)` is a step of one whole budget, and `radius` each feature's budget.
        settings: What the attack's `settings` returned, as tensors.
    """

    problem: Problem
    region: Region
    settings: dict[str, Tensor]
    run: Tensor  # the number of each row's restart
    targeted: bool
    x0: Tensor
    other_inputs: list[Tensor]
    y: Tensor
    aim: Tensor  # the target if there is one, else what a run aims at, else y
    key: Tensor
    step: Tensor

    @property
    def step_key(self) -> Tensor:
        return fold(self.key, self.step + 1)

    @functools.cached_property
    def random(self) -> Draws:
        """Gives `uniform(shape)`, `normal(shape)` and `integers(stop)`, which follow the seed and the input."""
        return Draws(self.step_key)

    def outputs(self, x: Tensor) -> Tensor:
        return self.problem.outputs(x, self.other_inputs)

    def reached(self, outputs: Tensor) -> Tensor:
        """Whether outputs meet the attack's goal."""
        fails = self.problem.objective.fails
        return ~fails(outputs, self.aim) if self.targeted else fails(outputs, self.y)

    def loss(self, outputs: Tensor) -> Tensor:
        """Rises and falls with the cross-entropy, or with a task's loss."""
        loss = self.problem.objective.loss
        return -loss(outputs, self.aim) if self.targeted else loss(outputs, self.y)

    def harm(self, outputs: Tensor) -> Tensor:
        """Tells the better of two points that both meet the goal, or both miss it."""
        return self.loss(outputs) if self.targeted else self.problem.objective.harm(outputs, self.y)

    def margin(self, outputs: Tensor) -> Tensor:
        """Positive once the goal is met."""
        margin = self.problem.objective.margin
        return -margin(outputs, self.aim) if self.targeted else margin(outputs, self.y)


class LossAndGradient(NamedTuple):
    """The model at one point."""

    outputs: Tensor
    loss: Tensor
    gradient: Any  # one tensor, or several; none for a search
    acceptable: Tensor = True  # a further condition on success


class Step(NamedTuple):
    """What `StepAttack.step` returns.

    Attributes:
        x: The next point for each input. The loop projects it onto the threat.
        memory: A dictionary of tensors, with a row per input, that the next step is given.
        finished: True for the inputs that have no further step to take.
    """

    x: Tensor
    memory: MethodState
    finished: Tensor


def filled(context: StepContext, value: float, dtype: str = "float32") -> Tensor:
    """One value for each input."""
    return ops.full_like(context.key, value, dtype=dtype)


def can_be_judged(batch: AttackBatch) -> bool:
    """A random model's margin is too noisy, and a task's own metrics need the worst point of every input."""
    return bool(batch.problem.classes) and batch.samples == 1 and not batch.measuring


def first_pace(context: StepContext) -> MethodState:
    return {"first": filled(context, -math.inf), "best": filled(context, -math.inf)}


def next_pace(context: StepContext, pace: MethodState, margin: Tensor) -> MethodState:
    """`margin` is any measure that passes 0 where the attack succeeds."""
    return {"first": ops.where(context.step == 0, margin, pace["first"]), "best": ops.maximum(pace["best"], margin)}


def too_slow(context: StepContext, pace: MethodState, steps: Tensor, allowance: float = 1.0) -> Tensor:
    """Whether the steps that are left would fall short, even at `allowance` times the mean pace so far.

    Attacks slow down as they go, so that is generous. An input that has not moved at all is kept: on a model whose
    outputs jump, a plateau says nothing about the distance to its edge.
    """
    done = ops.cast(context.step + 1, "float32") / ops.cast(steps, "float32")
    gained = pace["best"] - pace["first"]
    return (done >= _GRACE) & (gained > 0) & (-pace["best"] * done > allowance * gained * (1 - done))


class StepAttack(Attack):
    """The base of attacks that take steps. Give `step`, and `start` if the first point is not the clean input.

    Both are written in `keras.ops` and compiled into a loop that projects, judges and counts, so an attack can
    neither exceed its threat nor report a false success. For a search without gradients, set `backward_passes = 0`.
    Each input advances on its own, since inputs join and leave a batch at different times.

    Args:
        space: The bounds, for an attack that has no threat.
        optional: Whether the threat may be None.

    Example:
        ```python
        class TwoSteps(kc.attacks.StepAttack):
            def step(self, context, x, seen, memory):
                return kc.attacks.Step(x + context.region.ascent(seen.gradient) / 2, memory, context.step >= 1)


        TwoSteps(threat)(model, x, y).success
        ```
    """

    backward_passes = 1  # per step. A search has 0, and is given no gradient
    start_passes = 0
    stays_in_ball = True  # if not, it may search outside, though success needs the ball
    draws_from_threat = False  # its points are the threat's own, and need no projecting
    seeks_nearest = False  # the best success is the nearest, not the one of highest loss
    keeps_last = False
    stops_at_success = True
    traced: tuple[str, ...] | None = None  # the attributes that shape the traced graph, if not all of them

    def __init__(self, threat: Any, space: InputSpace | None = None, *, optional: bool = False) -> None:
        super().__init__(threat, space, optional=optional)
        if self.threat is not None and self.uses_gradients:
            check_threat(threat, ContinuousThreat, type(self).__name__)

    @property
    def uses_gradients(self) -> bool:  # type: ignore[override]
        return self.backward_passes > 0

    @property
    def seed_name(self) -> str:
        """Seeds the method's randomness together with `seed`, so a renamed class must keep its old one."""
        return type(self).__name__

    def trace_key(self) -> Hashable:
        """Every setting that shapes the traced graph. Numbers that change often belong in `settings`."""
        return settings_of(self) if self.traced is None else tuple(getattr(self, name) for name in self.traced)

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        """Numbers that may change without a new trace."""
        return {}

    def restart_targets(self, batch: AttackBatch) -> Iterator[np.ndarray | None]:
        """One item per run: the classes it aims at, or None."""
        yield None

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        """The first point, and a dictionary of tensors with a row per input to carry from step to step."""
        return context.x0, {}

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        return context.loss(outputs)

    def loss_and_gradient(
        self, context: StepContext, x: Tensor, memory: MethodState, differentiate: bool
    ) -> LossAndGradient:
        if not differentiate:
            outputs = context.outputs(x)
            return LossAndGradient(outputs, self.loss_of(context, outputs), ())
        scale = context.problem.loss_scale

        def scaled(x: Tensor) -> tuple[Tensor, Tensor]:
            outputs = context.outputs(x)
            return scale * self.loss_of(context, outputs), outputs

        loss, outputs, gradient = backend.value_and_grad(scaled, x)
        return LossAndGradient(outputs, loss / scale, gradient if scale == 1 else gradient / scale)

    @abc.abstractmethod
    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        """From the point x, where the model gave `seen`. The result is projected onto the threat."""

    def distance(self, context: StepContext, x: Tensor) -> Tensor:
        """What a method that `seeks_nearest` minimises."""
        raise NotImplementedError

    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        found = BestSoFar.untouched(batch)
        early = (batch.stop_early or self.stops_at_success) and not batch.measuring
        aims = list(self.restart_targets(batch))
        found.finished[:] = True
        if not batch.movable(self.limits).any():
            found.had_gradient[:] = True
            advance(len(batch))
            return found
        with contextlib.closing(_Loop(self, batch, early)) as loop:
            left = list(enumerate(aims))
            while left:
                todo = np.flatnonzero(~found.success) if early or self.seeks_nearest else np.arange(len(batch))
                # A pass of a few rows takes nearly as long as one of many, so the later runs on survivors share theirs.
                shares = early and len(left) < len(aims) and not batch.has_statistics
                count = max(1, shares * batch.problem.batch_size // max(len(todo), 1))
                runs, left = dict(left[:count]), left[count:]
                advance(len(runs) * (len(batch) - len(todo)) / len(aims))
                if len(todo):
                    loop.run(found, todo, runs, lambda done: advance(done / len(aims)))
        return found


class _Loop:
    def __init__(self, attack: StepAttack, batch: AttackBatch, early: bool) -> None:
        self.attack, self.batch = attack, batch
        self.bounded = attack.threat is not None
        self.keeps_last = attack.keeps_last and not early
        self.samples = batch.samples
        # Near the boundary, or under a model's own noise, a success in TF32 could seldom be confirmed.
        self.confirms = not attack.seeks_nearest and self.samples == 1
        self.rounded = self.confirms and backend.uses_tf32()
        self.confirms &= self.rounded or backend.rounds_otherwise(batch.problem.model)
        self.kept = (*_BEST, "worst") if batch.has_statistics else _BEST
        self.region = batch.problem.region(attack.limits)
        self.shared = {"region": self.region.arrays, "settings": attack.settings(batch), "early": early}
        method = type(attack), attack.trace_key(), self.region.key, self.bounded, self.keeps_last
        self.key = method, batch.problem.key, batch.target is None, self.samples
        self.parts: dict[tuple[str, bool], backend.Compiled] = {}

    def compiled(self, name: str, exact: bool = False) -> backend.Compiled:
        """`exact` has Keras's own arithmetic. So has a nearest success, which lies within rounding of the boundary."""
        if (name, exact) not in self.parts:

            def part(inputs: Any, shared: LoopState) -> LoopState:
                with backend.fast_kernels(exact or self.attack.seeks_nearest):
                    return getattr(self, name)(inputs, shared)

            self.parts[name, exact] = backend.compile(part, self.batch.problem.model, key=(name, exact, self.key))
        return self.parts[name, exact]

    def close(self) -> None:
        """The compiled parts refer back to the loop, which would keep the batch's inputs until a garbage collection."""
        self.parts.clear()

    def run(self, found: BestSoFar, inputs: np.ndarray, runs: dict[int, np.ndarray | None], advance: Advance) -> None:
        """These runs, given as their numbers and aims, side by side on some inputs. They improve `found` in place."""
        batch = self.batch.take(todo := np.tile(inputs, len(runs)))
        indices, method = self.batch.indices[inputs], self.attack.seed_name
        aims = [self.batch.aim if aim is None or batch.target is not None else aim for aim in runs.values()]
        if batch.run.stopped():
            found.finished[todo] = False
            return
        fixed = {
            "x0": batch.x0,
            "other_inputs": batch.other_inputs,
            "y": batch.y,
            "aim": np.concatenate([aim[inputs] for aim in aims]),
            "key": np.concatenate([random.keys(batch.seed, indices, f"{method} {run}") for run in runs]),
            "run": np.repeat(np.array(list(runs), np.int32), len(inputs)),
            **batch.freedom,
        }
        state, judged = None, np.zeros(len(todo), bool)
        with batch.run.interruptible():
            pieces = (slice(i, i + batch.problem.batch_size) for i in range(0, len(todo), batch.problem.batch_size))
            begin = self.compiled("_begin")
            begun = data.concatenate([begin(data.take((fixed, batch.outputs), i), self.shared) for i in pieces])
            best = {name: getattr(found, name)[todo] for name in self.kept}
            best["last"] = np.full(len(todo), np.nan, np.float32)  # the score of the point before
            if 0 in runs and not self.keeps_last:
                best["score"] = begun["score"]
            flags = {"step": np.zeros(len(todo), np.int32), "done": np.zeros(len(todo), bool)}
            state = tree.map_structure(np.array, {"x": begun["x"], "memory": begun["memory"], "best": best, **flags})
            self._advance_all(batch, fixed, state, advance)
            self._judge_last_points(batch, fixed, state, judged)
        if state is None:
            found.finished[todo] = False
            return
        # A variation that could not be judged must not pass for one that the model survived.
        threat, unjudged = self.attack.threat, state["best"]["bad_gradient"] & ~best["bad_gradient"]
        if self.attack.draws_from_threat and not isinstance(threat, Threat) and unjudged.any():
            raise NotFinite(f"A variation under {threat!r}, or the model's output on it, is NaN or infinite.")
        ends = {name: state["best"][name].reshape(len(runs), len(inputs)) for name in _BEST if name != "x"}
        # As if they had run in turn: the first that succeeds, or else the best.
        chosen = np.where(ends["success"].any(axis=0), ends["success"].argmax(axis=0), ends["score"].argmax(axis=0))
        for name in self.kept:
            getattr(found, name)[inputs] = state["best"][name][chosen * len(inputs) + np.arange(len(inputs))]
        for name in ("had_gradient", "bad_gradient"):
            getattr(found, name)[inputs] = ends[name].any(axis=0)
        found.finished[inputs] &= judged.reshape(len(runs), -1).all(axis=0) | (
            found.success[inputs] & (not batch.measuring)
        )
        found.attacked[todo[state["step"] > 0]] = True
        # A failure counts one confirmation, since the number of stretches that repeat it follows the machine's speed.
        confirmed = int((state["best"]["success"] & ~batch.wrong).sum()) if self.confirms else 0
        passes, last = int(state["step"].sum()) * self.samples, int(judged.sum()) * self.samples + confirmed
        found.cost += Cost(passes + last + len(todo) * self.attack.start_passes, passes * self.attack.backward_passes)

    def _confirmed(self, name: str, batch: AttackBatch, chosen: np.ndarray, given: Any, shared: LoopState) -> LoopState:
        """A part in TF32 or with fast kernels, run again without them for the inputs that they misjudged."""
        after = self.compiled(name)(given, shared, rounded=self.rounded)
        if not self.confirms:
            return after
        old, best = given[1]["best"], after.get("best", after)
        moved = (best["x"] != old["x"]).reshape(len(chosen), -1).any(axis=1) & (best["success"] | self.rounded)
        if len(new := np.flatnonzero(moved | (best["success"] != old["success"]))):
            claimed = batch.take(chosen[new])
            if len(misjudged := new[claimed.reached(claimed.outputs_at(best["x"][new])) != best["success"][new]]):
                after = tree.map_structure(np.array, after)
                data.put(after, misjudged, self.compiled(name, exact=True)(data.take(given, misjudged), shared))
        return after

    def _advance_all(self, batch: AttackBatch, fixed: LoopState, state: LoopState, advance: Advance) -> None:
        steps, run = 1, self.batch.run
        while len(chosen := np.flatnonzero(~state["done"])[: self.batch.problem.batch_size]) and not run.stopped():
            before, started = data.take(state, chosen), time.perf_counter()
            given = data.take(fixed, chosen), before
            after = self._confirmed("_stretch", batch, chosen, given, {**self.shared, "steps": steps})
            per_step = (time.perf_counter() - started) / max(1, (after["step"] - before["step"]).max())
            if self.attack.backward_passes == 1:
                run.gradient_seconds = min(run.gradient_seconds, per_step / len(chosen) / self.samples)
            steps = int(np.clip(_STRETCH_SECONDS / per_step, 1, 1000))
            data.put(state, chosen, after)
            advance(int(after["done"].sum()))

    def _judge_last_points(self, batch: AttackBatch, fixed: LoopState, state: LoopState, judged: np.ndarray) -> None:
        """The point of the last step needs no gradient, so it is judged by a forward pass."""
        waiting = np.flatnonzero(state["done"] & ~(state["best"]["success"] & self.shared["early"]))
        for start in range(0, len(waiting), self.batch.problem.batch_size):
            chosen = waiting[start : start + self.batch.problem.batch_size]
            given = data.take((fixed, state), chosen)
            data.put(state["best"], chosen, self._confirmed("_finish", batch, chosen, given, self.shared))
            judged[chosen] = True

    # The rest is traced.

    def _context(self, fixed: LoopState, shared: LoopState, step: Tensor) -> StepContext:
        region = self.region.with_arrays(shared["region"]).only(fixed.get("free"))
        own = {name: part for name, part in fixed.items() if name != "free"}
        problem, targeted = self.batch.problem, self.batch.target is not None
        return StepContext(problem, region, shared["settings"], targeted=targeted, step=step, **own)

    def _confiner(self, context: StepContext) -> Callable[[Tensor], Tensor]:
        projects = self.bounded and self.attack.stays_in_ball and not self.attack.draws_from_threat
        return context.region.projector(context.x0) if projects else lambda x: context.region.clip(x, context.x0)

    def _begin(self, inputs: tuple[LoopState, Tensor], shared: LoopState) -> LoopState:
        fixed, outputs = inputs
        context = self._context(fixed, shared, ops.zeros_like(fixed["key"]))
        x, memory = self.attack.start(context)
        score = self._score(context, context.x0, outputs)
        return {"x": self._confiner(context)(x), "memory": memory, "score": score}

    def _score(self, context: StepContext, x: Tensor, outputs: Tensor) -> Tensor:
        return -self.attack.distance(context, x) if self.attack.seeks_nearest else context.harm(outputs)

    def _judge(
        self, context: StepContext, state: LoopState, active: Tensor, differentiate: bool
    ) -> tuple[LossAndGradient, LoopState]:
        """Look at the current point, and keep it if it is the best so far."""
        attack, best = self.attack, state["best"]
        x = context.region.snap(state["x"], context.x0, projected=self.bounded and attack.stays_in_ball)
        seen, score = self._averaged(context, x, state["memory"], differentiate)
        finite = ops.isfinite(rows.total(ops.expand_dims(seen.outputs, -1)))
        success = context.reached(seen.outputs) & finite & seen.acceptable
        if self.bounded and not attack.stays_in_ball:
            success &= context.region.extent(x, context.x0) <= 1 + _BALL_TOLERANCE
        better = (success & ~best["success"]) | ((success == best["success"]) & (score > best["score"]))
        if attack.seeks_nearest:
            better &= success
        if self.keeps_last:
            # Only the ends of runs compete, and the first of them replaces the clean input.
            better = (better | (best["score"] == -math.inf)) & (not differentiate)
        # A point that reaches the goal but is not acceptable must not be returned as a failure.
        better &= active & finite & (success | ~context.reached(seen.outputs))
        variation = state["memory"].get(VARIATION, best["variation"])
        new = {"x": x, "success": success, "score": score, "variation": variation}
        kept = rows.where(better, new, {name: best[name] for name in new})
        if "worst" in best:
            objective = context.problem.objective
            here = objective.statistics(seen.outputs, context.y)
            worse = (objective.badness(here) > objective.badness(best["worst"])) & (active & finite)[:, None]
            kept["worst"] = ops.where(worse, here, best["worst"])
        had, bad = best["had_gradient"], best["bad_gradient"] | (active & ~finite)
        if differentiate:
            strength = sum(rows.total(ops.abs(g) * context.region.radius) for g in tree.flatten(seen.gradient))
            usable = ops.isfinite(strength)
            had, bad = had | (active & usable & (strength > 0)), bad | (active & ~usable)
            cleaned = tree.map_structure(lambda g: ops.where(ops.isfinite(g), g, 0.0), seen.gradient)
            seen = seen._replace(gradient=cleaned)
        elif not attack.backward_passes:
            had |= active & (ops.abs(score - best["last"]) > FLAT * ops.abs(score))
        return seen, {**kept, "had_gradient": had, "bad_gradient": bad, "last": score}

    def _averaged(
        self, context: StepContext, x: Tensor, memory: LoopState, differentiate: bool
    ) -> tuple[LossAndGradient, Tensor]:
        """With the point's score. Of a random model's passes, the outputs are of one that is right, if any is."""

        def one_pass(number: Tensor) -> tuple[LossAndGradient, Tensor]:
            with further_noise(number):
                seen = self.attack.loss_and_gradient(context, x, memory, differentiate)
            return seen, self._score(context, x, seen.outputs)

        if self.samples == 1:
            return one_pass(0)

        def added(state: tuple[Any, ...]) -> tuple[Any, ...]:
            number, outputs, acceptable, sums = state
            seen, score = one_pass(number)
            sums = tree.map_structure(ops.add, sums, (seen.loss, seen.gradient, score))
            outputs = rows.where(context.reached(outputs), seen.outputs, outputs)
            return number + 1, outputs, acceptable & seen.acceptable, sums

        seen, score = one_pass(0)
        acceptable = ops.ones_like(context.key, "bool") & seen.acceptable
        first = ops.ones((), "int32"), seen.outputs, acceptable, (seen.loss, seen.gradient, score)
        _, outputs, acceptable, sums = backend.while_loop(lambda state: state[0] < self.samples, added, first)
        loss, gradient, score = tree.map_structure(lambda total: total / self.samples, sums)
        return LossAndGradient(outputs, loss, gradient, acceptable), score

    def _stretch(self, inputs: tuple[LoopState, LoopState], shared: LoopState) -> LoopState:
        fixed, state = inputs
        confine = self._confiner(self._context(fixed, shared, state["step"]))

        def running(carried: tuple[Tensor, LoopState]) -> Tensor:
            steps, state = carried
            return (steps < shared["steps"]) & (ops.mean(ops.cast(state["done"], "float32")) < _REFILL_SHARE)

        def step(carried: tuple[Tensor, LoopState]) -> tuple[Tensor, LoopState]:
            steps, state = carried
            context, active = self._context(fixed, shared, state["step"]), ~state["done"]
            searching = not self.attack.backward_passes
            with further_noise(steps * self.samples):
                seen, best = self._judge(context, state, active, not searching)
            move = self.attack.step(context, state["x"], seen, state["memory"])
            memory = dict(move.memory)
            if VARIATION in memory:  # it stays with the point of an input that is done
                memory[VARIATION] = ops.where(active, memory[VARIATION], state["memory"][VARIATION])
            return steps + 1, {
                "x": rows.where(active, confine(move.x), state["x"]),
                "memory": memory,
                "best": best,
                "step": state["step"] + ops.cast(active, "int32"),
                "done": state["done"] | move.finished | (best["success"] & shared["early"]),
            }

        return backend.while_loop(running, step, (ops.zeros((), "int32"), state))[1]

    def _finish(self, inputs: tuple[LoopState, LoopState], shared: LoopState) -> LoopState:
        fixed, state = inputs
        return self._judge(self._context(fixed, shared, state["step"]), state, state["done"], False)[1]
