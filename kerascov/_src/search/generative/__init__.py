"""The two learned parts of CAGFuzz: its generator and its filter."""
