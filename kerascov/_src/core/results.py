"""The base of every result."""

import dataclasses
from typing import Any

import numpy as np


class Result:
    """Gives a `@dataclass(frozen=True, eq=False, repr=False)` a repr that shows arrays by their shape."""

    def __repr__(self) -> str:
        fields = [field.name for field in dataclasses.fields(self) if field.repr]  # type: ignore[arg-type]
        lines = "".join(f"    {name}={_brief(getattr(self, name))},\n" for name in fields)
        return f"{type(self).__name__}(\n{lines})"


def frame_of(columns: dict[str, Any], files: np.ndarray | None) -> Any:
    """A data frame with a row per input, which begins with their files if those are known."""
    import pandas as pd

    return pd.DataFrame(columns if files is None else {"file": files, **columns})


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.dtype == bool:
            return f"<{int(value.sum())} of {value.size} true>"
        return f"<{value.dtype} {value.shape}>"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_brief(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_brief, value)) + "]" if len(value) <= 12 else f"<{len(value)} items>"
    return repr(value)
