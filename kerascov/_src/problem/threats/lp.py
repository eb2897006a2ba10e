"""The Lp ball: any change up to a budget."""

import contextlib
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kerascov._src.core.errors import First, InputError, one_of, warn, whole_number
from kerascov._src.problem.threats.base import (
    QUICK,
    STANDARD,
    AttackSpec,
    ContinuousThreat,
    ThreatModel,
    gradient_attacks,
)
from kerascov._src.problem.threats.space import (
    InputSpace,
    check_series,
    exact_repr,
    is_image,
    numbers,
    plain,
    series_names,
    show,
    spread,
)


class Threat(ContinuousThreat):
    """What an attacker may do: any change up to a budget, which leaves the values within their bounds.

    Args:
        eps: The budget, in the units of the bounds: a number, or one for each channel or feature.
        norm: "linf" limits the change of each value, and "l2" the Euclidean length of the whole change.
        bounds: The lowest and highest valid value; (0, 1) unless `space` gives them. Either may be infinite.
        mask: True for the features that may change. The others stay bit for bit. With one more axis in front, it has a
            row for each input.
        space: A `kc.InputSpace`, for a model that takes scaled pixels. `eps` is then in pixels.
        levels: Allow only this many evenly spaced values between the bounds. With 256, findings still fool the model
            after being saved as 8-bit images.

    Example:
        ```python
        threat = kc.Threat(8 / 255)  # each value moves by at most 8 grey levels
        noisy = threat.sample(x)
        ```
    """

    def __init__(
        self,
        eps: ArrayLike,
        norm: str = "linf",
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        *,
        mask: ArrayLike | None = None,
        space: InputSpace | None = None,
        levels: int | None = None,
    ) -> None:
        self.eps = plain(numbers("eps", eps))
        self._series = series_names(eps=eps, mask=mask)
        if np.any(self.eps < 0):
            raise InputError(f"eps cannot be negative; got {show(eps)}.")
        self.norm = one_of("norm", norm, ("linf", "l2"))
        if space is not None and not isinstance(space, InputSpace):
            raise InputError(f"space must be a kc.InputSpace; got {space!r}.")
        if space is not None and bounds is not None:
            raise InputError("Give bounds= or space=, not both: an InputSpace has bounds of its own.")
        self.space = space or (InputSpace() if bounds is None else InputSpace(bounds))
        self.mask = None
        if mask is not None:
            values = numbers("mask", mask)
            if not np.isin(values, (0, 1)).all():
                raise InputError("mask must hold True for each feature that may change, and False elsewhere.")
            self.mask = values.astype(bool)
        self.levels = None if levels is None else whole_number("levels", levels, 2)
        if levels is not None and not all(np.isfinite(bound).all() for bound in self.bounds):
            raise InputError("levels= needs finite bounds.")

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.space.bounds

    def with_eps(self, eps: ArrayLike) -> "Threat":
        """The same threat with another budget."""
        return Threat(eps, self.norm, mask=self.mask, space=self.space, levels=self.levels)

    @property
    def budget(self) -> float:
        return float(np.max(self.eps))

    def region(self, shape: tuple[int, ...]) -> Any:
        from kerascov._src.problem.threats.ball import LpBall

        return LpBall.of(self, shape)

    def check_columns(self, columns: list[Any]) -> None:
        check_series(self, columns)
        super().check_columns(columns)

    def check_inputs(self, x: np.ndarray, rows: First = 0) -> None:
        super().check_inputs(x, rows)
        if self.levels is not None:
            self.region(x.shape[1:]).check_levels(x, rows)
        if len(x) and (np.min(rows) == 0 or np.ptp(rows) >= len(x)):  # the first batch, or a sample
            self._warn_about_scale(x)

    def _warn_about_scale(self, x: np.ndarray) -> None:
        width = np.subtract(*self.bounds[::-1])
        if np.ndim(width) or np.ndim(self.eps) or not np.isfinite(width):
            return
        reach = self.eps / (math.sqrt(x[0].size) if self.norm == "l2" else 1)
        bounds = f"({show(self.bounds[0])}, {show(self.bounds[1])})"
        if reach > width:
            warn(f"eps={self.eps:g} exceeds the whole range {bounds}. Was it meant for pixels from 0 to 255?")
        elif width == 255 and 0 < self.eps < 0.5:
            warn(f"eps={self.eps:g} is under half a pixel level in {bounds}. Was it meant for a range of 0 to 1?")
        elif width == 255 and 0 < np.ptp(self.space.to_pixels(x[:256])) <= 1:
            warn(f"The bounds are {bounds}, but the data spans at most 1. Was it already divided by 255?")

    def draw(self, x0: Any, random: Any) -> Any:
        return self.region(tuple(x0.shape[1:])).draw(x0, random.integers(2**23))

    def contains(self, x: Any, x0: Any) -> Any:
        return self.region(tuple(x0.shape[1:])).contains(x, x0)

    def project(self, x: Any, x0: Any) -> Any:
        return self.region(tuple(x0.shape[1:])).project(x, x0)

    def direction(self, gradient: Any) -> Any:
        return self.region(tuple(gradient.shape[1:])).ascent(gradient)

    def default_attacks(self, effort: int, shape: tuple[int, ...], classes: int) -> list[AttackSpec]:
        options = {"queries": (500, 100, 400, 1000, 5000)[effort], "rescale": effort != STANDARD}
        search = AttackSpec("Square" if is_image(shape) else "RandomSearch", options, fallback=effort == QUICK)
        specs = [*gradient_attacks(effort, classes), search]
        # The long attacks may leave a hopeless input, which has had a whole run of APGD before them. Not in L2, where
        # progress towards a jump in the outputs is slow, and giving up was seen to miss failures.
        if effort == STANDARD and self.norm == "linf" and classes:
            for spec in specs:
                if spec is search or spec.options.get("loss") == "targeted":
                    spec.options["give_up"] = True
        return specs

    def identity(self) -> str:
        return exact_repr(self, self.space, self.eps, self.mask)

    def describe(self) -> str:
        parts = [f"eps={show(self.eps)}", f"norm={self.norm!r}"]
        if np.all(self.space.mean == 0) and np.all(self.space.std == 1):
            parts.append(f"bounds=({show(self.bounds[0])}, {show(self.bounds[1])})")
        else:
            parts.append(f"space={self.space!r}")
        if self.mask is not None:
            parts.append(f"mask=<{int(self.mask.sum())} of {self.mask.size} may change>")
        if self.levels is not None:
            parts.append(f"levels={self.levels}")
        return f"Threat({', '.join(parts)})"


def mask_by_input(threat: ThreatModel, shape: tuple[int, ...]) -> np.ndarray | None:
    """A mask with a row per input, fit to broadcast against inputs of this shape. None if one mask serves for all."""
    mask = threat.mask
    if mask is None or mask.ndim < 2:
        return None
    with contextlib.suppress(InputError):
        spread(threat.space, "mask", mask, shape)
        return None
    if mask.shape[1:] == shape[: mask.ndim - 1]:  # such as one flag for each step of a sequence
        return mask.reshape(mask.shape + (1,) * (len(shape) + 1 - mask.ndim))
    fits = mask.ndim == len(shape) + 1 and all(m in (1, s) for m, s in zip(mask.shape[1:], shape, strict=True))
    return mask if fits else None


def wrong_mask_length(rows: int, inputs: str) -> InputError:
    return InputError(
        f"mask has rows for {rows:,} inputs, but there are {inputs}. Give it a row for each input, in their order, "
        "or the shape of one input."
    )


def for_inputs(threat: Any, shape: tuple[int, ...], rows: Any) -> Any:
    """The threat for some of the inputs, which differs only if its mask has a row for each."""
    if (mask := mask_by_input(threat, shape)) is None:
        return threat
    return Threat(threat.eps, threat.norm, mask=mask[rows], space=threat.space, levels=threat.levels)


def threat_config(threat: Any) -> dict[str, Any] | None:
    """The arguments that rebuild the threat, beside its space. A user's own is code, which files do not hold."""
    if not isinstance(threat, Threat):
        return None
    return {"eps": threat.eps, "norm": threat.norm, "mask": threat.mask, "levels": threat.levels}
