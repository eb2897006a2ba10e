"""A table of readings as windows, and a folder of WAV files as waveforms."""

import math
import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal
from scipy.io import wavfile

from kerascov._src.core.errors import InputError
from kerascov._src.io import columns, images
from kerascov._src.io.columns import Dataset, Request
from kerascov._src.io.tables import CsvFile
from kerascov._src.problem.threats.base import Signal

_TIME_COLUMNS = ("time", "timestamp", "date", "datetime", "t")
_MOST_SAMPLES = 500_000_000


def channels_in(table: CsvFile, request: Request) -> list[int] | None:
    """The columns of a table that has a row for each reading. None if its rows are whole inputs."""
    shape = request.shape or ()
    if request.text or request.fields or len(shape) not in (1, 2) or shape[0] == 1:
        return None
    labelled, times = _label_columns(table, request), table.find(*_TIME_COLUMNS)
    times = times or ([0] if len(shape) == 2 and table.is_text(0) else [])
    found = [at for at in range(len(table.names)) if at not in labelled + times and not columns.is_index(table, at)]
    if request.columns:
        found = [columns.column(table, name, request) for name in request.columns]
    return found if len(found) == (*shape, 1)[1] else None


def _label_columns(table: CsvFile, request: Request) -> list[int]:
    every = list(range(len(table.names)))
    return [] if request.forecast or request.labels else columns.label_columns(table, request, every)


def as_windows(table: CsvFile, channels: list[int], request: Request) -> Dataset:
    shape, labelled = request.shape or (), _label_columns(table, request)
    if not (steps := request.window or shape[0]):
        raise InputError("The model takes series of any length. Give the readings in a window with --window.")
    wanted = [columns.column(table, name, request) for name in request.forecast or ()]
    if wanted and (not request.targets or request.targets % len(wanted) or not set(wanted) <= set(channels)):
        raise InputError(
            "--forecast names columns that the model both reads and predicts, for as many steps each. It needs "
            f"--tolerance too. The model reads {len(channels)} columns, and gives {request.targets or 'no'} amounts."
        )
    horizon = (request.targets or 0) // len(wanted) if wanted else 0
    values, names = table.cells(channels).numbers, [table.names[at] for at in channels]
    if len(values) < steps + horizon:
        raise InputError(f"{table.path} has {len(values):,} readings, and one input needs {steps + horizon:,}.")
    apart = request.stride or horizon or steps  # or their errors would not be independent
    stride = request.stride or (1 if request.for_training else apart)

    def windows(readings: np.ndarray, length: int, first: int = 0) -> np.ndarray:
        every = np.moveaxis(sliding_window_view(readings, length, axis=0), -1, 1)
        return every[first : first + len(values) - steps - horizon + 1 : stride]

    y: Any = None
    predicted = [channels.index(at) for at in wanted]
    if wanted:
        y = windows(values[:, predicted], horizon, steps)
    elif labelled:
        y = windows(columns.labels(table, labelled, request)[0], steps)
        y = y[np.arange(len(y)), _first_anomalies(y, request.states, table.path)] if request.states else y[:, -1]
    x = windows(values, steps)
    notes = [f"Cut {', '.join(names[:12])} into windows of {steps:,} readings, one at every {stride:,}."]
    notes += _uneven_times(table)
    if stride < (horizon or steps) and not request.for_training:
        notes.append("These windows overlap, so the intervals of all figures are too narrow.")
    rows = [f"row {1 + at * stride}" for at in range(len(x))]
    spacing = math.ceil((steps + horizon) / stride), max(apart // stride, 1)
    return Dataset(x, y, str(table.path), rows, notes=notes, signal=Signal(names), predicted=predicted, spacing=spacing)


def _first_anomalies(y: np.ndarray, states: list[str], path: Path) -> np.ndarray:
    """In each window of labels, the place of the first anomalous one, or else of any."""
    normal, odd = (np.isin(y, (str(at), f"{at}.0", name)) for at, name in enumerate(states[:2]))
    if not (normal | odd).all():
        raise InputError(
            f"The labels in {path} must be 0 or {states[0]!r} for normal, and 1 or {states[1]!r} for anomalous. Name "
            "others with --classes, the normal one first."
        )
    return odd.argmax(axis=1)


def _uneven_times(table: CsvFile) -> list[str]:
    for at in table.find(*_TIME_COLUMNS)[:1]:
        column = table.frame([at])[0].iloc[:, 0]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the format, which pandas takes from the first cell
            times = pd.to_datetime(column, errors="coerce", utc=True) if table.is_text(at) else column
        if times.isna().any():
            continue
        steps = times.diff().dropna()
        if (usual := steps.median()) < 0 * usual:
            raise InputError(f"{table.path} has its newest reading first. Sort its rows by {table.names[at]!r}.")
        if count := int(((steps > 1.5 * usual) | (steps < 0.5 * usual)).sum()):
            return [f"At {count:,} places the time jumps or runs back. Windows go by rows, and so run across those."]
    return []


def has_sounds(folder: Path) -> bool:
    return bool(images.find(folder, (".wav",)))


def as_sounds(folder: Path, request: Request) -> Dataset:
    """Samples run from -1 to 1, as in Keras's loader. The first folder under `folder` names a file's class."""
    files, (count, channels) = images.find(folder, (".wav",)), (*(request.shape or (None,)), 1)[:2]
    if len(request.shape or ()) > 2 or channels not in (1, 2):
        raise InputError(f"The model takes inputs of shape {request.shape}, which are no waveforms. Pass arrays.")
    rates, clips = zip(*map(_decoded, files), strict=True)
    if len(set(rates)) > 1 and not request.sample_rate:
        raise InputError(f"The files have the sample rates {sorted(set(rates))}. Give the model's with --sample-rate.")
    rate = request.sample_rate or rates[0]
    lengths = [math.ceil(len(clip) * rate / own) for clip, own in zip(clips, rates, strict=True)]
    if len(files) * (count := count or max(lengths)) * channels > _MOST_SAMPLES:
        raise InputError(f"{folder} has over {_MOST_SAMPLES:,} samples as the model takes them. Give fewer files.")
    x = np.zeros((len(files), count, channels), np.float32)
    for row, clip, own in zip(x, clips, rates, strict=True):
        clip = clip if clip.shape[1] == channels else clip.mean(axis=1, keepdims=True)
        clip = (clip if own == rate else signal.resample_poly(clip, rate, own))[:count]
        row[: len(clip)] = clip
    names = [file.relative_to(folder).as_posix() for file in files]
    classes = [name.partition("/")[0] for name in names if "/" in name]
    if 0 < len(classes) < len(names):
        raise InputError(f"{len(names) - len(classes):,} WAV files in {folder} are in no class's folder. Move them.")
    cut, short = (sum(length * sign > count * sign for length in lengths) for sign in (1, -1))
    notes = [f"The sound has {count:,} samples at {rate:,} Hz: {cut:,} files were cut, and {short:,} filled up."]
    y, named = (np.array(classes), sorted(set(classes))) if classes else (None, None)
    return Dataset(x, y, str(folder), names, named, bool(classes), files=files, notes=notes, signal=Signal((), rate))


def _decoded(file: Path) -> tuple[int, np.ndarray]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", wavfile.WavFileWarning)  # about tags, which hold no sound
            rate, samples = wavfile.read(file)
    except (ValueError, struct.error, UnboundLocalError) as error:
        raise InputError(f"{file} is no WAV file of plain samples. Convert or remove it.") from error
    if samples.dtype.kind in "iu":
        ends = np.iinfo(samples.dtype)
        half = (ends.max - ends.min + 1) / 2
        samples = (samples.astype(np.float32) - (ends.min + half)) / half
    return rate, samples.reshape(len(samples), *(samples.shape[1:] or (1,)))
