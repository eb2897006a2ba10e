"""The audit, the comparison of two models, and their pages."""
