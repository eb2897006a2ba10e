"""What all the units of a study share: the data, the models, and the means to train them."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from kerascov._src.backend.layers import seed_generators
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.problem.checks import conform, keras_model
from kerascov._src.problem.clone import copy_of, untrained
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.wrappers import Classifier

Pair = tuple[np.ndarray, np.ndarray]
Weights = list[np.ndarray]

_LEARNING_RATE = 1e-3
_VALUES_PER_FIT = 1 << 25
_STEPS_PER_CALL = 32  # a small model otherwise spends a third of its time between steps


@dataclass(eq=False)
class StudyContext:
    """`models` holds trained models, which are never changed, and functions that build untrained ones."""

    train: Pair
    test: Pair
    threat: Threat
    models: dict[str, Any]
    criteria: list[Criterion]
    size: Any
    filter: Any = None
    beside: Any = None  # the table of the same study on another data set
    _kept: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "beside": None, "_kept": {}}

    @property
    def colour(self) -> bool:
        shape = self.train[0].shape[1:]
        return len(shape) == 3 and shape[0 if self.threat.space.data_format == "channels_first" else 2] == 3

    def is_trained(self, name: str) -> bool:
        return isinstance(self.models[name], keras.Layer | Classifier)

    def kept(self, key: Any, make: Callable[[], Any]) -> Any:
        """Units swap weights in and out of a few long-lived objects, so that nothing is traced twice."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def model(self, name: str, weights: Weights | None = None, role: str = "tested") -> Any:
        """The working copy of a model. Two that are needed at once must differ in `role`."""

        def make() -> Any:
            source = self.models[name]
            return copy_of(source, self._sample(source)) if self.is_trained(name) else self._built(name, 0)

        model = self.kept((name, role), make)
        if weights is not None:
            keras_model(model).set_weights(weights)
        return model

    def initial_weights(self, name: str, seed: int) -> Weights:
        return keras_model(self._built(name, seed)).get_weights()

    def fit(self, name: str, weights: Weights, examples: Pair, epochs: int, seed: int) -> Any:
        """The working copy, trained from `weights` with a new Adam. The result depends on the arguments alone."""
        (model,) = self.fit_by_stages(name, weights, [examples], seed, epochs)
        return model

    def fit_by_stages(
        self,
        name: str,
        weights: Weights,
        stages: Iterable[Pair],
        seed: int,
        epochs: int = 1,
        optimizer_state: Weights | None = None,
    ) -> Iterator[Any]:
        """One run of training, which yields the working copy after its `epochs` on each stage's examples."""
        model, rng = self.model(name, weights), np.random.default_rng(seed)
        learner = self._learner(name)
        learner.start_from(optimizer_state)
        reseed(model, rng)
        for x, y in stages:
            size = min(self.size.batch_size, len(y))
            order = np.concatenate([rng.permutation(len(y)) for _ in range(epochs)])
            order = np.resize(order, -(-len(order) // size) * size)  # whole batches, and so one trace
            rows = max(_VALUES_PER_FIT // x[0].size // size, 1) * size
            for start in range(0, len(order), rows):
                part = order[start : start + rows]
                learner.fit(x[part], y[part], batch_size=size, shuffle=False, verbose=0)
            yield model

    def optimizer_state(self, name: str) -> Weights:
        """As the last training of that model left it."""
        return [variable.numpy() for variable in self._learner(name).optimizer.variables]

    def _learner(self, name: str) -> "_Learner":
        model = self.model(name)
        return self.kept((name, "learner"), lambda: _Learner(Problem(model, self._sample(model))))

    def _sample(self, model: Any) -> Any:
        return conform(keras_model(model), self.train[0][:8])

    def _built(self, name: str, seed: int) -> Any:
        source = self.models[name]
        with _seeded(seed):
            if not self.is_trained(name):
                model = source()
                if isinstance(model, keras.Layer) and not model.built:
                    model(self.train[0][:1])
                return model
            model = untrained(source, self._sample(source))
        return dataclasses.replace(source, model=model) if isinstance(source, Classifier) else model


def reseed(model: Any, rng: np.random.Generator) -> None:
    """Dropout must not depend on the units that ran before."""
    for generator in seed_generators(keras_model(model)):
        generator.state.assign(np.array([rng.integers(2**31), 0], generator.state.dtype))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras draws its initialisers' seeds from Python's generator, which is the caller's."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


class _Learner(keras.Model):
    """Trains any classifier on its logits, whatever it was compiled with."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(name="learner", dtype="float32", autocast=False)
        self.network, self._problem, self.built = problem.model, problem, True
        optimizer = keras.optimizers.Adam(_LEARNING_RATE)
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if problem.loss_scale > 1 else optimizer
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compile(optimizer, loss, steps_per_execution=_STEPS_PER_CALL)
        optimizer.build(self.trainable_variables)
        self._unused = tuple(variable.numpy() for variable in optimizer.variables)

    def call(self, x: Any, training: bool = False) -> Any:
        return self._problem.forward(x, training)[1]

    def start_from(self, optimizer_state: Weights | None) -> None:
        for variable, value in zip(self.optimizer.variables, optimizer_state or self._unused, strict=True):
            variable.assign(value)
