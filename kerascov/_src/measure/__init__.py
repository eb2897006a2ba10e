"""What is read off a model's passes: neurons, coverage, surprise, scores and metrics."""
