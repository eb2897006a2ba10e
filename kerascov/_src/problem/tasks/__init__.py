"""Models that give no single class."""
