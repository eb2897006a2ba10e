"""Find where a Keras model breaks, repair it, and prove the repair by a fresh attack or a bound."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi resolve on first use, so that importing kerascov does not load TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
