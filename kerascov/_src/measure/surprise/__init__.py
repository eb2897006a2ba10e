"""Surprise adequacy: how unlike the reference data an input's activations are."""
