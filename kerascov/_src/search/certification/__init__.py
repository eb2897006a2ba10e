"""Proofs that no change within a threat can break an input."""
