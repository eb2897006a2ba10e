"""The order in which a `tf.data` dataset gives its rows, which only its private steps show."""

from typing import Any


def shuffles(dataset: Any) -> bool:
    """Whether each pass has another order."""
    inputs = dataset._inputs() if hasattr(dataset, "_inputs") else ()
    return bool(getattr(dataset, "_reshuffle_each_iteration", False)) or any(map(shuffles, inputs))


def unshuffled(dataset: Any) -> Any:
    """A dataset of `image_dataset_from_directory`, which shuffles paths and then loads them, in its files' order."""
    if not shuffles(dataset):
        return dataset
    below = unshuffled(dataset._input_dataset)
    if hasattr(dataset, "_map_func"):
        return below.map(dataset._map_func._func, num_parallel_calls=-1)
    return below.batch(dataset._batch_size) if hasattr(dataset, "_batch_size") else below
