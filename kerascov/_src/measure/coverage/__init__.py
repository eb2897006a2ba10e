"""Coverage criteria, and test prioritisation."""
