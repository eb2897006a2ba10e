"""Figures from plain arrays. Internal: results offer them as `plot()`."""
