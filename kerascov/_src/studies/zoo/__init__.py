"""The architectures and data sets of the papers."""
