"""Adversarial training as an ordinary `fit`."""

import contextlib
import inspect
import itertools
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from kerascov._src import backend
from kerascov._src.backend import running
from kerascov._src.backend.calling import overridden
from kerascov._src.backend.layers import is_validating, pull_weights
from kerascov._src.core.errors import InputError, one_of, real_number, warn, whole_number
from kerascov._src.core.statistics import class_means, in_turns
from kerascov._src.problem import data
from kerascov._src.problem.checks import as_tensors, keras_model, refuse_black_box
from kerascov._src.problem.data import is_frame
from kerascov._src.problem.frames import check_row_order, in_order_for, in_order_of
from kerascov._src.problem.identity import declaration_of
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import declare
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ContinuousThreat, ThreatModel, check_threat, wrong_mask_length
from kerascov._src.search.certification.reading import check_provable, read
from kerascov._src.train import inner
from kerascov._src.train.balance import ClassLift
from kerascov._src.train.callbacks.periodic import AveragesBetweenEpochs
from kerascov._src.train.monitors import ClassCounts, ClassLogs, CollapseMonitor, held_as
from kerascov._src.train.step import GRADIENT_NORM, AdversarialStep, RateSchedule, Span, steps_of

_SAMPLE = 256
_LIFTED_FALL, _UPDATES_OF_A_LIFT = 0.1, 3000


class AdversarialTraining(AdversarialStep):
    """Trains `model`, in place, on examples made afresh against its current weights in every batch.

    `compile()` with no arguments gives Adam with a warm-up and a cosine decay over the call to `fit`, and cross-entropy
    on the logits, or a task's own loss. `fit` logs `clean_accuracy` and `adversarial_accuracy`; validation attacks
    afresh at the full budget. The loss and compiled metrics describe the attacked batch. Saving the trainer saves the
    plain model.

    Args:
        model: A classifier, a `kc.Classifier`, a `kc.Task` or one of `kc.tasks`. For a task, the accuracies are the
            shares of inputs that pass.
        method: "pgd" (Madry et al.) trains on attacked inputs. "trades" (Zhang et al.) trains on clean ones, and
            penalises the change of output under attack. "fast" (Wong et al.) attacks with one step. "certified" trains
            on interval bounds and makes no attack, and its logs have "certified" in place of "adversarial".
        steps: The steps of the attack in each batch, from a random start; by default 5. If it is left out, and `fit`
            meets the same inputs in three epochs or more, "pgd" and "trades" take one or two steps from each input's
            last perturbation instead. Under a threat that has no gradients, it is the number of random draws, of which
            the worst is taken. Its default is then the threat's `training_draws`.
        step_size: The length of one step, in the units of the threat's `eps`.
        beta: The weight of the penalty in "trades".
        warmup: The share of the run over which the budget rises from 0.
        overshoot: Train at this multiple of the threat's budget.
        restore_best: With validation data, end on the epoch of highest `val_adversarial_gmean`, the geometric mean of
            the classes' accuracies under attack. For a task it is that of highest `val_adversarial_accuracy`.
        averaging: The momentum, such as 0.99, of a moving average of the weights that the default optimizer keeps.
            Validation, checkpoints and the trained model then have the averages.
        lift_classes: For a classifier that is trained already. Each class's loss weighs more for as long as its clean
            accuracy has fallen 10 points further than the rest's, so that hard classes are not given up.

    Attributes:
        stop_reason: "collapse", "catastrophic_overfitting" or "diverged" if the last `fit` met one, else None.

    Example:
        ```python
        trainer = kc.AdversarialTraining(model, threat)
        trainer.compile()
        trainer.fit(x_train, y_train, epochs=2)
        ```
    """

    def __init__(
        self,
        model: Any,
        threat: ThreatModel,
        method: str = "pgd",
        *,
        steps: int | None = None,
        step_size: float | None = None,
        beta: float = 6.0,
        warmup: float = 1 / 3,
        overshoot: float = 1.1,
        restore_best: bool = True,
        averaging: float = 0.0,
        lift_classes: bool = False,
        seed: int = 0,
    ) -> None:
        refuse_black_box(model, "Adversarial training", "weights")
        with backend.native.scope_of(keras_model(model)):
            super().__init__(name="adversarial_training", dtype="float32", autocast=False)
            self.model = keras_model(model)
            self._clean_accuracy = keras.metrics.Mean(name="clean_accuracy")
            self._adversarial_accuracy = keras.metrics.Mean(name=f"{held_as(method)}_accuracy")
        self.method = one_of("method", method, ("pgd", "trades", "fast", "certified"))
        if method == "certified":
            check_provable(model, threat, "Certified training", training=True)
        self._program = None
        self.threat = check_threat(threat, ThreatModel if method == "pgd" else ContinuousThreat, f"method={method!r}")
        if method == "fast" and steps not in (None, 1):
            raise InputError("The fast method takes one step. For more, use method='pgd'.")
        usual = 1 if method == "fast" else 5 if isinstance(threat, ContinuousThreat) else threat.training_draws
        self.steps = whole_number("steps", usual if steps is None else steps)
        eps = max(threat.budget, 1e-30)
        self._size = min(2 / self.steps, 1.25) if step_size is None else real_number("step_size", step_size, 0) / eps
        self._may_remember = method in ("pgd", "trades") and steps is step_size is None and threat.follows_gradients
        self._perturbations = None
        self.beta = real_number("beta", beta, 0)
        self.warmup = real_number("warmup", warmup, 0, 1)
        self.overshoot = real_number("overshoot", overshoot, 0)
        self.restore_best = bool(restore_best)
        self.averaging = real_number("averaging", averaging, 0, 1 - 1e-6)
        self.lift_classes = bool(lift_classes)
        self._lift = None
        self.seed = whole_number("seed", seed, 0)
        self.stop_reason: str | None = None
        declare(self, declaration_of(model))
        self._spec = None if model is self.model else model
        self._schedule = RateSchedule(threat.training_rate)
        self._seen = None
        self._by_class = None  # which hides the metric from Keras, as the trainer is built
        self.built = True

    @property
    def judged(self) -> Any:
        return self._spec or self.model

    def compile(self, optimizer: Any = None, loss: Any = None, **options: Any) -> None:
        half = any(layer.dtype_policy.name == "mixed_float16" for layer in backend.layers_of(self.model))
        if self.threat.calls_python and backend.NAME == "tensorflow":
            if options.get("jit_compile") is True:
                raise InputError(
                    f"XLA cannot compile {self.threat!r}, which calls Python for text, for JPEG or for a function of "
                    "yours. Leave out jit_compile, or leave those corruptions out of the threat."
                )
            options["jit_compile"] = False
        if loss is not None and self.method == "certified":
            raise InputError("Certified training minimises a bound on the task's own loss. Leave out loss=.")
        if self.averaging and optimizer is not None:
            raise InputError("averaging= is for the default optimizer. Give your own use_ema=True instead.")
        with backend.native.scope_of(self.model):
            averages = {"use_ema": True, "ema_momentum": self.averaging} if self.averaging else {}
            clipping = {"global_clipnorm": GRADIENT_NORM} if self.method == "certified" else {}
            optimizer = keras.optimizers.get(optimizer or keras.optimizers.Adam(self._schedule, **averages, **clipping))
            if half and options.get("auto_scale_loss", True) and not hasattr(optimizer, "inner_optimizer"):
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            super().compile(optimizer=optimizer, loss=loss, **options)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self.compiled:
            raise InputError("Call compile() before fit(). With no arguments it gives the default schedule.")
        given = inspect.signature(keras.Model.fit).bind(self, x, y, *args, **kwargs).arguments
        if isinstance(held_out := given.get("validation_data"), tuple | list):
            x_val = held_out[0] if self.threat.encoding else in_order_for(self.model, x, held_out[0])
            y_val = [in_order_of(y, part) for part in held_out[1:2]]
            given["validation_data"] = (self._as_fit_takes(x_val, *y_val), *y_val, *held_out[2:])
        x = self._as_fit_takes(x, y)
        given["x"], sample = self._bind(x, y)
        if self.lift_classes:
            self._lift = self._new_lift(given["x"], y, sample, given.get("steps_per_epoch"))
        for message in self._doubts():
            warn(message)
        epochs = given.get("epochs", 1) - given.get("initial_epoch", 0)
        held_out = given.get("validation_data")
        if held_out is not None and not data.is_one_shot(held_out):
            self._checked_sample(*data.unpack(held_out), first=self._length(x) or 0)
        masks = self._masks(given["x"], *([] if held_out is None else data.unpack(held_out)[:1]))
        given["x"] = inner.annotated(given["x"], self._rows(x, epochs, given.get("steps_per_epoch")), masks[0])
        if held_out is not None and masks[1] is not None:
            given["validation_data"] = (inner.annotated(held_out[0], free=masks[1]), *held_out[1:])
        theirs = given.get("callbacks") or []
        given["callbacks"] = [*self._own_callbacks(sample, theirs), *theirs]
        given["callbacks"].insert(0, Span(self._schedule, steps_of(x, given.get("steps_per_epoch"))))
        # The schedule's span is a constant of the traced step.
        self.train_function = self.test_function = None
        del given["self"]
        try:
            with backend.native.prompt_epochs():
                return super().fit(**given)
        finally:
            self._forget()

    @property
    def non_trainable_variables(self) -> list[Any]:
        """On JAX, only these are carried from step to step."""
        return [*super().non_trainable_variables, *self._own_variables()]

    def _own_variables(self) -> list[Any]:
        return [one.variable for one in (self._perturbations, self._lift) if one]

    def _new_lift(self, x: Any, y: Any, sample: data.Batch, steps: int | None) -> ClassLift:
        problem = self._problem
        with backend.native.scope_of(self.model):
            replicas = backend.native.replicas()
        if not problem.classes or replicas > 1:
            raise InputError("lift_classes is for a classifier on one device. Pass class or sample weights to fit.")
        chunks = [sample] if steps or data.is_one_shot(x) else problem.read(x, y).chunks()
        answers, labels = data.concatenate(
            [(problem.predict(one.x), problem.objective.labels(one.y)) for one in chunks]
        )
        given = class_means(answers == labels, labels, problem.classes)
        return ClassLift(np.nan_to_num(given, nan=np.nanmean(given)), labels, _LIFTED_FALL, _UPDATES_OF_A_LIFT)

    @property
    def metrics(self) -> list[Any]:
        return [*super().metrics, *([self._by_class.metric] if self._by_class else [])]

    def _count_classes(self, classes: int) -> None:
        if classes != (self._by_class.metric.classes if self._by_class else 0):
            with backend.native.scope_of(self.model):
                self._by_class = SimpleNamespace(metric=ClassCounts(classes)) if classes else None

    def _rows(self, x: Any, epochs: int, steps_per_epoch: int | None) -> np.ndarray | None:
        """Begin to remember inputs, if they will return. For arrays, that gives their row numbers."""
        if steps_per_epoch is not None:
            return None
        if (count := data.length(x)) is not None:
            return np.arange(count, dtype=np.int32) if self._remember(count, epochs) else None
        if self._may_remember and not data.is_one_shot(x) and inner.steps_for(1, (), epochs):
            with contextlib.suppress(InputError):  # it may be endless; `fit` says what else is wrong with it
                if (known := inner.recurring_inputs(self._problem, x)) is not None:
                    self._remember(len(known), epochs, known)
        return None

    def _masks(self, *parts: Any) -> list[Any]:
        """A mask per input, cut into the rows of the training and the validation data; else None for each."""
        if (mask := self._problem.mask) is None:
            return [None] * len(parts)
        return [mask[rows] for rows in mask_rows(len(mask), *map(self._length, parts))]

    def _length(self, x: Any) -> int | None:
        return Source(self.model, x).length

    def _remember(self, count: int, visits: float, known: np.ndarray | None = None) -> bool:
        shape = self._region.radius.shape
        steps = self._may_remember and inner.steps_for(count, shape, visits)
        self._perturbations = inner.PerturbationCache(count, shape, steps, known) if steps else None
        return self._perturbations is not None

    def _forget(self) -> None:
        if self._own_variables():
            pull_weights(self)
            self._perturbations = self._lift = self.train_function = self.test_function = None

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not is_validating(kwargs):
            x = self._prepared(x, y)
        return super().evaluate(x, y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._as_fit_takes(x), *args, **kwargs)

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(self._prepared(x, y), y, *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self._prepared(x, y), y, *args, **kwargs)

    def _prepared(self, x: Any, y: Any) -> Any:
        x = self._bind(self._as_fit_takes(x, y), y)[0]
        return inner.annotated(x, free=self._masks(x)[0])

    def _as_fit_takes(self, x: Any, y: Any = None) -> Any:
        """Keras takes a frame by position, and no array of strings."""
        if is_frame(x):
            self.threat.check_columns(list(x.columns))
        check_row_order(x, y)
        if data.is_stream(x) or not any(is_frame(a) or _holds_text(a) for a in keras.tree.flatten(x)):
            return x
        x = Source(self.model, x, None, self.threat.encoding).whole().x
        return keras.tree.map_structure(lambda array: as_tensors(array) if array.dtype.hasobject else array, x)

    def save(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_weights(*args, **kwargs)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.export(*args, **kwargs)

    def _doubts(self) -> list[str]:
        doubts = []
        if not self.loss and len(self._problem.inspection.heads) > 1:
            doubts.append(
                "Only the judged head is trained, so the model's other outputs may get worse. To train them too, use "
                "kc.AdversarialTraining and compile it with the model's own losses."
            )
        if overridden(self.model, "predict_step"):
            doubts.append(
                "The model is trained and validated without its predict_step, as in its own fit. If that step changes "
                "the inputs, move the change into call. kc.evaluate scores the model with it."
            )
        return doubts

    def _own_callbacks(self, first: data.Batch, theirs: Any) -> list[Any]:
        rows = np.unique(np.linspace(0, first.size - 1, _SAMPLE).astype(int))
        if self._problem.classes:
            rows = np.sort(in_turns(first.y)[:_SAMPLE])
        sample = first.take(rows).renumbered()
        watched = Problem(self._problem.spec, sample.x, None, self.threat)
        watched.learn_from(self._problem)
        monitor = CollapseMonitor(watched, sample, self.restore_best, self.seed)
        swapping = any(isinstance(callback, keras.callbacks.SwapEMAWeights) for callback in theirs)
        logs = [ClassLogs(self._by_class.metric)] if self._by_class else []
        return [*logs, monitor] if swapping else [*logs, monitor, AveragesBetweenEpochs()]

    def _bind(self, x: Any, y: Any) -> tuple[Any, data.Batch]:
        """Check the data and learn the model's head from it. Returns x, unconsumed, and its first rows."""
        source = x
        if data.is_one_shot(x):
            source = list(itertools.islice(x, 1))
            x, source = (batch for batch in itertools.chain(source, x)), iter(source)
        return x, self._checked_sample(source, y)

    def _checked_sample(self, x: Any, y: Any, first: int = 0) -> data.Batch:
        """`first` is the row of a mask per input at which this data begins."""
        if isinstance(x, keras.utils.PyDataset):
            x = iter([x[step] for step in range(min(x.num_batches or 8, 8))])
        elif hasattr(x, "cardinality"):
            x = x.take(8)
        source = Source(self.model, x, y, self.threat.encoding)
        if source.first.y is None:
            raise InputError("Adversarial training needs labels. Pass y, or a dataset of (x, y).")
        problem = Problem(self.judged, source.first.x, None, self.threat.for_training(), in_fit=True)
        before, sample = self._seen, None
        for chunk in source.chunks():
            checked = problem.checked(chunk, first)
            sample = sample or checked
        if before is not None and before.inspection is problem.inspection:
            problem.learn_from(before)
        self._seen, self._region = problem, problem.region(self.threat)
        self._count_classes(problem.classes)
        if self.method == "certified":
            self._program = read(problem, running.operand_bits())
        if before is not None and (before.inspection is not problem.inspection or before.key != problem.key):
            self.train_function = self.test_function = self.predict_function = None  # the model or the data changed
        return sample  # type: ignore[return-value]


def mask_rows(rows: int, *lengths: int | None) -> list[slice]:
    """In training, a mask per input has the rows of the training data, and then those of the validation data."""
    if None in lengths:
        raise InputError("In training, a mask with a row per input needs the data as arrays, not as a dataset.")
    ends = np.cumsum([0, *lengths]).tolist()
    if ends[-1] != rows:
        both = f"{ends[1]:,} to train on and then {ends[-1] - ends[1]:,} to judge on"
        raise wrong_mask_length(rows, both if len(lengths) > 1 else f"{ends[-1]:,}")
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def _holds_text(part: Any) -> bool:
    """A string of a list of them, or an array or a Series."""
    return isinstance(part, str) or getattr(getattr(part, "dtype", None), "kind", "") in ("O", "U", "S")
