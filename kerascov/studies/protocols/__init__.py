"""One module per paper: `PAPER`, `units(lab, seed)` and `analyse(table, lab)`."""
