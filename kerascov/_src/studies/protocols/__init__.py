"""One module per paper: `PAPER`, `units(study, seed)` and `analyse(table, study)`."""
