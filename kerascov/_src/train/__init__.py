"""Adversarial training, `harden`, and the callbacks."""
