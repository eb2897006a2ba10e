"""The `kerascov` command."""
