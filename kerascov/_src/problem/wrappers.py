"""How to judge a model, where that cannot be inferred. A wrapper goes wherever a model does."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from kerascov._src.backend import Tensor
from kerascov._src.backend.calling import Call
from kerascov._src.core.errors import InputError, real_number
from kerascov._src.core.identity import described
from kerascov._src.problem import logits
from kerascov._src.problem.logits import LogitSource, OutputActivations, PlainOutput
from kerascov._src.problem.objective import Classification, Head, Objective, TaskObjective
from kerascov._src.problem.recipe import declared


class Wrapper:
    """The base of `Classifier`, `Task` and those of `kc.tasks`, which are frozen dataclasses with these fields."""

    model: Any
    output: Any
    inputs: Any
    #: That of its objective, for a caller that has no data yet.
    metric: ClassVar[str] = ""

    def head(self, x: Any, output: Tensor) -> Tensor:
        """What is judged, from the model's inputs and its chosen output."""
        return output

    def logit_source(self, output: Tensor, applied: OutputActivations, calls: list[Call], method: str) -> LogitSource:
        """How to read the head, from one eager pass. `method` names the caller, if it needs classes."""
        return PlainOutput()

    def objective(self, head: Head, source: LogitSource, method: str) -> Objective:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Classifier(Wrapper):
    """Says how to judge a classifier, where that cannot be inferred. Pass it in place of the model.

    Args:
        output: The name or position of the output to judge, if the model has several.
        inputs: The name or position of the input to change, if there are several. With a list of them, a threat applies
            to their features flattened and joined in that order.
        threshold: For two classes: class 1 is predicted when its probability is above this. A model that
            kerascov hardened keeps the threshold that it was hardened at; for any other, the default is 0.5.
        from_logits: Whether the output holds logits rather than probabilities. By default this is inferred.

    Example:
        ```python
        both = keras.Model(model.inputs[0], {"label": model.outputs[0], "features": model.layers[1].output})
        kc.selection.margin(kc.Classifier(both, output="label"), x)
        ```
    """

    model: Any
    _: KW_ONLY
    output: str | int | None = None
    inputs: str | int | Sequence[str | int] | None = None
    threshold: float | None = None
    from_logits: bool | None = None

    def __post_init__(self) -> None:
        if self.threshold is None and isinstance(carried := declared(self.model).threshold_for(self.output), float):
            object.__setattr__(self, "threshold", carried)
        if self.threshold is not None and not 0 < real_number("threshold", self.threshold) < 1:
            raise InputError(f"threshold is a probability strictly between 0 and 1; got {self.threshold}.")

    def identity(self) -> dict[str, Any]:
        """Equal in another process, so that a checkpoint can be matched to it."""
        return described(self)

    def logit_source(self, output: Tensor, applied: OutputActivations, calls: list[Call], method: str) -> LogitSource:
        return logits.find(output, applied, calls, self.from_logits, method)

    def objective(self, head: Head, source: LogitSource, method: str) -> Objective:
        return Classification(head, self.threshold, method)


@dataclass(frozen=True, eq=False)
class Task(Wrapper):
    """Says what counts as a failure, for a model that none of `kc.tasks` describes. Pass it in place of the model.

    Both functions take `(y_true, y_pred)`, are written in `keras.ops`, and give one value per input.

    Args:
        loss: What attacks maximise, and training minimises.
        failure: True where the prediction is unacceptable. "Accuracy" is the share that does not fail.
        output: The name or position of the output to judge, if the model has several.
        inputs: The input or inputs to change, as for `kc.Classifier`.

    Example:
        ```python
        def drift(y_true, y_pred):
            return keras.ops.sum(keras.ops.abs(y_pred - y_true), axis=1)

        task = kc.Task(model, loss=drift, failure=lambda y_true, y_pred: drift(y_true, y_pred) > 0.5)
        kc.attacks.PGD(threat)(task, x, model.predict(x)).success.mean()
        ```
    """

    model: Any
    _: KW_ONLY
    loss: Callable[[Any, Any], Any]
    failure: Callable[[Any, Any], Any]
    output: str | int | None = None
    inputs: str | int | Sequence[str | int] | None = None

    def objective(self, head: Head, source: LogitSource, method: str) -> Objective:
        return TaskObjective(head, self)
