"""The one attack loop. Inputs that are done leave the batch, and waiting ones take their places."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops, tree

from kerascov import backend
from kerascov.attacks.base import Attack
from kerascov.attacks.batch import Job, Outcome
from kerascov.attacks.method import Look, Method, Scene
from kerascov.backend import Tensor
from kerascov.backend.calling import further_noise
from kerascov.core import random, rows
from kerascov.core.cost import Cost
from kerascov.models import data
from kerascov.runtime.progress import Advance
from kerascov.threats.ball import Region

# A compiled stretch ends once this share of the batch is done: sooner costs trips to the host, later idle rows.
_REFILL_SHARE = 1 / 16
# It also ends after about this long, so that time limits and Ctrl-C are noticed.
_STRETCH_SECONDS = 1.0
_FIRST_STRETCH_STEPS = 10
_BALL_TOLERANCE = 1e-6
_BEST = ("x", "success", "score", "had_gradient", "bad_gradient")

State = dict[str, Any]


class LoopAttack(Attack, Method):
    """An attack whose method runs on the shared loop."""

    def _run(self, job: Job, advance: Advance) -> Outcome:
        found = Outcome.untouched(job)
        early = job.stop_early or self._stops_at_success
        aims = list(self._aims(job))
        if not job.movable(self._limits).any():
            found.finished[:] = found.had_gradient[:] = True
            advance(len(job))
            return found
        found.finished[:] = True
        with contextlib.closing(_Loop(self, job, early)) as loop:
            for run, aim in enumerate(aims):
                settled = early or self._seeks_nearest
                todo = np.flatnonzero(~found.success) if settled else np.arange(len(job))
                advance((len(job) - len(todo)) / len(aims))
                if len(todo):
                    loop.run(found, todo, run, aim, lambda done: advance(done / len(aims)))
        return found


class _Loop:
    def __init__(self, attack: LoopAttack, job: Job, early: bool) -> None:
        self.attack, self.job = attack, job
        self.bounded = attack.threat is not None
        self.keeps_last = attack._keeps_last and not early
        self.samples = job.samples
        self.shared = {
            "region": job.region(attack._limits).arrays,
            "settings": attack._settings(job),
            "early": early,
        }
        method = type(attack), attack._trace_key(), attack._limits.norm, self.bounded, self.keeps_last
        key = method, job.subject.key, job.target is None, self.samples
        self.begin, self.stretch, self.finish = (
            backend.compile(part, job.subject.model, key=(part.__name__, key))
            for part in (self._begin, self._stretch, self._finish)
        )

    def close(self) -> None:
        """The compiled parts refer back to the loop, which would keep the job's inputs until a garbage collection."""
        del self.begin, self.stretch, self.finish

    def run(self, found: Outcome, todo: np.ndarray, run: int, aim: np.ndarray | None, advance: Advance) -> None:
        """One run on the inputs `todo`, which improves `found` in place."""
        job = self.job.take(todo)
        if job.clock.stopped():
            found.finished[todo] = False
            return
        fixed = {
            "x0": job.x0,
            "context": job.context,
            "y": job.y,
            "aim": job.target if job.target is not None else job.y if aim is None else aim[todo],
            "key": random.keys(job.seed, job.indices, f"{type(self.attack).__name__} {run}"),
            **job.freedom,
        }
        state, judged = None, np.zeros(len(todo), bool)
        with job.clock.interruptible():
            self.shared["run"] = run
            pieces = (slice(i, i + job.batch_size) for i in range(0, len(todo), job.batch_size))
            begun = data.concatenate([self.begin(data.take((fixed, job.outputs), i), self.shared) for i in pieces])
            best = {name: getattr(found, name)[todo] for name in _BEST}
            if run == 0 and not self.keeps_last:
                best["score"] = begun["score"]
            flags = {"step": np.zeros(len(todo), np.int32), "done": np.zeros(len(todo), bool)}
            state = tree.map_structure(np.array, {"x": begun["x"], "memory": begun["memory"], "best": best, **flags})
            self._advance_all(fixed, state, advance)
            self._judge_last_points(fixed, state, judged)
        if state is None:
            found.finished[todo] = False
            return
        for name in _BEST:
            getattr(found, name)[todo] = state["best"][name]
        found.finished[todo] &= judged | state["best"]["success"]
        found.attacked[todo] |= state["step"] > 0
        passes, last = int(state["step"].sum()) * self.samples, int(judged.sum()) * self.samples
        found.cost += Cost(passes + last + len(todo) * self.attack._start_passes, passes * self.attack._backward_passes)

    def _advance_all(self, fixed: State, state: State, advance: Advance) -> None:
        steps = _FIRST_STRETCH_STEPS
        while len(batch := np.flatnonzero(~state["done"])[: self.job.batch_size]) and not self.job.clock.stopped():
            before, started = data.take(state, batch), time.perf_counter()
            after = self.stretch((data.take(fixed, batch), before), {**self.shared, "steps": steps})
            per_step = (time.perf_counter() - started) / max(1, (after["step"] - before["step"]).max())
            steps = int(np.clip(_STRETCH_SECONDS / per_step, 1, 1000))
            data.put(state, batch, after)
            advance(int(after["done"].sum()))

    def _judge_last_points(self, fixed: State, state: State, judged: np.ndarray) -> None:
        """The point of the last step needs no gradient, so it is judged by a forward pass."""
        waiting = np.flatnonzero(state["done"] & ~(state["best"]["success"] & self.shared["early"]))
        for start in range(0, len(waiting), self.job.batch_size):
            batch = waiting[start : start + self.job.batch_size]
            data.put(state["best"], batch, self.finish(data.take((fixed, state), batch), self.shared))
            judged[batch] = True

    # The rest is traced.

    def _scene(self, fixed: State, shared: State, step: Tensor) -> Scene:
        region = Region(self.attack._limits.norm, shared["region"]).only(fixed.get("free"))
        own = {name: part for name, part in fixed.items() if name != "free"}
        return Scene(
            self.job.subject, region, shared["settings"], shared["run"], self.job.target is not None, step=step, **own
        )

    def _confiner(self, scene: Scene) -> Callable[[Tensor], Tensor]:
        in_ball = self.bounded and self.attack._stays_in_ball
        return scene.region.projector(scene.x0) if in_ball else lambda x: scene.region.clip(x, scene.x0)

    def _begin(self, inputs: tuple[State, Tensor], shared: State) -> State:
        fixed, outputs = inputs
        scene = self._scene(fixed, shared, ops.zeros_like(fixed["key"]))
        x, memory = self.attack._start(scene)
        score = self._score(scene, scene.x0, outputs)
        return {"x": self._confiner(scene)(x), "memory": memory, "score": score}

    def _score(self, scene: Scene, x: Tensor, outputs: Tensor) -> Tensor:
        return -self.attack._distance(scene, x) if self.attack._seeks_nearest else scene.loss(outputs)

    def _judge(self, scene: Scene, state: State, active: Tensor, differentiate: bool) -> tuple[Look, State]:
        """Look at the current point, and keep it if it is the best so far."""
        attack, best = self.attack, state["best"]
        x = scene.region.snap(state["x"], scene.x0, in_ball=self.bounded and attack._stays_in_ball)
        # A nearest success lies within rounding of the boundary, so it is judged by Keras's own arithmetic.
        with backend.fast_kernels(exact=attack._seeks_nearest):
            look, score = self._look(scene, x, state["memory"], differentiate)
        finite = ops.isfinite(rows.total(ops.expand_dims(look.outputs, -1)))
        success = scene.reached(look.outputs) & finite & look.acceptable
        if self.bounded and not attack._stays_in_ball:
            success &= scene.region.size(x - scene.x0) <= 1 + _BALL_TOLERANCE
        better = (success & ~best["success"]) | ((success == best["success"]) & (score > best["score"]))
        if attack._seeks_nearest:
            better &= success
        if self.keeps_last:
            # Only the ends of runs compete, and the first of them replaces the clean input.
            better = (better | (best["score"] == -math.inf)) & (not differentiate)
        # A point that reaches the goal but is not acceptable must not be returned as a failure.
        better &= active & finite & (success | ~scene.reached(look.outputs))
        kept = {name: best[name] for name in ("x", "success", "score")}
        kept = rows.where(better, {"x": x, "success": success, "score": score}, kept)
        had, bad = best["had_gradient"], best["bad_gradient"] | (active & ~finite)
        if differentiate:
            strength = sum(rows.total(ops.abs(g) * scene.region.radius) for g in tree.flatten(look.gradient))
            usable = ops.isfinite(strength)
            had, bad = had | (active & usable & (strength > 0)), bad | (active & ~usable)
            cleaned = tree.map_structure(lambda g: ops.where(ops.isfinite(g), g, 0.0), look.gradient)
            look = look._replace(gradient=cleaned)
        return look, {**kept, "had_gradient": had, "bad_gradient": bad}

    def _look(self, scene: Scene, x: Tensor, memory: State, differentiate: bool) -> tuple[Look, Tensor]:
        """With the point's score. Of a random model's passes, the outputs are of one that is right, if any is."""

        def one_pass(number: Tensor) -> tuple[Look, Tensor]:
            with further_noise(number):
                look = self.attack._look(scene, x, memory, differentiate)
            return look, self._score(scene, x, look.outputs)

        if self.samples == 1:
            return one_pass(0)

        def added(state: tuple[Any, ...]) -> tuple[Any, ...]:
            number, outputs, acceptable, sums = state
            look, score = one_pass(number)
            sums = tree.map_structure(ops.add, sums, (look.loss, look.gradient, score))
            return (
                number + 1,
                rows.where(scene.reached(outputs), look.outputs, outputs),
                acceptable & look.acceptable,
                sums,
            )

        look, score = one_pass(0)
        acceptable = ops.ones_like(scene.key, "bool") & look.acceptable
        first = ops.ones((), "int32"), look.outputs, acceptable, (look.loss, look.gradient, score)
        _, outputs, acceptable, sums = backend.while_loop(lambda state: state[0] < self.samples, added, first)
        loss, gradient, score = tree.map_structure(lambda total: total / self.samples, sums)
        return Look(outputs, loss, gradient, acceptable), score

    def _stretch(self, inputs: tuple[State, State], shared: State) -> State:
        fixed, state = inputs
        confine = self._confiner(self._scene(fixed, shared, state["step"]))

        def running(carried: tuple[Tensor, State]) -> Tensor:
            steps, state = carried
            return (steps < shared["steps"]) & (ops.mean(ops.cast(state["done"], "float32")) < _REFILL_SHARE)

        def step(carried: tuple[Tensor, State]) -> tuple[Tensor, State]:
            steps, state = carried
            scene, active = self._scene(fixed, shared, state["step"]), ~state["done"]
            searching = not self.attack._backward_passes
            with further_noise(steps * self.samples):
                look, best = self._judge(scene, state, active, not searching)
            move = self.attack._move(scene, state["x"], look, state["memory"])
            return steps + 1, {
                "x": rows.where(active, confine(move.x), state["x"]),
                "memory": move.memory,
                "best": best,
                "step": state["step"] + ops.cast(active, "int32"),
                "done": state["done"] | move.finished | (best["success"] & shared["early"]),
            }

        return backend.while_loop(running, step, (ops.zeros((), "int32"), state))[1]

    def _finish(self, inputs: tuple[State, State], shared: State) -> State:
        fixed, state = inputs
        return self._judge(self._scene(fixed, shared, state["step"]), state, state["done"], False)[1]
