"""Keras layers that guard a served model."""
