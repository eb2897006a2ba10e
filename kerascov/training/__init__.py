"""Adversarial training, and the loop that generates, selects, retrains and verifies."""

from kerascov.training.adversarial import AdversarialTraining
from kerascov.training.harden import harden
from kerascov.training.history import Hardened, Round

__all__ = ["AdversarialTraining", "Hardened", "Round", "harden"]
