"""What may be done to an input."""
