"""Scores for test cases, and strategies that choose among them."""
