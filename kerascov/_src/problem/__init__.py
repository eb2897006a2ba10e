"""A model, its data and a threat, bound once."""
