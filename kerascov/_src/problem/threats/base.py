"""The contract of a threat, and its `Region`: the same as tensors in a model's units."""

import abc
import contextlib
import dataclasses
import math
import re
import textwrap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.cache import settings_of
from kerascov._src.core import random, rows
from kerascov._src.core.errors import First, InputError, Remedy
from kerascov._src.core.identity import digest_of_state
from kerascov._src.core.random import Draws
from kerascov._src.problem.inputs import GAP, Encoding
from kerascov._src.problem.threats.space import InputSpace, array_bounds, check_bounds, check_series, spread

#: The efforts of `default_attacks` that `evaluate` calls "quick" and "standard". An audit uses those between too.
QUICK, STANDARD = 0, 4


class AttackSpec(NamedTuple):
    """A class of `kc.attacks` by name, and its arguments. A fallback takes only the inputs that no gradient reached."""

    name: str
    options: dict[str, Any]
    fallback: bool = False


class Signal(NamedTuple):
    """What a report needs to draw a series or to play a sound."""

    channels: Sequence[str] = ()
    sample_rate: int | None = None


class ThreatModel(abc.ABC):
    """The base of all threats, which say what may be done to an input. For your own, give `draw` and `contains`.

    Methods take and give batches of tensors in the model's units, and are written in `keras.ops`. What they return is
    then clipped to the bounds of `space`, and padding is put back.

    Attributes:
        space: The bounds and the scaling of the inputs; by default values from 0 to 1.
        training_draws: For a threat without gradients, the random variations of which training takes the worst.
        clean_share: For such a threat, the share of each batch that training leaves clean.
        training_rate: The peak learning rate of the default optimizer.
        calls_python: Whether a variation is made outside the graph, which TensorFlow's XLA cannot compile.
        follows_gradients: Whether gradient attacks alone search it well, so that FOL describes a model under it.
        moves_pixels: Whether it moves parts of an image. It is then refused for a model whose labels are masks.

    Example:
        ```python
        class DeadPixels(kc.threats.ThreatModel):
            def draw(self, x0, random):
                return keras.ops.where(random.uniform(x0.shape[1:]) < 0.1, 0.0, x0)

            def contains(self, x, x0):
                return keras.ops.all((x == x0) | (x == 0), axis=(1, 2, 3))

        kc.testing.check_threat(DeadPixels(), x)
        ```
    """

    space: InputSpace = InputSpace()
    mask: np.ndarray | None = None
    levels: int | None = None
    training_draws: int = 5
    clean_share: float = 0.0
    training_rate: float = 2e-3
    calls_python: bool = False
    follows_gradients: bool = False
    moves_pixels: bool = False

    @abc.abstractmethod
    def draw(self, x0: Any, random: Draws) -> Any:
        """One random variation of each input. `random` has `uniform(shape)`, `normal(shape)` and `integers(stop)`."""

    @abc.abstractmethod
    def contains(self, x: Any, x0: Any) -> Any:
        """For each input, whether x is an allowed variation of x0."""

    def draw_for_training(self, x0: Any, random: Draws) -> Any:
        """Like `draw`, but it need not be a variation that an evaluation tries."""
        return self.draw(x0, random)

    def redraw(self, worst: Any, x0: Any, random: Draws, number: Any) -> Any:
        """Training's draw of this number, which may build on the worst one so far."""
        return self.draw_for_training(x0, random)

    def for_training(self) -> "ThreatModel":
        """What to train under, if a harsher threat of the same kind carries over to new inputs better."""
        return self

    @property
    def encoding(self) -> Encoding | None:
        """How data becomes the values that the other methods take, if those are not the model's own numbers."""
        return None

    @property
    def signal(self) -> Signal | None:
        """Not None if the inputs are series or sound."""
        return None

    @property
    def makes_gaps(self) -> bool:
        """Whether it writes `GAP`, which reaches the model as NaN."""
        return False

    def confined_to(self, free: Any) -> "ThreatModel":
        """The threat to vary inputs with, if that depends on which values are `free` and not padding or empty."""
        return self

    def for_data(self, values: np.ndarray) -> "ThreatModel":
        """With what was left unstated settled by the first inputs."""
        return self

    def like(self, other: Any) -> "ThreatModel":
        """With what was left unstated as `for_data` has settled it for the other."""
        return self

    def padded_with(self, value: float) -> "ThreatModel":
        """For a model that takes a step of this value for padding."""
        return self

    def attacked_classes(self, classes: int) -> np.ndarray | None:
        """A flag for each class, if the inputs of some are left alone."""
        return None

    def features(self) -> dict[str, np.ndarray]:
        """The parts of an input that a report ranks by what each can do alone, as masks over the values."""
        return {}

    def check_shape(self, shape: tuple[int, ...]) -> None:  # noqa: B027 (optional)
        """Raise an `InputError` if the threat makes no sense for inputs of this shape."""

    def check_inputs(self, x: np.ndarray, rows: First = 0) -> None:
        """Raise an `InputError` if the threat does not describe these clean inputs. `rows` numbers them."""
        self.check_shape(x.shape[1:])
        check_bounds(self.space, x, rows)

    def check_columns(self, columns: list[Any]) -> None:
        """Raise an `InputError` if the threat was stated for other columns than those of the user's frame."""
        check_series(self.space, columns)

    def describe(self) -> str:
        """What results and reports call the threat."""
        shown = (f"{name}={_brief(value)}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"

    def default_attacks(self, effort: int, shape: tuple[int, ...], classes: int) -> list[AttackSpec]:
        """The attacks for an effort from 0 to 4, cheapest first. `classes` is 0 if the model does not classify."""
        return [AttackSpec("RandomDraws", {"draws": (100, 200, 400, 1000, 2000)[effort]})]

    def sample(self, x: Any, seed: int = 0) -> np.ndarray:
        """One random variation of each input of an array."""
        return sample(self, np.asarray(x, np.float32), seed)

    @property
    def budget(self) -> float:
        """The size of a whole step, in the units of an attack's `step_size`. 0 if nothing may change."""
        return 1.0

    def region(self, shape: tuple[int, ...]) -> "Region":
        """The threat as the attack and fuzz loops use it, for inputs of this shape."""
        return Region.of(self, shape)

    def identity(self) -> str:
        """Equal in another process for an equal threat, so that a checkpoint can be matched to it."""
        return f"{type(self).__name__} {digest_of_state(self)}"

    def _key_word(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    def __repr__(self) -> str:
        return self.describe()


class ContinuousThreat(ThreatModel):
    """The base of threats that gradient attacks and fuzzers can move in. Give `draw`, `project` and `direction`.

    Attributes:
        training_starts: The random draws of which training climbs from the worst. More than one suits a threat with
            parts that no gradient moves.

    Example:
        ```python
        class Glare(kc.threats.ContinuousThreat):  # each pixel may brighten by up to 0.2
            def draw(self, x0, random):
                return x0 + 0.2 * random.uniform(x0.shape[1:])

            def project(self, x, x0):
                return keras.ops.clip(x, x0, x0 + 0.2)

            def direction(self, gradient):
                return 0.2 * keras.ops.sign(gradient)

        kc.testing.check_threat(Glare(), x)
        ```
    """

    follows_gradients = True
    training_starts: int = 1

    @abc.abstractmethod
    def project(self, x: Any, x0: Any) -> Any:
        """The allowed variation of x0 that is nearest to x."""

    @abc.abstractmethod
    def direction(self, gradient: Any) -> Any:
        """The change of one whole budget that raises a linear function with this gradient most."""

    def contains(self, x: Any, x0: Any) -> Any:
        return _coincide(self.region(tuple(x0.shape[1:])).project(x, x0), x)

    def default_attacks(self, effort: int, shape: tuple[int, ...], classes: int) -> list[AttackSpec]:
        draws = AttackSpec("RandomDraws", {"draws": (100, 100, 400, 1000, 2000)[effort]}, fallback=effort == QUICK)
        return [*gradient_attacks(effort, classes), draws]


class FiniteThreat(ThreatModel):
    """The base of threats whose variations are all tried, so that figures are exact. Give `variations` and `apply`.

    Attributes:
        variations: A name or a setting for each. Results show its `str`.
        averaged: Whether mean accuracy over the variations is a figure to report beside the worst case.

    Example:
        ```python
        class DeadRow(kc.threats.FiniteThreat):
            variations = range(8)

            def apply(self, x0, variation):
                return x0 * (1 - keras.ops.one_hot(variation, 8))[:, :, None, None]

        kc.sweep(model, x, y, DeadRow()).to_frame()
        ```
    """

    variations: Sequence[Any]
    averaged: bool = False

    @abc.abstractmethod
    def apply(self, x0: Any, variation: Any) -> Any:
        """Each input under its own variation, which is an int32 position in `variations`."""

    def search_order(self, shape: tuple[int, ...]) -> Sequence[int]:
        """The positions of the variations that apply to inputs of this shape, those that do most harm first."""
        return range(len(self.variations))

    def including_unseen(self) -> "FiniteThreat":
        """A wider threat, which shows whether training under this one carries over to kinds that it did not see."""
        return self

    def draw(self, x0: Any, random: Draws) -> Any:
        return self.apply(x0, drawn_variation(self, x0, random))

    def contains(self, x: Any, x0: Any) -> Any:
        region, found = self.region(tuple(x0.shape[1:])), _coincide(x, x0)

        def next_variation(state: tuple[Any, Any]) -> tuple[Any, Any]:
            number, found = state
            variation = region.clip(self.apply(x0, ops.zeros_like(found, "int32") + number), x0)
            return number + 1, found | _coincide(variation, x)

        start = ops.zeros((), "int32"), found
        return backend.while_loop(lambda state: state[0] < len(self.variations), next_variation, start)[1]

    def default_attacks(self, effort: int, shape: tuple[int, ...], classes: int) -> list[AttackSpec]:
        return [AttackSpec("Exhaustive", {})] if effort in (QUICK, STANDARD) else []


def drawn_variation(threat: FiniteThreat, x0: Any, random: Draws) -> Any:
    usable = np.sort(threat.search_order(tuple(x0.shape[1:]))).astype("int32")
    return ops.take(usable, random.integers(len(usable)))


def variation_names(threat: Any, positions: np.ndarray) -> np.ndarray:
    """What results call the variations at these positions. -1, for none or an unknown one, gives None."""
    return np.array([None if i < 0 else str(threat.variations[i]) for i in positions.tolist()], object)


def _brief(value: Any) -> str:
    """Without addresses, which differ from run to run."""
    if getattr(value, "shape", None):
        return f"<array {tuple(value.shape)}>"
    return re.sub(r" at 0x\w+", "", getattr(value, "__name__", None) or textwrap.shorten(repr(value), 80))


def _coincide(a: Any, b: Any) -> Any:
    return ops.all(ops.abs(a - b) <= 1e-5 * (1 + ops.abs(b)), axis=tuple(range(1, len(b.shape))))


def gradient_attacks(effort: int, classes: int) -> list[AttackSpec]:
    """APGD, then runs aimed at the likeliest wrong classes. Without such rivals, restarts stand in for those."""
    steps, targets, aimed_steps = ((20, 2, 10), (30, 0, 0), (50, 3, 20), (100, 3, 50), (100, 9, 100))[effort]
    attacks = [
        *([AttackSpec("PGD", {"steps": 10})] if effort == STANDARD else []),
        AttackSpec("APGD", {"steps": steps}),
    ]
    if targets and classes > 2:
        attacks.append(AttackSpec("APGD", {"steps": aimed_steps, "loss": "targeted", "targets": targets}))
    elif targets and effort != QUICK:
        attacks.append(AttackSpec("APGD", {"steps": aimed_steps, "restarts": 3}))
    return attacks


def check_threat(threat: Any, kind: type = ThreatModel, method: str = "") -> Any:
    """`method` names the caller, which takes threats of this kind only."""
    if not isinstance(threat, ThreatModel):
        example = "kc.threats.Corruptions()" if kind is FiniteThreat else "kc.Threat(eps=0.1)"
        raise InputError(f"A threat is needed, such as threat={example}; got {threat!r}.")
    taken = [name for name in ("mask", "levels") if getattr(threat, name) is not None]
    if taken and type(threat).region is ThreatModel.region:
        raise InputError(f"kerascov uses the attribute {taken[0]!r} itself. Rename that of {type(threat).__name__}.")
    if not isinstance(threat, kind):
        raise InputError(
            f"{method} needs a {kind.__name__}, which {threat!r} is not.",
            Remedy(
                "kc.evaluate chooses attacks that suit any threat, and kc.fuzzing.RandomNoise takes any too.",
                "Use --method noise.",
            ),
        )
    return threat


@dataclass(frozen=True, eq=False)
class Region:
    """A threat cut by the box [low, high], with the features that may not change held still.

    Pass `arrays` to a compiled function as shared data and use `with_arrays` there, so that new bounds or a new budget
    need no new trace. Every array has the shape of one input, except after `only`.
    """

    threat: Any
    arrays: dict[str, Tensor]

    @classmethod
    def of(cls, threat: ThreatModel, shape: tuple[int, ...]) -> "Region":
        threat.check_shape(shape)
        arrays = box(threat.space, shape)
        width = arrays["high"] - arrays["low"]
        return cls(threat, {**arrays, "radius": np.where(np.isfinite(width), width, arrays["pixel"])})

    @property
    def key(self) -> Hashable:
        """All but `arrays`, for `backend.compile`."""
        threat = self.threat
        if type(threat).__module__.startswith("kerascov."):  # these are told by value, so equal ones share a trace
            threat = type(threat), vars(threat) | {"space": vars(threat.space)}
        return settings_of(threat)

    @property
    def radius(self) -> Tensor:
        """How far each feature may move at most."""
        return self.arrays["radius"]

    @property
    def low(self) -> Tensor:
        return self.arrays["low"]

    @property
    def high(self) -> Tensor:
        return self.arrays["high"]

    @property
    def varying(self) -> Any:
        return self.threat.confined_to(self.arrays["free"])

    def with_arrays(self, arrays: dict[str, Tensor]) -> Any:
        return dataclasses.replace(self, arrays=arrays)

    def scaled(self, factor: Tensor) -> Any:
        """With a multiple of the budget, if the threat has one."""
        return self.with_arrays({**self.arrays, "radius": factor * self.radius})

    def only(self, free: Tensor | None) -> Any:
        """With each input's own features held still where `free`, which has a row per input, is False."""
        if free is None:
            return self
        free = ops.cast(free, "float32")
        return self.with_arrays({**self.arrays, "radius": self.radius * free, "free": self.arrays["free"] * free})

    def relative(self, delta: Tensor) -> Tensor:
        """A change in units of `radius`; 0 for features that may not change."""
        return delta * ops.where(self.radius > 0, 1 / ops.maximum(self.radius, 1e-30), 0.0)

    def clip(self, x: Tensor, x0: Tensor) -> Tensor:
        """Into the box, with masked features restored."""
        x = ops.minimum(ops.maximum(x, self.low), self.high)
        return ops.where(self.arrays["free"] > 0, x, x0)

    def draw(self, x0: Tensor, key: Tensor) -> Tensor:
        """A random variation of each input, not yet clipped."""
        return self.varying.draw(x0, random.Draws(key))

    def apply(self, x0: Tensor, variation: Tensor) -> Tensor:
        """A finite threat's variation of each input, not yet clipped."""
        return self.varying.apply(x0, variation)

    def variation_drawn(self, x0: Tensor, key: Tensor) -> Tensor:
        """The position in a finite threat's list of what `draw` gives for this key, or -1 if that is not known."""
        if type(self.threat).draw is FiniteThreat.draw:
            return drawn_variation(self.threat, x0, random.Draws(key))
        return ops.full_like(key, -1)

    def draw_far(self, x0: Tensor, key: Tensor) -> Tensor:
        """`draw` from the edge, if that is known."""
        return self.draw(x0, key)

    def extent(self, x: Tensor, x0: Tensor) -> Tensor:
        """At most 1 for the allowed points."""
        return ops.where(self.varying.contains(x, x0), 1.0, math.inf)

    def project(self, x: Tensor, x0: Tensor) -> Tensor:
        """An allowed point: the nearest, or x0 if the threat cannot tell which that is."""
        return self.projector(x0)(x)

    def projector(self, x0: Tensor) -> Callable[[Tensor], Tensor]:
        """`project` around x0, with what a loop need not repeat worked out once."""
        if isinstance(self.threat, ContinuousThreat):
            return lambda x: self.clip(self.threat.project(x, x0), x0)
        return lambda x: rows.where(self.varying.contains(self.clip(x, x0), x0), self.clip(x, x0), x0)

    def ascent(self, gradient: Tensor) -> Tensor:
        """The step of one whole budget that raises a linear function most."""
        return self.threat.direction(gradient * self.arrays["free"]) * self.arrays["free"]

    def snap(self, x: Tensor, x0: Tensor, *, projected: bool = True) -> Tensor:
        """A point made valid: on the levels, if there are any, and with no step turned into padding."""
        if "level" in self.arrays:
            wanted = (x - x0) / self.arrays["level"]
            moves = self._whole_moves(wanted, x0) if projected else ops.round(wanted)
            x = ops.where(moves == 0, x0, self.clip(x0 + moves * self.arrays["level"], x0))
        return self._unpadded(x, x0) if "padding" in self.arrays else x

    def _whole_moves(self, wanted: Tensor, x0: Tensor) -> Tensor:
        return ops.round(wanted)

    def _unpadded(self, x: Tensor, x0: Tensor) -> Tensor:
        def is_padding(x: Tensor) -> Tensor:
            return ops.all(x == self.arrays["padding"], axis=-1, keepdims=True)

        back = ops.sign(x0 - x) * self.arrays["level"] if "level" in self.arrays else 1e-4 * (x0 - x)
        x = ops.where(is_padding(x), x + back, x)
        return ops.where(is_padding(x), x0, x)


def box(space: InputSpace, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The arrays of a region that follow from the space alone. "pixel" is one of its units in the model's."""
    (low, high), pixel = array_bounds(space, shape), 1 / spread(space, "std", space.std, shape)
    arrays = {"low": low, "high": high, "free": np.ones(shape), "pixel": pixel}
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def sample(threat: ThreatModel, x: np.ndarray, seed: int) -> np.ndarray:
    threat = threat.for_data(x)
    threat.check_shape(x.shape[1:])
    check_bounds(threat.space, x)
    region, x0 = threat.region(x.shape[1:]).only(mask_by_input(threat, x.shape[1:])), ops.convert_to_tensor(x)
    drawn = region.draw(x0, random.keys(seed, np.arange(len(x)), "sample"))
    made = ops.convert_to_numpy(region.snap(region.clip(drawn, x0), x0))
    return np.where((made == GAP) | np.isnan(x), np.float32("nan"), made)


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


def name_of(threat: ThreatModel) -> str:
    """What a threat is called among several."""
    return threat._key_word()


def is_several(threat: Any) -> bool:
    return isinstance(threat, Mapping | list | tuple)


def is_averaged(threat: ThreatModel) -> bool:
    return isinstance(threat, FiniteThreat) and threat.averaged


def named_threats(given: Any) -> dict[str, ThreatModel]:
    """From one threat, a list, or a dict by name. In a list, a second of one kind is "linf_2"."""
    if is_several(given) and not given:
        raise InputError("The list of threats is empty. Give at least one, such as kc.threats.Corruptions().")
    if isinstance(given, Mapping):
        return {str(name): check_threat(threat) for name, threat in given.items()}
    threats = [check_threat(threat) for threat in (given if is_several(given) else [given])]
    names = list(map(name_of, threats))
    counts = [names[: i + 1].count(name) for i, name in enumerate(names)]
    return {name + (f"_{n}" if n > 1 else ""): threat for name, n, threat in zip(names, counts, threats, strict=True)}
