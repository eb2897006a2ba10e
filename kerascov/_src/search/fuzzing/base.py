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
from kerascov._src.problem import data, views
from kerascov._src.problem.checks import refuse_black_box
from kerascov._src.problem.cluster import Cluster, check_ray
from kerascov._src.problem.identity import wrapper_settings
from kerascov._src.problem.threats.base import ContinuousThreat, check_threat
from kerascov._src.problem.threats.limits import seen_through
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.context import FuzzContext, Strategy
from kerascov._src.search.fuzzing.findings import Findings
from kerascov._src.search.fuzzing.loop import Loop
from kerascov._src.search.fuzzing.sharding import ShardedLoop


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
        run, name = RunContext(time_limit, seed, verbose), type(self).__name__
        budget = None if budget is None else whole_number("budget", budget, 0)
        cluster = Cluster(ray) if (ray := check_ray(ray)) else None
        if self.uses_gradients:
            refuse_black_box(model, name)
        model = seen_through(model, self.threat, x, self.uses_gradients)
        seeds = data.whole(model, x, y)
        context = self.context(model, seeds, batch_size)
        settings = {
            "method": name,
            **described(self, (Criterion,)),
            "labels": "predicted" if seeds.y is None else "given",
            "restart": bool(restart),
        }
        if stated := wrapper_settings(model):
            settings["classifier"] = stated
        with contextlib.closing(context.found), contextlib.closing(context.pool):
            arguments = self.strategy(context), budget, settings, run
            loop = Loop(*arguments) if cluster is None else ShardedLoop(cluster, self, *arguments)
            findings = loop.finish(None if checkpoint is None else Path(checkpoint))
        for message in self.doubts(findings) if findings.stop_reason != "interrupted" else ():
            warn(message)
        return _presented(findings, model, x)

    def doubts(self, findings: Findings) -> list[str]:
        """Warnings that belong beside this method's result."""
        return []

    def context(self, model: Any, seeds: data.Batch, batch_size: int | None, **known: Any) -> FuzzContext:
        limits = self.threat, self.space, self._relative_limit, batch_size
        return FuzzContext(type(self).__name__, model, seeds, *limits, needs_classes=self.needs_classes, **known)

    @abstractmethod
    def strategy(self, context: FuzzContext) -> Strategy:
        """The method's part of one run."""

    def __repr__(self) -> str:
        shown = {
            name: value for name, value in described(self, (Criterion,)).items() if name != "space" or not self.threat
        }
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in shown.items())})"


def _presented(findings: Findings, model: Any, source: Any) -> Findings:
    shown = {name: views.presented(model, getattr(findings, name), source, findings.seed_index) for name in ("x", "x0")}
    return dataclasses.replace(
        findings, **shown, pool=None if findings.pool is None else _presented(findings.pool, model, source)
    )
