"""Confidence intervals on a share of inputs."""

from scipy import special


def clopper_pearson(held: float, inputs: int, undecided: float = 0) -> tuple[float, float]:
    """The 95% interval. Its upper end counts the undecided inputs as held. For fractions of inputs it is cautious."""
    most = held + undecided
    low = special.betaincinv(held, inputs - held + 1, 0.025) if held else 0.0
    high = special.betaincinv(most + 1, inputs - most, 0.975) if most < inputs else 1.0
    return float(low), float(high)
