"""The model under test, bound to its head, its perturbed inputs and its objective."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor, predicting
from kerascov._src.backend.calling import Pass, noise_from
from kerascov._src.backend.recording import recording
from kerascov._src.backend.snapshot import settings_of
from kerascov._src.core.errors import First, InputError, NotFinite, Remedy, row_number, warn, withhold_unknown_values
from kerascov._src.problem import data, fidelity, logits, padding, precision
from kerascov._src.problem.checks import as_tensors, check_stateless, explained, is_black_box, keras_model, position
from kerascov._src.problem.inputs import as_values
from kerascov._src.problem.logits import LogitSource, OutputActivations
from kerascov._src.problem.objective import Head
from kerascov._src.problem.padding import Padding
from kerascov._src.problem.views import View, layout_of
from kerascov._src.problem.wrappers import Classifier, Wrapper

_FLOAT16_LOSS_SCALE = 64.0
_LOOKUPS = keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.CategoryEncoding, keras.layers.Hashing
#: The passes that decide whether a random model fails on an input.
FRESH_PASSES = 32


@dataclass(eq=False)
class Inspection:
    """What a few passes showed of a model. It is kept until the model is edited."""

    heads: list[str]
    head: int
    shape: tuple[Any, ...]
    logit_source: LogitSource
    behaviour: fidelity.Behaviour
    padding: dict[int, Padding | None]
    tested_for_padding: set[int] = field(default_factory=set)
    takes_floats: bool | None = None
    has_gradient: bool = False


class BoundModel:
    """What attacks, fuzzers and scores see of a model, or of a wrapper such as `Classifier`.

    `split` divides a batch as `InputLayout` does. `outputs(values, other_inputs)` is then the function to trace and
    differentiate, and `objective` judges what it gives.

    Args:
        sample: A checked batch, such as `models.data` yields.
        perturbed: If false, nothing will be perturbed, so any inputs do and need no naming.
        classes_for: The name of a method that needs classes; any other task is then refused.
        in_fit: See the model as `fit` runs it, without a custom `predict_step`.

    Attributes:
        key: Identifies the traced function, for `backend.compile`.
        padding: How the padding of each perturbed input that has some is told, by the input's position.
        warnings: Doubts about the logits, and about whether this is what `predict` computes, for results to carry.
    """

    def __init__(
        self, model: Any, sample: Any, *, perturbed: bool = True, classes_for: str = "", in_fit: bool = False
    ) -> None:
        self.spec = model if isinstance(model, Wrapper) else Classifier(model)
        self.model, self._sample = keras_model(model), data.few(sample)
        self._in_fit = in_fit and predicting.overridden(self.model, "predict_step")
        self.inputs = layout_of(self.model, self._sample, self.spec.inputs, perturbed)
        self.split, self.join, self.shape = self.inputs.split, self.inputs.join, self.inputs.shape
        settings = settings_of({k: v for k, v in vars(self.spec).items() if k not in ("model", "inputs")}, ())
        self.key: tuple[Any, ...] = type(self.spec).__name__, settings, self.inputs.key, self._in_fit

        known = backend.memo(self.model, ("bound", self.key))
        if not known:
            known["inspection"] = self._inspect(classes_for)
        self.inspection: Inspection = known["inspection"]
        head = Head(self.inspection.heads, self.inspection.head, self.inspection.shape)
        self.objective = self.spec.objective(head, self.inspection.logit_source, classes_for)
        if classes_for and not self.objective.classes:
            raise needs_classes(classes_for, self.inspection.shape)
        self.classes, self.output_shape = self.objective.classes, self.inspection.shape
        half = any(layer.compute_dtype == "float16" for layer in backend.layers_of(self.model))
        self.loss_scale = _FLOAT16_LOSS_SCALE if half else 1.0
        self.warnings: list[str] = []
        for message in (self.inspection.logit_source.warning, *self.inspection.behaviour.doubts):
            self.doubt(message)
        examined = perturbed and not is_black_box(self.model) and self.inputs.chosen
        if examined:
            self._check_continuous()
        self.padding = self._find_padding(sample) if examined else {}

    def doubt(self, message: str) -> None:
        if message and message not in self.warnings:
            self.warnings.append(message)
            warn(message)

    # On tensors.

    def outputs(self, values: Tensor, other_inputs: list[Tensor]) -> Tensor:
        """What the objective judges: decision logits, or a task's output."""
        return self.objective.decision(self.logits(values, other_inputs))

    def logits(self, values: Tensor, other_inputs: list[Tensor]) -> Tensor:
        """The model's own logits, (inputs, classes): their softmax is its probabilities."""
        return self.forward(self.join(values, other_inputs))[1]

    def forward(self, x: Any, training: bool = False) -> tuple[Any, Tensor]:
        """(all of the model's outputs, the head's logits) from one pass."""
        with backend.output_activations_recorded() as applied:
            outputs = self._call(x, training)
        return outputs, self.logits_in(outputs, applied)

    def logits_in(self, outputs: Any, applied: OutputActivations) -> Tensor:
        """The head's logits, from a pass made under `backend.output_activations_recorded`."""
        head = tree.flatten(outputs)[self.inspection.head]
        return self.inspection.logit_source.logits(head, applied)

    def real_features(self, values: Tensor, other_inputs: list[Tensor], rules: dict[int, Padding]) -> Tensor:
        """False at the padding in `values`, by these rules of `padding`."""
        x = self.join(values, other_inputs)
        return as_values([padding.real_features(self.model, x, i, rules.get(i)) for i in self.inputs.chosen])

    def _call(self, x: Any, training: bool = False, floats: bool = False) -> Any:
        floats = floats or bool(self.inspection.takes_floats)
        if self.inputs.integer_type and not floats:
            x = self.inputs.as_integers(x)
        with predicting.floats_accepted(self.model) if floats else contextlib.nullcontext():
            if training:
                return predicting.as_fit(self.model, x, training=True)
            return backend.call(self.model, x, in_fit=self._in_fit)

    # On arrays, in batches. `first` numbers the rows in errors.

    def predict(self, x: Any, batch_size: int | None = None) -> np.ndarray:
        """The model's answers, in the form of labels."""
        return self.objective.predicted(self.objective.decision(self.predict_logits(x, batch_size)))

    def predict_logits(self, x: Any, batch_size: int | None = None, first: First = 0) -> np.ndarray:
        found = self.unchecked_logits(x, batch_size, first)
        if not np.isfinite(found).all():
            raise NotFinite(
                f"The model's output {self.inspection.heads[self.inspection.head]!r} is NaN or infinite for input "
                f"{row_number(first, np.argwhere(~np.isfinite(found))[0, 0])}. Check its weights and the data's scale."
            )
        return found

    def unchecked_logits(self, x: Any, batch_size: int | None = None, first: First = 0) -> np.ndarray:
        """`predict_logits`, which may be NaN. Each batch is held against the model's real output."""
        source, head = self.inspection.logit_source, self.inspection.head
        own_predict = self.inspection.behaviour.needs_comparing and not self._in_fit
        guessed = source.source == "logarithm" and getattr(self.spec, "from_logits", True) is None

        def step(rows: Any, _: Any) -> dict[str, Any]:
            with backend.output_activations_recorded() as applied:
                heads = tree.flatten(self._call(self.join(*rows)))
            seen = {"logits": self.logits_in(heads, applied)}
            if (unchanged := source.checked(heads[head], applied)[1]) is not True:
                seen["unchanged"] = unchanged
            return seen | ({"heads": heads} if own_predict or guessed else {})

        run = backend.compile(step, self.model, key=("logits", self.key))
        rows, size = self.split(x), data.check_batch_size(batch_size, x)
        try:
            seen = data.concatenate([run(data.take(rows, slice(i, i + size))) for i in range(0, data.count(x), size)])
        except Exception as error:
            withhold_unknown_values(error)
            raise
        if "unchanged" in seen and (~seen["unchanged"] & np.isfinite(seen["logits"]).all(axis=1)).any():
            self.doubt(logits.unrecovered())
        if guessed:
            logits.check_probabilities(seen["heads"][head], first)
        for start in range(0, data.count(x) * own_predict, size):
            part, heads = data.take((x, seen["heads"]), slice(start, start + size))
            self.doubt(fidelity.compare_with_predict(self.model, part, fidelity.as_arrays(heads))[0])
        return seen["logits"]

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether the head's output changes between passes, as with dropout that stays on in inference."""
        if not self.inspection.behaviour.may_be_random:
            return False
        first = self.unchecked_logits(self._sample)
        with backend.full_precision():  # as those passes are
            tolerance = precision.tolerance(self.model, 1e-4) * np.abs(first).max()
        return any(np.abs(self.unchecked_logits(self._sample) - first).max() > tolerance for _ in range(16))

    def fresh_outputs(self, x: Any, batch_size: int | None = None) -> Iterator[np.ndarray]:
        """`outputs` from each of `FRESH_PASSES` passes."""
        return (self.objective.decision(self.unchecked_logits(x, batch_size)) for _ in range(FRESH_PASSES))

    def usual_outputs(self, x: Any, batch_size: int | None = None, first: First = 0) -> np.ndarray:
        """`outputs`; of a random model, their mean over fresh passes."""
        outputs = self.objective.decision(self.predict_logits(x, batch_size, first))
        return sum(self.fresh_outputs(x, batch_size), 0 * outputs) / FRESH_PASSES if self.is_random else outputs

    def failure_rate(self, x: Any, y: np.ndarray, batch_size: int | None = None) -> np.ndarray:
        """The share of fresh passes on which a random model fails on each input."""
        return np.mean([self.objective.failed(outputs, y) for outputs in self.fresh_outputs(x, batch_size)], axis=0)

    # Finding out what the model is.

    @backend.full_precision()
    def _inspect(self, method: str) -> Inspection:
        check_stateless(self.model)
        with noise_from(0):
            sample, scope = self._sample, Pass()
        with explained(sample), backend.output_activations_recorded() as applied, recording(self.model) as calls:
            outputs = backend.call(self.model, as_tensors(sample), in_fit=self._in_fit, scope=scope)
        behaviour = fidelity.examine(self.model, sample, None if self._in_fit else (outputs, scope))
        paths, heads = zip(*tree.flatten_with_path(outputs), strict=True)
        names = ["/".join(map(str, path)) or "output" for path in paths]
        if not isinstance(outputs, dict) and len(getattr(self.model, "output_names", ())) == len(heads):
            names = list(self.model.output_names)
        head = position("output", self.spec.output, names)
        shape, source = (None, *heads[head].shape[1:]), self.spec.logit_source(heads[head], applied, calls, method)
        if isinstance(self.spec, Classifier) and is_black_box(self.model):
            source = self.model.logit_source(heads[head], head, self.spec.from_logits, source)
        if isinstance(self.spec, Classifier) and self.spec.from_logits is None:
            logits.check_not_regression(self.model, source, shape, method)
        numbers = [i for i in self.inputs.chosen if tree.flatten(sample)[i].dtype.kind in "fiu"]
        masks = {i: padding.masked(self.model, sample, calls, i) for i in numbers}
        return Inspection(names, head, shape, source, behaviour, masks)

    def _check_continuous(self) -> None:
        """Refuse ids, unless a view admits them. Whole numbers that the model computes with are no ids."""
        known, integers = self.inspection, self.inputs.integer_type
        if not integers and not any(isinstance(layer, _LOOKUPS) for layer in backend.layers_of(self.model)):
            return
        values, other_inputs = as_tensors(self.split(self._sample))
        if integers and known.takes_floats is None:
            known.takes_floats = self._same_on_floats(self.join(values, other_inputs))
        if not known.has_gradient:
            gradient = backend.value_and_grad(lambda v: (self.logits(v, other_inputs), ()), values)[2]
            known.has_gradient = bool(ops.convert_to_numpy(gradient).any())
        if not known.has_gradient and self._holds_ids():
            if not isinstance(self.spec.inputs, View):
                raise self.inputs.not_continuous(self.inputs.names[self.inputs.chosen[0]])
            self.inputs.integer_type = integers or "int32"

    @backend.full_precision()
    def _same_on_floats(self, x: Any) -> bool:
        with noise_from(0):
            expected = fidelity.as_arrays(self._call(x))
            try:
                return fidelity.same(self.model, expected, fidelity.as_arrays(self._call(x, floats=True)))
            except Exception:  # it does arithmetic that only integers have
                return False

    def _holds_ids(self) -> bool:
        """Whether values without a gradient go into a lookup as they are, or are whole numbers but no image."""
        arrays = [tree.flatten(self._sample)[i] for i in self.inputs.chosen]
        with recording(self.model) as calls:
            backend.call(self.model, as_tensors(self._sample))
        looked_up = [call.inputs[:1] for outer in calls for call in outer.walk() if isinstance(call.layer, _LOOKUPS)]
        sizes = {ids.size for ids in fidelity.as_arrays(looked_up)}
        if any(array.size in sizes and array.ndim < 4 and (array == np.round(array)).all() for array in arrays):
            return True
        return self.inputs.integer_type not in (None, "uint8", "uint16") and arrays[0].ndim < 4

    def _find_padding(self, x: Any) -> dict[int, Padding]:
        known = self.inspection
        for i in set(self.inputs.chosen) - known.tested_for_padding:
            if not known.padding.get(i) and (suspect := padding.suspected(tree.flatten(x)[i])) and not self.is_random:
                value, rows = suspect
                known.padding[i] = padding.tested_by_model(self.unchecked_logits, data.take(x, rows), i, value)
                known.tested_for_padding.add(i)
        return {i: rule for i, rule in known.padding.items() if rule}


def needs_classes(method: str, shape: tuple[Any, ...]) -> InputError:
    return InputError(
        f"{method} needs classes, one for each input, but this is a Task with output shape {shape}.",
        Remedy(
            "A Task works with kc.evaluate, kc.audit, kc.harden, FGSM, BIM, PGD, APGD with its default loss, the "
            "searches and most fuzzers.",
            "Choose another --method.",
        ),
    )
