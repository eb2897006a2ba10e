"""Shared internals. What users need of them is exported by `kerascov` itself."""
