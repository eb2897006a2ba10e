"""The `kerascov` command."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from kerascov._src.cli import evidence, inputs, sources, subject, threats  # noqa: F401

# These import Keras, so commands reach them as `cli.inputs` and so on once they run, and --help stays quick.
__getattr__ = lazy_loader.attach(__name__, ["evidence", "inputs", "sources", "subject", "threats"])[0]
