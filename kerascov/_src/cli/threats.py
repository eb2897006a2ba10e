"""From the names and flags of threats to the threats themselves."""

import contextlib
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from kerascov._src.cli import output
from kerascov._src.cli.inputs import Inputs
from kerascov._src.cli.options import IMAGE_THREATS, SIGNAL_THREATS, ImageOptions, RecordOptions, numbers
from kerascov._src.cli.subject import Subject, listed
from kerascov._src.core.errors import InputError
from kerascov._src.io.tables import key
from kerascov._src.io.text import lines_in, synonyms_in
from kerascov._src.problem.threats.audio import Audio
from kerascov._src.problem.threats.base import Signal
from kerascov._src.problem.threats.images import MOVING, Corruptions, ImageThreat, Occlusion, Spatial
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.sensors import SensorFaults
from kerascov._src.problem.threats.table import Table
from kerascov._src.problem.threats.text import Text

_DEVIATIONS, _TYPICAL_WINDOWS = 0.1, 5000


def check_apply(names: Collection[str], subject: Subject) -> None:
    """Before the data is read, refuse the threats that the model's inputs rule out."""
    records = subject.records
    has_text = records.text or any(records.fields.values())
    for name in names:
        if name == "text" and not has_text:
            raise InputError(
                "--threat text needs a model that takes raw strings, and this one takes numbers. Save it with its "
                "TextVectorization layer inside."
            )
        if records and name != "text" and not (name == "table" and records.fields):
            taken = "columns by name" if records.fields else "text"
            raise InputError(f"The model takes {taken}, which {name} cannot change. Use --threat {records.threat}.")


def threat_named(name: str, inputs: Inputs, options: Any, eps: str | None = None) -> Any:
    """`options` has its flags."""
    if name == "table":
        return _table(inputs, options, eps)
    if name == "text":
        similar = None if options.synonyms is None else synonyms_in(options.synonyms, inputs.subject.vocabulary)
        added = [] if options.sentences is None else lines_in(options.sentences, inputs.subject.vocabulary)
        return Text(**_given(edits=options.edits, lookalikes=options.lookalikes), synonyms=similar, sentences=added)
    if name in IMAGE_THREATS:
        return _of_images(name, inputs, options)
    if name in SIGNAL_THREATS:
        return _of_signals(name, inputs, options)
    return within_norm(inputs, eps, name)


def _of_signals(name: str, inputs: Inputs, options: ImageOptions) -> Any:
    severities = None if options.severities is None else numbers("--severities", options.severities)
    stated, signal = _given(names=listed(options.faults), severities=severities), inputs.signal or Signal()
    if name == "audio":
        if not (rate := signal.sample_rate or inputs.subject.options.sample_rate):
            raise InputError("--threat audio needs the sample rate of the waveforms. Give it with --sample-rate.")
        return Audio(rate, **stated)
    fill: Any = options.fill
    with contextlib.suppress(TypeError, ValueError):  # it may be a word
        fill = float(fill)
    typical = (inputs.reference or inputs.data).sample(_TYPICAL_WINDOWS, 0).x
    if signal.channels:
        typical = pd.DataFrame(typical.reshape(-1, len(signal.channels)), columns=signal.channels)
    return SensorFaults(typical, **stated, **_given(fill=fill))


def alike(threats: list[Any], both: list[Inputs]) -> list[Any]:
    """Two models' threats, with the second doing to its images what the first does to its own, whatever their sizes."""
    if not isinstance(threats[1], ImageThreat):
        return threats
    side, own = (min(threat.sides(inputs.shape)) for threat, inputs in zip(threats, both, strict=True))
    return threats if side == own else [threats[0], threats[1].as_at(side, own)]


def within_norm(inputs: Inputs, eps: str | None, norm: str, *, exact: bool = False) -> Threat:
    """With `exact`, findings stay on the 256 levels of 8-bit images."""
    if eps is None and (norm != "linf" or not inputs.is_pixels):
        raise InputError(
            "Give the budget with --eps. The default, 8/255, is only for L∞ on images. A series or sound needs none "
            "with --threat sensor_faults or --threat audio."
        )
    text = eps or "8/255"
    budget = np.array(numbers("--eps", text))
    if inputs.is_pixels and re.fullmatch(r"[^,]+/\s*255(\.0*)?\s*", text):
        budget = budget * np.subtract(*inputs.space.bounds[::-1])
    return Threat(budget.squeeze(), norm, space=inputs.space, levels=256 if exact else None)


def _table(inputs: Inputs, options: RecordOptions, eps: str | None) -> Table:
    """Its ranges and categories are those of the reference, or else of the data."""
    frame, own = (inputs.reference or inputs.data).x, inputs.subject.records.categories
    categories, missing = (
        [_column(flag, name, frame) for name in (text or "").split(",") if name.strip()]
        for flag, text in (("--categories", options.categories), ("--missing", options.missing))
    )
    stated = _given(changes=options.changes, classes=_classes(options.attacked_classes, inputs.class_names or []))
    budgets = None if eps is None else _budgets(eps, frame)
    if eps is None and options.categories is None and not missing:
        categories, budgets = own, _DEVIATIONS
    # A number that the model only looks up is no amount, and its neighbours may mean nothing.
    threat = Table(frame.astype(dict.fromkeys(own, object)), budgets, categories, missing=missing, **stated)
    if not threat.budget:
        raise InputError("This threat lets no column change. Give --eps a budget above 0, or name --categories.")
    output.note(f"The threat is {threat}.")
    return threat


def _classes(text: str | None, names: list[str]) -> list[int] | None:
    """By name, or by number where the classes have none."""
    if unknown := [one for one in listed(text) or () if one not in names and (names or not one.isdecimal())]:
        raise InputError(f"--attacked-classes names {unknown[0]!r}. Choose among {', '.join(names[:20]) or '0, 1, …'}.")
    return text and [names.index(one) if names else int(one) for one in listed(text) or ()]  # type: ignore[return-value]


def _budget(text: str) -> Any:
    """An amount, a share such as 10%, or the lowest and the highest change as in -2:0."""
    if ":" in text:
        return tuple(map(_budget, text.split(":")))
    return text.strip() if text.strip().endswith("%") else numbers("--eps", text)[0]


def _budgets(text: str, frame: Any) -> Any:
    items = [item.rpartition("=") for item in text.split(",")]
    if len(items) == 1 and not items[0][1]:
        return _budget(text)
    if not all(name for name, _, _ in items):
        raise InputError(
            f"For a table, --eps is amount=100,age=2 by column, or one number of standard deviations; got {text!r}."
        )
    return {_column("--eps", name, frame): _budget(budget) for name, _, budget in items}


def _column(flag: str, wanted: str, frame: Any) -> str:
    wanted, names = wanted.strip(), list(frame.columns)
    found = [wanted] if wanted in names else [name for name in names if key(name) == key(wanted)]
    if len(found) != 1:
        raise InputError(
            f"{flag} names the column {wanted!r}, which the model does not take. It takes {', '.join(names[:30])}."
        )
    return found[0]


def _of_images(name: str, inputs: Inputs, options: ImageOptions) -> Any:
    if not inputs.is_pixels:
        raise InputError(
            f"The threat {name} needs images with a known range of values, and the data does not look like that. "
            "If it is images, state the range with --bounds. Otherwise use --threat linf with --eps."
        )
    if name == "spatial":
        return Spatial(**_given(rotation=options.rotation, shift=options.shift), space=inputs.space)
    if name == "occlusion":
        return Occlusion(**_given(size=options.occlusion), space=inputs.space)
    names = None if options.corruptions is None else [one.strip() for one in options.corruptions.split(",")]
    if names is None and inputs.gives_masks:
        grey = Corruptions(space=inputs.space).channels(inputs.shape) == 1
        names = [kind for kind in Corruptions.NAMES if kind not in MOVING and not (grey and kind == "saturate")]
    severities = None if options.severities is None else numbers("--severities", options.severities)
    return Corruptions(names, **_given(severities=severities), space=inputs.space)


def suiting(inputs: Inputs, options: ImageOptions) -> list[str]:
    """The threats on images that apply to these. One that a flag asks for is always listed."""

    def applies(name: str) -> bool:
        try:
            (threat := _of_images(name, inputs, options)).check_shape(inputs.shape)
        except InputError:
            return False
        return not (threat.moves_pixels and inputs.gives_masks)

    return [name for name in IMAGE_THREATS if name in options.asked_for() or applies(name)]


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
