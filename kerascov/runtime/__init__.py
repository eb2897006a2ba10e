"""What one call has in common over all its stages: time, seed, cost, Ctrl-C, identity and resuming."""
