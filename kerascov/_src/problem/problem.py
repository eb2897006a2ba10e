"""This model, on this data, under this threat."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor, calling
from kerascov._src.backend.cache import settings_of
from kerascov._src.backend.calling import noise_from
from kerascov._src.core.errors import First, InputError, NotFinite, Remedy, row_number, warn, withhold_unknown_values
from kerascov._src.problem import data, fidelity, logits, padding
from kerascov._src.problem.checks import Trainer, as_tensors, is_black_box, keras_model
from kerascov._src.problem.data import Batch
from kerascov._src.problem.inputs import EMPTY, GAP, WIDE, Encoding, InputLayout, Layout, as_values
from kerascov._src.problem.inspection import LOOKUPS, Inspection, holds_ids, inspect
from kerascov._src.problem.logits import OutputActivations
from kerascov._src.problem.objective import Head
from kerascov._src.problem.padding import Padding
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ContinuousThreat, Region, ThreatModel, mask_by_input, wrong_mask_length
from kerascov._src.problem.threats.promises import check_own_threat
from kerascov._src.problem.threats.space import array_bounds
from kerascov._src.problem.wrappers import Classifier, Wrapper

_FLOAT16_LOSS_SCALE = 64.0
#: The passes that decide whether a random model fails on an input.
FRESH_PASSES = 32


class Problem:
    """A model, its objective, its data and a threat, checked against each other once.

    A public function makes one, and hands it on with the batches that it has checked. `split` divides a batch's inputs
    into the values that the threat may change and all others. `outputs(values, other_inputs)` is then the function to
    trace and differentiate, and `objective` judges what it gives.

    Args:
        model: A Keras model, or a wrapper such as `Classifier`.
        x: Data in any form that `fit` takes, or a `Source`.
        threat: Without one nothing is perturbed, so any inputs do and need no naming.
        gradients: Whether the work needs them, which rules out ids. By default it does under a continuous threat.
        classes_for: The name of a method that needs classes; any other task is then refused.
        in_fit: See the model as `fit` runs it, without a custom `predict_step`.
        encoding: In place of the threat's own.

    Attributes:
        key: Identifies the traced function, for `backend.compile`.
        sample: A few of the inputs.
        warnings: Doubts about the logits, and about whether this is what `predict` computes, for results to carry.
    """

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        threat: ThreatModel | None = None,
        *,
        gradients: bool | None = None,
        classes_for: str = "",
        in_fit: bool = False,
        batch_size: int | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        model = model.judged if isinstance(model, Trainer) else model
        self.spec: Any = model if isinstance(model, Wrapper) else Classifier(model)
        self.model, self.threat = keras_model(model), threat
        self._encoding = encoding or (threat and threat.encoding) or Encoding()
        self._needs_gradients = isinstance(threat, ContinuousThreat) if gradients is None else gradients
        self._in_fit = in_fit and calling.overridden(self.model, "predict_step")
        self.source = x if isinstance(x, Source) else self.read(x, y)
        if threat is not None and data.is_frame(self.source.x):
            threat.check_columns(list(self.source.x.columns))
        first = self.source.first.x
        self.sample, self.batch_size = data.few(first), data.check_batch_size(batch_size, first)

        if threat is None:
            self.inputs: Layout = InputLayout(self.model, self.sample, self.spec.inputs, perturbed=False)
        else:
            self.inputs = self._encoding.layout(self.model, self.sample, self.spec.inputs)
            self.inputs.met |= {EMPTY} if threat.makes_gaps else set()
        self.split, self.join, self.shape = self.inputs.split, self.inputs.join, self.inputs.shape
        settings = settings_of({k: v for k, v in vars(self.spec).items() if k not in ("model", "inputs")})
        self._key = type(self.spec).__name__, settings, self.inputs.key, self._in_fit
        known = backend.memo(self.model, ("inspection", self._key))
        if not known:
            known["inspection"] = inspect(self.spec, self.inputs, self.sample, self._in_fit, classes_for)
        self.inspection: Inspection = known["inspection"]

        head = Head(self.inspection.heads, self.inspection.head, self.inspection.shape)
        self.objective = self.spec.objective(head, self.inspection.logit_source, classes_for)
        self.classes, self.output_shape = self.objective.classes, self.inspection.shape
        if classes_for:
            self.check_classes(classes_for)
        half = any(layer.compute_dtype == "float16" for layer in backend.layers_of(self.model))
        self.loss_scale = _FLOAT16_LOSS_SCALE if half else 1.0
        self.warnings: list[str] = []
        for message in (self.inspection.logit_source.warning, *self.inspection.behaviour.doubts):
            self.doubt(message)
        #: The rule that tells the padding of each perturbed input that has some, by the input's position.
        self.padding: dict[int, Padding] = {}
        if threat is not None:
            self._check_threat(threat, first)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker on Ray binds its own copy of the model, to the sample alone."""
        options = {"gradients": self._needs_gradients, "batch_size": self.batch_size, "encoding": self._encoding}
        return _bound_again, (self.spec, self.sample, self.threat, options, self.padding, self.inputs.met)

    @property
    def key(self) -> tuple[Any, ...]:
        return *self._key, *sorted(self.inputs.met)

    @property
    def has_gradients(self) -> bool:
        return not is_black_box(self.model)

    @functools.cached_property
    def unsaturated(self) -> "Problem | None":
        """For a file whose last softmax or sigmoid rounds to 8 bits, the same problem on the logits before that."""
        twin = getattr(self.model, "logits_of", lambda head: None)(self.inspection.head)
        if twin is None or getattr(self.spec, "from_logits", True):
            return None
        spec = dataclasses.replace(self.spec, model=twin, output=None, from_logits=True)
        return _bound_again(spec, *self.__reduce__()[1][1:])

    def under(self, threat: ThreatModel | None, gradients: bool | None = None) -> "Problem":
        """The same model and data under another threat, which has to check its batches for itself."""
        other = Problem(self.spec, self.source, None, threat, gradients=gradients, batch_size=self.batch_size)
        other.warnings = self.warnings = list(dict.fromkeys(self.warnings + other.warnings))
        return other

    def learn_from(self, other: "Problem") -> None:
        """Take over what other data has shown to a problem on this model, or on a copy of it."""
        self.padding |= other.padding
        self.inputs.met |= other.inputs.met

    def check_classes(self, method: str) -> None:
        if not self.classes:
            raise InputError(
                f"{method} needs classes, one for each input, but this is a Task with output shape "
                f"{self.output_shape}.",
                Remedy(
                    "A Task works with kc.evaluate, kc.audit, kc.harden, FGSM, BIM, PGD, APGD with its default loss, "
                    "the searches and most fuzzers.",
                    "Choose another --method.",
                ),
            )

    def doubt(self, message: str) -> None:
        if message and message not in self.warnings:
            self.warnings.append(message)
            warn(message)

    # The data.

    def read(self, x: Any, y: Any = None, weights: Any = None) -> Source:
        """Further data of the same kind, such as a reference."""
        return Source(self.model, x, y, self._encoding, weights)

    def chunks(self) -> Iterator[Batch]:
        """One pass over the data, checked."""
        self.check_mask()
        return map(self.checked, self.source.chunks())

    def whole(self) -> Batch:
        self.check_mask()
        return self.checked(self.source.whole())

    def names(self, classes: Any = None, inputs: Any = None) -> tuple[Any, Any]:
        """(the names of the classes, those of the inputs): the ones given, or else the data's own."""
        theirs, files = self.source.class_names, self.source.files
        if classes is None and theirs and len(theirs) == self.classes and self.source.first.y is not None:
            classes = theirs
        classes = self.objective.class_names if classes is None else classes
        return classes, files.tolist() if inputs is None and files is not None else inputs

    def checked(self, batch: Batch, skipped: int = 0) -> Batch:
        """Clean inputs held against the threat, with their labels checked and with what may change in each.

        `skipped` rows of a mask per input belong to earlier data.
        """
        if self.threat is not None:
            batch = batch._replace(free=self.free_values(batch.x, skipped + batch.indices))
            self.threat.check_inputs(self.movable_values(batch.x, batch.free), batch.indices)
            if WIDE in self.inputs.met:
                self._check_precision(batch)
        batch = batch if batch.y is None else batch._replace(y=self.objective.labels(batch.y, batch.indices))
        if self.threat is None or (attacked := self.threat.attacked_classes(self.classes)) is None:
            return batch
        free = np.ones((batch.size, *self.shape), bool) if batch.free is None else batch.free
        return batch._replace(free=(free.T & attacked[self.labels(batch)]).T)

    def _check_precision(self, batch: Batch) -> None:
        radius, gaps = self.region().radius, np.spacing(np.abs(self.split(batch.x)[0]))
        if (coarse := (radius > 0) & (gaps > radius / 10) & (True if batch.free is None else batch.free)).any():
            raise InputError(
                f"Values are searched in float32, where those of input {batch.indices[np.argwhere(coarse)[0, 0]]} lie "
                "too far apart for the budget, so changes would be missed. Hold such features still with mask=, or let "
                "the model take them less an offset."
            )

    def free_values(self, x: Any, rows: np.ndarray) -> np.ndarray | None:
        """False at padding, at empty cells and outside these rows of a mask. None if no input has any of those."""
        values, parts = self.split(x)[0], []
        self._find_padding(x)
        if self.padding:
            key = "padding", self.key, tuple(self.padding.items())
            parts.append(backend.compile(lambda rows, _: self.real_features(*rows), self.model, key=key)(self.split(x)))
        if self.inputs.has_gaps:
            parts.append(values != GAP)
        if (mask := self.mask) is not None:
            if len(mask) <= rows.max():
                raise wrong_mask_length(len(mask), f"at least {rows.max() + 1:,}")
            parts.append(np.broadcast_to(mask[rows], values.shape))
        return functools.reduce(np.logical_and, parts) if parts else None

    def movable_values(self, x: Any, free: np.ndarray | None) -> np.ndarray:
        """The values for a check of the bounds, outside which those that cannot change may lie."""
        values = self.split(x)[0]
        if free is None or self.threat is None:
            return values
        low, high = array_bounds(self.threat.space, values.shape[1:])
        return np.where(free, values, np.where(np.isfinite(low), low, np.minimum(values, high)))

    # The threat.

    @property
    def mask(self) -> np.ndarray | None:
        """The threat's mask, if it has a row for each input."""
        return None if self.threat is None else mask_by_input(self.threat, self.shape)

    def check_mask(self) -> None:
        if (mask := self.mask) is not None:
            self.source.check_joinable("mask=")
            if self.source.length not in (None, len(mask)):
                raise wrong_mask_length(len(mask), f"{self.source.length:,}")

    def settled(self, threat: Any) -> Any:
        """A threat with what this model and data have shown of its bounds and of the padding."""
        values = [rule.value for rule in self.padding.values() if rule.value is not None]
        return threat.like(self.threat).padded_with(values[0]) if values else threat.like(self.threat)

    def region(self, threat: Any = None) -> Region:
        """The threat as tensors for this model's inputs, or else a like one, such as that of another budget."""
        threat = self.settled(threat or self.threat)
        region = threat.region(self.shape)
        arrays = dict(region.arrays)
        if self.inputs.unused is not None:
            arrays |= {name: arrays[name] * ~self.inputs.unused for name in ("radius", "free")}
        if self.inputs.integer_type:
            level, ends = arrays.get("level", np.ones_like(region.low)), np.iinfo(self.inputs.integer_type)
            if not np.allclose(level, np.maximum(np.rint(level), 1), rtol=0, atol=1e-3):
                raise InputError(
                    f"The model takes {self.inputs.integer_type}, but levels={threat.levels} gives values that are not "
                    "whole numbers. Leave out levels=: whole numbers are then used."
                )
            low, high = np.ceil(region.low - 1e-3), np.floor(region.high + 1e-3)
            whole = {"level": np.rint(level), "low": np.maximum(low, ends.min), "high": np.minimum(high, ends.max)}
            arrays |= {name: array.astype(np.float32) for name, array in whole.items()}
        rules = list(self.padding.values())
        if len(rules) == 1 and rules[0].value is not None and len(self.shape) > 1:
            arrays["padding"] = np.float32(rules[0].value)
        return region.with_arrays(arrays)

    def _check_threat(self, threat: ThreatModel, x: Any) -> None:
        threat.check_shape(self.shape)
        if threat.moves_pixels:
            others = Remedy(
                "kc.Threat, Occlusion, or Corruptions with names= that leaves out",
                "--threat linf, l2 or occlusion, or --corruptions without",
            )
            self.check_labels_stay(repr(threat), f"Use {others} 'elastic' and 'zoom_blur'.")
        if self.has_gradients and self.inputs.chosen:
            self._check_continuous()
        self._find_padding(x)
        values = self.split(x)[0]
        if threat.for_data(values) is not threat:  # padding may be all that lies outside the usual bounds
            self.threat = threat.for_data(self.movable_values(x, self.free_values(x, np.arange(len(values)))))
        self.threat = self.settled(self.threat)
        check_own_threat(threat, values)

    def check_labels_stay(self, what: str, remedy: str) -> None:
        if self.objective.overlays_input:
            raise InputError(
                f"{what} moves pixels, and the masks would stay behind, so a right answer would count as wrong. "
                f"{remedy}"
            )

    def _check_continuous(self) -> None:
        """Refuse ids, if gradients are needed. Whole numbers that the model computes with are no ids."""
        known, integers = self.inspection, self.inputs.integer_type
        if not integers and not any(isinstance(layer, LOOKUPS) for layer in backend.layers_of(self.model)):
            return
        values, other_inputs = as_tensors(self.split(self.sample))
        if integers and known.takes_floats is None:
            known.takes_floats = self._same_on_floats(self.join(values, other_inputs))
        if not known.has_gradient:
            gradient = backend.value_and_grad(lambda v: (self.logits(v, other_inputs), ()), values)[2]
            known.has_gradient = bool(ops.convert_to_numpy(gradient).any())
        if not known.has_gradient and holds_ids(self.model, self.inputs, self.sample):
            if self._needs_gradients:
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

    def _find_padding(self, x: Any) -> None:
        """Any batch may be the first to have some. A threat's own mask takes the place of what is only inferred."""
        known, has_mask = self.inspection, getattr(self.threat, "mask", None) is not None
        if not self.has_gradients:
            return
        for i in set(self.inputs.chosen) - known.tested_for_padding:
            if not known.padding.get(i) and (suspect := padding.suspected(tree.flatten(x)[i])) and not self.is_random:
                value, rows = suspect
                known.padding[i] = padding.tested_by_model(self.unchecked_logits, data.take(x, rows), i, value)
                known.tested_for_padding.add(i)
        self.padding |= {i: rule for i, rule in known.padding.items() if rule and not (rule.inferred and has_mask)}
        for rule in self.padding.values():
            if rule.inferred:
                self.doubt(
                    f"Steps of {rule.value:g} at the end of the inputs were taken for padding and held still, since "
                    "the model's output jumps when they change. To attack them too, give the threat mask=True. To hold "
                    "them still without this warning, give it a mask with a row per input."
                )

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
        return outputs, self.logits_in(x, outputs, applied)

    def logits_in(self, x: Any, outputs: Any, applied: OutputActivations) -> Tensor:
        """The head's logits, from a pass made under `backend.output_activations_recorded`."""
        return self.inspection.logit_source.logits(self._head(x, outputs), applied)

    def _head(self, x: Any, outputs: Any) -> Tensor:
        return self.spec.head(x, tree.flatten(outputs)[self.inspection.head])

    def real_features(self, values: Tensor, other_inputs: list[Tensor]) -> Tensor:
        """False at the padding in `values`."""
        x = self.join(values, other_inputs)
        return as_values([padding.real_features(self.model, x, i, self.padding.get(i)) for i in self.inputs.chosen])

    def _call(self, x: Any, training: bool = False, floats: bool = False) -> Any:
        floats = floats or bool(self.inspection.takes_floats)
        if self.inputs.integer_type and not floats:
            x = self.inputs.as_integers(x)
        with calling.floats_accepted(self.model) if floats else contextlib.nullcontext():
            if training:
                return calling.as_fit(self.model, x, training=True)
            return backend.call(self.model, x, in_fit=self._in_fit)

    # On arrays, in batches. `first` numbers the rows in errors.

    def predict(self, x: Any) -> np.ndarray:
        """The model's answers, in the form of labels."""
        return self.objective.predicted(self.objective.decision(self.predict_logits(x)))

    def predict_logits(self, x: Any, first: First = 0) -> np.ndarray:
        found = self.unchecked_logits(x, first)
        if not np.isfinite(found).all():
            raise NotFinite(
                f"The model's output {self.inspection.heads[self.inspection.head]!r} is NaN or infinite for input "
                f"{row_number(first, np.argwhere(~np.isfinite(found))[0, 0])}. Check its weights and the data's scale."
            )
        return found

    def unchecked_logits(self, x: Any, first: First = 0) -> np.ndarray:
        """`predict_logits`, which may be NaN. Each batch is held against the model's real output."""
        source, head = self.inspection.logit_source, self.inspection.head
        own_predict = self.inspection.behaviour.needs_comparing and not self._in_fit
        guessed = source.source == "logarithm" and getattr(self.spec, "from_logits", True) is None

        def step(rows: Any, _: Any) -> dict[str, Any]:
            with backend.output_activations_recorded() as applied:
                heads = tree.flatten(self._call(x := self.join(*rows)))
            found, unchanged = source.checked(self._head(x, heads), applied)
            seen = {"logits": found}
            if unchanged is not True:
                seen["unchanged"] = unchanged
            return seen | ({"heads": heads} if own_predict or guessed else {})

        rows, size = self.split(x), self.batch_size
        run = backend.compile(step, self.model, key=("logits", self.key))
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

    def head_outputs(self, x: Any) -> np.ndarray:
        """The judged output as `predict` gives it."""

        def step(rows: Any, _: Any) -> Tensor:
            return ops.cast(self._head(x := self.join(*rows), self._call(x)), "float32")

        run, rows, size = backend.compile(step, self.model, key=("head", self.key)), self.split(x), self.batch_size
        return np.concatenate([run(data.take(rows, slice(i, i + size))) for i in range(0, data.count(x), size)])

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether the head's output changes between passes, as with dropout that stays on in inference."""
        if not self.inspection.behaviour.may_be_random:
            return False
        first = self.unchecked_logits(self.sample)
        with backend.full_precision():  # as those passes are
            tolerance = fidelity.tolerance(self.model, 1e-4) * np.abs(first).max()
        return any(np.abs(self.unchecked_logits(self.sample) - first).max() > tolerance for _ in range(16))

    def fresh_outputs(self, x: Any) -> Iterator[np.ndarray]:
        """`outputs` from each of `FRESH_PASSES` passes."""
        return (self.objective.decision(self.unchecked_logits(x)) for _ in range(FRESH_PASSES))

    def usual_outputs(self, x: Any, first: First = 0) -> np.ndarray:
        """`outputs`; of a random model, their mean over fresh passes."""
        outputs = self.objective.decision(self.predict_logits(x, first))
        return sum(self.fresh_outputs(x), 0 * outputs) / FRESH_PASSES if self.is_random else outputs

    def failure_rate(self, x: Any, y: np.ndarray) -> np.ndarray:
        """The share of fresh passes on which a random model fails on each input."""
        return np.mean([self.objective.failed(outputs, y) for outputs in self.fresh_outputs(x)], axis=0)

    def labels(self, batch: Batch, outputs: np.ndarray | None = None) -> np.ndarray:
        """Those of a checked batch. Without any, the model's own answers stand in."""
        if batch.y is not None:
            return batch.y
        return self.predict(batch.x) if outputs is None else self.objective.predicted(outputs)

    def is_right(self, batch: Batch) -> np.ndarray:
        return ~self.objective.failed(self.usual_outputs(batch.x, batch.indices), batch.y)


def _bound_again(
    spec: Any, sample: Any, threat: Any, options: dict[str, Any], rules: dict[int, Padding], met: set[str]
) -> Problem:
    problem = Problem(spec, sample, None, threat, **options)
    problem.padding, problem.inputs.met = rules, met
    return problem
