"""Searches for failures, and proofs that there is none."""
