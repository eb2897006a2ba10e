"""What `kc.harden` returns."""

from kerascov._src.train.history import Hardened, Round

__all__ = ["Hardened", "Round"]
