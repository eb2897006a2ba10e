"""The networks that a command uses beside the tested model. Each may have been trained on other units than it."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from kerascov._src.cli import console, scaling
from kerascov._src.cli.inputs import Data, Preprocessor
from kerascov._src.cli.options import DataOptions
from kerascov._src.core.errors import InputError, warn
from kerascov._src.io.models import load_model
from kerascov._src.problem.bound import BoundModel
from kerascov._src.problem.checks import conform
from kerascov._src.problem.threats.space import InputSpace, array_bounds, is_image
from kerascov._src.search.generative.aeg import AEG
from kerascov._src.search.generative.features import DeepFeatureFilter
from kerascov._src.serve.layers.guarded import Guarded

_SHARE, _FEWEST_PAIRS, _CALIBRATION_INPUTS = 0.01, 100, 1000
_RAW_SPAN = 32  # no standardisation leaves pixels so far apart


def generator(path: Path, preprocessor: Preprocessor, reading: DataOptions, shape: tuple[int, ...]) -> AEG:
    """The AEG in a file, if its images are in the model's units."""
    aeg = load_model(path)
    if not isinstance(aeg, AEG):
        raise InputError(f"{path} is no generator. --aeg takes a file that kerascov train-aeg wrote.")
    if (*shape, 1)[:3] != (*aeg.image_shape, 1)[:3]:
        raise InputError(
            f"The generator {path} makes images of shape {aeg.image_shape}, but the model gets {shape}. Train one on "
            "images of that shape with kerascov train-aeg, whose --shape resizes files. Channels must come last."
        )
    space = preprocessor.space
    ours, its = (np.array(array_bounds(one, aeg.image_shape)) for one in (space, aeg.space))
    same_order = space.channel_order == aeg.space.channel_order or aeg.image_shape[-1] == 1
    if same_order and preprocessor.bounds_follow_data:
        # Such bounds are only the extremes of the part that was read, and the generator saw another part.
        margins = np.array([ours[0] - its[0], its[1] - ours[1]])
        if (margins >= -1e-5).all() and (margins <= (ours[1] - ours[0]) / 4).all():
            preprocessor.space, ours = aeg.space, its
    if same_order and np.allclose(ours, its, atol=1e-5):
        return aeg
    raise InputError(
        f"The generator {path} was trained on {_units(aeg.space, shape)}, but the model gets {_units(space, shape)}. "
        "If the model does take the generator's units, give fuzz the --scale, --mean, --std, --bounds and --bgr that "
        f"train-aeg had. Otherwise train another with: kerascov train-aeg DATA{_flags(preprocessor, reading)}"
    )


def feature_filter(
    name: str, layer: str | None, ends: list[float] | None, preprocessor: Preprocessor, found: Data, seed: int
) -> DeepFeatureFilter:
    """From a file or a backbone's name, calibrated on the data. `ends` are its values for black and for white."""
    is_file = Path(name).exists() or Path(name).suffix in (".keras", ".h5")
    extractor, space = _unguarded(load_model(name)) if is_file else name, preprocessor.space
    rows = np.random.default_rng(seed).permutation(len(found.x))[:_CALIBRATION_INPUTS]  # files come sorted by class
    x, y = found.x[rows], _classes(preprocessor, found, rows)
    try:
        if ends is not None:
            own: InputSpace | None = InputSpace((ends[0], ends[1]))
        else:
            own = _filter_space(extractor, preprocessor, found) if is_file else None
        judge = DeepFeatureFilter(extractor, layer, extractor_space=own)
        counts = np.unique(y, return_counts=True)[1]
        if (len(y) ** 2 - np.sum(counts**2)) // 2 < _FEWEST_PAIRS:
            judge.features(x[:2], space=space)  # so that an unusable filter is refused in these words too
            warn(
                f"The filter is not calibrated, since the data has under {_FEWEST_PAIRS} pairs of images from "
                f"different classes. Its threshold stays at VGG-19's {judge.threshold:g}, which may pass anything. "
                "Give more images, of several classes."
            )
            return judge
        judge.calibrate(x, y, _SHARE, space=space)
    except InputError as error:
        raise InputError(f"--filter {name}: {error}") from error
    source = "the model's predictions" if found.y is None else "the labels"
    console.note(
        f"The filter's threshold is {judge.threshold:.4f}, which passes {_SHARE:.0%} of the pairs of images whose "
        f"classes differ by {source}."
    )
    return judge


def check_same_scale(path: Path, model: Any, preprocessor: Preprocessor, found: Data) -> None:
    """For a model that is given the very arrays of the tested one."""
    if not preprocessor.is_pixels or not is_image(found.x.shape[1:]):
        return
    with contextlib.suppress(InputError):  # a model that does not fit the data is refused where it is used
        taken, shape = _range_of(_unguarded(model), preprocessor, found), found.x.shape[1:]
        if taken.raw != _is_raw(preprocessor.space, shape):
            warn(
                f"{path} seems to take pixels as {_span(taken)}{taken.why and f' ({taken.why})'}, but it gets "
                f"{_units(preprocessor.space, shape)}, as the first model does. If so, its answers mean nothing. "
                "Save it behind a Rescaling layer, so that both take the same inputs."
            )


def _filter_space(extractor: Any, preprocessor: Preprocessor, found: Data) -> InputSpace | None:
    taken = _range_of(extractor, preprocessor, found)
    own = _space_for(taken.raw, preprocessor.space, found.x.shape[1:])
    given = "the model's own inputs" if own is None else f"pixels as {_span(taken)}"
    if taken.sure:
        console.note(f"The filter gets {given}{taken.why and f': {taken.why}'}.")
    else:
        warn(
            f"Cannot tell whether the filter takes pixels as 0..255 or as 0..1: {taken.why}. It was given {given}. "
            "State its values for black and white with --filter-range, such as 0,255 or 0,1."
        )
    return own


def _range_of(model: Any, preprocessor: Preprocessor, found: Data) -> scaling.Range:
    """As for the tested model, except that the flags which describe that one are the first guess."""
    space, shape = preprocessor.space, found.x.shape[1:]
    rows = scaling.evidence_rows(len(found.x))
    y = _classes(preprocessor, found, rows)
    classes = BoundModel(preprocessor.model, found.x[rows], perturbed=False).classes

    def inputs(raw: bool) -> np.ndarray:
        judge = DeepFeatureFilter(model, extractor_space=_space_for(raw, space, shape))
        return conform(model, judge.extractor_inputs(found.x[rows], space))

    def right(x: np.ndarray) -> np.ndarray | None:
        with contextlib.suppress(InputError):  # it need not be a classifier
            bound = BoundModel(model, x, perturbed=False)
            return bound.predict(x) == y if bound.classes == classes else None
        return None

    guess = scaling.probed(model, inputs(False).shape[1:])
    if not guess.raw and _is_raw(space, shape) and not scaling.probed(preprocessor.model.model, shape).raw:
        guess = guess._replace(raw=True)  # neither scales pixels, and the tested one takes them raw
    return scaling.weighed(guess, model, inputs, right)


def _classes(preprocessor: Preprocessor, found: Data, rows: np.ndarray) -> np.ndarray:
    """The labels, or as in a fuzzer the model's predictions."""
    x = found.x[rows]
    return BoundModel(preprocessor.model, x, perturbed=False).predict(x) if found.y is None else found.y[rows]


def _unguarded(model: Any) -> Any:
    return model.model if isinstance(model, Guarded) else model


def _is_raw(space: InputSpace, shape: tuple[int, ...]) -> bool:
    low, high = array_bounds(space, shape)
    return bool(np.max(high - low) > _RAW_SPAN)


def _space_for(raw: bool, space: InputSpace, shape: tuple[int, ...]) -> InputSpace | None:
    """None where the tested model's inputs are on that scale, so that its mean and deviation apply too."""
    return None if raw == _is_raw(space, shape) else InputSpace((0, 255 if raw else 1), data_format=space.data_format)


def _span(taken: scaling.Range) -> str:
    return "0..255" if taken.raw else "0..1"


def _units(space: InputSpace, shape: tuple[int, ...]) -> str:
    low, high = array_bounds(space, shape)
    return f"{'BGR ' * (space.channel_order == 'bgr')}values from {low.min():.4g} to {high.max():.4g}"


def _flags(preprocessor: Preprocessor, reading: DataOptions) -> str:
    """Those that give train-aeg this preprocessing. It has no model to find the scale from."""
    scale = preprocessor.scale or 1
    flags = f" --scale {scale:g}" if scale >= 1 else f" --scale 1/{1 / scale:g}"
    for name in ("mean", "std", "bounds"):
        if (value := getattr(reading, name)) != getattr(DataOptions, name):
            flags += f" --{name}={shlex.quote(value)}"
    return flags + " --bgr" * reading.bgr
