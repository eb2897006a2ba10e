"""JSMA (Papernot et al.): saturate the most salient pair of features, again and again."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import losses, rows
from kerascov._src.core.errors import InputError, one_of, real_number
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.attacks.loop import LossAndGradient, MethodState, Step, StepAttack, StepContext


def best_pair(gain: Tensor, drop: Tensor, domain: Tensor) -> tuple[Tensor, Tensor]:
    """The pair of features in the domain with the largest (Σ gain)(Σ drop), both sums positive.

    Returns a mask of the pair, and whether there is one. The result is exact, yet the d² table is never
    built: with s = gain + drop, no pair scores above ((s_i + s_j) / 2)², so features are tried in order of
    falling s, each against all others, until the rest cannot win.
    """
    size = gain.shape[1]
    gain, drop = (rows.unit(ops.where(domain, part, 0.0)) for part in (gain, drop))
    promise = ops.where(domain, gain + drop, -math.inf)
    feature = ops.arange(size, dtype="int32")

    def open_(state: dict[str, Tensor]) -> Tensor:
        bound = ops.amax(state["promise"], axis=1)
        return ops.any((bound > 0) & (bound * bound * (1 + 1e-5) >= state["score"]))

    def try_feature(state: dict[str, Tensor]) -> dict[str, Tensor]:
        one = losses.predicted(state["promise"])
        valid = ops.amax(state["promise"], axis=1) > -math.inf
        a, b = (ops.expand_dims(losses.pick(part, one), 1) + part for part in (gain, drop))
        is_one = losses.is_class(gain, one)
        scores = ops.where((a > 0) & (b > 0) & domain & ~is_one, a * b, 0.0)
        other, score = losses.predicted(scores), ops.amax(scores, axis=1)
        low, high = ops.minimum(one, other), ops.maximum(one, other)
        earlier = (low < state["low"]) | ((low == state["low"]) & (high < state["high"]))
        better = valid & ((score > state["score"]) | ((score == state["score"]) & earlier))
        kept = {name: state[name] for name in ("score", "low", "high")}
        kept = rows.where(better, {"score": score, "low": low, "high": high}, kept)
        return {**kept, "promise": ops.where(is_one, -math.inf, state["promise"])}

    nothing, first = ops.zeros_like(gain[:, 0]), ops.zeros_like(gain[:, 0], "int32")
    found = backend.while_loop(open_, try_feature, {"promise": promise, "score": nothing, "low": first, "high": first})
    exists = found["score"] > 0
    pair = (feature == ops.expand_dims(found["low"], 1)) | (feature == ops.expand_dims(found["high"], 1))
    return pair & ops.expand_dims(exists, 1), exists


class JSMA(StepAttack):
    """The Jacobian-based saliency map attack (Papernot et al.), which changes few features, each by much.

    Without a target it aims at the runner-up class.

    Args:
        threat: If given, changes stay within it.
        theta: The change to a feature, as a share of its range. Negative values lower features.
        gamma: The largest share of features to change.
        saliency: What ranks the features: the gradients of the "logits", or of the "probabilities", which needs one
            backward pass a step instead of two.

    Example:
        ```python
        kc.attacks.JSMA(gamma=0.1)(model, x, y).flipped.mean()
        ```
    """

    needs_classes = True
    uses_gradients = True  # asked before `backward_passes` can answer
    threat_kind = Threat

    def __init__(
        self,
        threat: Threat | None = None,
        *,
        theta: float = 1.0,
        gamma: float = 0.1,
        saliency: str = "logits",
        space: InputSpace | None = None,
    ) -> None:
        super().__init__(threat, space, optional=True)
        self.theta = real_number("theta", theta, -1, 1)
        self.gamma = real_number("gamma", gamma, 0, 1)
        self.saliency = one_of("saliency", saliency, ("logits", "probabilities"))
        if theta == 0:
            raise InputError("theta cannot be 0. Use 1 to raise features, or -1 to lower them.")

    @property
    def backward_passes(self) -> int:  # type: ignore[override]
        return 2 if self.saliency == "logits" else 1

    def trace_key(self) -> Hashable:
        return self.saliency, self.theta > 0

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        region, features = batch.problem.region(self.limits), batch.x0[0].size
        width = region.high - region.low
        if self.threat is None and not np.isfinite(width).all():
            raise InputError("JSMA needs finite bounds, or a threat.")
        steps = int(self.gamma * features / 2 + 1e-9)
        if steps == 0:
            raise InputError(f"gamma={self.gamma:g} allows less than one pair of the {features} features. Raise it.")
        return {"steps": steps, "change": self.theta * np.where(np.isfinite(width), width, region.radius)}

    def restart_targets(self, batch: AttackBatch) -> Iterator[np.ndarray]:
        others = np.where(np.arange(batch.problem.classes) == batch.y[:, None], -np.inf, batch.outputs)
        yield others.argmax(axis=1).astype(np.int32)

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        room = context.x0 < context.region.high if self.theta > 0 else context.x0 > context.region.low
        return context.x0, {"domain": room & (context.region.radius > 0)}

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        return -losses.soft_margin(outputs, context.aim)

    def loss_and_gradient(
        self, context: StepContext, x: Tensor, memory: MethodState, differentiate: bool
    ) -> LossAndGradient:
        # One unit has the logits (0, z), whose constant half would leave no pair admissible.
        if not differentiate or self.saliency == "probabilities" or context.problem.output_shape[1:] in ((), (1,)):
            seen = super().loss_and_gradient(context, x, memory, differentiate)
            return seen._replace(gradient=(seen.gradient, seen.gradient)) if differentiate else seen
        outputs, pull_back = backend.vjp(context.outputs, x)
        scale = context.problem.loss_scale
        aimed = scale * ops.cast(losses.is_class(outputs, context.aim), "float32")
        return LossAndGradient(outputs, self.loss_of(context, outputs), (pull_back(aimed), pull_back(aimed - scale)))

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        change, flat = context.settings["change"], (-1, math.prod(x.shape[1:]))
        gain, drop = (ops.reshape(gradient * change, flat) for gradient in seen.gradient)
        pair, exists = best_pair(gain, drop, ops.reshape(memory["domain"], flat))
        pair = ops.reshape(pair, (-1, *x.shape[1:]))
        finished = ~exists | (context.step + 1 >= context.settings["steps"])
        return Step(ops.where(pair, x + change, x), {"domain": memory["domain"] & ~pair}, finished)
