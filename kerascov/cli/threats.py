"""From the names and flags of threats to the threats themselves."""

from typing import Any

from kerascov.cli.inputs import Preprocessor
from kerascov.cli.options import IMAGE_THREATS, ImageOptions, numbers
from kerascov.core.errors import InputError
from kerascov.threats import Corruptions, Occlusion, Spatial


def threat_named(name: str, preprocessor: Preprocessor, options: ImageOptions, eps: str | None = None) -> Any:
    """`name` is a norm, or one of `IMAGE_THREATS`."""
    if name not in IMAGE_THREATS:
        return preprocessor.threat(eps, name)
    if not preprocessor.is_pixels:
        raise InputError(
            f"The threat {name} needs images with a known range of values, and the data does not look like that. "
            "If it is images, state the range with --bounds. Otherwise use --threat linf with --eps."
        )
    if name == "spatial":
        return Spatial(**_given(rotation=options.rotation, shift=options.shift), space=preprocessor.space)
    if name == "occlusion":
        return Occlusion(**_given(size=options.occlusion), space=preprocessor.space)
    names = None if options.corruptions is None else [one.strip() for one in options.corruptions.split(",")]
    severities = None if options.severities is None else numbers("--severities", options.severities)
    return Corruptions(names, **_given(severities=severities), space=preprocessor.space)


def suiting(shape: tuple[int, ...], preprocessor: Preprocessor, options: ImageOptions) -> list[str]:
    """The threats on images that apply to inputs of this shape. One that a flag asks for is always listed."""

    def applies(name: str) -> bool:
        try:
            threat_named(name, preprocessor, options).check_shape(shape)
        except InputError:
            return False
        return True

    return [name for name in IMAGE_THREATS if name in options.asked_for() or applies(name)]


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
