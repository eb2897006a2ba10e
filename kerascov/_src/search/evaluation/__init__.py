"""Robust accuracy by a fresh attack, and checks on that figure."""
