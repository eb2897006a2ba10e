"""The price of a result, in passes through the model."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cost:
    """What a result cost. Passes are counted per input: one gradient of one input is a forward and a backward pass.

    Attributes:
        forward: Forward passes through the model.
        backward: Backward passes.
        passes: The sum of both.
        seconds: The time taken.
    """

    forward: int = 0
    backward: int = 0
    seconds: float = field(default=0.0, compare=False)

    @property
    def passes(self) -> int:
        return self.forward + self.backward

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.forward + other.forward, self.backward + other.backward, self.seconds + other.seconds)

    def __repr__(self) -> str:
        return f"{self.forward:,} forward + {self.backward:,} backward passes in {self.seconds:.3g} s"
