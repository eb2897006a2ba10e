"""Assertions for your tests: on a new model, and on an attack, fuzzer, threat or criterion of your own."""
