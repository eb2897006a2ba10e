"""Fuzzers: searches around seed inputs for many distinct failures."""
