"""The `kerascov` command."""

from kerascov._src.cli.main import app, main

__all__ = ["app", "main"]
