"""Errors, random numbers, files, the run context and figures: what knows nothing of models."""
