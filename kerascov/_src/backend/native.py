"""Picks the implementation for the running Keras backend."""

import importlib
from typing import Any, TypeAlias

import keras

Tensor: TypeAlias = Any

NAME: str = keras.backend.backend()
if NAME not in ("tensorflow", "jax"):
    raise RuntimeError(
        f"kerascov runs on Keras's tensorflow and jax backends, not on {NAME!r}. Set KERAS_BACKEND=tensorflow "
        "before importing keras; a .keras file loads on any backend."
    )

native: Any = importlib.import_module(f"{__package__}.on_{NAME}")
