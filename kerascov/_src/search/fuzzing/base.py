"""What every fuzzer has in common: its limits and how it is called."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from kerascov._src.core.context import RunContext
from kerascov._src.core.errors import InputError, warn, whole_number
from kerascov._src.core.identity import described
from kerascov._src.core.storage import PathLike
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.problem import data
from kerascov._src.problem.checks import refuse_black_box
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.identity import wrapper_settings
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ContinuousThreat, check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.context import FuzzContext, Strategy
from kerascov._src.search.fuzzing.findings import Findings
from kerascov._src.search.fuzzing.loop import Loop, ShardedLoop


class Fuzzer(ABC):
    """The base of all fuzzers. To write your own, give `MutationFuzzer` a mutator, or derive and give `strategy`.

    Args:
        threat: Every candidate is projected into it, around the seed that it descends from.
        space: Without a threat, the `kc.InputSpace` of the inputs. By default their values run from 0 to 1.

    Example:
        ```python
        fuzzer: kc.fuzzing.Fuzzer = kc.fuzzing.RandomNoise(threat)  # every fuzzer is called in this way
        findings = fuzzer(model, x, y, budget=500)
        print(len(findings), findings.seeds)
        ```
    """

    # Without a threat, the L2 limit as a share of the seed's norm; None leaves only the bounds.
    _relative_limit: float | None = None

    #: The kind of threat that the fuzzer can work under. Most need one that candidates can be projected onto.
    threat_kind: ClassVar[type] = ContinuousThreat
    #: Whether it follows the model's gradients, which rules out a black box, and ids as inputs.
    uses_gradients: ClassVar[bool] = False
    #: Whether it is only for models that give each input one class.
    needs_classes: ClassVar[bool] = False

    def __init__(self, threat: Any = None, *, space: InputSpace | None = None) -> None:
        self.threat = None if threat is None else check_threat(threat, self.threat_kind, type(self).__name__)
        if space is not None and not isinstance(space, InputSpace):
            raise InputError(f"space must be a kc.InputSpace; got {space!r}.")
        if space is not None and threat is not None:
            raise InputError("Give a threat or space=, not both: a threat has a space of its own.")
        self.space = self.threat.space if self.threat else space or InputSpace()

    def __call__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        budget: int | None = None,
        time_limit: float | None = None,
        restart: bool = False,
        seed: int = 0,
        batch_size: int | None = None,
        checkpoint: PathLike | None = None,
        ray: str | None = None,
        verbose: bool = True,
    ) -> Findings:
        """Search around the seeds `x` for inputs that the model gets wrong. Ctrl-C keeps what was found.

        Args:
            budget: The most candidates to try, shared evenly by the correctly classified seeds. If it is too small for
                them all, a random subset is fuzzed. By default, the method's usual number per seed.
            time_limit: Seconds after which no new round starts.
            restart: Start a seed afresh when its search ends early, so that the whole budget is spent.
            checkpoint: A file that is written every minute and on stopping. The same call resumes from it.

        Returns:
            The `Findings`.
        """
        budget = None if budget is None else whole_number("budget", budget, 0)
        run = RunContext(time_limit, seed, verbose, connected(ray))
        problem = self.problem(model, x, y, batch_size)
        return _presented(self.fuzz(problem, problem.whole(), run, budget, restart, checkpoint), problem.source)

    def problem(self, model: Any, x: Any, y: Any = None, batch_size: int | None = None) -> Problem:
        """Without a threat, it holds the seeds to the bounds alone."""
        name, limits = type(self).__name__, self.threat or Threat(0, space=self.space)
        if self.uses_gradients:
            refuse_black_box(model, name)
        method = name if self.needs_classes else ""
        return Problem(model, x, y, limits, gradients=self.uses_gradients, classes_for=method, batch_size=batch_size)

    def fuzz(
        self,
        problem: Problem,
        seeds: data.Batch,
        run: RunContext,
        budget: int | None = None,
        restart: bool = False,
        checkpoint: PathLike | None = None,
    ) -> Findings:
        """The call, on checked seeds. Cases come back as the model takes them."""
        context = self.context(problem, seeds)
        settings = {
            "method": context.name,
            **described(self, (Criterion,)),
            "labels": "predicted" if seeds.y is None else "given",
            "restart": bool(restart),
        }
        if stated := wrapper_settings(problem.spec):
            settings["classifier"] = stated
        with contextlib.closing(context.found), contextlib.closing(context.pool):
            arguments = self.strategy(context), budget, settings, run
            loop = Loop(*arguments) if run.cluster is None else ShardedLoop(self, *arguments)
            findings = loop.finish(None if checkpoint is None else Path(checkpoint))
        for message in self.doubts(findings) if findings.stop_reason != "interrupted" else ():
            warn(message)
        return findings

    def doubts(self, findings: Findings) -> list[str]:
        """Warnings that belong beside this method's result."""
        return []

    def context(self, problem: Problem, seeds: data.Batch, **known: Any) -> FuzzContext:
        return FuzzContext(type(self).__name__, problem, seeds, self.threat, self._relative_limit, **known)

    @abstractmethod
    def strategy(self, context: FuzzContext) -> Strategy:
        """The method's part of one run."""

    def __repr__(self) -> str:
        shown = {
            name: value for name, value in described(self, (Criterion,)).items() if name != "space" or not self.threat
        }
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in shown.items())})"


def _presented(findings: Findings, source: Source) -> Findings:
    shown = {name: source.presented(getattr(findings, name), findings.seed_index) for name in ("x", "x0")}
    pool = None if findings.pool is None else _presented(findings.pool, source)
    return dataclasses.replace(findings, **shown, pool=pool)
