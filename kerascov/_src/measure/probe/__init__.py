"""Neuron values from one pass."""
