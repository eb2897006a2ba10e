"""Reads the files of models and data."""
