"""What a model's weights do not say about its use: how files become its inputs, and where its classes part."""

import dataclasses
import json
import weakref
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerascov._src.core.errors import InputError

_VERSION = 1
_IN_ARCHIVE, _IN_EXPORT = "kerascov.json", "assets.extra/kerascov.json"
_MOST_BYTES = 1 << 24


@dataclass(frozen=True)
class Recipe:
    """The model gets `(value × scale − mean) / std`. A part that is None played no role, and so is not known.

    Attributes:
        white: The value of white in the data that `scale` is for. None if that is not pixels of a known range.
        fit: How an image gets the model's proportions: "stretch", "crop", "pad", "center" or "center:SHARE".
        resize: "keras" for the pixels of Keras's folder loader, or the name of a Pillow filter.
        upright: Whether images are turned by their EXIF tag.
        classes: Their names, in the model's order.
        decoder: "pillow" if that decoded files for which Keras's folder loader would use TensorFlow.
    """

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    white: float | None = None
    fit: str | None = None
    resize: str | None = None
    upright: bool | None = None
    classes: tuple[str, ...] | None = None
    decoder: str | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Recipe":
        parts: dict[str, Any] = {name: tuple(one) if isinstance(one, list) else one for name, one in stored.items()}
        return cls(**parts)

    def for_white(self, white: float) -> "Recipe":
        """The recipe that makes the same inputs of pixels in another range."""
        return dataclasses.replace(self, scale=self.scale * (self.white or white) / white, white=white)

    def scales_as(self, other: "Recipe") -> bool:
        """Whether both make the same inputs of black and of white, in whatever units they are stated."""
        ends = [(np.array([[0], [one.scale * (one.white or 1)]]) - one.mean) / one.std for one in (self, other)]
        widths = {one.shape[1] for one in ends} - {1}
        return self.bgr == other.bgr and len(widths) < 2 and np.allclose(ends[0], ends[1], 1e-4, 1e-6)

    def differences(self, other: "Recipe") -> list[str]:
        """The parts that both know, and disagree on."""
        found = []
        if (self.white is None) == (other.white is None) and not self.scales_as(other):
            found.append("scaling")
        parts = {"fit": "fit", "resize": "resizing", "upright": "rotation", "classes": "order of classes"}
        for part, words in parts.items():
            if len({getattr(self, part), getattr(other, part)} - {None}) > 1:
                found.append(words)
        # Only "center" changes files that have the model's proportions, for which the fit is left open.
        fits = {one.fit and one.fit[:6] for one in (self, other) if one.fit or one.resize}
        if fits == {None, "center"}:
            found.append("fit")
        if self.decoder != other.decoder:
            found.append("image decoder")
        return found


@dataclass(frozen=True)
class Declaration:
    """What travels with a model into its audits, its repairs and its exports.

    Attributes:
        threshold: That of a classifier with two classes, or a list of those of a multi-label model.
        output: The head that the threshold is for.
        alarm: The threshold of an anomaly detector that has the usual score.
    """

    threshold: float | list[float] | None = None
    output: str | int | None = None
    recipe: Recipe | None = None
    alarm: float | None = None

    def threshold_for(self, output: str | int | None) -> Any:
        return self.threshold if None in (output, self.output) or output == self.output else None


_declared: weakref.WeakKeyDictionary[Any, Declaration] = weakref.WeakKeyDictionary()


def declare(model: keras.Model, declaration: Declaration) -> None:
    """Only for a model that kerascov loaded or made itself. It is remembered beside the model, which is not changed."""
    _declared[model] = declaration


def declared(model: Any) -> Declaration:
    return _declared.get(model, Declaration()) if isinstance(model, keras.Layer) else Declaration()


def store(declaration: Declaration, path: Path) -> None:
    """Into a `.keras` file that has just been written, or into the folder of an export."""
    text = json.dumps({"kind": "declaration", "version": _VERSION, **dataclasses.asdict(declaration)})
    if path.is_dir():
        (path / _IN_EXPORT).parent.mkdir(exist_ok=True)
        (path / _IN_EXPORT).write_text(text)
        return
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(_IN_ARCHIVE, text)


def stored_in(path: Path) -> Declaration:
    """What `store` put into a file or a folder. Any other model has an empty one."""
    places: list[Any] = [path / _IN_ARCHIVE, path / _IN_EXPORT]
    if zipfile.is_zipfile(path):
        places = [zipfile.Path(path, _IN_ARCHIVE)]
    place = next((one for one in places if one.is_file()), None)
    if place is None:
        return Declaration()
    try:
        with place.open("rb") as file:
            stored = json.loads(file.read(_MOST_BYTES))
        if stored["version"] <= _VERSION:
            recipe = stored["recipe"] and Recipe.from_dict(stored["recipe"])
            return Declaration(stored["threshold"], stored["output"], recipe, stored.get("alarm"))
    except (ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise InputError(f"The {_IN_ARCHIVE} in {path} is damaged. Remove it, and state its settings anew.") from error
    raise InputError(f"The {_IN_ARCHIVE} in {path} has format version {stored['version']}. Upgrade kerascov.")
