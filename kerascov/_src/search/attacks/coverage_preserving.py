"""An adaptive attack on coverage as a detector: failing inputs that add nothing to a suite's coverage."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.errors import InputError, real_number, whole_number
from kerascov._src.measure.coverage.criteria import KMNC, NBC, NC, SNAC, TKNP
from kerascov._src.measure.coverage.tracker import Tracker
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.attacks.loop import LossAndGradient, MethodState, Step, StepAttack, StepContext

_ENOUGH_MARGIN = 0.1
_OPEN = np.float32(1e30)


class CoveragePreservingPGD(StepAttack):
    """PGD with a penalty on new coverage. It succeeds where the model fails and the tracker gains nothing.

    It tests whether coverage would notice an attack. Compare its success rate with that of plain `PGD`.

    Args:
        tracker: A `kc.coverage.Tracker` whose suite includes the inputs to attack. It is not changed. Under TKNP, a
            finding must keep its clean input's own pattern.
        steps: How many steps each run takes.
        weights: The penalty's weight in each run; a run takes only the inputs still unbroken.

    Example:
        ```python
        tracker = kc.coverage.Tracker(model, "nc").update(x)
        kc.attacks.CoveragePreservingPGD(threat, tracker, steps=20)(model, x, y).flipped.mean()
        ```
    """

    needs_classes = True
    start_passes = 1

    def __init__(
        self, threat: Threat, tracker: Tracker, steps: int = 100, *, weights: Sequence[float] = (0.1, 1, 10, 100)
    ) -> None:
        super().__init__(threat)
        if not isinstance(tracker, Tracker):
            raise InputError(f"tracker must be a kc.coverage.Tracker that has seen the suite; got {tracker!r}.")
        for criterion in tracker.criteria:
            if not criterion.compiled or (criterion.items_per_neuron is None and type(criterion) is not TKNP):
                raise InputError(f"The attack needs criteria over neurons, such as NC or KMNC; not {criterion!r}.")
        if not len(weights):
            raise InputError("weights must hold at least one number.")
        self._tracker = tracker
        self.steps = whole_number("steps", steps)
        self.weights = tuple(real_number("weights", weight, 0) for weight in weights)

    def check(self, batch: AttackBatch) -> None:
        super().check(batch)
        if keras_model(self._tracker.model) is not batch.problem.model:
            raise InputError("The tracker measures another model. Build it on the model to attack.")
        x = batch.problem.join(batch.x0, batch.other_inputs)
        self._suite = self._tracker.bind(x)
        if any(gain.any() for gain in self._tracker.gain(x).values()):
            raise InputError("The tracker's suite must include the inputs to attack. Call tracker.update(x) first.")

    def trace_key(self) -> Any:
        return self._suite.views, tuple((type(c), repr(c)) for c in self._suite.criteria.values())

    def restart_targets(self, batch: AttackBatch) -> Iterator[None]:
        return iter([None] * len(self.weights))

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        suite, by_criterion = self._suite, {}
        for name, criterion in suite.criteria.items():
            reference, own = suite.references.get(suite.view_of[name]), {}
            if reference is not None and not criterion.needs_scaled:
                own["span"] = np.maximum(reference.high - reference.low, 1e-6)
            if "covered" in suite.states[name]:
                own["covered"] = suite.states[name]["covered"]
                own |= _harmless(criterion, own["covered"], suite.fitted.get(name))
            by_criterion[name] = own
        settings = {"steps": self.steps, "weights": np.array(self.weights, "float32")}
        return settings | {"criteria": by_criterion, "fitted": suite.compiled_fitted}

    def _read(self, context: StepContext, x: Tensor) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """(outputs, each criterion's neuron values, its profile)."""
        suite = self._suite
        outputs, reading = self._tracker.probe.watch(lambda: context.outputs(x), suite.views)
        neurons = {name: suite.neurons(reading, name) for name in suite.criteria}
        values = {name: n.scaled if suite.criteria[name].needs_scaled else n.values for name, n in neurons.items()}
        frozen = {name: ops.stop_gradient(tensor) for name, tensor in reading.items()}
        return outputs, values, suite.observe(frozen, context.settings["fitted"])

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        _, values, profiles = self._read(context, context.x0)
        return context.x0, {"values": values, "profiles": profiles}

    def loss_and_gradient(
        self, context: StepContext, x: Tensor, memory: MethodState, differentiate: bool
    ) -> LossAndGradient:
        weight, scale = ops.take(context.settings["weights"], context.run), context.problem.loss_scale

        def objective(x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            outputs, values, profiles = self._read(context, x)
            penalty, harmless = 0.0, True
            for name, own in context.settings["criteria"].items():
                clean, clean_profile = memory["values"][name], memory["profiles"][name]
                penalty += _penalty(own, values[name], clean, clean_profile)
                harmless = _adds_nothing(own, profiles[name], clean_profile) & harmless
            lead = ops.minimum(context.margin(outputs), _ENOUGH_MARGIN)
            return scale * (lead - weight * penalty), (outputs, harmless)

        loss, seen, gradient = backend.value_and_grad(objective, x) if differentiate else (*objective(x), ())
        return LossAndGradient(seen[0], loss, gradient, acceptable=seen[1])

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        steps = context.settings["steps"]
        move = 2.5 / ops.cast(steps, "float32") * context.region.ascent(seen.gradient)
        return Step(x + move, memory, context.step + 1 >= steps)


def _harmless(criterion: Any, covered: np.ndarray, fitted: Any) -> dict[str, np.ndarray]:
    """The interval in which each neuron adds nothing; for KMNC, one for each section it may start in."""
    kind = type(criterion)
    if kind in (NC, SNAC):
        limit = criterion.threshold if kind is NC else fitted["high"]
        return {"lower": np.full(len(covered), -_OPEN), "upper": np.where(covered, _OPEN, limit)}
    if kind is NBC:
        below, above = covered.reshape(-1, 2).T
        return {"lower": np.where(below, -_OPEN, fitted["low"]), "upper": np.where(above, _OPEN, fitted["high"])}
    if kind is not KMNC:
        return {}
    k, low, high = criterion.sections, fitted["low"][:, None], fitted["high"][:, None]
    gaps, section = ~covered.reshape(-1, k), np.arange(k)
    before = np.maximum.accumulate(np.where(gaps, section, -1), axis=1)
    after = np.minimum.accumulate(np.where(gaps, section, k)[:, ::-1], axis=1)[:, ::-1]
    # Beyond the range there is no section to hit.
    lower = np.where((before < 0) | (low == high), -_OPEN, low + (before + 1) * (high - low) / k)
    upper = np.where((after == k) | (low == high), _OPEN, low + after * (high - low) / k)
    return {"section_lower": lower.ravel(), "section_upper": upper.ravel()}


def _penalty(own: dict[str, Tensor], values: Tensor, clean: Tensor, clean_profile: Tensor) -> Tensor:
    span = own.get("span", 1.0)
    if "section_lower" in own:
        inside, section = clean_profile >= 0, ops.maximum(clean_profile, 0)
        lower = ops.where(inside, ops.take(own["section_lower"], section), -_OPEN)
        upper = ops.where(inside, ops.take(own["section_upper"], section), _OPEN)
    elif "lower" in own:
        lower, upper = own["lower"], own["upper"]
    else:
        return ops.mean(ops.square((values - clean) / span), axis=1)
    return rows.total((ops.relu(values - upper) + ops.relu(lower - values)) / span)


def _adds_nothing(own: dict[str, Tensor], profile: Tensor, clean_profile: Tensor) -> Tensor:
    if "covered" not in own:
        return ops.all(ops.sort(profile, axis=1) == ops.sort(clean_profile, axis=1), axis=1)
    if "bool" in str(profile.dtype):
        return ~ops.any(ops.reshape(profile, (-1, own["covered"].shape[0])) & ~own["covered"], axis=1)
    return ops.all((profile < 0) | ops.take(own["covered"], ops.maximum(profile, 0)), axis=1)
