"""What the user hands in, its batches, and the model bound to them."""
