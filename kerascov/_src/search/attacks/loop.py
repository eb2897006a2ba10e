"""The one attack loop. Inputs that are done leave the batch, and waiting ones take their places."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.calling import further_noise
from kerascov._src.core import random, rows
from kerascov._src.core.context import Advance, Cost
from kerascov._src.core.errors import NotFinite
from kerascov._src.problem import data
from kerascov._src.problem.threats.base import ContinuousThreat, check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.batch import AttackBatch, BestSoFar
from kerascov._src.search.attacks.method import VARIATION, LossAndGradient, Method, StepContext

# A compiled stretch ends once this share of the batch is done: sooner costs trips to the host, later idle rows.
_REFILL_SHARE = 1 / 16
# It also ends after about this long, so that time limits and Ctrl-C are noticed.
_STRETCH_SECONDS = 1.0
_BALL_TOLERANCE = 1e-6
_BEST = ("x", "success", "score", "variation", "had_gradient", "bad_gradient")

LoopState = dict[str, Any]


class StepAttack(Attack, Method):
    """The base of attacks that take steps. Give `step`, and `start` if the first point is not the clean input.

    Both are written in `keras.ops` and compiled into a loop that projects, judges and counts, so an attack can
    neither exceed its threat nor report a false success. For a search without gradients, set `backward_passes = 0`.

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

    def __init__(self, threat: Any, space: InputSpace | None = None, *, optional: bool = False) -> None:
        super().__init__(threat, space, optional=optional)
        if self.threat is not None and self.uses_gradients:
            check_threat(threat, ContinuousThreat, type(self).__name__)

    @property
    def uses_gradients(self) -> bool:
        return self.backward_passes > 0

    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        found = BestSoFar.untouched(batch)
        early = (batch.stop_early or self.stops_at_success) and not batch.measuring
        aims = list(self.restart_targets(batch))
        if not batch.movable(self.limits).any():
            found.finished[:] = found.had_gradient[:] = True
            advance(len(batch))
            return found
        found.finished[:] = True
        with contextlib.closing(_Loop(self, batch, early)) as loop:
            for run, aim in enumerate(aims):
                settled = early or self.seeks_nearest
                todo = np.flatnonzero(~found.success) if settled else np.arange(len(batch))
                advance((len(batch) - len(todo)) / len(aims))
                if len(todo):
                    loop.run(found, todo, run, aim, lambda done: advance(done / len(aims)))
        return found


class _Loop:
    def __init__(self, attack: StepAttack, batch: AttackBatch, early: bool) -> None:
        self.attack, self.batch = attack, batch
        self.bounded = attack.threat is not None
        self.keeps_last = attack.keeps_last and not early
        self.samples = batch.samples
        # Near the boundary, or under a model's own noise, a success in TF32 could seldom be confirmed.
        self.rounded = backend.uses_tf32() and not attack.seeks_nearest and self.samples == 1
        self.confirmations = 0
        self.region = batch.problem.region(attack.limits)
        self.shared = {"region": self.region.arrays, "settings": attack.settings(batch), "early": early}
        method = type(attack), attack.trace_key(), self.region.key, self.bounded, self.keeps_last
        key = method, batch.problem.key, batch.target is None, self.samples
        self.begin, self.stretch, self.finish = (
            backend.compile(part, batch.problem.model, key=(part.__name__, key))
            for part in (self._begin, self._stretch, self._finish)
        )

    def close(self) -> None:
        """The compiled parts refer back to the loop, which would keep the batch's inputs until a garbage collection."""
        del self.begin, self.stretch, self.finish

    def run(self, found: BestSoFar, todo: np.ndarray, run: int, aim: np.ndarray | None, advance: Advance) -> None:
        """One run on the inputs `todo`, which improves `found` in place."""
        batch = self.batch.take(todo)
        if batch.run.stopped():
            found.finished[todo] = False
            return
        fixed = {
            "x0": batch.x0,
            "other_inputs": batch.other_inputs,
            "y": batch.y,
            "aim": batch.aim if aim is None or batch.target is not None else aim[todo],
            "key": random.keys(batch.seed, batch.indices, f"{self.attack.seed_name} {run}"),
            **batch.freedom,
        }
        state, judged, self.confirmations = None, np.zeros(len(todo), bool), 0
        with batch.run.interruptible():
            self.shared["run"] = run
            pieces = (slice(i, i + batch.problem.batch_size) for i in range(0, len(todo), batch.problem.batch_size))
            begun = data.concatenate([self.begin(data.take((fixed, batch.outputs), i), self.shared) for i in pieces])
            best = {name: getattr(found, name)[todo] for name in _BEST}
            if run == 0 and not self.keeps_last:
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
        for name in _BEST:
            getattr(found, name)[todo] = state["best"][name]
        found.finished[todo] &= judged | (state["best"]["success"] & (not batch.measuring))
        found.attacked[todo] |= state["step"] > 0
        passes, last = int(state["step"].sum()) * self.samples, int(judged.sum()) * self.samples + self.confirmations
        found.cost += Cost(passes + last + len(todo) * self.attack.start_passes, passes * self.attack.backward_passes)

    def _confirmed(
        self, part: backend.Compiled, batch: AttackBatch, chosen: np.ndarray, given: Any, shared: LoopState
    ) -> LoopState:
        """A compiled part in TF32, run again in full precision for inputs whose new best point it misjudged."""
        after = part(given, shared, rounded=self.rounded)
        if not self.rounded:
            return after
        old, best = given[1]["best"], after.get("best", after)
        moved = (best["x"] != old["x"]).reshape(len(chosen), -1).any(axis=1)
        if len(new := np.flatnonzero(moved | (best["success"] != old["success"]))):
            claimed = batch.take(chosen[new])
            self.confirmations += len(new)
            if len(misjudged := new[claimed.reached(claimed.outputs_at(best["x"][new])) != best["success"][new]]):
                after = tree.map_structure(np.array, after)
                data.put(after, misjudged, part(data.take(given, misjudged), shared))
        return after

    def _advance_all(self, batch: AttackBatch, fixed: LoopState, state: LoopState, advance: Advance) -> None:
        steps, run = 1, self.batch.run
        while len(chosen := np.flatnonzero(~state["done"])[: self.batch.problem.batch_size]) and not run.stopped():
            before, started = data.take(state, chosen), time.perf_counter()
            given = data.take(fixed, chosen), before
            after = self._confirmed(self.stretch, batch, chosen, given, {**self.shared, "steps": steps})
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
            data.put(state["best"], chosen, self._confirmed(self.finish, batch, chosen, given, self.shared))
            judged[chosen] = True

    # The rest is traced.

    def _context(self, fixed: LoopState, shared: LoopState, step: Tensor) -> StepContext:
        region = self.region.with_arrays(shared["region"]).only(fixed.get("free"))
        own = {name: part for name, part in fixed.items() if name != "free"}
        return StepContext(
            self.batch.problem,
            region,
            shared["settings"],
            shared["run"],
            self.batch.target is not None,
            step=step,
            **own,
        )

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
        # A nearest success lies within rounding of the boundary, so it is judged by Keras's own arithmetic.
        with backend.fast_kernels(exact=attack.seeks_nearest):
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
        had, bad = best["had_gradient"], best["bad_gradient"] | (active & ~finite)
        if differentiate:
            strength = sum(rows.total(ops.abs(g) * context.region.radius) for g in tree.flatten(seen.gradient))
            usable = ops.isfinite(strength)
            had, bad = had | (active & usable & (strength > 0)), bad | (active & ~usable)
            cleaned = tree.map_structure(lambda g: ops.where(ops.isfinite(g), g, 0.0), seen.gradient)
            seen = seen._replace(gradient=cleaned)
        return seen, {**kept, "had_gradient": had, "bad_gradient": bad}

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
