"""Training on the cases of a pool that the model finds hardest right now."""

import math
from typing import Any

import keras
import numpy as np
from keras import tree

from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.measure.selection import Selected, check_choice, check_size, parts_of, select
from kerascov._src.problem import data
from kerascov._src.problem.data import is_frame
from kerascov._src.problem.frames import as_columns, check_row_order, in_order_of, with_columns
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.wrappers import Wrapper
from kerascov._src.train.callbacks.periodic import Shield, judged_as, randomness_kept, refuse_bad_data, repeatable


class Selection(keras.callbacks.Callback):
    """Trains on the cases of a pool that the model finds hardest right now.

    It rescores the pool before each epoch, and `mix` spreads the chosen cases over that epoch's batches. If the pool
    cannot be scored, as when training diverges, the last choice stays, with one warning.

    Args:
        cases: The pool, with labels: the result of an attack or a fuzzer, `(x, y)`, or a batched dataset.
        n: How many cases to add to each epoch.
        by: The score, as for `kc.selection.select`.
        strategy: How scores become a choice, as for `kc.selection.select`.
        threat: For "fol"; by default the one that the cases were made under.
        reference: For the surprise scores, the training inputs.
        sections: For "km_st", how many equal parts the range of scores has.
        classifier: A `kc.Classifier`, or a task, around the model, if it needs one.

    Attributes:
        selected: The cases of the current epoch.

    Example:
        ```python
        feed = kc.callbacks.Selection(kc.attacks.PGD(threat)(model, x_train, y_train), n=50)
        model.fit(feed.mix((x_train, y_train)), callbacks=[feed])
        ```
    """

    def __init__(
        self,
        cases: Any,
        n: int,
        by: str = "deep_gini",
        strategy: str | None = None,
        threat: Threat | None = None,
        *,
        reference: Any = None,
        sections: int = 4,
        classifier: Wrapper | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        x, y, _ = parts_of(cases)
        if (readable := repeatable("The pool", x)) is not x:
            cases = x = readable
        self._pool, self._n, self._classifier = cases, whole_number("n", n), classifier
        self._seed = whole_number("seed", seed, 0)
        by, strategy = check_choice(by, strategy)
        if by == "fol":
            threat = check_threat(threat or getattr(cases, "threat", None))
        self._options = {
            "by": by,
            "strategy": strategy,
            "threat": threat,
            "reference": repeatable("reference", reference),
            "sections": whole_number("sections", sections),
            "batch_size": batch_size,
        }
        if (size := data.length(x)) is not None:
            check_size(n, size)
        # Keras reads a batch for its shapes before any callback runs, so there must be cases from the start.
        with randomness_kept():
            self._x, self._cases = x, Source(None, x, y).head(n)[:2]
        self._cases, self._columns = (x[:n] if is_frame(x) else self._cases[0], self._cases[1]), None
        if self._cases[1] is None:
            raise InputError("The pool needs labels to be trained on. Pass (x, y), or a dataset of such pairs.")
        check_size(n, data.count(self._cases[0]))
        self._mixed = self._trained = False
        self._shield = Shield()
        self.selected: Selected | None = None

    def mix(self, train: Any, *, batch_size: int = 32, steps: int | None = None) -> Any:
        """The training data with the chosen cases added to its batches.

        Args:
            train: A batched `tf.data.Dataset`, a `PyDataset`, or `(x, y)`, which is shuffled each epoch.
            batch_size: For `(x, y)`.
            steps: For an endless dataset, `fit`'s `steps_per_epoch`.
        """
        data.check_repeatable("The training data", train)
        self._mixed = True
        if is_frame(self._x) and isinstance(train, tuple) and is_frame(train[0]):
            self._columns = train[0]
            if isinstance(self._pool, tuple):  # it is scored in the model's order too
                self._pool = in_order_of(train[0], self._x), *self._pool[1:]
        if hasattr(train, "cardinality"):
            return self._mix_dataset(train, steps)
        return _Mixed(self, train if data.is_stream(train) else _Shuffled(train, batch_size, self._seed), steps)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._mixed:
            raise InputError("Selection has nothing to feed. Train with model.fit(feed.mix(train), callbacks=[feed]).")
        self._shield, self._trained = Shield(), False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        def choose() -> None:
            model = judged_as(self._classifier, self.model)
            self.selected = select(model, self._pool, self._n, seed=self._seed + epoch, **self._options)
            order = np.random.default_rng([self._seed, epoch]).permutation(self._n)
            self._cases = data.take((self.selected.x, self.selected.y), order)

        if self.model.built:
            with self._shield.around():
                if self._trained or not refuse_bad_data(choose, self.model, self._x):
                    self._shield.attempt(choose, "Selection cannot score its pool, and feeds the cases that it had.")
        self._trained = True

    def _extended(self, batch: tuple[Any, ...], step: int, steps: int) -> tuple[Any, ...]:
        """A NumPy batch with this step's share of the cases."""
        step %= steps
        x, y = data.take(self._cases, slice(step * self._n // steps, (step + 1) * self._n // steps))
        if is_frame(x) and isinstance(batch[0], dict):
            x = as_columns(with_columns(x, batch[0], "the training data has"))
        elif is_frame(x):
            x = np.asarray(in_order_of(self._columns, x))
        extra, given = tree.flatten((x, y)), tree.flatten(batch[:2])
        if len(batch) < 2 or len(given) != len(extra):
            raise InputError("The training data and the pool must both be (x, y), with the same inputs and labels.")
        joined = [np.concatenate([old, _like(new, old)]) for old, new in zip(given, extra, strict=True)]
        weights = tree.map_structure(
            lambda w: np.concatenate([w, np.ones((len(extra[0]), *w.shape[1:]), w.dtype)]), batch[2:]
        )
        return *tree.pack_sequence_as(batch[:2], joined), *weights

    def _mix_dataset(self, train: Any, steps: int | None) -> Any:
        import tensorflow as tf

        if steps is None:
            if int(train.cardinality()) == tf.data.INFINITE_CARDINALITY:
                raise InputError("The dataset is endless. Give mix(train, steps=...) fit's steps_per_epoch.")
            steps = int(train.cardinality()) if int(train.cardinality()) > 0 else sum(1 for _ in train)
        steps, specs = whole_number("steps", steps), tf.nest.flatten(train.element_spec)
        self._extended(next(train.as_numpy_iterator()), 0, 1)  # inside the pipeline an error would lose its type

        def on_host(step: Any, *arrays: np.ndarray) -> list[np.ndarray]:
            batch = tf.nest.pack_sequence_as(train.element_spec, arrays)
            return tf.nest.flatten(self._extended(batch, int(step), steps))

        def extend(step: Any, batch: Any) -> Any:
            arrays = tf.numpy_function(on_host, [step, *tf.nest.flatten(batch)], [spec.dtype for spec in specs])
            shaped = [tf.ensure_shape(a, [None, *spec.shape[1:]]) for a, spec in zip(arrays, specs, strict=True)]
            return tf.nest.pack_sequence_as(train.element_spec, shaped)

        # Cases join after the caller's prefetching, so that none is read ahead of the epoch's choice.
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        return train.enumerate().map(tf.autograph.experimental.do_not_convert(extend)).with_options(options)


def _like(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Pool rows in the form of the training data: class numbers become one-hot rows, or the reverse."""
    have, want = math.prod(new.shape[1:]), math.prod(old.shape[1:])
    if have == 1 < want and old.ndim == 2:
        new = np.eye(want)[new.reshape(-1).astype(int)]
    elif want == 1 < have and new.ndim == 2:
        new = new.argmax(axis=1)
    elif have != want:
        raise InputError(f"The pool has rows of shape {new.shape[1:]}, but the training data {old.shape[1:]}.")
    if old.dtype.kind in "iu" and new.dtype.kind == "f" and (new != np.round(new)).any():
        raise InputError(f"The training data is {old.dtype}, which would round the pool's cases. Cast it to float32.")
    return new.reshape(len(new), *old.shape[1:]).astype(old.dtype)


class _Shuffled(keras.utils.PyDataset):
    def __init__(self, arrays: Any, batch_size: int, seed: int) -> None:
        super().__init__()
        if not isinstance(arrays, tuple):
            raise InputError("mix takes (x, y), a batched tf.data.Dataset or a PyDataset.")
        check_row_order(*data.unpack(arrays))
        self._arrays = tuple(data.as_arrays(part) for part in arrays)
        if any(array.dtype.kind in "OSU" for array in tree.flatten(self._arrays)):
            raise InputError("Keras takes text only from a tf.data.Dataset. Give mix one that has a dict of columns.")
        self._size, self._rng = whole_number("batch_size", batch_size), np.random.default_rng(seed)
        self.on_epoch_end()

    def __len__(self) -> int:
        return math.ceil(len(self._order) / self._size)

    def __getitem__(self, step: int) -> Any:
        return data.take(self._arrays, self._order[step * self._size : (step + 1) * self._size])

    def on_epoch_end(self) -> None:
        self._order = self._rng.permutation(data.count(self._arrays))


class _Mixed(keras.utils.PyDataset):
    def __init__(self, feed: Selection, source: Any, steps: int | None) -> None:
        super().__init__()
        if not isinstance(source, keras.utils.PyDataset):
            raise InputError("mix takes (x, y), a batched tf.data.Dataset or a PyDataset.")
        if steps is None and source.num_batches is None:
            raise InputError("The PyDataset is endless. Give mix(train, steps=...) fit's steps_per_epoch.")
        self._feed, self._source = feed, source
        self._steps = whole_number("steps", steps or source.num_batches)

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, step: int) -> Any:
        batch = tuple(tree.map_structure(np.asarray, part) for part in self._source[step])
        return tree.lists_to_tuples(self._feed._extended(batch, step, self._steps))

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()
