"""Metrics and their figures, in words."""

import math
from collections.abc import Sequence

from kerascov._src.search.evaluation.answers import CLEAN

_SHARES = {
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "miss_rate": "share of anomalies missed",
    "false_alarm_rate": "false-alarm rate",
    "f1": "F1",
    "auc": "AUC",
    "pr_auc": "PR AUC",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "mean F1",
    "macro_precision": "mean precision",
    "calibration_error": "calibration error",
    "iou": "IoU",
    "miou": "mean IoU",
    "foreground_iou": "IoU without the background",
    "pixel_accuracy": "pixel accuracy",
}
_AMOUNTS = {
    "mae": "mean absolute error",
    "rmse": "root mean squared error",
    "max_error": "largest error",
    "alerts_per_1000": "alerts per 1,000 inputs",
}


def name(metric: str) -> str:
    """A Keras metric keeps its own."""
    return (_SHARES | _AMOUNTS).get(metric, metric)


def is_share(metric: str) -> bool:
    return metric in _SHARES


def figure(metric: str, value: float | None) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    return f"{value:.1%}" if is_share(metric) else f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.4g}"


def part_name(part: int | None, names: Sequence[str]) -> str | None:
    return None if part is None else names[part] if part < len(names) else str(part)


def where(under: str) -> str:
    return "" if under == CLEAN else f" under {under}"


def subject(metric: str, part: str | None, under: str) -> str:
    """Such as "Clean accuracy of the class 'shirt'", to begin a sentence."""
    noun = {"mae": "output", "rmse": "output", "f1": "label"}.get(metric, "class")
    text = f"{'clean ' if under == CLEAN else ''}{name(metric)}{where(under)}"
    return text[0].upper() + text[1:] + ("" if part is None else f" of the {noun} {part!r}")


def more_inputs(inputs: int, value: float, end: float, limit: float) -> str:
    """What would bring the `end` of an interval to the side of `limit` on which the value lies."""
    if not (limit - value) * (end - value) > 0 or (needed := inputs * ((end - value) / (limit - value)) ** 2) > 1e6:
        return "More inputs would decide it."
    step = 10 ** max(int(math.log10(max(needed, 1))) - 1, 0)
    return f"About {max(math.ceil(needed / step) * step, inputs + 1):,} such inputs would decide it."
