"""Guards, export, and checks on a served model."""
