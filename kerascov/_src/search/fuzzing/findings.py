"""What a fuzzer returns."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from keras import tree

from kerascov._src.core import storage
from kerascov._src.core.context import Cost
from kerascov._src.core.errors import InputError, real_number, warn, whole_number
from kerascov._src.core.results import Result, frame_of
from kerascov._src.problem import data
from kerascov._src.problem.threats.lp import Threat, threat_config
from kerascov._src.problem.threats.space import InputSpace, array_bounds, space_config

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_KIND, _VERSION = "fuzzing findings", 3
_PER_CASE = ("x", "y", "x0", "seed_index", "predicted", "l2", "linf", "changes")


class Pictures:
    """Converts inputs of one shape to (n, height, width, channels), RGB in [0, 1], and back."""

    def __init__(self, space: InputSpace, shape: tuple[int, ...], method: str) -> None:
        self._space, self._input_shape = space, shape
        channels = shape[0 if space.data_format == "channels_first" else -1] if len(shape) == 3 else 1
        if len(shape) not in (2, 3) or channels > 4:
            raise InputError(
                f"{method} needs images, but each input has shape {shape}. For channels-first images pass "
                "space=kc.InputSpace(data_format='channels_first'). For other data, use FOLFuzz, DLFuzz, "
                "ADAPT or a MutationFuzzer with a mutator of your own."
            )
        self._low, high = np.array(array_bounds(space, shape), "float32")
        self._width = np.where(high > self._low, high - self._low, 1)
        self.shape: tuple[int, ...] = space.to_images(self._low[None]).shape[1:]

    def of(self, x: np.ndarray) -> np.ndarray:
        return self._space.to_images(x)

    def inputs(self, images: np.ndarray) -> np.ndarray:
        if len(self._input_shape) == 2:
            return self._low + images[..., 0] * self._width
        return self._space.from_images(images)


@dataclass(frozen=True, eq=False, repr=False)
class Findings(Result):
    """Distinct inputs that the model gets wrong, ordered by seed. Large arrays are mapped from disk.

    Attributes:
        x: The cases, in the form that the model takes. Under a `Table`, seeds in a frame give a frame.
        y: The label of each case's seed.
        x0: The seed that each case descends from.
        seed_index: That seed's position in the data given.
        predicted: The model's answer for each case.
        l2: The Euclidean distance from the seed, in the units of the bounds. A category or an edit counts as 1.
        linf: The largest change of one value, in the same units.
        changes: What made each case from its seed, in words, such as "rotation 12.5°, then contrast ×0.800". It is
            empty if that was not recorded.
        tried: How many candidates the run made.
        seeds: How many were "given"; left out as "misclassified", "duplicate" or "disputed" (DeepXplore's models
            already disagreed); "fuzzed"; and of those "failing" and "unmoved" (no candidate differed).
        stop_reason: "budget", "exhausted" (every search ended first), "time_limit" or "interrupted".
        cost: Passes through the model under test, and through DeepXplore's other models.
        extra_passes: Those through CAGFuzz's "generator" networks and its feature "extractor".
        coverage: For a coverage-guided method, the criterion's value "before" and "after".
        pool: For a method that mutates, the cases that it kept for their coverage.
        settings: The method and its arguments.
        threat: The fuzzer's, or None if it kept to limits of its own. A file holds only a `kc.Threat`.
    """

    x: Any
    y: np.ndarray
    x0: Any
    seed_index: np.ndarray
    predicted: np.ndarray
    l2: np.ndarray
    linf: np.ndarray
    tried: int
    seeds: dict[str, int]
    stop_reason: str
    cost: Cost
    extra_passes: dict[str, int]
    coverage: dict[str, float]
    settings: dict[str, Any]
    space: InputSpace = field(repr=False)
    pool: "Findings | None" = field(default=None, repr=False)
    threat: Any = None
    changes: np.ndarray = field(default_factory=lambda: np.zeros(0, object), repr=False)

    def __post_init__(self) -> None:
        changes = self.changes if len(self.changes) == len(self.y) else np.full(len(self.y), "")
        object.__setattr__(self, "changes", np.asarray(changes).astype(object, copy=False))

    @property
    def labels(self) -> str:
        """ "given", or "predicted" if the model's clean predictions stood in."""
        return self.settings["labels"]

    def __len__(self) -> int:
        return len(self.y)

    def to_frame(self) -> "pd.DataFrame":
        columns = {name: getattr(self, name) for name in _PER_CASE if name not in ("x", "x0")}
        return frame_of({name: a.ravel() if a.size == len(a) else list(a) for name, a in columns.items()}, None)

    def split(self, share: float = 0.65, seed: int = 0) -> tuple["Findings", "Findings"]:
        """Two parts, pools included, that have no root seed in common. The first has `share` of the roots.

        The fields that describe the run, such as `cost` and `seeds`, stay those of the whole.
        """
        roots = np.union1d(self.seed_index, self.seed_index if self.pool is None else self.pool.seed_index)
        roots = np.random.default_rng(whole_number("seed", seed, 0)).permutation(roots)
        count = round(real_number("share", share, 0, 1) * len(roots))
        return self._of_roots(roots[:count]), self._of_roots(roots[count:])

    def plot(self, n: int = 10) -> "Figure":
        """A gallery of `n` cases, from seeds spread over the run, under their seeds and over the change."""
        from kerascov._src.core.plots import gallery

        first = np.unique(self.seed_index, return_index=True)[1]
        if not len(first):
            raise InputError("There are no cases to plot.")
        rows = first[np.linspace(0, len(first) - 1, min(whole_number("n", n), len(first))).astype(int)]
        seeds, cases = self._images(rows)
        change = cases - seeds
        change = 0.5 + change / (2 * np.abs(change).max(axis=(1, 2, 3), keepdims=True) + 1e-12)
        captions = {
            "seed": [f"class {y}" if y.ndim == 0 else "" for y in self.y[rows]],
            "case": [f"read as {c}" if c.ndim == 0 else "" for c in self.predicted[rows]],
            "change": [f"L2 {d:.3g}" for d in self.l2[rows]],
        }
        return gallery({"seed": seeds, "case": cases, "change": change}, captions)

    def to_png(self, folder: storage.PathLike) -> Path:
        """Write one PNG per case and `index.csv`, whose path is returned.

        The column "exact" is false where rounding to 8 bits changed the case, which may then no longer
        fail. Fuzzing under `Threat(..., levels=256)` makes every file exact.
        """
        from kerascov._src.core.plots import picture

        index = Path(folder) / "index.csv"
        names, exact = [f"{i:06d}.png" for i in range(len(self))], []
        if Path(folder).is_file() or any(Path(folder, name).exists() for name in (index.name, *names)):
            raise InputError(f"{folder} is a file or already holds an export. Name a new folder.")
        for i, name in enumerate(names):
            image = self._images(np.array([i]))[1][0]
            exact.append(bool(np.abs(image * 255 - np.rint(image * 255)).max() < 0.01))
            with storage.atomic(index.with_name(name)) as draft:
                picture(image).save(draft)
        storage.save_table(index, {"file": names, **self.to_frame().to_dict("list"), "exact": exact})
        if not all(exact):
            warn(
                f"Rounding to 8 bits changed {exact.count(False)} of {len(self)} cases, so their files may "
                "not fool the model. Fuzz with kc.Threat(..., levels=256) for files that do."
            )
        return index

    def save(self, path: storage.PathLike) -> None:
        """Write everything to one `.npz` file."""
        large: dict[str, np.ndarray] = {}
        nest = self._stored("", large)
        storage.save_nest(path, _KIND, _VERSION, nest, **large)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Findings":
        """Read a file of `save`."""
        nest, large = storage.load_nest(path, _KIND, _VERSION)
        large |= {name: a.astype(object) for name, a in large.items() if a.dtype.kind == "U"}  # as Keras takes them

        def rebuild(fields: dict[str, Any]) -> "Findings":
            arrays = {name: tree.map_structure(large.__getitem__, fields[name]) for name in _PER_CASE if name in fields}
            if layout := fields.pop("frame", None):
                arrays |= {name: _as_frame(arrays[name], **layout) for name in ("x", "x0")}
            pool = fields["pool"] and rebuild(fields["pool"])
            space = InputSpace(**fields["space"])
            threat = fields.get("threat") and Threat(**fields["threat"], space=space)
            objects = {"cost": Cost(*fields["cost"]), "space": space, "pool": pool, "threat": threat}
            return cls(**{**fields, **arrays, **objects})

        return rebuild(nest)

    def _stored(self, prefix: str, large: dict[str, np.ndarray]) -> dict[str, Any]:
        fields = dict(vars(self), cost=dataclasses.astuple(self.cost), space=space_config(self.space))
        fields["threat"] = self.threat and threat_config(self.threat)
        if data.is_frame(self.x):
            fields["frame"] = {"columns": list(self.x.columns), "types": list(map(str, self.x.dtypes))}
            for name in ("x", "x0"):
                frame = getattr(self, name)
                fields[name] = [np.asarray(frame.index), *(np.asarray(column) for _, column in frame.items())]
        for name in _PER_CASE:
            leaves = tree.flatten(fields[name])
            keys = [f"{prefix}{name}{f'.{i}' if len(leaves) > 1 else ''}" for i in range(len(leaves))]
            large.update({key: a.astype(str) if a.dtype.hasobject else a for key, a in zip(keys, leaves, strict=True)})
            fields[name] = tree.pack_sequence_as(fields[name], keys)
        return dict(fields, pool=None if self.pool is None else self.pool._stored("pool.", large))

    def _of_roots(self, roots: np.ndarray) -> "Findings":
        rows = np.isin(self.seed_index, roots)
        parts = {name: data.take(getattr(self, name), rows) for name in _PER_CASE}
        return dataclasses.replace(self, **parts, pool=None if self.pool is None else self.pool._of_roots(roots))

    def _images(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(seeds, cases) as pictures. Of several inputs, the one that was changed."""
        pairs = list(zip(*(tree.flatten(data.take(part, rows)) for part in (self.x0, self.x)), strict=True))
        seeds, cases = next((pair for pair in pairs if not np.array_equal(*pair)), pairs[0])
        pictures = Pictures(self.space, cases.shape[1:], "A gallery or a PNG")
        return pictures.of(seeds), pictures.of(cases)


def _as_frame(arrays: list[np.ndarray], columns: list[Any], types: list[str]) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(dict(zip(columns, arrays[1:], strict=True)), index=arrays[0])
    kinds = {name: "object" if kind == "str" else kind for name, kind in zip(columns, types, strict=True)}
    return frame.astype(kinds).infer_objects()
